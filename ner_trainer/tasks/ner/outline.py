"""Enough of the NER task to forecast its memory: a model's config, and how long the sentences are."""

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForTokenClassification, PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.data.corpus import column
from ner_trainer.engine.task import Workload
from ner_trainer.runtime.batching import MicroBatch, Sizes
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import choose_max_length, set_dropout
from ner_trainer.tasks.estimates import EXAMPLES, SUBWORDS_PER_WORD, has_tokenizer
from ner_trainer.tasks.ner.tagging.head import load_ner_config, summed_loss
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.ner.windows import collate_windows

LABELS = 9


class NerOutline(Workload):
    packs = True
    loss = staticmethod(summed_loss)

    def __init__(self, config: TrainConfig, sizes: Sizes | None) -> None:
        """`sizes` is from `measure_sizes`. Without it, every window is taken to be full."""
        self.model_config = load_ner_config(str(config.model_name_or_path))
        self.model_config.num_labels = LABELS
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)
        self.max_length = choose_max_length(config.max_length, self.model_config, None)
        self.sizes = np.full(EXAMPLES, self.max_length) if sizes is None else sizes.clip(max=self.max_length)
        self.splits = {"train": self}

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        model: PreTrainedModel = AutoModelForTokenClassification.from_config(self.model_config, dtype=torch.float32)
        return model

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        slots = [np.arange(size) for size in self.sizes[micro_batch.examples]]
        inputs = collate_windows(slots, slots, micro_batch, pad_id=0)
        return {**inputs, "labels": torch.zeros_like(inputs["word_slots"])}


def measure_sizes(config: TrainConfig, corpus: Dataset) -> Sizes:
    if has_tokenizer(str(config.model_name_or_path)):
        return NerTask(config, {"train": corpus}).splits["train"].sizes
    return SUBWORDS_PER_WORD * np.array([len(words) for words in column(corpus, "tokens")], dtype=np.int64)
