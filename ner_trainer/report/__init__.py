"""The report of `train` or `evaluate`: one self-contained HTML file about a model.

Every task gets its scores, learning curves and options. A tagger also gets an error analysis, and a text-to-text model
a sample of its outputs. Users' text is escaped, and the page's policy allows only its own style and script.
"""

import html
import math
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from ner_trainer import __version__
from ner_trainer.config import TrainConfig, list_paths
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.data.spans import Span
from ner_trainer.engine.checkpoint import Evaluation, Outcome
from ner_trainer.engine.task import Examples, Scores, Task, examples_of, options_used
from ner_trainer.errors import InputError, first_line
from ner_trainer.report.errors import KINDS, Analysis, analyse, truncate
from ner_trainer.storage import csp_hash, first_bytes, refusing_unwritable, whole_or_absent
from ner_trainer.tasks.ner.examples import NerExamples, ProbabilityScorer
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.text2text.task import TextExamples, is_exact_match

MAX_CHARTS = 8
MAX_POINTS = 200  # in a chart
MAX_OUTPUTS = 25  # in each table of generated texts
MAX_OUTPUT_CHARACTERS = 600
X_EDGES, Y_EDGES = (42, 258), (138, 8)  # the plot's edges, within the template's view box
# How each page of `evaluate` starts. A run's own has "training report", and is part of that run's record.
EVALUATION_PAGE = re.compile(rb"(?s)\s*<!doctype html>.*default-src 'none'.*: evaluation report</title>")

T = TypeVar("T")
Points = list[tuple[int, float]]


class Axis(NamedTuple):
    """A chart's axis, which maps values from `low` to `high` onto the coordinates between its `edges`."""

    low: float
    high: float
    ticks: list[float]
    edges: tuple[int, int]
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        """Return the coordinate of a value."""
        low, high, (start, end) = self.scale(self.low), self.scale(self.high), self.edges
        return round(start + (self.scale(value) - low) / (high - low) * (end - start), 1)


class Chart(NamedTuple):
    title: str
    points: Points
    x: Axis
    y: Axis


class OutputRow(NamedTuple):
    """One example in a table of a text-to-text model's outputs."""

    source: str
    target: str
    generated: str
    is_exact: bool
    loss: float  # for each subword of the target
    place: str


class SampleOutputs(NamedTuple):
    """What a text-to-text model wrote: an even sample, and the examples with the highest loss."""

    spread: list[OutputRow]
    hardest: list[OutputRow]


Details = Analysis | SampleOutputs | None


def training_report(task: Task, config: TrainConfig, outcome: Outcome) -> str:
    """Return a run's report, or a page that says why there is none. An error here must not fail the run."""
    try:
        return _render_training_report(task, config, outcome)
    except Exception as error:
        message = f"The report could not be made ({first_line(error)!a}). The model and metrics.json are not affected."
        log.warning(message)
        return f"<!doctype html><title>No report</title><p>{html.escape(message)}"


def _render_training_report(task: Task, config: TrainConfig, outcome: Outcome) -> str:
    """Render the page with a run's scores, curves, options and analysis."""
    scores = {split: found for split, found in outcome.metrics.items() if split in ("validation", "test")}
    evaluation, details = outcome.evaluation, None
    if evaluation:
        scores.setdefault(evaluation.split, evaluation.scores)
        details = _analyse_predictions(task, evaluation)
    options = options_used(task, config, asdict(config))
    sources = (config.train_file, config.dataset_name, config.partial_file, config.unlabelled_file, config.terms)
    return _render(
        details,
        model=config.model_name_or_path,
        data=", ".join(path for source in sources for path in list_paths(source)),
        scores=scores,
        split=evaluation.split if evaluation else None,
        monitor=task.monitor,
        run=outcome.metrics["train"],
        terms=outcome.metrics.get("terms"),
        distillation=outcome.metrics.get("distillation"),
        best_step=outcome.best_step,
        charts=learning_curves(outcome, task.monitor),
        options=[(name, value, value != getattr(TrainConfig, name)) for name, value in options.items()],
    )


