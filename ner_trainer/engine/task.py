"""What a task gives the engine."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import TASKS, PathLike, TrainConfig, foreign_options
from ner_trainer.console import escape_controls
from ner_trainer.runtime.batching import MicroBatch

if TYPE_CHECKING:  # `tasks` imports this module to run an exported model too
    from torch import Tensor, device
    from transformers import PreTrainedModel

    from ner_trainer.engine.distributed import Cluster
    from ner_trainer.runtime.packing import Inputs

SMALL_VALIDATION = 200  # entities or records
CHANCE_LEAD = 5  # a sign test cannot tell even five wins to none from chance

Scores = dict[str, Any]


class Card(NamedTuple):
    """What a model card says beyond the data, the settings and the scores."""

    purpose: str  # in Markdown; it completes "Trained to"
    usage: str = ""
    metadata: Mapping[str, str] = {"library_name": "transformers"}


class Examples(Protocol):
    """One split, encoded."""

    sizes: NDArray[np.int64]  # each example's subwords
    content_hash: str  # a resume is refused when this has changed

    @abstractmethod
    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Build the tensors of a micro-batch, on the CPU."""

    @abstractmethod
    def score(self, predictions: Sequence[Any]) -> Scores:
        """Score one prediction an example, in the examples' order."""


class Coupling(Protocol):
    """A loss in which each example depends on the others of the global batch, as with in-batch negatives."""

    @abstractmethod
    def embed(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Compute what the loss needs of each example, along the first axis, in the micro-batch's order."""

    @abstractmethod
    def losses(self, batch: Sequence[int], embeddings: Tensor) -> Iterator[Tensor]:
        """Yield the whole batch's summed loss, in as many parts as keep it small: each is back-propagated in turn."""


class Task(ABC):
    """What to train: a model, its data, its loss and its scores.

    A subclass sets `max_length`, `splits` and `monitor`, and defines the abstract methods. The rest have defaults.
    Every rank builds its own, and all must build the same. With `starts_trained`, that holds for the weights too.

    `loss` and `embed` may run again for the same examples after memory ran out, and once on tensors without data. So
    they must keep no state, and call no collective.

    The engine applies the options of the optimizer, the schedule, the output and the hardware. Those of the data and
    the model are the task's to read. Nothing is held out for a user's own task, and its hub model is not pinned to a
    commit, so pass a `revision` or a folder. `plan`, `evaluate` and `predict` know only the built-in tasks.
    """

    max_length: int
    splits: Mapping[str, Examples]  # under "train", and perhaps "validation" and "test"
    monitor: str  # the key of the score that chooses the best model; that score is None where it is undefined
    greater_is_better: bool = True
    starts_trained: bool = False  # whether the starting model can do the task, so that no worse one may be kept
    tolerance: float = 0  # a later model is kept although its `monitor` is up to this much worse than the top score
    card: Card = Card("do a task of its user's own")
    packs: bool = False  # whether `collate` can put several examples in a row, for `packing.run_model`
    # For a task that packs rows in a way of its own: why this model cannot take them, or None.
    packing_fault: Callable[[PreTrainedModel], str | None] | None = None
    saves_in_background: bool = False  # whether `save_model` may run in a thread of its own while training goes on
    # Given the best model's predictions for the validation data, on rank 0, before that model is last built and saved.
    calibrate: Callable[[Sequence[Any]], None] | None = None
    # Given each step's epoch, before it. The training examples may then change, though not in number.
    draw_epoch: Callable[[int], None] | None = None
    undrawn: Examples | None = None  # with that: the training data as it was given, which alone can be scored
    other_inputs: Mapping[str, str] = {}  # hashes by name; a resume is refused when one has changed
    epochs_factor: int = 1  # on the default number of epochs
    learning_rate_factor: float = 1  # on the default rate, which suits encoders
    max_learning_rate: float = math.inf  # of the default, before LoRA's factor
    small_model_lr_decay: float | None = None  # the default --layer_lr_decay of a small model at its default rate
    coupling: Coupling | None = None  # takes the place of `loss`

    @abstractmethod
    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        """Build a float32 model on the CPU. Without `pretrained`, build it from the config alone."""

    @abstractmethod
    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Return the micro-batch's loss as a sum, never a mean, so that no way of cutting the batch can change it."""

    @abstractmethod
    def begin_step(self, batch: Sequence[int]) -> float:
        """See the whole global batch before any micro-batch runs, and return what its summed loss is divided by."""

    @abstractmethod
    def predict(self, model: PreTrainedModel, inputs: Inputs) -> list[Any]:
        """Return one prediction an example, on the CPU, in the micro-batch's order."""

    @abstractmethod
    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the model as plain Hugging Face files."""

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Do any long work on every rank, once the run is sure to train and before its model is built."""
        return

    def warn_of_final_model(self, split: str, predictions: Sequence[Any], scores: Scores) -> None:
        """Warn if the kept model's results on a split show it to be of no use. Rank 0 calls this once, at the end."""
        return

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: device) -> dict[str, Any]:
        """Return more entries for metrics.json. Rank 0 calls this once the model is saved and its memory is freed."""
        return {}


def examples_of(task: Task, split: str) -> Examples:
    """Return a split for scoring or describing. For training data that is drawn each epoch, that is the original."""
    return (split == "train" and task.undrawn) or task.splits[split]


def identify_data(task: Task) -> dict[str, str]:
    """Return the hashes of a task's splits and other inputs, by name."""
    return {split: examples.content_hash for split, examples in task.splits.items()} | dict(task.other_inputs)


def tolerance_for(count: int) -> float:
    """Return the lead that may be chance, as a share of so many validation entities or records. It is 0 for many."""
    return CHANCE_LEAD / count if 0 < count < SMALL_VALIDATION else 0.0


def options_used(task: Task, config: TrainConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the options that are set and that this task takes. A user's own task is named by its class, not --task."""
    unused = set(foreign_options(config))
    if not type(task).__module__.startswith("ner_trainer."):
        options = {**options, "task": type(task).__name__}
        unused.update(name for name in TASKS[config.task].options if not getattr(config, name))
    return {name: value for name, value in options.items() if value is not None and name not in unused}


def as_code(value: Any) -> str:
    """Put a user's text in a code span, where it is neither Markdown nor HTML, nor a terminal's command."""
    text = escape_controls(" ".join(str(value).split()))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
