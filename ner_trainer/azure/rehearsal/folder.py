"""Where a rehearsal keeps its outputs and logs."""

from itertools import count
from pathlib import Path

from ner_trainer.errors import InputError


def unused_folder(parent: Path) -> Path:
    return next(path for number in count(1) if not (path := parent / f"rehearsal-{number}").exists())


def claim(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_taken = any(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Pass another --out.") from None
    if is_taken:
        raise InputError(f"{folder} is not empty, and a rehearsal starts with nothing. Pass another --out.")
    return folder
