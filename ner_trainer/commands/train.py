"""`train` and `crossval`: read the data, build the task, and hand it to the engine, once or once a fold."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from ner_trainer.commands import given_datasets
from ner_trainer.commands.evaluate import LabelQuality, assess_labels, rank_by_doubt
from ner_trainer.config import REHEARSAL_VARIABLES, TrainConfig, inference_options
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory, LabelledText, column, texts_in
from ner_trainer.data.inputs import has_private_data
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import (
    SOURCE_ROW,
    complete_splits,
    needs_hold_out,
    read_splits,
    shuffled_hold_out,
    split_into_folds,
    write_split,
)
from ner_trainer.engine.distributed import Cluster, join_cluster
from ner_trainer.engine.hub import prepare_repo, push_model
from ner_trainer.engine.identity import RunIdentity
from ner_trainer.engine.memory_estimate import Hardware
from ner_trainer.engine.run import inspect_hardware, run
from ner_trainer.engine.run_dir import METRICS_FILE, RECORD_FILE, SPLIT_FILES, HeldOut, OutputDir, RunRecord
from ner_trainer.engine.task import Scores, Task
from ner_trainer.engine.tracking import Callback
from ner_trainer.errors import InputError
from ner_trainer.launch import JobContext
from ner_trainer.report import training_report
from ner_trainer.storage import json_bytes, json_line, refusing_unwritable, writing_to
from ner_trainer.tasks import package_of
from ner_trainer.tasks.ner.examples import as_words, hash_in_context
from ner_trainer.tasks.ner.head import resolve_head
from ner_trainer.tasks.ner.metrics import score_texts
from ner_trainer.tasks.ner.tagger import Predictor

AUDIT = "audit.jsonl"


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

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
    """Train a model, or resume the same run if `output_dir` holds it. Under a launcher, call on every process.

    `callback` gets a `TrainProgress` on rank 0, after each step and each validation. If it returns True, the run ends
    early on all ranks, with its best model. What it raises comes out of here, as a TrainingError on the other ranks.

    `task` is provisional: it takes the place of `config.task`, and brings its own data.
    """
    given = given_datasets(train=train_dataset, validation=validation_dataset, test=test_dataset)
    if not (task is None or isinstance(task, Task)):
        raise InputError(
            f"task cannot be a {type(task).__name__}. Make its class a subclass of ner_trainer.provisional.Task."
        )
    if task and given:
        raise InputError(f"A task brings its own data, so {next(iter(given))}_dataset would be ignored. Drop it.")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback cannot be a {type(callback).__name__}. Pass a function of one TrainProgress.")
    return run_training(_apply_rehearsal_limits(config), given, task, callback)


def run_training(
    config: TrainConfig, given: Mapping[str, InMemory] = {}, task: Task | None = None, callback: Callback | None = None
) -> TrainResult:
    """Read the data, train one model and upload it if asked. Unlike `train`, ignore a rehearsal's step limits."""
    with showing_messages(), join_cluster(config) as cluster:
        hardware = inspect_hardware(config, cluster)
        held_out, private = HeldOut(), True  # nothing is known about the data of a user's own task
        if not task:
            config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
            earlier = _runs_to_resume(config, cluster)
            corpora, held_out = cluster.local_main_first(lambda: _load_run_splits(config, given, earlier))
            task = _build_task(config, corpora, earlier, cluster)
            private = cluster.on_main(lambda: has_private_data(config, given.values()))
        repo_id = cluster.on_main(lambda: prepare_repo(config))  # only now, so that bad data leaves no empty one
        result = _run_engine(task, config, cluster, hardware, held_out, callback=callback, private=private)
        if repo_id:
            push_model(repo_id, config, cluster)
    return result


def _apply_rehearsal_limits(config: TrainConfig) -> TrainConfig:
    """Override the step options with those that `azure rehearse` has set in the environment, if any."""
    for name, variable in REHEARSAL_VARIABLES.items():
        if text := os.environ.get(variable):
            change: dict[str, Any] = {name: int(text) if text.isdecimal() else text}
            config = replace(config, **change)
    return config


def _runs_to_resume(config: TrainConfig, cluster: Cluster) -> list[RunIdentity]:
    """List, on every rank, the identities of the earlier runs that this one may turn out to resume."""
    return cluster.on_main(OutputDir(config, restartable=JobContext.from_environment().is_restartable).runs_to_resume)


