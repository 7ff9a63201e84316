"""Follow a job on Azure: show its log, wait out outages, explain refusals, and fetch or register its model.

The SDK's own `jobs.stream` crashes unless the workspace's storage has a key, and `jobs.download` on any model. So this
sends the requests behind them through the SDK's private clients, which is why setup.cfg caps its version.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from azure.ai.ml import MLClient
from azure.ai.ml._artifacts._artifact_utilities import download_artifact_from_aml_uri
from azure.ai.ml.entities import Model
from azure.ai.ml.exceptions import MlException
from azure.core.exceptions import (
    AzureError,
    ClientAuthenticationError,
    HttpResponseError,
    IncompleteReadError,
    ResourceNotFoundError,
    ServiceRequestError,
    ServiceResponseError,
)

from ner_trainer.azure.job_yaml import (
    COMPARISON_OUTPUT,
    GATE_STEP,
    MLFLOW_OUTPUT,
    MODEL_OUTPUT,
    REGISTER_TAG,
    REJECTED,
    RUN_OUTPUT,
    TRAINING_STEP,
    VM_SIZE_TAG,
    describe_rejection,
)
from ner_trainer.config import PathLike
from ner_trainer.console import log
from ner_trainer.errors import GateFailed, InputError, NerTrainerError, TrainingError, first_line
from ner_trainer.manifest import RUN_RECORD
from ner_trainer.storage import keep_to_owner, remove_abandoned_scratch, scratch_folder, uninterruptible

T = TypeVar("T")

MAX_OUTAGE_SECONDS = 15 * 60  # the SDK's own retries end after five seconds, and a long job makes many requests
RETRY_SECONDS = 10
TIMED_OUT, THROTTLED = 408, 429
FINAL_STATUSES = ("Completed", "Failed", "Canceled", "NotResponding", "Paused")
POLL_SECONDS = 10
# The image's build, the first process, and a pipeline's or a sweep's own account of its children.
SHOWN_LOG = re.compile(
    r"azureml-logs/(?:20_image_build_log|70_driver_log(?:_0)?|hyperdrive)\.txt"
    r"|user_logs/std_log\D*0*\.txt|logs/azureml/executionlogs\.txt"
)
REJECTED_IN_ERROR = re.compile(rf"exit\w* (?:with )?(?:status )?code:? {REJECTED}\b")
BEST_TRIAL = "best_child_run_id"

QUOTA_ADVICE = "Request more under Quota in the Azure ML studio, or choose fewer nodes or another VM size."
JOB_QUOTA_ADVICE = f"{QUOTA_ADVICE} Spot nodes (--spot) have a quota of their own."
# By the code of a 403 from the storage account, where a role on the workspace counts for nothing.
STORAGE_ADVICE = {
    "AuthorizationPermissionMismatch": "Ask for the Storage Blob Data {role} role on the workspace's storage account.",
    "AuthorizationFailure": (
        "The storage account's firewall keeps this machine out. Work from inside its network, or have it let you in."
    ),
    "KeyBasedAuthenticationNotPermitted": (
        "The storage account takes no shared keys. Make the workspace's datastores identity-based."
    ),
    "AuthenticationFailed": "The datastore's key or token is stale. Renew it, or run `az ml workspace sync-keys`.",
}


def follow_job(client: MLClient, name: str, download: PathLike | None) -> None:
    """Show a job's log until it ends, register a sweep's winner, and download the model if that is asked for.

    A model that the job's gate has rejected is downloaded too, for its report, before the verdict is raised.
    """
    job, rejection = _wait_for_job(client, name)
    if rejection:
        if download is not None:
            try:
                _download_model(client, job, Path(download))
            except TrainingError as error:  # the verdict decides the exit status
                log.warning(str(error))
        raise GateFailed(rejection)
    if job.type == "sweep":
        print(f"Best trial: {job.properties.get(BEST_TRIAL) or 'Azure names none'}", flush=True)
    try:
        if registers_its_winner(job):
            _register_winner(client, job)
    finally:
        if download is not None:
            _download_model(client, job, Path(download))


def registers_its_winner(job: Any) -> bool:
    """Tell whether a job is a sweep that `azure job --register` wrote."""
    return job.type == "sweep" and all(tag in job.tags for tag in (REGISTER_TAG, VM_SIZE_TAG))


def check_download(job: Any, download: PathLike | None) -> None:
    """Refuse a --download for a job without a model, or into a folder that is not empty."""
    if download is None:
        return
    if MODEL_OUTPUT not in (getattr(job, "outputs", None) or {}):
        raise InputError(f"--download fetches the output named {MODEL_OUTPUT}, which this job lacks. Drop it.")
    remove_abandoned_scratch(Path(download))  # of a download that was killed
    if (folder := Path(download)).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Pass another --download.")


def _wait_for_job(client: MLClient, name: str) -> tuple[Any, str | None]:
    """Show a job's log until it ends. Return the job, with the verdict if its gate failed. Raise any other failure."""
    hint = f"The job goes on. Follow it with `ner-trainer azure follow {name}`, or end it with `az ml job cancel`."
    follower = _LogFollower(client)
    try:
        while True:
            job = retrying(lambda: client.jobs.get(name))
            follower.poll(job)  # after the status, so that the log of a job that has ended is whole
            if (status := _status(job)) in FINAL_STATUSES:
                break
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        log.warning(hint)
        raise
    except AzureError as error:
        raise TrainingError(f"Lost touch with Azure ({first_line(error)}). {hint}") from error
    if status == "Failed" and (rejection := _find_rejection(client, job, follower.errors)):
        return job, rejection
    if status != "Completed":
        message = " ".join(dict.fromkeys(follower.errors.values()))
        advice = JOB_QUOTA_ADVICE if "quota" in message.lower() else "Its logs are under Outputs + logs in the studio."
        raise TrainingError(" ".join(filter(None, (f"The job {name} ended as {status}.", message, advice))))
    return job, None


