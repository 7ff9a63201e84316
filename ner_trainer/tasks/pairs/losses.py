"""Cosine regression for pairs with scores, and in-batch negatives for pairs without."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.runtime.packing import Inputs
from ner_trainer.tasks.pairs.model import embed_pairs

ANCHORS_AT_ONCE = 256  # so that the matrix of cosines grows with the batch, and not with its square


def cosine_regression(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    first, second = embed_pairs(model, inputs).unbind(1)
    return ((first * second).sum(-1) - inputs["targets"]).square().sum()


class InBatchNegatives:
    """Each first text must pick its own second text out of all those in the global batch."""

    embed = staticmethod(embed_pairs)

    def __init__(self, text_ids: NDArray[np.int64], temperature: float) -> None:
        self.text_ids, self.temperature = text_ids, temperature

    def losses(self, batch: Sequence[int], embeddings: Tensor) -> Iterator[Tensor]:
        ids = torch.from_numpy(self.text_ids[list(batch)]).unique(return_inverse=True)[1]
        first, second = ids.to(embeddings.device).unbind(1)
        first_code = first * ids.numel()  # plus a second text's number, it names a pair
        for own in torch.arange(len(batch), device=embeddings.device).split(ANCHORS_AT_ONCE):
            # No negative: a copy of the first text, or of any partner that it has in this batch.
            related = (second == first[own, None]) | torch.isin(first_code[own, None] + second, first_code + second)
            related.scatter_(1, own[:, None], False)
            logits = embeddings[own, 0] @ embeddings[:, 1].T / self.temperature
            yield torch.nn.functional.cross_entropy(logits.masked_fill(related, -torch.inf), own, reduction="sum")
