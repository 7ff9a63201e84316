"""MERGED."""

import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from azure.ai.ml import MLClient, load_job, load_online_deployment, load_online_endpoint
from azure.ai.ml.entities import Job
from azure.ai.ml.exceptions import MlException
from azure.core.exceptions import AzureError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential

from ner_trainer.azure.endpoint import ENDPOINT_FILE, is_deployment, read_deployment
from ner_trainer.azure.follow import (
    BEST_TRIAL,
    POLL_SECONDS,
    download_model,
    explaining_errors,
    is_throttling,
    is_transient,
    one_line,
    register_winner,
    retrying,
    wait_for,
)
from ner_trainer.azure.job_yaml import MLFLOW_OUTPUT, MODEL_OUTPUT, REGISTER_TAG, RUN_OUTPUT, VM_SIZE_TAG
from ner_trainer.config import PathLike
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError, NerTrainerError, TrainingError
from ner_trainer.scratch import remove_abandoned_scratch

# --- was azure/service/checks.py
# What the SDK sends unchecked, and Azure would find wrong only after the upload, or once the nodes are paid for.

NAMED_ASSET = re.compile(r"azureml:([\w.-]+)([:@])([\w.-]+)")
ENDINGS = {"uri_file": "", "uri_folder": "/", "mltable": "/MLTable"}  # how `azure job` is told an asset's type


def check_workspace(client: MLClient) -> None:
    """Ask for the workspace first, or a wrong name would read as a missing cluster or endpoint.

    No outage is waited out yet: a first request that fails is more likely a wrong proxy or login.
    """
    retrying(lambda: client.workspaces.get(client.workspace_name), is_throttling)


def check_cluster(client: MLClient, job: Any) -> None:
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
    steps = job.jobs.values() if job.type == "pipeline" else [job.trial if job.type == "sweep" else job]
    nodes = max(getattr(getattr(step, "resources", None), "instance_count", None) or 1 for step in steps)
    if nodes > (most := getattr(cluster, "max_instances", None) or nodes):
        raise InputError(
            f"The job needs {counted(nodes, 'node')}, but {name} grows to {most} at most. "
            "Raise its max_instances, or lower --instance_count."
        )


def check_assets(client: MLClient, job_file: Path) -> None:
    """Of a job that `azure job` wrote. From the file, since a loaded pipeline hides its inputs' types."""
    job = yaml.safe_load(job_file.read_bytes())
    if VM_SIZE_TAG not in (tags := job.get("tags") or {}):
        return
    for option, port in (job.get("inputs") or {}).items():
        if isinstance(port, dict) and port.get("type") in ENDINGS:
            _check_type(client, option, port["type"], str(port.get("path")))
    name, _, version = str(tags.get(REGISTER_TAG, "")).partition(":")
    outputs = [port for port in (job.get("outputs") or {}).values() if str((port or {}).get("type")).endswith("_model")]
    for model in [{"name": name, "version": version}, *outputs]:
        if model.get("version"):
            _check_version_is_free(client, model["name"], str(model["version"]))


def _check_type(client: MLClient, option: str, expected: str, address: str) -> None:
    if named := NAMED_ASSET.fullmatch(address):
        name, mark, version = named.groups()
        asset = client.data.get(name, version) if mark == ":" else client.data.get(name, label=version)
        if asset.type != expected and asset.type in ENDINGS:
            raise InputError(
                f"{address} is of type {asset.type}, and the job takes it for {expected}. "
                f"Write the job again with --{option} {address}{ENDINGS[asset.type]}"
            )


def _check_version_is_free(client: MLClient, name: str, version: str) -> None:
    try:
        client.models.get(name, version)
    except ResourceNotFoundError:
        return
    raise InputError(
        f"The workspace has a model {name}:{version} already. Write the job again with another version, or with "
        f"--register {name} for the next one."
    )


# --- was azure/service/deploying.py
# Create a managed online endpoint and its deployment.

LOG_LINES = 30


