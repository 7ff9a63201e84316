"""Deployments under Microsoft's real inference server."""

import json
import os
import runpy
import shutil
import subprocess

import psutil
import pytest
import yaml

from ner_trainer.azure.endpoint import read_deployment
from ner_trainer.azure.local.endpoint import serving
from ner_trainer.cli import main
from tests.serving.support import EMBEDDER, GUARD, TAGGER, TEXTS, predicted, python_without_ner_trainer, roughly
from tests.support.commands import ROOT, flags
from tests.support.sample import SAMPLE

pytestmark = pytest.mark.slow

ONNX = ROOT / "tests" / "tasks" / "ner" / "released_export"


@pytest.fixture
def write(tmp_path):
    """Returns deployment.yml. The server inherits almost nothing, so that file carries the network guard to it."""

    def write_endpoint(model, **options):
        assert main(["azure", "endpoint", str(model), "--out", str(tmp_path / "it's here"), *flags(options)]) == 0
        content = yaml.safe_load((file := tmp_path / "it's here" / "deployment.yml").read_text())
        guard = {"PYTHONPATH": str(GUARD), "TESTS_CONNECTION_LOG": os.environ["TESTS_CONNECTION_LOG"]}
        content["environment_variables"] |= guard
        file.write_text(yaml.safe_dump(content))
        return file

    yield write_endpoint
    assert not servers_in(tmp_path)


def servers_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if (process.info["cwd"] or "").startswith(str(folder))]


def test_a_registered_model_answers_as_predict_does_where_ner_trainer_is_not_installed(
    write, trained_model, tmp_path, capfd
):
    [expected] = predicted(trained_model, [{"text": TEXTS[2]}], tmp_path, capfd)
    assert expected["entities"]
    shutil.copytree(trained_model, tmp_path / "output" / "model")
    options = ["--input", f"model={tmp_path / 'output'}", "--text", TEXTS[2]]
    python, file = python_without_ner_trainer(tmp_path / "venv"), write("azureml:ner@latest")
    # The command finds the package on PYTHONPATH, which the server does not inherit.
    done = subprocess.run([python, "-m", "ner_trainer", "azure", "rehearse", file, *options], capture_output=True)
    assert done.returncode == 0, done.stderr
    answer, verdict, _, *requests, _ = done.stdout.decode().splitlines()
    assert (json.loads(answer), verdict) == (expected, "blue: passed")
    assert [line.split(": ")[1][:3] for line in requests] == ["200", "400", "400", "400", "400", "200"]
    assert (file.parent / "rehearsal-1/azureml-app/azureml-models/ner/1/output/model/config.json").exists()


def test_an_onnx_export_is_served_with_no_torch_and_on_no_gpu(write, tmp_path, capfd):
    on_a_gpu = ["--out", str(tmp_path / "gpu"), "--instance_type", "Standard_NC4as_T4_v3"]
    assert main(["azure", "endpoint", str(ONNX), *on_a_gpu]) == 2
    assert "paid for and idle" in capfd.readouterr().err
    file = write(ONNX)
    assert "torch" not in file.with_name("environment.yml").read_text()
    (file.parent / "code" / "torch.py").write_text("raise ImportError")
    [expected] = predicted(ONNX, [{"text": TEXTS[0]}], tmp_path, capfd)
    assert main(["azure", "rehearse", str(file), "--text", TEXTS[0]]) == 0
    assert json.loads(capfd.readouterr().out.splitlines()[0]) == expected


def test_pairs_are_scored_on_loopback_alone_and_a_huge_body_gets_its_cause(write, tmp_path, capfd):
    expected = predicted(EMBEDDER, [{"sentence1": "Ada left", "sentence2": "Ada went"}], tmp_path, capfd)
    deployment = read_deployment(write(EMBEDDER))
    with serving(deployment, deployment.model, tmp_path) as server:
        sockets = [socket for process in servers_in(tmp_path) for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        status, body = server.send(b'{"text": ["Ada left"], "text_pair": ["Ada went"]}', 60)
        assert (status, json.loads(body)) == (200, roughly(expected))
        status, body = server.send(b" " * 30_000_000, 60)
        assert (status, json.loads(body)["message"][:29]) == (400, "The body has 30,000,000 bytes")


def test_eight_clients_at_once_get_their_own_answers(write, trained_model):
    measure = runpy.run_path(str(ROOT / "benchmarks" / "endpoint_load.py"))["measure"]
    found = measure(write(trained_model, workers=2), SAMPLE / "train.csv", clients=8, seconds=4)
    assert min(found["good_requests"], found["entities"], found["bad_requests"]) >= 8
    assert [found[name] for name in ("lost", "mixed_up", "bad_without_400")] == [0, 0, 0]
    assert found["unlike_predict"] <= found["texts"] / 100  # in bf16, the batch may decide a near tie


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (None, "The server stopped as it started: ner_trainer.errors.InputError: "),
        ("def init(): pass\ndef run(body): return 1 / 0", "A good request (one text) failed: ZeroDivisionError"),
        ("def init(): pass\ndef run(body): return []", "A bad request (malformed) got no 4xx"),
    ],
)
def test_a_failure_names_its_cause(write, capfd, script, fault):
    file = write(TAGGER)
    if script:
        (file.parent / "code" / "score.py").write_text(script)
    else:
        (file.parent / "model" / "config.json").unlink()
    assert main(["azure", "rehearse", str(file)]) == 1
    assert fault in capfd.readouterr().err


def test_a_slow_largest_request_is_only_warned_of(write, capfd):
    file = write(TAGGER, request_timeout_ms=1000)
    script = (file.parent / "code" / "score.py").read_text()
    slow = "def init():\n    global answerer\n    answerer = lambda texts, _: time.sleep(len(texts) // 10) or texts\n"
    (file.parent / "code" / "score.py").write_text(f"import time\n{script}\n{slow}    answerer.columns = ['text']\n")
    assert main(["azure", "rehearse", str(file)]) == 0
    out, err = capfd.readouterr()
    assert "the largest allowed: 500" in out
    assert "outlasts the time-out of 1 s" in err
