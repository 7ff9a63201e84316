"""What makes a run the same run: its training options, and hashes of its data and its starting model."""

import hashlib
from pathlib import Path
from typing import Any

from ner_trainer.config import TrainConfig, global_batch_size, options_in
from ner_trainer.engine.defaults import DERIVED, with_defaults
from ner_trainer.engine.task import Task
from ner_trainer.storage import MODEL_FILE, file_sha256

Identity = dict[str, Any]

BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
SAMPLED_BYTES = 2**20


def identify(config: TrainConfig, task: Task, world_size: int, split_seed: int | None = None) -> Identity:
    """`split_seed` is given only where it has decided something."""
    return {
        **options_in(with_defaults(config, task, world_size), "training"),
        "derived": [name for name in DERIVED if getattr(config, name) is None],
        "batch_size": global_batch_size(config, world_size),
        "max_length": task.max_length,
        **identify_model(str(config.model_name_or_path)),
        "data": {split: examples.content_hash for split, examples in task.splits.items()}
        | dict(getattr(task, "other_inputs", {})),
        **({} if split_seed is None else {"split_seed": split_seed}),
    }


def identify_model(name: str) -> Identity:
    """A folder is known by its content, since a mount's path changes between attempts."""
    folder = Path(name)
    if not folder.is_dir():
        return {"model_name_or_path": name}
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.iterdir(), *folder.glob("[0-9]_*/*"))}
    files = [paths[name] for name in sorted(paths) if MODEL_FILE.fullmatch(name) and paths[name].is_file()]
    digest = hashlib.sha256(b"".join(map(file_sha256, files)))
    return {"model_name_or_path": _sampled_hash(folder), "model_sha256": digest.hexdigest()}


def _sampled_hash(folder: Path) -> str:
    """Of the end of each file. It is all that the first release recorded."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name in ("config.json", "tokenizer.json") or path.suffix in (".safetensors", ".bin"):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
    return f"a folder with hash {digest.hexdigest()[:16]}"


def resumed_identity(earlier: Identity, now: Identity) -> Identity:
    """What was settled at the first start stays: another number of processes, or a later release, would change it."""
    kept = [name for name in now["derived"] if name in earlier.get("derived", ()) or earlier.get(name) is None]
    if any(now[name] for name in BATCH_FACTORS) and all(now[name] == earlier.get(name) for name in BATCH_FACTORS):
        kept.append("batch_size")
    return now | {name: earlier.get(name) for name in kept}


def differences(earlier: Identity, now: Identity) -> list[str]:
    if "folds" in earlier:
        return ["it is a cross-validation"]
    data = earlier.get("data", {})
    changed = [name for name in {**data, **now["data"]} if data.get(name) != now["data"].get(name)]
    found = ["its teacher differs" if name == "teacher" else f"its {name} data differs" for name in changed]
    seeds = earlier.get("split_seed"), now.get("split_seed")
    if found and None not in seeds and seeds[0] != seeds[1]:
        found = [f"its --split_seed is {seeds[0]}, not {seeds[1]}"]
    # A run from before an option existed ran as its default does.
    earlier = options_in(TrainConfig(), "training") | earlier
    for name, value in earlier.items():
        if name in ("data", "derived", "model_sha256", "split_seed", *BATCH_FACTORS):
            continue
        if name not in now:
            found.append(f"it has --{name}, which this ner_trainer lacks")
        elif value != now[name]:
            found.append(f"its --{name} is {value}, not {now[name]}")
    same_name = earlier["model_name_or_path"] == now["model_name_or_path"]
    if same_name and earlier.get("model_sha256") not in (None, now.get("model_sha256")):
        found.append("its --model_name_or_path held other files")
    return found
