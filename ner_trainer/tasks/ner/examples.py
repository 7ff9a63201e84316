"""A corpus as the engine's examples: one a window, tokenized once and cached by `datasets`."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset

from ner_trainer.console import log
from ner_trainer.data.corpus import column, content_hash, count_entities
from ner_trainer.engine.batching import MicroBatch, Sizes
from ner_trainer.engine.task import Inputs, Scores
from ner_trainer.tasks.ner.decoding import Decoder
from ner_trainer.tasks.ner.metric import score_tags
from ner_trainer.tasks.ner.model import WordScores
from ner_trainer.tasks.ner.windows import Windower, collate_windows

ENCODING_VERSION = 1  # part of the cache key: raise it when the same inputs would give other windows
_NUMBERS = datasets.List(datasets.Value("int32"))
FEATURES = datasets.Features(
    {"input_ids": _NUMBERS, "word_starts": _NUMBERS, "labels": _NUMBERS, "first_word": datasets.Value("int32")}
)


class NerExamples:
    def __init__(self, name: str, corpus: Dataset, windower: Windower, labels: list[str]) -> None:
        self.name, self.corpus, self.decoder = name, corpus, Decoder(labels)
        self.pad_id = windower.pad_id
        self.content_hash = content_hash(corpus)
        self.windows = _encode(corpus, self.content_hash, windower, labels).with_format("arrow")
        self.sizes = self._lengths("input_ids")
        self.word_counts = self._lengths("word_starts")

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        windows = self.windows[micro_batch.examples].to_pydict()
        labels = torch.tensor([label for window in windows["labels"] for label in window])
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
                f"THE MODEL PREDICTS NO ENTITIES in the {self.name} data, which has {scores['support']:,}. If that is "
                "still so when training ends, it has learnt too little: try more --num_train_epochs, a smaller "
                "--batch_size, or another --learning_rate (1e-4 to 3e-4 for small models, 2e-5 for large ones)."
            )
        return scores

    def warn_of_unknown_types(self) -> None:
        counts = count_entities(self.corpus)
        known = {label[2:] for label in self.decoder.labels}
        if unknown := [f"{name} ({counts[name]:,})" for name in sorted(counts.keys() - known)]:
            log.warning(
                f"The {self.name} data has types that are not in the model's training data: {', '.join(unknown)}. "
                "They count as missed."
            )

    def _lengths(self, name: str) -> Sizes:
        return np.asarray(pc.list_value_length(self.windows.data.column(name)), dtype=np.int64)


def _encode(corpus: Dataset, corpus_hash: str, windower: Windower, labels: list[str]) -> Dataset:
    label_ids = {label: number for number, label in enumerate(labels)}

    def to_windows(tokens: list[list[str]], ner_tags: list[list[str]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {name: [] for name in FEATURES}
        for windows, tags in zip(windower(tokens), ner_tags, strict=True):
            for window in windows:
                owned = tags[window.first_word : window.first_word + len(window.word_starts)]
                # Only evaluation data has unknown tags, and it is scored against the corpus, not against these.
                for name, value in {**window._asdict(), "labels": [label_ids.get(tag, -1) for tag in owned]}.items():
                    columns[name].append(value)
        return columns

    tokenizer = windower.tokenizer.backend_tokenizer.to_str()
    key = json.dumps([ENCODING_VERSION, corpus_hash, tokenizer, windower.max_length, labels])
    with _no_progress_bars():
        return corpus.map(
            to_windows,
            batched=True,
            input_columns=["tokens", "ner_tags"],
            remove_columns=corpus.column_names,
            features=FEATURES,
            new_fingerprint=hashlib.sha256(key.encode()).hexdigest()[:32],
        )


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
