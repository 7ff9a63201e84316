"""MERGED."""

import ast
import codecs
import csv
import gzip
import io
import json
import math
import re
import sys
import warnings
import zipfile
import zlib
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, dropwhile, groupby, islice, tee
from pathlib import Path
from typing import Any

import chardet
import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.console import log
from ner_trainer.data.records import BadRow, quoted
from ner_trainer.errors import InputError, first_line

# --- was data/io/text.py
# The one way to open a file: unpacked if it is gzip, decoded, and within limits.

Line = tuple[int, str]  # its number and its text

CHUNK = 2**20
MAX_LINE_LENGTH = 64 * 2**20  # characters, also for one JSON record
ALWAYS_UNPACKED = 512 * 2**20  # bytes; beyond that, up to MOST_PACKED times the file's size
MAX_PACKED = 200
SAMPLE_BYTES = 200_000
ARROW_MAGIC = (b"PAR1\x15", b"\xff\xff\xff\xff")  # of Parquet, and of a stream

# Left to itself, chardet would also weigh DOS and mainframe code pages.
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
CODE_PAGES = [
    *(f"cp125{n}" for n in range(7)),
    "cp874",
    "koi8-r",
    "mac-roman",
    "gb18030",
    "big5",
    "cp932",
    "euc-jp",
    "cp949",
]

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs install` and `git lfs pull`",
    b"PK\x03\x04": "is a zip archive. Unpack it, and pass the folder",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx or .csv",
    b"%PDF-": "is a PDF. Export the labelled data from the tool that made it",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
}


class TextFile:
    def __init__(self, path: Path, encoding: str | None, warn: Callable[[str], None] | None = None) -> None:
        """Without an `encoding` one is detected, and `warn`, or else the log, hears of any that is not Unicode."""
        self.path, self.stated_encoding = path, encoding
        self._warn = warn or (lambda guess: log.warning(f"{path} is not UTF-8, and was {guess}."))

    @cached_property
    def magic(self) -> bytes:
        with self._open() as file:
            return file.read(4096)

    @property
    def is_binary(self) -> bool:
        """Whether it is neither text nor a table, whatever its name says."""
        if self.magic.startswith((*ARROW_MAGIC, b"PK\x03\x04")):
            return self.magic.startswith(b"PK") and self.path.suffix.lower() != ".xlsx"
        if self.magic.startswith(b"%PDF-") or not _CONTROL.search(self.magic):
            return self.magic.startswith(b"%PDF-")
        return chardet.detect(self.magic)["encoding"] is None

    @cached_property
    def start(self) -> str:
        """Enough of the text to tell its format."""
        return next(self.chunks(), "")

    @cached_property
    def encoding(self) -> str:
        if self.stated_encoding:
            return self.stated_encoding
        sample = self._sample()
        # For the sake of one damaged byte, a code page would garble a whole file of UTF-8. Such a file is refused.
        letters = re.findall(r"[^\x00-\x7f]", sample.decode(errors="replace"))
        candidates = UNICODE + CODE_PAGES * (2 * letters.count("\ufffd") > len(letters))
        found = chardet.detect(sample, include_encodings=candidates, no_match_encoding="utf-8", compat_names=False)
        if (name := found["encoding"]) is None:
            raise InputError(f"{self.path} is not text. Export it as CoNLL, CSV or JSON Lines, or pass --encoding.")
        if name not in UNICODE:
            example = "".join(re.findall(r"\w{0,20}[^\x00-\x7f]\w*", sample.decode(name, "replace"))[:1])
            self._warn(f"read as {name.replace('-', '_')}, which gives {quoted(example)}. If not, pass --encoding")
        return name

    def chunks(self, *, keep_cr: bool = False) -> Iterator[str]:
        for signature, verdict in _NOT_DATA.items():
            if self.magic.lstrip().lower().startswith(signature.lower()):
                raise InputError(f"{self.path} {verdict}.")
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), translate=not keep_cr)
        line = 1
        try:
            for number, data in enumerate(chain(self._bytes(), [b""])):
                if text := decoder.decode(data, final=not data):
                    yield text if number else text.removeprefix("\ufeff")
                    line += text.count("\n")
        except UnicodeError as error:
            line += data[: getattr(error, "start", 0)].decode(self.encoding, "replace").count("\n")
            raise InputError(
                f"{self.path}, line {line}: these bytes are not {self.encoding}. The file is damaged, or mixes "
                "encodings. Fix the line, or name the encoding with --encoding."
            ) from None

    def lines(self) -> Iterator[str]:
        """Without their ends. Only CR and LF end one: other Unicode breaks occur inside words."""
        return chain.from_iterable(self._batches_of_lines())

    def whole(self) -> str:
        """With its CRs, which character offsets may count."""
        chunks: list[str] = []
        for chunk in self.chunks(keep_cr=True):
            chunks.append(chunk)
            if len(chunks) * CHUNK > MAX_LINE_LENGTH:
                raise InputError(f"{self.path} has more than {MAX_LINE_LENGTH:,} characters. Split the document.")
        return "".join(chunks)

    def check_unpacked_size(self, size: int) -> None:
        if size > ALWAYS_UNPACKED and size > MAX_PACKED * self.path.stat().st_size:
            raise InputError(f"{self.path} unpacks to over {MAX_PACKED} times its size. If it is data, unpack it.")

    def _batches_of_lines(self) -> Iterator[list[str]]:
        unfinished: list[str] = []
        count = 0
        for chunk in self.chunks():
            *lines, rest = chunk.split("\n")
            if sum(map(len, unfinished)) + len(lines[0] if lines else rest) > MAX_LINE_LENGTH:
                raise InputError(f"{self.path}, line {count + 1}: over {MAX_LINE_LENGTH:,} characters. Split the line.")
            if lines:
                lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            unfinished.append(rest)
            count += len(lines)
            yield lines
        if last := "".join(unfinished):
            yield [last]

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        try:
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.path} is a damaged gzip file: {first_line(error)}. Fetch it again.") from None
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror or error}. Check the path.") from None

    def _bytes(self) -> Iterator[bytes]:
        with self._open() as file:
            if isinstance(file, gzip.GzipFile):
                status = self.path.stat()
                self.check_unpacked_size(_unpacked_size(self.path, status.st_size, status.st_mtime_ns))
            while chunk := file.read(CHUNK):
                yield chunk

    def _sample(self) -> bytes:
        """From just before the first byte that is not ASCII, since the rest tells nothing."""
        if len(_CONTROL.findall(self.magic)) > 1 + len(self.magic) / 20:  # UTF-16, or no text: the start shows which
            return self.magic
        chunks = self._bytes()
        for chunk in chunks:
            if not chunk.isascii() and (first := re.search(rb"[\x80-\xff]", chunk)):
                # chardet would take a first word such as BMW, or a stray control byte, for a binary file's.
                sample = b" " * bool(first.start()) + chunk[max(0, first.start() - 200) :] + next(chunks, b"")
                return _CONTROL.sub(b"", sample[:SAMPLE_BYTES])
        return b""


@lru_cache
def _unpacked_size(path: Path, packed_size: int, modified: int) -> int:
    """Unpack a gzip file once, up to just past the limit. That is far quicker than meeting the limit while parsing."""
    with gzip.open(path) as file:
        while file.tell() <= max(ALWAYS_UNPACKED, MAX_PACKED * packed_size) and file.read(CHUNK):
            pass
        return file.tell()


def blocks(file: TextFile) -> Iterator[tuple[int, list[Line]]]:
    """The lines between blank ones, without trailing blanks or the BOM of a join, after the number of the first."""
    lines = enumerate((line.rstrip("\t ").lstrip("\ufeff") for line in file.lines()), start=1)
    for is_filled, group in groupby(lines, lambda line: bool(line[1])):
        if is_filled:
            block = list(group)
            yield block[0][0], block


class StandardInput(TextFile):
    """Only its start can be read twice, which is too little to detect an encoding by."""

    def __init__(self, encoding: str | None, *, keep_cr: bool) -> None:
        super().__init__(Path("standard input"), encoding)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding=encoding or "utf-8", errors="strict", newline="" if keep_cr else None)

    @cached_property
    def start(self) -> str:
        return self._read().removeprefix("\ufeff")

    def chunks(self, *, keep_cr: bool = False) -> Iterator[str]:
        yield self.start
        yield from iter(self._read, "")

    def _read(self) -> str:
        try:
            return sys.stdin.read(CHUNK)
        except UnicodeError:
            raise InputError(f"Standard input is not {self.stated_encoding or 'UTF-8'}. Pass its --encoding.") from None


# --- was data/io/json.py
# The records of a JSON file, one at a time and with their lines, whether it has one a line or an array of them.

JsonValue = tuple[int, Any]

_FILLER = r"(?:[\s,\ufeff]|//.*|```.*)*+"  # with the comments and code fences of pasted text
_BETWEEN_RECORDS = regex.compile(_FILLER)
_ARRAY_OF_RECORDS = regex.compile(r"\[\s*[\[{\]]")
# More than a bracket, which may be the first word of a CoNLL file or open a printed list in a table.
_JSON = regex.compile(_FILLER + r"""(?:\[\s*)*+(?:\{\s*"[^"\n]*"\s*:|(?<=[\[\s])"(?:[^"\\\n]|\\.)*+"\s*,\s*\{)""")
_OPEN_STRING = regex.compile(r'"(?:[^"\\\n]++|\\.)*+\\?\Z')
_WRAPPERS = ("data", "annotations", "examples", "records", "rows", "sentences", "items")
_TEXTS = ("text", "content", "data", "sentence")


