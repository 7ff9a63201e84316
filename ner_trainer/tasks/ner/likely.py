"""The likely entities of a whole corpus in one array: where a teacher and a student meet, whatever their heads."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.text.tags import Span

# `found` marks those that decoding kept. Saved scores have this layout: with another, raise scores.VERSION.
ROW = np.dtype(
    [("sentence", "<i8"), ("start", "<i4"), ("end", "<i4"), ("type", "<i4"), ("probability", "<f4"), ("found", "?")]
)
Rows = NDArray[np.void]
Likely = Mapping[Span, float]


@dataclass(frozen=True)
class LikelySpans:
    rows: Rows  # by sentence
    types: Sequence[str]  # a name that stands twice merges two types, and O drops one

    @classmethod
    def certain(cls, entities: Iterable[Collection[Span]], types: Sequence[str]) -> "LikelySpans":
        return cls(as_rows(((dict.fromkeys(spans, 1.0), spans) for spans in entities), types), types)

    def likely_in(self, sentence: int) -> Likely:
        likely = defaultdict[Span, float](float)
        for span, probability in self._spans(self._of(sentence)):
            likely[span] = min(1.0, likely[span] + probability)
        return likely

    def found_in(self, sentence: int) -> set[Span]:
        rows = self._of(sentence)
        return {span for span, _ in self._spans(rows[rows["found"]])}

    def _of(self, sentence: int) -> Rows:
        numbers = self.rows["sentence"]  # np.searchsorted would copy the column
        return self.rows[bisect_left(numbers, sentence) : bisect_left(numbers, sentence + 1)]

    def _spans(self, rows: Rows) -> list[tuple[Span, float]]:
        spans = ((Span(start, end, self.types[kind]), likely) for _, start, end, kind, likely, _ in rows.tolist())
        return [(span, likely) for span, likely in spans if span.type != "O"]


def as_rows(sentences: Iterable[tuple[Likely, Collection[Span]]], types: Sequence[str], first: int = 0) -> Rows:
    """From each sentence's likely spans and its entities."""
    numbers = {name: number for number, name in enumerate(types)}
    rows = (
        (sentence, span.start, span.end, numbers[span.type], likely.get(span, 0), span in found)
        for sentence, (likely, found) in enumerate(sentences, first)
        for span in sorted({*likely, *found})
    )
    return np.fromiter(rows, ROW)
