"""Which files are a model's, and which ner_trainer wrote in a folder. No others are ever replaced or deleted there.

Runs, jobs, endpoints, exports and rehearsals all keep one. It holds each file's SHA-256, so a file that somebody has
edited since is no longer ours.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, Literal, get_args

from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.migrations import (
    JOB_ENTRIES,
    is_job_without_manifest,
    is_rehearsal_without_manifest,
    upgrade_manifest,
    without_file_names,
)
from ner_trainer.storage import (
    MODEL_FILE,
    PARTIAL,
    UNKNOWN_HASH,
    Files,
    check_format_version,
    first_bytes,
    json_bytes,
    read_json,
    refusing_unwritable,
    replace_files,
    sha256_of,
    temporary,
)

Kind = Literal["job", "endpoint", "mlflow", "onnx", "model", "rehearsal"]

FORMAT_VERSION = 2
RUN_RECORD = "run.json"
MADE_BESIDE_A_JOB = re.compile(r"(?:rehearsal|previous)-\d+")
MAX_NAMES_SHOWN = 10


MAX_DEPTH = 4  # Azure nests a job's output in a folder or two of its own
GRAPH = "model.onnx"
OTHER_FILE = re.compile(r"model\.onnx(\.data)?|README\.md|SOURCE\.md|LICEN[CS]E(\.\w+)?|NOTICE")
PICKLED = re.compile(r".*\.bin(\.index\.json)?")
FINGERPRINTS_SUFFIX = ".fingerprints"
FINGERPRINTS_FILE = f"model{FINGERPRINTS_SUFFIX}"  # in a run's folder
CARDS = ("README.md", "SOURCE.md")


class Manifest:
    """The files that we wrote in one folder, with the only operations that may replace or delete them."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self.files: dict[str, str] = {}  # each one's SHA-256, by its path in the folder
        self.exists = False
        self._drafted: list[str] = []  # what was being written when a process was killed
        self._private: Collection[str] = ()  # holds the manifest's own name, if the names in it are private
        self._load()

    @classmethod
    def of(cls, folder: Path, kind: Kind) -> "Manifest":
        """Open the manifest of one kind in a folder. It need not exist yet."""
        return cls(folder / manifest_name(kind))

    def present(self) -> list[str]:
        """List the recorded files that are still there."""
        return [name for name in self.files if os.path.lexists(self.folder / name)]

    def untracked(self, names: Iterable[str]) -> list[str]:
        """List those of these files that exist, and that we did not write or somebody has changed since."""
        return [name for name in dict.fromkeys(names) if os.path.lexists(self.folder / name) and not self._owns(name)]

    def write(self, files: Files, private: Collection[str] = ()) -> None:
        """Write files in their order, beside those that are there. Only their owner can read the `private` ones."""
        self._write(files, {name: sha256_of(content) for name, content in files.items()}, private)

    def track(self, names: Iterable[str]) -> None:
        """Record files that a library has just written for us."""
        self.files |= {name: sha256_of(self.folder / name) for name in names}
        self._save()

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files that are recorded, and the folders that this leaves empty."""
        recorded = [name for name in dict.fromkeys(names) if name in self.files]
        for name in recorded:
            self._unlink(name)
            if self.files.pop(name) == UNKNOWN_HASH:  # whatever took its place would pass for ours
                self._save()
        if recorded:
            self._save()

    def remove_drafts(self) -> None:
        """Remove the drafts that a killed `write` left. Save first, since a draft can prove that a file is ours."""
        if self._drafted:
            with temporary(self.folder / (name + PARTIAL) for name in self._drafted):
                self._save()
            self._drafted = []

    def replace_all(self, files: Files, *, editable: Collection[str] = (), private: Collection[str] = ()) -> None:
        """Make `files` all that we have in the folder, or refuse before anything has changed.

        An edit to one of the `editable` files is kept, as long as we would write that file as we did before.
        Only their owner can read the `private` files, and then the manifest too, which has their names.
        """
        self._private = [self.path.name] if private else []
        with refusing_unwritable(self.folder):
            digests = {name: sha256_of(content) for name, content in files.items()}
            kept = self._files_to_keep(digests, editable)
            if editable:  # users edit such a folder, and without a hash nothing shows whether they changed a file
                unknown = (name for name in self.present() if self.files[name] == UNKNOWN_HASH)
                self.set_aside(name for name in unknown if not self._has_hash(name, digests.get(name)))
            self.remove_drafts()
            for name in kept.difference(files):  # edited, and no longer needed: it is the user's from now on
                del self.files[name]
            wanted = {name: content for name, content in files.items() if name not in kept}
            obsolete, is_first = [name for name in self.files if name not in files], not self.exists
            made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            try:
                self._write(wanted, {name: digests[name] for name in wanted}, private, obsolete)
            except BaseException:
                with suppress(OSError):  # take back what never reached the record
                    for name in [name for name in wanted if name not in self.files]:
                        self._unlink(name)
                    if is_first and not self.files:
                        self._unlink(self.path.name)
                    for folder in made:
                        folder.rmdir()
                raise

    def refuse_changed_files(self) -> None:
        """Refuse early if `replace_all` is sure to refuse, for a folder in which nothing may be edited."""
        with refusing_unwritable(self.folder):
            self._files_to_keep({}, ())

    def set_aside(self, names: Iterable[str]) -> Path | None:
        """Move files that may have been edited into a new folder `previous-N`, and return that."""
        if not (names := list(names)):
            return None
        folder = next(path for number in count(1) if not os.path.lexists(path := self.folder / f"previous-{number}"))
        folder.mkdir(mode=0o700)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(folder / name)
        log.warning(
            f"An earlier ner_trainer wrote {self.folder}, and recorded too little to tell whether you have edited "
            f"{listed(names)}. They are now in {folder}. Carry over any edit, and delete that."
        )
        return folder

    def _write(
        self, files: Files, digests: Mapping[str, str], private: Collection[str], obsolete: Collection[str] = ()
    ) -> None:
        """Record the files first, so that after a kill they are known as ours, and the folder as unfinished."""

        def commit() -> None:
            """Record the new files, and delete those that are no longer wanted."""
            self.files |= digests
            for name in obsolete:
                self._unlink(name)
                del self.files[name]
            self._save()

        self._save(writing=dict(digests))
        replace_files(self.folder, files, private, commit)

    def _files_to_keep(self, digests: Mapping[str, str], editable: Collection[str]) -> set[str]:
        """Find the files that are somebody else's by now, and refuse if one of them is in the way."""
        theirs = self.untracked([*digests, *self.files])
        differing = [name for name in theirs if not self._has_hash(name, digests.get(name))]
        edits = [
            name
            for name in differing
            if name in editable and name in self.files and digests.get(name) in (None, self.files[name])
        ]
        if in_the_way := [name for name in differing if name not in edits]:
            raise InputError(
                f"In {self.folder}, these files would be replaced, but they are not from ner_trainer, or have "
                f"changed since: {listed(in_the_way)}. Nothing was written. Move them away, run this again, and carry "
                "over your edits. Or name another folder."
            )
        if edits:
            log.info(f"Kept your edits of {listed(edits)}.")
        return set(theirs)

    def _load(self) -> None:
        """Read the manifest from the disk, or from its draft if a kill tore it."""
        saved = read_json(self.path) or read_json(self.path.with_name(self.path.name + PARTIAL)) or {}
        check_format_version(saved, self.path, FORMAT_VERSION)
        saved = upgrade_manifest(saved)
        self.exists = isinstance(saved["files"], dict)
        self._load_files(saved if self.exists else {})

    def _load_files(self, saved: Mapping[str, Any]) -> None:
        """Take the recorded files from a saved manifest, and those of an interrupted write that reached the disk."""
        self.files, being_written = _inside_folder(saved.get("files", {})), _inside_folder(saved.get("writing", {}))
        self._drafted = list(being_written)
        for name, digest in being_written.items():
            path, draft = self.folder / name, first_bytes(self.folder / (name + PARTIAL))
            if self._has_hash(name, digest):
                self.files[name] = digest
            elif path.is_file() and draft and draft.startswith(first_bytes(path)):  # torn while copied from its draft
                self.files[name] = UNKNOWN_HASH

    def _content(self, pending: Mapping[str, Any]) -> dict[str, Any]:
        """Return the manifest as JSON, with the files that are being written."""
        return {"format_version": FORMAT_VERSION, "files": self.files, **pending}

    def _save(self, **pending: dict[str, str]) -> None:
        """Write the manifest to the disk."""
        replace_files(self.folder, {self.path.name: json_bytes(self._content(pending))}, self._private)
        self.exists = True

    def _owns(self, name: str) -> bool:
        """Tell whether we wrote a file, and nobody has changed it since."""
        # Behind a link to a folder lie the user's own files, even if they equal our copies.
        is_linked = any((self.folder / parent).is_symlink() for parent in PurePosixPath(name).parents[:-1])
        if name not in self.files or is_linked or not (self.folder / name).is_file():
            return False
        return self.files[name] == UNKNOWN_HASH or self._has_hash(name, self.files[name])

    def _has_hash(self, name: str, digest: str | None) -> bool:
        """Tell whether a file exists and has this hash."""
        return digest is not None and (self.folder / name).is_file() and sha256_of(self.folder / name) == digest

    def _unlink(self, name: str) -> None:
        """Delete a file and its draft, and the folders that this leaves empty."""
        for path in (self.folder / name, self.folder / (name + PARTIAL)):
            path.unlink(missing_ok=True)
        for parent in PurePosixPath(name).parents[:-1]:
            with suppress(OSError):  # it holds other files
                (self.folder / parent).rmdir()


