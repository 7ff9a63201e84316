"""On an H100 torch prefers cuDNN's attention, which builds a plan for every new shape. Ours change all the time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda

_lock = threading.Lock()
_users, _callers_setting = 0, True


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """The switch is the whole process's, so the last thread to leave puts it back."""
    global _users, _callers_setting
    with _lock:
        if not _users:
            _callers_setting = cuda.cudnn_sdp_enabled()
            if cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled():  # else the caller has left no other
                cuda.enable_cudnn_sdp(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                cuda.enable_cudnn_sdp(_callers_setting)
