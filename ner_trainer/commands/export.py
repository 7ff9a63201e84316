"""`export`: a model in a form that other programs load, ONNX or MLflow's.

An MLflow model carries this package's code and no pickle, and writing one needs no mlflow. Every command imports this
module, so what is slow to import, or absent beside an ONNX export, is imported where it is used.
"""

import json
import platform
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import yaml

from ner_trainer import __version__
from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import log, showing_messages
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.unlabelled import Unlabelled, open_texts
from ner_trainer.errors import InputError, requirement_name
from ner_trainer.manifest import (
    GRAPH,
    Manifest,
    find_fingerprints,
    find_model,
    fingerprints_beside,
    manifest_name,
    model_files,
)
from ner_trainer.runtime.platform import BuildName, pip_arguments_for
from ner_trainer.serving import bundle
from ner_trainer.serving.answering import ANSWER, TEXT, Answerer
from ner_trainer.storage import (
    FINGERPRINTS_OPENING,
    first_bytes,
    is_world_readable,
    refusing_unwritable,
    whole_or_absent,
)
from ner_trainer.tasks.ner.tagger import Tagger, as_saved

Format = Literal["onnx", "mlflow"]

MAX_CHECKED_CHARACTERS = 100_000  # a base model takes half a minute for them on two cores
MLMODEL = "MLmodel"
MLFLOW = "mlflow-skinny>=3"
# What Azure's no-code deployment imports. It builds from conda.yaml; MLflow would warn of them in requirements.txt.
NO_CODE_PACKAGES = (bundle.INFERENCE_SERVER, "azureml-ai-monitoring")


def export(
    model: PathLike | Tagger,
    out: PathLike,
    *,
    format: Format = "onnx",
    int8: bool = False,
    check_file: Unlabelled | None = None,
    text_column_name: str | None = None,
    encoding: str | None = None,
    torch_build: BuildName = "cpu",
) -> None:
    """Write a model's folder, or a model on the hub, to `out`, which must be new or empty.

    An ONNX export must find nearly the same entities as the model in `check_file`, which is text as `predict` takes
    it. For int8 the default is built-in sentences. `torch_build` is the build of torch in an MLflow model's conda.yaml.
    """
    if torch_build not in get_args(BuildName):
        raise InputError(f"--torch_build cannot be {torch_build!r}. It takes {', '.join(get_args(BuildName))}.")
    if torch_build != "cpu" and format != "mlflow":
        raise InputError("--torch_build is for --format mlflow: an ONNX export runs without torch. Drop it.")
    if format not in get_args(Format):
        raise InputError(f"--format cannot be {format!r}. It takes {' or '.join(get_args(Format))}.")
    if int8 and format != "onnx":
        raise InputError("--int8 is for ONNX. Export with it first, then export that folder with --format mlflow.")
    if check_file is not None and format != "onnx":
        raise InputError("--check_file is for ONNX: an MLflow model holds the model itself. Drop it.")
    if check_file is None and (text_column_name or encoding):
        raise InputError("--text_column_name and --encoding say how --check_file is read. Pass that, or drop them.")
    with showing_messages(), as_saved(model) as name:
        if format == "onnx":
            reading = TrainConfig(text_column_name=text_column_name, encoding=encoding, on_bad_rows="skip")
            texts = [] if check_file is None else _read_texts(check_file, reading)
            from ner_trainer.tasks.ner.export import export as write_onnx

            error = write_onnx(name, Path(out), int8=int8, texts=texts)
            log.info(f"Wrote {out}. At several shapes, its scores are within {error:.1e} of PyTorch's (relative).")
        else:
            write_mlflow_model(name, out, torch_build=torch_build)
            log.info(f"Wrote {out}, an MLflow model that maps the column text to JSON.")
        _copy_fingerprints(Path(name), Path(out))


def _read_texts(data: Unlabelled, config: TrainConfig) -> list[str]:
    """Read the first MAX_CHECKED_CHARACTERS of the texts that an export is checked on."""
    texts, room = [], MAX_CHECKED_CHARACTERS
    options = replace(ReadOptions.of(config), takes_format=False)  # --format is the export's own
    with open_texts(data, options) as opened:
        for item in opened.items:
            if text := item.text.strip()[:room]:
                texts.append(text)
            if not (room := room - len(text)):
                break
    if not texts:
        raise InputError("--check_file has no text. Name a file of texts like those that the model will tag.")
    return texts


