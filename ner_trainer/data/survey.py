"""Statistics of corpora, gathered as they stream past, and warnings about what would mislead a training run."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ner_trainer.data.findings import Findings, Place, quoted
from ner_trainer.data.sentence import Sentence

RARE = 10  # entities of a type
SUSPICIOUSLY_LONG = 2000  # words


@dataclass
class Statistics:
    name: str
    split: str | None
    files: Counter[str] = field(default_factory=Counter)  # sentences in each
    documents: set[int] = field(default_factory=set)
    lengths: "array[int]" = field(default_factory=lambda: array("i"))
    tags: Counter[str] = field(default_factory=Counter)

    @property
    def types(self) -> dict[str, int]:
        return {tag[2:]: count for tag, count in sorted(self.tags.items()) if tag.startswith("B-")}

    def summary(self) -> dict[str, Any]:
        lengths = np.asarray(self.lengths or [0])
        median, p95, longest = np.percentile(lengths, [50, 95, 100], method="higher").tolist()
        return {
            "name": self.name,
            "split": self.split,
            "files": dict(self.files),
            "documents": len(self.documents),
            "sentences": len(self.lengths),
            "words": int(lengths.sum()),
            "entities": sum(self.types.values()),
            "types": self.types,
            "lengths": {"median": median, "p95": p95, "longest": longest},
        }


class Survey:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.corpora: list[Statistics] = []
        self._files: dict[str, int] = {}
        # Five numbers a sentence, so that millions fit: hashes of its words and its tags, its corpus, file and line.
        self._seen = array("q")

    def watch(self, sentences: Iterable[Sentence], name: str, split: str | None) -> Iterator[Sentence]:
        corpus, statistics = len(self.corpora), Statistics(name, split)
        self.corpora.append(statistics)
        for sentence in sentences:
            words, tags, document, file, line = sentence
            statistics.files[file] += 1
            statistics.documents.add(document)
            statistics.lengths.append(len(words))
            statistics.tags.update(tags)
            file_number = self._files.setdefault(file, len(self._files))
            self._seen.extend((hash(tuple(words)), hash(tuple(tags)), corpus, file_number, line))
            if len(words) > SUSPICIOUSLY_LONG:
                self._warn("very long sentences", Place(file, line), f"{len(words):,} words. Are breaks missing?")
            yield sentence

    def finish(self) -> None:
        """Add the warnings that take all the corpora to see."""
        if self._seen:
            self._compare_sentences()
            self._compare_types()

    def _compare_sentences(self) -> None:
        words, tags, corpus, file, line = np.asarray(self._seen).reshape(-1, 5).T
        _, firsts, group = np.unique(words, return_index=True, return_inverse=True)
        first, files = firsts[group], list(self._files)
        for kind, differs in (
            ("sentences that are in two splits", corpus != corpus[first]),
            ("sentences labelled in two ways", tags != tags[first]),
        ):
            for index in np.flatnonzero(differs):
                here, there = (Place(files[file[at]], int(line[at])) for at in (index, first[index]))
                self._warn(kind, here, f"the same words as {there}")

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

    def _warn(self, kind: str, place: Place, detail: str) -> None:
        self.findings.add("warning", kind, place, detail)
