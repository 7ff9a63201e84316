"""A model in MLflow's format, with this package's code and no pickle. Writing it needs no mlflow."""

import json
import platform
from pathlib import Path

import yaml
from huggingface_hub import hf_hub_download

from ner_trainer import __version__
from ner_trainer.config import PathLike
from ner_trainer.errors import InputError
from ner_trainer.manifest import Manifest, manifest_name
from ner_trainer.model_files import GRAPH, find_model, model_files
from ner_trainer.runtime.builds import BuildName, pip_arguments_for
from ner_trainer.serving import pyfunc
from ner_trainer.serving.answering import Answerer
from ner_trainer.serving.bundle import package_files, under
from ner_trainer.serving.request import TEXT
from ner_trainer.serving.requirements import INFERENCE_SERVER, as_installed, conda_yaml, serving_requirements
from ner_trainer.storage import refusing_unwritable
from ner_trainer.versions import name_of

MLMODEL = "MLmodel"
MLFLOW = "mlflow-skinny>=3"
# What Azure's no-code deployment imports. It builds from conda.yaml; MLflow would warn of them in requirements.txt.
NO_CODE_PACKAGES = (INFERENCE_SERVER, "azureml-ai-monitoring")


def write_mlflow_model(
    model: PathLike, out: PathLike, *, overwrite: bool = False, torch_build: BuildName = "cpu"
) -> None:
    """MLmodel comes last, so `out` is a model only when it is whole. One that was cut short is always replaced."""
    out = Path(out)
    check_is_free(out, overwrite)
    name = str(find_model(Path(model)) if Path(model).is_dir() else model)
    answerer = Answerer(name, use_cpu=True)  # which refuses what could not be served, and fetches a model on the hub
    weights = model_files(Path(name) if Path(name).is_dir() else Path(hf_hub_download(name, "config.json")).parent)
    if (is_onnx := GRAPH in weights) and torch_build != "cpu":
        raise InputError(f"{name} is an ONNX export, which runs on the CPU and without torch. Drop --torch_build.")
    pip = [as_installed(MLFLOW), *serving_requirements(answerer.task, torch=not is_onnx, onnx=is_onnx)]
    # Azure installs conda.yaml while its probes wait, and PyPI's torch for Linux brings gigabytes of CUDA.
    with_build = [
        part for line in pip for part in (pip_arguments_for(torch_build, line) if name_of(line) == "torch" else [line])
    ]
    python_env = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    texts = {
        "requirements.txt": "".join(f"{line}\n" for line in pip),
        "python_env.yaml": yaml.safe_dump(python_env, sort_keys=False),
        "conda.yaml": conda_yaml([*with_build, *map(as_installed, NO_CODE_PACKAGES)]),
        MLMODEL: _mlmodel(answerer),
    }
    copies = under("model", weights) | under("code", package_files())
    Manifest.of(out, "mlflow").replace_all({**copies, **{name: text.encode() for name, text in texts.items()}})


def check_is_free(out: Path, overwrite: bool) -> None:
    with refusing_unwritable(out):
        names = [path.name for path in out.iterdir()] if out.is_dir() else []
        is_ours = any(name.startswith(manifest_name("mlflow")) for name in names)  # or its draft
        if out.is_file() or (names and not (is_ours and (overwrite or MLMODEL not in names))):
            raise InputError(f"{out} exists, and is not an empty folder. Delete it, or name another.")
        Manifest.of(out, "mlflow").refuse_changed_files()


def _mlmodel(answerer: Answerer) -> str:
    flavor = {
        "loader_module": pyfunc.__name__,
        "data": "model",
        "code": "code",
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": platform.python_version(),
    }
    # Strings alone: a nested type stops Azure's no-code deployment as it starts.
    inputs = [{"type": "string", "name": name, "required": name == TEXT} for name in answerer.columns]
    outputs = [{"type": "string", "name": pyfunc.ANSWER, "required": True}]
    content = {
        "flavors": {"python_function": flavor},
        "signature": {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs)},
        "metadata": {"ner_trainer_version": __version__, "ner_trainer_task": answerer.task},
    }
    return yaml.safe_dump(content, sort_keys=False)
