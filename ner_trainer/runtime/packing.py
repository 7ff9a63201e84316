"""Several sequences a row: positions restart, and a block-diagonal mask keeps them from seeing each other."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.errors import first_line
from ner_trainer.runtime.kernels.bert import READ_SLOTS
from ner_trainer.runtime.rows import Arrays, fill_rows

Inputs = dict[str, Tensor]

# Rounding differs by about 1e-6 of the largest logit; a wrong mask or position, by far more.
TOLERANCE = 1e-4


def lay_out(rows: Sequence[Sequence[ArrayLike]], length: int, pad_id: int) -> dict[str, Tensor]:
    """Tensors for `run_model`, from each row's sequences of subword ids."""
    return as_tensors(fill_rows(rows, length, pad_id))


def as_tensors(arrays: Arrays) -> Inputs:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class _Interface(NamedTuple):
    """How a model takes its rows."""

    arguments: frozenset[str]
    first_position: int
    is_causal: bool


_interfaces: WeakKeyDictionary[PreTrainedModel, _Interface] = WeakKeyDictionary()


def read_slots(model: PreTrainedModel, inputs: Inputs, slots: Tensor) -> Tensor:
    """The model's first output at these slots of the flattened rows. A lean last layer computes no others."""
    hint = {READ_SLOTS: slots} if getattr(model, "takes_read_slots", False) else {}
    return run_model(model, inputs, **hint).flatten(0, 1).index_select(0, slots)


def run_model(model: PreTrainedModel, inputs: Inputs, **arguments: Any) -> Tensor:
    """The model's first output, a vector a slot, for packed and for padded rows."""
    interface = _interfaces.get(model) or _interfaces.setdefault(model, _inspect(model))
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


def _inspect(model: PreTrainedModel) -> _Interface:
    is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return _Interface(frozenset(inspect.signature(model.forward).parameters), first_position(model), is_causal)


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa's family numbers positions from one past the padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else int(padding_index) + 1


def additive_mask(model: PreTrainedModel, allowed: Tensor) -> Tensor:
    """A boolean mask is silently wrong under eager attention."""
    # A GPU's fused attention takes a mask only in the queries' type, and autocast would cast it in every layer.
    casts = allowed.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if casts else model.dtype
    return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)


def _block_mask(model: PreTrainedModel, segments: Tensor, is_causal: bool) -> Tensor | dict[str, Tensor]:
    allowed = segments[:, None, :, None] == segments[:, None, None, :]  # padding sees padding, so no row is empty
    if is_causal:
        allowed = allowed.tril()
    if model.config.model_type == "modernbert":
        near = allowed.tril(model.config.sliding_window).triu(-model.config.sliding_window)
        return {"full_attention": additive_mask(model, allowed), "sliding_attention": additive_mask(model, near)}
    return additive_mask(model, allowed)


@torch.no_grad()
def packing_fault(model: PreTrainedModel, longest: int) -> str | None:
    """Why packing would change this model's logits, or None. A long input shows windows that a short one hides."""
    random = np.random.RandomState(0)
    vocabulary = np.setdiff1d(np.arange(model.config.vocab_size), [getattr(model.config, "pad_token_id", None) or 0])
    # The row is as long as the longest example, as in training, and ends in padding.
    sequences = [random.choice(vocabulary, size) for size in (3, max(2, longest - 6), 2)]
    length = sum(map(len, sequences))
    model.eval()
    expected = torch.cat([run_model(model, lay_out([[ids]], len(ids), 0))[0] for ids in sequences])
    return fault_in_packed(lambda: run_model(model, lay_out([sequences], length + 1, 0))[0, :length], expected)


def fault_in_packed(run_packed: Callable[[], Tensor], expected: Tensor) -> str | None:
    try:
        packed = run_packed()
    except Exception as error:  # each architecture rejects such a mask in its own way
        return f"it rejects packed rows ({first_line(error)[:80]})"
    difference = float((packed - expected).abs().max() / expected.abs().max())
    return None if difference <= TOLERANCE else f"packed rows change its logits by {difference:.1e} of their size"
