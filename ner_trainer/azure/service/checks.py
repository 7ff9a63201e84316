"""What the SDK sends unchecked, and Azure would find wrong only after the upload, or once the nodes are paid for."""

import re
from pathlib import Path
from typing import Any

import yaml
from azure.ai.ml import MLClient
from azure.core.exceptions import ResourceNotFoundError

from ner_trainer.azure.definition import REGISTER_TAG, VM_SIZE_TAG
from ner_trainer.azure.service.outages import is_throttling, retrying
from ner_trainer.console import counted
from ner_trainer.errors import InputError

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
