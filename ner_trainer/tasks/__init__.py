"""What a model can learn, and which of those tasks a saved model does.

Each task in `config.TASKS` is a package here, with the functions of `TaskPackage`. A saved model names its task among
the settings that ner_trainer adds to its config.json.
"""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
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
from ner_trainer.tasks.streams import AnsweringModel, Output, Request
from ner_trainer.tasks.streams import Model as Model

if TYPE_CHECKING:  # an exported model runs without it
    from datasets import Dataset

    from ner_trainer.data.fingerprints import Fingerprints, RowMask

SETTINGS_KEY = "ner_trainer"
FORMAT_VERSION = 3
EXPORTED_AS = "onnx"  # the key in an exported model's settings; its value is "fp32" or "int8"

Identities = Sequence[Mapping[str, Any]]


class SavedModel(Protocol):
    """A saved model, loaded to be scored on labelled data."""

    @abstractmethod
    def predict(self, corpus: Dataset) -> tuple[Examples, list[Any]]:
        """Encode a corpus, and return its examples with a prediction for each."""


class ScoredByRow(Examples, Protocol):
    """The examples of a task in this package, which can score a part of their corpus."""

    @abstractmethod
    def score_rows(self, predictions: Sequence[Any], rows: RowMask) -> Scores:
        """Score only these rows of the corpus, given the predictions for all examples."""


class TaskPackage(Protocol):
    """The functions in a task's `__init__.py`, through which the commands and the servers reach it."""

    def build(
        self,
        config: TrainConfig,
        corpora: Mapping[str, Dataset],
        earlier: Identities = (),
        split_from: Sequence[Fingerprints] = (),
    ) -> Task:
        """Build the `Task` that `train` and `plan` give to the engine.

        If it resumes one of the `earlier` runs, which an older release began, it reads the data as that release did.
        Partial labels are not trained on where a run of `split_from` held their text out.
        """

    def dummy_records(self, config: TrainConfig, words: list[str]) -> list[Record]:
        """Make a few training records whose texts are these words, for `plan` without data."""

    def recognises(self, model: str, config: ModelConfig) -> bool:
        """Tell whether a model that does not name its task does this one."""

    def load(self, model: str, config: TrainConfig) -> SavedModel:
        """Load a saved model for `evaluate`."""

    def load_answering_model(self, model: str, config: TrainConfig) -> AnsweringModel:
        """Load a saved model to run on raw texts, for `predict` and for every server."""

    def predict(self, request: Request) -> Iterator[list[Output]]:
        """Read the request's texts, and yield that model's answers a batch at a time."""


def package_of(task: str) -> TaskPackage:
    """Import the package of the task with this name."""
    return cast(TaskPackage, import_module(f"{__name__}.{task}"))


def task_of(model: Model, config: TrainConfig | None = None) -> str:
    """Return the name of the task that the options ask for, or else of the one that the model does."""
    if config and config.task != DEFAULT_TASK:
        return config.task
    model_config = read_config(model)
    if (saved := saved_settings(model_config).get("task")) is None:
        # NER is asked first, so a tagger never imports the other tasks, which need torch, datasets and scipy.
        return next((task for task in TASKS if package_of(task).recognises(str(model), model_config)), DEFAULT_TASK)
    if saved not in TASKS:
        raise InputError(f"{model} was trained for --task {saved}, which this ner_trainer lacks. Upgrade it.")
    return str(saved)


def read_config(name: Model) -> ModelConfig:
    """Read any model's config.json. An ONNX export's is read without transformers, which is slow and large."""
    if not isinstance(name, str):
        return name.config
    if config := _read_exported_config(name):
        return config
    if missing := [module for module in ("torch", "transformers") if not find_spec(module)]:
        raise InputError(
            f"{name} is not a folder with an exported model's config.json, and any other model needs "
            f"{' and '.join(missing)}. Check the path, or in your clone of ner_trainer, run: pip install ."
        )
    from ner_trainer.runtime.pretrained import load_config

    return load_config(name)


def is_exported(name: str) -> bool:
    """Tell whether a model is a folder that `export` wrote as ONNX."""
    return _read_exported_config(name) is not None


def _read_exported_config(name: str) -> ModelConfig | None:
    """Read the config.json of an ONNX export. Return None for any other model."""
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
    """Return ner_trainer's settings in a model's config, empty for a model from elsewhere. Refuse a newer format."""
    settings: dict[str, Any] = getattr(config, SETTINGS_KEY, {})
    check_format_version(settings, str(config.name_or_path), FORMAT_VERSION)
    return settings


def record_settings(config: ModelConfig, **settings: Any) -> None:
    """Replace ner_trainer's settings in a model's config, so that they are saved with the model."""
    setattr(config, SETTINGS_KEY, {**settings, "format_version": FORMAT_VERSION})


def saved_column_options(model: Model) -> dict[str, str]:
    """Return the options that named the columns in a model's training. Only text to text records them."""
    return dict(saved_settings(read_config(model)).get("columns", {}))
