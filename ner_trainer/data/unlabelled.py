"""Stream unlabelled texts, or pairs of them, with their other fields.

They come from standard input, a file, a folder, a glob or memory, as plain text, a document, a table, JSON or Parquet.
"""

# os.path answers "no" for a text in place of a name, which is too long for pathlib.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import csv
import glob
import io
import os
import re
import reprlib
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ner_trainer.config import PathLike
from ner_trainer.console import counted, log, silenced
from ner_trainer.data.columns import TEXT_NAMES, columns_named, distinct_names, find_column, key
from ner_trainer.data.discovery import find_texts, is_unread_document, paths_in
from ner_trainer.data.documents import DocumentReader, is_document
from ner_trainer.data.files import (
    ARROW_MAGIC,
    Base64,
    JsonValue,
    Row,
    StandardInput,
    TextFile,
    as_json,
    is_json,
    read_values,
)
from ner_trainer.data.formats.tables import ROWS_AT_ONCE, count_rows, read_arrow_file
from ner_trainer.data.layout import MAX_TITLE_ROWS, ColumnFinder, find_header, list_cells, open_table
from ner_trainer.data.pairs import NO_SCORES, UnlabelledPairReader
from ner_trainer.data.records import BadRow, Findings, Pair, ReadOptions, escape_surrogates, printable, quoted
from ner_trainer.data.rows import below_header
from ner_trainer.data.sheets import SEPARATORS, Table, is_workbook
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError
from ner_trainer.storage import scratch_folder

# A file, a folder or a glob; a Dataset or a DataFrame; or a list of texts, of dicts or of `Path` objects.
Unlabelled: TypeAlias = PathLike | Iterable[Any]

_TABLES = ("csv", "tsv", "xlsx")
_READ_TWICE = (*_TABLES, "parquet")  # a separator and quoting are found in a first pass, and Parquet starts at its end
FORMATS = ("lines", "document", "jsonl", *_READ_TWICE)

_FOR_DOCUMENTS = (None, "lines", "document")  # under any other format, a file is a table whatever its name

UNREAD_DOCUMENT = "is a kind of document that cannot be read. Save it as .txt, .md, .eml, .html, .docx or .pdf."

_SNIFFED_CHARACTERS = 100_000  # of a file that may be a table. `csv` allows that many in a cell
_IN_MEMORY = "the data"  # its name in messages
_ALL_LEFT_OUT = "Every record is faulty, so no text is left. Fix the faults above, or check --text_column_name."
_SPLIT_FIELDS = ("file", "line", "id")  # those that are kept of a record in a run's split
_TAG = re.compile(r"O|[BIESLU]-\S+")


class Text(NamedTuple):
    """One text, with the other fields of its record and its line."""

    text: str
    fields: dict[str, Any]
    line: int


class TextColumn(NamedTuple):
    """How the column of texts is found, where no option names it."""

    names: tuple[str, ...] = TEXT_NAMES
    ranked: bool = True  # whether the first name wins among several, which otherwise are refused


class Texts(NamedTuple):
    """A stream of texts."""

    items: Iterator[Text]
    lines: int | None = None  # in all, where that is known in advance


class TextTable(NamedTuple):
    """A CSV or TSV file or a sheet, with its column of texts."""

    table: Table
    header_line: int
    header: list[str]
    column: int
    rows: Iterator[Row]  # those below the header, less the blank ones and those that are too wide


