"""From a launcher's and a platform's variables to a rank, a group and a kind of job."""

import re
from pathlib import Path

import pytest

from ner_trainer import InputError, engine
from ner_trainer.engine.distributed import refuse_clashing_devices
from ner_trainer.errors import TrainingError
from ner_trainer.launch import EXPECTED_WORLD_SIZE, JOB_KIND, REQUIRE_GPU, JobContext, Launch, read_launch
from ner_trainer.runtime.devices import choose_precision, gpu_precision
from tests.support.ranks import outcomes_on, torch_variables, train_on, train_with
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights


def torch_env(rank, size, local_rank):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(local_rank), **MASTER}


def mpi_env(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def worker_env(rank, size, local_rank, nodes):
    return {**torch_env(rank, size, local_rank), "TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": str(nodes)}


MASTER = {"MASTER_ADDR": "node0", "MASTER_PORT": "7000"}


@pytest.mark.parametrize(
    ("env", "parent", "expected"),
    [
        ({}, {}, Launch()),
        (torch_env(0, 1, 0), {}, Launch()),
        (torch_env(5, 8, 1), {}, Launch(5, 8, 1, "node0", 7000)),
        (worker_env(5, 8, 1, nodes=2), torch_env(1, 2, 0), Launch(5, 8, 1, "node0", 7000)),
        (mpi_env(1, 2, 0, 1) | worker_env(5, 8, 1, nodes=2), mpi_env(1, 2, 0, 1), Launch(5, 8, 1, "node0", 7000)),
        (mpi_env(3, 4, 3, 4), {}, Launch(3, 4, 3, "127.0.0.1", 6105)),
        (mpi_env(5, 8, 1, 4) | {"AZ_BATCH_MASTER_NODE": "node0:6000"}, {}, Launch(5, 8, 1, "node0", 6000)),
        (mpi_env(5, 8, 1, 4) | {"AZ_BATCH_MASTER_NODE": "node0"}, {}, Launch(5, 8, 1, "node0", 6105)),
        (mpi_env(5, 8, 1, 4) | {"AZ_BATCHAI_MPI_MASTER_NODE": "node0"}, {}, Launch(5, 8, 1, "node0", 6105)),
        ({"ACCELERATE_USE_CPU": "False", **MASTER}, MASTER, Launch()),
    ],
)
def test_each_launcher_is_understood(env, parent, expected):
    assert read_launch(env, parent) == expected


@pytest.mark.parametrize(
    ("env", "parent", "fix"),
    [
        (worker_env(0, 4, 0, nodes=1), torch_env(0, 4, 0), "process_count_per_instance to 1"),
        (worker_env(0, 4, 0, nodes=1), torch_env(1, 2, 0), "--num_machines"),
        (mpi_env(1, 4, 1, 4) | worker_env(0, 4, 0, nodes=1), mpi_env(1, 4, 1, 4), "plain `python -m ner_trainer`"),
        ({"ACCELERATE_USE_CPU": "True", **MASTER}, {}, "--multi_gpu"),
        ({"WORLD_SIZE": "2"}, {}, "RANK is not set"),
        ({"RANK": "1"}, {}, "set WORLD_SIZE"),
        ({"WORLD_SIZE": "two"}, {}, "whole number"),
        (mpi_env(5, 8, 1, 4), {}, "MASTER_ADDR"),
    ],
)
def test_launches_that_would_train_alone_are_refused(env, parent, fix):
    with pytest.raises(InputError, match=re.escape(fix)):
        read_launch(env, parent)


@pytest.mark.distributed
def test_mpi_variables_alone_form_one_group(options):
    options |= PLAIN_SGD
    result = train_on(2, options, variables=lambda rank, _, port: mpi_env(rank, 2, rank, 2) | {"MASTER_PORT": port})
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize(
    ("variable", "message"), [(EXPECTED_WORLD_SIZE, "expects 4 processes"), (REQUIRE_GPU, "needs a GPU")]
)
def test_a_jobs_expectations_are_enforced(options, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(InputError, match=message):
        train_on(1, options)


@pytest.mark.distributed
@pytest.mark.parametrize(("rank", "message"), [(0, "No answer from rank 1 of 2 at"), (1, "could not reach rank 0 at")])
def test_a_peer_that_never_comes_is_named_with_the_address(options, rank, message):
    [error] = outcomes_on(
        1, train_with, options | {"ddp_timeout": 1}, variables=lambda _, __, port: torch_variables(rank, 2, port)
    )
    assert isinstance(error, TrainingError)
    assert f"{message} 127.0.0.1:" in str(error)


def test_ranks_need_a_gpu_each_or_none():
    refuse_clashing_devices(["a", "b"])
    refuse_clashing_devices(["cpu", "cpu"])
    with pytest.raises(InputError, match="Ranks 0 and 2 are on the same GPU"):
        refuse_clashing_devices(["a", "b", "a"])
    with pytest.raises(InputError, match="Rank 1 sees no GPU"):
        refuse_clashing_devices(["a", "cpu"])


def test_precision_follows_the_gpu_unless_someone_chose(monkeypatch):
    assert [gpu_precision(capability) for capability in (5.2, 7.0, 7.5, 8.0)] == ["no", "fp16", "fp16", "bf16"]
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # what the launcher exports unasked
    assert choose_precision("auto", "bf16", on_gpu=True) == "bf16"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert choose_precision("auto", "bf16", on_gpu=True) == "fp16"
    assert choose_precision("no", "bf16", on_gpu=True) == "no"
    with pytest.raises(InputError, match="--mixed_precision fp16"):
        choose_precision("bf16", "fp16", on_gpu=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, JobContext()),
        ({JOB_KIND: "command"}, JobContext(is_restartable=True)),
        ({JOB_KIND: "sweep"}, JobContext(is_restartable=True, is_sweep_trial=True)),
        ({"AZUREML_RUN_ID": "run-1"}, JobContext(expects_tracking=True, mlflow_run_id="run-1")),
        ({"DATABRICKS_RUNTIME_VERSION": "15.4"}, JobContext(expects_tracking=True)),
    ],
)
def test_the_job_context_is_read_from_the_platforms_variables(monkeypatch, variables, expected):
    for name in (JOB_KIND, "AZUREML_RUN_ID", "DATABRICKS_RUNTIME_VERSION"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert JobContext.from_environment() == expected


def test_the_engine_names_no_variable_of_azure_or_of_a_job():
    """They reach it through `JobContext` alone."""
    sources = {path.name: path.read_text() for path in Path(engine.__file__).parent.rglob("*.py")}
    assert "loop.py" in sources
    assert not [name for name, text in sources.items() if re.search(f"AZUREML_|AZ_BATCH|JOB_KIND|{JOB_KIND}", text)]
