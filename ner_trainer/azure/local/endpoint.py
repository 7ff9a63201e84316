"""MERGED."""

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
from typing import Any, NamedTuple

from ner_trainer.azure.endpoint import REGISTERED, Deployment, read_deployment
from ner_trainer.azure.job_folder import copy_clean
from ner_trainer.azure.local.run import (
    INHERITED,
    POLL_SECONDS,
    REAPER,
    create_rehearsal_folder,
    local_gpus,
    unused_folder,
)
from ner_trainer.console import log
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.launch import LOOPBACK, REQUIRE_GPU
from ner_trainer.serving.answering import TEXT, Limits
from ner_trainer.storage import json_line

# --- was azure/endpoint/server.py
# A deployment under Microsoft's inference server, on this machine and on loopback alone.

# The server's own command listens on every interface, so gunicorn runs its app instead.
APP = "azureml_inference_server_http.server.entry:app"
LISTENING = re.compile(rf"Listening at: http://{re.escape(LOOPBACK)}:(\d+)")
WORKER_TIMEOUT = "300"  # the server's default, in seconds


@dataclass(frozen=True)
class Server:
    port: int
    log: Path

    def send(self, body: bytes | None, timeout: float) -> tuple[int, bytes]:
        """The status and the body of the response. With no body, it asks as the probes do."""
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=timeout)) as connection:
            method, path = ("GET", "/") if body is None else ("POST", "/score")
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serving(deployment: Deployment, model: Path, folder: Path) -> Iterator[Server]:
    """Once it answers the probe. `model` is the deployment's own folder, or a stand-in for the registered one."""
    app, log = folder.absolute() / "azureml-app", folder.absolute() / "server.log"
    variables = {
        **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
        "PATH": os.environ.get("PATH", os.defpath),
        "PYTHONUNBUFFERED": "1",
        **deployment.variables,
        **_lay_out(deployment, model, app),
        "AML_APP_INSIGHTS_ENABLED": "false",
    }
    if not local_gpus():
        variables.pop(REQUIRE_GPU, None)
    workers, timeout = variables.get("WORKER_COUNT", "1"), variables.get("WORKER_TIMEOUT", WORKER_TIMEOUT)
    options = ["--bind", f"{LOOPBACK}:0", "--workers", workers, "--timeout", timeout, "--no-control-socket"]
    with (
        log.open("wb") as output,
        subprocess.Popen(  # leaving closes its pipe, on which the warden kills the server
            [sys.executable, REAPER, shlex.join([sys.executable, "-m", "gunicorn", *options, APP])],
            cwd=app,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C does not kill the warden before it has cleaned up
        ) as process,
    ):
        yield _when_ready(process, log, deployment.seconds_to_start)


def _lay_out(deployment: Deployment, model: Path, app: Path) -> dict[str, str]:
    """As in Azure's container, where a model's folder lies inside AZUREML_MODEL_DIR under its own name."""
    assert deployment.code
    copy_clean(deployment.code, app / "code", without=app.parent)
    registered = REGISTERED.fullmatch(str(deployment.model))
    model_dir = app / "azureml-models" / (registered["name"] or registered["shared"] if registered else "model") / "1"
    model_dir.mkdir(parents=True)
    (model_dir / model.resolve().name).symlink_to(model.resolve())
    return {
        "AML_APP_ROOT": str(app),
        "AZUREML_ENTRY_SCRIPT": f"code/{deployment.script}",
        "AZUREML_MODEL_DIR": str(model_dir),
    }


def _when_ready(process: subprocess.Popen[bytes], log: Path, seconds: int) -> Server:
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
    raise TrainingError(f"The server stopped as it started: {last_error(log)}. Its log is {log}")


def last_error(log: Path) -> str:
    """The script's own, and not the server's wrapping of it."""
    errors = re.findall(
        r"(?m)^(?!azureml_inference|gunicorn)[\w.]*(?:Error|Exception): .+", log.read_text("utf-8", "replace")
    )
    return str(errors[-1]).rstrip(".") if errors else "it named no error"


# --- was azure/endpoint/rehearsal.py
# Start a deployment on this machine, send it good and bad requests, and judge its answers.

SAMPLE_TEXT = "Ada Lovelace lived in London."
GRACE_SECONDS = 10  # for the server's own answer to a request that took too long


class Exchange(NamedTuple):
    name: str
    status: int | None  # None if no answer came
    seconds: float
    body: str

    @property
    def message(self) -> str:
        try:
            return str(json.loads(self.body)["message"])
        except (ValueError, KeyError, TypeError):
            return self.body.strip()

    def line(self) -> str:
        cause = f": {self.message}" if self.status != http.client.OK else ""
        return f"  {self.name}: {self.status or 'no answer'} in {self.seconds:.2f} s{cause}"


