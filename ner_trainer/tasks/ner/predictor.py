"""A trained model on one device, from passages to predictions. `Tagger` puts raw text and lists of terms around it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ner_trainer.config import TASKS
from ner_trainer.console import log
from ner_trainer.data.spans import Span, parse_tag, split_prefix
from ner_trainer.data.tags import OUTSIDE_WORDS
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import (
    Arrays,
    Collate,
    FastTokenizer,
    MicroBatch,
    ModelConfig,
    ModelSize,
    Sizes,
    batches_of,
    choose_max_length,
)
from ner_trainer.tasks import EXPORTED_AS, Model, SavedModel, read_config, require_strings, saved_settings, task_of
from ner_trainer.tasks.ner.calibration import DIGITS, Calibration, OperatingPoint, RecallFit, RecallPoint, check_filter
from ner_trainer.tasks.ner.head import Codec, Decoded, WindowScores, decode_passages, head_of, labels_of
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.predictions import BEST_READING, TextPrediction
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.splitting import Passage, SplittingRule
from ner_trainer.tasks.ner.tag_decoding import PROBES, SCHEMES, TAG_SCHEME, TagCodec, is_iob2
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows

if TYPE_CHECKING:
    from datasets import Dataset

    from ner_trainer.tasks.ner.examples import NerExamples
    from ner_trainer.tasks.ner.model import BorrowedRuntime, TorchNerRuntime

# Windows are sorted by length in batches of this size. Larger ones have more windows of like length, and smaller ones
# let the model start sooner.
SUBWORDS_AT_ONCE = 2**14
# Some models have labels for padding and special tokens, or write a zero for O.
_NO_TAG = re.compile(r"\[\w+\]|</?\w+>|PAD|0")
_NO_CALIBRATION = "was saved without a calibration, which `train` fits on the validation data when a run ends"

Running = AbstractContextManager[Callable[[], list[WindowScores]]]
EntityFilter = Callable[[TextPrediction], dict[Span, float]]


class Runtime(Protocol):
    """All that differs between a PyTorch model and an exported one."""

    def running(self, collate: Collate, sizes: Sizes, codec: Codec) -> Running:
        """Start the model on every window. The context gives a function that waits for their scores, in order."""

    def size(self) -> ModelSize: ...


class InMemoryModel(NamedTuple):
    """A caller's own model, which stays in the caller's hands."""

    config: ModelConfig
    tokenizer: FastTokenizer
    runtime: BorrowedRuntime


class Predictor(SavedModel):
    """A saved, exported or in-memory model that decodes passages into entities."""

    def __init__(
        self,
        model: str | InMemoryModel,
        device: str | None = None,
        max_length: int | None = None,
        mixed_precision: str = "auto",
    ) -> None:
        """Load the model and its tokenizer, with the settings that it was trained with."""
        self.source, self.name = model, model if isinstance(model, str) else "The model in memory"
        self.config = config = read_config(model) if isinstance(model, str) else model.config
        self.settings = saved_settings(config)
        self.codec, head = load_codec(self.name, config), head_of(config)
        self.calibration = Calibration.from_settings(self.settings, self.name)
        self._warned_uncalibrated = False
        self.splitting = SplittingRule.from_settings(self.settings)
        runtime = OnnxRuntime if EXPORTED_AS in self.settings else _torch_runtime()
        tokenizer = runtime.load_tokenizer(model) if isinstance(model, str) else model.tokenizer
        max_length = choose_max_length(max_length or self.settings.get("max_length"), config, tokenizer)
        self.windower = Windower(tokenizer, max_length, self.settings.get("context", 0), for_spans=head == "spans")
        self.runtime: Runtime = (
            runtime(model, config, device, mixed_precision) if isinstance(model, str) else model.runtime
        )
        self._own_codec = self.codec
        self._choose_scheme()

    def read(self, passages: Iterable[Passage]) -> Iterator[TextPrediction]:
        """Predict each passage, as a stream."""
        return (TextPrediction([decoded]) for decoded in self.decode(self.windower(passages)))

    def read_texts(self, texts: Iterable[str]) -> Iterator[tuple[int, TextPrediction]]:
        """Cut raw texts into passages, and yield the prediction for each with the number of its text."""
        # Streamed, so that a long text is never in memory as words or subwords all at once.
        split = self.splitting.split
        numbers, passages = tee((number, passage) for number, text in enumerate(texts) for passage in split(text))
        return zip((number for number, _ in numbers), self.read(passage for _, passage in passages), strict=True)

    def decode(self, passages: Iterable[list[Window]]) -> Iterator[Decoded]:
        """Run the model on the windows of each passage, as a stream. Yield them with what they decode to.

        While the model runs one batch, the batch before it is decoded and the one after it is tokenized.
        """
        if self.codec is not self._own_codec and not isinstance(self.source, str):
            self._choose_scheme()  # a model in training may have learnt IOB2 since it was last asked
        batches = batches_of(passages, lambda windows: sum(len(w.input_ids) for w in windows), SUBWORDS_AT_ONCE)
        finished: Iterable[Decoded] = ()
        batch = next(batches, None)
        while batch:
            with self._running([window for windows in batch for window in windows]) as wait:
                yield from finished
                following = next(batches, None)
                finished = decode_passages(self.codec, batch, wait())  # which decodes nothing until it is read
            batch = following
        yield from finished

    def predict(self, corpus: Dataset) -> tuple[NerExamples, list[WindowScores]]:
        """Encode the corpus as windows. Return those, and the model's scores for each."""
        from ner_trainer.tasks.ner.examples import NerExamples  # loads datasets and torch, which tagging can do without

        examples = NerExamples("evaluation", corpus, self.splitting, self.windower, self.codec)
        examples.warn_of_ceiling()
        with self.runtime.running(examples.arrays, examples.sizes, self.codec) as wait:
            return examples, wait()

    def probabilities(self, prediction: TextPrediction) -> dict[Span, float]:
        """Return the probability that each predicted entity is right: calibrated, or else the model's own."""
        if self.calibration:
            return {span: self.calibration.probability(prediction.probability(span)) for span in prediction.entities}
        if not self._warned_uncalibrated and isinstance(self.source, str):  # a loop would hear it in every epoch
            self._warned_uncalibrated = True
            log.warning(f"{self.name} {_NO_CALIBRATION}. Its probabilities are the model's own, and may be too sure.")
        return {span: prediction.probability(span) for span in prediction.entities}

    def make_filter(self, threshold: float = 0, min_precision: float | None = None) -> EntityFilter:
        """Return a function that gives a prediction's kept entities, with their probabilities.

        `threshold` acts on the score, and `min_precision` on the probability.
        """
        check_filter(threshold, min_precision)
        cutoff = 0.0
        if min_precision is not None:
            cutoff, kept, right = _operating_point_for(self.name, self.calibration, min_precision)
            assert self.calibration
            log.info(
                f"For a precision of {min_precision:g} or more, entities with a probability of at least {cutoff:g} are "
                f"kept. On the validation data that gave precision {right / kept:.3f} ({right:,} of {kept:,}) and "
                f"recall {right / max(self.calibration.support, 1):.3f}. Expect as much only on text like that."
            )
        return partial(self._filter, threshold, cutoff)

    def cutoff_for(self, min_recall: float | None, types: Collection[str] | None = None) -> float:
        """Return the cutoff for `TextPrediction.widened` that gives this recall, and log what it costs."""
        if min_recall is None:
            return BEST_READING
        best, point = _recall_points_for(self.name, self.settings, min_recall, types)
        covered = f"{point.found / point.mentions:.3f} of the mentions ({point.found:,} of {point.mentions:,})"
        if point == best:
            outcome = f"nothing is added: on the validation data, the model's entities covered {covered}."
        else:
            outcome = (
                f"words with a probability of at least {point.cutoff:g} are added to the entities. On the validation "
                f"data that covered {covered}, in place of {best.found / best.mentions:.3f}. "
            )
            outcome += (
                f"Precision went from {best.precision:.3f} to {point.precision:.3f}, and the share of other text in "
                f"entities from {best.over_masked:.1%} to {point.over_masked:.1%}."
                if types is None
                else "`evaluate` with the same --types and --min_recall shows what that costs in precision."
            )
        log.info(f"For a recall of {min_recall:g} or more, {outcome} Expect as much only on text like that.")
        return point.cutoff

    def _filter(self, min_score: float, min_probability: float, prediction: TextPrediction) -> dict[Span, float]:
        """Return the entities that reach both minimums, with their probabilities."""
        return {
            span: probability
            for span, probability in self.probabilities(prediction).items()
            if round(prediction.entities[span], DIGITS) >= min_score and round(probability, DIGITS) >= min_probability
        }

    def _choose_scheme(self) -> None:
        """Decode only valid IOB2 if that is the model's scheme, and otherwise any sequence of tags."""
        may_be_iob1 = head_of(self.config) == "tags" and not self._is_iob2(self.name)
        self.codec = TagCodec(self.codec.labels, maybe_iob1=True) if may_be_iob1 else self._own_codec

    def _is_iob2(self, name: str) -> bool:
        """Tell whether the model's tags are IOB2: by its settings, or else by how it tags PROBES."""
        if (stated := self.settings.get(TAG_SCHEME)) is None:  # our own models have a splitting rule
            probes = self.windower(Passage.of_words(probe.split()) for probe in PROBES)
            scores = (np.concatenate(self._predict_windows(probe)) for probe in probes)
            return "splitting" in self.settings or is_iob2(self.codec.labels, scores)
        if str(stated).lower() not in SCHEMES:
            raise InputError(f"The {TAG_SCHEME} of {name} cannot be {stated!r}. Write iob1 or iob2 in its config.json.")
        return str(stated).lower() == "iob2"

    def _predict_windows(self, windows: list[Window]) -> list[WindowScores]:
        """Run the model on these windows, and return the scores of each."""
        with self._running(windows) as wait:
            return wait()

    def _running(self, windows: list[Window]) -> Running:
        """Start the model on these windows."""

        def collate(micro_batch: MicroBatch) -> Arrays:
            chosen = [windows[index] for index in micro_batch.examples]
            return collate_windows(chosen, micro_batch, self.windower.pad_id)

        sizes = np.array([len(window.input_ids) for window in windows], dtype=np.int64)
        return self.runtime.running(collate, sizes, self.codec)


