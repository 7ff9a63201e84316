"""MERGED."""

import difflib
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import fields
from inspect import signature
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ner_trainer.config import ALIASES, GENERATION_OPTIONS, TrainConfig, allowed_by, describe_values
from ner_trainer.errors import InputError

# --- was cli/parsing.py
# Flags and config files. `--a-b` equals `--a_b`, and a boolean may stand alone or take a value.

OPTIONS = {declared.name: declared for declared in fields(TrainConfig)}
NEGATIVE = re.compile(r"-\.?\d")
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Options of transformers' example scripts, for which the nearest name here would be bad advice.
ADVICE = {
    "with_tracking": "--report_to alone turns on the trackers that it names.",
    "task_name": "Name the column of tags with --label_column_name.",
    "per_device_eval_batch_size": "Drop it: --max_tokens bounds the memory of evaluation too, and is chosen for you.",
    "resume_from_checkpoint": "Drop it: the same command, run again, resumes.",
    "return_entity_level_metrics": "Drop it: scores by type are always given.",
    "ignore_mismatched_sizes": "Drop it: the head is always fitted to the data's labels.",
    "label_all_tokens": "Drop it: a word is trained and read at its first subword.",
    **dict.fromkeys(("text_column", "summary_column"), "Name both with --text_column_name SOURCE,TARGET."),
    **dict.fromkeys(("source_lang", "target_lang"), "Name both with --text_column_name translation.en,translation.de."),
    "val_max_target_length": "Drop it: --max_target_length bounds generation too.",
    "predict_with_generate": "Drop it: --task text2text always generates.",
    "hub_token": "Options are saved and logged, so set the variable HF_TOKEN instead, or run `hf auth login`.",
    "hub_strategy": "Drop it: --push_to_hub uploads the best model once, at the end.",
    **dict.fromkeys(
        ("config_name", "tokenizer_name", "model_type"),
        "Save the config, the tokenizer and the weights into one folder, and pass that as --model_name_or_path.",
    ),
}


class Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        self.actions: list[Action] = []
        self.commands: dict[str, Parser] = {}
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: str, group: Any = None, **settings: Any) -> Action:
        """Name a group here, and add nothing to it directly: `parse` must know every flag."""
        add = group.add_argument if group else super().add_argument
        self.actions.append(add(*names, **settings))
        return self.actions[-1]

    def add_commands(self, summaries: dict[str, str]) -> None:
        """Give `commands` a parser for each. `command` in the result says which one was given."""
        chooser = self.add_subparsers(dest="command", required=True)
        for name, summary in summaries.items():
            self.commands[name] = chooser.add_parser(name, help=summary, description=summary)

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(f"--{name}", nargs="?", const=True, default=False, type=_truth, help=help, metavar="BOOL")

    def add_options(self, names: Collection[str] = tuple(OPTIONS), **defaults: Any) -> None:
        """Add these options of TrainConfig, which `config_from` then checks. Give both the same `defaults`."""
        titles = dict.fromkeys(OPTIONS[name].metadata["group"] for name in names)
        groups = {title: self.add_argument_group(f"{title.capitalize()} options") for title in titles}
        for name in names:
            declared = OPTIONS[name]
            allowed = allowed_by(declared.type)
            aliases = [f"--{alias}" for alias, target in ALIASES.items() if target == name]
            default = "" if declared.default is None else f" Default: {defaults.get(name, declared.default)}."
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in allowed else {}
            self.add_argument(
                f"--{name}",
                *aliases,
                group=groups[declared.metadata["group"]],
                help=declared.metadata["help"] + default,
                metavar="|".join(_metavar(kind) for kind in allowed if _metavar(kind)),
                **bare,
            )

    def add_train_options(self) -> None:
        self.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags override it.")
        self.add_options()

    def parse(self, argv: Sequence[str]) -> Namespace:
        command = self.commands.get(argv[0], self) if argv else self
        flags = {flag: action for action in command.actions for flag in action.option_strings}
        end = argv.index("--") if "--" in argv else len(argv)  # what follows is not ours to read
        ours: list[str] = []
        for argument in (_normalised(argument, flags) for argument in argv[:end]):
            if ours and ours[-1] in flags and NEGATIVE.match(argument):  # before Python 3.14, -5,5 passes for a flag
                ours[-1] += f"={argument}"
            else:
                ours.append(argument)
        if self.commands or end < len(argv) or all(action.option_strings for action in self.actions):
            return self.parse_args([*ours, *argv[end:]])
        # Flags may stand anywhere, and a bare boolean must not take the model or the file for its value.
        booleans = [flag for flag, action in flags.items() if action.nargs == "?"]
        return self.parse_intermixed_args(
            [f"{a}=true" if a in booleans and after.lower() not in TRUTH else a for a, after in pairwise([*ours, ""])]
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def config_from(arguments: Namespace, **defaults: Any) -> TrainConfig:
    given = vars(arguments)
    texts = _read_config_file(given["config"]) if given.get("config") else {}
    flags = {name: given[name] for name in OPTIONS if given.get(name) is not None}
    if flags.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        texts.pop("batch_size", None)  # a saved config.yaml always has one, and flags override
    return TrainConfig(**defaults | {name: _value(name, text) for name, text in {**texts, **flags}.items()})


def config_for_a_model(arguments: Namespace) -> TrainConfig:
    """For commands that take the task from a saved model: an option of generation needs no --task beside it."""
    generates = any(getattr(arguments, name) is not None for name in GENERATION_OPTIONS)
    return config_from(arguments, **({"task": "text2text"} if generates else {}))


def keywords_of(arguments: Namespace, config: TrainConfig) -> dict[str, Any]:
    """The options that were given, as a command's function takes them."""
    return {name: getattr(config, name) for name in OPTIONS if getattr(arguments, name, None) is not None}


def _normalised(argument: str, known: Collection[str]) -> str:
    flag, equals, value = argument.partition("=")
    if not flag.startswith("--") or flag == "--" or " " in flag:
        return argument
    flag = "--" + flag[2:].replace("-", "_")
    if flag not in known:
        raise InputError(f"There is no option {flag}. {_suggestion(flag, known)}")
    return flag + equals + value


def _suggestion(name: str, known: Collection[str]) -> str:
    if advice := ADVICE.get(name.lstrip("-")):
        return advice
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else "--help lists the options."


def _read_config_file(path: str) -> dict[str, str]:
    """Values stay text, as flags are: YAML alone would read `no` as false and `5e-5` as a string."""
    try:
        document = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the config file {path}: {' '.join(str(error).split())}. Fix it.") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a list of options. Write one a line, as in `learning_rate: 5e-5`.")
    texts = {}
    for key, value in document.value if document else ():
        name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        name = ALIASES.get(name, name)
        if name not in OPTIONS:
            raise InputError(f"{place}: there is no option {name}. {_suggestion(name, OPTIONS)}")
        if not isinstance(value, yaml.ScalarNode):
            raise InputError(f"{place}: {name} takes one value: {describe_values(OPTIONS[name].type)}.")
        if not value.tag.endswith(":null"):
            texts[name] = value.value
    return texts


def _value(name: str, text: str) -> Any:
    """Text that fits no type is passed on, for TrainConfig to refuse."""
    allowed = allowed_by(OPTIONS[name].type)
    for kind, convert in ((int, int), (float, float), (bool, _truth)):
        if kind in allowed:
            with suppress(ValueError, ArgumentTypeError):
                return convert(text)
    return text


def _truth(text: str) -> bool:
    if text.lower() not in TRUTH:
        raise ArgumentTypeError(f"expected true or false, not {text}")
    return TRUTH[text.lower()]


def _metavar(kind: Any) -> str:
    return kind if isinstance(kind, str) else {int: "N", float: "X", str: "TEXT", bool: "BOOL"}.get(kind, "")


# --- was cli/azure/keywords.py


def keywords_for(function: Callable[..., object], arguments: Namespace, **parsed: Any) -> dict[str, Any]:
    """A command's flags have the names of its function's parameters."""
    return {name: getattr(arguments, name) for name in signature(function).parameters if name not in parsed} | parsed
