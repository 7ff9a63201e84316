"""Launchers that Accelerate does not know, for real: Open MPI's mpirun and Spark's TorchDistributor."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.commands import flags
from tests.support.ranks import free_port
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights

pytestmark = pytest.mark.slow

NOTEBOOK = """
import json, sys
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession

def fit(options):
    from ner_trainer import TrainConfig, train
    return train(TrainConfig(**options)).metrics

builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
metrics = TorchDistributor(num_processes=2, local_mode=True, use_gpu=False).run(fit, json.loads(sys.argv[1]))
spark.stop()
print("RETURNED", metrics["train"]["world_size"])
"""


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def run(command, folder, **variables):
    environment = os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_mpirun_forms_one_group(options, tmp_path):
    require(shutil.which("mpirun"), "mpirun, from the Debian package openmpi-bin")
    options |= PLAIN_SGD
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"]
    command = [*mpirun, sys.executable, "-m", "ner_trainer", *flags(options), "--json"]
    assert json.loads(run(command, tmp_path, MASTER_PORT=str(free_port())))["train"]["world_size"] == 2
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


def test_torch_distributor_forms_one_group(options, tmp_path):
    require(shutil.which("java"), "Java, from the Debian package default-jre-headless")
    require(find_spec("pyspark"), "pyspark")
    options |= PLAIN_SGD
    # Spark runs torchrun with --standalone, which would otherwise have the workers meet at the host's name.
    loopback = {"SPARK_LOCAL_IP": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}
    shown = run([sys.executable, "-c", NOTEBOOK, json.dumps(options, default=str)], tmp_path, **loopback)
    assert "RETURNED 2" in shown
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])
