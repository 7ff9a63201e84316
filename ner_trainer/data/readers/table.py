"""CSV with a sentence a row: words and tags separated by spaces."""

import csv
from collections.abc import Iterator
from pathlib import Path

from ner_trainer.data.readers.records import find_columns, from_record
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.data.textfile import read_lines
from ner_trainer.errors import InputError


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def read(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    rows = csv.reader(read_lines(path))
    header = next(rows, [])
    columns = find_columns(header, options, str(path))
    for row in rows:
        if not any(cell.strip() for cell in row):
            continue
        place = f"{path}, line {rows.line_num}"
        if len(row) != len(header):
            raise InputError(f"{place}: {len(row)} cells under {len(header)} columns. Quote cells that hold a comma.")
        yield from_record(dict(zip(header, row, strict=True)), columns, place, rows.line_num)