def is_json(file: TextFile) -> bool:
    named_so = any(suffix.lower() in (".json", ".jsonl", ".ndjson") for suffix in file.path.suffixes)
    return bool(_JSON.match(file.start) or (named_so and regex.match(_FILLER + r"[\[{]", file.start)))


def read_values(file: TextFile, fault: Callable[[int, BadRow], None]) -> Iterator[JsonValue]:
    for line, value in _by_line(file, fault) if _has_a_record_a_line(file.start) else _streamed(file):
        for record in _unwrapped(value):
            yield line, record


def as_json(value: Any) -> Any:
    """A cell of Arrow or pandas as JSON can hold it: a gap as null, a time in ISO 8601, and bytes in base 64."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    plain = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if type(plain) is type(value) else as_json(plain)


def _has_a_record_a_line(start: str) -> bool:
    lines = [line for line in start.split("\n", 20)[:20] if not _BETWEEN_RECORDS.fullmatch(line)]
    if not lines or lines[0].strip() in ("[", "{") or _ARRAY_OF_RECORDS.match(lines[0].lstrip()):
        return False
    for line in lines[:3]:  # the first may be the broken one
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(line), dict | list)
    return False


def _by_line(file: TextFile, fault: Callable[[int, BadRow], None]) -> Iterator[JsonValue]:
    for number, line in enumerate(file.lines(), start=1):
        try:
            yield number, json.loads(line.strip(" \t,\ufeff"))
        except (ValueError, RecursionError) as error:
            if not _BETWEEN_RECORDS.fullmatch(line):
                fault(number, BadRow("invalid JSON", f"invalid JSON ({_reason(error)}) in {quoted(line)}"))


def _streamed(file: TextFile) -> Iterator[JsonValue]:
    """An exported array may be one line of gigabytes, so it is decoded a record at a time from a moving window."""
    chunks, decoder = file.chunks(), json.JSONDecoder()
    text, at, line, in_array = "", 0, 1, False

    def refuse_above_limit(size: int) -> None:
        if size > MAX_LINE_LENGTH:
            raise InputError(f"{file.path}, line {line}: a record of over {MAX_LINE_LENGTH:,} characters. Split it.")

    def read_more() -> bool:
        nonlocal text, at
        refuse_above_limit(held := len(text) - at)
        more = "".join(islice(chunks, 1 + min(held, MAX_LINE_LENGTH - held) // CHUNK))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        if len(text) - at < CHUNK // 2 and (chunk := next(chunks, "")):
            text, at = text[at:] + chunk, 0
        if at == len(text):
            break
        if (end := _BETWEEN_RECORDS.match(text, at).end()) > at:  # type: ignore[union-attr]
            pass
        elif text[at] == "]" if in_array else _ARRAY_OF_RECORDS.match(text, at):
            in_array, end = not in_array, at + 1
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                where = getattr(error, "pos", at)
                broken = line + text.count("\n", at, where)
                cut_short = len(text) - where < 20 or _OPEN_STRING.match(text, where)
                if cut_short and read_more():
                    continue
                raise InputError(f"{file.path}, line {broken}: invalid JSON ({_reason(error)}). Fix it.") from None
            refuse_above_limit(end - at)
            yield line, value
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise InputError(f"{file.path}, line {line}: the JSON array is never closed. Fetch the whole file again.")


def _reason(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", "a number is too long")


def _unwrapped(value: Any) -> list[Any]:
    """The records inside {"data": [...]}, or in the columns that pandas writes by default; else the value itself."""
    if not isinstance(value, dict) or not value or any(isinstance(item, str) for item in map(value.get, _TEXTS)):
        return [value]
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in value.values()):
        return [{name: column.get(row) for name, column in value.items()} for row in next(iter(value.values()))]
    if value.keys().isdisjoint(("tokens", "ner", "ners")) and not isinstance(value.get("data"), dict):
        for inner in map(value.get, _WRAPPERS):
            if isinstance(inner, list) and inner and isinstance(next(filter(None, inner), inner[0]), dict | list):
                return inner
    return [value]


# --- was data/io/literals.py
# The records of a list that Python printed, or that someone typed as Python. They are parsed, and never run.

_ONE_STRING = (
    r"""[uUrR]?(?:'{3}(?s:.*?)'{3}|"{3}(?s:.*?)"{3}|'(?:[^'\\\n]++|\\[\s\S])*+'|"(?:[^"\\\n]++|\\[\s\S])*+")"""
)
GAP = r"(?:\s|\#.*+|//.*+|```.*+)*+"  # with comments, and the fence around pasted text
STRING = rf"(?:{_ONE_STRING}{GAP})++"
_PREAMBLE = rf"(?:(?:import|from) .*+|(?:\w++ *+= *+)?{_ONE_STRING})"  # imports, a docstring and constants
# What stands before the first string, as in `TRAIN_DATA = [(`.
OPENING = rf"(?P<name>(?:{GAP}{_PREAMBLE})*+{GAP}(?:\w++[^=\n\t,]{{0,80}}= *+)?)(?P<brackets>(?:[\[(]{GAP})++)"
_PIECE = regex.compile(
    rf"(?P<open>[\[({{])|(?P<close>[\])}}])|{_ONE_STRING}|(?P<gap>\#.*|//.*|```.*|[,\ufeff])|\w++|\S"
)


