"""Submit a job through azure-ai-ml, follow it, and fetch its model."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient, load_job
from azure.ai.ml.entities import Job
from azure.ai.ml.exceptions import JobException, MlException
from azure.core.exceptions import (
    AzureError,
    ClientAuthenticationError,
    HttpResponseError,
    ResourceNotFoundError,
    ServiceRequestError,
)
from azure.identity import DefaultAzureCredential

from ner_trainer.azure.definition import MODEL_OUTPUT, VM_SIZE_TAG
from ner_trainer.config import PathLike
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError, TrainingError, first_line

FINAL_STATUSES = ("Completed", "Failed", "Canceled", "NotResponding", "Paused")
POLL_SECONDS = 10
QUOTA_ADVICE = (
    "Request more under Quota in the Azure ML studio, or choose fewer nodes or another VM size. "
    "Spot nodes (--spot) have a quota of their own."
)


def connect(subscription_id: str | None, resource_group: str | None, workspace_name: str | None) -> MLClient:
    """The workspace that all three name, or with none of them the one in the nearest config.json."""
    names = (subscription_id, resource_group, workspace_name)
    fix = "Pass --subscription_id, --resource_group and --workspace_name"
    if all(names):
        return MLClient(DefaultAzureCredential(), *names, enable_telemetry=False)
    if any(names):
        raise InputError(f"The workspace is only partly named. {fix}, or none of them to use config.json.")
    try:
        return MLClient.from_config(DefaultAzureCredential(), enable_telemetry=False)
    except (MlException, ValueError):
        raise InputError(
            f"No config.json in this folder or above it names a workspace. {fix}, or download it from the studio."
        ) from None


def submit(client: MLClient, job_file: PathLike, *, wait: bool = True, download: PathLike | None = None) -> str:
    """Returns the job's name. With `wait` it streams the log, and raises unless the job completes."""
    job = _load(Path(job_file))
    if download is not None:
        _check_download(job, Path(download), wait)
    with _explaining_errors(client):
        client.workspaces.get(client.workspace_name)  # first, or a wrong name would read as a missing cluster
        _check_cluster(client, job)
        created = client.jobs.create_or_update(job)
    name = str(created.name)
    print(f"Submitted {name}: {created.studio_url}", flush=True)
    if wait:
        _follow(client, name)
    if download is not None:
        _download_model(client, name, Path(download))
    return name


def _load(job_file: Path) -> Job:
    if not job_file.is_file():
        raise InputError(f"There is no file {job_file}. Pass the path of a job.yml.")
    try:
        return load_job(job_file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"{job_file} is not a valid job: {_one_line(error)}") from None


def _check_download(job: Job, folder: Path, wait: bool) -> None:
    if not wait:
        raise InputError("--download needs the job to finish. Drop it, or drop --no_wait.")
    if MODEL_OUTPUT not in getattr(job, "outputs", {}):
        raise InputError(f"--download fetches the output named {MODEL_OUTPUT}, which this job lacks. Drop it.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Pass another --download.")


def _check_cluster(client: MLClient, job: Any) -> None:
    """The SDK never looks the cluster up, and one of another size would fail only once its nodes are paid for."""
    name = job.compute or getattr(getattr(job, "settings", None), "default_compute", None)
    name = str(name or "serverless").removeprefix("azureml:")
    if name == "serverless" or "/" in name:  # a resource ID may lie outside this workspace
        return
    try:
        cluster = client.compute.get(name)
    except ResourceNotFoundError:
        others = ", ".join(sorted(str(other.name) for other in client.compute.list())) or "none"
        raise InputError(
            f"The workspace {client.workspace_name} has no cluster {name} (it has: {others}). Create it, or write the "
            "job again with another --compute, or with none for serverless."
        ) from None
    size, planned = getattr(cluster, "size", None), job.tags.get(VM_SIZE_TAG)
    if size and planned and size.lower() != planned.lower():
        raise InputError(f"The job is for {planned}, but {name} has {size} nodes. Write it again with that --vm_size.")
    steps = job.jobs.values() if job.type == "pipeline" else [job]
    nodes = max(getattr(getattr(step, "resources", None), "instance_count", None) or 1 for step in steps)
    if nodes > (most := getattr(cluster, "max_instances", None) or nodes):
        raise InputError(
            f"The job needs {counted(nodes, 'node')}, but {name} grows to {most} at most. "
            "Raise its max_instances, or lower --instance_count."
        )


