"""examples/plain_loop.py, under the real launcher. tests/azure/test_generated_jobs.py rehearses it as a job."""

import re

import pytest

from ner_trainer import evaluate
from tests.support.commands import ROOT, accelerate_launch, flags
from tests.support.sample import SAMPLE

EXAMPLE = ROOT / "examples" / "plain_loop.py"


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 80


@pytest.mark.distributed
def test_two_processes_share_each_batch_and_save_the_model_that_they_scored(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    data, config = SAMPLE / "train.csv", ROOT / "accelerate_configs" / "cpu_2_processes.yaml"
    options = {"train_file": data, "validation_file": data, "model_name_or_path": tiny_model(), "output_dir": tmp_path}
    options |= {"learning_rate": 1e-2, "batch_size": 16, "num_train_epochs": 4}
    done = accelerate_launch("--config_file", config, EXAMPLE, *flags(options))
    assert done.returncode == 0, done.stderr
    steps, f1 = zip(*re.findall(r"Step (\d+) of 100: validation F1 (\S+)", done.stdout), strict=True)
    assert steps == ("25", "50", "75", "100")  # 400 sentences in batches of 16
    assert float(f1[-1]) > 0.7
    assert evaluate(tmp_path / "model", data, mixed_precision="no")["f1"] == pytest.approx(float(f1[-1]), abs=1e-4)
