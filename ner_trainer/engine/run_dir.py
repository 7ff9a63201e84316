"""The output folder: which run it holds, which files that run wrote, and whether another is using it.

Only rank 0 looks at it. A file is replaced or deleted only if run.json says that the run wrote it.
"""

from __future__ import annotations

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

from ner_trainer.config import TrainConfig, list_paths
from ner_trainer.console import log
from ner_trainer.engine.checkpoint import (
    BATCH_FACTORS,
    RunIdentity,
    describe_differences,
    identities_of_job,
    list_checkpoints,
    resumed_identity,
    saved_identities,
)
from ner_trainer.errors import InputError, TrainingError
from ner_trainer.manifest import FINGERPRINTS_FILE, RUN_RECORD, Manifest, as_shared
from ner_trainer.migrations import has_run_signature, upgrade_run_record
from ner_trainer.storage import (
    PARTIAL,
    UNKNOWN_HASH,
    Files,
    check_format_version,
    first_bytes,
    json_bytes,
    loadable_model_files,
    read_json,
    refusing_unwritable,
    scratch_folder,
    write_bytes,
    writing_to,
)

FORMAT_VERSION = 2
RECORD_FILE = RUN_RECORD
OPTIONS_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
CARD_FILE = "model/README.md"
MODEL_CONFIG = "model/config.json"  # written last and deleted first: without it, half a model does not load
SPLIT_FILES = {split: f"splits/{split}.jsonl" for split in ("validation", "test")}  # written, and never read
RECORD_OPENINGS = [b'{"format_version":%d,"identity":' % version for version in range(1, FORMAT_VERSION + 1)]

LOCK_PREFIX = ".ner_trainer-running-"
SECONDS_TO_YIELD = 2  # for the later of two runs that start together
CLOCK_DRIFT = 2  # seconds; a process's start is worked out from the time of boot, which moves with the clock

PATH_OPTIONS = (
    "train_file", "validation_file", "test_file", "partial_file", "terms", "unlabelled_file", "dataset_name",
    "label_names", "corrections", "model_name_or_path", "teacher", "split_from",
)  # fmt: skip


class HeldOut(NamedTuple):
    """What a run has held out of its training data, and what it knows of the text that it trains on."""

    writers: Mapping[str, Callable[[Path], None]] = {}  # by split
    split_seed: int | None = None  # None under the rule from before there was one
    fingerprints: bytes | None = None  # the content of their file
    has_private_lineage: bool = False  # whether they include those of a run on private data
    seen_splits: Collection[str] = ()  # those with text that is also trained on
    # Given a split and, if it is one of those, its predictions: the entries to add to its scores.
    describe_seen: Callable[[str, Sequence[Any]], dict[str, Any]] | None = None


