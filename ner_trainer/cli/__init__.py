"""The command line. `main` finds the command, runs it, and turns its errors into messages and an exit status.

A command's arguments and its run are in commands.py, or for `azure` in azure.py. They are imported only once a command
is chosen, so that --help and --version need no other package.
"""

import errno
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from ner_trainer import __version__
from ner_trainer.errors import GateFailed, InputError, NerTrainerError
from ner_trainer.storage import remove_temporary_files

COMMANDS = {
    "train": "Fine-tune a model. This is the default when only options are given.",
    "evaluate": "Score a model on a labelled file.",
    "score": "Score one tagged file against another.",
    "compare": "Say whether one model, or one file of predictions, is really better than another.",
    "crossval": "Train and score on each of several folds, and rank the training labels by doubt.",
    "audit": "Rank labelled sentences by how much a model doubts their labels.",
    "sample": "Draw a random sample of unlabelled texts to label.",
    "suggest": "Pick the unlabelled texts that are most worth labelling.",
    "review": "Write one offline page on which to label texts, or to correct their labels.",
    "predict": "Find the entities in raw text, or score pairs of texts.",
    "redact": "Mask the entities in documents and tables, and write them to a new folder.",
    "check": "List the faults and the statistics of labelled files.",
    "convert": "Rewrite a labelled file as JSON Lines or CoNLL.",
    "plan": "Forecast the memory that a run needs on a GPU or an Azure VM size.",
    "doctor": "Check that training works on this machine or cluster, under any launcher.",
    "export": "Write a model as ONNX, or as an MLflow model.",
    "azure": "Write, rehearse and submit Azure ML jobs and endpoints.",
}
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# These run a model.
MODEL_COMMANDS = ("train", "evaluate", "compare", "crossval", "audit", "sample", "suggest", "predict", "redact")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return the exit status: 0 when done, 2 for bad input, 3 at a gate, and else 1."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # as under 2>&-, where the next file that is opened would get its number
            setattr(sys, name, Path(os.devnull).open("w", errors="replace"))  # noqa: SIM115
            os.dup2(getattr(sys, name).fileno(), number)
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()  # here, where a full disk can be explained
        return 0
    except NerTrainerError as error:
        if error.is_echo:
            time.sleep(1)  # once a rank exits the launcher kills the rest, perhaps before the message is out
        else:
            _print_error(f"Error: {error}")
        status = 3 if isinstance(error, GateFailed) else 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        _print_error("Interrupted.")
        status = 1
    except BrokenPipeError:  # as under `| head`
        status = 1
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRORS:
            place = error.filename or "the output"
            _print_error(
                f"Error: Cannot write {place}: {error.strerror}. It is incomplete. Make room, and run this again."
            )
        else:
            traceback.print_exc()
        status = 1
    try:
        sys.stdout.flush()
    except OSError:  # Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    _exit_if_in_process_group(status)
    return status


def _print_error(message: str) -> None:
    """Write a line to standard error, with its control characters escaped."""
    from ner_trainer.console import escape_controls, stderr

    stderr.file.write(f"{escape_controls(message)}\n")


def _dispatch(argv: list[str]) -> None:
    """Print the help or the version, or run the command that `argv` names, explaining a package that it lacks."""
    if not argv or argv[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: ner-trainer COMMAND [options]\n\n{listing}\n\n`ner-trainer COMMAND --help` lists the options.")
        return
    if argv[0] == "--version":
        print(__version__)
        return
    name = "train" if argv[0].startswith("-") else argv.pop(0)
    if name not in COMMANDS:
        raise InputError(f'"{name}" is not a command. The commands are {", ".join(COMMANDS)}.')

    try:
        _run_command(name, argv)
    except ModuleNotFoundError as error:  # as in the small install that only runs an exported model
        from ner_trainer.serving.bundle import ALWAYS_NEEDED

        if (package := str(error.name).partition(".")[0]) not in ALWAYS_NEEDED:
            raise
        raise InputError(
            f"This needs {package}, which is not installed. In your clone of ner_trainer, run: pip install ."
        ) from None


def _run_command(name: str, argv: list[str]) -> None:
    """Import one command's handlers, parse its arguments, and run it."""
    from ner_trainer.cli.parsing import Parser
    from ner_trainer.console import showing_messages
    from ner_trainer.runtime.platform import keep_freed_memory

    if name == "azure":
        from ner_trainer.cli.azure import add_azure_arguments, run_azure

        add_arguments, run = add_azure_arguments, run_azure
    else:
        from ner_trainer.cli.commands import HANDLERS

        add_arguments, run = HANDLERS[name]
    parser = Parser(prog=f"ner-trainer {name}", description=COMMANDS[name])
    add_arguments(parser)
    if name in MODEL_COMMANDS:
        keep_freed_memory()
    with showing_messages(even_if_configured=True):
        run(parser.parse(argv))


def _exit_if_in_process_group(status: int) -> None:
    """Exit at once if a process group is open: closing it waits for collectives that a failed rank may never end."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        remove_temporary_files()
        os._exit(status)
