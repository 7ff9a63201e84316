"""Which files a command reads. A job uploads only these, and a copy of their text is kept as private as they are."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import silenced
from ner_trainer.data.discovery import SPLIT_NAMES, choose_split, find_files
from ner_trainer.data.formats import format_of
from ner_trainer.data.records import BadRow, Findings, ReadOptions
from ner_trainer.data.source import Source
from ner_trainer.data.unlabelled import list_text_files
from ner_trainer.errors import InputError
from ner_trainer.storage import is_world_readable

SUFFIXES_WITH_FILES_BESIDE = (".ann", ".txt", ".json")


def files_of_split(config: TrainConfig, split: str) -> list[Path]:
    """List the files that a run reads for --train_file, --validation_file or --test_file."""
    source, options = getattr(config, f"{split}_file"), ReadOptions.of(config)
    by_split = find_files(source, options, Findings())
    if split != "train":
        return with_files_beside(choose_split(source, by_split, split), options)
    # The training folder may bring the other splits, unless they have options of their own.
    overruled = [name for name in ("validation", "test") if "train" in by_split and getattr(config, f"{name}_file")]
    files = [file for name, files in by_split.items() if name not in overruled for file in files]
    return with_files_beside(files, options)


def unlabelled_files(source: PathLike) -> list[Path]:
    """List the files of raw text that a file, a folder or a glob stands for."""
    with silenced():  # the skipped ones are reported when the files are read
        return list_text_files(source) or [Path(source).expanduser()]


def with_files_beside(files: list[Path], options: ReadOptions) -> list[Path]:
    """Add the files that are read along with these, such as the texts that brat's or Azure's labels refer to."""
    found = dict.fromkeys(files)
    for file in files:
        if options.format or file.suffix.lower() in SUFFIXES_WITH_FILES_BESIDE:
            with suppress(InputError, BadRow):  # it is reported when the file is read
                source = Source(str(file), options, Findings())
                if files_beside := format_of(source).files_beside:
                    found |= dict.fromkeys(filter(Path.is_file, files_beside(source)))
    return list(found)


def is_private(sources: Iterable[object], options: ReadOptions) -> bool:
    """Tell whether labelled data is private: it is in memory, or not every user can read all its files."""
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            return True
        files = [file for files in find_files(source, options, Findings()).values() for file in files]
        if not is_world_readable(with_files_beside(files, options)):
            return True
    return False


def has_private_data(config: TrainConfig, in_memory: Iterable[object]) -> bool:
    """Tell whether a run's data is private. A data set from the hub may be, so it counts as such."""
    if config.dataset_name:
        return True
    if config.unlabelled_file and not is_world_readable(unlabelled_files(config.unlabelled_file)):
        return True
    paths = [path for split in SPLIT_NAMES if (path := getattr(config, f"{split}_file"))]
    return is_private([*in_memory, *paths], ReadOptions.of(config))
