"""The step where forward passes communicate: every rank runs as many micro-batches, and none can retry alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ner_trainer.engine.step.worker import Turn, Worker
from ner_trainer.engine.task import Examples
from ner_trainer.runtime.batching import GROUPED_BY_LENGTH, RowShape, Sizes, split_into_shares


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
