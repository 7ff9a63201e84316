"""What the SDK sends unchecked, and Azure would find wrong only after the upload, or once the nodes are paid for."""

import re
from typing import Any

from azure.ai.ml import MLClient
from azure.core.exceptions import ResourceNotFoundError

from ner_trainer.azure.definition import VM_SIZE_TAG
from ner_trainer.console import counted
from ner_trainer.errors import InputError

NAMED_ASSET = re.compile(r"(?:azureml:)?([\w.-]+)([:@])([\w.-]+)")
ENDINGS = {"uri_file": "", "uri_folder": "/", "mltable": "/MLTable"}  # how `azure job` is told an asset's type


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


def check_data_assets(client: MLClient, job: Any) -> None:
    """Of a job that `azure job` wrote, which took each asset's type from how its name was spelt."""
    for option, port in job.inputs.items() if VM_SIZE_TAG in job.tags else ():
        named = NAMED_ASSET.fullmatch(str(port.path)) if getattr(port, "type", None) in ENDINGS else None
        if not named:
            continue
        name, mark, version = named.groups()
        asset = client.data.get(name, version) if mark == ":" else client.data.get(name, label=version)
        if asset.type != port.type and asset.type in ENDINGS:
            raise InputError(
                f"{name}{mark}{version} is of type {asset.type}, and the job takes it for {port.type}. "
                f"Write the job again with --{option} azureml:{name}{mark}{version}{ENDINGS[asset.type]}"
            )
