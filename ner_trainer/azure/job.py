"""MERGED."""

import csv
import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args

from ner_trainer.config import OBJECTIVE_PREFIX, Precision, Sharding, TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.launch import choose_sharding

# --- was azure/counts.py


def require_counts(**counts: object) -> None:
    """Refuse any of these options that is given, and is no whole number from 1."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count >= 1):
            demand = "at least 1" if type(count) is int else "an int"
            raise InputError(f"--{name} cannot be {count!r}. It must be {demand}.")


# --- was azure/existing_environment.py
# `--environment`: one that Azure need not build.

REGISTERED = r"azureml:[\w.-]+[:@][\w.-]+|azureml://registries/[\w.-]+/environments/[\w.-]+/(versions|labels)/[\w.-]+"
# With a slash, since NAME:VERSION alone might be either.
IMAGE = r"(?!azureml:)[a-z0-9][\w.:-]*(/[\w.-]+)+(:[\w.-]+)?(@sha256:[0-9a-f]{64})?"


def existing_environment(given: str) -> str | dict[str, str]:
    """As Azure's YAML states it."""
    if given.endswith((".yml", ".yaml", "Dockerfile")):
        raise InputError(
            f"--environment {given} is a file. Register it with `az ml environment create`, and pass its name; or drop "
            "the option, and edit the environment.yml that is written."
        )
    if re.fullmatch(REGISTERED, given, re.ASCII):
        return given
    if re.fullmatch(IMAGE, given, re.ASCII):
        return {"image": given}
    raise InputError(
        f"--environment cannot be {given!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
        "azureml://registries/REGISTRY/environments/NAME/labels/latest, or an image with its registry, "
        "as in mine.azurecr.io/ner:1."
    )


# --- was azure/vm_sizes.py
# The GPUs in Azure's VM sizes. The table follows Microsoft's series pages, with memory for one GPU, not for all.

DEFAULT_CAPABILITY = 7.5  # for a GPU known only by its memory: fp16, which every current one has


@dataclass(frozen=True)
class VmSize:
    name: str
    gpu: str
    gpus: int
    gib_per_gpu: float
    capability: float
    infiniband: bool = False
    retired_on: date | None = None

    @property
    def is_arm(self) -> bool:
        """These GPUs come with Grace CPUs."""
        return self.gpu.startswith("GB")

    @property
    def may_be_virtual(self) -> bool:
        """Tell whether its GPUs may be vGPUs, as in the NV series, whose drivers can lack CUDA's virtual memory API."""
        return self.name.lower().startswith("standard_nv")

    @property
    def nvlink(self) -> bool:
        """Between all its GPUs, as in the ND series. Some NC sizes have it between pairs."""
        return self.name.startswith("Standard_ND")


@cache
def vm_sizes() -> dict[str, VmSize]:
    """By lower-case name, since Microsoft spells them in either case."""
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
    """A size from the table, with whatever is stated overruling it; or one that is described by its GPUs alone."""
    for option, value in (("gpus", gpus), ("gpu_memory", gpu_memory), ("gpu_capability", capability)):
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{option} cannot be {value}. It must be above 0.")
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


# --- was azure/sweep.py
# Sweep: the options that vary between a job's trials, and the score that picks the winner.

SWEEPABLE = [item.name for item in fields(TrainConfig) if item.metadata["group"] == "training" and item.name != "task"]
CORRELATIONS = ("spearman", "pearson")  # of pairs that have scores
# By task. The first is its monitor, except for pairs, where the data decides.
OBJECTIVES = {
    "ner": ("f1", "precision", "recall"),
    "pairs": (*CORRELATIONS, "mrr", "recall_at_1"),
    "text2text": ("loss", "exact_match", "bleu", "rouge_l"),
}
OVERRULED_BY = {"num_train_epochs": "max_train_steps", "warmup_ratio": "num_warmup_steps"}
RANDOM_TRIALS, MAX_TRIALS, CONCURRENT_TRIALS = 12, 1000, 4


@dataclass(frozen=True)
class LogRange:
    low: float
    high: float


