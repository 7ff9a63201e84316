"""`doctor` passes where all is well, and each check fails on a fault of its kind."""

import json
import os
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ner_trainer
from ner_trainer import TrainConfig
from ner_trainer.cli import main
from ner_trainer.commands import doctor, doctor_checks
from ner_trainer.commands.doctor import CHECKS, NOT_RUN
from ner_trainer.engine import run
from ner_trainer.engine.checkpoint import Checkpoint
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.distributed import join_cluster
from ner_trainer.engine.memory_estimate import DryRun
from ner_trainer.engine.step import Worker
from tests.support.commands import accelerate_launch
from tests.support.ranks import outcomes_on, own_rank


def diagnose(plant=None, **options):
    """Plant a fault in this process, if one is given, and run `doctor`."""
    if plant:
        plant()
    return ner_trainer.doctor(**options)


def run_training_checks(names, plant, options):
    """Plant a fault in this process, run only the named training checks, and return the details of those that fail."""
    plant()
    config = TrainConfig(**options)
    with join_cluster(config) as cluster, ExitStack() as stack:
        checks = doctor_checks.TrainingChecks(config, cluster, stack)
        results = {name: getattr(checks, f"check_{name}")() for name in names}
    return {name: result.detail for name, result in results.items() if not result.ok}


def failures(diagnosis):
    return {check.name: check.detail for check in diagnosis.checks if not check.ok and check.detail != NOT_RUN}


