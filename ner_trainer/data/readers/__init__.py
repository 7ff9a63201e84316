"""One reader a format. Each has `recognises(path)` and `read(path, options)`."""

from collections.abc import Iterator
from pathlib import Path

from ner_trainer.data.readers import conll, json_lines, parquet, table
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.errors import InputError

READERS = (parquet, json_lines, table, conll)  # the first that recognises a file reads it


def read_sentences(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    try:
        reader = next(reader for reader in READERS if reader.recognises(path))
        yield from reader.read(path, options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
