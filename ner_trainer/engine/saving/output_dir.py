"""The output folder: whose run it holds, and whether this one may go on in it. Only rank 0 looks."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.config import TrainConfig
from ner_trainer.engine.saving.checkpoint import FORMAT_VERSION, list_checkpoints
from ner_trainer.engine.saving.identity import BATCH_FACTORS, Identity, differences, resumed_identity
from ner_trainer.errors import InputError
from ner_trainer.storage import (
    check_format_version,
    json_bytes,
    read_json,
    refusing_unwritable,
    replace_files,
    writing_to,
)

PATH_OPTIONS = ("train_file", "validation_file", "test_file", "dataset_name", "label_names", "model_name_or_path")


class OutputDir:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.root = Path(config.output_dir)
        self.checkpoints = Path(config.checkpoint_dir or self.root / "checkpoints")
        self.model = self.root / "model"
        self.metrics, self.options, self.record, self.report = (
            self.root / name for name in ("metrics.json", "config.yaml", "run.json", "report.html")
        )

    def admit(self, identity: Identity) -> Identity:
        """Refuse unless the folder is free or holds this same run. Returns the identity to go on under."""
        if self.config.overwrite_output_dir:
            self._refuse_deleting_inputs()
            return identity
        for place, earlier in self._earlier_runs():
            identity = resumed_identity(earlier, identity)
            if found := differences(earlier, identity):
                raise self._refusal(f"{place} holds another run: {'; '.join(found)}")
        strangers = list(filter(_has_content, (self.model, self.metrics, self.options, self.record, self.report)))
        # A record that is there but unreadable is ours, torn by a kill.
        record = read_json(self.record)
        if strangers and not (self.record.exists() if record is None else "identity" in record):
            raise self._refusal(f"{strangers[0]} exists and is not from a run of ner_trainer")
        return identity

    def finished_metrics(self) -> dict[str, Any] | None:
        """metrics.json is written last, so it marks a finished run."""
        whole = not self.config.overwrite_output_dir and (self.model / "config.json").exists()
        return read_json(self.metrics) if whole else None

    def check_writable(self) -> None:
        for folder, option in ((self.root, "output_dir"), (self.checkpoints, "checkpoint_dir")):
            with refusing_unwritable(f"to {folder}", f"Pass another --{option}"):
                nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
                tempfile.NamedTemporaryFile(dir=nearest).close()

    def claim(self, identity: Identity) -> None:
        """Call this once the model has loaded, so that a run that cannot start has deleted nothing."""
        self.metrics.unlink(missing_ok=True)
        if self.config.overwrite_output_dir:
            for checkpoint in list_checkpoints(self.checkpoints):
                checkpoint.delete()
            shutil.rmtree(self.model, ignore_errors=True)
            self.report.unlink(missing_ok=True)
        record = json_bytes({"format_version": FORMAT_VERSION, "identity": identity})
        with writing_to(self.root):
            replace_files(self.root, {self.record.name: record, self.options.name: self._options_yaml(identity)})

    def finish(self, metrics: dict[str, Any], report: str) -> None:
        with writing_to(self.root):
            replace_files(self.root, {self.report.name: report.encode(), self.metrics.name: json_bytes(metrics)})

    def _earlier_runs(self) -> list[tuple[Path, Identity]]:
        """A run that failed before it saved anything has nothing to lose, and does not count."""
        runs = []
        if (record := read_json(self.record)) and (_has_content(self.model) or self.metrics.exists()):
            check_format_version(record, self.record, FORMAT_VERSION)
            runs.append((self.root, record.get("identity", {})))
        # Checkpoints name their run too: they may sit on a mount that outlives the output folder.
        states = (checkpoint.state() for checkpoint in list_checkpoints(self.checkpoints))
        whole = [state for state in states if state and "identity" in state]
        return runs + [(self.checkpoints, state["identity"]) for state in whole[:1]]

    def _options_yaml(self, identity: Identity) -> bytes:
        # With this run's checkpoint_dir, a repeat would resume it.
        options: dict[str, Any] = asdict(self.config) | dict.fromkeys([*BATCH_FACTORS, "checkpoint_dir"])
        options |= {"batch_size": identity["batch_size"], "overwrite_output_dir": False}
        for name in PATH_OPTIONS:
            with suppress(OSError):  # a list of labels may be too long for a file's name
                if options[name] and (name.endswith("_file") or Path(options[name]).exists()):
                    options[name] = str(Path(options[name]).absolute())
        header = "# Repeat this run with: ner-trainer train --config config.yaml --output_dir ANOTHER_FOLDER\n"
        return (header + yaml.safe_dump(options, sort_keys=False, allow_unicode=True)).encode()

    def _refuse_deleting_inputs(self) -> None:
        for name in PATH_OPTIONS:
            if (value := getattr(self.config, name)) and Path(value).resolve().is_relative_to(self.model.resolve()):
                raise InputError(f"--overwrite_output_dir would delete --{name} {value}. Pass another --output_dir.")

    def _refusal(self, cause: str) -> InputError:
        folders = "--output_dir and --checkpoint_dir" if self.config.checkpoint_dir else "--output_dir"
        return InputError(f"{cause}. Pass another {folders}, or --overwrite_output_dir to delete it and start again.")


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
