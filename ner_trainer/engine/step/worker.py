"""One rank's part of a step: micro-batches under its own budget, and exactly one synchronising backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ner_trainer.console import EVERY_RANK, log
from ner_trainer.engine.model import enable_gradient_checkpointing
from ner_trainer.engine.replica.ddp import Replica
from ner_trainer.engine.task import Examples, Task
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import Footprint, MicroBatch, RowShape, Sizes, TokenBudget, split_into_shares
from ner_trainer.runtime.compat import checkpoints_activations
from ner_trainer.runtime.device_queue import send
from ner_trainer.runtime.kernels.compiled import CompiledLayers
from ner_trainer.runtime.memory import has_headroom, is_out_of_memory, release_memory
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.predicting import predict_examples

GUARDED_STEPS = 2  # after a start, an evaluation or a recovery, the allocator's layout has not settled


class OutOfOptions(TrainingError):
    """Memory ran out and nothing more can be tried. The ranks are still in step, so they can all stop in order."""


class DoesNotFit(Exception):
    """Memory ran out where this rank can try again."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        self.micro_batch = micro_batch


class Turn(NamedTuple):
    micro_batch: MicroBatch
    counts: bool = True  # else it is a filler, which only keeps this rank in step with the others


class Worker:
    def __init__(self, task: Task, replica: Replica, row_shape: RowShape, budget: TokenBudget, breakdown: str) -> None:
        self.task, self.examples, self.replica, self.cluster = task, task.splits["train"], replica, replica.cluster
        self.row_shape, self.budget, self.breakdown = row_shape, budget, breakdown
        self.guarded_steps = GUARDED_STEPS
        self.compiled: CompiledLayers | None = None
        self.footprint: Footprint = ()  # of the latest inputs for training
        self.too_large_compiled = False

    def forward_backward(self, batch: Sequence[int], step: int) -> Tensor:
        """Leave the global batch's gradient on every rank, and return this rank's part of its loss."""
        divisor = self.task.begin_step(batch)
        while True:
            self.seed_dropout(step)
            turns = self.turns(batch, self.examples.sizes, self.row_shape)
            try:
                return self._attempt([turn.micro_batch for turn in turns], divisor)
            except DoesNotFit as error:
                failed = error.micro_batch
            if not self.recover(failed):  # out here, the traceback has let go of the activations
                self.replica.flush()  # the other ranks are waiting in theirs
                raise OutOfOptions(self.no_memory_for(failed))

    def turns(self, indices: Sequence[int], sizes: Sizes, row_shape: RowShape) -> list[Turn]:
        """This rank's micro-batches."""
        return list(map(Turn, row_shape.cut(self._share(indices, sizes), sizes, self.budget.max_tokens)))

    def _share(self, indices: Sequence[int], sizes: Sizes) -> list[int]:
        return split_into_shares(indices, sizes, self.cluster.world_size)[self.cluster.rank]

    def may_overlap(self) -> bool:
        """Whether the latest inputs' backward may communicate, which makes running out of memory in it fatal."""
        if self.cluster.world_size == 1 or self.guarded_steps:
            return False
        if self.compiled and self.compiled.uses_cuda_graphs:  # no other shape can use the memory that they hold
            return self.compiled.selected
        return self.budget.is_safe(self.footprint) and has_headroom(self.cluster.device)

    def _attempt(self, micro_batches: list[MicroBatch], divisor: float) -> Tensor:
        total, reduces = torch.zeros((), device=self.cluster.device), False
        for micro_batch in micro_batches:
            with self.within_memory(micro_batch):
                inputs = self.training_inputs(micro_batch)
            reduces = micro_batch is micro_batches[-1] and self.may_overlap()
            with self.replica.reducing(reduces):
                with self.within_memory(micro_batch):
                    loss = self.replica.forward(self.task.loss, inputs) / divisor
                with self.within_memory(micro_batch, communicating=reduces):
                    self.replica.backward(loss * self.cluster.world_size)  # DDP averages over the ranks
            total += loss.detach()
            self.budget.note_fitted(self.footprint)
        if not reduces:
            self.replica.flush()
        self.guarded_steps = max(0, self.guarded_steps - 1)
        return total

    @contextmanager
    def within_memory(self, micro_batch: MicroBatch, *, communicating: bool = False) -> Iterator[None]:
        """Running out of memory raises DoesNotFit, or ends the run if other ranks are in a collective with this one."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not (communicating or self.replica.lockstep):
                raise DoesNotFit(micro_batch) from error
            raise TrainingError(
                f"Rank {self.cluster.rank} ran out of memory while the ranks were communicating, which cannot be "
                f"retried. Run the same command with --max_tokens {max(1, micro_batch.slots // 2)}; it goes on from "
                "the last checkpoint."
            ) from error

    def recover(self, failed: MicroBatch) -> bool:
        """Drop this rank's gradients and ask for less, if there is less to ask for. No other rank notices."""
        self.replica.zero_grad()
        change: str | None
        if self.compiled:  # fixed rows and CUDA graphs take more memory, and a new budget would bring new shapes
            self.stop_compiling()
            self.budget.forget()
            self.too_large_compiled, change = True, "no compilation"
        elif self.budget.shrink(failed):
            change = f"{self.budget.max_tokens} tokens at a time"
        elif self.replica.model.supports_gradient_checkpointing and not checkpoints_activations(self.replica.model):
            enable_gradient_checkpointing(self.replica.model)
            change = "gradient checkpointing"
        else:
            change = None
        release_memory(self.cluster.device)
        if not change:
            return False
        self.budget.recoveries += 1
        self.guarded_steps = GUARDED_STEPS
        log.warning(
            f"Rank {self.cluster.rank} ran out of memory, and redoes its share with {change}.", extra=EVERY_RANK
        )
        return True

    def predict(self, examples: Examples) -> dict[int, Any]:
        """This rank's share of the predictions, by example."""
        self.guarded_steps = GUARDED_STEPS
        self.select_layers(None)
        share = self._share(range(len(examples.sizes)), examples.sizes)
        budget = TokenBudget(self.budget.max_tokens)  # its own, so that evaluation cannot change how training is cut
        predictions = self.cluster.together(
            lambda: predict_examples(
                lambda micro_batch: self.infer(examples, micro_batch),
                share,
                examples.sizes,
                budget,
                self.cluster.device,
            )
        )
        self.budget.recoveries += budget.recoveries
        return dict(zip(share, predictions, strict=True))

    def lessons(self) -> dict[str, Any]:
        """What it has learnt about memory, for `take_over`."""
        return {"max_tokens": self.budget.max_tokens, "recomputes": checkpoints_activations(self.replica.model)}

    def take_over(self, max_tokens: int, recomputes: bool) -> None:
        """Go on with what an earlier attempt had learnt about memory."""
        self.budget.max_tokens = min(self.budget.max_tokens, max_tokens)
        if recomputes:
            enable_gradient_checkpointing(self.replica.model)

    def rehearse(self, micro_batch: MicroBatch) -> None:
        """A forward and a backward pass that no other rank hears of. The caller drops the gradients."""
        work = self.task.coupling.embed if self.task.coupling else self.task.loss
        self.replica.backward(self.replica.infer(work, self.training_inputs(micro_batch)).sum())

    def select_layers(self, inputs: Inputs | None) -> None:
        if self.compiled:
            self.compiled.select(inputs)

    def stop_compiling(self) -> None:
        if self.compiled:
            self.compiled.close()
        self.compiled, self.row_shape = None, replace(self.row_shape, fixed=False)

    def seed_dropout(self, step: int, number: int = 0) -> None:
        """Dropout depends on the seed, the step and the rank, so a resume needs no generator's state."""
        entropy = [self.replica.config.seed, step, self.cluster.rank, number]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.cluster.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_inputs(self, micro_batch: MicroBatch, *, compiled: bool = True) -> Inputs:
        """With the layers chosen for them. A task may lay a micro-batch out anew, so only these show its size."""
        on_host = self.examples.collate(micro_batch)
        self.select_layers(on_host if compiled else None)
        inputs = self.on_device(on_host)
        stacks = (inputs[name] for name in ("input_ids", "decoder_input_ids") if name in inputs)
        laid_out = tuple((ids.numel(), ids.shape[-1]) for ids in stacks)
        self.footprint = laid_out or ((micro_batch.slots, micro_batch.length),)
        return inputs

    def infer(self, examples: Examples, micro_batch: MicroBatch) -> list[Any]:
        predictions: list[Any] = self.replica.infer(self.task.predict, self.inputs(examples, micro_batch))
        return predictions

    def no_memory_for(self, failed: MicroBatch) -> str:
        return (
            f"Rank {self.cluster.rank} has no memory for one example of {failed.length} subwords. "
            f"Forecast: {self.breakdown}. "
            "Try a lower --max_length, --sharding fsdp, --lora_rank 16 or a larger GPU."
        )

    def inputs(self, examples: Examples, micro_batch: MicroBatch) -> Inputs:
        return self.on_device(examples.collate(micro_batch))

    def on_device(self, inputs: Inputs) -> Inputs:
        return {name: send(tensor, self.cluster.device) for name, tensor in inputs.items()}
