"""The training, validation and test corpora of a run: as given, or held out from the training data."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset

from ner_trainer.config import TASKS, TrainConfig, list_paths, parse_label_map
from ner_trainer.console import counted, log
from ner_trainer.data.assignment import HELD_OUT, Assignment, Frozen, Rows, assign_folds, assign_sides
from ner_trainer.data.cache import ROWS_AT_ONCE, store_batches
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.corpus import (
    NO_DOCUMENT,
    Data,
    InMemory,
    column,
    column_or_nones,
    ids_in,
    open_marked,
    store,
    texts_in,
)
from ner_trainer.data.discovery import SPLIT_NAMES, locate
from ner_trainer.data.fingerprints import Fingerprints, RowMask, Side, Sides, hash_text, normalised_texts
from ner_trainer.data.inputs import find_training_splits
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import (
    AS_WRITTEN,
    ID_IS_INTEGER,
    NOT_LABELLED,
    RECORD_VERSION,
    REVIEWED,
    VERSION_KEY,
    Findings,
    ReadOptions,
)
from ner_trainer.data.spans import ANY_TYPE, span_as_json
from ner_trainer.data.tags import UNUSED_TYPES
from ner_trainer.errors import InputError, first_line
from ner_trainer.migrations import HashSplit, split_by_shuffle
from ner_trainer.storage import json_line, scratch_until_exit

SPLITS = tuple(SPLIT_NAMES)
MAX_SHARED_WITH_TRAINING = 0.25  # of the test sentences, without a warning of boilerplate
SOURCE_ROW = "source_row"  # a held-out split's column of row numbers in the whole corpus, which shows the gaps

Located = dict[str, tuple[list[Path] | InMemory, str]]  # by split: what to read, and what to call it


def load_splits(config: TrainConfig, given: Mapping[str, Data]) -> dict[str, Dataset]:
    """Read the splits of a new run, holding data out if need be. `given` has the data in memory, by split."""
    return complete_splits(config, read_splits(config, given))


def complete_splits(
    config: TrainConfig, corpora: dict[str, Dataset], earlier: Sequence[Fingerprints] = ()
) -> dict[str, Dataset]:
    """Add validation and test splits from the training data, if neither was given. `earlier` runs' sides are kept."""
    if needs_hold_out(config, corpora):
        return hold_out(corpora["train"], config, earlier)
    if earlier and "train" in corpora:
        corpora = _withhold(corpora, earlier, TASKS[config.task].record)
    if "test" in corpora and "validation" not in corpora:
        log.warning("There is no validation data, so the last model is kept. For the best one, pass --validation_file.")
    return corpora


def needs_hold_out(config: TrainConfig, corpora: Mapping[str, Dataset]) -> bool:
    """Tell whether validation and test data are to be held out from the training data."""
    return set(corpora) == {"train"} and config.holdout_fraction > 0


def read_splits(config: TrainConfig, given: Mapping[str, Data], *, begun: bool = False) -> dict[str, Dataset]:
    """Read the splits that were given, with the checks that `check` makes. Nothing is held out.

    A run that has `begun` cannot change its data, so labels that are no gold get it only a warning.
    """
    options, findings = replace(ReadOptions.of(config), as_released=begun), Findings()
    located = _locate_splits(config, given, options, findings)
    corpus_check, stored = CorpusCheck(findings, options), {}
    for split in filter(located.__contains__, SPLITS):
        stored[split] = store(corpus_check.read(*located[split], split))
    for path in list_paths(config.partial_file) if config.corrections else ():
        with suppress(InputError):  # the task reads it again. Here it only shows which corrections have a place
            data, name = locate(path, path, options.partial, Findings())
            deque(read_records(data, name, options.partial, Findings(), corpus_check.corrections), maxlen=0)
    corpus_check.finish("warning" if begun else "fault")
    if config.partial_file or config.terms or config.keep_types:  # --label_map may be meant for those
        findings.forget(UNUSED_TYPES)
    findings.raise_or_log(options.on_bad_rows)
    return {split: open_marked(stored[split], corpus_check.coverage, number) for number, split in enumerate(stored)}


