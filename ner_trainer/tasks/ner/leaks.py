"""Leaks: how much of the gold entities stays visible when the predicted ones are masked, and what hiding more costs.

A mention is hidden once each of its characters but spaces lies in some predicted entity, whatever the type.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.data.corpus import NO_DOCUMENT, LabelledText, documents_of
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.data.segmentation import INVISIBLE, WITHOUT_INVISIBLE
from ner_trainer.data.spans import ANY_TYPE, Span
from ner_trainer.engine.task import Scores
from ner_trainer.tasks.ner.calibration import DIGITS, RecallFit
from ner_trainer.tasks.ner.predictions import BEST_READING, TextPrediction

# From the best reading down to a millionth, in ten steps for each power of ten.
CUTOFFS = [BEST_READING, *(float(f"{10 ** (-step / 10):.2g}") for step in range(3, 61))]
# Precision needs the entities at every cutoff, so it is measured on a sample of about so many sentences.
MAX_SENTENCES_FOR_PRECISION = 2000

_CUTOFFS = np.array(CUTOFFS, dtype=np.float32)


def _characters(text: str, spans: Iterable[Span]) -> set[int]:
    """Return the positions of the characters in these spans that a reader can see."""
    places = (place for span in spans for place in range(span.start, span.end))
    return {place for place in places if not (text[place].isspace() or text[place] in INVISIBLE)}


def _count_characters(text: str) -> int:
    """Count the characters of a text that a reader can see."""
    return sum(map(len, text.translate(WITHOUT_INVISIBLE).split()))


def _unlabelled(text: LabelledText) -> list[Span]:
    """Return the stretches of a text that nobody labelled. They are neither sensitive nor other text."""
    return [span for span in text.unknown if span.type == ANY_TYPE]


def leaked_mentions(text: LabelledText, masked: Iterable[Span]) -> list[Span]:
    """Return the gold mentions of which some character stays visible."""
    hidden = _characters(text.text, masked)
    return [span for span in text.entities if not _characters(text.text, [span]) <= hidden]


class Leaks:
    """Counts the leaks of a corpus's texts, in all rows or only in `rows`."""

    def __init__(self, corpus: Dataset, rows: RowMask | None = None) -> None:
        # A few files are documents too. Taking their paragraphs for documents would understate the leaks.
        documents = documents_of(corpus, min_files=2).astype(np.int64)
        # Data that marks no documents may have one number throughout.
        loose = np.flatnonzero((documents == NO_DOCUMENT) | (len(np.unique(documents)) == 1))
        documents[loose] = documents.max(initial=0) + 1 + loose  # a text that is in no document counts as one
        numbers, self._document_of = np.unique(documents, return_inverse=True)
        self._rows = rows
        # By type, and under None for all types. Each pair is what leaks, and all that there is.
        self._characters = defaultdict[str | None, NDArray[np.int64]](lambda: np.zeros(2, dtype=np.int64))
        self._mentions = defaultdict[str | None, NDArray[np.int64]](lambda: np.zeros(2, dtype=np.int64))
        self._documents = defaultdict[str | None, NDArray[np.bool_]](lambda: np.zeros((2, len(numbers)), dtype=bool))
        self._other_text = np.zeros(2, dtype=np.int64)  # what is masked of it, and all

    def add(self, text: LabelledText, masked: Iterable[Span], scored: Iterable[Span]) -> None:
        """Count the next text. Of the entities that are `masked`, only the `scored` ones can be known to be wrong."""
        hidden, skipped = _characters(text.text, masked), _characters(text.text, self._rows_left_out(text))
        by_type = defaultdict[str | None, list[set[int]]](list)
        for span in text.entities:
            if span.start not in skipped:
                by_type[span.type].append(characters := _characters(text.text, [span]))
                by_type[None].append(characters)
        for name, mentions in by_type.items():
            sensitive = set[int]().union(*mentions)
            self._characters[name] += (visible := len(sensitive - hidden)), len(sensitive)
            self._mentions[name] += sum(not mention <= hidden for mention in mentions), len(mentions)
            self._documents[name][:, self._document_of[text.first_row]] |= visible > 0, True
        not_other = skipped | _characters(text.text, [*text.entities, *_unlabelled(text)])
        self._other_text += (
            len(_characters(text.text, scored) - not_other),
            _count_characters(text.text) - len(not_other),
        )

    def scores(self) -> Scores:
        """Return the shares that leak, overall and by type, and the share of the other text that is masked."""
        by_type = {name: self._shares(name) for name in sorted(filter(None, self._mentions))}
        masking = {"documents": int(self._documents[None][1].sum()), "other_text": _share(self._other_text)}
        return {"leaks": self._shares(None), "masking": masking | {"leaks_by_type": by_type}}

    def _shares(self, name: str | None) -> dict[str, float]:
        """Return the shares of one type's characters, mentions and documents that leak, or those of all types."""
        return {
            "characters": _share(self._characters[name]),
            "mentions": _share(self._mentions[name]),
            "documents": _share(self._documents[name].sum(-1)),
        }

    def _rows_left_out(self, text: LabelledText) -> list[Span]:
        """Return the rows of a text that are not counted, as spans."""
        if self._rows is None:
            return []
        bounds = zip(text.row_starts, [*text.row_starts[1:], len(text.text)], strict=True)
        return [Span(*row, ANY_TYPE) for number, row in enumerate(bounds, text.first_row) if not self._rows[number]]


