"""The step for a loss that couples the whole global batch, by gradient caching (Gao et al., 2021).

Embed without gradients, gather, and differentiate the loss by the embeddings. Then embed each micro-batch again, with
the same dropout, and back-propagate its part of that gradient. Only one micro-batch's activations exist at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import TypeVar, cast

import torch
from torch import Tensor

from ner_trainer.engine.step.lockstep import LockstepWorker
from ner_trainer.engine.step.worker import DoesNotFit, Turn, Worker
from ner_trainer.engine.task import Coupling
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import MicroBatch

T = TypeVar("T")
Embedded = list[tuple[list[int], Tensor]]  # each micro-batch's examples, and their embeddings


class CoupledWorker(Worker):
    @property
    def coupling(self) -> Coupling:
        return cast(Coupling, self.task.coupling)

    def forward_backward(self, batch: Sequence[int], step: int) -> float:
        divisor = self.task.begin_step(batch)
        # Smaller micro-batches draw other dropout masks, which voids the embeddings that the other ranks have used.
        # So when one rank runs out of memory, all start again.
        while (loss := self._attempt_together(batch, step, divisor)) is None:
            self.replica.zero_grad()
        if not self.replica.lockstep:
            self.replica.flush()
        return loss if self.cluster.is_main else 0.0  # it is the whole batch's, and the loop sums over the ranks

    def _attempt_together(self, batch: Sequence[int], step: int, divisor: float) -> float | None:
        turns = self.turns(batch, self.examples.sizes, self.row_shape)
        outputs = self._if_it_fits_everywhere(lambda: self._embed_share(turns, step))
        if outputs is None:
            return None
        own = [(turn.micro_batch.examples, outputs[n].detach().cpu()) for n, turn in enumerate(turns) if turn.counts]
        with self.within_memory(turns[-1].micro_batch if turns else MicroBatch([], 0), communicating=True):
            parts = list(chain.from_iterable(self.cluster.gather(own)))
        return self._if_it_fits_everywhere(lambda: self._back_propagate(batch, parts, turns, outputs, step, divisor))

    def _if_it_fits_everywhere(self, phase: Callable[[], T]) -> T | None:
        """A collective. None if any rank ran out of memory, and has since asked for less."""
        result, failed = None, None
        try:
            result = phase()
        except DoesNotFit as error:
            failed = error.micro_batch
        stuck = TrainingError(self.no_memory_for(failed)) if failed and not self.recover(failed) else None
        if not self.cluster.sum([failed is not None])[0]:
            return result
        self.cluster.share_failure(stuck)
        return None

    def _embed_share(self, turns: list[Turn], step: int) -> list[Tensor]:
        """The last keeps its graph, so that a share of one micro-batch is embedded only once."""
        return [self._embed(turn.micro_batch, step, n, tracked=n == len(turns) - 1) for n, turn in enumerate(turns)]

    def _back_propagate(
        self, batch: Sequence[int], parts: Embedded, turns: list[Turn], outputs: list[Tensor], step: int, divisor: float
    ) -> float:
        if not turns:
            return 0.0
        places = {example: place for place, example in enumerate(batch)}
        with self.within_memory(turns[-1].micro_batch):
            loss, gradient = self._differentiate(batch, places, parts)
        for number, (micro_batch, counts) in reversed(list(enumerate(turns))):
            kept = number == len(turns) - 1
            output = outputs.pop() if kept else self._embed(micro_batch, step, number, tracked=True)
            with self.within_memory(micro_batch), self._reducing(number):
                own = gradient[[places[example] for example in micro_batch.examples]]
                self.replica.backward((output * own).sum() * (counts * self.cluster.world_size / divisor))
        return loss / divisor

    def _embed(self, micro_batch: MicroBatch, step: int, number: int, *, tracked: bool) -> Tensor:
        self.seed_dropout(step, number)
        run = self.replica.forward if tracked else self.replica.infer
        with self.within_memory(micro_batch), torch.set_grad_enabled(tracked), self._reducing(number):
            output: Tensor = run(self.coupling.embed, self.inputs(self.examples, micro_batch))
        return output

    def _reducing(self, number: int) -> AbstractContextManager[None]:
        """Backward runs through the micro-batches in reverse, so number 0 is the last."""
        return self.replica.reducing(self.replica.lockstep and number == 0)

    def _differentiate(self, batch: Sequence[int], places: dict[int, int], parts: Embedded) -> tuple[float, Tensor]:
        """The summed loss, and its gradient by the embeddings, in the batch's order."""
        order = torch.tensor([places[example] for examples, _ in parts for example in examples]).argsort()
        embeddings = torch.cat([part for _, part in parts])[order].to(self.cluster.device).requires_grad_()
        total = torch.zeros((), device=self.cluster.device)
        for loss in self.coupling.losses(batch, embeddings):
            loss.backward()
            total += loss.detach()
        return float(total), cast(Tensor, embeddings.grad)


class CoupledLockstepWorker(CoupledWorker, LockstepWorker):
    """The same step, with fillers so that every rank runs as many micro-batches."""
