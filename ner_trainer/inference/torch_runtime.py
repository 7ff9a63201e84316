"""Run a model's forward pass in PyTorch."""

import torch
from transformers import AutoModelForTokenClassification, PreTrainedConfig

from ner_trainer.engine.forecast import MOST_TOKENS
from ner_trainer.engine.precision import DTYPES, autocast, choose_precision, native_precision
from ner_trainer.engine.predicting import choose_device
from ner_trainer.engine.pretrained import load_weights
from ner_trainer.engine.task import Inputs
from ner_trainer.tasks.ner.model import WordScores, word_scores

# On a CPU, activations should stay in the cache; and the smaller a batch of sorted rows, the less of it is padding.
CPU_TOKENS = 1024


class TorchRuntime:
    def __init__(self, name: str, config: PreTrainedConfig, device: str | None, mixed_precision: str) -> None:
        self.device = choose_device(device)
        on_gpu = self.device.type == "cuda"
        self.max_tokens = MOST_TOKENS["cuda"] if on_gpu else CPU_TOKENS
        self.precision = choose_precision(mixed_precision, native_precision(self.device), on_gpu=on_gpu)
        self.model = load_weights(AutoModelForTokenClassification, name, config).eval()
        # Autocast alone would cast the weights anew for every batch, and the activations between every two layers.
        # fp16 lacks the range for more than the matrices; buffers, such as rotary frequencies, need their precision.
        for layer in self.model.modules():
            if self.precision == "bf16" or isinstance(layer, torch.nn.Linear):
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.to(DTYPES[self.precision])
        torch.nn.Module.to(self.model, self.device)

    @torch.inference_mode()
    def __call__(self, inputs: Inputs) -> list[WordScores]:
        with autocast(self.device, self.precision):
            return word_scores(self.model, {name: tensor.to(self.device) for name, tensor in inputs.items()})
