"""The output folder: whose run it holds, and whether this one may go on in it. Only rank 0 looks."""

import glob
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.engine.distributed.launch import JOB_KIND
from ner_trainer.engine.saving.checkpoint import identities_in, list_checkpoints
from ner_trainer.engine.saving.identity import BATCH_FACTORS, Identity, differences, resumed_identity
from ner_trainer.engine.saving.job_checkpoints import runs_of_job
from ner_trainer.engine.saving.presence import Presence
from ner_trainer.engine.saving.record import (
    CARD,
    METRICS,
    MODEL_CONFIG,
    OPTIONS,
    RECORD,
    REPORT,
    SPLIT_FILES,
    RunRecord,
    model_files,
)
from ner_trainer.errors import InputError
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import json_bytes, read_json, refusing_unwritable, writing_to

PATH_OPTIONS = (
    "train_file", "validation_file", "test_file", "unlabelled_file", "dataset_name", "label_names",
    "model_name_or_path", "teacher",
)  # fmt: skip


class HeldOut(NamedTuple):
    """What a run has held out of its training data."""

    writers: Mapping[str, Callable[[Path], None]] = {}  # by split
    split_seed: int | None = None  # None under the rule from before there was one


class OutputDir:
    record: RunRecord  # from `claim` on

    def __init__(self, config: TrainConfig, held_out: HeldOut | None = None, *, private: bool = True) -> None:
        """If the data is `private`, only their owner can read the files that quote it or name its files."""
        self.config = config
        self.private_files = [OPTIONS, REPORT, *SPLIT_FILES.values()] if private else []
        self.splits = {SPLIT_FILES[split]: write for split, write in (held_out or HeldOut()).writers.items()}
        self.root = Path(config.output_dir)
        self.checkpoints = Path(config.checkpoint_dir or self.root / "checkpoints")
        self.model = self.root / "model"
        self.presence = Presence([self.root, self.checkpoints])

    def admit(self, identity: Identity) -> Identity:
        """Refuse unless the folder is free or holds this same run. Returns the identity to go on under."""
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            self.presence.refuse_if_busy()
            return self._admitted(identity, RunRecord(self.root))

    def runs_to_resume(self) -> list[Identity]:
        """Those that this one might go on with, if it turns out to be the same."""
        if self.config.overwrite_output_dir:
            return []
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            runs = self._earlier_runs(RunRecord(self.root))
            if not (os.environ.get(JOB_KIND) and self.config.checkpoint_dir):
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
        return None if record.untracked({METRICS, *model_files(self.root), *model} - {CARD}) else metrics

    def check_writable(self) -> None:
        self._refuse_strangers(RunRecord(self.root))
        for folder, option in ((self.root, "output_dir"), (self.checkpoints, "checkpoint_dir")):
            with refusing_unwritable(f"to {folder}", f"Pass another --{option}"):
                nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
                tempfile.NamedTemporaryFile(dir=nearest).close()

    def check_overwritable(self) -> None:
        """Make every refusal that --overwrite_output_dir can meet here, before a run elsewhere deletes anything."""
        self.admit({})  # what is overwritten is not compared
        self.check_writable()

    def claim(self, identity: Identity) -> None:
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

    def _admitted(self, identity: Identity, record: RunRecord) -> Identity:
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

    def _earlier_runs(self, record: RunRecord) -> list[tuple[Path, Identity]]:
        runs = [(self.checkpoints, run) for run in identities_in(self.checkpoints)]
        # A run that failed before it saved anything has nothing to lose, and does not count.
        has_saved = bool(set(record.present()) - {OPTIONS, *SPLIT_FILES.values()})
        if record.identity and (has_saved or self.presence.may_run_elsewhere(self.root)):
            return [(self.root, record.identity), *runs]
        if has_saved and not runs:
            raise self._refusal(f"{self.root / RECORD} is damaged, so the run beside it may be any")
        return runs

    def _refuse_strangers(self, record: RunRecord) -> None:
        names = [RECORD, OPTIONS, METRICS, REPORT, *record.files, *model_files(self.root), *self.splits]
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

    def _options_yaml(self, identity: Identity) -> bytes:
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
        if os.environ.get(JOB_KIND):  # a job may be restarted, so it cannot overwrite
            return InputError(f"{cause}. Write the job again with another {folders}, or without them.")
        return InputError(f"{cause}. Pass another {folders}, or --overwrite_output_dir to delete it and start again.")
