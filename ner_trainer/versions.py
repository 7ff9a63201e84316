"""Requirements and versions, in the standard library alone: a job checks a bare or an old Python with these."""

from __future__ import annotations

import re
from importlib import metadata


def requirement_name(requirement: str) -> str:
    """Return the package's name from a line of requirements."""
    return re.split(r"[^\w.-]", requirement)[0]


def installed_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def release(version: str) -> list[int]:
    """Parse a version's leading numbers, so that a vendor's 2.7.0a0+nv25 counts as 2.7."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return [*numbers, 0, 0, 0][:4]
