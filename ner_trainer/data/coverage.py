"""Infer what nobody labelled: the types that a source lacks, and long stretches without a label.

A few numbers are kept of each sentence as it is read. Positions count the labelled words of all corpora in a row.
"""

import os
import shlex
from array import array
from bisect import bisect, bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ner_trainer.console import counted
from ner_trainer.data import chance
from ner_trainer.data.chance import Mask, Numbers, Rate, count_bursts
from ner_trainer.data.records import (
    TYPES_NAMED_TWICE,
    UNLABELLED_STRETCHES,
    Findings,
    Place,
    ReadOptions,
    Record,
    Sentence,
    printable,
    quoted,
)
from ner_trainer.data.segmentation import SENTENCE_ENDS
from ner_trainer.data.tags import are_alike

MISSING_TYPES, TAKEN_AS_UNLABELLED = "sources that lack a type", "stretches taken as unlabelled"
MAX_NAMED = 3  # of the files of one source, and of the sources, in a message
_FULL_NAMES = ("person", "organisation", "organization", "location", "miscellaneous")
_NO_LABEL = -1

Marks = tuple[list[tuple[int, int]] | None, list[str] | None]  # a sentence's `unlabelled` and `unlabelled_types`


@dataclass
class File:
    """One file's rows, and the types that it has and lacks."""

    name: str
    corpus: int
    is_held_out: bool
    first_row: int
    types: set[str] = field(default_factory=set)
    marked: Counter[str] = field(default_factory=Counter)  # the words in which the data says that a type is unknown
    missing: list[str] = field(default_factory=list)  # as inferred


class _Texts(NamedTuple):
    """Files, documents or records: the positions of their ends, and of the ends of their sentences with labels."""

    files: Numbers
    starts: Numbers
    ends: Numbers
    label_starts: Numbers  # this and the next are `ends` in a text without labels
    label_ends: Numbers


