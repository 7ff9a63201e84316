"""Run a forward and a backward pass on tensors that have shapes but no data, and count the bytes they would take."""

import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.initialization import no_init_weights

from ner_trainer.config import Precision, TrainConfig
from ner_trainer.console import log
from ner_trainer.engine.adapters import build_trainable
from ner_trainer.engine.batching import MicroBatch
from ner_trainer.engine.precision import autocast
from ner_trainer.engine.pretrained import quiet_transformers
from ner_trainer.engine.task import Workload
from ner_trainer.engine.tuning import tune_model
from ner_trainer.errors import first_line

# Floats kept for each token, layer and hidden unit in a plain transformer.
RULE_OF_THUMB = 24


class DryRun:
    def __init__(self, task: Workload, config: TrainConfig, device_type: str, precision: Precision) -> None:
        self.task, self.on_gpu, self.precision = task, device_type == "cuda", precision
        with quiet_transformers(), torch.device("meta"), no_init_weights():
            self.model = build_trainable(task, config, pretrained=False).train()
            self.model.tie_weights()
        tune_model(self.model, device_type)

    def activation_bytes(self, micro_batch: MicroBatch) -> int:
        """The peak above weights, gradients and optimizer state."""
        try:
            with quiet_transformers():
                return self._trace(micro_batch)
        except Exception as error:  # a model that branches on its data cannot run without any
            log.info(f"This model cannot be dry-run ({first_line(error)[:80]}), so its memory is a rough guess.")
            sizes = self.model.config
            return int(4 * RULE_OF_THUMB * sizes.hidden_size * sizes.num_hidden_layers * micro_batch.cost)

    def _trace(self, micro_batch: MicroBatch) -> int:
        inputs = self.task.splits["train"].collate(micro_batch)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fixed = _give_fake_tensors(self.model)
            inputs = {name: mode.from_tensor(tensor) for name, tensor in inputs.items()}
            with _LiveBytes(fixed) as live, _GpuKernels() if self.on_gpu else nullcontext():
                with autocast(torch.device("cpu"), self.precision):
                    loss = (self.task.coupling.embed if self.task.coupling else self.task.loss)(
                        self.model, inputs
                    ).sum()
                loss.backward()
        return int(live.peak)


def _give_fake_tensors(model: torch.nn.Module) -> list[Tensor]:
    """On the CPU, since autocast passes the meta device by, and with gradients in place, as in training."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if old not in made:  # tied weights stay tied
                made[old] = torch.empty(old.shape, dtype=old.dtype)
                if isinstance(old, torch.nn.Parameter):
                    made[old] = torch.nn.Parameter(made[old], old.requires_grad)
                    made[old].grad = torch.empty(old.shape, dtype=old.dtype) if old.requires_grad else None
            setattr(module, name, made[old])
    return [tensor for new in made.values() for tensor in (new, new.grad) if tensor is not None]


class _LiveBytes(TorchDispatchMode):
    def __init__(self, uncounted: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in uncounted)
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.known:
                self.known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


class _GpuKernels(TorchFunctionMode):
    """Keep what a GPU keeps: its fused attention stores no matrix even with dropout, and its masks are bytes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        elif func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)
