"""The one way to open a table: rows of cells from CSV with any separator, or from a workbook. It knows no task."""

import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, dropwhile, islice
from typing import Any

import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.data.io.text import TextFile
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


def open_tables(file: TextFile, separators: str = SEPARATORS) -> list[Table]:
    """The tables that a file may be: a workbook's sheets, or its text cut at each separator, the likeliest first."""
    if is_workbook(file):
        with _workbook(file) as book:
            names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return [Table(partial(_sheet_rows, file, name), sheet=name) for name in names]
    lines = file.start.split("\n", HEAD_ROWS)[:HEAD_ROWS]
    found = {separator: sum(separator in line for line in lines) for separator in separators}
    tables = []
    for separator in sorted(filter(found.get, found), key=found.__getitem__, reverse=True):
        quoted = separator != "\t" or _quotes_its_cells(file)
        tables.append(Table(partial(_text_rows, file, separator, quoted), separator, quoted))
    return tables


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


def _text_rows(file: TextFile, separator: str, quoted: bool) -> Iterator[Row]:
    """The csv module would let one stray quote swallow the rows below it. Here such a quote stays text."""
    between = regex.escape(separator)
    cell = regex.compile(rf' *"({_QUOTED})" *(?:{between}|\Z)|([^{between}]*)(?:{between}|\Z)')
    left_open = regex.compile(rf'(?: *"{_QUOTED}" *{between}|(?! *")[^{between}]*+{between})*+ *"{_QUOTED}\Z')
    closed = regex.compile(rf'{_QUOTED}" *(?:{between}|\Z)')
    lines = enumerate(file.lines(), start=1)
    ahead: deque[tuple[int, str]] = deque()

    def rest_of_cell() -> list[str]:
        """The lines that finish an open cell, or none if the next quote does not close it."""
        for count in range(MOST_LINES_IN_A_CELL):
            if count == len(ahead):
                ahead.extend(islice(lines, 1))
            if count == len(ahead):
                break
            if closed.match(ahead[count][1]):
                return [ahead.popleft()[1] for _ in range(count + 1)]
            if '"' in ahead[count][1].replace('""', ""):
                break
        return []

    while row := ahead.popleft() if ahead else next(lines, None):
        number, line = row
        if line.startswith("```") and separator not in line:  # the fence around a pasted table
            continue
        if not quoted or '"' not in line:
            yield number, trimmed(line.split(separator))
            continue
        lone_quote = '"' in line.split(separator)
        while not lone_quote and left_open.match(line) and (rest := rest_of_cell()):
            line = "\n".join(chain([line], rest))
        yield number, trimmed([inner.replace('""', '"') or plain for inner, plain in cell.findall(line)])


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
