"""The training loop: step, log, validate, save. Every branch in it is taken on values that all ranks share."""

import copy
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ner_trainer.config import TrainConfig
from ner_trainer.console import format_score, log
from ner_trainer.engine.checkpoint import Evaluation, RunState
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.memory_estimate import WaitingReport
from ner_trainer.engine.model import learning_rate_schedule
from ner_trainer.engine.step import UnrecoverableOOM, Worker
from ner_trainer.engine.task import Scores, examples_of
from ner_trainer.engine.tracking import Callback, CallbackHandler, Progress, Trackers, TrainProgress
from ner_trainer.errors import TrainingError
from ner_trainer.launch import StopRequest, catching_stop_signals
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.runtime.devices import HostCopy, to_device

MAX_LOSS_POINTS = 200  # of a whole run, for the trackers and the report
MAX_BAD_LOSSES = 5
MAX_SKIPPED_STEPS = 30  # the fp16 scaler may rightly skip a dozen while it finds its scale


class Votes(NamedTuple):
    """What a rank asks all ranks to do. No rank acts on its own clock or signal, or they would fall out of step."""

    stop: bool = False  # a signal came
    save: bool = False  # --checkpointing_minutes have passed
    sync_callback: bool = False  # the callback has asked to stop, or has raised


class StepResult(NamedTuple):
    """A finished step, as all ranks see it."""

    step: int  # from 1
    loss: float
    updated: bool  # False if the optimizer skipped a gradient that was not finite
    tokens: int
    seconds: float


class StepQueue:
    """The steps whose results the host has not read yet, and the votes that came with those that it has read.

    One all-reduce a step carries the loss, the votes and whether any rank failed. Reading its result would make the
    host wait for the device, so a step is read only once the next is queued. A vote therefore acts one step late.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.votes = Votes()  # each is True once any rank has cast it
        self._unread: deque[tuple[int, int, HostCopy, Exception | None]] = deque()
        self._clock = 0.0

    def start_step(self) -> None:
        """Start the clock again after a pause, so that validating and saving do not count as a step's time."""
        if not self._unread:
            self._clock = time.perf_counter()

    def push(
        self, step: int, tokens: int, loss: Tensor, updated: Tensor, votes: Votes, failure: Exception | None
    ) -> None:
        """Start the all-reduce of this rank's part of a step, without waiting for it."""
        flags = to_device(torch.tensor([failure is not None, *votes]), self.cluster.device)
        sums = self.cluster.all_reduce(torch.cat([loss.float().view(1), updated.view(1), flags]))
        self._unread.append((step, tokens, HostCopy(sums), failure))

    def read(self, *, wait_for_latest: bool) -> Iterator[StepResult]:
        """Yield the results in order, and count their votes. If a step failed on one rank, raise on all."""
        while len(self._unread) > (0 if wait_for_latest else 1):
            step, tokens, sums, failure = self._unread.popleft()
            loss, updated, failed, *counts = sums.read().tolist()
            if failed:
                self.cluster.share_failure(failure)
            self.votes = Votes(
                *(cast_before or count > 0 for cast_before, count in zip(self.votes, counts, strict=True))
            )
            started, self._clock = self._clock, time.perf_counter()
            yield StepResult(step, loss, bool(updated), tokens, self._clock - started)

    def clear_save_vote(self) -> None:
        self.votes = self.votes._replace(save=False)


def count_steps(config: TrainConfig, batches: GlobalBatches) -> int:
    """Count the steps of a run that does not stop early."""
    epochs = cast(float, config.num_train_epochs)
    return config.max_train_steps or math.ceil(round(epochs * batches.steps_per_epoch, 6))


