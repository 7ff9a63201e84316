"""Report a run's progress from rank 0: to experiment trackers, on a bar or in the log, and to the user's callback.

A slow or broken tracker never holds up training, and what it has missed is reported.
"""

import html
import logging
import os
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from rich import progress as rich_progress

from ner_trainer.config import OBJECTIVE_PREFIX, TrainConfig, active_mlflow_run
from ner_trainer.console import SECONDS_BETWEEN_LINES, counted, log, stderr
from ner_trainer.engine.checkpoint import RunState
from ner_trainer.errors import InputError, TrainingError, first_line
from ner_trainer.launch import JobContext

PROJECT = "ner_trainer"
DATABRICKS_EXPERIMENT = f"/Shared/{PROJECT}"  # there, a name is a path in the workspace
MAX_FAILURES = 3
SECONDS_TO_FINISH = 60
MAX_LAG_SECONDS = 10  # a tracker that takes one point a call skips older points of the loss, to keep up with the scores
MAX_METRICS_A_BATCH = 200  # Azure's docs say 250, and its service has refused more than 200
OBJECTIVE_RETRY_SECONDS = (2, 8, 30)  # MLflow's client also retries each request by itself, for minutes
MAX_PARAM_LENGTH = 499  # Azure's limit is not documented; below 500 is safe

LOSS_SMOOTHING = 0.9
SECONDS_BETWEEN_REDRAWS = 0.5


def choose_trackers(config: TrainConfig, job: JobContext) -> list[str]:
    """Return the names of the trackers that --report_to asks for. Refuse one that is unknown or not installed."""
    report_to, installed = config.report_to, {str(tracker) for tracker in get_available_trackers()}
    if report_to == "auto":
        wanted = _run_to_join(config) or job.expects_tracking
        if wanted and "mlflow" not in installed:
            log.warning('This job has an MLflow run, but no metrics will reach it: pip install ".[mlflow]" is missing.')
        return ["mlflow"] if wanted and "mlflow" in installed else []
    names = [] if report_to == "none" else list(dict.fromkeys(name.strip() for name in report_to.split(",")))
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(
                f"--report_to cannot be {name}. It takes auto, none, or {', '.join(LOGGER_TYPE_TO_CLASS)}."
            )
        if name not in installed:
            package = '".[mlflow]" (in your clone of ner_trainer)' if name == "mlflow" else name
            raise InputError(f"--report_to {name} is not installed. Run: pip install {package}")
    return names


class Trackers:
    """All the trackers of a run."""

    def __init__(self) -> None:
        self.threads: list[_TrackerThread] = []

    def log(self, prefix: str, values: Mapping[str, Any], step: int) -> None:
        """Queue the numbers among `values` for every tracker, under names that begin with `prefix`."""
        for thread in self.threads:
            thread.log(_make_point(prefix, values, step))


@contextmanager
def tracking(names: list[str], config: TrainConfig, part: str | None = None) -> Iterator[Trackers]:
    """Start the named trackers, and close them when the block ends. `part` names one of several runs, as a fold."""
    trackers = Trackers()
    options = {name: value for name, value in asdict(config).items() if value is not None}
    # TensorBoard takes only numbers and text, so the values of a repeated option are joined.
    options |= {name: ", ".join(value) for name, value in options.items() if isinstance(value, tuple)}
    for name in names:
        try:
            trackers.threads.append(_TrackerThread(name, _create_tracker(name, config, part), options))
        except Exception as error:
            log.warning(f"The {name} tracker could not start: {first_line(error).rstrip('.')}. Training goes on.")
    succeeded = False
    try:
        yield trackers
        succeeded = True
    finally:
        for thread in trackers.threads:
            thread.close(run_has_failed=not succeeded)


