"""Run a saved model's forward pass in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import cast

from transformers import AutoModelForTokenClassification, PreTrainedConfig

from ner_trainer.runtime.batching import MicroBatch, Sizes, TokenBudget
from ner_trainer.runtime.packing import as_tensors
from ner_trainer.runtime.predicting import TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_tokenizer, load_weights
from ner_trainer.runtime.protocols import FastTokenizer, ModelConfig
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.ner.tagging.head import word_scores
from ner_trainer.tasks.ner.tagging.viterbi import WordScores


class TorchTagging(TorchRuntime):
    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None:
        load = partial(load_weights, AutoModelForTokenClassification, name, cast(PreTrainedConfig, config))
        super().__init__(load, word_scores, device, mixed_precision)
        self.budget = TokenBudget(self.max_tokens)

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer:
        return load_tokenizer(name)

    def score_windows(self, collate: Callable[[MicroBatch], Arrays], sizes: Sizes) -> list[WordScores]:
        return predict_examples(
            lambda batch: self(as_tensors(collate(batch))), range(len(sizes)), sizes, self.budget, self.device
        )
