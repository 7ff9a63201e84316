"""What a checkpoint holds: the run's state, its tensors, and its identity, which a resume must find unchanged.

Each step that is saved has a folder of safetensors and JSON files, with a marker that is written last.
"""

import hashlib
import json
import math
import os
import re
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ner_trainer.config import (
    DEFAULT_ENCODER,
    MULTILINGUAL_ENCODER,
    PathLike,
    TrainConfig,
    global_batch_size,
    options_in,
)
from ner_trainer.console import log
from ner_trainer.engine.distributed import NamedTensors
from ner_trainer.engine.model import DERIVED_OPTIONS, with_defaults
from ner_trainer.engine.task import Scores, Task, identify_data
from ner_trainer.errors import TrainingError
from ner_trainer.migrations import sampled_model_hash, upgrade_checkpoint_state, with_model_hash
from ner_trainer.runtime.pretrained import pinned_commit
from ner_trainer.storage import MODEL_FILE, check_format_version, file_sha256, json_bytes, read_json, write_bytes

FORMAT_VERSION = 2
MARKER = "complete.json"
STATE = "state.json"
FIRST_FILE = "weight-00000.safetensors"  # written first and deleted last, so it shows a torn checkpoint to be ours
TENSOR_FILE = re.compile(r"(?:weight|buffer|exp_avg|exp_avg_sq)-\d{5}\.safetensors")
MAX_FILE_BYTES = 128 * 2**20  # each file is built in memory


# What makes a run the same run: its training options, hashes of its data and its starting model, and under
# "commits" the commit of each model that it takes from the hub.
RunIdentity = dict[str, Any]  # saved under the key "identity"
BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")


@dataclass
class RunState:
    """Where a run stands. It is equal on all ranks, and is saved as JSON."""

    step: int = 0  # global batches given to the device; the counts below may lag a step, but not in a checkpoint
    updates: int = 0  # steps that were not skipped for an overflow
    skipped_in_a_row: int = 0
    bad_losses_in_a_row: int = 0
    tokens: int = 0
    seconds: float = 0.0
    oom_recoveries: int = 0

    validated_step: int = 0
    validations_without_gain: int = 0
    best_step: int | None = None  # of the model that is kept; 0 is the starting model, which has no checkpoint
    best_scores: dict[str, Any] = field(default_factory=dict)
    ended_by_callback: bool = False

    losses: list[tuple[int, float]] = field(default_factory=list)
    validations: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    recent_losses: list[float] = field(default_factory=list)  # since the last of `losses`

    def record_step(self, loss: float, updated: bool, tokens: int, seconds: float) -> None:
        """Add a finished step to the counts."""
        self.updates += updated
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1
        self.bad_losses_in_a_row = 0 if math.isfinite(loss) else self.bad_losses_in_a_row + 1
        self.tokens += tokens
        self.seconds += seconds
        if math.isfinite(loss):
            self.recent_losses.append(loss)

    def record_loss_point(self, step: int) -> float:
        """Add the mean of the recent losses to the learning curve, and return it."""
        self.losses.append((step, statistics.fmean(self.recent_losses)))
        self.recent_losses.clear()
        return self.losses[-1][1]

    def record_validation(self, scores: Scores, monitor: str, greater_is_better: bool, tolerance: float = 0) -> None:
        """Record this step's validation scores, and decide whether its model is kept and whether it is a gain.

        It is kept if it is as good as the kept one, or within `tolerance` of the top score, but never if it is worse
        than at step 0, or its score is undefined. A gain is a new top score. Step 0 does not count for that, so that
        early stopping leaves a run the time to recover from a dip.
        """
        sign = 1 if greater_is_better else -1

        def merit(of: Scores) -> float:
            """Return the monitored score so that more is better, and an undefined one is the worst."""
            return float(sign * of[monitor]) if _is_defined(of.get(monitor)) else -math.inf

        found = merit(scores)
        top = max((merit(earlier) for step, earlier in self.validations if step), default=-math.inf)
        has_collapsed = greater_is_better and found <= 0
        is_good_enough = found >= merit(self.best_scores) or (found >= top - tolerance and not has_collapsed)
        if math.isfinite(found) and is_good_enough and found >= merit(self.starting_scores):
            self.best_step, self.best_scores = self.step, scores
        if self.step:
            self.validations_without_gain = 0 if found > top else self.validations_without_gain + 1
        self.validated_step = self.step
        self.validations.append((self.step, {name: value for name, value in scores.items() if _is_defined(value)}))

    def forget_best(self) -> None:
        """Forget the kept model and its scores. Until a validation chooses another, any at step 0 takes its place."""
        self.validated_step, self.validations_without_gain, self.best_scores = 0, 0, {}
        self.best_step = 0 if self.starting_scores else None

    @property
    def starting_scores(self) -> dict[str, float]:
        """Return the overall scores of step 0, or nothing if it was not validated."""
        return next((scores for step, scores in self.validations if step == 0), {})

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Evaluation:
    """The scores and predictions for one split, with the weights of one step."""

    split: str
    step: int
    scores: Scores
    predictions: list[Any]  # one an example, as the task's `predict` gave them; on rank 0 alone


