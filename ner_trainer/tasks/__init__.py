"""What a model learns. Each task in `config.TASKS` is a folder here, whose `__init__` is a `TaskPackage`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from ner_trainer.config import DEFAULT_TASK, TASKS, TrainConfig
from ner_trainer.data.records import Record
from ner_trainer.engine.task import Examples, Scores, Task
from ner_trainer.errors import InputError
from ner_trainer.runtime.protocols import ModelConfig
from ner_trainer.tasks.settings import read_config, saved_settings
from ner_trainer.tasks.streams import Output, Request

if TYPE_CHECKING:  # an exported model runs without it
    from datasets import Dataset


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
