"""A job's options as words of a shell command, with the inputs that they name."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from ner_trainer.azure.job import MODEL_OPTIONS, Job, is_job_input, is_remote
from ner_trainer.azure.node import MODEL_PREFIX, TABLE_FILE, TABLE_PREFIX, VALUE_PREFIX
from ner_trainer.commands.doctor import OPTIONS as DOCTOR_OPTIONS
from ner_trainer.data.inputs import with_files_beside
from ner_trainer.data.records import ReadOptions
from ner_trainer.errors import InputError
from ner_trainer.manifest import (
    CARDS,
    FINGERPRINTS_FILE,
    FINGERPRINTS_SUFFIX,
    find_fingerprints,
    find_model,
    list_model_files,
)
from ner_trainer.storage import Files, read_json
from ner_trainer.tasks import SETTINGS_KEY

OUTPUT_OPTIONS = ("output_dir", "checkpoint_dir")  # these become named outputs
SPLIT_OPTIONS = ("train_file", "validation_file", "test_file")
LABELLED_OPTIONS = (*SPLIT_OPTIONS, "partial_file")
FILE_OPTIONS = ("terms", "corrections")  # these take no folder
REGISTRY_ASSET = r"azureml://registries/[\w.-]+/(?:models|data)/[\w.-]+/(?:versions|labels)/[\w.-]+"
ASSET = re.compile(rf"(azureml:[\w.-]+[:@][\w.-]+|{REGISTRY_ASSET})(/[\w./ -]*)?", re.ASCII)
# Azure rewrites the command before a shell sees it, and does not say what it does with quotes, `$` or newlines.
SAFE_IN_COMMAND = re.compile(r"(?!-)[\w .,:/@+=-]+", re.ASCII)
BRAT_SUFFIXES = (".txt", ".ann")
MODEL_OF_A_RUN = re.compile(r"(\w+://.+/run)/model/?")  # in a job's output `run`


class DataFolder(NamedTuple):
    """A local folder of data, of which a job uploads the files that it reads."""

    option: str
    given: Path  # what the option names: the folder, or the MLTable in it

    @property
    def root(self) -> Path:
        return self.given if self.given.is_dir() else self.given.parent


def is_mltable(value: object) -> bool:
    """Tell whether a path or an address names an MLTable's own file."""
    return Path(str(value)).name == TABLE_FILE


def placeholder(reference: str, subpath: str = "") -> str:
    """Return a quoted `${{...}}`, which Azure replaces by the path of an input or an output."""
    return "'${{" + reference + "}}" + subpath + "'"


def safe_name(path: Path) -> str:
    """Return a file's name in characters that need no quoting, since Azure pastes it into the command."""
    return re.sub(r"[^\w.-]|^[.-]", "_", path.name, flags=re.ASCII)


def local_baseline(job: Job) -> Path | None:
    """Return the folder of the job's baseline, if that is on this machine. It may be named by the run that holds it."""
    if not job.baseline or is_remote(job.baseline):
        return None
    path = os.path.expanduser(job.baseline)  # noqa: PTH111 (os.path answers "no" where pathlib raises)
    return find_model(Path(path)) if is_job_input("baseline", path) or os.path.exists(path) else None  # noqa: PTH110


