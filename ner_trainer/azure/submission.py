"""Submit a job or create an endpoint through azure-ai-ml.

What the SDK sends unchecked is checked first: Azure would find it wrong only after the upload, or once nodes are paid.
"""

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

from ner_trainer.azure.endpoint import ENDPOINT_FILE, read_deployment
from ner_trainer.azure.follow import (
    JOB_QUOTA_ADVICE,
    POLL_SECONDS,
    check_download,
    explaining_errors,
    follow_job,
    is_throttling,
    is_transient,
    one_line,
    registers_its_winner,
    retrying,
)
from ner_trainer.azure.job_yaml import MLFLOW_OUTPUT, MODEL_OUTPUT, REGISTER_TAG, RUN_OUTPUT, VM_SIZE_TAG
from ner_trainer.config import PathLike
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError, NerTrainerError, TrainingError

NAMED_ASSET = re.compile(r"azureml:([\w.-]+)([:@])([\w.-]+)")
ASSET_SUFFIXES = {"uri_file": "", "uri_folder": "/", "mltable": "/MLTable"}  # how `azure job` is told an asset's type
LOG_LINES = 30  # shown of a deployment that fails


def connect(subscription_id: str | None, resource_group: str | None, workspace_name: str | None) -> MLClient:
    """Return a client for the workspace that all three name, or with none of them, the nearest config.json's."""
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


def submit_job(client: MLClient, job_file: Path, *, wait: bool = True, download: PathLike | None = None) -> str:
    """Check a job against the workspace, submit it, and return its name. With `wait`, follow it to its end."""
    job = _load_job(job_file)
    if download is not None and not wait:
        raise InputError("--download needs the job to finish. Drop it, or drop --no_wait.")
    check_download(job, download)
    _warn_if_run_is_registered(job)
    with explaining_errors(client, "the job", JOB_QUOTA_ADVICE):
        _check_workspace(client)
        retrying(lambda: _check_cluster(client, job))
        retrying(lambda: _check_assets(client, job_file))
        created = _create_job(client, job_file, job.name)
    name = str(created.name)
    print(f"Submitted {name}: {created.studio_url}", flush=True)
    if wait:
        follow_job(client, name, download)
    elif registers_its_winner(job):
        log.warning(f"The winner is registered only when you run `ner-trainer azure follow {name}`.")
    return name


def _create_job(client: MLClient, job_file: Path, stated_name: str | None) -> Any:
    """Upload and create the job. It is named here, so that a request whose answer was lost starts no second job."""
    name, attempts = stated_name or f"ner_trainer_{secrets.token_hex(6)}", count()

    def create_unless_created() -> Any:
        """Create the job, unless this is a retry and the first request did reach Azure."""
        if next(attempts) and not stated_name:
            with suppress(ResourceNotFoundError):
                return client.jobs.get(name)
        job = _load_job(job_file)  # anew, since the SDK changes a job as it uploads
        job.name = name
        return client.jobs.create_or_update(job)

    return retrying(create_unless_created)


def _warn_if_run_is_registered(job: Any) -> None:
    """Warn of a job that an earlier release wrote, whose output `model` is the run's whole folder."""
    outputs = getattr(job, "outputs", None) or {}
    if VM_SIZE_TAG in job.tags and MODEL_OUTPUT in outputs and not {RUN_OUTPUT, MLFLOW_OUTPUT} & set(outputs):
        log.warning(
            f"An earlier ner_trainer wrote this job, so its output {MODEL_OUTPUT} holds the splits and the report too, "
            "which quote your data. Whoever can read that model, once it is registered, can read them. To keep them "
            "apart, write the job again with --overwrite."
        )


def _load_job(job_file: Path) -> Job:
    """Load a job.yml with the SDK, and explain a failure."""
    if not job_file.is_file():
        raise InputError(f"There is no file {job_file}. Pass the path of a job.yml or a deployment.yml.")
    try:
        return load_job(job_file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"{job_file} is not a valid job: {one_line(error)}") from None


def _check_workspace(client: MLClient) -> None:
    """Check that the workspace exists, since a wrong name would later read as a missing cluster or endpoint.

    Only throttling is retried: a first request that fails in another way is more likely a wrong proxy or login.
    """
    retrying(lambda: client.workspaces.get(client.workspace_name), is_throttling)


def _check_cluster(client: MLClient, job: Any) -> None:
    """Refuse a job whose cluster is missing, has another VM size, or cannot grow to the job's nodes."""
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
    if nodes > (max_nodes := getattr(cluster, "max_instances", None) or nodes):
        raise InputError(
            f"The job needs {counted(nodes, 'node')}, but {name} grows to {max_nodes} at most. "
            "Raise its max_instances, or lower --instance_count."
        )


