"""The plain token-classification head: each word is read at its first subword."""

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, PreTrainedConfig, PreTrainedModel

from ner_trainer.errors import InputError
from ner_trainer.runtime.packing import Inputs, read_slots
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks.ner.tagging.viterbi import WordScores
from ner_trainer.tasks.settings import saved_settings


def load_ner_config(name: str) -> PreTrainedConfig:
    config = load_config(name)
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model, which transformers cannot give a token-classification head. "
            "Choose a text encoder such as FacebookAI/roberta-base."
        )
    saved_settings(config)  # refuses a newer format
    return config


def word_logits(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    return read_slots(model, inputs, inputs["word_slots"]).float()


def summed_loss(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    return torch.nn.functional.cross_entropy(word_logits(model, inputs), inputs["labels"], reduction="sum")


def word_scores(model: PreTrainedModel, inputs: Inputs) -> list[WordScores]:
    """One array a window."""
    scores = word_logits(model, inputs).log_softmax(-1).cpu().numpy()
    return np.split(scores, np.cumsum(inputs["word_counts"].tolist())[:-1])
