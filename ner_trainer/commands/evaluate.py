"""`evaluate` and `audit`: a model against labelled data."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from datasets import Dataset

from ner_trainer.commands.earlier_runs import find_training_data, seen_by
from ner_trainer.config import (
    GENERATION_OPTIONS,
    RUNNING_OPTIONS,
    TASKS,
    PathLike,
    TrainConfig,
    config_from_keywords,
    list_paths,
)
from ner_trainer.console import counted, format_score, log, showing_messages
from ner_trainer.data.corpus import (
    Data,
    LabelledText,
    column,
    ids_in,
    load_corpus,
    reviewed_rows,
    rows_in,
    texts_in,
)
from ner_trainer.data.discovery import paths_in
from ner_trainer.data.fingerprints import RowMask, describe_seen
from ner_trainer.data.inputs import is_private
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, RECORD_VERSION, VERSION_KEY, ReadOptions
from ner_trainer.data.spans import ANY_TYPE, Span, outermost, span_as_json
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.report import Details, check_report_path, sample_outputs, scores_report, write_report
from ner_trainer.report.errors import analyse
from ner_trainer.tasks import Model, Output, ScoredByRow, package_of, read_config, saved_column_options, task_of
from ner_trainer.tasks.ner.calibration import RecallFit
from ner_trainer.tasks.ner.examples import ProbabilityScorer, predict_corpus
from ner_trainer.tasks.ner.head import resolve_head
from ner_trainer.tasks.ner.incomplete import for_scoring, types_to_excuse
from ner_trainer.tasks.ner.metrics import Scorer, score_texts
from ner_trainer.tasks.ner.predictor import Predictor, check_filter_for, choose_types, load_codec
from ner_trainer.tasks.ner.tagger import (
    Limits,
    Tagger,
    limits_of,
    load_predictor,
    load_tagger,
    model_argument,
    terms_of,
)

EVALUATE_OPTIONS = [*READ_OPTIONS, *GENERATION_OPTIONS, *RUNNING_OPTIONS, "train_file"]
AUDIT_OPTIONS = [*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS]
MAX_SEEN_BY_CHANCE = 0.1  # the share of held-out sentences that may be stock phrases


def evaluate(
    model: PathLike | Tagger,
    data: Data,
    *,
    report: PathLike | None = None,
    threshold: float = 0,
    min_precision: float | None = None,
    min_recall: float | None = None,
    types: str | Sequence[str] | None = None,
    **options: Any,
) -> Scores:
    """Score a model on a file, folder, data set or DataFrame. `report` names an HTML file to write too.

    `threshold`, `min_precision` and `min_recall` choose the entities as in `predict`. With `types`, only entities of
    those count, as only they are masked by `redact`. The other options are the command's.
    """
    config = config_from_keywords("evaluate", options, EVALUATE_OPTIONS)
    name, files = model_argument(model, config), paths_in(data)
    if report and terms_of(name):
        raise InputError("The report analyses a model's own errors. Pass a Tagger without terms, or drop report=.")
    if report:
        report = Path(os.path.expanduser(report))  # noqa: PTH111
        check_report_path(report, [*files, *config.train_files, *list_paths(config.corrections), config.label_names])
    elif config.train_file:
        raise InputError("--train_file is only read for the report. Add --report FILE, or drop it.")
    limits = limits_of(name, threshold=threshold, min_precision=min_precision, min_recall=min_recall)
    with showing_messages():
        config, chosen = _config_for_model(name, config), None
        if config.task == "ner":
            if types is not None:
                known = name.types if isinstance(name, Tagger) else load_codec(name, read_config(name)).types
                chosen = choose_types(types, known)
            check_filter_for(name, **limits, types=chosen)
        elif threshold or (min_precision, min_recall, types) != (None, None, None):
            raise InputError(
                f"{name} {TASKS[config.task].purpose} and finds no entities. "
                "Drop --threshold, --min_precision, --min_recall and --types."
            )
        # The files are read first, so that their faults come before the model loads.
        corpus = load_corpus(data, replace(ReadOptions.of(config).held_out, role="gold"))
        if config.task == "ner":
            corpus = for_scoring(corpus, types_to_excuse(name, config), config, "evaluation")
        private = bool(report) and is_private([data], ReadOptions.of(config))
        train_data = load_splits(replace(config, holdout_fraction=0), {})["train"] if config.train_file else None
        saved = (
            load_predictor(name, config) if config.task == "ner" else package_of(config.task).load(str(name), config)
        )
        seen = seen_by(name, corpus)
        if isinstance(saved, Predictor):
            if report and not train_data:
                train_data = find_training_data(name)
            with_terms = load_tagger(name, config, **limits) if terms_of(name) else None
            scores, details = _score_tagger(
                saved, with_terms, corpus, limits, chosen, seen, train_data, for_report=bool(report)
            )
        else:
            examples, predictions = saved.predict(corpus)
            score_rows = partial(cast(ScoredByRow, examples).score_rows, predictions)
            scores = examples.score(predictions) | describe_seen(seen, score_rows)
            details = sample_outputs(examples, predictions) if report else None
        warn_if_seen(name, seen, TASKS[config.task].record, "That flatters it: judge it only by the others.")
        if report:
            shown = limits | {"types": chosen and ",".join(sorted(chosen))}
            page = scores_report(str(name), ", ".join(files) or None, scores, details, shown)
            write_report(Path(report), page, private=private)
    return scores


def warn_if_seen(model: Model, seen: RowMask | None, noun: str, advice: str, verb: str = "was") -> None:
    """Say how much of some data a model trained on: as a warning, if that is more than a few stock phrases."""
    if seen is not None and seen.any():
        report = log.warning if seen.mean() > MAX_SEEN_BY_CHANCE else log.info
        report(f"{model} {verb} trained on {int(seen.sum()):,} of these {counted(len(seen), noun)}. {advice}")


def _config_for_model(model: Model, config: TrainConfig) -> TrainConfig:
    """Fill in the task, head and columns from a saved model."""
    config = resolve_head(replace(config, task=task_of(model, config)), model)
    return config if config.text_column_name or config.label_column_name else _with_training_columns(model, config)


def _with_training_columns(model: Model, config: TrainConfig) -> TrainConfig:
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
    predictor: Predictor,
    with_terms: Tagger | None,
    corpus: Dataset,
    limits: Limits,
    types: Collection[str] | None,
    seen: RowMask | None,
    train_data: Dataset | None,
    *,
    for_report: bool,
) -> tuple[Scores, Details]:
    """Run an NER model on a corpus and return its scores, with an analysis of its errors if `for_report`."""
    scorer = ProbabilityScorer(corpus, ~seen if seen is not None and seen.any() else None)
    choose = predictor.make_filter(limits["threshold"], limits["min_precision"])
    cutoff = predictor.cutoff_for(limits["min_recall"], types)
    predictions, analysis = predict_corpus(predictor, corpus, cutoff, types), None
    if for_report:
        analysis = analyse(corpus, predictions, predictor.codec.types, train_data, choose, scorer, types)
        analysis.calibration = predictor.calibration
        if fit := RecallFit.from_settings(predictor.settings, predictor.name):
            analysis.max_recall = fit.max_recall(types)
    else:
        for text, prediction in predictions:
            found = choose(prediction.with_unscored())
            if with_terms:
                found = with_terms._with_terms(text.text, found)
                found = {span: likely for span, likely in found.items() if types is None or span.type in types}
            scorer.add_entities(text, found)
    scores = scorer.scores() | describe_seen(seen, lambda _: cast(Scorer, scorer.unseen).scores())
    if lacking := [name for name, row in scores["per_type"].items() if scores["support"] and not row["support"]]:
        log.info(
            f"The evaluation data has no {', '.join(lacking)}, so all that the model finds of that counts as wrong. "
            "If nobody labelled it, pass --missing_types unknown."
        )
    if scores["support"] and not scorer.reliability.bins():
        log.warning(
            f"THE MODEL PREDICTS NO ENTITIES in the evaluation data, which has {scores['support']:,}. "
            "It has learnt too little, or the threshold is too high."
        )
    return scores, analysis


class LabelQuality(NamedTuple):
    """How much a model doubts one sentence's labels, and what it predicts there."""

    doubt: float
    predicted: dict[Span, tuple[str, float, float]]  # in the user's record, with each one's text, score and probability
    unjudged: Sequence[Span] = ()  # the gold entities there that the model cannot give, for their type or an overlap


