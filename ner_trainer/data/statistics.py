"""What is counted of one corpus as it streams past, for each kind of record."""

import re
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from ner_trainer.console import counted
from ner_trainer.data.offsets import SPLIT_WORDS
from ner_trainer.data.records import Example, Findings, Pair, Place, Record, RecordId, Sentence, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, depths, most_apart, outermost, overlapping_pairs

MIN_UNLABELLED = 10  # records in a row
RARE = 10  # entities of a type
SUSPICIOUSLY_LONG = 2000  # words


@dataclass
class Nesting:
    """How a corpus's entities overlap, and what that costs a tagger. It is true if any do."""

    entities: int = 0
    nested: int = 0
    crossing_pairs: int = 0
    spans_with_several_types: int = 0
    greatest_depth: int = 1
    outermost: int = 0
    most_apart: int = 0

    def add(self, spans: list[Span]) -> None:
        pairs, levels = list(overlapping_pairs(spans)), depths(spans).values()
        self.entities += len(spans)
        self.nested += sum(level > 1 for level in levels)
        self.crossing_pairs += sum(kind == "crossing" for *_, kind in pairs)
        self.spans_with_several_types += len({span[:2] for span, _, kind in pairs if kind == "coincident"})
        self.greatest_depth = max([self.greatest_depth, *levels])
        self.outermost += len(outermost(spans) if pairs else spans)
        self.most_apart += most_apart(spans)

    def __bool__(self) -> bool:
        return self.outermost < self.entities

    def summary(self) -> dict[str, float]:
        counts = dict(vars(self))
        found = {"outermost_f1": counts.pop("outermost"), "best_flat_f1": counts.pop("most_apart")}
        return counts | {name: 2 * count / (count + self.entities) for name, count in found.items()}


class Statistics(ABC):
    measured: ClassVar[str]  # what `lengths` counts the words of
    compared: ClassVar[str]  # what two records that are the same have in common
    labels_span_splits: ClassVar[bool] = True  # whether a label means the same in every split

    def __init__(self, name: str, split: str | None, findings: Findings) -> None:
        self.name, self.split, self.findings = name, split, findings
        self.files: Counter[str] = Counter()  # the records in each
        self.lengths = array("i")
        self.tags: Counter[str] = Counter()
        self.types: Counter[str] = Counter()  # the entities of each
        self.nesting = Nesting()

    @abstractmethod
    def add(self, record: Any) -> tuple[Hashable, Hashable]:
        """Returns what makes two records the same, and how this one is labelled."""

    @abstractmethod
    def counts(self) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> list[str]: ...

    def compare(self, corpora: Sequence[Self]) -> None:  # noqa: B027
        """Warn of what it takes all the corpora to see. This one is the training data."""

    def summary(self) -> dict[str, Any]:
        median, p95, longest = np.percentile(self.lengths or [0], [50, 95, 100], method="higher").tolist()
        spread = {"median": median, "p95": p95, "longest": longest}
        known = {"name": self.name, "split": self.split, "files": dict(self.files), **self.counts(), "lengths": spread}
        return known | ({"nesting": self.nesting.summary()} if self.nesting else {})


