"""Labels that a model wrote and nobody corrected are marked `by_model`."""

import json

from ner_trainer import TrainConfig, convert, read_corpus
from ner_trainer.data.corpus import column, content_hash
from ner_trainer.data.splits import read_splits, write_split


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def marks(source, **options):
    corpus = read_corpus(source, **options)
    return list(corpus["by_model"]) if "by_model" in corpus.column_names else None


def test_the_mark_survives_every_round_trip_and_is_no_content(tmp_path):
    records = [{"tokens": ["Ada", word], "ner_tags": ["B-PER", "O"]} for word in ("left", "came")]
    plain = write(tmp_path / "plain.jsonl", records)
    marked = write(tmp_path / "marked.jsonl", [records[0], records[1] | {"by_model": True}])
    corpus = read_corpus(marked)
    assert marks(plain) is None
    assert content_hash(corpus) == content_hash(read_corpus(plain))
    train = read_splits(TrainConfig(), {"train": corpus})["train"]
    assert list(column(train, "by_model")) == [None, True]
    write_split(train, tmp_path / "split.jsonl")
    convert(marked, tmp_path / "converted.jsonl")
    corpus.to_pandas().to_csv(tmp_path / "saved.csv", index=False)
    for copy in (corpus.to_pandas(), *(tmp_path / name for name in ("split.jsonl", "converted.jsonl", "saved.csv"))):
        assert marks(copy) == [None, True]
