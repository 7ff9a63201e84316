"""A managed online endpoint: its files, its scoring script and its rehearsal."""

from pathlib import Path

import yaml

from ner_trainer.config import PathLike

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
