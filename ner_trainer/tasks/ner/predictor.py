"""A trained model on one device: sentences of words in, their entities out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ner_trainer.config import TASKS
from ner_trainer.console import log
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.data.text.tags import Span, parse_tag
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch, Sizes, batches_of
from ner_trainer.runtime.lengths import choose_max_length
from ner_trainer.runtime.protocols import FastTokenizer, ModelConfig, ModelSize
from ner_trainer.runtime.rows import Arrays
from ner_trainer.tasks import SavedModel, task_of
from ner_trainer.tasks.ner.calibration import Calibration
from ner_trainer.tasks.ner.codec import Codec, Reading, WindowScores
from ner_trainer.tasks.ner.onnx_runtime import OnnxRuntime
from ner_trainer.tasks.ner.saved_head import head_of, labels_of
from ner_trainer.tasks.ner.spans.codec import SpanCodec
from ner_trainer.tasks.ner.tagging.codec import TagCodec
from ner_trainer.tasks.ner.tagging.scheme import PROBES, SCHEMES, TAG_SCHEME, is_iob2
from ner_trainer.tasks.ner.thresholds import DIGITS, Cut, check_choice, lowest_cut
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows
from ner_trainer.tasks.settings import EXPORTED_AS, read_config, saved_settings

if TYPE_CHECKING:
    from datasets import Dataset

    from ner_trainer.tasks.ner.examples import NerExamples

# The more are sorted by length together, the less is padding; fewer would keep less in memory.
SUBWORDS_AT_ONCE = 2**16
# Some models have labels for padding and special tokens, or write a zero for O.
_NO_TAG = re.compile(r"\[\w+\]|</?\w+>|PAD|0")
_NO_FIT = "was saved without a calibration, which `train` fits on the validation data when a run ends"

Chooser = Callable[[Reading], dict[Span, float]]


class Runtime(Protocol):
    """All that differs between a PyTorch model and an exported one."""

    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None: ...

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer: ...

    def score_windows(self, collate: Callable[[MicroBatch], Arrays], sizes: Sizes, codec: Codec) -> list[WindowScores]:
        """In the order of `sizes`."""

    def size(self) -> ModelSize: ...


class Predictor(SavedModel):
    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        self.config = config = read_config(name)
        self.settings = saved_settings(config)
        self.codec, head = codec_of(name, config), head_of(config)
        self.name, self.calibration = name, Calibration.from_settings(self.settings, name)
        self._told_of_no_fit = False
        self.splitting = SplittingRule(**self.settings.get("splitting", {}))
        runtime = OnnxRuntime if EXPORTED_AS in self.settings else _torch_runtime()
        tokenizer = runtime.load_tokenizer(name)
        max_length = choose_max_length(max_length or self.settings.get("max_length"), config, tokenizer)
        self.windower = Windower(tokenizer, max_length, self.settings.get("context", 0), for_spans=head == "spans")
        self.runtime: Runtime = runtime(name, config, device, mixed_precision)
        if head == "tags" and not self._is_iob2(name):
            self.codec = TagCodec(self.codec.labels, maybe_iob1=True)

    def read(self, sentences: Iterable[Sequence[str]], follows: Iterable[bool] | None = None) -> Iterator[Reading]:
        """No sentence may be empty. `follows` says of each whether it goes on from the one before it."""
        by_sentence = self.windower(sentences, follows)
        for batch in batches_of(by_sentence, lambda windows: sum(len(w.input_ids) for w in windows), SUBWORDS_AT_ONCE):
            found = iter(self._predict_windows([window for windows in batch for window in windows]))
            yield from (self.codec.read(windows, list(islice(found, len(windows)))) for windows in batch)

    def predict(self, corpus: Dataset) -> tuple[NerExamples, list[WindowScores]]:
        """The corpus as windows, and one prediction for each."""
        from ner_trainer.tasks.ner.examples import NerExamples  # loads datasets and torch, which tagging can do without

        examples = NerExamples("evaluation", corpus, self.windower, self.codec)
        examples.warn_of_sure_misses()
        return examples, self.runtime.score_windows(examples.arrays, examples.sizes, self.codec)

    def probabilities(self, reading: Reading) -> dict[Span, float]:
        """That each of its entities is right: calibrated, or else the model's own."""
        if self.calibration:
            return {span: self.calibration.probability(reading.probability(span)) for span in reading.entities}
        if not self._told_of_no_fit:
            self._told_of_no_fit = True
            log.warning(f"{self.name} {_NO_FIT}. Its probabilities are the model's own, and may be too sure.")
        return {span: reading.probability(span) for span in reading.entities}

    def chooser(self, threshold: float = 0, min_precision: float | None = None) -> Chooser:
        """From a reading to the entities that are kept, with their probabilities. `threshold` acts on the score."""
        check_choice(threshold, min_precision)
        least = 0.0
        if min_precision is not None:
            least, kept, right = _cut_for(self.name, self.calibration, min_precision)
            assert self.calibration
            log.info(
                f"For a precision of {min_precision:g} or more, entities with a probability of at least {least:g} are "
                f"kept. On the validation data that gave precision {right / kept:.3f} ({right:,} of {kept:,}) and "
                f"recall {right / max(self.calibration.support, 1):.3f}. Expect as much only on text like that."
            )
        return partial(self._choose, threshold, least)

    def _choose(self, least_score: float, least_probability: float, reading: Reading) -> dict[Span, float]:
        return {
            span: probability
            for span, probability in self.probabilities(reading).items()
            if round(reading.entities[span], DIGITS) >= least_score and round(probability, DIGITS) >= least_probability
        }

    def _is_iob2(self, name: str) -> bool:
        if (stated := self.settings.get(TAG_SCHEME)) is None:  # our own models have a splitting rule
            return "splitting" in self.settings or is_iob2(self.codec.labels, self._probe())
        if str(stated).lower() not in SCHEMES:
            raise InputError(f"The {TAG_SCHEME} of {name} cannot be {stated!r}. Write iob1 or iob2 in its config.json.")
        return str(stated).lower() == "iob2"

    def _probe(self) -> Iterator[WindowScores]:
        return (np.concatenate(self._predict_windows(windows)) for windows in self.windower(map(str.split, PROBES)))

    def _predict_windows(self, windows: list[Window]) -> list[WindowScores]:
        def collate(micro_batch: MicroBatch) -> Arrays:
            return collate_windows(
                (windows[index] for index in micro_batch.examples), micro_batch, self.windower.pad_id
            )

        sizes = np.array([len(window.input_ids) for window in windows], dtype=np.int64)
        return self.runtime.score_windows(collate, sizes, self.codec)


