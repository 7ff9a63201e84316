"""What the launcher and the platform ask of this process: its rank, its sharding, its kind of job, and when to stop.

Every launcher's variables become one rank of one world, and a launch in which processes would train alone is refused.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import cast

import psutil

from ner_trainer.config import Precision, Sharding
from ner_trainer.errors import InputError

Environment = Mapping[str, str]

# A job sets these so that a wrong launch fails, whichever script it runs.
EXPECTED_WORLD_SIZE = "NER_TRAINER_EXPECTED_WORLD_SIZE"
REQUIRE_GPU = "NER_TRAINER_REQUIRE_GPU"
JOB_KIND = "NER_TRAINER_JOB"  # command, pipeline or sweep

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 6105  # Azure's
MASTER_VARIABLES = ("MASTER_ADDR", "AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE", "MASTER_IP")
# Rank, world size, local rank and local size. A launcher started by mpirun hands on both sets, so torch's come first.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)

BY_DEEPSPEED = ("zero2", "zero3")
DEEPSPEED_BUCKET = 25_000_000  # parameters; DeepSpeed's default, 20 times that, alone fills a small GPU

# What a launch config can ask for that no mode here does, with the values that ask for nothing.
UNSUPPORTED_SETTINGS = {
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "deepspeed_config_file",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "offload_optimizer_device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "offload_param_device",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}

# A launcher forwards the Ctrl-C that the terminal has sent already.
REPEATED_SIGINT_SECONDS = 1.0


@dataclass(frozen=True)
class JobContext:
    """What the platform that started this process expects of the run. The defaults are for a run started by hand."""

    is_restartable: bool = False  # the same command may be run again unattended, on data that has changed
    is_sweep_trial: bool = False
    expects_tracking: bool = False  # the platform has an MLflow server for the run's metrics
    mlflow_run_id: str | None = None

    @classmethod
    def from_environment(cls) -> "JobContext":
        """Read the variables that Azure ML, Databricks and the jobs of `azure job` set."""
        kind, run_id = os.environ.get(JOB_KIND), os.environ.get("AZUREML_RUN_ID")
        expects_tracking = bool(run_id or os.environ.get("DATABRICKS_RUNTIME_VERSION"))
        return cls(bool(kind), kind == "sweep", expects_tracking, run_id)


@dataclass(frozen=True)
class Launch:
    """This process's rank, and the address at which the ranks meet."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = LOOPBACK
    port: int = DEFAULT_PORT


def current_launch() -> Launch:
    """Read the launch from the environments of this process and its parent."""
    try:
        parent = psutil.Process(os.getppid()).environ()
    except psutil.Error:
        parent = dict(os.environ)  # unknown, so assume that no launcher changed anything
    return read_launch(os.environ, parent)


def read_launch(env: Environment, parent: Environment) -> Launch:
    """Read the launch from any launcher's variables, and refuse one in which processes would train alone.

    `parent` is the environment that the parent process started with: a launcher hides it from its workers.
    """
    _refuse_nested_launchers(env, parent)
    for rank_name, size_name, local_rank_name, local_size_name in RANK_VARIABLES:
        world_size = _read_number(env, size_name, 1)
        if world_size > 1:
            rank = _read_number(env, rank_name, -1)
            if not 0 <= rank < world_size:
                raise InputError(
                    f"{size_name} is {world_size} but {rank_name} is {env.get(rank_name, 'not set')}, so this process "
                    f"has no place in the group. Start it with `accelerate launch` or torchrun, or unset {size_name}."
                )
            one_node = env.get(local_size_name) == str(world_size)
            return Launch(rank, world_size, _read_number(env, local_rank_name, 0), *_master_address(env, one_node))
    _refuse_lone_process(env, parent)
    return Launch()


def check_world_size(world_size: int, env: Environment = os.environ) -> None:
    """Refuse if the job expects another number of processes."""
    expected = _read_number(env, EXPECTED_WORLD_SIZE, world_size)
    if world_size != expected:
        raise InputError(
            f"This job expects {expected} processes ({EXPECTED_WORLD_SIZE}), but the launch gives {world_size}. "
            "Make instance_count, process_count_per_instance and the launch config's num_processes agree."
        )


def _read_number(env: Environment, name: str, default: int) -> int:
    """Read a variable as a whole number, or return `default` if it is unset or empty."""
    try:
        return int(env.get(name) or default)
    except ValueError:
        raise InputError(f"The variable {name} is {env[name]!r}. Set it to a whole number, or unset it.") from None


def _master_address(env: Environment, one_node: bool) -> tuple[str, int]:
    """Return the host and the port of rank 0."""
    master = next((env[name] for name in MASTER_VARIABLES if env.get(name)), LOOPBACK if one_node else None)
    if master is None:
        raise InputError(
            "The processes may be on several nodes, but nothing says where rank 0 is. "
            "Set MASTER_ADDR to its host for all of them (with mpirun: -x MASTER_ADDR=HOST)."
        )
    host, _, port = master.partition(":") if master.count(":") == 1 else (master, "", "")
    return host, _read_number(env, "MASTER_PORT", int(port) if port.isdigit() else DEFAULT_PORT)


