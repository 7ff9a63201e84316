"""Checks across whole corpora for what would mislead a run, such as a leak between splits."""

import os
from array import array
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import PathLike
from ner_trainer.data.discovery import find_files, require_table, split_of_name
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import (
    OVERLAPPING_SPANS,
    OVERLAPS_DROPPED,
    UNREADABLE,
    Findings,
    Place,
    ReadOptions,
    Record,
    printable,
)
from ner_trainer.data.statistics import Statistics
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.data.corpus import InMemory

_HASHES_AT_ONCE = 2**16


class CorpusCheck:
    """Statistics and duplicate detection over the records of several corpora, gathered as they are read."""

    def __init__(self, findings: Findings, options: ReadOptions) -> None:
        self.findings, self.options = findings, options
        self.corpora: list[Statistics] = []
        # 16 bytes a record, so that millions fit: hashes of its text and of its labels, and its line.
        self._texts, self._labels, self._lines = array("q"), array("I"), array("I")

    def watch(self, records: Iterable[Record], name: str, split: str | None) -> Iterator[Record]:
        """Yield one corpus's records unchanged, adding each to the statistics and the duplicate check."""
        self.corpora.append(statistics := KINDS[self.options.noun].statistics(name, split, self.findings))
        for record in records:
            statistics.files[record.file] += 1
            text, labels = statistics.add(record)
            self._texts.append(hash(text))
            self._labels.append(hash(labels) % 2**32)
            self._lines.append(record.line)
            yield record

    def finish(self) -> None:
        """Add the warnings that need all the corpora to have been read."""
        if self._texts:
            training = next((corpus for corpus in self.corpora if corpus.split == "train"), self.corpora[0])
            self._warn_of_duplicates(training)
            training.warn_across_corpora(self.corpora)

    def _warn_of_duplicates(self, training: Statistics) -> None:
        """Warn of records that are in two splits, or that are labelled in two ways."""
        first, labels = _first_occurrences(np.asarray(self._texts)), np.asarray(self._labels)
        sizes = [len(corpus.lengths) for corpus in self.corpora]
        numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
        corpus = np.repeat(numbers, sizes)
        leaked, relabelled = corpus != corpus[first], labels != labels[first]
        if not training.labels_are_comparable:
            relabelled &= ~leaked
        files = [(file, count) for corpus in self.corpora for file, count in corpus.files.items()]
        ends = list(accumulate(count for _, count in files))
        for kind, differs in (("that are in two splits", leaked), ("labelled in two ways", relabelled)):
            for index in np.flatnonzero(differs):
                here, there = (Place(files[bisect(ends, at)][0], self._lines[at]) for at in (index, first[index]))
                detail = f"the same {training.duplicate_key_name} as {there}"
                self.findings.add("warning", f"{self.options.noun}s {kind}", here, detail)


def check(sources: "Sequence[PathLike | InMemory]", options: ReadOptions) -> CorpusCheck:
    """Read the sources only for their findings and statistics. Each is a corpus, or a folder of splits."""
    findings = Findings()
    corpus_check = CorpusCheck(findings, options)
    corpora: list[tuple[str, str | None, list[Path] | InMemory]] = []
    seen: set[str] = set()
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
        records = read_records(data, name, options if split in (None, "train") else options.held_out, findings)
        deque(corpus_check.watch(records, name, split), maxlen=0)
    corpus_check.finish()
    if options.on_overlap != "keep" and (findings.get(OVERLAPPING_SPANS) or findings.get(OVERLAPS_DROPPED)):
        # The user needs the number of overlaps to choose what to do, so read again with them kept.
        nesting = {
            corpus.name: corpus.nesting for corpus in check(sources, replace(options, on_overlap="keep")).corpora
        }
        for corpus in corpus_check.corpora:
            corpus.nesting = nesting.get(corpus.name, corpus.nesting)
    return corpus_check


def _first_occurrences(hashes: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return for each hash the index of the first equal one. `np.unique` would take twice the memory."""
    order = np.argsort(hashes, kind="stable").astype(np.int32)
    ordered, first = hashes[order], np.empty_like(order)
    for start in range(0, len(order), _HASHES_AT_ONCE):
        part = slice(start, start + _HASHES_AT_ONCE)
        first[order[part]] = order[np.searchsorted(ordered, ordered[part])]
    return first
