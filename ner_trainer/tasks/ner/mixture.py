"""Training examples that are drawn anew each epoch, from several corpora and in several casings.

Their targets are soft, and may leave words and types open.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.data.corpus import LabelledText, entities_in, is_incomplete, rows_in
from ner_trainer.data.spans import ANY_TYPE, Span, outermost
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.head import Allowed
from ner_trainer.tasks.ner.windows import Window, collate_windows

Numbers = NDArray[np.int64]
Rows = NDArray[np.void]  # of the type ROW
Likely = Mapping[Span, float]  # spans with their probabilities

# One likely span, `found` if decoding kept it. If this layout changes, raise teacher.CACHE_VERSION.
ROW = np.dtype([("start", "<i8"), ("end", "<i8"), ("type", "<i4"), ("probability", "<f4"), ("found", "?")])
CASINGS = {"lower": 0.2, "upper": 0.1}  # methods of str, each with its share of the examples


def row_positions(corpus: Dataset) -> Numbers:
    """Return where each row would start if all the corpus's texts were joined, and then the length of that."""
    return np.append(0, np.fromiter((len(row.text) for row in rows_in(corpus)), np.int64).cumsum())


@dataclass(frozen=True)
class LikelySpans:
    """The likely entities of a whole corpus, in one array: the soft targets that any head can give and learn from.

    They count characters as `row_positions` does, so they hold for any tokenizer and in any casing.
    """

    rows: Rows  # sorted by their start
    types: Sequence[str]  # a name that stands twice merges two types, and O drops one

    @classmethod
    def certain(cls, corpus: Dataset, types: Sequence[str], *, flat: bool = False) -> LikelySpans:
        """Make targets in which a corpus's entities have probability 1, or with `flat` those that tags can hold.

        They are chosen here, since a window cannot tell which of two spans that leave it has more words.
        """

        def rows() -> Iterator[tuple[int, Likely, Collection[Span]]]:
            """Yield each row's position and its entities."""
            position = 0
            for row, in_words in zip(rows_in(corpus), entities_in(corpus), strict=True):
                in_characters = dict(zip(in_words, row.entities, strict=True))
                kept = {in_characters[span]: 1.0 for span in (outermost(in_words) if flat else in_words)}
                yield position, kept, kept
                position += len(row.text)

        return cls(as_rows(rows(), types), types)

    @classmethod
    def unknown(cls, corpus: Dataset, types: Sequence[str]) -> LikelySpans:
        """Make the spans in which a corpus may have entities of these types, or of ANY_TYPE, that nobody labelled."""
        types = [*types, ANY_TYPE]
        spans = ({span: 1.0 for span in row.unknown if span.type in types} for row in rows_in(corpus))
        return cls(as_rows(zip(row_positions(corpus).tolist(), spans, repeat(()), strict=False), types), types)

    def likely_in(self, window: Window, position: int) -> Likely:
        """Return the likely spans of words that touch a window, whose text starts at `position`."""
        starts, ends, likely = window.char_starts, window.char_ends, defaultdict[Span, float](float)
        for span, probability in self._to_spans(self._touching(position + starts[0], position + ends[-1]), position):
            # Each character beyond the window counts as a word, so that of two nested spans the outer stays longer.
            start = window.first_word + bisect_right(ends, span.start) - max(0, starts[0] - span.start)
            end = window.first_word + bisect_left(starts, span.end) + max(0, span.end - ends[-1])
            if start < end:
                words = Span(start if window.first_word else max(0, start), end, span.type)
                likely[words] = min(1.0, likely[words] + probability)
        return likely

    def found_in(self, text: LabelledText, position: int) -> set[Span]:
        """Return the spans that decoding kept as entities, in a text that starts at `position`."""
        rows = self._touching(position, position + len(text.text))
        return {span for span, _ in self._to_spans(rows[rows["found"]], position)}

    @cached_property
    def _longest(self) -> int:
        """Return the length of the longest span."""
        return int((self.rows["end"] - self.rows["start"]).max(initial=0))

    def _touching(self, start: int, end: int) -> Rows:
        """Return the rows of the spans that have a character from `start` up to `end`."""
        starts = self.rows["start"]  # np.searchsorted would copy the column
        near = self.rows[bisect_left(starts, start - self._longest) : bisect_left(starts, end)]
        touching: Rows = near[near["end"] > start]
        return touching

    def _to_spans(self, rows: Rows, position: int) -> list[tuple[Span, float]]:
        """Turn rows into spans of the text at `position`, with their probabilities. Leave out the dropped types."""
        spans = ((Span(start, end, self.types[kind]), likely) for start, end, kind, likely, _ in rows.tolist())
        return [(span.shifted(-position), likely) for span, likely in spans if span.type != "O"]


