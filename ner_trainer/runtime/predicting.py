"""Forward passes without gradients, which survive running out of memory."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ner_trainer.console import EVERY_RANK, log
from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import Layout, MicroBatch, Sizes
from ner_trainer.runtime.budget import TokenBudget
from ner_trainer.runtime.memory import is_out_of_memory, release_memory


@torch.no_grad()
def predict_examples(
    predict: Callable[[MicroBatch], list[Any]],
    indices: Sequence[int],
    sizes: Sizes,
    budget: TokenBudget,
    device: torch.device,
) -> dict[int, Any]:
    """Order is free here, so rows sorted by length waste as little as packed ones, with any model."""
    predictions: dict[int, Any] = {}
    pending = deque(Layout().cut(indices, sizes, budget.max_tokens))
    while pending:
        micro_batch = pending.popleft()
        try:
            predictions.update(zip(micro_batch.examples, predict(micro_batch), strict=True))
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only outside `except` has the traceback let go of the activations.
        release_memory(device)
        if not budget.shrink(micro_batch):
            raise TrainingError(
                f"Out of memory while predicting one window of {micro_batch.length} subwords. Lower --max_length."
            )
        budget.recoveries += 1
        log.warning(f"Out of memory while predicting; going on with {budget.max_tokens} tokens.", extra=EVERY_RANK)
        pending = deque(Layout().cut([i for i in indices if i not in predictions], sizes, budget.max_tokens))
    return predictions
