"""MERGED."""

import base64
import hashlib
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
from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.data.spans import Span
from ner_trainer.engine.checkpoint import Evaluation, Outcome
from ner_trainer.engine.task import Examples, Scores, Task, examples_of, options_used
from ner_trainer.errors import InputError, first_line
from ner_trainer.report.errors import KINDS, Analysis, analyse
from ner_trainer.storage import refusing_unwritable, start_of, whole_or_absent
from ner_trainer.tasks.ner.calibration import Calibration
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.head import Prediction
from ner_trainer.tasks.ner.scoring import ProbabilityScorer
from ner_trainer.tasks.text2text.model import Generation
from ner_trainer.tasks.text2text.task import TextExamples, is_exact

# --- was report/curves.py
# Curves, as the coordinates of small charts.

MAX_CHARTS = 8
MAX_POINTS = 200
ACROSS, UP = (42, 258), (138, 8)  # the plot's edges, within the template's view box

T = TypeVar("T")
Points = list[tuple[int, float]]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[float]
    edges: tuple[int, int]
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        low, high, (start, end) = self.scale(self.low), self.scale(self.high), self.edges
        return round(start + (self.scale(value) - low) / (high - low) * (end - start), 1)


SHARES_ACROSS, SHARES_UP = (Axis(0, 1, [0, 0.2, 0.4, 0.6, 0.8, 1], edges) for edges in (ACROSS, UP))


class Chart(NamedTuple):
    title: str
    points: Points
    x: Axis
    y: Axis


def learning_curves(outcome: Outcome, monitor: str) -> list[Chart]:
    """A chart for each score, since a task's scores need not share a scale."""
    steps = outcome.metrics["train"]["steps"]
    x = Axis(0, steps, [tick for tick in _round_ticks(0, max(steps, 4)) if tick <= steps], ACROSS)
    charts = []
    if losses := [loss for _, loss in outcome.losses]:
        # The first steps' loss would flatten all the rest.
        steep = 0 < 10 * min(losses) < max(losses)
        title, y = ("Training loss (log scale)", _log_axis(losses)) if steep else ("Training loss", _axis(losses))
        charts.append(Chart(title, outcome.losses, x, y))
    for name in dict.fromkeys([monitor, *(name for _, scores in outcome.validations for name in scores)]):
        points = [(step, scores[name]) for step, scores in outcome.validations if name in scores]
        values = [value for _, value in points]
        is_a_count = name != monitor and len(set(values)) == 1 and isinstance(values[0], int)
        if points and not is_a_count:
            best = [point for point in points if point[0] == outcome.best_step]
            charts.append(Chart(f"Validation {name}", thinned(points, best), x, _axis(values)))
    return charts[:MAX_CHARTS]


def _axis(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    ticks = _round_ticks(low, low + (abs(low) / 10 or 1) if math.isclose(low, high, rel_tol=1e-4) else high)
    return Axis(ticks[0], ticks[-1], ticks, UP)


def _log_axis(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 3) if len(powers) <= 4 else (1,)
    ticks = [factor * 10.0**power for power in powers[:: len(powers) // 8 + 1] for factor in factors]
    return Axis(low, high, [tick for tick in ticks if low <= tick <= high], UP, math.log)


def _round_ticks(low: float, high: float) -> list[float]:
    """About five, from at or below `low` to at or above `high`."""
    rough = (high - low) / 4
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [count * gap for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def thinned(points: list[T], needed: Collection[T] = ()) -> list[T]:
    stride, kept = math.ceil(len(points) / MAX_POINTS), (*needed, *points[-1:])
    return [point for index, point in enumerate(points) if index % stride == 0 or point in kept]


# --- was report/page.py
# Fill the templates. Users' text is escaped, and the page's policy admits only its own style and script.


def render(**content: Any) -> str:
    # A path that is not valid UTF-8 holds surrogates, which could not be written.
    return _template().render(content).encode(errors="replace").decode()


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_score, counted=counted, gib=gib, digest=_digest)
    environment.tests["score"] = lambda value: value is None or isinstance(value, Real)
    folder = files(__package__) / "templates"
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("style.css", "filter.js"))
    environment.globals.update(style=style, script=script, version=__version__, kinds=KINDS)
    environment.globals.update(shares_across=SHARES_ACROSS, shares_up=SHARES_UP, thinned=thinned)
    return environment.get_template("page.html")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


# --- was report/outputs.py
# What a text-to-text model wrote: an even sample, and the examples that it finds hardest.

SHOWN = 25  # in each table
MAX_TEXT_LENGTH = 600


class Output(NamedTuple):
    source: str
    target: str
    written: str
    is_exact: bool
    loss: float  # for each subword of the target
    place: str


class SampleOutputs(NamedTuple):
    spread: list[Output]
    hardest: list[Output]


def sample_outputs(examples: TextExamples, predictions: Sequence[Generation]) -> SampleOutputs:
    losses = np.array([prediction.loss for prediction in predictions]) / examples.target_sizes

    def output(index: int) -> Output:
        row, [written] = examples.corpus[index], examples.codec.decode([predictions[index].subwords])
        source, target, shown = map(_abridged, (row["source"], row["target"], written))
        place = f"{Path(row['file']).name}:{row['line']}"
        return Output(source, target, shown, is_exact(written, row["target"]), float(losses[index]), place)

    spread = np.unique(np.linspace(0, len(losses) - 1, SHOWN).astype(int)).tolist()
    hardest = np.argsort(-losses, kind="stable")[:SHOWN].tolist() if len(losses) > SHOWN else []
    return SampleOutputs(list(map(output, spread)), list(map(output, hardest)))


def _abridged(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else text[:MAX_TEXT_LENGTH] + "…"


# --- was report/__init__.py
# One self-contained HTML file about a model.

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

    def choose(reading: Prediction) -> dict[Span, float]:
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


# --- was report/destination.py
# The file that `evaluate --report` writes, which never takes the place of anything but an earlier page of its own.

# How each page of `evaluate` starts. A run's own has "training report", and is part of that run's record.
EARLIER_PAGE = re.compile(rb"(?s)\s*<!doctype html>.*default-src 'none'.*: evaluation report</title>")


def check_report_path(path: Path, inputs: Iterable[object]) -> None:
    for given in (given for given in inputs if isinstance(given, str | os.PathLike)):
        with suppress(OSError):  # either may be no file
            if path.samefile(os.path.expanduser(given)):  # noqa: PTH111
                raise InputError(f"--report would overwrite {given}, which is an input. Pass another --report.")
    with refusing_unwritable(path, "Pass another --report"):
        if (start := start_of(path)) and not EARLIER_PAGE.match(start):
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
