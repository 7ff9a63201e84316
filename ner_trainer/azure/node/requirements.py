"""Whether an environment that the job did not build has what the job needs."""

from __future__ import annotations

import operator
import os
import platform
import re
import sys
from importlib import metadata

from ner_trainer.errors import InputError

LEAST_PYTHON = "3.10"
REHEARSING = "NER_TRAINER_REHEARSAL"  # as in config.py, which an old Python cannot import
BOUNDS = {">=": operator.ge, "<": operator.lt}


def check_requirements(requirements: list[str]) -> None:
    if os.environ.get(REHEARSING):
        print("A rehearsal does not run in the job's environment, so that is not checked.", file=sys.stderr)
        return
    versions = {line: _installed(_name(line)) for line in requirements}
    unmet = [line for line, version in versions.items() if not (version and _allows(line, version))]
    absent = [_name(line) for line in unmet if not versions[line]]
    found = [f"has {_name(line)} {versions[line]}" for line in unmet if versions[line]]
    found += [f"lacks {', '.join(absent)}"] if absent else []
    fix = "pip install " + " ".join(f'"{line}"' for line in unmet)
    if _release(python := platform.python_version()) < _release(LEAST_PYTHON):
        found, fix = [f"has Python {python}"], f"Python {LEAST_PYTHON} or later"
    if found:
        raise InputError(
            f"The job's environment will not do: it {'; it '.join(found)}. "
            f"Pass another --environment, or build on this one with: {fix}"
        )


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _installed(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _allows(requirement: str, version: str) -> bool:
    return all(BOUNDS[kind](_release(version), _release(to)) for kind, to in re.findall(r"(>=|<)([\d.]+)", requirement))


def _release(version: str) -> list[int]:
    """Without what follows the numbers, so that a vendor's 2.7.0a0+nv25 counts as 2.7."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return [*numbers, 0, 0, 0][:4]
