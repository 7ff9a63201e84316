"""MERGED."""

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

# --- was tasks/ner/head.py
# The half of a head that needs torch: its model and its loss. `codec.py` has the other half.

HEAD_MODULES = {"tags": "tag_model", "spans": "span_model"}


class Head(Protocol):
    """A module. Its model gives a vector a subword, and each word is read at its first."""

    def build_model(self, config: PreTrainedConfig) -> PreTrainedModel:
        """With random weights."""

    def load_model(self, name: str, config: PreTrainedConfig, earlier_labels: Sequence[str]) -> PreTrainedModel:
        """For the labels of `config`. `earlier_labels` are those of the saved head, if it is of this kind."""

    def summed_loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor: ...

    def save_model(self, model: PreTrainedModel, folder: Path) -> None: ...

    def card(self, labels: Sequence[str]) -> Card: ...


def head_named(name: str) -> Head:
    return cast(Head, import_module(f"{__package__}.{HEAD_MODULES[name]}"))


def load_ner_config(name: str) -> PreTrainedConfig:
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
    """The last layer of a token-classification model, which each family names differently."""
    body = set(model.base_model.modules())
    return [(name, it) for name, it in model.named_modules() if isinstance(it, nn.Linear) and it not in body][-1]


def tell_what_is_kept(had: set[str], has: set[str]) -> None:
    fates = {"keeps": had & has, "adds": has - had, "drops (the training data has none)": had - has}
    told = (f"{fate} {', '.join(sorted(types))}" for fate, types in fates.items() if types)
    log.info(f"The model's head {'; '.join(told)}.")


def read_words(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    return read_slots(model, inputs, inputs["word_slots"]).float()


def word_outputs(model: PreTrainedModel, inputs: Inputs) -> list[WordOutputs]:
    """One array a window."""
    return np.split(read_words(model, inputs).cpu().numpy(), np.cumsum(inputs["word_counts"].tolist())[:-1])


# --- was tasks/ner/torch_runtime.py
# Run a saved model's forward pass in PyTorch.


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
