"""A corpus: sentences streamed into a memory-mapped Arrow file that is named by its content."""

import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
from datasets import Dataset

from ner_trainer.config import PathLike
from ner_trainer.data.readers import read_sentences
from ner_trainer.data.readers.records import from_dataset
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.errors import InputError

SCHEMA = pa.schema(
    {"tokens": pa.list_(pa.string()), "ner_tags": pa.list_(pa.string()), "document": pa.int64(), "line": pa.int64()}
)
ROWS_AT_ONCE = 2000


def read_corpus(
    source: PathLike | Dataset, *, text_column_name: str | None = None, label_column_name: str | None = None
) -> Dataset:
    """Read a file or a data set to the columns `tokens`, `ner_tags` (in IOB2), `document` and `line`."""
    return load_corpus(source, ReadOptions(text_column_name, label_column_name))


def load_corpus(source: PathLike | Dataset, options: ReadOptions, name: str = "the data set") -> Dataset:
    if isinstance(source, Dataset):
        return _store(from_dataset(source, name, options), name)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name} is a {type(source).__name__}. Pass a path, or one split as a datasets.Dataset.")
    return _store(read_sentences(Path(source), options), str(source))


def column(corpus: Dataset, name: str) -> Iterator[list[str]]:
    """Stream `tokens` or `ner_tags`, a sentence at a time."""
    for batch in corpus.select_columns(name).iter(ROWS_AT_ONCE):
        yield from batch[name]


def count_entities(corpus: Dataset) -> Counter[str]:
    return Counter(tag[2:] for tags in column(corpus, "ner_tags") for tag in tags if tag.startswith("B-"))


def content_hash(corpus: Dataset) -> str:
    """Depends on the words and tags alone, so a corpus may move or change its format under a resumed run."""
    digest = hashlib.sha256()
    for sentence in zip(column(corpus, "tokens"), column(corpus, "ner_tags"), strict=True):
        digest.update(json.dumps(sentence).encode())
    return digest.hexdigest()


def _store(sentences: Iterable[Sentence], name: str) -> Dataset:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "ner_trainer"
    folder.mkdir(parents=True, exist_ok=True)
    filled = (sentence for sentence in sentences if sentence.tokens)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft, count = Path(scratch) / "corpus.arrow", 0
        with pa.ipc.new_stream(str(draft), SCHEMA) as writer:
            while batch := list(islice(filled, ROWS_AT_ONCE)):
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=SCHEMA))
                count += len(batch)
        if not count:
            raise InputError(f"{name} holds no sentences. Check that it is the right one.")
        with draft.open("rb") as file:
            stored = folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.arrow"
        # `datasets` keys its caches on the file's time too, so one that is there stays.
        if not stored.exists():
            draft.replace(stored)
    return Dataset.from_file(str(stored))
