"""The command line owns its process, so it may tune the allocator. The library never does."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
KERNEL_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
KERNELS_KEPT = 32  # a micro-batch's shapes; the next one has others


def keep_freed_memory() -> None:
    """glibc gives each large tensor fresh pages and hands them back after, so every step would fault them in again.

    Call this before torch's first product, which is when oneDNN reads its settings.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # oneDNN keeps a kernel for each of 1,024 shapes. Strewn among freed tensors, they make the heap grow by GiB.
        for name in KERNEL_CACHES:
            os.environ.setdefault(name, str(KERNELS_KEPT))
