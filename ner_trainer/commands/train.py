"""`train` and `crossval`: read the data, build the task, and hand it to the engine, once or once a fold."""

import os
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from datasets import Dataset

from ner_trainer.commands import given_datasets
from ner_trainer.commands.earlier_runs import (
    DIGEST_KEY,
    Lineage,
    earlier_commits,
    find_lineage,
    has_recorded_hashes,
    seen_by,
    starting_model,
)
from ner_trainer.commands.evaluate import LabelQuality, assess_labels, rank_by_doubt, score_qualities, warn_if_seen
from ner_trainer.config import NO_RUN, REHEARSAL_VARIABLES, TASKS, TrainConfig, inference_options
from ner_trainer.console import log, showing_messages, silenced
from ner_trainer.data.corpus import Data, column, is_incomplete
from ner_trainer.data.fingerprints import Fingerprints, RowMask, describe_seen
from ner_trainer.data.inputs import has_private_data
from ner_trainer.data.splits import (
    SOURCE_ROW,
    complete_splits,
    read_splits,
    select_rows,
    select_splits,
    split_into_folds,
    split_into_folds_as_released,
    splits_as_released,
    write_split,
)
from ner_trainer.engine.checkpoint import RunIdentity
from ner_trainer.engine.distributed import Cluster, join_cluster
from ner_trainer.engine.hub import prepare_repo, push_model
from ner_trainer.engine.memory_estimate import Hardware
from ner_trainer.engine.run import inspect_hardware, run
from ner_trainer.engine.run_dir import METRICS_FILE, RECORD_FILE, SPLIT_FILES, HeldOut, OutputDir, RunRecord
from ner_trainer.engine.task import Scores, Task
from ner_trainer.engine.tracking import Callback
from ner_trainer.errors import InputError
from ner_trainer.launch import JobContext
from ner_trainer.report import training_report
from ner_trainer.storage import json_bytes, json_line, refusing_unwritable, writing_to
from ner_trainer.tasks import ScoredByRow, package_of, record_settings, saved_settings
from ner_trainer.tasks.ner.head import resolve_head
from ner_trainer.tasks.ner.incomplete import for_scoring, types_to_excuse
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.task import NerTask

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
    train_dataset: Data | None = None,
    validation_dataset: Data | None = None,
    test_dataset: Data | None = None,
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
    config: TrainConfig, given: Mapping[str, Data] = {}, task: Task | None = None, callback: Callback | None = None
) -> TrainResult:
    """Read the data, train one model and upload it if asked. Unlike `train`, ignore a rehearsal's step limits."""
    with showing_messages(), join_cluster(config) as cluster, ExitStack() as stack:
        hardware = inspect_hardware(config, cluster)
        held_out, private = HeldOut(), True  # nothing is known about the data of a user's own task
        if not task:
            earlier = _runs_to_resume(config, cluster)
            stack.enter_context(earlier_commits(config, earlier, cluster))
            config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
            lineage = cluster.on_main(lambda: find_lineage(config))
            corpora, held_out = cluster.local_main_first(lambda: _load_run_splits(config, given, earlier, lineage))
            config = stack.enter_context(starting_model(config, corpora, earlier, cluster, lineage.split_from))
            task = _build_task(config, corpora, earlier, lineage, cluster)
            held_out = _with_fingerprints(held_out, task, config, corpora, lineage, cluster)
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
    config: TrainConfig, given: Mapping[str, Data], earlier: list[RunIdentity], lineage: Lineage
) -> tuple[dict[str, Dataset], HeldOut]:
    """Read a run's splits, and hold out validation and test data where it has none.

    A run that an earlier release began is recognised among `earlier` by the hashes of its data, and keeps its split.
    """
    corpora, as_released, refusal = _read_run_data(config, given, may_resume=bool(earlier))
    if earlier and not config.states_earlier_run:  # no earlier release had --split_from
        for parts in splits_as_released(config, as_released):
            if run := _run_with_split(parts, earlier, config):
                log.info("This run keeps the split that it began with.")
                if as_released is not corpora:
                    log.warning(
                        "This run began with all its labels taken as complete, and goes on that way. "
                        "Any message above about unlabelled types or text does not apply to it."
                    )
                return parts, _describe_held_out(config, parts, corpora, run.get("split_seed"))
    if refusal:
        raise refusal
    parts = complete_splits(config, corpora, lineage.split_from)
    return parts, _describe_held_out(config, parts, corpora, config.split_seed)