class OutputDir:
    """A run's output and checkpoint folders: the checks before it starts, and all that it writes but checkpoints.

    If the data is `private`, only their owner can read the files that quote it or name its files.
    A `restartable` job keeps the checkpoints of each version of its data, and cannot be told to overwrite.
    """

    record: RunRecord  # from `acquire` on

    def __init__(
        self, config: TrainConfig, held_out: HeldOut | None = None, *, private: bool = True, restartable: bool = False
    ) -> None:
        self.config, self.restartable = config, restartable
        self.held_out = held_out = held_out or HeldOut()
        self.private_files = [OPTIONS_FILE, REPORT_FILE, *SPLIT_FILES.values()] if private else []
        self.private_files += [FINGERPRINTS_FILE] if private or held_out.has_private_lineage else []
        self.splits = {SPLIT_FILES[split]: write for split, write in held_out.writers.items()}
        self.fingerprints = {FINGERPRINTS_FILE: held_out.fingerprints} if held_out.fingerprints else {}
        self.root = Path(config.output_dir)
        self.checkpoints = Path(config.checkpoint_dir or self.root / "checkpoints")
        self.model = self.root / "model"
        self.lock = RunLock([self.root, self.checkpoints])

    def check_resumable(self, identity: RunIdentity) -> RunIdentity:
        """Refuse unless the folder is free or holds this same run. Return the identity to continue with."""
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            self.lock.refuse_if_busy()
            return self._match_earlier_runs(identity, RunRecord(self.root))

    def runs_to_resume(self) -> list[RunIdentity]:
        """List the identities of the earlier runs that this one would resume, if it turns out to be the same."""
        if self.config.overwrite_output_dir:
            return []
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            runs = self._earlier_runs(RunRecord(self.root))
            if not (self.restartable and self.config.checkpoint_dir):
                return [run for _, run in runs]
            here = [run for place, run in runs if place == self.root]
            return here + identities_of_job(self.checkpoints, str(self.config.model_name_or_path))

    def finished_metrics(self) -> dict[str, Any] | None:
        """Return metrics.json if the run has finished and its model is unchanged since, and else None."""
        record, metrics = RunRecord(self.root), read_json(self.root / METRICS_FILE)
        if self.config.overwrite_output_dir or not (record.identity and metrics and METRICS_FILE in record.files):
            return None
        model = [name for name in record.files if name.startswith("model/") and name != CARD_FILE]
        if lost := list(filter(record.is_lost, model)):
            log.warning(f"This run had finished, but {self.root / lost[0]} is gone. It is made again.")
            return None
        return None if record.untracked({METRICS_FILE, *_files_in_model(self.root), *model} - {CARD_FILE}) else metrics

    def check_writable(self) -> None:
        """Refuse if a file that is not the run's is in the way, or if either folder cannot be written to."""
        self._refuse_untracked_files(RunRecord(self.root))
        for folder, option in ((self.root, "output_dir"), (self.checkpoints, "checkpoint_dir")):
            with refusing_unwritable(f"to {folder}", f"Pass another --{option}"):
                nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
                tempfile.NamedTemporaryFile(dir=nearest).close()

    def check_overwritable(self) -> None:
        """Make every refusal that --overwrite_output_dir can meet here, before a run elsewhere deletes anything."""
        self.check_resumable({})  # what is overwritten is not compared
        self.check_writable()

    def refuse_deleting_inputs(self, files: Iterable[str], cause: str) -> None:
        """Refuse if an option names one of these files of the folder, which `cause` would delete or replace."""
        deleted = {path.resolve() for name in files for path in (self.root / name, (self.root / name).parent)}
        deleted.discard(self.root.resolve())
        for name in PATH_OPTIONS:
            if not deleted or name == "split_from":  # the new fingerprints keep all that those of --split_from hold
                continue
            for value in list_paths(getattr(self.config, name)):
                path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for an unknown user)
                matches = glob.glob(path, recursive=True) if name.endswith("_file") else []  # noqa: PTH207
                # A wide pattern also matches the rest of a run, which is skipped.
                named = [path, *(match for match in matches if match.endswith(".jsonl"))]
                if any(Path(found).resolve() in deleted for found in named):
                    raise InputError(f"{cause} would delete --{name} {value}. Pass another --output_dir.")

    def acquire(self, identity: RunIdentity) -> None:
        """Lock the folders, delete what the run replaces, and write run.json and what describes the run's data.

        Call this once the model has loaded, so that a run that cannot start has deleted nothing.
        """
        with writing_to(self.root):
            self.lock.acquire()
            self.record = record = RunRecord(self.root)
            self._match_earlier_runs(identity, record)  # again, since another run may have come and gone by now
            self._refuse_untracked_files(record)
            self.lock.remove_stale_locks()
            record.remove_drafts()
            record.delete([METRICS_FILE])
            if self.config.overwrite_output_dir:
                record.delete([MODEL_CONFIG])
                record.delete(record.files)
                for checkpoint in list_checkpoints(self.checkpoints):
                    checkpoint.delete()
            elif not self._resumes(record):
                record.delete(SPLIT_FILES.values())  # of a run that failed before it saved
            record.begin(identity)
            record.write({OPTIONS_FILE: self._options_yaml(identity), **self.fingerprints}, self.private_files)
            self._write_splits()

    def publish(self, folder: Path) -> None:
        """Copy a saved model to model/."""
        files = {f"model/{path.relative_to(folder).as_posix()}": path for path in folder.rglob("*") if path.is_file()}
        self._write(dict(sorted(files.items(), key=lambda file: file[0] == MODEL_CONFIG)))

    def finish(self, metrics: dict[str, Any], report: str) -> None:
        """Write the report and then metrics.json, which marks the run as finished."""
        self._write({REPORT_FILE: report.encode(errors="replace"), METRICS_FILE: json_bytes(metrics)})

    def _write(self, files: Mapping[str, Path | bytes]) -> None:
        """Write files and record them in run.json, unless another run has taken over the folder."""
        with writing_to(self.root):
            self.lock.check_held()
            self.record.write(files, self.private_files)

    def _write_splits(self) -> None:
        """Write the held-out splits, but leave alone any that somebody has edited."""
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
        """Tell whether there is an earlier run that is not to be overwritten."""
        return not self.config.overwrite_output_dir and bool(self._earlier_runs(record))

    def _match_earlier_runs(self, identity: RunIdentity, record: RunRecord) -> RunIdentity:
        """Refuse if an earlier run differs, or an input would be deleted. Return the identity to continue with."""
        if self.config.overwrite_output_dir:
            self.refuse_deleting_inputs(record.present(), "--overwrite_output_dir")
            return identity
        if not self._resumes(record):
            self.refuse_deleting_inputs(set(record.present()) & set(SPLIT_FILES.values()), "A new run here")
        for place, earlier in self._earlier_runs(record):
            identity = resumed_identity(earlier, identity)
            if found := describe_differences(earlier, identity):
                raise self._refusal(f"{place} holds another run: {'; '.join(found)}")
        return identity

    def _earlier_runs(self, record: RunRecord) -> list[tuple[Path, RunIdentity]]:
        """List the runs that have saved something in either folder, each with that folder."""
        runs = [(self.checkpoints, run) for run in saved_identities(self.checkpoints)]
        # A run that failed before it saved anything has nothing to lose, and does not count.
        has_saved = bool(set(record.present()) - {OPTIONS_FILE, FINGERPRINTS_FILE, *SPLIT_FILES.values()})
        if record.identity and (has_saved or self.lock.may_run_elsewhere(self.root)):
            return [(self.root, record.identity), *runs]
        if has_saved and not runs:
            raise self._refusal(f"{self.root / RECORD_FILE} is damaged, so the run beside it may be any")
        return runs

    def _refuse_untracked_files(self, record: RunRecord) -> None:
        """Refuse if the run would replace or load a file that it did not write, or that has been edited."""
        names = [
            RECORD_FILE,
            OPTIONS_FILE,
            METRICS_FILE,
            REPORT_FILE,
            *record.files,
            *_files_in_model(self.root),
            *self.splits,
            *self.fingerprints,
        ]
        if self._resumes(record):  # a run that resumes leaves an edited split alone
            names = [name for name in names if name not in SPLIT_FILES.values()]
        folders = [name for name in ("model", *["splits"] * bool(self.splits)) if not (self.root / name).is_dir()]
        if untracked := [self.root / name for name in record.untracked([*names, *folders])]:
            raise InputError(
                f"By {self.root / RECORD_FILE}, these files are not from a run of ner_trainer, or have changed since: "
                f"{', '.join(map(str, untracked))}. No option replaces them. Move them, or pass another --output_dir."
            )
        if not (record.exists or self.config.overwrite_output_dir) and (others := list(self.model.glob("[!.]*"))):
            raise InputError(
                f"{others[0]} is not from a run of ner_trainer. "
                "Pass another --output_dir, or --overwrite_output_dir to save the model beside it."
            )

    def _options_yaml(self, identity: RunIdentity) -> bytes:
        """Build config.yaml: the options that repeat this run from any working directory."""
        # With this run's checkpoint_dir, a repeat would resume it; and it belongs in another MLflow run.
        options = asdict(self.config)
        options |= dict.fromkeys([*BATCH_FACTORS, "checkpoint_dir", "mlflow_run_id"])
        # Nor may a repeat delete a run, or replace a published model, unasked.
        options |= {"batch_size": identity["batch_size"], "overwrite_output_dir": False, "push_to_hub": False}
        for name in PATH_OPTIONS:
            with suppress(OSError):  # a list of labels may be too long for a file's name
                if isinstance(options[name], tuple):
                    options[name] = [str(Path(path).absolute()) for path in options[name]]
                elif options[name] and (name.endswith("_file") or Path(options[name]).exists()):
                    options[name] = str(Path(options[name]).absolute())
        header = "# Repeat this run with: ner-trainer train --config config.yaml --output_dir ANOTHER_FOLDER\n"
        return (header + yaml.safe_dump(options, sort_keys=False, allow_unicode=True)).encode()

    def _refusal(self, cause: str) -> InputError:
        """Make the error for a folder that holds another run, with advice that this kind of run can follow."""
        folders = "--output_dir and --checkpoint_dir" if self.config.checkpoint_dir else "--output_dir"
        if self.restartable:
            return InputError(f"{cause}. Write the job again with another {folders}, or without them.")
        return InputError(f"{cause}. Pass another {folders}, or --overwrite_output_dir to delete it and start again.")


