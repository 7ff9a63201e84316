"""Records of whole texts from any table: separated text, a workbook, JSON, Parquet or a data set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from ner_trainer.console import counted
from ner_trainer.data.columns import text_of, usual_width
from ner_trainer.data.files import SEPARATORS, JsonValue, Row, Table, open_tables, text_table
from ner_trainer.data.formats import ARROW, CSV, JSON, XLSX, format_of, objects
from ner_trainer.data.formats.tables import labelled_sheet, read_arrow_file
from ner_trainer.data.layout import IdColumn, id_column
from ner_trainer.data.records import BadRow, quoted
from ner_trainer.data.rows import below_header
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class TextLayout:
    header: list[Any]  # empty if there is none
    header_line: int  # this line and those above it are not data
    width: int
    texts: tuple[int, ...]
    score: int | None = None
    negatives: tuple[int, ...] = ()


_STS = TextLayout([], 0, 7, (5, 6), 4)  # the original benchmark, where some rows go on to name their sources


class TableReader(ABC, Generic[T]):
    """`head` is a table's first rows, and `header` is given by the formats that name their own columns."""

    @abstractmethod
    def header_row(self, head: list[Row], source: Source) -> tuple[int, list[Any]]: ...

    @abstractmethod
    def find_layout(self, head: list[Row], source: Source, header: list[str] | None = None) -> TextLayout | None: ...

    @abstractmethod
    def no_layout(self, head: list[Row], source: Source, header: list[str] | None = None) -> InputError: ...

    @abstractmethod
    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> T: ...

    def flattened(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterable[JsonValue]:
        """With a key for each value inside an object that may be a column."""
        return records

    def check_features(self, layout: TextLayout, features: dict[str, Any], source: Source) -> None:
        """Refuse columns that the data set's own description rules out."""

    def split_layout(self, first: dict[str, Any], source: Source) -> TextLayout:
        """Of a held-out split, by its first record."""
        return TextLayout(["source", "target"], 0, 2, (0, 1))

    def split_reader(self, first: dict[str, Any], source: Source) -> Callable[[dict[str, Any], int], list[T]]:
        layout = self.split_layout(first, source)
        return lambda row, line: [self.record(list(map(row.get, layout.header)), layout, source, line)]

    def read_file(self, source: Source) -> Iterator[T]:
        file_format = format_of(source, (ARROW, XLSX, JSON, CSV))
        if file_format is ARROW:
            return read_arrow_file(source, self.read_values)
        if file_format is JSON:
            return self.read_values(source.records(), {}, source)
        if file_format is XLSX:
            sheet, layout = labelled_sheet(source, self.find_layout, self.no_layout)
            return self.read_rows(sheet.rows(), layout, source, cut_at=None)
        tables = open_tables(source.file, "\t" if source.options.format == "tsv" else SEPARATORS)
        table = max(tables or [text_table(source.file, ",")], key=partial(self._merit, source))
        if (found := self.find_layout(table.head, source)) is None:
            raise self.no_layout(table.head, source)
        return self.read_rows(table.rows(), found, source, table.separator)

    def read_values(self, records: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[T]:
        """Objects, or arrays as rows without a header. `features` are those that `datasets` saved."""
        records = iter(records)
        first = list(islice(records, objects.HEAD_RECORDS))
        header: list[str] | None
        if first and isinstance(first[0][1], list):
            rows: Iterable[Row] = ((n, row if isinstance(row, list) else [row]) for n, row in chain(first, records))
            header, head = None, [(n, row) for n, row in first if isinstance(row, list)]
        else:
            header, head, rows = objects.as_table(self.flattened(chain(first, records), features), source)
        if not head:
            return iter(())
        if (layout := self.find_layout(head, source, header)) is None:
            raise self.no_layout(head, source, header)
        self.check_features(layout, features, source)
        return self.read_rows(rows, layout, source, cut_at=None if header else ",")

    def read_rows(self, rows: Iterable[Row], layout: TextLayout, source: Source, cut_at: str | None) -> Iterator[T]:
        """`cut_at` is the separator. Where there is one, a cell too many may be the rest of a text."""
        may_be_longer = not cut_at or (replace(layout, header_line=0), cut_at) == (_STS, "\t")

        def read_row(cells: list[Any], line: int) -> list[T]:
            if not cells:
                return []
            if cut_at and layout.width == 1 < len(cells):  # nothing is divided, so a separator is part of the text
                cells = [cut_at.join(map(text_of, cells))]
            if len(cells) > layout.width and not may_be_longer:
                cause = f"{counted(len(cells), 'cell')} under {layout.width} columns in {shown(cells)}"
                raise BadRow("rows with too many cells", cause, "Quote each text that holds the separator")
            cells = cells + [None] * (layout.width - len(cells))
            source.id = ids.read(cells)
            return [self.record(cells, layout, source, line)]

        rows = below_header(rows, layout.header, layout.header_line, source)
        head, taken = list(islice(rows, objects.HEAD_RECORDS)), (*layout.texts, layout.score, *layout.negatives)
        ids = IdColumn(id_column(layout.header, taken), layout.header, layout.header_line, [row for _, row in head])
        return source.each(chain(head, rows), read_row)

    def _merit(self, source: Source, table: Table) -> tuple[int, float, int]:
        """Texts are full of commas, so the separator is the one that gives a header, and rows of one width."""
        rows = [cells for _, cells in table.head if cells]
        width, by_tabs = usual_width(rows), table.separator == "\t"
        regular = sum(len(cells) >= width if by_tabs else len(cells) == width for cells in rows if width)
        names = min(len(self.header_row(table.head, source)[1]), 2)
        return names, regular / max(len(rows), 1), ",;|\t".find(table.separator or "")


def read_texts(chosen: Iterable[Any], cells: list[Any], source: Source, line: int) -> list[str]:
    """`chosen` are some of a row's `cells`."""
    texts = [_text(cell, cells) for cell in chosen]
    return source.normalised(texts, " ".join(texts), line)


def inner_cells(record: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Each key and value inside the record's objects, by its name as a column: translation.en."""
    nested = ((name, cell) for name, cell in record.items() if isinstance(cell, dict))
    return {f"{name}.{key}": (key, value) for name, cell in nested for key, value in cell.items()}


def is_gap(cell: Any) -> bool:
    return cell is None or cell != cell or not str(cell).strip()  # pandas writes a gap as NaN


def _text(cell: Any, cells: list[Any]) -> str:
    if isinstance(cell, list) and len(cell) == 1:  # as FlagEmbedding stores a positive
        cell = cell[0]
    if isinstance(cell, list | dict | bytes):
        raise BadRow("invalid texts", f"{text_of(cell)} is not one text", "Give each a row of its own")
    if is_gap(cell):
        raise BadRow("missing texts", f"a text is missing in {shown(cells)}", "Fill it in")
    return str(cell).strip()


def shown(cells: list[Any]) -> str:
    return quoted(" | ".join(map(text_of, cells)).strip(" |"))
