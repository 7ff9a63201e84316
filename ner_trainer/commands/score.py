"""`score`: predictions against the gold labels. It runs no model, and loads no torch."""

import re
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from itertools import starmap
from typing import Any, Literal, TypeAlias, cast

from datasets import Dataset

from ner_trainer.config import config_from_keywords, parse_label_map
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.corpus import Data, column, count_entities, load_corpus, store
from ner_trainer.data.records import ENTITY_READ_OPTIONS, ReadOptions, Sentence
from ner_trainer.data.source import parse_label_names
from ner_trainer.data.spans import to_iob2, to_spans
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.incomplete import for_scoring
from ner_trainer.tasks.ner.metrics import Bootstrap, Scorer, align

Labelled: TypeAlias = Data | Iterable[Iterable[str | int]]  # the last has a list of tags for each sentence

NOT_SCORED = -100  # transformers' label for a subword that is not the first of its word
_USUAL_TAG = re.compile(r"O|[BIESLU]-[^./]+")


def score(
    gold: Labelled,
    predicted: Labelled,
    *,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> Scores:
    """Score predictions against `gold`: the same text, however it is tokenized. It takes the reading options.

    Either may also be a list of tags for each sentence, as seqeval takes them. With `label_names` those may be ids,
    and the positions where the gold id is -100 are skipped.
    """
    read_options = ReadOptions.of(config := config_from_keywords("score", options, ENTITY_READ_OPTIONS))
    with showing_messages():
        gold_tags, predicted_tags = _as_tag_lists(gold), _as_tag_lists(predicted)
        if gold_tags and predicted_tags:
            gold, predicted = _without_unscored(gold_tags, predicted_tags)
        if gold_tags and not predicted_tags:  # the words come from the predictions
            predictions = read_labels(predicted, read_options, "predicted", predicted_column, "the predicted data")
            corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data", predictions)
        else:
            corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data")
            name = "the predicted data"
            predictions = read_labels(predicted, read_options, "predicted", predicted_column, name, corpus)
        warn_of_mismatched_types(corpus, predictions)
        if config.missing_types == "unknown":
            corpus = for_scoring(corpus, dict.fromkeys(count_entities(predictions), 0), config, "gold")
        scorer = Scorer(Bootstrap.of(corpus))
        for sentence in align(corpus, predictions):
            scorer.add(*sentence)
        return scorer.scores()


def read_labels(
    source: Labelled,
    options: ReadOptions,
    role: Literal["gold", "predicted"],
    column_name: str | None,
    name: str,
    words_from: Dataset | None = None,
) -> Dataset:
    """Read gold or predicted labels. Messages call data in memory `name`. Lists of tags get `words_from`'s words."""
    if tags := _as_tag_lists(source):
        return _corpus_of_tags(tags, options, name, words_from)
    column_name = column_name or options.label_column_name
    options = replace(options, role=role, label_column_name=column_name, column_flag=f"--{role}_column")
    return load_corpus(cast(Data, source), options, name)


def _as_tag_lists(source: Any) -> list[list[Any]] | None:
    """Return a list of tags for each sentence if the source is such lists, an array, or one sentence's tags."""
    if hasattr(source, "tolist"):  # an array or a tensor
        source = source.tolist()
    elif type(source).__name__ == "Column":  # of a Dataset
        source = list(source)
    if not isinstance(source, list | tuple) or not source:
        return None
    if all(isinstance(tag, str) and _USUAL_TAG.fullmatch(tag) for tag in source):
        return [list(source)]
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in source]
    return list(map(list, rows)) if all(isinstance(row, list | tuple) for row in rows) else None


def _require_same_lengths(tags: Sequence[Sized], others: Sequence[Sized], name: str) -> None:
    """Refuse lists of tags that do not have one tag for each word, or each tag, of the other side."""
    if len(tags) != len(others):
        raise InputError(
            f"{name} has {counted(len(tags), 'sentence')}, and the other side {len(others):,}. Pass as many."
        )
    for number, (own, other) in enumerate(zip(tags, others, strict=True), start=1):
        if len(own) != len(other):
            raise InputError(
                f"Sentence {number:,} of {name} has {counted(len(own), 'tag')}, and the other side {len(other):,}. "
                "Give each word one tag."
            )


def _without_unscored(gold: list[list[Any]], predicted: list[list[Any]]) -> tuple[list[list[Any]], list[list[Any]]]:
    """Drop from both sides the positions whose gold id is -100, and the sentences that this leaves empty."""
    _require_same_lengths(predicted, gold, "the predicted data")
    sentences = (
        [pair for pair in zip(*both, strict=True) if pair[0] != NOT_SCORED]
        for both in zip(gold, predicted, strict=True)
    )
    if not (kept := list(filter(None, sentences))):
        raise InputError("The gold data has no tag to score. Pass a list of tags for each sentence.")
    return [[tag for tag, _ in pairs] for pairs in kept], [[tag for _, tag in pairs] for pairs in kept]


def _corpus_of_tags(tags: list[list[Any]], options: ReadOptions, name: str, words_from: Dataset | None) -> Dataset:
    """Make a corpus of lists of tags, which are read as seqeval reads them. Nothing is inferred of them."""
    words = list(column(words_from, "tokens")) if words_from else [["word"] * len(row) for row in tags]
    _require_same_lengths(tags, words, name)
    names = dict(enumerate(parse_label_names(options.label_names))) if options.label_names else {}
    new_types = parse_label_map(options.label_map)

    def sentence(number: int, row: list[Any]) -> Sentence:
        """Make the record of one list of tags."""
        try:
            spans = to_spans([tag if isinstance(tag, str) else names[tag] for tag in row])
        except ValueError as error:
            raise InputError(f"Sentence {number + 1:,} of {name}: {error}.") from None
        except (KeyError, TypeError):
            raise InputError(
                f"Sentence {number + 1:,} of {name} has a tag that is neither a string nor the id of one. For ids, "
                "pass all their names as label_names. For logits, take their argmax first."
            ) from None
        spans = [span._replace(type=new) for span in spans if (new := new_types.get(span.type, span.type)) != "O"]
        return Sentence(words[number], to_iob2(spans, len(row)), 0, name, number + 1)

    return Dataset.from_file(str(store(starmap(sentence, enumerate(tags)))))


def warn_of_mismatched_types(gold: Dataset, predicted: Dataset) -> None:
    """Warn where each side has entity types that the other lacks, which suggests that they name them differently."""
    expected, found = count_entities(gold).keys(), count_entities(predicted).keys()
    if (missed := expected - found) and (spurious := found - expected):
        log.warning(
            f"Only the gold labels have {', '.join(sorted(missed))}, and only the predictions "
            f"{', '.join(sorted(spurious))}. {suggest_label_map(missed, spurious)}"
        )
