"""Read the texts of a document or a table, and write it again with other texts in their place, for `redact`.

A file is taken for a table only by its suffix or by --format, since a table's other cells are copied. No message here
quotes a file's content.
"""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ner_trainer.console import log
from ner_trainer.data.columns import distinct_names, key
from ner_trainer.data.discovery import is_unread_document
from ner_trainer.data.documents import DocumentReader, is_document
from ner_trainer.data.files import TextFile, is_json, read_values
from ner_trainer.data.formats.tables import ROWS_AT_ONCE
from ner_trainer.data.records import BadRow, ReadOptions, printable, quoted
from ner_trainer.data.sheets import SEPARATORS, is_workbook, list_sheets, open_workbook
from ner_trainer.data.unlabelled import UNREAD_DOCUMENT, TextColumn, TextReader
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line

MAX_CELL_CHARACTERS = 32_767  # in a workbook. openpyxl would cut a longer text without a word
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text"), "document"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "jsonl"),
    **{f".{name}": name for name in ("csv", "tsv", "xlsx", "parquet")},
}
_SUFFIX = re.compile(r"\.[^\W\d]\w*")  # digits or spaces after a dot are none, as in "Novak v. Acme"
# A list under one of these names repeats the text or its entities, so copying it would undo the masking.
_REPEATS_TEXT = ("tokens", "words", "entities", "ents", "spans", "annotations", "predictions")
# In these, names are written in a form that no model finds, but that any mail program or editor shows.
_ENCODED = re.compile(
    r"\A\s*\{\\rtf|^Content-Transfer-Encoding: *(?:base64|quoted-printable)(?:\r?\n[^\r\n]+){0,30}\r?\n\r?\n\S",
    re.IGNORECASE | re.MULTILINE,
)
_JSON_ADVICE = (
    "Save the file as JSON Lines or as one list of objects, as pandas' orient='records' does. Name the key of their "
    "texts with --text_column_name, as in data.text for a nested one"
)
EMPTIED = object()  # among a record's other cells, stands for one that is not copied
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f]")


class Record(NamedTuple):
    """One text of a file, with what is written around it."""

    text: str
    others: dict[str, Any]  # a table's other cells, by their columns' names
    original: Any = None  # what the writer needs of the record
    edit: Callable[[Any], Any] = lambda cell: cell  # the writer passes each of the other cells through it


class Rewriter(ABC):
    """One file, whose records can be read any number of times."""

    suffix = ".txt"  # of the file that it writes

    def __init__(self, file: TextFile, reader: TextReader) -> None:
        self.file, self.reader = file, reader

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Stream the file's records, or raise an `InputError` that names it."""

    @abstractmethod
    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        """Write the file again, from all its records with their new texts."""


class _SilentReader(TextReader):
    """A reader whose faults name their line, and do not quote it."""

    def report_fault(self, line: int, error: BadRow) -> None:
        raise InputError(f"{self.name}, {self.unit} {line} is faulty ({error.kind}). {error.fix}.")

    def no_column_error(self, line: int, names: list[str]) -> InputError:
        return InputError(
            f"{self.name}, {self.unit} {line}: found no column {quoted(self.wanted)}. Name the column of texts with "
            "--text_column_name, or pass --format document to mask the whole file as plain text."
        )


def open_rewriter(path: Path, options: ReadOptions, documents: DocumentReader) -> Rewriter:
    """Return the rewriter for a file, by --format or by its suffix. Refuse a file of any other kind."""
    name = printable(str(path))

    def warn_of_guess(_: str) -> None:  # the usual warning quotes a word
        log.warning(f"{name} is not UTF-8, so its encoding was guessed. If that is wrong, pass --encoding.")

    file = TextFile(path, options.encoding, warn_of_guess)
    reader = _SilentReader(name, options, TextColumn(ranked=False), set())
    if is_unread_document(path):
        raise InputError(f"{name} {UNREAD_DOCUMENT}")
    if is_document(path):
        return _Document(file, reader, documents)
    suffix = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).suffix.lower()
    match options.format or (_FORMAT_OF_SUFFIX.get(suffix) if _SUFFIX.fullmatch(suffix) else "document"):
        case "document" | "lines":
            return _PlainText(file, reader)
        case "jsonl":
            return _Json(file, reader, ".json" if suffix == ".json" else ".jsonl")
        case "xlsx":
            return _Workbook(file, reader)
        case "parquet":
            return _Parquet(file, reader)
        case "csv" | "tsv" as table:
            return _SeparatedText(file, reader, f".{table}")
    raise InputError(f"{name} is not named as a document or a table. If it is plain text, pass --format document.")