class SentenceStatistics(Statistics):
    measured, compared, documents = "a sentence", "words", 0

    def add(self, record: Sentence) -> tuple[Hashable, Hashable]:
        self.documents = max(self.documents, record.document + 1)
        self.lengths.append(length := len(record.tokens))
        self.tags.update(record.ner_tags)
        for span in (entities := record.entities):
            self.types[span.type] += 1
        if record.spans:
            self.nesting.add(record.spans)
        if length > SUSPICIOUSLY_LONG:
            self._warn("very long sentences", Place(record.file, record.line), f"{length:,} words. Are breaks missing?")
        return tuple(record.tokens), tuple(entities)

    def counts(self) -> dict[str, Any]:
        sizes = {"documents": self.documents, "sentences": len(self.lengths), "words": sum(self.lengths)}
        return {**sizes, "entities": self.types.total(), "types": dict(sorted(self.types.items()))}

    def describe(self) -> list[str]:
        return list(map(counted, self.counts().values(), ("document", "sentence", "word", "entity")))

    def compare(self, corpora: Sequence[Self]) -> None:
        trained, spellings = self.types, dict[str, str]()
        for corpus in corpora:
            place = Place(corpus.name)
            if corpus.lengths and not corpus.types:
                self._warn("corpora without entities", place, "every tag is O")
            if corpus.tags.total() > 100 and "O" not in corpus.tags:
                detail = (
                    f"if {quoted(corpus.tags.most_common(1)[0][0][2:])} means none, drop it with --label_map TYPE=O"
                )
                self._warn("corpora in which every word is an entity", place, detail)
            for name, count in sorted(corpus.types.items()):
                if corpus is self and count < RARE:
                    self._warn("rare types", place, f"{quoted(name)} has {count}, too few to learn from")
                if trained and name not in trained:
                    self._warn("types absent from training", place, f"{quoted(name)} has {count:,}")
                if (usual := spellings.setdefault(re.sub(r"[\W_]", "", name.casefold()), name)) != name:
                    self._warn("types spelt in two ways", place, f"{quoted(name)} and {quoted(usual)}")
        entities = sum(corpus.types.total() for corpus in corpora)
        if (cuts := self.findings.get(SPLIT_WORDS)) and cuts.count > max(entities / 2, RARE):
            detail = "most spans cut a word. Offsets count characters from 0, and an end is the one after the last"
            self._warn("offsets that seem to be wrong", cuts.examples[0].place, detail)

    def _warn(self, kind: str, place: Place, detail: str) -> None:
        self.findings.add("warning", kind, place, detail)


class PairStatistics(Statistics):
    measured, compared = "the longer text", "texts"
    labels_span_splits = False  # another split may have another scale, or no scores
    scores: tuple[float, float] | None = None  # the lowest and the highest
    negatives, noun = 0, "pair"

    def add(self, record: Pair) -> tuple[Hashable, Hashable]:
        self.lengths.append(max(len(text.split()) for text in record[:2] if text))
        self.negatives += len(record.negatives or ())
        self.noun = "pair" if record.sentence2 else "single text"
        if record.score is not None:
            known = (record.score, *(self.scores or ()))
            self.scores = min(known), max(known)
        return frozenset(record[:2]), str(record.score)

    def counts(self) -> dict[str, Any]:
        return {"pairs": len(self.lengths), "scores": self.scores and list(self.scores)} | (
            {"negatives": self.negatives} if self.negatives else {}
        )

    def describe(self) -> list[str]:
        scores = "scores from {:g} to {:g}".format(*self.scores) if self.scores else "no scores"
        return [
            counted(len(self.lengths), self.noun),
            counted(self.negatives, "negative") if self.negatives else scores,
        ]


class ExampleStatistics(Statistics):
    measured, compared, longest_target = "a source", "source", 0

    def add(self, record: Example) -> tuple[Hashable, Hashable]:
        self.lengths.append(len(record.source.split()))
        self.longest_target = max(self.longest_target, len(record.target.split()))
        return record.source, record.target

    def counts(self) -> dict[str, Any]:
        return {"examples": len(self.lengths), "longest_target": self.longest_target}

    def describe(self) -> list[str]:
        return [counted(len(self.lengths), "example"), f"targets of up to {counted(self.longest_target, 'word')}"]


class Ending:
    """Tools export what nobody has labelled yet as if it had no entities, and that is usually the end of a file."""

    def __init__(self) -> None:
        self.line = self.records = self.labelled = self.last_labelled = self.line_after = 0
        self.id: RecordId | None = None

    def note(self, record: Record) -> None:
        # A document's sentences share an id or a line, and count once. A JSON array may have all its records on line 1.
        if (record.line != self.line or record.line == 1) and (record.id is None or record.id != self.id):
            self.line, self.id, self.records = record.line, record.id, self.records + 1
            if self.records == self.last_labelled + 1:
                self.line_after = record.line
        has_entities = isinstance(record, Sentence) and record.ner_tags.count("O") < len(record.ner_tags)
        if has_entities and self.last_labelled < self.records:
            self.labelled, self.last_labelled = self.labelled + 1, self.records

    def warn_if_unlabelled(self, source: Source) -> None:
        run, usual_share = self.records - self.last_labelled, self.labelled / (self.last_labelled + 1)
        if run >= MIN_UNLABELLED and (1 - usual_share) ** run < 1e-4 and source.options.role != "predicted":
            detail = f"the last {run:,} records have no entities. If nobody has labelled them, remove them"
            source.findings.add("warning", "files that end without labels", source.place(self.line_after), detail)
