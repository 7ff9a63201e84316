"""Fingerprints of the text that a model trained on, and of what its run held out.

A fingerprint is a 48-bit hash of one sentence, without its letter case, spaces and punctuation. A model's are in a file
beside its folder, so that they are never published with it.
"""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from datasets import Dataset
from numpy.typing import NDArray
from safetensors import SafetensorError

from ner_trainer.data.cache import ROWS_AT_ONCE
from ner_trainer.data.corpus import column, column_or_nones
from ner_trainer.data.read import KINDS
from ner_trainer.errors import InputError
from ner_trainer.storage import check_format_version

FORMAT_VERSION = 1
FROZEN_SHARE = 0.5  # of a row's letters. With more in the sentences of one side, it keeps that side
ARRAYS = ("trained", "reserved", "validation", "test")
# Saved fingerprints depend on these, so they must never change.
HASH_BYTES = 6  # among ten million sentences, a new one has a chance of 1 in 28 million to match
SEEN_SHARE = 0.8  # with more of its letters in known sentences, a row counts as a copy of them
MIN_SENTENCE_LETTERS = 20  # a shorter piece, such as "Dr.", is no evidence by itself
_SENTENCE_END = re.compile(r"[.!?。！？।؟]")
_LINE_BREAK = re.compile(r"(?<![^\n]{50})\n|\n(?!\s*[a-z])")  # a long line before a small letter was only wrapped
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
            return cls(**{name: _unpack(arrays[name]) for name in ARRAYS}, is_complete=about["is_complete"])
        except (SafetensorError, KeyError, ValueError):
            raise InputError(f"{path} is damaged. Copy it again from its run.") from None

    def to_bytes(self) -> bytes:
        """Return the content of the file."""
        about = json.dumps({"format_version": FORMAT_VERSION, "is_complete": self.is_complete}).encode()
        arrays = {name: _pack(getattr(self, name)) for name in ARRAYS}
        return safetensors.numpy.save(arrays | {"about": np.frombuffer(about, np.uint8)})

    @property
    def digest(self) -> str:
        """Return the hash by which a model's config says that these fingerprints are its own."""
        return hashlib.sha256(self.trained.tobytes() + bytes([self.is_complete])).hexdigest()[:16]

    def seen_in(self, corpus: Dataset) -> RowMask | None:
        """Tell for each row whether the model trained on nearly all of it. Return None if it may have seen more."""
        return self.known_to_be_seen_in(corpus) if self.is_complete else None

    def known_to_be_seen_in(self, corpus: Dataset) -> RowMask:
        """Tell for each row whether the text that the model is known to have trained on has nearly all of it."""
        [shares], _ = _look_up(corpus, [self.trained], [])
        return np.asarray(shares > SEEN_SHARE)

    def sides_of(self, corpus: Dataset) -> tuple[Sides, RowMask]:
        """Return the side that each row had in this run, and whether it was trained on, as boilerplate may also be."""
        held_out = [self.validation, self.test]
        shares, is_row_of = _look_up(corpus, [_union([self.trained, self.reserved]), *held_out], held_out)
        sides = np.where(shares.max(0) > FROZEN_SHARE, shares.argmax(0), Side.UNASSIGNED).astype(np.int8)
        sides[is_row_of[0]] = Side.VALIDATION
        sides[is_row_of[1]] = Side.TEST
        return sides, shares[Side.TRAIN] > SEEN_SHARE


def find_repeats(corpus: Dataset, parts: Sequence[RowMask]) -> RowMask:
    """Tell for each part of a corpus, and each row, whether that part has nearly all of the row, however it is cut."""
    hashes = [array("Q") for _ in parts]
    in_any = np.any(parts, axis=0)
    for row, cuttings in zip(np.flatnonzero(in_any), _cuttings_of_rows(corpus, in_any), strict=True):
        for part, found in zip(parts, hashes, strict=True):
            found.extend(_hash_cuttings(cuttings) if part[row] else ())
    return np.asarray(_look_up(corpus, [np.unique(np.asarray(it, np.uint64)) for it in hashes], [])[0] > SEEN_SHARE)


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


class _Cutting(NamedTuple):
    """One way to cut a row into sentences."""

    sentences: list[str]
    letters: int  # of the row, with the pieces that are too short to be among those


def _cuttings_of_rows(
    corpus: Dataset, wanted: RowMask | None = None, *, every_break: bool = False
) -> Iterator[list[_Cutting]]:
    """Yield the ways to cut each row, so that a paragraph matches the same text in other records.

    The first ignores spacing. A row of several lines is also cut at those, as after a heading. Cutting at
    `every_break` too finds more, but would take too much room to save. A pair or a source counts only as a whole.
    """
    is_ner = "tokens" in corpus.column_names
    rows = zip(normalised_texts(corpus), column_or_nones(corpus, "text"), strict=True)
    for text, as_written in rows if wanted is None else compress(rows, wanted):
        cuttings = [_cut_into_sentences(text) if is_ner else _Cutting([text], len(text))]
        if as_written and "\n" in (lines := as_written.strip()):
            cuttings.append(_cut_lines(_LINE_BREAK.split(lines)))
            cuttings += [_cut_lines(lines.split("\n"))] if every_break else []
        yield cuttings


