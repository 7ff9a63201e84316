"""Faster dropout, attention and BERT layers, with the same mathematics.

They change the model that trains or predicts, never the saved one.
"""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ner_trainer.runtime.pretrained import layers_of, quiet_transformers

LEVELS = 2**16  # the values of a dropout draw
CPU_ATTENTION = "ner_trainer_cpu"
ATTENTIONS = AttentionInterface()  # torch 2.7 cannot compile the making of one

BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
# Arguments of the model, which transformers hands on to each layer.
READ_SLOTS = "read_slots"
SEQUENCE_LENGTHS = "sequence_lengths"  # in place of a mask, for one row that holds sequences end to end


def use_cpu_kernels(model: PreTrainedModel, device_type: str) -> None:
    """Give a model that trains on a CPU our faster attention and dropout. A GPU has fused kernels for both."""
    if device_type != "cpu":
        return
    use_cpu_attention(model)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, CpuDropout(module.p).train(module.training))


def _draw_int16(like: Tensor) -> Tensor:
    """Draw a uniform int16 for each element of `like`, four from each 64-bit draw."""
    draws = torch.empty((like.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    return draws.view(torch.int16)[: like.numel()].view(like.shape)


# The compiler cannot trace `random_`, and its own generator is slower.
_opaque_draw = torch.library.custom_op("ner_trainer::draw", _draw_int16, mutates_args=())
_opaque_draw.register_fake(lambda like: like.new_empty(like.shape, dtype=torch.int16))


def cpu_dropout(values: Tensor, rate: float) -> Tensor:
    """Apply dropout with one 64-bit draw for four elements. torch draws for each element, on one thread."""
    if not (dropped := min(round(rate * LEVELS), LEVELS - 1)):
        return values
    draw = _opaque_draw if torch.compiler.is_compiling() else _draw_int16
    kept = draw(values.detach()) >= dropped - LEVELS // 2
    return (values * kept.view(torch.uint8)).mul_(LEVELS / (LEVELS - dropped))  # bytes cast ten times as fast as bools


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return cpu_dropout(input, self.p) if self.training else input


def use_cpu_attention(model: PreTrainedModel) -> None:
    """Switch a model from sdpa to `_attend`, registered under its own name so that no other model is affected."""
    AttentionInterface.register(CPU_ATTENTION, _attend)
    AttentionMaskInterface.register(CPU_ATTENTION, AttentionMaskInterface()["sdpa"])
    # Some versions of transformers pass it on to neither of T5's stacks.
    stacks = (model.get_encoder(), model.get_decoder()) if model.config.is_encoder_decoder else ()
    for part in (model, *stacks):
        if isinstance(part, PreTrainedModel) and part.config._attn_implementation == "sdpa":
            with quiet_transformers():
                part.set_attn_implementation(CPU_ATTENTION)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> Any:
    """Compute attention with `cpu_dropout`. With dropout, torch's falls back on float32 and on its slow dropout."""
    rate, causal = settings.get("dropout"), settings.get("is_causal") or getattr(module, "is_causal", True)
    unusual = settings.get("softcap") is not None or key.shape[1] != query.shape[1]
    if not rate or unusual or (causal and attention_mask is None):
        return ATTENTIONS["sdpa"](module, query, key, value, attention_mask, **settings)
    scores = (query @ key.mT).float().mul_(settings.get("scaling") or query.shape[-1] ** -0.5)
    if (bias := settings.get("position_bias")) is not None:  # T5's
        scores += bias
    if attention_mask is not None:
        if attention_mask.dtype == torch.bool:
            attention_mask = torch.where(attention_mask, 0.0, torch.finfo(scores.dtype).min)
        scores += attention_mask
    weights = cpu_dropout(scores.softmax(-1).to(value.dtype), rate)
    return (weights @ value).transpose(1, 2).contiguous(), None


def add_embedding_gradients_in_place(model: PreTrainedModel) -> None:
    """Make a CPU's input embeddings give sparse gradients, which are added in place to the dense one.

    No table of zeros is then made for a few rows. Call this once the gradients exist: DDP would otherwise expect sparse
    ones.
    """
    weight = getattr(model.get_input_embeddings(), "weight", None)
    for table in model.modules():  # an encoder and a decoder have one each, over the same weight
        if type(table) is nn.Embedding and table.weight is weight and weight.device.type == "cpu":
            table.sparse = True


def use_fused_layers(model: PreTrainedModel) -> None:
    """Give the layers of a BERT-family model `_fused_forward`, unless adapters wrap their projections."""
    config, layers = model.config, layers_of(model.base_model)
    if config.model_type not in BERT_FAMILY or config.is_decoder or config._attn_implementation not in ATTENTIONS:
        return
    if all(type(projection) is nn.Linear for layer in layers for projection in _projections(layer)):
        for layer in layers:
            layer.__class__ = _fused_subclass(layer.__class__)  # type: ignore[arg-type]
            layer.is_last = layer is layers[-1]  # type: ignore[assignment]
        model.takes_read_slots = True  # type: ignore[assignment]


def has_fused_layers(model: PreTrainedModel) -> bool:
    """Tell whether `use_fused_layers` has changed this model."""
    return getattr(model, "takes_read_slots", False)


@cache
def _fused_subclass(layer_class: type) -> type:
    """Derive a layer class with `_fused_forward`. transformers checkpoints the `forward` of a layer's class."""

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        """Tell pickle how to make this class again, since no module has it under a name."""
        return _new_fused_layer, (layer_class,), layer.__getstate__()

    return type(layer_class.__name__, (layer_class,), {"forward": _fused_forward, "__reduce_ex__": reduce})


def _new_fused_layer(layer_class: type) -> object:
    return object.__new__(_fused_subclass(layer_class))


def _projections(layer: Any) -> tuple[nn.Linear, ...]:
    """Return a layer's query, key and value projections."""
    attention = layer.attention.self
    return attention.query, attention.key, attention.value


def _fused_forward(layer: Any, hidden: Tensor, attention_mask: Tensor | None, *_: Any, **kwargs: Any) -> Tensor:
    """Run a BERT layer in fewer operations, with its own modules.

    The last layer finishes only the slots that will be read.
    """
    attention = layer.attention.self
    residual = hidden.flatten(0, 1)  # a linear layer would flatten and unflatten each time
    heads = [part.transpose(1, 2) for part in _project(layer, residual, hidden.shape[:2])]
    if lengths := kwargs.get(SEQUENCE_LENGTHS):
        context = _attend_end_to_end(heads, lengths).view(residual.shape)
    else:
        attend = ATTENTIONS[attention.config._attn_implementation]
        rate = attention.dropout.p if layer.training else 0.0
        context = attend(attention, *heads, attention_mask, dropout=rate)[0].reshape(residual.shape)
    if (slots := kwargs.get(READ_SLOTS) if layer.is_last else None) is not None:
        context, residual = context.index_select(0, slots), residual.index_select(0, slots)
    attended = layer.attention.output(context, residual)
    output: Tensor = layer.output(layer.intermediate(attended), attended)
    if slots is not None:
        output = output.new_zeros(hidden.shape[:2].numel(), output.shape[1]).index_copy_(0, slots, output)
    return output.view(hidden.shape)


def _project(layer: Any, hidden: Tensor, rows_and_slots: Sequence[int]) -> Sequence[Tensor]:
    """Return the queries, keys and values of flattened rows, each by row, slot and head."""
    projections, heads = _projections(layer), layer.attention.self.num_attention_heads
    # One product for all three shortens a GPU's backward pass. Anywhere else, the joined weights only cost memory.
    if not layer.training or layer.attention.self.config._attn_implementation == CPU_ATTENTION:
        return [projection(hidden).view(*rows_and_slots, heads, -1) for projection in projections]
    weight, bias = torch.cat([part.weight for part in projections]), torch.cat([part.bias for part in projections])
    # Split before any transpose, so that backward joins the three in the product's own layout.
    return nn.functional.linear(hidden, weight, bias).view(*rows_and_slots, 3, heads, -1).unbind(2)


def _attend_end_to_end(heads: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Attend within each sequence of one row, with no mask. Neighbours of equal length make a batch."""
    contexts, start = [], 0
    for length, equals in groupby(lengths):
        end = start + length * len(list(equals))
        query, key, value = (part[0, :, start:end].unflatten(1, (-1, length)).transpose(0, 1) for part in heads)
        contexts.append(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(0, 1))
        start = end
    return torch.cat(contexts)
