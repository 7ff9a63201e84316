"""Assign a corpus's rows to training, validation and test, or to the folds of a cross-validation.

Rows that must stay together form a group: a document, or the copies of one text. A hash gives each group a position
from 0 to 1, and those below the wanted share are held out. Only where that gives too much or too little are groups
passed over or added, so in a large corpus a group's side depends on its own hash alone.
"""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, groupby, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.data.corpus import (
    NO_DOCUMENT,
    column,
    column_or_nones,
    count_labelled_words,
    document_names_in,
    documents_of,
    entities_in,
    has_raw_text,
    is_incomplete,
)
from ner_trainer.data.fingerprints import (
    Fingerprints,
    Hashes,
    RowMask,
    Side,
    Sides,
    find_repeats,
    hash_text,
    is_among,
    normalised_texts,
)
from ner_trainer.data.records import NOT_LABELLED
from ner_trainer.data.statistics import Labelling

# A held-out side has between these multiples of the share of the text that was asked for.
MIN_RATIO, MAX_RATIO = 0.7, 1.4
# It also has this multiple of its share of the entities, or else ENOUGH_ENTITIES.
MIN_ENTITY_RATIO, ENOUGH_ENTITIES = 0.5, 100
MAX_SHARE_OF_NEW_TEXT = 1 / 3  # that a side may take when an earlier split has left it too small
MIN_KNOWN_SHARE = 0.25  # of a document's own text. With less, it is a new document that quotes an earlier one
SHARE_SPREAD_EVENLY = 0.4  # the sentences of a document this large go by their own text alone
HELD_OUT = (Side.VALIDATION, Side.TEST)
NO_HASH = np.iinfo(np.uint64).max


class Frozen(NamedTuple):
    """For each row, the side that earlier runs gave its text, and whether one of them trained on it."""

    sides: Sides
    was_trained_on: RowMask

    @classmethod
    def of(cls, corpus: Dataset, earlier: Sequence[Fingerprints]) -> Frozen:
        """Look the corpus up in the earlier runs. What one held out and another trained on stays in training."""
        sides, was_trained_on = np.full(len(corpus), Side.UNASSIGNED, np.int8), np.zeros(len(corpus), np.bool_)
        for run in earlier:
            its_sides, its_training = run.sides_of(corpus)
            sides, was_trained_on = np.minimum(sides, its_sides), was_trained_on | its_training
        return cls(sides, was_trained_on)


