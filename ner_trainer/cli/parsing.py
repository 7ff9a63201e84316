"""Parse flags and config files into a TrainConfig. `--a-b` equals `--a_b`, and a boolean may stand alone."""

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

from ner_trainer.config import ALIASES, GENERATION_OPTIONS, TrainConfig, describe_values, types_allowed_by
from ner_trainer.errors import InputError

OPTIONS = {declared.name: declared for declared in fields(TrainConfig)}
NEGATIVE_NUMBER = re.compile(r"-\.?\d")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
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


class _StoreOnce(Action):
    """Stores an argument's value, and refuses a second one that differs. argparse would keep the last."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        first_flag, first = parser.given.setdefault(self.dest, (flag, value))
        if flag and _parse_value(self.dest, first) != _parse_value(self.dest, value):
            raise InputError(
                f"{self.option_strings[0]} takes one value, and is given twice: {first_flag} {first} and {flag} "
                f"{value}. Drop one."
            )
        setattr(namespace, self.dest, value)


class Parser(ArgumentParser):
    """An ArgumentParser that knows TrainConfig's options, suggests the nearest to a typo, and raises InputError."""

    def __init__(self, **settings: Any) -> None:
        self.actions: list[Action] = []
        self.commands: dict[str, Parser] = {}
        self.given: dict[str, tuple[str | None, Any]] = {}  # each option's first flag and value, while parsing
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _StoreOnce)

    def add_argument(self, *names: str, group: Any = None, **settings: Any) -> Action:
        """Add an argument, to `group` if one is given. Never add to a group directly: `parse` must know every flag."""
        add = group.add_argument if group else super().add_argument
        self.actions.append(add(*names, **settings))
        return self.actions[-1]

    def add_commands(self, summaries: dict[str, str]) -> None:
        """Add subcommands, whose parsers go in `self.commands`. `command` in the result names the one given."""
        chooser = self.add_subparsers(dest="command", required=True)
        for name, summary in summaries.items():
            self.commands[name] = chooser.add_parser(name, help=summary, description=summary)

    def add_flag(self, name: str, help: str) -> None:
        """Add a boolean option that is off by default, and may stand alone or take true or false."""
        self.add_argument(
            f"--{name}", nargs="?", const=True, default=False, type=_parse_bool, help=help, metavar="BOOL"
        )

    def add_options(self, names: Collection[str] = tuple(OPTIONS), **defaults: Any) -> None:
        """Add these options of TrainConfig, which `config_from` then checks. Give both the same `defaults`."""
        titles = dict.fromkeys(OPTIONS[name].metadata["group"] for name in names)
        groups = {title: self.add_argument_group(f"{title.capitalize()} options") for title in titles}
        for name in names:
            declared = OPTIONS[name]
            allowed = types_allowed_by(declared.type)
            aliases = [f"--{alias}" for alias, target in ALIASES.items() if target == name]
            default = "" if declared.default is None else f" Default: {defaults.get(name, declared.default)}."
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in allowed else {}
            self.add_argument(
                f"--{name}",
                *aliases,
                action="append" if Sequence in allowed else None,
                group=groups[declared.metadata["group"]],
                help=declared.metadata["help"] + default,
                metavar="|".join(_metavar(kind) for kind in allowed if _metavar(kind)),
                **bare,
            )

    def add_declared_options(self, cls: type, group: Any = None) -> None:
        """Add a flag for each field that a dataclass declares with `option`. One not given is None or False."""
        for declared in (declared for declared in fields(cls) if declared.metadata):
            allowed, help = types_allowed_by(declared.type), declared.metadata["help"]
            if bool in allowed:
                self.add_flag(declared.name, help)
                continue
            self.add_argument(
                f"--{declared.name}",
                group=group,
                type=next((kind for kind in (int, float) if kind in allowed), str),
                choices=[choice for choice in allowed if isinstance(choice, str)] or None,
                metavar="N" if int in allowed else declared.metadata["metavar"],
                help=help if declared.default is None else f"{help} Default: {declared.default}.",
            )

    def add_train_options(self) -> None:
        """Add --config and every option of TrainConfig."""
        self.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags override it.")
        self.add_options()

    def parse(self, argv: Sequence[str]) -> Namespace:
        """Parse a command line, in which flags may be spelt with dashes and may stand among the positionals."""
        command = self.commands.get(argv[0], self) if argv else self
        command.given.clear()
        flags = {flag: action for action in command.actions for flag in action.option_strings}
        end = argv.index("--") if "--" in argv else len(argv)  # what follows is passed on unchanged
        normalised: list[str] = []
        for argument in (_normalise_flag(argument, flags) for argument in argv[:end]):
            # Before Python 3.14, argparse takes a value such as -5,5 for a flag.
            if normalised and normalised[-1] in flags and NEGATIVE_NUMBER.match(argument):
                normalised[-1] += f"={argument}"
            else:
                normalised.append(argument)
        if self.commands or end < len(argv) or all(action.option_strings for action in self.actions):
            return self.parse_args([*normalised, *argv[end:]])
        # Flags may stand anywhere, and a bare boolean must not take the model or the file for its value.
        booleans = [flag for flag, action in flags.items() if action.nargs == "?"]
        explicit = [
            f"{argument}=true" if argument in booleans and following.lower() not in BOOLEANS else argument
            for argument, following in pairwise([*normalised, ""])
        ]
        return self.parse_intermixed_args(explicit)

    def error(self, message: str) -> NoReturn:
        """Raise InputError, where argparse would print the usage and exit."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def config_from(arguments: Namespace, **defaults: Any) -> TrainConfig:
    """Build a TrainConfig from parsed flags, which override the --config file, which overrides `defaults`."""
    given = vars(arguments)
    texts = _read_config_file(given["config"]) if given.get("config") else {}
    flags = {name: given[name] for name in OPTIONS if given.get(name) is not None}
    if flags.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        texts.pop("batch_size", None)  # a saved config.yaml always has one, and flags override
    return TrainConfig(**defaults | {name: _parse_value(name, text) for name, text in {**texts, **flags}.items()})


def config_for_a_model(arguments: Namespace) -> TrainConfig:
    """Build the TrainConfig of a command that runs a saved model, where an option of generation needs no --task."""
    generates = any(getattr(arguments, name) is not None for name in GENERATION_OPTIONS)
    return config_from(arguments, **({"task": "text2text"} if generates else {}))


def keywords_of(arguments: Namespace, config: TrainConfig) -> dict[str, Any]:
    """Return the options of TrainConfig that were given as flags, as keywords for the command's function."""
    return {name: getattr(config, name) for name in OPTIONS if getattr(arguments, name, None) is not None}