def load_codec(name: Model, config: ModelConfig) -> Codec:
    """Make a saved model's codec, without loading its weights. Refuse a model that finds no entities."""
    settings = saved_settings(config)
    if "task" in settings:  # an NER model's settings name no task
        raise InputError(
            f"{name} {TASKS[task_of(name)].purpose}, and tags no words. Name a model that was trained with "
            "--task ner. This one's README.md says how to load it."
        )
    if not (head := head_of(config)):
        raise InputError(f"{name} has not been trained to tag words. Train it first, or name a model that has.")
    multiline_types = SplittingRule.from_settings(settings).multiline_types
    if head == "spans":
        return SpanCodec(labels_of(config), settings["overlaps"], multiline_types)
    return TagCodec(_read_tags(name, config), multiline_types)


def _read_tags(name: Model, config: ModelConfig) -> list[str]:
    """Return the model's labels, with O for each that names no entity. Refuse labels that are not tags."""
    try:
        tags = ["O" if _NO_TAG.fullmatch(label) or parse_tag(label)[0] == "O" else label for label in labels_of(config)]
    except ValueError as error:
        raise InputError(f"The labels of {name} cannot be read: {error}. Fix id2label in its config.json.") from None
    bare = [tag for tag in tags if not split_prefix(tag) and len(tag) > 1]
    if {"O", "o", "0"} & set(labels_of(config)) or not bare:
        return tags
    # The outside tag has another name: a usual one, or the only one without a prefix.
    outside = [tag for tag in bare if tag.casefold() in OUTSIDE_WORDS]
    if not outside and any(split_prefix(tag) for tag in tags if tag != "O"):
        outside = bare
    if len(outside) > 1:
        raise InputError(
            f"{name} has no label O, and any of {', '.join(outside[:10])} may mean no entity. "
            "Rename that one to O, in id2label in its config.json."
        )
    return ["O" if tag in outside else tag for tag in tags]


