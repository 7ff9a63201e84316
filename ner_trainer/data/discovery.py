"""Find the data files in a folder or glob, and the splits that their names declare."""

# os.path answers "no" for a name that is too long or has an unknown ~user, where pathlib raises.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import glob
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from ner_trainer.config import PathLike
from ner_trainer.data.files import TextFile
from ner_trainer.data.formats import annotation_tools, format_of, webanno
from ner_trainer.data.formats.held_out import is_split_file
from ner_trainer.data.read import CorpusFiles, reads_as
from ner_trainer.data.records import EXCLUDED_FILES, SKIPPED_FILES, BadRow, Findings, Place, ReadOptions, printable
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError
from ner_trainer.manifest import entries_written_in
from ner_trainer.storage import MODEL_FILE, PARTIAL

if TYPE_CHECKING:
    from ner_trainer.data.corpus import InMemory

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "devel", "development", "eval", "testa"),
    "test": ("test", "testing", "testb"),
}
# As in NCBItrainset, but not latestset.
_SPLIT_SET = re.compile(r"(?<![a-z])(?i:(train|dev|devel|valid|val|test)(?:op)?set)")
_NOT_DATA = re.compile(
    r"""(?:readme|licen[cs]e|copying|notice|citation|changelog)(?:\.txt)?
    | (?:dataset_infos?|dataset_dict|state|label|label2id|id2label)\.json
    | thumbs\.db | ~\$.* | mltable | makefile | nohup\.out
    | .*\.(?:md|rst|pdf|html?|docx?|png|jpe?g|py|pyc|ipynb|sh|ya?ml|toml|ini|conf|cfg|cff|bib|log|lock|bak|zip)""",
    re.IGNORECASE | re.VERBOSE,
)
# Usually notes or lists, but license_plates.txt is data if it reads as such.
_LIKE_NOTES = re.compile(
    r"""(?:readme|licen[cs]e|copying|notice|citation|changelog|authors)(?:[-_.].*)?
    | (?:source|sources|labels|classes|tags|vocab|requirements)(?:\.txt)?""",
    re.IGNORECASE | re.VERBOSE,
)
_SURELY_DATA = re.compile(
    r"(?:.*\.(?:conll\w*|iob\w*|bio\w*|ann|jsonl|parquet|arrow|spacy|manifest)|\w+[-_].*\.(?:[ct]sv|json|xlsx))(?:\.gz)?",
    re.I,
)
_RUN_FILE = re.compile(
    rf"(?:run|metrics|complete)\.json|mlflow\.db|events\.out\..*|"
    rf".*(?:\.safetensors|\.onnx|\.onnx\.data|\.pt|\d\.scores|{re.escape(PARTIAL)})"
)
_RUN_FOLDER = re.compile(r"step-\d{8,}|wandb|mlruns|__pycache__")
_SPARK_FILE = re.compile(r"_(?:SUCCESS|(?:committed|started)_\w+|(?:common_)?metadata)")
_FOLD_FOLDER = re.compile(r"fold-\d+")
_README = re.compile(r"readme(?:[-_.].*)?|(?:licen[cs]e|copying|notice|changelog)(?:\.txt|\.md)?", re.IGNORECASE)
_CACHED = re.compile(r"(?:cache-\w+|[0-9a-f]{32})\.(?:arrow|sha256)")


class NoDataFiles(InputError):
    """A folder or a glob has nothing that could be read."""


def locate(
    source: "PathLike | InMemory", name: str, options: ReadOptions, findings: Findings, split: str | None = None
) -> "tuple[list[Path] | InMemory, str]":
    """Return the files or the data in memory to read for a source, and what messages call it."""
    if not isinstance(source, str | os.PathLike):
        return require_table(source, name), name
    return choose_split(source, find_files(source, options, findings), split), str(source)


