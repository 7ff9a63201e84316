"""Find the data files in a folder or glob, and the splits that their names declare."""

# os.path answers "no" for a name that is too long or has an unknown ~user, where pathlib raises.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import glob
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from itertools import chain, islice, product, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ner_trainer.config import PathLike, list_paths
from ner_trainer.data.documents import is_document
from ner_trainer.data.files import TextFile
from ner_trainer.data.formats import annotation_tools, doccano, format_of
from ner_trainer.data.formats.objects import is_split_file
from ner_trainer.data.read import KINDS, CorpusFiles, read_records, reads_as
from ner_trainer.data.records import EXCLUDED_FILES, SKIPPED_FILES, BadRow, Findings, Place, ReadOptions, printable
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError
from ner_trainer.manifest import RUN_RECORD, entries_written_in
from ner_trainer.storage import MODEL_FILE, PARTIAL

if TYPE_CHECKING:
    from ner_trainer.data.corpus import Data, InMemory

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "devel", "develop", "development", "eval", "testa"),
    "test": ("test", "testing", "testb"),
}
_SPLIT_OF_WORD = {word: split for split, words in SPLIT_NAMES.items() for word in words}
_ANY_SPLIT = "|".join(_SPLIT_OF_WORD)
_RUN_TOGETHER = re.compile(rf"(?<![a-z])(?i:({_ANY_SPLIT})(?=set|data))")  # as in NCBItrainset, but not latestset
# The words of a name that can mean nothing but a split, as train_01 and "My test set" can.
_ONLY_A_SPLIT = re.compile(rf"(?:{_ANY_SPLIT})(?: of)?|(?:.* )?(?:{_ANY_SPLIT}) (?:set|data|dataset|split)")
# Digits or spaces after a dot are no suffix, as in corpus.001 and "Novak v. Acme".
_DATA_SUFFIX = re.compile(
    rf"""(?:txt|text|[ct]sv3?|tab|xlsx|(?:nd)?jsonl?|parquet|arrow|spacy|ann|manifest|pubtator
    | conll[a-z\d]*|iob[a-z\d]*|bio[a-z]*|bmes|bilou|ner|{_ANY_SPLIT}|[\d_-]*|.*[ ].*)""",
    re.IGNORECASE | re.VERBOSE,
)
# These names have a data suffix or none. The first are never data, and the second seldom.
_NOTES = re.compile(
    r"""(?:readme(?:[-_.]\w\w)?|licen[cs]e|copying|notice|citation|changelog)(?:\.txt|\.md)? | makefile | mltable
    | (?:dataset_infos?|dataset_dict|state|label|label2id|id2label)\.json""",
    re.IGNORECASE | re.VERBOSE,
)
_LISTS = re.compile(
    r"(?:(?:readme|licen[cs]e)[-_][^.]*|authors|sources?|labels|classes|tags|vocab|requirements)(?:\.txt)?",
    re.IGNORECASE,
)
_OTHER_DOCUMENTS = re.compile(r"\.(?:doc|rtf|od[tp]|pages|pptx?|msg|mbox|pst|mht(?:ml)?|tiff?)", re.IGNORECASE)
_FILE_MANAGERS = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|~\$.*\.(?:doc|xls)[xm]", re.IGNORECASE)
_OUTPUT_SUFFIXES = (".safetensors", ".onnx", ".onnx.data", ".pt", ".scores", "mlflow.db", PARTIAL)
_CACHED = re.compile(r"(?:cache-\w+|[0-9a-f]{32})\.(?:arrow|sha256)")
_PROGRAM_FOLDER = re.compile(r"step-\d{8,}|wandb|mlruns|__pycache__")
_OTHER_SUFFIX = "its suffix is not one of data"


class NoDataFiles(InputError):
    """A folder or a glob has nothing that could be read."""