@contextmanager
def _explaining_errors(client: MLClient) -> Iterator[None]:
    workspace = f"the workspace {client.workspace_name} in the resource group {client.resource_group_name}"
    try:
        yield
    except ClientAuthenticationError as error:
        raise InputError(
            f"Cannot log in to Azure ({first_line(error).rstrip('.')}). Run `az login`, or set AZURE_TENANT_ID, "
            "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
        ) from error
    except ServiceRequestError as error:
        raise TrainingError(f"Cannot reach Azure ({first_line(error)}). Check the network and the proxy.") from error
    except (HttpResponseError, MlException) as error:
        status, said = getattr(error, "status_code", None) or 400, _one_line(getattr(error, "message", error))
        if "quota" in said.lower():
            raise InputError(f"The subscription lacks the quota: {said} {QUOTA_ADVICE}") from error
        if status >= 500:
            raise TrainingError(f"Azure failed: {said} Look for the job in the studio, then try again.") from error
        fixes = {
            403: f"Ask for the AzureML Data Scientist role on {workspace}.",
            404: f"Check that {workspace} has it.",
        }
        raise InputError(f"Azure refused the job: {said} {fixes.get(status, 'Fix it, and submit again.')}") from error


def _follow(client: MLClient, name: str) -> None:
    still_running = f"The job goes on. Follow it with `az ml job stream -n {name}`, or end it with `az ml job cancel`."
    try:
        said = _stream(client, name)
        while (status := _status(client, name)) not in FINAL_STATUSES:  # the stream may end before the job
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        log.warning(still_running)
        raise
    except AzureError as error:
        raise TrainingError(f"Lost touch with Azure ({first_line(error)}). {still_running}") from error
    if status != "Completed":
        advice = QUOTA_ADVICE if "quota" in said.lower() else "Its logs are under Outputs + logs in the studio."
        raise TrainingError(" ".join(filter(None, (f"The job {name} ended as {status}.", said, advice))))


def _status(client: MLClient, name: str) -> str:
    status = client.jobs.get(name).status
    return str(getattr(status, "value", status))  # an enum, for the statuses that the SDK knows


def _stream(client: MLClient, name: str) -> str:
    """Returns what Azure said of a failure."""
    try:
        client.jobs.stream(name)
    except JobException as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        return _one_line(error.message).removeprefix("Exception : ")
    except AzureError as error:  # logs are read from the storage account, which may be closed to this machine
        log.warning(f"The log cannot be streamed ({first_line(error)}). Waiting for the job to end.")
    return ""


def _download_model(client: MLClient, name: str, folder: Path) -> None:
    later = f"The job completed: fetch its model with `az ml job download -n {name} --output-name {MODEL_OUTPUT}`."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            client.jobs.download(name, download_path=scratch, output_name=MODEL_OUTPUT)
            for path in list(Path(scratch).glob(f"named-outputs/{MODEL_OUTPUT}/*")):
                path.replace(folder / path.name)
    except (AzureError, OSError) as error:
        raise TrainingError(f"The download failed ({first_line(error)}). {later}") from error
    if not any(folder.iterdir()):  # the SDK passes over a missing output in silence
        raise TrainingError(f"The job {name} completed, but its output {MODEL_OUTPUT} is empty. Read its log.")
    log.info(f"The job's output is in {folder}")


def _one_line(message: object) -> str:
    return " ".join(str(message).split())
