"""The training, validation and test corpora of a run: as given, or held out from the training data."""

from collections.abc import Mapping
from pathlib import Path

import datasets
from datasets import Dataset

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import log
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.corpus import InMemory, column, locate, store
from ner_trainer.data.discovery import SPLIT_NAMES, find_files
from ner_trainer.data.findings import Findings
from ner_trainer.data.holdout import hold_out
from ner_trainer.data.reading import read_records
from ner_trainer.data.records import ReadOptions
from ner_trainer.errors import InputError, first_line
from ner_trainer.scratch import scratch_until_exit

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
