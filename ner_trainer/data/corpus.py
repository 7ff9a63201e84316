"""MERGED."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray
from pandas import DataFrame

from ner_trainer.config import DEFAULT_TASK, OnOverlap, PathLike, TaskName, TrainConfig
from ner_trainer.console import showing_messages
from ner_trainer.data.cache import store_batches
from ner_trainer.data.discovery import locate as locate
from ner_trainer.data.read import read_records
from ner_trainer.data.records import ID_IS_INTEGER, Findings, ReadOptions, Record, RecordId
from ner_trainer.data.spans import Span, to_spans

# --- was data/corpus.py
# A corpus: records streamed into a memory-mapped Arrow file that is named by its content.

_TEXT, _TEXTS = pa.string(), pa.list_(pa.string())
_CONTENT = {
    **dict.fromkeys(("tokens", "ner_tags"), _TEXTS),
    **dict.fromkeys(("sentence1", "sentence2", "source", "target"), _TEXT),
    "score": pa.float64(),
    "negatives": _TEXTS,
}
_SPANS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "type": _TEXT}))
_NAMES = {"id": _TEXT, ID_IS_INTEGER: pa.bool_(), "document_name": _TEXT}  # which any row may lack
_NUMBERS = dict.fromkeys(("document", "line", "source_row"), pa.int64())
_TYPES = {**_CONTENT, **_NAMES, **_NUMBERS, "spans": _SPANS, "file": _TEXT, "in_document": pa.bool_()}
ROWS_AT_ONCE = 2000

InMemory: TypeAlias = Dataset | DataFrame


def read_corpus(
    source: PathLike | InMemory,
    *,
    task: TaskName = DEFAULT_TASK,
    format: str | None = None,
    encoding: str | None = None,
    text_column_name: str | None = None,
    label_column_name: str | None = None,
    label_names: str | Sequence[str] | None = None,
    label_map: str | Mapping[str, str] | None = None,
    on_bad_rows: Literal["error", "skip"] = "error",
    on_overlap: OnOverlap = "error",
) -> Dataset:
    """Read a file, folder, glob, data set or DataFrame to the columns `tokens`, `ner_tags` (IOB2) and `document`.

    With `on_overlap="keep"`, `spans` has every entity's first word, end and type, and the tags hold the outermost.
    Pairs have `sentence1` and whichever of `sentence2`, `score` (as written) and `negatives` the data holds. Text to
    text has `source` and `target`. All have `file` and `line`. Where records have ids, `id` has them as text, and
    `id_is_integer` says which were integers. Where documents have names, `document_name` has those.
    Where some `document` numbers only stand for a file or a run of short records, `in_document` is false for them.
    The options are TrainConfig's. Faults raise one InputError that lists them, and repairs are logged.
    """
    if isinstance(label_map, Mapping):
        label_map = ",".join(map("=".join, label_map.items())) or None
    config = TrainConfig(
        task=task,
        format=format,
        encoding=encoding,
        text_column_name=text_column_name,
        label_column_name=label_column_name,
        label_names=label_names if isinstance(label_names, str | None) else ",".join(label_names),
        label_map=label_map,
        on_bad_rows=on_bad_rows,
        on_overlap=on_overlap,
    )
    with showing_messages():
        corpus = load_corpus(source, ReadOptions.of(config))
    names = [name for name in _NAMES if name in corpus.column_names]
    unused = [name for name in names if corpus.data.column(name).null_count == len(corpus)]
    if "document" in corpus.column_names and (
        all(column(corpus, "in_document")) or not any(column(corpus, "document"))
    ):
        unused.append("in_document")
    return corpus.remove_columns(unused)


def load_corpus(source: PathLike | InMemory, options: ReadOptions, name: str = "the data set") -> Dataset:
    """`name` stands in messages for a data set, which has no path."""
    findings = Findings()
    data, name = locate(source, name, options, findings)
    stored = store(read_records(data, name, options, findings))
    findings.settle(options.on_bad_rows)
    return Dataset.from_file(str(stored))


def column(corpus: Dataset, name: str) -> Iterator[Any]:
    """Stream a column, a row at a time."""
    for batch in corpus.select_columns(name).iter(ROWS_AT_ONCE):
        yield from batch[name]


def ids_in(corpus: Dataset) -> Iterator[RecordId | None]:
    """Each row's record's own id, of the type that it had."""
    rows = zip(_optional(corpus, "id"), _optional(corpus, ID_IS_INTEGER), strict=True)
    return (int(text) if is_integer else text for text, is_integer in rows)


def document_names_in(corpus: Dataset) -> Iterator[str | None]:
    """Each row's. Unlike its document's number, it depends neither on the other records nor on where the corpus is."""
    return _optional(corpus, "document_name")


def _optional(corpus: Dataset, name: str) -> Iterator[Any]:
    return column(corpus, name) if name in corpus.column_names else repeat(None, len(corpus))


def entities_in(corpus: Dataset) -> Iterator[list[Span]]:
    """Each sentence's, in text order."""
    if "spans" not in corpus.column_names:
        return map(to_spans, column(corpus, "ner_tags"))
    return ([Span(**span) for span in spans] for spans in column(corpus, "spans"))


