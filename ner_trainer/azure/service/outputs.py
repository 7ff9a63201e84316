"""The model of a job that has completed: fetching it, and for a sweep, naming and registering the winner."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient
from azure.ai.ml.entities import Model
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from ner_trainer.azure.definition import (
    MLFLOW_OUTPUT,
    MODEL_OUTPUT,
    REGISTER_TAG,
    RUN_OUTPUT,
    TRAINING_STEP,
    VM_SIZE_TAG,
)
from ner_trainer.azure.service import history
from ner_trainer.azure.service.outages import retrying
from ner_trainer.azure.service.refusals import storage_advice
from ner_trainer.console import log
from ner_trainer.errors import TrainingError, first_line
from ner_trainer.manifest import RUN_RECORD
from ner_trainer.scratch import scratch_folder, uninterruptible
from ner_trainer.storage import keep_to_owner

BEST_TRIAL = "best_child_run_id"


def _best_trial(sweep: Any) -> str:
    if not (name := sweep.properties.get(BEST_TRIAL)):
        raise TrainingError(
            f"The sweep {sweep.name} completed, but Azure names no best trial, so none has logged "
            f"{sweep.objective.primary_metric}. Read a trial's log in the studio."
        )
    return str(name)


def register_winner(client: MLClient, sweep: Any) -> None:
    name, _, version = sweep.tags[REGISTER_TAG].partition(":")
    output, kind = (MLFLOW_OUTPUT, "mlflow_model") if MLFLOW_OUTPUT in sweep.outputs else (MODEL_OUTPUT, "custom_model")
    trial = _best_trial(sweep)
    path = f"azureml://jobs/{trial}/outputs/{output}"
    try:
        winner = Model(name=name, version=version or None, type=kind, path=path, tags={"trial": trial})
        model = retrying(lambda: _registered_from(client, name, trial) or client.models.create_or_update(winner))
    except Exception as error:  # the SDK's errors share no other base
        named = f"--name {name} --version {version}" if version else f"--name {name}"
        raise TrainingError(
            f"The winner could not be registered ({first_line(error).rstrip('.')}). "
            f"Run: az ml model create {named} --type {kind} --path {path}"
        ) from error
    log.info(f"It is registered as azureml:{model.name}:{model.version}")


def _registered_from(client: MLClient, name: str, trial: str) -> Model | None:
    """A sweep may be followed more than once."""
    try:
        return next((model for model in client.models.list(name) if (model.tags or {}).get("trial") == trial), None)
    except ResourceNotFoundError:
        return None


def download_model(client: MLClient, job: Any, folder: Path) -> None:
    """Fetch the run's folder with its model. A job of an earlier release, or of the user's own, has that in `model`."""
    name = _best_trial(job) if job.type == "sweep" else str(job.name)
    output = RUN_OUTPUT if RUN_OUTPUT in job.outputs and VM_SIZE_TAG in job.tags else MODEL_OUTPUT
    address = f"azureml://jobs/{name}/outputs/{output}"
    try:
        address = retrying(lambda: _address(client, job, name, output))
        folder.mkdir(parents=True, exist_ok=True)
        # Where a sweep's trials might share a path, each has written to a folder of its own in it.
        for place in [f"{address.rstrip('/')}/{name}", address] if job.type == "sweep" else [address]:
            if retrying(partial(_fetch, client, place, folder)):
                break
    except Exception as error:  # whatever it is, the model has been paid for
        advice = storage_advice(error, "Reader")
        raise TrainingError(
            f"The job completed, but the download failed{'. ' + advice if advice else f' ({first_line(error)}).'} "
            f"The model is safe at {address}, and under the job's outputs in the studio. "
            f"To try again: ner-trainer azure follow {job.name} --download DIR"
        ) from error
    if not any(folder.iterdir()):
        raise TrainingError(f"The job {name} completed, but its output {output} is empty: {address}. Read its log.")
    log.info(f"The job's output is in {folder}")


def _fetch(client: MLClient, address: str, folder: Path) -> bool:
    """Download what is at an address, and say whether there was anything. Only the model is for other users to read."""
    with scratch_folder(folder) as scratch:
        history.download_folder(client, address, scratch)
        fetched = list(scratch.iterdir())
        with uninterruptible():
            for path in fetched:
                if path.name not in ("model", "metrics.json", RUN_RECORD):
                    for private in (path, *path.rglob("*")):
                        keep_to_owner(private)
                path.replace(folder / path.name)
    return bool(fetched)


def _address(client: MLClient, job: Any, name: str, output: str) -> str:
    """Find an output where run history says that it is, and else where it is usually put."""
    with suppress(HttpResponseError):
        if listed := history.output_address(client, name, output):
            return listed
    if job.type == "pipeline":  # its outputs lie under the steps that wrote them
        steps = client.jobs.list(parent_job_name=name)
        name = next((str(step.name) for step in steps if step and step.display_name == TRAINING_STEP), name)
    store = client.datastores.get_default().name
    usual = f"azureml://datastores/{store}/paths/azureml/{name}/{output}"
    stated = str(getattr(job.outputs.get(output), "path", None) or usual)
    return stated.replace("${{name}}", name).replace("${{default_datastore}}", str(store))
