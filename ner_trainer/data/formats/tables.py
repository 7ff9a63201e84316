"""MERGED."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from ner_trainer.data.columns import TAG_NAMES, WORD_NAMES, named
from ner_trainer.data.files import ARROW_MAGIC, SEPARATORS, JsonValue, Row, Table, TextFile, is_workbook, open_tables
from ner_trainer.data.formats.objects import COLUMNS, parsed, read_objects
from ner_trainer.data.layout import MAX_TITLE_ROWS, TableLayout, find_layout, no_layout
from ner_trainer.data.records import Sentence, quoted
from ner_trainer.data.rows import RowReader, below_header
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError, first_line

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame


# --- was data/formats/separated.py
# CSV and TSV, with a sentence or a word a row.


def is_csv(source: Source) -> bool:
    tables = _tables(source)
    if found := _understood(tables, source):
        table, layout = found
        return bool(table.quoted or layout.header or layout.row_holds != "word")  # else it is CoNLL with tabs
    # A table that is not understood is still refused as a table, which gives the better message.
    named_csv = source.file.path.suffix.lower() == ".csv"
    return any(_fills_two_cells(table) if named_csv else _has_header(table) for table in tables[:1])


def read_csv(source: Source) -> Iterator[Sentence]:
    tables = _tables(source)
    if (found := _understood(tables, source)) is None:
        raise no_layout(tables[0].head if tables else [(1, [source.file.start.partition("\n")[0]])], source)
    table, layout = found
    if set(layout.header) >= COLUMNS:
        rows = below_header(table.rows(), layout.header, layout.header_line, source)
        return read_objects(((line, parsed(layout.header, cells)) for line, cells in rows if cells), {}, source)
    return RowReader(layout, source, table.separator).read(table.rows())


def _tables(source: Source) -> list[Table]:
    return open_tables(source.file, "\t" if source.options.format == "tsv" else SEPARATORS, words=True)


def _understood(tables: list[Table], source: Source) -> tuple[Table, TableLayout] | None:
    for table in tables:
        if _fills_two_cells(table) and (layout := find_layout(table.head, source)):
            return table, layout
    return None


def _has_header(table: Table) -> bool:
    return any(named(cells, WORD_NAMES) and named(cells, TAG_NAMES) for _, cells in table.head[:MAX_TITLE_ROWS])


def _fills_two_cells(table: Table) -> bool:
    """In most rows, or under a header: a CoNLL file has the odd comma too."""
    rows = [cells for _, cells in table.head if cells]
    rows = [cells for cells in rows if not cells[0].startswith("#")] or rows
    return _has_header(table) or sum(sum(bool(cell.strip()) for cell in cells) > 1 for cells in rows) > len(rows) / 2


# --- was data/formats/workbook.py
# Excel workbooks, with a sentence or a word a row on one sheet.

T = TypeVar("T")


def is_xlsx(source: Source) -> bool:
    return is_workbook(source.file)


def read_xlsx(source: Source) -> Iterator[Sentence]:
    sheet, layout = labelled_sheet(source, find_layout, no_layout)
    return RowReader(layout, source).read(sheet.rows())


def labelled_sheet(
    source: Source, find: Callable[[list[Row], Source], T | None], refusal: Callable[[list[Row], Source], InputError]
) -> tuple[Table, T]:
    """The one sheet in which a layout is found, with that layout."""
    if not is_workbook(source.file):
        raise InputError(f"{source.name} is not an Excel workbook. Drop --format.")
    source.unit = "row"
    sheets = open_tables(source.file)
    labelled = [(sheet, layout) for sheet in sheets if (layout := find(sheet.head, source))]
    if not labelled:
        raise refusal([row for sheet in sheets for row in sheet.head], source)
    if len(labelled) > 1:  # they may be splits, which must not be joined
        names = " and ".join(quoted(sheet.sheet) for sheet, _ in labelled)
        raise InputError(f"{source.name} has labelled data on the sheets {names}. Save each as a file of its own.")
    return labelled[0]


# --- was data/formats/arrow.py
# Parquet and Arrow files, and data sets in memory. Integer tags take their names from the features saved there.

ROWS_AT_ONCE = 2000

ValueReader = Callable[[Iterable[JsonValue], dict[str, Any], Source], Iterator[T]]  # also given the features


def is_arrow(source: Source) -> bool:
    return source.file.magic.startswith(ARROW_MAGIC)


def read_arrow(source: Source) -> Iterator[Sentence]:
    return read_arrow_file(source, read_objects)


def read_arrow_file(source: Source, read_values: ValueReader[T]) -> Iterator[T]:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:  # an exported model runs without
        raise InputError(f"{source.name} can be read only with pyarrow. Run `pip install pyarrow`.") from None

    def in_microseconds(batch: Any) -> Any:
        """Python's times go no finer, and without pandas pyarrow refuses to round."""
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
            records = _records(map(in_microseconds, batches), source)
            yield from read_values(records, saved.get("info", {}).get("features", {}), source)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{source.name} is not whole Parquet or Arrow ({first_line(error)}). Fetch it again."
        ) from None


def count_rows(file: TextFile) -> int | None:
    """Parquet states them."""
    import pyarrow.parquet

    return pyarrow.parquet.read_metadata(file.path).num_rows if file.magic.startswith(b"PAR1") else None


def read_dataset(dataset: "Dataset | DataFrame", source: Source, read_values: ValueReader[T]) -> Iterator[T]:
    if hasattr(dataset, "iloc"):
        source.unit = "row"
        return read_values(enumerate(_frame_rows(dataset, source), start=1), {}, source)
    batches = dataset.with_format("arrow").iter(ROWS_AT_ONCE)
    return read_values(_records(batches, source), dataset.features.to_dict(), source)


def _frame_rows(frame: "DataFrame", source: Source) -> Iterator[dict[str, Any]]:
    """Through JSON, which knows NumPy's values and pandas' gaps, and takes the mixed columns that Arrow refuses."""
    for start in range(0, len(frame), ROWS_AT_ONCE):
        rows = frame.iloc[start : start + ROWS_AT_ONCE]
        try:
            yield from json.loads(rows.to_json(orient="records", date_format="iso", default_handler=str))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{source.name} cannot be read: {first_line(error).rstrip('.')}. Keep only the columns that are needed."
            ) from None


def _records(batches: Iterable[Any], source: Source) -> Iterator[JsonValue]:
    source.unit = "row"
    return enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
