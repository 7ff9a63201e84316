"""The exported model in real MLflow, Spark and Azure's inference server, none of which has ner_trainer installed."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec

import pytest

from ner_trainer import Tagger, export
from tests.serving.support import EMBEDDER, GUARD, TEXTS, python_without_ner_trainer, roughly
from tests.support.commands import require
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

PYFUNC = """
import json, sys, mlflow.pyfunc, pandas

answers = mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame({"text": json.loads(sys.argv[2])}))
assert "torch" not in sys.modules
print(json.dumps([sys.modules["ner_trainer"].__file__, list(answers["answer"])]))
"""
SPARK = """
import json, sys, mlflow.pyfunc
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
tag, embed = (mlflow.pyfunc.spark_udf(spark, model) for model in sys.argv[1:3])
frame = spark.createDataFrame([(text,) for text in [*json.loads(sys.argv[3]), None]], "text string")
print(json.dumps(frame.select(tag("text"), embed("text")).collect()))
"""
# As Azure's no-code deployment does, it makes the request's schema of the model's signature.
NO_CODE_SCRIPT = """
import os, mlflow.pyfunc, pandas
from inference_schema.parameter_types.pandas_parameter_type import PandasParameterType
from inference_schema.schema_decorators import input_schema, output_schema

model = mlflow.pyfunc.load_model(os.path.join(os.environ["AZUREML_MODEL_DIR"], os.environ["MLFLOW_MODEL_FOLDER"]))

def table(schema, orient):
    types = zip(schema.input_names(), schema.pandas_types())
    empty = pandas.DataFrame({name: pandas.Series(dtype=kind) for name, kind in types})
    return PandasParameterType(empty, enforce_shape=False, orient=orient)

def init():
    pass

@input_schema("input_data", table(model.metadata.signature.inputs, "split"))
@output_schema(table(model.metadata.signature.outputs, "records"))
def run(input_data):
    return model.predict(input_data).to_dict("records")
"""
NO_CODE_CLIENT = """
import json, pathlib, sys
from azureml_inference_server_http.server.create_app import create

body = {"input_data": {"columns": ["text"], "data": [[text] for text in json.loads(sys.argv[1])]}}
pathlib.Path("response.json").write_bytes(create().test_client().post("/score", json=body).data)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_without_ner_trainer(tmp_path_factory.mktemp("venv"))


@pytest.fixture(scope="module")
def exported(trained_model, tmp_path_factory):
    export(trained_model, folder := tmp_path_factory.mktemp("models") / "1" / "tagger", format="mlflow")
    return folder


@pytest.fixture(scope="module")
def expected(trained_model):
    entities = Tagger.from_pretrained(trained_model)(TEXTS)
    assert entities[0]
    return roughly(
        [
            {"text": text, "entities": found, "ner_trainer_record": 1}
            for text, found in zip(TEXTS, entities, strict=True)
        ]
    )


@pytest.fixture
def run(python, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(GUARD))
    monkeypatch.chdir(tmp_path)

    def run_script(script, *arguments, **variables):
        command = [python, "-c", script, *arguments, json.dumps(TEXTS)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_script


def test_pyfunc_runs_the_carried_code_on_an_onnx_model_without_torch(trained_model, expected, run, tmp_path):
    export(trained_model, tmp_path / "onnx")
    export(tmp_path / "onnx", tmp_path / "both", format="mlflow")
    needed = {line.partition("=")[0] for line in (tmp_path / "both" / "requirements.txt").read_text().splitlines()}
    assert needed & {"onnxruntime", "torch", "accelerate"} == {"onnxruntime"}
    code, answers = json.loads(run(PYFUNC, tmp_path / "both"))
    assert code == str(tmp_path / "both" / "code" / "ner_trainer" / "__init__.py")
    assert list(map(json.loads, answers)) == expected


@pytest.mark.usefixtures("run")
def test_mlflows_server_gives_the_taggers_entities_to_concurrent_clients(python, exported, expected):
    def post(body):
        request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return [json.loads(row["answer"]) for row in json.load(response)["predictions"]]

    # MLflow starts the uvicorn that is on the path.
    (uvicorn := python.with_name("uvicorn")).write_text(f'#!/bin/sh\nexec "{python}" -m uvicorn "$@"\n')
    uvicorn.chmod(0o755)
    port, path = str(free_port()), f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    address = f"http://127.0.0.1:{port}/invocations"
    options = ["--model-uri", exported, "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    command = [python, "-m", "mlflow", "models", "serve", *options]
    bodies = [{"dataframe_records": [{"text": text} for text in TEXTS]}, {"inputs": {"text": TEXTS}}]
    with subprocess.Popen(command, env=os.environ | {"PATH": path}, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", int(port))):
                    break
                time.sleep(0.2)
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(post, bodies * 8)) == [expected] * 16
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_spark_gives_the_taggers_entities_and_needs_no_partner_to_embed(python, exported, expected, run, tmp_path):
    require(shutil.which("java"), "Java, from the Debian package default-jre-headless")
    require(find_spec("pyspark"), "pyspark")
    export(EMBEDDER, tmp_path / "embedder", format="mlflow")
    settings = "--master local[1] --conf spark.ui.enabled=false --conf spark.driver.host=127.0.0.1 pyspark-shell"
    variables = {"PYSPARK_SUBMIT_ARGS": settings, "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(python)}
    rows = json.loads(run(SPARK, exported, tmp_path / "embedder", **variables).splitlines()[-1])
    tagged, embedded = ([json.loads(cell) for cell in column] for column in zip(*rows, strict=True))
    assert tagged == [*expected, {"text": "", "entities": [], "ner_trainer_record": 1}]
    assert [list(answer) for answer in embedded] == [["text", "embedding"]] * 4


def test_the_signature_suits_a_no_code_deployment(exported, expected, run, tmp_path):
    (tmp_path / "no_code.py").write_text(NO_CODE_SCRIPT)
    model = {"AZUREML_MODEL_DIR": str(exported.parent), "MLFLOW_MODEL_FOLDER": exported.name}
    run(NO_CODE_CLIENT, AML_APP_ROOT=str(tmp_path), AZUREML_ENTRY_SCRIPT="no_code.py", **model)
    assert [json.loads(row["answer"]) for row in json.loads((tmp_path / "response.json").read_text())] == expected
