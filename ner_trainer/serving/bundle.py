"""A folder that holds a model with the code that runs it. It needs no rename of a folder, which mounts lack."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ner_trainer.errors import InputError
from ner_trainer.serving.requirements import PACKAGE
from ner_trainer.storage import PARTIAL, json_bytes, read_json, refusing_unwritable, replace_files

# By path in the folder: the bytes to write, or the file to copy.
Files = Mapping[str, Path | bytes]


def package_files() -> dict[str, Path]:
    """ner_trainer is on no index, so it travels with the model."""
    names = (path.relative_to(PACKAGE.parent) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    return {
        name.as_posix(): PACKAGE.parent / name
        for name in names
        if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def under(folder: str, files: Mapping[str, Path]) -> dict[str, Path]:
    return {f"{folder}/{name}": path for name, path in files.items()}


def write_bundle(folder: Path, files: Files, record: str) -> None:
    """The files appear in their order. The file `record` lists them first, and only what it lists is ever replaced."""
    with refusing_unwritable(folder):
        earlier = _recorded(folder / record)
        if taken := [name for name in files if name not in earlier and (folder / name).exists()]:
            raise InputError(f"{folder / taken[0]} exists, and ner_trainer did not write it. Name another folder.")
        is_new = not folder.exists()
        try:
            replace_files(folder, {record: json_bytes({"files": sorted({*earlier, *files})})})
            replace_files(folder, files)
        except BaseException:
            _remove(folder, [*(name for name in files if name not in earlier), *([] if earlier else [record])])
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            raise
        _remove(folder, earlier.difference(files))
        replace_files(folder, {record: json_bytes({"files": sorted(files)})})


def _recorded(record: Path) -> set[str]:
    names = (read_json(record) or {}).get("files", ())
    return {name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}


def _remove(folder: Path, names: Iterable[str]) -> None:
    """With the folders that this leaves empty."""
    for name in names:
        with suppress(OSError):
            (folder / name).unlink(missing_ok=True)
            (folder / (name + PARTIAL)).unlink(missing_ok=True)
            for parent in list(Path(name).parents)[:-1]:
                with suppress(FileNotFoundError):
                    (folder / parent).rmdir()
