"""Cut raw text into sentences and words with character offsets.

A corpus's rows and words come from here, and with them its splits and its hash. So none of this may change.
"""

import re
import unicodedata
from collections.abc import Iterator

Offsets = tuple[int, int]

# Kana, Han, Thai, Lao, Burmese and Khmer are written without spaces: there, a word is a character.
UNSPACED = (
    r"\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
)
# Soft hyphens, zero-width spaces and marks of direction. The joiners are not among them, since they spell words.
INVISIBLE = "\xad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
WITHOUT_INVISIBLE = str.maketrans("", "", INVISIBLE)
# Accents and vowel signs, which \w leaves out, and the joiner inside Persian words.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M") + "\u200c"
_LETTER = rf"(?:[^\W{UNSPACED}][{_MARKS}]*)"
WORD = re.compile(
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
SENTENCE_ENDS = frozenset(".!?。！？।؟")
_CLOSERS = frozenset("\"'”’)]»」")
_OPENS_NO_SENTENCE = frozenset(",;:")


def split_sentences(
    text: str, part: Offsets | None = None, *, cased: bool = True, words: re.Pattern[str] = WORD
) -> Iterator[list[Offsets]]:
    """Yield each sentence of a text, or of a part of it, as the offsets of its words.

    A sentence ends at a blank line, and after final punctuation unless, in `cased` text, lower case follows.
    """
    sentence: list[Offsets] = []
    ended, (previous_end, end) = False, part or (0, len(text))
    for match in words.finditer(text, previous_end, end):
        word, gap = match[0], text[previous_end : match.start()]
        is_trailing = word in SENTENCE_ENDS or (word in _CLOSERS and not gap)
        starts_sentence = ended and not (is_trailing or (cased and word[0].islower()) or word in _OPENS_NO_SENTENCE)
        if starts_sentence and not gap:  # as in ASP.NET, where the script has spaces
            starts_sentence = not text[previous_end - 1 : match.end()].isascii()
        if sentence and (starts_sentence or gap.count("\n") > 1):
            yield sentence
            sentence = []
        sentence.append(match.span())
        ended, previous_end = word in SENTENCE_ENDS or (ended and is_trailing), match.end()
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
