"""Pipelines as people write them by hand. Each is one that the SDK loads."""

import json
import re

import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer import InputError
from ner_trainer.azure.local import run
from ner_trainer.azure.local.run import rehearse

ENVIRONMENT = "azureml:mine:1"
OWN_SCRIPT = """
import sys
from ner_trainer import TrainConfig, train

data, model, out = sys.argv[1:]
train(TrainConfig(train_file=data, model_name_or_path=model, output_dir=out, max_train_steps=5000))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "local_gpus", list)

    def write_file(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
        return tmp_path / name

    return write_file


def command(text, **more):
    return {"type": "command", "command": text, "environment": ENVIRONMENT, **more}


def pipeline(jobs, **more):
    return {"type": "pipeline", "settings": {"default_compute": "azureml:cluster"}, "jobs": jobs, **more}


@pytest.mark.slow
def test_a_local_component_and_a_script_of_one_process_take_the_steps_asked_for(write, guarded, options):
    ports = {"data": {"type": "uri_file"}, "model": {"type": "uri_folder"}, "size": {"type": "integer", "default": 4}}
    ports |= {"dev": {"type": "uri_file", "optional": True}, "rate": {"type": "number", "optional": True}}
    training = command(
        "python -m ner_trainer --train_file ${{inputs.data}} --model_name_or_path ${{inputs.model}} "
        "--batch_size ${{inputs.size}} $[[--validation_file ${{inputs.dev}}]] $[[--learning_rate ${{inputs.rate}}]] "
        "--output_dir ${{outputs.run}}",
        name="training",
        inputs=ports,
        outputs={"run": {"type": "uri_folder"}},
    )
    write("components/train.yml", training)
    write("src/again.py", OWN_SCRIPT)
    data = "${{parent.inputs.data}}"
    given = {"data": data, "model": {"type": "uri_folder", "path": str(options["model_name_or_path"])}, "rate": 0.02}
    jobs = {
        "first": {"type": "command", "component": "file:./components/train.yml", "inputs": given},
        "again": command(
            "python again.py ${{inputs.data}} ${{inputs.run}}/model ${{outputs.run}} && echo done",
            code="src",
            inputs={"data": data, "run": "${{parent.jobs.first.outputs.run}}"},
            outputs={"run": None},
        ),
    }
    file = write("job.yml", pipeline(jobs, inputs={"data": {"type": "uri_file", "path": str(options["train_file"])}}))
    load_job(file)
    first, again = rehearse(guarded(file), max_train_steps=3)
    assert [(verdict.fault, verdict.training["steps"]) for verdict in (first, again)] == [(None, 3)] * 2
    used = json.loads((first.outputs["run"] / "run.json").read_text())["identity"]
    assert (used["batch_size"], used["learning_rate"]) == (4, 0.02)
    assert again.logs[0].read_text().endswith("\ndone\n")


def test_a_component_gets_its_defaults_and_only_the_optional_inputs_that_are_given(write):
    ports = {"size": {"type": "integer", "default": 4}} | {name: {"optional": True} for name in ("dev", "rate")}
    component = command("echo ${{inputs.size}} $[[dev ${{inputs.dev}}]] $[[rate ${{inputs.rate}}]]", inputs=ports)
    [verdict] = rehearse(write("job.yml", pipeline({"one": {"component": component, "inputs": {"rate": 0.02}}})))
    assert verdict.logs[0].read_text() == "4 rate 0.02\n"


def test_a_component_brings_its_code_and_takes_the_steps_settings(write):
    text = "sh show.sh $(cat note.txt) $WORLD_SIZE $WHO > ${{outputs.line}}"
    component = command(text, name="show", code="src", additional_includes=["../note.txt"])
    component |= {"outputs": {"line": {"type": "uri_file"}}, "distribution": {"type": "pytorch"}}
    write("parts/show.yml", component)
    write("parts/src/show.sh", "echo $@")
    write("note.txt", "noted")
    step = {"component": "parts/show.yml", "resources": {"instance_count": "${{parent.inputs.nodes}}"}}
    step["environment_variables"] = {"WHO": "${{parent.inputs.who}}"}
    read = command(
        "cat \\\n  ${{inputs.line}}\necho more \\\n  $[[${{inputs.none}}]]\n",
        inputs={"line": "${{parent.jobs.show.outputs.line}}"},
    )
    file = write("job.yml", pipeline({"read": read, "show": step}, inputs={"nodes": 2, "who": "me"}))
    load_job(file)
    assert rehearse(file)[1].logs[0].read_text() == "noted 2 me\nmore\n"


def test_the_first_and_the_last_step_are_those_of_the_settings(write):
    jobs, hooks = {name: command("true") for name in "abc"}, {"on_finalize": "a", "on_init": "c"}
    assert [verdict.step for verdict in rehearse(write("job.yml", pipeline(jobs, settings=hooks)))] == list("cba")


def test_an_optional_input_takes_a_stand_in(write):
    component = command("cat $[[${{inputs.data}}]]", inputs={"data": {"type": "uri_file", "optional": True}})
    file = write("job.yml", pipeline({"one": {"component": component}}))
    assert rehearse(file, inputs={"one.data": write("copy", "here")})[0].logs[0].read_text() == "here"


def test_a_script_that_writes_none_of_its_outputs_fails(write):
    [verdict] = rehearse(write("job.yml", command("mkdir outputs; touch outputs/model", outputs={"model": None})))
    assert "Nothing was written to any output (model)" in verdict.fault


def test_a_steps_own_input_on_azure_takes_a_stand_in(write):
    step = command("cat ${{inputs.data}}", inputs={"data": {"type": "uri_file", "path": "azureml:corpus:1"}})
    file = write("job.yml", pipeline({"one": step}))
    with pytest.raises(InputError, match=r"--input one\.data="):
        rehearse(file)
    assert rehearse(file, inputs={"one.data": write("copy", "here")})[0].logs[0].read_text() == "here"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"component": "azureml:train:1"}, "registered on Azure (azureml:train:1)"),
        ({"component": "missing.yml"}, "missing.yml: No such file"),
        ({"type": "sweep", "trial": "x.yml"}, "of type sweep"),
        ({"component": {"type": "pipeline", "jobs": {}}}, "of type pipeline"),
        (command("true", code="azureml:code:1"), "code is not on this machine"),
        ({"component": command("true", inputs={"x": {"type": "string"}})}, "needs the input x"),
        ({"component": command("true"), "outputs": {"typo": None}}, "has no output typo"),
        ({"component": command("true"), "inputs": {"typo": 1}}, "has no input typo"),
        ({"component": command("echo ${{inputs.x}}", inputs={"x": {"optional": True}})}, "in $[[...]]"),
        (command("true", inputs={"x": "${{parent.jobs.gone.outputs.y}}"}), "called parent.jobs.gone.outputs.y"),
    ],
)
def test_what_cannot_be_rehearsed_is_named_before_anything_runs(write, tmp_path, step, message):
    with pytest.raises(InputError, match=f"Step last: .*{re.escape(message)}"):
        rehearse(write("job.yml", pipeline({"first": command("true"), "last": step})))
    assert not (tmp_path / "rehearsal-1").exists()
