"""Error analysis of a tagger: its mistakes by kind, examples of them, and recall on names seen and unseen in training.

It takes one pass over the predictions, in bounded memory.
"""

import heapq
import os
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from ner_trainer.data.corpus import LabelledText, reviewed_rows, rows_in
from ner_trainer.data.spans import Span, outermost, overlapping_pairs
from ner_trainer.tasks import normalize_text
from ner_trainer.tasks.ner.calibration import Calibration, Reliability
from ner_trainer.tasks.ner.examples import ProbabilityScorer
from ner_trainer.tasks.ner.leaks import LeakCurve, LeakPoint, leaked_mentions
from ner_trainer.tasks.ner.metrics import Intervals
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.predictor import EntityFilter

KINDS = MISSED, SPURIOUS, WRONG_TYPE, WRONG_BOUNDARY = "missed", "spurious", "wrong type", "wrong boundary"
MAX_EXAMPLES = 1000
MAX_DISPUTES_PER_KIND = 10
MAX_CASES = 5 * MAX_EXAMPLES  # at so many, those that can no longer be shown are dropped
MAX_EXCERPT_CHARACTERS = 100  # of each part of an excerpt
MAX_EXCERPT_ENTITIES = 6  # gold ones, and predicted ones


class Mistake(NamedTuple):
    """A group of overlapping entities that are only gold or only predicted.

    So a name that is cut in two is one mistake, and not also a spurious entity. A group never has two gold entities
    that overlap, nor two predicted ones: each layer of a nest has its own mistakes.
    """

    start: int
    end: int
    gold: tuple[Span, ...]
    predicted: tuple[Span, ...]

    @property
    def kind(self) -> str:
        """Return the one of `KINDS` that this mistake is."""
        if not (self.gold and self.predicted):
            return MISSED if self.gold else SPURIOUS
        return WRONG_TYPE if self.gold[0][:2] == self.predicted[0][:2] else WRONG_BOUNDARY


def find_mistakes(gold: Sequence[Span], predicted: Sequence[Span]) -> list[Mistake]:
    """List a text's mistakes in text order. Each entity that is on one side only is in exactly one."""
    in_gold = set(gold)
    return sorted(
        Mistake(
            group[0].start,
            max(span.end for span in group),
            tuple(span for span in group if span in in_gold),
            tuple(span for span in group if span not in in_gold),
        )
        for group in _group_overlapping(in_gold.symmetric_difference(predicted), in_gold)
    )


def _group_overlapping(wrong: set[Span], gold: set[Span]) -> list[list[Span]]:
    """Group wrong entities with those of the other side that they overlap.

    The most similar are joined first, so a prediction goes to the layer of a nest that it is nearest to.
    """
    root = {span: span for span in wrong}
    members = {span: [span] for span in wrong}  # this and `taken` are keyed by a group's root
    taken = {span: {(place, span in gold) for place in range(span.start, span.end)} for span in wrong}
    pairs = ((one, other) for one, other, _ in overlapping_pairs(wrong) if (one in gold) != (other in gold))
    for pair in sorted(pairs, key=lambda pair: _similarity(*pair), reverse=True):
        smaller, larger = sorted((root[span] for span in pair), key=lambda span: len(taken[span]))
        if taken[smaller].isdisjoint(taken[larger]):
            root.update(dict.fromkeys(members[smaller], larger))
            members[larger] += members.pop(smaller)
            taken[larger] |= taken.pop(smaller)
    return list(map(sorted, members.values()))


def _similarity(one: Span, other: Span) -> tuple[float, bool]:
    """Return two overlapping spans' intersection over union, and whether they have the same type."""
    first, second, third, last = sorted((*one[:2], *other[:2]))
    return (third - second) / (last - first), one.type == other.type


class Excerpt(NamedTuple):
    """The short stretch of a text that shows a mistake, of bounded size whatever the data holds."""

    before: str
    marked: str
    after: str
    gold: tuple[tuple[str, str], ...]  # each entity's text and type
    predicted: tuple[tuple[str, str], ...]


def _make_excerpt(text: str, mistake: Mistake) -> Excerpt:
    """Cut out a mistake and its context, as the user wrote them."""

    def texts_and_types(spans: Sequence[Span]) -> tuple[tuple[str, str], ...]:
        return tuple((truncate(text[start:end]), name) for start, end, name in spans[:MAX_EXCERPT_ENTITIES])

    start, end, reach = mistake.start, mistake.end, MAX_EXCERPT_CHARACTERS + 1
    before = truncate(text[max(0, start - reach) : start][::-1])[::-1]  # what is nearest to the mistake stays
    marked, after = truncate(text[start:end]), truncate(text[end : end + reach])
    return Excerpt(before, marked, after, texts_and_types(mistake.gold), texts_and_types(mistake.predicted))


