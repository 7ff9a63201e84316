"""Start a deployment on this machine, send it good and bad requests, and judge its answers."""

import http.client
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ner_trainer.azure.endpoint.deployment_file import Deployment, read_deployment
from ner_trainer.azure.endpoint.server import Server, last_error, serving
from ner_trainer.azure.rehearsal.folder import claim, unused_folder
from ner_trainer.console import log
from ner_trainer.errors import InputError, require_extra
from ner_trainer.serving.request import TEXT, Limits
from ner_trainer.storage import json_line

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
    folder = claim(folder or unused_folder(path.parent))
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
