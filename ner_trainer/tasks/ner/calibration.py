"""MERGED."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from ner_trainer.console import counted
from ner_trainer.errors import InputError

# --- was tasks/ner/thresholds.py
# Which threshold on an entity's probability gives a wanted precision, by what the validation data showed.

DIGITS = 4  # of scores and probabilities as they are given out, and so as thresholds see them
MAX_CUTS = 50
DEVIATIONS = 1.645  # for a one-sided bound at 95%


class Cut(NamedTuple):
    threshold: float
    kept: int  # the predicted entities with at least this probability
    right: int  # of those

    @property
    def least_precision(self) -> float:
        """Wilson's lower bound. The plain share would promise too much, since the threshold is chosen for it."""
        margin = DEVIATIONS * math.sqrt(self.right * (self.kept - self.right) / self.kept + DEVIATIONS**2 / 4)
        return (self.right + DEVIATIONS**2 / 2 - margin) / (self.kept + DEVIATIONS**2)


def cuts_of(probabilities: Sequence[float], right: NDArray[np.bool_]) -> tuple[Cut, ...]:
    """Each keeps about as many more entities than the one before, and the last keeps all."""
    values = np.array(probabilities)
    last_kept = np.ceil(np.linspace(0, len(values), MAX_CUTS + 1)[1:]).astype(int) - 1
    thresholds = sorted(set(np.sort(values)[::-1][last_kept].tolist()), reverse=True)
    thresholds[-1] = 0.0
    return tuple(Cut(it, int((values >= it).sum()), int(right[values >= it].sum())) for it in thresholds)


def check_choice(threshold: float, min_precision: float | None) -> None:
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"--threshold is {_shown(threshold)}, but scores run from 0 to 1. Try 0.9.")
    if min_precision is None:
        return
    if not (isinstance(min_precision, Real) and 0 < min_precision < 1):
        raise InputError(f"--min_precision is {_shown(min_precision)}, but must be above 0 and below 1. Try 0.9.")
    if threshold:
        raise InputError("--min_precision picks a threshold itself. Pass either it or --threshold.")


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else repr(value)


def lowest_cut(cuts: Sequence[Cut], min_precision: float, model: str) -> Cut:
    """The one with the most recall, among those that can be trusted with this precision."""
    if enough := [cut for cut in cuts if cut.least_precision >= min_precision]:
        return min(enough)
    best = max(cuts, key=lambda cut: cut.least_precision)
    needed = math.ceil(DEVIATIONS**2 * min_precision / (1 - min_precision))
    fix = "train with more validation data"
    if (predicted := max(cut.kept for cut in cuts)) < needed:
        cause = f"it predicted only {counted(predicted, 'entity')} there, and it takes {needed:,} to show that"
    elif any(cut.right >= min_precision * cut.kept for cut in cuts):
        cause = "it reached that on so few entities that it may be chance"
    else:
        cause, fix = "no threshold reached that", "train a better model"
    most = math.floor(100 * best.least_precision) / 100
    lower = f"Ask for {most:g} or less" if most > 0 else "Drop --min_precision"
    raise InputError(
        f"The validation data of {model} does not bear out a precision of {min_precision:g}: {cause}. "
        f"Of its {best.kept:,} surest, {best.right:,} were right. {lower}, or {fix}."
    )


# --- was tasks/ner/calibration.py
# From the model's own probability of a span to the share of such entities that are right, and how well that holds.

CALIBRATION = "calibration"  # the key in a model's settings
NEAREST = 1e-6  # to 0 and 1: float32 tells no more
# The mean of a normal prior of spread 1, so that a few entities, or all right or all wrong, give a sane fit.
IDENTITY = np.array([1.0, 1.0, 0.0])
MIN_SLOPE = 0.01  # so that the order of the entities is kept
BINS, STEPS_A_BIN = 10, 100
_NUMBERS = ("low_slope", "high_slope", "intercept", "support")


