"""Which local files a job uploads: those that training will read, and none that only lie beside them."""

import glob
from collections.abc import Iterator
from pathlib import Path

import yaml

from ner_trainer.azure.arguments import MODEL_OPTIONS, Arguments, is_table
from ner_trainer.azure.job import Job
from ner_trainer.azure.node.inputs import TABLE_FILE
from ner_trainer.azure.snapshot import files_in
from ner_trainer.console import counted, file_size, log, silenced
from ner_trainer.data.discovery import NoDataFiles, files_under
from ner_trainer.data.inputs import files_of_split, unlabelled_files
from ner_trainer.errors import InputError, first_line
from ner_trainer.manifest import listed
from ner_trainer.model_files import CARDS, files_of_model


def staged_inputs(job: Job, arguments: Arguments) -> dict[str, Path]:
    """Return the files to copy, by their paths in the job's folder."""
    staged = dict(arguments.files)
    for option, folder in arguments.folders.items():
        files = _files_read(job, option, folder)
        staged |= {f"inputs/{option}/{file.relative_to(folder).as_posix()}": file for file in files}
    return staged


def report_inputs(job: Job, arguments: Arguments, staged: dict[str, Path], inputs_folder: Path) -> None:
    """Say how many files each input uploads and how large they are, and which ones stay here."""
    for option in arguments.inputs:
        if not (inputs_folder / option).is_dir() or not (files := files_in(inputs_folder / option)):
            continue  # it is stored on Azure
        size = file_size(sum(file.stat().st_size for file in files))
        log.info(f"--{option} will upload {counted(len(files), 'file')}, {size}, from {inputs_folder / option}")
        names = (file.relative_to(inputs_folder.parent).as_posix() for file in files)
        if added := [name for name in names if name not in staged]:
            log.warning(f"That includes what you have added there: {listed(added)}.")
        if (folder := arguments.folders.get(option)) and option not in MODEL_OPTIONS:
            unread = sorted(set(files_under(folder)).difference(staged.values(), files))
            if unread_names := [str(file.relative_to(folder)) for file in unread]:
                advice = f" If the script reads any, copy it into {inputs_folder / option}." if job.script else ""
                log.info(f"Not uploaded, since `train` does not read them: {listed(unread_names)}.{advice}")


def _files_read(job: Job, option: str, folder: Path) -> list[Path]:
    """List the files in an option's folder that the job reads."""
    config = job.config
    try:
        if option in MODEL_OPTIONS:
            return _files_of_model(option, folder)
        if is_table(getattr(config, option)):
            return list(_files_of_table(folder))
        if option == "dataset_name":
            return _files_of_dataset(folder, config.dataset_config_name)
        if option == "unlabelled_file":
            return unlabelled_files(folder)
        return files_of_split(config, option.removesuffix("_file"))
    except NoDataFiles:
        if job.script and (files := files_under(folder)):  # nothing here is for `train`, so it is all for the script
            return files
        raise


def _files_of_model(option: str, folder: Path) -> list[Path]:
    if "config.json" not in (files := files_of_model(folder)):
        raise InputError(f"--{option} {folder} has no config.json. Name the folder of the model itself.")
    return [path for name, path in files.items() if name not in CARDS]


def _files_of_dataset(folder: Path, config_name: str | None) -> list[Path]:
    """Ask `datasets` which files it loads. The README's header may describe them, so it goes along."""
    import datasets

    try:
        with silenced("datasets"):
            by_split = datasets.load_dataset_builder(str(folder), config_name).config.data_files
    except Exception as error:  # each builder raises its own kinds
        raise InputError(f"Cannot load the data set {folder}: {first_line(error)} Check --dataset_name.") from error
    # It names a file by its real path, which for a link lies elsewhere.
    loaded = {Path(file).resolve() for files in by_split.values() for file in files}
    return [file for file in files_under(folder) if file.resolve() in loaded or file == folder / "README.md"]


def _files_of_table(folder: Path) -> Iterator[Path]:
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
