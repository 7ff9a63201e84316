"""Entity-level precision, recall and F1, exact and by overlap, with bootstrap intervals and a test of two systems."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.special import stdtr, stdtrit  # Student's t, and its inverse
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support

from ner_trainer.console import counted
from ner_trainer.data.corpus import NO_DOCUMENT, LabelledText, column, column_or_nones, documents_of, entities_in
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.data.records import NOT_LABELLED
from ner_trainer.data.segmentation import WITHOUT_INVISIBLE
from ner_trainer.data.spans import ANY_TYPE, Span, overlapping_pairs, to_nonspace_offsets
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.storage import scratch_folder
from ner_trainer.tasks.ner.leaks import Leaks
from ner_trainer.tasks.ner.predictions import scored_among

Tags = list[list[str]]
TypeCounts = dict[str, tuple[int, int, int]]  # by type: the correct, gold and predicted entities
Counts = NDArray[np.float64]  # of correct, gold and predicted entities, along the first axis
Intervals = dict[str, tuple[float, float]]  # by score; one that is never defined is left out


ENTITIES_AT_ONCE = 5000
RESAMPLES = 10_000
MAX_GROUPS = 1000
MIN_DOCUMENTS = 10  # with fewer, sentences are resampled
ALPHA = 0.05  # an interval leaves out this share


class Scorer:
    """Scores a corpus's sentences, which come in order, and keeps only a few bytes of each."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.tally, self._matches = Tally(bootstrap), 0
        self._exact = defaultdict[str, Counts](lambda: np.zeros(3))
        self._references: list[str] = []
        self._predictions: list[str] = []
        self._unmatched = set[Span](), set[Span]()
        # Matched a batch at a time, since a call of scipy costs more than all the rest of a sentence.
        self._overlaps: list[tuple[Hashable, Hashable]] = []

    def add(self, gold: Iterable[Span], predicted: Iterable[Span], continues: bool = False) -> None:
        """Count the next sentence.

        With `continues`, an entity reaches into the following sentence, whose spans then count from the same point.
        """
        gold, predicted = set(gold), set(predicted)
        self.tally.add(gold, predicted)
        for span in gold | predicted:  # tags cannot overlap, so seqeval gets every entity as a word of its own
            self._references.append(f"B-{span.type}" if span in gold else "O")
            self._predictions.append(f"B-{span.type}" if span in predicted else "O")
            if len(self._references) == ENTITIES_AT_ONCE:
                self._count_batch()
        self._unmatched[0].update(gold)
        self._unmatched[1].update(predicted)
        if not continues:
            self._queue_overlaps(*self._unmatched)
            self._unmatched = set(), set()

    def scores(self) -> Scores:
        """Return the scores of the sentences so far: overall, by type and by overlap, with F1's interval."""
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

    def _queue_overlaps(self, gold: Set[Span], predicted: Set[Span]) -> None:
        """Match equal entities at once, and queue the others that overlap for `_count_batch` to pair one to one."""
        self._matches += len(gold & predicted)
        if gold <= predicted or predicted <= gold:  # as in most sentences
            return
        sentence = self.tally.sentences
        for missed, spurious in _overlapping_errors(gold, predicted):
            self._overlaps.append(((sentence, missed), (sentence, spurious)))

    def _count_batch(self) -> None:
        """Add the pending entities' exact and overlapping matches to the totals."""
        self._matches += _count_matches(self._overlaps)
        self._overlaps = []
        if not self._references:
            return
        for name, counts in self._count_tags([self._predictions], [self._references]).items():
            self._exact[name] += counts
        self._references, self._predictions = [], []

    def _count_tags(self, predictions: Tags, references: Tags) -> TypeCounts:
        return count_tags(predictions, references)


class TextScorer(Scorer):
    """Scores a corpus's texts, in all rows or only in `rows`, and counts what masking their entities would leak."""

    def __init__(self, corpus: Dataset, rows: RowMask | None = None) -> None:
        super().__init__(Bootstrap.of(corpus, rows))
        self.leaks, self._rows = Leaks(corpus, rows), rows

    def add_text(self, text: LabelledText, predicted: Collection[Span]) -> list[Span]:
        """Count the next text with all its predicted entities. Return those that its labels can judge."""
        scored = scored_among(predicted, text.entities, text.unknown)
        for sentence in by_sentence(text, scored, self._rows):
            self.add(*sentence)
        self.leaks.add(text, predicted, scored)
        return scored

    def scores(self) -> Scores:
        """Return the entity scores, with the leaks."""
        return super().scores() | self.leaks.scores()

    def _count_tags(self, predictions: Tags, references: Tags) -> TypeCounts:
        """Count through the `evaluate.Metric`. That library loads torch, so files are scored by seqeval alone."""
        from ner_trainer.tasks.ner.entity_metric import EntityMetric

        with scratch_folder() as unused:  # it makes a cache, though it keeps nothing there
            metric = EntityMetric(keep_in_memory=True, cache_dir=str(unused))
            counts: TypeCounts = metric.compute(references=references, predictions=predictions)
        return counts