class Arguments:
    """The options that differ from their defaults, as words of a shell command, with the inputs that they name."""

    def __init__(self, job: Job) -> None:
        self.inputs: dict[str, dict[str, str]] = {}
        self.files: dict[str, Path | bytes] = {}  # those that an option names, by their paths in the job's folder
        self.folders: dict[str, DataFolder] = {}  # by input; `staged_inputs` picks the files in them
        self.read_options = ReadOptions.of(job.config)
        self.is_for_a_script = job.script is not None
        self.options: dict[str, str] = {}  # for each input, the option that names it
        self.paths: dict[str, list[str]] = {}  # for each option that names inputs, the words that stand for them
        self.flags: dict[str, str] = {}  # for each option, its flag and its value
        self.values: dict[str, str] = {}  # those that the node fills in
        for declared in fields(job.config):
            name, value = declared.name, getattr(job.config, declared.name)
            # The precision is always stated, so that a rehearsal can replace it.
            # Where `auto` means fp16 it stays `auto`, since T5 would overflow.
            stated = name == "mixed_precision" and not job.script
            if stated and job.precision != "fp16":
                value = job.precision
            unwanted = name in OUTPUT_OPTIONS or (job.doctor and name not in DOCTOR_OPTIONS)
            # A run may replace a default model that it was not told to take.
            is_default = not job.config.states_model if name == "model_name_or_path" else value == declared.default
            if job.sweep and name in job.sweep.space:
                self.flags[name] = f"--{name} ${{{{search_space.{name}}}}}"
            elif unwanted or (is_default and not stated):
                continue
            elif is_job_input(name, value):
                words = self._add_inputs(name, value if isinstance(value, tuple) else [value])
                self.flags[name] = "\n".join(f"--{name} {word}" for word in words)
            else:
                word = self._literal_word(name, str(value).lower() if isinstance(value, bool) else str(value))
                # After a space, a value that starts with a dash would be read as a flag.
                self.flags[name] = f"--{name}{'=' if str(value).startswith('-') else ' '}{word}"
        self.baseline = self._baseline_word(str(local_baseline(job) or job.baseline)) if job.baseline else ""
        self.script_words = [
            text if re.fullmatch(r"-[\w=.-]*", text, re.ASCII) else self._literal_word(f"argument_{number}", text)
            for number, text in enumerate(job.script_arguments, 1)
        ]

    @property
    def has_mltables(self) -> bool:
        return any(word.startswith(TABLE_PREFIX) for words in self.paths.values() for word in words)

    def flags_for(self, names: list[str]) -> list[str]:
        """Return the flags, with their values, of those of these options that the job sets."""
        return [flag for name, flag in self.flags.items() if name in names]

    def _literal_word(self, name: str, text: str) -> str:
        """Return the shell word for a value. One that is unsafe in a command is left for the node to fill in."""
        if SAFE_IN_COMMAND.fullmatch(text):
            return shlex.quote(text)
        self.values[name] = text
        return VALUE_PREFIX + name

    def _baseline_word(self, model: str) -> str:
        """Return the shell word for the baseline: an input, or a name on the hub."""
        if is_job_input("baseline", model):
            return self._add_inputs("baseline", [model])[0]
        return self._literal_word("baseline", model)

    def _add_inputs(self, option: str, values: Sequence[str]) -> list[str]:
        """Declare an input for each of an option's values, as train_file and train_file_2. Return their words."""
        words = self.paths[option] = []
        for number, value in enumerate(values, 1):
            if option in FILE_OPTIONS and (is_mltable(value) or value.endswith("/") or os.path.isdir(value)):  # noqa: PTH112
                raise InputError(f"--{option} {value} is a folder or an MLTable. Pass --{option} for each file in it.")
            name = option if number == 1 else f"{option}_{number}"
            self.options[name] = option
            words.append((self._add_remote_input if is_remote(value) else self._add_local_input)(name, value))
        return words

    def _add_local_input(self, name: str, given: str) -> str:
        """Declare a local file or folder as an input, note what to copy, and return the shell word for it."""
        option, path = self.options[name], Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for ~user)
        if not path.exists():
            raise InputError(
                f"--{option} {path} does not exist. A job takes a file, a folder or azureml:NAME:VERSION, and no glob."
            )
        kind, place, subpath = "uri_folder", f"inputs/{name}", ""
        if option in MODEL_OPTIONS:
            files = _model_and_fingerprints(option, path)
            subpath = "" if "config.json" in files else "/model"
        elif option == "split_from":
            kind, files = "uri_file", {FINGERPRINTS_FILE: _fingerprints_of_split(path)}
        elif path.is_dir() or is_mltable(path):
            kind, files = "uri_folder" if path.is_dir() else "mltable", {}
            self.folders[name] = DataFolder(option, path)
        elif option in LABELLED_OPTIONS and len(read := with_files_beside([path], self.read_options)) > 1:
            # brat's two files must keep one name between them, and Azure's labels file has the names of its texts.
            renamed, subpath = read if path.suffix.lower() in BRAT_SUFFIXES else [path], f"/{safe_name(path)}"
            files = {
                safe_name(file) if file in renamed else file.relative_to(path.parent).as_posix(): file for file in read
            }
        else:
            kind, files = "uri_file", {safe_name(path): path}
        self.files |= {f"{place}/{name_there}": file for name_there, file in files.items()}
        return self._add_input(name, kind, f"{place}/{next(iter(files))}" if kind == "uri_file" else place, subpath)

    def _add_remote_input(self, name: str, address: str) -> str:
        """Declare an address on Azure as an input, and return the shell word for it.

        Azure wants an input's type stated, so a slash after an asset's version marks it as a folder.
        """
        option, subpath = self.options[name], ""
        if re.match(r"azureml:[\w.-]+:latest(/|$)", address):
            raise InputError(f"--{option} cannot be {address}. Write @latest for the newest version.")
        if asset := ASSET.fullmatch(address):
            address, subpath = asset[1], asset[2] or ""
        elif not re.fullmatch(r"(?!azureml://registries/)\w+://[^'\n]+", address):
            raise InputError(
                f"--{option} cannot be {address!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
                "azureml://registries/REGISTRY/KIND/NAME/versions/VERSION or azureml://datastores/STORE/paths/PATH, "
                "with no quote in it. KIND is models or data."
            )
        if option in MODEL_OPTIONS:
            kind = "custom_model" if asset or "/models/" in address.partition("/paths/")[0] else "uri_folder"
            if run := MODEL_OF_A_RUN.fullmatch(address):  # the whole run, for the fingerprints beside its model
                address, subpath = f"{run[1]}/", "/model"
        elif option == "split_from" and not asset:
            address = re.sub(r"/model/?$", f"/{FINGERPRINTS_FILE}", address)
            kind = "uri_file" if address.endswith(FINGERPRINTS_SUFFIX) else "uri_folder"
        elif subpath == f"/{TABLE_FILE}" or (not asset and is_mltable(address)):
            kind, address, subpath = "mltable", address if asset else address.removesuffix(TABLE_FILE), ""
        else:
            kind = "uri_folder" if subpath or address.endswith("/") else "uri_file"
        return self._add_input(name, kind, address, subpath.rstrip("/"))

    def _add_input(self, name: str, kind: str, path: str, subpath: str) -> str:
        """Declare an input of this type, and return the shell word for it, or for `subpath` inside it."""
        # Downloaded, not mounted: every rank reads all of it, and safetensors maps its files into memory.
        # For an MLTable the node gets only the address, the one mode that serves tabular assets of every age.
        self.inputs[name] = {"type": kind, "path": path, "mode": "direct" if kind == "mltable" else "download"}
        # A script may read any layout, but it never gets the baseline.
        is_searched = name == "baseline" or (kind == "custom_model" and not self.is_for_a_script)
        needs_search = is_searched and is_remote(path) and not subpath
        prefix = TABLE_PREFIX if kind == "mltable" or is_mltable(subpath) else MODEL_PREFIX if needs_search else ""
        return prefix + placeholder(f"inputs.{name}", subpath.removesuffix(f"/{TABLE_FILE}"))


