"""`evaluate`, `score`, `compare` and `audit`: a model, or its predictions, against labelled data."""

import gc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
    config_from_keywords,
    inference_options,
    model_name,
)
from ner_trainer.console import counted, format_score, log, showing_messages
from ner_trainer.data.corpus import (
    InMemory,
    LabelledText,
    column,
    count_entities,
    ids_in,
    load_corpus,
    rows_in,
)
from ner_trainer.data.inputs import is_private
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, RECORD_VERSION, VERSION_KEY, ReadOptions
from ner_trainer.data.spans import Span, span_as_json
from ner_trainer.data.splits import load_splits
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.report import Details, check_report_path, sample_outputs, scores_report, write_report
from ner_trainer.report.errors import analyse, find_training_data, warn_if_trained_on
from ner_trainer.tasks import package_of, read_config, saved_column_options, task_of
from ner_trainer.tasks.ner.head import head_of, resolve_head
from ner_trainer.tasks.ner.metrics import ALPHA, Bootstrap, Scorer, Tally, align, by_sentence, compare_tallies
from ner_trainer.tasks.ner.scoring import ProbabilityScorer, predict_corpus
from ner_trainer.tasks.ner.tagger import EntityFilter, Predictor, check_filter_for
from ner_trainer.tasks.streams import Output

EVALUATE_OPTIONS = [*READ_OPTIONS, *GENERATION_OPTIONS, *RUNNING_OPTIONS, "train_file"]
TAGGER_OPTIONS = [*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS]  # of `compare` and `audit`, which take only NER models
# No model on the hub has such a name, so a mistyped file is not looked for there.
_DATA_FILE_NAME = re.compile(r"[*?[]|\.(?:jsonl?|[ct]sv|txt|conll\w*|iob\w?|bio\w*|parquet|arrow|xlsx|spacy|gz)$", re.I)

Labelled: TypeAlias = PathLike | InMemory | Sequence[Mapping[str, Any]]  # the last is what `predict` returns


def evaluate(
    model: PathLike,
    data: PathLike | InMemory,
    *,
    report: PathLike | None = None,
    threshold: float = 0,
    min_precision: float | None = None,
    **options: Any,
) -> Scores:
    """Score a model on a file, folder, data set or DataFrame. `report` names an HTML file to write too.

    `threshold` and `min_precision` leave out entities as in `predict`. The other options are the command's.
    """
    config, name = config_from_keywords("evaluate", options, EVALUATE_OPTIONS), model_name(model)
    if report:
        report = Path(os.path.expanduser(report))  # noqa: PTH111
        check_report_path(report, [data, config.train_file, config.label_names])
    elif config.train_file:
        raise InputError("--train_file is only read for the report. Add --report FILE, or drop it.")
    with showing_messages():
        config = _config_for_model(name, config, threshold, min_precision)
        # The files are read first, so that their faults come before the model loads.
        corpus = load_corpus(data, replace(ReadOptions.of(config).held_out, role="gold"))
        private = bool(report) and is_private([data], ReadOptions.of(config))
        train_data = load_splits(replace(config, holdout_fraction=0), {})["train"] if config.train_file else None
        saved = package_of(config.task).load(name, config)
        if isinstance(saved, Predictor):
            choose = saved.make_filter(threshold, min_precision)
            if report and not train_data:
                train_data = find_training_data(name)
            scores, details = _score_tagger(saved, corpus, choose, train_data, for_report=bool(report))
        elif report:
            examples, predictions = saved.predict(corpus)
            scores, details = examples.score(predictions), sample_outputs(examples, predictions)
        else:
            scores, details = saved.evaluate(corpus), None
        if report:
            file = None if isinstance(data, InMemory) else os.fspath(data)
            limits = {"threshold": threshold, "min_precision": min_precision}
            write_report(Path(report), scores_report(name, file, scores, details, limits), private=private)
    return scores


def _config_for_model(model: str, config: TrainConfig, threshold: float, min_precision: float | None) -> TrainConfig:
    """Fill in the task, head and columns from a saved model, and refuse thresholds that it cannot apply."""
    config = resolve_head(replace(config, task=task_of(model, config)), model)
    if config.task == "ner":
        check_filter_for(model, threshold, min_precision)
    elif threshold or min_precision is not None:
        raise InputError(
            f"{model} {TASKS[config.task].purpose} and finds no entities. Drop --threshold and --min_precision."
        )
    return config if config.text_column_name or config.label_column_name else _with_training_columns(model, config)


def _with_training_columns(model: str, config: TrainConfig) -> TrainConfig:
    """Set the column options to those that the model was trained with. Refuse if they were column numbers."""
    columns: dict[str, Any] = saved_column_options(model)
    listed = ",".join(columns.values())
    if any(name.strip().isdigit() for name in listed.split(",")):
        raise InputError(
            f"{model} was trained on the columns {listed}, and numbers may mean others in this file. "
            "State them again, with --text_column_name SOURCE,TARGET."
        )
    if columns:
        log.info(f"The columns are as in training: {listed}. For others, pass --text_column_name.")
    return replace(config, **columns)


