"""Entity-level precision, recall and F1: exact by seqeval, with an interval, and by overlap."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import datasets
import evaluate
import numpy as np
from datasets import Dataset
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support

from ner_trainer.data.corpus import entities_in
from ner_trainer.data.text.tags import Span
from ner_trainer.engine.task import Scores
from ner_trainer.scratch import scratch_folder
from ner_trainer.tasks.ner.bootstrap import Bootstrap, Counts, Tally
from ner_trainer.tasks.ner.matching import count_matches

ENTITIES_AT_ONCE = 5000

Tags = list[list[str]]


class EntityMetric(evaluate.Metric):  # type: ignore[misc]
    """Shipped here because `evaluate.load` fetches and runs a script, and clusters are often closed."""

    def _info(self) -> Any:
        tags = datasets.List(datasets.Value("string"))
        return evaluate.MetricInfo(
            description="An entity counts when its type and both its ends are right.",
            citation="Hiroki Nakayama, 2018. seqeval: A Python framework for sequence labeling evaluation.",
            features=datasets.Features({"predictions": tags, "references": tags}),
        )

    def _compute(self, predictions: Tags, references: Tags) -> dict[str, tuple[int, int, int]]:
        """Each type's correct, gold and predicted entities, since counts add up over batches and scores do not."""
        predictions, references = list(predictions), list(references)
        gold, predicted = (Counter(name for name, *_ in get_entities(tags)) for tags in (references, predictions))
        _, recalls, _, _ = precision_recall_fscore_support(references, predictions, zero_division=0)
        by_type = zip(sorted(gold | predicted), recalls.tolist(), strict=True)
        return {name: (round(recall * gold[name]), gold[name], predicted[name]) for name, recall in by_type}


class Scorer:
    """Takes a corpus's sentences in order, and keeps a few bytes of each."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.tally, self._matches = Tally(bootstrap), 0
        self._exact = defaultdict[str, Counts](lambda: np.zeros(3))
        self._references: list[str] = []
        self._predictions: list[str] = []
        self._unmatched = set[Span](), set[Span]()

    def add(self, gold: Iterable[Span], predicted: Iterable[Span], runs_on: bool = False) -> None:
        """`runs_on`: an entity reaches into the next sentence, whose spans then count from the same point."""
        gold, predicted = set(gold), set(predicted)
        self.tally.add(gold, predicted)
        for span in gold | predicted:  # tags cannot overlap, so seqeval gets every entity as a word of its own
            self._references.append(f"B-{span.type}" if span in gold else "O")
            self._predictions.append(f"B-{span.type}" if span in predicted else "O")
            if len(self._references) == ENTITIES_AT_ONCE:
                self._count_batch()
        self._unmatched[0].update(gold)
        self._unmatched[1].update(predicted)
        if not runs_on:
            self._matches += count_matches(*self._unmatched)
            self._unmatched = set(), set()

    def scores(self) -> Scores:
        self._count_batch()
        correct, gold, predicted = sum(self._exact.values(), np.zeros(3))
        exact, by_type = rates(correct, gold, predicted), sorted(self._exact.items())
        low, high = self.tally.intervals().get("f1", (0.0, 0.0))
        return {
            **exact,
            "support": int(gold),
            "per_type": {name: {**rates(*counts), "support": int(counts[1])} for name, counts in by_type},
            "f1_interval": [min(low, exact["f1"]), max(high, exact["f1"])],  # the two round differently
            "overlap": rates(self._matches, gold, predicted),
        }

    def _count_batch(self) -> None:
        if not self._references:
            return
        with scratch_folder() as unused:  # it makes a cache, though it keeps nothing there
            metric = EntityMetric(keep_in_memory=True, cache_dir=str(unused))
            found = metric.compute(references=[self._references], predictions=[self._predictions])
        for name, counts in found.items():
            self._exact[name] += counts
        self._references, self._predictions = [], []


def score_corpus(corpus: Dataset, predicted: Iterable[Iterable[Span]]) -> Scores:
    """`predicted` has the entities of each sentence, and is read once."""
    scorer = Scorer(Bootstrap.of(corpus))
    for gold, found in zip(entities_in(corpus), predicted, strict=True):
        scorer.add(gold, found)
    return scorer.scores()


def rates(correct: float, gold: float, predicted: float) -> dict[str, float]:
    """As seqeval divides, to the last digit."""
    if not correct:
        return dict.fromkeys(("precision", "recall", "f1"), 0.0)
    precision, recall = float(correct / predicted), float(correct / gold)
    return {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall)}
