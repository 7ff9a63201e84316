"""What a task gives the engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.engine.batching import MicroBatch

Inputs = dict[str, Tensor]
Scores = dict[str, Any]


class Examples(Protocol):
    """One split, encoded."""

    sizes: NDArray[np.int64]  # each example's subwords
    content_hash: str  # a resume is refused when this has changed

    def collate(self, micro_batch: MicroBatch) -> Inputs: ...

    def score(self, predictions: Sequence[Any]) -> Scores:
        """Score one prediction an example, in the examples' order."""


class Task(Protocol):
    splits: dict[str, Examples]  # "train", and perhaps "validation" and "test"
    max_length: int
    monitor: str  # the key of the score that chooses the best model; higher is better

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        """A float32 model on the CPU. Without `pretrained` it is built from the config alone, to forecast memory."""

    def begin_step(self, batch: Sequence[int]) -> float:
        """See the whole global batch before any micro-batch runs, and return what its summed loss is divided by."""

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """The micro-batch's loss as a sum, never a mean, so that no way of cutting the batch can change it."""

    def predict(self, model: PreTrainedModel, inputs: Inputs) -> list[Any]:
        """One prediction an example, on the CPU, in the micro-batch's order."""

    def save_model(self, model: PreTrainedModel, folder: Path, scores: dict[str, Scores]) -> None:
        """Write plain Hugging Face files, and a card with the scores by split."""
