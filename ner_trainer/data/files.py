"""Open files, and stream their lines, JSON records or Python literals. Nothing here knows a task.

`TextFile` is the one way to open a file: it unpacks gzip, decodes the bytes and enforces the limits on size.
"""

import ast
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
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from itertools import chain, groupby, islice, repeat
from pathlib import Path
from typing import IO, Any, TextIO

import chardet
import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.console import log
from ner_trainer.data.records import BadRow, quoted
from ner_trainer.errors import InputError, first_line

Line = tuple[int, str]  # its number and its text
JsonValue = tuple[int, Any]  # the line where it starts, and the value
Row = tuple[int, list[Any]]  # the line, and the cells up to the last that is filled: a blank row has none

CHUNK_SIZE = 2**20
MAX_LINE_LENGTH = 64 * 2**20  # characters, also for one JSON record
MAX_COMPRESSION_RATIO = 200
UNPACKED_ALLOWANCE = 512 * 2**20  # bytes that a file may unpack to, whatever its ratio
HEAD_ROWS = 2000
ARROW_MAGIC = (b"PAR1\x15", b"\xff\xff\xff\xff")  # of Parquet, and of a stream
ZIP_MAGIC = b"PK\x03\x04"

SAMPLE_BYTES = 16 * 2**10  # as many as chardet scores
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Left to itself, chardet would also weigh DOS and mainframe code pages.
_CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r", "mac-roman"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
)

# Python's csv.writer on Windows ends each row in CR CR LF, unless its file was opened with newline="".
_LINE = re.compile(r"[^\r\n]+(?:\r{0,2}\n|\r)?|\r{0,2}\n|\r")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs install` and `git lfs pull`",
    ZIP_MAGIC: "is a zip archive. Only doccano's export is read so, as labelled data. Unpack it, and pass the folder",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx or .csv",
    b"%PDF-": "is a PDF. Export the labelled data from the tool that made it",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
}


# JSON
_FILLER = r"(?:[\s,\ufeff]|//.*|```.*)*+"  # with the comments and code fences of pasted text
_BETWEEN_RECORDS = regex.compile(_FILLER)
_ARRAY_OF_RECORDS = regex.compile(r"\[\s*[\[{\]]")
# More than a bracket, which may be the first word of a CoNLL file or open a printed list in a table.
_JSON_START = regex.compile(_FILLER + r"""(?:\[\s*)*+(?:\{\s*"[^"\n]*"\s*:|(?<=[\[\s])"(?:[^"\\\n]|\\.)*+"\s*,\s*\{)""")
_OPEN_STRING = regex.compile(r'"(?:[^"\\\n]++|\\.)*+\\?\Z')
_WRAPPER_KEYS = ("data", "annotations", "examples", "records", "rows", "sentences", "items")
_TEXT_KEYS = ("text", "content", "data", "sentence")

# Python literals
_ONE_STRING = (
    r"""[uUrR]?(?:'{3}(?s:.*?)'{3}|"{3}(?s:.*?)"{3}|'(?:[^'\\\n]++|\\[\s\S])*+'|"(?:[^"\\\n]++|\\[\s\S])*+")"""
)
GAP = r"(?:\s|\#.*+|//.*+|```.*+)*+"  # with comments, and the fence around pasted text
STRING = rf"(?:{_ONE_STRING}{GAP})++"
_PREAMBLE = rf"(?:(?:import|from) .*+|(?:\w++ *+= *+)?{_ONE_STRING})"  # imports, a docstring and constants
# What stands before the first string, as in `TRAIN_DATA = [(`.
OPENING = rf"(?P<name>(?:{GAP}{_PREAMBLE})*+{GAP}(?:\w++[^=\n\t,]{{0,80}}= *+)?)(?P<brackets>(?:[\[(]{GAP})++)"
_TOKEN = regex.compile(
    rf"(?P<open>[\[({{])|(?P<close>[\])}}])|{_ONE_STRING}|(?P<gap>\#.*|//.*|```.*|[,\ufeff])|\w++|\S"
)