def _model_and_fingerprints(option: str, folder: Path) -> Files:
    """Return a model's files without its card, by their paths in its input. With fingerprints, it lies in model/."""
    files = {name: path for name, path in list_model_files(folder).items() if name not in CARDS}
    if "config.json" not in files:
        raise InputError(f"--{option} {folder} has no config.json. Name the folder of the model itself.")
    if SETTINGS_KEY not in (read_json(files["config.json"]) or {}):
        return files
    from ner_trainer.commands.earlier_runs import fingerprints_of  # loads torch

    if not (fingerprints := fingerprints_of(str(folder))):
        return files
    beside = _file_holding(fingerprints.to_bytes(), find_fingerprints(folder))
    return {**{f"model/{name}": path for name, path in files.items()}, FINGERPRINTS_FILE: beside}


def _fingerprints_of_split(path: Path) -> Path | bytes:
    """Return what to upload for --split_from: the fingerprints that `train` would take here, and none of the text."""
    from ner_trainer.commands.earlier_runs import read_split_from  # loads torch

    content = read_split_from(str(path)).to_bytes()
    return _file_holding(content, [path, path / FINGERPRINTS_FILE, *find_fingerprints(path)])


def _file_holding(content: bytes, files: Sequence[Path]) -> Path | bytes:
    """Return the file that has this content, so that its copy is as private. An older run has none."""
    return next((file for file in files if file.is_file() and file.read_bytes() == content), content)
