"""Run a saved model's forward pass in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import cast

from transformers import PreTrainedConfig

from ner_trainer.runtime.batching import MicroBatch, Sizes, TokenBudget
from ner_trainer.runtime.packing import as_tensors
from ner_trainer.runtime.predicting import TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.runtime.protocols import FastTokenizer, ModelConfig, ModelSize
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.ner.codec import Codec, WindowScores
from ner_trainer.tasks.ner.head import head_named, word_outputs
from ner_trainer.tasks.ner.saved_head import head_of, labels_of


class TorchTagging(TorchRuntime):
    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None:
        head = head_named(str(head_of(config)))
        load = partial(head.load_model, name, cast(PreTrainedConfig, config), labels_of(config))
        super().__init__(load, word_outputs, device, mixed_precision)
        self.budget = TokenBudget(self.max_tokens)

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer:
        return load_tokenizer(name)

    def size(self) -> ModelSize:
        parameters = self.model.num_parameters()
        return ModelSize(parameters, 4 * parameters)

    def score_windows(self, collate: Callable[[MicroBatch], Arrays], sizes: Sizes, codec: Codec) -> list[WindowScores]:
        def score(micro_batch: MicroBatch) -> list[WindowScores]:
            return list(map(codec.summarise, self(as_tensors(collate(micro_batch)))))

        return predict_examples(score, range(len(sizes)), sizes, self.budget, self.device)