@dataclass(frozen=True)
class Rows:
    """What the assignment needs to know of each row."""

    corpus: Dataset
    texts: Hashes
    letters: NDArray[np.int32]  # characters other than spaces, which no relabelling changes
    entities: NDArray[np.uint16]
    is_gold: RowMask  # false for a model's uncorrected labels, a text that is labelled in two ways, and one with none
    documents: NDArray[np.int32]
    document_hashes: Hashes  # by document

    @classmethod
    def of(cls, corpus: Dataset, seed: int) -> Rows:
        """Read a corpus of any task."""
        texts, letters, entities, labels = array("Q"), array("i"), array("H"), array("I")
        for text, (count, labelling) in zip(normalised_texts(corpus), _labellings(corpus), strict=True):
            texts.append(hash_text(text, seed))
            letters.append(len(text))
            entities.append(min(count, 2**16 - 1))
            labels.append(hash(labelling) % 2**32)
        hashes, is_gold = np.asarray(texts, np.uint64), np.ones(len(corpus), np.bool_)
        if "by_model" in corpus.column_names:
            is_gold = ~np.fromiter(map(bool, column(corpus, "by_model")), np.bool_, len(corpus))
        disputed = _texts_with_several(hashes[is_gold], np.asarray(labels)[is_gold])
        del labels
        if is_incomplete(corpus):
            has_labels = count_labelled_words(corpus) > 0
            is_gold &= has_labels
            np.asarray(letters)[~has_labels] = 0  # or a document with a short labelled part would count as too large
            disputed = _contradicted(corpus, hashes, is_gold & is_among(hashes, disputed))
        is_gold &= ~is_among(hashes, disputed)
        has_documents = "document" in corpus.column_names
        documents = documents_of(corpus) if has_documents else np.full(len(corpus), NO_DOCUMENT, np.int32)
        document_hashes = _hash_documents(corpus, documents, hashes, seed)
        return cls(corpus, hashes, np.asarray(letters), np.asarray(entities), is_gold, documents, document_hashes)

    def size_of(self, rows: RowMask) -> int:
        """Count the letters of these rows."""
        return int(self.letters.sum(where=rows))

    def has_text_of(self, rows: RowMask) -> RowMask:
        """Tell for each row whether one of these has the same text."""
        return is_among(self.texts, np.sort(self.texts[rows]))

    def in_whole_documents(self, max_letters: float) -> RowMask:
        """Tell for each row whether it is in a document that is small enough to be held out whole."""
        in_document = self.documents != NO_DOCUMENT
        if in_document.any():
            in_document &= (np.bincount(self.documents + 1, self.letters)[1:] <= max_letters)[self.documents]
        return np.asarray(in_document)

    def group_hashes(self, is_whole: RowMask) -> Hashes:
        """Return each row's document's hash if that `is_whole`, and else one that rests on its own text.

        The sentences of a divided document lie around its position, the more widely the larger its share of the text.
        So as the corpus grows, the document that was held out in part is the one to be held out whole.
        """
        if not len(self.document_hashes):
            return self.texts
        hashes = np.where(is_whole, self.document_hashes[self.documents], self.texts)
        divided = ~is_whole & (self.documents != NO_DOCUMENT)
        documents = self.documents[divided]
        shares = np.bincount(documents, self.letters[divided]) / self.letters.sum()
        spread = np.minimum(1, shares / SHARE_SPREAD_EVENLY)[documents] ** 2
        own, shared = self.texts[divided], self.document_hashes[documents]
        test, validation = (
            (2**32 * (spread * _positions(own, side) + (1 - spread) * _positions(shared, side))).astype(np.uint64)
            for side in (Side.TEST, Side.VALIDATION)
        )
        hashes[divided] = test << np.uint64(32) | validation
        return hashes


class Assignment(NamedTuple):
    """Each row's side, and what the messages need to know of it."""

    sides: Sides
    is_whole: RowMask  # whether the row was assigned with its document


def assign_sides(rows: Rows, fraction: float, frozen: Frozen) -> Assignment:
    """Hold out `fraction` of the text for test, and as much for validation. What is frozen keeps its side."""
    counted = rows.is_gold
    if not np.isin(frozen.sides, HELD_OUT).any():  # the new text is then split as a corpus of its own
        counted = counted & (frozen.sides == Side.UNASSIGNED)
    is_whole = rows.in_whole_documents(MAX_RATIO * fraction * rows.size_of(counted))
    sides, groups = _sides_of_known_documents(rows, is_whole, frozen.sides), rows.group_hashes(is_whole)
    is_new = rows.is_gold & (frozen.sides == Side.UNASSIGNED)
    quota = Quota.of(rows, fraction, counted, is_new)
    _fill(sides, Side.TEST, rows, groups, is_new, quota, fraction)
    _fill(sides, Side.VALIDATION, rows, groups, is_new, quota, fraction / (1 - fraction))
    return Assignment(_settle(sides, rows, frozen), is_whole)


