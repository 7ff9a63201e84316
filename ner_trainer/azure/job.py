"""A job's options, and their checks: what to train, on which machines, and with which sweep."""

import csv
import difflib
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from datetime import date
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from ner_trainer.config import (
    ALIASES,
    NO_RUN,
    Metric,
    PathLike,
    Precision,
    Requirement,
    Sharding,
    TrainConfig,
    check_partial_labels,
    model_name,
    types_allowed_by,
)
from ner_trainer.errors import InputError
from ner_trainer.launch import choose_sharding

T = TypeVar("T")
Launcher = Literal["accelerate", "pytorch", "mpi"]
ModelFormat = Literal["custom", "mlflow"]

DEFAULT_CAPABILITY = 7.5  # for a GPU known only by its memory: fp16, which every current one has
MODEL_OPTIONS = ("model_name_or_path", "teacher", "baseline")
TRAINING_SOURCES = ("train_file", "dataset_name", "partial_file", "unlabelled_file")
TYPES_BY_OPTION = {declared.name: types_allowed_by(declared.type) for declared in fields(TrainConfig)}

RESOURCE_NAME = r"[A-Za-z0-9][\w.-]*"
MODEL_NAME = r"[A-Za-z0-9][\w-]{0,254}"
IDENTITY = r"user|managed(?::[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})?"
REGISTERED_ENVIRONMENT = (
    r"azureml:[\w.-]+[:@][\w.-]+|azureml://registries/[\w.-]+/environments/[\w.-]+/(versions|labels)/[\w.-]+"
)
# It needs a slash, since NAME:VERSION alone might be an image or an environment.
DOCKER_IMAGE = r"(?!azureml:)[a-z0-9][\w.:-]*(/[\w.-]+)+(:[\w.-]+)?(@sha256:[0-9a-f]{64})?"

SWEEPABLE = [item.name for item in fields(TrainConfig) if item.metadata["group"] == "training" and item.name != "task"]
SWEEP_RANGE = re.compile(r"([^,/]+?)\.\.([^,/]+)")
SWEEP_EXAMPLES = "learning_rate=2e-5,5e-5, or learning_rate=1e-5..1e-4 for a range on a log scale"
CORRELATIONS = ("spearman", "pearson")  # of pairs that have scores
# By task. The first is the default, except for pairs, where the data decides.
OBJECTIVES = {
    "ner": ("f1", "precision", "recall"),
    "pairs": (*CORRELATIONS, "mrr", "recall_at_1"),
    "text2text": ("loss", "exact_match", "bleu", "rouge_l"),
}
OVERRIDDEN_BY = {"num_train_epochs": "max_train_steps", "warmup_ratio": "num_warmup_steps"}
RANDOM_TRIALS, MAX_TRIALS, CONCURRENT_TRIALS = 12, 1000, 4


def option(default: T, help: str, metavar: str | None = None) -> T:
    """Declare a field that is both a keyword of a command's function and a flag of the command."""
    return field(default=default, metadata={"help": help, "metavar": metavar})


def option_names(*classes: type) -> list[str]:
    """List the options of these dataclasses, which are their keyword-only fields."""
    return [declared.name for cls in classes for declared in fields(cls) if declared.kw_only]


def require_counts(**counts: object) -> None:
    """Refuse any of these options that is given, and is no whole number from 1."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count >= 1):
            demand = "at least 1" if type(count) is int else "an int"
            raise InputError(f"--{name} cannot be {count!r}. It must be {demand}.")


def is_remote(value: object) -> bool:
    """Tell whether a value is the address of something that is stored on Azure."""
    return str(value).startswith(("azureml:", "https://", "wasbs://", "abfss://"))


def is_job_input(name: str, value: object) -> bool:
    """Tell whether an option's value is a file, a folder or an asset, which the job must declare as an input."""
    text = str(value)
    if name in (*MODEL_OPTIONS, "dataset_name"):  # any other value is a name on the hub
        return is_remote(text) or text.startswith((".", "/", "~")) or Path(text).is_dir()
    if name == "label_names":  # any other value is the list itself
        return is_remote(text) or os.path.isfile(text)  # noqa: PTH113 (pathlib raises for a name that long)
    if name == "split_from":
        return text != NO_RUN
    return os.PathLike in TYPES_BY_OPTION[name]


