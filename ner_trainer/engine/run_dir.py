"""MERGED."""

import glob
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml
from safetensors import SafetensorError, safe_open

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.engine.checkpoint import (
    BATCH_FACTORS,
    RunFingerprint,
    differences,
    identities_in,
    list_checkpoints,
    resumed_identity,
    runs_of_job,
)
from ner_trainer.errors import InputError, TrainingError
from ner_trainer.manifest import RUN_RECORD, Manifest
from ner_trainer.migrations import has_run_signature, upgrade_run_record
from ner_trainer.model_files import as_shared
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import (
    PARTIAL,
    UNKNOWN_HASH,
    Files,
    check_format_version,
    json_bytes,
    loadable_model_files,
    read_json,
    refusing_unwritable,
    start_of,
    write_bytes,
    writing_to,
)

# --- was engine/saving/record.py
# run.json: which run a folder holds, and the files that it wrote. No other bytes are replaced or deleted.

FORMAT_VERSION = 2
RECORD, OPTIONS, METRICS, REPORT, CARD = RUN_RECORD, "config.yaml", "metrics.json", "report.html", "model/README.md"
MODEL_CONFIG = "model/config.json"  # written last and deleted first: without it, half a model does not load
SPLIT_FILES = {split: f"splits/{split}.jsonl" for split in ("validation", "test")}  # written, and never read

RECORD_OPENINGS = [b'{"format_version":%d,"identity":' % version for version in range(1, FORMAT_VERSION + 1)]


class RunRecord(Manifest):
    """A run's manifest, which also says which run it is."""

    def __init__(self, folder: Path) -> None:
        self.identity: RunFingerprint = {}  # empty where there is no record, or a torn one
        self.model_is_unlisted = False  # whether model/ may hold files of this run that `files` lacks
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

    def begin(self, identity: RunFingerprint) -> None:
        self.identity, self.files = identity, {name: self.files[name] for name in self.present()}
        self.model_is_unlisted &= any(name.startswith("model/") for name in self.files)

    def write(self, files: Files, private: Collection[str] = ()) -> None:
        if self.model_is_unlisted and CARD in files:  # the same run wrote the same names before
            self.files, self.model_is_unlisted = self.files | dict.fromkeys(files, UNKNOWN_HASH), False
        if theirs := self.untracked(files):
            raise TrainingError(f"{self.folder / theirs[0]} is not what this run wrote there. Move it, and run again.")
        super().write(files, private)

    def _load(self) -> None:
        saved, torn = read_json(self.path) or {}, False
        if not saved and (torn := _is_torn_record(self.path)):  # as by a kill where files cannot be renamed
            saved = read_json(self.folder / (RECORD + PARTIAL)) or {}
        if isinstance(saved.get("format_version"), int) and isinstance(saved.get("identity"), dict):
            check_format_version(saved, self.path, FORMAT_VERSION)
        elif torn and has_run_signature(self.folder, OPTIONS):
            saved = {}  # the run's files are then recognised, as those of version 1 are
        else:
            self.exists = torn
            return
        saved = upgrade_run_record(saved, self.folder)
        self.exists, self.identity, self.model_is_unlisted = True, saved["identity"], "model_is_unlisted" in saved
        self._load_files(saved)

    def _content(self, pending: Mapping[str, Any]) -> dict[str, Any]:
        unlisted = {"model_is_unlisted": True} if self.model_is_unlisted else {}
        return {"format_version": FORMAT_VERSION, "identity": self.identity, "files": self.files, **unlisted, **pending}

    def _owns(self, name: str) -> bool:
        """Also count a file that was cut short, which the run makes again, and one behind a link to another disk."""
        if name not in self.files:
            return name == RECORD and self.exists
        if not (self.folder / name).is_file():
            return False
        if self.files[name] == UNKNOWN_HASH or (
            name == OPTIONS and has_run_signature(self.folder, name)
        ):  # users edit it for --config
            return True
        return self._holds(name, self.files[name]) or self.is_lost(name)


def files_in_model(folder: Path) -> list[str]:
    """List the files in a run's model/ that a run would write, or that would load with its model."""
    return [f"model/{name}" for name in loadable_model_files(folder / "model")]


def _is_torn_record(path: Path) -> bool:
    """Tell whether a file that is not valid JSON begins as run.json does."""
    start = b"".join(start_of(path).split())
    return path.is_file() and any(opening.startswith(start[: len(opening)]) for opening in RECORD_OPENINGS)


