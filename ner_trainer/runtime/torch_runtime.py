"""Run a model's forward pass in PyTorch."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ner_trainer.engine.forecast.forecaster import MOST_TOKENS
from ner_trainer.engine.task import Inputs
from ner_trainer.errors import InputError
from ner_trainer.runtime.devices import require_kernels
from ner_trainer.runtime.kernels.cuda import without_cudnn_attention
from ner_trainer.runtime.precision import DTYPES, autocast, choose_precision, native_precision, precision_for_model

# On a CPU, activations should stay in the cache; and the smaller a batch of sorted rows, the less of it is padding.
CPU_TOKENS = 1024

Work = Callable[[PreTrainedModel, Inputs], list[NDArray[np.float32]]]


class TorchRuntime:
    def __init__(self, load: Callable[[], PreTrainedModel], work: Work, device: str | None, precision: str) -> None:
        self.device, self.work = _choose_device(device), work
        on_gpu = self.device.type == "cuda"
        self.max_tokens = MOST_TOKENS["cuda"] if on_gpu else CPU_TOKENS
        chosen = choose_precision(precision, native_precision(self.device), on_gpu=on_gpu)
        self.model = load().eval()
        self.precision = precision_for_model(chosen, precision, self.model.config.model_type)
        # Autocast alone would cast the weights anew for every batch, and the activations between every two layers.
        # fp16 lacks the range for more than the matrices; buffers, such as rotary frequencies, need their precision.
        for layer in self.model.modules():
            if self.precision == "bf16" or isinstance(layer, torch.nn.Linear):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.to(DTYPES[self.precision])
        torch.nn.Module.to(self.model, self.device)

    @torch.inference_mode()
    def __call__(self, inputs: Inputs) -> list[NDArray[np.float32]]:
        with autocast(self.device, self.precision), without_cudnn_attention():
            results = self.work(self.model, {name: tensor.to(self.device) for name, tensor in inputs.items()})
        if all(np.isfinite(result).all() for result in results):
            return results
        if self.precision == "fp16":
            raise InputError("This model overflows in fp16, as T5 does. Pass --mixed_precision no.")
        raise InputError("This model's output is not finite, so its weights are broken. Train or fetch it again.")


def _choose_device(asked: str | None) -> torch.device:
    try:
        device = torch.empty(0, device=asked or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError):  # torch asserts when it was built without CUDA
        raise InputError(f"There is no device {asked} here. Use cpu, or cuda where there is a GPU.") from None
    require_kernels(device)
    return device