def parse_environment(given: str) -> str | dict[str, str]:
    """Check a value of --environment, a registered environment or an image, and return it as Azure's YAML has it."""
    if given.endswith((".yml", ".yaml", "Dockerfile")):
        raise InputError(
            f"--environment {given} is a file. Register it with `az ml environment create`, and pass its name; or drop "
            "the option, and edit the environment.yml that is written."
        )
    if re.fullmatch(REGISTERED_ENVIRONMENT, given, re.ASCII):
        return given
    if re.fullmatch(DOCKER_IMAGE, given, re.ASCII):
        return {"image": given}
    raise InputError(
        f"--environment cannot be {given!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
        "azureml://registries/REGISTRY/environments/NAME/labels/latest, or an image with its registry, "
        "as in mine.azurecr.io/ner:1."
    )


@dataclass(frozen=True)
class VmSize:
    """The GPUs of one of Azure's VM sizes."""

    name: str
    gpu: str
    gpus: int
    gib_per_gpu: float
    capability: float
    infiniband: bool = False
    retired_on: date | None = None

    @property
    def is_arm(self) -> bool:
        """Tell whether its CPUs are Arm: the GB series of GPUs comes with Grace CPUs."""
        return self.gpu.startswith("GB")

    @property
    def may_be_virtual(self) -> bool:
        """Tell whether its GPUs may be vGPUs, as in the NV series, whose drivers can lack CUDA's virtual memory API."""
        return self.name.lower().startswith("standard_nv")

    @property
    def nvlink(self) -> bool:
        """Tell whether NVLink joins all its GPUs, as in the ND series. Some NC sizes have it only between pairs."""
        return self.name.startswith("Standard_ND")


@cache
def vm_sizes() -> dict[str, VmSize]:
    """Read the table that follows Microsoft's series pages. Keys are lower case, since those spell them either way."""
    rows = csv.DictReader(files(__package__).joinpath("vm_sizes.csv").read_text().splitlines())
    return {
        row["name"].lower(): VmSize(
            row["name"],
            row["gpu"],
            int(row["gpus"]),
            float(row["gib_per_gpu"]),
            float(row["capability"]),
            row["infiniband"] == "true",
            date.fromisoformat(row["retired_on"]) if row["retired_on"] else None,
        )
        for row in rows
    }


def find_vm_size(
    name: str | None, gpus: int | None = None, gpu_memory: float | None = None, capability: float | None = None
) -> VmSize:
    """Look up a VM size, and override it with the other arguments. An unknown size is built from those alone."""
    for flag, value in (("gpus", gpus), ("gpu_memory", gpu_memory), ("gpu_capability", capability)):
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{flag} cannot be {value}. It must be above 0.")
    require_counts(gpus=gpus)
    if known := vm_sizes().get((name or "").lower()):
        stated = gpus or known.gpus, gpu_memory or known.gib_per_gpu, capability or known.capability
        return VmSize(known.name, known.gpu, *stated, known.infiniband, known.retired_on)
    if gpu_memory and (gpus or not name):
        return VmSize(name or "the stated hardware", "GPU", gpus or 1, gpu_memory, capability or DEFAULT_CAPABILITY)
    if not name:
        raise InputError("No hardware is named. Pass --vm_size SIZE, or --gpu_memory GIB and --gpus N.")
    close = difflib.get_close_matches(name.lower(), vm_sizes(), n=1)
    hint = f" Did you mean {vm_sizes()[close[0]].name}?" if close else ""
    raise InputError(f"The VM size {name} is unknown here.{hint} If it is right, add --gpus N and --gpu_memory GIB.")


class LogRange(NamedTuple):
    """A range of values that a sweep draws from on a log scale."""

    low: float
    high: float


