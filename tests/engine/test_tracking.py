"""Experiment trackers get the options, the loss and the scores, and never hold up training."""

import os
import threading
import time

import pytest
from accelerate import tracking as accelerate_tracking

from ner_trainer import InputError, TrainConfig, crossval, train
from ner_trainer.engine import tracking
from ner_trainer.errors import TrainingError
from tests.support.fake_mlflow import fake_mlflow
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE


@pytest.fixture
def tracker(monkeypatch):
    """A tracker class registered with Accelerate as "diary"."""

    class Diary(accelerate_tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "diary", False, None
        entries = []  # noqa: RUF012

        def __init__(self, project):
            super().__init__()

        def store_init_configuration(self, values):
            self.entries.append((None, values))

        def log(self, values, step=None):
            self.entries.append((step, values))

    monkeypatch.setitem(accelerate_tracking.LOGGER_TYPE_TO_CLASS, "diary", Diary)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: ["diary"])
    return Diary


def test_a_tracker_gets_the_options_the_loss_and_the_scores(options, tracker):
    result = train_on(1, options | {"report_to": "diary", "test_file": SAMPLE / "test.csv"})
    (_, given), *steps, (_, scores) = tracker.entries
    assert given["batch_size"] == 16
    assert [step for step, _ in steps] == [1, 2, 3, 4, 5, 6]
    assert steps[-1][1]["train_loss"] < steps[0][1]["train_loss"]
    assert scores == {f"test_{name}": result.metrics["test"][name] for name in ("precision", "recall", "f1", "support")}


def test_a_broken_tracker_is_turned_off(options, tracker, caplog):
    tracker.log = lambda *_, **__: 1 / 0
    assert train_on(1, options | {"report_to": "diary"}).metrics["train"]["steps"] == 6
    assert caplog.text.count("diary tracker failed") == 3
    assert "turned off" in caplog.text


def test_scores_that_a_tracker_missed_are_sent_again_at_the_end(options, tracker):
    def log(self, values, step=None, failures=iter(range(3))):  # noqa: B008
        if next(failures, None) is not None:
            raise ConnectionError
        self.entries.append((step, values))

    tracker.log = log
    train_on(1, options | {"report_to": "diary", "validation_file": SAMPLE / "validation.csv"})
    assert [step for step, values in tracker.entries if "validation_f1" in values] == [0, 3, 6]


def test_a_tracker_that_lags_skips_points_of_the_loss_and_no_score(options, tracker, monkeypatch, caplog):
    last_step, log = threading.Event(), tracker.log

    def log_late(self, values, step=None):
        last_step.wait()
        time.sleep(0.2 * (step == 0))
        log(self, values, step)

    tracker.log = log_late
    monkeypatch.setattr(tracking, "MAX_LAG_SECONDS", 0.1)
    splits = {"validation_file": SAMPLE / "validation.csv", "test_file": SAMPLE / "test.csv", "report_to": "diary"}
    train(TrainConfig(**options, **splits), callback=lambda progress: last_step.set() if progress.step == 6 else None)
    _, *sent = ((step, next(iter(values)).partition("_")[0]) for step, values in tracker.entries)
    scores = [(0, "validation"), (3, "validation"), (6, "validation"), (6, "test")]
    assert [entry for entry in sent if entry[1] != "train"] == scores
    assert (2, "train") not in sent
    assert "points of the training loss" in caplog.text


def test_a_tracker_that_hangs_is_left_behind_with_a_warning(options, tracker, monkeypatch, caplog):
    release = threading.Event()
    tracker.log = lambda *_, **__: release.wait()
    monkeypatch.setattr(tracking, "SECONDS_TO_FINISH", 0.1)
    assert (
        train_on(1, options | {"report_to": "diary", "test_file": SAMPLE / "test.csv"}).metrics["train"]["steps"] == 6
    )
    assert "did not get 1 set of validation or test scores" in caplog.text
    release.set()


@pytest.mark.parametrize(("name", "message"), [("wandb", "pip install wandb"), ("wand", "cannot be wand")])
def test_a_tracker_that_is_not_there_is_refused(options, tracker, name, message):
    with pytest.raises(InputError, match=message):
        train_on(1, options | {"report_to": name})


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    from mlflow import MlflowClient

    return MlflowClient()


