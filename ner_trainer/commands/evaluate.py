"""MERGED."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from datasets import Dataset
from pandas import DataFrame

from ner_trainer.config import (
    GENERATION_OPTIONS,
    RUNNING_OPTIONS,
    TASKS,
    PathLike,
    TrainConfig,
    config_of,
    inference_options,
    model_name,
)
from ner_trainer.console import counted, format_score, log, showing_messages
from ner_trainer.data.corpus import InMemory, column, count_entities, entities_in, ids_in, load_corpus
from ner_trainer.data.inputs import is_private
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, ReadOptions
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import load_splits
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.report import Details, check_report_path, sample_of, scores_report, write_report
from ner_trainer.report.errors import analyse, training_data, warn_if_trained_on
from ner_trainer.tasks import SavedModel, package_of, read_config, stated_columns, task_of
from ner_trainer.tasks.ner.head import head_of, resolve_head
from ner_trainer.tasks.ner.metrics import LEVEL, Bootstrap, Scorer, Tally, align, compare_tallies
from ner_trainer.tasks.ner.scoring import ProbabilityScorer, readings_of
from ner_trainer.tasks.ner.tagger import Chooser, Predictor, check_choice_for
from ner_trainer.tasks.streams import Output

# --- was evaluation.py
# `evaluate` and `score`: a model, or its predictions, against labelled data.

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
    config = resolve_head(replace(config, task=task_of(model, config)), model)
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


# --- was comparison.py
# `compare`: whether one of two models, or of two sets of predictions, is really the better one.

# No model on the hub is named so, and a mistyped file must not be looked for there.
_NAMES_DATA = re.compile(r"[*?[]|\.(?:jsonl?|[ct]sv|txt|conll\w*|iob\w?|bio\w*|parquet|arrow|xlsx|spacy|gz)$", re.I)


def compare(
    a: Labelled,
    b: Labelled,
    gold: Labelled,
    *,
    by_sentence: bool = False,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """B's F1 minus A's, with its 95% interval and p-value, overall and by type. Each is a model or its predictions.

    `by_sentence` ignores the gold data's documents. The other options are the command's.
    """
    config, systems = config_of("compare", options, [*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS]), {"A": a, "B": b}
    with showing_messages():
        models = {side: model for side, system in systems.items() if (model := _model_in(system))}
        for model in models.values():
            _require_tagger(model)
            config = resolve_head(config, model)
        reading = ReadOptions.of(config)
        corpus = read_labels(gold, reading, "gold", gold_column, "the gold data")
        bootstrap = Bootstrap(np.zeros(len(corpus), np.int64)) if by_sentence else Bootstrap.of(corpus)
        tallies = {side: Tally(bootstrap) for side in systems}
        for side in sorted(systems.keys() - models.keys()):  # first, so that their faults come before a model loads
            predicted = read_labels(systems[side], reading, "predicted", predicted_column, f"the data set {side}")
            warn_of_other_types(corpus, predicted)
            for sentence in align(corpus, predicted):
                tallies[side].add(sentence.gold, sentence.predicted)
        for side, model in models.items():
            log.info(f"Running {side}, {model}")
            warn_if_trained_on(model, corpus, "That flatters it. Compare on data that neither model has seen.")
            _run(model, config, corpus, tallies[side])
            gc.collect()  # its weights go before the next model's come
    found = compare_tallies(tallies["A"], tallies["B"])
    return {**found, "verdict": _verdict(found, bootstrap)}


def _model_in(system: Labelled) -> str | None:
    """None for predictions."""
    if not isinstance(system, str | os.PathLike):
        return None
    path = os.path.expanduser(system)  # noqa: PTH111 (os.path answers "no" where pathlib raises)
    if any(os.path.isfile(f"{path}/{name}") for name in ("config.json", "model/config.json")):  # noqa: PTH113
        return path
    return None if os.path.exists(path) or _NAMES_DATA.search(path) else path  # noqa: PTH110


def _require_tagger(model: str) -> None:
    if (task := task_of(model)) != "ner":
        raise InputError(
            f"{model} {TASKS[task].purpose}, and `compare` takes only models that find entities. "
            "Run `evaluate` on each."
        )
    if not head_of(read_config(model)):
        raise InputError(f"{model} has not been trained to tag words. Train it first, or name a model that has.")


def _run(model: str, config: TrainConfig, corpus: Dataset, tally: Tally) -> None:
    readings = readings_of(Predictor(model, **inference_options(config)), corpus)
    for gold, reading in zip(entities_in(corpus), readings, strict=True):
        tally.add(gold, reading.entities)


def _verdict(found: dict[str, Any], bootstrap: Bootstrap) -> str:
    low, high = map(format_score, found["interval"])
    figures = f"B's F1 minus A's is {format_score(found['difference'])}, 95% interval {low} to {high}"
    if is_real := found["p_value"] < LEVEL:
        overall = (
            f"{'B is better than A' if found['difference'] > 0 else 'A is better than B'}, and the difference is real"
        )
    else:
        overall = "This data shows no real difference between A and B"
    by_type = []
    for side, sign in (("B", 1), ("A", -1)):
        real = (
            name for name, row in found["per_type"].items() if row["p_value"] < LEVEL and sign * row["difference"] > 0
        )
        if names := ", ".join(real):
            by_type.append(f"{side} is better on {names}")
    types = "By type, " + ", and ".join(by_type) if by_type else "No single type shows a real difference"
    basis = counted(len(bootstrap.group_of), "sentence")
    if bootstrap.by_document:
        basis += f", resampled as {bootstrap.documents:,} documents or single records"
    elif bootstrap.documents > 1:
        basis += f" in only {bootstrap.documents} documents"
        basis += "" if is_real else " (if those are just parts of one shuffled set, pass --by_sentence)"
    return (
        f"{overall} ({figures}). {types}. This rests on {basis}, and does not cover the variation between "
        "training seeds: the same recipe, trained again, may differ as much."
    )


# --- was auditing.py
# `audit`: labelled sentences, ranked by how much a model doubts their labels.


class LabelQuality(NamedTuple):
    """A model's, of one labelled sentence."""

    doubt: float
    predicted: dict[Span, tuple[float, float]]  # with each one's score and probability


