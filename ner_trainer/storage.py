"""Files written whole or not at all, and for no more readers than they should have.

What a run writes needs no rename or lock, which mounts lack.
"""

import base64
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ner_trainer.errors import InputError, TrainingError
from ner_trainer.scratch import scratch_folder, temporary, uninterruptible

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
    """Tell whether every user of this machine can read all these files, and enter all the folders above them."""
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
