"""Checks across whole corpora for what would mislead a run, such as a leak between splits."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ner_trainer.console import counted
from ner_trainer.data.copies import Copies, Disagreement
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
    printable,
)
from ner_trainer.data.statistics import Statistics
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.data.corpus import Data, InMemory

HELD_OUT = ("validation", "test")


class CorpusCheck:
    """Statistics and duplicate detection over the records of several corpora, gathered as they are read."""

    def __init__(self, findings: Findings, options: ReadOptions) -> None:
        self.findings, self.options = findings, options
        self.corpora: list[Statistics] = []
        self.coverage, self.corrections = Coverage(options), Corrections(options)
        self._copies = Copies(self.coverage)

    def read(self, data: "list[Path] | InMemory", name: str, split: str | None) -> Iterator[Record]:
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


def check(sources: "Sequence[Data]", options: ReadOptions) -> CorpusCheck:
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
