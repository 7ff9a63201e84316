"""`azure submit` through the real SDK, with only the service faked."""

import binascii
import json
import re

import pytest
import yaml
from azure.ai.ml.operations._run_history_constants import RunHistoryConstants
from azure.core.exceptions import ClientAuthenticationError

from ner_trainer.azure import follow, submission
from ner_trainer.cli import main
from ner_trainer.serving.bundle import PACKAGE
from tests.azure.conftest import HUB_MODEL, diagonal_of
from tests.azure.fake_azure import NAMES, WORKSPACE, StubCredential, failure
from tests.support.commands import ROOT, flags

pytestmark = pytest.mark.usefixtures("azure")
floors = pytest.mark.floors

LOG = "Rank 0 of 8: node0\nÉpoque ŠŽ€€€€€€€€€€€€€€€€€€€€€€€€ 1\nThe model is in /mnt/model"
MODEL_FILES = {"model/config.json": b"{}", "metrics.json": b"[]"}
KINDS = {
    "command": {},
    "pipeline": {"pipeline": True, "test_file": "azureml:test:1"},
    "sweep": {"sweep": "weight_decay=0,0.1,0.2"},
}


def submit(job_file, *more, **names):
    return main(["azure", "submit", str(job_file), *flags(NAMES | names), *more])


def fetched(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def code_files():
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and not {"__pycache__", "sample"} & set(path.parts))
    return {f"code/{path.relative_to(ROOT)}" for path in files} | {
        "code/accelerate.yaml",
        "code/node.json",
        "code/.amlignore",
    }


@floors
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
    assert job["environmentVariables"] == yaml.safe_load(job_file.read_text())["environment_variables"]
    model, checkpoints = job["outputs"]["model"], job["outputs"]["checkpoints"]
    assert (model["jobOutputType"], model["assetName"], model["assetVersion"]) == ("custom_model", "tagger", "7")
    assert checkpoints["mode"] == "ReadWriteMount"
    assert "/paths/ner_trainer/checkpoints/" in checkpoints["uri"]
    assert "torch==2.13.0+cu126" in environment["condaFile"]

    assert azure.storage.holds("code").keys() == code_files()
    assert azure.storage.holds("code")["code/ner_trainer/config.py"] == (PACKAGE / "config.py").read_bytes()
    data = {name: content for name, content in azure.storage.holds("data").items() if name.startswith("LocalUpload/")}
    assert data == {job["inputs"]["train_file"]["uri"].partition("/paths/")[2]: train_file.read_bytes()}

    shown = capsys.readouterr().out
    assert re.search(r"Submitted (\w+): https://studio.invalid/runs/\1", shown)
    assert "Rank 0 of 8: node0" in shown
    assert sorted(path.name for path in (tmp_path / "fetched").rglob("*")) == ["config.json", "metrics.json", "model"]


@floors
def test_the_example_pipeline_is_sent_with_its_steps_bound_and_the_linked_code(azure):
    assert submit(ROOT / "azureml" / "t4_pipeline" / "job.yml", "--no_wait") == 0
    [pipeline] = azure.created("jobs")
    steps = pipeline["jobs"]
    assert steps["train"]["inputs"]["checked"]["value"] == "${{parent.jobs.check.outputs.checked}}"
    assert steps["evaluate"]["inputs"]["run"]["value"] == "${{parent.jobs.train.outputs.run}}"
    assert pipeline["outputs"]["model"]["assetName"] == "ner-sample"
    components = [component["componentSpec"] for component in azure.created("components")]
    [evaluate] = [component for component in components if "scores" in component["outputs"]]
    assert {name: port["type"] for name, port in evaluate["inputs"].items()} == {
        "run": "uri_folder",
        "test_file": "uri_file",
    }
    assert azure.storage.holds("code").keys() == code_files()
    assert pipeline["settings"]["force_rerun"] is True
    assert not any(run.polls for run in azure.runs.values())


@floors
@pytest.mark.parametrize(("kind", "access"), diagonal_of(KINDS, ["key", "sas", "identity"]))
def test_each_kind_of_job_shows_its_training_log_and_gives_its_model(
    azure, small_job, train_file, tmp_path, capsys, kind, access
):
    azure.log, azure.model_files, azure.storage.access = LOG, MODEL_FILES, access
    assert submit(small_job(**KINDS[kind], train_file=train_file), "--download", "fetched") == 0
    assert train_file.read_bytes() in azure.storage.holds("data").values()
    shown = capsys.readouterr()
    assert [line for line in shown.out.splitlines() if line in LOG] == LOG.splitlines()
    assert "cannot be read" not in shown.err
    assert fetched(tmp_path / "fetched") == MODEL_FILES


