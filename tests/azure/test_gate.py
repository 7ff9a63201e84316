"""A pipeline with --baseline registers its model only if that passes `compare`."""

import json
import shutil

import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer import TrainConfig, azure_job
from ner_trainer.azure.local.parse import read_steps
from ner_trainer.cli import main
from ner_trainer.errors import InputError
from ner_trainer.serving.model_output import write_model_output
from tests.azure.conftest import FOUR_T4S
from tests.azure.fake_azure import NAMES
from tests.serving.support import files_of
from tests.support.commands import flags
from tests.support.sample import SAMPLE

GATED = {"pipeline": True, "test_file": SAMPLE / "test.csv", "register": "ner:7", "gpus": 1}
ON_AZURE = GATED | {"test_file": "azureml:test:1", "baseline": "azureml:ner@latest"}
RUN = "azureml://datastores/lake/paths/azureml/7f3a/run"
REJECTION = json.dumps({"passed": False, "verdict": "A is better than B."}).encode()
EXITED = "Execution failed. User process 'python' exited with status code {}. Please check the log."


def read(job_file):
    return yaml.safe_load(job_file.read_text())


def submit(job_file, *more):
    return main(["azure", "submit", str(job_file), *flags(NAMES), *more])


@pytest.mark.parametrize("kind", ["custom", "mlflow"])
def test_only_a_step_that_waits_for_the_gate_has_an_output_that_is_a_model(generate, trained_model, kind):
    job_file = generate(**GATED, baseline=trained_model.parent, register_format=kind)
    assert load_job(job_file)._validate().passed
    steps, _ = read_steps(job_file, job_file.parent / "outputs", {}, None)
    registered = {"model" if kind == "custom" else "mlflow_model": "ner:7"}
    assert [(step.name, step.registered) for step in steps] == [
        *((name, {}) for name in ("check", "train", "evaluate", "gate")),
        ("release", registered),
    ]
    *before, release = read(job_file)["jobs"].values()
    assert {port["type"] for step in before for port in step["outputs"].values()} == {"uri_folder"}
    assert release["inputs"]["comparison"]["path"] == "${{parent.jobs.gate.outputs.comparison}}"
    assert "run" not in release["inputs"], "it holds the fingerprints"
    assert "baseline" not in steps[1].inputs


@pytest.mark.parametrize(
    ("baseline", "kind", "address", "word"),
    [
        ("azureml:ner@latest", "custom_model", "azureml:ner@latest", "model%'${{inputs.baseline}}'"),
        ("azureml:ner:2/de", "custom_model", "azureml:ner:2", "'${{inputs.baseline}}/de'"),
        (RUN, "uri_folder", RUN, "model%'${{inputs.baseline}}'"),
        (f"{RUN}/model", "uri_folder", f"{RUN}/", "'${{inputs.baseline}}/model'"),
        ("dslim/bert-base-NER", None, None, "dslim/bert-base-NER"),
    ],
)
def test_a_baseline_from_elsewhere_is_tried_before_training_and_compared_after(generate, baseline, kind, address, word):
    job = read(generate(**GATED, baseline=baseline, require="no_worse", metric="recall", max_length=16))
    port = job["inputs"].get("baseline", {})
    assert (port.get("type"), port.get("path")) == (kind, address)
    assert f"azure.node python -m ner_trainer evaluate {word} " in job["jobs"]["check"]["command"]
    command = job["jobs"]["gate"]["command"]
    assert f"compare {word} '${{{{inputs.run}}}}/model' " in command
    assert command.startswith("python -m ner_trainer.azure.node") == word.startswith("model%")
    assert "--require no_worse --metric recall" in command
    assert "--max_length" not in command, "it would cut the baseline's windows"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pipeline": None}, "Add --pipeline"),
        ({"task": "pairs"}, "is for --task ner"),
        ({"baseline": ""}, "--baseline is empty"),
        ({"baseline": None, "metric": "recall"}, "Add --baseline MODEL"),
        ({"push_to_hub": True, "hub_model_id": "me/ner"}, "before it is compared"),
        ({"baseline": "./missing"}, "holds no model"),
        ({"baseline": SAMPLE / "test.csv"}, "holds no model"),
        ({"baseline": "azureml:ner:latest"}, "Write @latest"),
    ],
)
def test_a_gate_that_could_not_work_is_refused(generate, capsys, changes, message):
    assert not generate(**ON_AZURE | changes, status=2).parent.exists()
    assert message in capsys.readouterr().err


