"""Temporary files, which may hold a user's text: they are private, and do not outlive the process that made them.

By default SIGTERM ends Python without running any `finally`. So while a temporary file exists, a handler removes it and
then lets the signal end the process. Nothing can handle SIGKILL, so the next process removes what that leaves.
"""

import atexit
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType

SCRATCH_PREFIX = ".ner_trainer-scratch-"
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
SECONDS_TO_LOCK = 60  # an empty folder that is younger may be one that its process is about to lock

_temporary: dict[object, list[Path]] = {}  # by the block that registered them
_uninterruptible: set[object] = set()  # the blocks that a signal must wait for
_deferred_signals: list[int] = []

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_temporary.clear)  # a worker that is terminated must leave its parent's files


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder that only this user can open, in `parent` or else in the system's."""
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned_scratch(parent)
    folder = Path(tempfile.mkdtemp(prefix=_prefix_on_this_host(), dir=parent))
    with _locked(folder), temporary([folder]):
        yield folder


def scratch_until_exit() -> Path:
    """Return this process's own temporary folder, for files that stay in use until it ends."""
    return _scratch_of_process(os.getpid())


@contextmanager
def temporary(paths: Iterable[Path]) -> Iterator[None]:
    """Remove these files or folders when the block ends, also if a signal ends the process."""
    _temporary[block := object()] = list(paths)
    _swap_handlers(signal.SIG_DFL, _terminate)  # a handler of the application's own decides for itself
    try:
        yield
    finally:
        _remove(_temporary.get(block, ()))
        _temporary.pop(block, None)
        if not _temporary:
            _swap_handlers(_terminate, signal.SIG_DFL)


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Inside `temporary`, make SIGTERM and Ctrl-C wait until this block has ended."""
    _uninterruptible.add(block := object())
    defers_ctrl_c = _swap_handlers(signal.default_int_handler, _defer, [signal.SIGINT])
    try:
        yield
    finally:
        if defers_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _uninterruptible.discard(block)
        if _deferred_signals and not _uninterruptible:
            number = _deferred_signals.pop()
            _deferred_signals.clear()
            os.kill(os.getpid(), number)


@atexit.register
def remove_temporary_files() -> None:
    """Remove all that this process still holds. Call it before `os._exit`, which runs no cleanup."""
    for paths in list(_temporary.values()):
        _remove(paths)


def remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch folders in `parent` whose processes were killed. A live process holds a lock on its own."""
    for folder in parent.glob(f"{_prefix_on_this_host()}*"):
        with suppress(OSError):  # it is another user's, or has just gone
            is_new = time.time() - folder.stat().st_mtime < SECONDS_TO_LOCK and not any(folder.iterdir())
            if not is_new:
                with _locked(folder) as is_abandoned:
                    if is_abandoned:
                        _remove([folder])


@cache
def _scratch_of_process(pid: int) -> Path:
    """Make one scratch folder for each process id, so that a forked child gets its own."""
    return _open_until_exit.enter_context(scratch_folder())


_open_until_exit = ExitStack()
atexit.register(_open_until_exit.close)  # left to the garbage collector, it would run after this module is gone


def _prefix_on_this_host() -> str:
    """Return a prefix that is this host's own, since other hosts may not see its locks on a shared disk."""
    return f"{SCRATCH_PREFIX}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try to lock a folder, and say whether that worked. The system releases the lock however the process ends."""
    with ExitStack() as stack:
        has_lock = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # another process has it, or the storage has no locks
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                has_lock = True
        yield has_lock


def _swap_handlers(old: object, new: "signal._HANDLER", numbers: Iterable[int] = SIGNALS) -> bool:
    """Replace a handler wherever it is in place, and say whether it was anywhere. Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    swapped = [number for number in numbers if is_main and signal.getsignal(number) == old]
    for number in swapped:
        signal.signal(number, new)
    return bool(swapped)


def _defer(number: int, frame: FrameType | None) -> None:
    """Record a signal, to be raised again when the uninterruptible block ends."""
    _deferred_signals.append(number)


def _terminate(number: int, frame: FrameType | None) -> None:
    """Handle a signal: remove the temporary files, and then let it end the process."""
    if _uninterruptible:
        _defer(number, frame)
        return
    remove_temporary_files()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process ignores a signal that has no handler


def _remove(paths: Iterable[Path]) -> None:
    """Delete files and folders, ignoring errors."""
    for path in paths:
        with suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
