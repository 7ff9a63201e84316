"""This process's device, and whether the installed torch and NCCL can use it."""

import os

import torch
import torch.distributed as dist

from ner_trainer.console import counted
from ner_trainer.engine.distributed.launch import REQUIRE_GPU, current_launch
from ner_trainer.errors import InputError
from ner_trainer.runtime.builds import build_for, has_kernels, nccl_has_kernels


def wants_cpu(use_cpu: bool) -> bool:
    return use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def own_device(use_cpu: bool) -> torch.device:
    """Bind this process to its device. Call it before any other CUDA call, or every rank leaves a context on GPU 0."""
    local_rank = _local_rank()
    if wants_cpu(use_cpu) or not torch.cuda.is_available():
        if os.environ.get(REQUIRE_GPU, "0").lower() not in ("", "0", "false"):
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


def describe_device(device: torch.device) -> str:
    detail = torch.cuda.get_device_name(device) if device.type == "cuda" else counted(torch.get_num_threads(), "thread")
    return f"{device} ({detail})"


def capability_of(device: torch.device) -> float:
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def require_kernels(device: torch.device) -> None:
    """torch itself only warns, and then fails at its first kernel."""
    if device.type != "cuda" or torch.version.hip:
        return
    capability, architectures = capability_of(device), torch.cuda.get_arch_list()
    if architectures and not has_kernels(architectures, capability):
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (compute "
            f"capability {capability}), only for {', '.join(architectures)}. Pass --use_cpu, or install a build that "
            f"has: pip install {' '.join(build_for(capability).pip_arguments)}"
        )


def nccl_obstacle(device: torch.device) -> str | None:
    """Why NCCL cannot serve this device, or None."""
    if device.type != "cuda":
        return "it is on the CPU"
    if not dist.is_nccl_available():
        return f"its torch {torch.__version__} has no NCCL"
    version = torch.cuda.nccl.version()
    if not nccl_has_kernels(version, capability_of(device)):
        return f"NCCL {'.'.join(map(str, version))} has no kernels for its {torch.cuda.get_device_name(device)}"
    return None
