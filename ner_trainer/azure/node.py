"""MERGED."""

from __future__ import annotations

import json
import operator
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from ner_trainer.errors import InputError, first_line
from ner_trainer.versions import installed_version, name_of, release

# --- was azure/node/__init__.py
# What a node does before a job's command, where the job needs it: `python -m ner_trainer.azure.node COMMAND...`.
#
# It checks the environment, fills in the words that a shell cannot be trusted with, and becomes the command. It has to
# run in an environment that will not do, so it imports nothing from outside the standard library before that check.

SETTINGS_FILE = "node.json"  # in the job's code
# A word with one of these in front stands for something else. No value of a user's gets into a command with a % in it.
VALUE, TABLE, MODEL = "value%", "table%", "model%"


# --- was azure/node/requirements.py
# Whether an environment that the job did not build has what the job needs.

MIN_PYTHON = "3.10"
REHEARSING = "NER_TRAINER_REHEARSAL"  # as in config.py, which an old Python cannot import
BOUNDS = {">=": operator.ge, "<": operator.lt}


def check_requirements(requirements: list[str]) -> None:
    if os.environ.get(REHEARSING):
        print("A rehearsal does not run in the job's environment, so that is not checked.", file=sys.stderr)
        return
    versions = {line: installed_version(name_of(line)) for line in requirements}
    unmet = [line for line, version in versions.items() if not (version and _allows(line, version))]
    absent = [name_of(line) for line in unmet if not versions[line]]
    found = [f"has {name_of(line)} {versions[line]}" for line in unmet if versions[line]]
    found += [f"lacks {', '.join(absent)}"] if absent else []
    fix = "pip install " + " ".join(f'"{line}"' for line in unmet)
    if release(python := platform.python_version()) < release(MIN_PYTHON):
        found, fix = [f"has Python {python}"], f"Python {MIN_PYTHON} or later"
    if found:
        raise InputError(
            f"The job's environment will not do: it {'; it '.join(found)}. "
            f"Pass another --environment, or build on this one with: {fix}"
        )


def _allows(requirement: str, version: str) -> bool:
    return all(BOUNDS[kind](release(version), release(to)) for kind, to in re.findall(r"(>=|<)([\d.]+)", requirement))


# --- was azure/node/inputs.py
# Inputs that Azure delivers in a form that `train` does not read.

TABLE_FILE = "MLTable"
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "*.model")


def save_table(address: str) -> str:
    """The rows of an MLTable as a Parquet file, or the files that it lists."""
    if "://" not in address and not Path(address, TABLE_FILE).is_file():  # a rehearsal's stand-in
        return address
    try:
        import mltable
    except ImportError:
        raise InputError(
            "Reading an MLTable needs mltable, which is not installed. To rehearse without it, pass "
            "--input NAME=A_PLAIN_FILE."
        ) from None
    folder = _new_folder("table")
    try:
        rows = mltable.load(address).to_pandas_dataframe()
        if len(rows) and hasattr(rows.iloc[0].get("Path"), "resource_identifier"):
            return _save_files(list(rows["Path"]), folder)
        rows.to_parquet(folder / "rows.parquet", index=False)
    except Exception as error:  # mltable's errors share no other base
        raise InputError(
            f"Cannot read the MLTable {address}: {' '.join(str(error).split()) or first_line(error)} "
            "Check its paths, and that the job's identity may read them."
        ) from error
    return str(folder / "rows.parquet")


def _save_files(streams: list[Any], folder: Path) -> str:
    """They keep their places below the folder that they share, since those may name a split."""
    paths = [PurePosixPath(stream.resource_identifier).parts for stream in streams]
    shared = next((depth for depth, names in enumerate(zip(*paths)) if len(set(names)) > 1), len(paths[0]) - 1)  # noqa: B905
    for number, stream in enumerate(streams):
        target = folder.joinpath(*paths[number][shared:])
        target.parent.mkdir(parents=True, exist_ok=True)
        with stream.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return str(target if len(streams) == 1 else folder)


def find_model(asset: str) -> str:
    """A registered model may lie anywhere in its asset, and MLflow keeps its tokenizer in a folder of its own."""
    root = Path(asset)
    models = [folder for folder in _holding(root, WEIGHTS) if (folder / "config.json").is_file()]
    outermost = [folder for folder in models if not set(folder.parents) & set(models)]
    if len(outermost) != 1:
        listing = " and ".join(f"/{folder.relative_to(root)}" for folder in outermost)
        raise InputError(
            f"The registered model holds several ({listing}). Put one of those after its address."
            if outermost
            else "The registered model has no folder with a config.json and weights. Name a Hugging Face model."
        )
    [model], tokenizers = outermost, _holding(root, TOKENIZER)
    if model in tokenizers or len(tokenizers) != 1:
        return str(model)
    joined = _new_folder("model")
    for name, path in {path.name: path for folder in (*tokenizers, model) for path in folder.iterdir()}.items():
        (joined / name).symlink_to(path.absolute())
    return str(joined)


def _holding(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path.parent for pattern in patterns for path in root.rglob(pattern)})


def _new_folder(kind: str) -> Path:
    """Each process has its own, in the working folder, which goes with the node."""
    return Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=Path.cwd()))


# --- was azure/node/__main__.py

MARKED = re.compile(rf"(--\w+=)?({VALUE}|{TABLE}|{MODEL})(.*)", re.DOTALL)


def main(command: list[str]) -> None:
    settings = json.loads(Path(SETTINGS_FILE).read_bytes())
    if settings["check"] or not command:
        check_requirements(settings["requirements"])
    if not command:
        print("This environment will do.")
        return
    readers = {VALUE: settings["values"].__getitem__, TABLE: save_table, MODEL: find_model}
    words = [(found[1] or "") + readers[found[2]](found[3]) if (found := MARKED.match(w)) else w for w in command]
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise InputError(f"Cannot start {words[0]}: {error.strerror}. Put it on the environment's PATH.") from None


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
