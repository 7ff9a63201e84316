"""The process group: how a rank joins it, the ways in which ranks communicate, and what one says if another dies."""

import atexit
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ner_trainer.config import TrainConfig, is_turned_on
from ner_trainer.console import counted, log, logging_as_rank
from ner_trainer.errors import LOST_CONTACT, InputError, NerTrainerError, TrainingError, first_line
from ner_trainer.launch import REQUIRE_GPU, Launch, check_world_size, current_launch
from ner_trainer.runtime.devices import describe_device, nccl_obstacle, require_kernels

HEARTBEAT_SECONDS = 0.5  # below the shortest --ddp_timeout

T = TypeVar("T")
NamedTensors = Iterable[tuple[str, Tensor]]

RESUME_ADVICE = "The same command resumes from the last checkpoint."
# gloo raises plain RuntimeErrors. Most name its source file, but not the one that follows a timeout.
GLOO_FAILURE = re.compile(r"gloo[/\\]transport|timeout caused pair closure")
NCCL_SETUP_FAILURE = re.compile(r"nccl(?:System|UnhandledCuda|Internal)Error|ncclInvalid")
# It prints its argument if its standard input closes before a byte has come.
WATCHDOG_SCRIPT = "import sys; sys.stdin.read(1) or print(sys.argv[1], file=sys.stderr)"

_ranks_in_step = True


