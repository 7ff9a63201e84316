"""The public functions. Each joins data, a task and the engine, and the command line wraps it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ner_trainer.data.corpus import Data


def given_datasets(**by_split: "Data | None") -> "dict[str, Data]":
    """Return the in-memory data sets that the caller passed, by split."""
    return {split: dataset for split, dataset in by_split.items() if dataset is not None}