def _load_run_splits(
    config: TrainConfig, given: Mapping[str, InMemory], earlier: list[RunIdentity]
) -> tuple[dict[str, Dataset], HeldOut]:
    """Read a run's splits, and hold out validation and test data where it has none.

    A run from before --split_seed is recognised among `earlier` by the hashes of its data, and keeps its old split.
    """
    corpora = read_splits(config, given)
    if not needs_hold_out(config, corpora):
        return complete_splits(config, corpora), HeldOut()
    unseeded = [run.get("data") for run in earlier if "split_seed" not in run]
    if unseeded and config.split_seed == TrainConfig.split_seed:
        parts = shuffled_hold_out(corpora["train"], config)
        hashes = {split: hash_in_context(as_words(part), config.context) for split, part in parts.items()}
        if hashes in unseeded:
            if len(parts) > 1:
                log.info(f"This run began before --split_seed, and keeps its split by --seed {config.seed}.")
            return parts, _describe_held_out(config, parts, None)
    parts = complete_splits(config, corpora)
    return parts, _describe_held_out(config, parts, config.split_seed)


def _describe_held_out(config: TrainConfig, parts: Mapping[str, Dataset], split_seed: int | None) -> HeldOut:
    """Return how to write the held-out splits to the run's folder, and the seed that chose them."""
    if len(parts) == 1:  # the corpus was too small to split
        return HeldOut()
    writers = {split: partial(write_split, parts[split], label_map=config.label_map) for split in SPLIT_FILES}
    return HeldOut(writers, split_seed)


def _build_task(
    config: TrainConfig, corpora: Mapping[str, Dataset], earlier: list[RunIdentity], cluster: Cluster
) -> Task:
    """Build the task, first on each node's main rank. Reading a teacher's text may outlast --ddp_timeout."""
    build = partial(package_of(config.task).build, config, corpora, earlier)
    return cluster.local_main_first(build, heartbeat=bool(config.teacher))


def _run_engine(
    task: Task,
    config: TrainConfig,
    cluster: Cluster,
    hardware: Hardware,
    held_out: HeldOut,
    *,
    callback: Callback | None = None,
    fold: str | None = None,
    private: bool,
) -> TrainResult:
    """Have the engine train a task that is already built, and write the run's folder and report."""
    job, report = JobContext.from_environment(), partial(training_report, task)
    metrics = run(task, config, cluster, hardware, job, report, held_out, callback, fold, private=private)
    return TrainResult(OutputDir(config).model, metrics, cluster.is_main)


def crossval(
    config: TrainConfig,
    *,
    folds: int = 5,
    train_dataset: InMemory | None = None,
    validation_dataset: InMemory | None = None,
) -> dict[str, Any]:
    """Cross-validate, and return the contents of metrics.json. Under a launcher, call this on every process.

    Each fold is a run in a folder of its own, so finished folds are skipped when this is called again.
    """
    return cross_validate(config, folds, given_datasets(train=train_dataset, validation=validation_dataset))[0]


def cross_validate(config: TrainConfig, folds: int, given: Mapping[str, InMemory] = {}) -> tuple[dict[str, Any], bool]:
    """Train and score each fold. Return the metrics, and whether this is rank 0."""
    _check_crossval_options(config, folds)
    with showing_messages(), join_cluster(config) as cluster:
        config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
        corpus, splits_by_fold = cluster.local_main_first(lambda: _read_folds(config, folds, given))
        cluster.on_main(lambda: _check_crossval_folders(config, folds))
        private = cluster.on_main(lambda: has_private_data(config, given.values()))
        scores: list[Scores] = []
        quality_by_row: dict[int, LabelQuality] = {}  # filled on rank 0 only

        def collect_out_of_fold(model: Path, test: Dataset) -> None:
            """Record how much a fold's model doubts the labels of each sentence that it was tested on."""
            predictor = Predictor(str(model), **inference_options(config))
            quality_by_row.update(zip(column(test, SOURCE_ROW), assess_labels(predictor, test), strict=True))

        for number, corpora in enumerate(splits_by_fold, 1):
            log.info(f"Fold {number} of {folds}")
            result = _train_fold(config, corpora, cluster, f"fold-{number}", private=private)
            if number == 1:
                cluster.on_main(lambda: _delete_crossval_results(config, folds))
            scores.append(result.metrics["test"])
            if config.task == "ner":
                cluster.on_main(partial(collect_out_of_fold, result.model_dir, corpora["test"]))
        metrics = cluster.on_main(lambda: _write_crossval_results(config, corpus, scores, quality_by_row, private))
    return metrics, cluster.is_main


def _check_crossval_options(config: TrainConfig, folds: int) -> None:
    """Refuse a bad number of folds, and the options of `train` that cross-validation cannot use."""
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"--folds cannot be {folds!r}. It takes a whole number from 2 up, such as 5.")
    if config.test_file:
        raise InputError("Each fold is tested on its own part of the training data. Drop --test_file.")
    if config.push_to_hub:
        raise InputError("The folds' models are for measuring. Drop --push_to_hub, and upload a model from `train`.")