def test_a_baseline_that_is_no_tagger_and_a_requirement_that_is_unknown_are_refused(tiny_model, tmp_path):
    config = TrainConfig(train_file=SAMPLE / "train.csv", test_file=SAMPLE / "test.csv")
    settings = {"vm_size": FOUR_T4S, "pipeline": True, "skip_checks": True}
    with pytest.raises(InputError, match="has not been trained to tag"):
        azure_job(config, tmp_path / "job", **settings, baseline=tiny_model(head=False))
    with pytest.raises(InputError, match="It takes better or no_worse"):
        azure_job(config, tmp_path / "job", **settings, baseline="azureml:ner:1", require="best")
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize("is_a_run", [True, False])
def test_what_is_registered_has_no_fingerprints(trained_model, tmp_path, is_a_run):
    run = shutil.copytree(trained_model.parent, tmp_path / "run")
    assert (run / "model.fingerprints").exists()
    if not is_a_run:
        (run / "run.json").unlink()
    write_model_output(run, tmp_path / "model", nested=True)
    assert "model/config.json" in (copied := files_of(tmp_path / "model"))
    assert "model.fingerprints" not in copied


@pytest.mark.parametrize("is_listed", [True, False])
def test_submit_exits_with_3_and_the_verdict_and_still_fetches_the_run(azure, small_job, tmp_path, capsys, is_listed):
    azure.final_status, azure.error, azure.comparison, azure.lists_outputs = "Failed", "Failed.", REJECTION, is_listed
    azure.model_files = {"model/config.json": b"{}", "model.fingerprints": b"hashes"}
    assert submit(small_job(**ON_AZURE | {"baseline": RUN}), "--download", "fetched") == 3
    assert "nothing is registered. A is better than B." in capsys.readouterr().err
    assert not azure.created("models")
    assert (tmp_path / "fetched/model.fingerprints").stat().st_mode & 0o77 == 0

    [job] = azure.created("jobs")
    assert [name for name, port in job["outputs"].items() if port.get("assetName")] == ["model"]
    writers = [name for name, step in job["jobs"].items() if "parent.outputs.model" in json.dumps(step["outputs"])]
    assert writers == ["release"]


@pytest.mark.parametrize(
    ("comparison", "exited_with", "status"),
    [(None, 3, 1), (b"", 1, 1), (b'{"passed": true}', 1, 1), (b"", 3, 3)],
    ids=["training crashed", "the gate crashed", "a later step crashed", "the comparison is lost"],
)
def test_a_crash_is_no_verdict(azure, small_job, comparison, exited_with, status):
    azure.final_status, azure.error, azure.comparison = "Failed", EXITED.format(exited_with), comparison
    assert submit(small_job(**ON_AZURE | {"baseline": RUN})) == status


@pytest.mark.slow
@pytest.mark.parametrize("is_better", [True, False])
def test_a_rehearsal_registers_a_better_model_and_not_a_worse_one(
    generate, guarded, tiny_model, trained_model, capsys, is_better
):
    start, baseline = (trained_model, tiny_model()) if is_better else (tiny_model(), trained_model.parent)
    job_file = guarded(generate(**GATED, model_name_or_path=start, baseline=baseline, learning_rate=1e-5))
    status = main(["azure", "rehearse", str(job_file), "--max_train_steps", "1"])
    printed, said = capsys.readouterr()
    outputs = job_file.parent / "rehearsal-1" / "outputs"
    comparison = json.loads((outputs / "comparison" / "comparison.json").read_text())
    assert (status, comparison["passed"]) == (0 if is_better else 3, is_better)
    assert ("Azure would register model as ner:7" in printed) == is_better
    assert (outputs / "run" / "model.fingerprints").is_file()
    if is_better:
        assert files_of(outputs / "model") == files_of(outputs / "train" / "model")
        assert {name.partition("/")[0] for name in files_of(outputs / "model")} == {"model", "ner_trainer_model.json"}
    else:
        assert not (outputs / "model").exists()
        assert "gate: REJECTED" in printed
        assert comparison["verdict"] in said
