"""A device: whether torch can use it, its memory, its precision, and copies and timing that do not wait for it."""

import gc
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.backends import cuda

from ner_trainer.config import Precision
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError
from ner_trainer.runtime.platform import build_for, has_kernels, nccl_has_kernels
from ner_trainer.runtime.pretrained import cpu_has_bf16

T = TypeVar("T")

OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|_STATUS_ALLOC_FAILED|could not create a primitive$"
)
MIN_HEADROOM = 0.15  # of a GPU's memory
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Parts of model types. These were pretrained in bf16, and their activations pass fp16's largest number, 65,504.
OVERFLOW_IN_FP16 = ("t5", "gemma")
# Model types with steps in fp32 of their own, which weights in bf16 alone cannot feed or follow.
NEED_AUTOCAST = ("fnet", "mra")

_cudnn_lock = threading.Lock()
_cudnn_users, _cudnn_was_enabled = 0, True


def choose_device(asked: str | None) -> torch.device:
    """Return the device that was asked for, else a GPU if there is one. Refuse one that torch cannot use."""
    try:
        device = torch.empty(0, device=asked or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError):  # torch asserts when it was built without CUDA
        raise InputError(f"There is no device {asked} here. Use cpu, or cuda where there is a GPU.") from None
    require_kernels(device)
    return device


def describe_device(device: torch.device) -> str:
    """Name the device, with its GPU model or its number of threads."""
    detail = torch.cuda.get_device_name(device) if device.type == "cuda" else counted(torch.get_num_threads(), "thread")
    return f"{device} ({detail})"


def capability_of(device: torch.device) -> float:
    """Return a GPU's compute capability, such as 7.5."""
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def require_kernels(device: torch.device) -> None:
    """Refuse a GPU for which this torch has no kernels. torch itself only warns, and fails at its first kernel."""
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
    """Return the reason why NCCL cannot serve this device, or None if it can."""
    if device.type != "cuda":
        return "it is on the CPU"
    if not dist.is_nccl_available():
        return f"its torch {torch.__version__} has no NCCL"
    version = torch.cuda.nccl.version()
    if not nccl_has_kernels(version, capability_of(device)):
        return f"NCCL {'.'.join(map(str, version))} has no kernels for its {torch.cuda.get_device_name(device)}"
    return None


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn cuDNN's attention off inside the block.

    On an H100 torch prefers it, but it builds a plan for every new shape, and ours change all the time. The switch is
    the whole process's, so the last thread to leave restores it.
    """
    global _cudnn_users, _cudnn_was_enabled
    with _cudnn_lock:
        if not _cudnn_users:
            _cudnn_was_enabled = cuda.cudnn_sdp_enabled()
            if cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled():  # else the caller has left no other
                cuda.enable_cudnn_sdp(False)
        _cudnn_users += 1
    try:
        yield
    finally:
        with _cudnn_lock:
            _cudnn_users -= 1
            if not _cudnn_users:
                cuda.enable_cudnn_sdp(_cudnn_was_enabled)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def release_memory(device: torch.device) -> None:
    """Collect garbage, and empty CUDA's cache."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def free_memory(device: torch.device, processes_on_node: int) -> int:
    """Return how many more bytes this process may allocate on the device."""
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
    return peak_memory(device) <= (1 - MIN_HEADROOM) * torch.cuda.get_device_properties(device).total_memory


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # ru_maxrss would count the launcher's peak from before the exec
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_memory_kind(device: torch.device) -> str:
    """Name what `peak_memory` measures on this device."""
    return "device" if device.type == "cuda" else "resident"


def tensor_peak(action: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Run `action`. Return its result, and the most bytes that the tensors made by it held at once."""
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


def gpu_precision(capability: float) -> Precision:
    """Return the precision that a GPU of this compute capability is fast in.

    `torch.cuda.is_bf16_supported` is no guide: it counts emulation, and says yes on a T4.
    """
    return "bf16" if capability >= 8 else "fp16" if capability >= 7 else "no"


def native_precision(device: torch.device) -> Precision:
    """Return the precision that this device is fast in."""
    if device.type == "cuda":
        return gpu_precision(torch.cuda.get_device_capability(device)[0])
    return "bf16" if cpu_has_bf16() else "no"


def choose_precision(asked: Precision | str, native: Precision, *, on_gpu: bool) -> Precision:
    """Resolve `auto` to the launcher's precision, else to the hardware's, and refuse one that cannot run.

    TF32 stays off: every GPU that has it gets bf16, and `no` asks for exact arithmetic.
    """
    # `accelerate launch` exports "no" when it was told nothing, so only another value is a choice.
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked == "auto":
        asked = native if launcher == "no" else launcher
    if asked == "bf16" and on_gpu and native != "bf16":
        raise InputError(f"This GPU has no bf16. Pass --mixed_precision {native}.")
    if asked not in ("no", "fp16", "bf16"):
        raise InputError(f"The precision {asked} is not supported. Pass --mixed_precision no, fp16 or bf16.")
    return cast(Precision, asked)


def precision_for_model(chosen: Precision, asked: str, model_type: str) -> Precision:
    """Replace fp16 with fp32 for a model that overflows in it, unless the option itself asked for fp16.

    A launch config's fp16 is replaced too, since it describes the hardware.
    """
    if chosen == "fp16" and asked == "auto" and any(part in model_type for part in OVERFLOW_IN_FP16):
        log.info(f"The precision is fp32, since {model_type} models overflow in fp16.")
        return "no"
    return chosen


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision] if precision != "no" else None, enabled=precision != "no")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting. A copy from pageable memory would wait for all queued work."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class HostCopy:
    """A copy of a tensor to the host, which starts now and is read later, so that the host stays ahead of a GPU."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrival = _record_event(values.device) if values.is_cuda else None

    def read(self) -> Tensor:
        """Return the values. This waits for the work that was queued before the copy, and for nothing since."""
        if self._arrival:
            self._arrival.synchronize()
        return self._values


class Stopwatch:
    """Adds up stretches of a device's own time, without waiting for a GPU's queue."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._start: Any = None
        self._queued: deque[tuple[Any, Any]] = deque()

    def start(self, *_: Any) -> None:
        """Start a stretch. It takes any arguments, so that it can serve as a hook."""
        self._start = _record_event(self._device) if self._device.type == "cuda" else time.perf_counter()

    def stop(self) -> None:
        """End the interval that is being timed, if any, without waiting for the device."""
        start, self._start = self._start, None
        if isinstance(start, float):
            self._seconds += time.perf_counter() - start
        elif start:
            self._queued.append((start, _record_event(self._device)))
            self._collect(wait=False)

    def seconds(self) -> float:
        """Return the total of the stopped stretches, waiting for a GPU to finish them."""
        self._collect(wait=True)
        return self._seconds

    def _collect(self, *, wait: bool) -> None:
        """Add the stretches that the GPU has finished to the total or, with `wait`, all of them."""
        while self._queued and (wait or self._queued[0][1].query()):
            start, end = self._queued.popleft()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000


def _record_event(device: torch.device) -> Any:
    """Record a CUDA timing event at the end of the device's queue."""
    event: Any = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
