"""A run's identity: what must be the same for a command to resume it, and how to say what is not."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ner_trainer.config import (
    DEFAULT_ENCODER,
    MULTILINGUAL_ENCODER,
    PathLike,
    TrainConfig,
    global_batch_size,
    options_in,
)
from ner_trainer.console import log
from ner_trainer.engine.checkpoint import list_checkpoints
from ner_trainer.engine.model import DERIVED_OPTIONS, with_defaults
from ner_trainer.engine.task import Task, identify_data
from ner_trainer.migrations import sampled_model_hash, with_model_hash
from ner_trainer.runtime.pretrained import pinned_commit
from ner_trainer.storage import MODEL_FILE, file_sha256

# What makes a run the same run: its training options, hashes of its data and its starting model, and under
# "commits" the commit of each model that it takes from the hub.
RunIdentity = dict[str, Any]  # saved under the key "identity"
BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def identify_run(config: TrainConfig, task: Task, world_size: int, split_seed: int | None = None) -> RunIdentity:
    """Compute a run's identity. `split_seed` is given only if it has decided what is held out."""
    names = map(str, filter(None, (config.model_name_or_path, config.teacher)))
    commits = {name: commit for name in names if (commit := pinned_commit(name))}
    return {
        **options_in(with_defaults(config, task, world_size), "training"),
        "derived": [name for name in DERIVED_OPTIONS if getattr(config, name) is None],
        "batch_size": global_batch_size(config, world_size),
        "max_length": task.max_length,
        **identify_model(str(config.model_name_or_path)),
        **({"commits": commits} if commits else {}),
        "data": identify_data(task),
        **({} if split_seed is None else {"split_seed": split_seed}),
    }


def identify_model(name: str) -> RunIdentity:
    """Return the starting model's part of an identity: its name on the hub, or the hashes of a folder's files.

    A folder is known by its content because a mount's path changes between attempts.
    """
    folder = Path(name)
    if not folder.is_dir():
        return {"model_name_or_path": name}
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.iterdir(), *folder.glob("[0-9]_*/*"))}
    files = [paths[name] for name in sorted(paths) if MODEL_FILE.fullmatch(name) and paths[name].is_file()]
    digest = hashlib.sha256(b"".join(map(file_sha256, files)))
    return {"model_name_or_path": sampled_model_hash(folder), "model_sha256": digest.hexdigest()}


def resumed_identity(earlier: RunIdentity, now: RunIdentity) -> RunIdentity:
    """Return `now` with the values that the earlier run derived at its first start.

    Another number of processes, or a later release, would derive other ones. A run that recorded no commits stays
    without, since today's may not be those that it began with.
    """
    now = {name: value for name, value in now.items() if name != "commits" or name in earlier}
    kept = [name for name in now["derived"] if name in earlier.get("derived", ()) or earlier.get(name) is None]
    if any(now[name] for name in BATCH_FACTORS) and all(now[name] == earlier.get(name) for name in BATCH_FACTORS):
        kept.append("batch_size")
    return now | {name: earlier.get(name) for name in kept}


def describe_differences(earlier: RunIdentity, now: RunIdentity) -> list[str]:
    """List the ways in which an earlier run differs from this one, each as a clause for a message."""
    if "folds" in earlier:
        return ["it is a cross-validation"]
    data = earlier.get("data", {})
    changed = [name for name in {**data, **now["data"]} if data.get(name) != now["data"].get(name)]
    options = {"teacher": "teacher", "keep_types": "--keep_types"}
    found = [f"its {options.get(name, f'{name} data')} differs" for name in changed]
    seeds = earlier.get("split_seed"), now.get("split_seed")
    if found and None not in seeds and seeds[0] != seeds[1]:
        found = [f"its --split_seed is {seeds[0]}, not {seeds[1]}"]
    for name, value in earlier.items():
        if name in ("commits", "data", "derived", "model_sha256", "split_seed", *BATCH_FACTORS):
            continue
        if name not in now:
            found.append(f"it has --{name}, which this ner_trainer lacks")
        elif value != now[name]:
            found.append(f"its --{name} is {value}, not {now[name]}")
    same_name = earlier.get("model_name_or_path") == now["model_name_or_path"]
    if same_name and with_model_hash(earlier, now)["model_sha256"] != now.get("model_sha256"):
        found.append("its --model_name_or_path held other files")
    for name, commit in earlier.get("commits", {}).items():
        if (own := now.get("commits", {}).get(name, commit)) != commit:
            found.append(f"it began with {name} at commit {commit}, not {own}")
    return found


def saved_identities(root: Path) -> list[RunIdentity]:
    """Read the identity of each checkpoint. Each has one, since a mount may outlive the output folder."""
    states = (checkpoint.state() for checkpoint in list_checkpoints(root))
    return [state["identity"] for state in states if state and state["identity"]]


def job_checkpoint_folder(root: PathLike, identity: RunIdentity) -> Path:
    """Choose a job's checkpoint folder: `root`, or a subfolder if `root` holds a run on other data or another model.

    A job's checkpoints outlive it, and the data behind an address such as corpus@latest changes between submissions.
    """
    root, own = Path(root), _inputs_hash(identity)
    folder = root / f"inputs-{own}"
    if folder.is_dir():
        return folder
    for earlier in saved_identities(root):
        if _inputs_hash(with_model_hash(earlier, identity)) != own:
            log.warning(
                f"The checkpoints of this job are of other data or another model. It starts afresh in {folder}."
            )
            return folder
    return root


def identities_of_job(root: Path, model: str) -> list[RunIdentity]:
    """List the identities of a job's checkpoints that started from this model or what replaces it, on any data."""
    runs = [run for folder in (root, *root.glob("inputs-*")) for run in saved_identities(folder)]
    models = [model, MULTILINGUAL_ENCODER] if model == DEFAULT_ENCODER else [model]
    starts = list(map(identify_model, models)) if runs else []
    return [run for run in runs if any(start.items() <= (start | run).items() for start in starts)]


def _inputs_hash(identity: RunIdentity) -> str:
    """Hash the data and the starting model of an identity, to name a folder."""
    inputs = [identity.get(name) for name in ("data", "model_name_or_path", "model_sha256")]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