class TextFile:
    """A file that may be gzipped, and is read as text in the stated encoding or the one that chardet detects.

    A detected encoding that is not Unicode is reported to `warn`, or else to the log.
    """

    def __init__(self, path: Path, encoding: str | None, warn: Callable[[str], None] | None = None) -> None:
        self.path, self.stated_encoding = path, encoding
        self._warn = warn or (lambda guess: log.warning(f"{path} is not UTF-8, and was {guess}."))

    @cached_property
    def magic(self) -> bytes:
        """Return the first bytes, after any gzip is unpacked."""
        with self._open_bytes(check_size=False) as file:
            return file.read(4096)

    @cached_property
    def start(self) -> str:
        """Return enough of the text to tell its format."""
        return next(self.chunks(), "")

    @property
    def is_binary(self) -> bool:
        """Tell whether it is neither text nor a table, whatever its name says."""
        if self.magic.startswith(ZIP_MAGIC):
            return self.path.suffix.lower() != ".xlsx"
        if self.magic.startswith(ARROW_MAGIC):
            return False
        return self.magic.startswith(b"%PDF-") or (bool(_CONTROL.search(self.magic)) and not self._detected_encoding)

    @cached_property
    def encoding(self) -> str:
        """Return the stated encoding, or else the detected one."""
        if self.stated_encoding:
            return self.stated_encoding
        if (name := self._detected_encoding) is None:
            raise InputError(f"{self.path} is not text. Export it as CoNLL, CSV or JSON Lines, or pass --encoding.")
        if not name.startswith("utf"):
            example = "".join(re.findall(r"\w{0,20}[^\x00-\x7f]\w*", self._read_sample().decode(name, "replace"))[:1])
            self._warn(f"read as {name.replace('-', '_')}, which gives {quoted(example)}. If not, pass --encoding")
        return name

    def chunks(self, *, keep_cr: bool = False) -> Iterator[str]:
        """Yield the text in pieces of `CHUNK_SIZE` characters. Every line ends in LF, unless `keep_cr`."""
        with self._open_text(keep_cr=keep_cr) as text:
            yield from self._read_chunks(text)

    def lines(self) -> Iterator[str]:
        """Yield the lines without their ends. Only CR and LF end one: other Unicode breaks occur inside words."""
        return map(str.rstrip, self.lines_with_ends(), repeat("\r\n"))

    def lines_with_ends(self) -> Iterator[str]:
        """Yield the lines as they are written, and refuse one that is longer than `MAX_LINE_LENGTH`."""
        count = 0
        with self._open_text(keep_cr=True) as text:
            for chunk in self._read_chunks(text):
                rest = "" if chunk.endswith("\n") else text.readline(MAX_LINE_LENGTH + 1)
                rest += text.readline(MAX_LINE_LENGTH + 1) if rest.endswith("\r") else ""  # the first of CR CR LF
                for line in _LINE.findall(chunk + rest):
                    count += 1
                    if len(line) > MAX_LINE_LENGTH and len(line.rstrip("\r\n")) > MAX_LINE_LENGTH:
                        raise InputError(f"{self.path}, line {count}: over {MAX_LINE_LENGTH:,} characters. Split it.")
                    yield line

    def whole(self) -> str:
        """Return all the text with its CRs, which character offsets may count."""
        text = "".join(islice(self.chunks(keep_cr=True), MAX_LINE_LENGTH // CHUNK_SIZE + 1))
        if len(text) > MAX_LINE_LENGTH:
            raise InputError(f"{self.path} has more than {MAX_LINE_LENGTH:,} characters. Split the document.")
        return text

    def check_unpacked_size(self, size: int) -> None:
        """Refuse an archive that unpacks to `size` bytes, if that is more than data plausibly does."""
        if size > UNPACKED_ALLOWANCE and size > MAX_COMPRESSION_RATIO * self.path.stat().st_size:
            raise InputError(
                f"{self.path} unpacks to over {MAX_COMPRESSION_RATIO} times its size. If it is data, unpack it."
            )

    @cached_property
    def _detected_encoding(self) -> str | None:
        """Return chardet's answer, which is None for a binary file."""
        sample = self._read_sample()
        # One damaged byte would make chardet choose a code page, which garbles every other accent. Offered only
        # Unicode, it answers UTF-8, and the file is refused at the damaged line.
        non_ascii = re.findall(r"[^\x00-\x7f]", sample.decode(errors="replace"))
        is_mostly_utf8 = 2 * non_ascii.count("\ufffd") <= len(non_ascii)
        candidates = _UNICODE if is_mostly_utf8 else _UNICODE + _CODE_PAGES
        found = chardet.detect(sample, include_encodings=candidates, no_match_encoding="utf-8", compat_names=False)
        return found["encoding"]

    def _read_sample(self) -> bytes:
        """Return the bytes to detect the encoding by. They start where ASCII ends, since ASCII fits every encoding."""
        with self._open_bytes() as file:
            blocks = iter(partial(file.read, 256), b"")
            sample = next((block for block in blocks if not block.isascii()), b"") + file.read(SAMPLE_BYTES)
        if not sample and len(_CONTROL.findall(self.magic)) > len(self.magic) / 4:  # UTF-16 may have no byte above 127
            return self.magic
        # chardet would take a first word such as BMW for the signature of a binary format.
        return b"  " + sample if sample[:2].isalnum() else sample

    @contextmanager
    def _open_bytes(self, *, check_size: bool = True) -> Iterator[IO[bytes] | gzip.GzipFile]:
        """Open the file, unpacking it if it is gzip. Failures to read it become `InputError`."""
        try:
            with self.path.open("rb") as file:
                is_gzip = file.peek(2).startswith(b"\x1f\x8b")
                if is_gzip and check_size:
                    status = self.path.stat()
                    self.check_unpacked_size(_unpacked_size(self.path, status.st_size, status.st_mtime_ns))
                yield gzip.GzipFile(fileobj=file) if is_gzip else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.path} is a damaged gzip file: {first_line(error)}. Fetch it again.") from None
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror or error}. Check the path.") from None

    @contextmanager
    def _open_text(self, *, keep_cr: bool = False) -> Iterator[TextIO]:
        """Open the file as text, past any BOM. Bytes that do not decode become an `InputError` with their line."""
        for signature, verdict in _NOT_DATA.items():
            if self.magic.lstrip().lower().startswith(signature.lower()):
                raise InputError(f"{self.path} {verdict}.")
        try:
            with self._open_bytes() as file:
                text = io.TextIOWrapper(file, self.encoding, newline="" if keep_cr else None)
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
        except UnicodeError:
            raise InputError(
                f"{self.path}, line {self._find_undecodable_line()}: these bytes are not {self.encoding}. The file is "
                "damaged, or mixes encodings. Fix the line, or name the encoding with --encoding."
            ) from None

    def _find_undecodable_line(self) -> int:
        """Return the number of the first line that differs between replacing bad bytes and dropping them.

        `TextIOWrapper` decodes ahead, so its error does not show the line.
        """
        with self._open_bytes() as one, self._open_bytes() as other, suppress(UnicodeError):  # UTF-16 without its BOM
            replaced, dropped = (
                iter(partial(io.TextIOWrapper(file, self.encoding, errors).readline, MAX_LINE_LENGTH), "")
                for file, errors in ((one, "replace"), (other, "ignore"))
            )
            return next((number for number, line in enumerate(replaced, start=1) if line != next(dropped, "")), 1)
        return 1

    def _read_chunks(self, text: TextIO) -> Iterator[str]:
        return iter(partial(text.read, CHUNK_SIZE), "")


