"""Checks across whole corpora for what would mislead a run: leaks, conflicting labels, and two labellings.

A source is a folder, a file, an annotator or a document. Boilerplate and retweets recur in any corpus, with the odd
conflict, so two sources count only if they share much of their text.
"""

from __future__ import annotations

import os
import sys
from array import array
from bisect import bisect, bisect_left
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ner_trainer.console import counted
from ner_trainer.data.corrections import Corrections
from ner_trainer.data.coverage import Coverage
from ner_trainer.data.discovery import find_files, paths_in, require_table, split_of_name
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import (
    IF_REVIEWED,
    MODEL_AS_GOLD,
    OVERLAPPING_SPANS,
    OVERLAPS_DROPPED,
    TWO_LABELLINGS,
    UNREADABLE,
    Findings,
    Level,
    Place,
    ReadOptions,
    Record,
    Sentence,
    printable,
    quoted,
)
from ner_trainer.data.spans import ANY_TYPE, Span
from ner_trainer.data.statistics import Keys, Labelling, Statistics
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.data.corpus import Data, InMemory

HELD_OUT = ("validation", "test")


MAX_COPIES = 5  # a text that occurs more often is boilerplate
MIN_TEXTS, MIN_WORDS = 3, 50  # sources must share one or the other
# These are shares of the smaller source's words, boilerplate aside.
COPY = 0.9  # one source is a copy of the other, and a single conflict counts
MUCH = 0.25  # the conflicts count if they are more than strays
PART, MIN_TEXTS_OF_PART = 0.05, 20  # so they do between files or annotators, who may share a sample
MIN_CONFLICTS, MIN_CONFLICT_RATE = 2, 0.03  # more than strays, among the shared texts

_HASHES_AT_ONCE = 2**16
_NO_LABELS = 0
_COUNTS = 16  # a hash of labels, modulo this, is their number of entities
_NO_SOURCE = -1

Rows = NDArray[np.int32]
Mask = NDArray[np.bool_]


class CorpusCheck:
    """Statistics and duplicate detection over the records of several corpora, gathered as they are read."""

    def __init__(self, findings: Findings, options: ReadOptions) -> None:
        self.findings, self.options = findings, options
        self.corpora: list[Statistics] = []
        self.coverage, self.corrections = Coverage(options), Corrections(options)
        self._copies = Copies(self.coverage)

    def read(self, data: list[Path] | InMemory, name: str, split: str | None) -> Iterator[Record]:
        """Yield one corpus's records, adding each to the statistics and the duplicate check."""
        options = self.options.held_out if split in HELD_OUT else self.options
        records = read_records(data, name, options, self.findings, self.corrections)
        self.corpora.append(statistics := KINDS[self.options.noun].statistics(name, split, self.findings))
        for record in self.coverage.watch(records, is_held_out=split in HELD_OUT):
            statistics.files[record.file] += 1
            self._copies.add(record, statistics.add(record), len(self.corpora) - 1)
            yield record

    def finish(self, level: Level = "fault") -> None:
        """Add the findings that need all the corpora to have been read. `level` is that of labels which are no gold."""
        if not any(corpus.lengths for corpus in self.corpora):
            return
        training = next((corpus for corpus in self.corpora if corpus.split == "train"), self.corpora[0])
        self.coverage.decide(self.findings)
        self.corrections.report(self.findings)
        for number, corpus in enumerate(self.corpora):
            corpus.sources = self.coverage.sources(number)
            if corpus.by_model and corpus.split in HELD_OUT:
                self.findings.add(level, MODEL_AS_GOLD, Place(corpus.name), _describe_model_labels(corpus))
        self._report_copies(training, level)
        training.warn_across_corpora(self.corpora)

    def _report_copies(self, training: Statistics, level: Level) -> None:
        """Report records that are in two splits or are labelled in two ways, and sources that disagree."""
        copies, noun = self._copies, self.options.noun
        is_held_out = [corpus.split in HELD_OUT for corpus in self.corpora]
        scales = [0 if training.labels_are_comparable else held * (n + 1) for n, held in enumerate(is_held_out)]
        for kind, find in (
            ("that are in two splits", copies.leaks),
            ("labelled in two ways", partial(copies.conflicts, scales)),
        ):
            for here, there in find():
                detail = f"the same {training.duplicate_key_name} as {copies.place(there)}"
                self.findings.add("warning", f"{noun}s {kind}", copies.place(here), detail)
        if training.has_one_answer:
            words = np.concatenate([corpus.lengths for corpus in self.corpora])
            for found in copies.disagreements(scales, is_held_out, words):
                self.findings.add(level, TWO_LABELLINGS, copies.place(found.second), self._describe(found))

    def _describe(self, found: Disagreement) -> str:
        """Say where two sources disagree, and what to do."""
        first, second = (self._copies.describe(row) for row in (found.first, found.second))
        others = {"pair": ", or average their scores", "sentence": ", or pass a review page's file as --corrections"}
        otherwise = others.get(self.options.noun, "")
        return (
            f"Two sources label the same {counted(found.shared, self.options.noun)}, {found.conflicts:,} of them "
            f"differently, as at {first} and {second}. Keep one labelling of each: delete the shared records from one "
            f"source, the older one if the other corrects it{otherwise}. "
            "`ner-trainer check --json` lists the conflicts."
        )


