"""Writing files whole and for the right readers, and temporary files that are never left behind.

What a run writes needs no rename or lock, which mounts lack.

By default SIGTERM ends Python without running any `finally`. So while a temporary file exists, a handler removes it and
then lets the signal end the process. Nothing can handle SIGKILL, so the next process removes what that leaves.

An application's own handler for SIGTERM must raise or exit, or the temporary files stay until the next command.
"""

import atexit
import base64
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import stat
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from safetensors import SafetensorError

from ner_trainer.errors import InputError, TrainingError

SCRATCH_PREFIX = ".ner_trainer-scratch-"
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
SECONDS_TO_LOCK = 60  # an empty folder that is younger may be one that its process is about to lock

_temporary: dict[object, list[Path]] = {}  # by the block that registered them
_uninterruptible: set[object] = set()  # the blocks that a signal must wait for
_deferred_signals: list[int] = []

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_temporary.clear)  # a worker that is terminated must leave its parent's files


# By path in a folder: the bytes to write, or the file to copy.
Files = Mapping[str, Path | bytes]

PARTIAL = ".ner_trainer-partial"  # a name that no user's file has
UNKNOWN_HASH = ""  # recorded for a file that is known by its name alone
CHUNK_BYTES = 2**16
OWNER_ONLY = 0o600
# JSON allows these control characters unescaped, and a terminal obeys them: U+009B starts an escape sequence.
_C1_CONTROL = re.compile(r"[\x7f-\x9f]")
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode  # Parquet's fields may be dates
FINGERPRINTS_OPENING = rb'(?s).{8}\{"about":.*"trained":'  # the safetensors header of such a file
# What transformers and sentence-transformers load from a model's folder.
MODEL_FILE = re.compile(
    r"""(?:\d_\w+/)?(?:
    (?:pytorch_|adapter_)?model(?:-\d+-of-\d+)?\.(?:safetensors|bin)(?:\.index\.json)?
    | span_head\.safetensors | [^/]+\.model | merges\.txt | vocab\.txt | chat_template\.jinja
    | (?:(?:tokenizer_|generation_|adapter_|sentence_bert_)?config | config_sentence_transformers
        | tokenizer | vocab | special_tokens_map | added_tokens | modules)\.json
    )""",
    re.VERBOSE,
)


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


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failed write during training into a TrainingError that says how to resume."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"Cannot write to {folder} ({error}). What was saved before is intact, and the same command goes on "
            "from it once there is room."
        ) from error


@contextmanager
def refusing_unwritable(place: str | Path, fix: str = "Choose another place") -> Iterator[None]:
    """Turn a failed write to a place that the user chose into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {place}: {error.strerror or error}. {fix}.") from None


@contextmanager
def whole_or_absent(target: Path, *, private: bool = False) -> Iterator[Path]:
    """Give a path to write a file or a folder to, which becomes `target` if nothing fails.

    With `private`, only its owner can read it.
    """
    with refusing_unwritable(target):
        target = Path(os.path.realpath(target))  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as scratch:
            yield (draft := scratch / "draft")
            _restrict_readers(draft, target, private)
            draft.replace(target)


def is_world_readable(files: Iterable[Path]) -> bool:
    """Tell whether every user of this machine can read all these files, and enter all the folders above them.

    Only the mode bits count, and not access control lists.
    """
    try:
        resolved = {file.resolve() for file in files}
        folders = {folder for parent in {file.parent for file in resolved} for folder in (parent, *parent.parents)}
        needed = [(resolved, stat.S_IRGRP | stat.S_IROTH), (folders, stat.S_IXGRP | stat.S_IXOTH)]
        return all(path.stat().st_mode & bits == bits for paths, bits in needed for path in paths)
    except OSError:
        return False


def keep_to_owner(path: Path) -> None:
    """Take every permission on a file or a folder from its group and from other users."""
    with suppress(OSError):  # a mount may have one mode for all its files
        path.chmod(path.stat().st_mode & 0o700)


def _restrict_readers(draft: Path, target: Path, private: bool) -> None:
    """Give a draft no reader that the file it replaces lacks, and none but its owner if it is private."""
    own, allowed = draft.stat(), 0o700 if private else 0o7777
    if target.exists():
        replaced = target.stat()
        allowed &= (replaced.st_mode | 0o700) & ~(0 if replaced.st_gid == own.st_gid else stat.S_IRWXG)
    if stat.S_IMODE(own.st_mode) & ~allowed:
        with suppress(OSError):  # a mount may have one mode for all its files
            draft.chmod(own.st_mode & allowed)


def write_bytes(path: Path, data: bytes) -> None:
    """Write a file, and flush it to the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        with suppress(OSError):  # wanted against a power cut, but mounts may lack it
            os.fsync(file.fileno())


def json_line(value: Any) -> str:
    """Write a value as one line of JSON, with letters of any script as they are and every control character escaped."""
    return _escape_c1_controls(_encode_json(value))


def json_bytes(value: Any) -> bytes:
    """Encode a value as the indented JSON of a file."""
    return (_escape_c1_controls(json.dumps(value, indent=2, ensure_ascii=False)) + "\n").encode(
        errors="backslashreplace"
    )


def _escape_c1_controls(text: str) -> str:
    return _C1_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def read_json(path: Path) -> dict[str, Any] | None:
    """Read a JSON object. Return None for a file that is missing, torn or another user's."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def loadable_model_files(folder: Path) -> list[str]:
    """List the files in a model's folder that a run would write, or that would load with its model."""
    found = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return [name for name in sorted(found) if MODEL_FILE.fullmatch(name) or name == "README.md"]


def check_format_version(saved: Mapping[str, Any], place: str | Path, newest: int) -> None:
    """Refuse a saved file whose format is newer than this release reads."""
    if (version := saved.get("format_version", newest)) > newest:
        raise InputError(
            f"{place} has format version {version}, and this ner_trainer reads up to {newest}. Upgrade ner_trainer."
        )


def replace_files(
    folder: Path, files: Files, private: Collection[str] = (), finish: Callable[[], None] | None = None
) -> None:
    """Write every file beside its target first, so that a full disk leaves the old ones whole.

    Only their owner can read the files that `private` names. Once the first is replaced, a signal waits until all are,
    and until `finish` has run.
    """
    drafts = {name: folder / (name + PARTIAL) for name in files}
    with temporary(drafts.values()):
        for name, source in files.items():
            (draft := drafts[name]).parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            draft.touch(OWNER_ONLY if name in private else 0o666, exist_ok=False)
            _restrict_readers(draft, folder / name, name in private)
            if isinstance(source, bytes):
                write_bytes(draft, source)
            else:
                shutil.copyfile(source, draft)
        with uninterruptible():
            for name, draft in drafts.items():
                try:
                    draft.replace(folder / name)
                except OSError:  # no rename here; after a kill during this copy, the draft shows the file to be ours
                    os.close(os.open(folder / name, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(draft.stat().st_mode)))
                    _restrict_readers(folder / name, draft, name in private)
                    shutil.copyfile(draft, folder / name)
            if finish:
                finish()


def first_bytes(path: Path) -> bytes:
    """Read a file's first bytes. Return no bytes for a folder, or for a path that does not exist."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(CHUNK_BYTES)


def sha256_of(content: Path | bytes) -> str:
    """Return the SHA-256 of a file or of bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_sha256(content).hex()


def csp_hash(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows an inline style or script."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def file_sha256(path: Path) -> bytes:
    """Hash a file in chunks, as `hashlib.file_digest` does from Python 3.11 on."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
