"""One self-contained HTML file about a model."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.text.tags import Span
from ner_trainer.engine.state import Evaluation, Outcome
from ner_trainer.engine.task import Examples, Scores, Task, examples_of, options_used
from ner_trainer.errors import first_line
from ner_trainer.report.analysis import Analysis, analyse
from ner_trainer.report.curves import learning_curves
from ner_trainer.report.outputs import SampleOutputs, sample_outputs
from ner_trainer.report.page import render
from ner_trainer.tasks.ner.calibration import Calibration
from ner_trainer.tasks.ner.codec import Reading
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.scoring import ProbabilityScorer
from ner_trainer.tasks.text2text.examples import TextExamples

Details = Analysis | SampleOutputs | None


def training_report(task: Task, config: TrainConfig, outcome: Outcome) -> str:
    """Never raises: the run is not marked as finished until this has returned."""
    try:
        return _training_report(task, config, outcome)
    except Exception as error:
        message = f"The report could not be made ({first_line(error)!a}). The model and metrics.json are not affected."
        log.warning(message)
        return f"<!doctype html><title>No report</title><p>{html.escape(message)}"


def scores_report(
    model: str, file: str | None, scores: Scores, details: Details = None, limits: Mapping[str, float | None] = {}
) -> str:
    """The report of `evaluate`, for any task. `limits` has the options that leave out entities."""
    by_split, given = {"evaluation": scores}, {name: value for name, value in limits.items() if value}
    return render(model=model, data=file, scores=by_split, split="evaluation", limits=given, **_sections(details))


def sample_of(examples: Examples, predictions: Sequence[Any]) -> SampleOutputs | None:
    """The report of a task that neither finds entities nor writes text has its scores, curves and options."""
    return sample_outputs(examples, predictions) if isinstance(examples, TextExamples) else None


def _details(task: Task, evaluation: Evaluation) -> Details:
    examples, training = examples_of(task, evaluation.split), examples_of(task, "train")
    if not isinstance(examples, NerExamples):
        return sample_of(examples, evaluation.predictions)
    known = None if examples is training else getattr(training, "corpus", None)
    fit: Calibration | None = getattr(task, "calibration", None)
    calibrated = fit.probability if fit else float

    def choose(reading: Reading) -> dict[Span, float]:
        return {span: calibrated(reading.probability(span)) for span in reading.entities}

    corpus, readings = examples.corpus, examples.readings(evaluation.predictions)
    analysis = analyse(corpus, readings, examples.codec.types, known, choose, ProbabilityScorer(corpus))
    analysis.is_calibrated = fit is not None
    return analysis


def _sections(details: Details) -> dict[str, Details]:
    return {"analysis": None, "outputs": details} if isinstance(details, SampleOutputs) else {"analysis": details}


def _training_report(task: Task, config: TrainConfig, outcome: Outcome) -> str:
    scores = {split: found for split, found in outcome.metrics.items() if split in ("validation", "test")}
    evaluation, details = outcome.evaluation, None
    if evaluation:
        scores[evaluation.split] = evaluation.scores
        details = _details(task, evaluation)
    options = options_used(task, config, asdict(config))
    return render(
        model=config.model_name_or_path,
        data=config.train_file or config.dataset_name or config.unlabelled_file,
        scores=scores,
        split=evaluation.split if evaluation else None,
        **_sections(details),
        monitor=task.monitor,
        run=outcome.metrics["train"],
        distillation=outcome.metrics.get("distillation"),
        best_step=outcome.best_step,
        charts=learning_curves(outcome, task.monitor),
        options=[(name, value, value != getattr(TrainConfig, name)) for name, value in options.items()],
    )
