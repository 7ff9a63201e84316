"""A job's options as words of a shell command, with the inputs that they name."""

import os
import re
import shlex
from dataclasses import fields
from pathlib import Path

from ner_trainer.azure.job import MODEL_OPTIONS, Job, is_job_input, is_remote
from ner_trainer.azure.node import MODEL_PREFIX, TABLE_FILE, TABLE_PREFIX, VALUE_PREFIX
from ner_trainer.commands.doctor import OPTIONS as DOCTOR_OPTIONS
from ner_trainer.config import TASKS
from ner_trainer.data.inputs import with_files_beside
from ner_trainer.data.records import ReadOptions
from ner_trainer.errors import InputError

OUTPUT_OPTIONS = ("output_dir", "checkpoint_dir")  # these become named outputs
LABELLED_OPTIONS = ("train_file", "validation_file", "test_file")
REGISTRY_ASSET = r"azureml://registries/[\w.-]+/(?:models|data)/[\w.-]+/(?:versions|labels)/[\w.-]+"
ASSET = re.compile(rf"(azureml:[\w.-]+[:@][\w.-]+|{REGISTRY_ASSET})(/[\w./ -]*)?", re.ASCII)
# Azure rewrites the command before a shell sees it, and does not say what it does with quotes, `$` or newlines.
SAFE_IN_COMMAND = re.compile(r"(?!-)[\w .,:/@+=-]+", re.ASCII)
BRAT_SUFFIXES = (".txt", ".ann")


def is_mltable(value: object) -> bool:
    """Tell whether a path or an address names an MLTable's own file."""
    return Path(str(value)).name == TABLE_FILE


def placeholder(reference: str, subpath: str = "") -> str:
    """Return a quoted `${{...}}`, which Azure replaces by the path of an input or an output."""
    return "'${{" + reference + "}}" + subpath + "'"


def safe_name(path: Path) -> str:
    """Return a file's name in characters that need no quoting, since Azure pastes it into the command."""
    return re.sub(r"[^\w.-]|^[.-]", "_", path.name, flags=re.ASCII)


class Arguments:
    """The options that differ from their defaults, as words of a shell command, with the inputs that they name."""

    def __init__(self, job: Job) -> None:
        self.inputs: dict[str, dict[str, str]] = {}
        self.files: dict[str, Path] = {}  # those that an option names, by their paths in the job's folder
        self.folders: dict[str, Path] = {}  # by option; `staged_inputs` picks the files in them
        self.read_options = ReadOptions.of(job.config)
        self.is_for_a_script = job.script is not None
        self.paths: dict[str, str] = {}  # for each input, the word that stands for it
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
            default = TASKS[job.config.task].default_model if name == "model_name_or_path" else declared.default
            if job.sweep and name in job.sweep.space:
                self.flags[name] = f"--{name} ${{{{search_space.{name}}}}}"
            elif unwanted or (value == default and not stated):
                continue
            elif is_job_input(name, value):
                add_input = self._add_remote_input if is_remote(value) else self._add_local_input
                self.paths[name] = add_input(name, value)
                self.flags[name] = f"--{name} {self.paths[name]}"
            else:
                word = self._literal_word(name, str(value).lower() if isinstance(value, bool) else str(value))
                # After a space, a value that starts with a dash would be read as a flag.
                self.flags[name] = f"--{name}{'=' if str(value).startswith('-') else ' '}{word}"
        self.script_words = [
            text if re.fullmatch(r"-[\w=.-]*", text, re.ASCII) else self._literal_word(f"argument_{number}", text)
            for number, text in enumerate(job.script_arguments, 1)
        ]

    @property
    def has_mltables(self) -> bool:
        return any(word.startswith(TABLE_PREFIX) for word in self.paths.values())

    def flags_for(self, names: list[str]) -> list[str]:
        """Return the flags, with their values, of those of these options that the job sets."""
        return [flag for name, flag in self.flags.items() if name in names]

    def _literal_word(self, name: str, text: str) -> str:
        """Return the shell word for a value. One that is unsafe in a command is left for the node to fill in."""
        if SAFE_IN_COMMAND.fullmatch(text):
            return shlex.quote(text)
        self.values[name] = text
        return VALUE_PREFIX + name

    def _add_local_input(self, name: str, given: str) -> str:
        """Declare a local file or folder as an input, note what to copy, and return the shell word for it."""
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
        if not path.exists():
            raise InputError(
                f"--{name} {path} does not exist. A job takes a file, a folder or azureml:NAME:VERSION, and no glob."
            )
        place, subpath = f"inputs/{name}", ""
        if path.is_dir():
            kind, self.folders[name] = "uri_folder", path
        elif is_mltable(path):
            kind, self.folders[name] = "mltable", path.parent
        elif name in LABELLED_OPTIONS and len(files := with_files_beside([path], self.read_options)) > 1:
            kind, subpath = "uri_folder", f"/{safe_name(path)}"
            # brat's two files must keep one name between them, and Azure's labels file has the names of its texts.
            renamed = files if path.suffix.lower() in BRAT_SUFFIXES else [path]
            for file in files:
                name_there = safe_name(file) if file in renamed else file.relative_to(path.parent).as_posix()
                self.files[f"{place}/{name_there}"] = file
        else:
            kind, place = "uri_file", f"{place}/{safe_name(path)}"
            self.files[place] = path
        return self._add_input(name, kind, place, subpath)

    def _add_remote_input(self, name: str, address: str) -> str:
        """Declare an address on Azure as an input, and return the shell word for it.

        Azure wants an input's type stated, so a slash after an asset's version marks it as a folder.
        """
        subpath = ""
        if re.match(r"azureml:[\w.-]+:latest(/|$)", address):
            raise InputError(f"--{name} cannot be {address}. Write @latest for the newest version.")
        if asset := ASSET.fullmatch(address):
            address, subpath = asset[1], asset[2] or ""
        elif not re.fullmatch(r"(?!azureml://registries/)\w+://[^'\n]+", address):
            raise InputError(
                f"--{name} cannot be {address!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
                "azureml://registries/REGISTRY/KIND/NAME/versions/VERSION or azureml://datastores/STORE/paths/PATH, "
                "with no quote in it. KIND is models or data."
            )
        if name in MODEL_OPTIONS:
            kind = "custom_model" if asset or "/models/" in address.partition("/paths/")[0] else "uri_folder"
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
        needs_search = kind == "custom_model" and not (subpath or self.is_for_a_script)  # a script may read any layout
        prefix = TABLE_PREFIX if kind == "mltable" or is_mltable(subpath) else MODEL_PREFIX if needs_search else ""
        return prefix + placeholder(f"inputs.{name}", subpath.removesuffix(f"/{TABLE_FILE}"))
