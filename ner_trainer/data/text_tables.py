"""Read records of whole texts from any table: separated text, a workbook, JSON, Parquet or a data set."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from ner_trainer.console import counted
from ner_trainer.data.columns import text_of
from ner_trainer.data.files import JsonValue, Row
from ner_trainer.data.formats import ARROW, CSV, JSON, XLSX, format_of, objects
from ner_trainer.data.formats.tables import read_arrow_file
from ner_trainer.data.layout import ColumnFinder, IdColumn, id_column, open_table
from ner_trainer.data.records import BadRow, quoted
from ner_trainer.data.rows import below_header
from ner_trainer.data.source import Source

T = TypeVar("T")


@dataclass(frozen=True)
class TextLayout:
    """Which columns of a table hold the texts, and any score or hard negatives."""

    header: list[Any]  # empty if there is none
    header_line: int  # this line and those above it are not data
    width: int
    texts: tuple[int, ...]
    score: int | None = None
    negatives: tuple[int, ...] = ()


STS = TextLayout([], 0, 7, (5, 6), 4)  # the original benchmark, where some rows go on to name their sources


class TableReader(ABC, Generic[T]):
    """Reads the rows of any table as records of one kind. A subclass finds the columns and makes the records."""

    columns: ColumnFinder[TextLayout]

    @abstractmethod
    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> T:
        """Make a record of one row, or raise `BadRow`."""

    def flatten(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterable[JsonValue]:
        """Give each value inside a record's objects a key of its own, where it may be a column."""
        return records

    def check_features(self, layout: TextLayout, features: dict[str, Any], source: Source) -> None:
        """Refuse columns that the data set's own description rules out."""

    def split_layout(self, first: dict[str, Any], source: Source) -> TextLayout:
        """Return the layout of a run's held-out split, given its first record."""
        return TextLayout(["source", "target"], 0, 2, (0, 1))

    def split_reader(self, first: dict[str, Any], source: Source) -> Callable[[dict[str, Any], int], list[T]]:
        """Return the function that reads each record of a run's held-out split."""
        layout = self.split_layout(first, source)
        return lambda row, line: [self.record(list(map(row.get, layout.header)), layout, source, line)]

    def read_file(self, source: Source) -> Iterator[T]:
        """Yield the records of a file in any of the formats of tables."""
        file_format = format_of(source, (ARROW, XLSX, JSON, CSV))
        if file_format is ARROW:
            return read_arrow_file(source, self.read_values)
        if file_format is JSON:
            return self.read_values(source.records(), {}, source)
        table, layout = open_table(source, self.columns)
        return self.read_rows(table.rows(), layout, source, table.separator)

    def read_values(self, records: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[T]:
        """Read JSON objects, or arrays as rows without a header. `features` are those that `datasets` saved."""
        records = iter(records)
        first = list(islice(records, objects.HEAD_RECORDS))
        header: list[str] | None
        if first and isinstance(first[0][1], list):
            rows: Iterable[Row] = ((n, row if isinstance(row, list) else [row]) for n, row in chain(first, records))
            header, head = None, [(n, row) for n, row in first if isinstance(row, list)]
        else:
            header, head, rows = objects.as_table(self.flatten(chain(first, records), features), source)
        if not head:
            return iter(())
        if (layout := self.columns.layout(head, source, header)) is None:
            raise self.columns.error(head, source, header)
        self.check_features(layout, features, source)
        return self.read_rows(rows, layout, source, separator=None if header else ",")

    def read_rows(self, rows: Iterable[Row], layout: TextLayout, source: Source, separator: str | None) -> Iterator[T]:
        """Yield a record for each row. Where there is a `separator`, a cell too many may be the rest of a text."""
        may_be_longer = not separator or (replace(layout, header_line=0), separator) == (STS, "\t")

        def read_row(cells: list[Any], line: int) -> list[T]:
            """Fit a row to the layout's width, and make its record."""
            if not cells or (separator and not any(text_of(cell).strip() for cell in cells)):
                return []
            if separator and layout.width == 1 < len(cells):  # nothing is divided, so a separator is part of the text
                cells = [separator.join(map(text_of, cells))]
            if len(cells) > layout.width and not may_be_longer:
                cause = f"{counted(len(cells), 'cell')} under {layout.width} columns in {quote_row(cells)}"
                raise BadRow("rows with too many cells", cause, "Quote each text that holds the separator")
            if separator:  # these texts have no offsets to keep, and a file's line ends must not change them
                cells = [re.sub(r"\r\n?", "\n", cell) if isinstance(cell, str) else cell for cell in cells]
            cells = cells + [None] * (layout.width - len(cells))
            source.id = ids.read(cells)
            return [self.record(cells, layout, source, line)]

        rows = below_header(rows, layout.header, layout.header_line, source)
        head, taken = list(islice(rows, objects.HEAD_RECORDS)), (*layout.texts, layout.score, *layout.negatives)
        ids = IdColumn(id_column(layout.header, taken), layout.header, layout.header_line, [row for _, row in head])
        return source.read_each(chain(head, rows), read_row)


def read_texts(text_cells: Iterable[Any], cells: list[Any], source: Source, line: int) -> list[str]:
    """Return `text_cells` as normalised texts, or raise `BadRow`. `cells` is their whole row, for the message."""
    texts = [_cell_as_text(cell, cells) for cell in text_cells]
    return source.normalise(texts, " ".join(texts), line)


def with_inner_cells(records: Iterable[JsonValue]) -> Iterator[JsonValue]:
    """Yield copies of the records in which each value inside an object has a key too, such as translation.en."""
    for line, record in records:
        if isinstance(record, dict):
            nested = ((name, cell) for name, cell in record.items() if isinstance(cell, dict))
            record = record | {f"{name}.{key}": value for name, cell in nested for key, value in cell.items()}
        yield line, record


def is_gap(cell: Any) -> bool:
    """Tell whether a cell is None, blank, or the NaN that pandas writes for a gap."""
    return cell is None or cell != cell or not str(cell).strip()


def _cell_as_text(cell: Any, cells: list[Any]) -> str:
    """Return a cell as one stripped text, or raise `BadRow` if it is empty or holds several."""
    if isinstance(cell, list) and len(cell) == 1:  # as FlagEmbedding stores a positive
        cell = cell[0]
    if isinstance(cell, list | dict | bytes):
        raise BadRow("invalid texts", f"{text_of(cell)} is not one text", "Give each a row of its own")
    if is_gap(cell):
        raise BadRow("missing texts", f"a text is missing in {quote_row(cells)}", "Fill it in")
    return str(cell).strip()


def quote_row(cells: list[Any]) -> str:
    """Quote a row's cells for an error message."""
    return quoted(" | ".join(map(text_of, cells)).strip(" |"))
