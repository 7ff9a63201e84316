"""`Tagger`: raw texts to entities, with a saved model or one in memory. Every function that takes a model takes one."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, TypedDict, overload

from typing_extensions import Self

from ner_trainer.config import RUNNING_OPTIONS, PathLike, TrainConfig, inference_options, list_paths, model_name
from ner_trainer.console import log, showing_messages
from ner_trainer.data.spans import Overlap, Span, in_text_order, overlapping_pairs
from ner_trainer.data.terms import Terms
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import (
    FastTokenizer,
    ModelConfig,
)
from ner_trainer.storage import scratch_folder
from ner_trainer.tasks import Model, normalize_text, require_sentences, require_strings
from ner_trainer.tasks.ner.calibration import DIGITS, check_filter
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.predictor import Predictor, check_filter_for
from ner_trainer.tasks.ner.splitting import Passage

if TYPE_CHECKING:
    from torch import nn


Limits = dict[str, Any]  # `threshold`, `min_precision` and `min_recall`, which decide the entities that are given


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
        check_filter(threshold, min_precision, min_recall)
        self._predictor, self._filter = predictor, predictor.make_filter(threshold, min_precision)
        self._terms, self._cutoff = terms, predictor.cutoff_for(min_recall)
        self._limits: Limits = {"threshold": threshold, "min_precision": min_precision, "min_recall": min_recall}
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
        check_filter_for(model_name(model), threshold, min_precision, min_recall)
        listed = _read_terms(terms)
        predictor = Predictor(os.fspath(model), device, max_length, mixed_precision)
        with showing_messages():
            return cls(predictor, threshold=threshold, min_precision=min_precision, min_recall=min_recall, terms=listed)

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        tokenizer: FastTokenizer,
        *,
        threshold: float = 0,
        min_precision: float | None = None,
        min_recall: float | None = None,
        terms: PathLike | Sequence[PathLike] | None = None,
        max_length: int | None = None,
    ) -> Self:
        """Tag with a token-classification model that is in memory, such as one in the middle of training.

        The model is not copied, so the tagger sees its later weights. It runs on its own device and in its own
        precision, and is left as it was found, in training mode too. It may be wrapped by Accelerate, DDP or peft.
        The other arguments are those of `from_pretrained`.
        """
        from ner_trainer.tasks.ner.model import borrow_model  # an exported model runs without torch

        predictor = Predictor(borrow_model(model, tokenizer), max_length=TrainConfig(max_length=max_length).max_length)
        listed = _read_terms(terms)
        with showing_messages():
            return cls(predictor, threshold=threshold, min_precision=min_precision, min_recall=min_recall, terms=listed)

    def __str__(self) -> str:
        return self._predictor.name

    @property
    def config(self) -> ModelConfig:
        """Return the model's config."""
        return self._predictor.config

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
        if self._limits["min_recall"]:  # the recall that was asked for must hold beside the terms too
            rests = _uncovered_parts([found[span] for span in in_text_order(found.keys() - set(kept))], kept, text)
            found, kept = found | rests, in_text_order([*kept, *rests])
        found |= {span: entity_of_term(span, text) for span in matches}
        return [found[span] for span in kept]

    def _with_terms(self, text: str, found: dict[Span, float]) -> dict[Span, float]:
        """Join the terms' matches to a text's entities, which come with their probabilities, as tagging does."""
        if not self._terms:
            return found
        entities = [entity_of_term(span, text) | {"probability": likely} for span, likely in found.items()]
        return {Span(it["start"], it["end"], it["label"]): it["probability"] for it in self._add_terms(text, entities)}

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


def _read_terms(terms: PathLike | Sequence[PathLike] | None) -> Terms | None:
    """Read the lists of terms that a keyword names, if any."""
    paths = list_paths(TrainConfig(terms=terms).terms)  # which refuses anything but paths
    with showing_messages():
        return Terms.read(paths) if paths else None


def model_argument(model: PathLike | Tagger, config: TrainConfig) -> Model:
    """Check a public function's model, which is a folder, a name on the hub or a `Tagger`, against its options."""
    if not isinstance(model, Tagger):
        return model_name(model)
    if stated := [name for name in RUNNING_OPTIONS if getattr(config, name) != getattr(TrainConfig, name)]:
        raise InputError(
            f"A Tagger that is already loaded cannot take {', '.join(stated)}. "
            "Pass the model's path instead, or set that when you make the Tagger."
        )
    return model


def limits_of(model: Model, **stated: Any) -> Limits:
    """Return the threshold, precision and recall that a call states or, if it states none, those of its `Tagger`."""
    limits = {"threshold": 0, "min_precision": None, "min_recall": None} | stated
    return model._limits if isinstance(model, Tagger) and not any(limits.values()) else limits


def terms_of(model: Model) -> Terms | None:
    """Return the terms that a `Tagger` adds to its model's entities, if any."""
    return model._terms if isinstance(model, Tagger) else None


def load_predictor(model: Model, config: TrainConfig) -> Predictor:
    """Load a model as the options say, or return the one that a `Tagger` holds."""
    return model._predictor if isinstance(model, Tagger) else Predictor(str(model), **inference_options(config))


def load_tagger(model: Model, config: TrainConfig, **stated: Any) -> Tagger:
    """Load a model with these limits and the config's terms. A `Tagger` keeps its own where none are stated."""
    if not isinstance(model, Tagger):
        return Tagger.from_pretrained(str(model), terms=config.terms, **stated, **inference_options(config))
    if (limits := limits_of(model, **stated)) == model._limits and not config.terms:
        return model
    return Tagger(model._predictor, **limits, terms=_read_terms(config.terms) or model._terms)


def saved_name(model: Model) -> str | None:
    """Return the folder or hub name that a model comes from, or None for one that is only in memory."""
    source = model._predictor.source if isinstance(model, Tagger) else model
    return source if isinstance(source, str) else None


@contextmanager
def as_saved(model: PathLike | Tagger) -> Iterator[str]:
    """Give the folder or hub name of a model that is to be exported. One in memory is saved to a temporary folder."""
    if not isinstance(model, Tagger):
        yield model_name(model)
    elif model._terms or any(model._limits.values()):
        raise InputError(
            "An export holds the model alone, and would lose this Tagger's terms, threshold, min_precision or "
            "min_recall. Pass a Tagger without them, and set them where the export is loaded."
        )
    elif isinstance(source := model._predictor.source, str):
        yield source
    else:
        with scratch_folder() as folder:
            source.runtime.save(source.config, source.tokenizer, folder)
            yield str(folder)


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
