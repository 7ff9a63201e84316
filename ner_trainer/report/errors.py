"""MERGED."""

import heapq
import os
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import yaml
from datasets import Dataset

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, log, silenced
from ner_trainer.data.corpus import column, entities_in
from ner_trainer.data.spans import Span, outermost, overlapping_pairs
from ner_trainer.data.splits import hold_out, holds_out, read_splits, shuffled_hold_out
from ner_trainer.engine.run_dir import OPTIONS, RECORD
from ner_trainer.errors import InputError
from ner_trainer.storage import read_json
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.examples import hash_in_context
from ner_trainer.tasks.ner.head import Prediction
from ner_trainer.tasks.ner.metrics import Intervals
from ner_trainer.tasks.ner.scoring import ProbabilityScorer
from ner_trainer.tasks.ner.tagger import Chooser

# --- was report/mistakes.py
# Sort the differences between a sentence's gold and predicted entities into kinds.

KINDS = MISSED, SPURIOUS, WRONG_TYPE, WRONG_BOUNDARY = "missed", "spurious", "wrong type", "wrong boundary"


class Mistake(NamedTuple):
    """Entities that overlap are one mistake, so a name that is cut in two is not also a spurious one.

    But it never has two gold ones that overlap, nor two predicted: each layer of a nest has its own mistakes.
    """

    start: int
    end: int
    gold: tuple[Span, ...]
    predicted: tuple[Span, ...]

    @property
    def kind(self) -> str:
        if not (self.gold and self.predicted):
            return MISSED if self.gold else SPURIOUS
        return WRONG_TYPE if self.gold[0][:2] == self.predicted[0][:2] else WRONG_BOUNDARY


def find_mistakes(gold: Sequence[Span], predicted: Sequence[Span]) -> list[Mistake]:
    """In text order. Each entity that is on one side only is in exactly one mistake."""
    in_gold = set(gold)
    return sorted(
        Mistake(
            group[0].start,
            max(span.end for span in group),
            tuple(span for span in group if span in in_gold),
            tuple(span for span in group if span not in in_gold),
        )
        for group in _groups(in_gold.symmetric_difference(predicted), in_gold)
    )


def _groups(wrong: set[Span], gold: set[Span]) -> list[list[Span]]:
    """The most alike are joined first, so a prediction goes to the layer that it was nearest to."""
    leader = {span: span for span in wrong}
    members = {span: [span] for span in wrong}  # this and the next by leader
    taken = {span: {(word, span in gold) for word in range(span.start, span.end)} for span in wrong}
    pairs = ((one, other) for one, other, _ in overlapping_pairs(wrong) if (one in gold) != (other in gold))
    for pair in sorted(pairs, key=lambda pair: _likeness(*pair), reverse=True):
        smaller, larger = sorted((leader[span] for span in pair), key=lambda span: len(taken[span]))
        if taken[smaller].isdisjoint(taken[larger]):
            leader.update(dict.fromkeys(members[smaller], larger))
            members[larger] += members.pop(smaller)
            taken[larger] |= taken.pop(smaller)
    return list(map(sorted, members.values()))


def _likeness(one: Span, other: Span) -> tuple[float, bool]:
    first, second, third, last = sorted((*one[:2], *other[:2]))
    return (third - second) / (last - first), one.type == other.type


# --- was report/excerpts.py
# The few words of a sentence that show a mistake, bounded whatever the data holds.

CONTEXT_WORDS = 10
MAX_CHARACTERS = 100  # of each part
MAX_ENTITIES = 6  # on each side of a mistake


class Excerpt(NamedTuple):
    before: str
    marked: str
    after: str
    gold: list[tuple[str, str]]  # each entity's text and type
    predicted: list[tuple[str, str]]


def excerpt(words: Sequence[str], mistake: Mistake) -> Excerpt:
    def entities(spans: Sequence[Span]) -> list[tuple[str, str]]:
        return [(_clipped(" ".join(words[start:end])), name) for start, end, name in spans[:MAX_ENTITIES]]

    first, last = max(0, mistake.start - CONTEXT_WORDS), mistake.end + CONTEXT_WORDS
    before = "… " * (first > 0) + " ".join(words[first : mistake.start])
    after = " ".join(words[mistake.end : last]) + " …" * (last < len(words))
    marked = " ".join(words[mistake.start : mistake.end])
    return Excerpt(
        _clipped(before[::-1])[::-1],  # what is nearest to the mistake stays
        _clipped(marked),
        _clipped(after),
        entities(mistake.gold),
        entities(mistake.predicted),
    )