def keywords_for(function: Callable[..., object], arguments: Namespace, **parsed: Any) -> dict[str, Any]:
    """Return a keyword for each parameter of `function`: from `parsed`, or else from the flag of the same name."""
    return {name: getattr(arguments, name) for name in signature(function).parameters if name not in parsed} | parsed


def _normalise_flag(argument: str, known: Collection[str]) -> str:
    """Rewrite --a-b as --a_b, and refuse a flag that is not known. Return any other argument unchanged."""
    flag, equals, value = argument.partition("=")
    if not flag.startswith("--") or flag == "--" or " " in flag:
        return argument
    flag = "--" + flag[2:].replace("-", "_")
    if flag not in known:
        raise InputError(f"There is no option {flag}. {_suggest_option(flag, known)}")
    return flag + equals + value


def _suggest_option(name: str, known: Collection[str]) -> str:
    """Return advice for an unknown option: what replaces it here, or the nearest known name."""
    if advice := ADVICE.get(name.lstrip("-")):
        return advice
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else "--help lists the options."


def _read_config_file(path: str) -> dict[str, str | list[str]]:
    """Read a YAML file's options as text, like flags. YAML alone would read `no` as false and `5e-5` as a string."""
    try:
        document = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the config file {path}: {' '.join(str(error).split())}. Fix it.") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a list of options. Write one a line, as in `learning_rate: 5e-5`.")
    texts: dict[str, str | list[str]] = {}
    lines: dict[str, int] = {}
    for key, value in document.value if document else ():
        name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        name = ALIASES.get(name, name)
        if name not in OPTIONS:
            raise InputError(f"{place}: there is no option {name}. {_suggest_option(name, OPTIONS)}")
        takes_list = Sequence in types_allowed_by(OPTIONS[name].type)
        if name in lines:
            fix = f"Write one list, as in `{name}: [a.csv, b.csv]`" if takes_list else "Drop one"
            raise InputError(f"{place}: {name} is already given on line {lines[name]}. {fix}.")
        lines[name] = key.start_mark.line + 1
        if takes_list and isinstance(value, yaml.SequenceNode) and value.value and all(map(_is_text, value.value)):
            texts[name] = [item.value for item in value.value]
        elif not isinstance(value, yaml.ScalarNode):
            wanted = "a path, or a list of paths" if takes_list else f"one value: {describe_values(OPTIONS[name].type)}"
            raise InputError(f"{place}: {name} takes {wanted}.")
        elif _is_text(value):
            texts[name] = value.value
    return texts


def _is_text(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")


def _parse_value(name: str, text: Any) -> Any:
    """Convert an option's text to a type that it allows. Text that fits none is left for TrainConfig to refuse."""
    allowed = types_allowed_by(OPTIONS[name].type) if name in OPTIONS else []
    for kind, convert in ((int, int), (float, float), (bool, _parse_bool)):
        if kind in allowed:
            with suppress(ValueError, ArgumentTypeError):
                return convert(text)
    return text


def _parse_bool(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"expected true or false, not {text}")
    return BOOLEANS[text.lower()]


def _metavar(kind: Any) -> str:
    """Return the placeholder that --help shows for a type or a literal value."""
    return kind if isinstance(kind, str) else {int: "N", float: "X", str: "TEXT", bool: "BOOL"}.get(kind, "")
