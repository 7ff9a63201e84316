"""Write a job's folder: job.yml, and all that it refers to.

Of the user's files, it copies those that training will read, and none that only lie beside them.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.job import Job, is_remote
from ner_trainer.azure.job_arguments import MODEL_OF_A_RUN, OUTPUT_OPTIONS, Arguments, DataFolder, is_mltable, safe_name
from ner_trainer.azure.job_yaml import CONDA_FILE, LAUNCH_CONFIG, JobYaml, conda_file, launch_config, requirements
from ner_trainer.azure.node import SETTINGS_FILE, TABLE_FILE
from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, file_size, log, silenced
from ner_trainer.data.discovery import NoDataFiles, files_under
from ner_trainer.data.inputs import files_of_split, unlabelled_files
from ner_trainer.errors import InputError, first_line
from ner_trainer.manifest import Manifest, listed
from ner_trainer.migrations import JOB_ENTRIES, is_job_without_manifest
from ner_trainer.serving.bundle import AMLIGNORE, package_files, prefix_paths
from ner_trainer.storage import Files, is_world_readable, keep_to_owner, refusing_unwritable, sha256_of

JOB_FILE = "job.yml"
CHECKPOINT_ROOT = "azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints"


def write_job(job: Job, folder: Path, *, overwrite: bool = False) -> Path:
    """Write the job's folder, and return the path of job.yml. What the user has added there stays."""
    check_folder_is_free(folder, overwrite=overwrite)
    _check_output_options(job.config)
    with refusing_unwritable(f"the job to {folder}", "Fix that, or pass another --out"):
        arguments = Arguments(job)
        inputs, texts = staged_inputs(job, arguments), settings_files(job, arguments)
        script = {f"code/{safe_name(job.script)}": job.script} if job.script else {}
        files = {**{name: text.encode() for name, text in texts.items()}, **prefix_paths("code", package_files())}
        files |= {**script, **inputs}
        files[JOB_FILE] = JobYaml(job, arguments, _checkpoint_path(job, arguments, files)).render().encode()

        sources = {**script, **inputs}.items()
        private = {name for name, source in sources if isinstance(source, bytes) or not is_world_readable([source])}
        if private:
            private.add(JOB_FILE)  # it has the files' names
        manifest, editable = Manifest.of(folder, "job"), {JOB_FILE, CONDA_FILE, *texts, *script}
        if is_job_without_manifest(folder):
            files = _set_aside_earlier_job(manifest, files)
        if private.intersection(inputs):  # so that their names cannot be listed either
            (folder / "inputs").mkdir(parents=True, exist_ok=True)
            keep_to_owner(folder / "inputs")
        manifest.replace_all(files, editable=editable, private=private)
    _report_inputs(job, arguments, inputs, folder / "inputs")
    _report_unknown_runs(job, arguments)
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


def settings_files(job: Job, arguments: Arguments, *, pinned: bool = True) -> dict[str, str]:
    """Return the texts of the conda file, the launch config and the node's settings, by path in the folder."""
    for_node = {
        "check": bool(job.environment),
        "requirements": requirements(job, arguments, mlflow=False),
        "values": arguments.values,
    }
    return {
        **({} if job.environment else {CONDA_FILE: conda_file(job, arguments, pinned=pinned)}),
        f"code/{SETTINGS_FILE}": json.dumps(for_node, indent=2) + "\n",
        "code/.amlignore": AMLIGNORE,
        f"code/{LAUNCH_CONFIG}": launch_config(job.instance_count, job.size.gpus, job.precision, job.sharding),
    }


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


def _check_output_options(config: TrainConfig) -> None:
    """Refuse an --output_dir or a --checkpoint_dir that Azure cannot mount, and warn that a local one is ignored."""
    for name in OUTPUT_OPTIONS:
        value = getattr(config, name)
        if is_remote(value):
            if not value.startswith("azureml://"):
                raise InputError(f"--{name} cannot be {value}. Write azureml://datastores/STORE/paths/PATH.")
        elif value != getattr(TrainConfig, name):
            log.warning(f"--{name} {value} is ignored: a job writes to its named outputs, or to an azureml:// path.")


def _checkpoint_path(job: Job, arguments: Arguments, files: Files) -> str:
    """Return where checkpoints go. A hash of the job names the folder, so that only the same job resumes."""
    if is_remote(job.config.checkpoint_dir):
        return str(job.config.checkpoint_dir)
    digest = hashlib.sha256(JobYaml(job, arguments, CHECKPOINT_ROOT).render().encode())
    for name in sorted(files):
        digest.update(sha256_of(files[name]).encode())
    return f"{CHECKPOINT_ROOT}/{digest.hexdigest()[:16]}"