def scores_report(
    model: str, file: str | None, scores: Scores, details: Details = None, limits: Mapping[str, object] = {}
) -> str:
    """Return the report of `evaluate`, for any task. `limits` has the options that choose the entities."""
    by_split, given = {"evaluation": scores}, {name: value for name, value in limits.items() if value}
    return _render(details, model=model, data=file, scores=by_split, split="evaluation", limits=given)


def _analyse_predictions(task: Task, evaluation: Evaluation) -> Details:
    """Make the error analysis or the sample of outputs, if the task has one, from a run's last predictions."""
    examples, training = examples_of(task, evaluation.split), examples_of(task, "train")
    if not (isinstance(task, NerTask) and isinstance(examples, NerExamples)):
        return sample_outputs(examples, evaluation.predictions)
    # A student may have had no labelled sentences.
    known = training.corpus if isinstance(training, NerExamples) and training is not examples else None
    calibrate = task.calibration.probability if task.calibration else float

    def probabilities(prediction: TextPrediction) -> dict[Span, float]:
        """Map each predicted entity to its probability, calibrated as the saved model's will be."""
        return {span: calibrate(prediction.probability(span)) for span in prediction.entities}

    corpus, predictions = examples.corpus, examples.decode(evaluation.predictions)
    analysis = analyse(corpus, predictions, examples.codec.types, known, probabilities, ProbabilityScorer(corpus))
    analysis.calibration = task.calibration
    analysis.max_recall = task.recall_fit.max_recall() if task.recall_fit else None
    return analysis


def sample_outputs(examples: Examples, predictions: Sequence[Any]) -> SampleOutputs | None:
    """Pick the outputs of a text-to-text model that the report shows. Return None for any other task."""
    if not isinstance(examples, TextExamples):
        return None
    losses = np.array([prediction.loss for prediction in predictions]) / examples.target_sizes

    def make_table_row(index: int) -> OutputRow:
        record = examples.corpus[index]
        [generated] = examples.codec.decode([predictions[index].subwords])
        texts = record["source"], record["target"], generated
        source, target, shown = (truncate(text, MAX_OUTPUT_CHARACTERS) for text in texts)
        place = f"{Path(record['file']).name}:{record['line']}"
        return OutputRow(source, target, shown, is_exact_match(generated, record["target"]), losses[index], place)

    spread = np.unique(np.linspace(0, len(losses) - 1, MAX_OUTPUTS).astype(int)).tolist()
    hardest = np.argsort(-losses, kind="stable")[:MAX_OUTPUTS].tolist() if len(losses) > MAX_OUTPUTS else []
    return SampleOutputs(list(map(make_table_row, spread)), list(map(make_table_row, hardest)))


def _render(details: Details, **content: Any) -> str:
    """Fill the page's template."""
    analysis, outputs = (None, details) if isinstance(details, SampleOutputs) else (details, None)
    page = _load_template().render(content, analysis=analysis, outputs=outputs)
    return page.encode(errors="replace").decode()  # a path that is not UTF-8 holds surrogates, which cannot be written


