"""A model's layers under `torch.compile`, for a few shapes of input. Any other shape runs eagerly.

Each layer is one whole graph, and like layers share theirs. So compiling takes as long for 24 layers as for one, and
DDP still gets each layer's gradients while the earlier ones are being computed.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ner_trainer.runtime.kernels import READ_SLOTS
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import compiling_layers, layers_of

MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


class Shape(NamedTuple):
    """What decides which compiled graph an input needs."""

    rows: int
    length: int
    packed: bool  # its mask differs
    masked: bool  # transformers drops a mask that hides nothing, and the layers then have another graph

    @classmethod
    def of(cls, inputs: Inputs) -> "Shape":
        """Describe inputs that are still on the host, where reading the mask does not wait for a GPU."""
        (rows, length), packed = inputs["input_ids"].shape, "segments" in inputs
        return cls(rows, length, packed, packed or not inputs["attention_mask"].all())


class CompiledLayers:
    """Patches each layer to run compiled on inputs of the given shapes, until `close`."""

    def __init__(self, model: nn.Module, shapes: Collection[Shape], backend: str, mode: str | None) -> None:
        self.shapes, self.selected = shapes, False
        self.uses_cuda_graphs = backend == "cudagraphs" or mode in MODES_WITH_CUDA_GRAPHS
        with ExitStack() as stack:
            stack.enter_context(compiling_layers())
            for layer in layers_of(model):
                compiled = torch.compile(layer.forward, fullgraph=True, dynamic=False, backend=backend, mode=mode)
                stack.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(self._forward, layer.forward, compiled)
            if self.uses_cuda_graphs:
                stack.callback(torch.compiler.reset)  # nothing else frees their memory
            self.close = stack.pop_all().close

    def select(self, inputs: Inputs | None) -> None:
        """Choose compiled or eager layers by the shape of `inputs`. Call this before each forward pass.

        The choice holds until the next call, since backward may run the layers again.
        """
        self.selected = inputs is not None and Shape.of(inputs) in self.shapes
        if self.selected and self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def _forward(self, eager: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer compiled or eagerly, as `select` chose."""
        if not self.selected:
            return eager(*args, **kwargs)
        kwargs.pop(READ_SLOTS, None)  # their number varies
        return compiled(*args, **kwargs)
