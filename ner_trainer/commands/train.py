"""MERGED."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from ner_trainer.commands.evaluate import LabelQuality, opinions_of, ranked
from ner_trainer.config import REHEARSAL_VARIABLES, TrainConfig, inference_options
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory, column
from ner_trainer.data.inputs import has_private_data
from ner_trainer.data.splits import (
    SOURCE_ROW,
    complete_splits,
    deal_folds,
    holds_out,
    read_splits,
    shuffled_hold_out,
    write_split,
)
from ner_trainer.engine.checkpoint import RunFingerprint
from ner_trainer.engine.distributed import Cluster, join_cluster
from ner_trainer.engine.hub import prepare_repo, push_model
from ner_trainer.engine.run import inspect_hardware, run
from ner_trainer.engine.run_dir import METRICS, RECORD, SPLIT_FILES, HeldOut, OutputDir, RunRecord
from ner_trainer.engine.task import Scores, Task
from ner_trainer.engine.tracking import Callback
from ner_trainer.errors import InputError
from ner_trainer.launch import JobContext
from ner_trainer.report import training_report
from ner_trainer.storage import json_bytes, json_line, refusing_unwritable, writing_to
from ner_trainer.tasks import package_of
from ner_trainer.tasks.ner.examples import hash_in_context
from ner_trainer.tasks.ner.head import resolve_head
from ner_trainer.tasks.ner.metrics import score_corpus
from ner_trainer.tasks.ner.tagger import Predictor

# --- was training.py
# `train`: from options to a saved model.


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
    if not (task is None or isinstance(task, Task)):
        raise InputError(
            f"task cannot be a {type(task).__name__}. Make its class a subclass of ner_trainer.provisional.Task."
        )
    if task and given:
        raise InputError(f"A task brings its own data, so {next(iter(given))}_dataset would be ignored. Drop it.")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback cannot be a {type(callback).__name__}. Pass a function of one TrainProgress.")
    return run_training(_as_rehearsed(config), given, task, callback)


def run_training(
    config: TrainConfig, given: Mapping[str, InMemory] = {}, task: Task | None = None, callback: Callback | None = None
) -> TrainResult:
    """Whatever a rehearsal asks: doctor's trials must run to their end."""
    with showing_messages(), join_cluster(config) as cluster:
        hardware, job = inspect_hardware(config, cluster), JobContext.from_environment()
        held_out, private = HeldOut(), True  # of the data of a task of the user's own, nothing is known
        if not task:
            config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
            earlier = cluster.on_main(OutputDir(config, restartable=job.is_restartable).runs_to_resume)
            corpora, held_out = cluster.local_main_first(lambda: _splits_of_run(config, given, earlier))
            task = _build_task(config, corpora, cluster)
            private = cluster.on_main(lambda: has_private_data(config, given.values()))
        repo_id = cluster.on_main(lambda: prepare_repo(config))  # only now, so that bad data leaves no empty one
        report = partial(training_report, task)
        metrics = run(task, config, cluster, hardware, job, report, held_out, callback, private=private)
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
    job, report = JobContext.from_environment(), partial(training_report, task)
    metrics = run(task, config, cluster, hardware, job, report, HeldOut(), None, part, private=private)
    return TrainResult(OutputDir(config).model, metrics, cluster.is_main)


def _build_task(config: TrainConfig, corpora: Mapping[str, Dataset], cluster: Cluster) -> Task:
    """A teacher's text may take longer to read than --ddp_timeout."""
    build = partial(package_of(config.task).build, config, corpora)
    return cluster.local_main_first(build, heartbeat=bool(config.teacher))


