"""The optimizer's settings, and the learning rate as a function of the step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import get_scheduler

from ner_trainer.config import TrainConfig

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
# BERT's own epsilon. With torch's 1e-8, Adam blows the rounding noise in gradients that should be zero (attention's
# key biases) up to whole steps, and those weights then depend on how the batch was cut.
SETTINGS: dict[str, dict[str, Any]] = {"adamw": {"eps": 1e-6, "fused": True}, "sgd": {}}
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


def optimizer_arguments(parameters: Iterable[torch.nn.Parameter], config: TrainConfig) -> dict[str, Any]:
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # The rate is set before each step.
    return {"params": [group for group in groups if group["params"]], "lr": 0.0, **SETTINGS[config.optim]}


def learning_rate_schedule(config: TrainConfig, total_steps: int) -> Callable[[int], float]:
    """A pure function, so there is no scheduler state to save or to step once per process."""
    warmup = int(config.warmup_ratio * total_steps) if config.num_warmup_steps is None else config.num_warmup_steps
    name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
    scheduler: Any = get_scheduler(name, torch.optim.SGD([torch.zeros(0)]), warmup, total_steps)
    factor = scheduler.lr_lambdas[0]
    return lambda step: config.learning_rate * float(factor(step))
