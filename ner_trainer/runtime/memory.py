"""Memory as it is on this machine: what is free, what was used, and whether an error means that it ran out."""

import gc
import re
import sys
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch

T = TypeVar("T")

OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|_STATUS_ALLOC_FAILED|could not create a primitive$"
)
HEADROOM = 0.15  # of a GPU's memory
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def free_memory(device: torch.device, processes_on_node: int) -> int:
    """What this process may still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    free = psutil.virtual_memory().available // processes_on_node
    for path in CGROUP_LIMITS:  # in a container, the host's figure promises too much
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) // processes_on_node - psutil.Process().memory_info().rss)
    return int(free)


def has_headroom(device: torch.device) -> bool:
    """Tell whether the run has stayed well below a GPU's size. Near it, fragmentation can fail what once fitted."""
    if device.type != "cuda":
        return True
    return peak_memory(device) <= (1 - HEADROOM) * torch.cuda.get_device_properties(device).total_memory


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # ru_maxrss would count the launcher's peak from before the exec
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_memory_kind(device: torch.device) -> str:
    return "device" if device.type == "cuda" else "resident"


def tensor_peak(action: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """The result of `action`, and the most bytes that the tensors made by it held at once."""
    if device.type == "cuda":
        release_memory(device)
        reset_peak_memory(device)
        before = torch.cuda.memory_allocated(device)
        return action(), torch.cuda.max_memory_allocated(device) - before
    # A CPU keeps no count of its tensors, so add up what its allocator tells the profiler.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as recording:
        result = action()
    events = [event for event in cast(Any, recording.kineto_results).events() if event.name() == "[memory]"]
    return result, max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
