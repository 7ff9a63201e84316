"""Deployments under Microsoft's real inference server."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from ner_trainer import read_corpus
from ner_trainer.azure.endpoint import read_deployment
from ner_trainer.azure.local.endpoint import serving
from ner_trainer.cli import main
from ner_trainer.serving.answering import Limits
from tests.serving.support import EMBEDDER, GUARD, TAGGER, TEXTS, predicted, python_without_ner_trainer, roughly
from tests.support.commands import ROOT, flags
from tests.support.sample import SAMPLE

pytestmark = pytest.mark.slow

ONNX = ROOT / "tests" / "tasks" / "ner" / "released_export"
LIMITS = Limits()
BAD_BODIES = [
    b'{"text": "Ada',
    b"",
    b'{"text": []}',
    b"\xff",
    json.dumps({"text": [""] * (LIMITS.max_texts + 1)}).encode(),
    json.dumps({"text": "a" * (LIMITS.max_characters + 1)}).encode(),
    json.dumps({"text": "a" * LIMITS.max_bytes}).encode(),
]


@pytest.fixture
def write(tmp_path):
    """Write an endpoint and return its deployment.yml, which carries the network guard to the server."""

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
    answer, verdict, _, request, _ = done.stdout.decode().splitlines()
    assert (json.loads(answer), verdict) == (expected, "blue: passed")
    assert request.startswith("  one text: 200 in ")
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


def spans(answer):
    """Return an answer's entities without their scores, whose last digit may vary with the batch."""
    return [(entity["start"], entity["end"], entity["label"]) for entity in answer["entities"]]


def test_eight_clients_at_once_get_their_own_answers_and_400_for_bad_requests(write, trained_model, tmp_path, capfd):
    sentences = [" ".join(words) for words in read_corpus(SAMPLE / "train.csv")["tokens"]]
    deployment = read_deployment(write(trained_model, workers=2))

    def ask(server, texts):
        status, body = server.send(json.dumps({"text": texts}).encode(), 90)
        assert status == 200
        assert [answer["text"] for answer in json.loads(body)] == texts
        return json.loads(body)

    def run_client(server, client):
        answers = []
        for turn, bad_body in enumerate(BAD_BODIES * 2):
            # No two texts are alike, so a swap cannot go unseen.
            numbers = range(1000 * client + 10 * turn, 1000 * client + 10 * turn + 1 + turn % 3)
            answers += ask(server, [f"{sentences[number % len(sentences)]} ({number})" for number in numbers])
            assert server.send(bad_body, 90)[0] == 400
        return answers

    with serving(deployment, deployment.model, tmp_path) as server, ThreadPoolExecutor(8) as pool:
        found = [answer for answers in pool.map(run_client, [server] * 8, range(8)) for answer in answers]
        longest = " ".join(sentences)[: LIMITS.max_characters // LIMITS.max_texts]
        ask(server, [longest] * LIMITS.max_texts)  # the largest request that is allowed
    expected = predicted(trained_model, [{"text": answer["text"]} for answer in found], tmp_path, capfd)
    assert sum(len(answer["entities"]) for answer in found) >= 8
    unlike_predict = sum(spans(answer) != spans(other) for answer, other in zip(found, expected, strict=True))
    assert unlike_predict <= len(found) / 100  # in bf16, the batch may decide a near tie


REFUSING_SCRIPT = """
from azureml_inference_server_http.api.aml_response import AMLResponse
def init(): pass
def run(body): return AMLResponse({"message": "Not today."}, 400, json_str=True)
"""


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (None, "The server stopped as it started: ner_trainer.errors.InputError: "),
        ("def init(): pass\ndef run(body): return 1 / 0", "A good request (one text) failed: ZeroDivisionError"),
        (REFUSING_SCRIPT, "A good request (one text) failed: Not today. The server's log is"),
        ("import time\ndef init(): pass\ndef run(body): time.sleep(9)", "A good request (one text) failed"),
    ],
    ids=["no model", "a crash", "a refusal", "past the time-out"],
)
def test_a_failure_names_its_cause(write, capfd, script, fault):
    file = write(TAGGER, request_timeout_ms=1000)
    if script:
        (file.parent / "code" / "score.py").write_text(script)
    else:
        (file.parent / "model" / "config.json").unlink()
    assert main(["azure", "rehearse", str(file)]) == 1
    assert fault in capfd.readouterr().err
