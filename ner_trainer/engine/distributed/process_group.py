"""Bind this process to its device, and form or adopt the process group."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ner_trainer.config import TrainConfig, is_turned_on
from ner_trainer.console import counted, log, speaking_as
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.distributed.launch import REQUIRE_GPU, Launch, check_world_size, current_launch
from ner_trainer.engine.distributed.peers import among_peers, close_group_at_exit
from ner_trainer.errors import InputError, TrainingError, first_line
from ner_trainer.runtime.devices import describe_device, nccl_obstacle, require_kernels


@contextmanager
def join_cluster(config: TrainConfig) -> Iterator[Cluster]:
    """The group stays open afterwards: under torchrun's store, a second one would read the first one's addresses."""
    device = own_device(config.use_cpu)
    if dist.is_initialized():
        check_world_size(dist.get_world_size())
    else:
        launch = current_launch()
        check_world_size(launch.world_size)
        if launch.world_size > 1:
            _form_group(launch, device, config)
    threads = torch.get_num_threads()
    with among_peers(config.ddp_timeout):
        cluster = _locate(device)
        if cluster.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, threads // cluster.local_size))
        try:
            with speaking_as(cluster.rank):
                _introduce(cluster)
                yield cluster
        finally:
            torch.set_num_threads(threads)


def refuse_clashing_devices(devices: list[str]) -> None:
    """`devices` has each rank's GPU UUID, or "cpu"."""
    if "cpu" in devices and set(devices) != {"cpu"}:
        raise InputError(f"Rank {devices.index('cpu')} sees no GPU but others do. Check that node's driver.")
    for rank, device in enumerate(devices):
        if device != "cpu" and devices.index(device) != rank:
            raise InputError(
                f"Ranks {devices.index(device)} and {rank} are on the same GPU, and would run out of memory or hang. "
                "Start at most one process a GPU, and give each its own LOCAL_RANK."
            )


def choose_backend(asked: str, obstacles: list[str | None], *, on_gpu: bool) -> str:
    """`obstacles` has each rank's reason against NCCL, if any. One is enough, since all must choose alike."""
    reason = next((f"rank {rank}: {obstacle}" for rank, obstacle in enumerate(obstacles) if obstacle), None)
    if reason is None:
        return "nccl" if asked == "auto" else asked
    if asked == "nccl":
        raise InputError(f"NCCL cannot serve {reason}. Drop --ddp_backend, and gloo is taken.")
    if asked == "auto" and on_gpu:
        log.warning(f"NCCL cannot serve {reason}. The ranks talk through gloo, which is slower and learns the same.")
    return "gloo"


def _form_group(launch: Launch, device: torch.device, config: TrainConfig) -> None:
    """Call the roll over the store first: NCCL could not say who is missing, nor who shares a GPU."""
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
    roll = [f"roll/{rank}" for rank in range(launch.world_size)]
    identity = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else "cpu"
    try:
        store.set(roll[launch.rank], json.dumps([identity, nccl_obstacle(device)]))
        answers = [json.loads(store.get(key)) for key in roll]
    except dist.DistError as error:
        timed_out = isinstance(error, dist.DistStoreError)
        missing = [str(rank) for rank, key in enumerate(roll) if not store.check([key])] if timed_out else ["0"]
        raise TrainingError(
            f"No answer from rank {', '.join(missing)} of {launch.world_size} at {address} within "
            f"{timeout.total_seconds():.0f} s. Read that rank's log; if it is only slow to start, raise --ddp_timeout."
        ) from None
    refuse_clashing_devices([identity for identity, _ in answers])
    with speaking_as(launch.rank):
        backend = choose_backend(config.ddp_backend, [obstacle for _, obstacle in answers], on_gpu=on_gpu)
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.world_size, timeout=timeout)
    close_group_at_exit()


def _locate(device: torch.device) -> Cluster:
    if not dist.is_initialized():
        return Cluster(device)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Host names tell who shares a node: Azure does not promise LOCAL_WORLD_SIZE.
    hosts = Cluster(device, rank, world_size).gather(socket.gethostname())
    return Cluster(device, rank, world_size, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))


def _introduce(cluster: Cluster) -> None:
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
    """Only under `accelerate launch`, which sets OMP_NUM_THREADS to 1 unasked, and is known by what it exports."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable) // cluster.local_size
    if torch.get_num_threads() == 1 < cores and "ACCELERATE_DYNAMO_MODE" in os.environ:
        log.warning(
            f"Each process runs on 1 thread, and has {cores} cores. To use them, add "
            f"`--num_cpu_threads_per_process {cores}` right after `accelerate launch`."
        )


def wants_cpu(use_cpu: bool) -> bool:
    return use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def own_device(use_cpu: bool) -> torch.device:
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
    if dist.is_initialized():
        stated = os.environ.get("LOCAL_RANK", "")
        return int(stated) if stated.isdigit() else None
    launch = current_launch()
    return launch.local_rank if launch.world_size > 1 else None
