"""The job's folder: job.yml, and all that it refers to."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ner_trainer.azure.arguments import OUTPUT_OPTIONS, Arguments, Files, is_remote, safe_name
from ner_trainer.azure.definition import HEADER, LAUNCH_CONFIG, Definition
from ner_trainer.azure.environment import CONDA_FILE, conda_file, requirements
from ner_trainer.azure.job import Job
from ner_trainer.azure.launch_config import launch_config
from ner_trainer.azure.node import SETTINGS_FILE
from ner_trainer.azure.snapshot import copy_clean, files_in
from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.serving.requirements import PACKAGE
from ner_trainer.storage import file_sha256

JOB_FILE = "job.yml"
ENTRIES = ("code", "inputs", CONDA_FILE, JOB_FILE)
CHECKPOINT_ROOT = "azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints"


def job_files(job: Job, *, pinned: bool = True) -> Files:
    """Everything in the folder but job.yml."""
    arguments = Arguments(job)
    for_node = {
        "check": bool(job.environment),
        "requirements": requirements(job, mlflow=False),
        "values": arguments.values,
    }
    return {
        **({} if job.environment else {CONDA_FILE: conda_file(job, pinned=pinned)}),
        f"code/{SETTINGS_FILE}": json.dumps(for_node, indent=2) + "\n",
        "code/.amlignore": "__pycache__/\n",
        f"code/{LAUNCH_CONFIG}": launch_config(job.instance_count, job.size.gpus, job.precision, job.sharding),
        f"code/{PACKAGE.name}": PACKAGE,  # it is on no index, so it travels with the job
        **({f"code/{safe_name(job.script)}": job.script} if job.script else {}),
        **arguments.files,
    }


def write_job(job: Job, folder: Path, *, overwrite: bool = False) -> Path:
    """Returns the path of job.yml."""
    check_folder_is_free(folder, overwrite=overwrite)
    _check_outputs(job.config)
    files = job_files(job)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Through a draft, since an input may lie in the folder that is being replaced.
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as scratch:
            draft = Path(scratch)
            for name, content in files.items():
                _write(content, draft / name, folder)
            _write(Definition(job, Arguments(job), _checkpoint_path(job, draft)).as_yaml(), draft / JOB_FILE, folder)
            for name in ENTRIES:
                _replace(folder / name, draft / name)
    except OSError as error:
        raise InputError(f"Cannot write the job to {folder}: {error}. Fix that, or pass another --out.") from None
    return folder / JOB_FILE


def check_folder_is_free(folder: Path, *, overwrite: bool) -> None:
    taken, job_file = [folder / name for name in ENTRIES if (folder / name).exists()], folder / JOB_FILE
    if taken and not (job_file.is_file() and job_file.read_bytes().startswith(HEADER.encode())):
        raise InputError(f"{taken[0]} exists and is not from `ner-trainer azure job`. Pass another --out.")
    if taken and not overwrite:
        raise InputError(f"{folder} holds a job already. Pass another --out, or --overwrite to replace it.")


def _check_outputs(config: TrainConfig) -> None:
    for name in OUTPUT_OPTIONS:
        value = getattr(config, name)
        if is_remote(value):
            if not value.startswith("azureml://"):
                raise InputError(f"--{name} cannot be {value}. Write azureml://datastores/STORE/paths/PATH.")
        elif value != getattr(TrainConfig, name):
            log.warning(f"--{name} {value} is ignored: a job writes to its named outputs, or to an azureml:// path.")


def _checkpoint_path(job: Job, draft: Path) -> str:
    """Named by the job's content, so that submitting it again resumes it, and another job starts afresh."""
    if is_remote(job.config.checkpoint_dir):
        return str(job.config.checkpoint_dir)
    digest = hashlib.sha256(Definition(job, Arguments(job), CHECKPOINT_ROOT).as_yaml().encode())
    for path in files_in(draft):
        digest.update(file_sha256(path))
    return f"{CHECKPOINT_ROOT}/{digest.hexdigest()[:16]}"


def _write(content: str | Path, target: Path, folder: Path) -> None:
    if isinstance(content, Path):
        copy_clean(content, target, without=folder)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content.encode())  # as bytes, so that Windows adds no carriage returns


def _replace(target: Path, source: Path) -> None:
    if target.is_dir():
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    if source.exists():
        source.replace(target)