def locate(
    source: "Data", name: str, options: ReadOptions, findings: Findings, split: str | None = None
) -> "tuple[list[Path] | InMemory, str]":
    """Return the files or the data in memory to read for a source, and what messages call it."""
    if not (paths := paths_in(source)):
        return require_table(source, name), name
    found = [{"train": choose_split(path, find_files(path, options, findings), split)} for path in paths]
    return join_sources(found)["train"], ", ".join(paths)


def paths_in(source: object) -> list[str]:
    """List the paths that a source is, which are one or a list of them. Data in memory has none."""
    given: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    return list(map(os.fspath, given)) if all(isinstance(path, str | os.PathLike) for path in given) else []


def join_sources(found: list[dict[str, list[Path]]]) -> dict[str, list[Path]]:
    """Join the files of several sources, split by split. A file that an earlier source has is not listed again."""
    if len(found) == 1:
        return found[0]
    names: dict[str, dict[Path, str]] = {split: {} for split in SPLIT_NAMES}
    first_split: dict[Path, str] = {}
    for number, by_split in enumerate(found, start=1):
        for split, files in by_split.items():
            taken = set(names[split].values())
            for file in files:
                if (identity := _identity_of(file)) not in first_split:
                    name = files.names[file] if isinstance(files, CorpusFiles) else file.name
                    while name in taken:
                        name = f"{number}/{name}"
                    first_split[identity], names[split][file] = split, name
                elif first_split[identity] != split:
                    raise InputError(
                        f"--train_file reaches {file} as both {first_split[identity]} and {split} data. Name each "
                        "split's files under --train_file, --validation_file and --test_file."
                    )
    return {split: CorpusFiles(its_names) for split, its_names in names.items() if its_names}


def _identity_of(file: Path) -> Path:
    """Return one path for all the ways to name a file. brat's text stands for its labels."""
    labels = file.with_suffix(".ann")
    return (labels if file.suffix == ".txt" and labels.is_file() else file).resolve()


def require_table(source: object, name: str) -> "InMemory":
    """Return a Dataset or a pandas DataFrame as it is, and a list of dicts as a DataFrame. Refuse anything else."""
    if isinstance(source, list | tuple):
        if not (source and all(isinstance(record, Mapping) for record in source)):
            cause = "a list, but not all of paths or all of dicts" if source else "an empty list"
            raise InputError(f"{name} is {cause}. Pass a list of paths, or one with a dict for each record.")
        from pandas import DataFrame  # an exported model runs without it

        return DataFrame(list(map(dict, source)), dtype=object)
    for module, kind in (("datasets", "Dataset"), ("pandas", "DataFrame")):
        if isinstance(source, getattr(sys.modules.get(module), kind, ())):  # whoever has one has imported its module
            return source
    if convert := next((method for method in ("toPandas", "to_pandas") if hasattr(source, method)), None):
        raise InputError(f"{name} is a {type(source).__name__}, but not one of pandas. Pass its .{convert}().")
    raise InputError(
        f"{name} is a {type(source).__name__}. Pass a path, a DataFrame, one split as a datasets.Dataset, or a list "
        "of paths or of dicts."
    )


def choose_split(source: PathLike, by_split: dict[str | None, list[Path]], split: str | None = None) -> list[Path]:
    """Return the files of the only split, or of `split` among several. Splits are never joined."""
    if len(by_split) == 1:
        return next(iter(by_split.values()))
    if split and split in by_split:
        return by_split[split]
    listing = ", ".join(printable(files[0].name) for files in by_split.values())
    raise InputError(f"{source} holds files of different splits ({listing}), which must not be joined. Name one.")


