"""The one way to open a file: unpacked if it is gzip, decoded, and within limits."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path

from ner_trainer.console import log
from ner_trainer.data.findings import quoted
from ner_trainer.data.io.encoding import evident_encoding, guess_encoding
from ner_trainer.errors import InputError, first_line

CHUNK = 2**20
LONGEST_LINE = 64 * 2**20  # characters, also for one JSON record
ALWAYS_UNPACKED = 512 * 2**20  # bytes; beyond that, up to MOST_PACKED times the file's size
MOST_PACKED = 200

_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs install` and `git lfs pull`",
    b"PK\x03\x04": "is a zip archive. Unpack it, and pass the folder",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx or .csv",
    b"%PDF-": "is a PDF. Export the labelled data from the tool that made it",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
}


class TextFile:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        """`warn` hears of an encoding that had to be guessed."""
        self.path, self._warn = path, warn

    @cached_property
    def magic(self) -> bytes:
        with self._open() as file:
            return file.read(4096)

    @cached_property
    def start(self) -> str:
        """Enough of the text to tell its format."""
        return next(self.chunks(), "")

    @cached_property
    def encoding(self) -> str:
        self._refuse_other_than_text()
        evident = evident_encoding(self.magic)
        damage = self._first_damage(encoding := evident or "utf-8")
        if damage and not evident and (guess := guess_encoding(sample := self._non_ascii_lines())):
            damage = self._first_damage(encoding := guess)
            example = re.search(r"\w{0,20}[^\x00-\x7f]\w*", sample.decode(guess, "replace"))
            self._warn(f"read as {guess}, which gives {quoted(example[0] if example else '')}. If not, save as UTF-8")
        if damage:
            raise InputError(
                f"{self.path}, line {damage}: these bytes are not {encoding}. The file is damaged, or mixes "
                "encodings. Fix the line, and save the file as UTF-8."
            )
        return encoding

    def chunks(self, *, keep_cr: bool = False) -> Iterator[str]:
        encoding = self.encoding
        with self._open() as file, io.TextIOWrapper(file, encoding, newline="" if keep_cr else None) as text:
            while chunk := text.read(CHUNK):
                yield chunk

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
            if lines:
                lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            unfinished.append(rest)
            count += len(lines)
            if sum(map(len, unfinished)) > LONGEST_LINE:
                raise InputError(f"{self.path}, line {count + 1}: over {LONGEST_LINE:,} characters. Split the line.")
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
            while chunk := file.read(CHUNK):
                self.check_unpacked_size(file.tell())
                yield chunk

    def _refuse_other_than_text(self) -> None:
        for signature, verdict in _NOT_DATA.items():
            if self.magic.lstrip().lower().startswith(signature.lower()):
                raise InputError(f"{self.path} {verdict}.")
        controls = len(re.findall(rb"[\x00-\x08\x0e-\x19]", self.magic))
        if controls > 4 + len(self.magic) / 20 and not evident_encoding(self.magic):
            raise InputError(f"{self.path} is not text. Export the data as CoNLL, CSV or JSON Lines.")

    def _first_damage(self, encoding: str) -> int | None:
        """The line at which decoding fails. It is sought in advance, since a stream cannot be taken back."""
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for chunk in chain(self._bytes(), [b""]):
                line += decoder.decode(chunk, final=not chunk).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(encoding, "replace").count("\n")
        return None

    def _non_ascii_lines(self) -> bytes:
        sample = bytearray()
        for chunk in self._bytes():
            lines = chunk.splitlines(keepends=True)
            whole_lines = lines[:-1] if len(chunk) == CHUNK and len(lines) > 1 else lines
            sample += b"".join(line for line in whole_lines if not line.isascii())
            if len(sample) > CHUNK:
                break
        return bytes(sample)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, without their ends."""
    return TextFile(path, lambda guess: log.warning(f"{path} is not UTF-8, and was {guess}.")).lines()


class StandardInput(TextFile):
    """Only its start can be read twice, which is too little to guess an encoding by: it must be UTF-8."""

    def __init__(self, *, keep_cr: bool) -> None:
        self.path = Path("standard input")
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="" if keep_cr else None)

    @cached_property
    def start(self) -> str:
        return self._read()

    def chunks(self, *, keep_cr: bool = False) -> Iterator[str]:
        yield self.start
        yield from iter(self._read, "")

    def _read(self) -> str:
        try:
            return sys.stdin.read(CHUNK)
        except UnicodeDecodeError:
            raise InputError("Standard input is not UTF-8. Pass the file by its name, in any encoding.") from None