def files_in(path: Path) -> list[Path]:
    """List the files below a folder, or the file itself."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def staged_inputs(job: Job, arguments: Arguments) -> Files:
    """Return the files to copy, by their paths in the job's folder."""
    staged = dict(arguments.files)
    for name, folder in arguments.folders.items():
        files = _input_files(job, folder)
        staged |= {f"inputs/{name}/{file.relative_to(folder.root).as_posix()}": file for file in files}
    _refuse_overlaps(arguments, staged)
    return staged


def _refuse_overlaps(arguments: Arguments, staged: Files) -> None:
    """Refuse a file that an option reaches twice. The job would get two copies, and cannot tell that they are one."""
    input_of: dict[tuple[str, Path], str] = {}
    for place, file in staged.items():
        name = place.split("/")[1]
        option = arguments.options[name]
        if isinstance(file, Path) and input_of.setdefault((option, file.resolve()), name) != name:
            raise InputError(f"--{option} reaches {file} twice, so the job would read it twice. Name it once.")


def _report_inputs(job: Job, arguments: Arguments, staged: Files, inputs_folder: Path) -> None:
    """Say how many files each input uploads and how large they are, and which ones stay here."""
    for name, option in arguments.options.items():
        if not (place := inputs_folder / name).is_dir() or not (files := files_in(place)):
            continue  # it is stored on Azure
        size = file_size(sum(file.stat().st_size for file in files))
        log.info(f"--{option} will upload {counted(len(files), 'file')}, {size}, from {place}")
        paths = (file.relative_to(inputs_folder.parent).as_posix() for file in files)
        if added := [path for path in paths if path not in staged]:
            log.warning(f"That includes what you have added there: {listed(added)}.")
        if folder := arguments.folders.get(name):
            unread = sorted(set(files_under(folder.root)).difference(staged.values(), files))
            if unread_names := [str(file.relative_to(folder.root)) for file in unread]:
                advice = f" If the script reads any, copy it into {place}." if job.script else ""
                log.info(f"Not uploaded, since `train` does not read them: {listed(unread_names)}.{advice}")


def _report_unknown_runs(job: Job, arguments: Arguments) -> None:
    """Say which models reach the nodes from Azure without their runs, so that the job cannot keep their splits."""
    if job.config.split_from:
        return
    for option in ("model_name_or_path", "teacher"):
        model = str(getattr(job.config, option))
        if is_remote(model) and option in arguments.inputs and not MODEL_OF_A_RUN.fullmatch(model):
            log.info(f"If ner_trainer trained {model}, pass its run as --split_from, to keep what that held out.")


def _input_files(job: Job, folder: DataFolder) -> list[Path]:
    """List the files in an option's folder that the job reads."""
    option, root = folder.option, folder.root
    try:
        if is_mltable(folder.given):
            return list(_mltable_files(root))
        if option == "dataset_name":
            return _dataset_files(root, job.config.dataset_config_name)
        if option == "unlabelled_file":
            return unlabelled_files(root)
        alone: dict[str, Any] = {option: root}
        return files_of_split(replace(job.config, **alone), option.removesuffix("_file"))
    except NoDataFiles:
        if job.script and (files := files_under(root)):  # nothing here is for `train`, so it is all for the script
            return files
        raise


def _dataset_files(folder: Path, config_name: str | None) -> list[Path]:
    """List the files that `datasets` loads from a folder, and the README, whose header may describe them."""
    import datasets

    try:
        with silenced("datasets"):
            by_split = datasets.load_dataset_builder(str(folder), config_name).config.data_files
    except Exception as error:  # each builder raises its own kinds
        raise InputError(f"Cannot load the data set {folder}: {first_line(error)} Check --dataset_name.") from error
    # It names a file by its real path, which for a link lies elsewhere.
    loaded = {Path(file).resolve() for files in by_split.values() for file in files}
    return [file for file in files_under(folder) if file.resolve() in loaded or file == folder / "README.md"]


def _mltable_files(folder: Path) -> Iterator[Path]:
    """List an MLTable's own file, and the files below it that its `paths` name."""
    yield (table := folder / TABLE_FILE)
    try:
        entries = (yaml.safe_load(table.read_bytes()) or {}).get("paths", [])
        paths = [(kind, str(path)) for entry in entries for kind, path in entry.items()]
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise InputError(f"{table} is no MLTable ({first_line(error)}). Check its `paths`.") from None
    for kind, path in paths:
        if "://" in path or path.startswith("azureml:"):
            continue
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise InputError(f"{table} names {path}, which the nodes will not have. Move it into {folder}.")
        for name in glob.glob(path, root_dir=folder, recursive=True) if kind == "pattern" else [path]:  # noqa: PTH207
            if (folder / name).is_file():
                yield folder / name
            elif kind == "folder":
                yield from files_under(folder / name)