@dataclass(frozen=True)
class Sweep:
    """The options that vary between a job's trials, and the score that picks the winner."""

    space: Mapping[str, tuple[Any, ...]]  # for each option, its choices or a LogRange
    _: KW_ONLY
    objective: str | None = option(None, "The validation score to optimize. Default: the task's own.", "SCORE")
    max_trials: int | None = option(None, f"Default: every combination, or {RANDOM_TRIALS} with a range.")
    concurrent_trials: int = option(CONCURRENT_TRIALS, "Each takes nodes of its own.")

    @property
    def grid_size(self) -> float:
        """Return the number of combinations, which is infinite with a range."""
        return math.prod(math.inf if isinstance(values, LogRange) else len(values) for values in self.space.values())

    @property
    def num_trials(self) -> int:
        """Return how many trials the sweep runs: the whole grid, up to --max_trials."""
        return int(min(self.grid_size, self.max_trials or (RANDOM_TRIALS if self.grid_size == math.inf else math.inf)))

    def covering_configs(self, config: TrainConfig) -> list[TrainConfig]:
        """Return enough variants of a config to hold every choice, and both ends of every range."""
        return [
            replace(config, **{name: values[index % len(values)] for name, values in self.space.items()})
            for index in range(max(map(len, self.space.values())))
        ]

    def check(self, config: TrainConfig) -> None:
        """Refuse a sweep that would vary nothing, name no winner, or upload every trial's model."""
        require_counts(max_trials=self.max_trials, concurrent_trials=self.concurrent_trials)
        first, *_ = self.covering_configs(config)
        for name, other in OVERRIDDEN_BY.items():
            if name in self.space and getattr(first, other) is not None:
                raise InputError(f"--{other} takes the place of {name}, so sweeping that changes nothing. Drop one.")
        if self.objective not in (scores := OBJECTIVES[config.task]):
            raise InputError(f"--objective cannot be {self.objective}. For this task it takes {', '.join(scores)}.")
        if self.num_trials > MAX_TRIALS:
            raise InputError(f"Azure runs up to {MAX_TRIALS:,} trials, not {self.num_trials:,}. Lower --max_trials.")
        if not {"auto", "mlflow"} & {name.strip() for name in config.report_to.split(",")}:
            raise InputError("A sweep reads its trials' scores from MLflow. Add mlflow to --report_to, or drop that.")
        if config.push_to_hub:
            raise InputError("With --push_to_hub every trial would upload its model. Drop it, and upload the winner.")


def parse_search_space(sweep: object, config: TrainConfig) -> dict[str, tuple[Any, ...]]:
    """Check the keyword `sweep`, which maps options to lists or to ranges such as "1e-5..1e-4", and parse it."""
    if not isinstance(sweep, Mapping):
        raise InputError('sweep takes a mapping, as in {"learning_rate": [2e-5, 5e-5]}.')
    space: dict[str, tuple[Any, ...]] = {}
    for name, values in zip(map(sweepable_option, sweep), sweep.values(), strict=True):
        if isinstance(values, str) and (ends := SWEEP_RANGE.fullmatch(values)):
            space[name] = _parse_range(name, ends[1], ends[2], config)
        elif isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f'A sweep cannot take {values!r} for {name}. Pass a list, or a range as in "1e-5..1e-4".')
        else:
            space[name] = _parse_choices(name, values, config)
    return space


