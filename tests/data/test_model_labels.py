"""Labels that a model wrote and nobody corrected are marked `by_model`."""

import json

import pandas as pd
import pytest

from ner_trainer import InputError, TrainConfig, check, convert, predict, read_corpus, score, suggest
from ner_trainer.cli import main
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


def predicted(text, name="", **keys):
    """Write a record as both releases' `predict` did, with an entity if `name` starts the text."""
    entities = [{"start": 0, "end": len(name), "text": name, "label": "PER", "score": 0.9}] if name else []
    return {"text": text, "entities": entities, **keys}


VERSION = {"ner_trainer_record": 1}
OLD = [predicted("It rained."), predicted("Ada left.", "Ada"), predicted("It snowed.")]
NEW = [record | VERSION for record in OLD]
GOLD = [{"text": "Bo came.", "entities": [{"start": 0, "end": 2, "label": "PER"}]}, predicted("It froze.")]


def test_what_predict_and_suggest_write_is_marked(trained_model, tmp_path):
    texts = ["and so on", "Mara Quillon flew to Eldermouth for the talks."]
    texts = pd.DataFrame({"text": texts, "by_model": False})  # which is true only of the input's labels
    outputs = [predict(trained_model, texts), suggest(trained_model, texts, count=2)]
    for records in [*outputs, suggest(trained_model, texts, count=2, label_studio=True)]:
        assert marks(write(tmp_path / "out.jsonl", records)) == marks(pd.DataFrame(outputs[0])) == [True, True]
    assert marks(pd.DataFrame(outputs[1])) == [True, True]
    assert marks(write(tmp_path / "out.jsonl", [line | {"by_model": False} for line in outputs[1]])) is None


@pytest.mark.parametrize("records", [OLD, NEW, NEW[:1]])
def test_predictions_are_marked_in_any_format(records, tmp_path):
    frame = pd.DataFrame(records)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (write(tmp_path / "a.jsonl", records), frame, tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert marks(source) == [True] * len(records)


@pytest.mark.parametrize("copies", [1, 300])
def test_in_joined_files_only_the_models_records_are_marked(copies, tmp_path):
    found = marks(write(tmp_path / "a.jsonl", GOLD * copies + NEW + GOLD[::-1]))
    assert found == [None] * 2 * copies + [True] * 3 + [None] * 2


def test_only_the_column_that_a_model_wrote_is_marked(tmp_path):
    file = write(tmp_path / "a.jsonl", [record | {"labels": [[0, 2, "X"]]} for record in NEW])
    assert marks(file, label_column_name="labels") is None
    assert marks(file, label_column_name="entities") == [True] * 3


@pytest.mark.parametrize(
    "export",
    [
        lambda it: {"id": 1, "text": it["text"], "label": [[0, 2, "X"]], "Comments": [], "by_model": True, **VERSION},
        lambda it: {"text": it["text"], "spans": it["entities"], "answer": "accept", "by_model": True, **VERSION},
        lambda it: {"id": 1, "text": it["text"], "entities": [], "relations": [], **VERSION},
        lambda it: it | {"by_model": False},
    ],
    ids=["doccano", "prodigy", "doccano with relations", "editor"],
)
def test_reviewed_labels_are_not_marked(export, tmp_path):
    assert marks(write(tmp_path / "a.jsonl", map(export, NEW))) is None


def test_convert_drops_the_mark_only_when_told_to(tmp_path, caplog):
    file = write(tmp_path / "a.jsonl", NEW)
    assert main(["convert", str(file), str(tmp_path / "reviewed.jsonl"), "--reviewed"]) == 0
    assert marks(tmp_path / "reviewed.jsonl") is None
    assert "nobody has corrected" not in caplog.text
    with pytest.raises(InputError, match=r"line 1: .*CoNLL cannot mark them.*--reviewed"):
        convert(file, tmp_path / "b.conll")
    assert not (tmp_path / "b.conll").exists()
    assert convert(file, tmp_path / "b.conll", reviewed=True)["records"] == 3
    convert(file, tmp_path / "b.jsonl")
    assert marks(tmp_path / "b.jsonl") == [True] * 3


@pytest.mark.parametrize("option", ["validation_file", "test_file"])
def test_a_models_labels_give_no_score(option, tmp_path, caplog):
    gold, tagged = write(tmp_path / "gold.jsonl", GOLD), write(tmp_path / "tagged.jsonl", NEW)
    config = TrainConfig(train_file=gold, on_bad_rows="skip", **{option: tagged})
    with pytest.raises(InputError, match=r"a model labelled 3 sentences of it.*--reviewed"):
        read_splits(config, {})
    assert len(read_splits(config, {}, begun=True)) == 2
    assert score(NEW, NEW)["f1"] == 1
    assert caplog.text.count("agreement with that model") == 1


def test_check_and_train_count_them(tmp_path, caplog):
    file = write(tmp_path / "a.jsonl", GOLD + NEW)
    report = check(file)
    assert (report["ok"], report["corpora"][0]["by_model"]) == (True, 3)
    read_splits(TrainConfig(train_file=file), {})
    assert "a.jsonl, line 3: a model labelled 3 sentences" in caplog.text