def _read_folds(
    config: TrainConfig, folds: int, given: Mapping[str, InMemory]
) -> tuple[Dataset, list[dict[str, Dataset]]]:
    """Read the training corpus, and return it with each fold's splits. Given validation data serves every fold."""
    corpora = read_splits(config, given)
    if (corpus := corpora.pop("train", None)) is None:
        raise InputError("The folds are parts of labelled data, and there is none. Pass --train_file.")
    if config.teacher:
        log.warning("If the teacher was trained on this data, it has seen every fold, and the scores will be too high.")
    if corpora.pop("test", None) is not None:
        log.info("The test split is not used: each fold is tested on its own part of the training split.")
    if corpora:
        config = replace(config, holdout_fraction=0)
    return corpus, [fold | corpora for fold in split_into_folds(corpus, config, folds)]


def _fold_config(config: TrainConfig, fold: str) -> TrainConfig:
    """Return the options of one fold's run, whose output and checkpoints go in subfolders named `fold`."""
    checkpoints = config.checkpoint_dir and Path(config.checkpoint_dir, fold)
    config = replace(config, output_dir=Path(config.output_dir, fold), checkpoint_dir=checkpoints)
    return _apply_rehearsal_limits(config)


def _train_fold(
    config: TrainConfig, corpora: Mapping[str, Dataset], cluster: Cluster, fold: str, *, private: bool
) -> TrainResult:
    """Train and test a model on one fold's splits, in the subfolder named `fold`."""
    config = _fold_config(config, fold)
    hardware = inspect_hardware(config, cluster)
    task = _build_task(config, corpora, _runs_to_resume(config, cluster), cluster)
    return _run_engine(task, config, cluster, hardware, HeldOut(), fold=fold, private=private)


def _check_crossval_folders(config: TrainConfig, folds: int) -> None:
    """Refuse folders that cannot be used, before replacing the first fold destroys the earlier results."""
    record = _open_crossval_record(config, folds)
    OutputDir(config).refuse_deleting_inputs(record.present(), "This cross-validation")
    if config.overwrite_output_dir:
        for number in range(1, folds + 1):
            OutputDir(_fold_config(config, f"fold-{number}")).check_overwritable()


def _open_crossval_record(config: TrainConfig, folds: int) -> RunRecord:
    """Return the output folder's record, and refuse a folder that holds another kind of run or others' files.

    Only the number of folds is compared here: each fold's own record guards its data and options.
    """
    with refusing_unwritable(f"to {config.output_dir}", "Pass another --output_dir"):
        record = RunRecord(folder := Path(config.output_dir))
        untracked = record.untracked([RECORD_FILE, METRICS_FILE, AUDIT])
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


def _delete_crossval_results(config: TrainConfig, folds: int) -> None:
    """Under --overwrite_output_dir, delete the earlier metrics and audit: their models are being replaced."""
    if config.overwrite_output_dir:
        record = _open_crossval_record(config, folds)
        with writing_to(record.folder):
            record.begin({"folds": folds})
            record.delete([METRICS_FILE, AUDIT])


def _score_pooled(corpus: Dataset, qualities: Sequence[LabelQuality]) -> Scores:
    """Score every row's out-of-fold entities together, text by text as `evaluate` does."""

    def predicted_in(text: LabelledText) -> list[Span]:
        """Gather the entities of a text's rows."""
        rows = qualities[text.first_row : text.first_row + len(text.row_starts)]
        return [span.shifted(-text.text_start) for quality in rows for span in quality.predicted]

    return score_texts(corpus, ((text, predicted_in(text)) for text in texts_in(corpus)))


def _write_crossval_results(
    config: TrainConfig, corpus: Dataset, scores: Sequence[Scores], by_row: Mapping[int, LabelQuality], private: bool
) -> dict[str, Any]:
    """Summarise the folds' scores, write metrics.json and, for NER, audit.jsonl, and return the metrics."""
    metrics: dict[str, Any] = {"folds": scores}
    for name in scores[0]:
        values = [fold[name] for fold in scores if isinstance(fold.get(name), float)]
        if len(values) == len(scores):
            metrics |= {f"{name}_mean": statistics.fmean(values), f"{name}_std": statistics.stdev(values)}
    files = {}
    if qualities := [by_row[row] for row in sorted(by_row)]:
        metrics["pooled"] = _score_pooled(corpus, qualities)
        lines = (json_line(finding) + "\n" for finding in rank_by_doubt(corpus, qualities))
        files[AUDIT] = "".join(lines).encode(errors="backslashreplace")
    record = _open_crossval_record(config, len(scores))
    with writing_to(record.folder):
        record.begin({"folds": len(scores)})
        record.remove_drafts()
        record.write({**files, METRICS_FILE: json_bytes(metrics)}, [AUDIT] if private else [])
    return metrics
