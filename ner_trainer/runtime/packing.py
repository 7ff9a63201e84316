"""Forward passes over packed or padded rows, eager or compiled, and prediction that survives running out of memory.

A packed row holds several sequences: their positions restart, and a block-diagonal mask keeps them apart.

Each layer is one whole graph, and like layers share theirs. So compiling takes as long for 24 layers as for one, and
DDP still gets each layer's gradients while the earlier ones are being computed.
"""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedModel

from ner_trainer.console import EVERY_RANK, log
from ner_trainer.errors import InputError, TrainingError, first_line
from ner_trainer.runtime.batching import (
    CPU_TOKENS,
    GROUPED_BY_LENGTH,
    MAX_TOKEN_BUDGET,
    Arrays,
    Cut,
    MicroBatch,
    Sizes,
    TokenBudget,
    fill_rows,
)
from ner_trainer.runtime.devices import (
    DTYPES,
    NEED_AUTOCAST,
    autocast,
    choose_device,
    choose_precision,
    is_out_of_memory,
    native_precision,
    precision_for_model,
    release_memory,
    without_cudnn_attention,
)
from ner_trainer.runtime.kernels import READ_SLOTS, SEQUENCE_LENGTHS, has_fused_layers
from ner_trainer.runtime.platform import reuse_freed_tensors
from ner_trainer.runtime.pretrained import compiling_layers, layers_of

Inputs = dict[str, Tensor]

# Rounding differs by about 1e-6 of the largest logit; a wrong mask or position, by far more.
TOLERANCE = 1e-4

# Returns an array for each example, or a tuple that starts with a number.
Forward = Callable[[PreTrainedModel, Inputs], list[Any]]


MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def lay_out(rows: Sequence[Sequence[ArrayLike]], length: int, pad_id: int) -> Inputs:
    """Make the inputs of `run_model` from each row's sequences of subword ids."""
    return as_tensors(fill_rows(rows, length, pad_id))


def as_tensors(arrays: Arrays) -> Inputs:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class _Interface(NamedTuple):
    """How a model takes its rows."""

    arguments: frozenset[str]
    first_position: int
    is_causal: bool


_interfaces: WeakKeyDictionary[PreTrainedModel, _Interface] = WeakKeyDictionary()


def run_model(model: PreTrainedModel, inputs: Inputs, **arguments: Any) -> Tensor:
    """Run the model on packed or padded rows, and return its first output: a vector for each slot."""
    interface = _interfaces.get(model) or _interfaces.setdefault(model, _inspect_interface(model))
    if "use_cache" in interface.arguments:
        arguments["use_cache"] = False
    if "segments" not in inputs:
        arguments["attention_mask"] = inputs["attention_mask"]
    else:
        arguments["attention_mask"] = _block_mask(model, inputs["segments"], interface.is_causal)
        if "position_ids" in interface.arguments:  # T5's positions are relative, and need no restart
            arguments["position_ids"] = inputs["positions"] + interface.first_position
    output: Tensor = model(input_ids=inputs["input_ids"], **arguments)[0]
    return output


def read_slots(model: PreTrainedModel, inputs: Inputs, slots: Tensor) -> Tensor:
    """Run the model, and return its first output at these slots of the flattened rows. It may compute no others."""
    hint = {READ_SLOTS: slots} if has_fused_layers(model) else {}
    return run_model(model, inputs, **hint).flatten(0, 1).index_select(0, slots)


def read_end_to_end(model: PreTrainedModel, inputs: Inputs, slots: Tensor, lengths: Sequence[int]) -> Tensor:
    """Run a model with fused layers on one unpadded row of sequences, and return its output at these slots."""
    ids = inputs["input_ids"]
    output: Tensor = model(
        input_ids=ids,
        position_ids=inputs["positions"] + first_position(model),
        token_type_ids=torch.zeros_like(ids),  # the model's own are only as long as its positions
        **{READ_SLOTS: slots, SEQUENCE_LENGTHS: lengths},
    )[0]
    return output[0].index_select(0, slots)


def as_packed(arrays: Arrays) -> Arrays:
    """Give rows of one sequence each the segments and positions of packed rows, in place of their mask."""
    if "segments" in arrays:
        return arrays
    mask = arrays["attention_mask"]
    rest = {name: array for name, array in arrays.items() if name != "attention_mask"}
    return rest | {"segments": mask, "positions": np.arange(mask.shape[1]) * mask}


def _inspect_interface(model: PreTrainedModel) -> _Interface:
    """Find the model's arguments, its first position, and whether its attention is causal."""
    is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return _Interface(frozenset(inspect.signature(model.forward).parameters), first_position(model), is_causal)