class TextReader:
    """Reads the texts of one file, or of data in memory.

    Its `name` is added to `faulty_files` when a record is left out. `siblings` are the files of its folder or glob.
    """

    def __init__(
        self,
        name: str,
        options: ReadOptions,
        column: TextColumn | None,
        faulty_files: set[str],
        unit: str = "line",
        siblings: list[Path] | None = None,
    ) -> None:
        self.name, self.options, self.unit = name, options, unit
        self.faulty_files, self.siblings = faulty_files, siblings
        # Elsewhere than in SageMaker's manifests, "source" may say where a text came from.
        self.column = column or (TextColumn((*TEXT_NAMES, "source")) if name.endswith(".manifest") else TextColumn())
        self.wanted = options.text_column_name or next(iter(self.column.names), "")

    def takes_as_document(self, path: Path) -> bool:
        """Tell whether `read_document` reads or refuses this file. With --format, a .rtf or the like is plain text."""
        if is_unread_document(path):
            return not self.options.format
        return is_document(path) and self.options.format in _FOR_DOCUMENTS

    def read_document(self, path: Path, documents: DocumentReader) -> Iterator[Text]:
        """Yield a document's text, or its lines under --format lines. An unreadable one is a faulty record."""
        try:
            if is_unread_document(path):
                raise InputError(f"{self.name} {UNREAD_DOCUMENT}")
            text = documents.read(path)
        except InputError as error:
            if self.options.on_bad_rows == "error":
                advice = " To leave out the documents that cannot be read, pass --on_bad_rows skip."
                raise InputError(f"{error}{advice if self.siblings else ''}") from None
            log.warning(f"{error} It is left out.")
            self.faulty_files.add(self.name)
            return
        lines = (line.rstrip("\n") for line in io.StringIO(text, newline=None))
        for number, part in enumerate(lines if self.options.format == "lines" else [text], start=1):
            yield Text(part, {}, number)

    def detect_format(self, file: TextFile, plain: str = "lines") -> str:
        """Return the stated format, or else the one that the file's suffix or start shows, or else `plain`."""
        if self.options.format:
            return self.options.format
        is_piped = isinstance(file, StandardInput)
        if not is_piped and file.magic.startswith(ARROW_MAGIC):
            return "parquet"
        suffixes = [suffix[1:].lower() for suffix in file.path.suffixes if suffix != ".gz"]
        if suffixes and suffixes[-1] in _READ_TWICE:
            return suffixes[-1]
        if not is_piped and is_workbook(file):
            return "xlsx"
        if is_json(file):
            return "jsonl"
        is_table = any(self._starts_table(file.start[:_SNIFFED_CHARACTERS], separator) for separator in SEPARATORS)
        if is_table and is_piped:
            raise InputError("Standard input starts as a table does. Pass --format csv, or else --format lines.")
        return "csv" if is_table else plain

    def _starts_table(self, start: str, separator: str) -> bool:
        """Tell whether a text starts with a header that names the column of texts, and rows as wide as that."""
        header, *rows = [*filter(None, csv.reader(start.replace("\0", "").split("\n"), delimiter=separator))] or [[]]
        is_prose = any(name.startswith(" ") for name in header)  # which has a space after its commas
        is_even = 2 * sum(len(cells) == len(header) > 1 for cells in rows) > len(rows)
        return is_even and not is_prose and self._text_column(header) is not None

    def read(self, file: TextFile, file_format: str) -> Iterator[Text]:
        """Stream the texts of a file in this format."""
        if file_format in _TABLES:
            return self._read_table(file)
        if file_format == "jsonl":
            return self.read_records(read_values(file, self.report_fault))
        if file_format == "parquet":
            self.unit = "row"
            rows = read_arrow_file(self._as_source(file), lambda rows, *_: rows)
            return self.read_records((number, as_json(row)) for number, row in rows)
        if self.options.text_column_name:
            otherwise = ", or pass --format csv or --format jsonl" if self.options.takes_format else ""
            raise InputError(
                f"{self.name} is read as plain text, which has no columns. Drop --text_column_name{otherwise}."
            )
        if not self.options.format:
            self._refuse_tags(file)
        texts = [file.whole()] if file_format == "document" else file.lines()
        return (Text(text, {}, line) for line, text in enumerate(texts, start=1))

    def read_records(self, values: Iterable[JsonValue], *, in_memory: bool = False) -> Iterator[Text]:
        """Yield the text and the other fields of each object. In memory, a plain string is a text too."""
        text_key = None
        outer, _, inner = self.wanted.partition(".")
        for line, record in values:
            if in_memory and isinstance(record, str | None):
                yield Text(record or "", {}, line)
                continue
            if not isinstance(record, dict):
                wanted = "a string" if in_memory else "a JSON object"
                self.report_fault(line, BadRow("invalid records", f"{reprlib.repr(record)} is not {wanted}"))
                continue
            if isinstance(within := record.get(outer), dict) and inner in within:  # as in translation.en
                record[f"{outer}.{inner}"] = within[inner]
            text_key = self.text_key(record, line) if text_key is None else text_key
            text = record.pop(text_key, False)
            if is_split := text_key in ("text", "tokens") and list(record)[:3] == ["source_row", "file", "line"]:
                # Its labels would be confused with the predictions. Only some of its records may have a text.
                text = text or record.get("text") or record.get("tokens")
                record = {name: record[name] for name in _SPLIT_FIELDS if name in record}
            if (is_split or text_key == "tokens") and _are_words(text):
                yield Text(" ".join(text), record, line)
            elif isinstance(text, Base64):
                cause = f"{quoted(text_key)} holds bytes, not text"
                self.report_fault(line, BadRow("bytes in place of text", cause, "Decode that column"))
            elif isinstance(text, str | None):
                yield Text(text or "", record, line)
            else:
                cause = f"this record has no string under {quoted(text_key)}"
                self.report_fault(line, BadRow("invalid records", cause))

    def text_key(self, record: dict[str, Any], line: int) -> str:
        """Return the key of a record's text, or "tokens" where it has only words, as in a run's splits."""
        names, asked = list(record), self.options.text_column_name
        column = 0 if self.unit == "row" and len(names) == 1 and not asked else self._text_column(names)
        has_text = column is not None and isinstance(record[names[column]], str)
        if not (has_text or asked) and _are_words(record.get("tokens")):
            return "tokens"
        if column is None:
            raise self.no_column_error(line, names)
        return names[column]

    def _refuse_tags(self, file: TextFile) -> None:
        """Refuse a file that looks like CoNLL, whose tags would be taken for text."""
        lines = [line.split(maxsplit=12) for line in file.start.split("\n", 200)[:200] if line.strip()[:1] not in "#"]
        tagged = [cells for cells in lines if len(cells) < 12 and any(map(_TAG.fullmatch, cells[1:]))]
        if len(tagged) > 0.9 * len(lines) and any("O" in cells for cells in tagged):
            raise InputError(
                f"{self.name} seems to have a word and its tag a line, and the tags would be taken for text. To score "
                "a model on it, run `ner-trainer evaluate`. To read its sentences, run `ner-trainer convert FILE "
                "sentences.jsonl`, and pass that."
                + " To read it as it is, pass --format lines or --format document."
                * self.options.takes_format
            )

    def _read_table(self, file: TextFile) -> Iterator[Text]:
        """Yield the text and the other cells of each row of a CSV or TSV file or a workbook."""
        _, _, header, column, rows = self.open_table(file)
        names = distinct_names(header)
        for line, cells in rows:
            fields = dict(zip_longest(names, cells, fillvalue=""))
            yield Text(fields.pop(names[column]), fields, line)

    def open_table(self, file: TextFile) -> TextTable:
        """Find the header and the column of texts in a CSV or TSV file or a workbook, and stream the rows below."""

        def explain(head: list[Row], _: Source) -> InputError:
            if not is_workbook(file):
                self._refuse_tags(file)
            return self.no_column_error(*next(iter(head), (1, [])))

        finder = ColumnFinder(self._find_header, self._find_layout, explain, content="texts")
        table, (header_line, header, column) = open_table(source := self._as_source(file), finder)
        rows = below_header(table.rows(), header, header_line, source)
        return TextTable(table, header_line, header, column, self._fitting_rows(rows, len(header), table.separator))

    def _fitting_rows(self, rows: Iterable[Row], width: int, separator: str | None) -> Iterator[Row]:
        """Yield the rows that are not blank, and report those with more cells than the header."""
        for line, cells in rows:
            if cells and width == 1:  # nothing is divided, so a separator is part of the text
                cells = [(separator or ",").join(cells)]
            if len(cells) > width:
                cause = f"{counted(len(cells), 'cell')} under {width} columns in {quoted(' '.join(cells))}"
                fix = "Name every column in the header" if separator is None else "Put the text in double quotes"
                self.report_fault(line, BadRow("rows with too many cells", cause, fix))
            elif cells:
                yield line, cells

    def _find_header(self, head: list[Row], source: Source) -> Row:
        """Find the row that names the column of texts: the first row, or else the first that has several cells."""
        rows = [row for row in head[:MAX_TITLE_ROWS] if len(row[1]) > 1 or row is head[0]]
        return find_header(rows, lambda row: self._text_column(row[1]) is not None, lambda cells: len(cells) > 1)

    def _find_layout(self, head: list[Row], source: Source) -> tuple[int, list[str], int] | None:
        """Return the header's line, its names and the column of texts, or None if there is no such column."""
        line, header = self._find_header(head, source)
        column = self._text_column(header)
        return None if column is None else (line, header, column)

    def _as_source(self, file: TextFile) -> Source:
        """Wrap the file for the code that also opens labelled tables."""
        source = Source(self.name, self.options, Findings())
        source.name, source.file = self.name, file
        return source

    def _text_column(self, names: list[str]) -> int | None:
        """Return the column of texts among these names, or None."""
        asked = self.options.text_column_name
        found = [] if asked else columns_named(names, tuple(map(key, self.column.names)))
        if len(found) > 1 and not self.column.ranked:
            raise InputError(
                f"{self.name}: columns {' and '.join(quoted(names[at]) for at in found)} may each hold the text. "
                "Choose one with --text_column_name."
            )
        column = find_column(asked, names) if asked else next(iter(found), None)
        return column if column is not None and column < len(names) else None

    def no_column_error(self, line: int, names: list[str]) -> InputError:
        """Build the error for a header or a record that has no column of texts."""
        cause = f"found no column {quoted(self.wanted)}" if self.wanted else "nothing tells the column of texts"
        may_be_lines = self.unit == "line" and self.options.takes_format
        otherwise = ", or pass --format lines if each line is a text" if may_be_lines else ""
        if self.siblings and len(self.siblings) > 1:  # a format would hold for them all
            otherwise = f", or leave the file out with a glob such as {_glob_without(self.name, self.siblings)}"
        return InputError(
            f"{self.name}, {self.unit} {line}: {cause} among {list_cells(names) or 'no columns'}. "
            f"Name it with --text_column_name{otherwise}."
        )

    def report_fault(self, line: int, error: BadRow) -> None:
        """Raise for a faulty record, or warn that it is left out under --on_bad_rows skip."""
        message = f"{self.name}, {self.unit} {line}: {error.cause}."
        if self.options.on_bad_rows == "error":
            raise InputError(f"{message} {error.fix}, or pass --on_bad_rows skip.")
        log.warning(f"{message} It is left out.")
        self.faulty_files.add(self.name)


