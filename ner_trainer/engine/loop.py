"""The training loop. Every branch in it is taken on values that all ranks share."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from ner_trainer.config import TrainConfig
from ner_trainer.console import format_score, log
from ner_trainer.engine.checkpoint import Evaluation, RunState
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.engine.launch import StopRequest, catching_stop_signals
from ner_trainer.engine.model import learning_rate_schedule
from ner_trainer.engine.scaling import WaitingReport
from ner_trainer.engine.step import UnrecoverableOOM, Worker
from ner_trainer.engine.task import Scores, examples_of
from ner_trainer.engine.tracking import Callback, Listener, Progress, Trackers, TrainProgress
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.runtime.devices import Readout, send

POINTS_TRACKED = 200
MAX_BAD_LOSSES = 5
MAX_SKIPPED_STEPS = 30  # the fp16 scaler may rightly skip a dozen while it finds its scale


class QueuedStep(NamedTuple):
    """A step that the device may still be working on."""

    number: int  # from 1
    tokens: int
    sums: Readout  # over the ranks: the loss, whether it updated, and the votes to stop, save, fail and pause
    failure: Exception | None  # this rank's


@dataclass
class Loop:
    config: TrainConfig
    batches: GlobalBatches
    worker: Worker
    checkpointer: Checkpointer
    trackers: Trackers
    state: RunState
    callback: Callback | None = None
    latest: Evaluation | None = None

    def __post_init__(self) -> None:
        self.cluster, self.task, self.replica = self.worker.cluster, self.worker.task, self.worker.replica
        epochs = cast(float, self.config.num_train_epochs)
        self.total_steps = self.config.max_train_steps or math.ceil(round(epochs * self.batches.steps_per_epoch, 6))
        self.learning_rate = learning_rate_schedule(self.config, self.total_steps)
        self.progress = Progress(self.total_steps, self.batches.steps_per_epoch, visible=self.cluster.is_main)
        self.waiting = WaitingReport(self.replica, self.state, self.batches.batch_size)
        self.listener, self.loss = Listener(self.callback if self.cluster.is_main else None), math.nan
        self.stop_agreed = self.save_agreed = self.pause_agreed = False

    def train(self) -> None:
        with catching_stop_signals() as stop_request, self.progress.displayed():
            self.validate_if_due()  # a run may have been stopped just before one
            while not self.finished():
                self.train_until_a_pause(stop_request)
                if (failure := self.hear_callback()) is not None:
                    raise failure
                if self.stop_agreed:
                    self.checkpointer.save(self.state)
                    self.checkpointer.wait()
                    raise self.shared_error(
                        f"Stopped and saved at step {self.state.step}. Run the same command to go on."
                    )
                self.validate_if_due()
                self.waiting.advise(self.finished())
                if self.save_is_due() or self.state.ended_by_callback:
                    self.checkpointer.save(self.state, routine=True)
                    self.save_agreed = False
            if self.state.ended_by_callback:
                log.info(f"The callback ended training at step {self.state.step}.")
            self.checkpointer.wait()

    def train_until_a_pause(self, stop_request: StopRequest) -> None:
        """Each step is read once the next is queued, so that the device never waits for the host."""
        self.replica.model.train()
        self.clock = time.perf_counter()
        queued = self.train_step(stop_request)
        while not (self.stop_agreed or self.pause_agreed or self.save_is_due() or self.validation_is_due()):
            earlier, queued = queued, self.train_step(stop_request)
            self.read(earlier)
        self.read(queued)

    def train_step(self, stop_request: StopRequest) -> QueuedStep:
        step, device = self.state.step, self.cluster.device
        if draw_epoch := getattr(self.task, "draw_epoch", None):
            draw_epoch(step // self.batches.steps_per_epoch)
        batch = self.batches[step]
        failure: Exception | None
        try:
            loss, failure = self.worker.forward_backward(batch, step), self.checkpointer.failure()
        except UnrecoverableOOM as error:
            loss, failure = torch.zeros((), device=device), error
        updated = self.replica.update(self.learning_rate(step))
        self.replica.share_buffers()
        # The step's one control collective: no rank acts on its own clock, signal or failure.
        votes = [bool(stop_request), self.checkpointer.is_overdue(), failure is not None, self.listener.wants_a_pause()]
        sums = torch.cat([loss.float().view(1), updated.view(1), send(torch.tensor(votes), device)])
        sums = self.cluster.all_reduce(sums)
        self.state.step += 1
        return QueuedStep(step + 1, int(self.worker.examples.sizes[batch].sum()), Readout(sums), failure)

    def read(self, step: QueuedStep) -> None:
        loss, updated, stop, save, failed, pause = step.sums.read()
        if failed:
            self.cluster.share_failure(step.failure)
        self.stop_agreed |= bool(stop)
        self.save_agreed |= bool(save)
        self.pause_agreed |= bool(pause)
        started, self.clock = self.clock, time.perf_counter()
        self.state.note_result(loss, bool(updated), step.tokens, self.clock - started)
        self.progress.show(self.state, step.number, loss, self.clock - started)
        self.track(step.number)
        self.loss = loss
        self.tell_callback(step.number)
        self.fail_if_diverged(step.number)

    def tell_callback(self, step: int, validation: Scores | None = None) -> None:
        epoch = step / self.batches.steps_per_epoch
        self.listener.tell(TrainProgress(step, self.total_steps, epoch, self.loss, copy.deepcopy(validation)))

    def hear_callback(self) -> BaseException | None:
        """A collective, for a pause. It notes a wish to stop, and returns what this rank must raise."""
        failure = self.listener.failure
        raised = None if failure is None else type(failure).__name__
        stop, raised = self.cluster.broadcast((self.listener.wants_to_stop, raised))
        self.state.ended_by_callback |= stop
        if raised and failure is None:
            return self.shared_error(f"On rank 0, the callback raised {raised}.")
        return failure

    def track(self, step: int) -> None:
        state = self.state
        if step % math.ceil(self.total_steps / POINTS_TRACKED) == 0 and state.recent_losses:
            loss, speed, rate = state.note_point(step), state.tokens_per_second, self.learning_rate(step - 1)
            self.trackers.log("train", {"loss": loss, "learning_rate": rate, "tokens_per_second": speed}, step)

    def save_is_due(self) -> bool:
        steps = self.config.checkpointing_steps
        return self.save_agreed or bool(steps and self.state.step % steps == 0)

    def validation_is_due(self) -> bool:
        step = self.state.step
        is_last = step == self.total_steps or self.state.ended_by_callback
        return is_last or step % (self.config.eval_steps or self.batches.steps_per_epoch) == 0

    def finished(self) -> bool:
        patience = self.config.early_stopping_patience or math.inf
        state = self.state
        return state.step >= self.total_steps or state.validations_without_gain >= patience or state.ended_by_callback

    def validate_if_due(self) -> None:
        state = self.state
        scores: Scores = {}
        if "validation" in self.task.splits and self.validation_is_due() and state.validated_step != state.step:
            scores = self.validate()
        if self.finished() and state.best_step is None:
            if scores:
                log.warning(f"The validation {self.task.monitor} was never defined, so the last model is kept.")
            state.best_step, state.best_scores = state.step, scores
            self.checkpointer.save_best(state)

    def validate(self) -> Scores:
        state, monitor = self.state, self.task.monitor
        scores = self.evaluate("validation").scores
        self.trackers.log("validation", scores, state.step)
        state.note_validation(scores, monitor, self.task.greater_is_better)
        best = format_score(state.best_scores.get(monitor))
        best = f" (best: {best} at step {state.best_step})" if state.best_scores else ""
        log.info(f"Validation {monitor} at step {state.step}: {format_score(scores[monitor])}{best}")
        self.tell_callback(state.step, scores)
        failure = self.hear_callback()  # before the save, which records a stop
        if state.best_step == state.step:
            self.checkpointer.save_best(state)
        if failure is not None:
            raise failure
        if self.finished() and state.step < self.total_steps and not state.ended_by_callback:
            log.info(f"Stopping early: no gain in the last {state.validations_without_gain} validations.")
        return scores

    def predict(self, split: str) -> list[Any]:
        """Each example is predicted once, by one rank, and rank 0 gets them all."""
        self.replica.model.eval()
        parts = self.cluster.gather_on_main(self.worker.predict(examples_of(self.task, split)))
        found = {index: value for part in parts for index, value in part.items()}
        return [found[index] for index in range(len(found))]

    def evaluate(self, split: str) -> Evaluation:
        examples, predictions = examples_of(self.task, split), self.predict(split)
        scores = self.cluster.on_main(lambda: examples.score(predictions))
        self.latest = Evaluation(split, self.state.step, scores, predictions)
        return self.latest

    def fail_if_diverged(self, step: int) -> None:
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
        error = TrainingError(message)
        error.is_echo = not self.cluster.is_main
        return error
