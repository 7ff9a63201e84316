"""Runs and jobs under --corrections."""

import json
import logging
from dataclasses import replace

import pytest

from ner_trainer import InputError, TrainConfig, crossval, train
from tests.support.sample import sample_rows, write_csv, write_json_lines
from tests.support.weights import PLAIN_SGD, assert_same_training


def as_correction(words, tags):
    starts = [len(" ".join([*words[:at], ""])) for at in range(len(words))]
    entities = []
    for start, word, tag in zip(starts, words, tags, strict=True):
        if tag.startswith("B-"):
            entities.append([start, start + len(word), tag[2:]])
        elif tag != "O":
            entities[-1][1] = start + len(word)
    return {"text": " ".join(words), "entities": entities}


def spoil(folder):
    """Write the sentences of `train_file` with some labels lost, and the corrections that restore them."""
    rows = sample_rows("train")[:33]
    spoilt = [(words, ["O"] * len(words) if at % 8 == 4 else tags) for at, (words, tags) in enumerate(rows)]
    corrections = write_json_lines(folder / "reviewed.jsonl", [as_correction(*row) for row in rows[4::8]])
    return {"train_file": write_csv(folder / "spoilt.csv", spoilt), "corrections": corrections}


def test_a_run_learns_the_corrected_labels_and_resumes_only_with_them(options, tmp_path):
    options |= PLAIN_SGD
    config = TrainConfig(**options | spoil(tmp_path))
    source = (tmp_path / "spoilt.csv").read_bytes()
    corrected, clean = train(config), train(TrainConfig(**options | {"output_dir": tmp_path / "clean"}))
    assert_same_training(corrected.model_dir, clean.model_dir, options["model_name_or_path"])
    assert (tmp_path / "spoilt.csv").read_bytes() == source
    with pytest.raises(InputError, match="data differs"):
        train(replace(config, corrections=None))
    moved = (tmp_path / "reviewed.jsonl").rename(tmp_path / "moved.jsonl")
    assert train(replace(config, corrections=moved)).metrics == corrected.metrics


def test_a_held_out_split_has_the_corrected_labels(options, tmp_path):
    texts = []
    for name, data in (("corrected", spoil(tmp_path)), ("clean", {})):
        train(
            TrainConfig(**options | data | {"output_dir": tmp_path / name, "holdout_fraction": 0.4}, max_train_steps=1)
        )
        lines = (tmp_path / name / "splits" / "test.jsonl").read_text().splitlines()
        texts.append([json.loads(line) | {"file": None} for line in lines])
    assert texts[0] == texts[1]
    assert any(record["source_row"] % 8 == 4 for record in texts[0])


def test_crossval_scores_corrected_sentences_and_does_not_raise_them(options, tmp_path):
    data = spoil(tmp_path)
    metrics = crossval(TrainConfig(**options | data | {"num_train_epochs": 1}), folds=2)
    lines = [json.loads(line)["line"] for line in (tmp_path / "out" / "audit.jsonl").read_text().splitlines()]
    assert sorted(lines) == [at + 2 for at in range(33) if at % 8 != 4]
    assert metrics["pooled"]["support"] == sum(tag[0] == "B" for _, tags in sample_rows("train")[:33] for tag in tags)


def test_a_correction_of_partial_labels_is_counted_once(options, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    data, validation = spoil(tmp_path), write_csv(tmp_path / "validation.csv", sample_rows("validation"))
    options |= {"train_file": None, "partial_file": data.pop("train_file"), "validation_file": validation}
    train(TrainConfig(**options | data, max_train_steps=1))
    assert caplog.text.count("Applied") == caplog.text.count("Applied 4 of 4 corrections") == 1


def test_a_run_learns_a_type_that_only_corrections_have(options, tmp_path):
    rows = [(words, [*tags[:-1], "B-END"]) for words, tags in sample_rows("train")[:12]]
    corrections = write_json_lines(tmp_path / "reviewed.jsonl", [as_correction(*row) for row in rows])
    model = train(TrainConfig(**options, corrections=corrections, max_train_steps=1)).model_dir
    assert "B-END" in json.loads((model / "config.json").read_text())["label2id"]
