"""Submit a job or a deployment through azure-ai-ml, follow a job, and fetch its model."""

import secrets
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient, load_job
from azure.ai.ml.entities import Job
from azure.ai.ml.exceptions import MlException
from azure.core.exceptions import ResourceNotFoundError
from azure.identity import DefaultAzureCredential

from ner_trainer.azure.definition import MLFLOW_OUTPUT, MODEL_OUTPUT, REGISTER_TAG, RUN_OUTPUT, VM_SIZE_TAG
from ner_trainer.azure.endpoint import is_deployment
from ner_trainer.azure.service.checks import check_assets, check_cluster, check_workspace
from ner_trainer.azure.service.deploying import deploy
from ner_trainer.azure.service.following import wait_for
from ner_trainer.azure.service.outages import is_throttling, retrying
from ner_trainer.azure.service.outputs import BEST_TRIAL, download_model, register_winner
from ner_trainer.azure.service.refusals import explaining_errors, one_line
from ner_trainer.config import PathLike
from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.scratch import remove_abandoned_scratch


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
    job = _load(Path(job_file))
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
        job = _load(job_file)  # anew, since the SDK changes a job as it uploads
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


def _load(job_file: Path) -> Job:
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