def truncate(text: str, limit: int = MAX_EXCERPT_CHARACTERS) -> str:
    """Cut a text that is longer than `limit` characters, and mark the cut with an ellipsis."""
    return text if len(text) <= limit else text[:limit] + "…"


class Case(NamedTuple):
    """A mistake that the report may show."""

    row: int  # the first of its text
    mistake: Mistake
    excerpt: Excerpt
    doubt: float  # of the gold labels there, as `audit` measures it
    disputed: bool  # the model knows the gold types, no threshold makes it differ, and no correction settles it
    covered: bool  # it is a missed entity, whose text the model gave to another
    sampling_key: float  # random; the cases with the lowest are shown


class Quotation(NamedTuple):
    """A row in the report's tables of mistakes."""

    kind: str
    doubt: float
    place: str
    text: Excerpt


@dataclass
class Analysis:
    """What a tagger gets right and wrong on a corpus."""

    sentences: int
    reliability: Reliability
    documents: int | None  # None unless the intervals resample them
    calibration: Calibration | None = None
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
    leaked: list[Quotation] = field(default_factory=list)  # the first gold mentions that masking would leave visible
    leaked_count: int = 0
    leak_curve: list[LeakPoint] = field(default_factory=list)
    max_recall: float | None = None  # that --min_recall takes. None if the model has no fit

    def count(self, mistake: Mistake) -> None:
        """Add a mistake and its entities to the counts."""
        kind = mistake.kind
        self.mistakes[kind] += 1
        self.gold.update((kind, span.type) for span in mistake.gold)
        self.predicted.update((kind, span.type) for span in mistake.predicted)
        if kind == WRONG_TYPE:
            self.confused[mistake.gold[0].type, mistake.predicted[0].type] += 1


class _KnownNames:
    """The set of a corpus's entity names, whatever their case, as hashes of eight bytes."""

    def __init__(self, corpus: Dataset) -> None:
        names = (self._hash(row.text, span) for row in rows_in(corpus) for span in row.entities)
        self._hashes = np.sort(np.fromiter(names, np.int64))

    def contains(self, text: str, span: Span) -> bool:
        """Tell whether the corpus has an entity with the letters of this span."""
        place = self._hashes.searchsorted(name := self._hash(text, span))
        return name in self._hashes[place : place + 1].tolist()

    @staticmethod
    def _hash(text: str, span: Span) -> int:
        """Hash a span's text, whatever its case and spacing."""
        return hash("".join(normalize_text(text[span.start : span.end]).casefold().split()))


