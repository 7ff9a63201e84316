"""MERGED."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.job import DEFAULT_CAPABILITY, existing_environment, vm_sizes
from ner_trainer.azure.job_yaml import CONDA_FILE, IMAGES, SCHEMAS
from ner_trainer.config import PathLike
from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line
from ner_trainer.launch import REQUIRE_GPU
from ner_trainer.manifest import Manifest
from ner_trainer.model_files import GRAPH, find_model, model_files
from ner_trainer.runtime.platform import TorchBuild, build_for
from ner_trainer.serving.answering import Limits
from ner_trainer.serving.bundle import (
    AMLIGNORE,
    INFERENCE_SERVER,
    as_installed,
    conda_yaml,
    package_files,
    serving_requirements,
    under,
)
from ner_trainer.storage import refusing_unwritable
from ner_trainer.versions import name_of

# --- was azure/endpoint/__init__.py
# A managed online endpoint: its files, its scoring script and its rehearsal.

ENDPOINT_FILE, DEPLOYMENT_FILE = "endpoint.yml", "deployment.yml"


def is_deployment(path: PathLike) -> bool:
    """False for a job, and for a file that cannot be read, which the reader of jobs then explains."""
    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(content, dict) and (
        "endpoint_name" in content or "OnlineDeployment" in str(content.get("$schema"))
    )


# --- was azure/endpoint/definition.py
# Endpoint: what to serve and on which machines, as the YAML that Azure reads.

CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04"
CODE, SCRIPT, MODEL = "code", "score.py", "model"
MAX_TIMEOUT_MS = 180_000
NAME = re.compile(r"(?=.{3,32}$)[A-Za-z](-?[A-Za-z0-9])*")
REGISTERED = re.compile(
    r"azureml:(?P<name>[\w.-]+)[:@][\w.-]+"
    r"|azureml://registries/[\w.-]+/models/(?P<shared>[\w.-]+)/(versions|labels)/[\w.-]+",
    re.ASCII,
)
# In seconds. A worker answers no probe while it loads the model or scores, so these outlast the longest request.
PROBE = {"initial_delay": 10, "period": 30, "timeout": 30, "failure_threshold": 30}


def check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise InputError(
            f"{what} cannot be {name!r}. Azure takes 3 to 32 letters, digits and single dashes, "
            "with a letter first and no dash last."
        )


def check_timeout(what: str, milliseconds: object) -> None:
    if not (isinstance(milliseconds, int) and 0 < milliseconds <= MAX_TIMEOUT_MS):
        raise InputError(f"{what} cannot be {milliseconds!r}. Azure takes 1 to {MAX_TIMEOUT_MS:,}.")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One that Azure would refuse is refused on construction."""

    model: str  # a folder, or a registered model
    name: str
    deployment_name: str = "blue"
    instance_type: str = "Standard_D4as_v4"
    environment: str | None = None  # a registered one or an image; None builds one
    instance_count: int = 1
    workers: int = 1
    request_timeout_ms: int = 90_000
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        check_name("--name", self.name)
        check_name("--deployment_name", self.deployment_name)
        check_timeout("--request_timeout_ms", self.request_timeout_ms)
        if self.environment is not None:
            existing_environment(self.environment)
        counts = {"instance_count": self.instance_count, "workers": self.workers, **self.limits._asdict()}
        if wrong := next((name for name, count in counts.items() if count < 1), None):
            raise InputError(f"--{wrong} cannot be {counts[wrong]}. It must be 1 or more.")
        if not re.fullmatch(r"Standard_[\w-]+", self.instance_type, re.ASCII | re.IGNORECASE):
            raise InputError(f"--instance_type cannot be {self.instance_type!r}. Name a size, as Standard_D4as_v4.")
        if self.is_registered and (not REGISTERED.fullmatch(self.model) or self.model.endswith(":latest")):
            raise InputError(
                f"{self.model!r} is not a registered model. Write azureml:NAME:VERSION, azureml:NAME@latest or "
                "azureml://registries/REGISTRY/models/NAME/versions/VERSION, with no folder after it."
            )

    @property
    def is_registered(self) -> bool:
        return self.model.startswith("azureml:")

    @property
    def build(self) -> TorchBuild:
        if known := vm_sizes().get(self.instance_type.lower()):
            return build_for(known.capability)
        on_gpu = build_for(DEFAULT_CAPABILITY)
        return on_gpu if self.instance_type.lower().startswith("standard_n") else TorchBuild(on_gpu.version, "cpu")

    def endpoint_yaml(self) -> str:
        return _as_yaml("managedOnlineEndpoint", {"name": self.name, "auth_mode": "key"})

    def deployment_yaml(self) -> str:
        variables = {
            **self.limits.as_variables(),
            "WORKER_COUNT": str(self.workers),
            "SCORING_TIMEOUT_MS": str(self.request_timeout_ms),  # the worker gives up when the caller has
            "HF_HUB_OFFLINE": "1",
            **({} if self.build.cuda == "cpu" else {REQUIRE_GPU: "1"}),
        }
        built = {"image": IMAGES.get(self.build.cuda, CPU_IMAGE), "conda_file": CONDA_FILE}
        content = {
            "name": self.deployment_name,
            "endpoint_name": self.name,
            "model": self.model if self.is_registered else {"path": MODEL, "type": "custom_model"},
            "code_configuration": {"code": CODE, "scoring_script": SCRIPT},
            "environment": existing_environment(self.environment) if self.environment else built,
            "environment_variables": variables,
            "instance_type": self.instance_type,
            "instance_count": self.instance_count,
            "request_settings": {
                "request_timeout_ms": self.request_timeout_ms,
                "max_concurrent_requests_per_instance": self.workers,
            },
            "liveness_probe": dict(PROBE),
            "readiness_probe": dict(PROBE),
        }
        return _as_yaml("managedOnlineDeployment", content)

    def conda_file(self, *, task: str | None, is_onnx: bool) -> str:
        """List the packages. What a registered model holds cannot be seen from here, so it gets those of every kind."""
        if is_onnx and self.build.cuda != "cpu":
            raise InputError(
                f"{self.model} is an ONNX export, which runs on the CPU, so the GPU of {self.instance_type} would be "
                "paid for and idle. Pass another --instance_type, or name the model that it was exported from."
            )
        needed = serving_requirements(task, torch=not is_onnx, onnx=is_onnx or self.is_registered)
        packages = [line for line in needed if name_of(line) != "torch"]
        return conda_yaml([*([] if is_onnx else self.build.pip_arguments), *packages, as_installed(INFERENCE_SERVER)])


