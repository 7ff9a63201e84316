"""Read what earlier releases stored. Each function is called where its kind of file is read, and gives today's form.

A model's settings need no function: versions 2 and 3 only added keys, which a model without them does not need.
tests/formats has an example of everything here. What these functions return for an old file must never change.
"""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import TASKS, TrainConfig, options_in
from ner_trainer.storage import (
    FINGERPRINTS_OPENING,
    PARTIAL,
    UNKNOWN_HASH,
    first_bytes,
    loadable_model_files,
    read_json,
)

# How each file of a run begins. This is all that shows one to be the run's, where run.json is of version 1 or torn.
RUN_FILE_SIGNATURES = {
    "config.yaml": rb"(?s).*\ncheckpointing_minutes: .*\nsave_total_limit: ",
    "metrics.json": rb'\{\s*"train": \{\s*"steps"',
    "report.html": rb"(?s).*(?:: training|<title>No) report</title>",
    "model.fingerprints": FINGERPRINTS_OPENING,
    "model/README.md": rb"(?s).*\nTrained with ner_trainer ",
}
SAMPLED_BYTES = 2**20
MIN_DOCUMENTS_TO_KEEP_WHOLE = 20
MIN_SHORT_DOCUMENTS, MAX_SHORT_DOCUMENT_LETTERS = 6, 3000  # with fewer than 20, these still stayed whole
# By the kind of record: the columns of its text, and the key by which copies of it were held out together.
DUPLICATE_KEYS: dict[str, tuple[tuple[str, ...], Callable[..., Hashable]]] = {
    "sentence": (("tokens",), lambda words: " ".join(words).casefold()),
    "pair": (("sentence1", "sentence2"), lambda *texts: frozenset(" ".join(text.casefold().split()) for text in texts)),
    "example": (("source",), lambda source: " ".join(source.casefold().split())),
}
JOB_HEADER = "# Written by `ner-trainer azure job`."
JOB_ENTRIES = ("code", "inputs", "environment.yml", "job.yml")  # all that a job without a manifest consists of
# The table in a model card whose second column has the names of the data files.
TABLE_WITH_FILE_NAMES = re.compile(rb"(?m)^\| Split \| From \| Examples \| SHA-256 of the content \|\r?\n(?:\|.*\n?)*")
SECOND_OF_FOUR_CELLS = re.compile(rb"(?m)^(\| [^|]+ \|) .* \|( [^|]+ \| [^|]+ \|)(?=\r?$)")

T = TypeVar("T")
Mask = NDArray[np.bool_]