def _check_assets(client: MLClient, job_file: Path) -> None:
    """Refuse a job of `azure job` whose data assets are of another type, or whose model version is taken.

    The file is read, since a loaded pipeline hides its inputs' types.
    """
    job = yaml.safe_load(job_file.read_bytes())
    if VM_SIZE_TAG not in (tags := job.get("tags") or {}):
        return
    for name, port in (job.get("inputs") or {}).items():
        if isinstance(port, dict) and port.get("type") in ASSET_SUFFIXES:
            _check_asset_type(client, re.sub(r"_\d+$", "", name), port["type"], str(port.get("path")))
    name, _, version = str(tags.get(REGISTER_TAG, "")).partition(":")
    outputs = [port for port in (job.get("outputs") or {}).values() if str((port or {}).get("type")).endswith("_model")]
    for model in [{"name": name, "version": version}, *outputs]:
        if model.get("version"):
            _check_version_is_free(client, model["name"], str(model["version"]))


def _check_asset_type(client: MLClient, option: str, expected: str, address: str) -> None:
    """Refuse a data asset that is not of the type which the job declares, and say how to write it."""
    if named := NAMED_ASSET.fullmatch(address):
        name, separator, version = named.groups()
        asset = client.data.get(name, version) if separator == ":" else client.data.get(name, label=version)
        if asset.type != expected and asset.type in ASSET_SUFFIXES:
            raise InputError(
                f"{address} is of type {asset.type}, and the job takes it for {expected}. "
                f"Write the job again with --{option} {address}{ASSET_SUFFIXES[asset.type]}"
            )


def _check_version_is_free(client: MLClient, name: str, version: str) -> None:
    """Refuse a model version that the workspace has already."""
    try:
        client.models.get(name, version)
    except ResourceNotFoundError:
        return
    raise InputError(
        f"The workspace has a model {name}:{version} already. Write the job again with another version, or with "
        f"--register {name} for the next one."
    )


def deploy(client: MLClient, deployment_file: Path) -> str:
    """Create a deployment, and its endpoint if that is new, and return the endpoint's name.

    An endpoint that exists keeps its settings, and its other deployments keep their traffic.
    """
    read_deployment(deployment_file)  # for what the SDK's loader lets through
    deployment = _load_with_sdk(load_online_deployment, deployment_file)
    name = deployment.endpoint_name = str(deployment.endpoint_name).lower()  # as the SDK has the endpoint's own
    with explaining_errors(client, "the endpoint"):
        _check_workspace(client)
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
        _show_deployment_log(client, name, deployment.name)
        raise type(error)(f"{error} {retry} {remove}") from error
    print(f"Deployed {name}: {endpoint.scoring_uri}", flush=True)
    log.info(f"For its key, run `az ml online-endpoint get-credentials --name {name}`. {remove}")
    return name


def _load_with_sdk(loader: Any, file: Path) -> Any:
    """Load a YAML file with one of the SDK's loaders, and explain a failure."""
    try:
        return loader(file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"Cannot load {file}: {one_line(error)}") from None


def _create_endpoint(client: MLClient, name: str, file: Path) -> None:
    """Create the endpoint, unless it exists. After an outage, Azure may still be creating it."""
    with suppress(ResourceNotFoundError):
        _wait_until_provisioned(lambda: client.online_endpoints.get(name))
        return
    endpoint = _load_with_sdk(load_online_endpoint, file)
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
        state = _wait_until_provisioned(
            lambda: client.online_deployments.get(deployment.name, deployment.endpoint_name)
        )
        if state != "Succeeded":
            raise TrainingError(f"The deployment {deployment.name} ended as {state}.") from None


def _wait_until_provisioned(get: Callable[[], Any]) -> str:
    """Wait until Azure has finished with an endpoint or a deployment, and return its state."""
    while True:
        state = retrying(get).provisioning_state
        if (state := str(getattr(state, "value", state))) not in ("Creating", "Updating", "Scaling"):
            return state
        time.sleep(POLL_SECONDS)


def _route_traffic(client: MLClient, name: str, deployment: str) -> Any:
    """Give a deployment all the endpoint's traffic, unless another is serving. Return the endpoint."""
    endpoint = client.online_endpoints.get(name)
    if serving := [other for other, share in endpoint.traffic.items() if share and other != deployment]:
        log.warning(
            f"The traffic stays as it was, since {serving[0]} is serving. To switch, run "
            f'`az ml online-endpoint update --name {name} --traffic "{deployment}=100 {"=0 ".join(serving)}=0"`.'
        )
        return endpoint
    endpoint.traffic = {deployment: 100}
    return client.online_endpoints.begin_create_or_update(endpoint).result()


def _show_deployment_log(client: MLClient, endpoint: str, deployment: str) -> None:
    """Print the last lines of a deployment's log, if it has one."""
    try:
        text = client.online_deployments.get_logs(deployment, endpoint, LOG_LINES)
    except AzureError:  # it never started
        return
    print(text, flush=True)
