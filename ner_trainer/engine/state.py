"""Where a run stands. It is equal on all ranks, and a checkpoint holds it as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    step: int = 0  # global batches done
    updates: int = 0  # steps that were not skipped for an overflow
    skipped_in_a_row: int = 0
    bad_losses_in_a_row: int = 0
    tokens: int = 0
    seconds: float = 0.0
    oom_recoveries: int = 0

    validated_step: int = 0
    validations_without_gain: int = 0
    best_step: int | None = None
    best_scores: dict[str, Any] = field(default_factory=dict)

    def note_step(self, loss: float, updated: bool, tokens: int, seconds: float) -> None:
        self.step += 1
        self.updates += updated
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1
        self.bad_losses_in_a_row = 0 if math.isfinite(loss) else self.bad_losses_in_a_row + 1
        self.tokens += tokens
        self.seconds += seconds

    def note_validation(self, scores: dict[str, Any], monitor: str) -> None:
        """A tie goes to the later model, which has trained longer, but counts as no gain."""
        best = self.best_scores.get(monitor, -math.inf)
        self.validated_step = self.step
        self.validations_without_gain = 0 if scores[monitor] > best else self.validations_without_gain + 1
        if scores[monitor] >= best:
            self.best_step, self.best_scores = self.step, scores

    def forget_best(self) -> None:
        self.validated_step, self.validations_without_gain, self.best_step, self.best_scores = 0, 0, None, {}

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0
