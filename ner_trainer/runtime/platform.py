"""The platform below torch: which of its builds has code for which GPU, and glibc's allocator. It imports no torch.

`cuobjdump --list-elf` shows which GPUs a wheel has code for. torch 2.7.0+cu126 and NCCL to 2.27.7 have sm_50.
"""

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from ner_trainer.errors import InputError

BuildName = Literal["cpu", "cu126", "cu130"]

TORCH_INDEX = "https://download.pytorch.org/whl"
FIRST_NCCL_WITHOUT_MAXWELL = (2, 28)

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt
LARGEST_REUSED_BLOCK = 31 * 2**20  # bytes: glibc adapts to blocks below 32 MiB
KERNEL_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
MAX_CACHED_KERNELS = 32  # enough for one micro-batch's shapes; the next one has others


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str

    @property
    def pip_arguments(self) -> list[str]:
        """Return the lines that make pip install this build of torch."""
        return [f"--extra-index-url {TORCH_INDEX}/{self.cuda}", f"torch=={self.version}+{self.cuda}"]


# By minimum compute capability. CUDA 12.6 is the last with the V100, and asks least of a node's driver.
BUILDS = {
    10: TorchBuild("2.13.0", "cu130"),
    6: TorchBuild("2.13.0", "cu126"),
    5: TorchBuild("2.7.0", "cu126"),  # 2.13 has kernels for an M60, but the NCCL that it brings has none
}


def build_for(capability: float) -> TorchBuild:
    """Return the build of torch to install for a GPU of this compute capability."""
    if capability < min(BUILDS):
        raise InputError(f"torch has no build for compute capability {capability}. Choose a newer GPU.")
    return next(build for minimum, build in BUILDS.items() if capability >= minimum)


def pip_arguments_for(build: BuildName, requirement: str) -> list[str]:
    """Return pip's arguments that install this build of torch.

    The CPU build is not pinned: pip prefers it where it exists, and macOS has none.
    """
    if build == "cpu":
        return [f"--extra-index-url {TORCH_INDEX}/cpu", requirement]
    return next(known for known in BUILDS.values() if known.cuda == build).pip_arguments


def has_kernels(architectures: Sequence[str], capability: float) -> bool:
    """Tell whether code built for these architectures runs on a GPU of this compute capability.

    Machine code (sm_80) runs on later GPUs of its own generation, and PTX (compute_80) on all later ones.
    """
    own = round(10 * capability)
    for kind, number, exact in re.findall(r"(sm|compute)_(\d+)(a?)", " ".join(architectures)):
        code = int(number)
        if code == own or (code < own and not exact and (kind == "compute" or code // 10 == own // 10)):
            return True
    return False


def nccl_has_kernels(version: Sequence[int], capability: float) -> bool:
    """Tell whether this version of NCCL runs on a GPU of this compute capability.

    NCCL cannot be asked. Except for Maxwell, it has code for the GPUs of the torch that brings it.
    """
    return capability >= 6 or tuple(version) < FIRST_NCCL_WITHOUT_MAXWELL


@cache
def _glibc() -> ctypes.CDLL | None:
    """Load the C library if it is glibc, else return None."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. By default a large tensor gets fresh pages, which every step faults in again.

    Only the command line calls this, as it owns its process. It does so before oneDNN reads its settings.
    torch's huge pages (THP_MEM_ALLOC_ENABLE) stay off: they slow a step in bf16 by about 7%.
    """
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # oneDNN keeps a kernel for each of 1,024 shapes. Strewn among freed tensors, they make the heap grow by GiB.
        for name in KERNEL_CACHES:
            os.environ.setdefault(name, str(MAX_CACHED_KERNELS))


def reuse_freed_tensors() -> None:
    """Lead glibc to reuse the memory of a micro-batch's tensors, without changing a setting of the caller's process.

    It keeps up to twice the largest block that was ever freed, and gives the rest back to the system. Faulting those
    pages in again, in every layer, takes a sixth of the time of prediction. So free one large block, untouched.
    """
    if _glibc():
        bytes(LARGEST_REUSED_BLOCK)


def return_freed_pages() -> None:
    """Give the holes in glibc's heap back to the system. Freed tensors leave them, and new ones often do not fit."""
    if libc := _glibc():
        libc.malloc_trim(0)