def log_objective(config: TrainConfig, job: JobContext, scores: Mapping[str, Any], step: int) -> None:
    """Send the kept model's scores for a sweep to rank this trial by, and fail the trial if they cannot be sent.

    They have names of their own and are sent once, so it does not matter whether Azure takes a last value or a best.
    """
    if not (run_id := _run_to_join(config) or job.mlflow_run_id):
        return  # as in a rehearsal
    for seconds in (*OBJECTIVE_RETRY_SECONDS, None):
        try:
            (run := MlflowRun(run_id)).start()
            run.log_points([_make_point(OBJECTIVE_PREFIX, scores, step)])
            return
        except Exception as error:
            if seconds is None:
                raise TrainingError(
                    f"This trial's score could not be sent to MLflow ({first_line(error).rstrip('.')}), so the sweep "
                    f"cannot rank it. Its model is safe in {Path(config.output_dir, 'model')}. Submit the sweep again."
                ) from error
            time.sleep(seconds)


def _run_to_join(config: TrainConfig) -> str | None:
    """Return the id of the MLflow run that the options, the caller or the environment has, if any."""
    return config.mlflow_run_id or active_mlflow_run() or os.environ.get("MLFLOW_RUN_ID")


def _create_tracker(name: str, config: TrainConfig, part: str | None) -> Any:
    if name == "mlflow":
        return MlflowRun(_run_to_join(config), part)
    kind, folder = LOGGER_TYPE_TO_CLASS[name], Path(config.output_dir) / "logs"
    tracker = kind(PROJECT, str(folder)) if kind.requires_logging_directory else kind(PROJECT)
    tracker.main_process_only = False  # only rank 0 gets here, and the check needs Accelerate's shared state
    return tracker


class Point(NamedTuple):
    """The numbers that are logged for one step."""

    values: dict[str, float]
    step: int
    is_score: bool  # of a validation or the test, as opposed to one of the many points of the loss
    logged_at: float


def _make_point(prefix: str, values: Mapping[str, Any], step: int) -> Point:
    """Make a point of the overall numbers. Scores by type stay out: Azure takes only 50 metric names a run."""
    numbers = {f"{prefix}_{name}": value for name, value in values.items() if isinstance(value, int | float)}
    return Point(numbers, step, prefix != "train", time.time())


class _TrackerThread:
    """Calls one tracker from a thread of its own."""

    def __init__(self, name: str, tracker: Any, options: dict[str, Any]) -> None:
        self.name, self.tracker = name, tracker
        self.points: queue.SimpleQueue[Point | None] = queue.SimpleQueue()  # None ends them
        self.logged: list[Point] = []
        self.delivered: list[Point] = []
        self.failures, self.run_has_failed = 0, False
        self._thread = threading.Thread(target=self._serve, args=[options], daemon=True)
        self._thread.start()

    def log(self, point: Point) -> None:
        """Queue a point for the tracker."""
        self.logged.append(point)
        self.points.put(point)

    def close(self, run_has_failed: bool) -> None:
        """Wait a while for the tracker, and warn of what it has not received."""
        self.run_has_failed = run_has_failed
        self.points.put(None)
        self._thread.join(SECONDS_TO_FINISH)
        lost = Counter(point.is_score for point in self.logged) - Counter(point.is_score for point in self.delivered)
        if lost[True]:
            log.warning(
                f"The {self.name} tracker did not get {counted(lost[True], 'set')} of validation or test scores. "
                "The kept model's scores are in metrics.json."
            )
        if lost[False]:
            log.warning(f"The {self.name} tracker did not get {counted(lost[False], 'point')} of the training loss.")

    def _serve(self, options: dict[str, Any]) -> None:
        """Start the tracker, send it the points as they come, retry the scores that failed, and finish it."""
        self._try(self.tracker.start)
        self._try(partial(self.tracker.store_init_configuration, options))
        unsent_scores: list[Point] = []
        for batch in self._batches():
            if self.failures >= MAX_FAILURES or not self._try(partial(self._deliver, batch)):
                unsent_scores += [point for point in batch if point.is_score]
        for score in unsent_scores:  # the tracker may be back by now
            with suppress(Exception):
                self._deliver([score])
        has_status = isinstance(self.tracker, MlflowRun) and self.run_has_failed
        self._try(partial(self.tracker.finish, "FAILED") if has_status else self.tracker.finish)

    def _batches(self) -> Iterator[list[Point]]:
        """Yield the queued points. MLflow gets all that wait in one batch, as a request can outlast many steps."""
        started, batch = time.time(), []
        for point in iter(self.points.get, None):
            if isinstance(self.tracker, MlflowRun):
                batch.append(point)
                if self.points.empty():
                    yield batch
                    batch = []
            elif point.is_score or time.time() - max(point.logged_at, started) < MAX_LAG_SECONDS:
                yield [point]
        if batch:
            yield batch

    def _deliver(self, batch: list[Point]) -> None:
        """Log points to the tracker, and count them as delivered."""
        if isinstance(self.tracker, MlflowRun):
            self.tracker.log_points(batch)
        else:
            for point in batch:
                self.tracker.log(point.values, step=point.step)
        self.delivered += batch

    def _try(self, call: Callable[[], object]) -> bool:
        """Call the tracker and return whether that worked. A failure is counted, and is only a warning."""
        try:
            call()
        except Exception as error:
            self.failures += 1
            outcome = "It is turned off until the run ends" if self.failures == MAX_FAILURES else "Training goes on"
            log.warning(f"The {self.name} tracker failed: {first_line(error).rstrip('.')}. {outcome}.")
            return False
        self.failures = 0
        return True


