"""A managed online endpoint: its options, writing its folder, and reading a deployment.yml back."""

import re
import secrets
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.job import DEFAULT_CAPABILITY, option, parse_environment, vm_sizes
from ner_trainer.azure.job_yaml import CONDA_FILE, IMAGES, SCHEMAS
from ner_trainer.config import PathLike
from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line, requirement_name
from ner_trainer.launch import REQUIRE_GPU
from ner_trainer.manifest import GRAPH, Manifest, find_model, model_files
from ner_trainer.runtime.platform import TorchBuild, build_for
from ner_trainer.serving.answering import Limits
from ner_trainer.serving.bundle import (
    AMLIGNORE,
    INFERENCE_SERVER,
    conda_yaml,
    package_files,
    pin_requirement,
    prefix_paths,
    serving_requirements,
)
from ner_trainer.storage import refusing_unwritable

ENDPOINT_FILE, DEPLOYMENT_FILE = "endpoint.yml", "deployment.yml"
CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04"
CODE_FOLDER, SCORING_SCRIPT, MODEL_FOLDER = "code", "score.py", "model"
MAX_TIMEOUT_MS = 180_000
VALID_NAME = re.compile(r"(?=.{3,32}$)[A-Za-z](-?[A-Za-z0-9])*")
REGISTERED_MODEL = re.compile(
    r"azureml:(?P<name>[\w.-]+)[:@][\w.-]+"
    r"|azureml://registries/[\w.-]+/models/(?P<shared>[\w.-]+)/(versions|labels)/[\w.-]+",
    re.ASCII,
)
# In seconds. A worker answers no probe while it loads the model or scores, so these outlast the longest request.
PROBE = {"initial_delay": 10, "period": 30, "timeout": 30, "failure_threshold": 30}
# Azure's own, where the file states none.
DEFAULT_TIMEOUT_MS = 5000
DEFAULT_PROBE = {"initial_delay": 10, "period": 10, "failure_threshold": 30}