def require_table(source: object, name: str) -> "InMemory":
    """Return `source` if it is a Dataset or a pandas DataFrame, and otherwise raise an InputError."""
    for module, kind in (("datasets", "Dataset"), ("pandas", "DataFrame")):
        if isinstance(source, getattr(sys.modules.get(module), kind, ())):  # whoever has one has imported its module
            return source
    if convert := next((method for method in ("toPandas", "to_pandas") if hasattr(source, method)), None):
        raise InputError(f"{name} is a {type(source).__name__}, but not one of pandas. Pass its .{convert}().")
    raise InputError(
        f"{name} is a {type(source).__name__}. Pass a path, a DataFrame, or one split as a datasets.Dataset."
    )


def choose_split(source: PathLike, by_split: dict[str | None, list[Path]], split: str | None = None) -> list[Path]:
    """Return the files of the only split, or of `split` among several. Splits are never joined."""
    if len(by_split) == 1:
        return next(iter(by_split.values()))
    if split and split in by_split:
        return by_split[split]
    listing = ", ".join(printable(files[0].name) for files in by_split.values())
    raise InputError(f"{source} holds files of different splits ({listing}), which must not be joined. Name one.")


def find_files(source: PathLike, options: ReadOptions, findings: Findings) -> dict[str | None, list[Path]]:
    """List the data files of a file, folder or glob, by the split that their names declare or else under None."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return {None: [path]}
    skipped: dict[Path, str] = {}
    files = []
    for file in _list_files(path, skipped):
        if reason := _why_an_output(file, path) or _why_not_data(file, options):
            skipped[file] = reason
        else:
            files.append(file)
    if not files:  # spaCy's training tuples are often kept in a .py file
        files = [
            file for file in skipped if file.suffix == ".py" and file.name[0] != "." and reads_as(str(file), options)
        ]
        skipped = {file: reason for file, reason in skipped.items() if file not in files}
    if not files:
        others = f", only {', '.join(printable(file.name) for file in list(skipped)[:5])}" if skipped else ""
        raise NoDataFiles(f"{path} holds no data files{others}. Check the path, or name the file itself.")
    files = _drop_annotated_texts(files, options, skipped)
    _refuse_inception_copies(files, options)
    _report_skipped(skipped, findings)
    root = path if os.path.isdir(path) else Path(os.path.commonpath([file.parent for file in files]))
    by_split: dict[str | None, list[Path]] = {split: [] for split in (*SPLIT_NAMES, None)}
    # One .ann file is one document, and "blood test.ann" is no split.
    names = [(file.parent if file.suffix.lower() == ".ann" else file).relative_to(root) for file in files]
    for file, split in zip(files, _splits_of_names(names), strict=True):
        by_split[split].append(file)
    if by_split["train"]:
        for file in by_split.pop(None):
            detail = "its name says neither train, dev nor test, as those beside it do"
            findings.add("warning", EXCLUDED_FILES, Place(printable(str(file))), detail)
    return {split: CorpusFiles(found, _root(path)) for split, found in by_split.items() if found}


def find_texts(source: PathLike, findings: Findings) -> list[Path]:
    """List the files of unlabelled text in a folder or glob, sorted by name."""
    path = Path(os.path.expanduser(source))
    skipped: dict[Path, str] = {}
    listed = _list_files(path, skipped)
    glob_suffix = "" if os.path.isdir(path) else path.suffix  # as in *.md
    skipped |= {file: reason for file in listed if (reason := _why_not_text(file, path, glob_suffix))}
    if not (files := [file for file in listed if file not in skipped]):
        others = f", only {', '.join(printable(file.name) for file in sorted(skipped)[:5])}" if skipped else ""
        raise NoDataFiles(f"{path} holds no texts{others}. Check the path, or name the files, as in 'notes/*.md'.")
    _report_skipped(skipped, findings)
    return files


def files_under(folder: Path) -> list[Path]:
    """List a folder's files, less hidden ones, environments, and whatever ner_trainer or a tracker wrote there."""
    return [file for file in _list_files(folder, {}) if not _why_an_output(file, folder)]


