"""A corpus as the engine's examples, one for each window.

`NerExamples` are fixed. A `Mixture` is drawn anew each epoch, from several corpora and in several casings.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import datasets
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.console import log
from ner_trainer.data.cache import INT32_LIST, encode_cached, lengths_of
from ner_trainer.data.corpus import ROWS_AT_ONCE, content_hash, count_entities, entities_in
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import SOURCE_ROW
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import Arrays, MicroBatch
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.tasks.ner.head import Codec, Prediction, WindowScores
from ner_trainer.tasks.ner.metrics import score_corpus
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows

Numbers = NDArray[np.int64]
Rows = NDArray[np.void]  # of the type ROW
Likely = Mapping[Span, float]  # spans with their probabilities

ENCODING_VERSION = 2  # part of the cache key: raise it when the same inputs would give other windows
FEATURES = {
    **dict.fromkeys(("input_ids", "word_starts", "first_ends", "targets"), INT32_LIST),
    **dict.fromkeys(("first_word", "out_of_reach"), datasets.Value("int32")),
}
# One likely span, `found` if decoding kept it. If this layout changes, raise distillation.CACHE_VERSION.
ROW = np.dtype(
    [("sentence", "<i8"), ("start", "<i4"), ("end", "<i4"), ("type", "<i4"), ("probability", "<f4"), ("found", "?")]
)
CASINGS = {"lower": 0.2, "upper": 0.1}  # methods of str, each with its share of the examples


class NerExamples:
    """One split as windows with their targets, tokenized once and cached by `datasets`."""

    def __init__(self, name: str, corpus: Dataset, windower: Windower, codec: Codec, casing: str | None = None) -> None:
        """Encode the corpus. `casing` names a method of str, which is applied to each word first."""
        self.name, self.corpus, self.windower, self.codec = name, corpus, windower, codec
        self.pad_id = windower.pad_id
        self.content_hash = hash_in_context(corpus, windower.context)
        self.follows = find_neighbours(corpus) if windower.context else np.zeros(len(corpus), dtype=bool)
        self.windows = _encode(corpus, self.content_hash, self.follows, windower, codec, casing)
        self.sizes = lengths_of(self.windows, "input_ids")
        self.word_counts = lengths_of(self.windows, "word_starts")

    def recased(self, casing: str) -> NerExamples:
        """Return the same corpus, encoded with each word in this casing."""
        return NerExamples(self.name, self.corpus, self.windower, self.codec, casing)

    def sentence_bounds(self) -> NDArray[np.int64]:
        """Return the number of each sentence's first window, and then the count of windows."""
        return np.append(np.flatnonzero(self.windows.data.column("first_word").to_numpy() == 0), len(self.sizes))

    def windows_at(self, numbers: list[int]) -> list[Window]:
        return _as_windows(self.windows[numbers].to_pydict())

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Lay a micro-batch's windows and their targets out as tensors."""
        return as_tensors(self.arrays(micro_batch))

    def arrays(self, micro_batch: MicroBatch) -> Arrays:
        """Collate a micro-batch's inputs and targets as NumPy arrays."""
        columns = self.windows[micro_batch.examples].to_pydict()
        windows = _as_windows(columns)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        return arrays | self.codec.collate(windows, columns["targets"], arrays)

    def decode(self, scores: Sequence[WindowScores]) -> Iterator[Prediction]:
        """Decode the scores of all windows into a prediction for each sentence."""
        windows = (window for batch in self.windows.iter(ROWS_AT_ONCE) for window in _as_windows(batch.to_pydict()))
        for start, end in pairwise(self.sentence_bounds().tolist()):
            yield self.codec.read(list(islice(windows, end - start)), scores[start:end])

    def score(self, predictions: Sequence[WindowScores]) -> Scores:
        """Score against the corpus itself, so that no gold entity can be lost on the way to subwords."""
        return score_corpus(self.corpus, (sentence.entities for sentence in self.decode(predictions)))

    def warn_of_unreachable_entities(self) -> None:
        """Warn of this split's gold entities that the head cannot predict."""
        lost = int(self.windows.data.column("out_of_reach").to_numpy().sum())
        warn_of_unreachable_entities(self.name, self.corpus, self.codec, lost)