@floors
@pytest.mark.parametrize(("access", "call"), [("identity", "stream"), ("sas", "stream"), ("key", "download")])
def test_the_sdks_own_calls_crash_on_this_fake_as_they_do_on_azure(azure, small_job, monkeypatch, access, call):
    """Once they no longer do, follow.py can use them in place of the SDK's private clients."""
    monkeypatch.setattr(RunHistoryConstants, "_WAIT_COMPLETION_POLLING_INTERVAL_MIN", 0)
    azure.storage.access, azure.log, client = access, LOG, submission.connect(*NAMES.values())
    name = submission.submit_job(client, small_job(), wait=call == "download")
    with pytest.raises((TypeError, binascii.Error)):
        getattr(client.jobs, call)(name, **({"output_name": "model"} if call == "download" else {}))


@floors
@pytest.mark.parametrize(("kind", "lists_outputs"), diagonal_of(KINDS, [False, True]))
def test_a_model_at_a_path_of_the_users_is_found(azure, small_job, tmp_path, kind, lists_outputs):
    azure.model_files, azure.lists_outputs = MODEL_FILES, lists_outputs
    job_file = small_job(**KINDS[kind], output_dir="azureml://datastores/workspaceblobstore/paths/mine")
    assert submit(job_file, "--download", "fetched") == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES


@pytest.mark.parametrize(("kind", "trouble"), diagonal_of(KINDS, ["unlisted", "unresolved"]))
def test_a_model_that_run_history_loses_is_found_in_the_usual_place(azure, small_job, tmp_path, kind, trouble):
    azure.model_files, azure.lists_outputs = MODEL_FILES, trouble != "unlisted"
    azure.refusals["batchGetResolvedUris"] = failure(403, "Forbidden", "No.")
    assert submit(small_job(**KINDS[kind]), "--download", "fetched") == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_that_is_taken_is_refused_before_training(azure, small_job, capsys, kind):
    azure.create("/models/ner/versions/4", {"properties": {"modelType": "custom_model", "modelUri": "azureml://x"}})
    assert submit(small_job(**KINDS[kind], register="ner:4")) == 2
    assert "has a model ner:4 already" in capsys.readouterr().err
    assert not azure.runs


def test_a_pipelines_model_may_be_a_plain_folder(azure, small_job, tmp_path):
    azure.model_files, job_file = MODEL_FILES, small_job(**KINDS["pipeline"])
    job_file.write_text(job_file.read_text().replace("custom_model", "uri_folder"))
    assert submit(job_file, "--download", "fetched") == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES


@pytest.mark.parametrize(("trouble", "status"), diagonal_of(["storage", "history", "a bug"], ["Failed", "Completed"]))
def test_an_unreadable_log_is_a_warning_and_the_status_still_decides(
    azure, small_job, monkeypatch, capsys, trouble, status
):
    azure.final_status, azure.error = status, "Out of disk"
    if trouble == "storage":
        azure.storage.closed["artifacts"] = "AuthorizationPermissionMismatch"
    elif trouble == "history":
        azure.refusals["/history/"] = failure(400, "UserError", "No.")
    else:
        monkeypatch.setattr(follow, "_read_log", None)
    assert submit(small_job(**KINDS["pipeline"])) == (0 if status == "Completed" else 1)
    shown = capsys.readouterr()
    said = " ".join(shown.err.split())
    assert said.count("The log cannot be read") == 1
    assert f": {status}" in said
    assert ("Storage Blob Data Reader" in said) == (trouble == "storage")
    assert ("Out of disk" in said) == (status == "Failed" and trouble != "history")
    assert "sig=" not in said
    assert "<Error>" not in shown.out


def test_a_failed_download_says_where_the_model_is_and_how_to_fetch_it(azure, small_job, tmp_path, capsys):
    azure.model_files, azure.storage.closed["data"] = MODEL_FILES, "AuthorizationPermissionMismatch"
    assert submit(small_job(), "--download", "fetched") == 1
    said, [name] = capsys.readouterr().err, azure.runs
    assert f"/paths/azureml/{name}/run" in said
    assert "Storage Blob Data Reader" in said
    azure.storage.closed.clear()
    again = re.search(r"To try again: ner-trainer (.*) DIR", said)[1].split()
    assert main([*again, "fetched", *flags(NAMES)]) == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES


STORAGE_ADVICE = {
    "AuthorizationPermissionMismatch": "Storage Blob Data Contributor role on the workspace's storage account",
    "AuthorizationFailure": "firewall",
    "KeyBasedAuthenticationNotPermitted": "identity-based",
    "AuthenticationFailed": "sync-keys",
}


