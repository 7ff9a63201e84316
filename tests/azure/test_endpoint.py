"""The endpoint's files, and what is refused before a server starts."""

import shutil

import pytest
import yaml
from azure.ai.ml import load_online_deployment, load_online_endpoint

from ner_trainer import export
from ner_trainer.azure.endpoint import is_deployment
from ner_trainer.cli import main
from tests.serving.support import EMBEDDER, TAGGER, files_of, shared_files_of
from tests.support.commands import ROOT, flags


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my endpoint"


@pytest.fixture
def write(out):
    return lambda model="azureml:ner:1", **options: main(
        ["azure", "endpoint", str(model), *flags({"out": out} | options)]
    )


def pip_of(folder):
    return yaml.safe_load((folder / "environment.yml").read_text())["dependencies"][-1]["pip"]


def test_the_sdk_loads_both_files_with_the_options(write, out):
    options = {"name": "yes", "deployment_name": "null", "instance_count": 3, "workers": 2, "max_texts": 7}
    assert write(TAGGER, request_timeout_ms=180_000, **options) == 0
    endpoint, deployment = load_online_endpoint(out / "endpoint.yml"), load_online_deployment(out / "deployment.yml")
    assert (endpoint.name, endpoint.auth_mode) == ("yes", "key")
    assert (deployment.endpoint_name, deployment.name, deployment.instance_count) == ("yes", "null", 3)
    assert deployment.request_settings.request_timeout_ms == 180_000
    assert deployment.request_settings.max_concurrent_requests_per_instance == 2
    assert deployment.environment_variables.items() >= {"WORKER_COUNT": "2", "NER_TRAINER_MAX_TEXTS": "7"}.items()
    for probe in (deployment.liveness_probe, deployment.readiness_probe):
        assert probe.period * probe.failure_threshold > 180
    assert (out / deployment.code_configuration.code / deployment.scoring_script).is_file()
    assert files_of(out / deployment.model.path) == shared_files_of(TAGGER)
    assert not list((out / "code").rglob("config.json"))  # the server would take one for its settings
    assert deployment.environment.conda_file["dependencies"][-1]["pip"][-1].startswith("azureml-inference-server-http")
    assert not any(line.startswith("onnx") for line in pip_of(out))


@pytest.mark.parametrize(
    "model", ["azureml:ner:3", "azureml:ner@latest", "azureml://registries/ours/models/ner/versions/3"]
)
def test_a_registered_model_is_named_and_may_be_onnx(write, out, model):
    assert write(model) == 0
    assert load_online_deployment(out / "deployment.yml").model.removeprefix("azureml:") == model.removeprefix(
        "azureml:"
    )
    assert load_online_endpoint(out / "endpoint.yml").name.startswith("ner-trainer-")
    assert not (out / "model").exists()
    assert any(line.startswith("onnxruntime") for line in pip_of(out))


@pytest.mark.parametrize(
    ("size", "build"), [("Standard_F4s_v2", "cpu"), ("Standard_NC4as_T4_v3", "cu126"), ("Standard_NC99_new", "cu126")]
)
def test_the_instance_type_decides_the_image_and_torch(write, out, size, build):
    assert write(instance_type=size) == 0
    assert [line.partition("+")[2] for line in pip_of(out) if line.startswith("torch")] == [build]
    assert ("cuda" in load_online_deployment(out / "deployment.yml").environment.image) == (build != "cpu")
    variables = load_online_deployment(out / "deployment.yml").environment_variables
    assert ("NER_TRAINER_REQUIRE_GPU" in variables) == (build != "cpu")


def test_the_default_size_is_not_one_that_is_being_retired(write, out):
    assert write() == 0
    assert load_online_deployment(out / "deployment.yml").instance_type == "Standard_D4as_v4"


def test_the_model_is_found_in_a_jobs_output_and_in_an_mlflow_model(write, tmp_path):
    export(EMBEDDER, tmp_path / "mlflow", format="mlflow")
    shutil.copytree(EMBEDDER, tmp_path / "download" / "model")
    (tmp_path / "download" / "config.json").write_text('{"workspace_name": "ours"}')
    for name in ("mlflow", "download"):
        assert write(tmp_path / name, out=tmp_path / f"{name}-endpoint") == 0
        assert files_of(tmp_path / f"{name}-endpoint" / "model") == shared_files_of(EMBEDDER)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "3 to 32 letters") for name in ("ab", "a" * 33, "a_b", "a--b", "1ab", "abc-", "née", "")),
        ({"deployment_name": "v1"}, "--deployment_name cannot be 'v1'"),
        ({"request_timeout_ms": 180_001}, "1 to 180,000"),
        ({"instance_count": 0}, "1 or more"),
        ({"max_characters": 0}, "1 or more"),
        ({"instance_type": "big"}, "Name a size"),
        ({"model": "azureml:ner"}, "azureml:NAME:VERSION"),
        ({"model": "azureml:ner:1/model"}, "with no folder after it"),
        ({"model": "dslim/bert-base-NER"}, "There is no folder"),
        ({"model": ROOT / "docs"}, "holds no model"),
    ],
)
def test_what_azure_would_refuse_is_not_written(write, out, capfd, options, message):
    assert write(**options) == 2
    assert message in capfd.readouterr().err
    assert not out.exists()