def _as_text(target: IO[bytes], encoding: str = "utf-8") -> io.TextIOWrapper:
    """Wrap a file for writing text with its line ends as they are. JSON may hold a lone surrogate."""
    return io.TextIOWrapper(target, encoding, "backslashreplace", newline="")


def _repeats_text(column: str, cell: Any) -> bool:
    """Tell whether a cell is a list of the text's words or entities, also one that is printed as a string."""
    is_list = isinstance(cell, list | dict) or (isinstance(cell, str) and cell.lstrip().startswith(("[", "{")))
    return is_list and key(column) in _REPEATS_TEXT


def _without_repeats(cells: dict[str, Any]) -> dict[str, Any]:
    """Return a row's cells with `EMPTIED` for each list of the text's words or entities."""
    return {column: EMPTIED if _repeats_text(column, cell) else cell for column, cell in cells.items()}


class _PlainText(Rewriter):
    """A text file: one document, or under --format lines one in each line."""

    def records(self) -> Iterator[Record]:
        name, file = self.reader.name, self.file
        if not file.stated_encoding and file.is_binary:
            raise InputError(f"{name} is not text: it is encrypted, damaged, or not what its name says.")
        if is_json(file) and "\\" in file.start:
            raise InputError(f"{name} is JSON, whose escapes would hide names. Name it .jsonl, and drop any --format.")
        self._refuse_encoded(file.start)
        for text in file.lines_with_ends() if self.reader.options.format == "lines" else [file.whole()]:
            self._refuse_encoded(text)
            yield Record(text, {})

    def _refuse_encoded(self, text: str) -> None:
        if _ENCODED.search(text):
            raise InputError(
                f"{self.reader.name} holds RTF or an encoded mail, whose names would not be found. Save a mail as a "
                "file of its own, named .eml, and RTF as plain text."
            )

    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        with _as_text(target) as file:
            file.writelines(record.text for record in records)


class _Document(_PlainText):
    """A mail, a page, a Word file or a PDF, of which only the plain text is written."""

    def __init__(self, file: TextFile, reader: TextReader, documents: DocumentReader) -> None:
        super().__init__(file, reader)
        self._documents = documents

    def records(self) -> Iterator[Record]:
        self._refuse_encoded(text := self._documents.read(self.file.path))
        yield Record(text, {})


class _Json(Rewriter):
    """JSON Lines, or one JSON list of records."""

    def __init__(self, file: TextFile, reader: TextReader, suffix: str) -> None:
        super().__init__(file, reader)
        self.suffix = suffix

    def records(self) -> Iterator[Record]:
        # Unwrapping would drop whatever stands beside the records.
        for line, value in read_values(self.file, self.reader.report_fault, unwrap=False):
            (holder, name), others = self._find_text(value, line), dict[str, Any]()
            for fields in (value, holder):
                for column, cell in fields.items():
                    if cell is not holder and not (fields is holder and column == name):
                        others.setdefault(column, EMPTIED if _repeats_text(column, cell) else cell)
                        fields[column] = None if _repeats_text(column, cell) else cell
            yield Record(holder[name] or "", others, (value, holder, name))

    def _find_text(self, value: Any, line: int) -> tuple[dict[str, Any], str]:
        """Return the object that holds a record's text, which may be one inside the record, and the text's key."""
        outer, _, inner = self.reader.wanted.partition(".")
        with suppress(InputError):  # its advice is for tables
            if isinstance(value, dict):
                is_nested = isinstance(value.get(outer), dict) and inner in value[outer]
                holder, name = (value[outer], inner) if is_nested else (value, self.reader.text_key(value, line))
                if isinstance(holder[name], str | None):
                    return holder, name
        raise InputError(f"{self.reader.name}, line {line} is not an object with one text. {_JSON_ADVICE}.")

    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        is_list = self.suffix == ".json" and self.file.start.lstrip().startswith("[")
        with _as_text(target) as file:
            file.write("[" * is_list)
            for number, (text, _, (value, holder, name), edit) in enumerate(records):
                for fields in (value,) if holder is value else (value, holder):
                    others = (column for column in fields if not (fields is holder and column == name))
                    fields.update({column: edit(fields[column]) for column in others if fields[column] is not holder})
                holder[name] = holder[name] and text  # a null stays one
                file.write(f"{',' * bool(number)}\n{json_line(value)}" if is_list else f"{json_line(value)}\n")
            file.write("\n]\n" * is_list)


