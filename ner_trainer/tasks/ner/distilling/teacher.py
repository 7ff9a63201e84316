"""What is known of a teacher without its weights: its types, its splitting rule and its identity."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from ner_trainer.config import TrainConfig, parse_label_map
from ner_trainer.console import log
from ner_trainer.data.labels.mapping import suggest_label_map
from ner_trainer.data.text.overlaps import Overlap
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.errors import InputError
from ner_trainer.storage import MODEL_FILE, file_sha256
from ner_trainer.tasks.ner.onnx_runtime import GRAPH_FILE
from ner_trainer.tasks.ner.predictor import Predictor, codec_of
from ner_trainer.tasks.settings import is_exported, read_config, saved_settings


class Teacher:
    def __init__(self, config: TrainConfig) -> None:
        self.name, self.precision = str(config.teacher), config.mixed_precision
        try:
            model_config = read_config(self.name)
            self.own_types = sorted(codec_of(self.name, model_config).types)
        except InputError as error:
            raise InputError(f"--teacher cannot be used. {error}") from None
        settings = saved_settings(model_config)
        # What its own training has applied would, a second time, swap types back.
        new_types = dict(parse_label_map(config.label_map).items() - settings.get("label_map", {}).items())
        self.types = [new_types.get(name, name) for name in self.own_types]  # O for one that is dropped
        self.overlaps: list[Overlap] = settings.get("overlaps", [])
        self.splitting = SplittingRule(**settings.get("splitting", {}))
        self.context: int = settings.get("context", 0)
        self.model_hash = _hash_of(self.name, getattr(model_config, "_commit_hash", None))
        self.content_hash = hashlib.sha256(json.dumps([self.model_hash, self.types]).encode()).hexdigest()

    @property
    def short_name(self) -> str:
        """A local path is nobody else's business."""
        return Path(self.name).resolve().name if Path(self.name).is_dir() else self.name

    def load(self, device: str) -> Predictor:
        if is_exported(self.name):  # it runs on the CPU, in its own precision
            return Predictor(self.name)
        return Predictor(self.name, device, mixed_precision=self.precision)

    def check_types(self, gold: Collection[str]) -> None:
        """Where the two disagree on what is an entity, the teacher has far more sentences."""
        taught = set(self.types) - {"O"}
        if renamed := [f"{old} as {new}" for old, new in zip(self.own_types, self.types, strict=True) if old != new]:
            log.info(f"By --label_map, the teacher's types are read anew: {', '.join(renamed)}.")
        if not taught:
            raise InputError(f"--label_map drops every type of the teacher: {', '.join(self.own_types)}. Keep one.")
        if lacking := sorted(set(gold) - taught):
            raise InputError(
                f"The training data has {', '.join(lacking)}, which the teacher does not find, and would teach to be "
                f"no entities. It finds {', '.join(sorted(taught))}. Train the teacher on this data first. "
                + suggest_label_map(lacking, taught)
            )
        if gold and (extra := sorted(taught - set(gold))):
            log.warning(
                f"The teacher finds {', '.join(extra)}, which the training data lacks, and the student will too. "
                f"To leave a type out, pass --label_map {extra[0]}=O."
            )


def _hash_of(name: str, revision: str | None) -> str:
    """A folder is known by its content, since a mount's path changes between attempts."""
    if not Path(name).is_dir():
        return f"{name}@{revision}"
    files = (
        path for path in sorted(Path(name).iterdir()) if MODEL_FILE.fullmatch(path.name) or GRAPH_FILE in path.name
    )
    return hashlib.sha256(b"".join(map(file_sha256, files))).hexdigest()
