"""The command line. Each command is one module with `add_arguments(parser)` and `run(arguments)`."""

import errno
import os
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ner_trainer import __version__
from ner_trainer.errors import InputError, NerTrainerError
from ner_trainer.scratch import remove_temporary_files

COMMANDS = {
    "train": "Fine-tune a model. This is the default when only options are given.",
    "evaluate": "Score a model on a labelled file.",
    "score": "Score one tagged file against another.",
    "compare": "Say whether one model, or one file of predictions, is really better than another.",
    "crossval": "Train and score on each of several folds, and rank the training labels by doubt.",
    "audit": "Rank labelled sentences by how much a model doubts their labels.",
    "suggest": "Pick the unlabelled texts that are most worth labelling.",
    "predict": "Find the entities in raw text, or score pairs of texts.",
    "check": "List the faults and the statistics of labelled files.",
    "convert": "Rewrite a labelled file as JSON Lines or CoNLL.",
    "plan": "Forecast the memory that a run needs on a GPU or an Azure VM size.",
    "doctor": "Check that training works on this machine or cluster, under any launcher.",
    "export": "Write a model as ONNX, or as an MLflow model.",
    "azure": "Write, rehearse and submit Azure ML jobs and endpoints.",
}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUN_A_MODEL = ("train", "evaluate", "compare", "crossval", "audit", "suggest", "predict")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 when done, 2 for the user's input or options, and 1 for anything else."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # as under 2>&-, where the next file that is opened would get its number
            setattr(sys, name, Path(os.devnull).open("w", errors="replace"))  # noqa: SIM115
            os.dup2(getattr(sys, name).fileno(), number)
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()  # here, where a full disk can be explained
        return status
    except NerTrainerError as error:
        if error.is_echo:
            time.sleep(1)  # once a rank exits the launcher kills the rest, perhaps before the message is out
        else:
            _say(f"Error: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        _say("Interrupted.")
        status = 1
    except BrokenPipeError:  # as under `| head`
        status = 1
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            place = error.filename or "the output"
            _say(f"Error: Cannot write {place}: {error.strerror}. It is incomplete. Make room, and run this again.")
        else:
            traceback.print_exc()
        status = 1
    try:
        sys.stdout.flush()
    except OSError:  # Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    _leave_group_at_once(status)
    return status


def _say(message: str) -> None:
    from ner_trainer.console import escape_controls, stderr

    stderr.file.write(f"{escape_controls(message)}\n")


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: ner-trainer COMMAND [options]\n\n{listing}\n\n`ner-trainer COMMAND --help` lists the options.")
        return 0
    if argv[0] == "--version":
        print(__version__)
        return 0
    name = "train" if argv[0].startswith("-") else argv.pop(0)
    if name not in COMMANDS:
        raise InputError(f'"{name}" is not a command. The commands are {", ".join(COMMANDS)}.')

    try:
        return _run(name, argv)
    except ModuleNotFoundError as error:  # as in the small install that only runs an exported model
        from ner_trainer.serving.bundle import ALWAYS_NEEDED

        if (package := str(error.name).partition(".")[0]) not in ALWAYS_NEEDED:
            raise
        raise InputError(
            f"This needs {package}, which is not installed. In your clone of ner_trainer, run: pip install ."
        ) from None


def _run(name: str, argv: list[str]) -> int:
    from ner_trainer.cli.parsing import Parser
    from ner_trainer.console import showing_messages
    from ner_trainer.runtime.platform import keep_freed_memory

    module = import_module(f"{__name__}.azure" if name == "azure" else f"{__name__}.commands")
    parser = Parser(prog=f"ner-trainer {name}", description=COMMANDS[name])
    getattr(module, f"add_{name}_arguments")(parser)
    if name in RUN_A_MODEL:
        keep_freed_memory()
    with showing_messages(even_if_configured=True):
        return getattr(module, f"run_{name}")(parser.parse(argv)) or 0


def _leave_group_at_once(status: int) -> None:
    """Closing a process group waits for its collectives, which may never end once a rank has failed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        remove_temporary_files()
        os._exit(status)