def _locate_splits(config: TrainConfig, given: Mapping[str, Data], options: ReadOptions, findings: Findings) -> Located:
    """Find the data of each split. One that is given on its own replaces that of a hub data set or a folder."""
    for split in given:
        if getattr(config, f"{split}_file") or (split == "train" and config.dataset_name):
            raise InputError(f"The {split} data is given twice: as {split}_dataset and in the config. Drop one.")
    located: Located = {}
    if config.dataset_name:
        located = {split: (dataset, f"the {split} set") for split, dataset in _load_hub_splits(config).items()}
    elif config.train_file:
        located = _locate_folder_splits(config.train_files, options, findings)
    for split in SPLITS:
        path = None if split == "train" else getattr(config, f"{split}_file")
        if path or split in given:
            located[split] = locate(path or given[split], f"the {split} set", options, findings, split)
    if "train" not in located and not config.has_further_text:
        raise InputError("There is nothing to train on. Pass --train_file FILE or --dataset_name NAME.")
    return located


def _locate_folder_splits(sources: list[str], options: ReadOptions, findings: Findings) -> Located:
    """Find the splits in --train_file, which is all training data unless its files are named as splits."""
    by_split, name = find_training_splits(sources, options, findings), ", ".join(sources)
    if len(by_split) == 1:
        return {"train": (by_split["train"], name)}
    return {
        split: (files, str(files[0]) if len(files) == 1 else f"{name} ({split})") for split, files in by_split.items()
    }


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


def hold_out(corpus: Dataset, config: TrainConfig, earlier: Sequence[Fingerprints] = ()) -> dict[str, Dataset]:
    """Split a corpus into train, validation and test, or return it all as train if nothing can be held out.

    Text that an `earlier` run held out or trained on keeps its side.
    """
    noun, fraction = TASKS[config.task].record, config.holdout_fraction
    if not _can_be_scored(corpus, noun):
        log.info("Single texts cannot be scored, so none is held out. For scores, pass pairs as --validation_file.")
        return {"train": corpus}
    rows, frozen = Rows.of(corpus, config.split_seed), Frozen.of(corpus, earlier)
    is_new, was_held_out = frozen.sides == Side.UNASSIGNED, bool(np.isin(frozen.sides, HELD_OUT).any())
    if earlier:
        log.info(f"Of {counted(len(corpus), noun)}, {int((~is_new).sum()):,} keep the side that they had in that run.")
    if was_held_out and not all(len(run.trained) for run in earlier):
        log.info("What that run trained on is unknown, so no more is held out than it held out.")
        fraction = 0
    elif not was_held_out and len(np.unique(rows.texts[is_new & rows.is_gold])) * fraction <= 0.5:
        _warn_of_nothing_to_hold_out(rows, is_new, noun)
        return {"train": corpus}
    assignment = assign_sides(rows, fraction, frozen)
    masks = {split: mask for split, mask in _masks_of(assignment.sides).items() if mask.any()}
    _require_training_rows(masks.get("train"), bool(earlier))
    sizes = {split: int(mask.sum()) for split, mask in masks.items()}
    left_out = len(corpus) - sum(sizes.values())
    log.info(
        f"No validation or test data was given, so the training data is split by {_unit_of(assignment, rows, noun)} "
        f"with --split_seed {config.split_seed}: {', '.join(f'{size:,} {split}' for split, size in sizes.items())}"
        + (f", and {counted(left_out, noun)} left out as copies or as no gold labels" if left_out else "")
        + ". To train on all of it, pass --holdout_fraction 0."
    )
    if unfit := int((~rows.is_gold).sum()):
        log.info(f"Never held out, for having a model's labels, two different ones or none: {counted(unfit, noun)}.")
    _warn_of_boilerplate(assignment.sides, rows)
    return select_splits(corpus, masks)


