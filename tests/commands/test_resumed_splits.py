"""A run resumes on the very data that it began with. Only such a run may keep labels that a new one is refused."""

import json
from contextlib import contextmanager
from functools import partial

import pytest

from ner_trainer import InputError, TrainConfig, crossval, read_corpus, train
from ner_trainer.commands import train as train_module
from ner_trainer.data import splits
from ner_trainer.launch import JOB_KIND

pytestmark = pytest.mark.floors

SENTENCES = [[f"w{number}", "left"] for number in range(600)]


def write(path, sentences, **keys):
    records = ({"tokens": words, "ner_tags": ["B-PER", *["O"] * (len(words) - 1)], **keys} for words in sentences)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def options(options, tmp_path):
    data = write(tmp_path / "data.jsonl", SENTENCES)
    return options | {"train_file": data, "num_train_epochs": None, "max_train_steps": 1}


@contextmanager
def as_released():
    """Release 8d6dfc4 split by hashes alone, kept no earlier run's split, and took any labels for gold."""

    def hold_out(config, corpora, earlier=()):
        if splits.needs_hold_out(config, corpora):
            return next(splits.hold_out_as_released(corpora["train"], config))
        return corpora

    def into_folds(corpus, config, folds):
        masks = splits.split_into_folds_as_released(corpus, config, folds)
        return [fold["test"] for fold in masks], masks

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_module, "complete_splits", hold_out)
        patch.setattr(train_module, "split_into_folds", into_folds)
        patch.setattr(train_module, "read_splits", lambda *arguments, **_: splits.read_splits(*arguments, begun=True))
        yield


def with_near_copy(file, choose):
    """Add a sentence that is another but for its punctuation, where `choose` accepts the two rows' numbers."""
    corpus = read_corpus(write(file, [*SENTENCES, *([*words, "!"] for words in SENTENCES)]))
    accepts = choose(corpus)
    row = next(row for row in range(len(SENTENCES)) if accepts(row, row + len(SENTENCES)))
    return read_corpus(write(file, [*SENTENCES, [*SENTENCES[row], "!"]]))


def test_an_old_run_resumes_where_only_its_training_data_differs_from_todays(options):
    config = TrainConfig(**options | {"holdout_fraction": 0.1})

    def across_test_and_train(corpus):
        rows = {name: set(it["source_row"]) for name, it in next(splits.hold_out_as_released(corpus, config)).items()}
        return lambda row, copy: row in rows["test"] and copy in rows["train"]

    corpus = with_near_copy(options["train_file"], across_test_and_train)
    then, now = next(splits.hold_out_as_released(corpus, config)), splits.hold_out(corpus, config)
    assert [name for name in now if list(now[name]["line"]) != list(then[name]["line"])] == ["train"]
    with as_released():
        metrics = train(config).metrics
    assert train(config).metrics == metrics


def test_an_old_cross_validation_resumes_where_only_a_later_fold_differs_from_todays(options):
    config = TrainConfig(**options)

    def across_later_folds(corpus):
        _, second, third = (fold["test"] for fold in splits.split_into_folds_as_released(corpus, config, 3))
        return lambda row, copy: second[row] and third[copy]

    corpus = with_near_copy(options["train_file"], across_later_folds)
    then, (_, now) = splits.split_into_folds_as_released(corpus, config, 3), splits.split_into_folds(corpus, config, 3)
    assert [(old["train"] == new["train"]).all() for old, new in zip(then, now, strict=True)] == [True, False, False]
    with as_released():
        metrics = crossval(config, folds=3)
    assert crossval(config, folds=3) == metrics


def test_an_old_run_resumes_on_text_that_its_starting_model_had_held_out(options, tmp_path):
    first = train(TrainConfig(**options | {"holdout_fraction": 0.1, "output_dir": tmp_path / "first"}))
    test_file = write(tmp_path / "test.jsonl", [["Ada", "came"]])
    more = {"model_name_or_path": first.model_dir, "test_file": test_file, "holdout_fraction": 0.1}
    with as_released():
        metrics = train(TrainConfig(**options | more)).metrics
    assert train(TrainConfig(**options | more)).metrics == metrics


@pytest.mark.parametrize("command", [train, partial(crossval, folds=2)], ids=["train", "crossval"])
def test_a_job_keeps_a_models_labels_as_gold_only_on_the_data_that_it_began_with(
    options, tmp_path, monkeypatch, command
):
    monkeypatch.setenv(JOB_KIND, "command")
    validation = write(tmp_path / "validation.jsonl", [["Ada", "came"]], by_model=True)
    options |= {"validation_file": validation, "checkpoint_dir": tmp_path / "checkpoints"}
    with as_released():
        command(TrainConfig(**options))
    command(TrainConfig(**options | {"output_dir": tmp_path / "restarted"}))
    write(validation, [["Bo", "came"]], by_model=True)
    with pytest.raises(InputError, match="a model labelled 1 sentence of it"):
        command(TrainConfig(**options | {"output_dir": tmp_path / "next month"}))