def check_filter_for(
    model: Model,
    threshold: float,
    min_precision: float | None,
    min_recall: float | None = None,
    types: Collection[str] | None = None,
) -> None:
    """Refuse a threshold, a precision or a recall that the `Predictor` would refuse, without loading the weights."""
    check_filter(threshold, min_precision, min_recall)
    if min_recall is not None:
        _recall_points_for(str(model), saved_settings(read_config(model)), min_recall, types)
    if min_precision is not None:
        calibration = Calibration.from_settings(saved_settings(read_config(model)), str(model))
        _operating_point_for(str(model), calibration, min_precision)


def _operating_point_for(name: str, calibration: Calibration | None, min_precision: float) -> OperatingPoint:
    """Return the operating point that gives `min_precision`. Refuse a model that has no calibration."""
    if not calibration:
        raise InputError(
            f"{name} {_NO_CALIBRATION}, so --min_precision has nothing to go by. Train it with validation data, or "
            "pass a --threshold, which `evaluate --threshold` tries on labelled data."
        )
    return calibration.operating_point(min_precision, name)


def _recall_points_for(
    name: str, settings: Mapping[str, Any], min_recall: float, types: Collection[str] | None
) -> tuple[RecallPoint, RecallPoint]:
    """Return the points of the best reading and of `min_recall`. Refuse a model that has no fit of its recall."""
    if not (fit := RecallFit.from_settings(settings, name)):
        raise InputError(
            f"{name} was saved without a fit of its recall, which `train` makes on the validation data when a run "
            "ends, so --min_recall has nothing to go by. Train it, or continue training it, with validation data."
        )
    return fit.points(types)[0], fit.operating_point(min_recall, types, name)


def choose_types(given: str | Iterable[str] | None, known: Collection[str]) -> frozenset[str] | None:
    """Parse --types, and refuse a type that is not known. Return None where it leaves out none."""
    if given is None:
        return None
    names = given.split(",") if isinstance(given, str) else require_strings(given, "types=")
    chosen = frozenset(filter(None, map(str.strip, names)))
    if not chosen or not chosen.issubset(known):
        wrong = ", ".join(sorted(chosen.difference(known))) or "no type"
        raise InputError(f"--types names {wrong}. Choose among {', '.join(sorted(known))}, with commas between them.")
    return None if chosen.issuperset(known) else chosen


def _torch_runtime() -> type[TorchNerRuntime]:
    """Import the PyTorch runtime, which an exported model must never load."""
    from ner_trainer.tasks.ner.model import TorchNerRuntime

    return TorchNerRuntime
