"""The training, validation and test corpora of a run: as given, or held out from the training data."""

from collections.abc import Mapping
from pathlib import Path

import datasets
import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.corpus import column, locate, store
from ner_trainer.data.files import SPLIT_NAMES, find_files
from ner_trainer.data.findings import Findings
from ner_trainer.data.reading import read_sentences
from ner_trainer.data.sentence import ReadOptions
from ner_trainer.data.survey import Survey
from ner_trainer.errors import InputError, first_line

SPLITS = tuple(SPLIT_NAMES)
ENOUGH_DOCUMENTS = 20

Located = dict[str, tuple[list[Path] | Dataset, str]]  # by split: what to read, and what to call it


def load_splits(config: TrainConfig, given: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Read the splits under the same checks as `check` makes. `given` holds the in-memory data sets, by split."""
    options, findings = ReadOptions.of(config), Findings()
    located, survey, stored = _locate_splits(config, given, options, findings), Survey(findings), {}
    for split in filter(located.__contains__, SPLITS):
        data, name = located[split]
        stored[split] = store(survey.watch(read_sentences(data, name, options, findings), name, split))
    survey.finish()
    findings.settle(options.on_bad_rows)
    corpora = {split: Dataset.from_file(str(path)) for split, path in stored.items()}
    if len(corpora) == 1 and config.holdout_fraction:
        return hold_out(corpora["train"], config.holdout_fraction, config.seed)
    return corpora


def _locate_splits(
    config: TrainConfig, given: Mapping[str, Dataset], options: ReadOptions, findings: Findings
) -> Located:
    """A hub set or a folder may bring all the splits. One that is named on its own takes the place of theirs."""
    for split in given:
        if getattr(config, f"{split}_file") or (split == "train" and config.dataset_name):
            raise InputError(f"The {split} data is given twice: as {split}_dataset and in the config. Drop one.")
    located: Located = {}
    if config.dataset_name:
        located = {split: (dataset, f"the {split} set") for split, dataset in _hub_splits(config).items()}
    elif config.train_file:
        located = _folder_splits(config.train_file, options, findings)
    for split in SPLITS:
        path = None if split == "train" else getattr(config, f"{split}_file")
        if path or split in given:
            located[split] = locate(path or given[split], f"the {split} set", options, findings, split)
    if "train" not in located:
        raise InputError("There is nothing to train on. Pass --train_file FILE or --dataset_name NAME.")
    return located


def _folder_splits(source: PathLike, options: ReadOptions, findings: Findings) -> Located:
    by_split = find_files(source, options, findings)
    if set(by_split) == {None}:
        return {"train": (by_split[None], str(source))}
    if "train" not in by_split:
        held_out = next(files[0] for split, files in by_split.items() if split)
        raise InputError(
            f"{source} holds {held_out.name}, which is named as held-out data, and no file named train. "
            "Pass the training file itself as --train_file."
        )
    located: Located = {
        split: (files, str(files[0]) if len(files) == 1 else f"{source} ({split})")
        for split, files in by_split.items()
        if split
    }
    log.info(f"{source} holds splits: " + ", ".join(f"{split} is {name}" for split, (_, name) in located.items()))
    return located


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
    return {split: found[name] for split, names in SPLIT_NAMES.items() for name in reversed(names) if name in found}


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
