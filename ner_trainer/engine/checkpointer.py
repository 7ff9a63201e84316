"""Save and resume a run. Rank 0 alone touches the disk: it gathers to save, and broadcasts to resume.

It writes while training goes on, from a copy in host memory.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.console import log
from ner_trainer.engine.checkpoint import (
    Checkpoint,
    RunIdentity,
    RunState,
    describe_differences,
    identify_model,
    list_checkpoints,
)
from ner_trainer.engine.ddp import BUFFER, WEIGHT
from ner_trainer.engine.distributed import NamedTensors
from ner_trainer.engine.hub import model_card
from ner_trainer.engine.model import (
    build_trainable,
    merge_adapters,
    persistent_buffers,
    refuse_changed_base,
    set_buffer,
    trainable_parameters,
)
from ner_trainer.engine.run_dir import OutputDir
from ner_trainer.engine.step import Worker
from ner_trainer.engine.task import Scores
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.devices import free_memory
from ner_trainer.runtime.pretrained import quiet_transformers
from ner_trainer.storage import scratch_folder, writing_to

THREAD_NAME = "ner_trainer-writer"
MAX_MEMORY_SHARE = 0.25  # of the free host memory, for a copy
MODEL_KINDS = (WEIGHT, BUFFER)


class Checkpointer:
    """Writes and loads checkpoints and model/. Each best model is a checkpoint, so model/ can always be written again.

    The starting model alone needs none, since it can be built again. So a run that fails early leaves its folder free.
    Writing goes on beside training, one save at a time. Public methods are collectives, unless they say otherwise.
    """

    def __init__(self, output: OutputDir, identity: RunIdentity, worker: Worker, last_step: int) -> None:
        self.output, self.identity, self.worker, self.last_step = output, identity, worker, last_step
        self.config, self.cluster, self.replica = output.config, worker.cluster, worker.replica
        self.saved_step, self.saved_at = 0, time.monotonic()
        self.damaged: set[int] = set()  # steps
        self.writer = BackgroundWriter()

    def is_overdue(self) -> bool:
        """Tell whether --checkpointing_minutes have passed since the last save, by this rank's clock. No collective."""
        minutes = self.config.checkpointing_minutes
        return bool(minutes and time.monotonic() - self.saved_at >= 60 * minutes)

    def failure(self) -> Exception | None:
        """Return the error of a save that the run cannot do without, if one has failed by now. No collective."""
        return self.writer.failure

    def wait(self) -> None:
        """Wait until every save is on the disk, and raise on all ranks if one has failed."""
        self.cluster.run_on_all_ranks(self.writer.wait)

    def close(self) -> None:
        """Wait for the save that is under way, which even a failing run completes. No collective."""
        self.writer.join()

    def save(self, state: RunState, *, routine: bool = False) -> None:
        """Start to write this step's checkpoint. If a `routine` one cannot be written, that is only a warning."""
        if state.step == self.saved_step:  # writing it again could tear the only one there is
            return
        self.wait()
        self.cluster.on_main(self._check_lock)
        record: dict[str, Any] = {
            "identity": self.identity,
            "state": asdict(replace(state, oom_recoveries=self.count_recoveries(state))),
            "scaler": self.replica.scaler_state,
            "max_tokens_option": self.config.max_tokens,
            "ranks": self.cluster.gather(self.worker.state_dict()),
            "too_large_compiled": self.cluster.gather(self.worker.too_large_compiled),
        }
        # After the last step the optimizer's moments are of no use, and no training is left for a copy to overlap.
        is_last = state.step == self.last_step
        tensors = self.replica.tensors(with_moments=not is_last)
        if self.cluster.is_main:
            write = partial(self._write, state.step, record, routine)
            if not is_last and has_room_for(self.replica.checkpoint_bytes, self.cluster.local_size):
                self.writer.start(partial(write, copy_to_host(tensors)))
            else:
                self.writer.run(partial(write, tensors))
        deque(tensors, maxlen=0)  # gathering shards is collective, so every rank goes through them all
        self.saved_step, self.saved_at = state.step, time.monotonic()

    def save_best(self, state: RunState) -> None:
        """Save this step as a checkpoint and as model/, in the background if the task and the memory allow it."""
        self.save(state)
        if state.step == self.last_step:  # the run publishes its model next, calibrated
            return
        scores = {"validation": state.best_scores} if state.best_scores else {}
        fits = partial(has_room_for, self.replica.model_bytes, self.cluster.local_size)
        if self.worker.task.saves_in_background and self.cluster.on_main(fits):
            self.cluster.on_main(lambda: self.writer.start(self._prepare_model_write(state.step, scores)))
        else:
            self.publish(state, scores)

    def resume(self) -> RunState:
        """Load the newest checkpoint that is whole and return its state, or return a new state if there is none."""
        record = self.cluster.on_main(self._find_newest_record)
        if record is None:
            return RunState()
        if self.config.lora_rank and not self.identity.keys() & {"commits", "model_sha256"}:
            self.cluster.on_main(lambda: refuse_changed_base(self.worker.task, self.config, self.output.model))
        state = RunState(**record["state"])
        self._load(state.step)
        self.replica.set_update_count(state.updates)
        if record["scaler"]:
            self.replica.load_scaler_state(record["scaler"])
        if len(record["ranks"]) == self.cluster.world_size and record["max_tokens_option"] == self.config.max_tokens:
            self.worker.load_state_dict(record["ranks"][self.cluster.rank])
            self.worker.too_large_compiled = record["too_large_compiled"][self.cluster.rank]
        if state.oom_recoveries:
            self.worker.budget.forget()  # the forecast's margin has proved wrong
        self.saved_step = state.step
        log.info(f"Resuming from step {state.step}.")
        return state

    def load_best(self, state: RunState) -> None:
        """Load the weights of the best step, unless it is the current one."""
        if state.best_step is None or state.best_step == state.step:
            return
        if state.best_step == 0:
            self._load_starting_model()
        else:
            self._load(state.best_step, MODEL_KINDS)

    def publish(self, state: RunState, scores: dict[str, Scores]) -> None:
        """Write model/ from the best checkpoint, and wait for it."""
        if (step := state.best_step) is not None:
            self.wait()
            self.cluster.on_main(lambda: self._prepare_model_write(step, scores)())

    def update_card(self, scores: dict[str, Scores]) -> None:
        """Write the card of the published model again, with these scores."""

        def write() -> None:
            with writing_to(self.output.model), scratch_folder() as scratch:
                self._write_card(scratch, scores)
                self.output.publish(scratch)

        self.cluster.on_main(write)

    def count_recoveries(self, state: RunState) -> int:
        """Count the recoveries from running out of memory, over all ranks and all attempts of the run."""
        return state.oom_recoveries + int(self.cluster.sum([self.worker.budget.recoveries])[0])

    def _checkpoint_at(self, step: int) -> Checkpoint:
        return Checkpoint.at(self.output.checkpoints, step)

    def _open_checkpoint(self, step: int) -> Checkpoint:
        """Return a saved step's checkpoint. Raise if it has gone since the run began, or is now another run's."""
        checkpoint = self._checkpoint_at(step)
        if (record := checkpoint.state()) is None:
            raise TrainingError(f"{checkpoint.folder} has gone missing. Run the same command again.")
        if found := describe_differences(record["identity"], self.identity):
            raise TrainingError(
                f"{checkpoint.folder} is now another run's: {'; '.join(found)}. Give each its own --checkpoint_dir."
            )
        return checkpoint

    def _check_lock(self) -> None:
        with suppress(OSError):  # the write that follows will report it
            self.output.lock.check_held()

    def _write(self, step: int, record: dict[str, Any], routine: bool, tensors: NamedTensors) -> None:
        """Write a checkpoint, and delete those that are no longer needed."""
        try:
            with writing_to(self.output.checkpoints):
                self._checkpoint_at(step).write(record, tensors)
                self.damaged.discard(step)
                self._prune(step)
        except TrainingError as error:
            if not routine:
                raise
            log.warning(f"{error} Training goes on.")

    def _prune(self, newest: int) -> None:
        """Delete all checkpoints but the newest --save_total_limit, and the best one that each of those names."""
        found = list_checkpoints(self.output.checkpoints)
        records = (item.state() for item in found if item.step <= newest and item.step not in self.damaged)
        kept = [record["state"] for record in records if record][: self.config.save_total_limit]
        needed = {state[key] for state in kept for key in ("step", "best_step")}
        for checkpoint in found:
            if checkpoint.step not in needed:
                checkpoint.delete()

    def _find_newest_record(self) -> dict[str, Any] | None:
        """Return the state.json of the newest checkpoint that is whole. If its best step is damaged, forget that."""
        for checkpoint in list_checkpoints(self.output.checkpoints):
            if self._verify(checkpoint) and (record := checkpoint.state()):
                state = RunState(**record["state"])
                best = state.best_step
                if best and best != state.step and not self._verify(self._checkpoint_at(best)):
                    log.warning("That was the best model so far, so the choice of the best starts again from here.")
                    state.forget_best()
                return {**record, "state": asdict(state)}
        return None

    def _verify(self, checkpoint: Checkpoint) -> bool:
        """Tell whether a checkpoint is whole. If not, warn, and remember its step as damaged."""
        if damage := checkpoint.find_damage():
            log.warning(f"Skipping the checkpoint {checkpoint.folder}: {damage}.")
            self.damaged.add(checkpoint.step)
        return not damage

    def _load(self, step: int, kinds: tuple[str, ...] = ("",)) -> None:
        """Read a checkpoint's tensors of these kinds on rank 0, and load them on every rank."""
        checkpoint = self.cluster.on_main(lambda: self._open_checkpoint(step))
        for key, tensor in self.cluster.stream(checkpoint.tensors(kinds) if self.cluster.is_main else ()):
            self.replica.load_tensor(key, tensor)

    def _load_starting_model(self) -> None:
        """Build the starting model again on rank 0, and load its weights on every rank."""
        tensors: list[tuple[str, Tensor]] = []

        def build() -> None:
            model = build_trainable(self.worker.task, self.config)
            tensors.extend((f"{WEIGHT}/{name}", value.detach()) for name, value in trainable_parameters(model).items())
            tensors.extend((f"{BUFFER}/{name}", model.get_buffer(name)) for name in persistent_buffers(model))

        self.cluster.on_main(build)
        for key, tensor in self.cluster.stream(tensors):
            self.replica.load_tensor(key, tensor)

    def _prepare_model_write(self, step: int, scores: dict[str, Scores]) -> Callable[[], None]:
        """Return a job that writes model/ from a checkpoint, and that may run in another thread.

        Its fresh model is built now, since that draws on the generator of dropout, and patches torch for a while.
        """
        return partial(self._write_model, build_trainable(self.worker.task, self.config), step, scores)

    @torch.no_grad()
    def _write_model(self, model: PreTrainedModel, step: int, scores: dict[str, Scores]) -> None:
        """Give a fresh model a step's weights and save that as model/: the same plain files under any sharding."""
        if step == 0 or not all(weight.requires_grad for weight in model.parameters()):  # read from the disk again
            base = str(self.config.model_name_or_path)
            if not identify_model(base).items() <= self.identity.items():
                raise TrainingError(f"{base} has changed during this run, which needs it. Put it back, and run again.")
        if step:
            _copy_weights(self._open_checkpoint(step), model)
        merge_adapters(model)
        # Through a local folder, since transformers and safetensors rename what they write.
        with writing_to(self.output.model), scratch_folder() as scratch, quiet_transformers():
            self._write_card(scratch, scores)
            self.worker.task.save_model(model, scratch)
            self.output.publish(scratch)

    def _write_card(self, folder: Path, scores: dict[str, Scores]) -> None:
        card = model_card(self.worker.task, self.config, self.identity["batch_size"], scores)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")


