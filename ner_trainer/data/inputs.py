"""Which files a command reads. A job uploads only these, and a copy of their text is kept as private as they are."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ner_trainer.config import PathLike, TrainConfig, list_paths
from ner_trainer.console import log, silenced
from ner_trainer.data.discovery import choose_split, find_files, join_sources, paths_in
from ner_trainer.data.formats import format_of
from ner_trainer.data.records import BadRow, Findings, ReadOptions
from ner_trainer.data.source import Source
from ner_trainer.data.unlabelled import list_text_files
from ner_trainer.errors import InputError
from ner_trainer.storage import is_world_readable

SUFFIXES_WITH_FILES_BESIDE = (".ann", ".txt", ".json")


def find_training_splits(sources: Sequence[str], options: ReadOptions, findings: Findings) -> dict[str, list[Path]]:
    """List the files that --train_file names, by split. They are training data unless a folder names them as splits."""
    return join_sources([_splits_of_source(source, options, findings) for source in sources])


def _splits_of_source(source: str, options: ReadOptions, findings: Findings) -> dict[str, list[Path]]:
    """List the files of one --train_file, by split."""
    by_split = find_files(source, options, findings)
    if set(by_split) == {None}:
        return {"train": by_split[None]}
    if "train" not in by_split:
        held_out = next(files[0] for split, files in by_split.items() if split)
        raise InputError(
            f"{source} holds {held_out.name}, which is named as held-out data, and no file named train. "
            "Pass the training file itself as --train_file."
        )
    named = {split: files for split, files in by_split.items() if split}
    listing = (f"{split} is {files[0] if len(files) == 1 else f'{source} ({split})'}" for split, files in named.items())
    log.info(f"{source} holds splits: {', '.join(listing)}")
    return named


def files_of_split(config: TrainConfig, split: str) -> list[Path]:
    """List the files that a run reads for --train_file, --validation_file, --test_file or one --partial_file."""
    options = ReadOptions.of(config)
    if split != "train":
        source = getattr(config, f"{split}_file")
        return with_files_beside(choose_split(source, find_files(source, options, Findings()), split), options)
    # A training folder may bring the other splits, unless they have options of their own.
    overruled = [name for name in ("validation", "test") if getattr(config, f"{name}_file")]
    files: list[Path] = []
    for source in config.train_files:
        by_split = find_files(source, options, Findings())
        files += chain(*(found for name, found in by_split.items() if name not in overruled or "train" not in by_split))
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
    if not is_world_readable(Path(os.path.expanduser(path)) for path in list_paths(options.corrections)):  # noqa: PTH111
        return True
    for source in sources:
        if not (paths := paths_in(source)):
            return True
        files = [file for path in paths for files in find_files(path, options, Findings()).values() for file in files]
        if not is_world_readable(with_files_beside(files, options)):
            return True
    return False


def has_private_data(config: TrainConfig, in_memory: Iterable[object]) -> bool:
    """Tell whether a run's data is private. A data set from the hub may be, so it counts as such."""
    if config.dataset_name:
        return True
    if config.unlabelled_file and not is_world_readable(unlabelled_files(config.unlabelled_file)):
        return True
    if not is_world_readable(Path(os.path.expanduser(path)) for path in list_paths(config.terms)):  # noqa: PTH111
        return True
    labelled = (config.train_file, config.partial_file, config.validation_file, config.test_file)
    return is_private([*in_memory, *chain(*map(list_paths, labelled))], ReadOptions.of(config))
