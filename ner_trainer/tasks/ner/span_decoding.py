"""The span head's codec: entities to the spans of a window, and the words' vectors back to entities.

`span_logits` is a GlobalPointer-style scorer. It has no weights, so an exported graph can end before it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.spans import Overlap, Span, in_text_order, overlap_of
from ner_trainer.runtime.batching import Arrays, Sizes
from ner_trainer.tasks.ner.head import (
    UNPREDICTED_WEIGHT,
    Allowed,
    Doubt,
    ScoredPassage,
    WindowScores,
    WordOutputs,
    split_by_window,
)
from ner_trainer.tasks.ner.windows import Window, crosses_line

WIDTH = 64  # of a query or a key
PER_TYPE = WIDTH + 3  # a query, and a score each for starting, ending and lying inside an entity
TYPES_AT_ONCE = 8  # so that the square of a window is never in memory for all types together
ROPE_INV_FREQ = 10_000 ** -np.linspace(0, 1, WIDTH // 2, endpoint=False, dtype=np.float32)  # radians per word

THRESHOLD = 0.5
MIN_LOGIT = -5.0  # a less likely span is no candidate
MIN_FAINT_LOGIT = -10.0  # down to here it still counts towards its words' probabilities, for --min_recall
BLOCK = 64  # words; a span is checked for overlaps only against those in its own blocks
MAX_CANDIDATES_PER_WORD = 8  # so that a model that has learnt nothing cannot fill the memory


def split_outputs(outputs: Any) -> tuple[Any, Any]:
    """Split outputs into keys, [..., words, WIDTH], and each type's part, [..., words, types, PER_TYPE]."""
    return outputs[..., :WIDTH], outputs[..., WIDTH:].reshape(*outputs.shape[:-1], -1, PER_TYPE)


def span_logits(keys: Any, by_type: Any, angles: Any, xp: ModuleType) -> Any:
    """Score every span for every type, as [..., first word, type, last word].

    `angles` are each word's number times `ROPE_INV_FREQ`. `xp` is torch in training, and NumPy in prediction.
    """
    # Rotated by their positions, a query and a key have a product that depends on how far apart they are.
    cos, sin = xp.cos(angles), xp.sin(angles)
    queries = _apply_rope(by_type[..., :WIDTH], cos[..., None, :], sin[..., None, :], xp) / WIDTH**0.5
    products = queries.reshape(*keys.shape[:-2], -1, WIDTH) @ _apply_rope(keys, cos, sin, xp).swapaxes(-1, -2)

    starts, ends, insides = (by_type[..., WIDTH + part] for part in range(3))
    so_far = insides.cumsum(-2)  # the sum over a span's words is a difference of two of these
    by_first, by_last = starts - so_far + insides, (ends + so_far).swapaxes(-1, -2)
    return products.reshape(*starts.shape, -1) + by_first[..., None] + by_last[..., None, :, :]


