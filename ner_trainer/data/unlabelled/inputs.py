"""Where unlabelled data comes from: standard input, a file, a folder, a glob or memory."""

# os.path answers "no" for a text in place of a name, which is too long for pathlib.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207

import glob
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from ner_trainer.config import PathLike
from ner_trainer.data.discovery import find_texts
from ner_trainer.data.findings import Findings, quoted
from ner_trainer.data.formats import arrow
from ner_trainer.data.io.json import JsonValue, as_json
from ner_trainer.data.records import storable
from ner_trainer.data.tabular.columns import distinct_names
from ner_trainer.errors import InputError
from ner_trainer.scratch import scratch_folder

IN_MEMORY = "the data"
ALL_LEFT_OUT = "Every record is faulty, so no text is left. Fix the faults above, or check --text_column_name."

# A file, a folder or a glob; or a Dataset, a DataFrame, or strings or dicts in a list.
Unlabelled: TypeAlias = PathLike | Iterable[Any]


@contextmanager
def saved_standard_input() -> Iterator[str]:
    with scratch_folder() as folder:
        with (folder / "input").open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        yield copy.name


def require_file(path: PathLike) -> None:
    """Or a folder, or a glob that matches."""
    name = os.path.expanduser(path)
    if os.path.isfile(name) or os.path.isdir(name):
        return
    if os.path.exists(name):
        raise InputError(f"{path} is a pipe or a device. Name a file or a folder, or pipe the texts to standard input.")
    with suppress(ValueError):  # a text with a NUL
        if any(glob.iglob(name, recursive=True)):
            return
    raise InputError(f"There is no file {quoted(str(path), 200)}. Check the path, or pass a text with --text.")


def several_files(path: PathLike) -> list[Path]:
    """Those of a folder or a glob. None for the path of one file."""
    require_file(path)
    if os.path.isfile(os.path.expanduser(path)):
        return []
    files = find_texts(path, findings := Findings())
    findings.settle("error")
    return files


def with_file(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """A record's own `file` is kept as `input_file`."""
    name = "file"
    while name in fields:
        name = f"input_{name}"
    return {"file": storable(str(path))} | {name if key == "file" else key: value for key, value in fields.items()}


def rows_in_memory(data: Any) -> Iterator[JsonValue]:
    """Those of a DataFrame or a data set, or the items of anything else."""
    if hasattr(data, "itertuples"):
        names = distinct_names(list(map(str, data.columns)))
        data = (dict(zip(names, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    elif isinstance(data, Mapping | bytes) or hasattr(data, "columns") or not isinstance(data, Iterable):
        raise InputError(
            f"No texts can be read from the type {type(data).__name__}. Pass a path, a list of strings, a DataFrame "
            "of pandas, or one split as a datasets.Dataset."
        )
    elif hasattr(data, "with_format"):  # in Arrow, nothing is decoded or made a tensor
        data = (row for batch in data.with_format("arrow").iter(arrow.ROWS_AT_ONCE) for row in batch.to_pylist())
    return enumerate(map(as_json, data), start=1)
