"""Cut raw text into the passages and words that a model reads, by the rule that the model saves.

Training, validation, `evaluate` and `predict` all cut text here, and nothing here sees a label.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import median
from typing import Any, NamedTuple

import regex
from typing_extensions import Self

from ner_trainer.data.segmentation import INVISIBLE, SENTENCE_ENDS, UNSPACED, WORD, Offsets, split_sentences
from ner_trainer.tasks import normalize_text

MAX_PASSAGE_WORDS = 20_000  # a passage is decoded whole, so a longer line is cut between sentences to bound the memory
MIN_PARAGRAPH_WORDS = 20  # a shorter line, such as a heading or a form's field, stays with the lines after it
MAX_ABBREVIATION_LETTERS = 5

# A line of hard-wrapped prose has about so many characters, and fills this share of its neighbours' width.
MIN_WRAP_WIDTH, MAX_WRAP_WIDTH, MIN_WRAP_FILL = 25, 132, 0.75
MIN_USUAL_WRAP_WIDTH = 55  # a shorter line that is divided as a form's or a table's is taken for one
MIN_WRAPS_FOR_WIDTH = 3
MIN_PROSE_WORDS = 3  # in lower case, on the two lines. A list of names has fewer

# With those go control codes, a joiner that joins nothing, and the CR of a CRLF.
_INVISIBLE = re.compile(rf"[{INVISIBLE}\x00-\x08]|(?<!\S)[\u200c\u200d]|\r(?=\r?\n)")
_OTHER_LINE_BREAK = re.compile(r"[\r\v\f\x85\u2028\u2029]")
_LINE = re.compile(r"\S(?:.*\S)?")
_RUN_OF_LETTERS = re.compile(rf"[{UNSPACED}]|[^\W\d_]+")
_ENDS = "".join(sorted(SENTENCE_ENDS))
_SENTENCE_END = re.compile(rf"[{_ENDS}](?![A-Za-z0-9])")
_LAST_WORD = re.compile(rf"(\w*)([{_ENDS}:;]['\"’”)]*)$")  # of a line that ends in a stop, and that stop
_BETWEEN_FIELDS = re.compile(r"[,:|](?= )|\t")
_LIST_MARKER = re.compile(r"[-–*•·]\s|\(?(?:\d{1,3}|[a-z]|[ivx]+)[.)]\s")
_WORD = re.compile(rf"[A-Z]{{2,3}}(?=\d+[.,]\d) | {WORD.pattern}", re.VERBOSE)  # a currency's code, as in EUR1,200.50

CLITIC = r"['’](?:s|re|ve|ll|d|m)\b"
_W = r"[\p{L}\p{N}_]"  # \w as `re` has it. That of `regex` takes in combining marks too
_NEW_CHARACTER = r"(?![\p{M}\u1160-\u11ff\u200c\u200d\U0001f3fb-\U0001f3ff])(?<!\u200d)"  # not the rest of one
_SYLLABLE = rf"[\p{{Hangul}}{UNSPACED}]"

# Saved models refer to the patterns below by name, so none may ever change its meaning.
CUTS = {  # where a corpus of words cuts what would otherwise be one word
    "hyphens": rf"(?<={_W})(?=-{_W})|(?<={_W}-)(?={_W})",
    "numbers": r"(?<=\d)(?=[.,:]\d)|(?<=\d[.,:])(?=\d)",
    "handles": rf"(?<=[@#])(?={_W})",
    "apostrophes": rf"(?<={_W})(?=['’]{_W})|(?<={_W}['’])(?={_W})",
    "negations": rf"(?<={_W})(?=n['’]t\b)",
    "elisions": rf"(?<={_W}['’])(?={_W})",
    "characters": rf"{_NEW_CHARACTER}(?=.)",
}
JOINS = {  # where it leaves a word on the one before
    "clitics": CLITIC,
    "punctuation": rf"(?<=[^\s{UNSPACED}])[^\s{UNSPACED}]",
}
EDGES = {  # where entities may start and end inside a word. Any one character also names its own two sides
    "syllables": rf"{_NEW_CHARACTER}(?:(?={_SYLLABLE})|(?<={_SYLLABLE}))",
    "case": r"(?<=\p{Ll}\p{M}*)(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll})",
    "digits": r"(?<=\p{L}\p{M}*)(?=\d)|(?<=\d)(?=\p{L})",
}
SUBWORDS = "subwords"  # also a kind of edge: wherever the tokenizer starts a subword of its own accord


class Passage(NamedTuple):
    """A stretch of a text that is decoded as one sequence, so that an entity may lie anywhere in it."""

    words: Sequence[str]  # as the model reads them
    offsets: Sequence[Offsets]  # in the user's text
    follows: bool = False  # whether the passage before it is its context
    gaps: Sequence[str] | None = None  # before each word: nothing, a space, or line breaks. None is a space for all
    edges: Sequence[int] = ()  # the words at which a subword must start, even if the tokenizer would run on
    cuts: Sequence[int] = ()  # the words at which another example starts

    @classmethod
    def of_words(cls, words: Sequence[str], follows: bool = False) -> Self:
        """Make a passage of words that have no text, so that its offsets count the words."""
        return cls(words, list(pairwise(range(len(words) + 1))), follows)


@dataclass(frozen=True)
class SplittingRule:
    """How a model's training data was cut into examples and words. The default is for models from elsewhere."""

    cut: Sequence[str] = ()  # names in CUTS
    join: Sequence[str] = ()  # names in JOINS
    passage_words: int = 0  # sentences stay together up to this many words, where examples held several
    cased: bool = True  # else a sentence may start in lower case
    # Only raw text in training sets the rest.
    verbatim: bool = False  # the model reads the text as it is spaced, and not with a space before each word
    edges: Sequence[str] = ()  # names in EDGES, SUBWORDS, and single characters
    line_breaks: bool = False  # an example may have several lines, and the model sees the breaks
    multiline_types: Sequence[str] = ()  # the types whose entities may cross those
    joins_paragraphs: bool = False  # entities cross even the ends of paragraphs
    margins: bool = False  # a passage's examples overlap and are decoded together, so that no cut ends an entity

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Return the rule among a saved model's settings."""
        return cls(**settings.get("splitting", {}))

    def split(self, text: str, follows: bool = False) -> Iterator[Passage]:
        """Yield the passages of a raw text. `follows` says whether the text continues the one before it."""
        visible = VisibleText(text)
        for examples in self._passages(visible.text):
            yield self._make_passage(visible, examples, follows)
            follows = True

    def recut(self, text: str, words: list[Offsets]) -> list[Offsets]:
        """Join and cut the default words of a sentence as the training data had them."""
        if self.join:
            words = _join_words(text, words, self._joins)
        if self.cut:
            words = _cut_words(text, words, self._cuts)
        return words

    def _passages(self, text: str) -> Iterator[list[list[Offsets]]]:
        """Yield each passage as its examples, and each of those as its words."""
        examples: list[list[Offsets]] = []
        size = 0
        for line in split_lines(text):
            line_size = 0
            for sentence in split_line(text, line, cased=self.cased):
                words = self.recut(text, sentence)
                if examples and len(examples[-1]) + len(words) <= self.passage_words:
                    examples[-1] += words
                elif examples and self.margins and size + len(words) <= MAX_PASSAGE_WORDS:
                    examples.append(words)
                else:
                    yield from filter(None, [examples])
                    examples, size = [words], 0
                size, line_size = size + len(words), line_size + len(words)
            is_paragraph = line_size >= MIN_PARAGRAPH_WORDS and text[line[1] - 1] in SENTENCE_ENDS
            if not self.line_breaks or (is_paragraph and not self.joins_paragraphs):
                yield examples
                examples = []
        yield from filter(None, [examples])

    def _make_passage(self, visible: "VisibleText", examples: list[list[Offsets]], follows: bool) -> Passage:
        """Cut the examples' words wherever an entity may start or end, and note what stands between them."""
        text = visible.text
        if self.edges:
            examples = [_cut_words(text, words, self._possible_edges) for words in examples]
        offsets = [word for words in examples for word in words]
        words = [normalize_text(text[start:end]) for start, end in offsets]
        passage = Passage(words, visible.in_source(offsets), follows, cuts=list(accumulate(map(len, examples[:-1]))))
        if not (self.verbatim or self.line_breaks):
            return passage
        gaps, touching = [" "], "" if self.verbatim else " "
        for (_, end), (start, _) in pairwise(offsets):
            breaks = text.count("\n", end, start) if end in visible.line_ends else 0
            gaps.append("\n" * min(breaks, 2) or (" " if end < start else touching))
        edges = [word for word, gap in enumerate(gaps) if not gap and self._edges.match(text, offsets[word][0])]
        return passage._replace(gaps=gaps, edges=edges)

    @cached_property
    def _joins(self) -> regex.Pattern[str]:
        return _any_of([JOINS[name] for name in self.join])

    @cached_property
    def _cuts(self) -> regex.Pattern[str]:
        return _any_of([CUTS[name] for name in self.cut])

    @cached_property
    def _edges(self) -> regex.Pattern[str]:
        """Return a pattern of the places inside a word at which the model must be able to end an entity."""
        sides = (regex.escape(name) for name in self.edges if len(name) == 1)
        named = (EDGES[name] for name in self.edges if name in EDGES)
        return _any_of([*named, *(rf"{_NEW_CHARACTER}(?:(?={side})|(?<={side}))" for side in sides)])

    @cached_property
    def _possible_edges(self) -> regex.Pattern[str]:
        """Return a pattern of where to cut words. Pieces that share a subword are joined again by the `Windower`."""
        return regex.compile(CUTS["characters"]) if SUBWORDS in self.edges else self._edges


