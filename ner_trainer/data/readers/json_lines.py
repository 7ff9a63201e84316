"""JSON Lines with a sentence an object."""

import json
from collections.abc import Iterator
from pathlib import Path

from ner_trainer.data.readers.records import find_columns, from_record
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.data.textfile import read_lines
from ner_trainer.errors import InputError


def recognises(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl")


def read(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{place}: this is not a JSON object. Write one object a line.")
        yield from_record(record, find_columns(record, options, place), place, number)
