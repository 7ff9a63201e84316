"""Generated jobs, rehearsed with real launchers: each forms one group, and trains what one process would."""

import json

import pandas
import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer import Tagger
from ner_trainer.azure.local.run import rehearse
from tests.support.commands import ROOT
from tests.support.models import download
from tests.support.pairs import reference_pair_weights, sample_pairs, write_pairs
from tests.support.ranks import train_on
from tests.support.sample import LABELS, SAMPLE, write_raw
from tests.support.texts import sample_texts, write_texts
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights

pytestmark = pytest.mark.slow
# Each real rehearsal starts several interpreters. The rest of the combinations are covered without a job: launchers and
# shardings by tests/engine/test_launch_matrix.py, and the other tasks by their own tests on several ranks.
exhaustive = pytest.mark.exhaustive

SCRIPT = """
import argparse
from pathlib import Path
from ner_trainer import TrainConfig, train

parser = argparse.ArgumentParser()
for name in ("train_file", "model_name_or_path", "output_dir", "checkpoint_dir"):
    parser.add_argument(f"--{{name}}")
train(TrainConfig(**vars(parser.parse_args()), **{settings}))
"""


@pytest.fixture
def options(options):
    return options | PLAIN_SGD


def assert_one_group_trained_as_one_process(verdict, world_size, options):
    assert verdict.fault is None
    assert verdict.groups == [world_size]
    assert verdict.training["world_size"] == world_size
    model = verdict.outputs["model"] / "model"
    assert_same_training(model, reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize(
    ("launcher", "nodes", "gpus", "sharding"),
    [
        ("mpi", 2, 1, "zero3"),
        pytest.param("accelerate", 1, 2, None, marks=exhaustive),
        pytest.param("accelerate", 2, 2, None, marks=exhaustive),
        pytest.param("accelerate", 2, 1, "zero2", marks=exhaustive),
        pytest.param("mpi", 1, 2, "zero3", marks=exhaustive),
        pytest.param("mpi", 2, 1, None, marks=exhaustive),
    ],
)
def test_each_shape_runs_the_snapshot_as_one_group(generate, guarded, options, launcher, nodes, gpus, sharding):
    job_file = guarded(generate(launcher=launcher, instance_count=nodes, gpus=gpus, sharding=sharding))
    with (job_file.parent / "code" / "ner_trainer" / "__init__.py").open("a") as file:
        file.write("\nprint('this is the snapshot')\n")
    [verdict] = rehearse(job_file)
    assert_one_group_trained_as_one_process(verdict, nodes * gpus, options)
    assert sum(log.read_text().count("this is the snapshot") for log in verdict.logs) == nodes * gpus


@exhaustive
def test_fsdp_under_the_default_launcher_trains_a_new_head(generate, guarded, options, tiny_model, tmp_path):
    options["model_name_or_path"] = tiny_model(head=False)
    [verdict] = rehearse(guarded(generate(gpus=2, sharding="fsdp")))
    assert (verdict.fault, verdict.groups) == (None, [2])
    start, alone = (train_on(1, options | {"output_dir": tmp_path / str(r), "learning_rate": r}) for r in (1e-9, 0.3))
    assert_same_training(verdict.outputs["model"] / "model", alone.model_dir, start.model_dir)


def test_doctor_runs_as_a_job_on_two_nodes_without_the_data(generate, guarded):
    job_file = guarded(generate(doctor=True, instance_count=2, gpus=1, launcher="pytorch", mixed_precision=None))
    assert load_job(job_file)._validate().passed
    assert not (job_file.parent / "inputs").exists()
    [verdict] = rehearse(job_file, max_train_steps=3)
    assert (verdict.fault, verdict.groups) == (None, [2])
    assert "ner-trainer doctor, 2 processes: passed" in verdict.logs[0].read_text()


def test_a_preempted_job_resumes_on_fresh_nodes(generate, guarded, options):
    options |= {"num_train_epochs": 8, "learning_rate": 0.1}
    job_file = guarded(generate(launcher="pytorch", instance_count=2, gpus=1))
    [verdict] = rehearse(job_file, preempt_at_step=2)
    assert 2 <= verdict.training["resumed_from_step"] < verdict.training["steps"]
    assert_one_group_trained_as_one_process(verdict, 2, options)


def test_a_student_is_taught_on_two_nodes(generate, guarded, options, trained_model, tmp_path):
    options |= {"teacher": trained_model, "unlabelled_file": write_raw(tmp_path / "raw.txt"), "augment": "casing"}
    job_file = guarded(generate(launcher="pytorch", instance_count=2, gpus=1, skip_checks=None))
    assert load_job(job_file)._validate().passed
    [verdict] = rehearse(job_file)
    assert (verdict.fault, verdict.groups) == (None, [2])
    assert list(verdict.outputs["checkpoints"].glob("teacher/*.scores")), "they would go with a pre-empted node"
    assert_same_training(
        verdict.outputs["model"] / "model", train_on(1, options).model_dir, options["model_name_or_path"]
    )


def test_fsdp_on_two_nodes_in_the_users_environment_registers_an_mlflow_model(generate, guarded, options):
    from mlflow.pyfunc import load_model

    settings = {"register": "ner", "register_format": "mlflow", "environment": "azureml:ner:1"}
    job_file = guarded(generate(**settings, instance_count=2, gpus=1, sharding="fsdp"))
    output = load_job(job_file).outputs["mlflow_model"]
    assert (output.type, output.name, load_job(job_file).outputs["model"].name) == ("mlflow_model", "ner", None)
    [verdict] = rehearse(job_file)
    assert_one_group_trained_as_one_process(verdict, 2, options)
    text = "Ada Lovelace lives in Thornwick."
    [answer] = load_model(str(verdict.outputs["mlflow_model"])).predict(pandas.DataFrame({"text": [text]})).iloc[:, 0]
    assert json.loads(answer)["entities"] == Tagger.from_pretrained(verdict.outputs["model"] / "model")(text)


def test_a_users_script_trains_on_two_ranks_of_one_node(generate, guarded, options, tmp_path):
    settings = {name: value for name, value in options.items() if not name.endswith(("_file", "_path", "_dir"))}
    (tmp_path / "mine.py").write_text(SCRIPT.format(settings=settings))
    job_file = guarded(generate(script=tmp_path / "mine.py", gpus=2, **dict.fromkeys(settings)))
    [verdict] = rehearse(job_file)
    assert_one_group_trained_as_one_process(verdict, 2, options)


def test_the_plain_loop_passes_a_rehearsal(generate, guarded, options):
    unset = dict.fromkeys(("holdout_fraction", "dropout", "mixed_precision", *PLAIN_SGD))
    job_file = guarded(generate(script=ROOT / "examples" / "plain_loop.py", gpus=1, instance_count=2, **unset))
    [verdict] = rehearse(job_file, max_train_steps=2)
    assert (verdict.fault, verdict.groups) == (None, [2])
    assert Tagger.from_pretrained(verdict.outputs["model"] / "model").types == {"PER", "ORG", "LOC"}


@exhaustive
def test_a_launcher_under_several_processes_a_node_fails_with_the_fix(generate, guarded):
    job_file = guarded(generate(gpus=2))
    job = yaml.safe_load(job_file.read_text())
    job["distribution"]["process_count_per_instance"] = 2
    job_file.write_text(yaml.safe_dump(job))
    [verdict] = rehearse(job_file)
    assert "set process_count_per_instance to 1" in verdict.fault


def test_the_pipeline_checks_trains_and_evaluates(generate, guarded, trained_model, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    changes = {"model_name_or_path": trained_model, "test_file": SAMPLE / "test.csv", "learning_rate": 0.01}
    changes["label_names"] = tmp_path / "labels.txt"
    job_file = guarded(generate(pipeline=True, gpus=1, mixed_precision=None, **changes))
    assert all("label_names" in step["inputs"] for step in yaml.safe_load(job_file.read_text())["jobs"].values())
    check, train, evaluate = rehearse(job_file, max_train_steps=2)
    assert (check.fault, train.fault, evaluate.fault) == (None, None, None)
    assert (train.groups, train.training["steps"]) == ([1], 2)
    scores = json.loads((evaluate.outputs["scores"] / "scores.json").read_text())
    trained = json.loads((train.outputs["run"] / "metrics.json").read_text())["test"]
    assert 0 < scores.pop("calibration_error") < 1
    assert scores == trained
    assert scores["f1"] > 0.1


@exhaustive
def test_pairs_train_on_two_nodes(generate, guarded, options, tiny_model, tmp_path):
    pairs = sample_pairs(33, scored=False)
    options |= {"task": "pairs", "train_file": write_pairs(tmp_path / "pairs.csv", pairs), "learning_rate": 0.005}
    options["model_name_or_path"] = start = tiny_model(head=False)
    [verdict] = rehearse(guarded(generate(instance_count=2, gpus=1, skip_checks=None, max_tokens=256)))
    assert (verdict.fault, verdict.groups) == (None, [2])
    assert_same_training(verdict.outputs["model"] / "model", reference_pair_weights(options, pairs), start)


@exhaustive
def test_text_to_text_generates_and_stops_early_under_mpi_and_zero3(generate, guarded, options, tmp_path):
    rows = sample_texts(8)
    contrary = [(source, "none of these") for source, _ in rows[:3]]
    options |= {"task": "text2text", "train_file": write_texts(tmp_path / "train.csv", rows), "batch_size": 8}
    options |= {"validation_file": write_texts(tmp_path / "dev.csv", contrary + rows[3:4]), "num_train_epochs": 40}
    options |= {"model_name_or_path": download("google-t5/t5-small"), "optim": "adamw", "learning_rate": 1e-3}
    options |= {"early_stopping_patience": 1, "eval_steps": 2, "max_target_length": 12, "source_prefix": "begin: "}
    [verdict] = rehearse(guarded(generate(launcher="mpi", gpus=2, sharding="zero3", num_beams=2, register="t5")))
    assert (verdict.fault, verdict.groups) == (None, [2])
    assert all(said in verdict.logs[0].read_text() for said in ("sharding zero3", "Stopping early", '"begin: '))
    assert json.loads((verdict.outputs["run"] / "metrics.json").read_text())["validation"]["rouge_l"] > 0
