"""What a corpus with incomplete labels can teach, and which of a model's types it cannot score."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from datasets import Dataset

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.cache import ROWS_AT_ONCE, lengths_of, store_batches
from ner_trainer.data.corpus import column, column_or_nones, count_entities, is_incomplete
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.errors import InputError
from ner_trainer.tasks import read_config, saved_settings
from ner_trainer.tasks.ner.tagger import load_codec

LABELLED_APART = "labelled_apart"  # in a model's settings: the types that some of its training data did not label
TYPES_COLUMN = "unlabelled_types"


def unknown_types_in(corpus: Dataset) -> set[str]:
    """Return the types that any sentence of a corpus leaves unlabelled."""
    return {name for names in column_or_nones(corpus, TYPES_COLUMN) for name in names or ()}


def mark_unknown(corpus: Dataset, types: Collection[str]) -> Dataset:
    """Return a corpus in which no sentence labels these types."""
    if not types:
        return corpus

    def batches() -> Iterator[pa.Table]:
        for batch in corpus.with_format("arrow").iter(ROWS_AT_ONCE):
            marked = [sorted({*types, *(names or ())}) for names in batch[TYPES_COLUMN].to_pylist()]
            yield batch.drop_columns(TYPES_COLUMN).append_column(TYPES_COLUMN, pa.array(marked, pa.list_(pa.string())))

    return Dataset.from_file(str(store_batches(batches())))


def for_scoring(corpus: Dataset, types: Collection[str], config: TrainConfig, name: str) -> Dataset:
    """Mark as unknown those of these types that a corpus lacks altogether, and say so, unless they are to be absent.

    A corpus without any entity is there to count false alarms, and stays as it is.
    """
    counts = count_entities(corpus) if types and config.missing_types != "absent" else {}
    if not (lacking := sorted(set(types) - counts.keys()) if counts else []):
        return corpus
    log.warning(
        f"The {name} data has no {', '.join(lacking)}, so what the model finds of that is not scored. "
        "To count it as wrong, pass --missing_types absent."
    )
    return mark_unknown(corpus, lacking)


def types_to_excuse(model: str, config: TrainConfig) -> set[str]:
    """Return the types of a saved model that gold data may lack without their counting as wrong.

    A model whose own data was labelled a type at a time is likely to be scored on such data too.
    """
    model_config = read_config(model)
    if config.missing_types == "unknown":
        return load_codec(model, model_config).types
    return set(saved_settings(model_config).get(LABELLED_APART, ()))


def _count_unlabelled_words(corpus: Dataset) -> np.ndarray:
    ranges = column_or_nones(corpus, "unlabelled")
    return np.fromiter((sum(end - first for first, end in its or ()) for its in ranges), np.int64, len(corpus))


def has_labelled_words(corpus: Dataset) -> RowMask:
    """Tell for each sentence whether anybody has labelled a word of it."""
    return np.asarray(_count_unlabelled_words(corpus) < lengths_of(corpus, "tokens"))


def refuse_only_entities(corpus: Dataset) -> None:
    """Refuse training data that marks entities but hardly says where there are none, as yes-or-no answers do."""
    if not is_incomplete(corpus):
        return
    unlabelled, words = int(_count_unlabelled_words(corpus).sum()), int(lengths_of(corpus, "tokens").sum())
    outside = sum(tags.count("O") for tags in column(corpus, "ner_tags")) - unlabelled
    if outside < min(unlabelled, words - unlabelled - outside):
        raise InputError(
            f"Of the training data's {words:,} words, {unlabelled:,} have no label, and only {outside:,} are known to "
            "be no entity, so the model would find entities everywhere. Pass such data as --partial_file."
        )
