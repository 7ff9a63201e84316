"""The cache of corpora and their tokenized forms, inside the cache of `datasets`.

Its files are private, named by their content, checked before use, and removed when long unused.
"""

import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ner_trainer.config import is_turned_on
from ner_trainer.runtime.batching import Sizes
from ner_trainer.storage import (
    OWNER_ONLY,
    SCRATCH_PREFIX,
    file_sha256,
    keep_to_owner,
    refusing_unwritable,
    scratch_folder,
    scratch_until_exit,
)

ROWS_AT_ONCE = 2000
MAX_DAYS_UNUSED = 7
NO_CACHE = "NER_TRAINER_NO_CACHE"
SCORES_SUFFIX = ".scores"  # of the files that hold a teacher's scores

INT32_LIST = datasets.List(datasets.Value("int32"))


def encode_cached(corpus: Dataset, encode: Callable[..., Any], features: dict[str, Any], key: Any) -> Dataset:
    """Map a corpus through `encode` in batches, and cache the result under `key`."""
    schema = datasets.Features(features).arrow_schema
    batches = (pa.record_batch(encode(rows), schema=schema) for rows in corpus.iter(ROWS_AT_ONCE))
    return Dataset.from_file(str(cached_file(key, partial(write_batches, batches)))).with_format("arrow")


def lengths_of(encoded: Dataset, name: str) -> Sizes:
    """Return the length of each list in the column `name`."""
    return np.asarray(pc.list_value_length(encoded.data.column(name)), dtype=np.int64)


def write_batches(batches: Iterable[pa.RecordBatch | pa.Table], path: Path) -> None:
    """Write batches to an Arrow file."""
    batches = iter(batches)
    first = next(batches, pa.record_batch({}))
    with path.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write(batch)


def store_batches(batches: Iterable[pa.RecordBatch | pa.Table]) -> Path:
    """Write batches to an Arrow file in the cache that is named by its hash, and return its path."""
    with cache_folder() as folder, scratch_folder(folder) as scratch:
        (draft := scratch / "corpus.arrow").touch(OWNER_ONLY)
        write_batches(batches, draft)
        digest = file_sha256(draft)
        stored = folder / f"{digest.hex()[:32]}.arrow"
        # `datasets` keys its caches on the file's time as well, so an intact one is not replaced.
        if not _reuse(stored, digest):
            draft.replace(stored)
    return stored


def cached_file(key: Any, write: Callable[[Path], object]) -> Path:
    """Return a cached Arrow file, which `write` makes if it is missing or damaged. `key` lists all its inputs."""
    with cache_folder() as folder:
        path = folder / f"cache-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.arrow"
        digest = path.with_suffix(".sha256")
        if not (digest.is_file() and _reuse(path, digest.read_bytes())):
            with scratch_folder(folder) as scratch:
                write(draft := scratch / path.name)
                draft.chmod(OWNER_ONLY)
                digest.write_bytes(file_sha256(draft))
                draft.replace(path)
    return path


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Yield the folder to cache in. With the cache turned off, it is a temporary one that lasts until exit."""
    root = Path(datasets.config.HF_DATASETS_CACHE)
    is_off = is_turned_on(NO_CACHE) or not datasets.is_caching_enabled()
    place, variable = ("a temporary file", "TMPDIR") if is_off else (f"to the cache {root}", "HF_DATASETS_CACHE")
    with refusing_unwritable(place, f"Make room there, or set {variable} to another folder"):
        folder = None if is_off else _make_private_folder(root)
        if folder:
            _remove_unused(folder)
        yield folder or scratch_until_exit()


def _make_private_folder(root: Path) -> Path | None:
    """Make a folder that only this user can open. Return None on storage that has no owners or modes."""
    root.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # there a user's profile is private already
        (root / "ner_trainer").mkdir(exist_ok=True)
        return root / "ner_trainer"
    for folder in (root / "ner_trainer", root / f"ner_trainer-{os.geteuid()}"):  # users may share `root`
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid == os.geteuid():
            keep_to_owner(folder)  # earlier releases left it open
            if not folder.stat().st_mode & 0o077:
                return folder
    return None


def _reuse(path: Path, digest: bytes) -> bool:
    """Tell whether a cached file exists and has this hash, and if so mark it as recently used."""
    if not path.is_file() or file_sha256(path) != digest:
        return False
    with suppress(OSError):  # another process may have just replaced it
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return True


def _remove_unused(folder: Path) -> None:
    """Remove the files and drafts that have long been unused. A run that has a file mapped keeps its content."""
    patterns = ("*.arrow", f"*{SCORES_SUFFIX}", "tmp*", f"{SCRATCH_PREFIX}*")
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        with suppress(OSError):
            if time.time() - max(path.stat().st_atime, path.stat().st_mtime) > MAX_DAYS_UNUSED * 24 * 3600:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                path.with_suffix(".sha256").unlink()
