"""The half of a head that needs no torch: entities to its targets, and its outputs back to entities."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.text.tags import Span
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks.ner.windows import Window

WordOutputs = NDArray[np.float32]  # the model's, for the words of one window
WindowScores = NDArray[np.float32]  # as little of them as decoding needs, since a whole split's are kept
# Of the log-odds against an entity where the model sees none: O is its answer to every name that it does not know.
SILENCE_WEIGHT = 0.4


class Reading(Protocol):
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

    def read(self, windows: Sequence[Window], scores: Sequence[WindowScores]) -> Reading:
        """From all the windows of a sentence."""