def _is_cut_short(weights: Path) -> bool:
    """It begins as safetensors do, with the length of a header in JSON, and does not open."""
    try:
        with safe_open(weights, "pt"):
            return False
    except SafetensorError:
        return start_of(weights)[8:9] == b"{"
    except (OSError, UnicodeError, TypeError):  # it takes only paths in UTF-8
        return False


# --- was engine/saving/presence.py
# Noticing another run in the same folders, with no lock or rename, and with no wait after a kill.
#
# Each run keeps a hidden file there. A run on this machine is asked whether it lives, and if so keeps its folders.
# One elsewhere cannot be asked, so the newer run deletes its file, and it stops when it next comes to write.

PREFIX = ".ner_trainer-running-"
SECONDS_TO_YIELD = 2  # for the later of two runs that start together
CLOCK_DRIFT = 2  # seconds; a process's start is worked out from the time of boot, which moves with the clock


class RunLock:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.name = f"{PREFIX}{time.time_ns()}-{uuid.uuid4().hex[:8]}"  # the earlier run sorts first

    def refuse_if_busy(self) -> None:
        for path, run in self._others().items():
            if _lives(path, run):
                raise InputError(
                    f"{path.parent} is in use by a run that is still going (process {run['pid']}). "
                    "Wait for it or stop it, or pass another --output_dir and --checkpoint_dir."
                )

    def may_run_elsewhere(self, folder: Path) -> bool:
        hosts = {run.get("host") for path, run in self._others().items() if path.parent == folder}
        return bool(hosts - {None, socket.gethostname()})

    def announce(self) -> None:
        """Each run writes before it looks, so of two that start together at least one sees the other."""
        for folder in self.folders:
            self._mark(folder)
        deadline = time.monotonic() + SECONDS_TO_YIELD
        while rivals := [path.name for path, run in self._others().items() if _lives(path, run)]:
            if min(rivals) < self.name or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        self.refuse_if_busy()

    def take_over(self) -> None:
        for path, run in self._others().items():
            # One that is starting will see us and leave. An unreadable file may be that of such a run.
            if run and not _lives(path, run):
                path.unlink(missing_ok=True)

    def check(self) -> None:
        """Call this before each write."""
        for folder in self.folders:
            if not any(folder.glob("*")):  # somebody has made room
                self._mark(folder)
            elif not (folder / self.name).exists():
                raise TrainingError(
                    f"Another run has taken over {folder}, so this one stops. "
                    "Give each run its own --output_dir and --checkpoint_dir."
                )

    @property
    def files(self) -> list[Path]:
        """List the files that show this run to be alive. It removes them when it ends."""
        return [folder / self.name for folder in self.folders]

    def _mark(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        run = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        write_bytes(folder / self.name, json_bytes({**run, "folder": str(folder.resolve())}))

    def _others(self) -> dict[Path, dict[str, Any]]:
        paths = (path for folder in self.folders for path in folder.glob(f"{PREFIX}*") if path.name != self.name)
        return {path: read_json(path) or {} for path in paths}


def _lives(path: Path, run: dict[str, Any]) -> bool:
    """On this machine, and in this very folder: the file may have been copied along with it."""
    with suppress(psutil.Error, OSError, KeyError):
        if run["host"] == socket.gethostname() and path.parent.samefile(run["folder"]):
            process = psutil.Process(run["pid"])
            return (
                process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - run["started"]) < CLOCK_DRIFT
            )
    return False


# --- was engine/saving/output_dir.py
# The output folder: whose run it holds, and whether this one may go on in it. Only rank 0 looks.

PATH_OPTIONS = (
    "train_file", "validation_file", "test_file", "unlabelled_file", "dataset_name", "label_names",
    "model_name_or_path", "teacher",
)  # fmt: skip


class HeldOut(NamedTuple):
    """What a run has held out of its training data."""

    writers: Mapping[str, Callable[[Path], None]] = {}  # by split
    split_seed: int | None = None  # None under the rule from before there was one