@floors
@pytest.mark.parametrize(("code", "container"), diagonal_of(STORAGE_ADVICE, ["code", "data"]))
def test_a_403_from_storage_is_not_blamed_on_the_workspace(azure, small_job, train_file, capsys, code, container):
    azure.storage.closed[container] = code
    assert submit(small_job(train_file=train_file)) == 2
    said = capsys.readouterr().err
    assert STORAGE_ADVICE[code] in said
    assert "Data Scientist" not in said


@floors
def test_a_sweep_is_sent_with_its_distributed_trial_and_only_its_winner_is_registered(azure, small_job, capsys):
    job_file = small_job(
        "--sweep", "weight_decay=1e-3..1e-1", instance_count=2, spot=True, identity="user", register="ner:4",
        register_format="mlflow",
    )  # fmt: skip
    assert submit(job_file) == 0
    [sweep], name = azure.created("jobs"), next(iter(azure.runs))
    assert sweep["trial"]["distribution"]["distributionType"] == "PyTorch"
    assert sweep["trial"]["resources"]["instanceCount"] == 2
    assert sweep["trial"]["environmentVariables"]["NER_TRAINER_JOB"] == "sweep"
    assert (sweep["queueSettings"]["jobTier"], sweep["identity"]["identityType"]) == ("Spot", "UserIdentity")
    assert sweep["searchSpace"]["weight_decay"] == ["loguniform", pytest.approx([-6.9078, -2.3026], abs=1e-4)]
    assert not any(port.get("assetName") for port in sweep["outputs"].values())
    assert f"Best trial: {name}_1" in capsys.readouterr().out

    model = azure.resources["/models/ner/versions/4"]
    assert model["properties"]["modelType"] == "mlflow_model"
    assert model["properties"]["modelUri"] == f"azureml://jobs/{name}_1/outputs/mlflow_model"
    assert main(["azure", "follow", name, *flags(NAMES)]) == 0
    assert azure.resources["/models/ner/versions/4"] is model


def test_a_winner_that_cannot_be_registered_is_still_fetched(azure, small_job, tmp_path, capsys):
    azure.model_files, azure.refusals["/models/ner"] = MODEL_FILES, failure(403, "AuthorizationFailed", "No.")
    assert submit(small_job(**KINDS["sweep"], register="ner"), "--download", "fetched") == 1
    assert "az ml model create --name ner --type custom_model --path azureml://jobs/" in capsys.readouterr().err
    assert fetched(tmp_path / "fetched") == MODEL_FILES


def test_a_sweep_without_a_winner_has_nothing_to_fetch(azure, small_job, capsys):
    azure.names_a_winner = False
    assert submit(small_job(**KINDS["sweep"]), "--download", "fetched") == 1
    assert "none has logged best_validation_f1" in capsys.readouterr().err


@floors
@pytest.mark.parametrize("kind", KINDS)
def test_the_users_environment_identity_and_assets_are_sent(azure, small_job, kind):
    client_id, base = "0a1b2c3d-0000-0000-0000-000000000000", "azureml://registries/shared/models/bert/versions/2"
    azure.data_assets["corpus"] = "mltable"
    job_file = small_job(
        **KINDS[kind], environment="azureml:ner:3", identity=f"managed:{client_id}", model_name_or_path=base,
        train_file="azureml:corpus@latest/MLTable",
    )  # fmt: skip
    assert submit(job_file, "--no_wait") == 0
    [job] = azure.created("jobs")
    assert job["identity"] == {"identityType": "Managed", "clientId": client_id}
    assert job["inputs"]["model_name_or_path"]["uri"] == base
    table = job["inputs"]["train_file"]
    assert (table["jobInputType"], table["mode"]) == ("mltable", "Direct")
    assert table["uri"] == f"{WORKSPACE}/data/corpus/versions/1"
    assert f"{WORKSPACE}/environments/ner/versions/3" in json.dumps([job, azure.created("components")])
    assert not azure.created("environments")


@pytest.mark.parametrize(("job", "kind"), diagonal_of(KINDS, ["mltable", "uri_folder"]))
def test_an_asset_of_another_type_is_refused_with_its_spelling(azure, small_job, capsys, kind, job):
    ending = "/MLTable\n" if kind == "mltable" else "/\n"
    azure.data_assets["corpus"] = kind
    assert submit(small_job(**KINDS[job], train_file="azureml:corpus@latest")) == 2
    assert f"--train_file azureml:corpus@latest{ending}" in capsys.readouterr().err
    assert not azure.storage.blobs


