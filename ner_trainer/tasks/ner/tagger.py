"""MERGED."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, tee
from typing import TYPE_CHECKING, Protocol, TypedDict, overload

import numpy as np
from typing_extensions import Self

from ner_trainer.config import TASKS, PathLike
from ner_trainer.console import log, showing_messages
from ner_trainer.data.segmentation import Offsets, SplittingRule
from ner_trainer.data.spans import Span, parse_tag
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import (
    Arrays,
    FastTokenizer,
    MicroBatch,
    ModelConfig,
    ModelSize,
    Sizes,
    batches_of,
    choose_max_length,
)
from ner_trainer.tasks import EXPORTED_AS, SavedModel, read_config, saved_settings, task_of
from ner_trainer.tasks.ner.calibration import DIGITS, Calibration, Cut, check_choice, lowest_cut
from ner_trainer.tasks.ner.head import Codec, Prediction, WindowScores, head_of, labels_of
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.tag_decoding import PROBES, SCHEMES, TAG_SCHEME, TagCodec, is_iob2
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows
from ner_trainer.tasks.streams import as_in_training, sentences_in, strings_in

if TYPE_CHECKING:
    from datasets import Dataset

    from ner_trainer.tasks.ner.examples import NerExamples


# --- was tasks/ner/predictor.py
# A trained model on one device: sentences of words in, their entities out.

# The more are sorted by length together, the less is padding; fewer would keep less in memory.
SUBWORDS_AT_ONCE = 2**16
# Some models have labels for padding and special tokens, or write a zero for O.
_NO_TAG = re.compile(r"\[\w+\]|</?\w+>|PAD|0")
_NO_FIT = "was saved without a calibration, which `train` fits on the validation data when a run ends"

Chooser = Callable[[Prediction], dict[Span, float]]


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

    def read(self, sentences: Iterable[Sequence[str]], follows: Iterable[bool] | None = None) -> Iterator[Prediction]:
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

    def probabilities(self, reading: Prediction) -> dict[Span, float]:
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

    def _choose(self, least_score: float, least_probability: float, reading: Prediction) -> dict[Span, float]:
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
    from ner_trainer.tasks.ner.model import TorchTagging

    return TorchTagging


def _tags(name: str, config: ModelConfig) -> list[str]:
    try:
        return ["O" if _NO_TAG.fullmatch(label) or parse_tag(label)[0] == "O" else label for label in labels_of(config)]
    except ValueError as error:
        raise InputError(f"The labels of {name} cannot be read: {error}. Fix id2label in its config.json.") from None


# --- was tasks/ner/tagger.py
# Raw text in, entities with character offsets out.


class Entity(TypedDict):
    start: int
    end: int
    text: str
    label: str
    score: float
    probability: float


class Tagger:
    """Finds entities in texts of any length. `text[entity["start"]:entity["end"]]` is always the entity.

    They come in the order of the text. Those of a span head may overlap, and each comes before those inside it.
    """

    def __init__(self, predictor: Predictor, *, threshold: float = 0, min_precision: float | None = None) -> None:
        self._predictor, self._choose = predictor, predictor.chooser(threshold, min_precision)

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        *,
        threshold: float = 0,
        min_precision: float | None = None,
        device: str | None = None,
        max_length: int | None = None,
        mixed_precision: str = "auto",
    ) -> Self:
        """Load a folder, an exported folder or a hub model. Splitting, windows and context are as in training.

        Entities whose `score` is below `threshold` are left out. `min_precision` leaves them out by `probability`,
        below the lowest threshold at which the model's validation data bears that precision out.
        """
        check_choice_for(os.fspath(model), threshold, min_precision)
        predictor = Predictor(os.fspath(model), device, max_length, mixed_precision)
        with showing_messages():
            return cls(predictor, threshold=threshold, min_precision=min_precision)

    @overload
    def __call__(self, text: str) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, text: Iterable[str]) -> list[list[Entity]]: ...
    def __call__(self, text: str | Iterable[str]) -> list[Entity] | list[list[Entity]]:
        """The entities of one text, or a list of them for each of several texts, which is faster."""
        if isinstance(text, str):
            return self([text])[0]
        texts = strings_in(text, "A Tagger", "For lists of words, call its tag_words.")
        entities: list[list[Entity]] = [[] for _ in texts]
        for number, found, _ in self._answers(texts):
            entities[number] += found
        return entities

    @overload
    def tag_words(self, words: Iterable[str]) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def tag_words(self, words: Iterable[Iterable[str]]) -> list[list[Entity]]: ...
    def tag_words(self, words: Iterable[str] | Iterable[Iterable[str]]) -> list[Entity] | list[list[Entity]]:
        """The entities of one list of words, or a list of them for each of several. Nothing is split any further.

        `start` and `end` count words, so `words[start:end]` is the entity, and `text` joins those with spaces.
        """
        sentences, is_single = sentences_in(words, "tag_words")
        readings = self._predictor.read(list(map(as_in_training, its)) for its in sentences if its)
        entities = [self._among_words(its, next(readings)) if its else [] for its in sentences]
        return entities[0] if is_single else entities

    def _answers(self, texts: list[str]) -> Iterator[tuple[int, list[Entity], Prediction]]:
        """For each sentence: the number of its text, its kept entities and its reading. A blank text has none."""
        # Streamed, so that a long text is never in memory as words or subwords all at once.
        split = self._predictor.splitting.split
        sentences, for_words, for_context = tee(
            ((number, place, words) for number, item in enumerate(texts) for place, words in enumerate(split(item))), 3
        )
        readings = self._predictor.read(
            (_words_at(texts[number], words) for number, _, words in for_words),
            (place > 0 for _, place, _ in for_context),
        )
        for (number, _, words), reading in zip(sentences, readings, strict=True):
            found = []
            for span, probability in self._choose(reading).items():
                start, end = words[span.start][0], words[span.end - 1][1]
                place = Span(start, end, span.type)
                found.append(_entity(place, texts[number][start:end], reading.entities[span], probability))
            yield number, found, reading

    def _among_words(self, words: list[str], reading: Prediction) -> list[Entity]:
        return [
            _entity(span, " ".join(words[span.start : span.end]), reading.entities[span], probability)
            for span, probability in self._choose(reading).items()
        ]


def _entity(place: Span, text: str, score: float, probability: float) -> Entity:
    score, probability = round(score, DIGITS), round(probability, DIGITS)
    return Entity(start=place.start, end=place.end, text=text, label=place.type, score=score, probability=probability)


def _words_at(text: str, offsets: list[Offsets]) -> list[str]:
    return [as_in_training(text[start:end]) for start, end in offsets]
