"""Which folder holds a model, and which of its files go with it when it is copied."""

import os
import re
from pathlib import Path

from ner_trainer.errors import InputError
from ner_trainer.migrations import without_file_names
from ner_trainer.storage import MODEL_FILE, read_json

MAX_DEPTH = 4  # Azure nests a job's output in a folder or two of its own
GRAPH = "model.onnx"
OTHER_FILE = re.compile(r"model\.onnx(\.data)?|README\.md|SOURCE\.md|LICEN[CS]E(\.\w+)?|NOTICE")
PICKLED = re.compile(r".*\.bin(\.index\.json)?")
FINGERPRINTS_SUFFIX = ".fingerprints"
FINGERPRINTS_FILE = f"model{FINGERPRINTS_SUFFIX}"  # in a run's folder
CARDS = ("README.md", "SOURCE.md")


def find_model(root: Path) -> Path:
    """Find the model nearest the top of a folder: itself, or the one in a run's output or an MLflow model."""
    for depth in range(MAX_DEPTH + 1):
        configs = sorted(root.glob("[!.]*/" * depth + "config.json"))
        found = [path.parent for path in configs if "model_type" in (read_json(path) or {})]
        if len(found) > 1:
            raise InputError(f"{root} holds several models, such as {found[0]} and {found[1]}. Name one of them.")
        if found and any((root / above / "job.yml").exists() for above in found[0].relative_to(root).parents):
            raise InputError(
                f"{found[0]} lies in a job's folder, so it is a base model or a rehearsal's. Name the job's output, "
                "which `azure submit --download` fetches, or that very folder."
            )
        if found:
            return found[0]
    raise InputError(f"{root} holds no model. Name a folder that `train` or `export` wrote, or a job's output.")


def fingerprints_beside(model: Path) -> Path:
    """Return where the fingerprints of a model's training text belong: beside its folder, which is what is shipped."""
    return Path(os.path.abspath(model) + FINGERPRINTS_SUFFIX)  # noqa: PTH100 (it must not follow a link)


def find_fingerprints(model: Path) -> list[Path]:
    """List the readable files of fingerprints beside a model's folder, the folder that it links to, or its export."""
    folders = (model, model.resolve(), model.resolve().parent) if model.is_dir() else ()
    return [file for file in dict.fromkeys(map(fingerprints_beside, folders)) if os.access(file, os.R_OK)]


def list_model_files(folder: Path) -> dict[str, Path]:
    """List a model's own files by their paths in its folder, without what only lies beside them."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted([*folder.glob("*"), *folder.glob("*/*")])}
    files = {name: path for name, path in paths.items() if MODEL_FILE.fullmatch(name) or OTHER_FILE.fullmatch(name)}
    if any(name.endswith("model.safetensors") or name == "model.safetensors.index.json" for name in files):
        files = {name: path for name, path in files.items() if not name.startswith("pytorch_model")}  # never loaded
    return {name: path for name, path in files.items() if path.is_file()}


def as_shared(path: Path) -> Path | bytes:
    """Return what to copy of a model's file: the file itself, or a card without the names of data files."""
    return without_file_names(path.read_bytes()) if path.name in CARDS else path


def model_files(folder: Path) -> dict[str, Path | bytes]:
    """Return what an export or an endpoint gets of a model, by path in its folder. Pickles stay behind."""
    paths = list_model_files(folder)
    files = {name: as_shared(path) for name, path in paths.items() if not PICKLED.fullmatch(name)}
    if not any(name.endswith((".safetensors", GRAPH)) for name in files):
        if not any(map(PICKLED.fullmatch, paths)):
            raise InputError(f"{folder} has neither model.safetensors nor {GRAPH}. Copy the whole folder again.")
        raise InputError(
            f"{folder} has no model.safetensors, and pickled weights are not shipped. Load the model in transformers, "
            "call save_pretrained on it and on its tokenizer, and name that folder."
        )
    return files