class RunRecord(Manifest):
    """run.json: a run's manifest, which also has its identity."""

    def __init__(self, folder: Path) -> None:
        self.identity: RunIdentity = {}  # empty where there is no record, or a torn one
        self.model_is_unlisted = False  # whether model/ may hold files of this run that `files` lacks
        super().__init__(folder / RECORD_FILE)

    def shared_model(self) -> dict[str, Path | bytes]:
        """Return what may leave the run, by path in model/: the files that it wrote there. Others may be private."""
        names = (name for name in self.present() if name.startswith("model/"))
        return {name.removeprefix("model/"): as_shared(self.folder / name) for name in names}

    def is_lost(self, name: str) -> bool:
        """Tell whether a file is gone, empty or cut short."""
        start = first_bytes(path := self.folder / name)
        if start.startswith(b"{") and path.suffix == ".json":
            return read_json(path) is None
        return not start or (path.suffix == ".safetensors" and _is_truncated_safetensors(path))

    def begin(self, identity: RunIdentity) -> None:
        """Take a run's identity, and forget the files that are gone. The next write saves both."""
        self.identity, self.files = identity, {name: self.files[name] for name in self.present()}
        self.model_is_unlisted &= any(name.startswith("model/") for name in self.files)

    def write(self, files: Files, private: Collection[str] = ()) -> None:
        """Write files and record them. Raise if one of them is there already, and is not as the run wrote it."""
        if self.model_is_unlisted and CARD_FILE in files:  # the same run wrote the same names before
            self.files, self.model_is_unlisted = self.files | dict.fromkeys(files, UNKNOWN_HASH), False
        if edited := self.untracked(files):
            raise TrainingError(f"{self.folder / edited[0]} is not what this run wrote there. Move it, and run again.")
        super().write(files, private)

    def _load(self) -> None:
        """Read run.json in any version. If it is torn, read its draft, or else recognise the run's files."""
        saved = read_json(self.path) or {}
        torn = not saved and _is_torn_record(self.path)
        if torn:  # as by a kill where files cannot be renamed
            saved = read_json(self.folder / (RECORD_FILE + PARTIAL)) or {}
        if isinstance(saved.get("format_version"), int) and isinstance(saved.get("identity"), dict):
            check_format_version(saved, self.path, FORMAT_VERSION)
        elif torn and has_run_signature(self.folder, OPTIONS_FILE):
            saved = {}  # the run's files are then recognised, as those of version 1 are
        else:
            self.exists = torn
            return
        saved = upgrade_run_record(saved, self.folder)
        self.exists, self.identity, self.model_is_unlisted = True, saved["identity"], "model_is_unlisted" in saved
        self._load_files(saved)

    def _content(self, pending: Mapping[str, Any]) -> dict[str, Any]:
        """Return run.json's content: the version, the identity, the files, and any that are being written."""
        unlisted = {"model_is_unlisted": True} if self.model_is_unlisted else {}
        return {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "files": self.files,
            **unlisted,
            **pending,
        }

    def _owns(self, name: str) -> bool:
        """Tell whether a file is the run's. One that was cut short is, and so is one behind a link to another disk."""
        if name not in self.files:
            return name == RECORD_FILE and self.exists
        if not (self.folder / name).is_file():
            return False
        if name == OPTIONS_FILE and has_run_signature(self.folder, name):  # users edit it for --config
            return True
        return self.files[name] == UNKNOWN_HASH or self._has_hash(name, self.files[name]) or self.is_lost(name)


