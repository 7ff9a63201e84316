"""Folders and globs."""

import json
import logging
import shutil
from functools import partial

import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.cli import main
from ner_trainer.data.discovery import find_texts
from ner_trainer.data.records import Findings
from ner_trainer.data.splits import load_splits
from tests.support.faults import signal_at_step
from tests.support.ranks import outcomes_on, train_on, train_with


def fill(folder, *names):
    """Each file holds one sentence, whose first word is the file's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"tokens": [name, "exists"], "tags": ["B-FILE", "O"]}))
    return folder


def first_words(corpus):
    return [words[0] for words in corpus["tokens"]]


def splits(train_file, **options):
    config = TrainConfig(train_file=train_file, holdout_fraction=0, **options)
    return {split: first_words(corpus) for split, corpus in load_splits(config, {}).items()}


def test_a_folder_or_glob_is_its_data_files_in_order(tmp_path):
    folder = fill(tmp_path / "a [1]", "b.txt", "a/contest.tsv", "README", "LICENSE.txt", "SOURCE.md", ".git/HEAD")
    corpus = read_corpus(folder)
    assert (first_words(corpus), list(corpus["document"])) == (["a/contest.tsv", "b.txt"], [0, 1])
    assert corpus[1]["file"] == str(folder / "b.txt")
    assert first_words(read_corpus(tmp_path / "*" / "*.txt")) == ["b.txt"]
    with pytest.raises(InputError, match="no file or folder"):
        read_corpus(tmp_path / "*.csv")


@pytest.mark.parametrize(
    "names",
    [
        ("train.conll", "dev.conll", "test.conll"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("da-ud-train.iob2", "nerValid.txt", "TEST_1.tsv"),
        ("train/a.txt", "val/a.txt", "test/a.txt"),
        ("trainingdata.txt", "NCBIdevelopset_corpus.txt", "testset.txt"),
        ("mytrain.txt", "mydev.txt", "mytest.txt"),
        ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"),
        ("train/Berg_test.txt", "dev/Deutsche Train Co.txt", "test/Val d'Or.txt"),
    ],
)
def test_files_named_as_splits_become_them(tmp_path, names):
    expected = {split: [name] for split, name in zip(("train", "validation", "test"), names, strict=True)}
    assert splits(fill(tmp_path, *names)) == splits(tmp_path / "*") == expected
    with pytest.raises(InputError, match="must not be joined"):
        read_corpus(tmp_path)


def test_a_split_given_on_its_own_wins_and_files_of_no_split_are_reported(tmp_path, caplog):
    fill(tmp_path, "d/train.txt", "d/test.txt", "d/all.txt", "other.txt")
    assert splits(tmp_path / "d", test_file=tmp_path / "other.txt") == {"train": ["d/train.txt"], "test": ["other.txt"]}
    assert "all.txt" in caplog.text
    assert splits(tmp_path / "other.txt", test_file=tmp_path / "d")["test"] == ["d/test.txt"]


@pytest.mark.parametrize("folder", ["", "train/"])
def test_a_documents_title_makes_no_split(tmp_path, folder):
    names = [f"{folder}{title}.txt" for title in ("Acme", "Berg - test results", "Deutsche Train Co", "latestset")]
    fill(tmp_path, *names)
    assert splits(tmp_path) == {"train": names}
    assert first_words(read_corpus(tmp_path)) == names


def test_no_document_is_left_out_for_a_name_that_may_be_a_title(tmp_path):
    fill(tmp_path, "Acme.txt", "Berg_test_results.txt", "Deutsche_Train_Co.txt")
    with pytest.raises(InputError, match=r"Deutsche_Train_Co.txt may be the training split, or one document like Acme"):
        splits(tmp_path)


@pytest.mark.parametrize("names", [("NER train.txt", "NER test.txt"), ("My train set.txt", "Final test data.txt")])
def test_names_that_are_surely_splits_stay_so_beside_another_file(tmp_path, names):
    assert splits(fill(tmp_path, *names, "all.txt")) == {"train": [names[0]], "test": [names[1]]}


def test_suffixes_decide_unless_a_glob_asks_or_there_is_no_other_data(tmp_path):
    data = ["Novak v. Acme", "a.CONLL", "b.iob2", "corpus.001", "part-00000"]
    fill(tmp_path, *data, "c.old", "only/d.old", "train.bak", "train.conll~", "~$a.txt", "events.out.1")
    assert first_words(read_corpus(tmp_path)) == data
    assert first_words(read_corpus(tmp_path / "*.old")) == ["c.old"]
    assert first_words(read_corpus(tmp_path / "only")) == ["only/d.old"]


def test_the_marks_that_windows_leaves_are_skipped(tmp_path):
    fill(tmp_path, "train.conll")
    for name in ("train.conll:Zone.Identifier", "desktop.ini", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"[ZoneTransfer]\r\nZoneId=3\r\n")
    assert main(["check", str(tmp_path)]) == 0
    assert first_words(read_corpus(tmp_path)) == ["train.conll"]
    assert find_texts(tmp_path, Findings()) == [tmp_path / "train.conll"]


@pytest.mark.parametrize("copy", ["a.jsonl", "json/a.jsonl"])
def test_a_corpus_in_two_formats_is_refused_with_a_glob_that_works(tmp_path, copy):
    (file := fill(tmp_path, "a.conll") / copy).parent.mkdir(exist_ok=True)
    file.write_text('{"text": "a.conll exists", "label": [[0, 7, "FILE"]]}')
    with pytest.raises(InputError, match="label the same document") as refusal:
        read_corpus(tmp_path)
    assert first_words(read_corpus(str(refusal.value).split("'")[1])) == ["a.conll"]
    file.write_text('{"text": "Ada left", "label": [[0, 3, "PER"]]}')
    assert first_words(read_corpus(tmp_path)) == ["a.conll", "Ada"]


def test_every_skipped_file_is_listed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ner_trainer")
    data = ["authors.conll", "license_plates.txt", "notice-board.tsv"]
    fill(tmp_path, *data, ".hidden.txt", "README.md", "brat/unlabelled.txt")
    others = {
        "authors.txt": "Written by the team.",
        "labels.txt": "0 O\n1 B-PER\n",
        "brat/a.txt": "Ada",
        "brat/a.ann": "",
    }
    for name, content in others.items():
        (tmp_path / name).write_text(content)
    assert first_words(read_corpus(tmp_path)) == [data[0], "Ada", *data[1:]]
    listed = [line.strip().partition(":")[0] for line in caplog.text.splitlines() if line.startswith("  ")]
    names = [".hidden.txt", "README.md", "authors.txt", "brat/unlabelled.txt", "labels.txt"]
    assert listed == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize("output_dir", [".", pytest.param("outputs", marks=pytest.mark.slow)])
def test_a_run_does_not_read_what_it_wrote(options, tmp_path, output_dir):
    shutil.copy(options["train_file"], tmp_path / "sentences.csv")
    shutil.copytree(options["model_name_or_path"], tmp_path / "base")
    options |= {"train_file": tmp_path, "output_dir": tmp_path / output_dir, "checkpointing_steps": 2}
    outcomes_on(1, train_with, options, partial(signal_at_step, 3))
    resumed = train_on(1, options)
    assert resumed.metrics["train"]["resumed_from_step"] == 2
    assert train_on(1, options) == resumed


def test_held_out_files_are_never_trained_on_by_accident(tmp_path):
    with pytest.raises(InputError, match=r"test\.txt, which is named as held-out"):
        splits(fill(tmp_path, "data.txt", "test.txt"))
    assert splits(tmp_path / "test.txt") == {"train": ["test.txt"]}


def test_training_makes_the_checks_on_all_splits_at_once(tmp_path, caplog):
    (tmp_path / "train.txt").write_text("Ada B-PER\nleft O\n\nOslo\nis O\n")
    (tmp_path / "test.txt").write_text("Ada B-PER\nleft O\n\nAcme B-\nis O\n")
    with pytest.raises(InputError, match=r"(?s)train\.txt, line 4.*test\.txt, line 4.*--on_bad_rows skip"):
        splits(tmp_path)
    assert splits(tmp_path, on_bad_rows="skip") == {"train": ["Ada"], "test": ["Ada"]}
    for expected in ("Left out", "train.txt, line 4", "test.txt, line 4", "in two splits"):
        assert expected in caplog.text
