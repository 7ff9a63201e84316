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
    faults = {line: fault for line in requirements if (fault := _fault(line))}
    found, fix = list(faults.values()), "pip install " + " ".join(f'"{line}"' for line in faults)
    if _release(python := platform.python_version()) < _release(LEAST_PYTHON):
        found, fix = [f"has Python {python}"], f"Python {LEAST_PYTHON} or later"
    if found:
        raise InputError(
            f"The job's environment will not do: it {', '.join(found)}. "
            f"Pass another --environment, or build on this one with: {fix}"
        )


def _fault(requirement: str) -> str | None:
    name = re.split(r"[^\w.-]", requirement)[0]
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"lacks {name}"
    bounds = re.findall(r"(>=|<)([\d.]+)", requirement)
    return (
        None if all(BOUNDS[kind](_release(version), _release(to)) for kind, to in bounds) else f"has {name} {version}"
    )


def _release(version: str) -> list[int]:
    """Without what follows the numbers, so that a vendor's 2.7.0a0+nv25 counts as 2.7."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return [*numbers, 0, 0, 0][:4]