def find_files(
    source: PathLike, options: ReadOptions, findings: Findings, taken: Set[Path] = frozenset()
) -> dict[str | None, list[Path]]:
    """List the data files of a file, folder or glob, by the split that their names declare or else under None.

    Files that the caller has `taken` are neither listed nor reported.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return {None: [path]}
    skipped: dict[Path, str] = {}
    listed = [file for file in _list_files(path, skipped) if file not in taken]
    skipped |= {file: reason for file in listed if (reason := _why_not_data(file, path, options))}
    others, is_alone = [file for file in listed if skipped.get(file) == _OTHER_SUFFIX], set(listed) <= set(skipped)
    for file in others:  # such as WNUT's emerging.test.annotated, or spaCy's tuples in a .py file
        is_backup = file.name.endswith((".bak", "~")) or file.with_suffix("").exists()
        if (is_alone or split_of_name(Path(file.name))) and not is_backup and reads_as(str(file), options):
            del skipped[file]
    files = _drop_annotated_texts(_require_files(path, "data files", listed, skipped), options, skipped)
    _report_skipped(skipped, findings)
    root = path if os.path.isdir(path) else Path(os.path.commonpath([file.parent for file in files]))
    by_split: dict[str | None, list[Path]] = {split: [] for split in (*SPLIT_NAMES, None)}
    # One .ann file is one document, and "blood test.ann" is no split.
    names = [(file.parent if file.suffix.lower() == ".ann" else file).relative_to(root) for file in files]
    for file, split in zip(files, _splits_of_names(names, path), strict=True):
        by_split[split].append(file)
    for found in by_split.values():
        _refuse_copies(found, root, options)
        if not options.as_released:
            _refuse_doccano_members(found)
    if by_split["train"]:
        for file in by_split.pop(None):
            detail = "its name says neither train, dev nor test, as those beside it do"
            findings.add("warning", EXCLUDED_FILES, Place(printable(str(file))), detail)
    start = _root(path)
    return {
        split: CorpusFiles({file: file.relative_to(start).as_posix() for file in found})
        for split, found in by_split.items()
        if found
    }


def find_texts(source: PathLike, findings: Findings, *, documents: bool = True) -> list[Path]:
    """List the files of unlabelled text in a folder or glob, sorted by name.

    With `documents`, those are listed too. So are kinds that cannot be read, which the reader then refuses by name.
    """
    path = Path(os.path.expanduser(source))
    skipped: dict[Path, str] = {}
    listed = _list_files(path, skipped)
    skipped |= {file: reason for file in listed if (reason := _why_not_text(file, path, documents))}
    files = _require_files(path, "texts", listed, skipped)
    _report_skipped(skipped, findings)
    return files


def find_every_file(source: PathLike) -> tuple[dict[Path, Path], dict[Path, str]]:
    """List all the files of a file, folder or glob, each with its path below where the search starts.

    Also return the files and folders that the search skips, each with the reason. A file manager's own files and
    Office's lock files are left out of both.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return {path: Path(path.name)}, {}
    skipped: dict[Path, str] = {}
    root, files = _root(path), _list_files(path, skipped)
    return (
        {file: file.relative_to(root) for file in files if not _FILE_MANAGERS.fullmatch(file.name)},
        {file: why for file, why in sorted(skipped.items()) if not _FILE_MANAGERS.fullmatch(file.name)},
    )


def is_unread_document(file: Path) -> bool:
    """Tell whether a file is named as a document that no reader takes: of another kind, or gzipped."""
    return bool(_OTHER_DOCUMENTS.fullmatch(_unzipped(file).suffix)) or (
        is_document(_unzipped(file)) and not is_document(file)
    )


def files_under(folder: Path) -> list[Path]:
    """List a folder's files, less hidden ones, environments, and whatever ner_trainer or a tracker wrote there."""
    return [file for file in _list_files(folder, {}) if not _why_an_output(file, folder)]


def split_of_name(path: Path) -> str | None:
    """Return the split that a file's name declares, or else that of its nearest folder that declares one."""
    for part in reversed(path.parts):
        if found := {_SPLIT_OF_WORD[word] for word in _words_of(part) if word in _SPLIT_OF_WORD}:
            return found.pop() if len(found) == 1 else None
    return None


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", _RUN_TOGETHER.sub(r" \1 ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower())