def _read_run_data(
    config: TrainConfig, given: Mapping[str, Data], *, may_resume: bool
) -> tuple[dict[str, Dataset], dict[str, Dataset], InputError | None]:
    """Read a run's data. Return it, the same as earlier releases read it, and any error that they did not raise.

    They took any labels for gold and for complete, and their runs must resume. A job that starts afresh is refused.
    """
    may_resume &= "unknown" not in (config.missing_types, config.missing_labels)  # no earlier release could be told so
    try:
        corpora = read_splits(config, given)
    except InputError as refusal:
        if not may_resume:
            raise
        return (corpora := read_splits(config, given, begun=True)), corpora, refusal
    if may_resume and any(map(is_incomplete, corpora.values())):
        with suppress(InputError), silenced():
            return corpora, read_splits(config, given, begun=True), None
    return corpora, corpora, None


def _run_with_split(parts: Mapping[str, Dataset], runs: list[RunIdentity], config: TrainConfig) -> RunIdentity | None:
    """Return the one of these runs that has just this training, validation and test data, if any."""
    runs = [run for run in runs if run.get("data", {}).keys() & SPLIT_FILES.keys() == parts.keys() - {"train"}]
    return next((run for run in runs if has_recorded_hashes(parts, run.get("data", {}), config.context)), None)


def _describe_held_out(
    config: TrainConfig, parts: Mapping[str, Dataset], given: Mapping[str, Dataset], split_seed: int | None
) -> HeldOut:
    """Return how to write the splits that were not `given` to the run's folder, and the seed that chose them."""
    held_out = [split for split in parts if split not in given]
    writers = {split: partial(write_split, parts[split], label_map=config.label_map) for split in held_out}
    return HeldOut(writers, split_seed) if writers else HeldOut()


def _with_fingerprints(
    held_out: HeldOut,
    task: Task,
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    lineage: Lineage,
    cluster: Cluster,
) -> HeldOut:
    """Fingerprint the run's text, name the fingerprints in its model's config, and find what of its tests is seen."""

    def fingerprint() -> tuple[Fingerprints, dict[str, RowMask | None]]:
        """Return the fingerprints, and for each held-out split its rows that are trained on."""
        training = [corpora["train"]] if "train" in corpora else []
        training += task.further_corpora if isinstance(task, NerTask) else []
        found = Fingerprints.of_run(training, corpora, lineage.parents, lineage.split_from)
        return found, {split: found.seen_in(corpora[split]) for split in SPLIT_FILES if split in corpora}

    fingerprints, seen = cluster.on_main(fingerprint)
    model_config = cast(Any, task).model_config
    record_settings(model_config, **saved_settings(model_config) | {DIGEST_KEY: fingerprints.digest})
    for split, rows in seen.items():
        noun = f"{split} {TASKS[config.task].record}"
        warn_if_seen("This model", rows, noun, "Any others also get scores of their own.", verb="is")

    def describe(split: str, predictions: Sequence[Any]) -> Scores:
        """Count a split's rows that were trained on, and score the rest."""
        return describe_seen(seen[split], partial(cast(ScoredByRow, task.splits[split]).score_rows, predictions))

    return held_out._replace(
        fingerprints=fingerprints.to_bytes(),
        has_private_lineage=lineage.is_private,
        seen_splits=[split for split, rows in seen.items() if rows is not None and rows.any()],
        describe_seen=describe,
    )


def _build_task(
    config: TrainConfig, corpora: Mapping[str, Dataset], earlier: list[RunIdentity], lineage: Lineage, cluster: Cluster
) -> Task:
    """Build the task, first on each node's main rank. Reading raw text may outlast --ddp_timeout."""
    build = partial(package_of(config.task).build, config, corpora, earlier, lineage.split_from)
    return cluster.local_main_first(build, heartbeat=bool(config.unlabelled_file))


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
    train_dataset: Data | None = None,
    validation_dataset: Data | None = None,
) -> dict[str, Any]:
    """Cross-validate, and return the contents of metrics.json. Under a launcher, call this on every process.

    Each fold is a run in a folder of its own, so finished folds are skipped when this is called again.
    """
    return cross_validate(config, folds, given_datasets(train=train_dataset, validation=validation_dataset))[0]


