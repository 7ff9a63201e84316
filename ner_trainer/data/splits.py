"""The training, validation and test corpora of a run: as given, or held out from the training data.

Records are assigned to splits and folds by a hash of their own text or document, so that adding, removing or
relabelling one record moves no other.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, repeat
from operator import itemgetter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import TASKS, PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, log, silenced
from ner_trainer.data.cache import ROWS_AT_ONCE, store_batches
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.corpus import (
    MIN_DOCUMENT_FILES,
    NO_DOCUMENT,
    InMemory,
    column,
    document_names_in,
    documents_of,
    ids_in,
    store,
    texts_in,
)
from ner_trainer.data.discovery import SPLIT_NAMES, find_files, locate
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import AS_WRITTEN, ID_IS_INTEGER, RECORD_VERSION, VERSION_KEY, Findings, ReadOptions
from ner_trainer.data.spans import span_as_json
from ner_trainer.errors import InputError, first_line
from ner_trainer.migrations import split_by_shuffle
from ner_trainer.scratch import scratch_until_exit
from ner_trainer.storage import json_line

SPLITS = tuple(SPLIT_NAMES)
MIN_DOCUMENTS = 20  # with fewer, long documents are split by sentence
MIN_SHORT_DOCUMENTS = 6  # with fewer, short ones are too
MAX_SHORT_DOCUMENT_LENGTH = 3000  # in characters other than spaces, which no relabelling changes
SOURCE_ROW = "source_row"  # a held-out split's column of row numbers in the whole corpus, which shows the gaps

Hashes = NDArray[np.uint64]
RowMask = NDArray[np.bool_]
Located = dict[str, tuple[list[Path] | InMemory, str]]  # by split: what to read, and what to call it


def load_splits(config: TrainConfig, given: Mapping[str, InMemory]) -> dict[str, Dataset]:
    """Read the splits of a new run, holding data out if need be. `given` has the data in memory, by split."""
    return complete_splits(config, read_splits(config, given))


def complete_splits(config: TrainConfig, corpora: dict[str, Dataset]) -> dict[str, Dataset]:
    """Add validation and test splits, held out from the training data, if neither was given."""
    if needs_hold_out(config, corpora):
        return hold_out(corpora["train"], config)
    if "test" in corpora and "validation" not in corpora:
        log.warning("There is no validation data, so the last model is kept. For the best one, pass --validation_file.")
    return corpora


def needs_hold_out(config: TrainConfig, corpora: Mapping[str, Dataset]) -> bool:
    """Tell whether validation and test data are to be held out from the training data."""
    return set(corpora) == {"train"} and config.holdout_fraction > 0


def read_splits(config: TrainConfig, given: Mapping[str, InMemory]) -> dict[str, Dataset]:
    """Read the splits that were given, with the checks that `check` makes. Nothing is held out."""
    options, findings = ReadOptions.of(config), Findings()
    located = _locate_splits(config, given, options, findings)
    corpus_check, stored = CorpusCheck(findings, options), {}
    for split in filter(located.__contains__, SPLITS):
        data, name = located[split]
        records = read_records(data, name, options if split == "train" else options.held_out, findings)
        stored[split] = store(corpus_check.watch(records, name, split))
    corpus_check.finish()
    findings.raise_or_log(options.on_bad_rows)
    return {split: Dataset.from_file(str(path)) for split, path in stored.items()}


def _locate_splits(
    config: TrainConfig, given: Mapping[str, InMemory], options: ReadOptions, findings: Findings
) -> Located:
    """Find the data of each split. One that is given on its own replaces that of a hub data set or a folder."""
    for split in given:
        if getattr(config, f"{split}_file") or (split == "train" and config.dataset_name):
            raise InputError(f"The {split} data is given twice: as {split}_dataset and in the config. Drop one.")
    located: Located = {}
    if config.dataset_name:
        located = {split: (dataset, f"the {split} set") for split, dataset in _load_hub_splits(config).items()}
    elif config.train_file:
        located = _locate_folder_splits(config.train_file, options, findings)
    for split in SPLITS:
        path = None if split == "train" else getattr(config, f"{split}_file")
        if path or split in given:
            located[split] = locate(path or given[split], f"the {split} set", options, findings, split)
    if "train" not in located and not config.teacher:
        raise InputError("There is nothing to train on. Pass --train_file FILE or --dataset_name NAME.")
    return located


def _locate_folder_splits(source: PathLike, options: ReadOptions, findings: Findings) -> Located:
    """Find the splits in --train_file, which is all training data unless its files are named as splits."""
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


def _load_hub_splits(config: TrainConfig) -> dict[str, Dataset]:
    """Load --dataset_name, and return its labelled splits under our names for them."""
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


def hold_out(corpus: Dataset, config: TrainConfig) -> dict[str, Dataset]:
    """Split a corpus into train, validation and test, or return it all as train if nothing can be held out."""
    noun, fraction = TASKS[config.task].record, config.holdout_fraction
    if not _can_be_scored(corpus, noun):
        log.info("Single texts cannot be scored, so none is held out. For scores, pass pairs as --validation_file.")
        return {"train": corpus}
    groups, everything = _group_rows(corpus, noun, config.split_seed), np.ones(len(corpus), np.bool_)
    masks = {"train": ~everything}
    if len(groups) * fraction > 0.5:
        test = _choose_rows(groups, "test", fraction, everything)
        masks = _split_around_test(test, groups, fraction / (1 - fraction))
    if not all(rows.any() for rows in masks.values()):
        cause = "are too few to hold any out"
        if len(groups) >= MIN_DOCUMENTS and len(masks) > 1:
            cause = f"all fall to one side under --split_seed {config.split_seed}, as an earlier run's split does"
        log.warning(f"{counted(len(corpus), noun)} {cause}, so the model gets no scores.")
        return {"train": corpus}
    sizes = {split: int(np.count_nonzero(rows)) for split, rows in masks.items()}
    copies = len(corpus) - sum(sizes.values())
    log.info(
        f"No validation or test data was given, so the training data is split by {groups.unit} with --split_seed "
        f"{config.split_seed}: {', '.join(f'{size:,} {split}' for split, size in sizes.items())}"
        + (f", and {counted(copies, noun)} left out for repeating a held-out one" if copies else "")
        + ". To train on all of it, pass --holdout_fraction 0."
    )
    if sizes["train"] < len(corpus) * (1 - 2 * fraction) / 2:
        log.warning("That leaves little to train on. Try another --split_seed, or pass --validation_file.")
    _warn_of_boilerplate(masks, groups)
    return _select_splits(corpus, masks)


def shuffled_hold_out(corpus: Dataset, config: TrainConfig) -> dict[str, Dataset]:
    """Hold out data as runs did before --split_seed, so that they can resume."""
    can_be_scored = _can_be_scored(corpus, TASKS[config.task].record)
    masks = split_by_shuffle(partial(column, corpus), config) if can_be_scored else None
    return _select_splits(corpus, masks) if masks else {"train": corpus}


def split_into_folds(corpus: Dataset, config: TrainConfig, folds: int) -> Iterator[dict[str, Dataset]]:
    """Return the splits of each cross-validation fold. Folds that cannot be made are refused before any is used.

    The fold is "test". The rest is "train" and, by `holdout_fraction`, "validation".
    """
    noun = TASKS[config.task].record
    if folds < 2:
        raise InputError(f"--folds cannot be {folds}. It must be at least 2.")
    if not _can_be_scored(corpus, noun):
        raise InputError("Single texts cannot be scored, so they cannot be cross-validated. Pass pairs.")
    groups = _group_rows(corpus, noun, config.split_seed)
    fold_of = (groups.positions("test") * folds).astype(np.int64)

    def masks_of(fold: int) -> dict[str, RowMask]:
        """Return the masks of one fold's training, validation and test rows."""
        with silenced():  # that a fold borrows a group is not worth a message
            return _split_around_test(fold_of == fold, groups, config.holdout_fraction)

    for fold in range(folds):
        if empty := [split for split, rows in masks_of(fold).items() if not rows.any()]:
            raise InputError(
                f"{counted(len(groups), f'distinct {groups.unit}')} leave fold {fold + 1} of {folds} with no "
                f"{empty[-1]} data. Pass fewer --folds or another --split_seed, or label more."
            )
    log.info(f"The {folds} folds are split by {groups.unit}, with --split_seed {config.split_seed}.")
    any(_warn_of_boilerplate(masks_of(fold), groups) for fold in range(folds))  # stops at the first warning
    return (_select_splits(corpus, masks_of(fold)) for fold in range(folds))