def _find_rejection(client: MLClient, job: Any, errors: Mapping[str, str]) -> str | None:
    """Return the verdict of a failed pipeline's gate, or None if it failed otherwise. `errors` are by run."""
    if job.type != "pipeline" or COMPARISON_OUTPUT not in job.outputs:
        return None
    gate = None
    try:
        if not (gate := retrying(lambda: _find_step(client, job.name, GATE_STEP))):
            return None
        with scratch_folder() as folder:
            address = retrying(lambda: _locate_output(client, job, job.name, COMPARISON_OUTPUT, GATE_STEP))
            retrying(partial(_download_folder, client, address, folder))
            if rejection := describe_rejection([folder]):
                return rejection
    except Exception as error:  # the SDK's errors share no other base
        log.warning(f"The comparison cannot be read. {_storage_advice(error, 'Reader') or first_line(error)}")
    if gate and REJECTED_IN_ERROR.search(errors.get(gate, "")):
        return f"The new model did not pass the gate, so nothing is registered. See the output {COMPARISON_OUTPUT}."
    return None


def _find_step(client: MLClient, pipeline: str, title: str) -> str | None:
    """Return the name under which a pipeline has run one of its steps, if it has."""
    steps = client.jobs.list(parent_job_name=pipeline)
    return next((str(step.name) for step in steps if step and step.display_name == title), None)


def _status(job: Any) -> str:
    """Return a job's status as text. The SDK gives an enum for the statuses that it knows."""
    return str(getattr(job.status, "value", job.status))


def _is_trial(name: str, sweep: str, logs: Iterable[str]) -> bool:
    """Tell a sweep's trial from the child that prepares its image: by its name, or else by its having a user's log."""
    if name.startswith(f"{sweep}_"):
        return name.removeprefix(f"{sweep}_").isdigit()
    return any(file.startswith("user_logs/") for file in logs)


