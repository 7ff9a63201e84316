"""MERGED."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import TASKS, PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, log, silenced
from ner_trainer.data.cache import store_batches
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.corpus import (
    LOOSE,
    MIN_DOCUMENT_FILES,
    ROWS_AT_ONCE,
    InMemory,
    column,
    document_names_in,
    documents_of,
    ids_in,
    locate,
    store,
)
from ner_trainer.data.discovery import SPLIT_NAMES, find_files
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import ID_IS_INTEGER, Findings, ReadOptions
from ner_trainer.errors import InputError, first_line
from ner_trainer.migrations import split_by_shuffle
from ner_trainer.scratch import scratch_until_exit
from ner_trainer.storage import json_line

# --- was data/holdout.py
# Dealing one corpus to splits or folds, so that a record's side depends on no other record.

MIN_DOCUMENTS = 20
MIN_SHORT_DOCUMENTS = 6
SHORT_DOCUMENT = 3000  # letters, which no relabelling changes
SOURCE_ROW = "source_row"  # a column of the parts of a hold-out, which shows where rows are missing between two

Hashes = NDArray[np.uint64]
Rows = NDArray[np.bool_]


@dataclass(frozen=True)
class Groups:
    """For each row, the hash of its own text, and that of the group that it is dealt with."""

    texts: Hashes
    hashes: Hashes
    unit: str  # what a group is

    def __len__(self) -> int:
        return len(np.unique(self.hashes))

    def places(self, split: str) -> NDArray[np.float64]:
        """From 0 to 1. Each half of the hash gives one, so those for test and for validation are independent."""
        return (self.hashes >> np.uint64(32 if split == "test" else 0)).astype(np.uint32) / 2**32

    def without_copies_of(self, held_out: Rows, among: Rows) -> Rows:
        if not len(texts := np.unique(self.texts[held_out])):
            return among
        nearest = texts.take(np.searchsorted(texts, self.texts), mode="clip")  # `np.isin` takes far more memory
        return among & np.not_equal(nearest, self.texts)


def hold_out(corpus: Dataset, config: TrainConfig) -> dict[str, Dataset]:
    noun, fraction = TASKS[config.task].record, config.holdout_fraction
    if not _can_be_scored(corpus, noun):
        log.info("Single texts cannot be scored, so none is held out. For scores, pass pairs as --validation_file.")
        return {"train": corpus}
    groups, everything = _group(corpus, noun, config.split_seed), np.ones(len(corpus), np.bool_)
    sides = {"train": ~everything}
    if len(groups) * fraction > 0.5:
        sides = _beside(_take(groups, "test", fraction, everything), groups, fraction / (1 - fraction))
    if not all(rows.any() for rows in sides.values()):
        cause = "are too few to hold any out"
        if len(groups) >= MIN_DOCUMENTS and len(sides) > 1:
            cause = f"all fall to one side under --split_seed {config.split_seed}, as an earlier run's split does"
        log.warning(f"{counted(len(corpus), noun)} {cause}, so the model gets no scores.")
        return {"train": corpus}
    sizes = {split: int(np.count_nonzero(rows)) for split, rows in sides.items()}
    copies = len(corpus) - sum(sizes.values())
    log.info(
        f"No validation or test data was given, so the training data is split by {groups.unit} with --split_seed "
        f"{config.split_seed}: {', '.join(f'{size:,} {split}' for split, size in sizes.items())}"
        + (f", and {counted(copies, noun)} left out for repeating a held-out one" if copies else "")
        + ". To train on all of it, pass --holdout_fraction 0."
    )
    if sizes["train"] < len(corpus) * (1 - 2 * fraction) / 2:
        log.warning("That leaves little to train on. Try another --split_seed, or pass --validation_file.")
    _warn_of_boilerplate(sides, groups)
    return _parts(corpus, sides)


def deal_folds(corpus: Dataset, config: TrainConfig, folds: int) -> Iterator[dict[str, Dataset]]:
    """Each fold as "test", with the rest as "train" and, by `holdout_fraction`, "validation". It refuses at once."""
    noun = TASKS[config.task].record
    if folds < 2:
        raise InputError(f"--folds cannot be {folds}. It must be at least 2.")
    if not _can_be_scored(corpus, noun):
        raise InputError("Single texts cannot be scored, so they cannot be cross-validated. Pass pairs.")
    groups = _group(corpus, noun, config.split_seed)
    fold_of = (groups.places("test") * folds).astype(np.int64)

    def sides_of(fold: int) -> dict[str, Rows]:
        with silenced():  # what a fold borrows is of no interest
            return _beside(fold_of == fold, groups, config.holdout_fraction)

    for fold in range(folds):
        if empty := [split for split, rows in sides_of(fold).items() if not rows.any()]:
            raise InputError(
                f"{counted(len(groups), f'distinct {groups.unit}')} leave fold {fold + 1} of {folds} with no "
                f"{empty[-1]} data. Pass fewer --folds or another --split_seed, or label more."
            )
    log.info(f"The {folds} folds are dealt by {groups.unit}, with --split_seed {config.split_seed}.")
    any(_warn_of_boilerplate(sides_of(fold), groups) for fold in range(folds))
    return (_parts(corpus, sides_of(fold)) for fold in range(folds))


def _beside(test: Rows, groups: Groups, fraction: float) -> dict[str, Rows]:
    """Of a sentence that documents share, only the copies in test are kept, or else those in validation.

    Joining the documents instead would let one stock phrase fuse the whole corpus. Where they are mostly boilerplate,
    as contracts are, training keeps its copies too, or it would have little left.
    """
    held_out, whole = {"test": test}, ~test
    train = groups.without_copies_of(test, whole)
    if fraction:
        held_out = {"validation": (validation := _take(groups, "validation", fraction, train)), "test": test}
        train = groups.without_copies_of(validation, train)
        whole &= groups.places("validation") > groups.places("validation")[validation].max(initial=-1)
    return {"train": train if 2 * train.sum() >= whole.sum() else whole, **held_out}


def _warn_of_boilerplate(sides: Mapping[str, Rows], groups: Groups) -> bool:
    test = sides["test"]
    if shared := int(test.sum() - groups.without_copies_of(sides["train"], test).sum()):
        log.warning(
            f"Most sentences recur across documents, so training keeps its copies, and has {shared:,} of "
            f"{counted(int(test.sum()), 'test sentence')}. The scores hold only for text with the same boilerplate."
        )
    return bool(shared)


def _take(groups: Groups, split: str, fraction: float, among: Rows) -> Rows:
    places = groups.places(split)
    taken = among & (places < fraction)
    if taken.any() or not among.any():
        return taken
    log.info(f"No {groups.unit} falls to {split}, which borrows the nearest one until the data has grown.")
    return among & (places <= float(places[among].min()))


def _can_be_scored(corpus: Dataset, noun: str) -> bool:
    return set(KINDS[noun].text_columns) <= set(corpus.column_names)


def _group(corpus: Dataset, noun: str, seed: int) -> Groups:
    texts = np.fromiter((_number(_hasher(seed, letters)) for letters in _letters(corpus, noun)), np.uint64, len(corpus))
    if not KINDS[noun].has_documents:
        return Groups(texts, texts, noun)
    if (documents := documents_of(corpus)).max() == LOOSE:
        if len(set(document_names_in(corpus))) >= MIN_DOCUMENT_FILES / 2:
            log.info(f"From {MIN_DOCUMENT_FILES} files on, each will count as a document, and the split then changes.")
        return Groups(texts, texts, noun)
    hashes = np.where(documents == LOOSE, texts, _hashes_of_documents(corpus, documents, seed)[documents])
    # Loose sentences do not count, or a small batch of them would change how the documents are dealt.
    if len(distinct := np.unique(hashes[documents != LOOSE])) < MIN_DOCUMENTS:
        lengths = np.fromiter(map(len, _letters(corpus, noun)), np.int32, len(corpus))
        too_few = len(distinct) < MIN_SHORT_DOCUMENTS
        apart = np.isin(hashes, [it for it in distinct if too_few or lengths[hashes == it].sum() > SHORT_DOCUMENT])
        if apart.any() and len(distinct) > 1:
            log.info(
                f"With only {counted(len(distinct), 'document')}, {'each' if too_few else 'a long one'} is split by "
                f"sentence. As they grow to {MIN_DOCUMENTS} they come to stay whole, and the split then changes."
            )
        hashes[apart] = texts[apart]
    return Groups(texts, hashes, "document" if (hashes != texts).any() else noun)


def _hashes_of_documents(corpus: Dataset, documents: NDArray[np.int32], seed: int) -> Hashes:
    """That of its name, or else the sum of its records', so that their order does not matter."""
    sums, is_named = np.zeros(documents.max() + 1, np.uint64), np.zeros(documents.max() + 1, np.bool_)
    records = zip(documents, document_names_in(corpus), column(corpus, "line"), ids_in(corpus), strict=True)
    for (at, name, *_), rows in groupby(zip(records, _letters(corpus, "sentence"), strict=True), itemgetter(0)):
        if at == LOOSE or is_named[at]:
            continue
        if name is None:
            hasher = _hasher(seed)
            for _, letters in rows:  # as one text, since labels decide where a long record is cut
                hasher.update(letters.encode())
            sums[at] = (int(sums[at]) + _number(hasher)) % 2**64
        else:
            sums[at], is_named[at] = _number(_hasher(seed, f"named {name}")), True
    return sums


