"""`plan` and the `azure` commands, called from Python."""

import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

from ner_trainer import InputError, NerTrainerError, TrainConfig, read_corpus
from ner_trainer.azure.commands import azure_endpoint, azure_follow, azure_job, azure_rehearse, azure_submit, plan
from ner_trainer.cli import main
from tests.azure.conftest import FOUR_T4S, HUB_MODEL
from tests.support.commands import flags

REMOTE = TrainConfig(train_file="azureml:corpus:1", model_name_or_path=HUB_MODEL)


def test_plan_returns_what_the_command_prints_from_a_file_or_a_frame(options, train_file, capsys):
    hardware = {"vm_size": FOUR_T4S, "instance_count": 2}
    assert main(["plan", *flags(options | hardware), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    without_data = TrainConfig(**options | {"train_file": None})
    frame = read_corpus(train_file).to_pandas()[["tokens", "ner_tags"]]
    assert plan(TrainConfig(**options), **hardware) == printed
    assert plan(without_data, **hardware, train_dataset=frame) == printed != plan(without_data, **hardware)


def test_a_job_and_an_endpoint_are_those_that_the_commands_write(generate, options, tmp_path):
    written = generate("--sweep", "epochs=1,2", "--sweep", "weight_decay=0.001..0.1", num_train_epochs=None, spot=True)
    config = TrainConfig(**options | {"output_dir": "outputs", "num_train_epochs": None})
    sweep = {"epochs": np.arange(1, 3), "weight_decay": "0.001..0.1"}
    ours = azure_job(config, str(tmp_path / "ours"), vm_size=FOUR_T4S, spot=True, skip_checks=True, sweep=sweep)
    assert ours.read_text() == written.read_text()

    settings = {"name": "tagger", "workers": 2, "max_texts": 7}
    assert main(["azure", "endpoint", "azureml:ner:1", *flags(settings | {"out": tmp_path / "theirs"})]) == 0
    ours = azure_endpoint("azureml:ner:1", str(tmp_path / "endpoint"), **settings)
    assert ours.read_text() == (tmp_path / "theirs" / "deployment.yml").read_text()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"launcher": "torchrun"}, "--launcher cannot be 'torchrun'"),
        ({"register": "ner", "register_format": "onnx"}, "custom or mlflow"),
        ({"instance_count": 0}, "at least 1"),
        ({"gpus": 1.5}, "must be an int"),
        ({"script_arguments": "--fast"}, "list of words"),
        ({"sweep": ["seed=1,2"]}, "takes a mapping"),
        ({"sweep": {"seed": "1,2"}}, "Pass a list"),
        ({"sweep": {"learning_rate": [None, 1e-4]}}, "cannot hold None"),
        ({"sweep": {"learning_rat": [1, 2]}}, "Did you mean learning_rate"),
    ],
)
def test_what_the_parser_would_refuse_is_refused(keywords, message, tmp_path):
    with pytest.raises(InputError, match=message):
        azure_job(REMOTE, tmp_path / "job", vm_size=FOUR_T4S, skip_checks=True, **keywords)
    assert not (tmp_path / "job").exists()


def test_a_misspelt_keyword_is_refused_with_the_closest_one(tmp_path):
    with pytest.raises(InputError, match=r"azure_job\(\) has no option max_trails. Did you mean max_trials"):
        azure_job(REMOTE, tmp_path, vm_size=FOUR_T4S, max_trails=2)
    with pytest.raises(InputError, match="Did you mean workers"):
        azure_endpoint("azureml:ner:1", tmp_path, worker=2)
    with pytest.raises(InputError, match="Did you mean vm_size"):
        plan(REMOTE, vm_sise=FOUR_T4S)


def test_a_rehearsal_returns_its_outputs_or_raises(tmp_path, guarded):
    def job(command):
        content = {"type": "command", "command": command, "environment": "azureml:e:1", "outputs": {"model": None}}
        (file := tmp_path / "job.yml").write_text(yaml.safe_dump(content))
        return str(guarded(file))

    [step] = azure_rehearse(job("echo done > ${{outputs.model}}/note"), out=str(tmp_path / "here"))
    assert (step["outputs"]["model"] / "note").read_text() == "done\n"
    with pytest.raises(NerTrainerError, match="status 3"):
        azure_rehearse(job("exit 3"))
    with pytest.raises(InputError, match="--max_train_steps cannot be 0"):
        azure_rehearse(job("exit 3"), max_train_steps=0)


def test_a_job_is_submitted_and_followed_with_a_client(azure, small_job, tmp_path):
    from ner_trainer.azure.submission import connect
    from tests.azure.fake_azure import NAMES

    azure.model_files, client = {"metrics.json": b"[]"}, connect(*NAMES.values())
    name = azure_submit(client, small_job(), wait=False)
    azure_follow(client, name, download=tmp_path / "fetched")
    assert (tmp_path / "fetched" / "metrics.json").read_bytes() == b"[]"


def test_only_reaching_azure_needs_its_sdk():
    code = "import sys; sys.modules['azure'] = None; from ner_trainer.azure import commands as c; c.azure_follow(0, 0)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: Reaching Azure needs azure.ai.ml" in done.stderr


def test_the_help_loads_neither_torch_nor_the_sdk():
    code = "import sys; sys.modules.update(azure=None, torch=None); import ner_trainer.cli as c; c.main(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, "azure", "endpoint", "--help"], capture_output=True, text=True)
    assert "--instance_type SIZE A VM size. Default: Standard_D4as_v4." in " ".join(done.stdout.split())
