"""The statistics of corpora, and warnings about what would mislead a run. `check` reads for these alone."""

import re
from array import array
from bisect import bisect
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ner_trainer.data.discovery import find_files, split_named
from ner_trainer.data.findings import UNREADABLE, Findings, Place, printable, quoted
from ner_trainer.data.reading import read_records
from ner_trainer.data.records import ReadOptions, Record, Sentence
from ner_trainer.errors import InputError

RARE = 10  # entities of a type
SUSPICIOUSLY_LONG = 2000  # words
_AT_ONCE = 2**16


@dataclass
class Statistics:
    name: str
    split: str | None
    files: Counter[str] = field(default_factory=Counter)  # sentences or pairs in each
    lengths: "array[int]" = field(default_factory=lambda: array("i"))  # of a pair, its longer text's
    documents: int = 0
    tags: Counter[str] = field(default_factory=Counter)
    scores: tuple[float, float] | None = None  # the lowest and the highest

    @property
    def types(self) -> dict[str, int]:
        return {tag[2:]: count for tag, count in sorted(self.tags.items()) if tag.startswith("B-")}

    def add(self, item: Record) -> tuple[Hashable, Hashable]:
        """Returns what makes two items the same, and how this one is labelled."""
        self.files[item.file] += 1
        if isinstance(item, Sentence):
            self.documents = max(self.documents, item.document + 1)
            self.lengths.append(len(item.tokens))
            self.tags.update(item.ner_tags)
            return tuple(item.tokens), tuple(item.ner_tags)
        self.lengths.append(max(len(item.sentence1.split()), len(item.sentence2.split())))
        if item.score is not None:
            known = (item.score, *(self.scores or ()))
            self.scores = min(known), max(known)
        return frozenset(item[:2]), str(item.score)

    def summary(self, task: str) -> dict[str, Any]:
        lengths = np.asarray(self.lengths or [0])
        median, p95, longest = np.percentile(lengths, [50, 95, 100], method="higher").tolist()
        counts: dict[str, Any] = {"pairs": len(self.lengths), "scores": self.scores}
        if task == "ner":
            counts = {"documents": self.documents, "sentences": len(self.lengths), "words": int(lengths.sum())}
            counts |= {"entities": sum(self.types.values()), "types": self.types}
        spread = {"median": median, "p95": p95, "longest": longest}
        return {"name": self.name, "split": self.split, "files": dict(self.files), **counts, "lengths": spread}


def first_copies(hashes: NDArray[np.int64]) -> NDArray[np.int32]:
    """For each, the index of the first that equals it. `np.unique` would take twice the memory."""
    order = np.argsort(hashes, kind="stable").astype(np.int32)
    ordered, first = hashes[order], np.empty_like(order)
    for start in range(0, len(order), _AT_ONCE):
        first[order[start : start + _AT_ONCE]] = order[np.searchsorted(ordered, ordered[start : start + _AT_ONCE])]
    return first


class CorpusCheck:
    def __init__(self, findings: Findings, options: ReadOptions) -> None:
        self.findings, self.options = findings, options
        self.corpora: list[Statistics] = []
        # 16 bytes an item, so that millions fit: hashes of its text and of its labels, and its line.
        self._texts, self._labels, self._lines = array("q"), array("I"), array("I")

    def watch(self, items: Iterable[Record], name: str, split: str | None) -> Iterator[Record]:
        self.corpora.append(statistics := Statistics(name, split))
        for item in items:
            text, labels = statistics.add(item)
            self._texts.append(hash(text))
            self._labels.append(hash(labels) % 2**32)
            self._lines.append(item.line)
            if (length := statistics.lengths[-1]) > SUSPICIOUSLY_LONG and isinstance(item, Sentence):
                self._warn("very long sentences", Place(item.file, item.line), f"{length:,} words. Are breaks missing?")
            yield item

    def finish(self) -> None:
        """Add the warnings that take all the corpora to see."""
        if self._texts:
            self._compare_items()
        if self._texts and self.options.task == "ner":
            self._compare_types()
            self._doubt_offsets()

    def _compare_items(self) -> None:
        first, labels = first_copies(np.asarray(self._texts)), np.asarray(self._labels)
        sizes = [len(corpus.lengths) for corpus in self.corpora]
        numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
        corpus = np.repeat(numbers, sizes)
        leaked, relabelled = corpus != corpus[first], labels != labels[first]
        if self.options.task == "pairs":  # another split may have another scale, or no scores
            relabelled &= ~leaked
        files = [(file, count) for corpus in self.corpora for file, count in corpus.files.items()]
        ends = list(accumulate(count for _, count in files))
        same = "texts" if self.options.task == "pairs" else "words"
        for kind, differs in (("that are in two splits", leaked), ("labelled in two ways", relabelled)):
            for index in np.flatnonzero(differs):
                here, there = (Place(files[bisect(ends, at)][0], self._lines[at]) for at in (index, first[index]))
                self._warn(f"{self.options.noun}s {kind}", here, f"the same {same} as {there}")

    def _compare_types(self) -> None:
        training = next((corpus for corpus in self.corpora if corpus.split == "train"), self.corpora[0])
        trained, spellings = training.types, dict[str, str]()
        for corpus in self.corpora:
            place = Place(corpus.name)
            if corpus.lengths and not corpus.types:
                self._warn("corpora without entities", place, "every tag is O")
            for name, count in corpus.types.items():
                if corpus is training and count < RARE:
                    self._warn("rare types", place, f"{quoted(name)} has {count}, too few to learn from")
                if trained and name not in trained:
                    self._warn("types absent from training", place, f"{quoted(name)} has {count:,}")
                if (usual := spellings.setdefault(re.sub(r"[\W_]", "", name.casefold()), name)) != name:
                    self._warn("types spelt in two ways", place, f"{quoted(name)} and {quoted(usual)}")

    def _doubt_offsets(self) -> None:
        entities = sum(sum(corpus.types.values()) for corpus in self.corpora)
        for repair in self.findings.of("repair"):
            if repair.kind == "words split at the edge of a span" and repair.count > max(entities / 2, RARE):
                detail = "most spans cut a word. Offsets count characters from 0, and an end is the one after the last"
                self._warn("offsets that seem to be wrong", repair.examples[0].place, detail)

    def _warn(self, kind: str, place: Place, detail: str) -> None:
        self.findings.add("warning", kind, place, detail)


def check(sources: Sequence[str], options: ReadOptions) -> CorpusCheck:
    """Each source is a corpus, or several if it is a folder of splits."""
    corpus_check = CorpusCheck(Findings(), options)
    corpora: list[tuple[str, str | None, list[Path]]] = []
    for source in dict.fromkeys(sources):
        try:
            by_split = find_files(source, options, corpus_check.findings)
        except InputError as error:
            corpus_check.findings.add("fault", UNREADABLE, Place(""), str(error))
            continue
        for split, files in by_split.items():
            name = str(files[0]) if len(files) == 1 else f"{source} ({split})" if split else source
            corpora.append((printable(name), split or split_named(Path(Path(source).name)), files))
    # The training data goes first, so that a leak is reported where it should be removed.
    for name, split, files in sorted(corpora, key=lambda corpus: corpus[1] != "train"):
        deque(corpus_check.watch(read_records(files, name, options, corpus_check.findings), name, split), maxlen=0)
    corpus_check.finish()
    return corpus_check