def _letters(corpus: Dataset, noun: str) -> Iterator[str]:
    """Without the spaces, since labels decide where raw text is cut into words. Either text of a pair may be first."""
    for cells in zip(*(column(corpus, name) for name in KINDS[noun].text_columns), strict=True):
        yield "\n".join(sorted("".join("".join(cell).casefold().split()) for cell in cells))


def _hasher(seed: int, key: str = "") -> hashlib.blake2b:
    return hashlib.blake2b(key.encode(), digest_size=8, salt=seed.to_bytes(4, "big"))


def _number(hasher: hashlib.blake2b) -> int:
    return int.from_bytes(hasher.digest(), "big")


def _parts(corpus: Dataset, sides: Mapping[str, Rows]) -> dict[str, Dataset]:
    return {split: rows_of(corpus, rows) for split, rows in sides.items()}


def rows_of(corpus: Dataset, wanted: Rows) -> Dataset:
    return Dataset.from_file(str(store_batches(_rows(corpus, wanted))))


def _rows(corpus: Dataset, wanted: Rows) -> Iterator[pa.Table]:
    """For a file of their own: `Dataset.select` would make a Python object of every index."""
    corpus = corpus.select_columns([name for name in corpus.column_names if name != SOURCE_ROW])  # of an earlier split
    for number, batch in enumerate(corpus.with_format("arrow").iter(ROWS_AT_ONCE)):
        rows = number * ROWS_AT_ONCE + np.arange(len(batch))
        yield batch.append_column(SOURCE_ROW, pa.array(rows)).filter(wanted[rows])


