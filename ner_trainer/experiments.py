"""`crossval`: a run for each fold, each in a folder of its own, so that finished ones are skipped."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from ner_trainer.auditing import Opinion, opinions_of, ranked
from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory, column
from ner_trainer.data.holdout import SOURCE_ROW, deal_folds
from ner_trainer.data.inputs import has_private_data
from ner_trainer.data.splits import read_splits
from ner_trainer.engine.distributed.process_group import join_cluster
from ner_trainer.engine.saving.output_dir import OutputDir
from ner_trainer.engine.saving.record import METRICS, RECORD, RunRecord
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.storage import json_bytes, json_line, refusing_unwritable, writing_to
from ner_trainer.tasks.ner.metric import score_corpus
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.saved_head import with_head_settled
from ner_trainer.training import config_of_part, train_on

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
        config = cluster.local_main_first(lambda: with_head_settled(config, str(config.model_name_or_path)))
        corpus, dealt = cluster.local_main_first(lambda: _read_folds(config, folds, given))
        cluster.on_main(lambda: _check_folders(config, folds))
        private = cluster.on_main(lambda: has_private_data(config, given.values()))
        scores: list[Scores] = []
        opinions: dict[int, Opinion] = {}  # by row of the corpus, on rank 0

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
    config: TrainConfig, corpus: Dataset, scores: Sequence[Scores], by_row: Mapping[int, Opinion], private: bool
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