@dataclass(frozen=True)
class Verdict:
    deployment: str
    answer: str | None  # to the one text, as JSON
    seconds_to_start: float
    exchanges: list[Exchange]
    log: Path
    fault: str | None

    def lines(self) -> list[str]:
        return [
            *([self.answer] if self.answer else []),
            f"{self.deployment}: {'FAILED' if self.fault else 'passed'}",
            f"  started in {self.seconds_to_start:.1f} s",
            *(exchange.line() for exchange in self.exchanges),
            f"  log: {self.log}",
        ]


def rehearse_deployment(
    path: Path, folder: Path | None = None, *, inputs: Mapping[str, Path] | None = None, text: str | None = None
) -> Verdict:
    """`inputs` may give a local folder for "model". Raises TrainingError if the server does not start."""
    if os.name != "posix":
        raise InputError("Azure's inference server runs under gunicorn, which needs POSIX. On Windows, use WSL.")
    deployment = read_deployment(path)
    if not deployment.code:
        raise InputError(f"{path} has no scoring script to rehearse. Try its model with `mlflow models serve`.")
    model, limits = _model(deployment, inputs or {}), _limits(deployment)
    text = SAMPLE_TEXT[: limits.max_characters] if text is None else text
    if len(text) > limits.max_characters:
        raise InputError(f"--text has {len(text):,} characters, and the limit is {limits.max_characters:,}. Cut it.")
    require_extra("azureml_inference_server_http", "azure,endpoint", "Rehearsing an endpoint")
    folder = create_rehearsal_folder(folder or unused_folder(path.parent))
    log.info(f"Starting {deployment.name} under Azure's inference server, on loopback.")
    started = time.monotonic()
    with serving(deployment, model, folder) as server:
        seconds, timeout = time.monotonic() - started, deployment.request_timeout_ms / 1000
        first = _exchange(server, "one text", {TEXT: text}, timeout)
        bad = [_exchange(server, name, body, timeout) for name, body in _bad_requests(limits).items()]
        log.info(f"Timing the largest request that is allowed, for up to {timeout:g} s.")
        largest = _exchange(server, "the largest allowed", {TEXT: _largest(limits)}, timeout)
    fault = None
    # How long the largest takes depends on the machine, and this is not Azure's.
    if is_slow := largest.seconds >= timeout:
        log.warning(
            f"Here the largest request outlasts the time-out of {timeout:g} s. Unless the instance is faster, "
            "lower --max_characters and --max_texts, or raise --request_timeout_ms."
        )
    if wrong := [good for good in ([first] if is_slow else [first, largest]) if good.status != http.client.OK]:
        cause = last_error(server.log) if wrong[0].status == http.client.INTERNAL_SERVER_ERROR else wrong[0].message
        fault = f"A good request ({wrong[0].name}) failed: {cause.rstrip('.')}. The server's log is {server.log}"
    elif wrong := [exchange for exchange in bad if not 400 <= (exchange.status or 0) < 500]:
        fault = f"A bad request ({wrong[0].name}) got no 4xx. Have the scoring script answer it with 400."
    answer = _readable(first.body) if first.status == http.client.OK else None
    return Verdict(deployment.name, answer, seconds, [first, *bad, largest], server.log, fault)


def _model(deployment: Deployment, inputs: Mapping[str, Path]) -> Path:
    if unknown := [name for name in inputs if name != "model"]:
        raise InputError(f"A deployment has no input {unknown[0]}. Pass --input model=PATH.")
    model = inputs.get("model", deployment.model)
    if isinstance(model, str):
        raise InputError(f"The model {model} is stored on Azure. Pass a local stand-in with --input model=PATH.")
    if not model.exists():
        raise InputError(f"--input model={model} does not exist. Check the path.")
    return model


def _limits(deployment: Deployment) -> Limits:
    try:
        limits = Limits.from_variables(deployment.variables)
        if min(limits) > 0:
            return limits
    except ValueError:
        pass
    raise InputError(f"{' and '.join(Limits().as_variables())} take whole numbers from 1. Correct the deployment.")


def _bad_requests(limits: Limits) -> dict[str, Any]:
    return {
        "malformed": b'{"text": "Ada',
        "empty": b"",
        "too many texts": {TEXT: [""] * (limits.max_texts + 1)},
        "too long": {TEXT: "a" * (limits.max_characters + 1)},
    }


def _largest(limits: Limits) -> list[str]:
    length = limits.max_characters // limits.max_texts
    return [(f"{SAMPLE_TEXT} " * (length // len(SAMPLE_TEXT) + 1))[:length]] * limits.max_texts


def _exchange(server: Server, name: str, body: Any, timeout: float) -> Exchange:
    started = time.monotonic()
    try:
        status, answer = server.send(
            body if isinstance(body, bytes) else json.dumps(body).encode(), timeout + GRACE_SECONDS
        )
    except (OSError, http.client.HTTPException) as error:
        return Exchange(name, None, time.monotonic() - started, str(error))
    return Exchange(name, status, time.monotonic() - started, answer.decode(errors="replace"))


def _readable(body: str) -> str:
    """As `predict` prints it: the server escapes all that is not ASCII."""
    try:
        return json_line(json.loads(body)).encode(errors="backslashreplace").decode()
    except ValueError:
        return body