class VisibleText:
    """A text without its invisible characters and with one kind of line break, and the way back to its offsets."""

    def __init__(self, source: str) -> None:
        # For each character that is left out, the number of those before it that are kept.
        self._kept_before = [match.start() - count for count, match in enumerate(_INVISIBLE.finditer(source))]
        self.text = _OTHER_LINE_BREAK.sub("\n", _INVISIBLE.sub("", source))

    @cached_property
    def line_ends(self) -> set[int]:
        """Return the offsets at which lines end. Those of hard-wrapped prose do not count."""
        return {end for _, end in split_lines(self.text)}

    def in_source(self, words: list[Offsets]) -> list[Offsets]:
        """Convert the offsets of words to the source's. A word takes in the invisible characters inside it."""
        if not (kept := self._kept_before):
            return words
        return [(start + bisect_right(kept, start), end + bisect_right(kept, end - 1)) for start, end in words]


def split_lines(text: str) -> list[Offsets]:
    """Return the offsets of a text's lines, less the blank ones. A paragraph of hard-wrapped prose is one line."""
    lines = [match.span() for match in _LINE.finditer(text)]
    if len(lines) < 2:
        return lines
    texts = [text[start:end] for start, end in lines]
    after_blank = [at for at in range(1, len(lines)) if text.count("\n", lines[at - 1][1], lines[at][0]) > 1]
    open_ends = [  # the lines that could have been wrapped
        number
        for first, stop in pairwise([0, *after_blank, len(lines)])
        if not _is_mostly_unwrapped(texts[first:stop])
        for number in range(first, stop - 1)
        if _ends_open(texts[number], texts[number + 1])
    ]
    wrapped: set[int] = set()
    for number in reversed(open_ends):  # lines are prose only if they run on to the end of a sentence
        if number + 1 in wrapped or _is_prose(texts[number], texts[number + 1]):
            wrapped.add(number)
    if len(wrapped) >= MIN_WRAPS_FOR_WIDTH:  # the text's width is known, so any line that fills it was wrapped
        width = median(len(texts[number]) for number in wrapped)
        wrapped.update(number for number in open_ends if _length_with_next_word(*texts[number : number + 2]) > width)
    starts = (start for number, (start, _) in enumerate(lines) if number - 1 not in wrapped)
    return list(zip(starts, (end for number, (_, end) in enumerate(lines) if number not in wrapped), strict=True))


