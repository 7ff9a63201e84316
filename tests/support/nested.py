"""The sample's sentences with entities that overlap, by rules that a tiny model can learn."""

import json

from ner_trainer import TrainConfig, train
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


def train_span_model(data, model, folder):
    """Train a span head until it knows the data by heart, and return its folder."""
    config = TrainConfig(
        train_file=data,
        head="spans",
        model_name_or_path=model,
        output_dir=folder,
        holdout_fraction=0,
        batch_size=16,
        num_train_epochs=40,
        learning_rate=1e-2,
        dropout=0,
        mixed_precision="no",
        use_cpu=True,
    )
    return train(config).model_dir
