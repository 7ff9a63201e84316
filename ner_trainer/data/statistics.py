"""The statistics of one corpus, gathered as it is read, for each kind of record; and the warnings that they lead to."""

import re
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import regex
from typing_extensions import Self

from ner_trainer.console import counted
from ner_trainer.data.records import Example, Findings, Pair, Place, Sentence, quoted
from ner_trainer.data.spans import (
    ANY_TYPE,
    Span,
    depths,
    max_disjoint,
    outermost,
    overlapping_pairs,
    to_nonspace_offsets,
)

MIN_ENTITIES_OF_A_TYPE = 10  # fewer get a warning
MAX_USUAL_WORDS = 2000  # a longer sentence gets a warning
# An entity may rightly end at a hyphen, a genitive's s or a Korean particle, or in TNFα, but seldom at a small letter.
_INSIDE_WORD = regex.compile(r"(?<=\p{L})(?!s\b|(?<=\p{Lu})\p{Ll}\b)\p{Ll}")


@dataclass
class Nesting:
    """Counts of how a corpus's entities overlap, and of how many a tagger could find. It is truthy if any overlap."""

    entities: int = 0
    nested: int = 0
    crossing_pairs: int = 0
    spans_with_several_types: int = 0
    greatest_depth: int = 1
    outermost: int = 0
    max_disjoint: int = 0

    def add(self, spans: list[Span]) -> None:
        """Count the overlaps among one sentence's entities."""
        pairs, levels = list(overlapping_pairs(spans)), depths(spans).values()
        self.entities += len(spans)
        self.nested += sum(level > 1 for level in levels)
        self.crossing_pairs += sum(kind == "crossing" for *_, kind in pairs)
        self.spans_with_several_types += len({span[:2] for span, _, kind in pairs if kind == "coincident"})
        self.greatest_depth = max([self.greatest_depth, *levels])
        self.outermost += len(outermost(spans) if pairs else spans)
        self.max_disjoint += max_disjoint(spans)

    def __bool__(self) -> bool:
        return self.outermost < self.entities

    def summary(self) -> dict[str, float]:
        """Return the counts, with the F1 of tagging only the outermost entities and the best F1 that tags can reach."""
        counts = dict(vars(self))
        found = {"outermost_f1": counts.pop("outermost"), "best_flat_f1": counts.pop("max_disjoint")}
        return counts | {name: 2 * count / (count + self.entities) for name, count in found.items()}


class Keys(NamedTuple):
    """What a record is compared with others by."""

    folded: Hashable  # its text, whatever the letter case and spacing
    exact: Hashable  # its text, with all that may rightly change its labels
    labels: Hashable  # None if it has none, or only a model's
    entities: int = 0
    labelling: "Labelling | None" = None  # of a sentence that has `labels`


class Labelling(NamedTuple):
    """What one copy of a sentence says of it. Offsets leave out spaces, since labels decide where raw text is cut."""

    entities: tuple[Span, ...] = ()
    unlabelled: tuple[Span, ...] = ()
    unlabelled_types: tuple[str, ...] = ()

    @classmethod
    def of(cls, words: list[str], spans: list[Span], ranges: Sequence[Sequence[int]], types: Sequence[str]) -> Self:
        """Convert a sentence's entities, and its unlabelled ranges of words and types."""
        unlabelled = [Span(start, end, ANY_TYPE) for start, end in ranges]
        return cls(
            tuple(to_nonspace_offsets(words, spans) if spans else ()),
            tuple(to_nonspace_offsets(words, unlabelled) if unlabelled else ()),
            tuple(types),
        )

    def denies(self, entities: Iterable[Span]) -> bool:
        """Tell whether this copy lacks any of these entities, though it was labelled for that type and those words."""
        return any(
            span.type not in self.unlabelled_types
            and not any(start < span.end and span.start < end for start, end, _ in self.unlabelled)
            for span in set(entities).difference(self.entities)
        )


def _fold(text: str) -> str:
    return "".join(text.casefold().split())