class MlflowRun:
    """Joins the run of a job, a notebook or a Spark driver, and leaves it open. A part gets a child of that run.

    Accelerate's own tracker opens an experiment first, takes MLFLOW_RUN_ID out of the environment and ends the run.
    """

    def __init__(self, run_id: str | None, part: str | None = None) -> None:
        self.run_id, self.part, self.is_own = run_id, part, bool(part) or not run_id

    def start(self) -> None:
        """Connect to MLflow, and create a run unless there is one to join."""
        from mlflow import MlflowClient

        self.client = MlflowClient()
        if self.is_own:
            parent, self.run_id = self.run_id, None  # should this fail, nothing is logged to the parent
            experiment = self.client.get_run(parent).info.experiment_id if parent else self._experiment_id()
            tags = {"mlflow.parentRunId": parent} if parent else None
            self.run_id = self.client.create_run(experiment, tags=tags, run_name=self.part).info.run_id

    def store_init_configuration(self, options: dict[str, Any]) -> None:
        """Log the options as the run's parameters."""
        from mlflow.entities import Param

        # A restarted job has logged them already, and MLflow refuses to change one.
        logged = self.client.get_run(self.run_id).data.params
        new = [Param(name, str(value)[:MAX_PARAM_LENGTH]) for name, value in options.items() if name not in logged]
        self.client.log_batch(self.run_id, params=new)

    def log_points(self, points: list[Point]) -> None:
        """Log the points as metrics, in as few requests as the server allows."""
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(1000 * point.logged_at), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        for start in range(0, len(metrics), MAX_METRICS_A_BATCH):
            self.client.log_batch(self.run_id, metrics[start : start + MAX_METRICS_A_BATCH])

    def finish(self, status: str = "FINISHED") -> None:
        """End the run, if it was created here."""
        if self.is_own:
            self.client.set_terminated(self.run_id, status)

    def _experiment_id(self) -> str:
        """Return the id of the experiment that the environment names, or of ours. Create it if need be."""
        import mlflow

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        on_databricks = mlflow.get_tracking_uri().startswith("databricks")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or (DATABRICKS_EXPERIMENT if on_databricks else PROJECT)
        found = self.client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self.client.create_experiment(name))


@dataclass(frozen=True)
class TrainProgress:
    """What the callback of `train` is given after each step, and again after each validation."""

    step: int  # from 1; 0 for the validation of the starting model
    total_steps: int
    epoch: float  # 1.5 is halfway through the second
    loss: float  # of that step's global batch; NaN for a validation with which a run begins or resumes
    validation: dict[str, Any] | None  # the scores, as in metrics.json; None after a step


Callback = Callable[[TrainProgress], object]