class OutputDir:
    record: RunRecord  # from `acquire` on

    def __init__(
        self, config: TrainConfig, held_out: HeldOut | None = None, *, private: bool = True, restartable: bool = False
    ) -> None:
        """If the data is `private`, only their owner can read the files that quote it or name its files.

        A `restartable` job keeps the checkpoints of each version of its data, and cannot be told to overwrite.
        """
        self.config, self.restartable = config, restartable
        self.private_files = [OPTIONS, REPORT, *SPLIT_FILES.values()] if private else []
        self.splits = {SPLIT_FILES[split]: write for split, write in (held_out or HeldOut()).writers.items()}
        self.root = Path(config.output_dir)
        self.checkpoints = Path(config.checkpoint_dir or self.root / "checkpoints")
        self.model = self.root / "model"
        self.presence = RunLock([self.root, self.checkpoints])

    def check_resumable(self, identity: RunFingerprint) -> RunFingerprint:
        """Refuse unless the folder is free or holds this same run. Returns the identity to go on under."""
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            self.presence.refuse_if_busy()
            return self._admitted(identity, RunRecord(self.root))

    def runs_to_resume(self) -> list[RunFingerprint]:
        """Those that this one might go on with, if it turns out to be the same."""
        if self.config.overwrite_output_dir:
            return []
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            runs = self._earlier_runs(RunRecord(self.root))
            if not (self.restartable and self.config.checkpoint_dir):
                return [run for _, run in runs]
            here = [run for place, run in runs if place == self.root]
            return here + runs_of_job(self.checkpoints, str(self.config.model_name_or_path))

    def finished_metrics(self) -> dict[str, Any] | None:
        """Only where the model is still the one that earned them."""
        record, metrics = RunRecord(self.root), read_json(self.root / METRICS)
        if self.config.overwrite_output_dir or not (record.identity and metrics and METRICS in record.files):
            return None
        model = [name for name in record.files if name.startswith("model/") and name != CARD]
        if lost := list(filter(record.is_lost, model)):
            log.warning(f"This run had finished, but {self.root / lost[0]} is gone. It is made again.")
            return None
        return None if record.untracked({METRICS, *files_in_model(self.root), *model} - {CARD}) else metrics

    def check_writable(self) -> None:
        self._refuse_strangers(RunRecord(self.root))
        for folder, option in ((self.root, "output_dir"), (self.checkpoints, "checkpoint_dir")):
            with refusing_unwritable(f"to {folder}", f"Pass another --{option}"):
                nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
                tempfile.NamedTemporaryFile(dir=nearest).close()

    def check_overwritable(self) -> None:
        """Make every refusal that --overwrite_output_dir can meet here, before a run elsewhere deletes anything."""
        self.check_resumable({})  # what is overwritten is not compared
        self.check_writable()

    def acquire(self, identity: RunFingerprint) -> None:
        """Call this once the model has loaded, so that a run that cannot start has deleted nothing."""
        with writing_to(self.root):
            self.presence.announce()
            self.record = record = RunRecord(self.root)
            self._admitted(identity, record)  # again, since another run may have come and gone by now
            self._refuse_strangers(record)
            self.presence.take_over()
            record.remove_drafts()
            record.delete([METRICS])
            if self.config.overwrite_output_dir:
                record.delete([MODEL_CONFIG])
                record.delete(record.files)
                for checkpoint in list_checkpoints(self.checkpoints):
                    checkpoint.delete()
            elif not self._resumes(record):
                record.delete(SPLIT_FILES.values())  # of a run that failed before it saved
            record.begin(identity)
            record.write({OPTIONS: self._options_yaml(identity)}, self.private_files)
            self._write_splits()

    def publish(self, folder: Path) -> None:
        """Copy a saved model to model/."""
        files = {f"model/{path.relative_to(folder).as_posix()}": path for path in folder.rglob("*") if path.is_file()}
        self._write(dict(sorted(files.items(), key=lambda file: file[0] == MODEL_CONFIG)))

    def finish(self, metrics: dict[str, Any], report: str) -> None:
        self._write({REPORT: report.encode(errors="replace"), METRICS: json_bytes(metrics)})

    def _write(self, files: Mapping[str, Path | bytes]) -> None:
        with writing_to(self.root):
            self.presence.check()
            self.record.write(files, self.private_files)

    def _write_splits(self) -> None:
        for name, write in self.splits.items():
            if self.record.untracked([name]):  # only a run that resumes gets here
                log.warning(
                    f"{self.root / name} is not as this run wrote it. It is left alone, and is not read: "
                    "correct labels in the training data."
                )
                continue
            with scratch_folder() as scratch:
                write(draft := scratch / "split.jsonl")
                self.record.write({name: draft}, self.private_files)

    def _resumes(self, record: RunRecord) -> bool:
        return not self.config.overwrite_output_dir and bool(self._earlier_runs(record))

    def _admitted(self, identity: RunFingerprint, record: RunRecord) -> RunFingerprint:
        if self.config.overwrite_output_dir:
            self.refuse_deleting_inputs(record.present(), "--overwrite_output_dir")
            return identity
        if not self._resumes(record):
            self.refuse_deleting_inputs(set(record.present()) & set(SPLIT_FILES.values()), "A new run here")
        for place, earlier in self._earlier_runs(record):
            identity = resumed_identity(earlier, identity)
            if found := differences(earlier, identity):
                raise self._refusal(f"{place} holds another run: {'; '.join(found)}")
        return identity

    def _earlier_runs(self, record: RunRecord) -> list[tuple[Path, RunFingerprint]]:
        runs = [(self.checkpoints, run) for run in identities_in(self.checkpoints)]
        # A run that failed before it saved anything has nothing to lose, and does not count.
        has_saved = bool(set(record.present()) - {OPTIONS, *SPLIT_FILES.values()})
        if record.identity and (has_saved or self.presence.may_run_elsewhere(self.root)):
            return [(self.root, record.identity), *runs]
        if has_saved and not runs:
            raise self._refusal(f"{self.root / RECORD} is damaged, so the run beside it may be any")
        return runs

    def _refuse_strangers(self, record: RunRecord) -> None:
        names = [RECORD, OPTIONS, METRICS, REPORT, *record.files, *files_in_model(self.root), *self.splits]
        if self._resumes(record):  # it can do without them
            names = [name for name in names if name not in SPLIT_FILES.values()]
        folders = [name for name in ("model", *["splits"] * bool(self.splits)) if not (self.root / name).is_dir()]
        if untracked := [self.root / name for name in record.untracked([*names, *folders])]:
            raise InputError(
                f"By {self.root / RECORD}, these files are not from a run of ner_trainer, or have changed since: "
                f"{', '.join(map(str, untracked))}. No option replaces them. Move them, or pass another --output_dir."
            )
        if not (record.exists or self.config.overwrite_output_dir) and (others := list(self.model.glob("[!.]*"))):
            raise InputError(
                f"{others[0]} is not from a run of ner_trainer. "
                "Pass another --output_dir, or --overwrite_output_dir to save the model beside it."
            )

    def refuse_deleting_inputs(self, files: Iterable[str], cause: str) -> None:
        """Refuse if an option names one of these files of the folder, which `cause` would delete or replace."""
        doomed = {path.resolve() for name in files for path in (self.root / name, (self.root / name).parent)}
        doomed.discard(self.root.resolve())
        for name in PATH_OPTIONS:
            if doomed and (value := getattr(self.config, name)):
                path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for an unknown user)
                matches = glob.glob(path, recursive=True) if name.endswith("_file") else []  # noqa: PTH207
                # A wide pattern also matches the rest of a run, which is passed over.
                named = [path, *(match for match in matches if match.endswith(".jsonl"))]
                if any(Path(found).resolve() in doomed for found in named):
                    raise InputError(f"{cause} would delete --{name} {value}. Pass another --output_dir.")

    def _options_yaml(self, identity: RunFingerprint) -> bytes:
        # With this run's checkpoint_dir, a repeat would resume it; and it belongs in another MLflow run.
        options: dict[str, Any] = asdict(self.config) | dict.fromkeys(
            [*BATCH_FACTORS, "checkpoint_dir", "mlflow_run_id"]
        )
        # Nor may a repeat delete a run, or replace a published model, unasked.
        options |= {"batch_size": identity["batch_size"], "overwrite_output_dir": False, "push_to_hub": False}
        for name in PATH_OPTIONS:
            with suppress(OSError):  # a list of labels may be too long for a file's name
                if options[name] and (name.endswith("_file") or Path(options[name]).exists()):
                    options[name] = str(Path(options[name]).absolute())
        header = "# Repeat this run with: ner-trainer train --config config.yaml --output_dir ANOTHER_FOLDER\n"
        return (header + yaml.safe_dump(options, sort_keys=False, allow_unicode=True)).encode()

    def _refusal(self, cause: str) -> InputError:
        folders = "--output_dir and --checkpoint_dir" if self.config.checkpoint_dir else "--output_dir"
        if self.restartable:
            return InputError(f"{cause}. Write the job again with another {folders}, or without them.")
        return InputError(f"{cause}. Pass another {folders}, or --overwrite_output_dir to delete it and start again.")