def codec_of(name: str, config: ModelConfig) -> Codec:
    """Refuses a model that finds no entities, without loading its weights."""
    settings = saved_settings(config)
    if "task" in settings:  # NER, the first there was, is the one that a model does not name
        raise InputError(
            f"{name} {TASKS[task_of(name)].purpose}, and tags no words. Name a model that was trained with "
            "--task ner. This one's README.md says how to load it."
        )
    if not (head := head_of(config)):
        raise InputError(f"{name} has not been trained to tag words. Train it first, or name a model that has.")
    return SpanCodec(labels_of(config), settings["overlaps"]) if head == "spans" else TagCodec(_tags(name, config))


def check_choice_for(name: str, threshold: float, min_precision: float | None) -> None:
    """Refuses what `Predictor.chooser` would, without loading the weights."""
    check_choice(threshold, min_precision)
    if min_precision is not None:
        _cut_for(name, Calibration.from_settings(saved_settings(read_config(name)), name), min_precision)


def _cut_for(name: str, calibration: Calibration | None, min_precision: float) -> Cut:
    if not calibration:
        raise InputError(
            f"{name} {_NO_FIT}, so --min_precision has nothing to go by. Train it with validation data, or pass a "
            "--threshold, which `evaluate --threshold` tries on labelled data."
        )
    return lowest_cut(calibration.cuts, min_precision, name)


def _torch_runtime() -> type[Runtime]:
    from ner_trainer.tasks.ner.torch_runtime import TorchTagging

    return TorchTagging


def _tags(name: str, config: ModelConfig) -> list[str]:
    try:
        return ["O" if _NO_TAG.fullmatch(label) or parse_tag(label)[0] == "O" else label for label in labels_of(config)]
    except ValueError as error:
        raise InputError(f"The labels of {name} cannot be read: {error}. Fix id2label in its config.json.") from None