@dataclass(frozen=True)
class _Groups:
    """For each row, the hash of its own text, and the hash of the group of rows that stay in one split with it."""

    texts: Hashes
    hashes: Hashes
    unit: str  # what a group is, for messages: "document", or the kind of record

    def __len__(self) -> int:
        return len(np.unique(self.hashes))

    def positions(self, split: str) -> NDArray[np.float64]:
        """Return for each row a number from 0 to 1, which decides whether its group goes to `split`.

        Test and validation each use one half of the hash, so they are independent.
        """
        return (self.hashes >> np.uint64(32 if split == "test" else 0)).astype(np.uint32) / 2**32

    def without_copies_of(self, held_out: RowMask, among: RowMask) -> RowMask:
        """Return the mask `among`, less the rows that have the same text as a row of `held_out`."""
        if not len(texts := np.unique(self.texts[held_out])):
            return among
        nearest = texts.take(np.searchsorted(texts, self.texts), mode="clip")  # `np.isin` takes far more memory
        return among & np.not_equal(nearest, self.texts)


def _group_rows(corpus: Dataset, noun: str, seed: int) -> _Groups:
    """Group the rows that must stay in one split: by document if there are enough of those, else by text."""
    texts = np.fromiter((_hash(seed, text) for text in _normalised_texts(corpus, noun)), np.uint64, len(corpus))
    if not KINDS[noun].has_documents:
        return _Groups(texts, texts, noun)
    if (documents := documents_of(corpus)).max() == NO_DOCUMENT:
        if len(set(document_names_in(corpus))) >= MIN_DOCUMENT_FILES / 2:
            log.info(f"From {MIN_DOCUMENT_FILES} files on, each will count as a document, and the split then changes.")
        return _Groups(texts, texts, noun)
    hashes = np.where(documents == NO_DOCUMENT, texts, _hash_documents(corpus, documents, seed)[documents])
    # Sentences in no document do not count, or a small batch of them would change how the documents are assigned.
    if len(distinct := np.unique(hashes[documents != NO_DOCUMENT])) < MIN_DOCUMENTS:
        lengths = np.fromiter(map(len, _normalised_texts(corpus, noun)), np.int32, len(corpus))
        too_few = len(distinct) < MIN_SHORT_DOCUMENTS
        divided = [key for key in distinct if too_few or lengths[hashes == key].sum() > MAX_SHORT_DOCUMENT_LENGTH]
        by_sentence = np.isin(hashes, divided)
        if by_sentence.any() and len(distinct) > 1:
            log.info(
                f"With only {counted(len(distinct), 'document')}, {'each' if too_few else 'a long one'} is split by "
                f"sentence. As they grow to {MIN_DOCUMENTS} they come to stay whole, and the split then changes."
            )
        hashes[by_sentence] = texts[by_sentence]
    return _Groups(texts, hashes, "document" if (hashes != texts).any() else noun)


