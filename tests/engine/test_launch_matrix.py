"""Every sharding under every launcher, for every loss, gives the weights of one process.

CI starts each launcher, and runs each sharding and each loss under several. The whole product is `exhaustive`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import pytest
from accelerate.commands import launch
from accelerate.commands.config import config, config_utils

from ner_trainer import TrainConfig
from ner_trainer.azure.job_yaml import launch_config
from ner_trainer.engine.compile import should_compile
from ner_trainer.engine.memory_estimate import Hardware
from ner_trainer.launch import choose_sharding
from tests.support.commands import ROOT, accelerate_command, flags, require
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import free_port, train_on
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

pytestmark = pytest.mark.slow

SHARDINGS = ["none", "optimizer", "fsdp", "zero2", "zero3"]
LOSSES = ["ner", "scored", "contrastive"]
SCRIPT = ROOT / "tests" / "support" / "several_runs.py"
ANSWERS = {  # to `accelerate config`
    "none": {},
    "optimizer": {"use DeepSpeed": "yes", "ZeRO optimization stage": "1"},
    "fsdp": {"use FullyShardedDataParallel": "yes"},
    "zero2": {"use DeepSpeed": "yes"},
    "zero3": {"use DeepSpeed": "yes", "ZeRO optimization stage": "3", "deepspeed.zero.Init": "yes"},
}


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
    """A function that starts a launcher once, trains each (loss, sharding) in it, and compares the weights."""

    def run(launcher, cases, *, by_flag=True, **variables):
        runs = {(name, mode): tmp_path / f"{name}-{mode}" for name, mode in cases}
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
            assert done.stderr.count(f"sharding {mode},") == [sharding for _, sharding in runs].count(mode)
            assert json.loads((out / "metrics.json").read_text())["train"]["world_size"] == 2
            _, before, after = tasks[name]
            assert_same_training(out / "model", after, before)
            print(f"{name}, {mode}: {distance(out / 'model', after):.1e}")

    return run


def exhaustive(*values, **settings):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **settings)


def each_loss(*shardings):
    return list(product(LOSSES, shardings))


def some_then_all(*cases):
    return pytest.mark.parametrize(
        "cases", [pytest.param(cases, id="some"), exhaustive(each_loss(*SHARDINGS), id="all")]
    )


@some_then_all(
    ("ner", "none"), ("scored", "optimizer"), ("contrastive", "fsdp"), ("contrastive", "zero2"), ("ner", "zero3")
)
def test_torchrun(check, cases):
    rendezvous = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    check([sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, *rendezvous], cases)


@some_then_all(("scored", "none"), ("contrastive", "optimizer"), ("ner", "fsdp"), ("ner", "zero2"), ("scored", "zero3"))
def test_mpirun(check, cases):
    require(shutil.which("mpirun"), "mpirun, from the Debian package openmpi-bin")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    check([*mpirun, sys.executable], cases, MASTER_PORT=str(free_port()))


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("contrastive", "none"), ("ner", "optimizer")], id="some"),
        exhaustive(each_loss("none", "optimizer"), id="none-optimizer"),
        *(exhaustive(each_loss(sharding), id=sharding) for sharding in ("fsdp", "zero2", "zero3")),
    ],
)
def test_accelerate_with_a_generated_config(check, tmp_path, cases):
    (tmp_path / "config.yaml").write_text(launch_config(1, 2, "fp16", cases[0][1]))
    check(accelerate_command("--config_file", tmp_path / "config.yaml"), cases)


def answer_accelerate_config(path, sharding, monkeypatch):
    """Answer its real questions. Those that ANSWERS does not name, by a part of their text, get the default."""
    unused = {"type of machine": "multi-GPU", "How many GPU(s)": "2", **ANSWERS[sharding]}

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
    "cases",
    [
        # The configs of these two also change how transformers loads a model.
        pytest.param([("scored", "fsdp")], id="some-fsdp"),
        pytest.param([("contrastive", "zero3")], id="some-zero3"),
        *(exhaustive(each_loss(sharding), id=sharding) for sharding in SHARDINGS),
    ],
)
def test_accelerate_with_what_accelerate_config_writes(check, tmp_path, monkeypatch, cases):
    answer_accelerate_config(tmp_path / "config.yaml", cases[0][1], monkeypatch)
    check(accelerate_command("--config_file", tmp_path / "config.yaml"), cases, by_flag=False)


def export_as_accelerate_launch_does(monkeypatch, *arguments):
    """Run `accelerate launch` up to where it would start the ranks, and set the variables that they would get."""
    exported = {}
    monkeypatch.setattr("torch.distributed.run.run", lambda _: exported.update(os.environ))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    launch.launch_command(launch.launch_command_parser().parse_args(accelerate_command(*arguments, SCRIPT)[3:]))
    assert exported
    os.environ.update(exported)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_what_accelerate_config_writes_chooses_the_sharding(tmp_path, monkeypatch, sharding):
    answer_accelerate_config(tmp_path / "config.yaml", sharding, monkeypatch)
    export_as_accelerate_launch_does(monkeypatch, "--config_file", tmp_path / "config.yaml")
    assert choose_sharding("auto", 2) == sharding


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_generated_config_agrees_with_its_sharding(tmp_path, monkeypatch, sharding):
    (tmp_path / "config.yaml").write_text(launch_config(1, 2, "fp16", sharding))
    export_as_accelerate_launch_does(monkeypatch, "--config_file", tmp_path / "config.yaml")
    assert choose_sharding(sharding, 2) == sharding


def test_the_launchers_dynamo_backend_asks_for_compilation(monkeypatch):
    export_as_accelerate_launch_does(monkeypatch, "--multi_gpu", "--num_processes", 2, "--dynamo_backend", "aot_eager")
    assert should_compile(TrainConfig(), SimpleNamespace(packs=True), Hardware("cpu", 0, "no", 2))
