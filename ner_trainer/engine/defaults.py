"""The options whose defaults depend on the model and on the data. docs/performance.md has the evidence."""

import math
from dataclasses import replace

from ner_trainer.config import (
    DEFAULT_EPOCHS,
    LEAST_STEPS,
    MOST_EPOCHS,
    MOST_VALIDATIONS,
    TrainConfig,
    global_batch_size,
)
from ner_trainer.engine.model import build_skeleton
from ner_trainer.engine.task import Task
from ner_trainer.runtime.pretrained import layers_of

DERIVED = ("num_train_epochs", "learning_rate", "eval_steps", "layer_lr_decay")
# By the weights in a model's layers: MiniLM has 11 million, distilbert 43, bert-base 85 and bert-large 302.
LEARNING_RATES = {20e6: 3e-4, 60e6: 1e-4, 200e6: 5e-5, 600e6: 2e-5, math.inf: 1e-5}
LORA_FACTOR = 5


def with_defaults(config: TrainConfig, task: Task, world_size: int) -> TrainConfig:
    steps_per_epoch = math.ceil(len(task.splits["train"].sizes) / global_batch_size(config, world_size))
    epochs = min(max(DEFAULT_EPOCHS, math.ceil(LEAST_STEPS / steps_per_epoch)), MOST_EPOCHS)
    # Whoever counts epochs, or validations without a gain, expects one each epoch.
    is_counted = config.num_train_epochs or config.max_train_steps or config.early_stopping_patience
    epochs_apart = 1 if is_counted else math.ceil(epochs / MOST_VALIDATIONS)
    size = None if config.learning_rate else _size(task)
    return replace(
        config,
        num_train_epochs=config.num_train_epochs or (None if config.max_train_steps else epochs),
        learning_rate=config.learning_rate if size is None else _learning_rate(task, config, size),
        layer_lr_decay=config.layer_lr_decay or (None if size is None else _layer_lr_decay(task, config, size)),
        eval_steps=config.eval_steps or (epochs_apart * steps_per_epoch if epochs_apart > 1 else None),
    )


def _size(task: Task) -> int:
    model = build_skeleton(task)
    layers = layers_of(model) or [model]
    size = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    return size * max(1, int(getattr(model.config, "num_hidden_layers", 1)) // len(layers))  # ALBERT repeats one layer


def _layer_lr_decay(task: Task, config: TrainConfig, size: int) -> float | None:
    """A part of the smallest models' default rate, which is too high for their lower layers."""
    applies = size < min(LEARNING_RATES) and config.optim == "adamw" and not config.lora_rank
    return getattr(task, "small_model_lr_decay", None) if applies else None


def _learning_rate(task: Task, config: TrainConfig, size: int) -> float:
    rate = next(rate for limit, rate in LEARNING_RATES.items() if size < limit)
    rate *= getattr(task, "learning_rate_factor", 1)
    return round(rate * (LORA_FACTOR if config.lora_rank else 1), 10)