def _encode(
    corpus: Dataset, corpus_hash: str, follows: NDArray[np.bool_], windower: Windower, codec: Codec, casing: str | None
) -> Dataset:
    """Cut the corpus into windows with their targets, or load the result from the cache."""
    words = corpus.select_columns("tokens")

    def to_windows(_: object, rows: list[int]) -> dict[str, list[Any]]:
        """Encode the sentences at `rows`, with their neighbours as context."""
        # A sentence has at least one subword, so this many more of them hold all the context.
        margin = slice(max(0, rows[0] - windower.context), rows[-1] + 1 + windower.context)
        sentences = words[margin]["tokens"]
        if casing:
            sentences = [[getattr(word, casing)() for word in sentence] for sentence in sentences]
        by_sentence = islice(windower(sentences, follows[margin]), rows[0] - margin.start, None)
        columns: dict[str, list[Any]] = {name: [] for name in FEATURES}
        for spans, windows in zip(entities_in(corpus.select(rows)), by_sentence, strict=False):
            targets, out_of_reach = codec.targets(windows, spans)
            for name, values in zip(Window._fields, zip(*windows, strict=True), strict=True):
                columns[name] += values
            columns["targets"] += targets
            columns["out_of_reach"] += [out_of_reach] + [0] * (len(windows) - 1)
        return columns

    tokenizer = windower.tokenizer.backend_tokenizer.to_str()
    settings = [windower.max_length, windower.context, windower.for_spans, codec.labels, casing]
    key = [ENCODING_VERSION, corpus_hash, tokenizer, *settings]
    return encode_cached(corpus, to_windows, FEATURES, key, with_indices=True, input_columns="line")


def _as_windows(columns: dict[str, list[Any]]) -> list[Window]:
    """Turn a batch of the cached columns into windows."""
    return list(map(Window, *(columns[name] for name in Window._fields)))


def find_neighbours(corpus: Dataset) -> NDArray[np.bool_]:
    """Tell for each sentence whether it directly follows the one before it in one document."""
    follows = np.diff(corpus.data.column("document").to_numpy()) == 0
    if SOURCE_ROW in corpus.column_names:
        follows &= np.diff(corpus.data.column(SOURCE_ROW).to_numpy()) == 1
    return np.append(False, follows)


def hash_in_context(corpus: Dataset, context: int) -> str:
    """Hash the corpus. With context the bounds of documents count too, since they change what the model sees."""
    content = content_hash(corpus)
    return hashlib.sha256(content.encode() + find_neighbours(corpus).tobytes()).hexdigest() if context else content


def warn_of_unreachable_entities(split: str, corpus: Dataset, codec: Codec, out_of_reach: int) -> None:
    """Warn of gold entities that the model cannot predict: those of unknown types, and those beyond its head."""
    counts = count_entities(corpus)
    if unknown := sorted(counts.keys() - codec.types):
        listing = ", ".join(f"{name} ({counts[name]:,})" for name in unknown)
        log.warning(
            f"The {split} data has types that are not in the model's training data: {listing}. "
            f"They count as missed. {suggest_label_map(unknown, codec.types)}"
        )
    if out_of_reach:
        outcome = "are not learnt" if split == "train" else "count as missed"
        log.warning(
            f"Of the {split} data's {counts.total():,} entities, {out_of_reach:,} {outcome}, "
            f"since they {codec.out_of_reach}."
        )


