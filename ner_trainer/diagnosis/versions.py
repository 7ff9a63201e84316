"""What is installed. This imports none of it, since a version that is too old may not import."""

import platform
import re
from importlib import metadata

from ner_trainer import __version__
from ner_trainer.diagnosis.result import CheckResult, judged

# As in setup.cfg, which does not travel with an Azure job.
FLOORS = {"torch": "2.7", "transformers": "5.15", "accelerate": "1.11", "datasets": "4.0", "pyarrow": "18"}
FLOORS |= {"chardet": "7.7"}  # many environments have an older one
ALSO_LISTED = ("numpy", "deepspeed", "peft")


def installed_versions() -> dict[str, str]:
    versions = {"ner_trainer": __version__, "Python": platform.python_version()}
    for name in (*FLOORS, *ALSO_LISTED):
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def check_versions() -> CheckResult:
    versions = installed_versions()
    listing = ", ".join(f"{name} {version}" for name, version in versions.items())
    too_old = [
        f'"{name}>={floor}"' for name, floor in FLOORS.items() if _release(versions.get(name, "0")) < _release(floor)
    ]
    fix = f"Some are missing or too old. Run: pip install {' '.join(too_old)}"
    return judged(not too_old, f"{listing}, on {platform.platform()}.", fix)


def _release(version: str) -> list[int]:
    """Without what follows the numbers, so that a vendor's 2.7.0a0+nv25 counts as 2.7."""
    return [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