def _describe_model_labels(corpus: Statistics) -> str:
    """Say why a model's labels cannot be validation or test data, and what to do."""
    return (
        f"{corpus.name} is {corpus.split} data, but a model labelled {counted(corpus.by_model, 'sentence')} of it, so "
        f"it can give no score. Correct them in an annotation tool, or pass them as --train_file. {IF_REVIEWED}."
    )


def check(sources: Sequence[Data], options: ReadOptions) -> CorpusCheck:
    """Read the sources only for their findings and statistics. Each is a corpus, or a folder of splits."""
    findings = Findings()
    corpus_check = CorpusCheck(findings, options)
    corpora: list[tuple[str, str | None, list[Path] | InMemory]] = []
    seen: set[str] = set()
    sources = [part for source in sources for part in (paths_in(source) or (source,))]
    for number, given in enumerate(sources, start=1):
        if not isinstance(given, str | os.PathLike):
            name = "the data set" if len(sources) == 1 else f"data set {number}"
            corpora.append((name, None, require_table(given, name)))
            continue
        if (source := os.fspath(given)) in seen:
            continue
        seen.add(source)
        try:
            by_split = find_files(source, options, findings)
        except InputError as error:
            findings.add("fault", UNREADABLE, Place(""), str(error))
            continue
        for split, files in by_split.items():
            name = str(files[0]) if len(files) == 1 else f"{source} ({split})" if split else source
            corpora.append((printable(name), split or split_of_name(Path(Path(source).name)), files))
    # The training data goes first, so that a leak is reported where it should be removed.
    for name, split, data in sorted(corpora, key=lambda corpus: corpus[1] != "train"):
        deque(corpus_check.read(data, name, split), maxlen=0)
    corpus_check.finish()
    if options.on_overlap != "keep" and (findings.get(OVERLAPPING_SPANS) or findings.get(OVERLAPS_DROPPED)):
        # The user needs the number of overlaps to choose what to do, so read again with them kept.
        nesting = {
            corpus.name: corpus.nesting for corpus in check(sources, replace(options, on_overlap="keep")).corpora
        }
        for corpus in corpus_check.corpora:
            corpus.nesting = nesting.get(corpus.name, corpus.nesting)
    return corpus_check


class Disagreement(NamedTuple):
    """Two sources that label the same texts differently: the rows of their first conflict, and counts of texts."""

    first: int
    second: int
    shared: int
    conflicts: int


class _Links(NamedTuple):
    """Each labelled row that repeats a text, with the last labelled row before it that has that text."""

    later: Rows
    earlier: Rows
    differs: Mask

    def only(self, wanted: NDArray[Any]) -> _Links:
        return _Links(self.later[wanted], self.earlier[wanted], self.differs[wanted])