def assign_folds(rows: Rows, folds: int, fraction: float) -> tuple[NDArray[np.int32], list[Assignment]]:
    """Return each row's fold, and each fold's sides. `fraction` of the rest of a fold is for validation."""
    share = min(MAX_RATIO * fraction or 1, 1 / folds)
    is_whole = rows.in_whole_documents(share * rows.size_of(rows.is_gold))
    groups, letters = rows.group_hashes(is_whole), rows.letters * rows.is_gold
    fold_of = (_positions(groups, Side.TEST) * folds).astype(np.int32)
    ratios = np.bincount(fold_of, letters, folds) * folds / letters.sum()
    if ratios.min() < MIN_RATIO or ratios.max() > MAX_RATIO:  # cut the groups, in their order, into equal parts
        group_of = np.unique(groups, return_inverse=True)[1]
        sizes = np.bincount(group_of, letters)
        middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
        fold_of = np.minimum(middles * folds, folds - 1).astype(np.int32)[group_of]
    nothing_frozen = Frozen(np.full(len(groups), Side.UNASSIGNED, np.int8), np.zeros(len(groups), np.bool_))
    assignments = []
    for fold in range(folds):
        sides, rest = np.where(fold_of == fold, Side.TEST, Side.UNASSIGNED).astype(np.int8), fold_of != fold
        quota = Quota.of(rows, fraction, rest & rows.is_gold, rest)
        _fill(sides, Side.VALIDATION, rows, groups, rows.is_gold, quota, fraction)
        assignments.append(Assignment(_settle(sides, rows, nothing_frozen), is_whole))
    return fold_of, assignments


def _labellings(corpus: Dataset) -> Iterator[tuple[int, object]]:
    """Yield each row's number of entities, and its labels in a form that its copies share if they agree."""
    if "tokens" in corpus.column_names:
        yield from ((len(labelling.entities), labelling.entities) for labelling in _sentence_labellings(corpus))
    else:  # a source may rightly have several targets
        scores = column(corpus, "score") if "score" in corpus.column_names else repeat(None, len(corpus))
        yield from zip(repeat(0), scores)


def _sentence_labellings(corpus: Dataset) -> Iterator[Labelling]:
    marks = (column_or_nones(corpus, name) for name in NOT_LABELLED)
    for words, spans, ranges, types in zip(column(corpus, "tokens"), entities_in(corpus), *marks, strict=True):
        yield Labelling.of(words, spans, ranges or (), types or ())


def _contradicted(corpus: Dataset, texts: Hashes, wanted: RowMask) -> Hashes:
    """Return, sorted, the texts among the `wanted` rows of which one copy has an entity that another denies."""
    copies = defaultdict(set)
    for text, labelling in compress(zip(texts, _sentence_labellings(corpus), strict=True), wanted):
        copies[text].add(labelling)
    entities = {text: {span for copy in copies[text] for span in copy.entities} for text in copies}
    return np.array(sorted(it for it in copies if any(copy.denies(entities[it]) for copy in copies[it])), np.uint64)


def _texts_with_several(texts: Hashes, values: NDArray[np.integer]) -> Hashes:
    """Return, sorted, the texts whose copies do not all have the same value."""
    order = np.argsort(texts).astype(np.int32)
    texts, values = texts[order], values[order]
    return np.asarray(texts[1:][(texts[1:] == texts[:-1]) & (values[1:] != values[:-1])])


def _is_boilerplate(texts: Hashes, documents: NDArray[np.int32]) -> RowMask:
    """Tell for each row whether its text also stands outside its document."""
    return is_among(texts, _texts_with_several(texts, documents))


def _hash_documents(corpus: Dataset, documents: NDArray[np.int32], texts: Hashes, seed: int) -> Hashes:
    """Return each document's hash: that of the name which the data gives it, or else one that rests on its text.

    That comes from the lowest hash among the records that it alone has, so it survives most edits, and any move.
    """
    hashes = np.full(documents.max() + 1, NO_HASH)
    if not len(hashes):
        return hashes
    records, in_document = _hash_records(corpus, seed) if has_raw_text(corpus) else texts, documents != NO_DOCUMENT
    for wanted in (in_document & ~_is_boilerplate(records, documents), in_document):
        wanted = wanted & (hashes == NO_HASH)[documents]
        np.minimum.at(hashes, documents[wanted], records[wanted])
    # The lowest of several hashes is near 0, so it is hashed again.
    for document in np.unique(documents[in_document & (records != hashes[documents])]):
        hashes[document] = hash_text(str(hashes[document]), seed)
    is_marked = column(corpus, "in_document") if "in_document" in corpus.column_names else repeat(True)
    last = NO_DOCUMENT
    for document, name, file, marked in zip(
        documents, document_names_in(corpus), column(corpus, "file"), is_marked, strict=False
    ):
        if document != last and marked and name is not None and not _is_name_of_file(name, file):
            hashes[document], last = hash_text(f"named {name}", seed), document
    return hashes