def _are_words(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(word, str) for word in cell)


def _glob_without(name: str, paths: list[Path]) -> str:
    """Suggest a glob, quoted for a shell, that matches files of another suffix than the one named."""
    others = [path for path in paths if path.suffix not in ("", Path(name).suffix)]
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    depth = "**" if any(path.parent != folder for path in others) else ""
    suffix = others[0].suffix if others else ".txt"
    return printable(shlex.quote(str(Path(glob.escape(str(folder)), depth, f"*{suffix}"))))


@contextmanager
def open_texts(data: Unlabelled | None, options: ReadOptions, column: TextColumn | None = None) -> Iterator[Texts]:
    """Open `data`, or standard input if it is None, as a stream of texts.

    The first text is read at once, so that a wrong file is refused early. In a folder or glob, each text has the field
    `file`, and a file of plain text is one text unless a format is stated. A document always is.
    """
    check_format(options.format)
    faulty_files: set[str] = set()
    reader = partial(TextReader, options=options, column=column, faulty_files=faulty_files)
    with ExitStack() as stack:
        documents = stack.enter_context(DocumentReader(options.encoding))
        if data is None and options.format in _READ_TWICE:
            saved = Path(stack.enter_context(_saved_standard_input()))
            texts = _read_file(TextFile(saved, options.encoding), reader("standard input"))
        elif data is None:
            piped = StandardInput(options.encoding, keep_cr=options.format == "document")
            piped_reader = reader("standard input")
            texts = Texts(piped_reader.read(piped, piped_reader.detect_format(piped)))
        elif isinstance(data, list | tuple) and paths_in(data) and not all(isinstance(it, str) for it in data):
            listed = (list_text_files(path, documents=options.format in _FOR_DOCUMENTS) or [path] for path in data)
            files = [Path(file).expanduser() for file in chain.from_iterable(listed)]
            texts = Texts(_read_files(files, options, reader, documents))
        elif not isinstance(data, str | os.PathLike):
            items = reader(_IN_MEMORY, unit="row").read_records(_rows_in_memory(data), in_memory=True)
            texts = Texts(items, len(data) if isinstance(data, Sized) else None)
        elif files := list_text_files(data, documents=options.format in _FOR_DOCUMENTS):
            texts = Texts(_read_files(files, options, reader, documents))
        elif reader(str(data)).takes_as_document(Path(data)):
            texts = Texts(reader(str(data)).read_document(Path(data).expanduser(), documents))
        else:
            texts = _read_file(TextFile(Path(data).expanduser(), options.encoding), reader(str(data)))
        if not (first := list(islice(texts.items, 1))) and faulty_files:
            raise InputError(_ALL_LEFT_OUT)
        yield texts._replace(items=chain(first, texts.items))


