"""MERGED."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.console import log
from ner_trainer.engine.checkpoint import (
    Checkpoint,
    RunFingerprint,
    RunState,
    differences,
    identify_model,
    list_checkpoints,
)
from ner_trainer.engine.ddp import BUFFER, WEIGHT
from ner_trainer.engine.distributed import NamedTensors
from ner_trainer.engine.hub import model_card
from ner_trainer.engine.model import build_trainable, merge_adapters, set_buffer, trainable_parameters
from ner_trainer.engine.run_dir import OutputDir
from ner_trainer.engine.step import Worker
from ner_trainer.engine.task import Scores
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.devices import free_memory
from ner_trainer.runtime.pretrained import quiet_transformers
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import writing_to

# --- was engine/saving/background.py
# Writing to the disk while training goes on, from a copy in host memory.

THREAD_NAME = "ner_trainer-writer"
MEMORY_SHARE = 0.25  # of the free host memory, the most that a copy may take


def room_for(copy_bytes: int, processes_on_node: int) -> bool:
    """The node's other processes are taken to hold as much as this one."""
    return copy_bytes <= MEMORY_SHARE * processes_on_node * free_memory(torch.device("cpu"), processes_on_node)


def host_copy(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """All are copied now, and each is let go as it is taken."""
    copies = deque((name, tensor.to("cpu", copy=True)) for name, tensor in tensors)
    return (copies.popleft() for _ in range(len(copies)))


class BackgroundWriter:
    """Runs jobs in order. After one has failed, no other runs: it may rest on what that one should have written."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        # Not the thread itself: after a Ctrl-C in `Thread.join`, Python before 3.13 takes it to have ended.
        self._done: threading.Event | None = None

    def start(self, job: Callable[[], None]) -> None:
        done = threading.Event()
        threading.Thread(target=self._follow, args=(self._done, job, done), name=THREAD_NAME).start()
        self._done = done

    def run(self, job: Callable[[], None]) -> None:
        """Here and now. The disk's failure waits to be shared; after any other, the ranks may be out of step."""
        self.join()
        try:
            job()
        except TrainingError as error:
            self.failure = error

    def join(self) -> None:
        if self._done:
            self._done.wait()

    def wait(self) -> None:
        self.join()
        if self.failure:
            raise self.failure

    def _follow(self, earlier: threading.Event | None, job: Callable[[], None], done: threading.Event) -> None:
        if earlier:
            earlier.wait()
        try:
            if not self.failure:
                job()
        except Exception as error:
            self.failure = error
        finally:
            done.set()


# --- was engine/saving/checkpointer.py
# Saving and resuming. Rank 0 alone touches the disk: it gathers to save and broadcasts to resume.

MODEL_KINDS = (WEIGHT, BUFFER)


class Checkpointer:
    """Each best model is a checkpoint too, so model/ can always be written again.

    Writing goes on beside training, one save at a time. Public methods are collectives, unless they say otherwise.
    """

    def __init__(self, output: OutputDir, identity: RunFingerprint, worker: Worker) -> None:
        self.output, self.identity, self.worker = output, identity, worker
        self.config, self.cluster, self.replica = output.config, worker.cluster, worker.replica
        self.saved_step, self.saved_at = 0, time.monotonic()
        self.damaged: set[int] = set()
        self.writer = BackgroundWriter()

    def is_overdue(self) -> bool:
        """This rank's vote, and no collective."""
        minutes = self.config.checkpointing_minutes
        return bool(minutes and time.monotonic() - self.saved_at >= 60 * minutes)

    def failure(self) -> Exception | None:
        """Of a save that the run cannot do without, if it has failed by now. No collective."""
        return self.writer.failure

    def wait(self) -> None:
        """Until all is on the disk."""
        self.cluster.run_on_all_ranks(self.writer.wait)

    def close(self) -> None:
        """Even a run that fails completes the save that it began. No collective."""
        self.writer.join()

    def save(self, state: RunState, *, routine: bool = False) -> None:
        """A routine checkpoint that cannot be written is no reason to lose the run."""
        if state.step == self.saved_step:  # writing it again could tear the only one there is
            return
        self.wait()
        self.cluster.on_main(self._check_presence)
        record: dict[str, Any] = {
            "identity": self.identity,
            "state": asdict(replace(state, oom_recoveries=self.count_recoveries(state))),
            "scaler": self.replica.scaler_state,
            "max_tokens_option": self.config.max_tokens,
            "ranks": self.cluster.gather(self.worker.state_dict()),
            "too_large_compiled": self.cluster.gather(self.worker.too_large_compiled),
        }
        tensors = self.replica.tensors()
        if self.cluster.is_main:
            write = partial(self._write, state.step, record, routine)
            if room_for(self.replica.checkpoint_bytes, self.cluster.local_size):
                self.writer.start(partial(write, host_copy(tensors)))
            else:
                self.writer.run(partial(write, tensors))
        deque(tensors, maxlen=0)  # gathering shards is collective, so every rank goes through them all
        self.saved_step, self.saved_at = state.step, time.monotonic()

    def save_best(self, state: RunState) -> None:
        self.save(state)
        scores = {"validation": state.best_scores} if state.best_scores else {}
        if self.worker.task.saves_in_background and self.cluster.on_main(
            lambda: room_for(self.replica.model_bytes, self.cluster.local_size)
        ):
            self.cluster.on_main(lambda: self.writer.start(self._model_writer(state.step, scores)))
        else:
            self.publish(state, scores)

    def resume(self) -> RunState:
        """Load the newest checkpoint that is whole, if there is one."""
        record = self.cluster.on_main(self._newest_record)
        if record is None:
            return RunState()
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
        if state.best_step is not None and state.best_step != state.step:
            self._load(state.best_step, MODEL_KINDS)

    def publish(self, state: RunState, scores: dict[str, Scores]) -> None:
        """Write model/ from the best checkpoint, through a fresh model: the same plain files under any sharding."""
        if (step := state.best_step) is not None:
            self.wait()
            self.cluster.on_main(lambda: self._model_writer(step, scores)())

    def count_recoveries(self, state: RunState) -> int:
        return state.oom_recoveries + int(self.cluster.sum([self.worker.budget.recoveries])[0])

    def _checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint.at(self.output.checkpoints, step)

    def _own_checkpoint(self, step: int) -> Checkpoint:
        """The folders were this run's at its start, but anything may have happened to them since."""
        checkpoint = self._checkpoint(step)
        if (record := checkpoint.state()) is None:
            raise TrainingError(f"{checkpoint.folder} has gone missing. Run the same command again.")
        if found := differences(record["identity"], self.identity):
            raise TrainingError(
                f"{checkpoint.folder} is now another run's: {'; '.join(found)}. Give each its own --checkpoint_dir."
            )
        return checkpoint

    def _check_presence(self) -> None:
        with suppress(OSError):  # the write that follows will tell
            self.output.presence.check()

    def _write(self, step: int, record: dict[str, Any], routine: bool, tensors: NamedTensors) -> None:
        try:
            with writing_to(self.output.checkpoints):
                self._checkpoint(step).write(record, tensors)
                self.damaged.discard(step)
                self._prune(step)
        except TrainingError as error:
            if not routine:
                raise
            log.warning(f"{error} Training goes on.")

    def _prune(self, newest: int) -> None:
        """Keep the newest few, and the best that each of those would go back to."""
        found = list_checkpoints(self.output.checkpoints)
        records = (item.state() for item in found if item.step <= newest and item.step not in self.damaged)
        kept = [record["state"] for record in records if record][: self.config.save_total_limit]
        needed = {state[key] for state in kept for key in ("step", "best_step")}
        for checkpoint in found:
            if checkpoint.step not in needed:
                checkpoint.delete()

    def _newest_record(self) -> dict[str, Any] | None:
        for checkpoint in list_checkpoints(self.output.checkpoints):
            if self._is_whole(checkpoint) and (record := checkpoint.state()):
                state = RunState(**record["state"])
                if state.best_step not in (None, state.step) and not self._is_whole(self._checkpoint(state.best_step)):
                    log.warning("That was the best model so far, so the choice of the best starts again from here.")
                    state.forget_best()
                return {**record, "state": asdict(state)}
        return None

    def _is_whole(self, checkpoint: Checkpoint) -> bool:
        if fault := checkpoint.fault():
            log.warning(f"Skipping the checkpoint {checkpoint.folder}: {fault}.")
            self.damaged.add(checkpoint.step)
        return not fault

    def _load(self, step: int, kinds: tuple[str, ...] = ("",)) -> None:
        checkpoint = self.cluster.on_main(lambda: self._own_checkpoint(step))
        for key, tensor in self.cluster.stream(checkpoint.tensors(kinds) if self.cluster.is_main else ()):
            self.replica.load_tensor(key, tensor)

    def _model_writer(self, step: int, scores: dict[str, Scores]) -> Callable[[], None]:
        """The fresh model is built now: that draws on the generator of dropout, and patches torch for a while."""
        return partial(self._write_model, build_trainable(self.worker.task, self.config), step, scores)

    @torch.no_grad()
    def _write_model(self, model: PreTrainedModel, step: int, scores: dict[str, Scores]) -> None:
        parameters = trainable_parameters(model)
        if any(not parameter.requires_grad for parameter in model.parameters()):  # those were read from the disk again
            base = str(self.config.model_name_or_path)
            if not identify_model(base).items() <= self.identity.items():
                raise TrainingError(f"{base} has changed during this run, which needs it. Put it back, and run again.")
        for key, tensor in self._own_checkpoint(step).tensors(MODEL_KINDS):
            kind, _, name = key.partition("/")
            if kind == BUFFER:
                set_buffer(model, name, tensor)
            else:
                parameters.pop(name).copy_(tensor)
        if parameters:
            raise TrainingError(
                f"{self._checkpoint(step).folder} lacks weights of this model. Delete it, and run again."
            )
        merge_adapters(model)
        # Through a local folder, since transformers and safetensors rename what they write.
        with writing_to(self.output.model), scratch_folder() as scratch, quiet_transformers():
            card = model_card(self.worker.task, self.config, self.identity["batch_size"], scores)
            (scratch / "README.md").write_text(card, encoding="utf-8", errors="replace")
            self.worker.task.save_model(model, scratch)
            self.output.publish(scratch)
