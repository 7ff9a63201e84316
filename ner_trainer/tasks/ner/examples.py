"""A corpus as the engine's examples: one a window, tokenized once and cached by `datasets`."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import datasets
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.console import log
from ner_trainer.data.corpus import column, count_entities
from ner_trainer.data.labels.mapping import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.cache import NUMBERS, encode_cached, lengths_of
from ner_trainer.tasks.ner.metric import score_tags
from ner_trainer.tasks.ner.neighbours import find_neighbours, hash_in_context
from ner_trainer.tasks.ner.tagging.viterbi import Decoder, WordScores
from ner_trainer.tasks.ner.windows import Windower, collate_windows

ENCODING_VERSION = 1  # part of the cache key: raise it when the same inputs would give other windows
FEATURES = {"input_ids": NUMBERS, "word_starts": NUMBERS, "labels": NUMBERS, "first_word": datasets.Value("int32")}


class NerExamples:
    def __init__(
        self, name: str, corpus: Dataset, windower: Windower, labels: list[str], *, maybe_iob1: bool = False
    ) -> None:
        self.name, self.corpus, self.decoder = name, corpus, Decoder(labels, maybe_iob1=maybe_iob1)
        self.pad_id = windower.pad_id
        self.content_hash = hash_in_context(corpus, windower.context)
        self.follows = find_neighbours(corpus) if windower.context else np.zeros(len(corpus), dtype=bool)
        self.windows = _encode(corpus, self.content_hash, self.follows, windower, labels)
        self.sizes = lengths_of(self.windows, "input_ids")
        self.word_counts = lengths_of(self.windows, "word_starts")

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        return as_tensors(self.arrays(micro_batch))

    def arrays(self, micro_batch: MicroBatch) -> Arrays:
        windows = self.windows[micro_batch.examples].to_pydict()
        labels = np.array([label for window in windows["labels"] for label in window], dtype=np.int64)
        return {
            **collate_windows(windows["input_ids"], windows["word_starts"], micro_batch, self.pad_id),
            "labels": labels,
        }

    def by_sentence(self, predictions: Sequence[WordScores]) -> list[WordScores]:
        """From one prediction a window to one for each sentence of the corpus."""
        opens_sentence = np.flatnonzero(self.windows.data.column("first_word").to_numpy() == 0).tolist()
        return [np.concatenate(predictions[start:end]) for start, end in pairwise([*opens_sentence, len(predictions)])]

    def score(self, predictions: Sequence[WordScores]) -> Scores:
        """Against the corpus itself, so no gold entity can be lost on the way to subwords."""
        predicted = [self.decoder.tags(sentence) for sentence in self.by_sentence(predictions)]
        scores = score_tags(column(self.corpus, "ner_tags"), predicted)
        if scores["support"] and all(tag == "O" for tags in predicted for tag in tags):
            log.warning(
                f"THE MODEL PREDICTS NO ENTITIES in the {self.name} data, which has {scores['support']:,}. If this is "
                "the final model, it has learnt too little: try more --num_train_epochs, a smaller "
                "--batch_size, or another --learning_rate (1e-4 to 3e-4 for small models, 2e-5 for large ones)."
            )
        return scores

    def warn_of_unknown_types(self) -> None:
        counts = count_entities(self.corpus)
        if unknown := sorted(counts.keys() - self.decoder.types):
            listing = ", ".join(f"{name} ({counts[name]:,})" for name in unknown)
            log.warning(
                f"The {self.name} data has types that are not in the model's training data: {listing}. "
                f"They count as missed. {suggest_label_map(unknown, self.decoder.types)}"
            )


def _encode(
    corpus: Dataset, corpus_hash: str, follows: NDArray[np.bool_], windower: Windower, labels: list[str]
) -> Dataset:
    label_ids = {label: number for number, label in enumerate(labels)}
    words = corpus.select_columns("tokens")

    def to_windows(ner_tags: list[list[str]], rows: list[int]) -> dict[str, list[Any]]:
        # A sentence has at least one subword, so this many more of them hold all the context.
        margin = slice(max(0, rows[0] - windower.context), rows[-1] + 1 + windower.context)
        by_sentence = islice(windower(words[margin]["tokens"], follows[margin]), rows[0] - margin.start, None)
        columns: dict[str, list[Any]] = {name: [] for name in FEATURES}
        for tags, windows in zip(ner_tags, by_sentence, strict=False):
            for window in windows:
                owned = tags[window.first_word : window.first_word + len(window.word_starts)]
                # Only evaluation data has unknown tags, and it is scored against the corpus, not against these.
                for name, value in {**window._asdict(), "labels": [label_ids.get(tag, -1) for tag in owned]}.items():
                    columns[name].append(value)
        return columns

    tokenizer = windower.tokenizer.backend_tokenizer.to_str()
    key = [ENCODING_VERSION, corpus_hash, tokenizer, windower.max_length, windower.context, labels]
    return encode_cached(corpus, to_windows, FEATURES, key, with_indices=True, input_columns="ner_tags")
