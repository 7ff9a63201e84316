"""The job's environment: one of Microsoft's images for CUDA and MPI, and a conda file for Python and the packages."""

import re
import sys
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import yaml

import ner_trainer
from ner_trainer.azure.job import Job
from ner_trainer.runtime.builds import build_for

PACKAGE = Path(ner_trainer.__file__).parent
DEFAULT_PYTHON = "3.11"  # the one that constraints.txt is for
TRACKER_PACKAGES = ("aim", "clearml", "comet_ml", "dvclive", "swanlab", "tensorboard", "trackio", "wandb")
IMAGES = {
    "cu126": "mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04",
    "cu130": "mcr.microsoft.com/azureml/openmpi5.0-cuda13.1-ubuntu24.04",
}


def image_for(job: Job) -> str:
    return IMAGES[build_for(job.size.capability).cuda]


def conda_file(job: Job, *, pinned: bool) -> str:
    """`pinned` takes the versions that are installed here, so that Azure runs what was rehearsed."""
    packages = [line for line in _requirements(job) if _name(line) != "torch"]
    python = "{}.{}".format(*sys.version_info) if pinned else DEFAULT_PYTHON
    pip = build_for(job.size.capability).pip_arguments
    pip += map(_as_installed, packages) if pinned else packages
    environment = {
        "name": "ner_trainer",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pip}],
    }
    return yaml.safe_dump(environment, sort_keys=False)


def _requirements(job: Job) -> list[str]:
    extras = {"": True, "mlflow": True, "lora": job.config.lora_rank, "deepspeed": job.sharding in ("zero2", "zero3")}
    trackers = [name for name in TRACKER_PACKAGES if name in re.split(r"[,\s]+", job.config.report_to)]
    declared = _declared_requirements()
    return [line for extra, needed in extras.items() if needed for line in declared[extra]] + trackers


def _declared_requirements() -> dict[str, list[str]]:
    """By extra. In a checkout setup.cfg is read, since an editable install's metadata goes stale."""
    setup = ConfigParser(interpolation=None)
    setup.read(PACKAGE.parent / "setup.cfg", encoding="utf-8")
    if setup.get("metadata", "name", fallback="") == PACKAGE.name:
        lists = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
        return {extra: lines.strip().splitlines() for extra, lines in lists.items()}
    declared: dict[str, list[str]] = {}
    for line in metadata.requires(PACKAGE.name) or ():
        requirement, _, extra = line.partition("; extra == ")
        declared.setdefault(extra.strip("'\""), []).append(requirement)
    return declared


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _as_installed(requirement: str) -> str:
    try:
        version = metadata.version(_name(requirement))
    except metadata.PackageNotFoundError:
        return requirement
    is_on_an_index = "+" not in version and "dev" not in version
    return f"{_name(requirement)}=={version}" if is_on_an_index else requirement
