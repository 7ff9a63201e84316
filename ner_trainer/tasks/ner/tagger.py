"""A trained model on one device. `Tagger` takes raw text, and the `Predictor` below it takes its passages."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, groupby, tee
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, overload

import numpy as np
from typing_extensions import Self

from ner_trainer.config import TASKS, PathLike, TrainConfig, list_paths
from ner_trainer.console import log, showing_messages
from ner_trainer.data.spans import Overlap, Span, in_text_order, overlapping_pairs, parse_tag, split_prefix
from ner_trainer.data.tags import OUTSIDE_WORDS
from ner_trainer.data.terms import Terms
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
from ner_trainer.tasks import EXPORTED_AS, SavedModel, read_config, saved_settings, task_of
from ner_trainer.tasks.ner.calibration import DIGITS, Calibration, OperatingPoint, RecallFit, RecallPoint, check_filter
from ner_trainer.tasks.ner.head import Codec, Decoded, WindowScores, decode_passages, head_of, labels_of
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.predictions import BEST_READING, TextPrediction
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.splitting import Passage, SplittingRule
from ner_trainer.tasks.ner.tag_decoding import PROBES, SCHEMES, TAG_SCHEME, TagCodec, is_iob2
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows
from ner_trainer.tasks.streams import normalize_text, require_sentences, require_strings

if TYPE_CHECKING:
    from datasets import Dataset

    from ner_trainer.tasks.ner.examples import NerExamples

# Windows are sorted by length in batches of this size. Larger ones have more windows of like length, and smaller ones
# let the model start sooner.
SUBWORDS_AT_ONCE = 2**14
# Some models have labels for padding and special tokens, or write a zero for O.
_NO_TAG = re.compile(r"\[\w+\]|</?\w+>|PAD|0")
_NO_CALIBRATION = "was saved without a calibration, which `train` fits on the validation data when a run ends"

Running = AbstractContextManager[Callable[[], list[WindowScores]]]
EntityFilter = Callable[[TextPrediction], dict[Span, float]]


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

    def __init__(
        self,
        predictor: Predictor,
        *,
        threshold: float = 0,
        min_precision: float | None = None,
        min_recall: float | None = None,
        terms: Terms | None = None,
    ) -> None:
        self._predictor, self._filter = predictor, predictor.make_filter(threshold, min_precision)
        self._terms, self._cutoff = terms, predictor.cutoff_for(min_recall)
        self._keeps_every_word = min_recall is not None
        if terms and (new_types := terms.types - predictor.codec.types):  # as when the list has PERSON for PER
            log.info(
                f"The terms add {', '.join(sorted(new_types))} to the model's own types: "
                f"{', '.join(sorted(predictor.codec.types))}."
            )

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        *,
        threshold: float = 0,
        min_precision: float | None = None,
        min_recall: float | None = None,
        terms: PathLike | Sequence[PathLike] | None = None,
        device: str | None = None,
        max_length: int | None = None,
        mixed_precision: str = "auto",
    ) -> Self:
        """Load a folder, an exported folder or a hub model. Splitting, windows and context are as in training.

        Entities whose `score` is below `threshold` are left out. `min_precision` leaves them out by `probability`,
        below the lowest threshold at which the model's validation data bears that precision out. `min_recall` adds less
        likely words to the entities, until that data bears out that this share of its mentions is covered.
        `terms` names one or more lists of names or patterns, whose matches are added whatever the thresholds.
        """
        check_filter_for(os.fspath(model), threshold, min_precision, min_recall)
        paths = list_paths(TrainConfig(terms=terms).terms)  # which refuses anything but paths
        with showing_messages():
            listed = Terms.read(paths) if paths else None
        predictor = Predictor(os.fspath(model), device, max_length, mixed_precision)
        with showing_messages():
            return cls(predictor, threshold=threshold, min_precision=min_precision, min_recall=min_recall, terms=listed)

    @property
    def types(self) -> frozenset[str]:
        """Return the entity types that this tagger can give: the model's, and those of its terms."""
        return frozenset(self._predictor.codec.types).union(self._terms.types if self._terms else ())

    @overload
    def __call__(self, text: str) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, text: Iterable[str]) -> list[list[Entity]]: ...
    def __call__(self, text: str | Iterable[str]) -> list[Entity] | list[list[Entity]]:
        """Return the entities of one text, or a list of them for each of several texts, which is faster."""
        if isinstance(text, str):
            return self([text])[0]
        texts = require_strings(text, "A Tagger", "For lists of words, call its tag_words.")
        entities: list[list[Entity]] = [[] for _ in texts]
        for number, found, _ in self._tag_passages(texts):
            entities[number] += found
        return list(map(self._add_terms, texts, entities))

    @overload
    def tag_words(self, words: Iterable[str]) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def tag_words(self, words: Iterable[Iterable[str]]) -> list[list[Entity]]: ...
    def tag_words(self, words: Iterable[str] | Iterable[Iterable[str]]) -> list[Entity] | list[list[Entity]]:
        """Return the entities of one list of words, or a list of them for each of several. No word is split further.

        `start` and `end` count words, so `words[start:end]` is the entity, and `text` joins those with spaces.
        """
        sentences, is_single = require_sentences(words, "tag_words")
        passages = (Passage.of_words(list(map(normalize_text, sentence))) for sentence in sentences if sentence)
        predictions = self._predictor.read(passages)
        entities = [self._entities(sentence, next(predictions), " ") if sentence else [] for sentence in sentences]
        entities = list(map(self._add_terms, sentences, entities))
        return entities[0] if is_single else entities

    def _add_terms(self, text: str | list[str], entities: list[Entity]) -> list[Entity]:
        """Return the model's entities in a whole text, or in a list of words, joined by the matches of the terms."""
        if not self._terms:
            return entities
        matches = self._terms.find(text) if isinstance(text, str) else _find_in_words(self._terms, text)
        found = {Span(entity["start"], entity["end"], entity["label"]): entity for entity in entities}
        kept = _merge(found, matches, self._predictor.codec.overlaps)
        if self._keeps_every_word:  # the recall that was asked for must hold beside the terms too
            rests = _uncovered_parts([found[span] for span in in_text_order(found.keys() - set(kept))], kept, text)
            found, kept = found | rests, in_text_order([*kept, *rests])
        found |= {span: entity_of_term(span, text) for span in matches}
        return [found[span] for span in kept]

    def _tag_passages(self, texts: list[str]) -> Iterator[tuple[int, list[Entity], TextPrediction]]:
        """Yield each passage's text number, kept entities and prediction. A blank text has no passages."""
        for number, prediction in self._predictor.read_texts(texts):
            yield number, self._entities(texts[number], prediction, ""), prediction

    def _entities(self, text: Sequence[str], prediction: TextPrediction, separator: str) -> list[Entity]:
        """Return a prediction's kept entities in a text, which is a string or a list of words."""
        prediction = prediction.widened(self._cutoff)
        return [
            Entity(
                start=span.start,
                end=span.end,
                text=separator.join(text[span.start : span.end]),
                label=span.type,
                score=round(prediction.entities[span], DIGITS),
                probability=round(probability, DIGITS),
            )
            for span, probability in self._filter(prediction).items()
        ]


