"""Training examples that are drawn anew each epoch: from several corpora, and in several casings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.likely import Likely, LikelySpans
from ner_trainer.tasks.ner.windows import Window, collate_windows

Numbers = NDArray[np.int64]

CASINGS = {"lower": 0.2, "upper": 0.1}  # methods of str, each with its share of the examples


class Source:
    """A corpus and its targets. Those belong to words, so they hold in every casing."""

    def __init__(
        self, examples: NerExamples, targets: LikelySpans, rows: Numbers | None = None, repeats: int = 1
    ) -> None:
        """`rows` has each sentence's number in `targets`, where that is not its own."""
        self.examples, self.targets, self.repeats = examples, targets, repeats
        self.rows = np.arange(len(examples.corpus)) if rows is None else rows


class _Version(NamedTuple):
    """A source in one casing."""

    source: Source
    examples: NerExamples
    bounds: Numbers  # each sentence's first window, and then their count


class Mixture:
    """What an example shows depends on the seed, the epoch and its number alone."""

    def __init__(self, sources: Sequence[Source], casings: Mapping[str, float], seed: int) -> None:
        self.sources, self.seed, self.thresholds = sources, seed, np.cumsum(list(casings.values()))
        first = sources[0].examples
        self.content_hash, self.codec, self.pad_id = first.content_hash, first.codec, first.pad_id
        self.versions = [
            _Version(source, examples, examples.sentence_bounds())
            for source in sources
            for examples in (*map(source.examples.recased, casings), source.examples)
        ]
        self.epoch: int | None = None
        self._draw(0)
        # Until training starts, the forecast of memory looks at these, and must see the longest window of all.
        longest = max(range(len(self.versions)), key=lambda number: self.versions[number].examples.sizes.max())
        self._show(np.array([0]), longest, np.array([self.versions[longest].examples.sizes.argmax()]))

    def draw_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self._draw(epoch)

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        chosen, taken = np.array(micro_batch.examples), dict[int, tuple[Window, Likely]]()
        for number in np.unique(self._version[chosen]):
            (source, examples, bounds), its = self.versions[number], chosen[self._version[chosen] == number]
            rows = source.rows[np.searchsorted(bounds, self._window[its], side="right") - 1]
            for example, window, row in zip(its, examples.windows_at(self._window[its].tolist()), rows, strict=True):
                taken[example] = window, source.targets.likely_in(row)
        windows, targets = zip(*map(taken.__getitem__, chosen), strict=True)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        return as_tensors(arrays | self.codec.collate_likely(windows, targets, arrays))

    def score(self, predictions: Sequence[Any]) -> Scores:
        raise NotImplementedError("Examples that change with the epoch are never scored.")

    def _draw(self, epoch: int) -> None:
        counts = [len(source.examples.sizes) * source.repeats for source in self.sources]
        self._version, self._window, self.sizes, self.word_counts = np.empty((4, sum(counts)), dtype=np.int64)
        # RandomState's stream is frozen, so a checkpoint resumes under any NumPy. GlobalBatches has [seed, epoch].
        for_casing, for_window = np.random.RandomState([self.seed, epoch, 1]).random_sample((sum(counts), 2)).T
        casings = len(self.thresholds) + 1
        drawn = np.repeat(np.arange(len(counts)) * casings, counts) + np.searchsorted(self.thresholds, for_casing)
        for number, version in enumerate(self.versions):
            place = number // casings
            written, its = self.versions[(place + 1) * casings - 1].bounds, np.flatnonzero(drawn == number)
            windows = (its - sum(counts[:place])) % written[-1]
            self._show(its, number, _counterparts(windows, written, version.bounds, for_window[its]))

    def _show(self, examples: Numbers, version: int, windows: Numbers) -> None:
        shown = self.versions[version].examples
        self._version[examples], self._window[examples] = version, windows
        self.sizes[examples], self.word_counts[examples] = shown.sizes[windows], shown.word_counts[windows]


def _counterparts(windows: Numbers, bounds: Numbers, other_bounds: Numbers, luck: NDArray[np.float64]) -> Numbers:
    """In another casing a long sentence has more windows or fewer. Each stands for one at about its own place."""
    sentences = np.searchsorted(bounds, windows, side="right") - 1
    count, other_count = np.diff(bounds)[sentences], np.diff(other_bounds)[sentences]
    places = (windows - bounds[sentences]) * other_count + (luck * other_count).astype(np.int64)
    counterparts: Numbers = other_bounds[sentences] + places // count
    return counterparts
