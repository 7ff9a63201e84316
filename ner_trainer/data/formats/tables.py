"""Read CSV, TSV, Excel workbooks, Parquet and Arrow files, and data sets and DataFrames in memory.

Integer tags take their names from the features that `datasets` saved.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from ner_trainer.data.columns import TAG_NAMES, WORD_NAMES, columns_named
from ner_trainer.data.files import ARROW_MAGIC, JsonValue, Row, TextFile
from ner_trainer.data.formats.objects import CORPUS_COLUMNS, parse_row, read_objects
from ner_trainer.data.layout import (
    ColumnFinder,
    TableLayout,
    csv_tables,
    find_header,
    find_layout,
    no_layout_error,
    open_table,
    sentence_header,
)
from ner_trainer.data.records import Sentence
from ner_trainer.data.rows import RowReader, below_header
from ner_trainer.data.sheets import is_workbook
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError, first_line

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame


T = TypeVar("T")
ValueReader = Callable[[Iterable[JsonValue], dict[str, Any], Source], Iterator[T]]  # also given the features

ROWS_AT_ONCE = 2000


def is_csv(source: Source) -> bool:
    """Tell whether a file is CSV or TSV, and not CoNLL, which may have tabs too."""
    tables = csv_tables(source, _SENTENCE_COLUMNS)
    for table in tables:
        if layout := _csv_layout(table.head, source):
            return bool(table.is_quoted or layout.header or layout.row_holds != "word")  # else it is CoNLL with tabs
    # A table that is not understood is still refused as a table, which gives the better message.
    is_table = _fills_two_cells if source.file.path.suffix.lower() == ".csv" else _has_usual_names
    return bool(tables) and is_table(tables[0].head)


def read_csv(source: Source) -> Iterator[Sentence]:
    """Read sentences from CSV or TSV, with a sentence or a word in each row."""
    table, layout = open_table(source, _SENTENCE_COLUMNS)
    if set(layout.header) >= CORPUS_COLUMNS:
        rows = below_header(table.rows(), layout.header, layout.header_line, source)
        return read_objects(((line, parse_row(layout.header, cells)) for line, cells in rows if cells), {}, source)
    return RowReader(layout, source, table.separator).read(table.rows())


def _csv_layout(head: list[Row], source: Source) -> TableLayout | None:
    """Find the columns of words and tags, if the separator that gave these rows divides most of them."""
    return find_layout(head, source) if _fills_two_cells(head) else None


def _has_usual_names(head: list[Row]) -> bool:
    """Tell whether a row near the top has a usual name for words and one for tags."""
    return bool(
        find_header(head, lambda row: bool(columns_named(row[1], WORD_NAMES) and columns_named(row[1], TAG_NAMES)))[1]
    )


def _fills_two_cells(head: list[Row]) -> bool:
    """Tell whether there is a header, or most rows have two filled cells. A CoNLL file has the odd comma too."""
    rows = [cells for _, cells in head if cells]
    rows = [cells for cells in rows if not cells[0].startswith("#")] or rows
    filled = sum(sum(bool(cell.strip()) for cell in cells) > 1 for cells in rows)
    return filled > len(rows) / 2 or _has_usual_names(head)


_SENTENCE_COLUMNS = ColumnFinder(sentence_header, _csv_layout, no_layout_error, has_words=True)


def is_xlsx(source: Source) -> bool:
    return is_workbook(source.file)


def read_xlsx(source: Source) -> Iterator[Sentence]:
    """Read sentences from the labelled sheet of an Excel workbook."""
    sheet, layout = open_table(source, ColumnFinder(sentence_header, find_layout, no_layout_error))
    return RowReader(layout, source).read(sheet.rows())


def is_arrow(source: Source) -> bool:
    """Tell whether a file is Parquet or an Arrow stream."""
    return source.file.magic.startswith(ARROW_MAGIC)


def read_arrow_file(source: Source, read_values: ValueReader[T]) -> Iterator[T]:
    """Stream the rows of a Parquet or Arrow file through `read_values`, with the features that were saved there."""
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:  # an exported model runs without
        raise InputError(f"{source.name} can be read only with pyarrow. Run `pip install pyarrow`.") from None

    def in_microseconds(batch: Any) -> Any:
        """Round timestamps to microseconds. Python's go no finer, and without pandas pyarrow refuses to round."""
        columns = [
            column.cast(pa.timestamp("us", column.type.tz), safe=False)
            if pa.types.is_timestamp(column.type)
            else column
            for column in batch.columns
        ]
        return pa.record_batch(columns, names=batch.schema.names)

    try:
        with source.file.path.open("rb") as file:
            if source.file.magic.startswith(b"PAR1"):
                parquet = pyarrow.parquet.ParquetFile(file)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(ROWS_AT_ONCE)
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            records = _batch_rows(map(in_microseconds, batches), source)
            yield from read_values(records, saved.get("info", {}).get("features", {}), source)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{source.name} is not whole Parquet or Arrow ({first_line(error)}). Fetch it again."
        ) from None


def count_rows(file: TextFile) -> int | None:
    """Return the number of rows that a Parquet file states, or None for an Arrow stream."""
    import pyarrow.parquet

    return pyarrow.parquet.read_metadata(file.path).num_rows if file.magic.startswith(b"PAR1") else None


def read_dataset(dataset: "Dataset | DataFrame", source: Source, read_values: ValueReader[T]) -> Iterator[T]:
    """Stream the rows of a data set or a DataFrame through `read_values`."""
    if hasattr(dataset, "iloc"):
        source.unit = "row"
        return read_values(enumerate(_frame_rows(dataset, source), start=1), {}, source)
    batches = dataset.with_format("arrow").iter(ROWS_AT_ONCE)
    return read_values(_batch_rows(batches, source), dataset.features.to_dict(), source)


def _frame_rows(frame: "DataFrame", source: Source) -> Iterator[dict[str, Any]]:
    """Yield a DataFrame's rows as dicts, by way of JSON, which takes NumPy's values, gaps and mixed columns."""
    for start in range(0, len(frame), ROWS_AT_ONCE):
        rows = frame.iloc[start : start + ROWS_AT_ONCE]
        try:
            yield from json.loads(rows.to_json(orient="records", date_format="iso", default_handler=str))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{source.name} cannot be read: {first_line(error).rstrip('.')}. Keep only the columns that are needed."
            ) from None


def _batch_rows(batches: Iterable[Any], source: Source) -> Iterator[JsonValue]:
    """Number the rows of Arrow batches, and have the source's messages count rows and not lines."""
    source.unit = "row"
    return enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