def _is_name_of_file(name: str, file: str) -> bool:
    """Tell whether a document is named after its file, as brat's are. pathlib would intern every name."""
    return name.rpartition("/")[2] == os.path.splitext(os.path.basename(file))[0]  # noqa: PTH119, PTH122


def _hash_records(corpus: Dataset, seed: int) -> Hashes:
    """Return for each row the hash of the whole record that it is from, since labels decide where a long one is cut."""
    hashes = array("Q")
    record_numbers = accumulate(int(not start) for start in column(corpus, "text_start"))
    for _, rows in groupby(zip(record_numbers, normalised_texts(corpus), strict=True), itemgetter(0)):
        texts = [text for _, text in rows]
        hashes.extend([hash_text("".join(texts), seed)] * len(texts))
    return np.asarray(hashes, np.uint64)


def _sides_of_known_documents(rows: Rows, is_whole: RowMask, frozen: Sides) -> Sides:
    """Give each whole document that an earlier run knew the side of most of its text, and other rows their own."""
    if not is_whole.any() or (frozen == Side.UNASSIGNED).all():
        return frozen.copy()
    letters = np.zeros((len(rows.document_hashes), Side.UNASSIGNED + 1))
    own = is_whole & ~_is_boilerplate(rows.texts, rows.documents)
    own |= is_whole & ~np.isin(rows.documents, rows.documents[own])  # a copy of a document has nothing else
    np.add.at(letters, (rows.documents[own], frozen[own]), rows.letters[own])
    known = letters[:, : Side.UNASSIGNED]
    by_document = np.where(known.sum(1) >= MIN_KNOWN_SHARE * letters.sum(1), known.argmax(1), Side.UNASSIGNED)
    return np.where(is_whole, by_document[rows.documents], frozen).astype(np.int8)


class Quota(NamedTuple):
    """What one held-out side should have."""

    min_letters: float
    max_letters: float
    min_entities: float
    max_added: float  # in letters: the most that it may take of the new text to reach those minimums

    @classmethod
    def of(cls, rows: Rows, fraction: float, counted: RowMask, is_new: RowMask) -> Quota:
        """Return the quota of a side that should have `fraction` of the `counted` rows."""
        letters, entities = fraction * rows.size_of(counted), fraction * int(rows.entities.sum(where=counted))
        max_added = max(MAX_SHARE_OF_NEW_TEXT, MAX_RATIO * fraction) * rows.size_of(is_new)
        min_entities = min(ENOUGH_ENTITIES, MIN_ENTITY_RATIO * entities)
        return cls(MIN_RATIO * letters, MAX_RATIO * letters, min_entities, max_added)

    def after(self, rows: Rows, taken: RowMask) -> Quota:
        """Return what is left of this quota once the side has these rows."""
        letters, entities = rows.size_of(taken), int(rows.entities.sum(where=taken))
        return Quota(
            self.min_letters - letters, self.max_letters - letters, self.min_entities - entities, self.max_added
        )

    def is_met(self, letters: float, entities: float) -> bool:
        return letters >= self.min_letters and entities >= self.min_entities


def _positions(groups: Hashes, side: Side) -> NDArray[np.float64]:
    """Return for each group a number from 0 to 1. Test and validation each use one half of its hash."""
    return (groups >> np.uint64(32 if side == Side.TEST else 0)).astype(np.uint32) / 2**32


