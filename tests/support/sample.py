import csv
from pathlib import Path

import ner_trainer

SAMPLE = Path(ner_trainer.__file__).parent / "sample"
LABELS = ["B-LOC", "B-ORG", "B-PER", "I-LOC", "I-ORG", "I-PER", "O"]


def sample_rows(split):
    """(words, tags) pairs, read without ner_trainer."""
    return read_csv(SAMPLE / f"{split}.csv")


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [(row["text"].split(), row["labels"].split()) for row in csv.DictReader(file)]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "labels"), *((" ".join(words), " ".join(tags)) for words, tags in rows)])
    return path