def manifest_name(kind: Kind) -> str:
    return f"ner_trainer_{kind}.json"


def refuse_unfinished(folder: Path) -> None:
    """Refuse a job or an endpoint whose writing was cut short: it may mix old files, new ones and drafts."""
    if any("writing" in (read_json(folder / manifest_name(kind)) or {}) for kind in ("job", "endpoint")):
        raise InputError(f"Writing {folder} was cut short, so its files do not match. Write it again with --overwrite.")


def entries_written_in(folder: Path) -> set[str]:
    """Name the files and folders directly in `folder` that are part of a job, an endpoint, an export or a rehearsal."""
    entries: set[str] = set()
    with suppress(OSError):
        children = {path.name for path in folder.iterdir()}
        if manifest_name("rehearsal") in children or is_rehearsal_without_manifest(folder):
            return children
        for name in children.intersection(map(manifest_name, get_args(Kind))):
            manifest = Manifest(folder / name)
            entries |= {name, *(file.partition("/")[0] for file in (*manifest.files, *manifest._drafted))}
        if is_job_without_manifest(folder):
            entries.update(JOB_ENTRIES)
        if entries:
            entries |= set(filter(MADE_BESIDE_A_JOB.fullmatch, children))
    return entries


def folder_that_wrote(file: Path) -> Path | None:
    """Find the run, job, endpoint or export whose manifest lists an existing file, which nothing else may replace."""
    file = Path(os.path.realpath(file))
    for folder in file.parents if file.is_file() else ():
        if file.relative_to(folder).parts[0] in JOB_ENTRIES and is_job_without_manifest(folder):
            return folder
        for name in (RUN_RECORD, *map(manifest_name, get_args(Kind))):
            listing = upgrade_manifest(read_json(folder / name) or {})["files"]
            if isinstance(listing, dict) and file.relative_to(folder).as_posix() in listing:
                return folder
    return None