def literal_in(text: str) -> Any:
    """The value that JSON or Python printed, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about unknown escapes
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return None


def read_literals(file: TextFile, depth: int, fault: Callable[[int, BadRow], None]) -> Iterator[JsonValue]:
    """A record's first string lies inside `depth` of its own brackets. Any others are those of the list of records."""
    text = re.sub(r"\r\n?", "\n", file.whole())
    if not (opening := regex.match(OPENING, text)):
        raise InputError(f"{file.path} does not start with a list. Drop --format.")
    outside = max(len(regex.sub(GAP, "", opening["brackets"])) - depth, 0)
    level, start, line = 0, 0, 1
    for piece in _PIECE.finditer(text, opening.end("name")):
        kind = piece.lastgroup
        if level <= outside and kind != "gap":
            start, line = piece.start(), line + text.count("\n", start, piece.start())
            if kind is None or (kind == "close" and not level):
                found = quoted(text[start : start + 100].partition("\n")[0])
                raise InputError(f"{file.path}, line {line}: {found} is no record. Keep one list alone in the file.")
        level += (kind == "open") - (kind == "close")
        if kind == "close" and level == outside:
            if (record := literal_in(written := text[start : piece.end()])) is None:
                cause = f"{quoted(written)} is not made of plain strings, numbers and lists, and code is never run"
                fault(line, BadRow("invalid records", cause))
            else:
                yield line, record
    if level:
        raise InputError(f"{file.path}, line {line}: a bracket is never closed. Fix it, or fetch the whole file again.")


# --- was data/io/table.py
# The one way to open a table: rows of cells from CSV with any separator, or from a workbook. It knows no task.

Row = tuple[int, list[Any]]  # the line, and the cells up to the last that is filled: a blank row has none

SEPARATORS = "\t,;|"
HEAD_ROWS = 2000
MAX_LINES_IN_A_CELL = 10_000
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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # a cell may hold a whole document
    lines: Iterator[tuple[int, str]] = enumerate(file.lines(), start=1)
    one_column = separator not in file.start  # then "" is an empty text, and no blank row
    while row := next(lines, None):
        number, line = row
        cells = line.split(separator)
        if line.startswith("```") and re.fullmatch(r"```\w*\s*", line):  # the fence around a pasted table
            continue
        if quoted and '"' in line:
            lines, below = tee(lines)
            parsed = _parse_row(line, (text for _, text in islice(below, MAX_LINES_IN_A_CELL)), separator)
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
