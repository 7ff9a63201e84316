"""The span head: a biaffine head in the place of a token-classification model's last layer. This module is a `Head`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForTokenClassification, PreTrainedConfig, PreTrainedModel

from ner_trainer.engine.task import Card, as_code
from ner_trainer.errors import InputError
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import load_tensors, load_weights
from ner_trainer.tasks.ner.head import HEAD_FILE, labels_of
from ner_trainer.tasks.ner.model import classifier_of, log_type_changes, read_words
from ner_trainer.tasks.ner.span_decoding import TYPES_AT_ONCE, WIDTH, span_logits, split_outputs

HIDDEN = 128
START_BIAS, INSIDE_BIAS = -6.0, 3.0  # nearly no span is an entity, and a new head has little against long ones
MIN_LEARNING_RATE = 1e-3  # at an encoder's rate, the head would not learn in three epochs
MIN_TRAINED_LOGIT = -20.0  # below this a logit's gradient is useless, and soon a denormal number, which is slow
USAGE = """
```python
from ner_trainer import Tagger

Tagger.from_pretrained("path/to/this/folder")("Ada Lovelace studied at the University of London.")
```

Its span head, in `span_head.safetensors`, needs ner_trainer. The encoder alone loads with transformers' `AutoModel`.
"""


class SpanHead(nn.Module):
    """Gives each word the vector that `span_logits` reads."""

    BY_TYPE = ("queries", "ends", "insides")  # the layers whose rows go type by type

    def __init__(self, width: int, types: int) -> None:
        super().__init__()
        self.as_first, self.as_last = (nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU()) for _ in range(2))
        self.queries, self.keys = nn.Linear(HIDDEN, types * (WIDTH + 1)), nn.Linear(HIDDEN, WIDTH)
        self.ends, self.insides = nn.Linear(HIDDEN, types), nn.Linear(width, types)
        with torch.no_grad():
            self.queries.bias[WIDTH :: WIDTH + 1] = START_BIAS  # each query is followed by its score for starting
            self.insides.bias.fill_(INSIDE_BIAS)

    def forward(self, hidden: Tensor) -> Tensor:
        """Project each subword's hidden state to the vectors from which the logits of spans are computed."""
        first, last = self.as_first(hidden), self.as_last(hidden)
        queries = self.queries(first).unflatten(-1, (-1, WIDTH + 1))
        insides = nn.functional.logsigmoid(self.insides(hidden))
        by_type = torch.cat([queries, self.ends(last)[..., None], insides[..., None]], -1)
        return torch.cat([self.keys(last), by_type.flatten(-2)], -1)


def build_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build a model with a span head and random weights."""
    return _attach_span_head(AutoModelForTokenClassification.from_config(config, dtype=torch.float32))


def load_model(name: str, config: PreTrainedConfig, earlier_labels: Sequence[str]) -> PreTrainedModel:
    """Load a pretrained encoder with a span head, which keeps its saved weights for `earlier_labels`."""
    model = _attach_span_head(load_weights(AutoModelForTokenClassification, name, config))
    if earlier_labels:
        _load_head(model, name, earlier_labels)
    return model


def summed_loss(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Sum the binary cross-entropy over all spans and types.

    Spans pair the slots of a row, so the token budget bounds their memory.
    """
    words, numbers = read_words(model, inputs), inputs["word_numbers"]
    outputs = words.new_zeros(numbers.numel(), words.shape[-1]).index_copy_(0, inputs["word_slots"], words)
    keys, by_type = split_outputs(outputs.view(*numbers.shape, -1))
    slots = torch.arange(numbers.shape[1], device=numbers.device)
    owned = (inputs["ends_from"][..., None] <= slots) & (slots < inputs["ends_until"][..., None])
    owned &= numbers[:, None, :] >= 0
    angles = numbers[..., None] * inputs["inv_freq"]
    group_loss: Callable[..., Tensor] = _type_group_loss
    if by_type.shape[-2] > TYPES_AT_ONCE:  # each group is computed again in backward, so only one is ever held
        group_loss = partial(checkpoint, group_loss, use_reentrant=False)
    losses = [
        group_loss(keys, group, angles, owned, inputs, number * TYPES_AT_ONCE)
        for number, group in enumerate(torch.split(by_type, TYPES_AT_ONCE, -2))
    ]
    return torch.stack(losses).sum()