def check_format(name: str | None) -> None:
    """Refuse a --format that is not one of texts."""
    if name not in (None, *FORMATS):
        raise InputError(f"--format cannot be {name!r} for texts. It takes one of {', '.join(FORMATS)}.")


def _read_file(file: TextFile, reader: TextReader) -> Texts:
    """Stream one file's texts, and count its lines or rows where that can be done."""
    items = reader.read(file, file_format := reader.detect_format(file))
    if file_format == "parquet":
        first = list(islice(items, 1))  # which refuses what cannot be counted
        return Texts(chain(first, items), count_rows(file))
    return Texts(items, None if file_format == "document" or is_workbook(file) else sum(1 for _ in file.lines()))


def _read_files(
    paths: list[Path], options: ReadOptions, reader: Callable[..., TextReader], documents: DocumentReader
) -> Iterator[Text]:
    """Yield the texts of several files, each with the field `file`."""

    def texts_of(path: Path) -> Iterator[Text]:
        file, its_reader = TextFile(path, options.encoding), reader(printable(str(path)), siblings=paths)
        if its_reader.takes_as_document(path):
            return its_reader.read_document(path, documents)
        return its_reader.read(file, its_reader.detect_format(file, "document"))

    with silenced():  # a wrong file is refused before any work is done
        for path in paths:
            next(texts_of(path), None)
    for path in paths:
        yield from (text._replace(fields=_with_file(path, text.fields)) for text in texts_of(path))