def split_of_name(path: Path) -> str | None:
    """Return the split that a file's name declares, or else that of its nearest folder that declares one."""
    for part in reversed(path.parts):
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()))
        if found := [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]:
            return found[0] if len(found) == 1 else None
    return None


def _splits_of_names(names: list[Path]) -> list[str | None]:
    """Return the split that each of a folder's files is named as.

    Names such as "trainset" count only if no file has a split as a whole word, and they give held-out data too.
    """
    by_word = list(map(split_of_name, names))
    by_set = [split_of_name(Path(_SPLIT_SET.sub(r" \1 ", str(name)))) for name in names]
    return by_set if not any(by_word) and set(by_set) - {None} > {"train"} else by_word


def _root(path: Path) -> Path:
    """Return the path itself if it is a folder, or else the folder in which the glob starts."""
    return path if os.path.isdir(path) else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _list_files(path: Path, skipped: dict[Path, str]) -> list[Path]:
    """List the files under a folder or glob, sorted. Add what is left out to `skipped`, with the reason."""
    if os.path.isdir(path):
        matches = [str(path)]
    elif os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    elif not (matches := glob.glob(str(path), recursive=True)):
        raise InputError(f"There is no file or folder {printable(str(path))}. Check the path.")
    root, written_in = _root(path), cache(entries_written_in)
    files: set[Path] = set()
    for match in map(Path, matches):
        # A pattern can reach into a folder that a walk would not enter.
        between = list(takewhile(lambda place: place not in (root, place.parent), (match, *match.parents)))
        if barred := [(place, why) for place in between if (why := _why_not_entered(place, written_in(place.parent)))]:
            skipped.update(barred[-1:])
        else:
            files.update(_walk(match, skipped))
    return sorted(files)


def _walk(path: Path, skipped: dict[Path, str]) -> Iterator[Path]:
    """Yield the files at or under a path. Add what is left out to `skipped`, with the reason."""
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path):
        try:
            children = list(path.iterdir())
        except OSError as error:
            raise InputError(
                f"{printable(str(path))} cannot be read: {error.strerror}. Check its permissions."
            ) from None
        written_here = entries_written_in(path)
        for child in children:
            if reason := "it is hidden" if child.name.startswith(".") else _why_not_entered(child, written_here):
                skipped[child] = reason
            else:
                yield from _walk(child, skipped)
    else:
        skipped[path] = "it is a broken link, a pipe or a device"


def _report_skipped(skipped: dict[Path, str], findings: Findings) -> None:
    for file, reason in sorted(skipped.items()):
        findings.add("repair", SKIPPED_FILES, Place(printable(str(file))), reason)


def _why_not_entered(path: Path, written_beside: set[str]) -> str | None:
    """Return the reason to skip a file or folder during a walk, or None. `written_beside` names our own output."""
    if path.name in written_beside:
        return "ner_trainer wrote it"
    if not os.path.isdir(path):
        return None
    if path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        return "it links to a folder that it lies in"
    if is_environment(path):
        return "it is a Python environment"
    is_logs = path.name == "logs" and _is_run(path.parent)
    return "a program wrote this folder" if is_logs or _is_fold(path) or _RUN_FOLDER.fullmatch(path.name) else None


def is_environment(folder: Path) -> bool:
    """Tell whether a folder is a virtual or a conda environment, whose packages have data files of their own."""
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _is_run(folder: Path) -> bool:
    """Tell whether a folder is the output of a training run."""
    return os.path.isfile(folder / "run.json")


def _is_fold(folder: Path) -> bool:
    """Tell whether a folder is the output of one fold of a cross-validation."""
    return bool(_FOLD_FOLDER.fullmatch(folder.name)) and _is_run(folder)


