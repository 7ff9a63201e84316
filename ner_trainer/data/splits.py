"""The training, validation and test corpora of a run: as given, or held out from the training data."""

from collections.abc import Mapping

import datasets
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.corpus import column, load_corpus
from ner_trainer.data.sentence import ReadOptions
from ner_trainer.errors import InputError, first_line

SPLITS = ("train", "validation", "test")
HUB_SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
ENOUGH_DOCUMENTS = 20


def load_splits(config: TrainConfig, given: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """`given` holds the in-memory data sets, by split."""
    sources = _hub_splits(config) if config.dataset_name else {}
    for split in SPLITS:
        path = getattr(config, f"{split}_file")
        if split in given and (path or (split == "train" and config.dataset_name)):
            raise InputError(f"The {split} data is given twice: as {split}_dataset and in the config. Drop one.")
        if path or split in given:
            sources[split] = path or given[split]
    if "train" not in sources:
        raise InputError("There is nothing to train on. Pass --train_file FILE or --dataset_name NAME.")
    options = ReadOptions.of(config)
    corpora = {split: load_corpus(sources[split], options, f"the {split} set") for split in SPLITS if split in sources}
    if len(corpora) == 1 and config.holdout_fraction:
        return hold_out(corpora["train"], config.holdout_fraction, config.seed)
    return corpora


def _hub_splits(config: TrainConfig) -> dict[str, Dataset]:
    try:
        found = datasets.load_dataset(config.dataset_name, config.dataset_config_name)
    except Exception as error:  # the hub, the network and each builder raise their own kinds
        raise InputError(
            f"Cannot load the data set {config.dataset_name}: {first_line(error)} "
            "Check --dataset_name and --dataset_config_name, or pass a file as --train_file."
        ) from error
    if "train" not in found:
        raise InputError(f"{config.dataset_name} has no train split, only {', '.join(found)}. Pass --train_file.")
    return {split: found[name] for split, names in HUB_SPLIT_NAMES.items() for name in names if name in found}


def hold_out(corpus: Dataset, fraction: float, seed: int) -> dict[str, Dataset]:
    """Split by document where there are enough, else by sentence. Equal sentences always land on one side."""
    first_seen: dict[int, int] = {}
    first_copy = np.array(
        [first_seen.setdefault(hash(" ".join(words).casefold()), i) for i, words in enumerate(column(corpus, "tokens"))]
    )
    documents = np.unique(corpus.data.column("document").to_numpy(), return_inverse=True)[1]
    by_document = documents.max() + 1 >= ENOUGH_DOCUMENTS
    # A repeated sentence follows its first copy. Joining their documents instead would let one stock phrase
    # fuse the whole corpus.
    sides = _deal(documents[first_copy] if by_document else first_copy, fraction, seed)
    members = {split: np.flatnonzero(sides == side) for side, split in enumerate(SPLITS)}
    if not all(len(indices) for indices in members.values()):
        log.warning(f"{counted(len(corpus), 'sentence')} are too few to hold any out, so the model gets no scores.")
        return {"train": corpus}
    log.info(
        f"No validation or test data was given, so the training data is split by "
        f"{'document' if by_document else 'sentence'} with seed {seed}, duplicates kept together: "
        + ", ".join(f"{len(indices):,} {split}" for split, indices in members.items())
        + ". To train on all of it, pass --holdout_fraction 0."
    )
    return {split: corpus.select(indices) for split, indices in members.items()}


def _deal(groups: NDArray[np.int64], fraction: float, seed: int) -> NDArray[np.int64]:
    """Each sentence's index in SPLITS. A group is held out while that brings a side nearer to its size."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    room = {1: fraction * len(groups), 2: fraction * len(groups)}
    side_of = np.zeros(len(sizes), dtype=np.int64)
    for group in np.random.RandomState(seed).permutation(len(sizes)):
        side = max(room, key=room.__getitem__)
        if sizes[group] < 2 * room[side]:
            side_of[group] = side
            room[side] -= sizes[group]
    return side_of[group_of]