def score_texts(
    corpus: Dataset, predicted: Iterable[tuple[LabelledText, Collection[Span]]], rows: RowMask | None = None
) -> Scores:
    """Score by character the predicted entities of each of a corpus's texts, in all rows or only in `rows`."""
    scorer = TextScorer(corpus, rows)
    for text, found in predicted:
        scorer.add_text(text, found)
    return scorer.scores()


def by_sentence(
    text: LabelledText, predicted: Iterable[Span], rows: RowMask | None = None
) -> Iterator[AlignedSentence]:
    """Divide a text's gold and predicted entities among its sentences, which are what the intervals resample.

    With `rows`, a mask over the whole corpus, the other sentences are skipped.
    """
    reach, count = 0, len(text.row_starts)
    wanted = [*([True] * count if rows is None else rows[text.first_row : text.first_row + count]), False]
    for number, (gold, found) in enumerate(zip(text.by_row(text.entities), text.by_row(predicted), strict=True)):
        reach = max([reach, *(span.end for span in found)])
        if wanted[number]:
            yield AlignedSentence(gold, found, wanted[number + 1] and reach > text.row_starts[number + 1])


def rates(correct: float, gold: float, predicted: float) -> dict[str, float]:
    """Compute precision, recall and F1 from counts, to the last digit as seqeval does."""
    if not correct:
        return dict.fromkeys(("precision", "recall", "f1"), 0.0)
    precision, recall = float(correct / predicted), float(correct / gold)
    return {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall)}


def count_tags(predictions: Tags, references: Tags) -> TypeCounts:
    """Count each type's correct, gold and predicted entities with seqeval. Counts add up over batches."""
    gold, predicted = (Counter(name for name, *_ in get_entities(tags)) for tags in (references, predictions))
    _, recalls, _, _ = precision_recall_fscore_support(references, predictions, zero_division=0)
    by_type = zip(sorted(gold | predicted), recalls.tolist(), strict=True)
    return {name: (round(recall * gold[name]), gold[name], predicted[name]) for name, recall in by_type}


def _overlapping_errors(gold: Set[Span], predicted: Set[Span]) -> Iterator[tuple[Span, Span]]:
    """Yield each pair of a missed and a spurious entity, in that order, that share a type and a word."""
    for one, other, _ in overlapping_pairs(gold ^ predicted):
        if one.type == other.type and (one in gold) != (other in gold):
            yield (one, other) if one in gold else (other, one)


def _count_matches(pairs: Sequence[tuple[Hashable, Hashable]]) -> int:
    """Return the size of a maximum matching: the most pairs that can be chosen without using an item twice."""
    if not pairs:
        return 0
    numbers: dict[Hashable, int] = {}
    rows, columns = np.array([[numbers.setdefault(item, len(numbers)) for item in pair] for pair in pairs]).T
    graph = csr_matrix((np.ones(len(pairs), dtype=bool), (rows, columns)))
    return int((maximum_bipartite_matching(graph) >= 0).sum())


class Bootstrap:
    """Resamples the test data, to show how much a score depends on its choice.

    Each resample keeps each document or sentence with probability a half. That varies as much as drawing with
    replacement, but its percentiles stay right where there are few: for a difference they amount to the test that swaps
    the two systems. Many documents or sentences are first assigned to groups, which keeps the variance and bounds the
    work.
    """

    def __init__(self, documents: NDArray[np.int64]) -> None:
        """Assign the sentences to groups. `documents` has each sentence's document, numbered in any way."""
        numbers, documents = np.unique(documents, return_inverse=True)
        self.documents, self.by_document = len(numbers), len(numbers) >= MIN_DOCUMENTS
        shuffled = np.random.default_rng(0).permutation  # so that no period in the data falls into one group
        if self.by_document:
            groups = shuffled(self.documents)[documents] % MAX_GROUPS
        else:
            each = MAX_GROUPS // max(1, self.documents)
            groups = documents * each + shuffled(len(documents)) % each
        _, firsts, self.group_of = np.unique(groups, return_index=True, return_inverse=True)
        self.document_of_group = documents[firsts]  # when sentences are resampled, no group has two documents
        self.groups = len(firsts)

    @classmethod
    def of(cls, corpus: Dataset, rows: RowMask | None = None) -> Bootstrap:
        """Make the bootstrap of a corpus, or of these rows. Beside documents, a sentence in none counts as one."""
        documents = documents_of(corpus).astype(np.int64)[slice(None) if rows is None else rows]
        if documents.max() != NO_DOCUMENT:
            loose = np.flatnonzero(documents == NO_DOCUMENT)
            documents[loose] = -1 - loose
        return cls(documents)

    def resample(self, by_group: Counts) -> Counts:
        """Sum the groups' counts in each resample. Every call uses the same resamples, so two systems are paired."""
        return np.asarray(by_group.astype(np.float32) @ self._kept, dtype=np.float64)

    @cached_property
    def _kept(self) -> NDArray[np.float32]:
        """Return a matrix of groups by resamples, with 1 where the resample keeps the group."""
        return np.random.default_rng(1).integers(2, size=(self.groups, RESAMPLES), dtype=bool).astype(np.float32)


