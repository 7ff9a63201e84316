"""Convert between a text's characters and the words of its windows: gold entities one way, predictions the other."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.spans import ANY_TYPE, Span, in_text_order, outermost
from ner_trainer.tasks.ner.head import Codec, Prediction
from ner_trainer.tasks.ner.windows import Window, crosses_line

if TYPE_CHECKING:  # an exported model runs without datasets
    from ner_trainer.data.corpus import LabelledText

BEST_READING = 1.0  # the cutoff that adds no word to the entities


class WordIndex:
    """Where the words that a model reads lie in one text."""

    def __init__(self, passages: Sequence[Sequence[Window]]) -> None:
        """Index the words of a text's passages, each given as its windows."""
        self.passages = passages
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.bounds = [0]  # the number of each passage's first word, and then the count of words
        for windows in passages:
            for window in windows:
                repeated = len(self.starts) - self.bounds[-1] - window.first_word  # a span head's windows share words
                self.starts += window.char_starts[repeated:]
                self.ends += window.char_ends[repeated:]
            self.bounds.append(len(self.starts))

    def to_characters(self, passage: int, span: Span) -> Span:
        """Convert a span of a passage's words to one of the text's characters."""
        first = self.bounds[passage]
        return Span(self.starts[first + span.start], self.ends[first + span.end - 1], span.type)

    def touched_by(self, span: Span) -> slice:
        """Return the text's words that a span of characters touches."""
        return slice(bisect_right(self.ends, span.start), bisect_left(self.starts, span.end))

    def cover(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Yield each passage that a span of characters touches, with the words that it touches there."""
        start, stop, _ = self.touched_by(span).indices(len(self.starts))
        while start < stop:
            passage = bisect_right(self.bounds, start) - 1
            end = min(stop, self.bounds[passage + 1])
            yield passage, Span(start, end, span.type).shifted(-self.bounds[passage])
            start = end

    def locate(self, span: Span) -> tuple[int, Span] | None:
        """Return the passage and the words that are exactly this span of characters, if there are such."""
        found = next(self.cover(span), None)
        return found if found and self.to_characters(*found) == span else None

    def crosses_line(self, passage: int, span: Span) -> bool:
        """Tell whether a span of a passage's words has a line break in it."""
        return crosses_line(span.shifted(self.bounds[passage]), self._line_starts)

    @cached_property
    def _line_starts(self) -> list[int]:
        """Return the numbers of the words that follow a line break inside a passage."""
        passages = zip(self.bounds, self.passages, strict=False)
        return sorted({first + word for first, windows in passages for it in windows for word in it.line_starts})

    def cover_all(self, spans: Iterable[Span]) -> list[list[Span]]:
        """Return for each passage the spans of words that cover these spans of characters, in text order."""
        covering: list[set[Span]] = [set() for _ in self.passages]
        for span in spans:
            for passage, words in self.cover(span):
                covering[passage].add(words)
        return list(map(in_text_order, covering))

    def targets(self, gold: Sequence[Span], codec: Codec) -> Iterator[list[int]]:
        """Yield each window's targets. An entity that is out of reach teaches the words that it touches."""
        for windows, spans in zip(self.passages, self.cover_all(gold), strict=True):
            yield from codec.targets(windows, spans)[0]


@dataclass
class OutOfReach:
    """The numbers of gold entities that no output of a model could give, by the cause."""

    unknown_type: int = 0
    off_words: int = 0  # they start or end inside a word, or cross a cut or a line break
    beyond_head: int = 0  # see `Codec.out_of_reach`
    example_row: int = 0  # the row and the text of the first entity among `off_words`
    example: str = ""

    @property
    def total(self) -> int:
        return self.unknown_type + self.off_words + self.beyond_head

    def add(self, text: "LabelledText", index: WordIndex, codec: Codec) -> None:
        """Count the entities of one more text."""
        reachable: defaultdict[int, list[Span]] = defaultdict(list)  # by passage
        for span in text.entities:
            if span.type not in codec.types:
                self.unknown_type += 1
            elif (found := index.locate(span)) and (
                span.type in codec.multiline_types or not index.crosses_line(*found)
            ):
                reachable[found[0]].append(found[1])
            else:
                if not self.off_words:
                    self.example_row, self.example = text.first_row, text.text[span.start : span.end]
                self.off_words += 1
        for passage, spans in reachable.items():
            self.beyond_head += codec.targets(index.passages[passage], in_text_order(spans))[1]


def scored_among(predicted: Iterable[Span], gold: Collection[Span], unknown: Iterable[Span]) -> list[Span]:
    """Leave out the predicted entities that may be right or wrong, since nobody labelled their words or their type."""
    by_type, right = defaultdict[str, list[Span]](list), set(gold)
    for span in sorted(unknown):
        by_type[span.type].append(span)

    def lies_in(span: Span, ranges: list[Span]) -> bool:
        at = bisect_right(ranges, span.start, key=lambda other: other.start)
        return at > 0 and span.end <= ranges[at - 1].end

    return [
        it for it in predicted if it in right or not (lies_in(it, by_type[ANY_TYPE]) or lies_in(it, by_type[it.type]))
    ]


class TextDoubt(NamedTuple):
    """How much a model doubts a text's labels, from 0 to 1. Above a half, it disputes them."""

    by_span: dict[Span, float]  # at gold and predicted entities
    by_start: list[tuple[int, float]]  # the doubt at each word and each span, with its first character

    def worst_by_row(self, row_starts: Sequence[int]) -> list[float]:
        """Return the greatest doubt in each part of the text, given where the parts start."""
        worst = [0.0] * len(row_starts)
        for start, doubt in self.by_start:
            row = bisect_right(row_starts, start) - 1
            worst[row] = max(worst[row], doubt)
        return worst


class TextPrediction:
    """A model's decoded output for some passages of one text. Its spans count the text's characters."""

    def __init__(self, passages: Sequence[tuple[Sequence[Window], Prediction]]) -> None:
        """Join the passages' predictions, each of which comes with its windows."""
        self.index = WordIndex([windows for windows, _ in passages])
        self._predictions = [prediction for _, prediction in passages]
        self.entities = {  # in text order, with their scores
            self.index.to_characters(passage, span): score
            for passage, prediction in enumerate(self._predictions)
            for span, score in prediction.entities.items()
        }
        self._unscored: dict[Span, float] = {}

    def widened(self, cutoff: float, types: Collection[str] | None = None) -> "TextPrediction":
        """Return this prediction with more words in its entities: those whose probability reaches `cutoff`.

        With `types`, only those types count, as if the model knew no others.
        """
        if cutoff == BEST_READING and types is None:
            return self
        wider = copy(self)
        wider.entities, wider._unscored = {}, {}
        for passage, prediction in enumerate(self._predictions):
            entities = _of_types(prediction.entities, types)
            if cutoff < BEST_READING:
                names, probabilities = self._word_probabilities(passage, types)
                line_starts = {word for window in self.index.passages[passage] for word in window.line_starts}
                entities = _add_likely_words(entities, names, probabilities, cutoff, line_starts)
            wider.entities |= {self.index.to_characters(passage, span): score for span, score in entities.items()}
        return wider

    def word_cutoffs(self, types: Collection[str] | None = None) -> NDArray[np.float32]:
        """Return for each word of the index the highest cutoff at which `widened` has it in an entity."""
        cutoffs = np.zeros(len(self.index.starts), dtype=np.float32)
        for passage, prediction in enumerate(self._predictions):
            own = cutoffs[self.index.bounds[passage] : self.index.bounds[passage + 1]]
            # However likely a word is, only the best reading's words may reach BEST_READING.
            own[:] = np.minimum(self._word_probabilities(passage, types)[1].sum(-1), np.float32(0.999))
            for span in _of_types(prediction.entities, types):
                own[span.start : span.end] = BEST_READING
        return cutoffs

    def _word_probabilities(self, passage: int, types: Collection[str] | None) -> tuple[list[str], NDArray[np.float32]]:
        """Return those of the model's types that are among `types`, and their probabilities at a passage's words."""
        names = sorted(self._predictions[passage].types)
        columns = [number for number, name in enumerate(names) if types is None or name in types]
        return [names[number] for number in columns], self._by_word[passage][:, columns]

    @cached_property
    def _by_word(self) -> list[NDArray[np.float32]]:
        return [prediction.word_probabilities() for prediction in self._predictions]

    def for_scoring(self, text: "LabelledText") -> "TextPrediction":
        """Drop the entities that the text's labels cannot judge, and return this prediction."""
        if text.unknown:
            scored = {span: self.entities[span] for span in scored_among(self.entities, text.entities, text.unknown)}
            self._unscored = {span: score for span, score in self.entities.items() if span not in scored}
            self.entities = scored
        return self

    def with_unscored(self) -> "TextPrediction":
        """Return this prediction as it was before `for_scoring`. What is not scored still hides text when masked."""
        if not self._unscored:
            return self
        whole = copy(self)
        whole.entities, whole._unscored = self.entities | self._unscored, {}
        return whole

    def probability(self, span: Span) -> float:
        """Return the uncalibrated probability that exactly this span is an entity, whether found or not."""
        found = self.index.locate(span)
        return self._predictions[found[0]].probability(found[1]) if found else 0.0

    def likely_spans(self) -> dict[Span, float]:
        """Return every span whose `probability` is not negligible, with that probability."""
        return {
            self.index.to_characters(passage, span): probability
            for passage, prediction in enumerate(self._predictions)
            for span, probability in prediction.likely_spans().items()
        }

    def log_probability(self) -> float:
        """Return the log-probability that all of it is right: every entity, and that there is no other."""
        return sum(prediction.log_probability() for prediction in self._predictions)

    def doubt(self, gold: Sequence[Span]) -> TextDoubt:
        """Rate how much the model prefers its own labels to `gold`. Where nobody has labelled, its own are taken."""
        gold = [*gold, *self._unscored]
        index, by_span, by_start = self.index, dict[Span, float](), list[tuple[int, float]]()
        for passage, spans in enumerate(index.cover_all(gold)):
            doubt = self._predictions[passage].doubt(spans)
            by_span |= {index.to_characters(passage, span): value for span, value in doubt.by_span.items()}
            by_start += zip(
                index.starts[index.bounds[passage] : index.bounds[passage + 1]], doubt.by_word, strict=False
            )
        for span in gold:
            if not index.locate(span):  # the model disputes its edges as much as it believes in the whole words
                covering = [index.to_characters(*found) for found in index.cover(span)]
                by_span[span] = max((max(by_span.get(it, 0), self.probability(it)) for it in covering), default=0.0)
        return TextDoubt(by_span, by_start + [(span.start, value) for span, value in by_span.items()])


def _of_types(entities: dict[Span, float], types: Collection[str] | None) -> dict[Span, float]:
    """Return the entities of these types, or all of them for None."""
    return entities if types is None else {span: score for span, score in entities.items() if span.type in types}


def _add_likely_words(
    entities: Mapping[Span, float],
    types: Sequence[str],
    probabilities: NDArray[np.float32],
    cutoff: float,
    line_starts: Collection[int],
) -> dict[Span, float]:
    """Add to a passage's entities the other words whose `probabilities`, summed over `types`, reach the cutoff.

    Each run of such words on one line takes its likeliest type. It extends an entity of that type which it touches, and
    else is an entity itself. It never joins two, since that would make one entity of a list of names.
    """
    is_added = probabilities.sum(-1) >= np.float32(cutoff)
    for span in entities:
        is_added[span.start : span.end] = False
    runs: list[list[int]] = []
    for word in np.flatnonzero(is_added).tolist():
        if runs and runs[-1][1] == word and word not in line_starts:
            runs[-1][1] += 1
        else:
            runs.append([word, word + 1])

    scores, outer = dict(entities), outermost(entities) if runs else []
    ending_at = {(span.end, span.type): span for span in outer if span.end not in line_starts}
    starting_at = {(span.start, span.type): span for span in outer if span.start not in line_starts}
    for start, end in runs:
        name = types[column := int(probabilities[start:end].sum(0).argmax())]
        if touched := ending_at.get((start, name)) or starting_at.get((end, name)):
            del scores[touched]
            start, end = min(start, touched.start), max(end, touched.end)
            if (end, name) in ending_at:  # the next run may extend it on its other side
                ending_at[end, name] = Span(start, end, name)
        scores[Span(start, end, name)] = float(probabilities[start:end, column].mean())
    return {span: scores[span] for span in in_text_order(scores)}