@torch.no_grad()
def add_entity_bias(model: PreTrainedModel, bias: float) -> None:
    """Raise the logit of every span, through its last word's score for ending one."""
    next(module for module in model.modules() if isinstance(module, SpanHead)).ends.bias.add_(bias)


def save_model(model: PreTrainedModel, folder: Path) -> None:
    """Save the bare encoder, and the head beside it, so that no pipeline loads it as a tagger with a random head."""
    cast(PreTrainedModel, model.base_model).save_pretrained(folder)
    save_file(_head_tensors(model), folder / HEAD_FILE)


def card(labels: Sequence[str]) -> Card:
    """Return what the model card says of a model with a span head."""
    purpose = f"find named entities, which may overlap, of the types {', '.join(map(as_code, labels))}"
    return Card(purpose, USAGE, {"library_name": "ner_trainer", "pipeline_tag": "token-classification"})


def _type_group_loss(
    keys: Tensor, by_type: Tensor, angles: Tensor, owned: Tensor, inputs: Inputs, first_type: int
) -> Tensor:
    """Sum the binary cross-entropy of the owned spans for one group of types, which starts at `first_type`."""
    with torch.autocast(keys.device.type, enabled=False):  # sums along a row need float32
        logits: Tensor = span_logits(keys, by_type, angles, torch)
        row, first, label, last = inputs["entities"].unbind(-1)
        types = first_type + torch.arange(by_type.shape[-2], device=keys.device)
        is_gold, weights = label[:, None] == types, inputs["weights"][:, None]
        gold = logits[row, first, :, last] * is_gold * weights
        logits = logits.masked_fill((logits < MIN_TRAINED_LOGIT) | ~owned[:, :, None, :], -torch.inf)
        loss = nn.functional.softplus(logits).sum() - gold.sum()
        if "allowed" not in inputs:
            return loss
        # A span without a label has the probability 1 - p + allowed * p, in place of 1 - p.
        allowed = _allowed_spans(inputs["allowed"][..., first_type : first_type + TYPES_AT_ONCE])
        excused = nn.functional.softplus(logits + allowed)
        return loss - excused.sum() + (excused[row, first, :, last] * is_gold * weights).sum()


def _allowed_spans(by_word: Tensor) -> Tensor:
    """Return the logarithm of how far each span is allowed: as its first word is, unless any word rules it out."""
    rules_out = by_word == 0
    so_far = rules_out.cumsum(1)
    is_open = (so_far - rules_out.long())[..., None] == so_far.mT[:, None]
    return torch.where(is_open, by_word.log()[..., None], -torch.inf)


def _attach_span_head(model: PreTrainedModel) -> PreTrainedModel:
    """Replace the model's classifier with a new `SpanHead`, and return the model."""
    name, classifier = classifier_of(model)
    model.set_submodule(name, SpanHead(classifier.in_features, classifier.out_features).train(model.training))
    model.min_head_learning_rate = MIN_LEARNING_RATE  # type: ignore[assignment]
    return model


def _head_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return all weights outside the encoder. ModernBERT has a layer of its own before the classifier."""
    body = set(model.base_model.parameters())
    return {name: weight.detach() for name, weight in model.named_parameters() if weight not in body}


def _load_head(model: PreTrainedModel, name: str, earlier_types: Sequence[str]) -> None:
    """Load the saved span head into the model. Types are matched by name, and a new one keeps its random rows."""
    saved, types = load_tensors(name, HEAD_FILE), labels_of(model.config)
    kept = [entity_type for entity_type in types if entity_type in earlier_types]
    rows, earlier_rows = list(map(types.index, kept)), list(map(earlier_types.index, kept))
    try:
        for key, weight in _head_tensors(model).items():
            if key.split(".")[-2] in SpanHead.BY_TYPE:
                earlier = saved[key].unflatten(0, (len(earlier_types), -1))
                weight.unflatten(0, (len(types), -1))[rows] = earlier[earlier_rows].float()
            else:
                weight.copy_(saved[key])
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The {HEAD_FILE} of {name} is another model's. Copy the whole folder again.") from error
    if types != earlier_types:
        log_type_changes(set(earlier_types), set(types))