def listed(names: Collection[str]) -> str:
    """Join the first few names, and count the rest."""
    more = len(names) - MAX_NAMES_SHOWN
    return ", ".join(list(names)[:MAX_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _inside_folder(files: Mapping[str, str]) -> dict[str, str]:
    """Drop the entries that point outside the record's own folder."""
    return {name: digest for name, digest in files.items() if not Path(name).anchor and ".." not in Path(name).parts}


def find_model(root: Path) -> Path:
    """Find the model nearest the top of a folder: itself, or the one in a run's output or an MLflow model."""
    for depth in range(MAX_DEPTH + 1):
        configs = sorted(root.glob("[!.]*/" * depth + "config.json"))
        found = [path.parent for path in configs if "model_type" in (read_json(path) or {})]
        if len(found) > 1:
            raise InputError(f"{root} holds several models, such as {found[0]} and {found[1]}. Name one of them.")
        if found and any((root / above / "job.yml").exists() for above in found[0].relative_to(root).parents):
            raise InputError(
                f"{found[0]} lies in a job's folder, so it is a base model or a rehearsal's. Name the job's output, "
                "which `azure submit --download` fetches, or that very folder."
            )
        if found:
            return found[0]
    raise InputError(f"{root} holds no model. Name a folder that `train` or `export` wrote, or a job's output.")


def fingerprints_beside(model: Path) -> Path:
    """Return where the fingerprints of a model's training text belong: beside its folder, which is what is shipped."""
    return Path(os.path.abspath(model) + FINGERPRINTS_SUFFIX)  # noqa: PTH100 (it must not follow a link)


def find_fingerprints(model: Path) -> list[Path]:
    """List the readable files of fingerprints beside a model's folder, the folder that it links to, or its export."""
    folders = (model, model.resolve(), model.resolve().parent) if model.is_dir() else ()
    return [file for file in dict.fromkeys(map(fingerprints_beside, folders)) if os.access(file, os.R_OK)]


def list_model_files(folder: Path) -> dict[str, Path]:
    """List a model's own files by their paths in its folder, without what only lies beside them."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted([*folder.glob("*"), *folder.glob("*/*")])}
    files = {name: path for name, path in paths.items() if MODEL_FILE.fullmatch(name) or OTHER_FILE.fullmatch(name)}
    if any(name.endswith("model.safetensors") or name == "model.safetensors.index.json" for name in files):
        files = {name: path for name, path in files.items() if not name.startswith("pytorch_model")}  # never loaded
    return {name: path for name, path in files.items() if path.is_file()}


def as_shared(path: Path) -> Path | bytes:
    """Return what to copy of a model's file: the file itself, or a card without the names of data files."""
    return without_file_names(path.read_bytes()) if path.name in CARDS else path


def model_files(folder: Path) -> dict[str, Path | bytes]:
    """Return what an export or an endpoint gets of a model, by path in its folder. Pickles stay behind."""
    paths = list_model_files(folder)
    files = {name: as_shared(path) for name, path in paths.items() if not PICKLED.fullmatch(name)}
    if not any(name.endswith((".safetensors", GRAPH)) for name in files):
        if not any(map(PICKLED.fullmatch, paths)):
            raise InputError(f"{folder} has neither model.safetensors nor {GRAPH}. Copy the whole folder again.")
        raise InputError(
            f"{folder} has no model.safetensors, and pickled weights are not shipped. Load the model in transformers, "
            "call save_pretrained on it and on its tokenizer, and name that folder."
        )
    return files