def read_text_pairs(data: Unlabelled | None, options: ReadOptions) -> Iterator[tuple[Pair, dict[str, Any]]]:
    """Yield each pair of texts with its other fields, and without a score.

    A fault raises before the next pair is given, so that results stay in step with rows. In a list, an item is a pair
    of strings, a single one, or a dict.
    """
    options, findings = replace(options, label_column_name=NO_SCORES, role="predicted"), Findings()
    first: Pair | None = None
    for pair, fields in _read_pairs(data, options, findings):
        if findings.must_refuse(options.on_bad_rows):
            break
        if (pair.sentence2 is None) != ((first := first or pair).sentence2 is None):
            raise InputError(f"Of {first.file} and {pair.file}, one has pairs and one single texts. Name one of them.")
        yield pair, fields
    findings.raise_or_log(options.on_bad_rows)
    if first is None and findings.count("fault"):
        raise InputError(_ALL_LEFT_OUT)


def _read_pairs(
    data: Unlabelled | None, options: ReadOptions, findings: Findings
) -> Iterator[tuple[Pair, dict[str, Any]]]:
    """Yield the pairs of standard input, data in memory, a folder, a glob or a file. Faults go to `findings`."""
    if data is None:
        with _saved_standard_input() as saved:
            source = Source(saved, options, findings)
            source.name = "standard input"
            yield from UnlabelledPairReader().read_file(source)
    elif not isinstance(data, str | os.PathLike):
        source = Source(_IN_MEMORY, options, findings)
        source.unit = "row"
        yield from UnlabelledPairReader().read_values(
            source.read_each(_rows_in_memory(data), _pair_as_record), {}, source
        )
    elif files := list_text_files(data, documents=False):
        for path in files:
            rows = UnlabelledPairReader().read_file(Source(str(path), options, findings))
            yield from ((pair, _with_file(path, fields)) for pair, fields in rows)
    else:
        yield from UnlabelledPairReader().read_file(Source(os.path.expanduser(data), options, findings))