@dataclass(frozen=True)
class Cluster:
    """This process's place among the others, and the ways in which they communicate. Every method is a collective."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sum each of these numbers over the ranks."""
        if self.world_size == 1:
            return list(values)
        return self.all_reduce(torch.tensor(values, dtype=torch.float64, device=self.device)).tolist()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place. Under NCCL the host does not wait for it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Give every rank the values of all, in the order of the ranks."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Give rank 0 the values of all ranks, and the others an empty list."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def broadcast(self, value: T | None, source: int = 0) -> T:
        """Give every rank the value of rank `source`."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, source)
        return cast(T, values[0])

    def stream(self, tensors: NamedTensors, source: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Send `source`'s tensors to every rank, one at a time, so that none has to hold them all."""
        if self.world_size == 1:
            yield from tensors
        elif self.rank == source:
            for name, tensor in tensors:
                self.broadcast((name, tensor.shape, tensor.dtype), source)
                dist.broadcast(tensor.to(self.device).contiguous(), source)
                yield name, tensor
            self.broadcast(None, source)
        else:
            while header := cast(Any, self.broadcast(None, source)):
                name, shape, dtype = header
                tensor = torch.empty(shape, dtype=dtype, device=self.device)
                dist.broadcast(tensor, source)
                yield name, tensor

    def run_on_all_ranks(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on one it fails on all, so that none is left waiting."""
        failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        self.share_failure(failure)
        return result

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and give its result or its failure to all."""
        return self.broadcast(self.run_on_all_ranks(lambda: action() if self.is_main else None))

    def with_heartbeat(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank with no timeout: it runs in a thread while the ranks keep answering each other."""
        outcome: Future[T] = Future()

        def work() -> None:
            """Run the action, and hand its result or its error to the thread that waits."""
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        if self.world_size == 1:
            return action()
        threading.Thread(target=work, daemon=True).start()  # a daemon, or Ctrl-C would wait for it
        while any(self.gather(not wait([outcome], HEARTBEAT_SECONDS).done)):
            pass
        return self.run_on_all_ranks(outcome.result)

    def local_main_first(self, action: Callable[[], T], *, heartbeat: bool = False) -> T:
        """Run `action` on one rank of each node, which fills that node's caches, and then on the others."""
        run = self.with_heartbeat if heartbeat else self.run_on_all_ranks
        first = run(lambda: action() if self.local_rank == 0 else None)
        return run(lambda: cast(T, first) if self.local_rank == 0 else action())

    def share_failure(self, failure: Exception | None) -> None:
        """Raise on every rank if any has a failure."""
        report = None
        if failure is not None:
            report = (isinstance(failure, InputError), first_line(failure))
        reports = [(rank, found) for rank, found in enumerate(self.gather(report)) if found]
        if not reports:
            return
        first_rank, (is_input, message) = reports[0]
        error = failure or (InputError if is_input else TrainingError)(f"On rank {first_rank}: {message}")
        if isinstance(error, NerTrainerError):
            error.is_echo = self.rank != first_rank
        raise error


@contextmanager
def join_cluster(config: TrainConfig) -> Iterator[Cluster]:
    """Bind this process to its device, form or adopt the process group, and yield its place in that.

    The group stays open afterwards: under torchrun's store, a second one would read the first one's addresses.
    """
    device = bind_device(config.use_cpu)
    if dist.is_initialized():
        check_world_size(dist.get_world_size())
    else:
        launch = current_launch()
        check_world_size(launch.world_size)
        if launch.world_size > 1:
            _form_group(launch, device, config)
    threads = torch.get_num_threads()
    with _explaining_lost_peers(config.ddp_timeout):
        cluster = _build_cluster(device)
        if cluster.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, threads // cluster.local_size))
        try:
            with logging_as_rank(cluster.rank):
                _log_devices(cluster)
                yield cluster
        finally:
            torch.set_num_threads(threads)


def wants_cpu(use_cpu: bool) -> bool:
    """Tell whether --use_cpu or the launch config asks for the CPU."""
    return use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def bind_device(use_cpu: bool) -> torch.device:
    """Bind this process to its device. Call it before any other CUDA call, or every rank leaves a context on GPU 0."""
    local_rank = _local_rank()
    if wants_cpu(use_cpu) or not torch.cuda.is_available():
        if is_turned_on(REQUIRE_GPU):
            raise InputError(
                f"This job needs a GPU ({REQUIRE_GPU}), but torch {torch.__version__} is using none. Check that the "
                "VM size has GPUs, that torch is a CUDA build that the driver supports, and that --use_cpu is off."
            )
        return torch.device("cpu")
    # The remainder serves schedulers that show each process only its own GPU.
    index = torch.cuda.current_device() if local_rank is None else local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    require_kernels(device)
    return device


def _local_rank() -> int | None:
    """Return the local rank that the launcher gave this process, or None if it gave none."""
    if dist.is_initialized():
        stated = os.environ.get("LOCAL_RANK", "")
        return int(stated) if stated.isdigit() else None
    launch = current_launch()
    return launch.local_rank if launch.world_size > 1 else None


def _form_group(launch: Launch, device: torch.device, config: TrainConfig) -> None:
    """Form the process group, after every rank has reported its device over the store.

    NCCL could not say which rank is missing, nor which ranks share a GPU.
    """
    timeout, on_gpu = timedelta(seconds=config.ddp_timeout), device.type == "cuda"
    address = f"{launch.address}:{launch.port}"
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        tcp = dist.TCPStore(launch.address, launch.port, is_master=serves, timeout=timeout, wait_for_workers=False)
    except dist.DistError as error:
        raise TrainingError(
            f"Rank {launch.rank} could not {'listen on' if serves else 'reach rank 0 at'} {address} "
            f"({first_line(error)}). Check MASTER_ADDR and MASTER_PORT, and that every node has started."
        ) from None
    store = dist.PrefixStore(f"ner_trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", tcp)
    keys = [f"roll/{rank}" for rank in range(launch.world_size)]
    device_id = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else "cpu"
    try:
        store.set(keys[launch.rank], json.dumps([device_id, nccl_obstacle(device)]))
        answers = [json.loads(store.get(key)) for key in keys]
    except dist.DistError as error:
        timed_out = isinstance(error, dist.DistStoreError)
        missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])] if timed_out else ["0"]
        raise TrainingError(
            f"No answer from rank {', '.join(missing)} of {launch.world_size} at {address} within "
            f"{timeout.total_seconds():.0f} s. Read that rank's log; if it is only slow to start, raise --ddp_timeout."
        ) from None
    refuse_clashing_devices([device_id for device_id, _ in answers])
    with logging_as_rank(launch.rank):
        backend = choose_backend(config.ddp_backend, [obstacle for _, obstacle in answers], on_gpu=on_gpu)
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.world_size, timeout=timeout)
    atexit.register(_close_group)


def refuse_clashing_devices(devices: list[str]) -> None:
    """Refuse ranks that share a GPU, or a mix of GPUs and CPUs. `devices` has each rank's GPU UUID, or "cpu"."""
    if "cpu" in devices and set(devices) != {"cpu"}:
        raise InputError(f"Rank {devices.index('cpu')} sees no GPU but others do. Check that node's driver.")
    for rank, device in enumerate(devices):
        if device != "cpu" and devices.index(device) != rank:
            raise InputError(
                f"Ranks {devices.index(device)} and {rank} are on the same GPU, and would run out of memory or hang. "
                "Start at most one process a GPU, and give each its own LOCAL_RANK."
            )


