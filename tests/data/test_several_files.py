"""--train_file given more than once."""

import json
from pathlib import Path

import pytest
import yaml

from ner_trainer import InputError, TrainConfig
from ner_trainer.cli import main
from ner_trainer.data.corpus import column
from ner_trainer.data.inputs import files_of_split, has_private_data
from ner_trainer.data.splits import read_splits


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/1.conll", "b/1.conll", "named/train.conll", "named/test.conll"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{name} B-FILE\nis O\n")
    Path("raw.jsonl").write_text(json.dumps({"text": "raw is", "label": [[0, 3, "FILE"]]}))


def first_words(*sources):
    corpora = read_splits(TrainConfig(train_file=list(sources)), {})
    return {split: [words[0] for words in column(corpus, "tokens")] for split, corpus in corpora.items()}


def test_files_folders_and_globs_of_any_format_are_all_read():
    assert first_words("raw.jsonl", Path("a"), "b/*.conll", "named") == {
        "train": ["raw", "a/1.conll", "b/1.conll", "named/train.conll"],
        "test": ["named/test.conll"],
    }


def test_a_file_that_is_reached_twice_is_read_once(tmp_path):
    Path("link.conll").symlink_to("a/1.conll")
    assert first_words("a", tmp_path / "a/1.conll", "link.conll") == {"train": ["a/1.conll"]}
    Path("doc.txt").write_text("Ada left")
    Path("doc.ann").write_text("T1\tPER 0 3\tAda\n")
    assert first_words("doc.txt", "doc.ann") == {"train": ["Ada"]}


def test_a_file_cannot_be_in_two_splits():
    with pytest.raises(InputError, match="as both test and train data"):
        first_words("named", "named/test.conll")


def test_equally_named_files_are_distinct_documents():
    corpus = read_splits(TrainConfig(train_file=["a", "b"]), {})["train"]
    assert list(column(corpus, "document_name")) == ["1.conll", "2/1.conll"]
    assert list(column(corpus, "document")) == [0, 1]


def test_every_source_counts_as_an_input():
    config = TrainConfig(train_file=["a", "named"], test_file="raw.jsonl")
    assert files_of_split(config, "train") == [Path("a/1.conll"), Path("named/train.conll")]
    Path("named/train.conll").chmod(0o600)
    assert has_private_data(config, [])


def test_a_run_records_and_protects_every_file(trained_model, tmp_path, capfd):
    files = ["--train_file", "raw.jsonl", "--train_file", "a"]
    run = ["--model_name_or_path", str(trained_model), "--max_train_steps", "1", "--output_dir", "out"]
    assert main(["train", *files, *run, "--keep_types", "false"]) == 0
    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert saved["train_file"] == [str(tmp_path / "raw.jsonl"), str(tmp_path / "a")]
    assert "raw.jsonl, a" in Path("out/report.html").read_text()
    capfd.readouterr()
    assert main(["evaluate", "out/model", "b", "--report", "raw.jsonl", *files]) == 2
    assert "raw.jsonl" in capfd.readouterr().err
