"""A corpus: records streamed into a memory-mapped Arrow file that is named by its content, and ways to iterate it."""

import hashlib
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray
from pandas import DataFrame

from ner_trainer.config import PathLike, config_from_keywords
from ner_trainer.console import showing_messages
from ner_trainer.data.cache import ROWS_AT_ONCE, lengths_of, store_batches
from ner_trainer.data.corrections import Corrections
from ner_trainer.data.coverage import Coverage
from ner_trainer.data.discovery import locate
from ner_trainer.data.read import read_records
from ner_trainer.data.records import (
    AS_WRITTEN,
    BY_MODEL,
    ID_IS_INTEGER,
    NOT_LABELLED,
    NOT_STORED,
    READ_OPTIONS,
    REVIEWED,
    Findings,
    ReadOptions,
    Record,
    RecordId,
)
from ner_trainer.data.segmentation import Offsets, locate_words
from ner_trainer.data.spans import ANY_TYPE, Span, merge_touching, to_char_spans, to_spans

_TEXT, _TEXTS = pa.string(), pa.list_(pa.string())
_CONTENT = {  # in the order in which they are hashed
    **dict.fromkeys(("tokens", "ner_tags"), _TEXTS),
    **dict.fromkeys(("sentence1", "sentence2", "source", "target"), _TEXT),
    "score": pa.float64(),
    "negatives": _TEXTS,
}
_SPANS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "type": _TEXT}))
_NULLABLE = {  # any row may lack these
    **dict.fromkeys(("id", "document_name", "text"), _TEXT),
    **dict.fromkeys((ID_IS_INTEGER, BY_MODEL, REVIEWED), pa.bool_()),
    "text_start": pa.int64(),
    "char_spans": _SPANS,
    "unlabelled": pa.list_(pa.list_(pa.int32())),
    "unlabelled_types": _TEXTS,
}
_COLUMN_TYPES = {
    **_CONTENT,
    **_NULLABLE,
    **dict.fromkeys(("document", "line", "source_row"), pa.int64()),
    "spans": _SPANS,
    "file": _TEXT,
    "in_document": pa.bool_(),
}

InMemory: TypeAlias = Dataset | DataFrame
Data: TypeAlias = PathLike | InMemory | Sequence[PathLike] | Sequence[Mapping[str, Any]]  # what a caller may pass

# Fewer files, or longer ones, are more likely batches of labelling than documents.
MIN_DOCUMENT_FILES, MAX_DOCUMENT_FILE_ROWS = 10, 500
NO_DOCUMENT = -1  # the document number of a sentence that is in no document


def read_corpus(source: Data, **options: Any) -> Dataset:
    """Read labelled data to the columns `tokens`, `ner_tags` (IOB2) and `document`.

    `source` is a file, a folder, a glob, a list of those, a data set, a DataFrame or a list of dicts.
    The options are TrainConfig's `task`, `format`, `encoding`, `text_column_name`, `label_column_name`, `label_names`
    (also a list), `label_map` (also a dict), `on_bad_rows`, `on_overlap`, `missing_types`, `missing_labels` and
    `corrections`. Faults raise one InputError that lists them, and repairs are logged.

    With `on_overlap="keep"`, `spans` has every entity's first word, end and type, and the tags hold the outermost.
    Pairs have `sentence1` and whichever of `sentence2`, `score` (as written) and `negatives` the data holds. Text to
    text has `source` and `target`. All have `file` and `line`. Where records have ids, `id` has them as text, and
    `id_is_integer` says which were integers. Where documents have names, `document_name` has those.
    Where some `document` numbers only stand for a file or a run of short records, `in_document` is false for them.
    Raw text also has `text` and `text_start`, with which `train` and `evaluate` read it as they would read its file.
    Where some labels are a model's uncorrected output, `by_model` is true for those sentences.
    Where labels are incomplete, `unlabelled` has the ranges of words that nobody labelled, and `unlabelled_types` the
    types that nobody looked for. The tags are O there.
    """
    read_options = ReadOptions.of(config_from_keywords("read_corpus", options, READ_OPTIONS))
    with showing_messages():
        corpus = load_corpus(source, read_options)
    names = [name for name in _NULLABLE if name in corpus.column_names]
    hidden = [REVIEWED, *(["char_spans"] if has_raw_text(corpus) else AS_WRITTEN)]
    unused = [name for name in names if name in hidden or corpus.data.column(name).null_count == len(corpus)]
    if "document" in corpus.column_names and (
        all(column(corpus, "in_document")) or not any(column(corpus, "document"))
    ):
        unused.append("in_document")
    return corpus.remove_columns(unused)


