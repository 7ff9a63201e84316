"""The tagging head's codec: entities to a tag for each word, and the words' logits back to entities."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.spans import Overlap, Span, outermost, outermost_first, parse_tag, to_iob2, to_spans
from ner_trainer.runtime.batching import Arrays, Sizes, batches_of
from ner_trainer.tasks.ner.head import (
    UNPREDICTED_WEIGHT,
    Allowed,
    Doubt,
    ScoredPassage,
    WindowScores,
    WordOutputs,
    split_by_window,
)
from ner_trainer.tasks.ner.windows import Window

WordScores = NDArray[np.float32]  # log-probabilities, words x labels
Masses = NDArray[np.float64]  # probabilities, words x labels

SCORES_AT_ONCE = 2**18  # words times labels, which bounds the memory of decoding
EPSILON = 1e-100  # so that some valid sequence always has a probability
MIN_SCORE = -50.0  # the log-probability of a tag that the model lacks
MIN_PROBABILITY = 1e-3  # a less likely span is not passed on to a student
TEMPERATURE = 2.0  # for soft targets: a fine-tuned teacher is so sure that its doubts would hardly show

TAG_SCHEME = "tag_scheme"  # the key in a model's settings that states its scheme
SCHEMES = ("iob1", "iob2")
MIN_ENTITIES = 3  # in PROBES, to tell the scheme by
# These reveal a foreign model's scheme. They are fixed, so that a text's entities do not depend on the other texts.
PROBES = [
    "On 3 May 2019 , Maria Jensen of Siemens flew from Berlin to New York and met David Miller of Microsoft .",
    "Patients with breast cancer or diabetes took aspirin and metformin , and some had a mutation in BRCA1 .",
    "Pedro García vive en Madrid , Anna Schmidt wohnt in München et Jean Dupont travaille à Paris .",
    " ".join("王明在北京的清华大学见到了来自上海的李华。"),
]


class TagCodec:
    """The `Codec` of a tagging head."""

    out_of_reach = "overlap a longer one, which tags cannot hold. For them, train with --head spans"
    overlaps: Collection[Overlap] = ()
    entity_bias = 0.0

    def __init__(
        self, labels: Sequence[str], multiline_types: Collection[str] = (), *, maybe_iob1: bool = False
    ) -> None:
        self.decoder, self.multiline_types = Decoder(labels, maybe_iob1=maybe_iob1), multiline_types
        self.labels, self.types = self.decoder.labels, self.decoder.types
        self._numbers = {label: number for number, label in enumerate(labels)}

    def targets(self, windows: Sequence[Window], spans: Sequence[Span]) -> tuple[list[list[int]], int]:
        """Return each window's tag ids, and the number of inner entities, which tags cannot hold."""
        tags = to_iob2(flat := outermost(spans), windows[-1].words.stop)
        # Only evaluation data has unknown tags, and it is scored against the corpus, not against these.
        targets = [[self._numbers.get(tags[word], -1) for word in window.words] for window in windows]
        return targets, len(spans) - len(flat)

    def collate(self, windows: Sequence[Window], targets: Sequence[list[int]], arrays: Arrays) -> Arrays:
        """Return the tag ids of all the windows' words, as one array."""
        return {"labels": np.array([label for window in targets for label in window], dtype=np.int64)}

    def collate_soft_targets(
        self,
        windows: Sequence[Window],
        likely: Sequence[Mapping[Span, float]],
        arrays: Arrays,
        allowed: Allowed | None = None,
    ) -> Arrays:
        """Return each word's tag probabilities from the likely spans, softened by a temperature.

        With `allowed`, the probability of O goes to a set of tags instead: O, and those of the allowed types. An
        entity's first word that is allowed its type may also continue a longer entity, and has the set of B- and I-.
        """
        softened = np.concatenate(list(map(self._tag_probabilities, windows, likely))) ** (1 / TEMPERATURE)
        labels = (softened / softened.sum(-1, keepdims=True)).astype(np.float32)
        if allowed is None:
            return {"labels": labels}
        in_set, is_outside = np.ones_like(labels), self.decoder.outside
        share, labels = labels[:, is_outside].sum(-1), labels * ~is_outside
        for number, name in enumerate(sorted(self.types)):
            in_set[:, self.decoder.of_type[name]] = allowed[:, number, None]
        for number, name in enumerate(sorted(self.types)):
            may_continue = (labels[:, self._numbers[f"B-{name}"]] > 0) & (allowed[:, number] > 0)
            in_set[may_continue] = np.isin(np.arange(len(self.labels)), self.decoder.of_type[name])
            share[may_continue], labels[may_continue] = 1, 0
        return {"labels": labels, "allowed": in_set, "allowed_share": share}

    def _tag_probabilities(self, window: Window, likely: Mapping[Span, float]) -> NDArray[np.float64]:
        """Turn the probabilities of spans into a distribution over tags for each word of the window.

        Each span takes its probability from O. Where overlapping spans need more than O has, the outermost come first.
        """
        # The first and the last row stand for all the words before the window and after it.
        tags, outside = np.zeros((len(window.words) + 2, len(self.labels))), self._numbers["O"]
        tags[:, outside] = 1
        for span in sorted(likely, key=outermost_first):
            if span.end <= window.words.start or span.start >= window.words.stop:
                continue
            words = tags[max(0, span.start + 1 - window.first_word) : span.end + 1 - window.first_word]
            share = min(likely[span], words[:, outside].min())
            words[:, outside] -= share
            words[0, self._numbers[f"B-{span.type}"]] += share
            words[1:, self._numbers[f"I-{span.type}"]] += share
        return tags[1:-1]

    def summarise(self, outputs: WordOutputs, word_counts: Sizes) -> list[WindowScores]:
        """Convert the words' logits to log-probabilities, and return those of each window."""
        return split_by_window(_log_softmax(outputs), word_counts)

    def read(self, passages: Iterable[ScoredPassage]) -> Iterator[TagPrediction]:
        """Decode passages, a batch at a time."""
        for batch in batches_of(starmap(self._join, passages), np.size, SCORES_AT_ONCE):
            lattices = _Lattices(batch, self.decoder)
            for number, path in enumerate(self.decoder.paths(batch)):
                yield TagPrediction(batch[number], path, self.decoder, partial(lattices.of_passage, number))

    def _join(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> WordScores:
        """Join the scores of a passage's windows, and apply the bias and the rule for line breaks."""
        joined = np.concatenate(scores)
        if self.entity_bias:
            joined = _log_softmax(joined + np.float32(self.entity_bias) * ~self.decoder.outside)
        # After a line break, what would continue an entity opens one. Only our own models, in IOB2, see line breaks.
        if line_starts := [word for window in windows for word in window.line_starts]:
            for name in self.types.difference(self.multiline_types):
                opens, continues = self._numbers[f"B-{name}"], self._numbers[f"I-{name}"]
                joined[line_starts, opens] = np.logaddexp(joined[line_starts, opens], joined[line_starts, continues])
                joined[line_starts, continues] = -np.inf
        return joined


class TagPrediction:
    """The `Prediction` of a tagging head. An entity's score is the mean probability of its words' tags."""

    def __init__(self, scores: WordScores, path: list[int], decoder: Decoder, lattice: Callable[[], Lattice]) -> None:
        self.scores, self._decoder, self._lattice = scores, decoder, lattice
        self.types, self._chosen = decoder.types, scores[np.arange(len(path)), path]
        spans = to_spans([decoder.labels[label] for label in path])
        self.entities = {span: float(np.exp(self._chosen[span.start : span.end]).mean()) for span in spans}

    def probability(self, span: Span) -> float:
        return self._lattice().span_probability(span)

    def likely_spans(self) -> dict[Span, float]:
        return self._lattice().spans_above(MIN_PROBABILITY)

    def word_probabilities(self) -> NDArray[np.float32]:
        return np.asarray(np.exp(self.scores) @ self._decoder.type_of_label, dtype=np.float32)

    def log_probability(self) -> float:
        return float(self._chosen.sum())

    def doubt(self, gold: Sequence[Span]) -> Doubt:
        """Rate each run of disputed words by the log-odds of the model's tags over the gold ones.

        They are taken per word, since a model errs often on long names, and each word would add to them.
        """
        flat = outermost(gold)
        gold_scores, own = self._word_log_probabilities(flat), self._word_log_probabilities(self.entities)
        disputed, unpredicted = np.zeros(len(own), dtype=bool), np.ones(len(own), dtype=bool)
        for span in self.entities:
            unpredicted[span.start : span.end] = False
        for span in self.entities.keys() ^ flat:
            disputed[span.start : span.end] = True
        for span in flat:
            if span.type not in self._decoder.types:
                disputed[span.start : span.end], gold_scores[span.start : span.end] = False, 0
        by_word = np.clip(-np.expm1(gold_scores, dtype=np.float64), 0, 0.5)  # where the model agrees
        for start, end in np.flatnonzero(np.diff(disputed, prepend=False, append=False)).reshape(-1, 2):
            weight = UNPREDICTED_WEIGHT if unpredicted[start:end].all() else 1
            log_odds = weight * (own[start:end] - gold_scores[start:end]).mean()
            by_word[start:end] = 1 / (1 + math.exp(-max(0, log_odds)))
        by_span = {span: float(by_word[span.start : span.end].max()) for span in (*flat, *self.entities)}
        return Doubt(by_span, by_word.tolist())

    def _word_log_probabilities(self, spans: Iterable[Span]) -> WordScores:
        """Return each word's log-probability of the tags that would spell these entities, in any scheme."""
        decoder = self._decoder
        fitting = np.tile(decoder.outside, (len(self.scores), 1))
        for start, end, name in spans:
            fitting[start:end] = False
            fitting[start:end, decoder.of_type.get(name, [])] = True
            fitting[start] &= ~decoder.needs_opening
            fitting[start + 1 : end] &= decoder.joins_previous
            fitting[start : end - 1] &= decoder.joins_next
            fitting[end - 1] &= ~decoder.needs_closing
        return np.asarray(np.logaddexp.reduce(np.where(fitting, self.scores, MIN_SCORE), axis=-1))


class Decoder:
    """Finds the most probable valid sequence of tags: Viterbi, with no learnt transitions.

    A tag may follow one that it continues, and any other unless the first needs closing or it needs opening. So a word
    costs time in proportion to the labels, and not to their square.
    """

    def __init__(self, labels: Sequence[str], *, maybe_iob1: bool = False) -> None:
        """Derive the rules from the labels. With `maybe_iob1`, I- may open an entity: IOB1 has IOB2's labels."""
        self.labels = list(labels)
        tags = [parse_tag(label) for label in labels]
        self.types, known = {name for _, name in tags} - {""}, set(tags)
        self.iob1 = maybe_iob1 and not any(prefix == "E" for prefix, _ in tags)
        self.needs_opening = np.array([p in "IE" and ("B", name) in known and not self.iob1 for p, name in tags])
        self.needs_closing = np.array([p in "BI" and ("E", name) in known for p, name in tags])
        self.joins_previous = np.array([prefix in "IE" for prefix, _ in tags])
        self.joins_next = np.array([prefix in "BI" for prefix, _ in tags])
        names = np.array([name for _, name in tags])
        self.of_type = {name: np.flatnonzero(names == name) for name in self.types}
        self.outside = names == ""

        unfinished = defaultdict(list)
        for number, (prefix, name) in enumerate(tags):
            if prefix in "BI":
                unfinished[name].append(number)
        continued = [unfinished[name] if prefix in "IE" else [] for prefix, name in tags]
        width = 1 + max(map(len, continued))
        # For each tag, those that it continues. The rest of its row points past the labels.
        self.continues = np.array([numbers + [len(tags)] * (width - len(numbers)) for numbers in continued])

    @cached_property
    def type_of_label(self) -> NDArray[np.float32]:
        """Return a matrix of labels by sorted types, with 1 where the label is of the type."""
        matrix = np.zeros((len(self.labels), len(self.types)), dtype=np.float32)
        for column, name in enumerate(sorted(self.types)):
            matrix[self.of_type[name], column] = 1
        return matrix

    @cached_property
    def transitions(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Two matrices with 1 where a tag may follow another: with the words apart, and with them in one entity."""
        count = len(self.labels)
        joined = np.zeros((count + 1, count), dtype=bool)
        joined[self.continues, np.arange(count)[:, None]] = True
        apart = np.outer(~self.needs_closing, ~self.needs_opening) & ~joined[:-1]
        return apart.astype(np.float64), joined[:-1].astype(np.float64)

    def paths(self, passages: Sequence[WordScores]) -> list[list[int]]:
        """Return for each passage the label ids of its most probable valid sequence."""
        paths = [scores.argmax(-1) for scores in passages]
        if invalid := [number for number, path in enumerate(paths) if not self._is_valid(path)]:
            for number, path in zip(invalid, self._viterbi([passages[number] for number in invalid]), strict=True):
                paths[number] = path
        return [path.tolist() for path in paths]

    def _viterbi(self, passages: Sequence[WordScores]) -> list[NDArray[np.intp]]:
        """Find the best valid sequence of each passage, a position of all of them at a time."""
        batch, count = _ByPosition(passages), len(self.labels)
        # For each word and tag, the score of the best sequence that ends so. The last column stands for no tag.
        padded = np.full((len(batch.words), count + 1), -np.inf)
        best = padded[:, :count]
        best[:] = batch.words
        opening, closing = (np.where(needs, -np.inf, 0) for needs in (self.needs_opening, self.needs_closing))
        best[: len(passages)] += opening
        for before, now in batch.steps:
            apart = (best[before] + closing).max(-1, keepdims=True) + opening
            best[now] += np.maximum(padded[before][:, self.continues].max(-1), apart)

        path, rows = (best + closing).argmax(-1), np.arange(len(passages))
        for before, now in reversed(batch.steps):
            sources, own = self.continues[path[now]], rows[: now.stop - now.start]
            sources[:, -1] = np.where(self.needs_opening[path[now]], count, path[before])
            path[before] = sources[own, padded[before][own[:, None], sources].argmax(-1)]
        return batch.by_passage(path)

    def _is_valid(self, path: NDArray[np.intp]) -> bool:
        """Tell whether a sequence of label ids obeys the tagging scheme."""
        before, after = path[:-1], path[1:]
        free = ~(self.needs_closing[before] | self.needs_opening[after])
        continuing = (self.continues[after] == before[:, None]).any(-1)
        return bool((free | continuing).all()) and not (self.needs_opening[path[0]] or self.needs_closing[path[-1]])


class _ByPosition:
    """The words of several passages: all their first words, then all their second words, and so on.

    The longest passage comes first, so those that go on to the next position are always a slice.
    """

    def __init__(self, passages: Sequence[WordScores]) -> None:
        lengths = np.array([len(scores) for scores in passages])
        self._bounds = np.append(0, lengths.cumsum())
        positions = np.arange(self._bounds[-1]) - np.repeat(self._bounds[:-1], lengths)
        order = np.lexsort((np.repeat(-lengths, lengths), positions))
        self.words, self._places = np.concatenate(passages)[order], np.argsort(order)
        self.last_words = self._places[self._bounds[1:] - 1]
        starts = np.append(0, np.bincount(positions).cumsum()).tolist()
        # For each position but the first: the words just before its own, and its own.
        self.steps = [
            (slice(before, before + end - start), slice(start, end))
            for before, start, end in zip(starts, starts[1:], starts[2:], strict=False)
        ]

    def by_passage(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Return the values of each passage's words, given those of all words in the order of `words`."""
        return [values[self._places[start:end]] for start, end in pairwise(self._bounds.tolist())]


@dataclass
class _Lattices:
    """The lattices of a batch of passages. All are computed when the first is needed, which validation never does."""

    passages: Sequence[WordScores]
    decoder: Decoder

    def of_passage(self, number: int) -> Lattice:
        return self._all[number]

    @cached_property
    def _all(self) -> list[Lattice]:
        """Run the forward-backward algorithm, a position of all passages at a time."""
        batch, decoder, first = _ByPosition(self.passages), self.decoder, slice(len(self.passages))
        allowed, words = np.add(*decoder.transitions), np.exp(batch.words, dtype=np.float64) + EPSILON
        words[first] *= ~decoder.needs_opening
        words[batch.last_words] *= ~decoder.needs_closing
        words[first] /= words[first].sum(-1, keepdims=True)
        forward, backward = words.copy(), np.ones_like(words)
        for before, now in batch.steps:
            arriving = forward[before] @ allowed
            # All sequences then add up to 1, and nothing underflows.
            words[now] /= (words[now] * arriving).sum(-1, keepdims=True)
            forward[now] = words[now] * arriving
        for before, now in reversed(batch.steps):
            backward[before] = (words[now] * backward[now]) @ allowed.T
        return [Lattice(decoder, *own) for own in zip(*map(batch.by_passage, (words, forward, backward)), strict=True)]


class Lattice:
    """The probabilities of spans among a passage's valid tag sequences."""

    def __init__(self, decoder: Decoder, words: Masses, forward: Masses, backward: Masses) -> None:
        """Keep the tags' own probabilities, and those of the sequences up to each tag and after it."""
        self._decoder, self._words, self._forward, self._backward = decoder, words, forward, backward

    def span_probability(self, span: Span) -> float:
        """Return the probability that these words are one whole entity of the span's type, in any scheme."""
        if (own := self._decoder.of_type.get(span.type)) is None:
            return 0.0
        (apart, joined), words = self._decoder.transitions, self._words
        mass = words[span.start, own] * (self._forward[span.start - 1] @ apart[:, own] if span.start else 1)
        for word in words[span.start + 1 : span.end, own]:
            mass = mass @ joined[own[:, None], own] * word
        if span.end < len(words):
            mass *= apart[own] @ (words[span.end] * self._backward[span.end])
        return min(float(mass.sum()), 1.0)

    def spans_above(self, min_probability: float) -> dict[Span, float]:
        """Return every span whose probability is above `min_probability`, with that probability.

        Spans grow a word at a time, for as long as they can still reach it.
        """
        decoder, words, backward = self._decoder, self._words, self._backward
        (apart, joined), types, free = decoder.transitions, sorted(decoder.types), np.ones((1, len(decoder.labels)))
        closing = np.concatenate([(words * backward)[1:] @ apart.T, free])
        mass = words * np.concatenate([free, self._forward[:-1] @ apart]) * ~decoder.outside
        firsts, lasts, found = np.arange(len(words)), np.arange(len(words)), {}
        while len(firsts):
            ended = (mass * closing[lasts]) @ decoder.type_of_label
            for row, kind in zip(*np.nonzero(ended > min_probability), strict=True):
                found[Span(int(firsts[row]), int(lasts[row]) + 1, types[kind])] = min(float(ended[row, kind]), 1.0)
            grows = ((mass * backward[lasts]).sum(-1) > min_probability) & (lasts + 1 < len(words))
            firsts, lasts = firsts[grows], lasts[grows] + 1
            mass = mass[grows] @ joined * words[lasts]
        return found


def _log_softmax(logits: WordOutputs) -> WordScores:
    """Convert each word's logits to log-probabilities."""
    shifted = logits - logits.max(-1, keepdims=True)
    log_probabilities: WordScores = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return log_probabilities


def is_iob2(labels: Sequence[str], probe_scores: Iterable[WordScores]) -> bool:
    """Tell from a model's scores for PROBES whether it was trained on IOB2 rather than IOB1.

    The two have the same labels. But after an O, IOB2 opens an entity with B-, and IOB1 never does.
    """
    prefixes = (["O", *(parse_tag(labels[label])[0] for label in scores.argmax(-1))] for scores in probe_scores)
    openings = [after for probe in prefixes for before, after in pairwise(probe) if before == "O" != after]
    return len(openings) >= MIN_ENTITIES and openings.count("B") >= 0.75 * len(openings)
