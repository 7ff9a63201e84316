"""Standard input as a text file that is read once."""

import io
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ner_trainer.data.io.text import CHUNK, TextFile
from ner_trainer.errors import InputError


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