def cross_validate(config: TrainConfig, folds: int, given: Mapping[str, Data] = {}) -> tuple[dict[str, Any], bool]:
    """Train and score each fold. Return the metrics, and whether this is rank 0."""
    _check_crossval_options(config, folds)
    with showing_messages(), join_cluster(config) as cluster, ExitStack() as stack:
        runs = (_runs_to_resume(_fold_config(config, f"fold-{number + 1}"), cluster) for number in range(folds))
        begun = list(takewhile(bool, runs))
        earlier = begun[0] if begun else []
        stack.enter_context(earlier_commits(config, earlier, cluster))
        config = cluster.local_main_first(lambda: resolve_head(config, str(config.model_name_or_path)))
        lineage = cluster.on_main(lambda: find_lineage(replace(config, split_from=NO_RUN)))
        corpus, parts = cluster.local_main_first(lambda: _read_folds(config, folds, given, begun))
        cluster.on_main(lambda: _check_crossval_folders(config, folds))
        config = stack.enter_context(starting_model(config, parts[0].splits, earlier, cluster))
        private = cluster.on_main(lambda: has_private_data(config, given.values()))
        scores: list[Scores] = []
        out_of_fold = _OutOfFold(corpus)  # filled on rank 0 only
        for number, fold in enumerate(parts, 1):
            log.info(f"Fold {number} of {folds}")
            result = _train_fold(config, fold.splits, lineage, cluster, f"fold-{number}", private=private)
            if number == 1:
                cluster.on_main(lambda: _delete_crossval_results(config, folds))
            scores.append(result.metrics["test"])
            if config.task == "ner":
                cluster.on_main(partial(out_of_fold.add, result.model_dir, fold, config))
        metrics = cluster.on_main(lambda: _write_crossval_results(config, scores, out_of_fold, private))
    return metrics, cluster.is_main


class _Fold(NamedTuple):
    """One fold of a cross-validation."""

    rows: RowMask  # of the whole corpus. Those with gold labels are its test split
    splits: dict[str, Dataset]


class _OutOfFold:
    """What the folds' models make of each sentence of their own fold."""

    def __init__(self, corpus: Dataset) -> None:
        self.corpus = corpus
        self.qualities: dict[int, LabelQuality] = {}  # by row
        self.is_tested = np.zeros(len(corpus), np.bool_)
        self.seen: RowMask | None = None

    def add(self, model: Path, fold: _Fold, config: TrainConfig) -> None:
        """Record how much a fold's model doubts each sentence's labels, and whether it trained on the sentence."""
        with silenced():  # the fold's run has said which types are not scored
            corpus = for_scoring(self.corpus, types_to_excuse(str(model), config), config, "training")
        part, predictor = select_rows(corpus, fold.rows), Predictor(str(model), **inference_options(config))
        self.qualities.update(zip(column(part, SOURCE_ROW), assess_labels(predictor, part), strict=True))
        self.is_tested[list(column(fold.splits["test"], SOURCE_ROW))] = True
        if (seen := seen_by(str(model), part)) is not None:
            self.seen = np.zeros(len(self.corpus), np.bool_) if self.seen is None else self.seen
            self.seen[fold.rows] = seen

    def in_order(self) -> list[LabelQuality]:
        return [self.qualities[row] for row in sorted(self.qualities)]

    def pooled_scores(self) -> Scores:
        """Score all the folds' test sentences together."""
        score = partial(score_qualities, self.corpus, self.in_order())
        if (seen := self.seen) is None:
            return score(self.is_tested) | {"seen_in_training": None}
        return score(self.is_tested) | describe_seen(seen[self.is_tested], lambda _: score(self.is_tested & ~seen))


def _check_crossval_options(config: TrainConfig, folds: int) -> None:
    """Refuse a bad number of folds, and the options of `train` that cross-validation cannot use."""
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"--folds cannot be {folds!r}. It takes a whole number from 2 up, such as 5.")
    if config.test_file:
        raise InputError("Each fold is tested on its own part of the training data. Drop --test_file.")
    if config.states_earlier_run:
        raise InputError("Each record is tested in one fold and trained on in the others. Drop --split_from.")
    if config.push_to_hub:
        raise InputError("The folds' models are for measuring. Drop --push_to_hub, and upload a model from `train`.")


