"""How a corpus was cut into examples and words, told from the corpus, so that raw text can be cut in the same way."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from typing_extensions import Self

from ner_trainer.data.text.words import UNSPACED, Offsets, split_sentences

LEAST_CASES = 5
LEAST_SHARE_OF_PASSAGES = 0.2  # `split_sentences` also finds a false end in a few true sentences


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
                if len(re.findall(habit.sign, whole)) >= LEAST_CASES * (1 + len(re.findall(habit.sign_against, whole)))
            ]

        # Where numbers are cut at their points, those would pass for the ends of sentences.
        cased, joined = not whole.islower(), (re.sub(r"(?<=\d) \. (?=\d)", ".", text) for text in texts)
        several = sum(len(list(islice(split_sentences(text, cased=cased), 2))) > 1 for text in joined)
        in_passages = several >= LEAST_SHARE_OF_PASSAGES * len(texts)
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