class Copies:
    """The hashes and places of records, in 32 bytes each and 16 an entity, so that millions fit.

    Two copies differ only in what both were labelled for, by their own marks and by those of `coverage`.
    """

    def __init__(self, coverage: Coverage) -> None:
        self._coverage, self._has_marks = coverage, False
        self._span_rows, self._spans = array("i"), array("i")  # a span is a start, an end and the number of a kind
        self._kinds: dict[tuple[int, str], int] = {}  # a field of `Labelling`, and a type
        self._folded, self._exact, self._labels = array("q"), array("q"), array("I")
        self._lines, self._documents, self._annotators = array("I"), array("i"), array("i")
        self._annotator_numbers: dict[str, int] = {}
        self._files: list[tuple[int, str]] = []  # the corpus and the name of each run of rows
        self._file_starts: list[int] = []

    def add(self, record: Record, keys: Keys, corpus: int) -> None:
        """Note a record of the corpus with this number."""
        if not self._files or self._files[-1] != (corpus, record.file):
            self._files.append((corpus, record.file))
            self._file_starts.append(len(self._lines))
        self._folded.append(hash(keys.folded))
        self._exact.append(hash(keys.exact))
        digest = (1 + hash(keys.labels) % 2**27) * _COUNTS + keys.entities % _COUNTS
        self._labels.append(_NO_LABELS if keys.labels is None else digest)
        if keys.labelling and any(keys.labelling):
            self._add_spans(keys.labelling)
        self._lines.append(record.line)
        document = annotator = _NO_SOURCE
        if isinstance(record, Sentence):
            document = record.document if record.in_document else document
            if record.annotator:
                annotator = self._annotator_numbers.setdefault(record.annotator, len(self._annotator_numbers))
        self._documents.append(document)
        self._annotators.append(annotator)

    def _add_spans(self, labelling: Labelling) -> None:
        """Keep the next row's labels, since which of its types are unknown is decided only at the end."""
        entities, unlabelled, types = labelling
        self._has_marks = self._has_marks or bool(unlabelled or types)
        for field, spans in enumerate((entities, unlabelled, [Span(0, 0, name) for name in types])):
            for start, end, name in spans:
                self._span_rows.append(len(self._lines))
                self._spans.extend((start, end, self._kinds.setdefault((field, name), len(self._kinds))))

    def _differ(self, rows: Rows, others: Rows) -> Mask:
        """Tell for each row whether its labels contradict those of the other row."""
        labels, kinds = np.asarray(self._labels), list(self._kinds)
        differs: Mask = labels[rows] != labels[others]
        if self._has_marks or self._coverage.has_marks():
            for at in np.flatnonzero(differs):
                one, other = (self._labelling(int(row), kinds) for row in (rows[at], others[at]))
                differs[at] = one.denies(other.entities) or other.denies(one.entities)
        return differs

    def _labelling(self, row: int, kinds: list[tuple[int, str]]) -> Labelling:
        """Return a row's labels, with all that is unknown in it."""
        entities, unlabelled, types = fields = list[Span](), list[Span](), list[Span]()
        for at in range(bisect_left(self._span_rows, row), bisect(self._span_rows, row)):
            start, end, kind = self._spans[3 * at : 3 * at + 3]
            fields[kinds[kind][0]].append(Span(start, end, kinds[kind][1]))
        stretches, missing = self._coverage.inferred(row)
        for first, _ in stretches or ():  # its words are not kept, so it is taken to reach the nearest entity
            before = Span(0, min((span.start for span in entities), default=sys.maxsize), ANY_TYPE)
            unlabelled.append(Span(max(span.end for span in entities), sys.maxsize, ANY_TYPE) if first else before)
        return Labelling(tuple(entities), tuple(unlabelled), (*(span.type for span in types), *(missing or ())))

    def place(self, row: int) -> Place:
        return Place(self._files[bisect(self._file_starts, row) - 1][1], self._lines[row])

    def describe(self, row: int) -> str:
        """Name a row's place, with its annotator if it has one."""
        number = self._annotators[row]
        name = "" if number == _NO_SOURCE else f" (by {quoted(list(self._annotator_numbers)[number])})"
        return f"{self.place(row)}{name}"

    def leaks(self) -> Iterator[tuple[int, int]]:
        """Yield each row whose text first occurs in another corpus, with the row there."""
        first, corpus = _first_occurrences(np.asarray(self._folded)), self._by_file([it for it, _ in self._files])
        return ((int(row), int(first[row])) for row in np.flatnonzero(corpus != corpus[first]))

    def conflicts(self, scales: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield each row that is labelled otherwise than an earlier copy, with that copy.

        Only corpora with equal `scales` are compared. Letter case can make or unmake a name, as in "US" and "us", so
        copies that differ in case or line breaks conflict only if they have equally many entities.
        """
        labels, rows = np.asarray(self._labels), np.arange(len(self._labels), dtype=np.int32)
        earlier = self._first_labelled(self._folded, scales)
        is_variant = self._differ(rows, earlier) & (labels % _COUNTS == labels[earlier] % _COUNTS)
        exact = self._first_labelled(self._exact, scales)
        np.copyto(earlier, exact, where=(differs := self._differ(rows, exact)))
        return ((int(row), int(earlier[row])) for row in np.flatnonzero(differs | is_variant))

    def disagreements(self, scales: Sequence[int], is_held_out: Sequence[bool], words: Rows) -> list[Disagreement]:
        """List the pairs of sources that disagree, of the widest kind that has any. `words` are each row's."""
        texts = self._first_labelled(self._exact, scales)
        links = self._links(texts)
        if not links.differs.any():
            return []
        corpus = self._by_file([number for number, _ in self._files])
        held_out = np.asarray(is_held_out)[corpus]
        crosses = (corpus[links.later] != corpus[links.earlier]) & (held_out[links.later] | held_out[links.earlier])
        words = np.where(np.asarray(self._labels) == _NO_LABELS, 0, words)
        files = self._by_file(_numbered(self._files))
        for sources, may_share_part in (
            (np.asarray(self._annotators), True),
            (files, True),
            (self._by_file(_numbered([(number, PurePath(name).parent) for number, name in self._files])), False),
        ):
            if found := _compare_sources(sources, texts, words, links, crosses, may_share_part=may_share_part):
                return found
        # Each corpus numbers its documents from 0. A document that is also held out is only a leak.
        documents = np.asarray(self._documents)
        documents = np.where(documents == _NO_SOURCE, _NO_SOURCE, documents * len(scales) + corpus)
        links = links.only(~crosses & (documents[links.later] != documents[links.earlier]))
        return _compare_sources(documents, texts, words, links, np.zeros_like(links.differs), may_share_part=False)

    def _by_file(self, values: Sequence[int]) -> Rows:
        """Spread a number for each file over its rows."""
        return np.repeat(np.array(values, np.int32), np.diff([*self._file_starts, len(self._lines)]))

    def _first_labelled(self, hashes: array[int], scales: Sequence[int]) -> Rows:
        """Return for each labelled row the first one of its scale with an equal hash, and for any other row itself."""
        keys = np.asarray(hashes) + self._by_file([scales[corpus] for corpus, _ in self._files])
        unlabelled = np.flatnonzero(np.asarray(self._labels) == _NO_LABELS)
        keys[unlabelled] = unlabelled
        return _first_occurrences(keys)

    def _links(self, texts: Rows) -> _Links:
        """Link each copy to the one before it, which keeps the work linear however often a text recurs."""
        order = np.argsort(texts, kind="stable").astype(np.int32)
        repeats = np.flatnonzero(texts[order[1:]] == texts[order[:-1]])
        later, earlier = order[repeats + 1], order[repeats]
        return _Links(later, earlier, self._differ(later, earlier))


def _compare_sources(
    sources: Rows, texts: Rows, words: Rows, links: _Links, crosses: Mask, *, may_share_part: bool
) -> list[Disagreement]:
    """List the pairs of sources that disagree. `crosses` marks the links into a held-out split."""
    known = (sources[links.later] != _NO_SOURCE) & (sources[links.earlier] != _NO_SOURCE)
    links, crosses = links.only(known), crosses[known]
    if not links.differs.any():
        return []
    # A text counts once in each source, and once in each pair of them.
    is_first = _first_occurrences((sources.astype(np.int64) << 32) + texts) == np.arange(len(texts))
    is_first &= sources != _NO_SOURCE
    is_rare = np.bincount(texts)[texts] <= MAX_COPIES
    ends = sources[links.earlier], sources[links.later]
    pairs, pair_of = np.unique((np.minimum(*ends).astype(np.int64) << 32) + np.maximum(*ends), return_inverse=True)
    one, other, text_of = pairs >> 32, pairs % 2**32, texts[links.later]
    same = _first_occurrences((pair_of.astype(np.int64) << 32) + text_of)
    counts, conflicts = same == np.arange(len(same)), np.bincount(same, links.differs, len(same)) > 0

    def total(wanted: Mask, weights: Rows | None = None) -> NDArray[Any]:
        """Count these links, or sum their weights, for each pair of sources."""
        return np.bincount(pair_of[wanted], None if weights is None else weights[wanted], len(pairs))

    def share(among: Mask) -> NDArray[Any]:
        """Return for each pair how much of the smaller source's rows `among` it shares, or 0 if they are too few."""
        sizes = np.bincount(sources[is_first & among], words[is_first & among], sources.max() + 1)
        shared = total(wanted := counts & among[links.later], words[links.later])
        is_enough = (total(wanted) >= MIN_TEXTS) | (shared >= MIN_WORDS)
        return np.where(is_enough, shared / np.minimum(sizes[one], sizes[other]).clip(1), 0)

    def are_many(wanted: Mask) -> NDArray[Any]:
        return np.asarray(total(wanted & conflicts) >= np.maximum(MIN_CONFLICTS, MIN_CONFLICT_RATE * total(wanted)))

    # A source may repeat itself, and a test file may overlap training, so only two others can be copies.
    are_peers, rare = (one != other) & (total(crosses) == 0), counts & is_rare[links.later]
    of_all, of_rare = share(np.ones_like(is_rare)), share(is_rare)
    is_copy = are_peers & ((of_rare >= COPY) | (of_all == 1))
    shares_part = are_peers & may_share_part & (of_rare >= PART) & (total(rare) >= MIN_TEXTS_OF_PART)
    shares_much = of_rare >= np.where(total(crosses) > 0, COPY, MUCH)
    refused = is_copy | ((of_all >= COPY) & are_many(counts)) | ((shares_much | shares_part) & are_many(rare))
    examples = np.flatnonzero(links.differs & refused[pair_of])
    examples = examples[np.unique(pair_of[examples], return_index=True)[1]]
    shared, differing = total(counts), total(conflicts)
    return [
        Disagreement(*map(int, (links.earlier[at], links.later[at], shared[pair_of[at]], differing[pair_of[at]])))
        for at in examples
    ]


def _numbered(keys: Sequence[Hashable]) -> list[int]:
    """Give equal keys one number, counting from 0."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _first_occurrences(hashes: NDArray[Any]) -> Rows:
    """Return for each hash the index of the first equal one. `np.unique` would take twice the memory."""
    order = np.argsort(hashes, kind="stable").astype(np.int32)
    ordered, first = hashes[order], np.empty_like(order)
    for start in range(0, len(order), _HASHES_AT_ONCE):
        part = slice(start, start + _HASHES_AT_ONCE)
        first[order[part]] = order[np.searchsorted(ordered, ordered[part])]
    return first
