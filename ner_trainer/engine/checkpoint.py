"""MERGED."""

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

from ner_trainer.config import PathLike, TrainConfig, global_batch_size, options_in
from ner_trainer.console import log
from ner_trainer.engine.distributed import NamedTensors
from ner_trainer.engine.model import DERIVED, with_defaults
from ner_trainer.engine.task import Scores, Task
from ner_trainer.errors import TrainingError
from ner_trainer.migrations import sampled_model_hash, upgrade_checkpoint_state, with_model_hash
from ner_trainer.storage import MODEL_FILE, check_format_version, file_sha256, json_bytes, read_json, write_bytes

# --- was engine/state.py
# Where a run stands, and what it has to show at its end. The state is equal on all ranks, and is saved as JSON.


@dataclass
class RunState:
    step: int = (
        0  # global batches given to the device; the counts below may be one step behind, but not in a checkpoint
    )
    updates: int = 0  # steps that were not skipped for an overflow
    skipped_in_a_row: int = 0
    bad_losses_in_a_row: int = 0
    tokens: int = 0
    seconds: float = 0.0
    oom_recoveries: int = 0

    validated_step: int = 0
    validations_without_gain: int = 0
    best_step: int | None = None
    best_scores: dict[str, Any] = field(default_factory=dict)
    ended_by_callback: bool = False

    losses: list[tuple[int, float]] = field(default_factory=list)
    validations: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    recent_losses: list[float] = field(default_factory=list)  # since the last of `losses`

    def note_result(self, loss: float, updated: bool, tokens: int, seconds: float) -> None:
        self.updates += updated
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1
        self.bad_losses_in_a_row = 0 if math.isfinite(loss) else self.bad_losses_in_a_row + 1
        self.tokens += tokens
        self.seconds += seconds
        if math.isfinite(loss):
            self.recent_losses.append(loss)

    def note_point(self, step: int) -> float:
        """Add the mean of the recent losses to the learning curve, and return it."""
        self.losses.append((step, statistics.fmean(self.recent_losses)))
        self.recent_losses.clear()
        return self.losses[-1][1]

    def note_validation(self, scores: dict[str, Any], monitor: str, greater_is_better: bool) -> None:
        """A tie goes to the later model, but counts as no gain. A score that is undefined is never the best."""
        defined = {name: value for name, value in scores.items() if is_defined(value)}
        sign = 1 if greater_is_better else -1
        found = sign * defined.get(monitor, math.nan)
        best = sign * self.best_scores[monitor] if is_defined(self.best_scores.get(monitor)) else -math.inf
        self.validated_step = self.step
        self.validations.append((self.step, defined))
        self.validations_without_gain = 0 if found > best else self.validations_without_gain + 1
        if found >= best:
            self.best_step, self.best_scores = self.step, scores

    def forget_best(self) -> None:
        self.validated_step, self.validations_without_gain, self.best_step, self.best_scores = 0, 0, None, {}

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Evaluation:
    split: str
    step: int
    scores: Scores
    predictions: list[Any]  # one an example, as the task's `predict` gave them; on rank 0 alone


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]  # as in metrics.json
    losses: list[tuple[int, float]]  # by step, each the mean since the one before
    validations: list[tuple[int, dict[str, float]]]  # by step, the overall scores that were defined
    best_step: int | None
    evaluation: Evaluation | None  # of the best model: on the test data, else validation, else a small training set


def is_defined(score: Any) -> bool:
    return isinstance(score, int | float) and math.isfinite(score)


# --- was engine/saving/checkpoint.py
# The checkpoint format: safetensors and JSON in one folder a step, with a marker that is written last.

