"""The job's folder: job.yml, and all that it refers to."""

import hashlib
import json
import os
from pathlib import Path

from ner_trainer.azure.arguments import OUTPUT_OPTIONS, Arguments, is_remote, safe_name
from ner_trainer.azure.definition import LAUNCH_CONFIG, Definition
from ner_trainer.azure.environment import CONDA_FILE, conda_file, requirements
from ner_trainer.azure.job import Job
from ner_trainer.azure.launch_config import launch_config
from ner_trainer.azure.node import SETTINGS_FILE
from ner_trainer.azure.staging import report_inputs, staged_inputs
from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.manifest import JOB_ENTRIES, JOB_FILE, Manifest, is_job_without_manifest
from ner_trainer.serving.bundle import AMLIGNORE, package_files, under
from ner_trainer.storage import Files, is_world_readable, keep_to_owner, refusing_unwritable, sha256_of

CHECKPOINT_ROOT = "azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints"


def settings_files(job: Job, arguments: Arguments, *, pinned: bool = True) -> dict[str, str]:
    """Return the texts that go beside job.yml, by their paths in the folder."""
    for_node = {
        "check": bool(job.environment),
        "requirements": requirements(job, mlflow=False),
        "values": arguments.values,
    }
    return {
        **({} if job.environment else {CONDA_FILE: conda_file(job, pinned=pinned)}),
        f"code/{SETTINGS_FILE}": json.dumps(for_node, indent=2) + "\n",
        "code/.amlignore": AMLIGNORE,
        f"code/{LAUNCH_CONFIG}": launch_config(job.instance_count, job.size.gpus, job.precision, job.sharding),
    }


def write_job(job: Job, folder: Path, *, overwrite: bool = False) -> Path:
    """Write the job's folder, and return the path of job.yml. What the user has added there stays."""
    check_folder_is_free(folder, overwrite=overwrite)
    _check_outputs(job.config)
    with refusing_unwritable(f"the job to {folder}", "Fix that, or pass another --out"):
        arguments = Arguments(job)
        inputs, texts = staged_inputs(job, arguments), settings_files(job, arguments)
        script = {f"code/{safe_name(job.script)}": job.script} if job.script else {}
        files = {**{name: text.encode() for name, text in texts.items()}, **under("code", package_files())}
        files |= script | inputs
        files[JOB_FILE] = Definition(job, arguments, _checkpoint_path(job, arguments, files)).as_yaml().encode()

        private = {name for name, source in (script | inputs).items() if not is_world_readable([source])}
        if private:
            private.add(JOB_FILE)  # it has the files' names
        manifest, editable = Manifest.of(folder, "job"), {JOB_FILE, CONDA_FILE, *texts, *script}
        if is_job_without_manifest(folder):
            files = _set_aside_earlier_job(manifest, files)
        if private.intersection(inputs):  # so that their names cannot be listed either
            (folder / "inputs").mkdir(parents=True, exist_ok=True)
            keep_to_owner(folder / "inputs")
        manifest.replace_all(files, editable=editable, private=private)
    report_inputs(job, arguments, inputs, folder / "inputs")
    return folder / JOB_FILE


def check_folder_is_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder with another job, or with a `code` or `inputs` of the user's, which would be uploaded whole."""
    with refusing_unwritable(f"the job to {folder}", "Pass another --out"):
        taken = [path for name in JOB_ENTRIES if (path := folder / name).is_file() or any(path.glob("*"))]
        is_ours = Manifest.of(folder, "job").exists or is_job_without_manifest(folder)
    if taken and not is_ours:
        raise InputError(f"{taken[0]} exists and is not from `ner-trainer azure job`. Pass another --out.")
    if folder / JOB_FILE in taken and not overwrite:  # it is written last, so a first write that was cut short has none
        raise InputError(f"{folder} holds a job already. Pass another --out, or --overwrite to replace it.")


def _set_aside_earlier_job(manifest: Manifest, files: Files) -> dict[str, Path | bytes]:
    """Move aside a job that has no manifest. Return `files`, with the new path of any source that was moved too."""
    folder = manifest.folder
    names = {CONDA_FILE, "inputs", *("/".join(name.split("/")[:2]) for name in files if name.startswith("code/"))}
    moved = [*sorted(name for name in names if os.path.lexists(folder / name)), JOB_FILE]
    sources = {name: source.resolve() for name, source in files.items() if isinstance(source, Path)}
    previous, root = manifest.set_aside(moved), folder.resolve()
    assert previous
    was_inside = {name for name, source in sources.items() if any(source.is_relative_to(root / old) for old in moved)}
    return {**files, **{name: previous / sources[name].relative_to(root) for name in was_inside}}


def _check_outputs(config: TrainConfig) -> None:
    for name in OUTPUT_OPTIONS:
        value = getattr(config, name)
        if is_remote(value):
            if not value.startswith("azureml://"):
                raise InputError(f"--{name} cannot be {value}. Write azureml://datastores/STORE/paths/PATH.")
        elif value != getattr(TrainConfig, name):
            log.warning(f"--{name} {value} is ignored: a job writes to its named outputs, or to an azureml:// path.")


def _checkpoint_path(job: Job, arguments: Arguments, files: Files) -> str:
    """Name the checkpoints by the job's content, so that submitting it again resumes it, and another starts afresh."""
    if is_remote(job.config.checkpoint_dir):
        return str(job.config.checkpoint_dir)
    digest = hashlib.sha256(Definition(job, arguments, CHECKPOINT_ROOT).as_yaml().encode())
    for name in sorted(files):
        digest.update(sha256_of(files[name]).encode())
    return f"{CHECKPOINT_ROOT}/{digest.hexdigest()[:16]}"