@pytest.mark.floors
def test_one_process_passes_and_leaves_nothing_behind(tmp_path, capfd):
    assert main(["doctor", "--output_dir", str(tmp_path / "new" / "out"), "--mixed_precision", "bf16", "--json"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)
    assert (found["ok"], found["world_size"]) == (True, 1)
    assert [(*check, check["name"], check["ok"]) for check in found["checks"]] == [
        ("name", "ok", "detail", name, True) for name in CHECKS
    ]
    assert "WARNING: " not in err
    assert not list(tmp_path.iterdir())


@pytest.mark.distributed
def test_two_ranks_pass_in_a_folder_that_holds_other_files(tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    first, second = outcomes_on(2, partial(diagnose, output_dir=tmp_path, mixed_precision="fp16"))
    assert (first.ok, first.world_size, first.is_main_process) == (True, 2, True), failures(first)
    assert (second.ok, second.is_main_process) == (True, False)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("metrics.json", "mine")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [["--use_fsdp"], pytest.param(["--use_deepspeed", "--zero_stage", 3], marks=pytest.mark.exhaustive)],
    ids=["fsdp", "zero3"],
)
def test_the_sharding_of_a_launch_config_is_checked(tmp_path, monkeypatch, launcher):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    command = ["-m", "ner_trainer", "doctor", "--output_dir", tmp_path, "--mixed_precision", "bf16"]
    done = accelerate_launch(*launcher, "--num_processes", 2, *command)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("2 processes: passed") == 1
    assert "With sharding none" not in done.stdout


def test_an_old_library_fails_versions(tmp_path, monkeypatch, capfd):
    (info := tmp_path / "transformers-4.57.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: transformers\nVersion: 4.57.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 1
    out, err = capfd.readouterr()
    assert [line.split()[:2] for line in out.splitlines()[1:3]] == [["FAILED", "versions"], ["-", "kernels"]]
    assert err.endswith('Run: pip install "transformers>=5.15"\n')


def test_a_vendors_prerelease_of_the_floor_passes(tmp_path, monkeypatch):
    (info := tmp_path / "torch-2.7.0a0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch\nVersion: 2.7.0a0+7c8ec84dab.nv25.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.check_versions().ok


def test_a_gpu_that_torch_cannot_use_fails_kernels(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4, 470.82.01\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "driver sees a GPU (Tesla T4, 470.82.01)" in failures(diagnose())["kernels"]


def test_a_missing_rank_fails_group(monkeypatch):
    monkeypatch.setenv("NER_TRAINER_EXPECTED_WORLD_SIZE", "4")
    diagnosis = diagnose()
    assert list(failures(diagnosis)) == ["group"]
    assert "expects 4 processes" in failures(diagnosis)["group"]
    assert [check.name for check in diagnosis.checks] == list(CHECKS)


def break_the_training_checks():
    doctor_checks.TrainingChecks.__init__ = lambda *_: 1 / 0


def mismatched_versions_and_a_slow_link():
    break_the_training_checks()
    if own_rank():
        doctor_checks.installed_versions = lambda: doctor.installed_versions() | {"torch": "2.8.0"}
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor: (all_reduce(tensor), time.sleep(tensor.nbytes / 40e6))


def a_link_that_corrupts():
    break_the_training_checks()
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor: (all_reduce(tensor), tensor[1000:1001].add_(own_rank()))


@pytest.mark.distributed
def test_mismatched_versions_fail_group_and_a_bad_link_fails_all_reduce():
    found = failures(outcomes_on(2, diagnose, mismatched_versions_and_a_slow_link)[0])
    assert "Rank 1 has torch 2.8.0" in found["group"]
    assert "too slow" in found["all_reduce"]
    assert found["weights"].startswith("ZeroDivisionError")  # whatever goes wrong is a finding, and no traceback
    assert "corrupts data" in failures(outcomes_on(2, diagnose, a_link_that_corrupts)[0])["all_reduce"]


def ranks_that_train_alone():
    Replica.flush = lambda replica: None
    Replica.reducing = lambda replica, active: replica.accelerator.no_sync(replica.wrapped)


@pytest.mark.distributed
def test_ranks_that_train_alone_fail_weights(tmp_path):
    for found in outcomes_on(2, run_training_checks, ["weights"], ranks_that_train_alone, {"output_dir": tmp_path}):
        assert "do not train here yet" in found["weights"]


def four_unrelated_faults():
    isolated_accelerator, activation_bytes, tensors = (
        run.isolated_accelerator,
        DryRun.activation_bytes,
        Checkpoint.tensors,
    )
    run.isolated_accelerator = lambda cluster, _, compression: isolated_accelerator(cluster, "no", compression)
    DryRun.activation_bytes = lambda *arguments: activation_bytes(*arguments) // 4
    Checkpoint.tensors = lambda self, kind="": ((n, t * ("exp_avg/" not in n)) for n, t in tensors(self, kind))
    recover = Worker.recover

    def leave_a_gradient(worker, failed):
        recovered = recover(worker, failed)
        bias = worker.replica.model.classifier.bias
        bias.grad = bias.new_ones(bias.shape)
        return recovered

    Worker.recover = leave_a_gradient


@pytest.mark.slow
def test_precision_memory_forecast_and_resume_each_fail_on_their_fault(tmp_path):
    [diagnosis] = outcomes_on(1, partial(diagnose, four_unrelated_faults, output_dir=tmp_path, mixed_precision="bf16"))
    found = failures(diagnosis)
    assert list(found) == ["mixed_precision", "out_of_memory", "forecast", "resume"]
    assert "bf16 did not take effect. Pass --mixed_precision no" in found["mixed_precision"]
    assert "Recovery cannot be trusted" in found["out_of_memory"]
    assert "set --max_tokens yourself" in found["forecast"]
    assert "--checkpoint_dir" in found["resume"]


def a_precision_that_overflows():
    backward = Replica.backward
    Replica.backward = lambda self, loss: backward(self, loss * (1e30 if self.loss_scale else 1))


@pytest.mark.slow
def test_overflow_fails_mixed_precision_and_an_unwritable_folder_fails_resume(tmp_path):
    (tmp_path / "file").touch()
    options = {"output_dir": tmp_path / "file" / "out", "mixed_precision": "fp16"}
    [found] = outcomes_on(1, run_training_checks, ["mixed_precision", "resume"], a_precision_that_overflows, options)
    assert "too far" in found["mixed_precision"]
    assert "Pass another --output_dir" in found["resume"]


@pytest.mark.parametrize(
    ("link", "library", "said"),
    [("InfiniBand", "libabsent.so", "falls back to TCP"), ("InfiniBand", "libm.so.6", "loads."), ("Ethernet", "", "")],
)
def test_the_group_check_says_whether_infiniband_can_be_used(tmp_path, monkeypatch, link, library, said):
    (port := tmp_path / "mlx5_0" / "ports" / "1").mkdir(parents=True)
    (port / "link_layer").write_text(f"{link}\n")
    monkeypatch.setattr(doctor_checks, "INFINIBAND_DEVICES", tmp_path)
    monkeypatch.setattr(doctor_checks, "VERBS_LIBRARY", library)
    assert said in doctor_checks.describe_infiniband()
    assert bool(doctor_checks.describe_infiniband()) == bool(said)
