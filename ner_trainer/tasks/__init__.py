"""MERGED."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, cast

from ner_trainer.config import DEFAULT_TASK, TASKS, TrainConfig
from ner_trainer.data.records import Record
from ner_trainer.engine.task import Examples, Scores, Task
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import ModelConfig
from ner_trainer.storage import check_format_version
from ner_trainer.tasks.streams import Output, Request

if TYPE_CHECKING:  # an exported model runs without it
    from datasets import Dataset


# --- was tasks/settings.py
# A saved model's config.json, and what ner_trainer adds to it.

SETTINGS_KEY = "ner_trainer"
FORMAT_VERSION = 2
EXPORTED_AS = "onnx"  # the key in an exported model's settings; its value is "fp32" or "int8"


def read_config(name: str) -> ModelConfig:
    """Of any model. transformers, which takes seconds and hundreds of MB to import, is spared for an exported one."""
    if config := _exported_config(name):
        return config
    if missing := [module for module in ("torch", "transformers") if not find_spec(module)]:
        raise InputError(
            f"{name} is not a folder with an exported model's config.json, and any other model needs "
            f"{' and '.join(missing)}. Check the path, or in your clone of ner_trainer, run: pip install ."
        )
    from ner_trainer.runtime.pretrained import load_config

    return load_config(name)


def is_exported(name: str) -> bool:
    return _exported_config(name) is not None


def _exported_config(name: str) -> ModelConfig | None:
    try:
        saved = json.loads(Path(name, "config.json").read_bytes())
        if EXPORTED_AS not in saved[SETTINGS_KEY]:
            return None
    except (OSError, ValueError, KeyError, TypeError):  # transformers knows the hub, and says what is wrong
        return None
    # GPT-2's family saves the limit under a name of its own.
    defaults = {"architectures": None, "id2label": None, "max_position_embeddings": saved.get("n_positions")}
    return SimpleNamespace(**defaults | {"model_type": ""} | saved | {"name_or_path": name})


def saved_settings(config: ModelConfig) -> dict[str, Any]:
    """Empty for a model from elsewhere."""
    settings: dict[str, Any] = getattr(config, SETTINGS_KEY, {})
    check_format_version(settings, str(config.name_or_path), FORMAT_VERSION)
    return settings


def stated_columns(model: str) -> dict[str, str]:
    """The options that named the columns in training, for a task whose columns have an order."""
    return dict(saved_settings(read_config(model)).get("columns", {}))


def record_settings(config: ModelConfig, **settings: Any) -> None:
    setattr(config, SETTINGS_KEY, {**settings, "format_version": FORMAT_VERSION})


# --- was tasks/__init__.py
# What a model learns. Each task in `config.TASKS` is a folder here, whose `__init__` is a `TaskPackage`.


class SavedModel(Protocol):
    @abstractmethod
    def predict(self, corpus: Dataset) -> tuple[Examples, list[Any]]:
        """The corpus as examples, and a prediction for each."""

    def evaluate(self, corpus: Dataset) -> Scores:
        examples, predictions = self.predict(corpus)
        return examples.score(predictions)


class TaskPackage(Protocol):
    def build(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> Task:
        """For `train` and `plan`."""

    def made_up(self, config: TrainConfig, words: list[str]) -> list[Record]:
        """For `plan` without data: a few records that the task would train on, whose texts are these words."""

    def recognises(self, model: str, config: ModelConfig) -> bool:
        """Whether a model that does not name its task does this one."""

    def load(self, model: str, config: TrainConfig) -> SavedModel:
        """For `evaluate`."""

    def predict(self, request: Request) -> Iterator[list[Output]]:
        """For `predict`, a batch at a time."""


def package_of(task: str) -> TaskPackage:
    return cast(TaskPackage, import_module(f"{__name__}.{task}"))


def task_of(model: str, config: TrainConfig | None = None) -> str:
    """The one that the options ask for, else the model's own."""
    if config and config.task != DEFAULT_TASK:
        return config.task
    model_config = read_config(model)
    if (saved := saved_settings(model_config).get("task")) is None:
        return next((task for task in TASKS if package_of(task).recognises(model, model_config)), DEFAULT_TASK)
    if saved not in TASKS:
        raise InputError(f"{model} was trained for --task {saved}, which this ner_trainer lacks. Upgrade it.")
    return str(saved)
