"""Fingerprints of the text that a model trained on, and of what its run held out.

A fingerprint is a 64-bit hash of one sentence, without its letter case, spaces and punctuation. A model's are in a file
beside its folder, so that they are never published with it.
"""

from __future__ import annotations

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from datasets import Dataset
from numpy.typing import NDArray
from safetensors import SafetensorError

from ner_trainer.data.cache import ROWS_AT_ONCE
from ner_trainer.data.corpus import column
from ner_trainer.data.read import KINDS
from ner_trainer.errors import InputError
from ner_trainer.storage import check_format_version

FORMAT_VERSION = 1
ARRAYS = ("trained", "reserved", "validation", "test")
# Saved fingerprints depend on these three, so they must never change.
MIN_SENTENCE_LETTERS = 20  # a shorter piece, such as "Dr.", is joined to the next
_SENTENCE_END = re.compile(r"[!?。！？।؟]+|\.+(?!\d)")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~¡«\xad»¿\u2000-\u206f\u3000-\u3003\u3008-\u301f\ufeff]+")

Hashes = NDArray[np.uint64]
RowMask = NDArray[np.bool_]
Sides = NDArray[np.int8]


class Side(IntEnum):
    """Where a row of a corpus goes."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNASSIGNED = 3
    LEFT_OUT = 4


def _no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Fingerprints:
    """What one run trained on and held out, as sorted hashes."""

    trained: Hashes = field(default_factory=_no_hashes)  # by the model, its starting model and its teacher
    reserved: Hashes = field(default_factory=_no_hashes)  # on the training side of an earlier split, but not trained on
    # These two also have a hash of each whole row, which tells it from a longer row with the same sentence.
    validation: Hashes = field(default_factory=_no_hashes)
    test: Hashes = field(default_factory=_no_hashes)
    is_complete: bool = True  # false if the model also trained on text that is unknown

    @classmethod
    def of_run(
        cls,
        training: Iterable[Dataset],
        held_out: Mapping[str, Dataset],
        parents: Sequence[Fingerprints] = (),
        split_from: Sequence[Fingerprints] = (),
    ) -> Fingerprints:
        """Fingerprint a run's data. `parents` are its starting model's and its teacher's.

        The sides of `split_from` are carried on, so that text which is absent from this run keeps its side in the next.
        """
        training = list(training)
        trained = _union([*map(_hash_sentences, training), *(parent.trained for parent in parents)])
        reserved = _union([side for earlier in split_from for side in (earlier.trained, earlier.reserved)])
        now_trained = _union([_hash_sentences(it, whole_rows=True) for it in training] if split_from else [])
        sides = {}
        for split in ("validation", "test"):
            carried = (np.setdiff1d(getattr(earlier, split), now_trained) for earlier in split_from)
            own = [_hash_sentences(held_out[split], whole_rows=True)] if split in held_out else []
            sides[split] = _union([*carried, *own])
        is_complete = all(parent.is_complete for parent in parents)
        return cls(trained, np.setdiff1d(reserved, trained), sides["validation"], sides["test"], is_complete)

    @classmethod
    def read(cls, path: Path) -> Fingerprints:
        """Read a file of fingerprints, or refuse one that is damaged."""
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            about = json.loads(arrays["about"].tobytes())
            check_format_version(about, path, FORMAT_VERSION)
            return cls(**{name: arrays[name] for name in ARRAYS}, is_complete=about["is_complete"])
        except (SafetensorError, KeyError, ValueError):
            raise InputError(f"{path} holds no fingerprints, or is damaged. Copy it again, or delete it.") from None

    def to_bytes(self) -> bytes:
        """Return the content of the file."""
        about = json.dumps({"format_version": FORMAT_VERSION, "is_complete": self.is_complete}).encode()
        arrays = {name: getattr(self, name) for name in ARRAYS}
        return safetensors.numpy.save(arrays | {"about": np.frombuffer(about, np.uint8)})

    @property
    def digest(self) -> str:
        """Return the hash by which a model's config says that these fingerprints are its own."""
        return hashlib.sha256(self.trained.tobytes() + bytes([self.is_complete])).hexdigest()[:16]

    def seen_in(self, corpus: Dataset) -> RowMask | None:
        """Tell for each row whether the model trained on most of it. Return None if that is unknown."""
        [shares], _ = _look_up(corpus, [self.trained], [])
        seen = shares > 0.5
        return seen if self.is_complete or seen.any() else None

    def sides_of(self, corpus: Dataset) -> tuple[Sides, RowMask]:
        """Return the side that each row had in this run, and whether it was trained on, as boilerplate may also be."""
        held_out = [self.validation, self.test]
        shares, is_row_of = _look_up(corpus, [_union([self.trained, self.reserved]), *held_out], held_out)
        sides = np.where(shares.max(0) > 0.5, shares.argmax(0), Side.UNASSIGNED).astype(np.int8)
        sides[is_row_of[0]] = Side.VALIDATION
        sides[is_row_of[1]] = Side.TEST
        return sides, shares[Side.TRAIN] > 0.5