def _refuse_nested_launchers(env: Environment, parent: Environment) -> None:
    """Refuse if several copies of torchrun were started, and each would form a group of its own."""
    if "TORCHELASTIC_RUN_ID" not in env or "TORCHELASTIC_RUN_ID" in parent:
        return
    started = max(
        _read_number(parent, size, 1) if local_rank in parent else 1 for _, size, local_rank, _ in RANK_VARIABLES
    )
    joined = _read_number(env, "GROUP_WORLD_SIZE", 1)
    if started > joined:
        raise InputError(
            f"The job started {started} copies of a multi-process launcher, but this one expects {joined}, so "
            "separate groups would each train alone. Either run plain `python -m ner_trainer` with one process a GPU, "
            "or set process_count_per_instance to 1 and give the launcher --num_machines and --machine_rank."
        )


def _refuse_lone_process(env: Environment, parent: Environment) -> None:
    """Refuse a single process whose variables show that several were meant."""
    if _read_number(env, "RANK", 0) > 0 or ("WORLD_SIZE" not in env and _read_number(env, "LOCAL_RANK", 0) > 0):
        raise InputError(
            "RANK or LOCAL_RANK says that there are several processes, but WORLD_SIZE does not, so each would train "
            "alone. Start them with `accelerate launch` or torchrun, or set WORLD_SIZE and MASTER_ADDR."
        )
    # Asked for several processes, Accelerate's simple launcher sets the master's address and starts just one.
    by_simple_launcher = "ACCELERATE_USE_CPU" in env and "WORLD_SIZE" not in env
    if by_simple_launcher and "MASTER_ADDR" in env and "MASTER_ADDR" not in parent:
        raise InputError(
            "`accelerate launch` was asked for several processes but started one, which would train alone. "
            "Add --multi_gpu, or set distributed_type to MULTI_GPU in its config: that forms a group on CPUs too."
        )


def choose_sharding(asked: Sharding | str, world_size: int) -> Sharding:
    """Return the sharding that the options or the launch config ask for. Refuse one that cannot take effect."""
    launcher = _launcher_sharding()
    if launcher and asked not in ("auto", launcher):
        raise InputError(f"--sharding is {asked}, but the launch config asks for {launcher}. Change one of them.")
    sharding = cast(Sharding, (launcher or "none") if asked == "auto" else asked)
    if sharding != "none" and world_size == 1:
        raise InputError(
            f"Sharding ({sharding}) splits memory over several processes, and there is one. Start more with "
            "`accelerate launch --multi_gpu`, or pass --sharding none."
        )
    return sharding


def check_comm_hook(hook: Precision, sharding: Sharding) -> None:
    """Refuse --ddp_comm_hook under a sharding that does not use DDP."""
    if hook != "no" and sharding in ("fsdp", *BY_DEEPSPEED):
        raise InputError(f"--ddp_comm_hook is DDP's, and --sharding {sharding} does not use DDP. Drop one of them.")


def launcher_asks(variable: str) -> bool:
    """Tell whether the launch config has turned this variable on."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "none")


def _launcher_sharding() -> Sharding | None:
    """Return the sharding that the launch config asks for, if any. Refuse the settings that no sharding here has."""
    for variable, name in UNSUPPORTED_SETTINGS.items():
        if launcher_asks(variable):
            raise InputError(f"The launch config asks for {name}, which ner_trainer does not do. Remove it.")
    if launcher_asks("ACCELERATE_USE_FSDP"):
        return "fsdp"
    if launcher_asks("ACCELERATE_USE_DEEPSPEED"):
        stages: dict[str, Sharding] = {"0": "none", "1": "optimizer", "2": "zero2", "3": "zero3"}
        stage = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
        if stage not in stages:
            raise InputError(f"The launch config's zero_stage is {stage}. Set it to 0, 1, 2 or 3.")
        return stages[stage]
    return None


class StopRequest:
    """Becomes true once SIGTERM or Ctrl-C has come. The ranks then agree on the step at which to stop."""

    def __init__(self) -> None:
        self._since: float | None = None

    def __bool__(self) -> bool:
        return self._since is not None

    def handle(self, number: int, frame: FrameType | None) -> None:
        """Record a signal. A second Ctrl-C, a while after the first, interrupts at once."""
        if self._since is None:
            self._since = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > REPEATED_SIGINT_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    """Turn SIGTERM and Ctrl-C into a request to stop, for as long as the block lasts."""
    request = StopRequest()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    # A handler installed outside Python reads as None, and could not be put back.
    previous = {
        number: signal.signal(number, request.handle) for number in numbers if signal.getsignal(number) is not None
    }
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
