"""A corpus as the engine's examples: one a window, tokenized once and cached by `datasets`."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import datasets
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.console import log
from ner_trainer.data.corpus import ROWS_AT_ONCE, count_entities, entities_in
from ner_trainer.data.labels.mapping import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.cache import NUMBERS, encode_cached, lengths_of
from ner_trainer.tasks.ner.codec import Codec, Reading, WindowScores
from ner_trainer.tasks.ner.metric import score_corpus
from ner_trainer.tasks.ner.neighbours import find_neighbours, hash_in_context
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows

ENCODING_VERSION = 2  # part of the cache key: raise it when the same inputs would give other windows
FEATURES = {
    **dict.fromkeys(("input_ids", "word_starts", "first_ends", "targets"), NUMBERS),
    **dict.fromkeys(("first_word", "out_of_reach"), datasets.Value("int32")),
}


class NerExamples:
    def __init__(self, name: str, corpus: Dataset, windower: Windower, codec: Codec, casing: str | None = None) -> None:
        """`casing` names a method of str, through which each word goes."""
        self.name, self.corpus, self.windower, self.codec = name, corpus, windower, codec
        self.pad_id = windower.pad_id
        self.content_hash = hash_in_context(corpus, windower.context)
        self.follows = find_neighbours(corpus) if windower.context else np.zeros(len(corpus), dtype=bool)
        self.windows = _encode(corpus, self.content_hash, self.follows, windower, codec, casing)
        self.sizes = lengths_of(self.windows, "input_ids")
        self.word_counts = lengths_of(self.windows, "word_starts")

    def recased(self, casing: str) -> "NerExamples":
        return NerExamples(self.name, self.corpus, self.windower, self.codec, casing)

    def sentence_bounds(self) -> NDArray[np.int64]:
        """The number of each sentence's first window, and then the count of windows."""
        return np.append(np.flatnonzero(self.windows.data.column("first_word").to_numpy() == 0), len(self.sizes))

    def windows_at(self, numbers: list[int]) -> list[Window]:
        return _as_windows(self.windows[numbers].to_pydict())

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        return as_tensors(self.arrays(micro_batch))

    def arrays(self, micro_batch: MicroBatch) -> Arrays:
        columns = self.windows[micro_batch.examples].to_pydict()
        windows = _as_windows(columns)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        return arrays | self.codec.collate(windows, columns["targets"], arrays)

    def readings(self, predictions: Sequence[WindowScores]) -> Iterator[Reading]:
        """From one prediction a window to a reading of each sentence of the corpus."""
        windows = (window for batch in self.windows.iter(ROWS_AT_ONCE) for window in _as_windows(batch.to_pydict()))
        for start, end in pairwise(self.sentence_bounds().tolist()):
            yield self.codec.read(list(islice(windows, end - start)), predictions[start:end])

    def score(self, predictions: Sequence[WindowScores]) -> Scores:
        """Against the corpus itself, so no gold entity can be lost on the way to subwords."""
        return score_corpus(self.corpus, (reading.entities for reading in self.readings(predictions)))

    def warn_of_sure_misses(self) -> None:
        lost = int(self.windows.data.column("out_of_reach").to_numpy().sum())
        warn_of_sure_misses(self.name, self.corpus, self.codec, lost)


def warn_of_sure_misses(split: str, corpus: Dataset, codec: Codec, out_of_reach: int) -> None:
    counts = count_entities(corpus)
    if unknown := sorted(counts.keys() - codec.types):
        listing = ", ".join(f"{name} ({counts[name]:,})" for name in unknown)
        log.warning(
            f"The {split} data has types that are not in the model's training data: {listing}. "
            f"They count as missed. {suggest_label_map(unknown, codec.types)}"
        )
    if out_of_reach:
        fate = "are not learnt" if split == "train" else "count as missed"
        log.warning(
            f"Of the {split} data's {counts.total():,} entities, {out_of_reach:,} {fate}, "
            f"since they {codec.out_of_reach}."
        )


def _as_windows(columns: dict[str, list[Any]]) -> list[Window]:
    return list(map(Window, *(columns[name] for name in Window._fields)))


def _encode(
    corpus: Dataset, corpus_hash: str, follows: NDArray[np.bool_], windower: Windower, codec: Codec, casing: str | None
) -> Dataset:
    words = corpus.select_columns("tokens")

    def to_windows(_: object, rows: list[int]) -> dict[str, list[Any]]:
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