def as_rows(texts: Iterable[tuple[int, Likely, Collection[Span]]], types: Sequence[str]) -> Rows:
    """Make the rows of `LikelySpans` from each text's position, likely spans and entities."""
    numbers = {name: number for number, name in enumerate(types)}
    rows = (
        (position + span.start, position + span.end, numbers[span.type], likely.get(span, 0), span in found)
        for position, likely, found in texts
        for span in sorted({*likely, *found})
    )
    return np.fromiter(rows, ROW)


@dataclass
class MixtureSource:
    """A corpus of a mixture, and its targets."""

    examples: NerExamples
    targets: LikelySpans
    positions: Numbers  # of each row, in `targets`
    repeats: int = 1  # in an epoch
    # The rest are for incomplete labels.
    unknown: LikelySpans | None = None
    allowed: Sequence[float] | None = None  # partial labels: for each type, how far every word may be in such an entity
    may_be_parts: bool = False  # whether an entity may be a part of a longer one, as "cancer" is of "breast cancer"
    filled_in: LikelySpans | None = None  # a model's entities, for where its types are unknown

    @classmethod
    def of(cls, examples: NerExamples) -> MixtureSource:
        """Make a source of a labelled corpus, with its own labels as the targets."""
        corpus, types = examples.corpus, sorted(examples.codec.types)
        targets = LikelySpans.certain(corpus, types, flat=not examples.windower.for_spans)
        unknown = LikelySpans.unknown(corpus, types) if is_incomplete(corpus) else None
        return cls(examples, targets, row_positions(corpus), unknown=unknown)

    @property
    def is_incomplete(self) -> bool:
        return self.unknown is not None or self.allowed is not None

    def targets_in(self, window: Window, row: int) -> tuple[Likely, Allowed]:
        """Return a window's likely spans, and the types that its words are allowed beside those."""
        position, codec = int(self.positions[row]), self.examples.codec
        likely, types = dict(self.targets.likely_in(window, position)), sorted(codec.types)
        allowed = np.zeros((len(window.words), len(types)), dtype=np.float32)
        if not self.is_incomplete:
            return likely, allowed

        def words_of(span: Span) -> slice:
            return slice(max(0, span.start - window.first_word), span.end - window.first_word)

        if self.allowed is not None:
            allowed[:] = self.allowed
        elif self.unknown:
            for span in self.unknown.likely_in(window, position):
                allowed[words_of(span), slice(None) if span.type == ANY_TYPE else types.index(span.type)] = 1
        for span in () if codec.overlaps else likely:
            is_own = np.array(types) == span.type
            allowed[words_of(span), ~is_own if self.may_be_parts else slice(None)] = 0
            if self.allowed is not None and not self.may_be_parts:  # its edges are right, and teach where entities end
                allowed[words_of(span._replace(start=span.start - 1, end=span.end + 1)), is_own] = 0
        if self.filled_in:
            for span, probability in self.filled_in.likely_in(window, position).items():
                if allowed[words_of(span), types.index(span.type)].all():
                    likely.setdefault(span, probability)
            allowed[:, [name in self.filled_in.types for name in types]] = 0
        return likely, allowed


class _Variant(NamedTuple):
    """A source in one casing."""

    source: MixtureSource
    examples: NerExamples
    bounds: Numbers  # each passage's first window, and then their count


