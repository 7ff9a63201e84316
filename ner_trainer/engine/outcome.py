"""What a finished run has to show, beyond its model."""

from dataclasses import dataclass
from typing import Any

from ner_trainer.engine.task import Scores


@dataclass(frozen=True)
class Evaluation:
    split: str
    step: int
    scores: Scores
    predictions: list[Any]  # one an example, as the task's `predict` gave them


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]  # as in metrics.json
    losses: list[tuple[int, float]]  # by step, each the mean since the one before
    validations: list[tuple[int, dict[str, float]]]  # by step, the overall scores that were defined
    best_step: int | None
    evaluation: Evaluation | None  # of the best model: on the test data, else validation, else a small training set