def _copy_weights(checkpoint: Checkpoint, model: PreTrainedModel) -> None:
    """Set a plain model's trained weights and its buffers from a checkpoint."""
    parameters = trainable_parameters(model)
    for key, tensor in checkpoint.tensors(MODEL_KINDS):
        kind, _, name = key.partition("/")
        if kind == BUFFER:
            set_buffer(model, name, tensor)
        else:
            # Not copied: writing to the weights that it was loaded with would read them all from the disk first.
            parameter = parameters.pop(name)
            parameter.data = tensor.to(parameter).view_as(parameter)
    if parameters:
        raise TrainingError(f"{checkpoint.folder} lacks weights of this model. Delete it, and run again.")


def has_room_for(copy_bytes: int, processes_on_node: int) -> bool:
    """Tell whether host memory has room for a copy. The node's other processes are taken to hold as much as this."""
    return copy_bytes <= MAX_MEMORY_SHARE * processes_on_node * free_memory(torch.device("cpu"), processes_on_node)


def copy_to_host(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Copy all the tensors to host memory now, and return an iterator that frees each copy as it is consumed."""
    copies = deque((name, tensor.to("cpu", copy=True)) for name, tensor in tensors)
    return (copies.popleft() for _ in range(len(copies)))


class BackgroundWriter:
    """Runs jobs in order. After one has failed no other runs, since it may need what that one should have written."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        # Not the thread itself: after a Ctrl-C in `Thread.join`, Python before 3.13 takes it to have ended.
        self._done: threading.Event | None = None

    def start(self, job: Callable[[], None]) -> None:
        """Queue a job, to run in a thread after the earlier ones."""
        done = threading.Event()
        threading.Thread(target=self._run_after, args=(self._done, job, done), name=THREAD_NAME).start()
        self._done = done

    def run(self, job: Callable[[], None]) -> None:
        """Run a job in this thread. Keep a disk's failure for `wait`; raise any other, as ranks may be out of step."""
        self.join()
        try:
            job()
        except TrainingError as error:
            self.failure = error

    def join(self) -> None:
        """Wait until all jobs have ended."""
        if self._done:
            self._done.wait()

    def wait(self) -> None:
        """Wait until all jobs have ended, and raise the error of one that failed."""
        self.join()
        if self.failure:
            raise self.failure

    def _run_after(self, earlier: threading.Event | None, job: Callable[[], None], done: threading.Event) -> None:
        """Wait for the earlier job, run this one unless a job has failed, and set `done`."""
        if earlier:
            earlier.wait()
        try:
            if not self.failure:
                job()
        except Exception as error:
            self.failure = error
        finally:
            done.set()
