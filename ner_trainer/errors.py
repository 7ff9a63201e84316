"""Errors that users can act on, each with the cause and the fix; and the installed versions that they report.

This needs the standard library alone, since a job checks a bare or an old Python with it.
"""

from __future__ import annotations

import re
from importlib import metadata
from importlib.util import find_spec

LOST_CONTACT = "lost contact with the other ranks"  # a rehearsal looks past such errors, for the one that caused them


class NerTrainerError(Exception):
    """The base of every error that ner_trainer raises on purpose."""

    # True on the ranks that only repeat another rank's error, so that it is printed once.
    is_echo = False


class InputError(NerTrainerError):
    """The data, the options or the launch must change. The command line exits with status 2."""


class TrainingError(NerTrainerError):
    """A run that started could not finish. The command line exits with status 1."""


class GateFailed(NerTrainerError):
    """A model did not meet --require. The command line exits with status 3."""


def require_extra(module: str, extra: str, needed_for: str) -> None:
    """Refuse with the install command unless `module`, which the optional `extra` brings, is installed."""
    try:
        installed = find_spec(module) is not None
    except ModuleNotFoundError:
        installed = False
    if not installed:
        raise InputError(
            f"{needed_for} needs {module}, which is not installed. "
            f'In your clone of ner_trainer, run: pip install ".[{extra}]"'
        )


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def requirement_name(requirement: str) -> str:
    """Return the package's name from a line of requirements."""
    return re.split(r"[^\w.-]", requirement)[0]


def installed_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def release(version: str) -> list[int]:
    """Parse a version's leading numbers, so that a vendor's 2.7.0a0+nv25 counts as 2.7."""
    numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
    return [*numbers, 0, 0, 0][:4]
