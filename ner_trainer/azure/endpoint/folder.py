"""The endpoint's folder: endpoint.yml, deployment.yml, and all that they refer to."""

import secrets
from contextlib import suppress
from pathlib import Path

import yaml

from ner_trainer.azure.endpoint import DEPLOYMENT_FILE, ENDPOINT_FILE
from ner_trainer.azure.endpoint.definition import CODE, MODEL, SCRIPT, Endpoint
from ner_trainer.azure.environment import CONDA_FILE
from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.serving.bundle import package_files, under, write_bundle
from ner_trainer.serving.model_files import GRAPH, find_model, model_files
from ner_trainer.storage import refusing_unwritable

RECORD = "ner_trainer_endpoint.json"


def write_endpoint(endpoint: Endpoint, folder: Path, *, overwrite: bool = False) -> Path:
    """Returns the path of deployment.yml."""
    with refusing_unwritable(folder):
        if not overwrite and (folder / RECORD).exists() and (folder / DEPLOYMENT_FILE).exists():
            raise InputError(f"{folder} holds an endpoint already. Pass another --out, or --overwrite to replace it.")
    weights = {} if endpoint.is_registered else _local_model(Path(endpoint.model))
    texts = {
        f"{CODE}/.amlignore": "__pycache__/\n",
        CONDA_FILE: endpoint.conda_file(is_onnx=GRAPH in weights),
        ENDPOINT_FILE: endpoint.endpoint_yaml(),
        DEPLOYMENT_FILE: endpoint.deployment_yaml(),
    }
    copies = under(MODEL, weights) | under(CODE, {SCRIPT: Path(__file__).with_name(SCRIPT), **package_files()})
    write_bundle(folder, {**copies, **{name: text.encode() for name, text in texts.items()}}, RECORD)
    return folder / DEPLOYMENT_FILE


def default_names(folder: Path) -> tuple[str, str]:
    """The endpoint's and the deployment's. A folder keeps its names, or each submission would add a bill."""
    random = f"ner-trainer-{secrets.token_hex(4)}"  # no two in a region may share one
    return _name_in(folder / ENDPOINT_FILE) or random, _name_in(folder / DEPLOYMENT_FILE) or Endpoint.deployment_name


def _name_in(file: Path) -> str | None:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        return str(yaml.safe_load(file.read_bytes())["name"])
    return None


def _local_model(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(
            f"There is no folder {root}. Name a model's folder, or a registered model as azureml:NAME:VERSION. "
            "For a model on the hub, write a folder first with `ner-trainer export --format mlflow`."
        )
    from ner_trainer.serving.answering import Answerer

    model = find_model(root)
    if model != root:
        log.info(f"Taking the model in {model}")
    files = model_files(model)
    Answerer(str(model), use_cpu=True)  # what does not load here would fail on Azure, once its image is built
    return files