class _LogFollower:
    """Prints the logs of a job and of its children as they grow. Trouble with a log is only a warning."""

    def __init__(self, client: MLClient) -> None:
        self.client = client
        self.statuses: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        self.shown: dict[tuple[str, str], str] = {}  # the text so far, by job and file
        self.heading: tuple[str, str] | None = None  # the log that was printed last
        self.fully_shown: set[str] = set()
        self.trials: list[str] = []  # they run side by side, so only the first one's log is shown
        self.has_warned = False

    def poll(self, job: Any) -> None:
        """Show what is new in the logs and the statuses of the job and its children."""
        runs = [job]
        try:
            if job.type in ("pipeline", "sweep"):  # newest first
                runs += reversed([child for child in self.client.jobs.list(parent_job_name=job.name) if child])
        except Exception as error:
            self._warn_once(error)
        for run in (*runs[1:], job):
            title = str(job.name if run is job else run.display_name or run.name)
            try:
                self._show_run(run, title, sweep=job.name if job.type == "sweep" and run is not job else None)
            except Exception as error:
                self._warn_once(error)
            if self.statuses.get(run.name) != (status := _status(run)):
                self.statuses[run.name] = status
                log.info(f"{title}: {status}")

    def _show_run(self, run: Any, title: str, sweep: str | None) -> None:
        """Show what is new in a run's logs, and note its error. `sweep` names its parent, if that is a sweep."""
        has_ended = _status(run) in FINAL_STATUSES
        if run.name in self.fully_shown or (run.name in self.trials[1:] and _status(run) != "Failed"):
            return
        details = self.client.jobs._runs_operations.get_run_details(run.name)
        logs = dict(details.log_files or {})  # a signed address for each file's name
        if sweep and run.name not in self.trials and _is_trial(run.name, sweep, logs):
            self.trials.append(run.name)
        is_quiet = run.name in self.trials[1:]
        if details.error and details.error.error and details.error.error.message:
            self.errors[run.name] = one_line(details.error.error.message)
        for file in [] if is_quiet else sorted(filter(SHOWN_LOG.fullmatch, logs)):
            text = _read_log(self.client, logs[file])
            self._print_new_text((run.name, file), title, text if has_ended else text[: text.rfind("\n") + 1])
        if has_ended:
            self.fully_shown.add(run.name)

    def _print_new_text(self, key: tuple[str, str], title: str, text: str) -> None:
        """Print the part of a log that has not been shown, under a heading if another log was printed last."""
        before = self.shown.get(key, "")
        if new := text.removeprefix(before):  # a job that was pre-empted writes its log anew
            if self.heading != key:
                print(f"--- {title}: {key[1]}")
            print(new.removesuffix("\n"), flush=True)
            self.shown[key], self.heading = text, key

    def _warn_once(self, error: Exception) -> None:
        """Warn that a log cannot be read, the first time that this happens."""
        if isinstance(error, BrokenPipeError):
            raise error
        if not self.has_warned:
            cause = re.sub(r"\?\S+", "", first_line(error)).rstrip(".")  # less the signature of a log's address
            advice = _storage_advice(error, "Reader") or "It is under Outputs + logs in the studio."
            log.warning(f"The log cannot be read ({cause}). {advice} Still waiting for the job to end.")
        self.has_warned = True


def _best_trial(sweep: Any) -> str:
    """Return the name of a completed sweep's best trial, or raise if Azure names none."""
    if not (name := sweep.properties.get(BEST_TRIAL)):
        raise TrainingError(
            f"The sweep {sweep.name} completed, but Azure names no best trial, so none has logged "
            f"{sweep.objective.primary_metric}. Read a trial's log in the studio."
        )
    return str(name)


def _register_winner(client: MLClient, sweep: Any) -> None:
    """Register the model of a sweep's best trial, unless that has been done."""
    name, _, version = sweep.tags[REGISTER_TAG].partition(":")
    output, kind = (MLFLOW_OUTPUT, "mlflow_model") if MLFLOW_OUTPUT in sweep.outputs else (MODEL_OUTPUT, "custom_model")
    trial = _best_trial(sweep)
    path = f"azureml://jobs/{trial}/outputs/{output}"
    try:
        winner = Model(name=name, version=version or None, type=kind, path=path, tags={"trial": trial})
        model = retrying(lambda: _find_registered_trial(client, name, trial) or client.models.create_or_update(winner))
    except Exception as error:  # the SDK's errors share no other base
        named = f"--name {name} --version {version}" if version else f"--name {name}"
        raise TrainingError(
            f"The winner could not be registered ({first_line(error).rstrip('.')}). "
            f"Run: az ml model create {named} --type {kind} --path {path}"
        ) from error
    log.info(f"It is registered as azureml:{model.name}:{model.version}")


def _find_registered_trial(client: MLClient, name: str, trial: str) -> Model | None:
    """Return the model that was registered from this trial, if any: a sweep may be followed more than once."""
    try:
        return next((model for model in client.models.list(name) if (model.tags or {}).get("trial") == trial), None)
    except ResourceNotFoundError:
        return None


