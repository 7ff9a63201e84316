"""MERGED."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.spans import Span
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import Arrays, ModelConfig
from ner_trainer.tasks import read_config, saved_settings
from ner_trainer.tasks.ner.windows import Window

# --- was tasks/ner/codec.py
# The half of a head that needs no torch: entities to its targets, and its outputs back to entities.

WordOutputs = NDArray[np.float32]  # the model's, for the words of one window
WindowScores = NDArray[np.float32]  # as little of them as decoding needs, since a whole split's are kept
# Of the log-odds against an entity where the model sees none: O is its answer to every name that it does not know.
SILENCE_WEIGHT = 0.4


class Prediction(Protocol):
    """What a model makes of one sentence."""

    entities: dict[Span, float]  # in text order, with their scores

    def confidence(self, disputed: Sequence[Span]) -> float:
        """The model's probability for the least sure of its choices about these spans, found or not."""

    def probability(self, span: Span) -> float:
        """That exactly this span is an entity, found or not. It is the model's own, before calibration."""

    def likely_spans(self) -> Mapping[Span, float]:
        """Every span whose `probability` is not negligible, with that."""

    def log_probability(self) -> float:
        """That the whole reading is right: every entity, and that there is no other."""

    def doubt(self, gold: Sequence[Span]) -> float:
        """From 0 to 1, and above a half where the model disputes these labels: by how much it prefers its own."""


class Codec(Protocol):
    labels: list[str]  # as in the model's config
    types: set[str]
    out_of_reach: str  # completes "N entities", for those that this head cannot predict

    def targets(self, windows: Sequence[Window], spans: Sequence[Span]) -> tuple[list[list[int]], int]:
        """For each of a sentence's windows, and how many of its entities, which are in text order, are out of reach."""

    def collate(self, windows: Sequence[Window], targets: Sequence[list[int]], arrays: Arrays) -> Arrays:
        """What the loss needs beside `arrays`, which `collate_windows` made of the same windows."""

    def collate_likely(
        self, windows: Sequence[Window], likely: Sequence[Mapping[Span, float]], arrays: Arrays
    ) -> Arrays:
        """The same for soft targets: for each window, the probabilities of its whole sentence's spans."""

    def summarise(self, outputs: WordOutputs) -> WindowScores: ...

    def read(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> Prediction:
        """From all the windows of a sentence."""


# --- was tasks/ner/saved_head.py
# Which head a saved model has, and with which labels.

HEAD_FILE = "span_head.safetensors"


def head_of(config: ModelConfig) -> str | None:
    """None for a model that has not been trained to find entities."""
    tags = any(kind.endswith("ForTokenClassification") for kind in config.architectures or ())
    return saved_settings(config).get("head") or ("tags" if tags else None)


def labels_of(config: ModelConfig) -> list[str]:
    """In the order of the head's rows: tags, or a span head's types."""
    names = {int(number): label for number, label in (config.id2label or {}).items()}
    return [names[number] for number in sorted(names)]


def labels_to_keep(model: str, config: ModelConfig, head: str) -> list[str]:
    """Those of the model's own head, if training can go on with it."""
    if (own := head_of(config)) not in (None, head):
        log.info(f"{model} has a head for {own}, so its encoder gets a new one for {head}.")
    elif own == "spans" and Path(model).is_dir() and not Path(model, HEAD_FILE).exists():
        log.warning(f"{model} has no {HEAD_FILE}, as when transformers saves the encoder, so it gets a new head.")
    elif own:
        return labels_of(config)
    return []


def resolve_head(config: TrainConfig, model: str) -> TrainConfig:
    """The head decides how overlaps are read, so this comes before the data. Unset, it is `tags` from here on."""
    with suppress(InputError):  # a fault of the model is told when it loads, after those of the data
        if config.task == "ner" and head_of(read_config(model)) == "spans":
            return replace(config, head=config.head or "spans")
    return replace(config, head=None) if config.head == "tags" else config  # saying the default makes no other run
