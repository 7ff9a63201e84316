"""The one way to open a table: rows of cells from CSV with any separator, or from a workbook. It knows no task."""

import csv
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, dropwhile, islice, tee
from typing import Any

import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.data.io.text import LONGEST_LINE, TextFile
from ner_trainer.errors import InputError, first_line

Row = tuple[int, list[Any]]  # the line, and the cells up to the last that is filled: a blank row has none

SEPARATORS = "\t,;|"
HEAD_ROWS = 2000
MOST_LINES_IN_A_CELL = 10_000
_QUOTED = r'(?:[^"]++|"")*+'


@dataclass(frozen=True)
class Table:
    rows: Callable[[], Iterator[Row]]
    separator: str | None = None
    quoted: bool = False
    sheet: str = ""

    @cached_property
    def head(self) -> list[Row]:
        """The rows from which the columns are told."""
        return list(islice(dropwhile(lambda row: not row[1], self.rows()), HEAD_ROWS))


def open_tables(file: TextFile, separators: str = SEPARATORS, *, words: bool = False) -> list[Table]:
    """The tables that a file may be: a workbook's sheets, or its text cut at each separator, the likeliest first.

    `words` says that it may have a word a row, and so a quotation mark for a word.
    """
    if is_workbook(file):
        with _workbook(file) as book:
            names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return [Table(partial(_sheet_rows, file, name), sheet=name) for name in names]
    lines = file.start.split("\n", HEAD_ROWS)[:HEAD_ROWS]
    found = {separator: sum(separator in line for line in lines) for separator in separators}
    likeliest = sorted(filter(found.get, found), key=found.__getitem__, reverse=True)
    return [text_table(file, separator, words) for separator in likeliest]


def text_table(file: TextFile, separator: str, words: bool = False) -> Table:
    quoted = separator != "\t" or _quotes_its_cells(file)
    return Table(partial(_text_rows, file, separator, quoted, words), separator, quoted)


def is_workbook(file: TextFile) -> bool:
    if not file.magic.startswith(b"PK\x03\x04"):
        return False
    try:
        with zipfile.ZipFile(file.path) as archive:
            file.check_unpacked_size(sum(member.file_size for member in archive.infolist()))
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise InputError(f"{file.path} is a damaged workbook or zip archive. Save or fetch it again.") from None


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _quotes_its_cells(file: TextFile) -> bool:
    """Between tabs a quote is mostly a word. A spreadsheet's quotes enclose whole cells, and for a reason."""
    chunks = dropwhile(lambda chunk: '"' not in chunk, file.chunks())
    text = "".join(islice(chunks, 2))
    cell = regex.compile(r'(?<![^\t\n])"(?! )(?:[^"\t]++|"")++"(?![^\t\n])')
    stray = cell.sub("", text).strip("\n").split("\n")[1:-1] if len(text) > 2**20 else [cell.sub("", text)]
    if any('"' in line for line in stray):
        return False
    return '"\t"' in text or any(regex.search(r'[",\s]', found[1:-1]) for found in cell.findall(text))


def _text_rows(file: TextFile, separator: str, quoted: bool, words: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # a cell may hold a whole document
    lines: Iterator[tuple[int, str]] = enumerate(file.lines(), start=1)
    one_column = separator not in file.start  # then "" is an empty text, and no blank row
    while row := next(lines, None):
        number, line = row
        cells = line.split(separator)
        if line.startswith("```") and re.fullmatch(r"```\w*\s*", line):  # the fence around a pasted table
            continue
        if quoted and '"' in line:
            lines, below = tee(lines)
            parsed = _parse_row(line, (text for _, text in islice(below, MOST_LINES_IN_A_CELL)), separator)
            del below  # or it would keep every later line in memory
            taken = "".join(parsed).count("\n")
            if not (taken and words and _is_a_word(cells, parsed, separator)):
                cells = parsed
                deque(islice(lines, taken), maxlen=0)
        yield number, cells if one_column and line else trimmed(cells)


def _parse_row(line: str, below: Iterator[str], separator: str) -> list[str]:
    """People type spaces around their quotes, and those are passed over."""
    edge = f"[{separator}]"
    spaced = ' "' in line and bool(re.search(rf'(?:^|{edge}) +"', re.sub(r'"[^"]*"?', '"', line)))
    below = (regex.sub(rf'^({_QUOTED}") *(?:({edge})(?: +(?="))?|$)', r"\1\2", text) for text in below)
    rows = (text + "\n" for text in chain([line], below))
    try:
        return next(csv.reader(rows, delimiter=separator, skipinitialspace=spaced, strict=True))
    except csv.Error:  # written without quoting, at least in part: a stray quote stays text, and swallows no other row
        cells = regex.findall(rf' *"({_QUOTED})" *(?:{edge}|$)|([^{separator}]*)(?:{edge}|$)', line)
        return [inner.replace('""', '"') or plain for inner, plain in cells]


def _is_a_word(cells: list[str], parsed: list[str], separator: str) -> bool:
    """Whether a quote that is alone in its cell is a word, rather than the start of a cell of several lines."""
    return '"' in cells[:-1] or (cells[-1] == '"' and any(cell.endswith(separator) for cell in parsed if "\n" in cell))


@contextmanager
def _workbook(file: TextFile) -> Iterator[Any]:
    import openpyxl

    try:
        with file.path.open("rb") as stream:  # given a path, openpyxl would go by its extension
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and extensions, which are not read
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield book
    except Exception as error:  # zip, XML and openpyxl each raise their own kinds
        raise InputError(f"{file.path} is a damaged workbook: {first_line(error)}. Save it again.") from None


def _sheet_rows(file: TextFile, name: str) -> Iterator[Row]:
    with _workbook(file) as book:
        book[name].reset_dimensions()  # some programs record a wrong size
        for number, values in enumerate(book[name].iter_rows(values_only=True), start=1):
            yield number, trimmed([_as_typed(value) for value in values])


def _as_typed(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")