class Tally:
    """One system's counts of correct, gold and predicted entities, by type and group."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.bootstrap, self.sentences = bootstrap, 0
        self.by_type = defaultdict[str, Counts](lambda: np.zeros((3, bootstrap.groups)))

    def add(self, gold: Collection[Span], predicted: Collection[Span]) -> None:
        """Count the entities of the next sentence."""
        group, self.sentences = self.bootstrap.group_of[self.sentences], self.sentences + 1
        for row, spans in enumerate((set(gold).intersection(predicted), gold, predicted)):
            for span in spans:
                self.by_type[span.type][row, group] += 1

    def counts(self, name: str | None = None) -> Counts:
        """Return each group's counts, for the type `name` or else for all types."""
        chosen = (counts for type_name, counts in self.by_type.items() if name in (None, type_name))
        return sum(chosen, np.zeros((3, self.bootstrap.groups)))

    def intervals(self, name: str | None = None) -> Intervals:
        """Return the confidence intervals of precision, recall and F1, for the type `name` or else for all types."""
        counts, found = self.counts(name), {}
        # The data itself comes first, and is always inside its interval.
        counts = np.column_stack([counts.sum(-1), self.bootstrap.resample(counts)])
        for score, whole in _divisors(counts).items():
            if (defined := whole > 0).any():  # a resample without the type says nothing about it
                values = counts[0, defined] / whole[defined]
                found[score] = _percentile_interval(float(values[0]), values[1:], ALPHA)
        return found


def _percentile_interval(observed: float, resampled: NDArray[np.float64], level: float) -> tuple[float, float]:
    """Return the percentile interval of the resampled values, widened to hold the observed one.

    It leaves out a value just when twice the share of resamples at or beyond it, with one added, is below `level`.
    """
    if (outside := math.ceil(level / 2 * (len(resampled) + 1)) - 2) < 0:  # too few resamples for this level
        return -1.0, 1.0
    ordered = np.sort(resampled)
    return min(observed, float(ordered[outside])), max(observed, float(ordered[-1 - outside]))


def compare_tallies(a: Tally, b: Tally, metric: str = "f1") -> dict[str, Any]:
    """Test whether two systems differ in F1, precision or recall, overall and by type, by their shared bootstrap.

    The types share the chance of a false alarm equally (Bonferroni's correction).
    """
    by_type = {name: (a.counts(name), b.counts(name)) for name in sorted(a.by_type.keys() | b.by_type.keys())}
    tests = max(1, sum(not np.array_equal(*counts) for counts in by_type.values()))  # equal counts raise no alarm
    per_type = {name: _compare_counts(a.bootstrap, *counts, metric, tests) for name, counts in by_type.items()}
    return {**_compare_counts(a.bootstrap, a.counts(), b.counts(), metric, 1), "per_type": per_type}


def _compare_counts(bootstrap: Bootstrap, a: Counts, b: Counts, metric: str, tests: int) -> dict[str, Any]:
    """Return two systems' scores, their difference, its interval and its p-value, corrected for this many tests."""
    score_a, score_b = (rates(*counts.sum(-1))[metric] for counts in (a, b))
    observed = float(_difference(a.sum(-1), b.sum(-1), metric))
    resampled = _difference(bootstrap.resample(a), bootstrap.resample(b), metric)
    low, high = _percentile_interval(observed, resampled, ALPHA / tests)
    p_value = 2 * (1 + int(np.count_nonzero(resampled * observed <= 0))) / (1 + len(resampled))
    if not bootstrap.by_document and bootstrap.documents > 1:
        # Sentences alone would take what one document shares for many pieces of evidence, so both must agree.
        error, degrees = _jackknife_error(bootstrap, a, b, metric), bootstrap.documents - 1
        reach = error * float(stdtrit(degrees, 1 - ALPHA / tests / 2))
        low, high = max(-1.0, min(low, observed - reach)), min(1.0, max(high, observed + reach))
        p_value = max(p_value, 2 * float(stdtr(degrees, -abs(observed) / error)) if error else 0)
    return {
        "a": score_a,
        "b": score_b,
        "difference": observed,
        "interval": [low, high],
        "p_value": min(1.0, tests * p_value),
        "support": int(a[1].sum()),
    }