@dataclass(frozen=True)
class LikelySpans:
    """The likely entities of a whole corpus, in one array: the soft targets that any head can give and learn from."""

    rows: Rows  # sorted by sentence
    types: Sequence[str]  # a name that stands twice merges two types, and O drops one

    @classmethod
    def certain(cls, entities: Iterable[Collection[Span]], types: Sequence[str]) -> LikelySpans:
        """Make targets in which each sentence's entities have probability 1."""
        return cls(as_rows(((dict.fromkeys(spans, 1.0), spans) for spans in entities), types), types)

    def likely_in(self, sentence: int) -> Likely:
        """Return a sentence's likely spans, with their probabilities."""
        likely = defaultdict[Span, float](float)
        for span, probability in self._to_spans(self._rows_of(sentence)):
            likely[span] = min(1.0, likely[span] + probability)
        return likely

    def found_in(self, sentence: int) -> set[Span]:
        """Return the spans of a sentence that decoding kept as entities."""
        rows = self._rows_of(sentence)
        return {span for span, _ in self._to_spans(rows[rows["found"]])}

    def _rows_of(self, sentence: int) -> Rows:
        """Return the rows of one sentence."""
        numbers = self.rows["sentence"]  # np.searchsorted would copy the column
        return self.rows[bisect_left(numbers, sentence) : bisect_left(numbers, sentence + 1)]

    def _to_spans(self, rows: Rows) -> list[tuple[Span, float]]:
        """Turn rows into spans with their probabilities, leaving out the types that are dropped."""
        spans = ((Span(start, end, self.types[kind]), likely) for _, start, end, kind, likely, _ in rows.tolist())
        return [(span, likely) for span, likely in spans if span.type != "O"]


def as_rows(sentences: Iterable[tuple[Likely, Collection[Span]]], types: Sequence[str], first: int = 0) -> Rows:
    """Make the rows of `LikelySpans` from each sentence's likely spans and entities. Sentences count from `first`."""
    numbers = {name: number for number, name in enumerate(types)}
    rows = (
        (sentence, span.start, span.end, numbers[span.type], likely.get(span, 0), span in found)
        for sentence, (likely, found) in enumerate(sentences, first)
        for span in sorted({*likely, *found})
    )
    return np.fromiter(rows, ROW)


@dataclass
class MixtureSource:
    """A corpus of a mixture, and its targets. Those belong to words, so they hold in every casing."""

    examples: NerExamples
    targets: LikelySpans
    rows: Numbers  # each sentence's number in `targets`
    repeats: int = 1  # in an epoch


class _Variant(NamedTuple):
    """A source in one casing."""

    source: MixtureSource
    examples: NerExamples
    bounds: Numbers  # each sentence's first window, and then their count


class Mixture:
    """Training examples that are drawn anew each epoch. Each depends on the seed, the epoch and its number alone."""

    def __init__(self, sources: Sequence[MixtureSource], casings: Mapping[str, float], seed: int) -> None:
        self.sources, self.seed, self.thresholds = sources, seed, np.cumsum(list(casings.values()))
        first = sources[0].examples
        self.content_hash, self.codec, self.pad_id = first.content_hash, first.codec, first.pad_id
        self.variants = [
            _Variant(source, examples, examples.sentence_bounds())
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
        drawn: dict[int, tuple[Window, Likely]] = {}
        for number in np.unique(self._variant[chosen]):
            source, examples, bounds = self.variants[number]
            members = chosen[self._variant[chosen] == number]
            places = self._window[members]
            rows = source.rows[np.searchsorted(bounds, places, side="right") - 1]
            for example, window, row in zip(members, examples.windows_at(places.tolist()), rows, strict=True):
                drawn[example] = window, source.targets.likely_in(row)
        windows, targets = zip(*map(drawn.__getitem__, chosen), strict=True)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        return as_tensors(arrays | self.codec.collate_soft_targets(windows, targets, arrays))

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
    """Map windows to those at about the same place of their sentences in another casing.

    A long sentence has more windows or fewer there. `fractions`, from 0 to 1, chooses among several that fit.
    """
    sentences = np.searchsorted(bounds, windows, side="right") - 1
    count, other_count = np.diff(bounds)[sentences], np.diff(other_bounds)[sentences]
    places = (windows - bounds[sentences]) * other_count + (fractions * other_count).astype(np.int64)
    corresponding: Numbers = other_bounds[sentences] + places // count
    return corresponding
