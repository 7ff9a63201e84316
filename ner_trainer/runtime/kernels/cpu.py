"""With dropout, torch's attention on a CPU falls back on float32 and on its slow dropout. This one does neither."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ner_trainer.runtime.kernels.dropout import cpu_dropout
from ner_trainer.runtime.pretrained import quiet_transformers

NAME = "ner_trainer_cpu"


def use_cpu_attention(model: PreTrainedModel) -> None:
    """Under a name of its own, so that no other model is affected."""
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        with quiet_transformers():
            model.set_attn_implementation(NAME)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> Any:
    rate, causal = settings.get("dropout"), settings.get("is_causal") or getattr(module, "is_causal", True)
    unusual = any(settings.get(name) is not None for name in ("softcap", "position_bias"))
    if not rate or unusual or key.shape[1] != query.shape[1] or (causal and attention_mask is None):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **settings)
    scores = (query @ key.mT).float().mul_(settings.get("scaling") or query.shape[-1] ** -0.5)
    if attention_mask is not None:
        if attention_mask.dtype == torch.bool:
            attention_mask = torch.where(attention_mask, 0.0, torch.finfo(scores.dtype).min)
        scores += attention_mask
    weights = cpu_dropout(scores.softmax(-1).to(value.dtype), rate)
    return (weights @ value).transpose(1, 2).contiguous(), None