def _withhold(corpora: dict[str, Dataset], earlier: Sequence[Fingerprints], noun: str) -> dict[str, Dataset]:
    """Take what earlier runs held out from the training data, and hold out nothing new. Given splits stay."""
    corpus = corpora["train"]
    if not _can_be_scored(corpus, noun):
        return corpora
    masks = _masks_of(assign_sides(Rows.of(corpus, 0), 0, Frozen.of(corpus, earlier)).sides)
    if masks["train"].all():
        return corpora
    _require_training_rows(masks["train"], is_frozen=True)
    log.info(f"That run held out {counted(int((~masks['train']).sum()), noun)} of the training data, and so does this.")
    wanted = {split: mask for split, mask in masks.items() if mask.any() and (split == "train" or split not in corpora)}
    splits = corpora | select_splits(corpus, wanted)
    return {split: splits[split] for split in SPLITS if split in splits}


def _require_training_rows(training: RowMask | None, is_frozen: bool) -> None:
    """Refuse a split that leaves nothing to train on."""
    if training is None or not training.any():
        cause, fix = "The split", "a lower --holdout_fraction"
        if is_frozen:
            cause, fix = "Keeping the earlier run's split", "--split_from none, or more data"
        raise InputError(f"{cause} leaves nothing to train on. Pass {fix}.")


def _warn_of_nothing_to_hold_out(rows: Rows, is_new: RowMask, noun: str) -> None:
    """Say why the model gets no scores, and how it can."""
    total, outcome = counted(len(is_new), noun), "so nothing is held out, and the model gets no scores"
    if trained_on := int((~is_new).sum()):
        log.warning(f"That run trained on {trained_on:,} of these {total}, {outcome}. Add new data, or a --test_file.")
    elif unfit := int((~rows.is_gold).sum()):
        log.warning(
            f"{unfit:,} of these {total} have a model's uncorrected labels, two different ones or none, {outcome}. "
            "Add data that a person has labelled."
        )
    else:
        log.warning(f"{total} are too few to hold any out, so the model gets no scores.")


def split_into_folds(
    corpus: Dataset, config: TrainConfig, folds: int
) -> tuple[list[RowMask], list[dict[str, RowMask]]]:
    """Return the rows of each cross-validation fold, and the rows of its splits. Refuse folds that cannot be made.

    The fold's rows with gold labels are "test". The other folds are "train" and, by `holdout_fraction`, "validation".
    """
    noun = TASKS[config.task].record
    if not _can_be_scored(corpus, noun):
        raise InputError("Single texts cannot be scored, so they cannot be cross-validated. Pass pairs.")
    if not (rows := Rows.of(corpus, config.split_seed)).is_gold.any():
        raise InputError(
            "All these labels are unknown, a model's or contradict each other, so no fold can be scored. Fix them."
        )
    fold_of, assignments = assign_folds(rows, folds, config.holdout_fraction)
    wanted = [split for split in SPLITS if split != "validation" or config.holdout_fraction]
    masks = [{split: _masks_of(fold.sides)[split] for split in wanted} for fold in assignments]
    for number, of_fold in enumerate(masks, 1):
        if empty := [split for split, mask in of_fold.items() if not mask.any()]:
            distinct = counted(len(np.unique(rows.texts[rows.is_gold])), f"distinct {noun}")
            raise InputError(
                f"{distinct} leave fold {number} of {folds} with no {empty[-1]} data. "
                "Pass fewer --folds or another --split_seed, or label more."
            )
    unit = _unit_of(assignments[0], rows, noun)
    log.info(f"The {folds} folds are split by {unit}, with --split_seed {config.split_seed}.")
    any(_warn_of_boilerplate(fold.sides, rows) for fold in assignments)  # stops at the first warning
    return [fold_of == fold for fold in range(folds)], masks