def _splits_of_run(
    config: TrainConfig, given: Mapping[str, InMemory], earlier: list[RunFingerprint]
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


# --- was experiments.py
# `crossval`: a run for each fold, each in a folder of its own, so that finished ones are skipped.

AUDIT = "audit.jsonl"


def crossval(
    config: TrainConfig,
    *,
    folds: int = 5,
    train_dataset: InMemory | None = None,
    validation_dataset: InMemory | None = None,
) -> dict[str, Any]:
    """Returns the contents of metrics.json. Under a launcher, call this on every process."""
    in_memory = {"train": train_dataset, "validation": validation_dataset}
    given = {split: dataset for split, dataset in in_memory.items() if dataset is not None}
    return cross_validate(config, folds, given)[0]


def cross_validate(config: TrainConfig, folds: int, given: Mapping[str, InMemory] = {}) -> tuple[dict[str, Any], bool]:
    """Also whether this is rank 0."""
    _refuse_options(config, folds)
    with showing_messages(), join_cluster(config) as cluster:
        config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
        corpus, dealt = cluster.local_main_first(lambda: _read_folds(config, folds, given))
        cluster.on_main(lambda: _check_folders(config, folds))
        private = cluster.on_main(lambda: has_private_data(config, given.values()))
        scores: list[Scores] = []
        opinions: dict[int, LabelQuality] = {}  # by row of the corpus, on rank 0

        def hear(model: Path, test: Dataset) -> None:
            predictor = Predictor(str(model), **inference_options(config))
            opinions.update(zip(column(test, SOURCE_ROW), opinions_of(predictor, test), strict=True))

        for number, corpora in enumerate(dealt, 1):
            log.info(f"Fold {number} of {folds}")
            result = train_on(config, corpora, cluster, f"fold-{number}", private=private)
            if number == 1:
                cluster.on_main(lambda: _forget_results(config, folds))
            scores.append(result.metrics["test"])
            if config.task == "ner":
                cluster.on_main(partial(hear, result.model_dir, corpora["test"]))
        return cluster.on_main(lambda: _finish(config, corpus, scores, opinions, private)), cluster.is_main


def _refuse_options(config: TrainConfig, folds: int) -> None:
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"--folds cannot be {folds!r}. It takes a whole number from 2 up, such as 5.")
    if config.test_file:
        raise InputError("Each fold is tested on its own part of the training data. Drop --test_file.")
    if config.push_to_hub:
        raise InputError("The folds' models are for measuring. Drop --push_to_hub, and upload a model from `train`.")


def _read_folds(
    config: TrainConfig, folds: int, given: Mapping[str, InMemory]
) -> tuple[Dataset, list[dict[str, Dataset]]]:
    corpora = read_splits(config, given)
    if (corpus := corpora.pop("train", None)) is None:
        raise InputError("The folds are parts of labelled data, and there is none. Pass --train_file.")
    if config.teacher:
        log.warning("If the teacher was trained on this data, it has seen every fold, and the scores will be too high.")
    if corpora.pop("test", None) is not None:
        log.info("The test split is not used: each fold is tested on its own part of the training split.")
    if corpora:
        config = replace(config, holdout_fraction=0)
    return corpus, [fold | corpora for fold in deal_folds(corpus, config, folds)]


def _check_folders(config: TrainConfig, folds: int) -> None:
    """Make every refusal now: once the first fold has been replaced, the earlier results are gone."""
    OutputDir(config).refuse_deleting_inputs(_admitted(config, folds).present(), "This cross-validation")
    if config.overwrite_output_dir:
        for number in range(1, folds + 1):
            OutputDir(config_of_part(config, f"fold-{number}")).check_overwritable()


def _admitted(config: TrainConfig, folds: int) -> RunRecord:
    """Each fold's own record guards its data and options."""
    with refusing_unwritable(f"to {config.output_dir}", "Pass another --output_dir"):
        record = RunRecord(folder := Path(config.output_dir))
        untracked = record.untracked([RECORD, METRICS, AUDIT])
    if record.identity and "folds" not in record.identity:
        raise InputError(f"{folder} holds a run of `train`. Pass another --output_dir.")
    if untracked:
        raise InputError(
            f"{folder / untracked[0]} is not from this cross-validation, or has changed since. "
            "No option replaces it. Move it, or pass another --output_dir."
        )
    if (earlier := record.identity.get("folds", folds)) != folds and not config.overwrite_output_dir:
        raise InputError(
            f"{folder} holds a cross-validation of {earlier} folds, not {folds}. "
            "Pass another --output_dir, or --overwrite_output_dir to start again."
        )
    return record


def _forget_results(config: TrainConfig, folds: int) -> None:
    """Once the first fold is replaced, they are of models that are gone."""
    if config.overwrite_output_dir:
        with writing_to((record := _admitted(config, folds)).folder):
            record.begin({"folds": folds})
            record.delete([METRICS, AUDIT])


def _finish(
    config: TrainConfig, corpus: Dataset, scores: Sequence[Scores], by_row: Mapping[int, LabelQuality], private: bool
) -> dict[str, Any]:
    metrics: dict[str, Any] = {"folds": scores}
    for name in scores[0]:
        values = [fold[name] for fold in scores if isinstance(fold.get(name), float)]
        if len(values) == len(scores):
            metrics |= {f"{name}_mean": statistics.fmean(values), f"{name}_std": statistics.stdev(values)}
    files = {}
    if opinions := [by_row[row] for row in sorted(by_row)]:
        metrics["pooled"] = score_corpus(corpus, (opinion.predicted for opinion in opinions))
        lines = (json_line(finding) + "\n" for finding in ranked(corpus, opinions))
        files[AUDIT] = "".join(lines).encode(errors="backslashreplace")
    record = _admitted(config, len(scores))
    with writing_to(record.folder):
        record.begin({"folds": len(scores)})
        record.remove_drafts()
        record.write({**files, METRICS: json_bytes(metrics)}, [AUDIT] if private else [])
    return metrics