def _download_model(client: MLClient, job: Any, folder: Path) -> None:
    """Fetch the run's folder with its model. A job of an earlier release, or of the user's own, has that in `model`."""
    name = _best_trial(job) if job.type == "sweep" else str(job.name)
    output = RUN_OUTPUT if RUN_OUTPUT in job.outputs and VM_SIZE_TAG in job.tags else MODEL_OUTPUT
    address = f"azureml://jobs/{name}/outputs/{output}"
    try:
        address = retrying(lambda: _locate_output(client, job, name, output))
        folder.mkdir(parents=True, exist_ok=True)
        # Where a sweep's trials might share a path, each has written to a folder of its own in it.
        for place in [f"{address.rstrip('/')}/{name}", address] if job.type == "sweep" else [address]:
            if retrying(partial(_download_folder, client, place, folder)):
                break
    except Exception as error:  # whatever it is, the model has been paid for
        advice = _storage_advice(error, "Reader")
        raise TrainingError(
            f"The job has ended, but the download failed{'. ' + advice if advice else f' ({first_line(error)}).'} "
            f"The model is safe at {address}, and under the job's outputs in the studio. "
            f"To try again: ner-trainer azure follow {job.name} --download DIR"
        ) from error
    if not any(folder.iterdir()):
        raise TrainingError(f"The job {name} completed, but its output {output} is empty: {address}. Read its log.")
    log.info(f"The job's output is in {folder}")


def _download_folder(client: MLClient, address: str, folder: Path) -> bool:
    """Download a folder, and return whether it had anything. Other users can read only the model and its scores."""
    with scratch_folder(folder) as scratch:
        # With the slash, since storage matches by prefix: model would bring model_2 too.
        download_artifact_from_aml_uri(address.rstrip("/") + "/", str(scratch), client.datastores)
        fetched = list(scratch.iterdir())
        with uninterruptible():
            for path in fetched:
                if path.name not in ("model", "metrics.json", RUN_RECORD):
                    for private in (path, *path.rglob("*")):
                        keep_to_owner(private)
                path.replace(folder / path.name)
    return bool(fetched)


def _locate_output(client: MLClient, job: Any, name: str, output: str, step: str = TRAINING_STEP) -> str:
    """Find an output where run history says that it is, and else where it is usually put."""
    with suppress(HttpResponseError):
        if listed := _listed_output_address(client, name, output):
            return listed
    if job.type == "pipeline":  # its outputs lie under the steps that wrote them
        name = _find_step(client, name, step) or name
    store = client.datastores.get_default().name
    usual = f"azureml://datastores/{store}/paths/azureml/{name}/{output}"
    stated = str(getattr(job.outputs.get(output), "path", None) or usual)
    return stated.replace("${{name}}", name).replace("${{default_datastore}}", str(store))


def _read_log(client: MLClient, address: str) -> str:
    """Download a log from its signed address."""
    response = client.jobs._requests_pipeline.get(address, connection_timeout=10, read_timeout=120)
    if response.status_code == 404:  # listed, and not yet written
        return ""
    response.raise_for_status()
    return bytes(response.content).decode(errors="replace")


def _listed_output_address(client: MLClient, job: str, output: str) -> str | None:
    """Return an output's address in a datastore, by resolving the asset that run history lists for it, if any."""
    asset = (client.jobs._runs_operations.get_run_data(job).run_metadata.outputs or {}).get(output)  # type: ignore[union-attr]
    if asset is None:
        return None
    is_model = str(asset.type).endswith("Model")
    service: Any = client.jobs._model_dataplane_operations if is_model else client.jobs._dataset_dataplane_operations
    resolved = service._operation.batch_get_resolved_uris(
        *(client.subscription_id, client.resource_group_name, client.workspace_name),
        body={"values": [asset.asset_id]},
        cls=lambda answer, *_: json.loads(answer.http_response.text()),
    )
    return str(resolved["values"][asset.asset_id]["path" if is_model else "uri"])