def load_corpus(source: Data, options: ReadOptions, name: str = "the data set") -> Dataset:
    """Read a corpus with all its columns, and log the findings. Messages call data in memory `name`."""
    findings, coverage, corrections = Findings(), Coverage(options), Corrections(options)
    data, name = locate(source, name, options, findings)
    stored = store(coverage.watch(read_records(data, name, options, findings, corrections)))
    coverage.decide(findings)
    corrections.report(findings)
    findings.raise_or_log(options.on_bad_rows)
    return open_marked(stored, coverage, 0)


def open_marked(stored: Path, coverage: Coverage, number: int) -> Dataset:
    """Open the corpus that `coverage` knows by this number, with the words and types that it found unlabelled."""
    corpus = Dataset.from_file(str(stored))
    if not coverage.has_marks():
        return corpus
    marks = coverage.marks(number, zip(*(column(corpus, name) for name in NOT_LABELLED), strict=True))

    def marked(batch: pa.Table) -> pa.Table:
        """Replace the marks of the next batch."""
        for name, cells in zip(NOT_LABELLED, zip(*islice(marks, len(batch)), strict=True), strict=True):
            batch = batch.set_column(batch.column_names.index(name), name, pa.array(cells, _COLUMN_TYPES[name]))
        return batch

    return Dataset.from_file(str(store_batches(map(marked, corpus.with_format("arrow").iter(ROWS_AT_ONCE)))))


def store(records: Iterator[Record]) -> Path:
    """Write records to an Arrow file in the cache, and return its path."""

    def batches() -> Iterator[pa.RecordBatch]:
        """Yield the records in Arrow batches. The first record decides which of the optional columns there are."""
        names: list[str] = []
        while rows := list(islice(records, ROWS_AT_ONCE)):
            columns: dict[str, Sequence[Any]] = dict(zip(rows[0]._fields, zip(*rows, strict=True), strict=True))
            columns = {name: cells for name, cells in columns.items() if name not in NOT_STORED}
            columns[ID_IS_INTEGER] = [isinstance(record_id, int) or None for record_id in columns["id"]]
            columns["id"] = [None if record_id is None else str(record_id) for record_id in columns["id"]]
            names = names or [name for name, cells in columns.items() if name in _NULLABLE or cells[0] is not None]
            yield pa.record_batch({name: pa.array(columns[name], _COLUMN_TYPES[name]) for name in names})

    return store_batches(batches())


def column(corpus: Dataset, name: str) -> Iterator[Any]:
    """Yield a column's values, without loading all of it into memory."""
    for batch in corpus.select_columns(name).iter(ROWS_AT_ONCE):
        yield from batch[name]


def ids_in(corpus: Dataset) -> Iterator[RecordId | None]:
    """Yield each row's record id as the integer or text that it was, or None."""
    rows = zip(column_or_nones(corpus, "id"), column_or_nones(corpus, ID_IS_INTEGER), strict=True)
    return (int(text) if is_integer else text for text, is_integer in rows)


def document_names_in(corpus: Dataset) -> Iterator[str | None]:
    """Yield each row's document name, or None. Unlike the number, it survives editing or moving the corpus."""
    return column_or_nones(corpus, "document_name")


def column_or_nones(corpus: Dataset, name: str) -> Iterator[Any]:
    """Yield a column's values, or None for every row if the corpus has no such column."""
    return column(corpus, name) if name in corpus.column_names else repeat(None, len(corpus))


def entities_in(corpus: Dataset) -> Iterator[list[Span]]:
    """Yield each sentence's entities, in text order."""
    if "spans" not in corpus.column_names:
        return map(to_spans, column(corpus, "ner_tags"))
    return ([Span(**span) for span in spans] for spans in column(corpus, "spans"))


