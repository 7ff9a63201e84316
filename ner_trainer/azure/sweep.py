"""Sweep: the options that vary between a job's trials, and the score that picks the winner."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ner_trainer.config import OBJECTIVE_PREFIX, TrainConfig
from ner_trainer.errors import InputError

SWEEPABLE = [item.name for item in fields(TrainConfig) if item.metadata["group"] == "training" and item.name != "task"]
CORRELATIONS = ("spearman", "pearson")  # of pairs that have scores
# By task. The first is its monitor, except for pairs, where the data decides.
OBJECTIVES = {
    "ner": ("f1", "precision", "recall"),
    "pairs": (*CORRELATIONS, "mrr", "recall_at_1"),
    "text2text": ("loss", "exact_match", "bleu", "rouge_l"),
}
OVERRULED_BY = {"num_train_epochs": "max_train_steps", "warmup_ratio": "num_warmup_steps"}
RANDOM_TRIALS, MOST_TRIALS, CONCURRENT_TRIALS = 12, 1000, 4


@dataclass(frozen=True)
class LogRange:
    low: float
    high: float


@dataclass(frozen=True)
class Sweep:
    space: Mapping[str, tuple[Any, ...] | LogRange]
    objective: str
    max_trials: int | None = None
    concurrent_trials: int | None = None

    def variants(self, config: TrainConfig) -> list[TrainConfig]:
        """Enough configs to hold every choice, and both ends of every range."""
        values = {name: (v.low, v.high) if isinstance(v, LogRange) else v for name, v in self.space.items()}
        places = range(max(map(len, values.values())))
        return [replace(config, **{name: its[place % len(its)] for name, its in values.items()}) for place in places]

    @property
    def grid_size(self) -> float:
        return math.prod(math.inf if isinstance(values, LogRange) else len(values) for values in self.space.values())

    @property
    def trials(self) -> int:
        return int(min(self.grid_size, self.max_trials or (RANDOM_TRIALS if self.grid_size == math.inf else math.inf)))

    def settings(self, seed: int) -> dict[str, Any]:
        """The keys of a sweep job that say what to try."""
        is_grid = self.trials == self.grid_size
        concurrent = min(self.trials, self.concurrent_trials or CONCURRENT_TRIALS)
        return {
            "sampling_algorithm": "grid" if is_grid else {"type": "random", "seed": seed},
            "search_space": {name: _distribution(values) for name, values in self.space.items()},
            "objective": {
                "primary_metric": f"{OBJECTIVE_PREFIX}_{self.objective}",
                "goal": "minimize" if self.objective == "loss" else "maximize",
            },
            "limits": {"max_total_trials": self.trials, "max_concurrent_trials": concurrent},
        }

    def check(self, config: TrainConfig) -> None:
        first, *_ = self.variants(config)
        for name, other in OVERRULED_BY.items():
            if name in self.space and getattr(first, other) is not None:
                raise InputError(f"--{other} takes the place of {name}, so sweeping that changes nothing. Drop one.")
        if self.objective not in (scores := OBJECTIVES[config.task]):
            raise InputError(f"--objective cannot be {self.objective}. For this task it takes {', '.join(scores)}.")
        if self.trials > MOST_TRIALS:
            raise InputError(f"Azure runs up to {MOST_TRIALS:,} trials, not {self.trials:,}. Lower --max_trials.")
        if not {"auto", "mlflow"} & {name.strip() for name in config.report_to.split(",")}:
            raise InputError("A sweep reads its trials' scores from MLflow. Add mlflow to --report_to, or drop that.")
        if config.push_to_hub:
            raise InputError("With --push_to_hub every trial would upload its model. Drop it, and upload the winner.")


def _distribution(values: tuple[Any, ...] | LogRange) -> dict[str, Any]:
    if isinstance(values, LogRange):  # Azure takes the bounds as natural logarithms
        return {"type": "loguniform", "min_value": math.log(values.low), "max_value": math.log(values.high)}
    return {"type": "choice", "values": [str(value).lower() if isinstance(value, bool) else value for value in values]}
