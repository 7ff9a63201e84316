"""The step for a loss that couples the whole global batch, by gradient caching (Gao et al., 2021).

Embed without gradients, gather, and differentiate the loss by the embeddings. Then embed each micro-batch again, with
the same dropout, and back-propagate its part of that gradient. Only one micro-batch's activations exist at a time.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor

from ner_trainer.engine.step.lockstep import LockstepWorker
from ner_trainer.engine.step.worker import Worker
from ner_trainer.engine.task import Coupling
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.memory import is_out_of_memory

Embedded = list[tuple[list[int], Tensor]]  # each micro-batch's examples, and their embeddings


class CoupledWorker(Worker):
    @property
    def coupling(self) -> Coupling:
        return cast(Coupling, self.task.coupling)

    def forward_backward(self, batch: Sequence[int], step: int) -> float:
        divisor = self.task.begin_step(batch)
        while True:
            outcome = self._attempt_coupled(batch, step, divisor)
            failed = outcome if isinstance(outcome, MicroBatch) else None
            stuck = failed if failed and not self.recover(failed) else None
            # Smaller micro-batches draw other dropout masks, so the embeddings that the other ranks have used are
            # void, and all start again.
            any_failed, any_stuck = self.cluster.sum([failed is not None, stuck is not None])
            if stuck:
                raise self.out_of_options(stuck)
            if any_stuck:
                return 0.0  # the loop shares that rank's failure
            if not any_failed:
                break
            self.replica.zero_grad()
        if not self.replica.lockstep:
            self.replica.flush()
        return cast(float, outcome) if self.cluster.is_main else 0.0  # it is the whole batch's, and is summed

    def _attempt_coupled(self, batch: Sequence[int], step: int, divisor: float) -> float | MicroBatch:
        """The loss, or the micro-batch that did not fit. Every rank gathers exactly once, whatever happens to it."""
        turns, gathering, gathered = self.turns(batch, self.examples.sizes, self.row_shape), False, False
        try:
            embedded: Embedded = []
            for number, (micro_batch, counts) in enumerate(turns):
                # The last keeps its graph, so that a share of one micro-batch is embedded only once.
                output = self._embed(micro_batch, step, number, tracked=number == len(turns) - 1)
                if counts:
                    embedded.append((micro_batch.examples, output.detach().cpu()))
            gathering = True
            parts = self.cluster.gather(cast(Embedded | None, embedded))
            gathering, gathered = False, True
            if None in parts or not turns:
                return 0.0
            places = {example: place for place, example in enumerate(batch)}
            loss, gradient = self._differentiate(batch, places, [item for part in parts for item in part or ()])
            for number, (micro_batch, counts) in reversed(list(enumerate(turns))):
                if number < len(turns) - 1:
                    output = self._embed(micro_batch, step, number, tracked=True)
                own = gradient[[places[example] for example in micro_batch.examples]]
                with self._reducing(number):  # DDP averages over the ranks
                    self.replica.backward((output * own).sum() * (counts * self.cluster.world_size / divisor))
            return loss / divisor
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self.replica.lockstep or gathering:
                raise self.fatal(turns[-1].micro_batch if turns else MicroBatch([], 0)) from error
        if not gathered:
            self.cluster.gather(None)
        return micro_batch

    def _embed(self, micro_batch: MicroBatch, step: int, number: int, *, tracked: bool) -> Tensor:
        self.seed_dropout(step, number)
        run = self.replica.forward if tracked else self.replica.infer
        with torch.set_grad_enabled(tracked), self._reducing(number):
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
