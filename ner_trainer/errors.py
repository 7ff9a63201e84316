"""Errors that users can act on. Each message names the cause and the fix."""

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
