"""Stream the rows of a separated text file, or of a workbook's sheets, with every cell as text."""

import csv
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import dropwhile, islice
from typing import Any, Final

import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.data.files import CHUNK_SIZE, HEAD_ROWS, MAX_LINE_LENGTH, Line, Row, TextFile
from ner_trainer.errors import InputError, first_line

MAX_LINES_IN_A_CELL = 10_000
SEPARATORS = "\t,;|"
LINE_BREAK = re.compile(r"[\r\n]")

_QUOTED_TEXT = re.compile(r'"[^"]*"?')
_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # openpyxl leaves these, since XML cannot hold them


@dataclass(frozen=True)
class Table:
    """A sheet, or a text file cut at one separator. Each call of `rows` reads it from the start."""

    rows: Callable[[], Iterator[Row]]
    separator: str | None = None
    is_quoted: bool = False
    sheet: str = ""

    @cached_property
    def head(self) -> list[Row]:
        """Return the first rows, from which the header and the columns are found."""
        return list(islice(dropwhile(lambda row: not row[1], self.rows()), HEAD_ROWS))


def list_sheets(file: TextFile) -> list[Table]:
    """Return a workbook's visible sheets."""
    with open_workbook(file) as book:
        names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    return [Table(partial(_sheet_rows, file, name), sheet=name) for name in names]


def csv_table(file: TextFile, separator: str, *, has_words: bool = False) -> Table:
    """Return the file as a table with this separator. With `has_words`, a cell that is one quote may be a word."""
    is_quoted = separator != "\t" or _is_quoted_tsv(file)
    return Table(partial(_csv_rows, file, separator, is_quoted, has_words), separator, is_quoted)


def is_workbook(file: TextFile) -> bool:
    """Tell whether a file is an Excel workbook. A zip archive that is damaged or unpacks to too much is refused."""
    if not file.magic.startswith(b"PK\x03\x04"):
        return False
    try:
        with zipfile.ZipFile(file.path) as archive:
            file.check_unpacked_size(sum(member.file_size for member in archive.infolist()))
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise InputError(f"{file.path} is a damaged workbook or zip archive. Save or fetch it again.") from None


def _without_blank_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_quoted_tsv(file: TextFile) -> bool:
    """Tell whether a TSV file's quotes enclose cells, as a spreadsheet's do. In most TSV a quote is a word."""
    chunks = dropwhile(lambda chunk: '"' not in chunk, file.chunks())
    text = "".join(islice(chunks, 2))
    cell = regex.compile(r'(?<![^\t\n])"(?! )(?:[^"\t]++|"")++"(?![^\t\n])')
    stray = cell.sub("", text).strip("\n").split("\n")[1:-1] if len(text) > CHUNK_SIZE else [cell.sub("", text)]
    if any('"' in line for line in stray):
        return False
    return '"\t"' in text or any(regex.search(r'[",\s]', found[1:-1]) for found in cell.findall(text))


def _csv_rows(file: TextFile, separator: str, is_quoted: bool, has_words: bool) -> Iterator[Row]:
    """Parse the file with one `csv.reader`. A line with a stray quote is split alone, and swallows no other row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # a cell may hold a whole document
    lines = enumerate(file.lines_with_ends(), start=1)  # a cell keeps its CRs, which offsets count
    row_lines: list[Line] = []  # those that the reader has taken for the current row
    put_back: list[Line] = []  # those that a stray quote took, last first

    def next_line() -> str:
        """Give the reader its next line, and note that the current row has taken it."""
        line = put_back.pop() if put_back else next(lines, None)
        if line is None:
            raise csv.Error("no more lines")  # StopIteration would end the reader for good
        row_lines.append(line)
        if len(row_lines) > MAX_LINES_IN_A_CELL + 1:
            raise csv.Error("the quote is never closed")
        if is_quoted and '"' in line[1]:
            text = line[1].rstrip("\r\n")
            return _strip_around_quotes(text, separator, in_cell=len(row_lines) > 1) + line[1][len(text) :]
        return line[1]

    quoting: Final = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(iter(next_line, None), delimiter=separator, quoting=quoting, strict=True)
    one_column = separator not in file.start  # then "" is an empty text, and no blank row
    while True:
        row_lines.clear()
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        if not row_lines:
            return
        number, line = row_lines[0][0], row_lines[0][1].rstrip("\r\n")
        if cells is None or (has_words and len(row_lines) > 1 and _quote_is_a_word(line, cells, separator)):
            cells = _split_with_stray_quotes(line, separator)
            put_back += reversed(row_lines[1:])
        if not (line.startswith("```") and re.fullmatch(r"```\w*\s*", line)):  # the fence around a pasted table
            yield number, cells if one_column else _without_blank_end(cells)


def _strip_around_quotes(line: str, separator: str, *, in_cell: bool) -> str:
    """Remove the spaces that people type around quoted cells. With `in_cell`, the line starts inside one."""
    if ' "' not in line and '" ' not in line:
        return line
    opening = '"' if in_cell else ""
    outside_quotes = _QUOTED_TEXT.sub('"', opening + line)
    if ' "' not in outside_quotes and '" ' not in outside_quotes:  # as in a printed list
        return line
    cell = rf' *("{_INSIDE_QUOTES}"?) *([{separator}]|$)|([^{separator}]*[{separator}]?)'
    return regex.sub(cell, r"\1\2\3", opening + line).removeprefix(opening)


def _split_with_stray_quotes(line: str, separator: str) -> list[str]:
    """Split a line that is not valid CSV. Quotes that enclose a whole cell are removed, and any other stays text."""
    padding = " *" if separator in SEPARATORS else "[ ,;]*"  # a table of one column may still end its rows in commas
    cells = regex.findall(rf'(?: *"({_INSIDE_QUOTES})"{padding}|([^{separator}]*))[{separator}]', line + separator)
    return [inner.replace('""', '"') or plain for inner, plain in cells]


def _quote_is_a_word(line: str, parsed: list[str], separator: str) -> bool:
    """Tell whether a quote that is alone in its cell is a word, rather than the start of a cell of several lines."""
    *others, last = line.split(separator)
    return '"' in others or (
        last == '"' and any(cell.endswith(separator) for cell in parsed if LINE_BREAK.search(cell))
    )


@contextmanager
def open_workbook(file: TextFile) -> Iterator[Any]:
    """Open a workbook for reading. Any failure, also while it is read, becomes an `InputError`."""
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
    """Yield a worksheet's rows as text, each with its number."""
    with open_workbook(file) as book:
        book[name].reset_dimensions()  # some programs record a wrong size
        for number, cells in enumerate(book[name].iter_rows(), start=1):
            yield number, _without_blank_end([_cell_text(cell.value, cell.number_format) for cell in cells])


class FormattedValue(str):
    """The value of a workbook's cell that Excel shows otherwise, such as a date or a percentage."""


def _cell_text(value: Any, number_format: str | None) -> str:
    """Return a workbook's cell as it was typed: 1999 and not 1999.0, TRUE and not True, a CR and not _x000D_."""
    if isinstance(value, str | None):
        return _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value or "")
    if isinstance(value, bool):
        return str(value).upper()
    text = str(value).removesuffix(".0")
    is_plain = number_format in ("General", "@") or (number_format == "0" and text.isdecimal())
    return text if is_plain else FormattedValue(text)