def deploy(client: MLClient, deployment_file: Path, *, wait: bool) -> str:
    """Returns the endpoint's name. One that exists keeps its settings, and its other deployments their traffic."""
    if not wait:
        raise InputError("A deployment gets its traffic only once it is up, so it must be waited for. Drop --no_wait.")
    read_deployment(deployment_file)  # for what the SDK's loader lets through
    deployment = _load(load_online_deployment, deployment_file)
    name = deployment.endpoint_name = str(deployment.endpoint_name).lower()  # as the SDK has the endpoint's own
    with explaining_errors(client, "the endpoint"):
        check_workspace(client)
        retrying(lambda: _create_endpoint(client, name, deployment_file.with_name(ENDPOINT_FILE)))
    remove = f"The endpoint's instances are billed until you run `az ml online-endpoint delete --name {name}`."
    retry = (
        "Azure cannot update a deployment that never came up, so before you submit again, run "
        f"`az ml online-deployment delete --endpoint-name {name} --name {deployment.name}` if this one is new."
    )
    log.info(f"Creating the deployment {deployment.name}. Azure builds an image first, which takes many minutes.")
    try:
        with explaining_errors(client, "the deployment"):
            _create_deployment(client, deployment)
            endpoint = retrying(lambda: _route_traffic(client, name, deployment.name))
    except KeyboardInterrupt:
        log.warning(f"Azure goes on with the deployment. Submit it again to give it its traffic. {remove}")
        raise
    except NerTrainerError as error:
        _show_log(client, name, deployment.name)
        raise type(error)(f"{error} {retry} {remove}") from error
    print(f"Deployed {name}: {endpoint.scoring_uri}", flush=True)
    log.info(f"For its key, run `az ml online-endpoint get-credentials --name {name}`. {remove}")
    return name


def _load(loader: Any, file: Path) -> Any:
    try:
        return loader(file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"Cannot load {file}: {one_line(error)}") from None


def _create_endpoint(client: MLClient, name: str, file: Path) -> None:
    """Create the endpoint, unless it exists. After an outage, Azure may still be creating it."""
    with suppress(ResourceNotFoundError):
        _wait_until_settled(lambda: client.online_endpoints.get(name))
        return
    endpoint = _load(load_online_endpoint, file)
    if endpoint.name != name:
        raise InputError(f"The deployment is for the endpoint {name}, but {file} names {endpoint.name}. Change one.")
    log.info(f"Creating the endpoint {name}.")
    client.online_endpoints.begin_create_or_update(endpoint).result()


def _create_deployment(client: MLClient, deployment: Any) -> None:
    """Create the deployment and wait for it. The SDK's poller dies in an outage, while Azure goes on."""
    poller = retrying(lambda: client.online_deployments.begin_create_or_update(deployment))
    try:
        poller.result()
    except AzureError as error:
        if not is_transient(error):
            raise
        state = _wait_until_settled(lambda: client.online_deployments.get(deployment.name, deployment.endpoint_name))
        if state != "Succeeded":
            raise TrainingError(f"The deployment {deployment.name} ended as {state}.") from None


def _wait_until_settled(get: Callable[[], Any]) -> str:
    """Wait until Azure has finished with an endpoint or a deployment, and return its state."""
    while True:
        state = retrying(get).provisioning_state
        if (state := str(getattr(state, "value", state))) not in ("Creating", "Updating", "Scaling"):
            return state
        time.sleep(POLL_SECONDS)


def _route_traffic(client: MLClient, name: str, deployment: str) -> Any:
    endpoint = client.online_endpoints.get(name)
    if serving := [other for other, share in endpoint.traffic.items() if share and other != deployment]:
        log.warning(
            f"The traffic stays as it was, since {serving[0]} is serving. To switch, run "
            f'`az ml online-endpoint update --name {name} --traffic "{deployment}=100 {"=0 ".join(serving)}=0"`.'
        )
        return endpoint
    endpoint.traffic = {deployment: 100}
    return client.online_endpoints.begin_create_or_update(endpoint).result()


def _show_log(client: MLClient, endpoint: str, deployment: str) -> None:
    try:
        text = client.online_deployments.get_logs(deployment, endpoint, LOG_LINES)
    except AzureError:  # it never started
        return
    print(text, flush=True)


