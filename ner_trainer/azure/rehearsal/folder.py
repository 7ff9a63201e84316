"""Where a rehearsal keeps its outputs and logs."""

from itertools import count
from pathlib import Path

from ner_trainer.errors import InputError
from ner_trainer.manifest import Manifest
from ner_trainer.storage import keep_to_owner


def unused_folder(parent: Path) -> Path:
    return next(path for number in count(1) if not (path := parent / f"rehearsal-{number}").exists())


def claim(folder: Path) -> Path:
    """Take an empty folder, and keep it to its owner: it gets copies of whatever the job's code and data hold."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and a rehearsal starts with nothing. Pass another --out.")
        keep_to_owner(folder)
        Manifest.of(folder, "rehearsal").track([])  # so that nothing in it is ever read as data
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Pass another --out.") from None
    return folder