def _splits_of_names(names: list[Path], given: Path) -> list[str | None]:
    """Return the split that each of a folder's files is named as.

    A document's title may have a split's word in it, as "Deutsche Train Co" has. So where some file is named as no
    split, a name with spaces counts only if it is sure, and no file is left out for a training file that is not sure.
    """
    parts = {part for name in names for part in name.parts}
    paired = _paired_names(parts)
    sure = {*paired, *(part for part in parts if _ONLY_A_SPLIT.fullmatch(" ".join(_words_of(Path(part).stem))))}
    splits = [
        next((paired[part] for part in reversed(name.parts) if part in paired), None)
        or split_of_name(Path(*(part for part in name.parts if part in sure or " " not in part)))
        for name in names
    ]
    if all(with_titles := [split or split_of_name(name) for split, name in zip(splits, names, strict=True)]):
        return with_titles
    training = [name for name, split in zip(names, splits, strict=True) if split == "train"]
    if training and not any(sure.intersection(name.parts) for name in training):
        raise InputError(
            f"In {given}, {printable(str(training[0]))} may be the training split, or one document like "
            f"{printable(str(names[splits.index(None)]))}. Pass each split on its own, as in --train_file and "
            "--test_file, or take words such as train and test out of the documents' names."
        )
    return splits


def _paired_names(names: set[str]) -> dict[str, str]:
    """Return the split of each name that differs from another in its split alone, as mytrain and mytest do."""
    by_pattern: dict[str, dict[str, str]] = {}
    for name, (word, split) in product(sorted(names), _SPLIT_OF_WORD.items()):
        if word in name.lower():
            by_pattern.setdefault(name.lower().replace(word, "/"), {})[name] = split
    return {name: split for like in by_pattern.values() if len(set(like.values())) > 1 for name, split in like.items()}


def _require_files(path: Path, what: str, listed: list[Path], skipped: dict[Path, str]) -> list[Path]:
    """Return the listed files that are not skipped, and refuse if there are none."""
    if files := [file for file in listed if file not in skipped]:
        return files
    others = f", only {', '.join(printable(file.name) for file in sorted(skipped)[:5])}" if skipped else ""
    raise NoDataFiles(f"{path} holds no {what}{others}. Check the path, or name the files, as in 'notes/*.md'.")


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
    is_of_a_run = re.fullmatch(r"logs|fold-\d+", path.name) and (_is_run(path.parent) or _is_run(path))
    return "a program wrote this folder" if is_of_a_run or _PROGRAM_FOLDER.fullmatch(path.name) else None


def is_environment(folder: Path) -> bool:
    """Tell whether a folder is a virtual or a conda environment, whose packages have data files of their own."""
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _is_run(folder: Path) -> bool:
    """Tell whether a folder is the output of a training run or of a cross-validation."""
    return os.path.isfile(folder / RUN_RECORD)


def _why_an_output(file: Path, given: Path) -> str | None:
    """Return the reason to skip a file as a program's output, or None.

    A run's held-out splits are not skipped where the `given` path is their own folder.
    """
    is_result = file.name in (RUN_RECORD, "metrics.json") or (
        file.name == "audit.jsonl" and _is_run(file.parent / "fold-1")
    )
    if is_result or MODEL_FILE.fullmatch(file.name) or file.name.endswith(_OUTPUT_SUFFIXES):
        return "it belongs to a model or a run"
    if file.name.startswith("events.out.") or (file.name.startswith("_") and not file.suffix):
        return "Spark or TensorBoard wrote it"
    is_split = file.parent.name == "splits" and _is_run(file.parent.parent) and is_split_file(file)
    if is_split and given.name != "splits" != given.parent.name:
        return "a run held it out from its data"
    if _CACHED.fullmatch(file.name) or (file.name.startswith("tmp") and os.path.isfile(file.with_name("state.json"))):
        return "it is a cache of `datasets`"
    return None


def _why_not_input(file: Path, given: Path) -> str | None:
    """Return the reason to skip a file, whether labels or texts are wanted, or None. A glob may ask for any suffix."""
    if reason := _why_an_output(file, given):
        return reason
    if _NOTES.fullmatch(file.name) or file.name.startswith("~$"):  # Excel's lock file
        return "its name is not that of data"
    is_asked_for = file.suffix == given.suffix and not os.path.isdir(given)
    return None if is_asked_for or _DATA_SUFFIX.fullmatch(_unzipped(file).suffix[1:]) else _OTHER_SUFFIX