def count_entities(corpus: Dataset) -> Counter[str]:
    return Counter(span.type for spans in entities_in(corpus) for span in spans)


def content_hash(corpus: Dataset) -> str:
    """Depends on the texts and labels alone, so a corpus may move or change its format under a resumed run."""
    digest = hashlib.sha256()
    for row in zip(*(column(corpus, name) for name in _CONTENT if name in corpus.column_names), strict=True):
        digest.update(json.dumps(row).encode())
    if "spans" in corpus.column_names:  # a flat corpus hashes alike with and without them
        for number, (spans, tags) in enumerate(zip(entities_in(corpus), column(corpus, "ner_tags"), strict=True)):
            if spans != to_spans(tags):
                digest.update(json.dumps([number, spans]).encode())
    return digest.hexdigest()


def store(records: Iterator[Record]) -> Path:
    def batches() -> Iterator[pa.RecordBatch]:
        names: list[str] = []
        while rows := list(islice(records, ROWS_AT_ONCE)):
            columns: dict[str, Sequence[Any]] = dict(zip(rows[0]._fields, zip(*rows, strict=True), strict=True))
            columns[ID_IS_INTEGER] = [isinstance(its_id, int) or None for its_id in columns["id"]]
            columns["id"] = [None if its_id is None else str(its_id) for its_id in columns["id"]]
            names = names or [name for name, cells in columns.items() if name in _NAMES or cells[0] is not None]
            yield pa.record_batch({name: pa.array(columns[name], _TYPES[name]) for name in names})

    return store_batches(batches())


# --- was data/documents.py
# Which sentences belong together, for holding data out and for resampling it alike.
#
# The column `document` does not say: it also numbers a whole file, and the short records between two long ones.

MIN_DOCUMENT_FILES = 20  # fewer are more likely batches of labelling than documents
LOOSE = -1


def documents_of(corpus: Dataset) -> NDArray[np.int32]:
    """A number for each sentence's document, or LOOSE. Among enough files, the loose sentences of each are one."""
    documents = np.fromiter(column(corpus, "document"), np.int32, len(corpus))
    if "in_document" not in corpus.column_names:  # `read_corpus` leaves it out where it says nothing
        return documents
    is_loose = ~np.fromiter(column(corpus, "in_document"), np.bool_, len(corpus))
    first_free, files = documents.max(initial=0) + 1, dict[str, int]()
    documents[is_loose] = LOOSE
    for row, name in enumerate(document_names_in(corpus)):
        if name is not None and is_loose[row]:
            documents[row] = files.setdefault(name, first_free + len(files))
    if len(files) < MIN_DOCUMENT_FILES:
        documents[is_loose] = LOOSE
    return documents
