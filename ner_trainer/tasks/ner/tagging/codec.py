"""Entities to a tag a word, and the words' logits back to entities."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.text.overlaps import outermost, outermost_first
from ner_trainer.data.text.tags import Span, to_iob2, to_spans
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.ner.codec import SILENCE_WEIGHT, WindowScores, WordOutputs
from ner_trainer.tasks.ner.tagging.probability import Lattice
from ner_trainer.tasks.ner.tagging.viterbi import Decoder, WordScores
from ner_trainer.tasks.ner.windows import Window

LEAST_SCORE = -50.0  # for a tag that the model lacks
LEAST_PROBABILITY = 1e-3  # a less likely span is not passed on to a student
TEMPERATURE = 2.0  # for soft targets: a fine-tuned teacher is so sure that its doubts would hardly show


class TagReading:
    def __init__(self, scores: WordScores, decoder: Decoder) -> None:
        self.scores, self._decoder, path = scores, decoder, decoder.path(scores)
        self._chosen = scores[np.arange(len(path)), path]
        spans = to_spans([decoder.labels[label] for label in path])
        self.entities = {span: float(np.exp(self._chosen[span.start : span.end]).mean()) for span in spans}

    def confidence(self, disputed: Sequence[Span]) -> float:
        return float(np.exp(min(self._chosen[span.start : span.end].min() for span in disputed)))

    def probability(self, span: Span) -> float:
        return self._lattice.of_span(span)

    def likely_spans(self) -> dict[Span, float]:
        return self._lattice.spans_above(LEAST_PROBABILITY)

    def log_probability(self) -> float:
        return float(self._chosen.sum())

    def doubt(self, gold: Sequence[Span]) -> float:
        """Per word of the worst dispute, since a model's errors on long names are many, and each word adds to them."""
        flat = outermost(gold)
        given, own = self._of_words(flat), self._of_words(self.entities)
        disputed, silent = np.zeros(len(own), dtype=bool), np.ones(len(own), dtype=bool)
        for span in self.entities:
            silent[span.start : span.end] = False
        for span in self.entities.keys() ^ flat:
            disputed[span.start : span.end] = True
        for span in flat:
            if span.type not in self._decoder.types:
                disputed[span.start : span.end], given[span.start : span.end] = False, 0
        if not disputed.any():
            return min(0.5, max(0.0, -math.expm1(given.min())))
        edges = np.flatnonzero(np.diff(disputed, prepend=False, append=False)).reshape(-1, 2)
        margins = (
            (own[start:end] - given[start:end]).mean() * (SILENCE_WEIGHT if silent[start:end].all() else 1)
            for start, end in edges
        )
        return 1 / (1 + math.exp(-max(0, *margins)))

    def _of_words(self, spans: Iterable[Span]) -> WordScores:
        """Each word's log-probability of the tags that would spell these entities, in any scheme."""
        decoder = self._decoder
        fitting = np.tile(decoder.outside, (len(self.scores), 1))
        for start, end, name in spans:
            fitting[start:end] = False
            fitting[start:end, decoder.of_type.get(name, [])] = True
            fitting[start] &= ~decoder.needs_opening
            fitting[start + 1 : end] &= decoder.joins_previous
            fitting[start : end - 1] &= decoder.joins_next
            fitting[end - 1] &= ~decoder.needs_closing
        return np.asarray(np.logaddexp.reduce(np.where(fitting, self.scores, LEAST_SCORE), axis=-1))

    @cached_property
    def _lattice(self) -> Lattice:
        return Lattice(self.scores, self._decoder)


class TagCodec:
    out_of_reach = "overlap a longer one, which tags cannot hold. For them, train with --head spans"

    def __init__(self, labels: Sequence[str], *, maybe_iob1: bool = False) -> None:
        self.decoder = Decoder(labels, maybe_iob1=maybe_iob1)
        self.labels, self.types = self.decoder.labels, self.decoder.types
        self._numbers = {label: number for number, label in enumerate(labels)}

    def targets(self, windows: Sequence[Window], spans: Sequence[Span]) -> tuple[list[list[int]], int]:
        tags = to_iob2(flat := outermost(spans), windows[-1].words.stop)
        # Only evaluation data has unknown tags, and it is scored against the corpus, not against these.
        targets = [[self._numbers.get(tags[word], -1) for word in window.words] for window in windows]
        return targets, len(spans) - len(flat)

    def collate(self, windows: Sequence[Window], targets: Sequence[list[int]], arrays: Arrays) -> Arrays:
        return {"labels": np.array([label for window in targets for label in window], dtype=np.int64)}

    def collate_likely(
        self, windows: Sequence[Window], likely: Sequence[Mapping[Span, float]], arrays: Arrays
    ) -> Arrays:
        softened = np.concatenate(list(map(self._tag_probabilities, windows, likely))) ** (1 / TEMPERATURE)
        return {"labels": (softened / softened.sum(-1, keepdims=True)).astype(np.float32)}

    def _tag_probabilities(self, window: Window, likely: Mapping[Span, float]) -> NDArray[np.float64]:
        """Each span takes its probability from O. Where spans that overlap ask for more, the outermost are served."""
        length, outside = max([window.words.stop, *(span.end for span in likely)]), self._numbers["O"]
        tags = np.zeros((length, len(self.labels)))
        tags[:, outside] = 1
        for span in sorted(likely, key=outermost_first):
            words = tags[span.start : span.end]
            share = min(likely[span], words[:, outside].min())
            words[:, outside] -= share
            words[0, self._numbers[f"B-{span.type}"]] += share
            words[1:, self._numbers[f"I-{span.type}"]] += share
        return tags[window.words]

    def summarise(self, outputs: WordOutputs) -> WindowScores:
        shifted = outputs - outputs.max(-1, keepdims=True)
        log_probabilities: WordScores = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return log_probabilities

    def read(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> TagReading:
        return TagReading(np.concatenate(scores), self.decoder)