def shuffled_hold_out(corpus: Dataset, config: TrainConfig) -> dict[str, Dataset]:
    """Hold out data as runs did before --split_seed, so that they can resume."""
    masks = (
        split_by_shuffle(partial(column, corpus), config) if _can_be_scored(corpus, TASKS[config.task].record) else None
    )
    return _parts(corpus, masks) if masks else {"train": corpus}


# --- was data/splits.py
# The training, validation and test corpora of a run: as given, or held out from the training data.

SPLITS = tuple(SPLIT_NAMES)

Located = dict[str, tuple[list[Path] | InMemory, str]]  # by split: what to read, and what to call it


def load_splits(config: TrainConfig, given: Mapping[str, InMemory]) -> dict[str, Dataset]:
    """As a new run has them. `given` holds the in-memory data sets, by split."""
    return complete_splits(config, read_splits(config, given))


def complete_splits(config: TrainConfig, corpora: dict[str, Dataset]) -> dict[str, Dataset]:
    if holds_out(config, corpora):
        return hold_out(corpora["train"], config)
    if "test" in corpora and "validation" not in corpora:
        log.warning("There is no validation data, so the last model is kept. For the best one, pass --validation_file.")
    return corpora


def holds_out(config: TrainConfig, corpora: Mapping[str, Dataset]) -> bool:
    return set(corpora) == {"train"} and config.holdout_fraction > 0