def audit(model: PathLike, data: PathLike | InMemory, **options: Any) -> list[Output]:
    """Every sentence, the most doubtful first. It takes the reading options. For training data, use `crossval`."""
    allowed = [*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS]
    return list(stream_audit(model_name(model), data, config_of("audit", options, allowed)))


def stream_audit(model: str, data: PathLike | InMemory, config: TrainConfig) -> Iterator[Output]:
    with showing_messages():
        config = resolve_head(config, model)
        corpus = load_corpus(data, replace(ReadOptions.of(config), role="gold"))
        predictor = Predictor(model, **inference_options(config))
        advice = "It has learnt their wrong labels too. To audit training data, run `ner-trainer crossval`."
        warn_if_trained_on(model, corpus, advice)
        return ranked(corpus, list(opinions_of(predictor, corpus)))


def opinions_of(predictor: Predictor, corpus: Dataset) -> Iterator[LabelQuality]:
    for gold, reading in zip(entities_in(corpus), readings_of(predictor, corpus), strict=True):
        likely = predictor.probabilities(reading)
        yield LabelQuality(
            reading.doubt(gold), {span: (score, likely[span]) for span, score in reading.entities.items()}
        )


def ranked(corpus: Dataset, opinions: Sequence[LabelQuality]) -> Iterator[Output]:
    order = np.argsort([-opinion.doubt for opinion in opinions], kind="stable").tolist()
    rows = corpus.select(order, keep_in_memory=True)
    places = zip(column(rows, "file"), column(rows, "line"), ids_in(rows), strict=True)
    labelled = zip(column(rows, "tokens"), entities_in(rows), strict=True)
    for number, (file, line, record_id), (words, gold) in zip(order, places, labelled, strict=True):
        own_id = {} if record_id is None else {"id": record_id}
        yield {"file": file, "line": line, **own_id, **_finding(words, gold, opinions[number])}


def _finding(words: list[str], gold: list[Span], opinion: LabelQuality) -> Output:
    text, starts = " ".join(words), list(accumulate((len(word) + 1 for word in words), initial=0))

    def entity(span: Span) -> Output:
        start, end = starts[span.start], starts[span.end] - 1
        return {"start": start, "end": end, "text": text[start:end], "label": span.type}

    predicted = [
        {**entity(span), "score": round(score, 4), "probability": round(probability, 4)}
        for span, (score, probability) in opinion.predicted.items()
    ]
    return {"text": text, "doubt": round(opinion.doubt, 6), "gold": list(map(entity, gold)), "predicted": predicted}