def _why_an_output(file: Path, given: Path) -> str | None:
    """Return the reason to skip a file as a program's output, or None.

    A run's held-out splits are not skipped where the `given` path is their own folder.
    """
    if _RUN_FILE.fullmatch(file.name) or MODEL_FILE.fullmatch(file.name):
        return "it belongs to a model or a run"
    if _SPARK_FILE.fullmatch(file.name):
        return "Spark wrote it beside the data"
    is_split = file.parent.name == "splits" and _is_run(file.parent.parent) and is_split_file(file)
    if is_split and given.name != "splits" != given.parent.name:
        return "a run held it out from its data"
    if file.name == "audit.jsonl" and any(map(_is_fold, file.parent.glob("fold-*"))):
        return "it belongs to a cross-validation"
    if _CACHED.fullmatch(file.name) or (file.name.startswith("tmp") and os.path.isfile(file.with_name("state.json"))):
        return "it is a cache of `datasets`"
    return None


def _why_not_text(file: Path, given: Path, glob_suffix: str) -> str | None:
    """Return the reason why a file holds no unlabelled text, or None if it may."""
    if reason := _why_an_output(file, given):
        return reason
    if file.suffix.lower() == ".ann":
        return "it holds brat's labels"
    with suppress(InputError):  # it is reported when the file is read
        if file.suffix.lower() == ".json" and annotation_tools.is_azure_language(
            Source(str(file), ReadOptions(), Findings())
        ):
            return "it holds Azure's labels"
    if _README.fullmatch(file.name) or (_NOT_DATA.fullmatch(file.name) and file.suffix != (glob_suffix or None)):
        return "its name is not that of data"
    with suppress(OSError, ValueError):  # standard output may be no file
        if os.path.samestat(file.stat(), os.fstat(sys.stdout.fileno())):  # reading it would never end
            return "the output goes to it"
    return "it is not text" if TextFile(file, None).is_binary else None


def _why_not_data(file: Path, options: ReadOptions) -> str | None:
    """Return the reason why a file holds no labelled data, or None if it may."""
    if file.name == "INITIAL_CAS.tsv":
        return "it is INCEpTION's copy from before any labelling"
    if _NOT_DATA.fullmatch(file.name):
        return "its name is not that of data"
    if _LIKE_NOTES.fullmatch(file.name) and not _SURELY_DATA.fullmatch(file.name) and not reads_as(str(file), options):
        return "it is named as notes are, and does not read as data"
    return None


def _refuse_inception_copies(files: list[Path], options: ReadOptions) -> None:
    """Raise an InputError if two files of an INCEpTION project label the same document.

    INCEpTION exports a project as annotation/DOCUMENT.txt/USER.tsv, and the agreed copy under curation/.
    """
    first: dict[tuple[Path, str], Path] = {}
    for file in files:
        folder = file.absolute().parent
        if folder.suffix and folder.parent.name in ("annotation", "curation") and file.suffix == ".tsv":
            other = first.setdefault((folder.parent.parent, folder.name), file)
            if other != file and webanno.is_webanno(Source(str(file), options, Findings())):
                project = printable(str(folder.parent.parent))
                raise InputError(
                    f"{printable(str(other))} and {printable(str(file))} label the same document. Pass the curated "
                    f"copies, {project}/curation, or one annotator's, '{project}/annotation/*/{printable(other.name)}'."
                )


def _drop_annotated_texts(files: list[Path], options: ReadOptions, skipped: dict[Path, str]) -> list[Path]:
    """Return the files without the .txt files around brat's or Azure's labels, which are not data themselves."""
    texts = {file for file in files if file.suffix.lower() == ".txt"}
    labelled: dict[Path, set[str]] = {}
    for file in set(files) - texts if texts else ():
        with suppress(InputError, BadRow):  # it is reported when the file is read
            source = Source(str(file), options, Findings())
            if files_beside := format_of(source).files_beside:
                labelled.setdefault(file.parent, set()).update(path.name for path in files_beside(source))
    listed_above = {text: [labelled[folder] for folder in text.parents if folder in labelled] for text in texts}
    for text, names in listed_above.items():
        if names and not any(text.name in listed for listed in names):
            skipped[text] = "the labels beside it do not name it"
    return [file for file in files if not listed_above.get(file)]
