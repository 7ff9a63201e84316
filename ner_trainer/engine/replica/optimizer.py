"""The optimizer's settings, and the learning rate as a function of the step."""

from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile
from typing import Any, cast

import torch
from transformers import PreTrainedModel, get_scheduler

from ner_trainer.config import TrainConfig
from ner_trainer.engine.model import head_parameters, trainable_parameters
from ner_trainer.runtime.pretrained import layers_of

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
# BERT's own epsilon. With torch's 1e-8, Adam blows the rounding noise in gradients that should be zero (attention's
# key biases) up to whole steps, and those weights then depend on how the batch was cut.
SETTINGS: dict[str, dict[str, Any]] = {"adamw": {"eps": 1e-6, "fused": True}, "sgd": {"fused": True}}
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


def optimizer_arguments(model: PreTrainedModel, config: TrainConfig) -> dict[str, Any]:
    """The rate is set before each step, to the schedule's times the group's `lr_multiplier`.

    A model whose head needs a higher rate than an encoder bears has that as `least_head_learning_rate`.
    """
    head = set(head_parameters(model)) if config.optim == "adamw" else set()
    multiplier = config.head_lr_multiplier
    if config.learning_rate:
        multiplier *= max(1, getattr(model, "least_head_learning_rate", 0) / config.learning_rate)
    groups, depths = defaultdict(list), _depths(model) if config.layer_lr_decay else {}
    for parameter in trainable_parameters(model).values():
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        slowing = (config.layer_lr_decay or 1.0) ** depths.get(parameter, 0)
        groups[decay, multiplier if parameter in head else slowing].append(parameter)
    settings = [{"params": group, "weight_decay": key[0], "lr_multiplier": key[1]} for key, group in groups.items()]
    return {"params": settings, "lr": 0.0, **SETTINGS[config.optim]}


def _depths(model: PreTrainedModel) -> dict[torch.nn.Parameter, int]:
    """0 for the top layer. What comes before the first layer, as embeddings do, lies one below that."""
    layers = layers_of(model)
    depths = {weight: depth for depth, layer in enumerate(reversed(layers)) for weight in layer.parameters()}
    return dict.fromkeys(takewhile(lambda weight: weight not in depths, model.parameters()), len(layers)) | depths


def learning_rate_schedule(config: TrainConfig, total_steps: int) -> Callable[[int], float]:
    """A pure function, so there is no scheduler state to save or to step once per process."""
    warmup = int(config.warmup_ratio * total_steps) if config.num_warmup_steps is None else config.num_warmup_steps
    name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
    scheduler: Any = get_scheduler(name, torch.optim.SGD([torch.zeros(0)]), warmup, total_steps)
    factor = scheduler.lr_lambdas[0]
    return lambda step: cast(float, config.learning_rate) * float(factor(step))
