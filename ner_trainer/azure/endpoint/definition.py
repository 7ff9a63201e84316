"""Endpoint: what to serve and on which machines, as the YAML that Azure reads."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ner_trainer.azure.definition import SCHEMAS
from ner_trainer.azure.environment import CONDA_FILE, IMAGES
from ner_trainer.azure.existing_environment import existing_environment
from ner_trainer.azure.vm_sizes import DEFAULT_CAPABILITY, vm_sizes
from ner_trainer.engine.distributed.launch import REQUIRE_GPU
from ner_trainer.errors import InputError
from ner_trainer.runtime.builds import TorchBuild, build_for
from ner_trainer.serving.request import Limits
from ner_trainer.serving.requirements import INFERENCE_SERVER, as_installed, conda_yaml, serving_requirements
from ner_trainer.versions import name_of

CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04"
CODE, SCRIPT, MODEL = "code", "score.py", "model"
LONGEST_TIMEOUT_MS = 180_000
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
    if not (isinstance(milliseconds, int) and 0 < milliseconds <= LONGEST_TIMEOUT_MS):
        raise InputError(f"{what} cannot be {milliseconds!r}. Azure takes 1 to {LONGEST_TIMEOUT_MS:,}.")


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
