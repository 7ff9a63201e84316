"""The model that trains, its optimizer, and the options whose defaults depend on the model and on the data.

The model is the task's own, or that with LoRA adapters, which are merged away when it is saved.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel, get_scheduler
from transformers.pytorch_utils import Conv1D

from ner_trainer.config import (
    DEFAULT_EPOCHS,
    MAX_EPOCHS,
    MAX_VALIDATIONS,
    MIN_STEPS,
    Sharding,
    TrainConfig,
    global_batch_size,
)
from ner_trainer.console import log
from ner_trainer.engine.task import Task
from ner_trainer.errors import InputError
from ner_trainer.runtime.kernels import use_cpu_kernels, use_fused_layers
from ner_trainer.runtime.pretrained import checkpoint_activations, layers_of, quiet_transformers, without_launch_config

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
# BERT's own epsilon. With torch's 1e-8, Adam blows the rounding noise in gradients that should be zero (attention's
# key biases) up to whole steps, and those weights then depend on how the batch was cut.
OPTIMIZER_SETTINGS: dict[str, dict[str, Any]] = {"adamw": {"eps": 1e-6, "fused": True}, "sgd": {"fused": True}}
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}

# docs/performance.md has the evidence for the defaults of these.
DERIVED_OPTIONS = ("num_train_epochs", "learning_rate", "eval_steps", "layer_lr_decay")
# By the weights in a model's layers: MiniLM has 11 million, distilbert 43, bert-base 85 and bert-large 302.
LEARNING_RATES = {20e6: 3e-4, 60e6: 1e-4, 200e6: 5e-5, 600e6: 2e-5, math.inf: 1e-5}
LORA_FACTOR = 5


def build_trainable(task: Task, config: TrainConfig, *, pretrained: bool = True) -> PreTrainedModel:
    """Build the task's model, with the adapters and the gradient checkpointing that the options ask for."""
    torch.default_generator.manual_seed(config.seed)  # new weights are the same on every rank and in every build
    with without_launch_config():  # a task of the user's own calls transformers by itself
        model = task.build_model(pretrained=pretrained)
    if pretrained:
        _refuse_missing_weights(model)
    if config.lora_rank:
        _add_lora(model, config.lora_rank)
    if config.gradient_checkpointing:
        enable_gradient_checkpointing(model)
    return model


def tune_for_training(model: PreTrainedModel, task: Task, device_type: str, sharding: Sharding) -> None:
    """Swap in the faster kernels and leaner layers that this device, task and sharding allow."""
    use_cpu_kernels(model, device_type)
    # Only a task that packs promises not to look inside the layers. FSDP and ZeRO-3 watch their calls and outputs.
    if task.packs and sharding not in ("fsdp", "zero3"):
        use_fused_layers(model)


def build_skeleton(task: Task) -> PreTrainedModel:
    """Build the task's model with shapes and no values, which costs no memory."""
    with quiet_transformers(), torch.device("meta"), torch.random.fork_rng([]):
        return task.build_model(pretrained=False)


def enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{model.config.model_type} models have no gradient checkpointing. Drop the option.")
    checkpoint_activations(model, use_reentrant=False)  # the reentrant kind hides parameters from DDP


def trainable_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def persistent_buffers(model: torch.nn.Module) -> list[str]:
    """List the names of the buffers that are saved with a model, as a batch norm's statistics are."""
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


def refuse_changed_base(task: Task, config: TrainConfig, saved: Path) -> None:
    """Refuse to resume a LoRA run on other frozen weights than those in the model that it has `saved`.

    This is for a run that recorded neither a commit nor a hash of its starting model. Its checkpoints lack the weights.
    """
    weights = build_trainable(task, config).named_parameters()
    frozen = {name: weight for name, weight in weights if not weight.requires_grad}
    same: list[bool] = []
    for path in saved.glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            # A layer with adapters is saved merged, and under another name, so it is left out.
            for name in frozen.keys() & file.keys():
                was = file.get_tensor(name)
                same.append(was.shape == frozen[name].shape and torch.allclose(frozen[name].to(was), was, atol=1e-4))
    if not all(same):
        raise InputError(
            f"{config.model_name_or_path} has other weights than when this run began, so its LoRA adapters no longer "
            "fit. Start again in another --output_dir, or with --overwrite_output_dir."
        )
    if not same:
        log.warning(
            f"This run has no record of the weights of {config.model_name_or_path} that its LoRA adapters were trained "
            "on. If those have changed since it began, start again with --overwrite_output_dir."
        )


def _refuse_missing_weights(model: PreTrainedModel) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or hasattr(tensor, "ds_id"):
            raise InputError(
                f"The model was loaded without the values of {name}, as under a device_map or DeepSpeed's zero.Init. "
                "Load it whole, and create no Accelerator or TrainingArguments before `train`: --sharding splits it."
            )