class CallbackHandler:
    """Calls the callback, and keeps its answer until the ranks can act on it together."""

    def __init__(self, callback: Callback | None) -> None:
        self.callback, self.wants_to_stop = callback, False
        self.failure: BaseException | None = None

    def has_result(self) -> bool:
        """Tell whether the callback has asked to stop or has raised, which the other ranks must then learn."""
        return self.wants_to_stop or self.failure is not None

    def on_step(self, progress: TrainProgress) -> None:
        """Call the callback, unless it has raised, or has asked to stop and this step was already under way."""
        if not self.callback or self.failure is not None or (self.wants_to_stop and progress.validation is None):
            return
        try:
            answer = self.callback(progress)
        except BaseException as error:  # even sys.exit must not leave the other ranks waiting
            self.failure = error
        else:  # not any true value: a lambda returns what it calls, such as the count of `file.write`
            self.wants_to_stop |= isinstance(answer, bool | np.bool_) and bool(answer)


class Progress:
    """Shows how far training has come: as a bar on a terminal or in a notebook, or else as lines in the log."""

    def __init__(self, total_steps: int, steps_per_epoch: int, *, visible: bool) -> None:
        self.total_steps, self.steps_per_epoch = total_steps, steps_per_epoch
        self.loss: float | None = None
        self.last_line, self.epoch_seconds = time.monotonic(), 0.0
        visible &= log.isEnabledFor(logging.INFO)
        self.notebook_bar = NotebookBar(total_steps) if visible and _in_notebook() else None
        self.bar = rich_progress.Progress(
            rich_progress.BarColumn(),
            rich_progress.TextColumn("{task.description}"),
            console=stderr,
            transient=True,
            disable=not (visible and stderr.is_terminal) or bool(self.notebook_bar),
        )
        self.bar_task = self.bar.add_task("starting", total=total_steps)

    def displayed(self) -> AbstractContextManager[object]:
        """Return a context in which the bar, if there is one, is shown."""
        return self.notebook_bar or (nullcontext() if self.bar.disable else self.bar)

    def show(self, state: RunState, step: int, loss: float, seconds: float) -> None:
        """Show a finished step with the smoothed loss, the speed and the time left, and log the end of an epoch."""
        self.epoch_seconds += seconds
        first, now = self.loss is None, time.monotonic()
        if not state.bad_losses_in_a_row:
            loss = self.loss = loss if self.loss is None else LOSS_SMOOTHING * self.loss + (1 - LOSS_SMOOTHING) * loss
        left = timedelta(seconds=round((self.total_steps - step) * state.seconds / step))
        speed = f"{state.tokens_per_second:,.0f} tokens/s"
        status = f"step {step}/{self.total_steps}, loss {loss:.4f}, {speed}, {left} left"
        self.bar.update(self.bar_task, completed=step, description=status)
        if self.notebook_bar:
            self.notebook_bar.update(step, status)
        if step % self.steps_per_epoch == 0:
            log.info(f"Epoch {step // self.steps_per_epoch} took {self.epoch_seconds:.1f} s: {status}")
            self.last_line, self.epoch_seconds = now, 0.0
        elif self.bar.disable and not self.notebook_bar and (first or now - self.last_line > SECONDS_BETWEEN_LINES):
            log.info(status.capitalize())
            self.last_line = now


class NotebookBar:
    """One output of the cell, redrawn in place. It needs no widgets, so any front end shows it and saves it."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps, self.drawn_at = total_steps, 0.0
        self.handle: Any = None
        self.content: dict[str, str] = {}

    def __enter__(self) -> None:
        self.handle = sys.modules["IPython.display"].display({"text/plain": "starting"}, raw=True, display_id=True)

    def update(self, step: int, status: str) -> None:
        """Set the bar to a step, and redraw it unless it was drawn a moment ago."""
        bar = f'<progress value="{step}" max="{self.total_steps}"></progress> {html.escape(status)}'
        self.content = {"text/html": bar, "text/plain": status}
        if time.monotonic() - self.drawn_at > SECONDS_BETWEEN_REDRAWS:
            self.handle.update(self.content, raw=True)
            self.drawn_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self.content:
            self.handle.update(self.content, raw=True)


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