def upgrade_run_record(saved: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a run.json as version 2, which lists the run's files.

    Release 8d6dfc4 listed them, but still called that version 1. Where they must be recognised instead, a task of the
    user's own may have saved files of other names in model/, and `model_is_unlisted` says so.
    """
    identity = saved.get("identity", {})
    upgraded = {**saved, "identity": upgrade_identity(identity)}
    if "files" in saved:
        return upgraded
    files = [name for name in RUN_FILE_SIGNATURES if has_run_signature(folder, name)]
    if identity or "model/README.md" in files:
        model = [
            name for name in loadable_model_files(folder / "model") if not re.search("pytorch_model|adapter_", name)
        ]
        if "metrics.json" in files:  # the run had finished, so these were there even if they are now gone
            model += ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
            model += ["1_Pooling/config.json"] * ("modules.json" in model)
        files += [f"model/{name}" for name in model]
    return upgraded | {"files": dict.fromkeys(files, UNKNOWN_HASH), "model_is_unlisted": True}


def has_run_signature(folder: Path, name: str) -> bool:
    """Tell whether a file in a run's folder begins as the one that a run writes under that name."""
    return bool(re.match(RUN_FILE_SIGNATURES[name], first_bytes(folder / name)))


def upgrade_identity(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Add the training options that did not exist when a run began. It ran as their defaults do."""
    is_of_a_run = "model_name_or_path" in saved  # a cross-validation records only its folds
    return {**(options_in(TrainConfig(), "training") if is_of_a_run else {}), **saved}


def with_model_hash(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Give an identity that lacks `model_sha256` today's, so that only `sampled_model_hash` is compared."""
    return {"model_sha256": now.get("model_sha256"), **earlier}


def sampled_model_hash(folder: Path) -> str:
    """Hash the end of each of a model's files. This is all that release 56e7af6 recorded of a starting model."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name in ("config.json", "tokenizer.json") or path.suffix in (".safetensors", ".bin"):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - SAMPLED_BYTES))
                digest.update(file.read())
    return f"a folder with hash {digest.hexdigest()[:16]}"


def upgrade_checkpoint_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state.json with the keys that were added since it was written."""
    upgraded = {"too_large_compiled": [False] * len(saved.get("ranks", ())), **saved}
    return upgraded | {"identity": upgrade_identity(saved.get("identity", {}))}


def split_by_shuffle(read_column: Callable[[str], Iterable[Any]], config: TrainConfig) -> dict[str, Mask] | None:
    """Split a corpus as runs did before --split_seed, so that they resume on the same data.

    Return a mask of rows for each split, or None where a split would be empty and nothing was held out.
    """
    record = TASKS[config.task].record
    columns, duplicate_key = DUPLICATE_KEYS[record]
    hashes = np.fromiter(map(hash, map(duplicate_key, *map(read_column, columns))), np.int64)
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    groups = first_rows[inverse]
    if record == "sentence":
        documents = np.fromiter(read_column("document"), np.intp)
        if np.count_nonzero(np.bincount(documents)) >= MIN_DOCUMENTS_TO_KEEP_WHOLE:
            groups = documents[groups]
    sizes = np.bincount(groups)
    np.random.RandomState(config.seed).shuffle(shuffled := np.flatnonzero(sizes))
    room = dict.fromkeys((1, 2), config.holdout_fraction * len(groups))
    side_of = np.zeros(len(sizes), dtype=np.int8)
    for group in shuffled:
        side = max(room, key=room.__getitem__)
        if room[side] <= 0.5:
            break
        if sizes[group] < 2 * room[side]:
            side_of[group] = side
            room[side] -= sizes[group]
    masks = {split: side_of[groups] == side for side, split in enumerate(("train", "validation", "test"))}
    return masks if all(mask.any() for mask in masks.values()) else None


class HashSplit:
    """Splits a corpus as release 8d6dfc4 did, by hashes alone, so that its runs resume on the same data."""

    def __init__(
        self,
        read_column: Callable[[str], Iterable[Any]],
        read_texts: Callable[[], Iterable[str]],
        hash_of: Callable[[str], int],
    ) -> None:
        """Group the rows. `read_column` gives None for a missing column, and `read_texts` the normalised texts."""
        self.texts = self.groups = np.fromiter(map(hash_of, read_texts()), np.uint64)
        documents = self._documents(read_column)
        if not (in_document := documents >= 0).any():
            return
        sums, is_named = np.zeros(documents.max() + 1, np.uint64), np.zeros(documents.max() + 1, np.bool_)
        records = zip(documents, *map(read_column, ("document_name", "line", "id")), strict=True)
        for (document, name, *_), rows in groupby(zip(records, read_texts(), strict=True), itemgetter(0)):
            if document >= 0 and name is not None and not is_named[document]:
                sums[document], is_named[document] = hash_of(f"named {name}"), True
            elif document >= 0 and not is_named[document]:
                sums[document] = (int(sums[document]) + hash_of("".join(text for _, text in rows))) % 2**64
        self.groups = np.where(in_document, sums[documents], self.texts)
        if len(distinct := np.unique(self.groups[in_document])) < MIN_DOCUMENTS_TO_KEEP_WHOLE:
            lengths = np.fromiter(map(len, read_texts()), np.int32)
            is_long = [lengths[self.groups == key].sum() > MAX_SHORT_DOCUMENT_LETTERS for key in distinct]
            divided = distinct if len(distinct) < MIN_SHORT_DOCUMENTS else distinct[is_long]
            self.groups = np.where(np.isin(self.groups, divided), self.texts, self.groups)

    def hold_out(self, fraction: float) -> dict[str, Mask] | None:
        """Return a mask of rows for each split, or None where nothing was held out."""
        if len(np.unique(self.groups)) * fraction <= 0.5:
            return None
        test = self._choose(self._positions(32), fraction, np.ones(len(self.texts), np.bool_))
        masks = self._split_around(test, fraction / (1 - fraction))
        return masks if all(mask.any() for mask in masks.values()) else None

    def folds(self, count: int, fraction: float) -> list[dict[str, Mask]]:
        """Return the masks of each fold of a cross-validation."""
        fold_of = (self._positions(32) * count).astype(np.int64)
        return [self._split_around(fold_of == fold, fraction) for fold in range(count)]

    @staticmethod
    def _documents(read_column: Callable[[str], Iterable[Any]]) -> NDArray[np.int64]:
        """Return each row's document, or -1. Where there are enough files, each counts as one."""
        documents = np.array([-1 if number is None else number for number in read_column("document")])
        is_loose = np.array([marked is False for marked in read_column("in_document")])
        first_free, files = documents.max() + 1, dict[str, int]()
        documents[is_loose] = -1
        for row, name in enumerate(read_column("document_name")):
            if name is not None and is_loose[row]:
                documents[row] = files.setdefault(name, first_free + len(files))
        if len(files) < MIN_DOCUMENTS_TO_KEEP_WHOLE:
            documents[is_loose] = -1
        return documents

    def _positions(self, shift: int) -> NDArray[np.float64]:
        return (self.groups >> np.uint64(shift)).astype(np.uint32) / 2**32

    def _split_around(self, test: Mask, fraction: float) -> dict[str, Mask]:
        """Return each split's mask, given the test rows. `fraction` of the rest goes to validation."""
        held_out, train_with_copies = {"test": test}, ~test
        train = ~np.isin(self.texts, self.texts[test])
        if fraction:
            positions = self._positions(0)
            held_out = {"validation": (validation := self._choose(positions, fraction, train)), "test": test}
            train &= ~np.isin(self.texts, self.texts[validation])
            train_with_copies &= positions > positions[validation].max(initial=-1)
        return {"train": train if 2 * train.sum() >= train_with_copies.sum() else train_with_copies, **held_out}

    @staticmethod
    def _choose(positions: NDArray[np.float64], fraction: float, among: Mask) -> Mask:
        """Return the rows `among` whose position is below `fraction`, or else those of the nearest group."""
        taken = among & (positions < fraction)
        return taken if taken.any() or not among.any() else among & (positions <= float(positions[among].min()))


def pack_sentences(sentences: Iterable[list[T]], passage_words: int) -> Iterator[list[T]]:
    """Join sentences into examples as releases up to 8d6dfc4 did for a teacher's text: over line breaks too."""
    passage: list[T] = []
    for words in sentences:
        if passage and len(passage) + len(words) > passage_words:
            yield passage
            passage = []
        passage += words
    if passage:
        yield passage


def upgrade_manifest(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest of an endpoint or an export as version 2. Version 1 listed names without hashes."""
    files = saved.get("files")
    return {**saved, "files": dict.fromkeys(files, UNKNOWN_HASH) if isinstance(files, list) else files}


def is_job_without_manifest(folder: Path) -> bool:
    """Tell whether a release that kept no manifest for jobs wrote a job in this folder."""
    with suppress(OSError):
        has_manifest = any(read_json(folder / f"ner_trainer_job.json{suffix}") for suffix in ("", PARTIAL))
        return first_bytes(folder / "job.yml").startswith(JOB_HEADER.encode()) and not has_manifest
    return False


def job_needs_limits_as_flags(code: Path, command: str) -> bool:
    """Tell whether a job trains with the code of release 56e7af6, which ignores the variables of a rehearsal."""
    has_old_code = (code / "ner_trainer").is_dir() and not (code / "node.json").exists()
    return has_old_code and "--checkpoint_dir '${{outputs.checkpoints}}'" in command


def is_rehearsal_without_manifest(folder: Path) -> bool:
    """Tell whether a release that kept no manifest for rehearsals rehearsed a job or an endpoint in this folder."""
    of_endpoint = (folder / "azureml-app").exists() and (folder / "server.log").exists()
    return of_endpoint or any(folder.glob("*/attempt-1/node-0/wd"))


def without_file_names(card: bytes) -> bytes:
    """Remove the names of the data files from a model card. Releases up to 8d6dfc4 listed them."""
    return TABLE_WITH_FILE_NAMES.sub(lambda table: SECOND_OF_FOUR_CELLS.sub(rb"\1\2", table[0]), card)
