import csv
import json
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


def write_raw(path, count=40):
    """Training sentences as plain text, from after those of the fixture `train_file`."""
    path.write_text("".join(" ".join(words) + "\n" for words, _ in sample_rows("train")[33 : 33 + count]))
    return path


def planted_records():
    """The training sentences with ids, and the ids of those that have an error of type, boundary or omission."""
    rows = sample_rows("train")
    records = [{"id": f"r{number}", "tokens": words, "ner_tags": tags} for number, (words, tags) in enumerate(rows)]
    errors = [{"B-PER": "B-LOC", "I-PER": "I-LOC"}, {"I-PER": "O"}, {"B-PER": "O", "I-PER": "O"}] * 2
    chosen = [record for record in records if "I-PER" in record["ner_tags"]][::9][: len(errors)]
    for record, error in zip(chosen, errors, strict=True):
        record["ner_tags"] = [error.get(tag, tag) for tag in record["ner_tags"]]
    return records, {record["id"] for record in chosen}


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_without_entities(folder):
    """Write validation data on which all models tie, so that each later one is kept."""
    return write_csv(folder / "no_entities.csv", [(["It", "rained"], ["O", "O"])])