def has_raw_text(corpus: Dataset) -> bool:
    """Tell whether any of a corpus came as raw text, and not as words."""
    return "text_start" in corpus.column_names and corpus.data.column("text_start").null_count < len(corpus)


def is_incomplete(corpus: Dataset) -> bool:
    """Tell whether any sentence of a corpus has words or types that nobody labelled."""
    names = (name for name in NOT_LABELLED if name in corpus.column_names)
    return any(corpus.data.column(name).null_count < len(corpus) for name in names)


def reviewed_rows(corpus: Dataset) -> NDArray[np.bool_]:
    """Tell for each row whether corrections have confirmed or replaced all its labels."""
    return np.fromiter(map(bool, column_or_nones(corpus, REVIEWED)), np.bool_, len(corpus))


def count_labelled_words(corpus: Dataset) -> NDArray[np.int64]:
    """Count each sentence's words, less those that nobody labelled."""
    unlabelled = (sum(end - first for first, end in ranges or ()) for ranges in column_or_nones(corpus, "unlabelled"))
    return np.asarray(lengths_of(corpus, "tokens") - np.fromiter(unlabelled, np.int64, len(corpus)))


class LabelledText(NamedTuple):
    """One of the user's texts with its entities, by character: what a model reads, and what it is scored against."""

    text: str
    entities: list[Span]
    first_row: int  # in the corpus
    row_starts: list[int]  # where each of its rows starts in `text`
    text_start: int = 0  # where `text` starts in the user's record, of which a split may hold only a part
    words: list[str] | None = None  # only where the data came as words
    word_offsets: list[Offsets] | None = None
    # Where there may be entities that nobody labelled, of one type or of ANY_TYPE. Those of one type do not touch.
    unknown: Sequence[Span] = ()

    def by_row(self, spans: Iterable[Span]) -> list[list[Span]]:
        """Divide spans among the text's rows, each to the row in which it starts."""
        divided: list[list[Span]] = [[] for _ in self.row_starts]
        for span in spans:
            divided[bisect_right(self.row_starts, span.start) - 1].append(span)
        return divided


def rows_in(corpus: Dataset) -> Iterator[LabelledText]:
    """Yield each row of a corpus as a text. Words that came without one are joined by spaces."""
    cells = (column_or_nones(corpus, name) for name in (*AS_WRITTEN, *NOT_LABELLED))
    rows = zip(column(corpus, "tokens"), entities_in(corpus), *cells, strict=True)
    for row, (words, spans, text, start, char_spans, ranges, types) in enumerate(rows):
        if start is not None:
            unknown = _unknown_spans(text, ranges and locate_words(words, text), ranges, types)
            yield LabelledText(text, [Span(**span) for span in char_spans], row, [0], start, unknown=unknown)
            continue
        if not (offsets := text and locate_words(words, text)):
            ends = list(accumulate(len(word) + 1 for word in words))
            text, offsets = " ".join(words), [(start, end - 1) for start, end in pairwise([0, *ends])]
        unknown = _unknown_spans(text, offsets, ranges, types)
        yield LabelledText(text, to_char_spans(spans, offsets), row, [0], 0, words, offsets, unknown)


def _unknown_spans(
    text: str, offsets: list[Offsets] | None, ranges: list[list[int]] | None, types: list[str] | None
) -> list[Span]:
    """Convert a row's unlabelled words and types to spans of its text. Those at its ends reach the next rows'."""
    spans = [Span(0, len(text), name) for name in types or ()]
    for first, end in ranges or ():
        is_inside = offsets and end < len(offsets)
        start = offsets[first][0] if offsets and first else 0
        spans.append(Span(start, offsets[end - 1][1] if offsets and is_inside else len(text), ANY_TYPE))
    return spans


def texts_in(corpus: Dataset) -> Iterator[LabelledText]:
    """Yield a corpus's texts. The sentences of a long text are joined again, since its labels decided their bounds."""
    run: list[LabelledText] = []
    continues_at = None
    for row, document in zip(rows_in(corpus), column(corpus, "document"), strict=True):
        if run and (document, row.text_start) != continues_at:
            yield _join_rows(run)
            run = []
        run.append(row)
        continues_at = document, row.text_start + len(row.text)
    if run:
        yield _join_rows(run)


