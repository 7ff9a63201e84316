"""A sweep's trials as command jobs, and the score that ranks them."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from ner_trainer.azure.rehearsal.components import Section
from ner_trainer.azure.rehearsal.steps import PLACEHOLDER
from ner_trainer.azure.sweep import MOST_TRIALS
from ner_trainer.errors import InputError

FEW_TRIALS = 3
DRAWS = 100  # for each trial, to find values that no other has


class Objective(NamedTuple):
    metric: str  # as it is logged: best_validation_f1, or validation_f1 in a sweep of the user's own
    greater_is_better: bool

    def score_in(self, metrics: dict[str, Any]) -> float | None:
        """From the contents of metrics.json."""
        split, _, name = self.metric.removeprefix("best_").partition("_")
        score = metrics.get(split, {}).get(name)
        return score if isinstance(score, int | float) else None


def trials_of(sweep: Section, most: int | None) -> Iterator[tuple[str, Section]]:
    """Each with its values in words. They are drawn at random, whatever the algorithm, so that every option varies."""
    space, draw = sweep["search_space"], random.Random(0)
    count = min(most or FEW_TRIALS, (sweep.get("limits") or {}).get("max_total_trials") or MOST_TRIALS)
    drawn = (tuple(_drawn(name, kind, draw) for name, kind in space.items()) for _ in range(DRAWS * count))
    for values in itertools.islice(dict.fromkeys(drawn), count):
        filled = {f"search_space.{name}": value for name, value in zip(space, values, strict=True)}
        command = _filled_in(sweep["trial"]["command"], filled)
        ports = {key: sweep.get(key) for key in ("inputs", "outputs")}
        yield ", ".join(map("{}={}".format, space, values)), {**sweep["trial"], **ports, "command": command}


def _filled_in(command: str, values: dict[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), command)


def _drawn(name: str, distribution: Section, draw: random.Random) -> str:
    match kind := str(distribution["type"]).lower():
        case "choice":
            return str(draw.choice(distribution["values"]))
        case "randint":
            return str(draw.randrange(distribution["upper"]))
        case "uniform" | "loguniform" | "quniform" | "qloguniform":
            value = draw.uniform(float(distribution["min_value"]), float(distribution["max_value"]))
        case "normal" | "lognormal" | "qnormal" | "qlognormal":
            value = draw.gauss(float(distribution["mu"]), float(distribution["sigma"]))
        case _:
            raise InputError(f"The search space gives {name} the type {kind}, which Azure lacks. Check the name.")
    value = math.exp(value) if "log" in kind else value
    return str(round(value / distribution["q"]) * distribution["q"] if kind.startswith("q") else value)
