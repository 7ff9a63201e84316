"""The tagging head, which is transformers' own token-classification head. This module is a `Head`."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification, PreTrainedConfig, PreTrainedModel

from ner_trainer.data.spans import parse_tag
from ner_trainer.engine.task import Card, as_code
from ner_trainer.errors import InputError
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import load_weights
from ner_trainer.tasks.ner.head import labels_of
from ner_trainer.tasks.ner.model import classifier_of, log_type_changes, read_words, set_labels

_IOB2_PREFIXES = {"S": "B", "E": "I"}

METADATA = {"library_name": "transformers", "pipeline_tag": "token-classification"}
USAGE = """
```python
from ner_trainer import Tagger

Tagger.from_pretrained("path/to/this/folder")("Ada Lovelace lived in London.")
```

It also loads in plain transformers. Only a word's first subword is trained, so aggregate by that:

```python
from transformers import pipeline

pipeline("token-classification", "path/to/this/folder", aggregation_strategy="first")
```
"""


def build_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build a token-classification model with random weights."""
    model: PreTrainedModel = AutoModelForTokenClassification.from_config(config, dtype=torch.float32)
    return model


def load_model(name: str, config: PreTrainedConfig, earlier_labels: Sequence[str]) -> PreTrainedModel:
    """Load the weights, and relabel a saved head that has other labels than `config`."""
    labels = labels_of(config)
    if not earlier_labels or earlier_labels == labels:
        return load_weights(AutoModelForTokenClassification, name, config)
    set_labels(earlier := copy.deepcopy(config), earlier_labels)
    model = load_weights(AutoModelForTokenClassification, name, earlier)
    _relabel_head(model, labels)
    return model


def summed_loss(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Return the cross-entropy of a micro-batch's tags, summed over its words.

    Where labels are incomplete, a word without one has a set of allowed tags, whose probabilities are summed.
    """
    logits = read_words(model, inputs)
    loss = torch.nn.functional.cross_entropy(logits, inputs["labels"], reduction="sum")
    if "allowed" not in inputs:
        return loss
    in_set = (logits.log_softmax(-1) + inputs["allowed"].log()).logsumexp(-1)
    return loss - (inputs["allowed_share"] * in_set).sum()


@torch.no_grad()
def add_entity_bias(model: PreTrainedModel, bias: float) -> None:
    """Raise the logit of every tag but O, by lowering that of O."""
    if (biases := dict(classifier_of(model)[1].named_parameters()).get("bias")) is None:
        raise InputError("This model's classifier has no bias, which partial labels need. Pass --head spans.")
    biases[labels_of(model.config).index("O")] -= bias


def save_model(model: PreTrainedModel, folder: Path) -> None:
    model.save_pretrained(folder)


def card(labels: Sequence[str]) -> Card:
    """Return what the model card says of a model that tags words."""
    return Card(f"tag named entities with the labels {', '.join(map(as_code, labels))}", USAGE, METADATA)


@torch.no_grad()
def _relabel_head(model: PreTrainedModel, labels: Sequence[str]) -> None:
    """Give a trained head these IOB2 labels, keeping the rows of those that it has already.

    Rows are matched by name, since equal counts say nothing of their meaning.
    """
    rows = defaultdict(list)
    for row, label in enumerate(labels_of(model.config)):
        with suppress(ValueError):  # such as LABEL_0
            prefix, name = parse_tag(label)
            rows[_IOB2_PREFIXES.get(prefix, prefix), name].append(row)

    _, head = classifier_of(model)
    fresh = {
        "weight": torch.randn(len(labels), head.in_features) * getattr(model.config, "initializer_range", 0.02),
        "bias": torch.zeros(len(labels)),
    }
    for part, old in list(head.named_parameters()):
        for row, (prefix, name) in enumerate(map(parse_tag, labels)):
            # BIOES has two rows for each of ours, and bare types have one for both.
            if sources := rows.get((prefix, name)) or rows.get(("I", name)) or rows.get(("B", name)):
                fresh[part][row] = old[sources].mean(0)
        setattr(head, part, torch.nn.Parameter(fresh[part]))
    head.out_features = len(labels)
    model.num_labels = len(labels)  # type: ignore[assignment]
    set_labels(model.config, labels)
    log_type_changes({name for _, name in rows} - {""}, {parse_tag(label)[1] for label in labels} - {""})
