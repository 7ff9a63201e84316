"""What is installed. This imports none of it, since a version that is too old may not import."""

import platform

from ner_trainer import __version__
from ner_trainer.diagnosis.result import CheckResult, judged
from ner_trainer.versions import installed_version, release

# As in setup.cfg, which does not travel with an Azure job.
FLOORS = {"torch": "2.7", "transformers": "5.15", "accelerate": "1.11", "datasets": "4.0", "pyarrow": "18"}
FLOORS |= {"chardet": "7.7"}  # many environments have an older one
ALSO_LISTED = ("numpy", "deepspeed", "peft")


def installed_versions() -> dict[str, str]:
    versions = {"ner_trainer": __version__, "Python": platform.python_version()}
    for name in (*FLOORS, *ALSO_LISTED):
        if version := installed_version(name):
            versions[name] = version
    return versions


def check_versions() -> CheckResult:
    versions = installed_versions()
    listing = ", ".join(f"{name} {version}" for name, version in versions.items())
    too_old = [
        f'"{name}>={floor}"' for name, floor in FLOORS.items() if release(versions.get(name, "0")) < release(floor)
    ]
    fix = f"Some are missing or too old. Run: pip install {' '.join(too_old)}"
    return judged(not too_old, f"{listing}, on {platform.platform()}.", fix)
