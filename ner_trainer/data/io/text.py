"""The one way to open a file: unpacked if it is gzip, decoded, and within limits."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain, groupby
from pathlib import Path

import chardet

from ner_trainer.console import log
from ner_trainer.data.findings import quoted
from ner_trainer.errors import InputError, first_line

Line = tuple[int, str]  # its number and its text

CHUNK = 2**20
LONGEST_LINE = 64 * 2**20  # characters, also for one JSON record
ALWAYS_UNPACKED = 512 * 2**20  # bytes; beyond that, up to MOST_PACKED times the file's size
MOST_PACKED = 200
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
            if len(chunks) * CHUNK > LONGEST_LINE:
                raise InputError(f"{self.path} has more than {LONGEST_LINE:,} characters. Split the document.")
        return "".join(chunks)

    def check_unpacked_size(self, size: int) -> None:
        if size > ALWAYS_UNPACKED and size > MOST_PACKED * self.path.stat().st_size:
            raise InputError(f"{self.path} unpacks to over {MOST_PACKED} times its size. If it is data, unpack it.")

    def _batches_of_lines(self) -> Iterator[list[str]]:
        unfinished: list[str] = []
        count = 0
        for chunk in self.chunks():
            *lines, rest = chunk.split("\n")
            if sum(map(len, unfinished)) + len(lines[0] if lines else rest) > LONGEST_LINE:
                raise InputError(f"{self.path}, line {count + 1}: over {LONGEST_LINE:,} characters. Split the line.")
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
        while file.tell() <= max(ALWAYS_UNPACKED, MOST_PACKED * packed_size) and file.read(CHUNK):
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