def _join_rows(rows: list[LabelledText]) -> LabelledText:
    """Join rows that follow one another in one text."""
    if len(rows) == 1:
        return rows[0]
    starts = [row.text_start - rows[0].text_start for row in rows]
    entities = [span.shifted(start) for row, start in zip(rows, starts, strict=True) for span in row.entities]
    unknown = merge_touching(span.shifted(at) for row, at in zip(rows, starts, strict=True) for span in row.unknown)
    text = "".join(row.text for row in rows)
    return rows[0]._replace(text=text, entities=entities, row_starts=starts, unknown=unknown)


def count_entities(corpus: Dataset) -> Counter[str]:
    """Count the entities of each type."""
    return Counter(span.type for spans in entities_in(corpus) for span in spans)


def content_hash(corpus: Dataset) -> str:
    """Hash the texts and labels alone, so that a corpus may move or change its format under a resumed run."""
    digest = hashlib.sha256()
    for row in zip(*(column(corpus, name) for name in _CONTENT if name in corpus.column_names), strict=True):
        digest.update(json.dumps(row).encode())
    if "spans" in corpus.column_names:  # a flat corpus hashes alike with and without them
        for number, (spans, tags) in enumerate(zip(entities_in(corpus), column(corpus, "ner_tags"), strict=True)):
            if spans != to_spans(tags):
                digest.update(json.dumps([number, spans]).encode())
    if has_raw_text(corpus):
        for text in texts_in(corpus):
            digest.update(json.dumps([text.text, text.entities] if text.words is None else None).encode())
    if is_incomplete(corpus):
        for row in zip(*(column_or_nones(corpus, name) for name in NOT_LABELLED), strict=True):
            digest.update(json.dumps(row).encode())
    return digest.hexdigest()


def documents_of(corpus: Dataset, min_files: int = MIN_DOCUMENT_FILES) -> NDArray[np.int32]:
    """Return each sentence's document number, or `NO_DOCUMENT`. Hold-outs and resampling keep a document together.

    The column `document` is not enough, since it also numbers a whole file, and the short records between two long
    ones. Where most sentences that are in no document come in `min_files` small files or more, each
    such file counts as one.
    """
    documents = np.fromiter(column(corpus, "document"), np.int32, len(corpus))
    if "in_document" not in corpus.column_names:  # `read_corpus` leaves it out where it adds nothing to `document`
        return documents
    is_loose = ~np.fromiter(column(corpus, "in_document"), np.bool_, len(corpus))
    first_free = documents.max(initial=0) + 1
    documents[is_loose] = NO_DOCUMENT
    if not is_loose.any():
        return documents
    files = np.fromiter(_number_files(corpus, is_loose), np.int32, len(corpus))
    in_file = (files != NO_DOCUMENT) & (np.bincount(files + 1, is_loose)[files + 1] > 0)
    sizes = np.bincount(files[in_file])
    is_small = (sizes > 0) & (sizes <= MAX_DOCUMENT_FILE_ROWS)
    if is_small.sum() >= min_files and 2 * sizes[is_small].sum() > sizes.sum():
        in_file[in_file] = is_small[files[in_file]]
        documents[in_file] = first_free + files[in_file]
    return documents


def _number_files(corpus: Dataset, is_loose: NDArray[np.bool_]) -> Iterator[int]:
    """Yield a number for the file that each row first came from, or `NO_DOCUMENT` for a row of a named document.

    A converted corpus is one file, whose loose rows have their first file's name. A long record there has none, and
    goes with the rows before it.
    """
    numbers: dict[tuple[str, str | None], int] = {}
    number, current_file, is_named = NO_DOCUMENT, None, False
    for file, name, loose in zip(column(corpus, "file"), document_names_in(corpus), is_loose, strict=True):
        if file != current_file:
            current_file, number, is_named = file, numbers.setdefault((file, None), len(numbers)), False
        if loose and name is not None:
            number, is_named = numbers.setdefault((file, name), len(numbers) if is_named else number), True
        yield number if loose or name is None else NO_DOCUMENT