def read_splits(config: TrainConfig, given: Mapping[str, InMemory]) -> dict[str, Dataset]:
    """Those that are given, under the same checks as `check` makes. Nothing is held out."""
    options, findings = ReadOptions.of(config), Findings()
    located, corpus_check, stored = _locate_splits(config, given, options, findings), CorpusCheck(findings, options), {}
    for split in filter(located.__contains__, SPLITS):
        data, name = located[split]
        records = read_records(data, name, options if split == "train" else options.held_out, findings)
        stored[split] = store(corpus_check.watch(records, name, split))
    corpus_check.finish()
    findings.settle(options.on_bad_rows)
    return {split: Dataset.from_file(str(path)) for split, path in stored.items()}


def _locate_splits(
    config: TrainConfig, given: Mapping[str, InMemory], options: ReadOptions, findings: Findings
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
    if "train" not in located and not config.teacher:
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
    # `datasets` would copy a local folder's text into its own cache, for anyone to read and for good.
    cache = str(scratch_until_exit()) if Path(str(config.dataset_name)).exists() else None
    try:
        found = datasets.load_dataset(config.dataset_name, config.dataset_config_name, cache_dir=cache)
    except Exception as error:  # the hub, the network and each builder raise their own kinds
        raise InputError(
            f"Cannot load the data set {config.dataset_name}: {first_line(error)} "
            "Check --dataset_name and --dataset_config_name, or pass a file as --train_file."
        ) from error
    if "train" not in found:
        raise InputError(f"{config.dataset_name} has no train split, only {', '.join(found)}. Pass --train_file.")
    for name in [name for name in found if name != "train" and "label" in found[name].column_names]:
        if all(label == -1 for label in column(found[name], "label")):  # as in GLUE, whose test labels are secret
            log.warning(f"The {name} split of {config.dataset_name} is left out, since every label in it is -1.")
            del found[name]
    return {split: found[name] for split, names in SPLIT_NAMES.items() for name in reversed(names) if name in found}


# --- was data/split_file.py
# Writing a held-out split as JSON Lines, with each record's source. `formats/held_out.py` reads it back.


def write_split(corpus: Dataset, path: Path, label_map: str | None = None) -> None:
    """Straight to `path`. `label_map` is the one that the corpus was read with, which must not be applied twice."""
    applied = {"label_map": parse_label_map(label_map)} if label_map else {}
    rows = (row for batch in corpus.with_format("arrow").iter(ROWS_AT_ONCE) for row in batch.to_pylist())
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for number, (row, its_id) in enumerate(zip(rows, ids_in(corpus), strict=True)):
            # The file is told by its first bytes, so the source comes first.
            origin = {"source_row": number, "file": None, "line": None}
            file.write(json_line(origin | _as_written(row) | {"id": its_id} | applied) + "\n")


def _as_written(row: dict[str, Any]) -> dict[str, Any]:
    row.pop(ID_IS_INTEGER, None)
    if "spans" in row:  # the tags hold only some of them
        row["spans"] = [[span["start"], span["end"], span["type"]] for span in row["spans"]]
        del row["ner_tags"]
    return row
