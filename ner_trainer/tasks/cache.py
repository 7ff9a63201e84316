"""Tokenize a corpus once, into the cache of `datasets`."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from ner_trainer.data.io.cache import cached_file
from ner_trainer.runtime.batching import Sizes

NUMBERS = datasets.List(datasets.Value("int32"))


def encode_cached(
    corpus: Dataset, encode: Callable[..., Any], features: dict[str, Any], key: Any, **how: Any
) -> Dataset:
    """Map batches through `encode`. `key` must hold, as JSON, all that the result depends on."""
    fingerprint = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    def mapped(path: Path) -> Dataset:
        """Load the result from `path`, after writing it if it is not there."""
        return corpus.map(
            encode,
            batched=True,
            remove_columns=corpus.column_names,
            features=datasets.Features(features),
            new_fingerprint=fingerprint,
            cache_file_name=str(path),
            load_from_cache_file=True,
            **how,
        ).with_format("arrow")

    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        return mapped(cached_file(f"cache-{fingerprint}.arrow", mapped))
    finally:
        if shown:
            datasets.enable_progress_bars()


def lengths_of(encoded: Dataset, name: str) -> Sizes:
    return np.asarray(pc.list_value_length(encoded.data.column(name)), dtype=np.int64)
