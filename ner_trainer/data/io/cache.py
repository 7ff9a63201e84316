"""Our files in the cache of `datasets`: named by content, checked before use, and removed when long unused."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa

from ner_trainer.storage import file_sha256, refusing_unwritable

DAYS_KEPT = 7
SCORES_SUFFIX = ".scores"  # a teacher's


@contextmanager
def cache_folder() -> Iterator[Path]:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "ner_trainer"
    with refusing_unwritable(f"to the cache {folder}", "Make room there, or set HF_DATASETS_CACHE to another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_unused(folder)
        yield folder


def store_batches(batches: Iterable[pa.RecordBatch | pa.Table]) -> Path:
    batches = iter(batches)
    first = next(batches, pa.record_batch({}))
    with cache_folder() as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch) / "corpus.arrow"
        with draft.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write(batch)
        digest = file_sha256(draft)
        stored = folder / f"{digest.hex()[:32]}.arrow"
        # `datasets` keys its caches on the file's time too, so one that is there and sound stays.
        if not _reuse(stored, digest):
            draft.replace(stored)
    return stored


@contextmanager
def checked(path: Path) -> Iterator[bool]:
    """For a file that is named by what it is made from. Gives whether it is there and sound; if not, write it."""
    digest = path.with_suffix(".sha256")
    yield (is_sound := digest.is_file() and _reuse(path, digest.read_bytes()))
    if not is_sound:
        digest.write_bytes(file_sha256(path))


def _reuse(path: Path, digest: bytes) -> bool:
    if not path.is_file() or file_sha256(path) != digest:
        return False
    with suppress(OSError):  # it may be another user's
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return True


def _remove_unused(folder: Path) -> None:
    """With the drafts of killed runs. A run that has a file mapped keeps its content."""
    for path in (*folder.glob("*.arrow"), *folder.glob(f"*{SCORES_SUFFIX}"), *folder.glob("tmp*")):
        with suppress(OSError):
            if time.time() - max(path.stat().st_atime, path.stat().st_mtime) > DAYS_KEPT * 24 * 3600:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                path.with_suffix(".sha256").unlink()