def analyse(
    corpus: Dataset,
    predictions: Iterable[tuple[LabelledText, TextPrediction]],
    types: Collection[str],
    training: Dataset | None,
    choose: EntityFilter,
    scorer: ProbabilityScorer,
    chosen_types: Collection[str] | None = None,
) -> Analysis:
    """Count and sample a tagger's mistakes, from each text with its prediction, and feed `scorer` on the way.

    `types` are those that the model knows, and `choose` picks the entities of a prediction that count.
    `chosen_types` are the only ones that the texts and the predictions have, if --types has left out others.
    """
    bootstrap, known = scorer.tally.bootstrap, None if training is None else _KnownNames(training)
    analysis = Analysis(len(corpus), scorer.reliability, bootstrap.documents if bootstrap.by_document else None)
    cases: list[Case] = []
    familiarity, nesting = Counter[tuple[str, bool, bool]](), Counter[tuple[str, bool, bool]]()
    predicts_overlaps, next_key, is_reviewed = False, random.Random(0).random, reviewed_rows(corpus)
    curve, leaked = LeakCurve(chosen_types), list[Case]()
    for text, prediction in predictions:
        gold, masked = text.entities, choose(prediction.with_unscored())
        predicted = scorer.add_entities(text, masked)
        curve.add(text, prediction)
        for mention in leaked_mentions(text, masked):
            analysis.leaked_count += 1
            if len(leaked) < MAX_EXAMPLES:
                leaked.append(_leak_case(text, mention, masked))
        analysis.correct.update(span.type for span in gold if span in predicted)
        if known:
            familiarity.update((span.type, known.contains(text.text, span), span in predicted) for span in gold)
        outer = set(outermost(gold))
        nesting.update((span.type, span not in outer, span in predicted) for span in gold)
        claimed, left_out = _characters_of(predicted), _characters_of(prediction.entities.keys() - predicted.keys())
        predicts_overlaps |= len(claimed) < sum(span.end - span.start for span in predicted)
        mistakes = list(find_mistakes(gold, list(predicted)))
        doubts = prediction.doubt(gold).by_span if mistakes else {}
        for mistake in mistakes:
            analysis.count(mistake)
            characters = range(mistake.start, mistake.end)
            disputed = all(span.type in types for span in mistake.gold) and left_out.isdisjoint(characters)
            disputed &= not is_reviewed[text.first_row + bisect_right(text.row_starts, mistake.start) - 1]
            covered = mistake.kind == MISSED and not claimed.isdisjoint(characters)
            doubt = max(doubts.get(span, 0.0) for span in mistake.gold + mistake.predicted)
            excerpt = _make_excerpt(text.text, mistake)
            cases.append(Case(text.first_row, mistake, excerpt, doubt, disputed, covered, next_key()))
            if len(cases) == MAX_CASES:
                disputes = _surest_disputes(cases, covered=True) + _surest_disputes(cases, covered=False)
                cases = sorted({*_sample_cases(cases), *disputes})

    analysis.intervals = {name: scorer.tally.intervals(name) for name in (*scorer.tally.by_type, None)}
    analysis.nesting = nesting if any(inner for _, inner, _ in nesting) else None
    analysis.familiarity = familiarity if known else None
    # A flat model must miss one of two entities that overlap, which says nothing against the label.
    examples, disputes = sorted(_sample_cases(cases)), _surest_disputes(cases, covered=predicts_overlaps)
    quoted = _quote_cases(corpus, {*examples, *disputes, *leaked})
    analysis.examples, analysis.disputes = ([quoted[case] for case in shown] for shown in (examples, disputes))
    analysis.leaked, analysis.leak_curve = [quoted[case] for case in leaked], curve.points()
    return analysis


def _leak_case(text: LabelledText, mention: Span, masked: Iterable[Span]) -> Case:
    """Describe a leaked mention, with the entities that cover a part of it."""
    parts = tuple(span for span in masked if span.start < mention.end and mention.start < span.end)
    mistake = Mistake(mention.start, mention.end, (mention,), parts)
    excerpt = _make_excerpt(text.text, mistake)
    return Case(text.first_row, mistake, excerpt, doubt=0, disputed=False, covered=False, sampling_key=0)


def _characters_of(spans: Iterable[Span]) -> set[int]:
    """Return the positions of all the characters in these spans."""
    return {place for span in spans for place in range(span.start, span.end)}


def _sample_cases(cases: list[Case]) -> Iterable[Case]:
    """Sample cases in turn from each kind and pair of types, so that a rare confusion is never crowded out."""
    strata = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.sampling_key):
        types = (span.type for span in case.mistake.gold[:1] + case.mistake.predicted[:1])
        strata[(case.mistake.kind, *types)].append(case)
    return islice(filter(None, chain.from_iterable(zip_longest(*strata.values()))), MAX_EXAMPLES)


def _surest_disputes(cases: list[Case], *, covered: bool) -> list[Case]:
    """Pick the disputed cases that the model is surest of, with the `covered` ones or without.

    Some are taken of each kind, since a model is nearly always surest of O.
    """
    by_kind = defaultdict(list)
    for case in cases:
        if case.disputed and (covered or not case.covered):
            by_kind[case.mistake.kind].append(case)
    surest = (heapq.nlargest(MAX_DISPUTES_PER_KIND, by_kind[kind], key=lambda case: case.doubt) for kind in KINDS)
    return sorted(chain.from_iterable(surest), key=lambda case: -case.doubt)


def _quote_cases(corpus: Dataset, cases: Iterable[Case]) -> dict[Case, Quotation]:
    """Look up each case's file and line in the corpus."""
    files = pc.unique(corpus.data.column("file")).to_pylist()
    folder = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071 (it is cut back to a whole folder)
    quoted = {}
    for case in cases:
        file, line = (corpus.data.column(name)[case.row].as_py() for name in ("file", "line"))
        quoted[case] = Quotation(case.mistake.kind, case.doubt, f"{file[folder:]}:{line}", case.excerpt)
    return quoted