class Coverage:
    """What the files of one or more corpora label. Call `watch` for each corpus, then `decide`, and then `mark`."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._finds_types = options.keeps_unknown and options.missing_types != "absent"
        self._finds_stretches = options.keeps_unknown and options.missing_labels != "absent"
        self.files: list[File] = []
        self._first_rows: list[int] = []  # of each corpus
        self._starts, self._lines = array("q", [0]), array("I")  # by row
        self._label_starts, self._label_ends = array("i"), array("i")  # within each row
        self._hashes = array("I")  # of the words outside those two
        self._documents, self._passages = array("i"), array("i")  # the rows that start one, or have several sentences
        self._positions, self._types = array("q"), array("i")  # by entity
        self._type_numbers: dict[str, int] = {}
        self._stretch_starts: list[int] = []
        self._stretch_ends: list[int] = []
        self._uncorrected_types: set[str] = set()  # that the data gave to sentences which corrections cover
        self._corrected_rows: dict[str, list[int]] = defaultdict(list)  # by type, the row of each entity in those
        self._reviewed_rows: set[int] = set()
        self._added_types: list[str] = []  # only corrections have these, and they are unknown in all other rows

    def watch(self, records: Iterable[Record], *, is_held_out: bool = False) -> Iterator[Record]:
        """Yield one corpus's records unchanged, and note where their labels are."""
        self._first_rows.append(len(self._lines))
        file = document = None
        for record in records:
            if isinstance(record, Sentence) and (self._finds_types or self._finds_stretches):
                if record.file != file:
                    file, document = record.file, None
                    self.files.append(File(file, len(self._first_rows) - 1, is_held_out, len(self._lines)))
                if record.document != document:
                    document = record.document
                    self._documents.append(len(self._lines))
                self._add(record, self.files[-1])
            yield record

    def _add(self, sentence: Sentence, file: File) -> None:
        """Note a sentence's length, its entities, and which part of it someone has evidently read."""
        words, entities, start = sentence.tokens, sentence.entities, self._starts[-1]
        length = len(words) - sum(end - first for first, end in sentence.unlabelled or ())
        # A correction shows nothing of how the rest of its file was labelled. So only the types that the data gave
        # the sentence count, and a sentence without any neither lengthens an unlabelled stretch nor ends it.
        if is_corrected := sentence.uncorrected_types is not None:
            self._note_correction(sentence)
            entities = [span for span in entities if span.type in (sentence.uncorrected_types or ())]
            length *= bool(entities)
        for name in (unknown := sentence.unlabelled_types or ()):
            file.marked[name] += length
        for span in entities:
            file.types.add(span.type)
            if span.type not in unknown:
                self._positions.append(start + min(span.start, length - 1))
                self._types.append(self._type_numbers.setdefault(span.type, len(self._type_numbers)))
        first = last = _NO_LABEL
        is_settled = sentence.unlabelled or unknown or sentence.by_model or sentence.source_row is not None
        is_settled = bool(entities) if is_corrected else is_settled
        if is_passage := not (is_settled or is_corrected or SENTENCE_ENDS.isdisjoint(words[:-2])):
            self._passages.append(len(self._lines))
        if is_settled or (entities and not is_passage):
            first, last = 0, length
        elif entities:
            breaks = [0, *(at + 1 for at, word in enumerate(words[:-2]) if word in SENTENCE_ENDS), length]
            first = breaks[bisect(breaks, entities[0].start) - 1]
            last = breaks[bisect_left(breaks, max(span.end for span in entities))]
        self._starts.append(start + length)
        self._lines.append(sentence.line)
        self._label_starts.append(first)
        self._label_ends.append(last)
        self._hashes.append(hash((*words[:first], *words[last:]) if last >= 0 else tuple(words)) % 2**32)

    def _note_correction(self, sentence: Sentence) -> None:
        """Note a corrected sentence's types, before and after. It is to be the next row."""
        self._uncorrected_types.update(sentence.uncorrected_types or ())
        for span in sentence.entities:
            self._corrected_rows[span.type].append(len(self._lines))
        if sentence.reviewed:
            self._reviewed_rows.add(len(self._lines))

    def decide(self, findings: Findings) -> None:
        """Infer what is unlabelled once all corpora are read. Report it, or add a fault where the user must say."""
        if self._positions and self._finds_stretches:
            self._find_stretches()
            self._report_stretches(findings)
        if self._positions and self._finds_types and len(self.files) > 1:
            self._find_types()
            self._report_types(findings)
        if self._finds_types:
            self._find_added_types(findings)

    def has_marks(self) -> bool:
        """Tell whether anything was inferred."""
        return bool(self._stretch_starts or self._added_types) or any(file.missing for file in self.files)

    def marks(self, corpus: int, given: Iterable[Marks]) -> Iterator[Marks]:
        """Yield the marks of each row of a corpus: those that it was `given`, and those inferred."""
        for row, marks in enumerate(given, self._first_rows[corpus]):
            yield _merge(marks, self.inferred(row))

    def inferred(self, row: int) -> Marks:
        """Return what was inferred of a row. Rows are counted through all corpora."""
        if not self.files:
            return None, None
        start, end = self._starts[row : row + 2]
        near = slice(bisect(self._stretch_ends, start), bisect_left(self._stretch_starts, end))
        pairs = zip(self._stretch_starts[near], self._stretch_ends[near], strict=True)
        ranges = [(max(first, start) - start, min(last, end) - start) for first, last in pairs if start < end]
        added = [] if row in self._reviewed_rows else self._added_types
        return ranges or None, [*self._file_of(row).missing, *added] or None

    def mark(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the records of the first corpus, read once more, with the inferred marks."""
        for row, record in enumerate(records):
            assert isinstance(record, Sentence)
            ranges, types = _merge((record.unlabelled, record.unlabelled_types), self.inferred(row))
            yield record._replace(unlabelled=ranges, unlabelled_types=types)

    def sources(self, corpus: int) -> list[dict[str, Any]]:
        """Group a corpus's files by the types that are unknown in them, and list what each group labels."""
        groups = defaultdict(list)
        for file in self.files:
            if file.corpus == corpus:
                groups[tuple(sorted({*file.missing, *(file.marked.keys() - file.types)}))].append(file)
        return [
            {
                "files": [file.name for file in files],
                "types": sorted({name for file in files for name in file.types}),
                "unlabelled_types": list(unknown),
            }
            for unknown, files in groups.items()
        ]

    def _file_of(self, row: int) -> File:
        return self.files[bisect(self.files, row, key=lambda file: file.first_row) - 1]

    def _training_files(self) -> list[File]:
        """List the files that are not held out, or all if there are no others."""
        return [file for file in self.files if not file.is_held_out] or self.files

    def _folders(self) -> Numbers:
        """Give the files of one folder and corpus one number. pathlib would intern every name."""
        names = [f"{file.corpus} {os.path.dirname(file.name)}" for file in self.files]  # noqa: PTH120
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        return np.array([numbers[name] for name in names])

    def _texts(self, first_rows: Numbers, end_rows: Numbers | None = None) -> _Texts:
        """Describe the texts that have these rows. By default each ends where the next starts."""
        end_rows = np.append(first_rows[1:], len(self._lines)) if end_rows is None else end_rows
        starts, labelled = np.asarray(self._starts), np.flatnonzero(np.asarray(self._label_ends) != _NO_LABEL)
        low, high = labelled.searchsorted(first_rows), labelled.searchsorted(end_rows)
        first, last, ends = labelled.take(low, mode="clip"), labelled[high - 1], starts[end_rows]
        return _Texts(
            np.searchsorted([file.first_row for file in self.files], first_rows, "right") - 1,
            starts[first_rows],
            ends,
            np.where(low < high, starts[first] + np.asarray(self._label_starts)[first], ends),
            np.where(low < high, starts[last] + np.asarray(self._label_ends)[last], ends),
        )

    def _bursts(self, texts: _Texts, words: Numbers, among: Mask | slice = slice(None)) -> Numbers:
        """Count the bursts in each text, of all entities or of some."""
        positions = np.asarray(self._positions)[among]
        owners = texts.starts.searchsorted(positions, "right") - 1
        is_inside = (owners >= 0) & (positions < texts.ends[owners])
        return count_bursts(positions[is_inside], owners[is_inside], words)

    def _find_stretches(self) -> None:
        """Find the unlabelled ends of files, documents and records, and whole documents without a label."""
        files = self._texts(np.array([file.first_row for file in self.files]))
        documents = self._texts(np.asarray(self._documents))
        found = [*self._long_ends(files), *self._long_ends(documents)]
        found += [*self._common_ends(documents), *self._empty(documents)]
        if len(passages := np.asarray(self._passages)):
            records = self._texts(passages, passages + 1)
            found += [*self._long_ends(records), *self._common_ends(records)]
        for start, end in sorted(found):
            if self._stretch_ends and start <= self._stretch_ends[-1]:
                self._stretch_ends[-1] = max(end, self._stretch_ends[-1])
            else:
                self._stretch_starts.append(start)
                self._stretch_ends.append(end)

    def _ends_of(self, texts: _Texts) -> tuple[Numbers, list[tuple[Numbers, Numbers]]]:
        """Return the bursts in each text's labelled part, and the ranges before and after that part."""
        bursts = self._bursts(texts, texts.label_ends - texts.label_starts)
        sides = (texts.starts, texts.label_starts), (texts.label_ends, texts.ends)
        return bursts, [(starts, np.where(self._is_form(starts, ends), starts, ends)) for starts, ends in sides]

    def _is_form(self, starts: Numbers, ends: Numbers) -> Mask:
        """Tell for each range whether several of them have the same words, as the last clauses of a contract do."""
        rows, sums = np.asarray(self._starts), np.cumsum(self._hashes, dtype=np.uint32)
        first, last = (rows.searchsorted(starts, "right") - 1).clip(max=len(sums) - 1), rows.searchsorted(ends) - 1
        hashes = np.where(starts < ends, sums[last] - sums[first] + np.asarray(self._hashes)[first], 0)
        _, which, copies = np.unique(hashes, return_inverse=True, return_counts=True)
        return copies[which] >= chance.MIN_COPIES_OF_A_FORM

    def _long_ends(self, texts: _Texts) -> Iterator[tuple[int, int]]:
        """Yield the ends without a label that are too long for their own text's rate of entities."""
        bursts, sides = self._ends_of(texts)
        has_enough = bursts >= chance.MIN_BURSTS
        for starts, ends in sides:
            surprises = chance.surprise_of_none(ends - starts, bursts, texts.label_ends - texts.label_starts)
            yield from _ranges(starts, ends, has_enough & (surprises >= chance.CLEAR + np.log(1 + has_enough.sum())))

    def _common_ends(self, texts: _Texts) -> Iterator[tuple[int, int]]:
        """Yield the ends without a label that too many texts of a file or a folder have."""
        bursts, sides = self._ends_of(texts)
        for pool in self._pools(texts):
            labelled, empty = pool[bursts[pool] > 0], pool[texts.label_starts[pool] == texts.ends[pool]]
            for starts, ends in sides:
                shares = (ends[labelled] - starts[labelled]) / (texts.ends[labelled] - texts.starts[labelled])
                if (is_cut := chance.find_cut_short(shares, bursts[labelled])).any():
                    yield from _ranges(starts, ends, labelled[is_cut])
                    yield from _ranges(texts.starts, texts.ends, empty)

    def _empty(self, texts: _Texts) -> Iterator[tuple[int, int]]:
        """Yield the texts without any label that are too long or too many for the rate in the others."""
        words, is_empty = texts.ends - texts.starts, texts.label_starts == texts.ends
        overall = Rate.of_those_with_any(bursts := self._bursts(texts, words), words)
        for pool in self._pools(texts):
            # A source of a rarer type has more texts without one, so its own rate goes first.
            own = Rate.of_those_with_any(bursts[pool], words[pool])
            surprises = (own if own.bursts >= chance.MIN_BURSTS else overall).surprise(words[pool])
            found = chance.find_batch(surprises, is_empty[pool] & (words[pool] > 0))[1]
            yield from _ranges(texts.starts, texts.ends, pool[found])

    def _pools(self, texts: _Texts) -> list[Numbers]:
        """List the texts that are judged together: those of a file that has many, and the others by folder."""
        has_many = np.bincount(texts.files)[texts.files] >= chance.MIN_BURSTS
        keys = np.where(has_many, -1 - texts.files, self._folders()[texts.files])
        order = np.argsort(keys, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)

    def _report_stretches(self, findings: Findings) -> None:
        """Refuse the stretches, or say that they are taken as unlabelled."""
        if not (sizes := np.subtract(self._stretch_ends, self._stretch_starts)).size:
            return
        first = bisect(self._starts, self._stretch_starts[sizes.argmax()]) - 1
        last = bisect_left(self._starts, self._stretch_ends[sizes.argmax()]) - 1
        start, end = (Place(self._file_of(row).name, self._lines[row]) for row in (first, last))
        where = (
            f"at {start}" if start == end else f"from {start} to {f'line {end.line}' if end[0] == start[0] else end}"
        )
        if len(sizes) > 1:
            where = (
                f"in {len(sizes):,} stretches, of which the longest has {counted(int(sizes.max()), 'word')}, {where}"
            )
        seen = f"{sizes.sum():,} of {counted(self._starts[-1], 'word')} have no label {where}."
        if self.options.missing_labels == "unknown":
            message = f"{seen} They are neither learnt nor scored."
            findings.add("warning", TAKEN_AS_UNLABELLED, start, message, is_whole_message=True)
            return
        advice = (
            "Chance does not explain that. If nobody has labelled them, pass --missing_labels unknown, and they are "
            "neither learnt nor scored. If they hold no entities, pass --missing_labels absent."
        )
        findings.add("fault", UNLABELLED_STRETCHES, start, f"{seen} {advice}")

    def _find_types(self) -> None:
        """Give each file the types that it lacks and another has, as far as --missing_types says they are unknown."""
        texts = self._texts(np.array([file.first_row for file in self.files]))
        in_stretches = _covered(self._stretch_starts, self._stretch_ends, np.append(texts.starts, texts.ends[-1]))
        lengths, types = texts.ends - texts.starts - np.diff(in_stretches), np.asarray(self._types)
        names = sorted({name for file in self._training_files() for name in file.types} & self._type_numbers.keys())
        if not names:
            return
        words = np.stack([lengths - [file.marked[name] for file in self.files] for name in names], 1).clip(0)
        # Held-out data that has a type under another name must score badly, and gets a warning of that.
        for other in self._type_numbers.keys() - set(names):
            has_other = [other in file.types for file in self.files]
            words[np.ix_(has_other, [are_alike(other, name) for name in names])] = 0
        bursts = np.stack(
            [self._bursts(texts, words[:, at], types == self._type_numbers[name]) for at, name in enumerate(names)], 1
        )
        is_auto = self.options.missing_types == "auto"
        missing = chance.find_missing_types(bursts, words, self._folders()) if is_auto else words > 0
        missing |= self._in_other_batches(names) & (words > 0)
        for file, row in zip(self.files, missing, strict=True):
            file.missing = [names[at] for at in np.flatnonzero(row) if names[at] not in file.types]

    def _find_added_types(self, findings: Findings) -> None:
        """Take the types that only corrections have as unknown elsewhere, unless chance may explain their absence."""
        known = self._uncorrected_types.union(*(file.types for file in self.files))
        for name in sorted(self._corrected_rows.keys() - known):
            rows = self._corrected_rows[name]
            if len(rows) >= chance.MIN_BURSTS or self.options.missing_types == "unknown":
                self._added_types.append(name)
                outcome = "is neither learnt nor scored in other text. If that has none, pass --missing_types absent"
            else:
                outcome = "all other text is taken to have none of. If it may have some, pass --missing_types unknown"
            detail = f"{quoted(name)}, which {outcome}. If the data names it otherwise, pass --label_map"
            place = Place(self._file_of(rows[0]).name, self._lines[rows[0]])
            findings.add("warning", "types that only corrections have", place, detail)

    def _in_other_batches(self, names: list[str]) -> Mask:
        """Tell for each file and type whether the type is another batch's. Batches that share no type need no test."""
        batches: list[set[str]] = []
        for types in {frozenset(file.types) for file in self.files if file.types}:
            sharing = [batch for batch in batches if batch & types]
            batches = [*(batch for batch in batches if not batch & types), set(types).union(*sharing)]
        counts = dict(zip(self._type_numbers, np.bincount(self._types).tolist(), strict=True))
        batches = [batch for batch in batches if sum(counts.get(name, 0) for name in batch) >= chance.MIN_BURSTS]
        batch_of = {name: number for number, batch in enumerate(batches) for name in batch}
        own = np.array([batch_of.get(min(file.types, default=""), -1) for file in self.files])[:, None]
        other = np.array([batch_of.get(name, -1) for name in names])
        return np.asarray((own >= 0) & (other >= 0) & (own != other))

    def _report_types(self, findings: Findings) -> None:
        """Say which types are unknown in which files, or refuse two names for what seems to be one type."""
        if self.options.missing_types == "auto" and self._refuse_two_names(findings):
            return
        groups = defaultdict(list)
        for file in self.files:
            if file.missing:
                groups[printable(", ".join(file.missing))].append(file.name)
        if not groups:
            return
        lacks = [f"{types} in {_name_files(files)}" for types, files in groups.items()]
        more = [f"others in {counted(len(lacks) - MAX_NAMED, 'more group')} of files"] if lacks[MAX_NAMED:] else []
        cause = "by --missing_types unknown" if self.options.missing_types == "unknown" else "beyond chance"
        message = (
            f"Some files lack types that others have. These are taken as unlabelled there ({cause}), and are neither "
            f"learnt nor scored as absent: {'; '.join(lacks[:MAX_NAMED] + more)}. If those files do hold no such "
            "entities, pass --missing_types absent."
        )
        findings.add("warning", MISSING_TYPES, Place(next(iter(groups.values()))[0]), message, is_whole_message=True)

    def _refuse_two_names(self, findings: Findings) -> bool:
        """Add a fault if training files name a type in two ways, and none has both. Return whether they do."""
        having = defaultdict(list)
        for file in self._training_files():
            for name in file.types:
                having[name].append(file)
        counts, new_names, seen = np.bincount(self._types), dict[str, str](), []
        names = sorted(having.keys() & self._type_numbers, key=lambda name: (-counts[self._type_numbers[name]], name))
        for usual, other in combinations(names, 2):
            if other in new_names or usual in new_names or not are_alike(usual, other):
                continue
            # LOC and GPE, or PRO and PRODUCT, may be two types that no file happens to have together.
            is_missing = any(b in file.missing for a, b in ((usual, other), (other, usual)) for file in having[a])
            if (is_missing or _are_one_word(usual, other)) and not any(usual in file.types for file in having[other]):
                new_names[other] = usual
                files = (_name_files([file.name for file in having[name]]) for name in (usual, other))
                seen.append("{0} is in {2}, and {1} in {3}".format(*map(printable, (usual, other)), *files))
        if new_names:
            mapped = {old: new_names.get(new, new) for old, new in self.options.new_types.items()} | new_names
            label_map = shlex.quote(printable(",".join(map("=".join, mapped.items()))))
            message = (
                f"{'; '.join(seen)}. No file has both. If they are one type, pass --label_map {label_map}. If they are "
                "two, pass --missing_types unknown, or --missing_types absent if every file was labelled for both."
            )
            findings.add("fault", TYPES_NAMED_TWICE, Place(having[next(iter(new_names))][0].name), message)
        return bool(new_names)


def _name_files(names: Sequence[str]) -> str:
    """Name some files for a message, or count them and name the first."""
    if len(names) <= MAX_NAMED:
        return ", ".join(names)
    return f"{counted(len(names), 'file')} ({', '.join(names[:MAX_NAMED])}, ...)"


def _merge(given: Marks, inferred: Marks) -> Marks:
    """Join a row's marks. No stretch reaches into a row that has marks of its own."""
    return given[0] or inferred[0], sorted({*(given[1] or ()), *(inferred[1] or ())}) or None


def _ranges(starts: Numbers, ends: Numbers, wanted: Numbers) -> Iterator[tuple[int, int]]:
    return zip(starts[wanted].tolist(), ends[wanted].tolist(), strict=True)


def _covered(starts: list[int], ends: list[int], positions: Numbers) -> Numbers:
    """Count the words of some sorted ranges that come before each position."""
    before = np.searchsorted(starts, positions)
    totals = np.cumsum([0, *np.subtract(ends, starts)])
    return np.asarray(totals[before] - (np.array([0, *ends])[before] - positions).clip(0))


def _are_one_word(*names: str) -> bool:
    """Tell whether two types are surely one word, as ORG and Organisation are."""
    short, long = sorted(("".join(filter(str.isalnum, name.casefold())) for name in names), key=len)
    return short == long or (long in _FULL_NAMES and long[:3] == short[:3])
