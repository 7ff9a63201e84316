"""Copy a job's code for a rehearsal, without what only happens to lie beside it."""

import shutil
from pathlib import Path

from ner_trainer.data.discovery import is_environment


def copy_clean(source: Path, target: Path, *, without: Path) -> None:
    """Copy a file or a folder, less hidden files (.git, .env), caches, virtual environments and `without`."""

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_private(Path(folder, name)) or Path(folder, name).resolve() == skipped]

    skipped = without.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=left_out, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def is_private(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__pycache__" or is_environment(path)


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