def choose_backend(asked: str, obstacles: list[str | None], *, on_gpu: bool) -> str:
    """Choose NCCL or gloo. `obstacles` has each rank's reason against NCCL, if any, and one is enough."""
    reason = next((f"rank {rank}: {obstacle}" for rank, obstacle in enumerate(obstacles) if obstacle), None)
    if reason is None:
        return "nccl" if asked == "auto" else asked
    if asked == "nccl":
        raise InputError(f"NCCL cannot serve {reason}. Drop --ddp_backend, and gloo is taken.")
    if asked == "auto" and on_gpu:
        log.warning(f"NCCL cannot serve {reason}. The ranks talk through gloo, which is slower and learns the same.")
    return "gloo"


def _build_cluster(device: torch.device) -> Cluster:
    """Find this process's rank in the group and on its node."""
    if not dist.is_initialized():
        return Cluster(device)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Host names tell which ranks share a node: Azure does not promise LOCAL_WORLD_SIZE.
    hosts = Cluster(device, rank, world_size).gather(socket.gethostname())
    return Cluster(device, rank, world_size, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))


def _log_devices(cluster: Cluster) -> None:
    """Log each rank's host and device, and warn of GPUs or cores that will stay idle."""
    for rank, place in enumerate(cluster.gather(f"{socket.gethostname()}, {describe_device(cluster.device)}")):
        log.info(f"Rank {rank} of {cluster.world_size}: {place}")
    if cluster.device.type == "cuda" and (idle := torch.cuda.device_count() - cluster.local_size) > 0:
        log.warning(
            f"{counted(idle, 'GPU')} on this node will stay idle. To use all, start with "
            f"`accelerate launch --multi_gpu --num_processes {torch.cuda.device_count()} -m ner_trainer ...`."
        )
    elif cluster.device.type == "cpu":
        _warn_of_idle_cores(cluster)


def _warn_of_idle_cores(cluster: Cluster) -> None:
    """Warn if `accelerate launch`, which is known by what it exports, has left a process with one thread unasked."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable) // cluster.local_size
    if torch.get_num_threads() == 1 < cores and "ACCELERATE_DYNAMO_MODE" in os.environ:
        log.warning(
            f"Each process runs on 1 thread, and has {cores} cores. To use them, add "
            f"`--num_cpu_threads_per_process {cores}` right after `accelerate launch`."
        )


@contextmanager
def _explaining_lost_peers(timeout: int) -> Iterator[None]:
    """Wrap all that a rank does in its group, and explain in plain words if another rank dies or freezes."""
    global _ranks_in_step
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    rank = f"Rank {dist.get_rank()} of {dist.get_world_size()}"
    exit_message = (
        f"{rank} was ended from outside. If NCCL reports a timeout or a remote error above, or the launcher another "
        "rank's exit, that rank died or froze: its log has the cause. Otherwise this one was killed, as when a node "
        f"is pre-empted or runs out of RAM. {RESUME_ADVICE}"
    )
    _ranks_in_step = False
    with _printing_if_killed(exit_message):
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, dist.DistBackendError) and NCCL_SETUP_FAILURE.search(str(error)):
                raise TrainingError(
                    f"{rank}: NCCL failed ({str(error).strip().splitlines()[-1].rstrip('.')}). Unless another rank "
                    "died first, check the driver, free GPU memory, the size of /dev/shm and NCCL_SOCKET_IFNAME. "
                    "NCCL_DEBUG=INFO says more, and --ddp_backend gloo does without NCCL."
                ) from error
            if not (isinstance(error, dist.DistError) or GLOO_FAILURE.search(str(error))):
                raise
            detail = first_line(error).rpartition("] ")[2].partition(". ")[0].rstrip(".")
            raise TrainingError(
                f"{rank} {LOST_CONTACT} ({detail}): one died, or gave no answer for {timeout} s (--ddp_timeout). "
                "The cause is in the log of the rank that does not say this. If that log just stops, the rank froze "
                f"or was killed, as when a node is pre-empted or runs out of RAM. {RESUME_ADVICE}"
            ) from error
    _ranks_in_step = True


@contextmanager
def _printing_if_killed(message: str) -> Iterator[None]:
    """Have a watchdog process print `message` if this one is killed inside the block.

    NCCL raises nothing when a peer is lost: it aborts the process, and then only another can print.
    """
    command = [sys.executable, "-I", "-S", "-c", WATCHDOG_SCRIPT, message]
    # In a session of its own, since launchers kill a rank's whole process group.
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        watchdog.communicate(b".")


def _close_group() -> None:
    """Close the group at exit, unless something failed: under NCCL it would then hang, and hide this exit."""
    script_failed = hasattr(sys, "last_value")  # Python sets this when it prints an uncaught exception
    if dist.is_initialized() and _ranks_in_step and not script_failed:
        dist.destroy_process_group()