def _apply_rope(vectors: Any, cos: Any, sin: Any, xp: ModuleType) -> Any:
    """Rotate the vectors by their words' angles, as rotary position embeddings do."""
    x, y = vectors[..., : WIDTH // 2], vectors[..., WIDTH // 2 :]
    return xp.concatenate([x * cos - y * sin, x * sin + y * cos], -1)


class SpanCodec:
    """The `Codec` of a span head.

    A window's targets are flat triples of a first word, a last word and a type. Words count from the window's first.
    """

    out_of_reach = "fit in no window. For them, raise --max_length"
    entity_bias = 0.0

    def __init__(
        self, types: Sequence[str], overlaps: Collection[Overlap], multiline_types: Collection[str] = ()
    ) -> None:
        self.multiline_types = multiline_types
        self.labels, self.types, self.overlaps = list(types), set(types), overlaps
        self._numbers = {name: number for number, name in enumerate(types)}

    def targets(self, windows: Sequence[Window], spans: Sequence[Span]) -> tuple[list[list[int]], int]:
        """Return the spans that each window is to learn, and the number of entities that fit in none."""
        starts, owned = [span.start for span in spans], []
        for window in windows:
            near = spans[bisect_left(starts, window.words.start) : bisect_left(starts, window.words.stop)]
            owned.append([span.shifted(-window.first_word) for span in near if window.owns(span)])
        # Only evaluation data has unknown types, and it is scored against the corpus, not against these.
        triples = ([(start, end - 1, self._numbers.get(name, -1)) for start, end, name in own] for own in owned)
        return [list(chain(*window)) for window in triples], len(spans) - sum(map(len, owned))

    def collate(self, windows: Sequence[Window], targets: Sequence[list[int]], arrays: Arrays) -> Arrays:
        """Return the gold spans, and for each slot its word's number (or -1) and where that word's spans may end."""
        rows, length = arrays["input_ids"].shape
        numbers, ends_from, ends_until = np.full((3, rows * length), -1, dtype=np.int64)
        entities = []
        by_window = np.split(arrays["word_slots"], np.cumsum(arrays["word_counts"])[:-1])
        for window, triples, slots in zip(windows, targets, by_window, strict=True):
            columns = np.append(slots % length, slots[-1] % length + 1)
            numbers[slots] = np.arange(len(slots))
            ends_from[slots], ends_until[slots] = columns[window.first_ends], columns[-1]
            first, last, label = np.array(triples, dtype=np.int64).reshape(-1, 3).T
            entities.append(np.stack([slots[first] // length, columns[first], label, columns[last]], -1))
        by_slot = {"word_numbers": numbers, "ends_from": ends_from, "ends_until": ends_until}
        by_slot = {name: array.reshape(rows, length) for name, array in by_slot.items()}
        weights = np.ones(sum(map(len, entities)), dtype=np.float32)
        return {**by_slot, "entities": np.concatenate(entities), "weights": weights, "inv_freq": ROPE_INV_FREQ}

    def collate_soft_targets(
        self,
        windows: Sequence[Window],
        likely: Sequence[Mapping[Span, float]],
        arrays: Arrays,
        allowed: Allowed | None = None,
    ) -> Arrays:
        """Collate each window's likely spans as its entities, weighted by their probabilities."""
        targets, weights = [], []
        for window, probabilities in zip(windows, likely, strict=True):
            owned = in_text_order(filter(window.owns, probabilities))
            targets += self.targets([window], owned)[0]
            weights += [probabilities[span] for span in owned]
        collated = self.collate(windows, targets, arrays) | {"weights": np.array(weights, dtype=np.float32)}
        if allowed is not None:
            # A span passes over the slots of a word's further subwords, so those rule nothing out.
            by_slot = np.ones((*arrays["input_ids"].shape, len(self.labels)), dtype=np.float32)
            by_slot.reshape(-1, len(self.labels))[arrays["word_slots"]] = allowed
            collated["allowed"] = by_slot
        return collated

    def summarise(self, outputs: WordOutputs, word_counts: Sizes) -> list[WindowScores]:
        """Return the likely spans of each window."""
        return list(map(self._likely_spans, split_by_window(outputs, word_counts)))

    def _likely_spans(self, outputs: WordOutputs) -> WindowScores:
        """Return a row for each likely span: its first word, its type, its last word and its probability."""
        (keys, by_type), words = split_outputs(outputs), np.arange(len(outputs), dtype=np.float32)
        groups = []
        for first_type in range(0, len(self.labels), TYPES_AT_ONCE):
            logits = span_logits(
                keys, by_type[:, first_type : first_type + TYPES_AT_ONCE], words[:, None] * ROPE_INV_FREQ, np
            )
            first, label, last = likely = np.nonzero((logits > MIN_FAINT_LOGIT) & (words[:, None, None] <= words))
            groups.append(np.column_stack([first, first_type + label, last, 1 / (1 + np.exp(-logits[likely]))]))
        rows = np.concatenate(groups, dtype=np.float32)
        return rows[np.argsort(-rows[:, -1], kind="stable")[: MAX_CANDIDATES_PER_WORD * len(words)]]

    def read(self, passages: Iterable[ScoredPassage]) -> Iterator[SpanPrediction]:
        """Decode passages, one after another."""
        return (self._read_passage(*passage) for passage in passages)

    def _read_passage(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> SpanPrediction:
        """Decode the scores of a passage's windows into its `Prediction`."""
        likely = [rows[rows[:, -1] > 1 / (1 + math.exp(-MIN_LOGIT))] for rows in scores]
        return SpanPrediction(dict(self.spans_in(windows, likely)), self, windows, scores)

    def spans_in(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> Iterator[tuple[Span, float]]:
        """Yield each span among the scores with its probability, as scored by the window that owns it."""
        odds = math.exp(self.entity_bias)
        for window, rows in zip(windows, scores, strict=True):
            for first, label, last, probability in rows.tolist():
                span = Span(int(first), int(last) + 1, self.labels[int(label)]).shifted(window.first_word)
                is_allowed = span.type in self.multiline_types or not crosses_line(span, window.line_starts)
                if is_allowed and window.owns(span):
                    yield span, odds * probability / (1 + (odds - 1) * probability)


class SpanPrediction:
    """The `Prediction` of a span head. An entity's score is its span's probability."""

    def __init__(
        self,
        candidates: dict[Span, float],
        codec: SpanCodec,
        windows: Sequence[Window],
        scores: Sequence[WindowScores] = (),
    ) -> None:
        """Keep the likeliest spans first, each unless it overlaps a kept one in a way that the codec rules out.

        The windows' `scores` also hold the spans that are too unlikely to be candidates.
        """
        self._codec, self._scores = codec, scores
        self.candidates, self.windows, self.types, allowed = candidates, windows, codec.types, {None, *codec.overlaps}
        kept: defaultdict[int, set[Span]] = defaultdict(set)  # by block of words, since a passage may be a document
        for span in sorted(candidates, key=candidates.__getitem__, reverse=True):
            if candidates[span] < THRESHOLD:
                break
            blocks = [kept[block] for block in range(span.start // BLOCK, span.end // BLOCK + 1)]
            if all(overlap_of(span, other) in allowed for other in set().union(*blocks)):
                for block in blocks:
                    block.add(span)
        self.entities = {span: candidates[span] for span in in_text_order(set().union(*kept.values()))}

    def probability(self, span: Span) -> float:
        return self.candidates.get(span, 0.0)

    def likely_spans(self) -> dict[Span, float]:
        return self.candidates

    def word_probabilities(self) -> NDArray[np.float32]:
        spans = self._codec.spans_in(self.windows, self._scores) if self._scores else self.candidates.items()
        columns = {name: number for number, name in enumerate(sorted(self.types))}
        sums = np.zeros((self.windows[-1].words.stop, len(columns)), dtype=np.float32)
        for span, probability in spans:
            sums[span.start : span.end, columns[span.type]] += probability
        return np.minimum(sums, 1)

    def log_probability(self) -> float:
        chosen = [likely if span in self.entities else 1 - likely for span, likely in self.candidates.items()]
        return float(np.log(np.maximum(chosen, np.finfo(np.float32).eps)).sum())

    def doubt(self, gold: Sequence[Span]) -> Doubt:
        """Rate a gold span by how unlikely the model finds it, and any other span by how likely."""
        by_span = {span: self.candidates[span] for span in self.candidates.keys() - set(gold)}
        for span in gold:
            if span.type in self.types and self._is_scored(span):
                odds = (1 - self.probability(span)) / max(self.probability(span), math.exp(MIN_LOGIT))
                odds = min(odds, odds**UNPREDICTED_WEIGHT)
                by_span[span] = odds / (1 + odds)
        return Doubt(by_span)

    def _is_scored(self, span: Span) -> bool:
        """Tell whether some window owns the span, so that the model has scored it."""
        first = bisect_left(self.windows, span.end, key=lambda window: window.words.stop)
        last = bisect_right(self.windows, span.start, key=lambda window: window.first_word)
        return any(window.owns(span) for window in self.windows[first:last])