def _cut_lines(lines: list[str]) -> _Cutting:
    """Normalise these lines of one row, and cut each into sentences."""
    texts = ("".join(unicodedata.normalize("NFC", line).casefold().split()) for line in lines)
    sentences, letters = zip(*map(_cut_into_sentences, filter(None, texts)), strict=True)
    return _Cutting(list(chain.from_iterable(sentences)), sum(letters))


def _cut_into_sentences(text: str) -> _Cutting:
    """Cut a normalised text at its full stops, and drop the punctuation, which tokenizers rewrite.

    A long piece stands alone, so it is the same wherever its record starts. The short ones between are joined. Where
    too much is then still short, as a name may be, the text counts only as a whole.
    """
    pieces = [_PUNCTUATION.sub("", piece) for piece in _SENTENCE_END.split(text)]
    runs = ((is_long, list(run)) for is_long, run in groupby(pieces, lambda piece: len(piece) >= MIN_SENTENCE_LETTERS))
    joined = (sentence for is_long, run in runs for sentence in (run if is_long else ["".join(run)]))
    sentences, whole = (
        [sentence for sentence in joined if len(sentence) >= MIN_SENTENCE_LETTERS],
        "".join(pieces) or text,
    )
    return _Cutting(sentences if sum(map(len, sentences)) > SEEN_SHARE * len(whole) else [whole], len(whole))


def _fingerprint(text: str, seed: int = 0) -> int:
    return hash_text(text, seed) % (1 << 8 * HASH_BYTES)


def _hash_cuttings(cuttings: list[_Cutting]) -> set[int]:
    return {_fingerprint(sentence) for cutting in cuttings for sentence in cutting.sentences}


def _hash_whole_row(cuttings: list[_Cutting]) -> int:
    return _fingerprint(f"{cuttings[0].letters} " + "".join(cuttings[0].sentences), seed=1)


def _hash_sentences(corpus: Dataset, *, whole_rows: bool = False) -> Hashes:
    """Return the hash of each sentence of a corpus and, with `whole_rows`, of each row too."""
    hashes = array("Q")
    for cuttings in _cuttings_of_rows(corpus):
        hashes.extend(_hash_cuttings(cuttings))
        if whole_rows:
            hashes.append(_hash_whole_row(cuttings))
    return np.asarray(hashes, np.uint64)


def _union(parts: Sequence[Hashes]) -> Hashes:
    return np.unique(np.concatenate([_no_hashes(), *parts]))


def _pack(hashes: Hashes) -> NDArray[np.uint8]:
    """Return a row of bytes for each hash, without those that are always 0."""
    return np.ascontiguousarray(hashes.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :HASH_BYTES])


def _unpack(packed: NDArray[np.uint8]) -> Hashes:
    return np.pad(packed, [(0, 0), (0, 8 - HASH_BYTES)]).view("<u8").ravel().astype(np.uint64)


def _look_up(
    corpus: Dataset, of_sentences: Sequence[Hashes], of_rows: Sequence[Hashes]
) -> tuple[NDArray[np.float32], RowMask]:
    """Look a corpus up in sets of hashes. Both results have a line for each set, and a column for each row.

    The first has the share of the row's letters whose sentences the set has, and the second whether it has the row.
    """
    shares = np.zeros((len(of_sentences), len(corpus)), np.float32)
    has_row = np.zeros((len(of_rows), len(corpus)), np.bool_)
    all_rows = _cuttings_of_rows(corpus, every_break=True)
    for start in range(0, len(corpus), ROWS_AT_ONCE):
        rows = list(islice(all_rows, ROWS_AT_ONCE))
        cuttings = list(chain.from_iterable(rows))
        sentences = [sentence for cutting in cuttings for sentence in cutting.sentences]
        row_of = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        cutting_of = np.repeat(np.arange(len(cuttings)), [len(cutting.sentences) for cutting in cuttings])
        totals = np.array([cutting.letters for cutting in cuttings]).clip(1)
        hashes = np.fromiter(map(_fingerprint, sentences), np.uint64)
        letters = np.fromiter(map(len, sentences), int).clip(1)
        for line, known in zip(shares, of_sentences, strict=True):
            found = np.bincount(cutting_of, letters * is_among(hashes, known)) / totals
            np.maximum.at(line, start + row_of, found)
        if of_rows:
            row_hashes = np.fromiter(map(_hash_whole_row, rows), np.uint64)
            has_row[:, start : start + len(rows)] = [is_among(row_hashes, known) for known in of_rows]
    return shares, has_row
