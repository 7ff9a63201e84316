"""`score`: a file of predictions against the gold labels. It runs no model, and loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from datasets import Dataset
from pandas import DataFrame

from ner_trainer.config import PathLike, config_from_keywords
from ner_trainer.console import log, showing_messages
from ner_trainer.data.corpus import InMemory, count_entities, load_corpus
from ner_trainer.data.records import ENTITY_READ_OPTIONS, ReadOptions
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.incomplete import for_scoring
from ner_trainer.tasks.ner.metrics import Bootstrap, Scorer, align

Labelled: TypeAlias = PathLike | InMemory | Sequence[Mapping[str, Any]]  # the last is what `predict` returns


def score(
    gold: Labelled,
    predicted: Labelled,
    *,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> Scores:
    """Score predictions against `gold`: the same text, however it is tokenized. It takes the reading options."""
    read_options = ReadOptions.of(config := config_from_keywords("score", options, ENTITY_READ_OPTIONS))
    with showing_messages():
        corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data")
        predictions = read_labels(predicted, read_options, "predicted", predicted_column, "the predicted data")
        warn_of_mismatched_types(corpus, predictions)
        if config.missing_types == "unknown":
            corpus = for_scoring(corpus, dict.fromkeys(count_entities(predictions), 0), config, "gold")
        scorer = Scorer(Bootstrap.of(corpus))
        for sentence in align(corpus, predictions):
            scorer.add(*sentence)
        return scorer.scores()


def read_labels(
    source: Labelled, options: ReadOptions, role: Literal["gold", "predicted"], column: str | None, name: str
) -> Dataset:
    """Read gold or predicted labels from a path, a table or a list of dicts. Messages call a table `name`."""
    column = column or options.label_column_name
    options = replace(options, role=role, label_column_name=column, column_flag=f"--{role}_column")
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not all(isinstance(record, Mapping) for record in source):
            raise InputError(f"{name} is a list, but not of dicts. Pass what predict() returns, a path or a table.")
        return load_corpus(DataFrame(list(source), dtype=object), options, name)
    return load_corpus(source, options, name)


def warn_of_mismatched_types(gold: Dataset, predicted: Dataset) -> None:
    """Warn where each side has entity types that the other lacks, which suggests that they name them differently."""
    expected, found = count_entities(gold).keys(), count_entities(predicted).keys()
    if (missed := expected - found) and (spurious := found - expected):
        log.warning(
            f"Only the gold labels have {', '.join(sorted(missed))}, and only the predictions "
            f"{', '.join(sorted(spurious))}. {suggest_label_map(missed, spurious)}"
        )