def _hash_documents(corpus: Dataset, documents: NDArray[np.int32], seed: int) -> Hashes:
    """Return each document's hash: of its name, or else the sum of its records' hashes, whatever their order."""
    sums, is_named = np.zeros(documents.max() + 1, np.uint64), np.zeros(documents.max() + 1, np.bool_)
    records = zip(documents, document_names_in(corpus), column(corpus, "line"), ids_in(corpus), strict=True)
    sentences = zip(records, _normalised_texts(corpus, "sentence"), strict=True)
    for (document, name, *_), rows in groupby(sentences, itemgetter(0)):
        if document == NO_DOCUMENT or is_named[document]:
            continue
        if name is None:
            whole = "".join(text for _, text in rows)  # as one text, since labels decide where a long record is cut
            sums[document] = (int(sums[document]) + _hash(seed, whole)) % 2**64
        else:
            sums[document], is_named[document] = _hash(seed, f"named {name}"), True
    return sums


def _normalised_texts(corpus: Dataset, noun: str) -> Iterator[str]:
    """Yield each row's text as it is hashed: case-folded, without spaces, and with a pair's texts sorted.

    Spaces are dropped because labels decide where raw text is cut into words.
    """
    for cells in zip(*(column(corpus, name) for name in KINDS[noun].text_columns), strict=True):
        yield "\n".join(sorted("".join("".join(cell).casefold().split()) for cell in cells))


def _hash(seed: int, text: str) -> int:
    """Hash a text to 64 bits, salted with the seed. Splits depend on these values, so they must never change."""
    digest = hashlib.blake2b(text.encode(), digest_size=8, salt=seed.to_bytes(4, "big")).digest()
    return int.from_bytes(digest, "big")


def _can_be_scored(corpus: Dataset, noun: str) -> bool:
    """Tell whether a corpus can be scored, which one of single texts in place of pairs cannot."""
    return set(KINDS[noun].text_columns) <= set(corpus.column_names)


