"""A task of your own: give each text one class, and keep the model with the best validation accuracy.

    python examples/sentence_classification.py --train_file train.csv --validation_file validation.csv --output_dir out

The files have the columns `text` and `label`. It takes the options of `ner-trainer train` for reading files and for
training, and runs under any launcher and any sharding: the task says what an example costs and what its loss is, and
the engine does the rest.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, concatenate_datasets
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, logging

from ner_trainer import InputError, TrainConfig, read_corpus, train
from ner_trainer.provisional import Examples, MicroBatch, Task, parse_options

READING = ("format", "encoding", "text_column_name", "label_column_name", "on_bad_rows")


class Sentences(Examples):
    def __init__(self, corpus: Dataset, classes: list[str], tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.subwords = tokenizer(list(corpus["source"]), truncation=True, max_length=max_length)["input_ids"]
        self.labels = np.array([classes.index(label) for label in corpus["target"]])
        self.sizes = np.array(list(map(len, self.subwords)))
        self.content_hash = hashlib.sha256(json.dumps([self.subwords, list(corpus["target"])]).encode()).hexdigest()

    def collate(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        rows = {"input_ids": [self.subwords[index] for index in micro_batch.examples]}
        return {
            **self.tokenizer.pad(rows, return_tensors="pt"),
            "labels": torch.tensor(self.labels[micro_batch.examples]),
        }

    def score(self, predictions: Sequence[int]) -> dict[str, float]:
        return {"accuracy": float(np.mean(self.labels == predictions))}


class Classification(Task):
    monitor = "accuracy"

    def __init__(self, config: TrainConfig) -> None:
        if not config.train_file or not config.validation_file:
            raise InputError("Pass --train_file and --validation_file.")
        files = {"train": config.train_files, "validation": [config.validation_file], "test": [config.test_file]}
        reading = {name: getattr(config, name) for name in READING}
        # A text and its class are read as a source and its target, with every check of `ner-trainer check`.
        corpora = {
            split: concatenate_datasets([read_corpus(path, task="text2text", **reading) for path in paths])
            for split, paths in files.items()
            if all(paths)
        }
        self.classes = sorted({label for corpus in corpora.values() for label in corpus["target"]})
        self.name, self.max_length = str(config.model_name_or_path), config.max_length or 512
        self.dropout = config.dropout
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)
        self.splits = {
            split: Sentences(corpus, self.classes, self.tokenizer, self.max_length) for split, corpus in corpora.items()
        }

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        config = AutoConfig.from_pretrained(self.name, id2label=dict(enumerate(self.classes)))
        if self.dropout is not None:  # each family of models has its own names for the rates
            config.update({name: self.dropout for name in config.to_dict() if name.endswith(("dropout", "_prob"))})
        if pretrained:
            return AutoModelForSequenceClassification.from_pretrained(self.name, config=config, dtype=torch.float32)
        return AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)

    def begin_step(self, batch: Sequence[int]) -> float:
        return len(batch)  # so the loss is a mean over the global batch

    def loss(self, model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
        """A sum, where the model's own loss is a mean that would depend on how the batch was cut."""
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        return cross_entropy(logits.float(), inputs["labels"], reduction="sum")

    def predict(self, model: PreTrainedModel, inputs: dict[str, Tensor]) -> list[int]:
        return model(inputs["input_ids"], inputs["attention_mask"]).logits.argmax(-1).tolist()

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    logging.disable_progress_bar()  # the model is loaded anew for every save
    logging.set_verbosity_error()  # and each time it would be said that the head is new
    config = parse_options(model_name_or_path="distilbert/distilbert-base-uncased")
    result = train(config, task=Classification(config))
    if result.is_main_process:
        print(f"Validation accuracy {result.metrics['validation']['accuracy']:.4f}. The model is in {result.model_dir}")