def _jackknife_error(bootstrap: Bootstrap, a: Counts, b: Counts, metric: str) -> float:
    """Estimate the standard error of the difference by leaving out one document at a time."""
    others = bootstrap.document_of_group[:, None] != np.arange(bootstrap.documents)
    return math.sqrt((bootstrap.documents - 1) * np.var(_difference(a @ others, b @ others, metric)))


def _difference(a: Counts, b: Counts, metric: str) -> NDArray[np.float64]:
    """Return B's score minus A's. Each is one division, so that equal shares tie exactly, and is 0 where undefined."""
    score_a, score_b = (counts[0] / np.maximum(_divisors(counts)[metric], 0.5) for counts in (a, b))
    return np.asarray(score_b - score_a)


def _divisors(counts: Counts) -> dict[str, Counts]:
    """Return for each score what the number of correct entities is divided by."""
    _, gold, predicted = counts
    return {"precision": predicted, "recall": gold, "f1": (gold + predicted) / 2}


class AlignedSentence(NamedTuple):
    """One gold sentence and its predicted entities. All their spans count from one point."""

    gold: list[Span]
    predicted: list[Span]  # those that start in it
    continues: bool  # whether a predicted entity reaches into the next sentence


def align(gold: Dataset, predicted: Dataset) -> Iterator[AlignedSentence]:
    """Yield each gold sentence with the predicted entities that start in it. Refuse corpora whose texts differ.

    The spans count letters from the start of the corpus. Spans decide where raw text is cut, so the two corpora may
    agree in their letters alone, and not in words or sentences.
    """
    others, waiting = enumerate(_as_letters(predicted)), deque[Span]()
    other_row, other, matched, end, reach = 0, "", 0, 0, 0
    for row, (letters, spans, unknown) in enumerate(_as_letters(gold)):
        done, end = 0, end + len(letters)
        while done < len(letters):
            if matched == len(other):
                if (following := next(others, None)) is None:
                    raise _length_mismatch(gold, predicted)
                (other_row, (other, other_spans, _)), matched = following, 0
                waiting += other_spans
            size = min(len(letters) - done, len(other) - matched)
            if letters[done : done + size] != other[matched : matched + size]:
                raise InputError(
                    f"{file_and_line(predicted, other_row)} has other words than {file_and_line(gold, row)}. "
                    "Both files must hold the same sentences, in the same order."
                )
            done, matched = done + size, matched + size
        found = []
        while waiting and (waiting[0].start < end or waiting[0].end == end):  # a word may have no letters
            found.append(waiting.popleft())
            reach = max(reach, found[-1].end)
        yield AlignedSentence(spans, scored_among(found, spans, unknown), reach > end)
    if matched < len(other) or any(letters for _, (letters, *_) in others):
        raise _length_mismatch(gold, predicted)


def _as_letters(corpus: Dataset) -> Iterator[tuple[str, list[Span], list[Span]]]:
    """Yield each sentence's letters, and its entities and what is unknown as spans of the whole corpus's letters."""
    start, unlabelled = 0, (column_or_nones(corpus, name) for name in NOT_LABELLED)
    for words, spans, ranges, types in zip(column(corpus, "tokens"), entities_in(corpus), *unlabelled, strict=True):
        words = [word.translate(WITHOUT_INVISIBLE) for word in words]
        letters = "".join("".join(words).split())
        unknown = [Span(first, end, ANY_TYPE) for first, end in ranges or ()]
        unknown += [Span(0, len(words), name) for name in types or ()]
        spans, unknown = (
            [span.shifted(start) for span in to_nonspace_offsets(words, its)] if its else [] for its in (spans, unknown)
        )
        yield letters, spans, unknown
        start += len(letters)


def file_and_line(corpus: Dataset, row: int) -> str:
    """Name the file and line of a sentence."""
    return "{file}, line {line}".format_map(corpus[row])


def _length_mismatch(gold: Dataset, predicted: Dataset) -> InputError:
    """Make the error for two corpora of which one ends before the other."""
    return InputError(
        f"{gold[0]['file']} has {counted(len(gold), 'sentence')} and {predicted[0]['file']} has {len(predicted):,}, "
        "and one ends before the other. Both files must hold the same sentences."
    )
