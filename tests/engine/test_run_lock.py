"""Two runs that are started on one folder."""

import json
import os
import shutil
import signal
import socket
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
from transformers import AutoConfig

from ner_trainer import InputError
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.errors import TrainingError
from tests.support.faults import signal_at_step
from tests.support.ranks import Ranks, train_on, train_with
from tests.support.sample import sample_rows, write_csv
from tests.support.weights import distance


@pytest.fixture
def other(options, tmp_path):
    """As many labels, under other names."""
    rows = [(words, [tag.replace("PER", "WHO") for tag in tags]) for words, tags in sample_rows("train")[:33]]
    return options | {"train_file": write_csv(tmp_path / "other.csv", rows)}


def pause_at(step, host):
    socket.gethostname = lambda: host
    signal_at_step(step, signal.SIGSTOP)


@contextmanager
def paused(options, host=None, step=1):
    """Gives a function that lets the run go on, and returns how it ended."""
    with Ranks(1, train_with, options, partial(pause_at, step, host or socket.gethostname())) as ranks:
        process = psutil.Process(ranks.processes[0].pid)
        ranks.wait_until(lambda: process.status() == psutil.STATUS_STOPPED)

        def finish():
            process.resume()
            return ranks.outcomes()[0]

        yield finish


def test_a_live_run_keeps_its_folders(options, other, tmp_path):
    sharing = {"output_dir": tmp_path / "another", "checkpoint_dir": options["output_dir"] / "checkpoints"}
    with paused(options) as finish:
        for second in (options, other, other | {"overwrite_output_dir": True}, other | sharing):
            with pytest.raises(InputError, match="in use by a run that is still going"):
                train_on(1, second)
        copy = shutil.copytree(options["output_dir"], tmp_path / "copy")
        assert distance(train_on(1, options | {"output_dir": copy}).model_dir, finish().model_dir) == 0
    assert not list(options["output_dir"].rglob(".*"))


def test_of_two_runs_that_start_together_one_finishes(options, other):
    with Ranks(1, train_with, options) as first, Ranks(1, train_with, other) as second:
        outcomes = [*first.outcomes(), *second.outcomes()]
    refused = [isinstance(outcome, InputError) for outcome in outcomes]
    assert sorted(refused) == [False, True]
    assert ("B-WHO" in AutoConfig.from_pretrained(options["output_dir"] / "model").label2id) == refused[0]


def test_a_run_on_another_machine_gives_way_to_its_restart_and_to_no_other(options, other):
    with paused(options | {"checkpointing_steps": 2}, host="elsewhere") as finish:
        with pytest.raises(InputError, match="its train data differs"):
            train_on(1, other)
        restart = train_on(1, options)
        before = {path: path.read_bytes() for path in options["output_dir"].rglob("*") if path.is_file()}
        stopped = finish()
    assert isinstance(stopped, TrainingError)
    assert "Another run has taken over" in str(stopped)
    assert {path: path.read_bytes() for path in options["output_dir"].rglob("*") if path.is_file()} == before
    assert json.loads(before[options["output_dir"] / "metrics.json"]) == restart.metrics


def test_a_run_continues_when_its_checkpoints_are_deleted_to_make_room(options):
    with paused(options | {"checkpointing_steps": 2}, step=3) as finish:
        shutil.rmtree(options["output_dir"] / "checkpoints")
        (options["output_dir"] / "checkpoints").mkdir()
        assert finish().metrics["train"]["steps"] == 6


def copy_in_before(method, source, target):
    real = getattr(Checkpointer, method)

    def patched(*arguments):
        shutil.copytree(source, target, dirs_exist_ok=True)
        return real(*arguments)

    setattr(Checkpointer, method, patched)


@pytest.mark.parametrize("method", ["resume", "_write_model"])
def test_another_runs_checkpoint_is_never_loaded(options, other, tmp_path, method):
    train_on(1, other | {"output_dir": tmp_path / "other"})
    swap = partial(copy_in_before, method, tmp_path / "other/checkpoints", options["output_dir"] / "checkpoints")
    with pytest.raises(TrainingError, match="is now another run's: its train data differs"):
        train_on(1, options, swap)
    assert not os.path.lexists(options["output_dir"] / "model")
