"""The one way to open a text file."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from ner_trainer.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        with path.open(encoding=encoding) as text:
            yield from text
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
