"""MERGED."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ner_trainer.console import EVERY_RANK, log
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.model import enable_gradient_checkpointing
from ner_trainer.engine.task import Coupling, Examples, Task
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import (
    GROUPED_BY_LENGTH,
    Footprint,
    MicroBatch,
    RowShape,
    Sizes,
    TokenBudget,
    split_into_shares,
)
from ner_trainer.runtime.compiled import CompiledLayers
from ner_trainer.runtime.devices import has_headroom, is_out_of_memory, release_memory, send
from ner_trainer.runtime.packing import Inputs, predict_examples
from ner_trainer.runtime.pretrained import checkpoints_activations

# --- was engine/step/worker.py
# One rank's part of a step: micro-batches under its own budget, and exactly one synchronising backward.

GUARDED_STEPS = 2  # after a start, an evaluation or a recovery, the allocator's layout has not settled


class UnrecoverableOOM(TrainingError):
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
                raise UnrecoverableOOM(self.no_memory_for(failed))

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
        predictions = self.cluster.run_on_all_ranks(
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

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank has learnt about its memory, for a checkpoint."""
        return {"max_tokens": self.budget.max_tokens, "recomputes": checkpoints_activations(self.replica.model)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take the token budget and the gradient checkpointing that this rank needed before the run was stopped."""
        self.budget.max_tokens = min(self.budget.max_tokens, saved["max_tokens"])
        if saved["recomputes"]:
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


# --- was engine/step/lockstep.py
# The step where forward passes communicate: every rank runs as many micro-batches, and none can retry alone.


class LockstepWorker(Worker):
    def forward_backward(self, batch: Sequence[int], step: int) -> Tensor:
        divisor = self.task.begin_step(batch)
        self.seed_dropout(step)
        total = torch.zeros((), device=self.cluster.device)
        turns = self.turns(batch, self.examples.sizes, self.row_shape)
        for number, (micro_batch, counts) in enumerate(turns, start=1):
            with self.within_memory(micro_batch), self.replica.reducing(number == len(turns)):
                loss = self.replica.forward(self.task.loss, self.training_inputs(micro_batch)) * counts / divisor
                self.replica.backward(loss * self.cluster.world_size)
            total += loss.detach()
        return total

    @torch.no_grad()
    def predict(self, examples: Examples) -> dict[int, Any]:
        predictions: dict[int, Any] = {}
        for micro_batch, counts in self.turns(range(len(examples.sizes)), examples.sizes, GROUPED_BY_LENGTH):
            with self.within_memory(micro_batch):
                found = self.infer(examples, micro_batch)
            if counts:
                predictions.update(zip(micro_batch.examples, found, strict=True))
        return predictions

    def turns(self, indices: Sequence[int], sizes: Sizes, row_shape: RowShape) -> list[Turn]:
        """This rank's micro-batches, then fillers that do not count. Budgets are equal, so each can cut for all."""
        shares = split_into_shares(indices, sizes, self.cluster.world_size)
        cuts = [row_shape.cut(share, sizes, self.budget.max_tokens) for share in shares]
        mine = cuts[self.cluster.rank]
        [filler] = row_shape.cut([min(indices, key=sizes.__getitem__)], sizes, self.budget.max_tokens)
        return list(map(Turn, mine)) + [Turn(filler, counts=False)] * (max(map(len, cuts)) - len(mine))


# --- was engine/step/coupled.py
# The step for a loss that couples the whole global batch, by gradient caching (Gao et al., 2021).
#
# Embed without gradients, gather, and differentiate the loss by the embeddings. Then embed each micro-batch again, with
# the same dropout, and back-propagate its part of that gradient. Only one micro-batch's activations exist at a time.

T = TypeVar("T")


class CoupledWorker(Worker):
    @property
    def coupling(self) -> Coupling:
        return cast(Coupling, self.task.coupling)

    def forward_backward(self, batch: Sequence[int], step: int) -> Tensor:
        divisor = self.task.begin_step(batch)
        # Smaller micro-batches draw other dropout masks, which voids the embeddings that the other ranks have used.
        # So when one rank runs out of memory, all start again.
        while (loss := self._attempt_together(batch, step, divisor)) is None:
            self.replica.zero_grad()
        self.guarded_steps = max(0, self.guarded_steps - 1)
        return loss * self.cluster.is_main  # it is the whole batch's, and the loop sums over the ranks

    def _attempt_together(self, batch: Sequence[int], step: int, divisor: float) -> Tensor | None:
        turns = self.turns(batch, self.examples.sizes, self.row_shape)
        self.embeds_once = len(turns) == 1
        outputs = self._if_it_fits_everywhere(lambda: self._embed_share(turns, step))
        if outputs is None:
            self.replica.flush()  # on a rank that did fit, DDP may be expecting a backward
            return None
        places = {example: place for place, example in enumerate(batch)}
        with self.within_memory(turns[-1].micro_batch if turns else MicroBatch([], 0), communicating=True):
            embeddings = self._gather(places, turns, outputs)
        return self._if_it_fits_everywhere(
            lambda: self._back_propagate(places, embeddings, turns, outputs, step, divisor)
        )

    def _if_it_fits_everywhere(self, phase: Callable[[], T]) -> T | None:
        """A collective. None if any rank ran out of memory, and has since asked for less."""
        result, failed = None, None
        try:
            result = phase()
        except DoesNotFit as error:
            failed = error.micro_batch
        stuck = TrainingError(self.no_memory_for(failed)) if failed and not self.recover(failed) else None
        with self._waiting():
            [failures] = self.cluster.sum([failed is not None])
        if not failures:
            return result
        self.cluster.share_failure(stuck)
        return None

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if self.cluster.world_size > 1:
            self.replica.waiting.start()
        yield
        self.replica.waiting.stop()

    def _embed_share(self, turns: list[Turn], step: int) -> list[Tensor]:
        """The last keeps its graph, so that a share of one micro-batch is embedded only once."""
        return [self._embed(turn.micro_batch, step, n, tracked=n == len(turns) - 1) for n, turn in enumerate(turns)]

    def _gather(self, places: dict[int, int], turns: list[Turn], outputs: list[Tensor]) -> Tensor:
        """The whole batch's embeddings, in its order: each rank writes its own among zeros, and they add them up."""
        form = (outputs[0].shape[1:], outputs[0].dtype) if outputs else None
        if not all(split_into_shares(list(places), self.examples.sizes, self.cluster.world_size)):
            form = self.cluster.broadcast(form)  # a rank with no share cannot know it
        shape, dtype = cast(tuple[torch.Size, torch.dtype], form)
        embeddings = torch.zeros((len(places), *shape), dtype=dtype, device=self.cluster.device)
        for (micro_batch, counts), output in zip(turns, outputs, strict=True):
            if counts:
                embeddings.index_copy_(0, self._places_of(micro_batch, places), output.detach())
        return self.cluster.all_reduce(embeddings)

    def _back_propagate(
        self,
        places: dict[int, int],
        embeddings: Tensor,
        turns: list[Turn],
        outputs: list[Tensor],
        step: int,
        divisor: float,
    ) -> Tensor:
        loss, reduced = torch.zeros((), device=self.cluster.device), False
        try:
            if turns:
                with self.within_memory(turns[-1].micro_batch):
                    loss, gradient = self._differentiate(list(places), embeddings)
            for number, (micro_batch, counts) in reversed(list(enumerate(turns))):
                kept = number == len(turns) - 1
                output = outputs.pop() if kept else self._embed(micro_batch, step, number, tracked=True)
                with self.within_memory(micro_batch, communicating=self.reduces), self.replica.reducing(self.reduces):
                    own = gradient.index_select(0, self._places_of(micro_batch, places))
                    self.replica.backward((output * own).sum() * (counts * self.cluster.world_size / divisor))
                self.budget.note_fitted(self.footprint)
                reduced = self.reduces
        except DoesNotFit:
            self.replica.flush()  # the other ranks are waiting in theirs
            raise
        if not reduced:
            self.replica.flush()
        return loss / divisor

    def _places_of(self, micro_batch: MicroBatch, places: dict[int, int]) -> Tensor:
        return send(torch.tensor([places[example] for example in micro_batch.examples]), self.cluster.device)

    def _embed(self, micro_batch: MicroBatch, step: int, number: int, *, tracked: bool) -> Tensor:
        self.seed_dropout(step, number)
        run = self.replica.forward if tracked else self.replica.infer
        with self.within_memory(micro_batch):
            # Compiled with and without gradients, two passes need not draw the same dropout.
            inputs = self.training_inputs(micro_batch, compiled=self.embeds_once)
            # Backward runs through the micro-batches in reverse, so number 0 is the last.
            self.reduces = number == 0 and (self.replica.lockstep or self.may_overlap())
            with torch.set_grad_enabled(tracked), self.replica.reducing(self.reduces):
                output: Tensor = run(self.coupling.embed, inputs)
        return output

    def _differentiate(self, batch: Sequence[int], embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient by the embeddings."""
        embeddings.requires_grad_()
        total = torch.zeros((), device=self.cluster.device)
        for loss in self.coupling.losses(batch, embeddings):
            loss.backward()
            total += loss.detach()
        return total, cast(Tensor, embeddings.grad)


class CoupledLockstepWorker(CoupledWorker, LockstepWorker):
    """The same step, with fillers so that every rank runs as many micro-batches."""


# --- was engine/step/__init__.py
# One rank's part of a step.

# By whether forward passes communicate, and whether the loss couples the examples.
WORKERS = {
    (False, False): Worker,
    (True, False): LockstepWorker,
    (False, True): CoupledWorker,
    (True, True): CoupledLockstepWorker,
}