def describe_seen(seen: RowMask | None, score_rows: Callable[[RowMask], dict[str, Any]]) -> dict[str, Any]:
    """Return the entries that go beside a model's scores: how many rows it trained on, and the scores of the rest."""
    if seen is None or not seen.any():
        return {"seen_in_training": None if seen is None else 0}
    return {"seen_in_training": int(seen.sum()), "unseen": None if seen.all() else score_rows(~seen)}


def normalised_texts(corpus: Dataset) -> Iterator[str]:
    """Yield each row's text as it is hashed: case-folded, without spaces, and with a pair's texts sorted.

    Spaces are dropped because labels decide where raw text is cut into words.
    """
    names = [name for kind in KINDS.values() for name in kind.text_columns if name in corpus.column_names]
    for cells in zip(*(column(corpus, name) for name in names), strict=True):
        yield "\n".join(sorted("".join("".join(cell).casefold().split()) for cell in cells))


def hash_text(text: str, seed: int = 0) -> int:
    """Hash a text to 64 bits, salted with the seed. Splits and fingerprints rest on it, so it must never change."""
    digest = hashlib.blake2b(text.encode(), digest_size=8, salt=seed.to_bytes(4, "big")).digest()
    return int.from_bytes(digest, "big")


def is_among(hashes: Hashes, known: Hashes) -> RowMask:
    """Tell for each hash whether the sorted array `known` has it. `np.isin` takes far more memory."""
    if not len(known):
        return np.zeros(len(hashes), np.bool_)
    return np.asarray(known.take(np.searchsorted(known, hashes), mode="clip") == hashes)


def _sentences_of_rows(corpus: Dataset) -> Iterator[list[str]]:
    """Yield each row's normalised sentences, so that a paragraph matches the same text with a sentence a row.

    A pair, or the source of a text-to-text example, counts only as a whole.
    """
    if "tokens" not in corpus.column_names:
        return ([text] for text in normalised_texts(corpus))
    return map(_cut_into_sentences, normalised_texts(corpus))


def _cut_into_sentences(text: str) -> list[str]:
    """Cut a normalised text after its full stops, and drop the punctuation, which tokenizers rewrite."""
    sentences, pending = [], ""
    for piece in _SENTENCE_END.split(text):
        pending += _PUNCTUATION.sub("", piece)
        if len(pending) >= MIN_SENTENCE_LETTERS:
            sentences.append(pending)
            pending = ""
    if not sentences:
        return [pending or text]
    sentences[-1] += pending
    return sentences


def _hash_whole_row(sentences: list[str]) -> int:
    return hash_text("".join(sentences), seed=1)


def _hash_sentences(corpus: Dataset, *, whole_rows: bool = False) -> Hashes:
    """Return the hash of each sentence of a corpus and, with `whole_rows`, of each row too."""
    hashes = array("Q")
    for sentences in _sentences_of_rows(corpus):
        hashes.extend(map(hash_text, sentences))
        if whole_rows:
            hashes.append(_hash_whole_row(sentences))
    return np.asarray(hashes, np.uint64)


def _union(parts: Sequence[Hashes]) -> Hashes:
    return np.unique(np.concatenate([_no_hashes(), *parts]))


def _look_up(
    corpus: Dataset, of_sentences: Sequence[Hashes], of_rows: Sequence[Hashes]
) -> tuple[NDArray[np.float32], RowMask]:
    """Look a corpus up in sets of hashes. Both results have a line for each set, and a column for each row.

    The first has the share of the row's letters whose sentences the set has, and the second whether it has the row.
    """
    shares = np.zeros((len(of_sentences), len(corpus)), np.float32)
    has_row = np.zeros((len(of_rows), len(corpus)), np.bool_)
    all_rows = _sentences_of_rows(corpus)
    for start in range(0, len(corpus), ROWS_AT_ONCE):
        rows, batch = list(islice(all_rows, ROWS_AT_ONCE)), slice(start, start + ROWS_AT_ONCE)
        sentences = [sentence for row in rows for sentence in row]
        hashes, letters = np.fromiter(map(hash_text, sentences), np.uint64), np.fromiter(map(len, sentences), int) + 1
        row_of = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        for line, known in zip(shares, of_sentences, strict=True):
            line[batch] = np.bincount(row_of, letters * is_among(hashes, known)) / np.bincount(row_of, letters)
        if of_rows:
            row_hashes = np.fromiter(map(_hash_whole_row, rows), np.uint64)
            has_row[:, batch] = [is_among(row_hashes, known) for known in of_rows]
    return shares, has_row
