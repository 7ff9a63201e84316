"""The loop's schedule, validations, early stopping, warnings and failures."""

import json

import pytest

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.engine.checkpoint import list_checkpoints
from ner_trainer.engine.model import learning_rate_schedule
from ner_trainer.errors import InputError, TrainingError
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with
from tests.support.sample import SAMPLE
from tests.support.scoring import scores_of
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights


def test_the_rate_warms_up_and_decays():
    rate = learning_rate_schedule(TrainConfig(learning_rate=1.0), total_steps=100)
    assert [rate(step) for step in (0, 5, 10, 55, 100)] == [0, 0.5, 1, 0.5, 0]


@pytest.mark.parametrize(("change", "steps"), [({}, 6), ({"num_train_epochs": 0.5}, 2), ({"max_train_steps": 7}, 7)])
def test_metrics_describe_the_run(options, change, steps):
    result = train_on(1, options | change)
    assert json.loads((options["output_dir"] / "metrics.json").read_text()) == result.metrics
    found = result.metrics["train"]
    assert found.pop("tokens_per_second") > 0
    assert found.pop("peak_memory_bytes") > 2**26
    expected = {"world_size": 1, "peak_memory_kind": "resident", "oom_recoveries": 0, "resumed_from_step": 0}
    assert found == {"steps": steps, "kept_step": steps, "waiting_share": 0, **expected}


def test_validating_changes_nothing_that_is_learnt_with_dropout(options, tmp_path):
    options |= {"dropout": 0.3, "checkpointing_steps": 6}
    train_on(1, options)
    train_on(1, options | {"validation_file": options["train_file"], "eval_steps": 2, "output_dir": tmp_path / "other"})
    plain, validated = (dict(list_checkpoints(tmp_path / run / "checkpoints")[0].tensors()) for run in ("out", "other"))
    assert [name for name in plain if not plain[name].equal(validated[name])] == []


def test_early_stopping_keeps_the_best_model_and_tests_it(options, monkeypatch):
    scripted, score = iter([0.45, 0.1, 0.5, 0.4, 0.3]), NerExamples.score
    monkeypatch.setattr(
        NerExamples,
        "score",
        lambda self, found: score(self, found) | ({"f1": next(scripted)} if self.name == "validation" else {}),
    )
    options |= PLAIN_SGD | {"validation_file": SAMPLE / "validation.csv", "test_file": SAMPLE / "test.csv"}
    keeping_one = {"checkpointing_steps": 1, "save_total_limit": 1}  # the best is kept beside that one
    result = train_on(1, options | {"num_train_epochs": 20, "early_stopping_patience": 2} | keeping_one)
    assert [checkpoint.step for checkpoint in list_checkpoints(options["output_dir"] / "checkpoints")] == [12, 6]
    assert result.metrics["train"]["steps"] == 12
    assert result.metrics["validation"]["f1"] == 0.5
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def test_the_test_scores_are_those_of_the_saved_model(options, trained_model, monkeypatch):
    scripted, score = iter([0.5, 0.9, 0.1]), NerExamples.score
    monkeypatch.setattr(
        NerExamples,
        "score",
        lambda self, found: score(self, found) | ({"f1": next(scripted)} if self.name == "validation" else {}),
    )
    options |= {"model_name_or_path": trained_model, "validation_file": SAMPLE / "test.csv"}
    result = train_on(1, options | {"test_file": SAMPLE / "train.csv", "learning_rate": 0.02})
    saved = scores_of(Predictor(str(result.model_dir), mixed_precision="no"), read_corpus(SAMPLE / "train.csv"))
    assert 0 < saved["f1"] < 1
    assert result.metrics["test"].items() >= saved.items()


def test_validation_runs_every_n_steps_and_at_the_end(options, caplog):
    caplog.set_level("INFO", "ner_trainer")
    train_on(1, options | {"validation_file": SAMPLE / "validation.csv", "eval_steps": 4})
    assert [line.split(":")[0][-1] for line in caplog.messages if "Validation f1" in line] == ["0", "4", "6"]


@pytest.mark.distributed
def test_a_loss_that_stays_not_finite_stops_every_rank(options):
    errors = outcomes_on(2, train_with, options | PLAIN_SGD | {"learning_rate": 1e30, "num_train_epochs": 50})
    assert all(
        isinstance(error, TrainingError) and "--learning_rate 1e+30 is too high" in str(error) for error in errors
    )
    assert [error.is_echo for error in errors] == [False, True]


@pytest.mark.parametrize("validation_file", [SAMPLE / "validation.csv", None], ids=["validated", "alone"])
def test_a_model_that_finds_nothing_is_warned_of(options, tiny_model, caplog, validation_file):
    options["model_name_or_path"] = tiny_model(head=False)
    train_on(1, options | {"validation_file": validation_file, "num_train_epochs": 1})
    assert "THE MODEL PREDICTS NO ENTITIES" in caplog.text
    assert "--num_train_epochs" in caplog.text


def test_a_run_that_finds_nothing_only_at_first_is_not_warned_of(options, caplog):
    caplog.set_level("INFO", "ner_trainer")
    result = train_on(1, options | {"validation_file": options["train_file"], "max_train_steps": 60, "eval_steps": 6})
    assert "Validation f1 at step 6: 0.0000" in caplog.text
    assert result.metrics["validation"]["f1"] > 0.3
    assert "NO ENTITIES" not in caplog.text


def train_with_other_file_on_rank_1(options, other):
    return train_with(options | ({"train_file": other} if own_rank() == 1 else {}))


@pytest.mark.distributed
@pytest.mark.parametrize(("other", "message"), [("missing.csv", "missing.csv"), ("test.csv", "different data")])
def test_bad_input_on_one_rank_stops_all(options, other, message):
    errors = outcomes_on(2, train_with_other_file_on_rank_1, options, SAMPLE / other)
    assert all(isinstance(error, InputError) and message in str(error) for error in errors)
