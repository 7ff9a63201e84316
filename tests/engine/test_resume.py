"""The same command resumes from wherever a run ended."""

import errno
import json
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from ner_trainer import InputError, Tagger
from ner_trainer.engine import checkpoint as checkpoint_format
from ner_trainer.engine.checkpoint import Checkpoint, list_checkpoints
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.engine.run import ROOMY_MARGIN
from ner_trainer.errors import TrainingError
from tests.support.faults import around_loss, before_each_step, current, out_of_memory, signal_at_step
from tests.support.ranks import Ranks, outcomes_on, own_rank, train_on, train_with
from tests.support.sample import SAMPLE, write_without_entities
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights


def killed_at(step, world_size, options):
    assert outcomes_on(world_size, train_with, options, partial(signal_at_step, step)) == [None] * world_size


def saved_steps(options):
    return [checkpoint.step for checkpoint in list_checkpoints(options["output_dir"] / "checkpoints")]


@pytest.fixture
def unbroken(tmp_path):
    return lambda options, world_size=1: train_on(world_size, options | {"output_dir": tmp_path / "unbroken"})


def die_after(step, delay, in_save):
    """SIGKILL `delay` seconds after that step, or that step's save, begins. The timer lands anywhere."""

    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    arm = partial(signal.setitimer, signal.ITIMER_REAL, delay)

    write = Checkpoint.write

    def armed_write(checkpoint, *arguments):
        if checkpoint.step == step:
            arm()
        write(checkpoint, *arguments)

    if in_save:
        Checkpoint.write = armed_write
    else:
        before_each_step(lambda loop: arm() if loop.state.step == step else None, after_saves=False)


@pytest.mark.floors
@pytest.mark.parametrize(
    "seed",
    [
        1,
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 20)),
    ],
)
def test_a_kill_at_any_moment_changes_no_bit(options, unbroken, seed):
    options |= {"dropout": 0.1, "num_train_epochs": 5, "checkpointing_steps": 1, "max_tokens": 128}
    options |= {"validation_file": options["train_file"], "test_file": SAMPLE / "test.csv"}
    chance, in_save = random.Random(seed), seed % 2
    death = partial(die_after, chance.randrange(1, 13), chance.uniform(1e-4, 0.008 if in_save else 0.08), in_save)
    assert outcomes_on(1, train_with, options, death) == [None]
    if (options["output_dir"] / "model" / "config.json").exists():
        Tagger.from_pretrained(options["output_dir"] / "model")
    resumed, expected = train_on(1, options), unbroken(options)
    assert distance(resumed.model_dir, expected.model_dir) == 0
    assert all(resumed.metrics[split] == expected.metrics[split] for split in ("validation", "test"))


@pytest.mark.floors
@pytest.mark.distributed
def test_two_ranks_resume_bit_for_bit_with_dropout_and_the_fp16_scaler(options, unbroken):
    options |= {"dropout": 0.1, "checkpointing_steps": 2, "mixed_precision": "fp16", "num_train_epochs": 3}
    killed_at(5, 2, options)
    assert Checkpoint.at(options["output_dir"] / "checkpoints", 4).state()["scaler"]["scale"] < 2**16
    assert distance(train_on(2, options).model_dir, unbroken(options, 2).model_dir) == 0


def train_where_only_rank_0_sees_the_output(options, elsewhere):
    os.chdir(elsewhere if own_rank() else options["output_dir"].parent)
    return train_with(options | {"output_dir": options["output_dir"].name})