def _read_folds(
    config: TrainConfig, folds: int, given: Mapping[str, Data], begun: list[list[RunIdentity]]
) -> tuple[Dataset, list[_Fold]]:
    """Read the training corpus, and return it with its folds. Given validation data serves every fold.

    `begun` has the runs that each fold may resume. If an earlier release began those, its folds are kept.
    """
    corpora, as_released, refusal = _read_run_data(config, given, may_resume=bool(begun))
    if "train" not in corpora:
        raise InputError("The folds are parts of labelled data, and there is none. Pass --train_file.")
    if "test" in corpora:
        log.info("The test split is not used: each fold is tested on its own part of the training split.")
    if "validation" in corpora:
        config = replace(config, holdout_fraction=0)

    def splits_of(data: Mapping[str, Dataset], masks: Mapping[str, RowMask]) -> dict[str, Dataset]:
        return select_splits(data["train"], masks) | {name: data[name] for name in data if name == "validation"}

    def count_resumed(data: Mapping[str, Dataset], masks: list[dict[str, RowMask]]) -> int:
        """Count the folds that began on these rows. Two rules may agree on the first fold and differ on the next."""
        return sum(
            bool(_run_with_split(splits_of(data, its), runs, config))
            for its, runs in zip(masks, begun, strict=False)
            if all(mask.any() for mask in its.values())
        )

    rows, masks = split_into_folds(corpora["train"], config, folds)
    if (resumed := count_resumed(corpora, masks)) < len(begun):
        released = split_into_folds_as_released(as_released["train"], config, folds)
        if count_resumed(as_released, released) > resumed:
            corpora, rows, masks = as_released, [fold["test"] for fold in released], released
        elif refusal and not resumed:
            raise refusal
    return corpora["train"], [_Fold(own, splits_of(corpora, its)) for own, its in zip(rows, masks, strict=True)]


def _fold_config(config: TrainConfig, fold: str) -> TrainConfig:
    """Return the options of one fold's run, whose output and checkpoints go in subfolders named `fold`."""
    checkpoints = config.checkpoint_dir and Path(config.checkpoint_dir, fold)
    config = replace(config, output_dir=Path(config.output_dir, fold), checkpoint_dir=checkpoints)
    return _apply_rehearsal_limits(config)


def _train_fold(
    config: TrainConfig, corpora: Mapping[str, Dataset], lineage: Lineage, cluster: Cluster, fold: str, *, private: bool
) -> TrainResult:
    """Train and test a model on one fold's splits, in the subfolder named `fold`."""
    config = _fold_config(config, fold)
    hardware = inspect_hardware(config, cluster)
    task = _build_task(config, corpora, _runs_to_resume(config, cluster), lineage, cluster)
    held_out = _with_fingerprints(HeldOut(), task, config, corpora, lineage, cluster)
    return _run_engine(task, config, cluster, hardware, held_out, fold=fold, private=private)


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


def _write_crossval_results(
    config: TrainConfig, scores: Sequence[Scores], out_of_fold: _OutOfFold, private: bool
) -> dict[str, Any]:
    """Summarise the folds' scores, write metrics.json and, for NER, audit.jsonl, and return the metrics."""
    metrics: dict[str, Any] = {"folds": scores}
    for name in scores[0]:
        values = [fold[name] for fold in scores if isinstance(fold.get(name), float)]
        if len(values) == len(scores):
            metrics |= {f"{name}_mean": statistics.fmean(values), f"{name}_std": statistics.stdev(values)}
    counts = [fold.get("seen_in_training") for fold in scores]
    metrics["seen_in_training"] = sum(filter(None, counts)) or (None if None in counts else 0)
    files = {}
    if qualities := out_of_fold.in_order():
        metrics["pooled"] = out_of_fold.pooled_scores()
        lines = (
            json_line(finding) + "\n" for finding in rank_by_doubt(out_of_fold.corpus, qualities, out_of_fold.seen)
        )
        files[AUDIT] = "".join(lines).encode(errors="backslashreplace")
    record = _open_crossval_record(config, len(scores))
    with writing_to(record.folder):
        record.begin({"folds": len(scores)})
        record.remove_drafts()
        record.write({**files, METRICS_FILE: json_bytes(metrics)}, [AUDIT] if private else [])
    return metrics
