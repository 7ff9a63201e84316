"""Calibration: from a model's own probability of a span to the share of such entities that are right.

It also finds the threshold that gives a wanted precision and the cutoff that gives a wanted recall, and measures how
well probabilities hold.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from ner_trainer.console import counted
from ner_trainer.errors import InputError

CALIBRATION, RECALL_FIT = "calibration", "recall_fit"  # keys in a model's settings
_SCALAR_FIELDS = ("low_slope", "high_slope", "intercept", "support")
DIGITS = 4  # of scores and probabilities as they are given out, and so as thresholds see them
EPSILON = 1e-6  # probabilities are kept this far from 0 and 1, which is about what float32 resolves
# The weights that change nothing. A prior around them gives a sane fit to few entities, or all right or all wrong.
IDENTITY = np.array([1.0, 1.0, 0.0])
MIN_SLOPE = 0.01  # so that the order of the entities is kept
MAX_OPERATING_POINTS = 50
Z_SCORE = 1.645  # for a one-sided bound at 95%
BINS, STEPS_PER_BIN = 10, 100


class OperatingPoint(NamedTuple):
    """A threshold on the calibrated probability, and what it kept of the validation data's predicted entities."""

    threshold: float
    kept: int  # the predicted entities with at least this probability
    right: int  # how many of those are right

    @property
    def precision_lower_bound(self) -> float:
        return _lower_bound(self.right, self.kept)


def _lower_bound(count: int, total: int) -> float:
    """Return Wilson's lower bound on a share. The plain share overstates it, having chosen the threshold.

    It takes the cases as independent, so names that a document repeats make it too sure.
    """
    margin = Z_SCORE * math.sqrt(count * (total - count) / max(total, 1) + Z_SCORE**2 / 4)
    return (count + Z_SCORE**2 / 2 - margin) / (total + Z_SCORE**2)


def _count_needed(share: float) -> int:
    """Return how many cases it takes to bear out this share, even if none of them fails."""
    return math.ceil(Z_SCORE**2 * share / (1 - share))


def _round_down(share: float) -> float:
    """Round a share down to the two decimals in which a message offers it."""
    return max(0, math.floor(100 * share)) / 100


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
    operating_points: tuple[OperatingPoint, ...] = ()

    def probability(self, raw: float) -> float:
        """Map a model's raw probability to the calibrated one."""
        low, high, _ = _features(raw)
        logit = self.low_slope * low + self.high_slope * high + self.intercept
        return 0.5 + 0.5 * math.tanh(logit / 2)  # a sigmoid that cannot overflow

    @classmethod
    def fit(cls, predicted: Iterable[tuple[float, bool]], support: int) -> Self | None:
        """Fit to each predicted entity's raw probability, and whether it is right. Return None if there are none."""
        raw, right = np.fromiter(predicted, np.dtype((float, 2))).T
        if not len(raw):
            return None
        curve = cls(*_fit_weights(np.array(list(map(_features, raw))), right).round(DIGITS).tolist())
        probabilities = [round(curve.probability(value), DIGITS) for value in raw.tolist()]
        return replace(curve, support=support, operating_points=_make_operating_points(probabilities, right > 0))

    def operating_point(self, min_precision: float, model: str) -> OperatingPoint:
        """Return the point for --min_precision. It keeps no entity less probable than all the validated ones."""
        point = choose_operating_point(self.operating_points, min_precision, model)
        if point.threshold:
            return point
        # Earlier releases saved 0 in place of the least probability, which lies at or below the next threshold.
        surest = point._replace(threshold=round(self.probability(1), DIGITS))
        return min((other for other in self.operating_points if other.threshold), default=surest)

    @property
    def max_precision(self) -> float:
        """Return the highest --min_precision of two decimals that the validation data bears out, or 0."""
        return _reachable_precision(self.operating_points)

    def to_settings(self) -> dict[str, Any]:
        """Return the calibration as it is stored in config.json."""
        columns = dict(zip(OperatingPoint._fields, map(list, zip(*self.operating_points, strict=True)), strict=True))
        return {name: getattr(self, name) for name in _SCALAR_FIELDS} | columns

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], model: str) -> Self | None:
        """Read a saved model's calibration, or None if it has none. Refuse a damaged one."""
        if (saved := settings.get(CALIBRATION)) is None:
            return None
        try:
            columns = [saved[name] for name in OperatingPoint._fields]
            points = tuple(map(OperatingPoint._make, zip(*columns, strict=True)))
            fit = cls(**{name: saved[name] for name in _SCALAR_FIELDS}, operating_points=points)
            if fit._is_valid():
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

    def _is_valid(self) -> bool:
        """Tell whether the numbers are ones that `fit` could have given."""
        numbers = chain((getattr(self, name) for name in _SCALAR_FIELDS), *self.operating_points)
        return (
            all(map(math.isfinite, numbers))
            and min(self.low_slope, self.high_slope) > 0
            and bool(self.operating_points)
            and all(
                0 <= threshold <= 1 <= kept and 0 <= right <= min(kept, self.support)
                for threshold, kept, right in self.operating_points
            )
        )