@pytest.mark.floors
@pytest.mark.distributed
@pytest.mark.parametrize(
    ("optim", "world_size"),
    [
        ("sgd", 1),
        ("adamw", 3),
        pytest.param("sgd", 3, marks=pytest.mark.exhaustive),
        pytest.param("adamw", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_resumes_on_another_number_of_processes(options, unbroken, tmp_path, optim, world_size):
    options |= (PLAIN_SGD if optim == "sgd" else {}) | {"checkpointing_steps": 2}
    killed_at(5, 2, options)
    (tmp_path / "elsewhere").mkdir()
    result, *_ = outcomes_on(world_size, train_where_only_rank_0_sees_the_output, options, tmp_path / "elsewhere")
    assert (result.metrics["train"]["resumed_from_step"], result.metrics["train"]["world_size"]) == (4, world_size)
    assert not any((tmp_path / "elsewhere").iterdir())
    expected = reference_weights(options) if optim == "sgd" else unbroken(options).model_dir
    assert_same_training(options["output_dir"] / "model", expected, options["model_name_or_path"])


@pytest.mark.distributed
def test_a_batch_size_from_per_device_options_is_multiplied_once(options):
    options |= PLAIN_SGD | {"checkpointing_steps": 2}
    per_device = options | {"batch_size": None, "per_device_train_batch_size": 8}
    killed_at(3, 2, per_device)
    assert_same_training(train_on(1, per_device).model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.distributed
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_the_same_step_on_all(options, number, tmp_path):
    options |= PLAIN_SGD | {"validation_file": write_without_entities(tmp_path)}
    errors = outcomes_on(2, train_with, options, partial(signal_at_step, 1, number, rank=1))
    assert [str(error) for error in errors] == ["Stopped and saved at step 3. Run the same command to go on."] * 2
    result = train_on(1, options)
    assert result.metrics["train"]["resumed_from_step"] == 3
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def age_rank_1_at_step_1():
    def age(loop):
        if own_rank() == 1 and loop.state.step == 1:
            loop.checkpointer.saved_at = time.monotonic() - 601

    before_each_step(age)


@pytest.mark.distributed
def test_ten_minutes_on_any_ranks_clock_save_a_checkpoint(options):
    train_on(2, options, age_rank_1_at_step_1)
    assert saved_steps(options) == [6, 3]  # the vote is read a step late


def flip_a_bit(folder):
    path = next(folder.glob("weight-*"))
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "no marker": lambda folder: (folder / "complete.json").unlink(),
    "torn marker": lambda folder: (folder / "complete.json").write_text('{"format_version": 1, "sha'),
    "missing file": lambda folder: next(folder.glob("exp_avg-*")).unlink(),
    "torn state": lambda folder: (folder / "state.json").write_text("{"),
    "flipped bit": flip_a_bit,
}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("no marker", "it was never completed"),
        ("torn marker", "it was never completed"),
        ("missing file", "exp_avg-00001.safetensors is missing"),
        ("torn state", "state.json is corrupt"),
        ("flipped bit", "weight-00000.safetensors is corrupt"),
    ],
)
def test_a_checkpoint_finds_each_kind_of_damage(tmp_path, damage, cause):
    checkpoint = Checkpoint.at(tmp_path, 4)
    checkpoint.write({"state": {}}, [("weight/bias", torch.ones(2)), ("exp_avg/bias", torch.ones(2))])
    assert checkpoint.find_damage() is None
    DAMAGES[damage](checkpoint.folder)
    assert checkpoint.find_damage() == cause
    assert list_checkpoints(tmp_path) == [checkpoint]


@pytest.mark.parametrize(
    "damage",
    [
        "flipped bit",
        "torn state",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("no marker", "torn marker", "missing file")),
    ],
)
def test_a_damaged_checkpoint_is_skipped_with_a_warning(options, unbroken, caplog, damage):
    options |= {"checkpointing_steps": 1}
    killed_at(4, 1, options)
    assert saved_steps(options) == [4, 3]
    DAMAGES[damage](options["output_dir"] / "checkpoints" / "step-00000004")
    result = train_on(1, options)
    assert "Skipping the checkpoint" in caplog.text
    assert result.metrics["train"]["resumed_from_step"] == 3
    assert distance(result.model_dir, unbroken(options).model_dir) == 0


def test_a_checkpoint_holds_no_pickle_and_a_newer_format_is_refused(options):
    killed_at(2, 1, options | {"checkpointing_steps": 2})
    folder = options["output_dir"] / "checkpoints" / "step-00000002"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    marker = folder / "complete.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        train_on(1, options)
    assert marker.exists()


def as_on_a_blob_mount(root, then=None):
    def refusing(real):
        def refuse(*paths, **settings):
            if any(isinstance(path, str | Path) and Path(path).is_relative_to(root) for path in paths):
                raise OSError(errno.ENOTSUP, "not supported")
            return real(*paths, **settings)

        return refuse

    for name in ("rename", "replace", "symlink", "link"):
        setattr(os, name, refusing(getattr(os, name)))
    if then:
        then()


