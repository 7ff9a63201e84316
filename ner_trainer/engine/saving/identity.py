"""What makes a run the same run: its training options, and hashes of its data and its starting model."""

import hashlib
from pathlib import Path
from typing import Any

from ner_trainer.config import TrainConfig, global_batch_size, options_in
from ner_trainer.engine.defaults import DERIVED, with_defaults
from ner_trainer.engine.task import Task

Identity = dict[str, Any]

BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
SAMPLED_BYTES = 2**20


def identify(config: TrainConfig, task: Task, world_size: int) -> Identity:
    return {
        **options_in(with_defaults(config, task, world_size), "training"),
        "derived": [name for name in DERIVED if getattr(config, name) is None],
        "batch_size": global_batch_size(config, world_size),
        "max_length": task.max_length,
        "model_name_or_path": _identify_model(str(config.model_name_or_path)),
        "data": {split: examples.content_hash for split, examples in task.splits.items()},
    }


def _identify_model(name: str) -> str:
    """A folder is known by its content, since a mount's path changes between attempts."""
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(Path(name).iterdir()):
        if path.name in ("config.json", "tokenizer.json") or path.suffix in (".safetensors", ".bin"):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
    return f"a folder with hash {digest.hexdigest()[:16]}"


def resumed_identity(earlier: Identity, now: Identity) -> Identity:
    """What was settled at the first start stays: another number of processes, or a later release, would change it."""
    kept = [name for name in now["derived"] if name in earlier.get("derived", ())]
    if any(now[name] for name in BATCH_FACTORS) and all(now[name] == earlier[name] for name in BATCH_FACTORS):
        kept.append("batch_size")
    return now | {name: earlier[name] for name in kept}


def differences(earlier: Identity, now: Identity) -> list[str]:
    """An option that the earlier release did not have cannot differ."""
    data = earlier.get("data", {})
    found = [
        f"its {split} data differs" for split in {**data, **now["data"]} if data.get(split) != now["data"].get(split)
    ]
    for name in now:
        if name not in ("data", "derived", *BATCH_FACTORS) and earlier.get(name, now[name]) != now[name]:
            found.append(f"its --{name} is {earlier[name]}, not {now[name]}")
    return found
