"""MERGED."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from typing_extensions import Self

# --- was data/text/words.py
# Raw text to sentences of words, each with its character offsets.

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


def split_sentences(text: str, *, cased: bool = True) -> Iterator[list[Offsets]]:
    """A sentence ends at a blank line, and after final punctuation unless, in `cased` text, lower case follows."""
    sentence: list[Offsets] = []
    ended, previous_end = False, 0
    for match in _WORD.finditer(text):
        word, gap = match[0], text[previous_end : match.start()]
        trails = word in _SENTENCE_ENDS or (word in _CLOSERS and not gap)
        stops = ended and not (trails or (cased and word[0].islower()) or word in _OPENS_NO_SENTENCE)
        if stops and not gap:  # as in ASP.NET, where the script has spaces
            stops = not text[previous_end - 1 : match.end()].isascii()
        if sentence and (stops or gap.count("\n") > 1):
            yield sentence
            sentence = []
        sentence.append(match.span())
        ended, previous_end = word in _SENTENCE_ENDS or (ended and trails), match.end()
    if sentence:
        yield sentence


def locate_words(words: list[str], text: str) -> list[Offsets] | None:
    """Of those that are not blank. None unless they follow each other in the text, with only space between."""
    offsets, end = [], 0
    for word in filter(None, map(str.strip, words)):
        start = gap.end() if (gap := _SPACE.match(text, end)) else end
        if not text.startswith(word, start) and not text.startswith(word := unicodedata.normalize("NFD", word), start):
            return None
        offsets.append((start, end := start + len(word)))
    return offsets


# --- was data/text/rule.py
# How a corpus was cut into examples and words, told from the corpus, so that raw text can be cut in the same way.

MIN_CASES = 5
MIN_SHARE_OF_PASSAGES = 0.2  # `split_sentences` also finds a false end in a few true sentences


class _Habit(NamedTuple):
    """A way in which a corpus may differ from `split_sentences`. Its signs are sought in words joined by spaces."""

    places: str  # where in raw text it applies
    sign: str
    sign_against: str


_SPACED = rf"[^\s{UNSPACED}]"
_CLITIC = r"['’](?:s|re|ve|ll|d|m)\b"
# A saved model names these, so each keeps its meaning for good.
_CUTS = {
    "hyphens": _Habit(r"(?<=\w)(?=-\w)|(?<=\w-)(?=\w)", r"\w - \w", r"\w-\w"),
    "numbers": _Habit(r"(?<=\d)(?=[.,:]\d)|(?<=\d[.,:])(?=\d)", r"\d [.:] \d", r"\d[.,:]\d"),
    "handles": _Habit(r"(?<=[@#])(?=\w)", r"[@#] [^\W\d]", r"[@#]\w"),
    "apostrophes": _Habit(r"(?<=\w)(?=['’]\w)|(?<=\w['’])(?=\w)", r"\w ['’] [st]\b", r"['’][st]\b"),
    "negations": _Habit(r"(?<=\w)(?=n['’]t\b)", r" n['’]t\b", r"\wn['’]t\b"),
}
_JOINS = {
    "clitics": _Habit(_CLITIC, rf"\w{_CLITIC}", rf" {_CLITIC}"),
    "punctuation": _Habit(rf"(?<={_SPACED}){_SPACED}", r"(?m)\w{3}[.,!?](?: |$)", r"(?m) [.,!?](?: |$)"),
}


@dataclass(frozen=True)
class SplittingRule:
    """The default cuts as `split_sentences` does."""

    cut: Sequence[str] = ()
    join: Sequence[str] = ()
    passage_words: int = 0  # sentences stay together up to this many words, where examples held several
    cased: bool = True  # else a sentence may start in lower case

    @classmethod
    def of(cls, examples: Sequence[Sequence[str]]) -> Self:
        texts = [" ".join(words) for words in examples]
        whole = "\n".join(texts)

        def shown(habits: dict[str, _Habit]) -> list[str]:
            # By a wide margin: a dash between spaces looks like a hyphen that was cut off.
            return [
                name
                for name, habit in habits.items()
                if len(re.findall(habit.sign, whole)) >= MIN_CASES * (1 + len(re.findall(habit.sign_against, whole)))
            ]

        # Where numbers are cut at their points, those would pass for the ends of sentences.
        cased, joined = not whole.islower(), (re.sub(r"(?<=\d) \. (?=\d)", ".", text) for text in texts)
        several = sum(len(list(islice(split_sentences(text, cased=cased), 2))) > 1 for text in joined)
        in_passages = several >= MIN_SHARE_OF_PASSAGES * len(texts)
        return cls(shown(_CUTS), shown(_JOINS), max(map(len, examples)) if in_passages else 0, cased)

    def split(self, text: str) -> Iterator[list[Offsets]]:
        """The examples in a text, each as the offsets of its words."""
        cuts, joins = _places(_CUTS, self.cut), _places(_JOINS, self.join)
        passage: list[Offsets] = []
        for words in split_sentences(text, cased=self.cased):
            if self.join:
                words = _joined(text, words, joins)
            if self.cut:
                words = [piece for word in words for piece in _pieces(text, word, cuts)]
            if passage and len(passage) + len(words) > self.passage_words:
                yield passage
                passage = []
            passage += words
        if passage:
            yield passage


def _places(habits: dict[str, _Habit], names: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(habits[name].places for name in names))


def _joined(text: str, words: list[Offsets], joins: re.Pattern[str]) -> list[Offsets]:
    joined = words[:1]
    for start, end in words[1:]:
        if start == joined[-1][1] and joins.match(text, start):
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _pieces(text: str, word: Offsets, cuts: re.Pattern[str]) -> Iterator[Offsets]:
    start, end = word
    return pairwise([start, *(cut.start() for cut in cuts.finditer(text, start + 1, end)), end])
