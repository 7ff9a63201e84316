"""What a node does before a job's command, where the job needs it: `python -m ner_trainer.azure.node COMMAND...`.

It checks the environment, fills in the words that a shell cannot be trusted with, and becomes the command. It has to
run in an environment that will not do, so it imports nothing from outside the standard library before that check.
"""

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

from ner_trainer.errors import InputError, first_line, installed_version, release, requirement_name

SETTINGS_FILE = "node.json"  # in the job's code
# A word with one of these in front stands for something else. No value of a user's gets into a command with a % in it.
VALUE_PREFIX, TABLE_PREFIX, MODEL_PREFIX = "value%", "table%", "model%"
PREFIXED_WORD = re.compile(rf"^(--\w+=)?({VALUE_PREFIX}|{TABLE_PREFIX}|{MODEL_PREFIX})(.*)", re.DOTALL)

MIN_PYTHON = "3.10"
REHEARSING = "NER_TRAINER_REHEARSAL"  # as in config.py, which an old Python cannot import
COMPARISONS = {">=": operator.ge, "<": operator.lt}

TABLE_FILE = "MLTable"
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "*.model")


def main(command: list[str]) -> None:
    """Check the environment, fill in the command's prefixed words, and replace this process by the command."""
    settings = json.loads(Path(SETTINGS_FILE).read_bytes())
    if settings["check"] or not command:
        check_requirements(settings["requirements"])
    if not command:
        print("This environment will do.")
        return
    readers = {
        VALUE_PREFIX: settings["values"].__getitem__,
        TABLE_PREFIX: save_table,
        MODEL_PREFIX: find_model_in_asset,
    }
    words = [PREFIXED_WORD.sub(lambda found: (found[1] or "") + readers[found[2]](found[3]), word) for word in command]
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise InputError(f"Cannot start {words[0]}: {error.strerror}. Put it on the environment's PATH.") from None


def check_requirements(requirements: list[str]) -> None:
    """Refuse an environment whose Python or packages do not meet the job's requirements."""
    if os.environ.get(REHEARSING):
        print("A rehearsal does not run in the job's environment, so that is not checked.", file=sys.stderr)
        return
    versions = {line: installed_version(requirement_name(line)) for line in requirements}
    unmet = [line for line, version in versions.items() if not (version and _satisfies_bounds(line, version))]
    absent = [requirement_name(line) for line in unmet if not versions[line]]
    found = [f"has {requirement_name(line)} {versions[line]}" for line in unmet if versions[line]]
    found += [f"lacks {', '.join(absent)}"] if absent else []
    fix = "pip install " + " ".join(f'"{line}"' for line in unmet)
    if release(python := platform.python_version()) < release(MIN_PYTHON):
        found, fix = [f"has Python {python}"], f"Python {MIN_PYTHON} or later"
    if found:
        raise InputError(
            f"The job's environment will not do: it {'; it '.join(found)}. "
            f"Pass another --environment, or build on this one with: {fix}"
        )


def _satisfies_bounds(requirement: str, version: str) -> bool:
    """Tell whether a version is within the >= and < bounds of a requirement."""
    bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
    return all(COMPARISONS[sign](release(version), release(bound)) for sign, bound in bounds)


def save_table(address: str) -> str:
    """Save an MLTable's rows as a Parquet file, or the files that it lists, and return the path."""
    if "://" not in address and not Path(address, TABLE_FILE).is_file():  # a rehearsal's stand-in
        return address
    try:
        import mltable
    except ImportError:
        raise InputError(
            "Reading an MLTable needs mltable, which is not installed. To rehearse without it, pass "
            "--input NAME=A_PLAIN_FILE."
        ) from None
    folder = _make_working_folder("table")
    try:
        rows = mltable.load(address).to_pandas_dataframe()
        if len(rows) and hasattr(rows.iloc[0].get("Path"), "resource_identifier"):
            return _save_listed_files(list(rows["Path"]), folder)
        rows.to_parquet(folder / "rows.parquet", index=False)
    except Exception as error:  # mltable's errors share no other base
        raise InputError(
            f"Cannot read the MLTable {address}: {' '.join(str(error).split()) or first_line(error)} "
            "Check its paths, and that the job's identity may read them."
        ) from error
    return str(folder / "rows.parquet")


def _save_listed_files(streams: list[Any], folder: Path) -> str:
    """Save an MLTable's files. They keep their paths below their common folder, since those may name a split."""
    paths = [PurePosixPath(stream.resource_identifier).parts for stream in streams]
    shared = next((depth for depth, names in enumerate(zip(*paths)) if len(set(names)) > 1), len(paths[0]) - 1)  # noqa: B905
    for number, stream in enumerate(streams):
        target = folder.joinpath(*paths[number][shared:])
        target.parent.mkdir(parents=True, exist_ok=True)
        with stream.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return str(target if len(streams) == 1 else folder)


def find_model_in_asset(asset: str) -> str:
    """Return the folder of the one model in an asset. A tokenizer that MLflow keeps apart is linked in with it."""
    root = Path(asset)
    models = [folder for folder in _folders_with(root, WEIGHT_FILES) if (folder / "config.json").is_file()]
    outermost = [folder for folder in models if not set(folder.parents) & set(models)]
    if len(outermost) != 1:
        listing = " and ".join(f"/{folder.relative_to(root)}" for folder in outermost)
        raise InputError(
            f"The registered model holds several ({listing}). Put one of those after its address."
            if outermost
            else "The registered model has no folder with a config.json and weights. Name a Hugging Face model."
        )
    [model], tokenizers = outermost, _folders_with(root, TOKENIZER_FILES)
    if model in tokenizers or len(tokenizers) != 1:
        return str(model)
    joined = _make_working_folder("model")
    for name, path in {path.name: path for folder in (*tokenizers, model) for path in folder.iterdir()}.items():
        (joined / name).symlink_to(path.absolute())
    return str(joined)


def _folders_with(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """List the folders below `root` that hold a file with one of these patterns."""
    return sorted({path.parent for pattern in patterns for path in root.rglob(pattern)})


def _make_working_folder(kind: str) -> Path:
    """Make a folder for this process alone, in the working folder, which is deleted with the node."""
    return Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=Path.cwd()))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