@dataclass
class Loop:
    """Trains from `state` to the end of the run, on every rank."""

    config: TrainConfig
    batches: GlobalBatches
    worker: Worker
    checkpointer: Checkpointer
    trackers: Trackers
    state: RunState
    callback: Callback | None = None
    latest: Evaluation | None = None  # kept so that the final report need not repeat it

    def __post_init__(self) -> None:
        self.cluster, self.task, self.replica = self.worker.cluster, self.worker.task, self.worker.replica
        self.total_steps = count_steps(self.config, self.batches)
        self.learning_rate = learning_rate_schedule(self.config, self.total_steps)
        self.queue = StepQueue(self.cluster)
        self.progress = Progress(self.total_steps, self.batches.steps_per_epoch, visible=self.cluster.is_main)
        self.waiting = WaitingReport(self.replica, self.state, self.batches.batch_size)
        self.callback_handler = CallbackHandler(self.callback if self.cluster.is_main else None)
        self.last_loss = math.nan

    def train(self) -> None:
        """Run the remaining steps, and return once the last checkpoint is on the disk."""
        with catching_stop_signals() as stop_request, self.progress.displayed():
            self.replica.model.train()
            self.explain_tolerance()
            self.validate_if_due()  # step 0, or the step of a run that was stopped just before a validation
            while not self.finished():
                self.train_step(stop_request)
                self.log_steps(self.queue.read(wait_for_latest=False))
                if self.validation_is_due() or self.save_is_due() or any(self.queue.votes):
                    # A checkpoint must not hold a step whose result is unknown.
                    self.log_steps(self.queue.read(wait_for_latest=True))
                    self.stop_if_requested()
                    self.validate_if_due()
                    self.waiting.advise(self.finished())
                    self.save_if_due()
            if self.state.ended_by_callback:
                log.info(f"The callback ended training at step {self.state.step}.")
            self.checkpointer.wait()
            if self.state.best_step == 0 and self.state.step:
                self.keep_starting_model()

    def train_step(self, stop_request: StopRequest) -> None:
        """Queue the forward pass, the backward pass and the update of one global batch on the device."""
        step = self.state.step
        self.queue.start_step()
        if self.task.draw_epoch:
            self.task.draw_epoch(step // self.batches.steps_per_epoch)
        batch = self.batches[step]
        failure: Exception | None
        try:
            loss = self.worker.forward_backward(batch, step)
            failure = self.checkpointer.failure()
        except UnrecoverableOOM as error:  # go on to the all-reduce, where the other ranks learn of it
            loss, failure = torch.zeros((), device=self.cluster.device), error
        updated = self.replica.update(self.learning_rate(step))
        self.replica.share_buffers()
        self.state.step += 1
        votes = Votes(bool(stop_request), self.checkpointer.is_overdue(), self.callback_handler.has_result())
        self.queue.push(self.state.step, int(self.worker.examples.sizes[batch].sum()), loss, updated, votes, failure)

    def log_steps(self, results: Iterable[StepResult]) -> None:
        """Give each finished step to the state, the progress bar, the trackers and the callback."""
        state = self.state
        for step, loss, updated, tokens, seconds in results:
            state.record_step(loss, updated, tokens, seconds)
            self.progress.show(state, step, loss, seconds)
            if step % math.ceil(self.total_steps / MAX_LOSS_POINTS) == 0 and state.recent_losses:
                values = {"loss": state.record_loss_point(step), "learning_rate": self.learning_rate(step - 1)}
                self.trackers.log("train", values | {"tokens_per_second": state.tokens_per_second}, step)
            self.last_loss = loss
            self.call_callback(step)
            self.fail_if_diverged(step)

    def finished(self) -> bool:
        """Tell whether the last step is done, or early stopping or the callback has ended the run."""
        patience = self.config.early_stopping_patience or math.inf
        state = self.state
        return state.step >= self.total_steps or state.validations_without_gain >= patience or state.ended_by_callback

    def stop_if_requested(self) -> None:
        """Raise on all ranks if the callback has raised or, after saving a checkpoint, if a signal has come."""
        if (failure := self.sync_callback_result()) is not None:
            raise failure
        if self.queue.votes.stop:
            self.checkpointer.save(self.state)
            self.checkpointer.wait()
            raise self.shared_error(f"Stopped and saved at step {self.state.step}. Run the same command to go on.")

    def save_is_due(self) -> bool:
        """Tell whether --checkpointing_steps have passed, or a rank has voted to save."""
        steps = self.config.checkpointing_steps
        return self.queue.votes.save or bool(steps and self.state.step % steps == 0)

    def save_if_due(self) -> None:
        """Save a checkpoint if the steps or the minutes between two have passed, or the callback ended the run."""
        if self.save_is_due() or self.state.ended_by_callback:
            self.checkpointer.save(self.state, routine=True)
            self.queue.clear_save_vote()

    def validation_is_due(self) -> bool:
        """Tell whether this step is 0, or ends the run, an epoch, or --eval_steps."""
        step = self.state.step
        is_last = step == self.total_steps or self.state.ended_by_callback
        return is_last or step % (self.config.eval_steps or self.batches.steps_per_epoch) == 0

    def validate_if_due(self) -> None:
        """Validate if it is time to. If the run ends with no best model, make the last one the best."""
        state = self.state
        scores: Scores = {}
        is_wanted = state.validated_step != state.step if state.step else self.task.starts_trained
        if "validation" in self.task.splits and self.validation_is_due() and is_wanted:
            scores = self.validate()
        if self.finished() and state.best_step is None:
            if scores:
                log.warning(f"The validation {self.task.monitor} was never defined, so the last model is kept.")
            state.best_step, state.best_scores = state.step, scores
            self.checkpointer.save_best(state)

    def validate(self) -> Scores:
        """Score the validation data, log the scores, and save the model if it is the one to keep."""
        state, monitor = self.state, self.task.monitor
        scores = self.evaluate("validation").scores
        self.trackers.log("validation", scores, state.step)
        state.record_validation(scores, monitor, self.task.greater_is_better, self.task.tolerance)
        best = format_score(state.best_scores.get(monitor))
        best = f" (kept: {best} at step {state.best_step})" if state.best_scores else ""
        log.info(f"Validation {monitor} at step {state.step}: {format_score(scores[monitor])}{best}")
        self.call_callback(state.step, scores)
        failure = self.sync_callback_result()  # before the save, which records a stop
        if state.step and state.best_step == state.step:
            self.checkpointer.save_best(state)
        elif state.step and state.best_step == 0:  # or a run that is slow to pass its start would have no checkpoint
            self.checkpointer.save(state, routine=True)
        if failure is not None:
            raise failure
        if self.finished() and state.step < self.total_steps and not state.ended_by_callback:
            log.info(f"Stopping early: no gain in the last {state.validations_without_gain} validations.")
        return scores

    def explain_tolerance(self) -> None:
        """Say so if the validation data is too small to choose between close scores."""
        if self.task.tolerance and "validation" in self.task.splits:
            log.info(
                f"The validation data is so small that a lead of {self.task.tolerance:.2g} in {self.task.monitor} may "
                "be chance, so the latest model that is this close to the top score is kept. More would choose better."
            )

    def keep_starting_model(self) -> None:
        """Warn that no later model was as good as the starting one. Score that again if a resume lost its scores."""
        state, monitor = self.state, self.task.monitor
        if not state.best_scores:
            self.checkpointer.load_best(state)
            state.best_scores = self.evaluate("validation").scores
        log.warning(
            "THE RUN ENDS WITH THE STARTING WEIGHTS, since no later model was as good. Their validation "
            f"{monitor} is {format_score(state.best_scores[monitor])}, and the last step's is "
            f"{format_score(state.validations[-1][1].get(monitor))}. To learn from this data, try a --learning_rate "
            f"below {self.config.learning_rate:g}, a longer run or more data, and check that the training and "
            "validation data are labelled alike."
        )

    def evaluate(self, split: str) -> Evaluation:
        """Predict and score a split with the weights as they are now."""
        examples, predictions = examples_of(self.task, split), self.predict(split)
        scores = self.cluster.on_main(lambda: examples.score(predictions))
        self.latest = Evaluation(split, self.state.step, scores, predictions)
        return self.latest

    def predict(self, split: str) -> list[Any]:
        """Predict each example of a split on one of the ranks. Rank 0 gets all the predictions, and the rest none."""
        self.replica.model.eval()
        parts = self.cluster.gather_on_main(self.worker.predict(examples_of(self.task, split)))
        self.replica.model.train()
        found = {index: value for part in parts for index, value in part.items()}
        return [found[index] for index in range(len(found))]

    def call_callback(self, step: int, validation: Scores | None = None) -> None:
        """Call the user's callback on rank 0, after a step or a validation."""
        epoch = step / self.batches.steps_per_epoch
        progress = TrainProgress(step, self.total_steps, epoch, self.last_loss, copy.deepcopy(validation))
        self.callback_handler.on_step(progress)

    def sync_callback_result(self) -> BaseException | None:
        """Tell all ranks whether the callback asked to stop or raised. Return any error for this rank to raise."""
        failure = self.callback_handler.failure
        raised = None if failure is None else type(failure).__name__
        stop, raised = self.cluster.broadcast((self.callback_handler.wants_to_stop, raised))
        self.state.ended_by_callback |= stop
        if raised and failure is None:
            return self.shared_error(f"On rank 0, the callback raised {raised}.")
        return failure

    def fail_if_diverged(self, step: int) -> None:
        """Raise, with the likeliest cause, if the loss or the gradient has not been finite for too many steps."""
        state = self.state
        if state.bad_losses_in_a_row >= min(MAX_BAD_LOSSES, self.total_steps):
            symptom = f"The loss has not been finite for {state.bad_losses_in_a_row} steps"
        elif state.skipped_in_a_row >= MAX_SKIPPED_STEPS:
            symptom = f"The gradient has not been finite for {state.skipped_in_a_row} steps"
        else:
            return
        if self.replica.accelerator.mixed_precision == "fp16":
            cause = "this model overflows in fp16, as T5 does. Pass --mixed_precision no, or bf16 where the GPU has it"
        elif not state.updates:
            cause = "the model's weights hold NaN, since it never took a step. Try another --model_name_or_path"
        else:
            cause = f"--learning_rate {self.config.learning_rate:g} is too high. Lower it, and keep --max_grad_norm on"
        raise self.shared_error(f"{symptom}, up to step {step}. Most likely {cause}.")

    def shared_error(self, message: str) -> TrainingError:
        """Make an error for every rank to raise, which only rank 0 prints."""
        error = TrainingError(message)
        error.is_echo = not self.cluster.is_main
        return error
