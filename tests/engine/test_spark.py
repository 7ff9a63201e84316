"""Spark's TorchDistributor, for real. test_launch_matrix.py has the other launchers."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.commands import ROOT, flags, require
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights

pytestmark = pytest.mark.slow


def run(command, folder, **variables):
    environment = os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# As in a notebook, where the driver has a run open.
DRIVER = """
import runpy, sys, mlflow

with mlflow.start_run():
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_the_spark_example_forms_one_group_and_logs_to_the_drivers_run(options, tmp_path, monkeypatch):
    require(shutil.which("java"), "Java, from the Debian package default-jre-headless")
    require(find_spec("pyspark"), "pyspark")
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    options |= PLAIN_SGD
    # Spark runs torchrun with --standalone, which would otherwise have the workers meet at the host's name.
    loopback = {"SPARK_LOCAL_IP": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}
    settings = "--master local[2] --conf spark.ui.enabled=false --conf spark.driver.host=127.0.0.1 pyspark-shell"
    command = [sys.executable, "-c", DRIVER, ROOT / "examples" / "spark_torch_distributor.py", "2", *flags(options)]
    assert "Trained on 2 processes" in run(command, tmp_path, PYSPARK_SUBMIT_ARGS=settings, **loopback)
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])
    store = MlflowClient()
    [only] = store.search_runs([experiment.experiment_id for experiment in store.search_experiments()])
    assert [metric.step for metric in store.get_metric_history(only.info.run_id, "train_loss")] == [1, 2, 3, 4, 5, 6]
