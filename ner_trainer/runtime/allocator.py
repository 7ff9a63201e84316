"""glibc's allocator, which holds a CPU's tensors. This imports no torch."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
KERNEL_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
KERNELS_KEPT = 32  # a micro-batch's shapes; the next one has others


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """glibc gives each large tensor fresh pages and hands them back after, so every step would fault them in again.

    Only the command line calls this, as it owns its process. It does so before oneDNN reads its settings.
    """
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # oneDNN keeps a kernel for each of 1,024 shapes. Strewn among freed tensors, they make the heap grow by GiB.
        for name in KERNEL_CACHES:
            os.environ.setdefault(name, str(KERNELS_KEPT))


def return_freed_pages() -> None:
    """glibc keeps the holes that freed tensors leave in its heap, and often cannot fit new tensors into them."""
    if libc := _glibc():
        libc.malloc_trim(0)
