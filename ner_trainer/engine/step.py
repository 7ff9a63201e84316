"""One rank's part of a step: cut its share of the global batch into micro-batches, and compute their gradients.

`Worker` is the usual kind. `LockstepWorker` is for the shardings whose forward passes communicate, and `CoupledWorker`
for a loss that couples the whole global batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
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
from ner_trainer.runtime.devices import has_headroom, is_out_of_memory, release_memory, to_device
from ner_trainer.runtime.packing import CompiledLayers, Inputs, predict_examples
from ner_trainer.runtime.pretrained import checkpoints_activations

GUARDED_STEPS = 2  # after a start, an evaluation or a recovery, the allocator's layout is still changing

T = TypeVar("T")


class UnrecoverableOOM(TrainingError):
    """Memory ran out and nothing more can be tried. The ranks are still in step, so they can all stop in order."""


class RecoverableOOM(Exception):
    """Memory ran out where this rank can try again."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        self.micro_batch = micro_batch


class ScheduledBatch(NamedTuple):
    """A micro-batch that this rank is to run."""

    micro_batch: MicroBatch
    is_dummy: bool = False  # it adds nothing, and only keeps this rank in step with the others


Schedule = list[ScheduledBatch]


class Worker:
    """Runs this rank's micro-batches under its own token budget, with exactly one synchronising backward a step."""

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
            schedule = self.schedule(batch, self.examples.sizes, self.row_shape)
            try:
                return self._try_step([item.micro_batch for item in schedule], divisor)
            except RecoverableOOM as error:
                failed = error.micro_batch
            if not self.recover(failed):  # out here, the traceback has let go of the activations
                self.replica.flush()  # the other ranks are waiting in theirs
                raise UnrecoverableOOM(self.oom_message(failed))

    def _try_step(self, micro_batches: list[MicroBatch], divisor: float) -> Tensor:
        """Run forward and backward on each micro-batch, average the gradients over the ranks, and return the loss."""
        total, reduces = torch.zeros((), device=self.cluster.device), False
        for micro_batch in micro_batches:
            with self.catching_oom(micro_batch):
                inputs = self.training_inputs(micro_batch)
            reduces = micro_batch is micro_batches[-1] and self.may_overlap()
            with self.replica.reducing(reduces):
                with self.catching_oom(micro_batch):
                    loss = self.replica.forward(self.task.loss, inputs) / divisor
                with self.catching_oom(micro_batch, communicating=reduces):
                    self.replica.backward(loss * self.cluster.world_size)  # DDP averages over the ranks
            total += loss.detach()
            self.budget.record_fit(self.footprint)
        if not reduces:
            self.replica.flush()
        self.guarded_steps = max(0, self.guarded_steps - 1)
        return total

    def schedule(self, indices: Sequence[int], sizes: Sizes, row_shape: RowShape) -> Schedule:
        """Cut this rank's share of these examples into micro-batches that fit its token budget."""
        return list(map(ScheduledBatch, row_shape.cut(self._own_share(indices, sizes), sizes, self.budget.max_tokens)))

    def _own_share(self, indices: Sequence[int], sizes: Sizes) -> list[int]:
        """Return the examples that fall to this rank when these are divided among all ranks."""
        return split_into_shares(indices, sizes, self.cluster.world_size)[self.cluster.rank]

    def may_overlap(self) -> bool:
        """Tell whether the latest inputs' backward may communicate, which makes running out of memory in it fatal."""
        if self.cluster.world_size == 1 or self.guarded_steps:
            return False
        if self.compiled and self.compiled.uses_cuda_graphs:  # no other shape can use the memory that they hold
            return self.compiled.selected
        return self.budget.is_safe(self.footprint) and has_headroom(self.cluster.device)

    @contextmanager
    def catching_oom(self, micro_batch: MicroBatch, *, communicating: bool = False) -> Iterator[None]:
        """Turn running out of memory into RecoverableOOM, or end the run if other ranks are in a collective with us."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not (communicating or self.replica.lockstep):
                raise RecoverableOOM(micro_batch) from error
            raise TrainingError(
                f"Rank {self.cluster.rank} ran out of memory while the ranks were communicating, which cannot be "
                f"retried. Run the same command with --max_tokens {max(1, micro_batch.slots // 2)}; it goes on from "
                "the last checkpoint."
            ) from error

    def recover(self, failed: MicroBatch) -> bool:
        """Drop the gradients and lower the need of memory, on this rank alone. Return False if it is at its lowest."""
        self.replica.zero_grad()
        change = None
        if self.compiled:  # fixed rows and CUDA graphs take more memory, and a new budget would bring new shapes
            self.stop_compiling()
            self.budget.forget()
            self.too_large_compiled, change = True, "no compilation"
        elif self.budget.shrink(failed):
            change = f"{self.budget.max_tokens} tokens at a time"
        elif self.replica.model.supports_gradient_checkpointing and not checkpoints_activations(self.replica.model):
            enable_gradient_checkpointing(self.replica.model)
            change = "gradient checkpointing"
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
        """Predict this rank's share of the examples. Return the predictions by example."""
        self.guarded_steps = GUARDED_STEPS
        self.select_layers(None)
        share = self._own_share(range(len(examples.sizes)), examples.sizes)
        budget = TokenBudget(self.budget.max_tokens)  # its own, so that evaluation cannot change how training is cut
        predict = partial(self.predict_micro_batch, examples)
        predictions = self.cluster.run_on_all_ranks(
            lambda: predict_examples(predict, share, examples.sizes, budget, self.cluster.device)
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

    def warm_up(self, micro_batch: MicroBatch) -> None:
        """Run a forward and a backward pass on this rank alone. The caller drops the gradients."""
        work = self.task.coupling.embed if self.task.coupling else self.task.loss
        self.replica.backward(self.replica.infer(work, self.training_inputs(micro_batch)).sum())

    def select_layers(self, inputs: Inputs | None) -> None:
        """Switch to the compiled layers if they were compiled for these inputs' shape, and else to the eager ones."""
        if self.compiled:
            self.compiled.select(inputs)

    def stop_compiling(self) -> None:
        if self.compiled:
            self.compiled.close()
        self.compiled, self.row_shape = None, replace(self.row_shape, fixed=False)

    def seed_dropout(self, step: int, number: int = 0) -> None:
        """Seed dropout from the run's seed, the step and the rank, so that a resume needs no generator's state."""
        entropy = [self.replica.config.seed, step, self.cluster.rank, number]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.cluster.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_inputs(self, micro_batch: MicroBatch, *, compiled: bool = True) -> Inputs:
        """Collate a micro-batch, choose compiled or eager layers for it, and send it to the device.

        Its footprint is taken from the collated inputs, since a task may lay a micro-batch out anew.
        """
        on_host = self.examples.collate(micro_batch)
        self.select_layers(on_host if compiled else None)
        inputs = self.to_device(on_host)
        stacks = (inputs[name] for name in ("input_ids", "decoder_input_ids") if name in inputs)
        laid_out = tuple((ids.numel(), ids.shape[-1]) for ids in stacks)
        self.footprint = laid_out or ((micro_batch.slots, micro_batch.length),)
        return inputs

    def predict_micro_batch(self, examples: Examples, micro_batch: MicroBatch) -> list[Any]:
        predictions: list[Any] = self.replica.infer(self.task.predict, self.to_device(examples.collate(micro_batch)))
        return predictions

    def oom_message(self, failed: MicroBatch) -> str:
        """Word the error for a single example that does not fit in memory."""
        return (
            f"Rank {self.cluster.rank} has no memory for one example of {failed.length} subwords. "
            f"Forecast: {self.breakdown}. "
            "Try a lower --max_length, --sharding fsdp, --lora_rank 16 or a larger GPU."
        )

    def to_device(self, inputs: Inputs) -> Inputs:
        return {name: to_device(tensor, self.cluster.device) for name, tensor in inputs.items()}


class LockstepWorker(Worker):
    """For forward passes that communicate: every rank runs as many micro-batches, and none can retry alone."""

    def forward_backward(self, batch: Sequence[int], step: int) -> Tensor:
        """Run as many micro-batches as every other rank, and return this rank's part of the batch's loss."""
        divisor = self.task.begin_step(batch)
        self.seed_dropout(step)
        total = torch.zeros((), device=self.cluster.device)
        schedule = self.schedule(batch, self.examples.sizes, self.row_shape)
        for number, (micro_batch, is_dummy) in enumerate(schedule, start=1):
            with self.catching_oom(micro_batch), self.replica.reducing(number == len(schedule)):
                weight = 0 if is_dummy else 1
                loss = self.replica.forward(self.task.loss, self.training_inputs(micro_batch)) * weight / divisor
                self.replica.backward(loss * self.cluster.world_size)
            total += loss.detach()
        return total

    @torch.no_grad()
    def predict(self, examples: Examples) -> dict[int, Any]:
        """Predict this rank's share of the examples, in step with the others. Return the predictions by index."""
        predictions: dict[int, Any] = {}
        for micro_batch, is_dummy in self.schedule(range(len(examples.sizes)), examples.sizes, GROUPED_BY_LENGTH):
            with self.catching_oom(micro_batch):
                found = self.predict_micro_batch(examples, micro_batch)
            if not is_dummy:
                predictions.update(zip(micro_batch.examples, found, strict=True))
        return predictions

    def schedule(self, indices: Sequence[int], sizes: Sizes, row_shape: RowShape) -> Schedule:
        """Cut this rank's micro-batches, and add dummies up to the most that any rank has. All budgets are equal."""
        shares = split_into_shares(indices, sizes, self.cluster.world_size)
        cuts = [row_shape.cut(share, sizes, self.budget.max_tokens) for share in shares]
        mine = cuts[self.cluster.rank]
        [dummy] = row_shape.cut([min(indices, key=sizes.__getitem__)], sizes, self.budget.max_tokens)
        missing = max(map(len, cuts)) - len(mine)
        return list(map(ScheduledBatch, mine)) + [ScheduledBatch(dummy, is_dummy=True)] * missing


class CoupledWorker(Worker):
    """For a loss that couples the whole global batch, by gradient caching (Gao et al., 2021).

    Embed without gradients, gather, and differentiate the loss by the embeddings. Then embed each micro-batch again,
    with the same dropout, and back-propagate its part of that gradient. Only one has activations at a time.
    """

    @property
    def coupling(self) -> Coupling:
        return cast(Coupling, self.task.coupling)

    def forward_backward(self, batch: Sequence[int], step: int) -> Tensor:
        """Compute the gradient of a loss over the whole batch, retrying on all ranks if one runs out of memory."""
        divisor = self.task.begin_step(batch)
        # Smaller micro-batches draw other dropout masks, which voids the embeddings that the other ranks have used.
        # So when one rank runs out of memory, all start again.
        while (loss := self._try_step_on_all_ranks(batch, step, divisor)) is None:
            self.replica.zero_grad()
        self.guarded_steps = max(0, self.guarded_steps - 1)
        return loss * self.cluster.is_main  # it is the whole batch's, and the loop sums over the ranks

    def _try_step_on_all_ranks(self, batch: Sequence[int], step: int, divisor: float) -> Tensor | None:
        """Embed, gather and back-propagate. Return the loss, or None on all ranks if one ran out of memory."""
        schedule = self.schedule(batch, self.examples.sizes, self.row_shape)
        self.embeds_once = len(schedule) == 1
        outputs = self._try_phase(lambda: self._embed_share(schedule, step))
        if outputs is None:
            self.replica.flush()  # on a rank that did fit, DDP may be expecting a backward
            return None
        positions = {example: position for position, example in enumerate(batch)}
        with self.catching_oom(schedule[-1].micro_batch if schedule else MicroBatch([], 0), communicating=True):
            embeddings = self._gather_embeddings(positions, schedule, outputs)
        return self._try_phase(lambda: self._back_propagate(positions, embeddings, schedule, outputs, step, divisor))

    def _try_phase(self, phase: Callable[[], T]) -> T | None:
        """Run a phase on every rank. Return None on all if any ran out of memory, and has since lowered its need."""
        result, failed = None, None
        try:
            result = phase()
        except RecoverableOOM as error:
            failed = error.micro_batch
        stuck = TrainingError(self.oom_message(failed)) if failed and not self.recover(failed) else None
        if self.cluster.world_size > 1:
            self.replica.waiting.start()
        [failures] = self.cluster.sum([failed is not None])
        self.replica.waiting.stop()
        if not failures:
            return result
        self.cluster.share_failure(stuck)
        return None

    def _embed_share(self, schedule: Schedule, step: int) -> list[Tensor]:
        """Embed this rank's micro-batches. The last keeps its graph, so that a share of one is embedded only once."""
        last = len(schedule) - 1
        return [self._embed(item.micro_batch, step, n, tracked=n == last) for n, item in enumerate(schedule)]

    def _gather_embeddings(self, positions: dict[int, int], schedule: Schedule, outputs: list[Tensor]) -> Tensor:
        """Return the whole batch's embeddings, in its order. Each rank writes its own among zeros, and all add up."""
        form = (outputs[0].shape[1:], outputs[0].dtype) if outputs else None
        if not all(split_into_shares(list(positions), self.examples.sizes, self.cluster.world_size)):
            form = self.cluster.broadcast(form)  # a rank with no share cannot know it
        shape, dtype = cast(tuple[torch.Size, torch.dtype], form)
        embeddings = torch.zeros((len(positions), *shape), dtype=dtype, device=self.cluster.device)
        for (micro_batch, is_dummy), output in zip(schedule, outputs, strict=True):
            if not is_dummy:
                embeddings.index_copy_(0, self._positions_of(micro_batch, positions), output.detach())
        return self.cluster.all_reduce(embeddings)

    def _back_propagate(
        self,
        positions: dict[int, int],
        embeddings: Tensor,
        schedule: Schedule,
        outputs: list[Tensor],
        step: int,
        divisor: float,
    ) -> Tensor:
        """Differentiate the loss by the embeddings, carry that back through each micro-batch, and return the loss."""
        loss, reduced = torch.zeros((), device=self.cluster.device), False
        try:
            if schedule:
                with self.catching_oom(schedule[-1].micro_batch):
                    loss, gradient = self._differentiate(list(positions), embeddings)
            for number, (micro_batch, is_dummy) in reversed(list(enumerate(schedule))):
                has_graph = number == len(schedule) - 1
                output = outputs.pop() if has_graph else self._embed(micro_batch, step, number, tracked=True)
                with self.catching_oom(micro_batch, communicating=self.reduces), self.replica.reducing(self.reduces):
                    own = gradient.index_select(0, self._positions_of(micro_batch, positions))
                    weight = 0.0 if is_dummy else self.cluster.world_size / divisor
                    self.replica.backward((output * own).sum() * weight)
                self.budget.record_fit(self.footprint)
                reduced = self.reduces
        except RecoverableOOM:
            self.replica.flush()  # the other ranks are waiting in theirs
            raise
        if not reduced:
            self.replica.flush()
        return loss / divisor

    def _positions_of(self, micro_batch: MicroBatch, positions: dict[int, int]) -> Tensor:
        """Return where a micro-batch's examples stand in the global batch, on the device."""
        return to_device(torch.tensor([positions[example] for example in micro_batch.examples]), self.cluster.device)

    def _embed(self, micro_batch: MicroBatch, step: int, number: int, *, tracked: bool) -> Tensor:
        """Embed micro-batch `number` of a step, with the same dropout each time, and with a graph if `tracked`."""
        self.seed_dropout(step, number)
        run = self.replica.forward if tracked else self.replica.infer
        with self.catching_oom(micro_batch):
            # Compiled with and without gradients, two passes need not draw the same dropout.
            inputs = self.training_inputs(micro_batch, compiled=self.embeds_once)
            # Backward runs through the micro-batches in reverse, so number 0 is the last.
            self.reduces = number == 0 and (self.replica.lockstep or self.may_overlap())
            with torch.set_grad_enabled(tracked), self.replica.reducing(self.reduces):
                output: Tensor = run(self.coupling.embed, inputs)
        return output

    def _differentiate(self, batch: Sequence[int], embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's summed loss, and its gradient by the embeddings."""
        embeddings.requires_grad_()
        total = torch.zeros((), device=self.cluster.device)
        for loss in self.coupling.losses(batch, embeddings):
            loss.backward()
            total += loss.detach()
        return total, cast(Tensor, embeddings.grad)


class CoupledLockstepWorker(CoupledWorker, LockstepWorker):
    """The coupled step, with dummies so that every rank runs as many micro-batches."""


# By whether forward passes communicate, and whether the loss couples the examples.
WORKERS = {
    (False, False): Worker,
    (True, False): LockstepWorker,
    (False, True): CoupledWorker,
    (True, True): CoupledLockstepWorker,
}
