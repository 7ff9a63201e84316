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
from ner_trainer.manifest import Manifest
from ner_trainer.model_files import GRAPH, find_model, model_files
from ner_trainer.serving.bundle import AMLIGNORE, package_files, under
from ner_trainer.storage import refusing_unwritable


def write_endpoint(endpoint: Endpoint, folder: Path, *, overwrite: bool = False) -> Path:
    """Write the endpoint's folder, and return the path of deployment.yml. What the user has added there stays."""
    with refusing_unwritable(folder):
        manifest = Manifest.of(folder, "endpoint")
        if not overwrite and manifest.exists and (folder / DEPLOYMENT_FILE).exists():
            raise InputError(f"{folder} holds an endpoint already. Pass another --out, or --overwrite to replace it.")
        taken = [folder / name for name in (CODE, MODEL) if (folder / name).exists() and not manifest.exists]
    if taken:  # such as a run's own model/, which may hold more than the model
        raise InputError(f"{taken[0]} exists, and ner_trainer did not write it for an endpoint. Pass another --out.")
    task, weights = (None, {}) if endpoint.is_registered else _local_model(Path(endpoint.model))
    texts = {
        f"{CODE}/.amlignore": AMLIGNORE,
        CONDA_FILE: endpoint.conda_file(task=task, is_onnx=GRAPH in weights),
        ENDPOINT_FILE: endpoint.endpoint_yaml(),
        DEPLOYMENT_FILE: endpoint.deployment_yaml(),
    }
    copies = under(MODEL, weights) | under(CODE, {SCRIPT: Path(__file__).with_name(SCRIPT), **package_files()})
    files = {**copies, **{name: text.encode() for name, text in texts.items()}}
    manifest.replace_all(files, editable={*texts, f"{CODE}/{SCRIPT}"})
    return folder / DEPLOYMENT_FILE


def default_names(folder: Path) -> tuple[str, str]:
    """The endpoint's and the deployment's. A folder keeps its names, or each submission would add a bill."""
    random = f"ner-trainer-{secrets.token_hex(4)}"  # no two in a region may share one
    return _name_in(folder / ENDPOINT_FILE) or random, _name_in(folder / DEPLOYMENT_FILE) or Endpoint.deployment_name


def _name_in(file: Path) -> str | None:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        return str(yaml.safe_load(file.read_bytes())["name"])
    return None


def _local_model(root: Path) -> tuple[str, dict[str, Path | bytes]]:
    """Return the task and the files of the model in a folder."""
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
    # What does not load here would fail on Azure, once its image is built.
    return Answerer(str(model), use_cpu=True).task, files