def _add_lora(model: PreTrainedModel, rank: int) -> None:
    """Add adapters to the linear layers of the model's body, and freeze all else but the head."""
    from peft import LoraConfig, inject_adapter_in_model

    body, head = set(model.base_model.modules()), head_parameters(model)
    body.discard(model.get_output_embeddings())  # T5's is tied to the embeddings, which merging would change
    linear = {name: m for name, m in model.named_modules() if m in body and isinstance(m, torch.nn.Linear | Conv1D)}
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(linear), fan_in_fan_out=transposed)
    inject_adapter_in_model(settings, model)
    for parameter in head:  # it is new, so it trains whole
        parameter.requires_grad_(True)


def optimizer_arguments(model: PreTrainedModel, config: TrainConfig) -> dict[str, Any]:
    """Group the parameters by weight decay and rate, and return the optimizer's keyword arguments.

    The rate is set before each step, to the schedule's times the group's `lr_multiplier`.
    A model whose head needs a higher rate than an encoder bears has that as `min_head_learning_rate`.
    """
    head = set(head_parameters(model)) if config.optim == "adamw" else set()
    multiplier = config.head_lr_multiplier
    if config.learning_rate:
        multiplier *= max(1, getattr(model, "min_head_learning_rate", 0) / config.learning_rate)
    groups, depths = defaultdict(list), _layer_depths(model) if config.layer_lr_decay else {}
    for parameter in trainable_parameters(model).values():
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        by_depth = (config.layer_lr_decay or 1.0) ** depths.get(parameter, 0)
        groups[decay, multiplier if parameter in head else by_depth].append(parameter)
    settings = [{"params": group, "weight_decay": key[0], "lr_multiplier": key[1]} for key, group in groups.items()]
    return {"params": settings, "lr": 0.0, **OPTIMIZER_SETTINGS[config.optim]}


def _layer_depths(model: PreTrainedModel) -> dict[torch.nn.Parameter, int]:
    """Map each weight to its depth: 0 in the top layer. What precedes the first layer lies one below that."""
    layers = layers_of(model)
    depths = {weight: depth for depth, layer in enumerate(reversed(layers)) for weight in layer.parameters()}
    return dict.fromkeys(takewhile(lambda weight: weight not in depths, model.parameters()), len(layers)) | depths


def learning_rate_schedule(config: TrainConfig, total_steps: int) -> Callable[[int], float]:
    """Return the rate as a pure function of the step, so there is no scheduler state to save or to step."""
    warmup = int(config.warmup_ratio * total_steps) if config.num_warmup_steps is None else config.num_warmup_steps
    name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
    scheduler: Any = get_scheduler(name, torch.optim.SGD([torch.zeros(0)]), warmup, total_steps)
    factor = scheduler.lr_lambdas[0]
    return lambda step: cast(float, config.learning_rate) * float(factor(step))


def with_defaults(config: TrainConfig, task: Task, world_size: int) -> TrainConfig:
    """Fill in the options whose defaults depend on the size of the model and of the data."""
    steps_per_epoch = math.ceil(len(task.splits["train"].sizes) / global_batch_size(config, world_size))
    epochs = min(task.epochs_factor * max(DEFAULT_EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch)), MAX_EPOCHS)
    # Whoever counts epochs, or validations without a gain, expects one each epoch.
    is_counted = config.num_train_epochs or config.max_train_steps or config.early_stopping_patience
    epochs_apart = 1 if is_counted else math.ceil(epochs / MAX_VALIDATIONS)
    if not config.learning_rate:
        config = _with_default_learning_rate(config, task)
    return replace(
        config,
        num_train_epochs=config.num_train_epochs or (None if config.max_train_steps else epochs),
        layer_lr_decay=config.layer_lr_decay or None,
        eval_steps=config.eval_steps or (epochs_apart * steps_per_epoch if epochs_apart > 1 else None),
    )


def _with_default_learning_rate(config: TrainConfig, task: Task) -> TrainConfig:
    """Set the rate by the model's size. The smallest models' is too high for their lower layers, so it decays."""
    size = _count_layer_weights(task)
    rate = next(rate for limit, rate in LEARNING_RATES.items() if size < limit) * task.learning_rate_factor
    rate = min(rate, task.max_learning_rate)
    config = replace(config, learning_rate=round(rate * (LORA_FACTOR if config.lora_rank else 1), 10))
    if size < min(LEARNING_RATES) and config.optim == "adamw" and not (config.lora_rank or config.layer_lr_decay):
        return replace(config, layer_lr_decay=task.small_model_lr_decay)
    return config


def _count_layer_weights(task: Task) -> int:
    """Count the weights in the model's layers, a shared layer once for each time that it runs."""
    model = build_skeleton(task)
    layers = layers_of(model) or [model]
    size = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    return size * max(1, int(getattr(model.config, "num_hidden_layers", 1)) // len(layers))  # ALBERT repeats one layer