def _clipped(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"


# --- was report/analysis.py
# What a NER model gets right and wrong on a corpus, in one pass over its predictions and in bounded memory.

MAX_EXAMPLES = 1000
DISPUTES_OF_A_KIND = 10
CASES_KEPT = 5 * MAX_EXAMPLES  # then those that can no longer be shown are dropped


class Case(NamedTuple):
    sentence: int
    mistake: Mistake
    confidence: float  # the model's probability for the least sure of its choices there
    disputed: bool  # the model knows the gold types, and it is the model that differs, not a threshold
    covered: bool  # it is a missed entity, whose words the model gave to another
    lot: float  # the lowest are shown


class Quotation(NamedTuple):
    kind: str
    confidence: float
    place: str
    text: Excerpt


@dataclass
class Analysis:
    sentences: int
    reliability: Reliability
    documents: int | None  # None unless the intervals resample them
    is_calibrated: bool = False
    correct: Counter[str] = field(default_factory=Counter)  # by type
    mistakes: Counter[str] = field(default_factory=Counter)  # by kind
    # The entities in mistakes, by kind and type. They are seqeval's false negatives and false positives.
    gold: Counter[tuple[str, str]] = field(default_factory=Counter)
    predicted: Counter[tuple[str, str]] = field(default_factory=Counter)
    confused: Counter[tuple[str, str]] = field(default_factory=Counter)  # by gold and predicted type
    intervals: dict[str | None, Intervals] = field(default_factory=dict)
    # Gold entities by type, whether training had the name, and whether it was found. None without training data.
    familiarity: Counter[tuple[str, bool, bool]] | None = None
    # Likewise, by whether the entity is an inner one. None where no gold entities overlap.
    nesting: Counter[tuple[str, bool, bool]] | None = None
    examples: list[Quotation] = field(default_factory=list)
    disputes: list[Quotation] = field(default_factory=list)

    def count(self, mistake: Mistake) -> None:
        kind = mistake.kind
        self.mistakes[kind] += 1
        self.gold.update((kind, span.type) for span in mistake.gold)
        self.predicted.update((kind, span.type) for span in mistake.predicted)
        if kind == WRONG_TYPE:
            self.confused[mistake.gold[0].type, mistake.predicted[0].type] += 1


class _KnownNames:
    """A corpus's entities, as eight bytes each."""

    def __init__(self, corpus: Dataset) -> None:
        sentences = zip(column(corpus, "tokens"), entities_in(corpus), strict=True)
        self._hashes = np.fromiter((self._hash(words, span) for words, spans in sentences for span in spans), np.int64)
        self._hashes.sort()

    def has(self, words: Sequence[str], span: Span) -> bool:
        place = self._hashes.searchsorted(name := self._hash(words, span))
        return name in self._hashes[place : place + 1].tolist()

    @staticmethod
    def _hash(words: Sequence[str], span: Span) -> int:
        return hash(" ".join(words[span.start : span.end]).casefold())


def analyse(
    corpus: Dataset,
    readings: Iterable[Prediction],
    types: Collection[str],
    training: Dataset | None,
    choose: Chooser,
    scorer: ProbabilityScorer,
) -> Analysis:
    """`readings` has one for each sentence, and feeds `scorer` too. `types` are those that the model knows."""
    bootstrap, known = scorer.tally.bootstrap, None if training is None else _KnownNames(training)
    analysis = Analysis(len(corpus), scorer.reliability, bootstrap.documents if bootstrap.by_document else None)
    cases: list[Case] = []
    familiarity, nesting = Counter[tuple[str, bool, bool]](), Counter[tuple[str, bool, bool]]()
    predicts_overlaps, draw = False, random.Random(0).random
    sentences = zip(column(corpus, "tokens"), entities_in(corpus), readings, strict=True)
    for number, (words, gold, reading) in enumerate(sentences):
        scorer.add_probable(gold, predicted := choose(reading))
        analysis.correct.update(span.type for span in gold if span in predicted)
        if known:
            familiarity.update((span.type, known.has(words, span), span in predicted) for span in gold)
        outer = set(outermost(gold))
        nesting.update((span.type, span not in outer, span in predicted) for span in gold)
        claimed, left_out = _words_of(predicted), _words_of(reading.entities.keys() - predicted.keys())
        predicts_overlaps |= len(claimed) < sum(span.end - span.start for span in predicted)
        for mistake in find_mistakes(gold, list(predicted)):
            analysis.count(mistake)
            its_words = range(mistake.start, mistake.end)
            disputed = all(span.type in types for span in mistake.gold) and left_out.isdisjoint(its_words)
            covered = mistake.kind == MISSED and not claimed.isdisjoint(its_words)
            confidence = reading.confidence(mistake.gold + mistake.predicted)
            cases.append(Case(number, mistake, confidence, disputed, covered, draw()))
            if len(cases) == CASES_KEPT:
                cases = sorted({*_sample(cases), *_disputes(cases, covered=True), *_disputes(cases, covered=False)})

    analysis.intervals = {name: scorer.tally.intervals(name) for name in (*scorer.tally.by_type, None)}
    analysis.nesting = nesting if any(inner for _, inner, _ in nesting) else None
    analysis.familiarity = familiarity if known else None
    # A flat model must miss one of two entities that overlap, which says nothing against the label.
    examples, disputes = sorted(_sample(cases)), _disputes(cases, covered=predicts_overlaps)
    quoted = _quote(corpus, {*examples, *disputes})
    analysis.examples, analysis.disputes = ([quoted[case] for case in shown] for shown in (examples, disputes))
    return analysis


def _words_of(spans: Iterable[Span]) -> set[int]:
    return {word for span in spans for word in range(span.start, span.end)}


def _sample(cases: list[Case]) -> Iterable[Case]:
    """In turn from each kind and pair of types, so that a rare confusion is never crowded out."""
    alike = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.lot):
        types = (span.type for span in case.mistake.gold[:1] + case.mistake.predicted[:1])
        alike[(case.mistake.kind, *types)].append(case)
    return islice(filter(None, chain.from_iterable(zip_longest(*alike.values()))), MAX_EXAMPLES)


