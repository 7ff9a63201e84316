"""A device, and whether the installed torch and NCCL can use it."""

import torch
import torch.distributed as dist

from ner_trainer.console import counted
from ner_trainer.errors import InputError
from ner_trainer.runtime.builds import build_for, has_kernels, nccl_has_kernels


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


def choose_device(asked: str | None) -> torch.device:
    try:
        device = torch.empty(0, device=asked or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError):  # torch asserts when it was built without CUDA
        raise InputError(f"There is no device {asked} here. Use cpu, or cuda where there is a GPU.") from None
    require_kernels(device)
    return device
