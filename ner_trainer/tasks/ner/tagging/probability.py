"""How likely a span is among the valid tag sequences, which are all that decoding considers: forward-backward."""

import numpy as np

from ner_trainer.data.text.tags import Span
from ner_trainer.tasks.ner.tagging.viterbi import Decoder, WordScores

TINY = 1e-100  # so that some valid sequence always has a probability


class Lattice:
    def __init__(self, scores: WordScores, decoder: Decoder) -> None:
        self._decoder, (apart, joined) = decoder, decoder.transitions
        allowed, words = apart + joined, np.exp(scores, dtype=np.float64) + TINY
        words[0] *= ~decoder.needs_opening
        words[-1] *= ~decoder.needs_closing
        forward, backward, arriving = np.empty_like(words), np.ones_like(words), np.ones(len(allowed))
        for number, word in enumerate(words):
            word /= word @ arriving  # in place: all sequences then add up to 1, and nothing underflows
            forward[number] = word * arriving
            arriving = forward[number] @ allowed
        for number in range(len(words) - 1, 0, -1):
            backward[number - 1] = allowed @ (words[number] * backward[number])
        self._words, self._forward, self._backward = words, forward, backward

    def of_span(self, span: Span) -> float:
        """That its words spell one entity of its type, which neither neighbour prolongs. In any scheme."""
        if (own := self._decoder.of_type.get(span.type)) is None:
            return 0.0
        (apart, joined), words = self._decoder.transitions, self._words
        mass = words[span.start, own] * (self._forward[span.start - 1] @ apart[:, own] if span.start else 1)
        for word in words[span.start + 1 : span.end, own]:
            mass = mass @ joined[own[:, None], own] * word
        if span.end < len(words):
            mass *= apart[own] @ (words[span.end] * self._backward[span.end])
        return min(float(mass.sum()), 1.0)

    def spans_above(self, least: float) -> dict[Span, float]:
        """As `of_span` for all spans at once. Those that may still reach `least` grow a word at a time."""
        decoder, words, backward = self._decoder, self._words, self._backward
        (apart, joined), types, free = decoder.transitions, sorted(decoder.types), np.ones((1, len(decoder.labels)))
        of_type = np.array([np.isin(np.arange(len(apart)), decoder.of_type[name]) for name in types]).T
        closing = np.concatenate([(words * backward)[1:] @ apart.T, free])
        mass = words * np.concatenate([free, self._forward[:-1] @ apart]) * ~decoder.outside
        firsts, lasts, found = np.arange(len(words)), np.arange(len(words)), {}
        while len(firsts):
            ended = (mass * closing[lasts]) @ of_type
            for row, kind in zip(*np.nonzero(ended > least), strict=True):
                found[Span(int(firsts[row]), int(lasts[row]) + 1, types[kind])] = min(float(ended[row, kind]), 1.0)
            grows = ((mass * backward[lasts]).sum(-1) > least) & (lasts + 1 < len(words))
            firsts, lasts = firsts[grows], lasts[grows] + 1
            mass = mass[grows] @ joined * words[lasts]
        return found