FORMAT_VERSION = 2
MARKER = "complete.json"
STATE = "state.json"
FIRST_FILE = "weight-00000.safetensors"  # written first and deleted last, so it shows a torn checkpoint to be ours
TENSOR_FILE = re.compile(r"(?:weight|buffer|exp_avg|exp_avg_sq)-\d{5}\.safetensors")
FILE_BYTES = 128 * 2**20  # each file is built in memory


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def at(cls, root: Path, step: int) -> "Checkpoint":
        """Where a stranger's folder has the step's name, ours has another leading zero."""
        candidates = (cls(root / f"step-{step:0{digits}d}") for digits in count(8))
        saved = (checkpoint for checkpoint in list_checkpoints(root) if checkpoint.step == step)
        return next(saved, None) or next(checkpoint for checkpoint in candidates if _is_free(checkpoint.folder))

    @property
    def is_ours(self) -> bool:
        return isinstance(self._marker().get("sha256"), dict) or os.path.isfile(self.folder / FIRST_FILE)  # noqa: PTH113

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    def write(self, state: dict[str, Any], tensors: NamedTensors) -> None:
        self.delete()
        self.folder.mkdir(parents=True, exist_ok=True)
        hashes = {}

        def add(name: str, data: bytes) -> None:
            write_bytes(self.folder / name, data)
            hashes[name] = hashlib.sha256(data).hexdigest()

        try:
            for number, (kind, part) in enumerate(_in_parts(tensors)):
                add(f"{kind}-{number:05d}.safetensors", safetensors.torch.save(part))
            add(STATE, json_bytes(state))
            write_bytes(self.folder / MARKER, json_bytes({"format_version": FORMAT_VERSION, "sha256": hashes}))
        except OSError:
            self.delete()  # on a full disk, give the space back
            raise

    def fault(self) -> str | None:
        """Why it cannot be used, or None. This reads every byte."""
        if not (hashes := self._hashes()):
            return "it was never completed"
        for name, expected in hashes.items():
            try:
                if file_sha256(self.folder / name).hex() != expected:
                    return f"{name} is corrupt"
            except FileNotFoundError:
                return f"{name} is missing"
        return None

    def state(self) -> dict[str, Any] | None:
        saved = read_json(self.folder / STATE) if self._hashes() else None
        return upgrade_checkpoint_state(saved) if saved else None

    def tensors(self, kinds: tuple[str, ...] = ("",)) -> Iterator[tuple[str, Tensor]]:
        for name, expected in self._hashes().items():
            if name.startswith(kinds) and name.endswith(".safetensors"):
                data = (self.folder / name).read_bytes()
                if hashlib.sha256(data).hexdigest() != expected:
                    raise TrainingError(f"{self.folder / name} is corrupt. Run the same command again.")
                yield from safetensors.torch.load(data).items()

    def delete(self) -> None:
        """The marker goes first, so that a half-deleted one never looks whole. Any file of a stranger's stays."""
        if self.is_ours:
            tensors = {path.name for path in self.folder.iterdir() if TENSOR_FILE.fullmatch(path.name)}
            for name in (MARKER, STATE, *tensors - {FIRST_FILE}, FIRST_FILE):
                (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()

    def _marker(self) -> dict[str, Any]:
        return read_json(self.folder / MARKER) or {}

    def _hashes(self) -> dict[str, str]:
        marker = self._marker()
        check_format_version(marker, self.folder, FORMAT_VERSION)
        return dict(marker.get("sha256", {}))


def list_checkpoints(root: Path) -> list[Checkpoint]:
    """Ours, newest first, whole or not."""
    named = (Checkpoint(path) for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return sorted((found for found in named if found.is_ours), key=lambda found: found.step, reverse=True)


def identities_in(root: Path) -> list[dict[str, Any]]:
    """Checkpoints name their run, since they may sit on a mount that outlives the output folder."""
    states = (checkpoint.state() for checkpoint in list_checkpoints(root))
    return [state["identity"] for state in states if state and state["identity"]]


def _is_free(folder: Path) -> bool:
    return not os.path.lexists(folder) or (
        folder.is_dir() and os.access(folder, os.R_OK | os.W_OK) and not any(folder.iterdir())
    )


def _in_parts(tensors: NamedTensors) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Group tensors named "kind/parameter" into files of one kind, so that the weights can be read alone."""
    part: dict[str, Tensor] = {}
    part_kind, size = "", 0
    for name, tensor in tensors:
        kind = name.partition("/")[0]
        if part and (kind != part_kind or size + tensor.nbytes > FILE_BYTES):
            yield part_kind, part
            part, size = {}, 0
        part[name], part_kind, size = tensor.cpu().contiguous(), kind, size + tensor.nbytes
    if part:
        yield part_kind, part


# --- was engine/saving/identity.py
# What makes a run the same run: its training options, and hashes of its data and its starting model.

RunFingerprint = dict[str, Any]

BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def identify(config: TrainConfig, task: Task, world_size: int, split_seed: int | None = None) -> RunFingerprint:
    """`split_seed` is given only where it has decided something."""
    return {
        **options_in(with_defaults(config, task, world_size), "training"),
        "derived": [name for name in DERIVED if getattr(config, name) is None],
        "batch_size": global_batch_size(config, world_size),
        "max_length": task.max_length,
        **identify_model(str(config.model_name_or_path)),
        "data": {split: examples.content_hash for split, examples in task.splits.items()} | dict(task.other_inputs),
        **({} if split_seed is None else {"split_seed": split_seed}),
    }


def identify_model(name: str) -> RunFingerprint:
    """A folder is known by its content, since a mount's path changes between attempts."""
    folder = Path(name)
    if not folder.is_dir():
        return {"model_name_or_path": name}
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.iterdir(), *folder.glob("[0-9]_*/*"))}
    files = [paths[name] for name in sorted(paths) if MODEL_FILE.fullmatch(name) and paths[name].is_file()]
    digest = hashlib.sha256(b"".join(map(file_sha256, files)))
    return {"model_name_or_path": sampled_model_hash(folder), "model_sha256": digest.hexdigest()}


