"""The flags that turn a job into a sweep."""

import difflib
import re
from argparse import Namespace
from typing import Any

from ner_trainer.azure.arguments import is_input
from ner_trainer.azure.sweep import CONCURRENT_TRIALS, RANDOM_TRIALS, SWEEPABLE, LogRange, Sweep
from ner_trainer.cli.parsing import OPTIONS, Parser, config_from
from ner_trainer.config import ALIASES, TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.option_values import allowed_by

ONLY_FOR_A_SWEEP = ("objective", "max_trials", "concurrent_trials")
RANGE = re.compile(r"([^,/]+?)\.\.([^,/]+)")
FORMS = "learning_rate=2e-5,5e-5, or learning_rate=1e-5..1e-4 for a range on a log scale"


def add_sweep_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("Sweep")
    parser.add_argument(
        "--sweep", action="append", metavar="NAME=A,B", group=group, help=f"As in {FORMS}. May be repeated."
    )
    parser.add_argument(
        "--objective", metavar="SCORE", group=group, help="The validation score to optimize. Default: the task's own."
    )
    parser.add_argument(
        "--max_trials", type=int, metavar="N", group=group,
        help=f"Default: every combination, or {RANDOM_TRIALS} with a range.",
    )  # fmt: skip
    parser.add_argument(
        "--concurrent_trials", type=int, metavar="N", group=group,
        help=f"Each takes nodes of its own. Default: {CONCURRENT_TRIALS}.",
    )  # fmt: skip


def sweep_from(arguments: Namespace, config: TrainConfig) -> Sweep | None:
    for name in ONLY_FOR_A_SWEEP:
        if (value := getattr(arguments, name)) is not None and not arguments.sweep:
            raise InputError(f"--{name} is for a sweep. Add --sweep, or drop it.")
        if isinstance(value, int) and value < 1:
            raise InputError(f"--{name} cannot be {value}. It must be at least 1.")
    if not arguments.sweep:
        return None
    space: dict[str, tuple[Any, ...] | LogRange] = {}
    for item in arguments.sweep:
        name, text = _name_and_text(item)
        if name in space or getattr(arguments, name) is not None:
            raise InputError(f"{name} is given twice. Put all its values into one --sweep, and drop --{name}.")
        ends = RANGE.fullmatch(text)
        space[name] = _range(name, ends[1], ends[2], arguments) if ends else _choices(name, text, arguments)
    from ner_trainer.azure.preflight import monitor_of

    objective = (arguments.objective or monitor_of(config)).removeprefix("validation_")
    return Sweep(space, objective, arguments.max_trials, arguments.concurrent_trials)


def _name_and_text(item: str) -> tuple[str, str]:
    name, _, text = (part.strip() for part in item.partition("="))
    name = name.lstrip("-").replace("-", "_")
    name = ALIASES.get(name, name)
    if not text or "..." in text or text.endswith(","):
        raise InputError(f"--sweep cannot be {item!r}. Write it as in {FORMS}, with no space.")
    if name not in SWEEPABLE:
        close = [] if name in OPTIONS else difflib.get_close_matches(name, SWEEPABLE, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It can vary {', '.join(SWEEPABLE)}."
        raise InputError(f"A sweep cannot vary {name}. {hint}")
    return name, text


def _choices(name: str, text: str, arguments: Namespace) -> tuple[Any, ...]:
    words = [word.strip() for word in text.split(",")]
    values = tuple(dict.fromkeys(_value(name, word, arguments) for word in words))
    for word in words:
        if is_input(name, word):
            raise InputError(f"--sweep {name} cannot hold {word!r}, a folder or an asset. It takes names on the hub.")
        if not re.fullmatch(r"\w[\w./+-]*|\.\d+", word, re.ASCII):
            raise InputError(
                f"--sweep {name} cannot hold {word!r}. Azure pastes each value into the command, so it takes "
                "numbers, plain words and names on the hub."
            )
    if len(values) < 2:
        raise InputError(f"--sweep {name} has one value. Write several, as in {FORMS}.")
    return values


def _range(name: str, low: str, high: str, arguments: Namespace) -> LogRange:
    if float not in allowed_by(OPTIONS[name].type):
        raise InputError(f"--sweep {name} takes no range, since that gives fractions. List its values, as in A,B,C.")
    found = LogRange(_value(name, low, arguments), _value(name, high, arguments))
    if not 0 < found.low < found.high:
        raise InputError(f"--sweep {name}={low}..{high} is no range on a log scale. Write LOW..HIGH, both above 0.")
    return found


def _value(name: str, text: str, arguments: Namespace) -> Any:
    """As the flag would be read, and refused."""
    return getattr(config_from(Namespace(**vars(arguments) | {name: text})), name)
