"""From a file, folder or glob to the files that hold data, and the splits that their names declare."""


# os.path answers "no" for a name that is too long or has an unknown ~user, where pathlib raises.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import glob
import os
import re
from pathlib import Path

from ner_trainer.config import PathLike
from ner_trainer.data.findings import Findings, Place, printable
from ner_trainer.data.formats import reader_for
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "devel", "development", "eval", "testa"),
    "test": ("test", "testing", "testb"),
}
_NOT_DATA = re.compile(
    r"""(?:readme|licen[cs]e|copying|notice|citation|changelog|authors)(?:[-_.].*)?
    | (?:source|sources|labels|classes|tags|vocab|requirements)(?:\.txt)?
    | (?:dataset_infos?|dataset_dict|state|label|label2id|id2label)\.json
    | thumbs\.db | ~\$.* | mltable | makefile
    | .*\.(?:md|rst|pdf|html?|docx?|png|jpe?g|py|pyc|ipynb|sh|ya?ml|toml|ini|conf|cfg|log|lock|bak|zip)""",
    re.IGNORECASE | re.VERBOSE,
)


def find_files(source: PathLike, options: ReadOptions, findings: Findings) -> dict[str | None, list[Path]]:
    """By split where a folder or glob holds files named so, and else all under None."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return {None: [path]}
    files = _listed(path)
    labels = _standoff_files(files, options) if any(map(_is_text, files)) else set()
    folders = {file.parent for file in labels}
    files = [file for file in files if not _is_text(file) or folders.isdisjoint(file.parents)]
    root = path if os.path.isdir(path) else Path(os.path.commonpath([file.parent for file in files]))
    by_split: dict[str | None, list[Path]] = {split: [] for split in (*SPLIT_NAMES, None)}
    for file in files:
        # One .ann file is one document, and "blood test.ann" is no split.
        name = file.parent if file.suffix.lower() == ".ann" else file
        by_split[split_named(name.relative_to(root))].append(file)
    if by_split["train"]:
        for file in by_split.pop(None):
            detail = "its name says neither train, dev nor test, as those beside it do"
            findings.add("warning", "files left out", Place(printable(str(file))), detail)
    return {split: found for split, found in by_split.items() if found}


def one_corpus(source: PathLike, by_split: dict[str | None, list[Path]], split: str | None = None) -> list[Path]:
    """Splits are never joined: of several, only the one that is asked for is taken."""
    if len(by_split) == 1:
        return next(iter(by_split.values()))
    if split and split in by_split:
        return by_split[split]
    listing = ", ".join(printable(files[0].name) for files in by_split.values())
    raise InputError(f"{source} holds files of different splits ({listing}), which must not be joined. Name one.")


def split_named(path: Path) -> str | None:
    """The split that a file's name declares, or else its nearest folder's."""
    for part in reversed(path.parts):
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()))
        if found := [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]:
            return found[0] if len(found) == 1 else None
    return None


def _listed(path: Path) -> list[Path]:
    if os.path.isdir(path):
        matches = [str(path)]
    elif os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    elif not (matches := glob.glob(str(path), recursive=True)):
        raise InputError(f"There is no file or folder {printable(str(path))}. Check the path.")
    # glob passes over hidden files and folders, such as .git.
    inside = [found for match in matches for found in glob.glob(f"{glob.escape(match)}/**", recursive=True)]
    paths = sorted({Path(found) for found in (*matches, *inside)})
    files = [file for file in paths if file.is_file() and not _NOT_DATA.fullmatch(file.name)]
    if not files:
        raise InputError(f"{path} holds no data files. Check the path, or name the file itself.")
    return files


def _is_text(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def _standoff_files(files: list[Path], options: ReadOptions) -> set[Path]:
    """Those that label the .txt files beside them, which are then not data themselves."""

    def is_standoff(file: Path) -> bool:
        try:
            return getattr(reader_for(Source(str(file), options, Findings())), "STANDOFF", False)
        except InputError:  # it is reported when the file is read
            return False

    return {file for file in files if not _is_text(file) and is_standoff(file)}