# --- was azure/submission.py
# Submit a job or a deployment through azure-ai-ml, follow a job, and fetch its model.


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
    """Returns the name of the job, or of a deployment's endpoint. With `wait`, it goes on as `follow` does."""
    if is_deployment(Path(job_file)):
        if download is not None:
            raise InputError(f"{job_file} is a deployment, which has nothing to download. Drop --download.")
        return deploy(client, Path(job_file), wait=wait)
    job = _load_job(Path(job_file))
    if download is not None and not wait:
        raise InputError("--download needs the job to finish. Drop it, or drop --no_wait.")
    _check_download(job, download)
    _warn_if_run_is_registered(job)
    with explaining_errors(client, "the job"):
        check_workspace(client)
        retrying(lambda: check_cluster(client, job))
        retrying(lambda: check_assets(client, Path(job_file)))
        created = _create(client, Path(job_file), job.name)
    name = str(created.name)
    print(f"Submitted {name}: {created.studio_url}", flush=True)
    if wait:
        _finish(client, name, download)
    elif _registers_its_winner(job):
        log.warning(f"The winner is registered only when you run `ner-trainer azure follow {name}`.")
    return name


def follow(client: MLClient, name: str, *, download: PathLike | None = None) -> None:
    """Stream a job's log, and raise unless it completes. It may have ended already."""
    with explaining_errors(client, "the request"):
        _check_download(retrying(lambda: client.jobs.get(name), is_throttling), download)
    _finish(client, name, download)


def _create(client: MLClient, job_file: Path, stated_name: str | None) -> Any:
    """Upload and create the job. It is named here, so that a request whose answer was lost starts no second job."""
    name, attempts = stated_name or f"ner_trainer_{secrets.token_hex(6)}", count()

    def attempt() -> Any:
        if next(attempts) and not stated_name:
            with suppress(ResourceNotFoundError):
                return client.jobs.get(name)
        job = _load_job(job_file)  # anew, since the SDK changes a job as it uploads
        job.name = name
        return client.jobs.create_or_update(job)

    return retrying(attempt)


def _warn_if_run_is_registered(job: Any) -> None:
    """Warn of a job that an earlier release wrote, whose output `model` is the run's whole folder."""
    outputs = getattr(job, "outputs", None) or {}
    if VM_SIZE_TAG in job.tags and MODEL_OUTPUT in outputs and not {RUN_OUTPUT, MLFLOW_OUTPUT} & set(outputs):
        log.warning(
            f"An earlier ner_trainer wrote this job, so its output {MODEL_OUTPUT} holds the splits and the report too, "
            "which quote your data. Whoever can read that model, once it is registered, can read them. To keep them "
            "apart, write the job again with --overwrite."
        )


def _finish(client: MLClient, name: str, download: PathLike | None) -> None:
    job = wait_for(client, name)
    if job.type == "sweep":
        print(f"Best trial: {job.properties.get(BEST_TRIAL) or 'Azure names none'}", flush=True)
    try:
        if _registers_its_winner(job):
            register_winner(client, job)
    finally:
        if download is not None:
            download_model(client, job, Path(download))


def _registers_its_winner(job: Any) -> bool:
    return job.type == "sweep" and all(tag in job.tags for tag in (REGISTER_TAG, VM_SIZE_TAG))


def _load_job(job_file: Path) -> Job:
    if not job_file.is_file():
        raise InputError(f"There is no file {job_file}. Pass the path of a job.yml or a deployment.yml.")
    try:
        return load_job(job_file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"{job_file} is not a valid job: {one_line(error)}") from None


def _check_download(job: Job, download: PathLike | None) -> None:
    if download is None:
        return
    if MODEL_OUTPUT not in (getattr(job, "outputs", None) or {}):
        raise InputError(f"--download fetches the output named {MODEL_OUTPUT}, which this job lacks. Drop it.")
    remove_abandoned_scratch(Path(download))  # of a download that was killed
    if (folder := Path(download)).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Pass another --download.")