def _unzipped(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def _why_not_text(file: Path, given: Path, documents: bool) -> str | None:
    """Return the reason why a file holds no unlabelled text, or None if it may."""
    reason = _why_not_input(file, given)
    if documents and reason in (None, _OTHER_SUFFIX) and (is_document(file) or is_unread_document(file)):
        return "it is a run's report" if file.name == "report.html" and _is_run(file.parent) else None
    if reason:
        return reason
    if file.suffix.lower() == ".ann":
        return "it holds brat's labels"
    with suppress(InputError):  # it is reported when the file is read
        if file.suffix.lower() == ".json" and annotation_tools.is_azure_language(
            Source(str(file), ReadOptions(), Findings())
        ):
            return "it holds Azure's labels"
    with suppress(OSError, ValueError):  # standard output may be no file
        if os.path.samestat(file.stat(), os.fstat(sys.stdout.fileno())):  # reading it would never end
            return "the output goes to it"
    return "it is not text" if TextFile(file, None).is_binary else None


def _why_not_data(file: Path, given: Path, options: ReadOptions) -> str | None:
    """Return the reason why a file holds no labelled data, or None if it may."""
    corrections = map(os.path.expanduser, list_paths(options.corrections))
    if any(os.path.realpath(file) == os.path.realpath(path) for path in corrections):
        return "it is the file of --corrections. To read it as data too, name it by itself"
    if file.name == "INITIAL_CAS.tsv":
        return "it is INCEpTION's copy from before any labelling"
    if _LISTS.fullmatch(file.name) and not reads_as(str(file), options):
        return "it is named as notes are, and does not read as data"
    reason = _why_not_input(file, given)
    with suppress(InputError):  # a damaged zip is passed over, as any other is
        if reason == _OTHER_SUFFIX and file.suffix.lower() == ".zip" and doccano.list_members(TextFile(file, None)):
            return None
    return reason


def _refuse_doccano_members(files: list[Path]) -> None:
    """Raise an InputError if two of doccano's files start with the same text, as those of its unpacked zip do."""
    first: dict[str, Path] = {}
    for file in (file for file in files if file.suffix.lower() in (".jsonl", ".zip")):
        key = None
        with suppress(InputError):  # it is reported when the file is read
            key = doccano.first_text(TextFile(file, "utf-8"))
        if key and first.setdefault(key, file) != file:
            raise InputError(
                printable(f"{first[key]} and {file} are doccano's exports of the same texts, which must not be mixed. ")
                + "Keep only the latest zip, as it came."
            )


def _refuse_copies(files: list[Path], root: Path, options: ReadOptions) -> None:
    """Raise an InputError if one document is there in two formats, or twice in an INCEpTION project.

    INCEpTION exports a project as annotation/DOCUMENT.txt/USER.tsv, and the agreed copy under curation/.
    """

    def opening(file: Path) -> str:
        """Return the start of a file's text without its spaces, since formats cut it into other words."""
        records = islice(read_records([file], str(file), options, Findings()), 100)
        texts = (getattr(record, KINDS[options.noun].text_columns[0]) for record in records)
        return "".join("".join(chain.from_iterable(texts)).split())[:1000]

    first: dict[object, Path] = {}
    for file in files:
        folder = file.absolute().parent
        project = folder.parent.parent if folder.suffix and folder.parent.name in ("annotation", "curation") else None
        other = first.setdefault((project, folder.name) if project else _unzipped(file).stem, file)
        if (other != file if project else other.suffix != file.suffix) and opening(other) == opening(file) != "":
            advice = f"one format, as in '{glob.escape(str(root))}/**/*{other.suffix}'"
            if project:
                advice = f"{project}/curation, or one annotator's copies, '{project}/annotation/*/{other.name}'"
            raise InputError(printable(f"{other} and {file} label the same document. Pass {advice}."))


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
