"""The sample's sentences with entities that overlap, by rules that a tiny model can learn."""

import json

from ner_trainer.data.spans import to_spans
from tests.support.sample import sample_rows


def nested_rows(split, overlaps=("nested", "crossing", "coincident")):
    """Return a split's sentences as (words, spans) pairs, with entities added that overlap in these ways."""
    rows = []
    for words, tags in sample_rows(split):
        spans = {tuple(span) for span in to_spans(tags)}
        for start, end, name in list(spans):
            if "nested" in overlaps and name == "PER" and end - start > 1:
                spans.add((end - 1, end, "SURNAME"))
            if "crossing" in overlaps and name == "ORG" and start + 1 < end < len(words) and tags[end] == "O":
                spans.add((end - 1, end + 1, "TAIL"))
            if "coincident" in overlaps and name == "LOC":
                spans.add((start, end, "PLACE"))
        rows.append((words, sorted(spans)))
    return rows


def write_spans(path, rows):
    path.write_text("".join(json.dumps({"tokens": words, "spans": spans}) + "\n" for words, spans in rows))
    return path


def read_spans(path):
    return [(row["tokens"], row["spans"]) for row in map(json.loads, path.read_text().splitlines())]