def audit(model: PathLike | Tagger, data: Data, **options: Any) -> list[Output]:
    """Rank every sentence by how much the model doubts its labels, the most doubtful first.

    It takes the reading options. Of a `Tagger`, only the model is used. For training data, use `crossval`.
    """
    config = config_from_keywords("audit", options, AUDIT_OPTIONS)
    return list(stream_audit(model_argument(model, config), data, config))


def stream_audit(model: Model, data: Data, config: TrainConfig) -> Iterator[Output]:
    """Run a model on labelled data, and return an iterator over its audit entries, the most doubtful first."""
    with showing_messages():
        config = resolve_head(config, model)
        corpus = load_corpus(data, replace(ReadOptions.of(config), role="gold"))
        corpus = for_scoring(corpus, types_to_excuse(model, config), config, "audited")
        predictor = load_predictor(model, config)
        seen, qualities = seen_by(model, corpus), list(assess_labels(predictor, corpus))
        advice = "It has learnt their wrong labels too. To audit training data, run `ner-trainer crossval`."
        warn_if_seen(model, seen, "sentence", advice)
        if seen is None:
            log.info(f"Whether {model} was trained on any of this is unknown.")
        elif unseen := describe_seen(seen, partial(score_qualities, corpus, qualities)).get("unseen"):
            log.info(f"On the other {counted(int((~seen).sum()), 'sentence')}, its F1 is {format_score(unseen['f1'])}.")
        return rank_by_doubt(corpus, qualities, seen)