@dataclass(frozen=True)
class Sweep:
    space: Mapping[str, tuple[Any, ...] | LogRange]
    objective: str
    max_trials: int | None = None
    concurrent_trials: int | None = None

    def variants(self, config: TrainConfig) -> list[TrainConfig]:
        """Enough configs to hold every choice, and both ends of every range."""
        values = {name: (v.low, v.high) if isinstance(v, LogRange) else v for name, v in self.space.items()}
        places = range(max(map(len, values.values())))
        return [replace(config, **{name: its[place % len(its)] for name, its in values.items()}) for place in places]

    @property
    def grid_size(self) -> float:
        return math.prod(math.inf if isinstance(values, LogRange) else len(values) for values in self.space.values())

    @property
    def trials(self) -> int:
        return int(min(self.grid_size, self.max_trials or (RANDOM_TRIALS if self.grid_size == math.inf else math.inf)))

    def settings(self, seed: int) -> dict[str, Any]:
        """The keys of a sweep job that say what to try."""
        is_grid = self.trials == self.grid_size
        concurrent = min(self.trials, self.concurrent_trials or CONCURRENT_TRIALS)
        return {
            "sampling_algorithm": "grid" if is_grid else {"type": "random", "seed": seed},
            "search_space": {name: _distribution(values) for name, values in self.space.items()},
            "objective": {
                "primary_metric": f"{OBJECTIVE_PREFIX}_{self.objective}",
                "goal": "minimize" if self.objective == "loss" else "maximize",
            },
            "limits": {"max_total_trials": self.trials, "max_concurrent_trials": concurrent},
        }

    def check(self, config: TrainConfig) -> None:
        first, *_ = self.variants(config)
        for name, other in OVERRULED_BY.items():
            if name in self.space and getattr(first, other) is not None:
                raise InputError(f"--{other} takes the place of {name}, so sweeping that changes nothing. Drop one.")
        if self.objective not in (scores := OBJECTIVES[config.task]):
            raise InputError(f"--objective cannot be {self.objective}. For this task it takes {', '.join(scores)}.")
        if self.trials > MAX_TRIALS:
            raise InputError(f"Azure runs up to {MAX_TRIALS:,} trials, not {self.trials:,}. Lower --max_trials.")
        if not {"auto", "mlflow"} & {name.strip() for name in config.report_to.split(",")}:
            raise InputError("A sweep reads its trials' scores from MLflow. Add mlflow to --report_to, or drop that.")
        if config.push_to_hub:
            raise InputError("With --push_to_hub every trial would upload its model. Drop it, and upload the winner.")


def _distribution(values: tuple[Any, ...] | LogRange) -> dict[str, Any]:
    if isinstance(values, LogRange):  # Azure takes the bounds as natural logarithms
        return {"type": "loguniform", "min_value": math.log(values.low), "max_value": math.log(values.high)}
    return {"type": "choice", "values": [str(value).lower() if isinstance(value, bool) else value for value in values]}


# --- was azure/job.py
# Job: what to train, on which machines, and how its processes start.

# accelerate: Azure starts `accelerate launch` once a node. pytorch and mpi: Azure starts plain Python once a GPU.
Launcher = Literal["accelerate", "pytorch", "mpi"]
ModelFormat = Literal["custom", "mlflow"]

NAME = r"[A-Za-z0-9][\w.-]*"
MODEL_NAME = r"[A-Za-z0-9][\w-]{0,254}"
IDENTITY = r"user|managed(?::[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})?"


@dataclass(frozen=True, kw_only=True)
class Job:
    """One that could only fail on Azure, or waste its GPUs, is refused on construction."""

    config: TrainConfig
    size: VmSize
    instance_count: int = 1
    compute: str | None = None  # a cluster's name; None is serverless
    spot: bool = False
    launcher: Launcher = "accelerate"
    script: Path | None = None
    script_arguments: tuple[str, ...] = ()
    register: str | None = None  # NAME or NAME:VERSION
    register_format: ModelFormat = "custom"
    environment: str | None = None  # a registered one or an image; None builds one
    identity: str | None = None  # user, managed or managed:CLIENT_ID
    sweep: Sweep | None = None
    pipeline: bool = False
    doctor: bool = False  # run `doctor` in place of training

    def __post_init__(self) -> None:
        require_counts(instance_count=self.instance_count)
        self._check_names()
        self._check_program()
        if self.environment is not None:
            existing_environment(self.environment)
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
        return "sweep" if self.sweep else "pipeline" if self.pipeline else "command"

    @property
    def configs(self) -> list[TrainConfig]:
        return self.sweep.variants(self.config) if self.sweep else [self.config]

    @property
    def precision(self) -> Precision:
        from ner_trainer.runtime.devices import (
            choose_precision,
            gpu_precision,  # loads torch
        )

        return choose_precision(self.config.mixed_precision, gpu_precision(self.size.capability), on_gpu=True)

    @property
    def sharding(self) -> Sharding:
        return choose_sharding(self.config.sharding, self.world_size)

    def _check_names(self) -> None:
        plain = "Azure's names have only letters, digits, - and _"
        versioned = f"{plain}, and a version follows a colon: ner-v2 or ner:2"
        identities = "Write user, managed, or managed:CLIENT_ID with the identity's client ID"
        for option, value, pattern, advice in (
            ("vm_size", self.size.name, NAME, plain),
            ("compute", self.compute, NAME, plain),
            ("register", self.register, rf"{MODEL_NAME}(:(?!latest$){NAME})?", versioned),
            ("identity", self.identity, IDENTITY, identities),
            ("launcher", self.launcher, "|".join(get_args(Launcher)), "It takes accelerate, pytorch or mpi"),
            ("register_format", self.register_format, "|".join(get_args(ModelFormat)), "It takes custom or mlflow"),
        ):
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise InputError(f"--{option} cannot be {value!r}. {advice}.")

    def _check_program(self) -> None:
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
        elif not (self.config.train_file or self.config.dataset_name or self.config.teacher):
            raise InputError("There is nothing to train on. Pass --train_file, --dataset_name or --script.")
        if self.pipeline and self.sweep:
            raise InputError("A job is either a pipeline or a sweep. Drop --pipeline or --sweep.")
        if self.pipeline and not (self.config.train_file and self.config.test_file):
            raise InputError("--pipeline checks --train_file and evaluates on --test_file. Pass both.")
