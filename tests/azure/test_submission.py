"""`azure submit` through the real SDK, with only the service faked."""

import json
import os
import re

import pytest
import yaml
from azure.ai.ml import MLClient
from azure.ai.ml.constants._common import STORAGE_ACCOUNT_URLS
from azure.ai.ml.operations._run_history_constants import RunHistoryConstants
from azure.core.exceptions import ClientAuthenticationError

from ner_trainer.azure import submission
from ner_trainer.azure.environment import PACKAGE
from ner_trainer.cli import main
from tests.azure.fake_azure import NAMES, WORKSPACE, FakeAzure, StubCredential, failure
from tests.support.commands import ROOT, flags

HUB_MODEL = "google-bert/bert-base-cased"


@pytest.fixture(autouse=True)
def azure(monkeypatch, tmp_path):
    """Points every MLClient at the fake, with a stub for a credential."""
    build = MLClient.__init__
    with FakeAzure() as fake:
        monkeypatch.setattr(os, "environ", dict(os.environ))  # the SDK notes its cloud there, and would look it up
        monkeypatch.setattr(
            MLClient, "__init__", lambda *given, **named: build(*given, **named | fake.client_settings())
        )
        monkeypatch.setattr(submission, "DefaultAzureCredential", StubCredential)
        monkeypatch.setitem(STORAGE_ACCOUNT_URLS, "AzureBlob", f"http://{fake.host}/{{}}")
        monkeypatch.setattr(RunHistoryConstants, "_WAIT_COMPLETION_POLLING_INTERVAL_MIN", 0)
        monkeypatch.chdir(tmp_path)
        yield fake
        fake.shutdown()


@pytest.fixture
def small_job(generate):
    """A generated job with next to nothing to upload."""

    def write(**changes):
        job_file = generate(train_file="azureml:corpus:1", model_name_or_path=HUB_MODEL, **changes)
        (job_file.parent / "code" / ".amlignore").write_text("ner_trainer/\n")
        return job_file

    return write


def submit(job_file, *more, **names):
    return main(["azure", "submit", str(job_file), *flags(NAMES | names), *more])


def code_files():
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {f"code/{path.relative_to(ROOT)}" for path in files} | {"code/accelerate.yaml", "code/.amlignore"}


def test_a_whole_submit_sends_the_job_streams_its_log_and_fetches_the_model(
    azure, generate, train_file, tmp_path, capsys
):
    azure.log, azure.model_files = "Rank 0 of 8: node0\n", {"model/config.json": b"{}", "metrics.json": b"[]"}
    job_file = generate(model_name_or_path=HUB_MODEL, instance_count=2, spot=True, register="tagger:7")
    (job_file.parent / ".env").write_text("SECRET=1")
    assert submit(job_file, "--download", "fetched") == 0

    [job], [environment] = azure.created("jobs"), azure.created("environments")
    assert job["command"] == yaml.safe_load(job_file.read_text())["command"]
    assert job["distribution"] == {"distributionType": "PyTorch", "processCountPerInstance": 1}
    assert (job["resources"]["instanceCount"], job["resources"]["instanceType"]) == (2, "Standard_NC64as_T4_v3")
    assert job["queueSettings"]["jobTier"] == "Spot"
    assert not job.get("computeId")
    assert job["environmentVariables"] == {"NER_TRAINER_EXPECTED_WORLD_SIZE": "8", "NER_TRAINER_REQUIRE_GPU": "1"}
    model, checkpoints = job["outputs"]["model"], job["outputs"]["checkpoints"]
    assert (model["jobOutputType"], model["assetName"], model["assetVersion"]) == ("custom_model", "tagger", "7")
    assert checkpoints["mode"] == "ReadWriteMount"
    assert "/paths/ner_trainer/checkpoints/" in checkpoints["uri"]
    assert "torch==2.13.0+cu126" in environment["condaFile"]

    assert azure.uploaded("code").keys() == code_files()
    assert azure.uploaded("code")["code/ner_trainer/config.py"] == (PACKAGE / "config.py").read_bytes()
    data = {name: content for name, content in azure.uploaded("data").items() if name.startswith("LocalUpload/")}
    assert data == {job["inputs"]["train_file"]["uri"].partition("/paths/")[2]: train_file.read_bytes()}

    shown = capsys.readouterr().out
    assert re.search(r"Submitted (\w+): https://studio.invalid/runs/\1", shown)
    assert "Rank 0 of 8: node0" in shown
    assert sorted(path.name for path in (tmp_path / "fetched").rglob("*")) == ["config.json", "metrics.json", "model"]