def assess_labels(predictor: Predictor, corpus: Dataset) -> Iterator[LabelQuality]:
    """Run the model on a corpus, and yield for each sentence how much it doubts the gold labels."""
    for text, prediction in predict_corpus(predictor, corpus):
        scores, probabilities = prediction.entities, predictor.probabilities(prediction)
        doubts = prediction.doubt(text.entities).worst_by_row(text.row_starts)
        within_reach = text.entities if predictor.codec.overlaps else outermost(text.entities)
        unjudged = set(text.entities) - {span for span in within_reach if span.type in predictor.codec.types}
        for doubt, spans, skipped in zip(doubts, text.by_row(scores), text.by_row(unjudged), strict=True):
            figures = ((text.text[span.start : span.end], scores[span], probabilities[span]) for span in spans)
            predicted = dict(zip((span.shifted(text.text_start) for span in spans), figures, strict=True))
            yield LabelQuality(doubt, predicted, [span.shifted(text.text_start) for span in skipped])


def score_qualities(corpus: Dataset, qualities: Sequence[LabelQuality], rows: RowMask) -> Scores:
    """Score the predicted entities of these rows, text by text as `evaluate` does."""

    def predicted_in(text: LabelledText) -> list[Span]:
        """Gather the entities of a text's rows."""
        own = qualities[text.first_row : text.first_row + len(text.row_starts)]
        return [span.shifted(-text.text_start) for quality in own for span in quality.predicted]

    return score_texts(corpus, ((text, predicted_in(text)) for text in texts_in(corpus)), rows)


def rank_by_doubt(corpus: Dataset, qualities: Sequence[LabelQuality], seen: RowMask | None) -> Iterator[Output]:
    """Yield an audit entry for each sentence that no correction settles, the most doubtful first."""
    if (is_reviewed := reviewed_rows(corpus)).any():
        log.info(f"The audit leaves out {counted(int(is_reviewed.sum()), 'sentence')} that the corrections cover.")
    ranking = np.argsort([-quality.doubt for quality in qualities], kind="stable")
    if not (order := ranking[~is_reviewed[ranking]].tolist()):
        return
    rows = corpus.select(order, keep_in_memory=True)
    places = zip(column(rows, "file"), column(rows, "line"), ids_in(rows), strict=True)
    for number, (file, line, record_id), row in zip(order, places, rows_in(rows), strict=True):
        own_id = {} if record_id is None else {"id": record_id}
        yield {
            "file": file,
            "line": line,
            **own_id,
            **_audit_entry(row, qualities[number]),
            "seen_in_training": None if seen is None else bool(seen[number]),
            VERSION_KEY: RECORD_VERSION,
        }


def _audit_entry(row: LabelledText, quality: LabelQuality) -> Output:
    """Return a sentence's text, doubt, and gold and predicted entities. Offsets count the user's whole record."""
    gold = [
        span_as_json(span, row.text, row.text_start)
        | ({"judged": False} if span.shifted(row.text_start) in quality.unjudged else {})
        for span in row.entities
    ]
    gaps = {
        "unlabelled": [[row.text_start + at for at in span[:2]] for span in row.unknown if span.type == ANY_TYPE],
        "unlabelled_types": [span.type for span in row.unknown if span.type != ANY_TYPE],
    }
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
    labels = {"doubt": round(quality.doubt, 6), "gold": gold, "predicted": predicted}
    return place | labels | {name: gap for name, gap in gaps.items() if gap}
