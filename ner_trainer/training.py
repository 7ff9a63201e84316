"""`train`: from options to a saved model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from ner_trainer.config import REHEARSAL_VARIABLES, TrainConfig
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory
from ner_trainer.data.holdout import shuffled_hold_out
from ner_trainer.data.inputs import has_private_data
from ner_trainer.data.split_file import write_split
from ner_trainer.data.splits import complete_splits, holds_out, read_splits
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.distributed.process_group import join_cluster
from ner_trainer.engine.progress import Callback
from ner_trainer.engine.run import run
from ner_trainer.engine.saving.hub import prepare_repo, push_model
from ner_trainer.engine.saving.identity import Identity
from ner_trainer.engine.saving.output_dir import HeldOut, OutputDir
from ner_trainer.engine.saving.record import SPLIT_FILES
from ner_trainer.engine.setup import inspect_hardware
from ner_trainer.engine.task import Task
from ner_trainer.errors import InputError
from ner_trainer.report import training_report
from ner_trainer.tasks import package_of
from ner_trainer.tasks.ner.neighbours import hash_in_context
from ner_trainer.tasks.ner.saved_head import with_head_settled


@dataclass(frozen=True)
class TrainResult:
    model_dir: Path
    metrics: dict[str, Any]  # as in metrics.json
    is_main_process: bool  # only rank 0 is sure to see `model_dir`


def train(
    config: TrainConfig,
    *,
    train_dataset: InMemory | None = None,
    validation_dataset: InMemory | None = None,
    test_dataset: InMemory | None = None,
    task: Task | None = None,
    callback: Callback | None = None,
) -> TrainResult:
    """Train, or go on with the same run if `output_dir` holds it. Under a launcher, call this on every process.

    `callback` gets a `TrainProgress` on rank 0, after each step and each validation. If it returns True, the run ends
    early on all ranks, with its best model. What it raises comes out of here, as a TrainingError on the other ranks.

    `task` is provisional: it takes the place of `config.task`, and brings its own data.
    """
    in_memory = {"train": train_dataset, "validation": validation_dataset, "test": test_dataset}
    given = {split: dataset for split, dataset in in_memory.items() if dataset is not None}
    if task and given:
        raise InputError(f"A task brings its own data, so {next(iter(given))}_dataset would be ignored. Drop it.")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback cannot be a {type(callback).__name__}. Pass a function of one TrainProgress.")
    return train_as_told(_as_rehearsed(config), given, task, callback)


def train_as_told(
    config: TrainConfig, given: Mapping[str, InMemory] = {}, task: Task | None = None, callback: Callback | None = None
) -> TrainResult:
    """Whatever a rehearsal asks: doctor's trials must run to their end."""
    with showing_messages(), join_cluster(config) as cluster:
        hardware = inspect_hardware(config, cluster)
        held_out, private = HeldOut(), True  # of the data of a task of the user's own, nothing is known
        if not task:
            config = cluster.local_main_first(lambda: with_head_settled(config, str(config.model_name_or_path)))
            earlier = cluster.on_main(OutputDir(config).runs_to_resume)
            corpora, held_out = cluster.local_main_first(lambda: _splits_of_run(config, given, earlier))
            task = _build_task(config, corpora, cluster)
            private = cluster.on_main(lambda: has_private_data(config, given.values()))
        repo_id = cluster.on_main(lambda: prepare_repo(config))  # only now, so that bad data leaves no empty one
        report = partial(training_report, task)
        metrics = run(task, config, cluster, hardware, report, held_out, callback, private=private)
        if repo_id:
            push_model(repo_id, config, cluster)
    return TrainResult(OutputDir(config).model, metrics, cluster.is_main)


def config_of_part(config: TrainConfig, part: str) -> TrainConfig:
    """Give one of several runs its own folders, named `part`."""
    checkpoints = config.checkpoint_dir and Path(config.checkpoint_dir, part)
    return replace(_as_rehearsed(config), output_dir=Path(config.output_dir, part), checkpoint_dir=checkpoints)


def train_on(
    config: TrainConfig, corpora: Mapping[str, Dataset], cluster: Cluster, part: str, *, private: bool
) -> TrainResult:
    """Train one of several runs, in the folder `part`, on splits that were read with the head settled."""
    config = config_of_part(config, part)
    hardware = inspect_hardware(config, cluster)
    task = _build_task(config, corpora, cluster)
    metrics = run(
        task, config, cluster, hardware, partial(training_report, task), HeldOut(), None, part, private=private
    )
    return TrainResult(OutputDir(config).model, metrics, cluster.is_main)


def _build_task(config: TrainConfig, corpora: Mapping[str, Dataset], cluster: Cluster) -> Task:
    """A teacher's text may take longer to read than --ddp_timeout."""
    build = partial(package_of(config.task).build, config, corpora)
    return cluster.local_main_first(build, patiently=bool(config.teacher))


def _splits_of_run(
    config: TrainConfig, given: Mapping[str, InMemory], earlier: list[Identity]
) -> tuple[dict[str, Dataset], HeldOut]:
    """A run from before --split_seed is known by the hashes of its data, and keeps the split that it had."""
    corpora = read_splits(config, given)
    if not holds_out(config, corpora):
        return complete_splits(config, corpora), HeldOut()
    unseeded = [run.get("data") for run in earlier if "split_seed" not in run]
    if unseeded and config.split_seed == TrainConfig.split_seed:
        parts = shuffled_hold_out(corpora["train"], config)
        hashes = {split: hash_in_context(part, config.context) for split, part in parts.items()}
        if hashes in unseeded:
            if len(parts) > 1:
                log.info(f"This run began before --split_seed, and keeps its split by --seed {config.seed}.")
            return parts, _held_out(config, parts, None)
    parts = complete_splits(config, corpora)
    return parts, _held_out(config, parts, config.split_seed)


def _held_out(config: TrainConfig, parts: Mapping[str, Dataset], split_seed: int | None) -> HeldOut:
    if len(parts) == 1:
        return HeldOut()
    writers = {split: partial(write_split, parts[split], label_map=config.label_map) for split in SPLIT_FILES}
    return HeldOut(writers, split_seed)


def _as_rehearsed(config: TrainConfig) -> TrainConfig:
    for name, variable in REHEARSAL_VARIABLES.items():
        if text := os.environ.get(variable):
            change: dict[str, Any] = {name: int(text) if text.isdecimal() else text}
            config = replace(config, **change)
    return config
