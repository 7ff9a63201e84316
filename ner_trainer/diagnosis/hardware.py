"""The checks that train nothing: this rank's device, the group, and the link between the ranks."""

import ctypes
import shutil
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ner_trainer.console import counted, gib
from ner_trainer.diagnosis.result import CheckResult, judged
from ner_trainer.diagnosis.versions import installed_versions
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.distributed.process_group import wants_cpu
from ner_trainer.errors import InputError
from ner_trainer.runtime.devices import capability_of, describe_device
from ner_trainer.runtime.memory import free_memory

MESSAGE_BYTES = 25 * 2**20  # one of DDP's buckets
ROUNDS = 5
SLOWEST_BYTES_A_SECOND = 50e6  # less than half of gigabit Ethernet
BASE_MODEL_BYTES = 496e6  # roberta-base's gradients
INFINIBAND_DEVICES, VERBS_LIBRARY = Path("/sys/class/infiniband"), "libibverbs.so.1"
LINK_ADVICE = (
    "Set NCCL_DEBUG=INFO to see the link in use, and choose another with NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, "
    "NCCL_P2P_DISABLE=1 or --ddp_backend gloo."
)


def check_kernels(device: torch.device, use_cpu: bool) -> CheckResult:
    """Only this rank sees a fault, so it is raised. Binding the device has refused a torch without its kernels."""
    gpus = _gpus_of_the_driver()
    if device.type == "cpu" and gpus and not wants_cpu(use_cpu):
        raise InputError(
            f"The driver sees a GPU ({gpus[0]}), but torch {torch.__version__} (CUDA {torch.version.cuda}) can use "
            "none. Check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch that this driver supports. "
            "To check the CPU, pass --use_cpu."
        )
    ones = torch.ones(64, 64, device=device)
    if not (ones @ ones == 64).all():
        raise InputError(f"A matrix product on {device} came out wrong. Reinstall torch, or take another node.")
    detail = f"{describe_device(device)}, {gib(free_memory(device, 1))} free"
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "absent"
        detail += (
            f", compute capability {capability_of(device)}; CUDA {torch.version.cuda}, NCCL {nccl}, "
            f"driver {gpus[0].rpartition(' ')[2] if gpus else 'unknown'}, "
            f"kernels for {' '.join(torch.cuda.get_arch_list())}"
        )
    return CheckResult(True, f"{detail}.")


def check_group(cluster: Cluster) -> CheckResult:
    """Forming it has refused ranks that are missing, would train alone or share a GPU."""
    versions = cluster.gather(installed_versions())
    devices = cluster.gather(describe_device(cluster.device))
    nodes = sum(cluster.gather(cluster.local_rank == 0))
    backend = f" over {dist.get_backend()}" if cluster.world_size > 1 else ""
    measured = f"{counted(cluster.world_size, 'rank')} on {counted(nodes, 'node')}{backend}: {', '.join(devices)}."
    if cluster.device.type == "cuda" and (idle := torch.cuda.device_count() - cluster.local_size) > 0:
        measured += f" {counted(idle, 'GPU')} of this node had no rank, and went unchecked."
    if nodes > 1:
        measured += "".join(dict.fromkeys(cluster.gather(describe_infiniband())))
    unlike = [
        f"Rank {rank} has {name} {own.get(name, 'missing')}, and rank 0 has {version}."
        for rank, own in enumerate(versions)
        for name, version in versions[0].items()
        if own.get(name) != version
    ]
    return judged(not unlike, measured, f"{' '.join(unlike[:3])} Give every node the same environment.")


def describe_infiniband() -> str:
    """Say whether NCCL can use this node's InfiniBand, if it has any. Without libibverbs it takes TCP, in silence."""
    if not any(path.read_text().strip() == "InfiniBand" for path in INFINIBAND_DEVICES.glob("*/ports/*/link_layer")):
        return ""
    try:
        ctypes.CDLL(VERBS_LIBRARY)
    except OSError:
        return (
            " A node has InfiniBand, but libibverbs does not load, so NCCL falls back to TCP, which is far slower. "
            "Use an image with Debian's libibverbs1 and ibverbs-providers."
        )
    return " A node has InfiniBand, and libibverbs loads."


def check_all_reduce(cluster: Cluster) -> CheckResult:
    if cluster.world_size == 1:
        return CheckResult(True, "There is one process, so nothing is sent.")
    expected, seconds, wrong = sum(range(1, cluster.world_size + 1)), [], False
    for _ in range(ROUNDS):
        message = torch.full((MESSAGE_BYTES // 4,), cluster.rank + 1.0, device=cluster.device)
        cluster.sum([0])  # so that all start together
        started = time.perf_counter()
        dist.all_reduce(message)
        float(message[-1])  # waits for the device
        seconds.append(time.perf_counter() - started)
        wrong |= bool((message != expected).any())
    if any(cluster.gather(wrong)):
        return CheckResult(False, f"The sum over the ranks came out wrong, so the link corrupts data. {LINK_ADVICE}")
    speed = MESSAGE_BYTES / max(cluster.gather(min(seconds)))
    measured = (
        f"{speed / 1e9:.3g} GB/s for {MESSAGE_BYTES // 2**20} MiB, at which a base model's gradients take "
        f"{1000 * BASE_MODEL_BYTES / speed:,.0f} ms a step."
    )
    return judged(speed >= SLOWEST_BYTES_A_SECOND, measured, f"That is too slow to train over. {LINK_ADVICE}")


def _gpus_of_the_driver() -> list[str]:
    """Each as "name, driver version"."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    return [] if done.returncode else done.stdout.strip().splitlines()
