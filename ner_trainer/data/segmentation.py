"""Cut raw text into sentences and words with character offsets: by a default rule, or as a given corpus was cut."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from typing_extensions import Self

Offsets = tuple[int, int]

# Kana, Han, Thai, Lao, Burmese and Khmer are written without spaces: there, a word is a character.
UNSPACED = (
    r"\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
)
# Accents and vowel signs, which \w leaves out, and the joiner inside Persian words.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M") + "\u200c"
_LETTER = rf"(?:[^\W{UNSPACED}][{_MARKS}]*)"
_WORD = re.compile(
    rf"""https?://[^\s\u3000-\u303f\uff00-\uff65{UNSPACED}]*(?:{_LETTER}|/)
    | [A-Za-z0-9_][A-Za-z0-9_.+-]{{0,63}}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+
    | (?:[A-Za-z]\.){{2,}}
    | (?:Mr|Mrs|Ms|Dr|Prof|Rev|Gen|Col|Lt|Capt|Sgt|Gov|Sen|Rep|St|Mt|vs|[A-Z])\.(?=\s)
    | (?:Inc|Corp|Co|Ltd|Bros|Jr|Sr|No|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)\.(?=[,;:)'’]|\s[a-z\d(])
    | \d+(?:[.,:]\d+)+
    | (?<=\w)['’](?:s|re|ve|ll|d|m)\b
    | [@\#]?{_LETTER}+(?:(?:[-&]|['’](?!(?:s|re|ve|ll|d|m)\b)){_LETTER}+)*
    | \.{{2,}}
    | \S(?:[{_MARKS}\U0001f3fb-\U0001f3ff]|\u200d\S)*""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s+")
_SENTENCE_ENDS = frozenset(".!?。！？।؟")
_CLOSERS = frozenset("\"'”’)]»」")
_OPENS_NO_SENTENCE = frozenset(",;:")

MIN_EVIDENCE = 5  # cases for a tokenization rule, and as many again for each case against it
MIN_SHARE_OF_PASSAGES = 0.2  # `split_sentences` also finds a false end in a few true sentences

_SPACED = rf"[^\s{UNSPACED}]"  # a character of a script that is written with spaces
_CLITIC = r"['’](?:s|re|ve|ll|d|m)\b"


class _TokenizationRule(NamedTuple):
    """One way in which a corpus's words may differ from those of `split_sentences`, as regular expressions."""

    applies_at: str  # matches where to cut or join raw text
    evidence_for: str  # these two are sought in the corpus's words, joined by spaces
    evidence_against: str

    def is_followed_in(self, text: str) -> bool:
        """Tell whether a corpus's text follows this rule by a wide margin, since a dash looks like a cut-off hyphen."""
        cases_for, cases_against = re.findall(self.evidence_for, text), re.findall(self.evidence_against, text)
        return len(cases_for) >= MIN_EVIDENCE * (1 + len(cases_against))


# Saved models refer to these rules by name, so none may ever change its meaning.
_CUTS = {
    "hyphens": _TokenizationRule(r"(?<=\w)(?=-\w)|(?<=\w-)(?=\w)", r"\w - \w", r"\w-\w"),
    "numbers": _TokenizationRule(r"(?<=\d)(?=[.,:]\d)|(?<=\d[.,:])(?=\d)", r"\d [.:] \d", r"\d[.,:]\d"),
    "handles": _TokenizationRule(r"(?<=[@#])(?=\w)", r"[@#] [^\W\d]", r"[@#]\w"),
    "apostrophes": _TokenizationRule(r"(?<=\w)(?=['’]\w)|(?<=\w['’])(?=\w)", r"\w ['’] [st]\b", r"['’][st]\b"),
    "negations": _TokenizationRule(r"(?<=\w)(?=n['’]t\b)", r" n['’]t\b", r"\wn['’]t\b"),
}
_JOINS = {
    "clitics": _TokenizationRule(_CLITIC, rf"\w{_CLITIC}", rf" {_CLITIC}"),
    "punctuation": _TokenizationRule(rf"(?<={_SPACED}){_SPACED}", r"(?m)\w{3}[.,!?](?: |$)", r"(?m) [.,!?](?: |$)"),
}


def split_sentences(text: str, *, cased: bool = True) -> Iterator[list[Offsets]]:
    """Yield each sentence of a text, as the offsets of its words.

    A sentence ends at a blank line, and after final punctuation unless, in `cased` text, lower case follows.
    """
    sentence: list[Offsets] = []
    ended, previous_end = False, 0
    for match in _WORD.finditer(text):
        word, gap = match[0], text[previous_end : match.start()]
        is_trailing = word in _SENTENCE_ENDS or (word in _CLOSERS and not gap)
        starts_sentence = ended and not (is_trailing or (cased and word[0].islower()) or word in _OPENS_NO_SENTENCE)
        if starts_sentence and not gap:  # as in ASP.NET, where the script has spaces
            starts_sentence = not text[previous_end - 1 : match.end()].isascii()
        if sentence and (starts_sentence or gap.count("\n") > 1):
            yield sentence
            sentence = []
        sentence.append(match.span())
        ended, previous_end = word in _SENTENCE_ENDS or (ended and is_trailing), match.end()
    if sentence:
        yield sentence


def locate_words(words: list[str], text: str) -> list[Offsets] | None:
    """Return the offsets of the non-blank words in a text, or None unless only space lies between them there."""
    offsets, end = [], 0
    for word in filter(None, map(str.strip, words)):
        start = gap.end() if (gap := _SPACE.match(text, end)) else end
        if not text.startswith(word, start) and not text.startswith(word := unicodedata.normalize("NFD", word), start):
            return None
        offsets.append((start, end := start + len(word)))
    return offsets


@dataclass(frozen=True)
class SplittingRule:
    """How a corpus was cut into examples and words. A model saves it. The default cuts as `split_sentences` does."""

    cut: Sequence[str] = ()  # names in _CUTS
    join: Sequence[str] = ()  # names in _JOINS
    passage_words: int = 0  # sentences stay together up to this many words, where examples held several
    cased: bool = True  # else a sentence may start in lower case

    @classmethod
    def of(cls, examples: Sequence[Sequence[str]]) -> Self:
        """Infer the rule from a corpus's examples, each a list of words."""
        texts = [" ".join(words) for words in examples]
        whole = "\n".join(texts)
        cut = [name for name, rule in _CUTS.items() if rule.is_followed_in(whole)]
        join = [name for name, rule in _JOINS.items() if rule.is_followed_in(whole)]

        cased = not whole.islower()
        # Where numbers are cut at their points, those would pass for the ends of sentences.
        joined = (re.sub(r"(?<=\d) \. (?=\d)", ".", text) for text in texts)
        several = sum(len(list(islice(split_sentences(text, cased=cased), 2))) > 1 for text in joined)
        in_passages = several >= MIN_SHARE_OF_PASSAGES * len(texts)
        return cls(cut, join, max(map(len, examples)) if in_passages else 0, cased)

    def split(self, text: str) -> Iterator[list[Offsets]]:
        """Yield the examples in a raw text, each as the offsets of its words."""
        cuts = re.compile("|".join(_CUTS[name].applies_at for name in self.cut))
        joins = re.compile("|".join(_JOINS[name].applies_at for name in self.join))
        passage: list[Offsets] = []
        for words in split_sentences(text, cased=self.cased):
            if self.join:
                words = _join_words(text, words, joins)
            if self.cut:
                words = [piece for word in words for piece in _cut_word(text, word, cuts)]
            if passage and len(passage) + len(words) > self.passage_words:
                yield passage
                passage = []
            passage += words
        if passage:
            yield passage


def _join_words(text: str, words: list[Offsets], joins: re.Pattern[str]) -> list[Offsets]:
    """Merge the words that touch each other where `joins` matches."""
    joined = words[:1]
    for start, end in words[1:]:
        if start == joined[-1][1] and joins.match(text, start):
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _cut_word(text: str, word: Offsets, cuts: re.Pattern[str]) -> Iterator[Offsets]:
    """Cut a word into pieces wherever `cuts` matches inside it."""
    start, end = word
    return pairwise([start, *(cut.start() for cut in cuts.finditer(text, start + 1, end)), end])