def is_transient(error: BaseException) -> bool:
    """Tell whether the same request may work later. A login that has worked fails when its token cannot be renewed."""
    kinds = (ServiceRequestError, ServiceResponseError, IncompleteReadError, ClientAuthenticationError)
    for cause in _cause_chain(error):
        if status := _http_status(cause):  # Azure has answered
            return status in (TIMED_OUT, THROTTLED) or status >= 500 or isinstance(cause, IncompleteReadError)
        if isinstance(cause, kinds):
            return True
    return False


def is_throttling(error: BaseException) -> bool:
    """Tell whether Azure refused a request with status 429."""
    return any(_http_status(cause) == THROTTLED for cause in _cause_chain(error))


def retrying(request: Callable[[], T], should_retry: Callable[[BaseException], bool] = is_transient) -> T:
    """Repeat a request until Azure answers it, with one warning, for up to MAX_OUTAGE_SECONDS."""
    deadline = None
    while True:
        try:
            answer = request()
        except Exception as error:  # the SDK wraps some errors in a bare Exception
            if not should_retry(error) or (deadline is not None and time.monotonic() > deadline):
                raise
            if deadline is None:
                deadline = time.monotonic() + MAX_OUTAGE_SECONDS
                cause = first_line(error).partition("?")[0].rstrip(".")  # less the signature of an address
                log.warning(f"Azure does not answer ({cause}). Trying again for {MAX_OUTAGE_SECONDS // 60} minutes.")
            time.sleep(RETRY_SECONDS)
        else:
            if deadline is not None:
                log.info("Azure answers again.")
            return answer


def _cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and all that caused it. The SDK wraps other errors in its own."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _http_status(error: BaseException) -> int | None:
    return getattr(error, "status_code", None)


def one_line(message: object) -> str:
    """Return a message of the SDK's on one line, without its colours and its advertisement."""
    text = re.sub(r"\x1b\[\d+m", "", str(message)).partition("Resolutions:")[0].partition("Additional Resources:")[0]
    return " ".join(text.split())


def _storage_advice(error: BaseException, role: str) -> str:
    """Return the fix for a refusal by the storage account, or "" for any other error."""
    for cause in _cause_chain(error):
        headers = getattr(getattr(cause, "response", None), "headers", {})
        if advice := STORAGE_ADVICE.get(headers.get("x-ms-error-code", "")):
            return advice.format(role=role)
    return ""


@contextmanager
def explaining_errors(client: MLClient, what: str, quota_advice: str = QUOTA_ADVICE) -> Iterator[None]:
    """Turn the SDK's errors in the block into ours, each with its fix. `what` names the thing being sent."""
    try:
        yield
    except NerTrainerError:
        raise
    except Exception as error:  # the SDK raises a bare Exception for some refusals
        if explained := _explain_error(error, client, what, quota_advice):
            raise explained from error
        raise


def _explain_error(error: Exception, client: MLClient, what: str, quota_advice: str) -> NerTrainerError | None:
    """Return our error, with the fix, for one of the SDK's, or None for an error of another kind."""
    workspace = f"the workspace {client.workspace_name} in the resource group {client.resource_group_name}"
    if advice := _storage_advice(error, "Contributor"):
        return InputError(f"The storage account refused the upload. {advice}")
    if isinstance(error, ClientAuthenticationError):
        return InputError(
            f"Cannot log in to Azure ({first_line(error).rstrip('.')}). Run `az login`, or set AZURE_TENANT_ID, "
            "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
        )
    if isinstance(error, ServiceRequestError | ServiceResponseError):
        return TrainingError(f"Cannot reach Azure ({first_line(error)}). Check the network and the proxy.")
    if not isinstance(error, HttpResponseError | MlException):
        return None
    status, message = _http_status(error) or 400, one_line(getattr(error, "message", error))
    if "quota" in message.lower() and status != THROTTLED:
        return InputError(f"The subscription lacks the quota: {message} {quota_advice}")
    if status in (TIMED_OUT, THROTTLED):
        return TrainingError(f"Azure is too busy to take {what}: {message} Nothing needs fixing. Try again later.")
    if status >= 500:
        return TrainingError(f"Azure failed: {message} Look for {what} in the studio, then try again.")
    fixes = {403: f"Ask for the AzureML Data Scientist role on {workspace}.", 404: f"Check that {workspace} has it."}
    return InputError(f"Azure refused {what}: {message} {fixes.get(status, 'Fix it, and submit again.')}")