@dataclass(frozen=True)
class Endpoint:
    """The options of `azure endpoint`, and the YAML that they give. What Azure would refuse is refused here."""

    model: str  # a folder, or a registered model
    _: KW_ONLY
    name: str | None = option(None, "The endpoint's name, unique in its region. Default: ner-trainer-RANDOM.")
    deployment_name: str = option("blue", "The deployment's name.", "NAME")
    instance_type: str = option("Standard_D4as_v4", "A VM size.", "SIZE")
    environment: str | None = option(
        None, "A registered environment or an image, with what environment.yml lists.", "E"
    )
    instance_count: int = option(1, "Machines.")
    workers: int = option(1, "Requests that a machine scores at once, each with its own copy of the model.")
    request_timeout_ms: int = option(90_000, f"The time that a request may take, up to {MAX_TIMEOUT_MS}.")
    max_texts: int = option(Limits().max_texts, "The most texts in a request.")
    max_characters: int = option(Limits().max_characters, "The most characters in a request.")

    def __post_init__(self) -> None:
        _check_name("--name", self.name)
        _check_name("--deployment_name", self.deployment_name)
        _check_timeout("--request_timeout_ms", self.request_timeout_ms)
        if self.environment is not None:
            parse_environment(self.environment)
        for name in ("instance_count", "workers", "max_texts", "max_characters"):
            if (count := getattr(self, name)) < 1:
                raise InputError(f"--{name} cannot be {count}. It must be 1 or more.")
        if not re.fullmatch(r"Standard_[\w-]+", self.instance_type, re.ASCII | re.IGNORECASE):
            raise InputError(f"--instance_type cannot be {self.instance_type!r}. Name a size, as Standard_D4as_v4.")
        if self.is_registered and (not REGISTERED_MODEL.fullmatch(self.model) or self.model.endswith(":latest")):
            raise InputError(
                f"{self.model!r} is not a registered model. Write azureml:NAME:VERSION, azureml:NAME@latest or "
                "azureml://registries/REGISTRY/models/NAME/versions/VERSION, with no folder after it."
            )

    @property
    def is_registered(self) -> bool:
        """Tell whether the model is a registered one, and no local folder."""
        return self.model.startswith("azureml:")

    @property
    def torch_build(self) -> TorchBuild:
        """Return the build of torch for the instance type. An unknown size of the N series is taken to have a GPU."""
        if known := vm_sizes().get(self.instance_type.lower()):
            return build_for(known.capability)
        on_gpu = build_for(DEFAULT_CAPABILITY)
        return on_gpu if self.instance_type.lower().startswith("standard_n") else TorchBuild(on_gpu.version, "cpu")

    def endpoint_yaml(self) -> str:
        """Return the text of endpoint.yml."""
        return _yaml_with_schema("managedOnlineEndpoint", {"name": self.name, "auth_mode": "key"})

    def deployment_yaml(self) -> str:
        """Return the text of deployment.yml."""
        variables = {
            **Limits(self.max_texts, self.max_characters).as_variables(),
            "WORKER_COUNT": str(self.workers),
            "SCORING_TIMEOUT_MS": str(self.request_timeout_ms),  # the worker gives up when the caller has
            "HF_HUB_OFFLINE": "1",
            **({} if self.torch_build.cuda == "cpu" else {REQUIRE_GPU: "1"}),
        }
        built = {"image": IMAGES.get(self.torch_build.cuda, CPU_IMAGE), "conda_file": CONDA_FILE}
        content = {
            "name": self.deployment_name,
            "endpoint_name": self.name,
            "model": self.model if self.is_registered else {"path": MODEL_FOLDER, "type": "custom_model"},
            "code_configuration": {"code": CODE_FOLDER, "scoring_script": SCORING_SCRIPT},
            "environment": parse_environment(self.environment) if self.environment else built,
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
        return _yaml_with_schema("managedOnlineDeployment", content)

    def conda_file(self, *, task: str | None, is_onnx: bool) -> str:
        """Return the text of environment.yml. A registered model cannot be seen from here, so it gets every runtime."""
        if is_onnx and self.torch_build.cuda != "cpu":
            raise InputError(
                f"{self.model} is an ONNX export, which runs on the CPU, so the GPU of {self.instance_type} would be "
                "paid for and idle. Pass another --instance_type, or name the model that it was exported from."
            )
        needed = serving_requirements(task, torch=not is_onnx, onnx=is_onnx or self.is_registered)
        packages = [line for line in needed if requirement_name(line) != "torch"]
        return conda_yaml(
            [*([] if is_onnx else self.torch_build.pip_arguments), *packages, pin_requirement(INFERENCE_SERVER)]
        )


def _yaml_with_schema(schema: str, content: dict[str, Any]) -> str:
    """Return content as YAML, after the `$schema` key that names one of Azure's schemas."""
    return yaml.safe_dump({"$schema": f"{SCHEMAS}/{schema}.schema.json", **content}, sort_keys=False)


def write_endpoint(endpoint: Endpoint, folder: Path, *, overwrite: bool = False) -> Path:
    """Write the endpoint's folder, and return the path of deployment.yml. What the user has added there stays."""
    with refusing_unwritable(folder):
        manifest = Manifest.of(folder, "endpoint")
        if not overwrite and manifest.exists and (folder / DEPLOYMENT_FILE).exists():
            raise InputError(f"{folder} holds an endpoint already. Pass another --out, or --overwrite to replace it.")
        taken = [
            folder / name for name in (CODE_FOLDER, MODEL_FOLDER) if (folder / name).exists() and not manifest.exists
        ]
    if taken:  # such as a run's own model/, which may hold more than the model
        raise InputError(f"{taken[0]} exists, and ner_trainer did not write it for an endpoint. Pass another --out.")
    task, weights = (None, {}) if endpoint.is_registered else _inspect_local_model(Path(endpoint.model))
    texts = {
        f"{CODE_FOLDER}/.amlignore": AMLIGNORE,
        CONDA_FILE: endpoint.conda_file(task=task, is_onnx=GRAPH in weights),
        ENDPOINT_FILE: endpoint.endpoint_yaml(),
        DEPLOYMENT_FILE: endpoint.deployment_yaml(),
    }
    copies = prefix_paths(MODEL_FOLDER, weights) | prefix_paths(
        CODE_FOLDER, {SCORING_SCRIPT: Path(__file__).with_name(SCORING_SCRIPT), **package_files()}
    )
    files = {**copies, **{name: text.encode() for name, text in texts.items()}}
    manifest.replace_all(files, editable={*texts, f"{CODE_FOLDER}/{SCORING_SCRIPT}"})
    return folder / DEPLOYMENT_FILE


def default_names(folder: Path) -> dict[str, Any]:
    """Return the names that a folder's endpoint has, or a random `name`. A renamed one would be billed twice."""
    names = {"name": f"ner-trainer-{secrets.token_hex(4)}"}  # no two in a region may share one
    for keyword, file in (("name", ENDPOINT_FILE), ("deployment_name", DEPLOYMENT_FILE)):
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            if name := str(yaml.safe_load((folder / file).read_bytes())["name"]):
                names[keyword] = name
    return names


def _inspect_local_model(root: Path) -> tuple[str, dict[str, Path | bytes]]:
    """Find the model in a folder, check that it loads, and return its task and its files."""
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


@dataclass(frozen=True)
class Deployment:
    """What a rehearsal needs of a deployment.yml."""

    name: str
    model: Path | str  # a folder here, or an address on Azure
    code: Path | None  # None in a no-code deployment
    script: str
    variables: dict[str, str]
    request_timeout_ms: int
    seconds_to_start: int  # before the probes give up


def is_deployment(path: PathLike) -> bool:
    """Tell whether a file is a deployment.yml. An unreadable one is not, so the reader of jobs explains it."""
    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(content, dict) and (
        "endpoint_name" in content or "OnlineDeployment" in str(content.get("$schema"))
    )


def read_deployment(path: Path) -> Deployment:
    """Read a deployment.yml, and refuse what Azure's SDK lets through but the service would not run."""
    try:
        return _parse_deployment(path, yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Check the file.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is of the wrong kind"
        raise InputError(f"{path} is no deployment: {cause}. `ner-trainer azure endpoint` writes one.") from None


def _parse_deployment(path: Path, content: dict[str, Any]) -> Deployment:
    """Check the content of a deployment.yml, and fill in Azure's defaults."""
    for key in ("name", "endpoint_name"):
        _check_name(f"{path}: {key}", content[key])
    timeout = content.get("request_settings", {}).get("request_timeout_ms", DEFAULT_TIMEOUT_MS)
    _check_timeout(f"{path}: request_timeout_ms", timeout)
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


def _check_name(what: str, name: object) -> None:
    """Refuse a name that Azure would not take for an endpoint or a deployment."""
    if not (isinstance(name, str) and VALID_NAME.fullmatch(name)):
        raise InputError(
            f"{what} cannot be {name!r}. Azure takes 3 to 32 letters, digits and single dashes, "
            "with a letter first and no dash last."
        )


def _check_timeout(what: str, milliseconds: object) -> None:
    """Refuse a request time-out that is outside Azure's range."""
    if not (isinstance(milliseconds, int) and 0 < milliseconds <= MAX_TIMEOUT_MS):
        raise InputError(f"{what} cannot be {milliseconds!r}. Azure takes 1 to {MAX_TIMEOUT_MS:,}.")
