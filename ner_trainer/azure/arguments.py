"""A job's options as words of a shell command, with the inputs and the files that those words refer to."""

import os
import re
import shlex
from dataclasses import fields
from pathlib import Path

from ner_trainer.azure.job import Job
from ner_trainer.azure.node import MODEL, TABLE, VALUE
from ner_trainer.azure.node.inputs import TABLE_FILE
from ner_trainer.config import TASKS, TrainConfig
from ner_trainer.data.inputs import with_files_beside
from ner_trainer.data.records import ReadOptions
from ner_trainer.diagnosis import OPTIONS as DOCTOR_OPTIONS
from ner_trainer.errors import InputError
from ner_trainer.option_values import allowed_by

OUTPUT_OPTIONS = ("output_dir", "checkpoint_dir")  # these become named outputs
MODEL_OPTIONS = ("model_name_or_path", "teacher")
LABELLED_OPTIONS = ("train_file", "validation_file", "test_file")
REMOTE_PREFIXES = ("azureml:", "https://", "wasbs://", "abfss://")
IN_A_REGISTRY = r"azureml://registries/[\w.-]+/(?:models|data)/[\w.-]+/(?:versions|labels)/[\w.-]+"
ASSET = re.compile(rf"(azureml:[\w.-]+[:@][\w.-]+|{IN_A_REGISTRY})(/[\w./ -]*)?", re.ASCII)
PATH_OPTIONS = {declared.name for declared in fields(TrainConfig) if os.PathLike in allowed_by(declared.type)}
# Azure rewrites the command before a shell sees it, and does not say what it does with quotes, `$` or newlines.
SAFE_IN_COMMAND = re.compile(r"(?!-)[\w .,:/@+=-]+", re.ASCII)
BRAT_SUFFIXES = (".txt", ".ann")


def is_remote(value: object) -> bool:
    return str(value).startswith(REMOTE_PREFIXES)


def is_table(value: object) -> bool:
    return Path(str(value)).name == TABLE_FILE


def is_marked(words: str) -> bool:
    return any(mark in words for mark in (VALUE, TABLE, MODEL))


def placeholder(reference: str, below: str = "") -> str:
    return "'${{" + reference + "}}" + below + "'"


def safe_name(path: Path) -> str:
    """The node's path to an input ends in the file's name, and is pasted into the command."""
    return re.sub(r"[^\w.-]|^[.-]", "_", path.name, flags=re.ASCII)


