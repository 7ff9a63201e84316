"""Infer a model's `SplittingRule` from its training data: how the words were cut, and where entities start and end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import regex
from datasets import Dataset

from ner_trainer.data.corpus import LabelledText, has_raw_text, texts_in
from ner_trainer.data.offsets import MAX_WORDS_KEPT_WHOLE, MAX_WORDS_KEPT_WHOLE_ON_ONE_LINE
from ner_trainer.data.segmentation import UNSPACED, split_sentences
from ner_trainer.tasks.ner.predictions import WordIndex
from ner_trainer.tasks.ner.splitting import (
    CLITIC,
    EDGES,
    MAX_PASSAGE_WORDS,
    SUBWORDS,
    SplittingRule,
    VisibleText,
    split_line,
    split_lines,
)
from ner_trainer.tasks.ner.windows import Windower

MAX_SAMPLED_SENTENCES = 2000  # of words
MAX_SAMPLED_CHARACTERS = 10**6  # of raw text, roughly: a text is taken whole
MIN_SHARE_OF_WORDS = 0.1  # of a corpus that also has raw text. From there on, the raw text is read as its words are
MIN_EVIDENCE = 5  # cases for a convention, and as many again for each case against it
MIN_SHARE_OF_PASSAGES = 0.2  # `split_sentences` also finds a false end in a few true sentences
MIN_SHARE_OF_RAW_PASSAGES = 0.02  # lower, since raw records would otherwise be cut in training too
MIN_SHARE_OF_LINE_BREAKS = 0.1  # of all the ends of lines. From fewer, a model would not learn what a break means
# These two kinds of edge change how every word is read, so one stray offset must not turn them on.
COSTLY_EDGES, MIN_SHARE_OF_COSTLY_EDGES = (SUBWORDS, "syllables"), 0.005


class _Evidence(NamedTuple):
    """What speaks for a convention and what against it, as patterns to count in a corpus."""

    cases_for: str
    cases_against: str

    def holds_in(self, text: str) -> bool:
        """Tell whether a text follows the convention by a wide margin, since a dash looks like a cut-off hyphen."""
        cases_for, cases_against = re.findall(self.cases_for, text), re.findall(self.cases_against, text)
        return len(cases_for) >= MIN_EVIDENCE * (1 + len(cases_against))


_ELIDED = r"(?i)\b(?:[cdjlmnst]|\w*qu|\w*ll|un)['’]"
_SPACED_LETTER = rf"[^\W{UNSPACED}]"
_CUTS = {
    "hyphens": _Evidence(r"\w - \w", r"\w-\w"),
    "numbers": _Evidence(r"\d [.:] \d", r"\d[.,:]\d"),
    "handles": _Evidence(r"[@#] [^\W\d]", r"[@#]\w"),
    "apostrophes": _Evidence(r"\w ['’] [st]\b", r"['’][st]\b"),
    "negations": _Evidence(r" n['’]t\b", r"\wn['’]t\b"),
    "elisions": _Evidence(rf"{_ELIDED} \w", rf"{_ELIDED}\w"),
    "characters": _Evidence(rf"\b{_SPACED_LETTER} {_SPACED_LETTER}\b", r"\w\w"),
}
_JOINS = {
    "clitics": _Evidence(rf"\w{CLITIC}", rf" {CLITIC}"),
    "punctuation": _Evidence(r"(?m)\w{3}[.,!?](?: |$)", r"(?m) [.,!?](?: |$)"),
}
_SPACED_PUNCTUATION = _Evidence(r"(?m) [.,](?: |$)", r"(?m)\w{4}[.,](?: |$)")  # a text that is words joined by spaces


def infer_rule(corpus: Dataset, windower: Windower) -> SplittingRule:
    """Infer from a sample of the training data how to cut raw text for a model with this tokenizer."""
    sample = corpus[:: 1 + len(corpus) // MAX_SAMPLED_SENTENCES]
    if not has_raw_text(corpus):
        return rule_of_words(sample["tokens"])
    examples = [words for words, start in zip(sample["tokens"], sample["text_start"], strict=True) if start is None]
    has_words = len(examples) >= MIN_SHARE_OF_WORDS * len(sample["tokens"])
    size = pc.sum(pc.utf8_length(corpus.data.column("text"))).as_py()
    raw = (text for text in texts_in(corpus) if text.words is None)
    texts = list(islice(raw, 0, None, 1 + size // MAX_SAMPLED_CHARACTERS))
    return rule_of_texts(texts, windower, rule_of_words(examples) if has_words else None)


def rule_of_words(examples: Sequence[Sequence[str]]) -> SplittingRule:
    """Infer how a corpus was cut into words and examples from those examples, each a list of words."""
    texts = [" ".join(words) for words in examples]
    whole = "\n".join(texts)
    cut = [name for name, evidence in _CUTS.items() if evidence.holds_in(whole)]
    join = [name for name, evidence in _JOINS.items() if evidence.holds_in(whole)]

    cased = not whole.islower()
    # Where numbers are cut at their points, those would pass for the ends of sentences.
    joined = (re.sub(r"(?<=\d) \. (?=\d)", ".", text) for text in texts)
    several = sum(len(list(islice(split_sentences(text, cased=cased), 2))) > 1 for text in joined)
    in_passages = several >= MIN_SHARE_OF_PASSAGES * len(texts)
    return SplittingRule(cut, join, max(map(len, examples)) if in_passages else 0, cased)


def rule_of_texts(
    texts: Sequence[LabelledText], windower: Windower, of_words: SplittingRule | None = None
) -> SplittingRule:
    """Infer the rule of raw texts: first from their layout, then loosened until it can reach their entities.

    `of_words` is the rule of the data that came as words, if the model learns from both.
    """
    rule = _rule_of_layout([VisibleText(text.text).text for text in texts])
    if of_words:
        passage_words = max(rule.passage_words, of_words.passage_words)
        rule = replace(rule, cut=of_words.cut, join=of_words.join, passage_words=passage_words, verbatim=False)
    if multiline_types := _types_that_cross_lines(texts):
        rule = replace(_with_line_breaks(rule), multiline_types=sorted(multiline_types))
    # Each step lets entities cross more, and is taken only if the one before still cuts an entity in two.
    if not rule.margins and _cuts_an_entity(rule, texts):
        rule = replace(rule, margins=True)
    if multiline_types and _cuts_an_entity(rule, texts):
        rule = replace(rule, joins_paragraphs=True)

    needed, entities = Counter(_missing_edges(rule, texts, windower)), sum(len(text.entities) for text in texts)
    rare = {name for name in COSTLY_EDGES if needed[name] < MIN_SHARE_OF_COSTLY_EDGES * entities}
    edges = sorted(needed.keys() - rare)
    return replace(rule, edges=edges, verbatim=rule.verbatim or SUBWORDS in edges)


def _rule_of_layout(texts: Sequence[str]) -> SplittingRule:
    """Infer from texts alone whether they are spaced as people write, and how much of them makes an example."""
    whole = "\n".join(texts)
    cased, verbatim = not whole.islower(), not _SPACED_PUNCTUATION.holds_in(whole)
    # Text that was tokenized before it was labelled is read as words, and so is the raw text in prediction.
    cut = [] if verbatim else [name for name, evidence in _CUTS.items() if evidence.holds_in(whole)]
    rule = SplittingRule(cut, cased=cased, verbatim=verbatim)

    lines = [list(split_line(text, line, cased=cased)) for text in texts for line in split_lines(text)]
    if len(lines) - len(texts) >= MIN_SHARE_OF_LINE_BREAKS * len(lines) > 0:
        return _with_line_breaks(rule)
    if sum(len(sentences) > 1 for sentences in lines) < MIN_SHARE_OF_RAW_PASSAGES * len(lines):
        return rule
    sizes = [sum(map(len, sentences)) for sentences in lines]
    short = [size for size in sizes if size <= MAX_WORDS_KEPT_WHOLE_ON_ONE_LINE]
    if 2 * sum(short) <= sum(sizes):  # the lines are whole documents
        return replace(rule, passage_words=MAX_WORDS_KEPT_WHOLE, margins=True)
    # Not the longest, or raw text would be read in examples of a length that the model has hardly seen.
    return replace(rule, passage_words=int(np.percentile(short, 99, method="higher")), margins=True)


def _with_line_breaks(rule: SplittingRule) -> SplittingRule:
    """Return a rule whose examples may have several lines."""
    return replace(rule, passage_words=MAX_WORDS_KEPT_WHOLE, line_breaks=True, margins=True)


def _types_that_cross_lines(texts: Iterable[LabelledText]) -> set[str]:
    """Return the types of the entities that have a line break in them, other than that of hard-wrapped prose."""
    types = set()
    for text in texts:
        if several := [span for span in text.entities if len(text.text[span.start : span.end].splitlines()) > 1]:
            visible = VisibleText(text.text)
            ends = {end for _, end in visible.in_source(split_lines(visible.text))}
            types |= {span.type for span in several if not ends.isdisjoint(range(span.start + 1, span.end))}
    return types


def _cuts_an_entity(rule: SplittingRule, texts: Iterable[LabelledText]) -> bool:
    """Tell whether a rule ends a passage inside an entity."""
    for text in filter(lambda text: text.entities, texts):
        ends = {
            passage.offsets[-1][1] for passage in rule.split(text.text) if len(passage.words) < MAX_PASSAGE_WORDS / 2
        }
        if any(not ends.isdisjoint(range(span.start + 1, span.end)) for span in text.entities):
            return True
    return False


def _missing_edges(rule: SplittingRule, texts: Iterable[LabelledText], windower: Windower) -> Iterator[str]:
    """Yield the kind of each entity's edge that lies inside a word or a subword under this rule."""
    for text, entities, *_ in texts:
        # Each edge, with the entity's own character there and its neighbour outside.
        edges = [side for start, end, _ in entities for side in ((start, start, start - 1), (end, end - 1, end))]
        edges = [side for side in edges if 0 < side[0] < len(text) and not text[side[2]].isspace()]
        if not edges:
            continue
        index = WordIndex(list(windower(rule.split(text))))
        reachable = {*index.starts, *index.ends}
        for place, own, outside in edges:
            if place not in reachable:
                marks = (text[at] for at in (own, outside) if regex.match(r"[\p{P}\p{S}]", text[at]))
                named = (name for name, pattern in EDGES.items() if regex.compile(pattern).match(text, place))
                yield next(marks, None) or next(named, SUBWORDS)
