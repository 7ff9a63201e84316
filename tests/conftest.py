"""Tests stay on loopback and in their own caches. This runs before any Hugging Face library is imported."""

import atexit
import gc
import os
import runpy
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GUARD = ROOT / "tests" / "support" / "guard"
SCRATCH = Path(tempfile.mkdtemp(prefix="ner_trainer_tests_"))
CONNECTION_LOG = SCRATCH / "connections.txt"
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)

os.environ.update(
    PYTHONPATH=os.pathsep.join([str(GUARD), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
    TESTS_CONNECTION_LOG=str(CONNECTION_LOG),
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_CACHE=str(SCRATCH / "datasets"),
    HF_METRICS_CACHE=str(SCRATCH / "metrics"),
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
runpy.run_path(str(GUARD / "sitecustomize.py"))


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and parallel workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None


def pytest_addoption(parser):
    parser.addoption("--dry_run_gpu_tests", action="store_true", help="With no GPU, run those that can on the CPU.")


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not walk the modules again


def pytest_runtest_setup(item):
    if markers := list(item.iter_markers("gpu")):
        import torch

        dry_run = item.config.getoption("dry_run_gpu_tests") and all(m.kwargs.get("dry_run", True) for m in markers)
        if not (torch.cuda.device_count() or dry_run):
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _loopback_only(request, monkeypatch):
    if request.node.get_closest_marker("slow"):
        monkeypatch.setenv("TESTS_MAY_DOWNLOAD", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    CONNECTION_LOG.write_text("")
    yield
    assert not CONNECTION_LOG.read_text(), "this test tried to connect beyond loopback"


@pytest.fixture(scope="session")
def tiny_model():
    """A function from a model family to the folder of a tiny one with random weights."""
    from tests.support.models import save_tiny_model

    return cache(lambda family="bert", **settings: save_tiny_model(family, tempfile.mkdtemp(dir=SCRATCH), **settings))


@pytest.fixture(scope="session")
def train_file():
    """33 sentences, so that batches of 16 end each epoch with a single one."""
    from tests.support.sample import sample_rows, write_csv

    return write_csv(SCRATCH / "train.csv", sample_rows("train")[:33])


@pytest.fixture
def options(tiny_model, train_file, tmp_path):
    """A short, exact run, to which a test adds what it is about."""
    return {
        "train_file": train_file,
        "model_name_or_path": tiny_model(),
        "output_dir": tmp_path / "out",
        "holdout_fraction": 0,
        "batch_size": 16,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "dropout": 0,
        "mixed_precision": "no",
    }


@pytest.fixture(scope="session")
def trained_model(tiny_model):
    """A tiny model that has learnt the sample's training file by heart."""
    from ner_trainer import TrainConfig, train
    from tests.support.sample import SAMPLE

    config = TrainConfig(
        train_file=SAMPLE / "train.csv",
        model_name_or_path=tiny_model(),
        output_dir=SCRATCH / "trained",
        holdout_fraction=0,
        num_train_epochs=12,
        learning_rate=1e-2,
        dropout=0,
        mixed_precision="no",
        use_cpu=True,
    )
    return train(config).model_dir


@pytest.fixture
def browser(tmp_path):
    """Chromium, which saves its downloads in tmp_path/downloads."""
    from tests.support.browser import open_chromium

    if not (opened := open_chromium(tmp_path / "downloads")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the Debian packages chromium and chromium-driver")
    with opened:
        yield opened
