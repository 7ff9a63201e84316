"""The model that trains: the task's own, or with LoRA adapters that are merged away on save."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ner_trainer.config import TrainConfig
from ner_trainer.engine.task import Workload
from ner_trainer.errors import InputError


def build_trainable(task: Workload, config: TrainConfig, *, pretrained: bool = True) -> PreTrainedModel:
    torch.default_generator.manual_seed(config.seed)  # new weights are the same on every rank and in every build
    model = task.build_model(pretrained=pretrained)
    if config.lora_rank:
        _add_lora(model, config.lora_rank)
    if config.gradient_checkpointing:
        enable_gradient_checkpointing(model)
    return model


def enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{model.config.model_type} models have no gradient checkpointing. Drop the option.")
    model.activation_checkpointing_enable({"use_reentrant": False})  # the reentrant kind hides parameters from DDP


def trainable_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def head_parameters(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    body = set(model.base_model.parameters())
    return [parameter for parameter in model.parameters() if parameter not in body]


def merge_adapters(model: PreTrainedModel) -> None:
    """Fold the adapters, if any, into the weights, and leave a plain transformers model."""
    if not hasattr(model, "peft_config"):
        return
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            layer: Any = module
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    del model.peft_config


def _add_lora(model: PreTrainedModel, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    body, head = set(model.base_model.modules()), head_parameters(model)
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, torch.nn.Linear | Conv1D)}
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(linear), fan_in_fan_out=transposed)
    inject_adapter_in_model(settings, model)
    for parameter in head:  # it is new, so it trains whole
        parameter.requires_grad_(True)