def splits_as_released(config: TrainConfig, corpora: dict[str, Dataset]) -> Iterator[dict[str, Dataset]]:
    """Yield the splits that each earlier release would have made of this data. None kept another run's split."""
    if needs_hold_out(config, corpora):
        yield from hold_out_as_released(corpora["train"], config)
    else:
        yield corpora


def hold_out_as_released(corpus: Dataset, config: TrainConfig) -> Iterator[dict[str, Dataset]]:
    """Yield a corpus as each earlier release would have split it, so that their runs can resume."""
    if _can_be_scored(corpus, TASKS[config.task].record):
        yield select_splits(corpus, _released_rule(corpus, config).hold_out(config.holdout_fraction))
        if config.split_seed == TrainConfig.split_seed:  # the first release had no such option
            yield select_splits(corpus, split_by_shuffle(partial(column, corpus), config))


def split_into_folds_as_released(corpus: Dataset, config: TrainConfig, folds: int) -> list[dict[str, RowMask]]:
    """Return the rows of each fold's splits as release 8d6dfc4 chose them, so that its cross-validations can resume."""
    return _released_rule(corpus, config).folds(folds, config.holdout_fraction)


def _released_rule(corpus: Dataset, config: TrainConfig) -> HashSplit:
    hash_of = partial(hash_text, seed=config.split_seed)
    return HashSplit(partial(column_or_nones, corpus), partial(normalised_texts, corpus), hash_of)


def _can_be_scored(corpus: Dataset, noun: str) -> bool:
    """Tell whether a corpus can be scored, which one of single texts in place of pairs cannot."""
    return set(KINDS[noun].text_columns) <= set(corpus.column_names)


def _masks_of(sides: Sides) -> dict[str, RowMask]:
    return {split: sides == Side[split.upper()] for split in SPLITS}


def _unit_of(assignment: Assignment, rows: Rows, noun: str) -> str:
    """Say what was assigned as a whole: documents, single records, or documents but for the largest."""
    if not assignment.is_whole.any():
        return noun
    has_divided = (~assignment.is_whole & (rows.documents != NO_DOCUMENT)).any()
    return f"document (by {noun} where one is too large to hold out whole)" if has_divided else "document"


def _warn_of_boilerplate(sides: Sides, rows: Rows) -> bool:
    """Warn if training keeps copies of many test sentences, and return whether it does."""
    test = sides == Side.TEST
    shared = int((test & rows.has_text_of(sides == Side.TRAIN)).sum())
    if are_many := bool(shared > MAX_SHARED_WITH_TRAINING * test.sum()):
        log.warning(
            f"Many sentences recur across documents, so training keeps its copies, and has {shared:,} of "
            f"{counted(int(test.sum()), 'test sentence')}. The scores hold only for text with the same boilerplate."
        )
    return are_many


def select_splits(corpus: Dataset, masks: Mapping[str, RowMask] | None) -> dict[str, Dataset]:
    """Return a corpus for each split's mask of rows. Without masks, all of it is for training."""
    return {split: select_rows(corpus, rows) for split, rows in masks.items()} if masks else {"train": corpus}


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
    """Write a held-out split as JSON Lines, with each record's origin, for `read_split_file` to read back.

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
                row["unlabelled"] = [[start, end] for start, end, name in text.unknown if name == ANY_TYPE]
                left_out = ["tokens", "ner_tags", "spans"]
            else:
                left_out = [name for name in AS_WRITTEN if row.get(name) is None]
                if "spans" in row:
                    row["spans"] = [[span["start"], span["end"], span["type"]] for span in row["spans"]]
                    left_out.append("ner_tags")  # they hold only some of the spans
            left_out += [name for name in NOT_LABELLED if not row.get(name)]
            row = {
                name: cell
                for name, cell in row.items()
                if name not in (*left_out, "char_spans", ID_IS_INTEGER, REVIEWED)
            }
            # A split file is recognised by its first bytes, so these keys come first.
            origin = {"source_row": number, "file": None, "line": None}
            file.write(json_line(origin | row | {"id": record_id, VERSION_KEY: RECORD_VERSION} | applied) + "\n")