def test_a_model_that_does_not_load_is_refused(write, out, tmp_path, capfd):
    (shutil.copytree(TAGGER, tmp_path / "broken") / "model.safetensors").write_text("cut short")
    assert write(tmp_path / "broken") == 2
    assert "Cannot load the weights" in capfd.readouterr().err
    assert not out.exists()


def test_overwriting_keeps_the_name_and_the_users_files(write, out, capfd):
    assert write(TAGGER) == 0
    name = (out / "endpoint.yml").read_text()
    (out / "code" / "mine.py").write_text("mine")
    assert write() == 2
    assert "--overwrite" in capfd.readouterr().err
    assert write(out / "model", overwrite=True) == 0
    assert files_of(out / "model") == shared_files_of(TAGGER)
    assert write(overwrite=True) == 0
    assert not (out / "model").exists()
    assert ((out / "endpoint.yml").read_text(), (out / "code" / "mine.py").read_text()) == (name, "mine")


def test_a_file_of_the_users_is_never_replaced(write, out, capfd):
    out.mkdir()
    (out / "environment.yml").write_text("mine")
    assert write(overwrite=True) == 2
    assert "are not from ner_trainer" in capfd.readouterr().err
    assert files_of(out) == {"environment.yml": b"mine"}


def test_only_a_deployment_is_recognised_as_one(write, out):
    assert write() == 0
    assert is_deployment(out / "deployment.yml")
    others = out / "endpoint.yml", ROOT / "azureml" / "t4_2_nodes" / "job.yml", TAGGER / "model.safetensors", out
    assert not any(map(is_deployment, others))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code_configuration": {"code": "code", "scoring_script": "absent.py"}}, "There is no scoring script"),
        ({"request_settings": {"request_timeout_ms": 180_001}}, "1 to 180,000"),
        ({"endpoint_name": "a--b"}, "endpoint_name cannot be 'a--b'"),
        ({"code_configuration": None}, "no scoring script to rehearse"),
        ({"environment_variables": {"NER_TRAINER_MAX_TEXTS": "many"}}, "take whole numbers"),
        ({}, "--input model=PATH"),
    ],
)
def test_the_rehearsal_refuses_what_the_sdks_loader_lets_through(write, out, capfd, change, message):
    assert write() == 0
    file = out / "deployment.yml"
    file.write_text(yaml.safe_dump({k: v for k, v in (yaml.safe_load(file.read_text()) | change).items() if v}))
    load_online_deployment(file)
    assert main(["azure", "rehearse", str(file), *(["--input", f"model={TAGGER}"] if change else [])]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ("deployment.yml", ["--max_train_steps", "3"], "is for a job"),
        ("deployment.yml", ["--input", "weights=."], "has no input weights"),
        ("deployment.yml", ["--input", "model=absent"], "does not exist"),
        ("deployment.yml", ["--input", f"model={TAGGER}", "--text", "a" * 11], "the limit is 10"),
        ("endpoint.yml", [], "only names the endpoint"),
        ("environment.yml", ["--text", "Ada"], "--text is for an endpoint"),
    ],
)
def test_the_rehearsal_refuses_options_that_do_not_fit(write, out, capfd, file, arguments, message):
    assert write(max_characters=10) == 0
    assert main(["azure", "rehearse", str(out / file), *arguments]) == 2
    assert message in capfd.readouterr().err
    assert not list(out.glob("rehearsal-*"))


def test_overwriting_keeps_the_deployments_name(write, out):
    assert (write(deployment_name="green"), write(overwrite=True)) == (0, 0)
    assert load_online_deployment(out / "deployment.yml").name == "green"


def test_the_base_model_in_a_jobs_folder_is_not_served(write, generate, capsys):
    assert write(generate(model_name_or_path=TAGGER).parent) == 2
    assert "lies in a job's folder" in capsys.readouterr().err