def _split_around_test(test: RowMask, groups: _Groups, fraction: float) -> dict[str, RowMask]:
    """Return a row mask for each split, given the test rows. `fraction` of the rest goes to validation.

    Of a sentence that documents share, only the copies in test are kept, or else those in validation. Joining the
    documents instead would let one stock phrase fuse the whole corpus. Where documents are mostly boilerplate, as
    contracts are, training keeps its copies too, or it would have little left.
    """
    held_out, train_with_copies = {"test": test}, ~test
    train = groups.without_copies_of(test, train_with_copies)
    if fraction:
        held_out = {"validation": (validation := _choose_rows(groups, "validation", fraction, train)), "test": test}
        train = groups.without_copies_of(validation, train)
        train_with_copies &= groups.positions("validation") > groups.positions("validation")[validation].max(initial=-1)
    return {"train": train if 2 * train.sum() >= train_with_copies.sum() else train_with_copies, **held_out}


def _choose_rows(groups: _Groups, split: str, fraction: float, among: RowMask) -> RowMask:
    """Return the mask of the rows `among` that fall to `split`. If none does, borrow the nearest group."""
    positions = groups.positions(split)
    taken = among & (positions < fraction)
    if taken.any() or not among.any():
        return taken
    log.info(f"No {groups.unit} falls to {split}, which borrows the nearest one until the data has grown.")
    return among & (positions <= float(positions[among].min()))


def _warn_of_boilerplate(masks: Mapping[str, RowMask], groups: _Groups) -> bool:
    """Warn if training keeps copies of test sentences, and return whether it does."""
    test = masks["test"]
    if shared := int(test.sum() - groups.without_copies_of(masks["train"], test).sum()):
        log.warning(
            f"Most sentences recur across documents, so training keeps its copies, and has {shared:,} of "
            f"{counted(int(test.sum()), 'test sentence')}. The scores hold only for text with the same boilerplate."
        )
    return bool(shared)


def _select_splits(corpus: Dataset, masks: Mapping[str, RowMask]) -> dict[str, Dataset]:
    """Return a corpus for each split's mask of rows."""
    return {split: select_rows(corpus, rows) for split, rows in masks.items()}


def select_rows(corpus: Dataset, wanted: RowMask) -> Dataset:
    """Copy the wanted rows to a corpus of their own, with their row numbers in the column `source_row`.

    `Dataset.select` would make a Python object of every index.
    """
    corpus = corpus.select_columns([name for name in corpus.column_names if name != SOURCE_ROW])  # of an earlier split

    def wanted_batches() -> Iterator[pa.Table]:
        """Yield the chosen rows in batches, each row with its number in the whole corpus."""
        for number, batch in enumerate(corpus.with_format("arrow").iter(ROWS_AT_ONCE)):
            rows = number * ROWS_AT_ONCE + np.arange(len(batch))
            yield batch.append_column(SOURCE_ROW, pa.array(rows)).filter(wanted[rows])

    return Dataset.from_file(str(store_batches(wanted_batches())))


def write_split(corpus: Dataset, path: Path, label_map: str | None = None) -> None:
    """Write a held-out split as JSON Lines, with each record's origin, for `formats/held_out.py` to read back.

    The write is not atomic. `label_map`, with which the corpus was read, is recorded so that it is not applied twice.
    """
    applied = {"label_map": parse_label_map(label_map)} if label_map else {}
    rows = (row for batch in corpus.with_format("arrow").iter(ROWS_AT_ONCE) for row in batch.to_pylist())
    texts = texts_in(corpus) if "tokens" in corpus.column_names else repeat(None)
    numbered = enumerate(zip(rows, ids_in(corpus), strict=True))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for (number, (row, record_id)), text in zip(numbered, texts, strict=False):
            if text and text.words is None:
                deque(islice(numbered, len(text.row_starts) - 1), maxlen=0)  # its other sentences
                row |= {"text": text.text, "entities": [span_as_json(span, text.text) for span in text.entities]}
                row |= {"overlaps": True} if "spans" in row else {}
                left_out = ["tokens", "ner_tags", "spans"]
            else:
                left_out = [name for name in AS_WRITTEN if row.get(name) is None]
                if "spans" in row:
                    row["spans"] = [[span["start"], span["end"], span["type"]] for span in row["spans"]]
                    left_out.append("ner_tags")  # they hold only some of the spans
            row = {name: cell for name, cell in row.items() if name not in (*left_out, "char_spans", ID_IS_INTEGER)}
            # A split file is recognised by its first bytes, so these keys come first.
            origin = {"source_row": number, "file": None, "line": None}
            file.write(json_line(origin | row | {"id": record_id, VERSION_KEY: RECORD_VERSION} | applied) + "\n")
