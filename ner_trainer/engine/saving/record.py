"""run.json: which run a folder holds, and which of the files there it wrote. No other is replaced or deleted."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ner_trainer.engine.saving.identity import Identity
from ner_trainer.errors import TrainingError
from ner_trainer.storage import (
    MODEL_FILE,
    PARTIAL,
    check_format_version,
    file_sha256,
    json_bytes,
    read_json,
    replace_files,
)

FORMAT_VERSION = 1
RECORD, OPTIONS, METRICS, REPORT, CARD = "run.json", "config.yaml", "metrics.json", "report.html", "model/README.md"
OPTIONS_HEADER = "# Repeat this run with: ner-trainer train --config config.yaml --output_dir ANOTHER_FOLDER\n"
MODEL_CONFIG = "model/config.json"  # written last and deleted first: without it, half a model does not load

_OPENING = b'{"format_version":1,"identity":'
_START_BYTES = 2**16
# How the files of a run begin, for a record that does not list them.
_SIGNS = {
    OPTIONS: re.escape(OPTIONS_HEADER.encode()),
    METRICS: rb'\{\s*"train": \{\s*"steps"',
    REPORT: rb"(?s).*(?:: training|<title>No) report</title>",
    CARD: rb"(?s).*\nTrained with ner_trainer ",
}


class RunRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.identity: Identity = {}  # empty where there is no record, or a torn one
        self.files: dict[str, str] = {}  # each one's SHA-256, or "" if that is not known
        self.lists_files = True  # the first release listed none
        saved, torn = read_json(folder / RECORD) or {}, False
        if not saved and (torn := _is_torn_record(folder / RECORD)):  # as by a kill where files cannot be renamed
            saved = read_json(folder / (RECORD + PARTIAL)) or {}
        if isinstance(saved.get("format_version"), int) and isinstance(saved.get("identity"), dict):
            check_format_version(saved, folder / RECORD, FORMAT_VERSION)
            self.is_ours, self.identity, self.lists_files = True, saved["identity"], "files" in saved
            writing = _inside(saved.get("writing", {}))
            written = {name: digest for name, digest in writing.items() if self._has_arrived(name, digest)}
            self.files = _inside(saved.get("files", {})) | written
        else:
            self.is_ours, self.lists_files = torn, not (torn and self._shows_sign(OPTIONS))
        if not self.lists_files:
            self.files = dict.fromkeys(self._recognised(), "")

    def present(self) -> list[str]:
        return [name for name in self.files if os.path.lexists(self.folder / name)]

    def strangers(self, names: Iterable[str]) -> list[Path]:
        """Of these, the files that exist and that no run wrote."""
        known = {*self.files, *[RECORD] * self.is_ours}
        return [self.folder / name for name in names if name not in known and os.path.lexists(self.folder / name)]

    def is_lost(self, name: str) -> bool:
        return not _start(self.folder / name)

    def has_changed(self, name: str) -> bool:
        return self.files[name] != "" and _digest(self.folder / name) != self.files[name]

    def begin(self, identity: Identity) -> None:
        self.identity, self.files = identity, {name: self.files[name] for name in self.present()}
        self.lists_files |= not any(name.startswith("model/") for name in self.files)

    def write(self, files: Mapping[str, Path | bytes]) -> None:
        """The record names them before they are written, so that after a kill they are still known to be ours."""
        if not self.lists_files and CARD in files:  # the same run wrote the same names before
            self.files, self.lists_files = self.files | dict.fromkeys(files, ""), True
        if strangers := self.strangers(files):
            raise TrainingError(f"{strangers[0]} is not from this run, which needs its name. Move it, and run again.")
        digests = {name: _digest(content) for name, content in files.items()}
        self._save(writing=digests)
        replace_files(self.folder, files)
        self.files |= digests
        self._save()

    def delete(self, names: Iterable[str]) -> None:
        """Those of them that a run wrote, and the folders that this leaves empty."""
        for name in [name for name in names if name in self.files]:
            for path in (self.folder / name, self.folder / (name + PARTIAL)):
                path.unlink(missing_ok=True)
            del self.files[name]
            for parent in PurePosixPath(name).parents[:-1]:
                with suppress(OSError):
                    (self.folder / parent).rmdir()
            self._save()

    def _save(self, **pending: dict[str, str]) -> None:
        listing = {"files": self.files, **pending} if self.lists_files else {}
        record = {"format_version": FORMAT_VERSION, "identity": self.identity, **listing}
        replace_files(self.folder, {RECORD: json_bytes(record)})
        self.is_ours = True

    def _has_arrived(self, name: str, digest: str) -> bool:
        """Whole, or torn while it was copied from its draft."""
        path, draft = self.folder / name, _start(self.folder / (name + PARTIAL))
        return path.is_file() and (_digest(path) == digest or (bool(draft) and draft.startswith(_start(path))))

    def _shows_sign(self, name: str) -> bool:
        return bool(re.match(_SIGNS[name], _start(self.folder / name)))

    def _recognised(self) -> list[str]:
        signed = list(filter(self._shows_sign, _SIGNS))
        if not (self.identity or CARD in signed):
            return signed
        model = [name for name in model_files(self.folder) if not re.search("pytorch_model|adapter_", name)]
        if METRICS in signed:  # it had finished, so these were there
            model += [MODEL_CONFIG, "model/model.safetensors", "model/tokenizer.json"]
        return signed + model


def model_files(folder: Path) -> list[str]:
    """Those in model/ that a run would write, or that would load with its model."""
    found = (path.relative_to(folder / "model").as_posix() for path in (folder / "model").rglob("*"))
    return [f"model/{name}" for name in sorted(found) if MODEL_FILE.fullmatch(name) or name == "README.md"]


def _is_torn_record(path: Path) -> bool:
    return path.is_file() and _OPENING.startswith(b"".join(_start(path).split())[: len(_OPENING)])


def _inside(files: dict[str, str]) -> dict[str, str]:
    """A record may name only what lies in its own folder."""
    return {name: digest for name, digest in files.items() if not Path(name).anchor and ".." not in Path(name).parts}


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _digest(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_sha256(content).hex()
