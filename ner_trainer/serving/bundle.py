"""What a job, an endpoint or an MLflow model takes to another machine: this package's files, and its requirements.

The package is on no index, so a copy of it travels along.
"""

import re
import sys
from collections.abc import Sequence
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import yaml

from ner_trainer.errors import requirement_name
from ner_trainer.storage import Files

PACKAGE = Path(__file__).parents[1]
PYTHON = "{}.{}".format(*sys.version_info)
# install_requires again, by name: a job exports from a bare copy of the package, with no setup.cfg and no metadata.
ALWAYS_NEEDED = (
    *("accelerate", "chardet", "datasets", "evaluate", "huggingface_hub", "jinja2", "numpy", "openpyxl", "pandas"),
    *("protobuf", "psutil", "pyahocorasick", "pyarrow", "pyyaml", "regex", "rich", "rouge-score", "sacrebleu"),
    *("safetensors", "scipy", "sentencepiece", "seqeval", "tokenizers", "torch", "transformers", "typing_extensions"),
)
# What serving imports. A server may install these each time that it starts, so it gets no others.
SERVING_NEEDS = (
    *("chardet", "huggingface_hub", "numpy", "pandas", "psutil", "pyyaml", "regex", "rich", "safetensors"),
    *("tokenizers", "typing_extensions"),
)
PYTORCH_NEEDS = ("protobuf", "sentencepiece", "torch", "transformers")
OTHER_TASKS_NEED = ("datasets", "pyarrow", "scipy")  # pairs and text to text
INFERENCE_SERVER = "azureml-inference-server-http>=1.5.1"
ONNX_RUNTIME = "onnxruntime>=1.23"
# The second pattern is for code that links to the package: the SDK matches a link's files by their real paths.
AMLIGNORE = f"__pycache__/\n**/{PACKAGE.name}/sample/\n"


def declared_requirements() -> dict[str, list[str]]:
    """Return the package's requirements by extra, with "" for those that are always needed.

    In a checkout setup.cfg is read, since an editable install's metadata goes stale.
    """
    setup = ConfigParser(interpolation=None)
    setup.read(PACKAGE.parent / "setup.cfg", encoding="utf-8")
    if setup.get("metadata", "name", fallback="") == PACKAGE.name:
        lists = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
        return {extra: lines.strip().splitlines() for extra, lines in lists.items()}
    declared: dict[str, list[str]] = {}
    for line in metadata.requires(PACKAGE.name) or ():
        requirement, _, extra = line.partition("; extra == ")
        declared.setdefault(extra.strip("'\""), []).append(requirement)
    return declared


def pin_requirement(requirement: str) -> str:
    """Pin a requirement to the installed version, unless that is a local or development one, which no index has."""
    try:
        version = metadata.version(requirement_name(requirement))
    except metadata.PackageNotFoundError:
        return requirement
    is_on_an_index = "+" not in version and "dev" not in version
    return f"{requirement_name(requirement)}=={version}" if is_on_an_index else requirement


def serving_requirements(task: str | None, *, torch: bool, onnx: bool) -> list[str]:
    """List what a model of this task, or of any, needs to run on either runtime or both, pinned as installed."""
    names = sorted([*SERVING_NEEDS, *PYTORCH_NEEDS * torch, *OTHER_TASKS_NEED * (task != "ner")])
    names += [ONNX_RUNTIME] * onnx
    return [_pin_torch() if name == "torch" else pin_requirement(name) for name in names]


def _pin_torch() -> str:
    """Pin torch to the installed release, without a label of its build such as +cpu, which PyPI's releases lack."""
    release = re.fullmatch(r"([\d.]+)(\+.*)?", metadata.version("torch"))
    return f"torch=={release[1]}" if release else "torch"


def conda_yaml(pip: Sequence[str], python: str = PYTHON) -> str:
    """Return the text of a conda environment with this Python and these pip requirements."""
    environment = {
        "name": PACKAGE.name,
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": list(pip)}],
    }
    return yaml.safe_dump(environment, sort_keys=False)


def package_files() -> dict[str, Path]:
    """List the package's files. Its sample stays behind: beside a user's data, it could be trained on."""
    names = (path.relative_to(PACKAGE.parent) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    return {
        name.as_posix(): PACKAGE.parent / name
        for name in names
        if name.parts[1] != "sample" and not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def prefix_paths(folder: str, files: Files) -> dict[str, Path | bytes]:
    """Put a folder's name before each file's path."""
    return {f"{folder}/{name}": content for name, content in files.items()}