class ZipMember(TextFile):
    """One file of UTF-8 in a zip archive, whose unpacked size the caller has checked. Nothing is written to disk."""

    def __init__(self, archive: Path, name: str) -> None:
        super().__init__(archive, "utf-8")
        self.name = name

    @contextmanager
    def _open_bytes(self, *, check_size: bool = True) -> Iterator[IO[bytes]]:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as file:
                yield file
        except (EOFError, OSError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:  # the third for a password
            raise InputError(f"{self.path} cannot be unpacked: {first_line(error)}. Export it again.") from None


class StandardInput(TextFile):
    """Standard input as a `TextFile`. It cannot be read twice, so it is UTF-8 unless an encoding is stated."""

    def __init__(self, encoding: str | None, *, keep_cr: bool) -> None:
        super().__init__(Path("standard input"), encoding)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding=encoding or "utf-8", errors="strict", newline="" if keep_cr else None)

    @cached_property
    def start(self) -> str:
        """Read the first chunk of standard input, by which its format is told."""
        with self._open_text() as text:
            return text.read(CHUNK_SIZE).removeprefix("\ufeff")

    def _read_chunks(self, text: TextIO) -> Iterator[str]:
        """Yield the chunk that `start` has consumed, and then the rest."""
        return chain(filter(None, [self.start]), super()._read_chunks(text))

    @contextmanager
    def _open_text(self, *, keep_cr: bool = False) -> Iterator[TextIO]:
        """Yield `sys.stdin`. Bytes that do not decode become an `InputError`."""
        try:
            yield sys.stdin
        except UnicodeError:
            raise InputError(f"Standard input is not {self.stated_encoding or 'UTF-8'}. Pass its --encoding.") from None


