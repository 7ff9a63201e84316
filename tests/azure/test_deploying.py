"""`azure submit` on a deployment, through the real SDK, with only the service faked."""

import pytest

from ner_trainer.cli import main
from tests.azure.fake_azure import NAMES, WORKSPACE, failure
from tests.support.commands import flags

pytestmark = pytest.mark.floors

ENDPOINT = "/onlineEndpoints/tagger"


@pytest.fixture
def write(azure, tmp_path):
    def run(model="azureml:ner:3", *more):
        assert main(["azure", "endpoint", str(model), "--out", str(tmp_path / "out"), "--name", "Tagger", *more]) == 0
        (tmp_path / "out" / "code" / ".amlignore").write_text("ner_trainer/\n")
        return tmp_path / "out" / "deployment.yml"

    return run


def submit(deployment_file, *more):
    return main(["azure", "submit", str(deployment_file), *flags(NAMES), *more])


@pytest.mark.parametrize("is_local", [True, False])
def test_the_endpoint_is_created_and_its_deployment_gets_the_traffic(azure, write, trained_model, capsys, is_local):
    azure.storage.access = "identity"
    assert submit(write(trained_model) if is_local else write()) == 0
    [deployment] = azure.below(f"{ENDPOINT}/deployments")
    assert azure.resources[ENDPOINT]["properties"]["traffic"] == {deployment["name"]: 100}
    assert deployment["properties"]["codeConfiguration"]["scoringScript"] == "score.py"
    assert "code/score.py" in azure.storage.holds("code")
    assert any(name.endswith("model.safetensors") for name in azure.storage.holds("data")) == is_local
    assert is_local or deployment["properties"]["model"] == f"{WORKSPACE}/models/ner/versions/3"
    assert "Deployed tagger: https://tagger.invalid/score" in capsys.readouterr().out


def test_a_deployment_that_is_serving_keeps_its_traffic(azure, write, capsys):
    deployment_file = write()
    assert submit(deployment_file) == 0
    endpoint, [first] = azure.resources[ENDPOINT], azure.below(f"{ENDPOINT}/deployments")
    deployment_file.write_text(deployment_file.read_text().replace(f"\nname: {first['name']}\n", "\nname: second\n"))
    assert submit(deployment_file) == 0
    assert azure.resources[ENDPOINT] is endpoint
    assert f'--traffic "second=100 {first["name"]}=0"' in capsys.readouterr().err


def test_a_deployment_that_fails_shows_its_log_and_how_to_stop_paying(azure, write, capsys):
    azure.deployment_error = "User container has crashed."
    assert submit(write()) != 0
    shown = capsys.readouterr()
    assert "Worker exited with status 3" in shown.out
    assert all(part in shown.err for part in (azure.deployment_error, "az ml online-endpoint delete --name tagger"))
    assert not azure.resources[ENDPOINT]["properties"].get("traffic")
    azure.deployment_error = None
    assert submit(write("azureml:ner:4", "--overwrite")) == 2
    assert "az ml online-deployment delete --endpoint-name tagger --name blue" in capsys.readouterr().err


def test_a_lack_of_quota_is_explained_for_an_endpoint(azure, write, capsys):
    azure.refusals["/deployments/"] = failure(400, "BadRequest", "Not enough quota for Standard_DS3_v2.")
    assert submit(write()) == 2
    said = capsys.readouterr().err
    assert "lacks the quota" in said
    assert "--spot" not in said


def test_a_missing_script_is_refused_before_anything_is_billed(azure, write):
    deployment_file = write()
    (deployment_file.parent / "code" / "score.py").unlink()
    assert submit(deployment_file) == 2
    assert not azure.resources


def test_an_environment_of_the_users_is_not_built(azure, write):
    assert submit(write("azureml:ner:3", "--environment", "azureml:serving:2")) == 0
    [deployment] = azure.below(f"{ENDPOINT}/deployments")
    assert deployment["properties"]["environmentId"] == f"{WORKSPACE}/environments/serving/versions/2"


def test_bad_requests_create_nothing(azure, write, capsys):
    deployment_file = write()
    endpoint_file = deployment_file.with_name("endpoint.yml")
    endpoint_file.write_text(endpoint_file.read_text().replace("Tagger", "other"))
    for more, message in [(["--no_wait"], "Drop --no_wait"), (["--download", "x"], "nothing to"), ([], "names other")]:
        assert submit(deployment_file, *more) == 2
        assert message in capsys.readouterr().err
    assert not azure.resources