class Mixture:
    """Training examples that are drawn anew each epoch. Each depends on the seed, the epoch and its number alone."""

    def __init__(self, sources: Sequence[MixtureSource], casings: Mapping[str, float], seed: int) -> None:
        self.sources, self.seed, self.thresholds = sources, seed, np.cumsum(list(casings.values()))
        first = sources[0].examples
        self.content_hash, self.codec, self.pad_id = first.content_hash, first.codec, first.pad_id
        self.variants = [
            _Variant(source, examples, examples.passage_bounds())
            for source in sources
            for examples in (*map(source.examples.recased, casings), source.examples)
        ]
        self.epoch: int | None = None
        self._draw(0)
        # Until training starts, the forecast of memory looks at these, and must see the longest window of all.
        longest = max(range(len(self.variants)), key=lambda number: self.variants[number].examples.sizes.max())
        self._assign(np.array([0]), longest, np.array([self.variants[longest].examples.sizes.argmax()]))

    def set_epoch(self, epoch: int) -> None:
        """Draw this epoch's examples, unless they are drawn already."""
        if epoch != self.epoch:
            self.epoch = epoch
            self._draw(epoch)

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Collate the windows that were drawn for these examples, with their soft targets."""
        chosen = np.array(micro_batch.examples)
        drawn: dict[int, tuple[Window, Likely, Allowed]] = {}
        for number in np.unique(self._variant[chosen]):
            source, examples, _ = self.variants[number]
            members = chosen[self._variant[chosen] == number]
            found = examples.windows_at(self._window[members].tolist())
            for example, (window, row) in zip(members, found, strict=True):
                drawn[example] = window, *source.targets_in(window, row)
        windows, targets, by_window = zip(*map(drawn.__getitem__, chosen), strict=True)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        allowed = np.concatenate(by_window) if any(source.is_incomplete for source in self.sources) else None
        return as_tensors(arrays | self.codec.collate_soft_targets(windows, targets, arrays, allowed))

    def score(self, predictions: Sequence[Any]) -> Scores:
        """Refuse to score: these examples change with the epoch."""
        raise NotImplementedError("Examples that change with the epoch are never scored.")

    def _draw(self, epoch: int) -> None:
        """Choose a casing for every example, and a window in that casing."""
        counts = [len(source.examples.sizes) * source.repeats for source in self.sources]
        self._variant, self._window, self.sizes, self.word_counts = np.empty((4, sum(counts)), dtype=np.int64)
        # RandomState's stream is frozen, so a checkpoint resumes under any NumPy. GlobalBatches has [seed, epoch].
        for_casing, for_window = np.random.RandomState([self.seed, epoch, 1]).random_sample((sum(counts), 2)).T
        casings = len(self.thresholds) + 1
        drawn = np.repeat(np.arange(len(counts)) * casings, counts) + np.searchsorted(self.thresholds, for_casing)
        for number, variant in enumerate(self.variants):
            place = number // casings
            written = self.variants[(place + 1) * casings - 1].bounds  # a source's last variant is as written
            members = np.flatnonzero(drawn == number)
            windows = (members - sum(counts[:place])) % written[-1]
            self._assign(members, number, _corresponding_windows(windows, written, variant.bounds, for_window[members]))

    def _assign(self, examples: Numbers, variant: int, windows: Numbers) -> None:
        """Make these examples stand for these windows of one variant."""
        assigned = self.variants[variant].examples
        self._variant[examples], self._window[examples] = variant, windows
        self.sizes[examples], self.word_counts[examples] = assigned.sizes[windows], assigned.word_counts[windows]


def _corresponding_windows(
    windows: Numbers, bounds: Numbers, other_bounds: Numbers, fractions: NDArray[np.float64]
) -> Numbers:
    """Map windows to those at about the same place of their passages in another casing.

    A long passage has more windows or fewer there. `fractions`, from 0 to 1, chooses among several that fit.
    """
    passages = np.searchsorted(bounds, windows, side="right") - 1
    count, other_count = np.diff(bounds)[passages], np.diff(other_bounds)[passages]
    places = (windows - bounds[passages]) * other_count + (fractions * other_count).astype(np.int64)
    corresponding: Numbers = other_bounds[passages] + places // count
    return corresponding