def entity_of_term(match: Span, text: str | list[str]) -> Entity:
    """Return the entity for a match of a list of terms, in a text or in a list of words."""
    words = ("" if isinstance(text, str) else " ").join(text[match.start : match.end])
    return Entity(start=match.start, end=match.end, text=words, label=match.type, score=1.0, probability=1.0)


def _uncovered_parts(replaced: list[Entity], kept: list[Span], text: str | list[str]) -> dict[Span, Entity]:
    """Return the parts of the replaced entities that lie in no kept one, without the spaces at their ends."""
    covered = {place for span in kept for place in range(span.start, span.end)} if replaced else set()
    parts = {}
    for entity in replaced:
        for is_covered, run in groupby(range(entity["start"], entity["end"]), covered.__contains__):
            if not is_covered and (places := [place for place in run if text[place].strip()]):
                span = Span(places[0], places[-1] + 1, entity["label"])
                parts[span] = entity_of_term(span, text) | {"score": entity["score"], "probability": 0.0}
    return parts


def _find_in_words(terms: Terms, words: list[str]) -> list[Span]:
    """Return the matches in a list of words, as spans of words. One that starts or ends inside a word is left out."""
    words = [word.strip() for word in words]
    offsets = accumulate((len(word) + 1 for word in words), initial=0)
    starting_at = {offset: number for number, offset in enumerate(offsets)}
    return [
        Span(starting_at[start], starting_at[end + 1], name)
        for start, end, name in terms.find(" ".join(words))
        if start in starting_at and end + 1 in starting_at
    ]