class _SeparatedText(Rewriter):
    """A CSV or TSV file. It keeps its separator and its line ends, and loses the titles above its header."""

    def __init__(self, file: TextFile, reader: TextReader, suffix: str) -> None:
        super().__init__(file, reader)
        self.suffix = suffix

    def records(self) -> Iterator[Record]:
        if is_workbook(self.file) != (self.suffix == ".xlsx"):
            raise InputError(f"{self.reader.name} is not the kind of table that its name or --format says. Rename it.")
        _, header_line, header, column, rows = self.reader.open_table(self.file)
        if self._may_be_data(header):
            rows, header = chain([(header_line, header)], rows), [""] * len(header)
        names = distinct_names(header)
        for line, cells in rows:
            others = _without_repeats({names[at]: cell for at, cell in enumerate(cells) if at != column})
            cells = [*cells, *[""] * (len(names) - len(cells))]
            kept = ["" if _repeats_text(name, cell) else cell for name, cell in zip(names, cells, strict=True)]
            yield Record(cells[column], others, (line, kept))

    def _may_be_data(self, header: list[str]) -> bool:
        """Tell whether the column was chosen by its number, so that the first row must be masked as any other is."""
        return (asked := self.reader.options.text_column_name or "").isdigit() and asked not in header

    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        table, _, header, column, _ = self.reader.open_table(self.file)
        separator = table.separator if table.separator and table.separator in SEPARATORS else ","
        ending = "\r\n" if next(self.file.lines_with_ends()).endswith("\r\n") else "\n"
        # Excel takes a file without a BOM for its own code page.
        is_plain_utf8 = self.file.encoding in ("utf-8", "ascii") and not self.file.magic.startswith(b"\xef\xbb\xbf")
        with _as_text(target, "utf-8" if is_plain_utf8 else "utf-8-sig") as file:

            def write_row(cells: list[str]) -> None:
                line = io.StringIO()
                if table.is_quoted:
                    csv.writer(line, delimiter=separator).writerow(cells)  # under CRLF it quotes both kinds of break
                file.write((line.getvalue()[:-2] if table.is_quoted else separator.join(cells)) + ending)

            if not self._may_be_data(header):
                write_row(header)
            for text, _, (_, cells), edit in records:
                write_row([text if at == column else edit(cell) for at, cell in enumerate(cells)])


