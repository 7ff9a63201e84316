"""Enough of the pairs task to forecast its memory: a model's config, and how long the texts are."""

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.data.corpus import column
from ner_trainer.engine.task import Workload
from ner_trainer.runtime.batching import MicroBatch, Sizes
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import choose_max_length, load_config, set_dropout
from ner_trainer.tasks.estimates import EXAMPLES, SUBWORDS_PER_WORD, has_tokenizer
from ner_trainer.tasks.pairs.examples import SIDES
from ner_trainer.tasks.pairs.losses import cosine_regression
from ner_trainer.tasks.pairs.model import build_encoder, collate_texts
from ner_trainer.tasks.pairs.pooling import load_pipeline
from ner_trainer.tasks.pairs.task import PairsTask


class PairsOutline(Workload):
    packs = True
    loss = staticmethod(cosine_regression)  # the contrastive loss too holds one micro-batch's activations

    def __init__(self, config: TrainConfig, lengths: Sizes | None) -> None:
        """`lengths` is from `measure_lengths`. Without it, every text is taken to be of full length."""
        self.model_config = load_config(name := str(config.model_name_or_path))
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)
        asked = config.max_length or load_pipeline(name, self.model_config, config.pooling).max_length
        self.max_length = choose_max_length(asked, self.model_config, None)
        self.lengths = np.full((EXAMPLES, 2), self.max_length) if lengths is None else lengths.clip(1, self.max_length)
        self.sizes = self.lengths.sum(1)
        self.splits = {"train": self}

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        return build_encoder("", self.model_config, pretrained=False)

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        texts = [np.arange(length) for length in self.lengths[micro_batch.examples].flat]
        return {**collate_texts(texts, micro_batch.layout, "mean", 0), "targets": torch.zeros(len(texts) // 2)}


def measure_lengths(config: TrainConfig, corpus: Dataset) -> Sizes:
    """Pairs x 2."""
    if has_tokenizer(str(config.model_name_or_path)):
        return PairsTask(config, {"train": corpus}).splits["train"].lengths
    return np.array([[SUBWORDS_PER_WORD * len(text.split()) for text in column(corpus, side)] for side in SIDES]).T