@pytest.mark.slow
def test_each_fold_gets_a_child_of_a_jobs_mlflow_run_once(options, store, monkeypatch):
    run_id = store.create_run(experiment := store.create_experiment("job")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    for _ in range(2):
        metrics = crossval(TrainConfig(**options), folds=2)
    children = store.search_runs([experiment], f"tags.mlflow.parentRunId = '{run_id}'")
    assert sorted((run.info.run_name, run.info.status, run.data.metrics["test_support"]) for run in children) == [
        (f"fold-{number}", "FINISHED", fold["support"]) for number, fold in enumerate(metrics["folds"], 1)
    ]
    assert (store.get_run(run_id).info.status, store.get_run(run_id).data.metrics) == ("RUNNING", {})


@pytest.mark.slow
def test_a_jobs_mlflow_run_is_joined_by_rank_0_and_left_open(options, store, monkeypatch, tmp_path):
    run_id = store.create_run(store.create_experiment("job")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    result = train_on(2, options | {"validation_file": SAMPLE / "validation.csv", "test_file": SAMPLE / "test.csv"})
    assert [metric.step for metric in store.get_metric_history(run_id, "train_loss")] == [1, 2, 3, 4, 5, 6]
    train_on(1, options | {"output_dir": tmp_path / "restarted", "max_tokens": 64})
    run = store.get_run(run_id)
    assert len(store.get_metric_history(run_id, "train_loss")) == 12
    assert run.data.metrics["test_support"] == result.metrics["test"]["support"]
    assert (run.info.status, run.data.params["batch_size"], os.environ["MLFLOW_RUN_ID"]) == ("RUNNING", "16", run_id)
    assert len(run.data.metrics) <= 50
    assert len(run.data.params) <= 100
    assert store.get_experiment_by_name("ner_trainer") is None


@pytest.mark.slow
def test_a_sweeps_trial_logs_the_kept_models_score_once_under_its_own_name(options, store, monkeypatch, trained_model):
    run_id = store.create_run(store.create_experiment("job")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    monkeypatch.setenv("NER_TRAINER_JOB", "sweep")
    ruinous = {"model_name_or_path": trained_model, "learning_rate": 1, "warmup_ratio": 0.5, "eval_steps": 1}
    result = train_on(2, options | ruinous | {"validation_file": SAMPLE / "validation.csv"})
    [objective] = store.get_metric_history(run_id, "best_validation_f1")
    assert store.get_metric_history(run_id, "validation_f1")[-1].value < objective.value
    assert objective.value == result.metrics["validation"]["f1"]


@pytest.fixture
def trial(options, monkeypatch):
    """Options for a sweep's trial of 200 steps and 4 validations, and its server, which takes 0.7 s a call."""
    with fake_mlflow() as server:
        variables = {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_RUN_ID": "trial", "NER_TRAINER_JOB": "sweep"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        splits = {"validation_file": SAMPLE / "validation.csv", "test_file": SAMPLE / "test.csv"}
        yield options | splits | {"max_train_steps": 200, "eval_steps": 50}, server


@pytest.mark.slow
def test_a_slow_server_gets_every_point_of_a_fast_run(trial, caplog):
    options, server = trial
    metrics = train_on(1, options).metrics
    assert [step for step, _ in server.history("train_loss")] == list(range(1, 201))
    assert [step for step, _ in server.history("validation_f1")] == [0, 50, 100, 150, 200]
    assert server.history("test_f1") == [(200, metrics["test"]["f1"])]
    assert server.history("best_validation_f1") == [(200, metrics["validation"]["f1"])]
    assert "tracker" not in caplog.text


@pytest.mark.slow
def test_the_objective_is_sent_after_the_tracker_is_off_or_the_trial_fails(trial, monkeypatch):
    options, server = trial
    monkeypatch.setattr(tracking, "OBJECTIVE_RETRY_SECONDS", (0, 0))
    server.seconds_a_call, server.refuses = 0, bool
    with pytest.raises(TrainingError, match="sweep cannot rank it"):
        train_on(1, options)
    assert (options["output_dir"] / "model/config.json").exists()

    attempts = iter([True, False])
    server.refuses = lambda metrics: metrics and (not metrics[0]["key"].startswith("best_") or next(attempts))
    metrics = train_on(1, options).metrics
    assert server.history("best_validation_f1") == [(200, metrics["validation"]["f1"])]


@pytest.mark.slow
def test_on_databricks_the_experiment_is_a_path(options, store, monkeypatch):
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: "databricks")  # the client still gets the local store
    train_on(1, options | {"report_to": "mlflow"})
    assert store.get_experiment_by_name("/Shared/ner_trainer")


@pytest.mark.slow
def test_a_stated_run_is_joined_but_not_by_a_repeat(options, store):
    run_id = store.create_run(store.create_experiment("job")).info.run_id
    train_on(1, options | {"mlflow_run_id": run_id})
    assert "train_loss" in store.get_run(run_id).data.metrics
    assert run_id not in (options["output_dir"] / "config.yaml").read_text()


@pytest.mark.slow
def test_outside_a_job_mlflow_gets_a_run_of_its_own(options, store):
    train_on(1, options | {"report_to": "mlflow"})
    [run] = store.search_runs([store.get_experiment_by_name("ner_trainer").experiment_id])
    assert run.info.status == "FINISHED"
    assert "train_loss" in run.data.metrics