@dataclass(frozen=True)
class Outcome:
    """What a finished run has to show, for its report."""

    metrics: dict[str, Any]  # as in metrics.json
    losses: list[tuple[int, float]]  # by step, each the mean since the one before
    validations: list[tuple[int, dict[str, float]]]  # by step, the overall scores that were defined
    best_step: int | None
    evaluation: Evaluation | None  # of the best model: on the test data, else validation, else a small training set


def _is_defined(score: Any) -> bool:
    return isinstance(score, int | float) and math.isfinite(score)


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one saved step. It need not exist yet."""

    folder: Path

    @classmethod
    def at(cls, root: Path, step: int) -> "Checkpoint":
        """Return a step's checkpoint, saved or not. If another folder has its name, ours gets another leading zero."""
        candidates = (cls(root / f"step-{step:0{digits}d}") for digits in count(8))
        saved = (checkpoint for checkpoint in list_checkpoints(root) if checkpoint.step == step)
        return next(saved, None) or next(
            checkpoint for checkpoint in candidates if _is_absent_or_empty(checkpoint.folder)
        )

    @property
    def is_ours(self) -> bool:
        """Tell whether ner_trainer wrote this folder, completely or in part."""
        return isinstance(self._read_marker().get("sha256"), dict) or os.path.isfile(self.folder / FIRST_FILE)  # noqa: PTH113

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    def write(self, state: dict[str, Any], tensors: NamedTensors) -> None:
        """Write the tensors, the state and then the marker with their hashes, in place of any earlier ones."""
        self.delete()
        self.folder.mkdir(parents=True, exist_ok=True)
        hashes = {}

        def add(name: str, data: bytes) -> None:
            """Write one of the checkpoint's files, and record its hash."""
            write_bytes(self.folder / name, data)
            hashes[name] = hashlib.sha256(data).hexdigest()

        try:
            for number, (kind, part) in enumerate(_group_into_files(tensors)):
                add(f"{kind}-{number:05d}.safetensors", safetensors.torch.save(part))
            add(STATE, json_bytes(state))
            write_bytes(self.folder / MARKER, json_bytes({"format_version": FORMAT_VERSION, "sha256": hashes}))
        except OSError:
            self.delete()  # on a full disk, give the space back
            raise

    def find_damage(self) -> str | None:
        """Check every byte against its hash. Return why the checkpoint cannot be used, or None."""
        if not (hashes := self._read_hashes()):
            return "it was never completed"
        for name, expected in hashes.items():
            try:
                if file_sha256(self.folder / name).hex() != expected:
                    return f"{name} is corrupt"
            except FileNotFoundError:
                return f"{name} is missing"
        return None

    def state(self) -> dict[str, Any] | None:
        """Read state.json. Return None if it is unreadable, or the checkpoint was never completed."""
        saved = read_json(self.folder / STATE) if self._read_hashes() else None
        return upgrade_checkpoint_state(saved) if saved else None

    def tensors(self, kinds: tuple[str, ...] = ("",)) -> Iterator[tuple[str, Tensor]]:
        """Read the tensors of these kinds, by default all, and check each file against its hash."""
        for name, expected in self._read_hashes().items():
            if name.startswith(kinds) and name.endswith(".safetensors"):
                data = (self.folder / name).read_bytes()
                if hashlib.sha256(data).hexdigest() != expected:
                    raise TrainingError(f"{self.folder / name} is corrupt. Run the same command again.")
                yield from safetensors.torch.load(data).items()

    def delete(self) -> None:
        """Delete the files that we wrote, and no others. The marker goes first, so that half never looks whole."""
        if self.is_ours:
            tensors = {path.name for path in self.folder.iterdir() if TENSOR_FILE.fullmatch(path.name)}
            for name in (MARKER, STATE, *tensors - {FIRST_FILE}, FIRST_FILE):
                (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()

    def _read_marker(self) -> dict[str, Any]:
        return read_json(self.folder / MARKER) or {}

    def _read_hashes(self) -> dict[str, str]:
        """Return each file's SHA-256 by its name, or nothing if the checkpoint was never completed."""
        marker = self._read_marker()
        check_format_version(marker, self.folder, FORMAT_VERSION)
        return dict(marker.get("sha256", {}))


def list_checkpoints(root: Path) -> list[Checkpoint]:
    """List the checkpoints that ner_trainer wrote in a folder, whole or not, newest first."""
    named = (Checkpoint(path) for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return sorted((found for found in named if found.is_ours), key=lambda found: found.step, reverse=True)


def _is_absent_or_empty(folder: Path) -> bool:
    return not os.path.lexists(folder) or (
        folder.is_dir() and os.access(folder, os.R_OK | os.W_OK) and not any(folder.iterdir())
    )


def _group_into_files(tensors: NamedTensors) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Group tensors named "kind/parameter" into files of one kind, so that the weights can be read alone."""
    part: dict[str, Tensor] = {}
    part_kind, size = "", 0
    for name, tensor in tensors:
        kind = name.partition("/")[0]
        if part and (kind != part_kind or size + tensor.nbytes > MAX_FILE_BYTES):
            yield part_kind, part
            part, size = {}, 0
        part[name], part_kind, size = tensor.cpu().contiguous(), kind, size + tensor.nbytes
    if part:
        yield part_kind, part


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