@lru_cache
def _unpacked_size(path: Path, packed_size: int, modified: int) -> int:
    """Count a gzip file's unpacked bytes, up to just past the limit. That is far quicker than parsing as many."""
    with gzip.open(path) as file:
        while file.tell() <= max(UNPACKED_ALLOWANCE, MAX_COMPRESSION_RATIO * packed_size) and file.read(CHUNK_SIZE):
            pass
        return file.tell()


def blocks(file: TextFile) -> Iterator[tuple[int, list[Line]]]:
    """Yield each run of lines between blank ones, with the number of its first line.

    Trailing blanks are stripped, and so is the BOM that joining two files leaves.
    """
    lines = enumerate((line.rstrip("\t ").lstrip("\ufeff") for line in file.lines()), start=1)
    for is_filled, group in groupby(lines, lambda line: bool(line[1])):
        if is_filled:
            block = list(group)
            yield block[0][0], block


def is_json(file: TextFile) -> bool:
    """Tell whether a file is JSON or JSON Lines, by how it starts and by its suffix."""
    has_json_suffix = any(suffix.lower() in (".json", ".jsonl", ".ndjson") for suffix in file.path.suffixes)
    return bool(_JSON_START.match(file.start) or (has_json_suffix and regex.match(_FILLER + r"[\[{]", file.start)))


def read_values(file: TextFile, fault: Callable[[int, BadRow], None], *, unwrap: bool = True) -> Iterator[JsonValue]:
    """Stream the records of a JSON file, one a line or in an array. Pass a broken line to `fault`.

    With `unwrap`, an object that holds the records gives those, and its other keys are left out.
    """
    for line, value in _read_json_lines(file, fault) if _is_json_lines(file.start) else _read_json_stream(file):
        for record in _unwrap_records(value) if unwrap else [value]:
            yield line, record


class Base64(str):
    """A cell of bytes as JSON holds it, which must not be taken for text."""


