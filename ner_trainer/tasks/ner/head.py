"""The half of a head that needs no torch, and which head a saved model has. model.py has the other half."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.spans import Overlap, Span
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import Arrays, ModelConfig, Sizes
from ner_trainer.tasks import Model, read_config, saved_settings
from ner_trainer.tasks.ner.windows import Window

WordOutputs = NDArray[np.float32]  # the model's outputs for the words of one window
WindowScores = NDArray[np.float32]  # as little of them as decoding needs, since a whole split's are kept
ScoredPassage = tuple[Sequence[Window], Sequence[WindowScores]]

# For each word of a window and each type, in sorted order: how far the word may be in such an entity that has no label.
# It is 0 where the labels are complete, 1 where nothing is known, and in between for partial labels.
Allowed = NDArray[np.float32]

HEAD_FILE = "span_head.safetensors"
# Scales the log-odds against a gold entity where the model sees none: it answers O to any name that it does not know.
UNPREDICTED_WEIGHT = 0.4


class Doubt(NamedTuple):
    """How much a model doubts a passage's labels, from 0 to 1. Above a half, it disputes them."""

    by_span: dict[Span, float]  # at gold and predicted entities
    by_word: Sequence[float] = ()  # only a tagging head rates words


class Prediction(Protocol):
    """A model's decoded output for one passage. Its spans count words."""

    entities: dict[Span, float]  # in text order, with their scores
    types: set[str]  # all that the model knows

    def probability(self, span: Span) -> float:
        """Return the uncalibrated probability that exactly this span is an entity, whether found or not."""

    def likely_spans(self) -> Mapping[Span, float]:
        """Return every span whose `probability` is not negligible, with that probability."""

    def word_probabilities(self) -> NDArray[np.float32]:
        """Return for each word and each type, in sorted order, the probability that it lies in such an entity."""

    def log_probability(self) -> float:
        """Return the log-probability that all of it is right: every entity, and that there is no other."""

    def doubt(self, gold: Sequence[Span]) -> Doubt:
        """Rate how much the model prefers its own labels to `gold`."""


Decoded = tuple[list[Window], Prediction]  # one passage


class Codec(Protocol):
    """Encodes entities as a head's targets, and decodes its outputs to entities."""

    labels: list[str]  # as in the model's config
    types: set[str]
    overlaps: Collection[Overlap]  # the ways in which its entities may overlap
    multiline_types: Collection[str]  # the entities of other types end at a line break
    out_of_reach: str  # completes "N entities", for those that this head cannot predict
    entity_bias: float  # added to the logits of entities in decoding. A saved model has it in its weights

    def targets(self, windows: Sequence[Window], spans: Sequence[Span]) -> tuple[list[list[int]], int]:
        """Encode a passage's entities, in text order. Return each window's targets, and how many are out of reach."""

    def collate(self, windows: Sequence[Window], targets: Sequence[list[int]], arrays: Arrays) -> Arrays:
        """Return the arrays that the loss needs beside `arrays`, which `collate_windows` made of the same windows."""

    def collate_soft_targets(
        self,
        windows: Sequence[Window],
        likely: Sequence[Mapping[Span, float]],
        arrays: Arrays,
        allowed: Allowed | None = None,
    ) -> Arrays:
        """Collate soft targets. `likely` has, for each window, the probabilities of its passage's spans.

        `allowed` is for incomplete labels, and has the words of all the windows.
        """

    def summarise(self, outputs: WordOutputs, word_counts: Sizes) -> list[WindowScores]:
        """Reduce the model's outputs for a micro-batch to the scores that `read` needs, window by window."""

    def read(self, passages: Iterable[ScoredPassage]) -> Iterator[Prediction]:
        """Decode a stream of passages, and yield a prediction for each."""


def decode_passages(
    codec: Codec, passages: Iterable[list[Window]], scores: Iterable[WindowScores]
) -> Iterator[Decoded]:
    """Yield each passage's windows and prediction, given the scores of all the windows in order."""
    (passages, ahead), scores = tee(passages), iter(scores)
    return zip(passages, codec.read((windows, list(islice(scores, len(windows)))) for windows in ahead), strict=True)


def split_by_window(outputs: WordOutputs, word_counts: Sizes) -> list[WordOutputs]:
    """Split the outputs for all the words of a micro-batch into those of each window."""
    return [outputs[start:end] for start, end in pairwise([0, *np.cumsum(word_counts).tolist()])]


def head_of(config: ModelConfig) -> str | None:
    """Return the kind of head, "tags" or "spans", or None for a model that was not trained to find entities."""
    tags = any(kind.endswith("ForTokenClassification") for kind in config.architectures or ())
    return saved_settings(config).get("head") or ("tags" if tags else None)


def labels_of(config: ModelConfig) -> list[str]:
    """Return a model's labels in the order of its head's rows: tags, or a span head's types."""
    names = {int(number): label for number, label in (config.id2label or {}).items()}
    return [names[number] for number in sorted(names)]


def labels_to_keep(model: str, config: ModelConfig, head: str) -> list[str]:
    """Return the labels of the model's saved head if training can continue with that head, else an empty list."""
    if (own := head_of(config)) not in (None, head):
        log.info(f"{model} has a head for {own}, so its encoder gets a new one for {head}.")
    elif own == "spans" and Path(model).is_dir() and not Path(model, HEAD_FILE).exists():
        log.warning(f"{model} has no {HEAD_FILE}, as when transformers saves the encoder, so it gets a new head.")
    elif own:
        return labels_of(config)
    return []


def resolve_head(config: TrainConfig, model: Model) -> TrainConfig:
    """Set `head` to the model's own, unless it is stated. Afterwards, None means `tags`.

    Call this before reading the data, since the head decides how overlaps are read.
    """
    with suppress(InputError):  # the model's faults are reported when it loads, after those of the data
        if config.task == "ner" and head_of(read_config(model)) == "spans":
            return replace(config, head=config.head or "spans")
    return replace(config, head=None) if config.head == "tags" else config  # stating the default is the same run