def resumed_identity(earlier: RunFingerprint, now: RunFingerprint) -> RunFingerprint:
    """What was settled at the first start stays: another number of processes, or a later release, would change it."""
    kept = [name for name in now["derived"] if name in earlier.get("derived", ()) or earlier.get(name) is None]
    if any(now[name] for name in BATCH_FACTORS) and all(now[name] == earlier.get(name) for name in BATCH_FACTORS):
        kept.append("batch_size")
    return now | {name: earlier.get(name) for name in kept}


def differences(earlier: RunFingerprint, now: RunFingerprint) -> list[str]:
    if "folds" in earlier:
        return ["it is a cross-validation"]
    data = earlier.get("data", {})
    changed = [name for name in {**data, **now["data"]} if data.get(name) != now["data"].get(name)]
    found = ["its teacher differs" if name == "teacher" else f"its {name} data differs" for name in changed]
    seeds = earlier.get("split_seed"), now.get("split_seed")
    if found and None not in seeds and seeds[0] != seeds[1]:
        found = [f"its --split_seed is {seeds[0]}, not {seeds[1]}"]
    for name, value in earlier.items():
        if name in ("data", "derived", "model_sha256", "split_seed", *BATCH_FACTORS):
            continue
        if name not in now:
            found.append(f"it has --{name}, which this ner_trainer lacks")
        elif value != now[name]:
            found.append(f"its --{name} is {value}, not {now[name]}")
    same_name = earlier.get("model_name_or_path") == now["model_name_or_path"]
    if same_name and with_model_hash(earlier, now)["model_sha256"] != now.get("model_sha256"):
        found.append("its --model_name_or_path held other files")
    return found


# --- was engine/saving/job_checkpoints.py
# A job's checkpoints outlive it, and the data behind an address such as corpus@latest changes between submissions.


def checkpoint_folder(root: PathLike, identity: RunFingerprint) -> Path:
    """`root` itself, unless it holds a run on other data or from another model: then a folder in it for these."""
    root, own = Path(root), _inputs_hash(identity)
    folder = root / f"inputs-{own}"
    if folder.is_dir():
        return folder
    for earlier in identities_in(root):
        if _inputs_hash(with_model_hash(earlier, identity)) != own:
            log.warning(
                f"The checkpoints of this job are of other data or another model. It starts afresh in {folder}."
            )
            return folder
    return root


def runs_of_job(root: Path, model: str) -> list[RunFingerprint]:
    """Those from this model, on any data."""
    runs = [run for folder in (root, *root.glob("inputs-*")) for run in identities_in(folder)]
    own = identify_model(model) if runs else {}
    return [run for run in runs if all(run.get(name, value) == value for name, value in own.items())]


def _inputs_hash(identity: RunFingerprint) -> str:
    inputs = [identity.get(name) for name in ("data", "model_name_or_path", "model_sha256")]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
