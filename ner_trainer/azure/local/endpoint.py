"""Rehearse a deployment: start it under Microsoft's inference server, on loopback alone, and send it one request."""

import http.client
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ner_trainer.azure.endpoint import REGISTERED_MODEL, Deployment, read_deployment
from ner_trainer.azure.local.run import (
    POLL_SECONDS,
    copy_code,
    create_rehearsal_folder,
    inherited_variables,
    local_gpus,
    next_rehearsal_folder,
    start_under_reaper,
)
from ner_trainer.console import log
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.launch import LOOPBACK, REQUIRE_GPU
from ner_trainer.serving.answering import TEXT, Limits
from ner_trainer.storage import json_line

# The server's own command listens on every interface, so gunicorn runs its app instead.
WSGI_APP = "azureml_inference_server_http.server.entry:app"
LISTENING = re.compile(rf"Listening at: http://{re.escape(LOOPBACK)}:(\d+)")
WORKER_TIMEOUT = "300"  # the server's default, in seconds
SAMPLE_TEXT = "Ada Lovelace lived in London."
RESPONSE_GRACE_SECONDS = 10  # for the server's own answer to a request that took too long


def rehearse_deployment(
    path: Path, folder: Path | None, inputs: Mapping[str, Path], text: str | None
) -> dict[str, Any]:
    """Start a deployment, send it `text`, and print the verdict. Return its `name` and `answer`, or raise."""
    if os.name != "posix":
        raise InputError("Azure's inference server runs under gunicorn, which needs POSIX. On Windows, use WSL.")
    deployment = read_deployment(path)
    if not deployment.code:
        raise InputError(f"{path} has no scoring script to rehearse. Try its model with `mlflow models serve`.")
    model, limits = _local_model(deployment, inputs), _request_limits(deployment)
    text = SAMPLE_TEXT[: limits.max_characters] if text is None else text
    if len(text) > limits.max_characters:
        raise InputError(f"--text has {len(text):,} characters, and the limit is {limits.max_characters:,}. Cut it.")
    require_extra("azureml_inference_server_http", "azure,endpoint", "Rehearsing an endpoint")
    folder = create_rehearsal_folder(folder or next_rehearsal_folder(path.parent))
    log.info(f"Starting {deployment.name} under Azure's inference server, on loopback.")
    started = time.monotonic()
    with serving(deployment, model, folder) as server:
        ready = time.monotonic()
        timeout = deployment.request_timeout_ms / 1000 + RESPONSE_GRACE_SECONDS
        try:
            status, response = server.send(json.dumps({TEXT: text}).encode(), timeout)
        except (OSError, http.client.HTTPException) as error:
            status, response = 0, str(error).encode()
        seconds = time.monotonic() - ready
    body, passed = response.decode(errors="replace"), status == http.client.OK
    answer = _unescape_json(body)
    print(f"{answer}\n{deployment.name}: passed" if passed else f"{deployment.name}: FAILED")
    print(f"  started in {ready - started:.1f} s")
    print(f"  one text: {status or 'no answer'} in {seconds:.2f} s")
    print(f"  log: {server.log}", flush=True)
    if not passed:
        cause = _last_error(server.log) if status == http.client.INTERNAL_SERVER_ERROR else _error_message(body)
        raise TrainingError(f"A good request (one text) failed: {cause.rstrip('.')}. The server's log is {server.log}")
    return {"name": deployment.name, "answer": answer}


def _local_model(deployment: Deployment, inputs: Mapping[str, Path]) -> Path:
    """Return the folder of the model to serve: the stand-in that --input gives, or the deployment's own."""
    if unknown := [name for name in inputs if name != "model"]:
        raise InputError(f"A deployment has no input {unknown[0]}. Pass --input model=PATH.")
    model = inputs.get("model", deployment.model)
    if isinstance(model, str):
        raise InputError(f"The model {model} is stored on Azure. Pass a local stand-in with --input model=PATH.")
    if not model.exists():
        raise InputError(f"--input model={model} does not exist. Check the path.")
    return model


