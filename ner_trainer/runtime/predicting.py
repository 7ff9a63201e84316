"""Forward passes without gradients, which survive running out of memory."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ner_trainer.console import EVERY_RANK, log
from ner_trainer.errors import InputError, TrainingError
from ner_trainer.runtime.batching import CPU_TOKENS, GROUPED_BY_LENGTH, MOST_TOKENS, MicroBatch, Sizes, TokenBudget
from ner_trainer.runtime.devices import choose_device
from ner_trainer.runtime.kernels.cuda import without_cudnn_attention
from ner_trainer.runtime.memory import is_out_of_memory, release_memory
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.precision import (
    DTYPES,
    NEED_AUTOCAST,
    autocast,
    choose_precision,
    native_precision,
    precision_for_model,
)

Work = Callable[[PreTrainedModel, Inputs], list[Any]]  # an array for each example, or a tuple that starts with a number


@torch.no_grad()
def predict_examples(
    predict: Callable[[MicroBatch], list[Any]],
    indices: Sequence[int],
    sizes: Sizes,
    budget: TokenBudget,
    device: torch.device,
) -> list[Any]:
    """In the order of `indices`. They run grouped by length, which wastes little more than packing, with any model."""
    predictions: dict[int, Any] = {}
    pending = deque(GROUPED_BY_LENGTH.cut(indices, sizes, budget.max_tokens))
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
        left = [index for index in indices if index not in predictions]
        pending = deque(GROUPED_BY_LENGTH.cut(left, sizes, budget.max_tokens))
    return [predictions[index] for index in indices]


class TorchRuntime:
    def __init__(self, load: Callable[[], PreTrainedModel], work: Work, device: str | None, precision: str) -> None:
        self.device, self.work = choose_device(device), work
        on_gpu = self.device.type == "cuda"
        self.max_tokens = MOST_TOKENS["cuda"] if on_gpu else CPU_TOKENS
        chosen = choose_precision(precision, native_precision(self.device), on_gpu=on_gpu)
        self.model = load().eval()
        self.precision = precision_for_model(chosen, precision, self.model.config.model_type)
        # Autocast alone would cast the weights anew for every batch, and the activations between every two layers.
        # fp16 lacks the range for more than the matrices; buffers, such as rotary frequencies, need their precision.
        self.autocasts = self.precision != "bf16" or self.model.config.model_type in NEED_AUTOCAST
        for layer in self.model.modules():
            if not self.autocasts or isinstance(layer, torch.nn.Linear):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.to(DTYPES[self.precision])
        torch.nn.Module.to(self.model, self.device)

    @torch.inference_mode()
    def __call__(self, inputs: Inputs) -> list[Any]:
        # Weights in bf16 need no autocast, which would only cast up and down around each norm.
        with autocast(self.device, self.precision if self.autocasts else "no"), without_cudnn_attention():
            results = self.work(self.model, {name: tensor.to(self.device) for name, tensor in inputs.items()})
        if all(np.isfinite(result[0] if isinstance(result, tuple) else result).all() for result in results):
            return results
        if self.precision == "fp16":
            raise InputError("This model overflows in fp16, as T5 does. Pass --mixed_precision no.")
        raise InputError("This model's output is not finite, so its weights are broken. Train or fetch it again.")