class Statistics(ABC):
    """The sizes, lengths and labels of one corpus."""

    measured: ClassVar[str]  # for messages: the text whose words `lengths` counts
    duplicate_key_name: ClassVar[str]  # for messages: what two duplicate records have in common
    labels_are_comparable: ClassVar[bool] = True  # whether a label means the same in every split
    has_one_answer: ClassVar[bool] = True  # whether two labellings of a text contradict each other

    def __init__(self, name: str, split: str | None, findings: Findings) -> None:
        self.name, self.split, self.findings = name, split, findings
        self.files: Counter[str] = Counter()  # the records in each
        self.lengths = array("i")
        self.tags: Counter[str] = Counter()
        self.types: Counter[str] = Counter()  # the entities of each
        self.nesting = Nesting()
        self.by_model = 0  # the records whose labels are a model's
        self.sources: list[dict[str, Any]] = []  # its files, grouped by the types that are unknown in them

    @abstractmethod
    def add(self, record: Any) -> Keys:
        """Count a record. Return the keys by which duplicates and their conflicts are found."""

    @abstractmethod
    def counts(self) -> dict[str, Any]:
        """Return the corpus's sizes by name, for JSON."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Return the corpus's sizes as phrases to print, such as "70 sentences"."""

    def warn_across_corpora(self, corpora: Sequence[Self]) -> None:  # noqa: B027
        """Warn of what shows only once all the corpora are read. This one is the training data."""

    def summary(self) -> dict[str, Any]:
        """Return all the statistics, for JSON."""
        median, p95, longest = np.percentile(self.lengths or [0], [50, 95, 100], method="higher").tolist()
        spread = {"median": median, "p95": p95, "longest": longest}
        fields = {"name": self.name, "split": self.split, "files": dict(self.files), **self.counts(), "lengths": spread}
        fields |= {"sources": self.sources} if self.sources else {}
        return fields | ({"nesting": self.nesting.summary()} if self.nesting else {})


class SentenceStatistics(Statistics):
    measured, duplicate_key_name = "a sentence", "words"
    documents = 0
    unlabelled_words = 0  # that the data itself marks
    inside_words = 0  # the entities of raw text that start or end before a small letter of a word

    def add(self, record: Sentence) -> Keys:
        """Count a sentence's words, tags and entities. Return its text and labels, for finding duplicates."""
        self.documents = max(self.documents, record.document + 1)
        self.lengths.append(length := len(record.tokens))
        self.tags.update(record.ner_tags)
        self.unlabelled_words += sum(end - first for first, end in record.unlabelled) if record.unlabelled else 0
        for span in (entities := record.entities):
            self.types[span.type] += 1
        for span in record.char_spans or ():
            self.inside_words += any(_INSIDE_WORD.match(record.text or "", edge) for edge in span[:2])
        if record.spans:
            self.nesting.add(record.spans)
        if length > MAX_USUAL_WORDS:
            self._warn("very long sentences", Place(record.file, record.line), f"{length:,} words. Are breaks missing?")
        # Labels decide where raw text is cut into words, so spaces do not count. Line breaks do: a model sees them.
        lines = record.text.strip().splitlines() if record.text and record.char_spans is not None else []
        letters = "".join("".join(record.tokens).split())
        exact = letters, tuple(len("".join(line.split())) for line in lines[:-1])
        if record.by_model:
            self.by_model += 1
            return Keys(letters.casefold(), exact, None, len(entities))
        labelling = Labelling.of(record.tokens, entities, record.unlabelled or (), record.unlabelled_types or ())
        return Keys(letters.casefold(), exact, labelling.entities, len(entities), labelling)

    def counts(self) -> dict[str, Any]:
        """Return the numbers of documents, sentences, words and entities, and the entities by type."""
        sizes = {"documents": self.documents, "sentences": len(self.lengths), "words": sum(self.lengths)}
        optional = {"by_model": self.by_model, "unlabelled_words": self.unlabelled_words}
        sizes |= {"entities": self.types.total()}
        return {**sizes, "types": dict(sorted(self.types.items()))} | {name: it for name, it in optional.items() if it}

    def describe(self) -> list[str]:
        """Return the counts as phrases, such as "12 sentences"."""
        sizes = list(map(counted, self.counts().values(), ("document", "sentence", "word", "entity")))
        sizes += [f"{counted(self.unlabelled_words, 'word')} that nobody labelled"] if self.unlabelled_words else []
        return sizes + ([f"{counted(self.by_model, 'sentence')} labelled by a model"] if self.by_model else [])

    def warn_across_corpora(self, corpora: Sequence[Self]) -> None:
        """Warn of missing, rare or misspelt entity types, and of offsets that mostly cut words."""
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
                if corpus is self and count < MIN_ENTITIES_OF_A_TYPE:
                    self._warn("rare types", place, f"{quoted(name)} has {count}, too few to learn from")
                if trained and name not in trained:
                    self._warn("types absent from training", place, f"{quoted(name)} has {count:,}")
                if (usual := spellings.setdefault(re.sub(r"[\W_]", "", name.casefold()), name)) != name:
                    self._warn("types spelt in two ways", place, f"{quoted(name)} and {quoted(usual)}")
            if corpus.inside_words > max(corpus.types.total() / 2, MIN_ENTITIES_OF_A_TYPE):
                detail = "most spans cut a word. Offsets count characters from 0, and an end is the one after the last"
                self._warn("offsets that seem to be wrong", place, detail)

    def _warn(self, kind: str, place: Place, detail: str) -> None:
        self.findings.add("warning", kind, place, detail)