def _is_mostly_unwrapped(lines: list[str]) -> bool:
    """Tell whether most of these lines' words stand in lines that are too long to have been wrapped."""
    return sum(line.count(" ") * (1 if len(line) > MAX_WRAP_WIDTH else -1) for line in lines) > 0


def _length_with_next_word(line: str, following: str) -> int:
    return len(line) + 1 + len(following.split(maxsplit=1)[0])


def _ends_open(line: str, following: str) -> bool:
    """Tell whether a line may end in the middle of a sentence, and only because the next word did not fit."""
    width = max(len(line), len(following))
    if len(line) < MIN_WRAP_WIDTH or width > MAX_WRAP_WIDTH or _LIST_MARKER.match(following):
        return False
    stop = _LAST_WORD.search(line)
    is_open = not stop or _may_be_abbreviation(*stop.groups()) or (stop[2] not in ":;" and _continues(line, following))
    return is_open and _length_with_next_word(line, following) >= MIN_WRAP_FILL * width


def _continues(line: str, following: str) -> bool:
    """Tell whether the second of two lines starts in lower case, in a text that has capitals."""
    return following[0].islower() and not line.islower()


def _is_prose(line: str, following: str) -> bool:
    """Tell whether two lines are parts of one sentence, and not the items of a list."""
    fields = _BETWEEN_FIELDS.findall(line)
    is_record = set(fields) - {","} or (len(fields) > 1 and fields == _BETWEEN_FIELDS.findall(following))
    if is_record and len(line) < MIN_USUAL_WRAP_WIDTH and not _continues(line, following):
        return False
    words, next_words = _RUN_OF_LETTERS.findall(line), _RUN_OF_LETTERS.findall(following)
    if line.isupper():  # as a contract's disclaimers are
        has_plain_words = len(words + next_words) >= 4 * MIN_PROSE_WORDS
    else:
        plain, next_plain = (sum(not word[0].isupper() for word in side) for side in (words, next_words))
        has_plain_words = plain > 0 and plain + next_plain >= MIN_PROSE_WORDS
    return has_plain_words and (_continues(line, following) or bool(_SENTENCE_END.search(following)))