@floors
def test_config_json_names_the_workspace_and_the_job_its_cluster_and_assets(azure, small_job, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(NAMES))
    azure.clusters["gpus"] = ("STANDARD_NC64AS_T4_V3", 1)
    assert main(["azure", "submit", str(small_job(compute="gpus", launcher="mpi"))]) == 0
    [job] = azure.created("jobs")
    assert job["computeId"] == f"{WORKSPACE}/computes/gpus"
    assert job["distribution"] == {"distributionType": "Mpi", "processCountPerInstance": 4}
    assert job["inputs"]["train_file"]["uri"] == f"{WORKSPACE}/data/corpus/versions/1"


ENDINGS = [
    ("Failed", "The vCPU quota of 0 is less than 64", "Request more under Quota"),
    ("Failed", "Process exited with code 2", "Process exited with code 2"),
    ("Failed", "Out of disk", "Out of disk"),
    ("Canceled", None, "ended as Canceled"),
    ("Completed", None, "its output run is empty"),
]


@pytest.mark.parametrize(("ending", "kind"), diagonal_of(ENDINGS, KINDS))
def test_a_job_that_gives_no_model_exits_with_1(azure, small_job, capsys, ending, kind):
    status, error, message = ending
    azure.final_status, azure.error = status, error
    assert submit(small_job(**KINDS[kind]), "--download", "fetched") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ({"cpus": ("Standard_DS3_v2", 4)}, "has no cluster gpus (it has: cpus)"),
        ({"gpus": ("Standard_NC4as_T4_v3", 4)}, "but gpus has Standard_NC4as_T4_v3 nodes"),
        ({"gpus": ("Standard_NC64as_T4_v3", 1)}, "needs 2 nodes, but gpus grows to 1"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_cluster_is_refused_before_any_upload(azure, small_job, capsys, clusters, message, kind):
    azure.clusters = clusters
    assert submit(small_job(compute="gpus", instance_count=2, **KINDS[kind])) == 2
    assert message in capsys.readouterr().err
    assert not azure.storage.blobs


@floors
@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (failure(400, "UserError", "The subscription has a vCPU quota of 0."), "lacks the quota"),
        (failure(403, "AuthorizationFailed", "No write permission."), "Ask for the AzureML Data Scientist role"),
    ],
)
def test_a_refusal_is_explained(azure, small_job, capsys, refusal, message):
    azure.refusals["/jobs/"] = refusal
    assert submit(small_job()) == 2
    said = capsys.readouterr().err
    assert message in said
    assert refusal[1]["error"]["message"] in said


@floors
def test_a_failed_login_says_how_to_log_in(small_job, monkeypatch, capsys):
    def refuse(*_, **__):
        raise ClientAuthenticationError("No credential could be used.\nAttempted: many")

    monkeypatch.setattr(StubCredential, "get_token", refuse)
    assert submit(small_job()) == 2
    assert "Cannot log in to Azure (No credential could be used). Run `az login`" in capsys.readouterr().err


def test_ctrl_c_leaves_the_job_running_and_says_so(small_job, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ner_trainer.azure.follow.time.sleep", interrupt)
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


def test_a_sweep_shows_one_trials_log_and_the_build_of_its_image(azure, small_job, capsys):
    azure.log = LOG
    assert submit(small_job(**KINDS["sweep"])) == 0
    headings = set(re.findall(r"(?m)^--- (trial_\d|preparation):", capsys.readouterr().out))
    assert headings == {"preparation", "trial_0"}


def test_trials_that_share_a_path_keep_apart_and_the_winner_is_fetched(azure, small_job, tmp_path):
    azure.model_files, azure.trials_share_a_name = MODEL_FILES, True
    job_file = small_job(**KINDS["sweep"], output_dir="azureml://datastores/workspaceblobstore/paths/mine")
    assert submit(job_file, "--download", "fetched") == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES
    assert "--checkpoint_dir '${{outputs.checkpoints}}'/$AZUREML_RUN_ID" in azure.created("jobs")[0]["trial"]["command"]


def test_of_a_download_only_the_model_is_for_others_to_read(azure, small_job, tmp_path):
    azure.model_files = MODEL_FILES | {"splits/test.jsonl": b"Ada", "report.html": b"Ada"}
    assert submit(small_job(), "--download", "fetched") == 0
    open_files = [name for name in fetched(tmp_path / "fetched") if (tmp_path / "fetched" / name).stat().st_mode & 0o44]
    assert fetched(tmp_path / "fetched") == azure.model_files
    assert sorted(open_files) == sorted(MODEL_FILES)


def test_a_job_folder_of_an_earlier_release_is_submitted_and_fetched(azure, tmp_path, capsys):
    azure.model_files = MODEL_FILES
    assert submit(ROOT / "tests/formats/folders-1/job/job.yml", "--download", "fetched") == 0
    assert fetched(tmp_path / "fetched") == MODEL_FILES
    assert "holds the splits and the report too" in capsys.readouterr().err
