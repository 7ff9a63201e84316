"""The README.md that is saved with a model: what it is, its data, its settings, its scores and how to load it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ner_trainer import __version__
from ner_trainer.config import TrainConfig, options_in
from ner_trainer.console import format_score
from ner_trainer.engine.task import Scores, Task, as_code, examples_of, options_used


def model_card(task: Task, config: TrainConfig, batch_size: int, scores: dict[str, Scores]) -> str:
    (purpose, usage, metadata), splits = task.card, {split: examples_of(task, split) for split in task.splits}
    base = str(config.model_name_or_path)
    if Path(base).is_dir():
        base = Path(base).resolve().name  # a local path is nobody else's business
    else:
        metadata = {**metadata, "base_model": base}
    parts = [
        f"---\n{yaml.safe_dump({**metadata, 'tags': ['ner_trainer']})}---",
        f"# {as_code(base)}, fine-tuned",
        f"Trained with ner_trainer {__version__} to {purpose}.",
    ]
    if usage:
        parts.append(f"## Use\n\n{usage.strip()}")
    if scores:
        names = [name for name, value in next(iter(scores.values())).items() if not isinstance(value, dict | list)]
        rows = ([split, *(format_score(found.get(name)) for name in names)] for split, found in scores.items())
        parts.append("## Scores\n\n" + _table(["Data", *names], rows))
    # The card travels with the model, and a file's name may say whom its text is about.
    data = ([split, len(found.sizes), found.content_hash] for split, found in splits.items())
    parts.append("## Data\n\n" + _table(["Split", "Examples", "SHA-256 of the content"], data))
    options = options_in(config, "training") | {"model_name_or_path": base, "batch_size": batch_size}
    used = options_used(task, config, options | {"max_length": task.max_length})
    settings = ([name, as_code(value)] for name, value in used.items())
    parts.append("## Settings\n\n" + _table(["Option", "Value"], settings))
    return "\n\n".join(parts) + "\n"


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)
