"""Bootstrap intervals of precision, recall and F1."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ner_trainer.data.text.tags import Span

RESAMPLES = 1000
MOST_GROUPS = 1000
PERCENTILES = (2.5, 97.5)

Intervals = dict[str, tuple[float, float]]  # by score; one that is never defined is left out


class Bootstrap:
    """Resamples sentences. Many are first dealt into groups, which keeps the variance and bounds the work."""

    def __init__(self, sentences: int) -> None:
        self.groups = groups = min(sentences, MOST_GROUPS)
        self.counts = defaultdict[str, np.ndarray](lambda: np.zeros((3, groups)))

    def add(self, sentence: int, correct: Iterable[Span], gold: Iterable[Span], predicted: Iterable[Span]) -> None:
        for row, spans in enumerate((correct, gold, predicted)):
            for span in spans:
                self.counts[span.type][row, sentence % self.groups] += 1

    def intervals(self) -> dict[str | None, Intervals]:
        """By type, and under None for all types together."""
        draws = np.random.default_rng(0).multinomial(self.groups, np.full(self.groups, 1 / self.groups), RESAMPLES)
        weights = draws.T.astype(float)
        total = sum(self.counts.values(), np.zeros((3, self.groups)))
        return {name: _intervals(*counts @ weights) for name, counts in [*self.counts.items(), (None, total)]}


def _intervals(correct: np.ndarray, gold: np.ndarray, predicted: np.ndarray) -> Intervals:
    found = {}
    for name, whole in {"precision": predicted, "recall": gold, "f1": (gold + predicted) / 2}.items():
        if (defined := whole > 0).any():  # a resample without the type says nothing about it
            low, high = np.percentile(correct[defined] / whole[defined], PERCENTILES).tolist()
            found[name] = low, high
    return found
