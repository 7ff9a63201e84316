"""Job: what to train, on which machines, and how its processes start."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ner_trainer.azure.counts import require_counts
from ner_trainer.azure.existing_environment import existing_environment
from ner_trainer.azure.sweep import Sweep
from ner_trainer.azure.vm_sizes import VmSize
from ner_trainer.config import Precision, Sharding, TrainConfig
from ner_trainer.engine.distributed.sharding import choose_sharding
from ner_trainer.errors import InputError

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
        from ner_trainer.runtime.precision import choose_precision, gpu_precision  # loads torch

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
