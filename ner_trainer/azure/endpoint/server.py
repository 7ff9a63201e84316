"""A deployment under Microsoft's inference server, on this machine and on loopback alone."""

import http.client
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ner_trainer.azure.endpoint.definition import REGISTERED
from ner_trainer.azure.endpoint.deployment_file import Deployment
from ner_trainer.azure.rehearsal.attempt import POLL_SECONDS, WARDEN
from ner_trainer.azure.rehearsal.variables import INHERITED, local_gpus
from ner_trainer.azure.snapshot import copy_clean
from ner_trainer.engine.distributed.launch import LOOPBACK, REQUIRE_GPU
from ner_trainer.errors import TrainingError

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
            [sys.executable, WARDEN, shlex.join([sys.executable, "-m", "gunicorn", *options, APP])],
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
