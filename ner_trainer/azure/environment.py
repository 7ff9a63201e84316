"""The job's environment: the user's own, or one of Microsoft's images for CUDA and MPI with a conda file."""

import re

from ner_trainer.azure.arguments import Arguments
from ner_trainer.azure.existing_environment import existing_environment
from ner_trainer.azure.job import Job
from ner_trainer.runtime.builds import build_for
from ner_trainer.serving.requirements import PYTHON, as_installed, conda_yaml, declared_requirements
from ner_trainer.tasks.settings import is_exported
from ner_trainer.versions import name_of

CONDA_FILE = "environment.yml"
DEFAULT_PYTHON = "3.11"  # the one that constraints.txt is for
TRACKER_PACKAGES = ("aim", "clearml", "comet_ml", "dvclive", "swanlab", "tensorboard", "trackio", "wandb")
IMAGES = {
    "cu126": "mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04",
    "cu130": "mcr.microsoft.com/azureml/openmpi5.0-cuda13.1-ubuntu24.04",
}


def environment_of(job: Job) -> str | dict[str, str]:
    """As job.yml states it."""
    if job.environment:
        return existing_environment(job.environment)
    return {"image": IMAGES[build_for(job.size.capability).cuda], "conda_file": CONDA_FILE}


def conda_file(job: Job, *, pinned: bool) -> str:
    """`pinned` takes the versions that are installed here, so that Azure runs what was rehearsed."""
    packages = [line for line in requirements(job, mlflow=True) if name_of(line) != "torch"]
    free = ["pyarrow"] if Arguments(job).has_tables else []  # mltable needs an older one than most machines have
    if pinned:
        packages = [line if name_of(line) in free else as_installed(line) for line in packages]
    return conda_yaml(build_for(job.size.capability).pip_arguments + packages, PYTHON if pinned else DEFAULT_PYTHON)


def requirements(job: Job, *, mlflow: bool) -> list[str]:
    reported_to = re.split(r"[,\s]+", job.config.report_to)
    extras = {
        "": True,
        "mlflow": mlflow or job.sweep or "mlflow" in reported_to,
        "lora": any(config.lora_rank for config in job.configs),
        "deepspeed": job.sharding in ("zero2", "zero3"),
        "onnx": job.config.teacher and is_exported(str(job.config.teacher)),
        "mltable": Arguments(job).has_tables,
    }
    declared, trackers = declared_requirements(), [name for name in TRACKER_PACKAGES if name in reported_to]
    return [line for extra, needed in extras.items() if needed for line in declared[extra]] + trackers