def _as_yaml(schema: str, content: dict[str, Any]) -> str:
    return yaml.safe_dump({"$schema": f"{SCHEMAS}/{schema}.schema.json", **content}, sort_keys=False)


# --- was azure/endpoint/deployment_file.py
# Read a deployment.yml, and refuse what Azure's SDK lets through but the service would not run.

# Azure's own, where the file states none.
DEFAULT_TIMEOUT_MS = 5000
DEFAULT_PROBE = {"initial_delay": 10, "period": 10, "failure_threshold": 30}


@dataclass(frozen=True)
class Deployment:
    name: str
    model: Path | str  # a folder here, or an address on Azure
    code: Path | None  # None in a no-code deployment
    script: str
    variables: dict[str, str]
    request_timeout_ms: int
    seconds_to_start: int  # before the probes give up


def read_deployment(path: Path) -> Deployment:
    try:
        return _checked(path, yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Check the file.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is of the wrong kind"
        raise InputError(f"{path} is no deployment: {cause}. `ner-trainer azure endpoint` writes one.") from None


def _checked(path: Path, content: dict[str, Any]) -> Deployment:
    for key in ("name", "endpoint_name"):
        check_name(f"{path}: {key}", content[key])
    timeout = content.get("request_settings", {}).get("request_timeout_ms", DEFAULT_TIMEOUT_MS)
    check_timeout(f"{path}: request_timeout_ms", timeout)
    model = content["model"] if isinstance(content["model"], str) else content["model"]["path"]
    if not (model.startswith("azureml:") or "://" in model or (model := path.parent / model).exists()):
        raise InputError(f"The model {model} does not exist. Correct model.path in {path}.")
    code, script = None, ""
    if stated := content.get("code_configuration"):
        code, script = path.parent / stated["code"], stated["scoring_script"]
        if not (code / script).is_file():
            raise InputError(f"There is no scoring script {code / script}. Correct code_configuration in {path}.")
    variables = {str(name): str(value) for name, value in content.get("environment_variables", {}).items()}
    probe = DEFAULT_PROBE | content.get("liveness_probe", {})
    seconds = int(probe["initial_delay"] + probe["period"] * probe["failure_threshold"])
    return Deployment(content["name"], model, code, script, variables, timeout, seconds)


# --- was azure/endpoint/folder.py
# The endpoint's folder: endpoint.yml, deployment.yml, and all that they refer to.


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
