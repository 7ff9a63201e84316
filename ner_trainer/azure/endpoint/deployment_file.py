"""Read a deployment.yml, and refuse what Azure's SDK lets through but the service would not run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.endpoint.definition import check_name, check_timeout
from ner_trainer.errors import InputError, first_line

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