@pytest.mark.floors
def test_checkpoints_on_a_mount_outlive_the_output_folder(options, unbroken, tmp_path):
    options |= {"validation_file": options["train_file"], "checkpointing_steps": 2}
    mounted = options | {"checkpoint_dir": tmp_path / "mount"}
    die_on_the_mount = partial(as_on_a_blob_mount, tmp_path, partial(signal_at_step, 5))
    assert outcomes_on(1, train_with, mounted, die_on_the_mount) == [None]
    shutil.rmtree(options["output_dir"])
    with pytest.raises(InputError, match="its --seed is 42, not 1"):
        train_on(1, mounted | {"seed": 1})
    result = train_on(1, mounted, partial(as_on_a_blob_mount, tmp_path))
    assert result.metrics["train"]["resumed_from_step"] == 4
    assert distance(result.model_dir, unbroken(options).model_dir) == 0


def fill_the_disk(module, name, steps):
    real = getattr(module, name)

    def write(*arguments):
        real(*arguments)
        if current["step"] is not None and current["step"] + 1 in steps:
            os.truncate([path for path in arguments if isinstance(path, Path)][-1], 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    before_each_step(lambda loop: None)
    setattr(module, name, write)


def fill_the_disk_for(what, steps):
    fill_the_disk(*{"checkpoint": (checkpoint_format, "write_bytes"), "model": (shutil, "copyfile")}[what], steps)


@pytest.mark.distributed
def test_a_full_disk_costs_a_routine_checkpoint_and_not_the_run(options):
    options |= {"checkpointing_steps": 2, "save_total_limit": 5}
    with Ranks(2, train_with, options, partial(fill_the_disk_for, "checkpoint", [4])) as ranks:
        assert ranks.outcomes()[0].metrics["train"]["steps"] == 6
        assert "No space left on device" in ranks.log()
    assert saved_steps(options) == [6, 2]


@pytest.mark.distributed
@pytest.mark.parametrize("what", ["checkpoint", "model"])
def test_a_full_disk_leaves_the_best_model_whole(options, tmp_path, what):
    options |= PLAIN_SGD | {"validation_file": write_without_entities(tmp_path)}
    for error in outcomes_on(2, train_with, options, partial(fill_the_disk_for, what, [6])):
        assert isinstance(error, TrainingError)
        assert "No space left on device" in str(error)
    first_epoch = reference_weights(options | {"num_train_epochs": 1})
    assert_same_training(options["output_dir"] / "model", first_epoch, options["model_name_or_path"])
    assert_same_training(train_on(1, options).model_dir, reference_weights(options), options["model_name_or_path"])


def run_out_of_memory_above(slots, then):
    around_loss(
        lambda _, loss, model, inputs: (out_of_memory if inputs["input_ids"].numel() > slots else loss)(model, inputs)
    )
    then()


def test_a_lowered_budget_is_kept(options, tmp_path):
    options |= {"checkpointing_steps": 2, "dropout": 0.1}
    outcomes_on(1, train_with, options, partial(run_out_of_memory_above, 100, partial(signal_at_step, 3)))
    resumed = train_on(1, options)
    unbroken = train_on(1, options | {"output_dir": tmp_path / "unbroken"}, partial(run_out_of_memory_above, 100, int))
    assert resumed.metrics["train"]["oom_recoveries"] == unbroken.metrics["train"]["oom_recoveries"] > 0
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


def margin_at_the_start(options):
    margins = []
    before_each_step(lambda loop: margins.append(loop.worker.budget.margin))
    train_with(options)
    return margins[0]


@pytest.mark.parametrize(("slots", "margin"), [(100, 1), (10**6, ROOMY_MARGIN)])
def test_a_resume_trusts_the_forecasts_margin_unless_memory_has_run_out(options, slots, margin):
    options |= {"checkpointing_steps": 2}
    outcomes_on(1, train_with, options, partial(run_out_of_memory_above, slots, partial(signal_at_step, 3)))
    assert outcomes_on(1, margin_at_the_start, options) == [margin]


def die_before_the_model_is_written():
    Checkpointer._write_model = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_after_the_last_step_trains_nothing_again(options, unbroken):
    assert outcomes_on(1, train_with, options, die_before_the_model_is_written) == [None]
    result = train_on(1, options)
    assert result.metrics["train"]["resumed_from_step"] == 6
    assert distance(result.model_dir, unbroken(options).model_dir) == 0