def _disputes(cases: list[Case], *, covered: bool) -> list[Case]:
    """By kind, since a model is nearly always surest of O. `covered` admits the cases that are."""
    by_kind = defaultdict(list)
    for case in cases:
        if case.disputed and (covered or not case.covered):
            by_kind[case.mistake.kind].append(case)
    surest = (heapq.nlargest(DISPUTES_OF_A_KIND, by_kind[kind], key=lambda case: case.confidence) for kind in KINDS)
    return sorted(chain.from_iterable(surest), key=lambda case: -case.confidence)


def _quote(corpus: Dataset, cases: Iterable[Case]) -> dict[Case, Quotation]:
    files = pc.unique(corpus.data.column("file")).to_pylist()
    folder = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071 (it is cut back to a whole folder)
    quoted = {}
    for number, its_cases in groupby(sorted(cases), lambda case: case.sentence):
        row = corpus[number]  # it may be a whole document with many mistakes, so it is read once
        place = f"{row['file'][folder:]}:{row['line']}"
        for case in its_cases:
            quoted[case] = Quotation(case.mistake.kind, case.confidence, place, excerpt(row["tokens"], case.mistake))
    return quoted


# --- was report/training_data.py
# Find what a saved model was trained on.

STOCK_PHRASES = 0.1  # the share of held-out sentences that may be in the training data by chance


def training_data(model: str) -> Dataset | None:
    """The training split of the run that holds the model, if it is unchanged."""
    folder = Path(model).resolve()
    if folder.name == "model" and (corpus := _of_run(folder.parent)) is not None:
        return corpus
    log.info("The model's training data was not found. For recall on seen and unseen names, pass --train_file.")
    return None


def warn_if_trained_on(model: str, corpus: Dataset, advice: str) -> None:
    with silenced():
        training = training_data(model)
    if training is None:
        return
    own, trained_on = (
        np.fromiter((hash(tuple(words)) for words in column(its, "tokens")), np.int64) for its in (corpus, training)
    )
    if (seen := int(np.isin(own, trained_on).sum())) > STOCK_PHRASES * len(corpus):
        log.warning(f"{model} was trained on {seen:,} of these {counted(len(corpus), 'sentence')}. {advice}")


def _of_run(run: Path) -> Dataset | None:
    try:
        identity = (read_json(run / RECORD) or {})["identity"]
        trained_on = identity["data"]["train"]
        config = TrainConfig(**yaml.safe_load((run / OPTIONS).read_bytes()))
        if config.validation_file or config.test_file:  # nothing was held out then, and these may be gone
            config = replace(config, validation_file=None, test_file=None, holdout_fraction=0)
        with silenced():  # that run has said all there is to say about its data
            corpora = read_splits(config, {})
            if holds_out(config, corpora) and identity["data"].keys() & {"validation", "test"}:
                corpora = (hold_out if "split_seed" in identity else shuffled_hold_out)(corpora["train"], config)
        corpus = corpora["train"]  # which a student may have done without
    except (InputError, OSError, KeyError, TypeError, yaml.YAMLError):  # the data has gone, or this is no run of ours
        return None
    return corpus if hash_in_context(corpus, config.context) == trained_on else None
