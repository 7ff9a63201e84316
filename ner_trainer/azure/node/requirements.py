"""Whether an environment that the job did not build has what the job needs."""

from __future__ import annotations

import operator
import os
import platform
import re
import sys

from ner_trainer.errors import InputError
from ner_trainer.versions import installed_version, name_of, release

LEAST_PYTHON = "3.10"
REHEARSING = "NER_TRAINER_REHEARSAL"  # as in config.py, which an old Python cannot import
BOUNDS = {">=": operator.ge, "<": operator.lt}


def check_requirements(requirements: list[str]) -> None:
    if os.environ.get(REHEARSING):
        print("A rehearsal does not run in the job's environment, so that is not checked.", file=sys.stderr)
        return
    versions = {line: installed_version(name_of(line)) for line in requirements}
    unmet = [line for line, version in versions.items() if not (version and _allows(line, version))]
    absent = [name_of(line) for line in unmet if not versions[line]]
    found = [f"has {name_of(line)} {versions[line]}" for line in unmet if versions[line]]
    found += [f"lacks {', '.join(absent)}"] if absent else []
    fix = "pip install " + " ".join(f'"{line}"' for line in unmet)
    if release(python := platform.python_version()) < release(LEAST_PYTHON):
        found, fix = [f"has Python {python}"], f"Python {LEAST_PYTHON} or later"
    if found:
        raise InputError(
            f"The job's environment will not do: it {'; it '.join(found)}. "
            f"Pass another --environment, or build on this one with: {fix}"
        )


def _allows(requirement: str, version: str) -> bool:
    return all(BOUNDS[kind](release(version), release(to)) for kind, to in re.findall(r"(>=|<)([\d.]+)", requirement))
