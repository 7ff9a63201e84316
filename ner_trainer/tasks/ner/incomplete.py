"""What a corpus with incomplete labels can teach, and which of a model's types it cannot score."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa
from datasets import Dataset

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.cache import ROWS_AT_ONCE, store_batches
from ner_trainer.data.corpus import column, column_or_nones, count_entities, count_labelled_words, is_incomplete
from ner_trainer.errors import InputError
from ner_trainer.tasks import Model, read_config, saved_settings
from ner_trainer.tasks.ner.predictor import load_codec

# These two are keys in a model's settings.
LABELLED_APART = "labelled_apart"  # the types that some of its training data labelled, and some did not
ENTITY_RATES = "entity_rates"

TYPES_COLUMN = "unlabelled_types"
# A corpus with under this share of the entities that a type's rate leads one to expect has only strays of it.
MAX_SHARE_OF_STRAYS, MIN_EXPECTED = 0.1, 20

Rates = Mapping[str, float]  # by type, the entities for each word that was labelled for it; 0 if that is not known


def unknown_types_in(corpus: Dataset) -> set[str]:
    """Return the types that any sentence of a corpus leaves unlabelled."""
    return {name for names in column_or_nones(corpus, TYPES_COLUMN) for name in names or ()}


def _words_labelled_for(corpus: Dataset, types: Collection[str]) -> dict[str, int]:
    """Count for each type the words in which someone has looked for it."""
    words, unknown = count_labelled_words(corpus), Counter[str]()
    for count, names in zip(words.tolist(), column_or_nones(corpus, TYPES_COLUMN), strict=True):
        for name in names or ():
            unknown[name] += count
    return {name: int(words.sum()) - unknown[name] for name in types}


def entity_rates(corpus: Dataset) -> Rates:
    """Return the rate of each type that a corpus labels, to two digits."""
    counts = count_entities(corpus)
    words = _words_labelled_for(corpus, sorted(counts))
    return {name: float(f"{counts[name] / count:.2g}") for name, count in words.items() if count}


def lacking_types(corpus: Dataset, rates: Rates) -> set[str]:
    """Return those of these types of which a corpus has no entity, or only strays."""
    if not rates:
        return set()
    counts = count_entities(corpus)
    expected = {name: rates[name] * words for name, words in _words_labelled_for(corpus, rates).items()}
    return {
        name
        for name, count in expected.items()
        if not counts[name] or (count >= MIN_EXPECTED and counts[name] < MAX_SHARE_OF_STRAYS * count)
    }


def mark_unknown(corpus: Dataset, types: Collection[str]) -> Dataset:
    """Return a corpus in which nobody has looked for these types. Any entities that it has of them stay."""
    if not types:
        return corpus

    def batches() -> Iterator[pa.Table]:
        for batch in corpus.with_format("arrow").iter(ROWS_AT_ONCE):
            marked = [sorted({*types, *(names or ())}) for names in batch[TYPES_COLUMN].to_pylist()]
            yield batch.drop_columns(TYPES_COLUMN).append_column(TYPES_COLUMN, pa.array(marked, pa.list_(pa.string())))

    return Dataset.from_file(str(store_batches(batches())))


def for_scoring(corpus: Dataset, rates: Rates, config: TrainConfig, name: str) -> Dataset:
    """Mark as unknown those of these types that a corpus lacks, and say so, unless they are to be absent.

    A corpus without any entity is there to count false alarms, and stays as it is.
    """
    if config.missing_types == "absent" or not (lacking := lacking_types(corpus, rates)) or not count_entities(corpus):
        return corpus
    log.warning(
        f"The {name} data does not seem to label {', '.join(sorted(lacking))}, so what the model finds of that is not "
        "scored. To count it as wrong, pass --missing_types absent."
    )
    return mark_unknown(corpus, lacking)


def types_to_excuse(model: Model, config: TrainConfig) -> Rates:
    """Return the types of a saved model that gold data may lack without their counting as wrong, with their rates.

    A model whose own data was labelled a type at a time is likely to be scored on such data too.
    """
    settings = saved_settings(model_config := read_config(model))
    is_asked = config.missing_types == "unknown"
    types = load_codec(model, model_config).types if is_asked else settings.get(LABELLED_APART, ())
    return {name: settings.get(ENTITY_RATES, {}).get(name, 0) for name in types}


def refuse_only_entities(corpus: Dataset) -> None:
    """Refuse training data that marks entities but hardly says where there are none, as yes-or-no answers do."""
    if not is_incomplete(corpus):
        return
    words, in_entities = np.sum([(len(it), len(it) - it.count("O")) for it in column(corpus, "ner_tags")], 0).tolist()
    labelled = int(count_labelled_words(corpus).sum())
    if (outside := labelled - in_entities) < min(words - labelled, in_entities):
        raise InputError(
            f"Of the training data's {words:,} words, {words - labelled:,} have no label, and only {outside:,} are "
            "known to be no entity, so the model would find entities everywhere. Pass such data as --partial_file."
        )
