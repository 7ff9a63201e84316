"""Keeping a rehearsal short. `train` obeys variables, wherever it is called; other programs need the flags."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ner_trainer.azure.definition import COPY_MODEL_COMMAND
from ner_trainer.azure.rehearsal.steps import Step
from ner_trainer.config import REHEARSAL_VARIABLES
from ner_trainer.console import log

# A comment, or one simple command: up to an operator or a line's end that is neither quoted nor escaped.
SIMPLE_COMMAND = re.compile(r"""#[^\n]*|(?:"[^"]*"|'[^']*'|\$\([^)]*\)|\\.|>&|(?<=\S)#|[^;|&()\n#])+""", re.DOTALL)
RUNS_A_SCRIPT = re.compile(r"\b(?:python[\d.]*|accelerate|torchrun|deepspeed)\s")
INSTALLS = re.compile(r"\b(?:pip[\d.]*|conda|mamba)\s+(?:-\S+\s+)*install\b")
# Elsewhere than at a command's start, and with no subcommand, `ner-trainer` may be a folder or a package.
OUR_PROGRAM = r"(?:-m\s+ner_trainer|(?:^|[;&|(])\s*(?:\w+=\S*\s+)*(?:[\w./-]*/)?ner-trainer)"
OUR_COMMAND = re.compile(rf"{OUR_PROGRAM}(?!\S)|\bner-trainer[ \t]+[a-z]", re.MULTILINE)
OUR_TRAINING = re.compile(
    rf"(?:-m\s+ner_trainer|\bner-trainer)\s+train\b|{OUR_PROGRAM}(?:[\s\\]+-(?!-version|-help|h\b)|\s*\Z)", re.MULTILINE
)
USES_TRAIN = re.compile(
    r"from\s+ner_trainer\s+import\s+(?:\([^)]*|[^\n]*)\btrain\b|\bner_trainer\.train\("
    r"|import\s+ner_trainer\s+as\s+(\w+).*\b\1\.train\(",
    re.DOTALL,
)
HAS_THE_FLAG = re.compile(r"--max[_-]train[_-]steps\b")
DECLARES_THE_FLAG = re.compile(r"--max[_-]train[_-]steps[\"']|\bparse_options\(")


def limited(step: Step, options: Mapping[str, int | None]) -> Step:
    given = {name: value for name, value in options.items() if value}
    if given and not trains(step) and not all(OUR_COMMAND.search(part[0]) for part in _parts(step)):
        log.info(f"Step {step.name} runs in full: it shows no call of `train` and no --max_train_steps of its own.")
    variables = {REHEARSAL_VARIABLES[name]: str(value) for name, value in given.items()}
    return replace(step, command=_with_flags(step, given), variables=step.variables | variables)


def trains(step: Step) -> bool:
    """As far as its command and its scripts show."""
    return bool(_ends_of_trainings(step)) or _trains_through_us(step)


def _with_flags(step: Step, options: Mapping[str, int]) -> str:
    command = step.command
    for end, joiner in reversed(_ends_of_trainings(step)):
        flags = "".join(f" --{name.replace('_', joiner)} {value}" for name, value in options.items())
        command = command[:end] + flags + command[end:]
    return command


def _ends_of_trainings(step: Step) -> list[tuple[int, str]]:
    """Where flags go, and what joins their words. Ours gets them too: a job's code may hold an earlier ner_trainer."""
    parts = _parts(step)
    scripts = [part for part in parts if RUNS_A_SCRIPT.search(part[0])]
    shown = {part: _with_scripts(step, part[0]) if part in scripts else part[0] for part in parts}
    found = [
        part
        for part in parts
        if OUR_TRAINING.search(part[0]) or HAS_THE_FLAG.search(part[0]) or DECLARES_THE_FLAG.search(shown[part])
    ]
    is_the_training = not step.in_pipeline or step.distribution is not None
    if not found and is_the_training and not _trains_through_us(step):
        others = [part for part in parts if not OUR_COMMAND.search(part[0])]
        # Beside a command of ours, only a script may be the training.
        found = ([part for part in others if part in scripts] or (others if others == parts else []))[-1:]
    return [(part.start() + len(part[0].rstrip()), "-" if "--max-train" in shown[part] else "_") for part in found]


def _parts(step: Step) -> list[re.Match[str]]:
    """The simple commands that may train."""
    parts = (part for part in SIMPLE_COMMAND.finditer(step.command) if COPY_MODEL_COMMAND not in part[0])
    return [part for part in parts if part[0].strip() and part[0][0] != "#" and not INSTALLS.search(part[0])]


def _trains_through_us(step: Step) -> bool:
    text = _with_scripts(step, step.command)
    return bool(OUR_TRAINING.search(text) or USES_TRAIN.search(text))


def _with_scripts(step: Step, command: str) -> str:
    """The command, and the text of each Python or shell script that it names."""
    names = re.findall(r"[\w./-]+\.(?:py|sh)\b", command)
    names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"-m\s+([\w.]+)", command)]
    folder = step.code.parent if step.code and step.code.is_file() else step.code
    scripts = [folder / name for name in names if folder and (folder / name).is_file()]
    return "\n".join([command, *(script.read_text(encoding="utf-8", errors="replace") for script in scripts)])