def _share(counts: NDArray[np.int64]) -> float:
    """Divide the first of two counts by the second, and return 0 where there is nothing to divide by."""
    return float(counts[0] / max(counts[1], 1))


class LeakPoint(NamedTuple):
    """What would leak and what would be masked, with the entities widened to one cutoff."""

    cutoff: float
    mentions: float  # the share that leaks
    other_text: float  # the share that is masked


class LeakCurve:
    """Counts, at each of `CUTOFFS`, the gold mentions that are covered and the other text that is masked.

    With `types`, the gold and the predicted entities are of those alone.
    """

    def __init__(self, types: Collection[str] | None = None) -> None:
        self.types, self.mentions, self._other_characters = types, 0, 0
        self.found, self._masked = np.zeros((2, len(CUTOFFS)), dtype=np.int64)

    def add(self, text: LabelledText, prediction: TextPrediction) -> None:
        """Count the next text."""
        index, cutoffs = prediction.index, prediction.word_cutoffs(self.types)
        other = np.subtract(index.ends, index.starts, dtype=np.int64)  # each word's characters, if it is other text
        for span in text.entities:
            if self.types is None or span.type in self.types:
                self.mentions += 1
                self.found += cutoffs[index.touched_by(span)].min(initial=BEST_READING) >= _CUTOFFS
                other[index.touched_by(span)] = 0
        for span in _unlabelled(text):
            other[index.touched_by(span)] = 0
        self._other_characters += int(other.sum())
        self._masked += other @ (cutoffs[:, None] >= _CUTOFFS)

    @property
    def over_masked(self) -> NDArray[np.float64]:
        """Return the share of the other text that is masked at each cutoff."""
        return np.asarray(self._masked / max(self._other_characters, 1))

    def points(self) -> list[LeakPoint]:
        """Return the best reading, and each cutoff that hides more mentions than the one before."""
        leaked = 1 - self.found / self.mentions if self.mentions else np.zeros(len(CUTOFFS))
        steps = np.flatnonzero(np.diff(self.found, prepend=-1)).tolist()
        return [LeakPoint(CUTOFFS[at], float(leaked[at]), float(self.over_masked[at])) for at in steps]


def fit_recall(predictions: Iterable[tuple[LabelledText, TextPrediction]], sentences: int) -> RecallFit | None:
    """Measure what each cutoff covers and costs on validation data of so many sentences. None without any mention."""
    curve, by_type = LeakCurve(), dict[str, LeakCurve]()
    right, predicted, stride = Counter[float](), Counter[float](), 1 + sentences // MAX_SENTENCES_FOR_PRECISION
    for number, (text, prediction) in enumerate(predictions):
        curve.add(text, prediction)
        for name in {span.type for span in text.entities}:
            by_type.setdefault(name, LeakCurve([name])).add(text, prediction)
        if number % stride == 0:
            for cutoff, (correct, count) in zip(CUTOFFS, _count_right(text, prediction), strict=True):
                right[cutoff] += correct
                predicted[cutoff] += count
    if not curve.mentions:
        return None
    # A cutoff that covers no more than the one before would never be chosen.
    steps = np.flatnonzero(np.diff(curve.found + sum(own.found for own in by_type.values()), prepend=-1)).tolist()
    cutoffs = [CUTOFFS[at] for at in steps]
    return RecallFit(
        cutoffs=cutoffs,
        precision=[round(right[cutoff] / max(predicted[cutoff], 1), DIGITS) for cutoff in cutoffs],
        over_masked=curve.over_masked[steps].round(DIGITS).tolist(),
        found=curve.found[steps].tolist(),
        found_by_type={name: by_type[name].found[steps].tolist() for name in sorted(by_type)},
        mentions_by_type={name: by_type[name].mentions for name in sorted(by_type)},
    )


def _count_right(text: LabelledText, prediction: TextPrediction) -> list[tuple[int, int]]:
    """Count a text's right and predicted entities at each cutoff. They change only where a cutoff adds a word."""
    counts, gold = list[tuple[int, int]](), set(text.entities)
    words = (prediction.word_cutoffs()[:, None] >= _CUTOFFS).sum(0)
    for cutoff, added in zip(CUTOFFS, np.diff(words, prepend=-1), strict=True):
        if added:
            entities = prediction.widened(cutoff).for_scoring(text).entities
        counts.append((len(gold.intersection(entities)), len(entities)))
    return counts
