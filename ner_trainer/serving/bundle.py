"""MERGED."""

import re
import sys
from collections.abc import Sequence
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import yaml

from ner_trainer.storage import Files
from ner_trainer.versions import name_of

# --- was serving/requirements.py
# The packages that ner_trainer declares, for an environment that is built on another machine.

PACKAGE = Path(__file__).parents[1]
PYTHON = "{}.{}".format(*sys.version_info)
# install_requires again, by name: a job exports from a bare copy of the package, with no setup.cfg and no metadata.
ALWAYS_NEEDED = (
    *("accelerate", "chardet", "datasets", "evaluate", "huggingface_hub", "jinja2", "numpy", "openpyxl", "pandas"),
    *("protobuf", "psutil", "pyarrow", "pyyaml", "regex", "rich", "rouge-score", "sacrebleu", "safetensors", "scipy"),
    *("sentencepiece", "seqeval", "tokenizers", "torch", "transformers", "typing_extensions"),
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


def declared_requirements() -> dict[str, list[str]]:
    """By extra, with "" for those that are always needed.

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


def as_installed(requirement: str) -> str:
    """Pinned to the version that is here, if an index can have that one."""
    try:
        version = metadata.version(name_of(requirement))
    except metadata.PackageNotFoundError:
        return requirement
    is_on_an_index = "+" not in version and "dev" not in version
    return f"{name_of(requirement)}=={version}" if is_on_an_index else requirement


def serving_requirements(task: str | None, *, torch: bool, onnx: bool) -> list[str]:
    """List what a model of this task, or of any, needs to run on either runtime or both, pinned as installed."""
    names = sorted([*SERVING_NEEDS, *PYTORCH_NEEDS * torch, *OTHER_TASKS_NEED * (task != "ner")])
    names += [ONNX_RUNTIME] * onnx
    return [_torch_release() if name == "torch" else as_installed(name) for name in names]


def _torch_release() -> str:
    """Without the label of its build, such as +cpu, which PyPI's releases lack."""
    release = re.fullmatch(r"([\d.]+)(\+.*)?", metadata.version("torch"))
    return f"torch=={release[1]}" if release else "torch"


def conda_yaml(pip: Sequence[str], python: str = PYTHON) -> str:
    environment = {
        "name": PACKAGE.name,
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": list(pip)}],
    }
    return yaml.safe_dump(environment, sort_keys=False)


# --- was serving/bundle.py
# The copy of this package that travels with a job, an endpoint or an MLflow model, since it is on no index.

# The second line is for code that links to the package. The SDK matches a link's files by their real paths.
AMLIGNORE = f"__pycache__/\n**/{PACKAGE.name}/sample/\n"


def package_files() -> dict[str, Path]:
    """List the package's files. Its sample stays behind: beside a user's data, it could be trained on."""
    names = (path.relative_to(PACKAGE.parent) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    return {
        name.as_posix(): PACKAGE.parent / name
        for name in names
        if name.parts[1] != "sample" and not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def under(folder: str, files: Files) -> dict[str, Path | bytes]:
    return {f"{folder}/{name}": content for name, content in files.items()}