def _fill(sides: Sides, side: Side, rows: Rows, groups: Hashes, is_new: RowMask, quota: Quota, below: float) -> None:
    """Give a side the unassigned groups whose position is `below` a number, or others if those miss its quota."""
    if not below:
        return
    unassigned, has = sides == Side.UNASSIGNED, (sides == side) & rows.is_gold
    candidates = unassigned & is_new
    if not _are_most_of(copies := candidates & rows.has_text_of(sides == Side.TEST), candidates):
        candidates &= ~copies  # they will be left out, so they fill no quota
    chosen, quota = candidates & (_positions(groups, side) < below), quota.after(rows, has)
    left = quota.after(rows, chosen)
    if candidates.any() and not (left.is_met(0, 0) and left.max_letters >= 0):
        hashes, group_of = np.unique(groups[candidates], return_inverse=True)
        letters, entities = (np.bincount(group_of, values[candidates]) for values in (rows.letters, rows.entities))
        picks = _pick_groups(_positions(hashes, side), letters, entities, quota, below)
        if not (picks or has.any()):  # every group is too large, as in a corpus of a few sentences
            picks = [int(letters.argmin())]
        chosen = candidates & is_among(groups, np.sort(hashes[picks]))
    sides[unassigned & is_among(groups, np.sort(groups[chosen]))] = side


def _pick_groups(
    positions: NDArray[np.float64],
    letters: NDArray[np.number],
    entities: NDArray[np.number],
    quota: Quota,
    below: float,
) -> list[int]:
    """Pick groups that meet a quota, in the order of their positions as far as that allows. Return their numbers."""
    has_few_entities = entities * letters.sum() < MIN_ENTITY_RATIO * entities.sum() * letters
    # The largest first always reaches the minimum of letters, since that is half of the maximum.
    attempts = [(0, below), (has_few_entities, 0), (-letters, 0)]
    picks: list[list[int]] = []
    for goes_last, always_below in attempts:
        picked, size, count = [], 0.0, 0.0
        for group in np.lexsort(np.broadcast_arrays(positions, goes_last)):
            room = quota.max_letters
            if positions[group] >= always_below:
                if quota.is_met(size, count):
                    break
                room = min(room, quota.max_added) if size < quota.min_letters or entities[group] else 0
            if size + letters[group] <= room:
                picked.append(int(group))
                size, count = size + letters[group], count + entities[group]
        if quota.is_met(size, count):
            return picked
        picks.append(picked)
    return next((picked for picked in picks if letters[picked].sum() >= quota.min_letters), picks[0])


def _settle(sides: Sides, rows: Rows, frozen: Frozen) -> Sides:
    """Give the rest to training, and then move or leave out the single rows that may not follow their group.

    Of a sentence that documents share, only the copies in test are kept, or else those in validation. Joining the
    documents instead would let one stock phrase fuse the whole corpus. Where documents are mostly boilerplate, as
    contracts are, validation and training keep their copies too, or they would have little left.
    """
    sides[sides == Side.UNASSIGNED] = Side.TRAIN
    was_in_training = (sides == Side.TRAIN) & frozen.was_trained_on
    for side in (Side.TRAIN, *HELD_OUT):
        if (strays := (frozen.sides == side) & (sides != side) & ~was_in_training).any():
            is_copy = rows.has_text_of(sides == side)
            sides[strays] = np.where(is_copy[strays], Side.LEFT_OUT, side)
    sides[np.isin(sides, HELD_OUT) & ~rows.is_gold] = Side.LEFT_OUT
    in_validation, in_test = find_repeats(rows.corpus, [sides == side for side in HELD_OUT])
    for side, copies in ((Side.VALIDATION, in_test), (Side.TRAIN, (in_validation | in_test) & ~was_in_training)):
        copies &= (sides == side) & (frozen.sides != side)
        if not _are_most_of(copies, sides == side):
            sides[copies] = Side.LEFT_OUT
    return sides


def _are_most_of(part: RowMask, whole: RowMask) -> bool:
    return bool(2 * part.sum() > whole.sum())