def first_position(model: PreTrainedModel) -> int:
    """Return the id of a sequence's first position: 0, or one past the padding index in RoBERTa's family."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else int(padding_index) + 1


def additive_mask(model: PreTrainedModel, allowed: Tensor) -> Tensor:
    """Turn a boolean attention mask into an additive one. A boolean one is silently wrong under eager attention."""
    # A GPU's fused attention takes a mask only in the queries' type, and autocast would cast it in every layer.
    casts = allowed.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if casts else model.dtype
    return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)


def _block_mask(model: PreTrainedModel, segments: Tensor, is_causal: bool) -> Tensor | dict[str, Tensor]:
    """Build the attention mask that keeps each slot of a packed row within its own sequence."""
    allowed = segments[:, None, :, None] == segments[:, None, None, :]  # padding sees padding, so no row is empty
    if is_causal:
        allowed = allowed.tril()
    if model.config.model_type == "modernbert":
        near = allowed.tril(model.config.sliding_window).triu(-model.config.sliding_window)
        return {"full_attention": additive_mask(model, allowed), "sliding_attention": additive_mask(model, near)}
    return additive_mask(model, allowed)


@torch.no_grad()
def packing_fault(model: PreTrainedModel, longest: int) -> str | None:
    """Try the model on a packed row. Return the reason why packing changes its logits, or None if it does not.

    The row is long, since a short one would hide a sliding window.
    """
    random = np.random.RandomState(0)
    vocabulary = np.setdiff1d(np.arange(model.config.vocab_size), [getattr(model.config, "pad_token_id", None) or 0])
    # The row is as long as the longest example, as in training, and ends in padding.
    sequences = [random.choice(vocabulary, size) for size in (3, max(2, longest - 6), 2)]
    length = sum(map(len, sequences))
    model.eval()
    expected = torch.cat([run_model(model, lay_out([[ids]], len(ids), 0))[0] for ids in sequences])
    return fault_in_packed(lambda: run_model(model, lay_out([sequences], length + 1, 0))[0, :length], expected)


def fault_in_packed(run_packed: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Call `run_packed`. Return how it failed or differed from `expected`, or None if the two agree."""
    try:
        packed = run_packed()
    except Exception as error:  # each architecture rejects such a mask in its own way
        return f"it rejects packed rows ({first_line(error)[:80]})"
    difference = float((packed - expected).abs().max() / expected.abs().max())
    return None if difference <= TOLERANCE else f"packed rows change its logits by {difference:.1e} of their size"


@torch.no_grad()
def predict_examples(
    predict: Callable[[MicroBatch], list[Any]],
    indices: Sequence[int],
    sizes: Sizes,
    budget: TokenBudget,
    device: torch.device,
    cut: Cut = GROUPED_BY_LENGTH.cut,
) -> list[Any]:
    """Return a prediction for each of `indices`, halving the budget whenever memory runs out.

    By default examples run grouped by length, which works with any model.
    """
    predictions: dict[int, Any] = {}
    pending = deque(cut(indices, sizes, budget.max_tokens))
    while pending:
        micro_batch = pending.popleft()
        try:
            predictions.update(zip(micro_batch.examples, predict(micro_batch), strict=True))
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only outside `except` has the traceback let go of the activations.
        release_memory(device)
        if not budget.shrink(micro_batch):
            raise TrainingError(
                f"Out of memory while predicting one window of {micro_batch.length} subwords. Lower --max_length."
            )
        budget.recoveries += 1
        log.warning(f"Out of memory while predicting; going on with {budget.max_tokens} tokens.", extra=EVERY_RANK)
        left = [index for index in indices if index not in predictions]
        pending = deque(cut(left, sizes, budget.max_tokens))
    return [predictions[index] for index in indices]


class TorchRuntime:
    """A PyTorch model on one device, cast to the precision that it predicts in."""

    def __init__(
        self, load: Callable[[], PreTrainedModel], forward: Forward, device: str | None, precision: str
    ) -> None:
        self.device, self.forward = choose_device(device), forward
        on_gpu = self.device.type == "cuda"
        self.max_tokens = MAX_TOKEN_BUDGET["cuda"] if on_gpu else CPU_TOKENS
        chosen = choose_precision(precision, native_precision(self.device), on_gpu=on_gpu)
        self.model = load().eval()
        self.precision = precision_for_model(chosen, precision, self.model.config.model_type)
        # Autocast alone would cast the weights anew for every batch, and the activations between every two layers.
        # fp16 lacks the range for more than the matrices; buffers, such as rotary frequencies, need their precision.
        self.autocasts = self.precision != "bf16" or self.model.config.model_type in NEED_AUTOCAST
        for layer in self.model.modules():
            if not self.autocasts or isinstance(layer, torch.nn.Linear):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.to(DTYPES[self.precision])
        torch.nn.Module.to(self.model, self.device)
        reuse_freed_tensors()

    def __call__(self, inputs: Inputs) -> list[Any]:
        """Run `forward` on the inputs, and refuse results that are not finite."""
        with self.inferring():
            results = self.forward(self.model, {name: tensor.to(self.device) for name, tensor in inputs.items()})
        for result in results:
            self.require_finite(result[0] if isinstance(result, tuple) else result)
        return results

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Run the block without gradients, in the model's precision."""
        # Weights in bf16 need no autocast, which would only cast up and down around each norm.
        precision = self.precision if self.autocasts else "no"
        with torch.inference_mode(), autocast(self.device, precision), without_cudnn_attention():
            yield

    def require_finite(self, outputs: ArrayLike) -> None:
        """Refuse the model's outputs unless all are finite."""
        if np.isfinite(outputs).all():
            return
        if self.precision == "fp16":
            raise InputError("This model overflows in fp16, as T5 does. Pass --mixed_precision no.")
        raise InputError("This model's output is not finite, so its weights are broken. Train or fetch it again.")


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
