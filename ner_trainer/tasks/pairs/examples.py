"""A corpus of pairs as the engine's examples: one a pair."""

import hashlib
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.console import counted, log
from ner_trainer.data.corpus import column, content_hash
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.packing import Inputs
from ner_trainer.tasks.cache import NUMBERS, encode_cached, lengths_of
from ner_trainer.tasks.pairs.metrics import correlations, retrieval
from ner_trainer.tasks.pairs.model import Embeddings, collate_texts
from ner_trainer.tasks.pairs.tokenizing import TextEncoder

ENCODING_VERSION = 1  # part of the cache key: raise it when the same inputs would give other subwords
SIDES = ("sentence1", "sentence2")
COLUMNS = {"ids": NUMBERS, "hash": datasets.Value("int64"), "cut": datasets.Value("bool")}


class PairExamples:
    def __init__(self, name: str, corpus: Dataset, encoder: TextEncoder) -> None:
        self.name, self.corpus, self.encoder = name, corpus, encoder
        self.content_hash = content_hash(corpus)
        self.encoded = _encode(corpus, self.content_hash, encoder)
        self.lengths = np.stack([lengths_of(self.encoded, f"{side}_ids") for side in SIDES], axis=1)
        self.sizes = self.lengths.sum(1)
        self.text_ids: NDArray[np.int64] = self._by_side("hash")  # equal where the model sees the same subwords
        self.gold = np.fromiter(column(corpus, "score"), np.float64) if "score" in corpus.column_names else None
        self.targets: NDArray[np.float32] | None = None  # the cosines to learn

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        pairs = self.encoded[micro_batch.examples]
        texts = [
            ids for pair in zip(*(pairs[f"{side}_ids"].to_pylist() for side in SIDES), strict=True) for ids in pair
        ]
        inputs = collate_texts(texts, micro_batch.layout, self.encoder.pipeline.pooling, self.encoder.pad_id)
        if self.targets is not None:
            inputs["targets"] = torch.from_numpy(self.targets[micro_batch.examples])
        return inputs

    def score(self, predictions: Sequence[Embeddings]) -> Scores:
        if self.gold is None:
            return retrieval(self.name, np.stack(predictions), self.text_ids)
        return correlations(self.name, np.stack(predictions), self.gold)

    def warn_of_cut_texts(self) -> None:
        if (cut := self._by_side("cut")).any():
            first = self.corpus[int(cut.any(1).argmax())]
            log.warning(
                f"In the {self.name} data, {counted(int(cut.sum()), 'text')} of {cut.size:,} had to be cut at "
                f"{self.encoder.max_length} subwords (see --max_length), the first at {first['file']}, "
                f"line {first['line']}."
            )

    def _by_side(self, name: str) -> NDArray[Any]:
        return np.stack([self.encoded.data.column(f"{side}_{name}").to_numpy() for side in SIDES], axis=1)


def _encode(corpus: Dataset, corpus_hash: str, encoder: TextEncoder) -> Dataset:
    def encode(pairs: dict[str, list[str]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        for side in SIDES:
            ids, cut = encoder(pairs[side])
            columns |= {f"{side}_ids": ids, f"{side}_hash": list(map(_hash, ids)), f"{side}_cut": cut}
        return columns

    tokenizer = encoder.tokenizer.backend_tokenizer
    tokenizer.no_truncation()  # it remembers the last call's, which would change the key
    key = ["pairs", ENCODING_VERSION, corpus_hash, tokenizer.to_str(), encoder.max_length, encoder.pipeline.lower_case]
    features = {f"{side}_{name}": kind for side in SIDES for name, kind in COLUMNS.items()}
    return encode_cached(corpus, encode, features, key)


def _hash(ids: list[int]) -> int:
    return int.from_bytes(
        hashlib.blake2b(np.array(ids, np.int32).tobytes(), digest_size=8).digest(), "big", signed=True
    )
