"""The model of a job that has completed: fetching it, and for a sweep, naming and registering the winner."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient
from azure.ai.ml.entities import Model
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from ner_trainer.azure.definition import MLFLOW_OUTPUT, MODEL_OUTPUT, REGISTER_TAG, TRAINING_STEP
from ner_trainer.azure.service import history
from ner_trainer.azure.service.refusals import storage_advice
from ner_trainer.console import log
from ner_trainer.errors import TrainingError, first_line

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
        model = _registered_from(client, name, trial) or client.models.create_or_update(
            Model(name=name, version=version or None, type=kind, path=path, tags={"trial": trial})
        )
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
    name = _best_trial(job) if job.type == "sweep" else str(job.name)
    address = f"azureml://jobs/{name}/outputs/{MODEL_OUTPUT}"
    try:
        address = _address(client, job, name)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            history.download_folder(client, address, Path(scratch))
            for path in list(Path(scratch).iterdir()):
                path.replace(folder / path.name)
    except Exception as error:  # whatever it is, the model has been paid for
        advice = storage_advice(error, "Reader")
        raise TrainingError(
            f"The job completed, but the download failed{'. ' + advice if advice else f' ({first_line(error)}).'} "
            f"The model is safe at {address}, and under the job's outputs in the studio. "
            f"To try again: ner-trainer azure follow {job.name} --download DIR"
        ) from error
    if not any(folder.iterdir()):
        raise TrainingError(
            f"The job {name} completed, but its output {MODEL_OUTPUT} is empty: {address}. Read its log."
        )
    log.info(f"The job's output is in {folder}")


def _address(client: MLClient, job: Any, name: str) -> str:
    """Where run history says, and else where it is usually put."""
    with suppress(HttpResponseError):
        if listed := history.output_address(client, name, MODEL_OUTPUT):
            return listed
    if job.type == "pipeline":  # its outputs lie under the steps that wrote them
        steps = client.jobs.list(parent_job_name=name)
        name = next((str(step.name) for step in steps if step and step.display_name == TRAINING_STEP), name)
    store = client.datastores.get_default().name
    usual = f"azureml://datastores/{store}/paths/azureml/{name}/{MODEL_OUTPUT}"
    stated = str(getattr(job.outputs.get(MODEL_OUTPUT), "path", None) or usual)
    return stated.replace("${{name}}", name).replace("${{default_datastore}}", str(store))
