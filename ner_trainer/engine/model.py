"""The model that trains: the task's own, or with LoRA adapters that are merged away on save."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ner_trainer.config import Sharding, TrainConfig
from ner_trainer.engine.task import Task
from ner_trainer.errors import InputError
from ner_trainer.runtime.compat import checkpoint_activations
from ner_trainer.runtime.kernels import tune_model
from ner_trainer.runtime.kernels.bert import use_lean_layers
from ner_trainer.runtime.pretrained import quiet_transformers, without_launch_config


def build_trainable(task: Task, config: TrainConfig, *, pretrained: bool = True) -> PreTrainedModel:
    torch.default_generator.manual_seed(config.seed)  # new weights are the same on every rank and in every build
    with without_launch_config():  # a task of the user's own calls transformers by itself
        model = task.build_model(pretrained=pretrained)
    if pretrained:
        _require_whole(model)
    if config.lora_rank:
        _add_lora(model, config.lora_rank)
    if config.gradient_checkpointing:
        enable_gradient_checkpointing(model)
    return model


def tune_for_training(model: PreTrainedModel, task: Task, device_type: str, sharding: Sharding) -> None:
    tune_model(model, device_type)
    # Only a task that packs promises not to look inside the layers. FSDP and ZeRO-3 watch their calls and outputs.
    if task.packs and sharding not in ("fsdp", "zero3"):
        use_lean_layers(model)


def build_skeleton(task: Task) -> PreTrainedModel:
    """The task's model with shapes and no values, which costs no memory."""
    with quiet_transformers(), torch.device("meta"), torch.random.fork_rng([]):
        return task.build_model(pretrained=False)


def enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{model.config.model_type} models have no gradient checkpointing. Drop the option.")
    checkpoint_activations(model, use_reentrant=False)  # the reentrant kind hides parameters from DDP


def trainable_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def persistent_buffers(model: torch.nn.Module) -> list[str]:
    """The names of those that are saved with it, as a batch norm's statistics are."""
    saved = model.state_dict()
    return [name for name, _ in model.named_buffers() if name in saved]


def set_buffer(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    """Set a buffer in place, since CUDA graphs are recorded anew for one that moves. Its shape may have changed."""
    buffer = model.get_buffer(name)
    if buffer.shape == value.shape:
        buffer.data.copy_(value)
    else:
        buffer.data = value.to(buffer, copy=True)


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


def _require_whole(model: PreTrainedModel) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or hasattr(tensor, "ds_id"):
            raise InputError(
                f"The model was loaded without the values of {name}, as under a device_map or DeepSpeed's zero.Init. "
                "Load it whole, and create no Accelerator or TrainingArguments before `train`: --sharding splits it."
            )


def _add_lora(model: PreTrainedModel, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    body, head = set(model.base_model.modules()), head_parameters(model)
    body.discard(model.get_output_embeddings())  # T5's is tied to the embeddings, which merging would change
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, torch.nn.Linear | Conv1D)}
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(linear), fan_in_fan_out=transposed)
    inject_adapter_in_model(settings, model)
    for parameter in head:  # it is new, so it trains whole
        parameter.requires_grad_(True)