def _merge(predicted: Collection[Span], listed: Collection[Span], allowed: Collection[Overlap]) -> list[Span]:
    """Join a model's entities and a list's matches in text order, with only the overlaps that are `allowed`.

    A match gives way to a longer entity that holds all of it, and replaces any other that it may not overlap.
    """
    matches = set(listed)
    spans, replaced, held = matches.union(predicted), set[Span](), list[tuple[Span, Span]]()
    for first, second, kind in overlapping_pairs(spans):
        if kind in allowed or (first in matches) == (second in matches):
            continue
        if kind == "nested" and second in matches:
            held.append((first, second))
        else:
            replaced.add(second if first in matches else first)
    return in_text_order(spans - replaced - {match for entity, match in held if entity not in replaced})


class Runtime(Protocol):
    """All that differs between a PyTorch model and an exported one."""

    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None: ...

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer: ...

    def running(self, collate: Collate, sizes: Sizes, codec: Codec) -> Running:
        """Start the model on every window. The context gives a function that waits for their scores, in order."""

    def size(self) -> ModelSize: ...


class Predictor(SavedModel):
    """A saved or exported model that decodes passages into entities."""

    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        """Load the model and its tokenizer, with the settings that it was trained with."""
        self.config = config = read_config(name)
        self.settings = saved_settings(config)
        self.codec, head = load_codec(name, config), head_of(config)
        self.name, self.calibration = name, Calibration.from_settings(self.settings, name)
        self._warned_uncalibrated = False
        self.splitting = SplittingRule.from_settings(self.settings)
        runtime = OnnxRuntime if EXPORTED_AS in self.settings else _torch_runtime()
        tokenizer = runtime.load_tokenizer(name)
        max_length = choose_max_length(max_length or self.settings.get("max_length"), config, tokenizer)
        self.windower = Windower(tokenizer, max_length, self.settings.get("context", 0), for_spans=head == "spans")
        self.runtime: Runtime = runtime(name, config, device, mixed_precision)
        if head == "tags" and not self._is_iob2(name):
            self.codec = TagCodec(self.codec.labels, maybe_iob1=True)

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
        if not self._warned_uncalibrated:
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


def load_codec(name: str, config: ModelConfig) -> Codec:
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


def _read_tags(name: str, config: ModelConfig) -> list[str]:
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
    name: str,
    threshold: float,
    min_precision: float | None,
    min_recall: float | None = None,
    types: Collection[str] | None = None,
) -> None:
    """Refuse a threshold, a precision or a recall that the `Predictor` would refuse, without loading the weights."""
    check_filter(threshold, min_precision, min_recall)
    if min_recall is not None:
        _recall_points_for(name, saved_settings(read_config(name)), min_recall, types)
    if min_precision is not None:
        _operating_point_for(name, Calibration.from_settings(saved_settings(read_config(name)), name), min_precision)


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


def _torch_runtime() -> type[Runtime]:
    """Import the PyTorch runtime, which an exported model must never load."""
    from ner_trainer.tasks.ner.model import TorchNerRuntime

    return TorchNerRuntime