class _Workbook(_SeparatedText):
    """A workbook with one sheet. Its values are written to a new one, without formulas, comments or styles."""

    def __init__(self, file: TextFile, reader: TextReader) -> None:
        super().__init__(file, reader, ".xlsx")

    def records(self) -> Iterator[Record]:
        if is_workbook(self.file):
            with open_workbook(self.file) as book:
                hidden = any(sheet.sheet_state != "visible" for sheet in book.worksheets)
            if hidden or sum(bool(sheet.head) for sheet in list_sheets(self.file)) > 1:
                raise InputError(
                    f"{self.reader.name} has several sheets, or a hidden one, and only one would be masked. "
                    "Save each as a file of its own."
                )
        return super().records()

    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        from openpyxl import Workbook

        table, _, header, column, _ = self.reader.open_table(self.file)
        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        if not self._may_be_data(header):
            sheet.append([self._as_cell(sheet, name) for name in header])
        originals = self._values(table.sheet)
        for text, _, (line, cells), edit in records:
            values = next(row for number, row in originals if number == line)
            # The records have each cell as text, but a number or a date must stay one, unless it is masked.
            edited = list(map(edit, cells))
            kept = [
                new if isinstance(value, str) or new != cell else value
                for cell, new, value in zip(cells, edited, values, strict=False)
            ]
            kept += edited[len(kept) :]
            sheet.append([self._as_cell(sheet, text if at == column else it) for at, it in enumerate(kept)])
        book.save(target)

    def _values(self, sheet: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Yield the number and the values of each row of a sheet."""
        with open_workbook(self.file) as book:
            book[sheet].reset_dimensions()
            yield from enumerate(book[sheet].iter_rows(values_only=True), start=1)

    def _as_cell(self, sheet: Any, value: Any) -> Any:
        """Make a cell in which a text stays text, also if it starts as a formula does."""
        from openpyxl.cell import WriteOnlyCell

        if not isinstance(value, str):
            return value
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        if len(text) > MAX_CELL_CHARACTERS:
            raise InputError(f"A masked text of {self.reader.name} is too long for a workbook's cell. Save it as .csv.")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"
        return cell if text else None


class _Parquet(Rewriter):
    """A Parquet file. Its other columns keep their types."""

    suffix = ".parquet"

    def records(self) -> Iterator[Record]:
        if not self.file.magic.startswith(b"PAR1"):
            raise InputError(f"{self.reader.name} is not Parquet, or is encrypted. Save it again.")
        for number, (text, fields, _) in enumerate(self.reader.read(self.file, "parquet")):
            if not number:
                self._text_column()  # the reader also takes words, and a text inside a struct
            yield Record(text, _without_repeats(fields))

    def write(self, target: IO[bytes], records: Iterable[Record]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        column, records = self._text_column(), iter(records)
        with pq.ParquetFile(self.file.path) as source:
            # Words, entities and masked numbers give way to nulls, which their fields may not allow.
            fields = [it.with_nullable(it.nullable or it.name != column) for it in source.schema_arrow]
            with pq.ParquetWriter(target, schema := pa.schema(fields, _about_columns(source.schema_arrow))) as writer:
                for batch in source.iter_batches(ROWS_AT_ONCE):
                    rows = list(islice(records, len(batch)))
                    arrays = [
                        pa.array(
                            [old and row.text for old, row in zip(cells.to_pylist(), rows, strict=True)], cells.type
                        )
                        if name == column
                        else _without_unused_categories(self._edit_column(name, cells, rows))
                        for name, cells in zip(schema.names, batch.columns, strict=True)
                    ]
                    writer.write_batch(pa.record_batch(arrays, schema=schema))

    def _edit_column(self, name: str, cells: Any, rows: list[Record]) -> Any:
        """Return another column with its cells edited. Where its type cannot hold a placeholder, a cell is null."""
        import pyarrow as pa

        as_read = [row.others.get(name) for row in rows]
        changed = [cell is EMPTIED or row.edit(cell) != cell for cell, row in zip(as_read, rows, strict=True)]
        if not any(changed):
            return cells
        if "string" in str(cells.type):
            olds = zip(cells.to_pylist(), as_read, rows, strict=True)
            with suppress(pa.ArrowException):
                return pa.array([None if cell is EMPTIED else row.edit(old) for old, cell, row in olds], cells.type)
        return cells.take(pa.array([None if is_changed else at for at, is_changed in enumerate(changed)], pa.int64()))

    def _text_column(self) -> str:
        """Return the name of the column of texts."""
        import pyarrow.parquet as pq

        self.reader.unit = "row"
        return self.reader.text_key(dict.fromkeys(pq.read_schema(self.file.path).names, ""), 1)


def _about_columns(schema: Any) -> dict[bytes, bytes]:
    """Return only the metadata that describes a Parquet file's columns, since the rest may hold names."""
    kept = {name: value for name, value in (schema.metadata or {}).items() if name == b"huggingface"}
    if about := schema.pandas_metadata:
        kept[b"pandas"] = json_line(about | {"attributes": {}}).encode()  # a DataFrame's `attrs`
    return kept


def _without_unused_categories(cells: Any) -> Any:
    """Drop the categories that no cell of an Arrow column has, such as the names in rows that were filtered out."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not pa.types.is_dictionary(cells.type):
        return cells
    used = cells.indices.unique().drop_null().sort()
    indices = pc.index_in(cells.indices, used).cast(cells.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, cells.dictionary.take(used), ordered=cells.type.ordered)