def split_line(text: str, line: Offsets, *, cased: bool = True) -> Iterator[list[Offsets]]:
    """Yield a line's sentences as their words. Two stay together where the first may end in an abbreviation."""
    joined: list[Offsets] = []
    for sentence in split_sentences(text, line, cased=cased, words=_WORD):
        joined += sentence
        word, mark = (text[start:end] for start, end in [(0, 0), *sentence][-2:])
        if len(joined) > MAX_PASSAGE_WORDS or not _may_be_abbreviation(word if cased else word.title(), mark):
            yield joined
            joined = []
    yield from filter(None, [joined])


def _may_be_abbreviation(word: str, mark: str) -> bool:
    """Tell whether a word and the mark after it may be part of a name, as in "Pvt. Ltd.", "Roe v. Wade" or "Yahoo!"."""
    if word[:1].isupper():
        return mark == "!" or (mark == "." and len(word) <= MAX_ABBREVIATION_LETTERS)
    return mark == "." and word.islower() and len(word) <= 2


def _any_of(patterns: Sequence[str]) -> regex.Pattern[str]:
    """Compile a pattern that matches where any of these does, and nowhere if there are none."""
    return regex.compile("|".join(patterns) or "(?!)")


def _join_words(text: str, words: list[Offsets], joins: regex.Pattern[str]) -> list[Offsets]:
    """Merge the words that touch each other where `joins` matches."""
    joined = words[:1]
    for start, end in words[1:]:
        if start == joined[-1][1] and joins.match(text, start):
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _cut_words(text: str, words: list[Offsets], cuts: regex.Pattern[str]) -> list[Offsets]:
    """Cut words into pieces wherever `cuts` matches inside them."""
    pieces: list[Offsets] = []
    for start, end in words:
        inside = (cut.start() for cut in cuts.finditer(text, start + 1, end))
        pieces += pairwise([start, *(place for place in inside if place < end), end])
    return pieces
