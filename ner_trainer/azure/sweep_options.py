"""The options that turn a job into a sweep."""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ner_trainer.azure.arguments import is_input
from ner_trainer.azure.counts import require_counts
from ner_trainer.azure.sweep import SWEEPABLE, LogRange, Sweep
from ner_trainer.config import ALIASES, TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.option_values import allowed_by

RANGE = re.compile(r"([^,/]+?)\.\.([^,/]+)")
FORMS = "learning_rate=2e-5,5e-5, or learning_rate=1e-5..1e-4 for a range on a log scale"
HINTS = {declared.name: declared.type for declared in fields(TrainConfig)}


def sweep_of(
    config: TrainConfig,
    sweep: Mapping[str, Iterable[Any] | str] | None,
    objective: str | None,
    max_trials: int | None,
    concurrent_trials: int | None,
) -> Sweep | None:
    limits = {"max_trials": max_trials, "concurrent_trials": concurrent_trials}
    if not sweep:
        for name, value in {"objective": objective, **limits}.items():
            if value is not None:
                raise InputError(f"--{name} is for a sweep. Add --sweep, or drop it.")
        return None
    require_counts(**limits)
    if not isinstance(sweep, Mapping):
        raise InputError('sweep takes a mapping, as in {"learning_rate": [2e-5, 5e-5]}.')
    space: dict[str, tuple[Any, ...] | LogRange] = {}
    for name, values in zip(map(sweepable, sweep), sweep.values(), strict=True):
        if isinstance(values, str) and (ends := RANGE.fullmatch(values)):
            space[name] = _range(name, ends[1], ends[2], config)
        elif isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f'A sweep cannot take {values!r} for {name}. Pass a list, or a range as in "1e-5..1e-4".')
        else:
            space[name] = _choices(name, values, config)
    from ner_trainer.azure.preflight import monitor_of

    score = (objective or monitor_of(config)).removeprefix("best_").removeprefix("validation_")
    return Sweep(space, score, max_trials, concurrent_trials)


def sweepable(name: str) -> str:
    """The option's own name, if a sweep can vary it."""
    if (name := ALIASES.get(name, name)) not in SWEEPABLE:
        close = [] if name in HINTS else difflib.get_close_matches(name, SWEEPABLE, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It can vary {', '.join(SWEEPABLE)}."
        raise InputError(f"A sweep cannot vary {name}. {hint}")
    return name


def _choices(name: str, given: Iterable[Any], config: TrainConfig) -> tuple[Any, ...]:
    values = tuple(dict.fromkeys(_checked(name, value, config) for value in given))
    if None in values:
        raise InputError(f"--sweep {name} cannot hold None. State each value.")
    for word in map(str, values):
        if is_input(name, word):
            raise InputError(f"--sweep {name} cannot hold {word!r}, a folder or an asset. It takes names on the hub.")
        if not re.fullmatch(r"\w[\w./+-]*", word, re.ASCII):
            raise InputError(
                f"--sweep {name} cannot hold {word!r}. Azure pastes each value into the command, so it takes "
                "numbers, plain words and names on the hub."
            )
    if len(values) < 2:
        raise InputError(f"--sweep {name} has one value. Write several, as in {FORMS}.")
    return values


def _range(name: str, low: str, high: str, config: TrainConfig) -> LogRange:
    if float not in allowed_by(HINTS[name]):
        raise InputError(f"--sweep {name} takes no range, since that gives fractions. List its values, as in A,B,C.")
    found = LogRange(*(_checked(name, _number(end), config) for end in (low, high)))
    if not 0 < found.low < found.high:
        raise InputError(f"--sweep {name}={low}..{high} is no range on a log scale. Write LOW..HIGH, both above 0.")
    return found


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text  # for TrainConfig to refuse


def _checked(name: str, value: Any, config: TrainConfig) -> Any:
    return getattr(replace(config, **{name: value}), name)