def _pair_as_record(item: Any, row: int) -> list[JsonValue]:
    """Turn an item of a list, which is a dict, two texts or one, into a record with named columns."""
    match item:
        case dict():
            return [(row, item)]
        case [first, second]:
            return [(row, {"sentence1": first, "sentence2": second})]
        case str() | None:
            return [(row, {"text": item})]
    raise BadRow("invalid records", f"{reprlib.repr(item)} is neither a text nor a pair of texts")


@contextmanager
def _saved_standard_input() -> Iterator[str]:
    """Copy standard input to a temporary file, which can be read twice, and yield its path."""
    with scratch_folder() as folder:
        with (folder / "input").open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        yield copy.name


def require_file(path: PathLike, fix: str = "Check the path") -> None:
    """Refuse a path that is neither a file, a folder, nor a glob that matches. `fix` is the advice to give."""
    name = os.path.expanduser(path)
    if os.path.isfile(name) or os.path.isdir(name):
        return
    if os.path.exists(name):
        raise InputError(f"{path} is a pipe or a device. Save its text to a file, and name that.")
    with suppress(ValueError):  # a text with a NUL
        if any(glob.iglob(name, recursive=True)):
            return
    raise InputError(f"There is no file {quoted(str(path), 200)}. {fix}.")


def list_text_files(path: PathLike, *, documents: bool = True) -> list[Path]:
    """List the files of texts in a folder or a glob. For the path of one file, return an empty list."""
    require_file(path)
    if os.path.isfile(os.path.expanduser(path)):
        return []
    files = find_texts(path, findings := Findings(), documents=documents)
    findings.raise_or_log("error")
    return files


def _with_file(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the field `file` to a record's fields. One of its own is kept as `input_file`."""
    name = "file"
    while name in fields:
        name = f"input_{name}"
    return {"file": escape_surrogates(str(path))} | {
        name if key == "file" else key: value for key, value in fields.items()
    }


def _rows_in_memory(data: Any) -> Iterator[JsonValue]:
    """Number the rows of a DataFrame or a data set, or the items of any other iterable, as JSON values."""
    if hasattr(data, "itertuples"):
        names = distinct_names(list(map(str, data.columns)))
        data = (dict(zip(names, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    elif isinstance(data, Mapping | bytes) or hasattr(data, "columns") or not isinstance(data, Iterable):
        raise InputError(
            f"No texts can be read from the type {type(data).__name__}. Pass a path, a list of strings, a DataFrame "
            "of pandas, or one split as a datasets.Dataset."
        )
    elif hasattr(data, "with_format"):  # in Arrow, nothing is decoded or made a tensor
        data = (row for batch in data.with_format("arrow").iter(ROWS_AT_ONCE) for row in batch.to_pylist())
    return enumerate(map(as_json, data), start=1)