@dataclass(frozen=True)
class Calibration:
    """Beta calibration, and what the validation data showed at some thresholds.

    It is Platt scaling with a slope for each end of the logit. With one, the least sure entities would bend the fit
    for all the others, since they can be right far more often than the model says.
    """

    low_slope: float
    high_slope: float
    intercept: float
    support: int = 0  # the validation data's gold entities
    cuts: tuple[Cut, ...] = ()

    def probability(self, raw: float) -> float:
        low, high, _ = _inputs(raw)
        logit = self.low_slope * low + self.high_slope * high + self.intercept
        return 0.5 + 0.5 * math.tanh(logit / 2)  # a sigmoid that cannot overflow

    @classmethod
    def fit(cls, predicted: Iterable[tuple[float, bool]], support: int) -> Self | None:
        """From each predicted entity's raw probability, and whether it is right. None without any."""
        raw, right = np.fromiter(predicted, np.dtype((float, 2))).T
        if not len(raw):
            return None
        curve = cls(*_most_probable_weights(np.array(list(map(_inputs, raw))), right).round(DIGITS).tolist())
        probabilities = [round(curve.probability(value), DIGITS) for value in raw.tolist()]
        return replace(curve, support=support, cuts=cuts_of(probabilities, right > 0))

    def as_saved(self) -> dict[str, Any]:
        columns = dict(zip(Cut._fields, map(list, zip(*self.cuts, strict=True)), strict=True))
        return {name: getattr(self, name) for name in _NUMBERS} | columns

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], model: str) -> Self | None:
        if (saved := settings.get(CALIBRATION)) is None:
            return None
        try:
            cuts = tuple(map(Cut._make, zip(*(saved[name] for name in Cut._fields), strict=True)))
            fit = cls(**{name: saved[name] for name in _NUMBERS}, cuts=cuts)
            if fit._is_sound():
                return fit
            cause = "holds numbers that no fit can give"
        except KeyError as error:
            cause = f"lacks {error}"
        except (TypeError, ValueError, OverflowError):
            cause = "is not in the form that training writes"
        raise InputError(
            f'The "{CALIBRATION}" in the config.json of {model} {cause}. Copy that file again, '
            "or delete this key to use the model without calibration."
        )

    def _is_sound(self) -> bool:
        numbers = [*(getattr(self, name) for name in _NUMBERS), *(number for cut in self.cuts for number in cut)]
        return (
            all(map(math.isfinite, numbers))
            and min(self.low_slope, self.high_slope) > 0
            and bool(self.cuts)
            and all(
                0 <= threshold <= 1 <= kept and 0 <= right <= min(kept, self.support)
                for threshold, kept, right in self.cuts
            )
        )


def _inputs(probability: float) -> tuple[float, float, float]:
    """The first two add up to the logit."""
    probability = min(max(probability, NEAREST), 1 - NEAREST)
    return math.log(probability), -math.log1p(-probability), 1


def _most_probable_weights(inputs: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
    """Logistic regression, by Newton's method."""

    def loss(weights: NDArray[np.float64]) -> float:
        logits = inputs @ weights
        return float((np.logaddexp(0, logits) - right * logits).sum() + np.square(weights - IDENTITY).sum() / 2)

    def descend(free: list[int]) -> NDArray[np.float64]:
        weights, step = np.array([MIN_SLOPE, MIN_SLOPE, 0]), np.ones(3)
        while np.abs(step).max() > 1e-7:
            fitted = 0.5 + 0.5 * np.tanh(inputs @ weights / 2)
            gradient = inputs.T @ (fitted - right) + weights - IDENTITY
            curvature = (inputs.T * fitted * (1 - fitted)) @ inputs + np.eye(3)
            step = np.zeros(3)
            step[free] = np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
            while loss(weights - step) >= loss(weights) and np.abs(step).max() > 1e-7:  # a whole step may overshoot
                step /= 2
            weights = weights - step
        return weights

    # The loss is convex, so at the best allowed weights each slope is either free or at its least.
    candidates = map(descend, ([0, 1, 2], [0, 2], [1, 2], [2]))
    return min((weights for weights in candidates if weights[:2].min() >= MIN_SLOPE), key=loss)


class Bin(NamedTuple):
    low: float
    high: float
    entities: int
    probability: float  # their mean
    precision: float  # the share of them that is right


class Point(NamedTuple):
    threshold: float
    recall: float
    precision: float


class Reliability:
    """How often predicted entities are right, by their probability. Its size does not grow with their number."""

    def __init__(self) -> None:
        self._sums = np.zeros((BINS * STEPS_A_BIN, 3))  # for each thousandth: entities, probabilities, right ones

    def add(self, probability: float, is_right: bool) -> None:
        steps = len(self._sums)
        self._sums[min(int(probability * steps), steps - 1)] += 1, probability, is_right

    @property
    def error(self) -> float | None:
        """The expected calibration error, over ten bins of equal width. None without any entity."""
        if not (bins := self.bins()):
            return None
        return sum(it.entities * abs(it.probability - it.precision) for it in bins) / sum(it.entities for it in bins)

    def bins(self) -> list[Bin]:
        """Those that hold an entity, from the least sure."""
        sums = self._sums.reshape(BINS, STEPS_A_BIN, 3).sum(1).tolist()
        return [
            Bin(number / BINS, (number + 1) / BINS, int(count), total / count, right / count)
            for number, (count, total, right) in enumerate(sums)
            if count
        ]

    def precision_by_recall(self, gold_count: int) -> list[Point]:
        """For each threshold that keeps more than the one above it, from the highest. At most a thousand."""
        steps = np.flatnonzero(self._sums[:, 0])[::-1]
        sums = zip(steps.tolist(), self._sums[steps].cumsum(0).tolist(), strict=True)
        return [
            Point(step / len(self._sums), right / max(gold_count, 1), right / kept) for step, (kept, _, right) in sums
        ]
