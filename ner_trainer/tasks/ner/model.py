"""The half of a head that needs torch: its model and its loss, and running a saved one. head.py has the other half."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from torch import Tensor, nn
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, PreTrainedConfig, PreTrainedModel

from ner_trainer.console import log
from ner_trainer.engine.task import Card
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import Arrays, FastTokenizer, MicroBatch, ModelConfig, ModelSize, Sizes, TokenBudget
from ner_trainer.runtime.packing import Inputs, TorchRuntime, as_tensors, predict_examples, read_slots
from ner_trainer.runtime.pretrained import load_config, load_tokenizer
from ner_trainer.tasks import saved_settings
from ner_trainer.tasks.ner.head import Codec, WindowScores, WordOutputs, head_of, labels_of

HEAD_MODULES = {"tags": "tag_model", "spans": "span_model"}


class Head(Protocol):
    """The functions of a head's module. Its model gives a vector for each subword, and a word is read at its first."""

    def build_model(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Build the model with random weights."""

    def load_model(self, name: str, config: PreTrainedConfig, earlier_labels: Sequence[str]) -> PreTrainedModel:
        """Load a model for the labels of `config`. `earlier_labels` are the saved head's, if it is of this kind."""

    def summed_loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Return a micro-batch's loss, summed over its words."""

    def add_entity_bias(self, model: PreTrainedModel, bias: float) -> None:
        """Change the head's weights so that the logits of all entities are higher by `bias`."""

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the model's config and weights to a folder."""

    def card(self, labels: Sequence[str]) -> Card:
        """Return what the model card says of a model with this head."""


def import_head(name: str) -> Head:
    """Import the module of the head "tags" or "spans"."""
    return cast(Head, import_module(f"{__package__}.{HEAD_MODULES[name]}"))


def load_ner_config(name: str) -> PreTrainedConfig:
    """Load a model's config, and refuse a model that cannot have a token-classification head."""
    config = load_config(name)
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model, which transformers cannot give a token-classification head. "
            "Choose a text encoder such as FacebookAI/roberta-base."
        )
    saved_settings(config)  # refuses a newer format
    return config


def set_labels(config: PreTrainedConfig, labels: Sequence[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}


def classifier_of(model: PreTrainedModel) -> tuple[str, nn.Linear]:
    """Return the name and module of a token-classification model's last layer. Each family names it differently."""
    body = set(model.base_model.modules())
    linear = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return [(name, layer) for name, layer in linear if layer not in body][-1]


def log_type_changes(old: set[str], new: set[str]) -> None:
    """Log which entity types the head keeps, adds and drops."""
    changes = {"keeps": old & new, "adds": new - old, "drops (the training data has none)": old - new}
    clauses = (f"{verb} {', '.join(sorted(types))}" for verb, types in changes.items() if types)
    log.info(f"The model's head {'; '.join(clauses)}.")


def read_words(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Run the model, and return its float32 output at each word's first subword."""
    return read_slots(model, inputs, inputs["word_slots"]).float()


def word_outputs(model: PreTrainedModel, inputs: Inputs) -> list[WordOutputs]:
    """Run the model, and return an array of its words' outputs for each window."""
    return np.split(read_words(model, inputs).cpu().numpy(), np.cumsum(inputs["word_counts"].tolist())[:-1])


class TorchNerRuntime(TorchRuntime):
    """The `Runtime` of a model that is saved for PyTorch."""

    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None:
        head = import_head(str(head_of(config)))
        load = partial(head.load_model, name, cast(PreTrainedConfig, config), labels_of(config))
        super().__init__(load, word_outputs, device, mixed_precision)
        self.budget = TokenBudget(self.max_tokens)

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer:
        return load_tokenizer(name)

    def size(self) -> ModelSize:
        """Return the model's number of parameters, and their bytes."""
        parameters = self.model.num_parameters()
        return ModelSize(parameters, 4 * parameters)

    def score_windows(self, collate: Callable[[MicroBatch], Arrays], sizes: Sizes, codec: Codec) -> list[WindowScores]:
        """Run the model on all windows, in micro-batches that fit. Return each window's scores for decoding."""

        def score(micro_batch: MicroBatch) -> list[WindowScores]:
            return list(map(codec.summarise, self(as_tensors(collate(micro_batch)))))

        return predict_examples(score, range(len(sizes)), sizes, self.budget, self.device)