def _files_in_model(folder: Path) -> list[str]:
    """List the files in a run's model/ that a run would write, or that would load with its model."""
    return [f"model/{name}" for name in loadable_model_files(folder / "model")]


def _is_torn_record(path: Path) -> bool:
    """Tell whether a file that is not valid JSON begins as run.json does."""
    start = b"".join(first_bytes(path).split())
    return path.is_file() and any(opening.startswith(start[: len(opening)]) for opening in RECORD_OPENINGS)


def _is_truncated_safetensors(weights: Path) -> bool:
    """Tell whether a file begins as safetensors do, with the length of a header in JSON, and does not open."""
    try:
        with safe_open(weights, "pt"):
            return False
    except SafetensorError:
        return first_bytes(weights)[8:9] == b"{"
    except (OSError, UnicodeError, TypeError):  # it takes only paths in UTF-8
        return False


class RunLock:
    """Keeps two runs out of the same folders, with no file lock or rename, and with no wait after a kill.

    Each run keeps a hidden file in them. A run on this machine holds the folders for as long as its process lives.
    That cannot be checked for one elsewhere, so the newer run deletes its file, and it stops when it next writes.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.name = f"{LOCK_PREFIX}{time.time_ns()}-{uuid.uuid4().hex[:8]}"  # the earlier run sorts first

    def refuse_if_busy(self) -> None:
        """Refuse if another run on this machine is using one of the folders."""
        for path, run in self._read_other_locks().items():
            if _is_alive(path, run):
                raise InputError(
                    f"{path.parent} is in use by a run that is still going (process {run['pid']}). "
                    "Wait for it or stop it, or pass another --output_dir and --checkpoint_dir."
                )

    def may_run_elsewhere(self, folder: Path) -> bool:
        """Tell whether a run on another machine has a lock file in this folder."""
        hosts = {run.get("host") for path, run in self._read_other_locks().items() if path.parent == folder}
        return bool(hosts - {None, socket.gethostname()})

    def acquire(self) -> None:
        """Write this run's lock files, and refuse if another run holds the folders.

        Each run writes before it looks, so of two that start together at least one sees the other. The earlier wins.
        """
        for folder in self.folders:
            self._write_lock_file(folder)
        deadline = time.monotonic() + SECONDS_TO_YIELD
        while competing := [path.name for path, run in self._read_other_locks().items() if _is_alive(path, run)]:
            if min(competing) < self.name or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        self.refuse_if_busy()

    def remove_stale_locks(self) -> None:
        """Delete the lock files of runs that have ended, or that are on another machine."""
        for path, run in self._read_other_locks().items():
            # One that is starting will see us and leave. An unreadable file may be that of such a run.
            if run and not _is_alive(path, run):
                path.unlink(missing_ok=True)

    def check_held(self) -> None:
        """Raise if another run has removed this one's lock file. Call this before each write."""
        for folder in self.folders:
            if not any(folder.glob("*")):  # somebody has emptied it to make room
                self._write_lock_file(folder)
            elif not (folder / self.name).exists():
                raise TrainingError(
                    f"Another run has taken over {folder}, so this one stops. "
                    "Give each run its own --output_dir and --checkpoint_dir."
                )

    @property
    def files(self) -> list[Path]:
        """Return this run's lock files, for it to remove when it ends."""
        return [folder / self.name for folder in self.folders]

    def _write_lock_file(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        run = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        write_bytes(folder / self.name, json_bytes({**run, "folder": str(folder.resolve())}))

    def _read_other_locks(self) -> dict[Path, dict[str, Any]]:
        paths = (path for folder in self.folders for path in folder.glob(f"{LOCK_PREFIX}*") if path.name != self.name)
        return {path: read_json(path) or {} for path in paths}


def _is_alive(path: Path, run: dict[str, Any]) -> bool:
    """Tell whether a lock file's run is alive on this machine, and in this very folder and not one copied from it."""
    with suppress(psutil.Error, OSError, KeyError):
        if run["host"] == socket.gethostname() and path.parent.samefile(run["folder"]):
            process = psutil.Process(run["pid"])
            is_same_process = abs(process.create_time() - run["started"]) < CLOCK_DRIFT
            return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    return False