def _copy_fingerprints(model: Path, out: Path) -> None:
    """Copy a model's fingerprints to beside its export, so that `evaluate` and `compare` know what that has seen."""
    if not (found := find_fingerprints(find_model(model) if model.is_dir() else model)):
        return
    target = fingerprints_beside(out)
    try:
        if target.exists() and not re.match(FINGERPRINTS_OPENING, first_bytes(target)):
            raise InputError(f"{target} is in the way. Move it.")
        with whole_or_absent(target, private=not is_world_readable(found[:1])) as draft:
            shutil.copyfile(found[0], draft)
        log.info(f"Beside it, {target.name} says what the model trained on. Keep that, and do not publish it.")
    except InputError as error:  # the export itself is whole
        log.warning(f"The export has no fingerprints of its training text beside it. {error}")


def write_mlflow_model(
    model: PathLike, out: PathLike, *, overwrite: bool = False, torch_build: BuildName = "cpu"
) -> None:
    """Write a model in MLflow's format. MLmodel comes last, so `out` is a model only once it is whole."""
    from huggingface_hub import hf_hub_download

    out = Path(out)
    check_is_free(out, overwrite)
    name = str(find_model(Path(model)) if Path(model).is_dir() else model)
    answerer = Answerer(name, use_cpu=True)  # which refuses what could not be served, and fetches a model on the hub
    weights = model_files(Path(name) if Path(name).is_dir() else Path(hf_hub_download(name, "config.json")).parent)
    if (is_onnx := GRAPH in weights) and torch_build != "cpu":
        raise InputError(f"{name} is an ONNX export, which runs on the CPU and without torch. Drop --torch_build.")
    pip = [bundle.pin_requirement(MLFLOW), *bundle.serving_requirements(answerer.task, torch=not is_onnx, onnx=is_onnx)]
    # Azure installs conda.yaml while its probes wait, and PyPI's torch for Linux brings gigabytes of CUDA.
    with_build = [
        part
        for line in pip
        for part in (pip_arguments_for(torch_build, line) if requirement_name(line) == "torch" else [line])
    ]
    python_env = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    texts = {
        "requirements.txt": "".join(f"{line}\n" for line in pip),
        "python_env.yaml": yaml.safe_dump(python_env, sort_keys=False),
        "conda.yaml": bundle.conda_yaml([*with_build, *map(bundle.pin_requirement, NO_CODE_PACKAGES)]),
        MLMODEL: _mlmodel_yaml(answerer),
    }
    copies = bundle.prefix_paths("model", weights) | bundle.prefix_paths("code", bundle.package_files())
    Manifest.of(out, "mlflow").replace_all({**copies, **{name: text.encode() for name, text in texts.items()}})


def check_is_free(out: Path, overwrite: bool) -> None:
    """Refuse a folder that is not empty, unless it holds an export of ours: unfinished, or whole with `overwrite`."""
    with refusing_unwritable(out):
        names = [path.name for path in out.iterdir()] if out.is_dir() else []
        is_ours = any(name.startswith(manifest_name("mlflow")) for name in names)  # or its draft
        if out.is_file() or (names and not (is_ours and (overwrite or MLMODEL not in names))):
            raise InputError(f"{out} exists, and is not an empty folder. Delete it, or name another.")
        Manifest.of(out, "mlflow").refuse_changed_files()


def _mlmodel_yaml(answerer: Answerer) -> str:
    """Return the text of the MLmodel file: the loader, the signature and the task."""
    flavor = {
        "loader_module": "ner_trainer.serving.pyfunc",
        "data": "model",
        "code": "code",
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": platform.python_version(),
    }
    # Strings alone: a nested type stops Azure's no-code deployment as it starts.
    inputs = [{"type": "string", "name": name, "required": name == TEXT} for name in answerer.columns]
    outputs = [{"type": "string", "name": ANSWER, "required": True}]
    content = {
        "flavors": {"python_function": flavor},
        "signature": {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs)},
        "metadata": {"ner_trainer_version": __version__, "ner_trainer_task": answerer.task},
    }
    return yaml.safe_dump(content, sort_keys=False)