def _request_limits(deployment: Deployment) -> Limits:
    """Return the limits that the deployment's variables put on a request, and refuse invalid ones."""
    with suppress(ValueError):
        if min(limits := Limits.from_variables(deployment.variables)) > 0:
            return limits
    raise InputError(f"{' and '.join(Limits().as_variables())} take whole numbers from 1. Correct the deployment.")


def _error_message(body: str) -> str:
    """Return the `message` of a JSON response, or else the whole response."""
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return body.strip()


def _unescape_json(body: str) -> str:
    """Rewrite a JSON response as `predict` prints it: the server escapes all that is not ASCII."""
    try:
        return json_line(json.loads(body)).encode(errors="backslashreplace").decode()
    except ValueError:
        return body


@dataclass(frozen=True)
class Server:
    """A running inference server."""

    port: int
    log: Path

    def send(self, body: bytes | None, timeout: float) -> tuple[int, bytes]:
        """Post a body, or with None ask as the probes do. Return the status and the body of the response."""
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=timeout)) as connection:
            method, path = ("GET", "/") if body is None else ("POST", "/score")
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serving(deployment: Deployment, model: Path, folder: Path) -> Iterator[Server]:
    """Run the deployment's server on the model in a local folder, and yield it once it answers the probe."""
    app, log = folder.absolute() / "azureml-app", folder.absolute() / "server.log"
    variables = {
        **inherited_variables(),
        **deployment.variables,
        **_lay_out_container(deployment, model, app),
        "AML_APP_INSIGHTS_ENABLED": "false",
    }
    if not local_gpus():
        variables.pop(REQUIRE_GPU, None)
    workers, timeout = variables.get("WORKER_COUNT", "1"), variables.get("WORKER_TIMEOUT", WORKER_TIMEOUT)
    options = ["--bind", f"{LOOPBACK}:0", "--workers", workers, "--timeout", timeout, "--no-control-socket"]
    command = shlex.join([sys.executable, "-m", "gunicorn", *options, WSGI_APP])
    with start_under_reaper(command, app, variables, log) as process:
        yield _wait_until_ready(process, log, deployment.seconds_to_start)


def _lay_out_container(deployment: Deployment, model: Path, app: Path) -> dict[str, str]:
    """Place the code and the model in `app` as Azure's container does, and return the variables that name them."""
    assert deployment.code
    copy_code(deployment.code, app / "code", without=app.parent)
    registered = REGISTERED_MODEL.fullmatch(str(deployment.model))
    model_dir = app / "azureml-models" / (registered["name"] or registered["shared"] if registered else "model") / "1"
    model_dir.mkdir(parents=True)
    (model_dir / model.resolve().name).symlink_to(model.resolve())
    return {
        "AML_APP_ROOT": str(app),
        "AZUREML_ENTRY_SCRIPT": f"code/{deployment.script}",
        "AZUREML_MODEL_DIR": str(model_dir),
    }


def _wait_until_ready(process: subprocess.Popen[bytes], log: Path, seconds: int) -> Server:
    """Return the server once it answers the probe. Raise if it stops first, or takes more than `seconds`."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        if listening := LISTENING.search(log.read_text(encoding="utf-8", errors="replace")):
            server = Server(int(listening[1]), log)
            with suppress(OSError, http.client.HTTPException):
                if server.send(None, timeout=1)[0] == http.client.OK:
                    return server
        time.sleep(POLL_SECONDS)
    if process.returncode is None:
        raise TrainingError(f"The server did not start in the {seconds} s that its probes allow. Its log is {log}")
    raise TrainingError(f"The server stopped as it started: {_last_error(log)}. Its log is {log}")


def _last_error(log: Path) -> str:
    """Return the scoring script's last exception in the server's log, and not the server's wrapping of it."""
    errors = re.findall(
        r"(?m)^(?!azureml_inference|gunicorn)[\w.]*(?:Error|Exception): .+", log.read_text("utf-8", "replace")
    )
    return str(errors[-1]).rstrip(".") if errors else "it named no error"
