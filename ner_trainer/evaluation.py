"""`evaluate` and `score`: a model, or its predictions, against labelled data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from datasets import Dataset
from pandas import DataFrame

from ner_trainer.config import GENERATION_OPTIONS, TASKS, PathLike, TrainConfig
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory, count_entities, entities_in, load_corpus
from ner_trainer.data.inputs import is_private
from ner_trainer.data.labels.mapping import suggest_label_map
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, ReadOptions
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.keywords import RUNNING_OPTIONS, config_of, model_name
from ner_trainer.report import Details, sample_of, scores_report
from ner_trainer.report.analysis import analyse
from ner_trainer.report.destination import check_report_path, write_report
from ner_trainer.report.training_data import training_data
from ner_trainer.tasks import SavedModel, package_of, task_of
from ner_trainer.tasks.ner.alignment import align
from ner_trainer.tasks.ner.bootstrap import Bootstrap
from ner_trainer.tasks.ner.metric import Scorer
from ner_trainer.tasks.ner.predictor import Chooser, Predictor, check_choice_for
from ner_trainer.tasks.ner.saved_head import with_head_settled
from ner_trainer.tasks.ner.scoring import ProbabilityScorer, readings_of
from ner_trainer.tasks.settings import stated_columns

EVALUATE_OPTIONS = [*READ_OPTIONS, *GENERATION_OPTIONS, *RUNNING_OPTIONS, "train_file"]

Labelled: TypeAlias = PathLike | InMemory | Sequence[Mapping[str, Any]]  # the last as `predict` returns


def evaluate(
    model: PathLike,
    data: PathLike | InMemory,
    *,
    report: PathLike | None = None,
    threshold: float = 0,
    min_precision: float | None = None,
    **options: Any,
) -> Scores:
    """A model's scores on a file, folder, data set or DataFrame. `report` names an HTML file to write too.

    `threshold` and `min_precision` leave out entities as in `predict`. The other options are the command's.
    """
    config, name = config_of("evaluate", options, EVALUATE_OPTIONS), model_name(model)
    if report:
        report = Path(os.path.expanduser(report))  # noqa: PTH111
        check_report_path(report, [data, config.train_file, config.label_names])
    elif config.train_file:
        raise InputError("--train_file is only read for the report. Add --report FILE, or drop it.")
    with showing_messages():
        config = _suited_to(name, config, threshold, min_precision)
        # The files are read first, so that their faults come before the model loads.
        corpus = load_corpus(data, replace(ReadOptions.of(config).held_out, role="gold"))
        private = bool(report) and is_private([data], ReadOptions.of(config))
        given = load_splits(replace(config, holdout_fraction=0), {})["train"] if config.train_file else None
        saved = package_of(config.task).load(name, config)
        if isinstance(saved, Predictor):
            training = (lambda: given or training_data(name)) if report else None
            scores, details = _of_entities(saved, corpus, saved.chooser(threshold, min_precision), training)
        else:
            scores, details = _of_another_task(saved, corpus) if report else (saved.evaluate(corpus), None)
        if report:
            file = None if isinstance(data, InMemory) else os.fspath(data)
            limits = {"threshold": threshold, "min_precision": min_precision}
            write_report(Path(report), scores_report(name, file, scores, details, limits), private=private)
    return scores


def score(
    gold: Labelled,
    predicted: Labelled,
    *,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> Scores:
    """The scores of predictions for the same text as `gold`, however it is cut. It takes the reading options."""
    reading = ReadOptions.of(config_of("score", options, ENTITY_READ_OPTIONS))
    with showing_messages():
        right = read_labels(gold, reading, "gold", gold_column, "the gold data")
        found = read_labels(predicted, reading, "predicted", predicted_column, "the predicted data")
        warn_of_other_types(right, found)
        scorer = Scorer(Bootstrap.of(right))
        for sentence in align(right, found):
            scorer.add(*sentence)
        return scorer.scores()


def read_labels(
    source: Labelled, options: ReadOptions, role: Literal["gold", "predicted"], column: str | None, name: str
) -> Dataset:
    column = column or options.label_column_name
    options = replace(options, role=role, label_column_name=column, column_flag=f"--{role}_column")
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not all(isinstance(record, Mapping) for record in source):
            raise InputError(f"{name} is a list, but not of dicts. Pass what predict() returns, a path or a table.")
        return load_corpus(DataFrame(list(source), dtype=object), options, name)
    return load_corpus(source, options, name)


def warn_of_other_types(gold: Dataset, predicted: Dataset) -> None:
    expected, found = count_entities(gold).keys(), count_entities(predicted).keys()
    if (missed := expected - found) and (strays := found - expected):
        log.warning(
            f"Only the gold labels have {', '.join(sorted(missed))}, and only the predictions "
            f"{', '.join(sorted(strays))}. {suggest_label_map(missed, strays)}"
        )


def _of_entities(
    predictor: Predictor, corpus: Dataset, choose: Chooser, training: Callable[[], Dataset | None] | None
) -> tuple[Scores, Details]:
    """`training` is given for a report, and finds the model's training data."""
    readings, scorer, analysis = readings_of(predictor, corpus), ProbabilityScorer(corpus), None
    if training:
        analysis = analyse(corpus, readings, predictor.codec.types, training(), choose, scorer)
        analysis.is_calibrated = predictor.calibration is not None
    else:
        for gold, reading in zip(entities_in(corpus), readings, strict=True):
            scorer.add_probable(gold, choose(reading))
    scores = scorer.scores()
    if scores["support"] and not scorer.reliability.bins():
        log.warning(
            f"THE MODEL PREDICTS NO ENTITIES in the evaluation data, which has {scores['support']:,}. "
            "It has learnt too little, or the threshold is too high."
        )
    return scores, analysis


def _of_another_task(saved: SavedModel, corpus: Dataset) -> tuple[Scores, Details]:
    examples, predictions = saved.predict(corpus)
    return examples.score(predictions), sample_of(examples, predictions)


def _suited_to(model: str, config: TrainConfig, threshold: float, min_precision: float | None) -> TrainConfig:
    config = with_head_settled(replace(config, task=task_of(model, config)), model)
    if config.task == "ner":
        check_choice_for(model, threshold, min_precision)
    elif threshold or min_precision is not None:
        raise InputError(
            f"{model} {TASKS[config.task].purpose} and finds no entities. Drop --threshold and --min_precision."
        )
    return config if config.text_column_name or config.label_column_name else _with_columns_of_training(model, config)


def _with_columns_of_training(model: str, config: TrainConfig) -> TrainConfig:
    columns: dict[str, Any] = stated_columns(model)
    listed = ",".join(columns.values())
    if any(name.strip().isdigit() for name in listed.split(",")):
        raise InputError(
            f"{model} was trained on the columns {listed}, and numbers may mean others in this file. "
            "State them again, with --text_column_name SOURCE,TARGET."
        )
    if columns:
        log.info(f"The columns are as in training: {listed}. For others, pass --text_column_name.")
    return replace(config, **columns)
