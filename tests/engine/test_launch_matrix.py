"""Every sharding under every launcher, for every loss, gives the weights of one process."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import pytest
from accelerate.commands.config import config, config_utils

from ner_trainer.azure.job_yaml import launch_config
from tests.support.commands import ROOT, accelerate_command, flags, require
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import free_port, train_on
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

pytestmark = pytest.mark.slow

SHARDINGS = ["none", "optimizer", "fsdp", "zero2", "zero3"]
SCRIPT = ROOT / "tests" / "support" / "several_runs.py"


@pytest.fixture(scope="module")
def tasks(tiny_model, train_file, tmp_path_factory):
    """For each loss: its options, and the model of one process before and after. The head is new, as users' are."""
    folder = tmp_path_factory.mktemp("matrix")
    common = PLAIN_SGD | {"model_name_or_path": tiny_model(head=False), "holdout_fraction": 0, "dropout": 0}
    common |= {"batch_size": 16, "max_train_steps": 4, "max_tokens": 128, "mixed_precision": "no", "use_cpu": True}
    changes = {"ner": {"train_file": train_file}}
    for name, scored, rate in (("scored", True, 0.1), ("contrastive", False, 0.01)):
        file = write_pairs(folder / f"{name}.csv", sample_pairs(33, scored))
        changes[name] = {"task": "pairs", "train_file": file, "learning_rate": rate}
    found = {}
    for name, change in changes.items():
        options = common | change
        before = train_on(1, options | {"output_dir": folder / f"{name}-before", "learning_rate": 1e-9})
        found[name] = options, before.model_dir, train_on(1, options | {"output_dir": folder / name}).model_dir
    return found


@pytest.fixture
def check(tasks, tmp_path):
    def run(launcher, shardings, *, by_flag=True, **variables):
        runs = {(name, mode): tmp_path / f"{name}-{mode}" for name in tasks for mode in shardings}
        commands = [
            flags(tasks[name][0] | {"output_dir": out, "sharding": mode if by_flag else None})
            for (name, mode), out in runs.items()
        ]
        (tmp_path / "runs.json").write_text(json.dumps(commands))
        command = list(map(str, [*launcher, SCRIPT, tmp_path / "runs.json"]))
        environment = os.environ | {"DS_ACCELERATOR": "cpu", **variables}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=550)
        assert done.returncode == 0, done.stderr
        assert "has no effect" not in done.stderr
        for (name, mode), out in runs.items():
            assert done.stderr.count(f"sharding {mode},") == len(tasks)
            assert json.loads((out / "metrics.json").read_text())["train"]["world_size"] == 2
            _, before, after = tasks[name]
            assert_same_training(out / "model", after, before)
            print(f"{name}, {mode}: {distance(out / 'model', after):.1e}")

    return run


def test_torchrun(check):
    rendezvous = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    check([sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, *rendezvous], SHARDINGS)


def test_mpirun(check):
    require(shutil.which("mpirun"), "mpirun, from the Debian package openmpi-bin")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    check([*mpirun, sys.executable], SHARDINGS, MASTER_PORT=str(free_port()))


@pytest.mark.parametrize("shardings", [["none", "optimizer"], ["fsdp"], ["zero2"], ["zero3"]], ids="-".join)
def test_accelerate_with_a_generated_config(check, tmp_path, shardings):
    (tmp_path / "config.yaml").write_text(launch_config(1, 2, "fp16", shardings[0]))
    check(accelerate_command("--config_file", tmp_path / "config.yaml"), shardings)


def answer_accelerate_config(path, answers, monkeypatch):
    """Its real questions. Those that `answers` does not name, by a part of their text, get the default."""
    unused = dict(answers)

    def answer(question):
        return next((unused.pop(part) for part in list(unused) if part in question), "")

    def choose(menu, default_choice=0):
        chosen = answer(menu.prompt)
        return list(map(str, menu.choices)).index(chosen) if chosen else default_choice

    monkeypatch.setattr("builtins.input", answer)
    monkeypatch.setattr(config_utils.BulletMenu, "run", choose)
    config.config_command(argparse.Namespace(config_file=str(path)))
    assert not unused


@pytest.mark.parametrize(
    ("answers", "sharding"),
    [
        ({}, "none"),
        ({"use FullyShardedDataParallel": "yes"}, "fsdp"),
        ({"use DeepSpeed": "yes", "ZeRO optimization stage": "1"}, "optimizer"),
        ({"use DeepSpeed": "yes"}, "zero2"),
        ({"use DeepSpeed": "yes", "ZeRO optimization stage": "3", "deepspeed.zero.Init": "yes"}, "zero3"),
    ],
)
def test_accelerate_with_what_accelerate_config_writes(check, tmp_path, monkeypatch, answers, sharding):
    answers = {"type of machine": "multi-GPU", "How many GPU(s)": "2", **answers}
    answer_accelerate_config(tmp_path / "config.yaml", answers, monkeypatch)
    check(accelerate_command("--config_file", tmp_path / "config.yaml"), [sharding], by_flag=False)