@cache
def _load_template() -> Template:
    """Load the page's template, with the filters and the constants that it uses."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_score, counted=counted, gib=gib, digest=csp_hash)
    environment.tests["score"] = lambda value: value is None or isinstance(value, Real)
    folder = files(__package__) / "templates"
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("style.css", "filter.js"))
    environment.globals.update(style=style, script=script, version=__version__, kinds=KINDS)
    unit_axes = [Axis(0, 1, [0, 0.2, 0.4, 0.6, 0.8, 1], edges) for edges in (X_EDGES, Y_EDGES)]
    environment.globals.update(unit_axes=unit_axes, downsample=downsample, share_axis=_share_axis)
    return environment.get_template("page.html")


def check_report_path(path: Path, inputs: Iterable[object]) -> None:
    """Refuse a `--report` that cannot be written, or that would replace anything but an earlier page of `evaluate`."""
    for given in (given for given in inputs if isinstance(given, str | os.PathLike)):
        with suppress(OSError):  # either may be no file
            if path.samefile(os.path.expanduser(given)):  # noqa: PTH111
                raise InputError(f"--report would overwrite {given}, which is an input. Pass another --report.")
    with refusing_unwritable(path, "Pass another --report"):
        if (start := first_bytes(path)) and not EVALUATION_PAGE.match(start):
            raise InputError(f"--report would overwrite {path}, which `evaluate` did not write. Pass another --report.")
        if path.exists():
            path.open("a").close()
        if path.is_file() or not path.exists():
            tempfile.NamedTemporaryFile(dir=next(filter(Path.exists, path.resolve().parents))).close()


def write_report(path: Path, page: str, *, private: bool) -> None:
    """Write the page whole, so that a full disk leaves the earlier one. Only its owner reads a `private` one."""
    content = page.encode(errors="replace")
    if path.exists() and not path.is_file():  # a pipe, or a device such as /dev/stdout
        with refusing_unwritable(path, "Pass another --report"):
            path.write_bytes(content)
    else:
        with whole_or_absent(path, private=private) as draft:
            draft.write_bytes(content)
    log.info(f"The report is in {path}")


def learning_curves(outcome: Outcome, monitor: str) -> list[Chart]:
    """Chart the training loss and each validation score. Each has its own chart, since their scales may differ."""
    steps = outcome.metrics["train"]["steps"]
    x = Axis(0, max(steps, 1), [tick for tick in _round_ticks(0, max(steps, 4)) if tick <= steps], X_EDGES)
    charts = []
    if losses := [loss for _, loss in outcome.losses]:
        # On a linear axis, the first steps' loss would flatten all the rest.
        steep = 0 < 10 * min(losses) < max(losses)
        title = "Training loss (log scale)" if steep else "Training loss"
        charts.append(Chart(title, outcome.losses, x, _log_axis(losses) if steep else _linear_axis(losses)))
    for name in dict.fromkeys([monitor, *(name for _, scores in outcome.validations for name in scores)]):
        points = [(step, scores[name]) for step, scores in outcome.validations if name in scores]
        values = [value for _, value in points]
        is_a_count = name != monitor and len(set(values)) == 1 and isinstance(values[0], int)
        if points and not is_a_count:
            best = [point for point in points if point[0] == outcome.best_step]
            charts.append(Chart(f"Validation {name}", downsample(points, best), x, _linear_axis(values)))
    return charts[:MAX_CHARTS]


def _linear_axis(values: list[float]) -> Axis:
    """Make a vertical axis with round ends that holds these values."""
    low, high = min(values), max(values)
    ticks = _round_ticks(low, low + (abs(low) / 10 or 1) if math.isclose(low, high, rel_tol=1e-4) else high)
    return Axis(ticks[0], ticks[-1], ticks, Y_EDGES)


def _share_axis(highest: float, *, across: bool) -> Axis:
    """Make an axis for shares from 0 to at least `highest`, which is vertical unless `across`."""
    ticks = _round_ticks(0, max(highest, 0.01))
    return Axis(0, ticks[-1], ticks, X_EDGES if across else Y_EDGES)


def _log_axis(values: list[float]) -> Axis:
    """Make a logarithmic vertical axis from the lowest of these values to the highest."""
    low, high = min(values), max(values)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 3) if len(powers) <= 4 else (1,)
    ticks = [factor * 10.0**power for power in powers[:: len(powers) // 8 + 1] for factor in factors]
    return Axis(low, high, [tick for tick in ticks if low <= tick <= high], Y_EDGES, math.log)


def _round_ticks(low: float, high: float) -> list[float]:
    """Choose about five round ticks, from at or below `low` to at or above `high`."""
    rough = (high - low) / 4
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [count * gap for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def downsample(points: list[T], needed: Collection[T] = ()) -> list[T]:
    """Keep about `MAX_POINTS` evenly spaced points, with the last one and the `needed` ones."""
    stride, kept = math.ceil(len(points) / MAX_POINTS), (*needed, *points[-1:])
    return [point for index, point in enumerate(points) if index % stride == 0 or point in kept]