class PairStatistics(Statistics):
    measured, duplicate_key_name = "the longer text", "texts"
    labels_are_comparable = False  # another split may have another scale, or no scores
    scores: tuple[float, float] | None = None  # the lowest and the highest
    negatives, noun = 0, "pair"

    def add(self, record: Pair) -> Keys:
        """Count a pair's length, score and negatives. Return its texts and score, for finding duplicates."""
        self.lengths.append(max(len(text.split()) for text in record[:2] if text))
        self.negatives += len(record.negatives or ())
        self.noun = "pair" if record.sentence2 else "single text"
        if record.score is not None:
            bounds = (record.score, *(self.scores or ()))
            self.scores = min(bounds), max(bounds)
        folded = frozenset(_fold(text or "") for text in record[:2])
        return Keys(folded, frozenset(record[:2]), None if record.score is None else str(record.score))

    def counts(self) -> dict[str, Any]:
        """Return the number of pairs, the range of their scores, and the number of any negatives."""
        return {"pairs": len(self.lengths), "scores": self.scores and list(self.scores)} | (
            {"negatives": self.negatives} if self.negatives else {}
        )

    def describe(self) -> list[str]:
        """Return the counts as phrases, such as "12 pairs" and "scores from 0 to 5"."""
        scores = "scores from {:g} to {:g}".format(*self.scores) if self.scores else "no scores"
        return [
            counted(len(self.lengths), self.noun),
            counted(self.negatives, "negative") if self.negatives else scores,
        ]


class ExampleStatistics(Statistics):
    measured, duplicate_key_name = "a source", "source"
    has_one_answer = False  # a source may have several good targets
    longest_target = 0

    def add(self, record: Example) -> Keys:
        """Count the words of a source and its target. Return both, for finding duplicates."""
        self.lengths.append(len(record.source.split()))
        self.longest_target = max(self.longest_target, len(record.target.split()))
        return Keys(_fold(record.source), record.source, _fold(record.target))

    def counts(self) -> dict[str, Any]:
        """Return the number of examples, and the words in the longest target."""
        return {"examples": len(self.lengths), "longest_target": self.longest_target}

    def describe(self) -> list[str]:
        """Return the counts as phrases, such as "12 examples"."""
        return [counted(len(self.lengths), "example"), f"targets of up to {counted(self.longest_target, 'word')}"]