def test_the_example_pipeline_is_sent_with_its_steps_bound_and_the_linked_code(azure):
    assert submit(ROOT / "azureml" / "t4_pipeline" / "job.yml", "--no_wait") == 0
    [pipeline] = azure.created("jobs")
    steps = pipeline["jobs"]
    assert steps["train"]["inputs"]["checked"]["value"] == "${{parent.jobs.check.outputs.checked}}"
    assert steps["evaluate"]["inputs"]["model"]["value"] == "${{parent.jobs.train.outputs.model}}"
    assert pipeline["outputs"]["model"]["assetName"] == "ner-sample"
    components = [component["componentSpec"] for component in azure.created("components")]
    [evaluate] = [component for component in components if "scores" in component["outputs"]]
    assert {name: port["type"] for name, port in evaluate["inputs"].items()} == {
        "model": "custom_model",
        "test_file": "uri_file",
    }
    assert azure.uploaded("code").keys() == code_files()
    assert not azure.polls


def test_config_json_names_the_workspace_and_the_job_its_cluster_and_assets(azure, small_job, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(NAMES))
    azure.clusters["gpus"] = ("STANDARD_NC64AS_T4_V3", 1)
    assert main(["azure", "submit", str(small_job(compute="gpus", launcher="mpi"))]) == 0
    [job] = azure.created("jobs")
    assert job["computeId"] == f"{WORKSPACE}/computes/gpus"
    assert job["distribution"] == {"distributionType": "Mpi", "processCountPerInstance": 4}
    assert job["inputs"]["train_file"]["uri"] == f"{WORKSPACE}/data/corpus/versions/1"


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        ("Failed", "Process exited with code 2", "Process exited with code 2"),
        ("Failed", "The vCPU quota of 0 is less than 64", "Request more under Quota"),
        ("Canceled", None, "ended as Canceled"),
        ("Completed", None, "its output model is empty"),
    ],
)
def test_a_job_that_gives_no_model_exits_with_1(azure, small_job, capsys, status, error, message):
    azure.final_status, azure.error = status, error
    assert submit(small_job(), "--download", "fetched") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ({"cpus": ("Standard_DS3_v2", 4)}, "has no cluster gpus (it has: cpus)"),
        ({"gpus": ("Standard_NC4as_T4_v3", 4)}, "but gpus has Standard_NC4as_T4_v3 nodes"),
        ({"gpus": ("Standard_NC64as_T4_v3", 1)}, "needs 2 nodes, but gpus grows to 1"),
    ],
)
@pytest.mark.parametrize("pipeline", [False, True])
def test_a_wrong_cluster_is_refused_before_any_upload(azure, small_job, capsys, clusters, message, pipeline):
    azure.clusters = clusters
    assert submit(small_job(compute="gpus", instance_count=2, pipeline=pipeline, test_file="azureml:test:1")) == 2
    assert message in capsys.readouterr().err
    assert not azure.blobs


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (failure(400, "UserError", "The subscription has a vCPU quota of 0."), "lacks the quota"),
        (failure(403, "AuthorizationFailed", "No write permission."), "Ask for the AzureML Data Scientist role"),
    ],
)
def test_a_refusal_is_explained(azure, small_job, capsys, refusal, message):
    azure.refusal = refusal
    assert submit(small_job()) == 2
    said = capsys.readouterr().err
    assert message in said
    assert refusal[1]["error"]["message"] in said


def test_a_failed_login_says_how_to_log_in(small_job, monkeypatch, capsys):
    def refuse(*_, **__):
        raise ClientAuthenticationError("No credential could be used.\nAttempted: many")

    monkeypatch.setattr(StubCredential, "get_token", refuse)
    assert submit(small_job()) == 2
    assert "Cannot log in to Azure (No credential could be used). Run `az login`" in capsys.readouterr().err


def test_ctrl_c_leaves_the_job_running_and_says_so(small_job, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("azure.ai.ml.operations._job_ops_helper._wait_before_polling", interrupt)
    assert submit(small_job()) == 1
    assert "The job goes on" in capsys.readouterr().err


def test_bad_requests_send_nothing(azure, small_job, tmp_path, capsys):
    job_file = small_job()
    misspelt = job_file.with_name("misspelt.yml")
    misspelt.write_text(job_file.read_text().replace("process_count_per_instance", "process_count_per_node"))
    for status, message in [
        (lambda: submit(misspelt), "process_count_per_node"),
        (lambda: submit(tmp_path / "none.yml"), "There is no file"),
        (lambda: submit(job_file, "--download", str(tmp_path)), "is not empty"),
        (lambda: submit(job_file, "--download", "new", "--no_wait"), "needs the job to finish"),
        (lambda: submit(job_file, workspace_name="typo"), "the workspace typo in the resource group lab"),
        (lambda: submit(job_file, resource_group=None), "only partly named"),
        (lambda: main(["azure", "submit", str(job_file)]), "No config.json"),
    ]:
        assert status() == 2
        assert message in capsys.readouterr().err
    assert not azure.resources
