"""Tokenize a corpus once, into the cache of `datasets`."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from ner_trainer.data.io.cache import cache_folder, checked
from ner_trainer.runtime.batching import Sizes

NUMBERS = datasets.List(datasets.Value("int32"))


def encode_cached(
    corpus: Dataset, encode: Callable[..., Any], features: dict[str, Any], key: Any, **how: Any
) -> Dataset:
    """Map batches through `encode`. `key` must hold, as JSON, all that the result depends on."""
    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    fingerprint = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    try:
        with cache_folder() as folder, checked(path := folder / f"cache-{fingerprint}.arrow") as is_sound:
            return corpus.map(
                encode,
                batched=True,
                remove_columns=corpus.column_names,
                features=datasets.Features(features),
                new_fingerprint=fingerprint,
                cache_file_name=str(path),
                load_from_cache_file=datasets.is_caching_enabled() and is_sound,
                **how,
            ).with_format("arrow")
    finally:
        if shown:
            datasets.enable_progress_bars()


def lengths_of(encoded: Dataset, name: str) -> Sizes:
    return np.asarray(pc.list_value_length(encoded.data.column(name)), dtype=np.int64)
