"""Parquet with a sentence a row. Integer tags take their names from the features that `datasets` saves in it."""

from collections.abc import Iterator
from pathlib import Path

from ner_trainer.data.readers.records import from_dataset
from ner_trainer.data.sentence import ReadOptions, Sentence


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def read(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    import pyarrow.parquet
    from datasets import Dataset

    yield from from_dataset(Dataset(pyarrow.parquet.read_table(path)), str(path), options)
