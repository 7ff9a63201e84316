"""run.json: which run a folder holds, and the files that it wrote. No other bytes are replaced or deleted."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ner_trainer.engine.saving.identity import Identity
from ner_trainer.errors import TrainingError
from ner_trainer.manifest import RUN_RECORD, UNKNOWN, Manifest
from ner_trainer.model_files import as_shared
from ner_trainer.storage import MODEL_FILE, PARTIAL, Files, check_format_version, read_json, start_of

FORMAT_VERSION = 1
RECORD, OPTIONS, METRICS, REPORT, CARD = RUN_RECORD, "config.yaml", "metrics.json", "report.html", "model/README.md"
MODEL_CONFIG = "model/config.json"  # written last and deleted first: without it, half a model does not load
SPLIT_FILES = {split: f"splits/{split}.jsonl" for split in ("validation", "test")}  # written, and never read

_OPENING = b'{"format_version":1,"identity":'
# What the files of a run hold, for a record that does not list them.
_SIGNS = {
    OPTIONS: rb"(?s).*\ncheckpointing_minutes: .*\nsave_total_limit: ",
    METRICS: rb'\{\s*"train": \{\s*"steps"',
    REPORT: rb"(?s).*(?:: training|<title>No) report</title>",
    CARD: rb"(?s).*\nTrained with ner_trainer ",
}


class RunRecord(Manifest):
    """A run's manifest, which also says which run it is."""

    def __init__(self, folder: Path) -> None:
        self.identity: Identity = {}  # empty where there is no record, or a torn one
        self.lists_files = True  # the first release listed none
        super().__init__(folder / RECORD)

    def shared_model(self) -> dict[str, Path | bytes]:
        """Return what may leave the run, by path in model/: the files that it wrote there. Others may be private."""
        names = (name for name in self.present() if name.startswith("model/"))
        return {name.removeprefix("model/"): as_shared(self.folder / name) for name in names}

    def is_lost(self, name: str) -> bool:
        """Gone, empty or cut short."""
        start = start_of(path := self.folder / name)
        if start.startswith(b"{") and path.suffix == ".json":
            return read_json(path) is None
        return not start or (path.suffix == ".safetensors" and _is_cut_short(path))

    def begin(self, identity: Identity) -> None:
        self.identity, self.files = identity, {name: self.files[name] for name in self.present()}
        self.lists_files |= not any(name.startswith("model/") for name in self.files)

    def write(self, files: Files, private: Collection[str] = ()) -> None:
        if not self.lists_files and CARD in files:  # the same run wrote the same names before
            self.files, self.lists_files = self.files | dict.fromkeys(files, UNKNOWN), True
        if theirs := self.untracked(files):
            raise TrainingError(f"{self.folder / theirs[0]} is not what this run wrote there. Move it, and run again.")
        super().write(files, private)

    def _load(self) -> None:
        saved, torn = read_json(self.path) or {}, False
        if not saved and (torn := _is_torn_record(self.path)):  # as by a kill where files cannot be renamed
            saved = read_json(self.folder / (RECORD + PARTIAL)) or {}
        if isinstance(saved.get("format_version"), int) and isinstance(saved.get("identity"), dict):
            check_format_version(saved, self.path, FORMAT_VERSION)
            self.exists, self.identity, self.lists_files = True, saved["identity"], "files" in saved
            self._load_files(saved)
        else:
            self.exists, self.lists_files = torn, not (torn and self._shows_sign(OPTIONS))
        if not self.lists_files:
            self.files = dict.fromkeys(self._recognised(), UNKNOWN)

    def _content(self, pending: Mapping[str, Any]) -> dict[str, Any]:
        listing = {"files": self.files, **pending} if self.lists_files else {}
        return {"format_version": FORMAT_VERSION, "identity": self.identity, **listing}

    def _owns(self, name: str) -> bool:
        """Also count a file that was cut short, which the run makes again, and one behind a link to another disk."""
        if name not in self.files:
            return name == RECORD and self.exists
        if not (self.folder / name).is_file():
            return False
        if self.files[name] == UNKNOWN or (name == OPTIONS and self._shows_sign(name)):  # users edit it for --config
            return True
        return self._holds(name, self.files[name]) or self.is_lost(name)

    def _shows_sign(self, name: str) -> bool:
        return bool(re.match(_SIGNS[name], start_of(self.folder / name)))

    def _recognised(self) -> list[str]:
        signed = list(filter(self._shows_sign, _SIGNS))
        if not (self.identity or CARD in signed):
            return signed
        model = [name for name in model_files(self.folder) if not re.search("pytorch_model|adapter_", name)]
        if METRICS in signed:  # it had finished, so these were there
            model += [MODEL_CONFIG, "model/model.safetensors", "model/tokenizer.json", "model/tokenizer_config.json"]
            model += ["model/1_Pooling/config.json"] * ("model/modules.json" in model)
        return signed + model


def model_files(folder: Path) -> list[str]:
    """Those in model/ that a run would write, or that would load with its model."""
    found = (path.relative_to(folder / "model").as_posix() for path in (folder / "model").rglob("*"))
    return [f"model/{name}" for name in sorted(found) if MODEL_FILE.fullmatch(name) or name == "README.md"]


def _is_torn_record(path: Path) -> bool:
    return path.is_file() and _OPENING.startswith(b"".join(start_of(path).split())[: len(_OPENING)])


def _is_cut_short(weights: Path) -> bool:
    """It begins as safetensors do, with the length of a header in JSON, and does not open."""
    try:
        with safe_open(weights, "pt"):
            return False
    except SafetensorError:
        return start_of(weights)[8:9] == b"{"
    except (OSError, UnicodeError, TypeError):  # it takes only paths in UTF-8
        return False
