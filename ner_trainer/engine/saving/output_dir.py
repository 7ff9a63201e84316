"""The output folder: whose run it holds, and whether this one may go on in it. Only rank 0 looks."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.engine.distributed.launch import JOB_KIND
from ner_trainer.engine.saving.checkpoint import list_checkpoints
from ner_trainer.engine.saving.identity import BATCH_FACTORS, Identity, differences, resumed_identity
from ner_trainer.engine.saving.presence import Presence
from ner_trainer.engine.saving.record import (
    CARD,
    METRICS,
    MODEL_CONFIG,
    OPTIONS,
    RECORD,
    REPORT,
    RunRecord,
    model_files,
)
from ner_trainer.errors import InputError
from ner_trainer.storage import json_bytes, read_json, refusing_unwritable, writing_to

PATH_OPTIONS = ("train_file", "validation_file", "test_file", "dataset_name", "label_names", "model_name_or_path")


class OutputDir:
    record: RunRecord  # from `claim` on

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.root = Path(config.output_dir)
        self.checkpoints = Path(config.checkpoint_dir or self.root / "checkpoints")
        self.model = self.root / "model"
        self.presence = Presence([self.root, self.checkpoints])

    def admit(self, identity: Identity) -> Identity:
        """Refuse unless the folder is free or holds this same run. Returns the identity to go on under."""
        with refusing_unwritable(f"to {self.root}", "Pass another --output_dir"):
            self.presence.refuse_if_busy()
            return self._admitted(identity, RunRecord(self.root))

    def finished_metrics(self) -> dict[str, Any] | None:
        """Only where the model is still the one that earned them."""
        record, metrics = RunRecord(self.root), read_json(self.root / METRICS)
        if self.config.overwrite_output_dir or not (record.identity and metrics and METRICS in record.files):
            return None
        model = [name for name in record.files if name.startswith("model/") and name != CARD]
        if lost := list(filter(record.is_lost, model)):
            log.warning(f"This run had finished, but {self.root / lost[0]} is gone. It is made again.")
            return None
        return None if record.strangers({METRICS, *model_files(self.root), *model} - {CARD}) else metrics

    def check_writable(self) -> None:
        self._refuse_strangers(RunRecord(self.root))
        for folder, option in ((self.root, "output_dir"), (self.checkpoints, "checkpoint_dir")):
            with refusing_unwritable(f"to {folder}", f"Pass another --{option}"):
                nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
                tempfile.NamedTemporaryFile(dir=nearest).close()

    def claim(self, identity: Identity) -> None:
        """Call this once the model has loaded, so that a run that cannot start has deleted nothing."""
        with writing_to(self.root):
            self.presence.announce()
            self.record = record = RunRecord(self.root)
            self._admitted(identity, record)  # again, since another run may have come and gone by now
            self._refuse_strangers(record)
            self.presence.take_over()
            record.delete([METRICS])
            if self.config.overwrite_output_dir:
                record.delete([MODEL_CONFIG])
                record.delete(record.files)
                for checkpoint in list_checkpoints(self.checkpoints):
                    checkpoint.delete()
            record.begin(identity)
            record.write({OPTIONS: self._options_yaml(identity)})

    def publish(self, folder: Path) -> None:
        """Copy a saved model to model/."""
        files = {f"model/{path.relative_to(folder).as_posix()}": path for path in folder.rglob("*") if path.is_file()}
        self._write(dict(sorted(files.items(), key=lambda file: file[0] == MODEL_CONFIG)))

    def finish(self, metrics: dict[str, Any], report: str) -> None:
        self._write({REPORT: report.encode(errors="replace"), METRICS: json_bytes(metrics)})

    def _write(self, files: Mapping[str, Path | bytes]) -> None:
        with writing_to(self.root):
            self.presence.check()
            self.record.write(files)

    def _admitted(self, identity: Identity, record: RunRecord) -> Identity:
        if self.config.overwrite_output_dir:
            self._refuse_deleting_inputs(record)
            return identity
        for place, earlier in self._earlier_runs(record):
            identity = resumed_identity(earlier, identity)
            if found := differences(earlier, identity):
                raise self._refusal(f"{place} holds another run: {'; '.join(found)}")
        return identity

    def _earlier_runs(self, record: RunRecord) -> list[tuple[Path, Identity]]:
        # Checkpoints name their run too: they may sit on a mount that outlives the output folder.
        states = (checkpoint.state() for checkpoint in list_checkpoints(self.checkpoints))
        runs = [(self.checkpoints, state["identity"]) for state in states if state and "identity" in state]
        # A run that failed before it saved anything has nothing to lose, and does not count.
        has_saved = bool(set(record.present()) - {OPTIONS})
        if record.identity and (has_saved or self.presence.may_run_elsewhere(self.root)):
            return [(self.root, record.identity), *runs]
        if has_saved and not runs:
            raise self._refusal(f"{self.root / RECORD} is damaged, so the run beside it may be any")
        return runs

    def _refuse_strangers(self, record: RunRecord) -> None:
        names = [RECORD, OPTIONS, METRICS, REPORT, *record.files, *model_files(self.root)]
        if strangers := record.strangers([*names, *["model"] * (not self.model.is_dir())]):
            raise InputError(
                f"By {self.root / RECORD}, these files are not from a run of ner_trainer, or have changed since: "
                f"{', '.join(map(str, strangers))}. No option replaces them. Move them, or pass another --output_dir."
            )
        if not (record.is_ours or self.config.overwrite_output_dir) and (others := list(self.model.glob("[!.]*"))):
            raise InputError(
                f"{others[0]} is not from a run of ner_trainer. "
                "Pass another --output_dir, or --overwrite_output_dir to save the model beside it."
            )

    def _refuse_deleting_inputs(self, record: RunRecord) -> None:
        doomed = {path.resolve() for name in record.present() for path in (self.root / name, (self.root / name).parent)}
        for name in PATH_OPTIONS:
            if (value := getattr(self.config, name)) and Path(value).resolve() in doomed - {self.root.resolve()}:
                raise InputError(f"--overwrite_output_dir would delete --{name} {value}. Pass another --output_dir.")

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