def _features(probability: float) -> tuple[float, float, float]:
    """Return the regression's features: log(p) and -log(1 - p), which add up to the logit, and a constant."""
    probability = min(max(probability, EPSILON), 1 - EPSILON)
    return math.log(probability), -math.log1p(-probability), 1


def _fit_weights(features: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
    """Fit the two slopes and the intercept by logistic regression, with a normal prior around IDENTITY."""
    from scipy.optimize import minimize  # an exported model runs without scipy

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits, from_prior = features @ weights, weights - IDENTITY
        loss = (np.logaddexp(0, logits) - right * logits).sum() + from_prior @ from_prior / 2
        return float(loss), features.T @ (0.5 + 0.5 * np.tanh(logits / 2) - right) + from_prior

    bounds = [(MIN_SLOPE, None), (MIN_SLOPE, None), (None, None)]
    return minimize(loss_and_gradient, IDENTITY, method="L-BFGS-B", jac=True, bounds=bounds, tol=1e-14).x


def _make_operating_points(probabilities: Sequence[float], right: NDArray[np.bool_]) -> tuple[OperatingPoint, ...]:
    """Choose thresholds that each keep about equally many more entities than the one before, down to the least one."""
    values = np.array(probabilities)
    last_kept = np.ceil(np.linspace(0, len(values), MAX_OPERATING_POINTS + 1)[1:]).astype(int) - 1
    thresholds = sorted(set(np.sort(values)[::-1][last_kept].tolist()), reverse=True)
    return tuple(OperatingPoint(at, int((values >= at).sum()), int(right[values >= at].sum())) for at in thresholds)


def choose_operating_point(points: Sequence[OperatingPoint], min_precision: float, model: str) -> OperatingPoint:
    """Return the point with the most recall among those that reach `min_precision`, or raise and say why none does."""
    if enough := [point for point in points if point.precision_lower_bound >= min_precision]:
        return min(enough)
    best = max(points, key=lambda point: point.precision_lower_bound)
    needed = _count_needed(min_precision)
    fix = "train with more validation data"
    if (predicted := max(point.kept for point in points)) < needed:
        cause = f"it predicted only {counted(predicted, 'entity')} there, and it takes {needed:,} to show that"
    elif any(point.right >= min_precision * point.kept for point in points):
        cause = "it reached that on so few entities that it may be chance"
    else:
        cause, fix = "no threshold reached that", "train a better model"
    reachable = _reachable_precision(points)
    lower = f"Ask for {reachable:g} or less" if reachable > 0 else "Drop --min_precision"
    raise InputError(
        f"The validation data of {model} does not bear out a precision of {min_precision:g}: {cause}. "
        f"Of its {best.kept:,} surest, {best.right:,} were right. {lower}, or {fix}."
    )


def _reachable_precision(points: Sequence[OperatingPoint]) -> float:
    """Return the highest lower bound on the precision among these points, rounded down to two decimals."""
    return _round_down(max(point.precision_lower_bound for point in points))


class RecallPoint(NamedTuple):
    """A cutoff on the words' probabilities of being in an entity, and what it gave on the validation data."""

    cutoff: float
    found: int  # the gold mentions that were covered
    mentions: int
    precision: float  # of the entities of all types
    over_masked: float  # the share of the other text that lay in those


@dataclass(frozen=True)
class RecallFit:
    """What the validation data showed at some cutoffs, from the best reading down. Each list has a value for each."""

    cutoffs: list[float]
    precision: list[float]
    over_masked: list[float]
    found: list[int]  # the gold mentions that entities of any type covered
    found_by_type: dict[str, list[int]]  # those of each type that entities of that type alone covered
    mentions_by_type: dict[str, int]

    def points(self, types: Collection[str] | None = None) -> list[RecallPoint]:
        """List what each cutoff covered. For some `types` that is a lower bound, since they also cover each other."""
        names = [name for name in self.mentions_by_type if types is None or name in types]
        by_type = [sum(self.found_by_type[name][at] for name in names) for at in range(len(self.cutoffs))]
        rows = zip(
            self.cutoffs, self.found if types is None else by_type, self.precision, self.over_masked, strict=True
        )
        mentions = sum(self.mentions_by_type[name] for name in names)
        return [RecallPoint(cutoff, found, mentions, *costs) for cutoff, found, *costs in rows]

    def max_recall(self, types: Collection[str] | None = None) -> float:
        """Return the highest --min_recall of two decimals that the validation data bears out, or 0."""
        last = self.points(types)[-1]
        return _round_down(_lower_bound(last.found, last.mentions))

    def operating_point(self, min_recall: float, types: Collection[str] | None, model: str) -> RecallPoint:
        """Return the point that adds least among those that reach `min_recall`, or raise and say why none does."""
        points = self.points(types)
        if enough := [point for point in points if _lower_bound(point.found, point.mentions) >= min_recall]:
            return enough[0]
        (_, found, mentions, *_), needed = points[-1], _count_needed(min_recall)
        cause, fix = f"at most {found:,} of its {mentions:,} mentions were covered", "train with more validation data"
        if mentions < needed:
            cause = f"it has only {counted(mentions, 'mention')}, and it takes {needed:,} to show that"
        elif found >= min_recall * mentions:
            cause += ", which may be chance"
        else:
            fix = "train a better model"
        lower = f"Ask for {reachable:g} or less" if (reachable := self.max_recall(types)) else "Drop --min_recall"
        chosen = "" if types is None else f" for {', '.join(sorted(types))}"
        raise InputError(
            f"The validation data of {model} does not bear out a recall of {min_recall:g}{chosen}: {cause}. "
            f"{lower}, or {fix}."
        )

    def to_settings(self) -> dict[str, Any]:
        """Return the fit as it is stored in config.json."""
        return asdict(self)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], model: str) -> Self | None:
        """Read a saved model's fit, or None if it has none. Refuse a damaged one."""
        if (saved := settings.get(RECALL_FIT)) is None:
            return None
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            fit = cls(**saved)
            points = chain(fit.points(), *(fit.points([name]) for name in fit.mentions_by_type))
            if fit.cutoffs and all(
                0 <= found <= mentions and 0 < cutoff <= 1 and all(0 <= cost <= 1 for cost in costs)
                for cutoff, found, mentions, *costs in points
            ):
                return fit
        raise InputError(
            f'The "{RECALL_FIT}" in the config.json of {model} is not in the form that training writes. Copy that '
            "file again, or delete this key to use the model without --min_recall."
        )