def _score_tagger(
    predictor: Predictor, corpus: Dataset, choose: EntityFilter, train_data: Dataset | None, *, for_report: bool
) -> tuple[Scores, Details]:
    """Run an NER model on a corpus and return its scores, with an analysis of its errors if `for_report`."""
    predictions, scorer, analysis = predict_corpus(predictor, corpus), ProbabilityScorer(corpus), None
    if for_report:
        analysis = analyse(corpus, predictions, predictor.codec.types, train_data, choose, scorer)
        analysis.is_calibrated = predictor.calibration is not None
    else:
        for text, prediction in predictions:
            scorer.add_text(text, choose(prediction))
    scores = scorer.scores()
    if scores["support"] and not scorer.reliability.bins():
        log.warning(
            f"THE MODEL PREDICTS NO ENTITIES in the evaluation data, which has {scores['support']:,}. "
            "It has learnt too little, or the threshold is too high."
        )
    return scores, analysis


def score(
    gold: Labelled,
    predicted: Labelled,
    *,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> Scores:
    """Score predictions against `gold`: the same text, however it is tokenized. It takes the reading options."""
    read_options = ReadOptions.of(config_from_keywords("score", options, ENTITY_READ_OPTIONS))
    with showing_messages():
        corpus = _read_labels(gold, read_options, "gold", gold_column, "the gold data")
        predictions = _read_labels(predicted, read_options, "predicted", predicted_column, "the predicted data")
        _warn_of_mismatched_types(corpus, predictions)
        scorer = Scorer(Bootstrap.of(corpus))
        for sentence in align(corpus, predictions):
            scorer.add(*sentence)
        return scorer.scores()


def _read_labels(
    source: Labelled, options: ReadOptions, role: Literal["gold", "predicted"], column: str | None, name: str
) -> Dataset:
    """Read gold or predicted labels from a path, a table or a list of dicts. Messages call a table `name`."""
    column = column or options.label_column_name
    options = replace(options, role=role, label_column_name=column, column_flag=f"--{role}_column")
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not all(isinstance(record, Mapping) for record in source):
            raise InputError(f"{name} is a list, but not of dicts. Pass what predict() returns, a path or a table.")
        return load_corpus(DataFrame(list(source), dtype=object), options, name)
    return load_corpus(source, options, name)


def _warn_of_mismatched_types(gold: Dataset, predicted: Dataset) -> None:
    """Warn where each side has entity types that the other lacks, which suggests that they name them differently."""
    expected, found = count_entities(gold).keys(), count_entities(predicted).keys()
    if (missed := expected - found) and (spurious := found - expected):
        log.warning(
            f"Only the gold labels have {', '.join(sorted(missed))}, and only the predictions "
            f"{', '.join(sorted(spurious))}. {suggest_label_map(missed, spurious)}"
        )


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
    """Return B's F1 minus A's, with its 95% interval and p-value, overall and by type.

    Each is a model or its predictions. `by_sentence` ignores the gold data's documents.
    The other options are the command's.
    """
    config = config_from_keywords("compare", options, TAGGER_OPTIONS)
    systems = {"A": a, "B": b}
    with showing_messages():
        models = {side: model for side, system in systems.items() if (model := _as_model_name(system))}
        for model in models.values():
            _require_tagger(model)
            config = resolve_head(config, model)
        read_options = ReadOptions.of(config)
        corpus = _read_labels(gold, read_options, "gold", gold_column, "the gold data")
        bootstrap = Bootstrap(np.zeros(len(corpus), np.int64)) if by_sentence else Bootstrap.of(corpus)
        tallies = {side: Tally(bootstrap) for side in systems}
        for side in sorted(systems.keys() - models.keys()):  # first, so that their faults come before a model loads
            predicted = _read_labels(systems[side], read_options, "predicted", predicted_column, f"the data set {side}")
            _warn_of_mismatched_types(corpus, predicted)
            for sentence in align(corpus, predicted):
                tallies[side].add(sentence.gold, sentence.predicted)
        for side, model in models.items():
            log.info(f"Running {side}, {model}")
            warn_if_trained_on(model, corpus, "That flatters it. Compare on data that neither model has seen.")
            _tally_model(model, config, corpus, tallies[side])
            gc.collect()  # free this model's weights before the next one loads
    comparison = compare_tallies(tallies["A"], tallies["B"])
    return {**comparison, "verdict": _describe_comparison(comparison, bootstrap)}


def _as_model_name(system: Labelled) -> str | None:
    """Return the folder or hub name of the model that `system` names, or None if it is predictions."""
    if not isinstance(system, str | os.PathLike):
        return None
    path = os.path.expanduser(system)  # noqa: PTH111 (os.path answers "no" where pathlib raises)
    if any(os.path.isfile(f"{path}/{name}") for name in ("config.json", "model/config.json")):  # noqa: PTH113
        return path
    return None if os.path.exists(path) or _DATA_FILE_NAME.search(path) else path  # noqa: PTH110


def _require_tagger(model: str) -> None:
    """Refuse a model that has not been trained to find entities."""
    if (task := task_of(model)) != "ner":
        raise InputError(
            f"{model} {TASKS[task].purpose}, and `compare` takes only models that find entities. "
            "Run `evaluate` on each."
        )
    if not head_of(read_config(model)):
        raise InputError(f"{model} has not been trained to tag words. Train it first, or name a model that has.")


def _tally_model(model: str, config: TrainConfig, corpus: Dataset, tally: Tally) -> None:
    """Load a model, run it on the corpus, and add its predictions to `tally`."""
    for text, prediction in predict_corpus(Predictor(model, **inference_options(config)), corpus):
        for gold, predicted, _ in by_sentence(text, prediction.entities):
            tally.add(gold, predicted)


def _describe_comparison(comparison: dict[str, Any], bootstrap: Bootstrap) -> str:
    """Say in words which side is better, overall and by type, and what data that rests on."""
    low, high = map(format_score, comparison["interval"])
    figures = f"B's F1 minus A's is {format_score(comparison['difference'])}, 95% interval {low} to {high}"
    if is_real := comparison["p_value"] < ALPHA:
        winner = "B is better than A" if comparison["difference"] > 0 else "A is better than B"
        overall = f"{winner}, and the difference is real"
    else:
        overall = "This data shows no real difference between A and B"
    significant = {name: row["difference"] for name, row in comparison["per_type"].items() if row["p_value"] < ALPHA}
    by_type = []
    for side, sign in (("B", 1), ("A", -1)):
        if names := ", ".join(name for name, difference in significant.items() if sign * difference > 0):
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


class LabelQuality(NamedTuple):
    """How much a model doubts one sentence's labels, and what it predicts there."""

    doubt: float
    predicted: dict[Span, tuple[str, float, float]]  # in the user's record, with each one's text, score and probability


def audit(model: PathLike, data: PathLike | InMemory, **options: Any) -> list[Output]:
    """Rank every sentence by how much the model doubts its labels, the most doubtful first.

    It takes the reading options. For training data, use `crossval`.
    """
    return list(stream_audit(model_name(model), data, config_from_keywords("audit", options, TAGGER_OPTIONS)))


def stream_audit(model: str, data: PathLike | InMemory, config: TrainConfig) -> Iterator[Output]:
    """Run a model on labelled data, and return an iterator over its audit entries, the most doubtful first."""
    with showing_messages():
        config = resolve_head(config, model)
        corpus = load_corpus(data, replace(ReadOptions.of(config), role="gold"))
        predictor = Predictor(model, **inference_options(config))
        advice = "It has learnt their wrong labels too. To audit training data, run `ner-trainer crossval`."
        warn_if_trained_on(model, corpus, advice)
        return rank_by_doubt(corpus, list(assess_labels(predictor, corpus)))


def assess_labels(predictor: Predictor, corpus: Dataset) -> Iterator[LabelQuality]:
    """Run the model on a corpus, and yield for each sentence how much it doubts the gold labels."""
    for text, prediction in predict_corpus(predictor, corpus):
        scores, probabilities = prediction.entities, predictor.probabilities(prediction)
        doubts = prediction.doubt(text.entities).worst_by_row(text.row_starts)
        for doubt, spans in zip(doubts, text.by_row(scores), strict=True):
            figures = ((text.text[span.start : span.end], scores[span], probabilities[span]) for span in spans)
            yield LabelQuality(
                doubt, dict(zip((span.shifted(text.text_start) for span in spans), figures, strict=True))
            )


def rank_by_doubt(corpus: Dataset, qualities: Sequence[LabelQuality]) -> Iterator[Output]:
    """Yield an audit entry for each sentence, with its file, line and id, the most doubtful first."""
    order = np.argsort([-quality.doubt for quality in qualities], kind="stable").tolist()
    rows = corpus.select(order, keep_in_memory=True)
    places = zip(column(rows, "file"), column(rows, "line"), ids_in(rows), strict=True)
    for number, (file, line, record_id), row in zip(order, places, rows_in(rows), strict=True):
        own_id = {} if record_id is None else {"id": record_id}
        yield {
            "file": file,
            "line": line,
            **own_id,
            **_audit_entry(row, qualities[number]),
            VERSION_KEY: RECORD_VERSION,
        }


def _audit_entry(row: LabelledText, quality: LabelQuality) -> Output:
    """Return a sentence's text, doubt, and gold and predicted entities. Offsets count the user's whole record."""
    gold = [span_as_json(span, row.text, row.text_start) for span in row.entities]
    predicted = [
        {
            "start": start,
            "end": end,
            "text": text,
            "label": name,
            "score": round(score, 4),
            "probability": round(likely, 4),
        }
        for (start, end, name), (text, score, likely) in quality.predicted.items()
    ]
    place = {"text": row.text, "text_start": row.text_start}
    return place | {"doubt": round(quality.doubt, 6), "gold": gold, "predicted": predicted}