def as_json(value: Any) -> Any:
    """Convert a cell of Arrow or pandas for JSON: a gap to null, a time to ISO 8601, and bytes to base 64."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, bytes):
        return Base64(b64encode(value).decode())
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    plain = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if type(plain) is type(value) else as_json(plain)


def _is_json_lines(start: str) -> bool:
    """Tell whether a JSON file that starts with this text has one record a line."""
    lines = [line for line in start.split("\n", 20)[:20] if not _BETWEEN_RECORDS.fullmatch(line)]
    if not lines or lines[0].strip() in ("[", "{") or _ARRAY_OF_RECORDS.match(lines[0].lstrip()):
        return False
    for line in lines[:3]:  # the first may be the broken one
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(line), dict | list)
    return False


def _read_json_lines(file: TextFile, fault: Callable[[int, BadRow], None]) -> Iterator[JsonValue]:
    """Yield the value on each line, and pass each line that is not JSON to `fault`."""
    for number, line in enumerate(file.lines(), start=1):
        try:
            yield number, json.loads(line.strip(" \t,\ufeff"))
        except (ValueError, RecursionError) as error:
            if not _BETWEEN_RECORDS.fullmatch(line):
                fault(number, BadRow("invalid JSON", f"invalid JSON ({_json_error_text(error)}) in {quoted(line)}"))


def _read_json_stream(file: TextFile) -> Iterator[JsonValue]:
    """Decode JSON a record at a time from a moving window, since an exported array may be one line of gigabytes."""
    chunks, decoder = file.chunks(), json.JSONDecoder()
    text, at, line, in_array = "", 0, 1, False

    def refuse_above_limit(size: int) -> None:
        if size > MAX_LINE_LENGTH:
            raise InputError(f"{file.path}, line {line}: a record of over {MAX_LINE_LENGTH:,} characters. Split it.")

    def read_more() -> bool:
        """Drop the text that is parsed and append more of the file. Tell whether there was more."""
        nonlocal text, at
        refuse_above_limit(held := len(text) - at)
        more = "".join(islice(chunks, 1 + min(held, MAX_LINE_LENGTH - held) // CHUNK_SIZE))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        if len(text) - at < CHUNK_SIZE // 2 and (chunk := next(chunks, "")):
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
                raise InputError(
                    f"{file.path}, line {broken}: invalid JSON ({_json_error_text(error)}). Fix it."
                ) from None
            refuse_above_limit(end - at)
            yield line, value
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise InputError(f"{file.path}, line {line}: the JSON array is never closed. Fetch the whole file again.")


def _json_error_text(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", "a number is too long")


def _unwrap_records(value: Any) -> list[Any]:
    """Return the records inside {"data": [...]} or in the columns that pandas writes, or else the value alone."""
    if not isinstance(value, dict) or not value or any(isinstance(item, str) for item in map(value.get, _TEXT_KEYS)):
        return [value]
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in value.values()):
        return [{name: column.get(row) for name, column in value.items()} for row in next(iter(value.values()))]
    if value.keys().isdisjoint(("tokens", "ner", "ners")) and not isinstance(value.get("data"), dict):
        for inner in map(value.get, _WRAPPER_KEYS):
            if isinstance(inner, list) and inner and isinstance(next(filter(None, inner), inner[0]), dict | list):
                return inner
    return [value]


def literal_in(text: str) -> Any:
    """Parse a value that JSON or Python printed, without running it. Return None if it is neither."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about unknown escapes
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return None


def read_literals(file: TextFile, depth: int, fault: Callable[[int, BadRow], None]) -> Iterator[JsonValue]:
    """Yield the records of a list that Python printed, or that someone typed as Python.

    A record's first string lies inside `depth` of its own brackets. Any others are those of the list of records.
    Each record goes to `ast` on its own, since the tree of a whole file takes about 200 times the file's size.
    """
    text = re.sub(r"\r\n?", "\n", file.whole())
    if not (opening := regex.match(OPENING, text)):
        raise InputError(f"{file.path} does not start with a list. Drop --format.")
    outside = max(len(regex.sub(GAP, "", opening["brackets"])) - depth, 0)
    level, start, line = 0, 0, 1
    for token in _TOKEN.finditer(text, opening.end("name")):
        kind = token.lastgroup
        if level <= outside and kind != "gap":
            start, line = token.start(), line + text.count("\n", start, token.start())
            if kind is None or (kind == "close" and not level):
                found = quoted(text[start : start + 100].partition("\n")[0])
                raise InputError(f"{file.path}, line {line}: {found} is no record. Keep one list alone in the file.")
        level += (kind == "open") - (kind == "close")
        if kind == "close" and level == outside:
            if (record := literal_in(written := text[start : token.end()])) is None:
                cause = f"{quoted(written)} is not made of plain strings, numbers and lists, and code is never run"
                fault(line, BadRow("invalid records", cause))
            else:
                yield line, record
    if level:
        raise InputError(f"{file.path}, line {line}: a bracket is never closed. Fix it, or fetch the whole file again.")