def sweepable_option(name: str) -> str:
    """Resolve an option's alias, and refuse an option that a sweep cannot vary."""
    if (name := ALIASES.get(name, name)) not in SWEEPABLE:
        close = [] if name in TYPES_BY_OPTION else difflib.get_close_matches(name, SWEEPABLE, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It can vary {', '.join(SWEEPABLE)}."
        raise InputError(f"A sweep cannot vary {name}. {hint}")
    return name


def _parse_choices(name: str, given: Iterable[Any], config: TrainConfig) -> tuple[Any, ...]:
    """Return the distinct values of a swept option, and refuse any that Azure could not paste into a command."""
    values = tuple(dict.fromkeys(_checked_value(name, value, config) for value in given))
    if None in values:
        raise InputError(f"--sweep {name} cannot hold None. State each value.")
    for word in map(str, values):
        if is_job_input(name, word):
            raise InputError(f"--sweep {name} cannot hold {word!r}, a folder or an asset. It takes names on the hub.")
        if not re.fullmatch(r"\w[\w./+-]*", word, re.ASCII):
            raise InputError(
                f"--sweep {name} cannot hold {word!r}. Azure pastes each value into the command, so it takes "
                "numbers, plain words and names on the hub."
            )
    if len(values) < 2:
        raise InputError(f"--sweep {name} has one value. Write several, as in {SWEEP_EXAMPLES}.")
    return values


def _parse_range(name: str, low: str, high: str, config: TrainConfig) -> LogRange:
    """Parse and check the two ends of a swept option's range."""
    if float not in TYPES_BY_OPTION[name]:
        raise InputError(f"--sweep {name} takes no range, since that gives fractions. List its values, as in A,B,C.")
    found = LogRange(*(_checked_value(name, _float_if_numeric(end), config) for end in (low, high)))
    if not 0 < found.low < found.high:
        raise InputError(f"--sweep {name}={low}..{high} is no range on a log scale. Write LOW..HIGH, both above 0.")
    return found


def _float_if_numeric(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text  # for TrainConfig to refuse


def _checked_value(name: str, value: Any, config: TrainConfig) -> Any:
    """Have TrainConfig check one option's value, and return it as that stores it."""
    return getattr(replace(config, **{name: value}), name)


@dataclass(kw_only=True)
class HardwareOptions:
    """The machines that `plan` and `azure job` are for."""

    vm_size: str | None = option(None, "An Azure VM size, such as Standard_NC64as_T4_v3.", "SIZE")
    instance_count: int = option(1, "Nodes.")
    gpus: int | None = option(None, "GPUs a node. Default: the VM size's, or 1.")
    gpu_memory: float | None = option(None, "Of one GPU. Default: the VM size's.", "GIB")
    gpu_capability: float | None = option(None, "Decides the precision. Default: the VM size's, or 7.5.", "X")

    def __post_init__(self) -> None:
        self.size = find_vm_size(self.vm_size, self.gpus, self.gpu_memory, self.gpu_capability)
        require_counts(instance_count=self.instance_count)


@dataclass
class Job(HardwareOptions):
    """The options of `azure job`. A job that could only fail on Azure, or waste its GPUs, is refused here."""

    config: TrainConfig
    sweep: Sweep | None = None
    _: KW_ONLY
    compute: str | None = option(None, "A cluster of that VM size. Default: serverless.", "NAME")
    spot: bool = option(False, "Use serverless spot nodes, which cost less and may be pre-empted.")
    launcher: Launcher = option(
        "accelerate", "accelerate: `accelerate launch` once a node. pytorch, mpi: plain `python` once a GPU."
    )
    register: str | None = option(None, "Register the model in the workspace.", "NAME[:VERSION]")
    register_format: ModelFormat = option(
        "custom", "custom: the output folder. mlflow: an MLflow model, which Azure deploys with no code."
    )
    environment: str | None = option(
        None, "A registered or curated environment (azureml:...), or an image. Default: Azure builds one.", "E"
    )
    identity: str | None = option(None, "Who reads the inputs and writes the outputs.", "user|managed[:CLIENT_ID]")
    pipeline: bool = option(False, "Write a pipeline of three steps: check, train, and evaluate on test_file.")
    baseline: PathLike | None = option(
        None, "With --pipeline: register the new model only if it passes `compare` against this one.", "MODEL"
    )
    require: Requirement | None = option(None, "How the new model must compare with the baseline. Default: better.")
    metric: Metric | None = option(None, "The score that decides. Default: f1.")
    doctor: bool = option(
        False, "Run `doctor` in place of training: the same nodes, launcher and environment, no data."
    )
    skip_checks: bool = option(False, "Neither read the data nor forecast the memory.")
    script: Path | None = option(None, "Run this script, and pass it the options.", "FILE")
    script_arguments: Sequence[str] = ()  # on the command line, what follows --

    def __post_init__(self) -> None:
        if not self.vm_size:
            raise InputError("The job needs a VM size. Pass --vm_size, such as Standard_NC64as_T4_v3.")
        if isinstance(self.script_arguments, str):
            raise InputError(f"script_arguments takes a list of words. Pass {shlex.split(self.script_arguments)}.")
        super().__post_init__()
        self.script = Path(self.script) if self.script else None
        self.script_arguments = tuple(map(str, self.script_arguments))
        self.baseline = None if self.baseline is None else model_name(self.baseline)
        self._check_names()
        self._check_program()
        self._check_gate()
        if self.environment is not None:
            parse_environment(self.environment)
        if self.sweep:
            self.sweep.check(self.config)
        if self.register_format != "custom" and not self.register:
            raise InputError("--register_format needs a name to register under. Add --register NAME.")
        if self.config.push_to_hub and not self.config.hub_model_id:
            raise InputError("A job's output folder has no name to give a repository. Add --hub_model_id OWNER/NAME.")
        if self.spot and self.compute:
            raise InputError("--spot is for serverless jobs: a cluster has its own tier. Drop --spot or --compute.")
        if self.size.is_arm and not self.environment:
            raise InputError(f"{self.size.name} has Arm CPUs, and the default image is for x86. Pass --environment.")
        if self.config.use_cpu:
            raise InputError("With --use_cpu the job would pay for GPUs and use none. Drop it: rehearsals need no GPU.")
        if self.config.overwrite_output_dir:
            raise InputError(
                "With --overwrite_output_dir the job would delete its checkpoints whenever Azure restarts it. "
                "Drop it. To replace the job's folder, pass --overwrite."
            )

    @property
    def world_size(self) -> int:
        return self.instance_count * self.size.gpus

    @property
    def kind(self) -> str:
        """Return the `type` of job.yml."""
        return "sweep" if self.sweep else "pipeline" if self.pipeline else "command"

    @property
    def precision(self) -> Precision:
        """Return the mixed precision, with `auto` resolved for the job's GPUs."""
        from ner_trainer.runtime.devices import choose_precision, gpu_precision  # loads torch

        return choose_precision(self.config.mixed_precision, gpu_precision(self.size.capability), on_gpu=True)

    @property
    def sharding(self) -> Sharding:
        """Return the sharding, with `auto` resolved for the job's processes."""
        return choose_sharding(self.config.sharding, self.world_size)

    def _check_names(self) -> None:
        """Refuse a name that Azure would not take, and a choice that does not exist."""
        plain = "Azure's names have only letters, digits, - and _"
        versioned = f"{plain}, and a version follows a colon: ner-v2 or ner:2"
        identities = "Write user, managed, or managed:CLIENT_ID with the identity's client ID"
        for flag, value, pattern, advice in (
            ("vm_size", self.size.name, RESOURCE_NAME, plain),
            ("compute", self.compute, RESOURCE_NAME, plain),
            ("register", self.register, rf"{MODEL_NAME}(:(?!latest$){RESOURCE_NAME})?", versioned),
            ("identity", self.identity, IDENTITY, identities),
            ("launcher", self.launcher, "|".join(get_args(Launcher)), "It takes accelerate, pytorch or mpi"),
            ("register_format", self.register_format, "|".join(get_args(ModelFormat)), "It takes custom or mlflow"),
            ("require", self.require, "|".join(get_args(Requirement)), "It takes better or no_worse"),
            ("metric", self.metric, "|".join(get_args(Metric)), "It takes f1, precision or recall"),
        ):
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise InputError(f"--{flag} cannot be {value!r}. {advice}.")

    def _check_program(self) -> None:
        """Refuse options that do not fit what the job runs: `train`, a script, `doctor` or a pipeline."""
        if self.script_arguments and not self.script:
            raise InputError(f"{self.script_arguments[0]} is not an option. Only a --script takes other arguments.")
        if self.doctor:
            others = ("script", "pipeline", "register", "sweep")
            if other := next((name for name in others if getattr(self, name)), None):
                raise InputError(f"--doctor trains no model of yours, so --{other} has nothing to do. Drop one.")
        elif self.script:
            if not self.script.is_file():
                raise InputError(f"There is no script {self.script}. Check the path.")
            if self.script.stem == "ner_trainer":
                raise InputError(f"A script named {self.script.name} could not import ner_trainer. Rename it.")
        else:
            self._check_sources()
        if self.pipeline and self.sweep:
            raise InputError("A job is either a pipeline or a sweep. Drop --pipeline or --sweep.")
        has_labels = self.config.train_file or self.config.partial_file or self.config.terms
        if self.pipeline and not (has_labels and self.config.test_file):
            raise InputError(
                "--pipeline needs a --test_file with complete labels to evaluate on, and files to train on: "
                "--train_file, --partial_file or --terms."
            )

    def _check_sources(self) -> None:
        """Refuse a job that has nothing to train on, or lacks what incomplete labels need, wherever its data is."""
        config = self.config
        has_complete_labels = bool(config.validation_file or config.train_file or config.dataset_name)
        check_partial_labels(config, has_validation=has_complete_labels)
        if not any(getattr(config, name) for name in TRAINING_SOURCES):
            raise InputError("There is nothing to train on. Pass --train_file, --dataset_name or --script.")

    def _check_gate(self) -> None:
        """Refuse a --baseline that the job could not compare with, and the gate's options without one."""
        if self.baseline is None:
            if name := next((name for name in ("require", "metric") if getattr(self, name)), None):
                raise InputError(f"--{name} is for a comparison. Add --baseline MODEL, or drop it.")
        elif not str(self.baseline).strip():  # as from an unset variable, which must not turn the gate off
            raise InputError("--baseline is empty. Give it a value, or drop it.")
        elif not self.pipeline:
            raise InputError("--baseline is compared in a step of a pipeline. Add --pipeline and --test_file.")
        elif self.config.task != "ner":
            raise InputError("--baseline is for --task ner, since `compare` takes no other models. Drop it.")
        elif self.config.push_to_hub:
            raise InputError("--push_to_hub would upload the model before it is compared with --baseline. Drop one.")
