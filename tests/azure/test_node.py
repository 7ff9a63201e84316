"""What a node does before the job's command."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml

from ner_trainer import Tagger
from ner_trainer.azure import node
from ner_trainer.azure.node import find_model_in_asset
from ner_trainer.config import REHEARSING
from ner_trainer.errors import InputError


def run_on_a_node(job_file, *python_options):
    """As Azure would start it, in an environment that is this one, or with -S a bare Python."""
    job = yaml.safe_load(job_file.read_text())
    command = job.get("trial", job)["command"].split()
    assert command[:3] == ["python", "-m", "ner_trainer.azure.node"]
    arguments = [sys.executable, *python_options, *command[1:3], sys.executable, "-c", "print('started')"]
    return subprocess.run(arguments, cwd=job_file.parent / "code", capture_output=True, text=True, check=False)


def test_an_environment_that_will_do_goes_on_to_the_command(generate):
    done = run_on_a_node(generate(environment="azureml:ner@latest"))
    assert (done.returncode, done.stdout) == (0, "started\n")


def test_a_bare_environment_fails_at_once_with_all_that_it_lacks(generate):
    done = run_on_a_node(generate("--sweep", "lora_rank=4,8", environment="mine.azurecr.io/bare:1"), "-S")
    assert (done.returncode, done.stdout) == (2, "")
    [said] = done.stderr.splitlines()
    lacking = said.partition("it lacks ")[2].partition(". Pass")[0].split(", ")
    assert {"accelerate", "torch", "seqeval", "peft", "azureml-mlflow"} <= set(lacking)
    assert '"transformers>=5.15,<6"' in said
    assert "deepspeed" not in said


@pytest.mark.parametrize(("python_options", "status"), [((), 0), (("-S",), 2)])
def test_an_image_can_be_checked_against_any_job(generate, python_options, status):
    arguments = [sys.executable, *python_options, "-m", "ner_trainer.azure.node"]
    assert subprocess.run(arguments, cwd=generate().parent / "code", check=False).returncode == status


@pytest.mark.parametrize(
    ("version", "will_do"),
    [("2.7.0a0+7c8ec84.nv25", True), ("2.7", True), ("2.13.0+cu126", True), ("2.6.9", False), ("3.0.0", False)],
)
def test_a_version_is_held_to_both_bounds(monkeypatch, version, will_do):
    monkeypatch.setattr(node, "installed_version", lambda _: version)
    with nullcontext() if will_do else pytest.raises(InputError, match=f"it has torch {version}"):
        node.check_requirements(["torch>=2.7.0a0,<3"])


def test_an_old_python_is_named(monkeypatch):
    monkeypatch.setattr(node.platform, "python_version", lambda: "3.9.18")
    assert node.REHEARSING == REHEARSING
    with pytest.raises(InputError, match=r"has Python 3\.9\.18.*Python 3\.10 or later"):
        node.check_requirements(["pytest"])


@pytest.mark.parametrize("place", ["", "model", "tagger/model"])
def test_a_registered_model_is_found_wherever_it_lies(trained_model, tmp_path, place):
    model = shutil.copytree(trained_model, tmp_path / "asset" / place)
    shutil.copytree(trained_model, model / "2_Dense")
    assert find_model_in_asset(str(tmp_path / "asset")) == str(model)


def test_a_model_that_mlflow_took_apart_is_put_together(trained_model, tmp_path, monkeypatch):
    for path in Path(trained_model).iterdir():
        parts = ["tokenizer"] if "token" in path.name else ["model", "config"] if "config" in path.name else ["model"]
        for part in parts:
            (tmp_path / "data" / part).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / "data" / part)
    monkeypatch.chdir(tmp_path)
    text = "Ada Lovelace works for Marlin Engines in Thornwick."
    assert Tagger.from_pretrained(find_model_in_asset("data"))(text) == Tagger.from_pretrained(trained_model)(text)


def test_no_model_and_two_models_are_refused(trained_model, tmp_path):
    with pytest.raises(InputError, match="no folder with a config"):
        find_model_in_asset(str(tmp_path))
    for name in ("de", "en"):
        shutil.copytree(trained_model, tmp_path / name)
    with pytest.raises(InputError, match="/de and /en"):
        find_model_in_asset(str(tmp_path))
