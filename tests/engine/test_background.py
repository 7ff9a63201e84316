"""Training goes on while a save is written, and the save is of the step at which it began."""

import errno
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch

from ner_trainer import TrainConfig, train
from ner_trainer.engine import checkpointer
from ner_trainer.engine.checkpoint import Checkpoint, list_checkpoints
from ner_trainer.errors import TrainingError
from ner_trainer.runtime import devices
from ner_trainer.tasks.ner.task import NerTask
from tests.support.faults import before_each_step
from tests.support.ranks import outcomes_on, train_with
from tests.support.sample import SAMPLE, write_without_entities
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights


def train_on_a_slow_disk(options, prepare=None):
    """The steps that had begun when each checkpoint was written. That of step 3 waits for two more, if it can."""
    begun, written, write, later = [], {}, Checkpoint.write, threading.Event()

    def note(loop):
        begun.append(loop.state.step + 1)
        if begun[-1] == 5:
            later.set()

    def slow_write(checkpoint, *arguments):
        if threading.current_thread() is not threading.main_thread():
            later.wait(60)
        written[checkpoint.step] = begun[-1]
        write(checkpoint, *arguments)

    before_each_step(note, after_saves=False)
    Checkpoint.write = slow_write
    train_with(options, prepare)
    return written


def saved_weights(options, step):
    checkpoint = Checkpoint.at(options["output_dir"] / "checkpoints", step)
    return {key.partition("/")[2]: tensor for key, tensor in checkpoint.tensors(("weight",))}


@pytest.mark.parametrize(
    ("world_size", "sharding"), [(1, "none"), pytest.param(2, "fsdp", marks=pytest.mark.distributed)]
)
def test_later_steps_do_not_reach_a_checkpoint_that_is_being_written(options, world_size, sharding):
    options |= PLAIN_SGD | {"checkpointing_steps": 3, "sharding": sharding}
    written, *_ = outcomes_on(world_size, train_on_a_slow_disk, options)
    assert written[3] >= 5
    expected = reference_weights(options | {"num_train_epochs": 1})
    assert_same_training(saved_weights(options, 3), expected, options["model_name_or_path"])


def with_free_memory(size):
    checkpointer.free_memory = lambda *_, **__: size


def test_with_no_room_for_a_copy_training_waits(options):
    options |= PLAIN_SGD | {"checkpointing_steps": 3}
    assert outcomes_on(1, train_on_a_slow_disk, options, partial(with_free_memory, 2**16)) == [{3: 3, 6: 6}]


def threads_that_write_the_model(options, free):
    threads, save_model = [], NerTask.save_model
    NerTask.save_model = lambda *given: threads.append(threading.current_thread().name) or save_model(*given)
    train_with(options, partial(with_free_memory, free))
    return threads


@pytest.mark.parametrize(("free", "in_background"), [(2**30, True), (2**16, False)])
def test_the_best_model_is_written_in_the_background_only_with_room_for_a_copy(
    options, tiny_model, free, in_background
):
    options |= {"validation_file": SAMPLE / "validation.csv", "model_name_or_path": tiny_model(head=False)}
    [threads] = outcomes_on(1, threads_that_write_the_model, options, free)
    assert (checkpointer.THREAD_NAME in threads) == in_background


def test_a_run_whose_only_best_model_is_its_last_writes_that_once_and_without_moments(options):
    options |= {"test_file": SAMPLE / "test.csv"}
    assert outcomes_on(1, threads_that_write_the_model, options, 2**30) == [["MainThread"]]
    [last] = list_checkpoints(options["output_dir"] / "checkpoints")
    assert {name.partition("/")[0] for name, _ in last.tensors()} == {"weight"}
    assert "| test |" in (options["output_dir"] / "model/README.md").read_text().partition("## Scores")[2]


def test_the_model_is_written_before_the_test_data_can_fail(options, monkeypatch):
    monkeypatch.setattr(NerTask, "predict", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(TrainConfig(**options, test_file=SAMPLE / "test.csv"))
    monkeypatch.undo()
    written = (weights := options["output_dir"] / "model/model.safetensors").read_bytes()
    metrics = train(TrainConfig(**options, test_file=SAMPLE / "test.csv")).metrics
    assert metrics["train"]["resumed_from_step"] == metrics["train"]["steps"]
    assert weights.read_bytes() == written


def test_a_containers_limit_is_shared_with_the_other_ranks(tmp_path, monkeypatch):
    own = psutil.Process().memory_info().rss
    (tmp_path / "memory.max").write_text(str(4 * own + 2**28))
    monkeypatch.setattr(devices, "CGROUP_LIMITS", [tmp_path / "memory.max"])
    assert checkpointer.has_room_for(2**27, processes_on_node=1)
    assert not checkpointer.has_room_for(2**27, processes_on_node=4)


def test_each_host_copy_is_freed_as_it_is_consumed():
    original = torch.ones(3)
    copies = checkpointer.copy_to_host([("first", original), ("second", original)])
    original += 1
    first = torch.multiprocessing.reductions.StorageWeakRef(next(copies)[1].untyped_storage())
    assert first.expired()
    assert next(copies)[1].tolist() == [1, 1, 1]


def interrupt_a_wait():
    writer, done = checkpointer.BackgroundWriter(), []
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def job():
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        done.append(True)

    with suppress(KeyboardInterrupt):
        writer.start(job)
        writer.wait()
    before = list(done)
    writer.join()
    return before, list(done)


def test_a_save_is_still_waited_for_after_a_ctrl_c():
    assert outcomes_on(1, interrupt_a_wait) == [([], [True])]


def train_while_the_disk_fills(options):
    """The first save fails once step 5 has begun. The last step that began, and the error."""
    begun, later = [], threading.Event()

    def note(loop):
        begun.append(loop.state.step + 1)
        if begun[-1] == 5:
            later.set()
            loop.checkpointer.close()

    def fail(*_):
        later.wait(60)
        raise OSError(errno.ENOSPC, "No space left on device")

    before_each_step(note, after_saves=False)
    Checkpoint.write = fail
    with pytest.raises(TrainingError) as raised:
        train_with(options)
    return begun[-1], str(raised.value)


@pytest.mark.distributed
def test_a_best_model_that_cannot_be_saved_stops_every_rank_a_step_later(options, tmp_path):
    options |= {"validation_file": write_without_entities(tmp_path), "eval_steps": 4, "num_train_epochs": 4}
    for step, error in outcomes_on(2, train_while_the_disk_fills, options):
        assert step == 6
        assert "No space left on device" in error


def test_no_job_runs_after_one_that_failed():
    writer, done = checkpointer.BackgroundWriter(), []
    for job in (partial(done.append, 1), lambda: 1 / 0, partial(done.append, 2)):
        writer.start(job)
    with pytest.raises(ZeroDivisionError):
        writer.wait()
    assert done == [1]