class Arguments:
    """Holds the options that differ from their defaults."""

    def __init__(self, job: Job) -> None:
        self.inputs: dict[str, dict[str, str]] = {}
        self.files: dict[str, Path] = {}  # those that an option names, by their paths in the job's folder
        self.folders: dict[str, Path] = {}  # by option; `staging` picks the files in them
        self.read_options = ReadOptions.of(job.config)
        self.is_for_a_script = job.script is not None
        self.paths: dict[str, str] = {}  # for each input, the word that stands for it
        self.flags: dict[str, str] = {}
        self.values: dict[str, str] = {}  # those that the node fills in
        for declared in fields(job.config):
            name, value = declared.name, getattr(job.config, declared.name)
            # Stated, so that a rehearsal can replace it. Where it means fp16, `auto` stays: T5 would overflow.
            stated = name == "mixed_precision" and not job.script
            if stated and job.precision != "fp16":
                value = job.precision
            unwanted = name in OUTPUT_OPTIONS or (job.doctor and name not in DOCTOR_OPTIONS)
            default = TASKS[job.config.task].default_model if name == "model_name_or_path" else declared.default
            if job.sweep and name in job.sweep.space:
                self.flags[name] = f"--{name} ${{{{search_space.{name}}}}}"
            elif unwanted or (value == default and not stated):
                continue
            elif is_input(name, value):
                self.paths[name] = self._remote(name, value) if is_remote(value) else self._local(name, Path(value))
                self.flags[name] = f"--{name} {self.paths[name]}"
            else:
                word = self._literal(name, str(value).lower() if isinstance(value, bool) else str(value))
                # After a space, a value that starts with a dash would be read as a flag.
                self.flags[name] = f"--{name}{'=' if str(value).startswith('-') else ' '}{word}"
        self.for_script = [
            text if re.fullmatch(r"-[\w=.-]*", text, re.ASCII) else self._literal(f"argument_{number}", text)
            for number, text in enumerate(job.script_arguments, 1)
        ]

    @property
    def has_tables(self) -> bool:
        return any(word.startswith(TABLE) for word in self.paths.values())

    def flags_among(self, names: list[str]) -> list[str]:
        return [flag for name, flag in self.flags.items() if name in names]

    def _literal(self, name: str, text: str) -> str:
        if SAFE_IN_COMMAND.fullmatch(text):
            return shlex.quote(text)
        self.values[name] = text
        return VALUE + name

    def _local(self, name: str, path: Path) -> str:
        path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)
        if not path.exists():
            raise InputError(
                f"--{name} {path} does not exist. A job takes a file, a folder or azureml:NAME:VERSION, and no glob."
            )
        place, below = f"inputs/{name}", ""
        if path.is_dir():
            kind, self.folders[name] = "uri_folder", path
        elif is_table(path):
            kind, self.folders[name] = "mltable", path.parent
        elif name in LABELLED_OPTIONS and len(files := with_files_beside([path], self.read_options)) > 1:
            kind, below = "uri_folder", f"/{safe_name(path)}"
            # brat's two files must keep one name between them, and Azure's labels file has the names of its texts.
            renamed = files if path.suffix.lower() in BRAT_SUFFIXES else [path]
            for file in files:
                name_there = safe_name(file) if file in renamed else file.relative_to(path.parent).as_posix()
                self.files[f"{place}/{name_there}"] = file
        else:
            kind, place = "uri_file", f"{place}/{safe_name(path)}"
            self.files[place] = path
        return self._add_input(name, kind, place, below)

    def _remote(self, name: str, address: str) -> str:
        """Azure wants an input's type stated, so a slash after an asset's version marks it as a folder."""
        below = ""
        if re.match(r"azureml:[\w.-]+:latest(/|$)", address):
            raise InputError(f"--{name} cannot be {address}. Write @latest for the newest version.")
        if asset := ASSET.fullmatch(address):
            address, below = asset[1], asset[2] or ""
        elif not re.fullmatch(r"(?!azureml://registries/)\w+://[^'\n]+", address):
            raise InputError(
                f"--{name} cannot be {address!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
                "azureml://registries/REGISTRY/KIND/NAME/versions/VERSION or azureml://datastores/STORE/paths/PATH, "
                "with no quote in it. KIND is models or data."
            )
        if name in MODEL_OPTIONS:
            kind = "custom_model" if asset or "/models/" in address.partition("/paths/")[0] else "uri_folder"
        elif below == f"/{TABLE_FILE}" or (not asset and is_table(address)):
            kind, address, below = "mltable", address if asset else address.removesuffix(TABLE_FILE), ""
        else:
            kind = "uri_folder" if below or address.endswith("/") else "uri_file"
        return self._add_input(name, kind, address, below.rstrip("/"))

    def _add_input(self, name: str, kind: str, path: str, below: str) -> str:
        # Downloaded, not mounted: every rank reads all of it, and safetensors maps its files into memory.
        # Of a table the node gets only the address, which is the one mode that serves tabular assets of every age.
        self.inputs[name] = {"type": kind, "path": path, "mode": "direct" if kind == "mltable" else "download"}
        is_searched = kind == "custom_model" and not (below or self.is_for_a_script)  # which may read any layout
        mark = TABLE if kind == "mltable" or is_table(below) else MODEL if is_searched else ""
        return mark + placeholder(f"inputs.{name}", below.removesuffix(f"/{TABLE_FILE}"))


def is_input(name: str, value: object) -> bool:
    text = str(value)
    if name in (*MODEL_OPTIONS, "dataset_name"):  # any other value is a name on the hub
        return is_remote(text) or text.startswith((".", "/", "~")) or Path(text).is_dir()
    if name == "label_names":  # any other value is the list itself
        return is_remote(text) or os.path.isfile(text)  # noqa: PTH113 (pathlib raises for a name that long)
    return name in PATH_OPTIONS