def check_filter(threshold: float, min_precision: float | None, min_recall: float | None = None) -> None:
    """Refuse a --threshold, --min_precision or --min_recall that is out of range, or two of them together."""
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"--threshold is {_format_value(threshold)}, but scores run from 0 to 1. Try 0.9.")
    for option, share in (("--min_precision", min_precision), ("--min_recall", min_recall)):
        if not (share is None or (isinstance(share, Real) and 0 < share < 1)):
            raise InputError(f"{option} is {_format_value(share)}, but must be above 0 and below 1. Try 0.9.")
    if min_recall and (threshold or min_precision):
        other = "--threshold" if threshold else "--min_precision"
        raise InputError(f"--min_recall adds entities, and {other} would leave them out again. Pass one of the two.")
    if min_precision and threshold:
        raise InputError("--min_precision picks a threshold itself. Pass either it or --threshold.")


def _format_value(value: object) -> str:
    """Format an option's value for a message."""
    return f"{value:g}" if isinstance(value, float) else repr(value)


class Bin(NamedTuple):
    """The predicted entities whose probabilities lie in one range."""

    low: float
    high: float
    entities: int
    probability: float  # their mean
    precision: float  # the share of them that is right


class CurvePoint(NamedTuple):
    """A point of the precision-recall curve."""

    threshold: float
    recall: float
    precision: float


class Reliability:
    """How often predicted entities are right, by their probability. Its size does not grow with their number."""

    def __init__(self) -> None:
        self._sums = np.zeros((BINS * STEPS_PER_BIN, 3))  # for each thousandth: entities, probabilities, right ones

    def add(self, probability: float, is_right: bool) -> None:
        """Count one predicted entity."""
        steps = len(self._sums)
        self._sums[min(int(probability * steps), steps - 1)] += 1, probability, is_right

    @property
    def error(self) -> float | None:
        """Return the expected calibration error, over ten bins of equal width. None without any entity."""
        if not (bins := self.bins()):
            return None
        gaps = sum(one.entities * abs(one.probability - one.precision) for one in bins)
        return gaps / sum(one.entities for one in bins)

    def bins(self) -> list[Bin]:
        """Return the bins that hold an entity, from the lowest probability up."""
        sums = self._sums.reshape(BINS, STEPS_PER_BIN, 3).sum(1).tolist()
        return [
            Bin(number / BINS, (number + 1) / BINS, int(count), total / count, right / count)
            for number, (count, total, right) in enumerate(sums)
            if count
        ]

    def precision_by_recall(self, gold_count: int) -> list[CurvePoint]:
        """Return the precision-recall curve, from the highest threshold down, in at most a thousand points."""
        steps = np.flatnonzero(self._sums[:, 0])[::-1]
        sums = zip(steps.tolist(), self._sums[steps].cumsum(0).tolist(), strict=True)
        return [
            CurvePoint(step / len(self._sums), right / max(gold_count, 1), right / kept)
            for step, (kept, _, right) in sums
        ]
