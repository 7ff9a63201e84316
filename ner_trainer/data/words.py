"""Raw text to sentences of words, each with its character offsets."""

import re
import unicodedata

Offsets = tuple[int, int]

# Kana, Han, Thai, Lao, Burmese and Khmer are written without spaces: there, a word is a character.
_UNSPACED = (
    r"\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
    r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
)
# Accents and vowel signs, which \w leaves out, and the joiner inside Persian words.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M") + "\u200c"
_LETTER = rf"(?:[^\W{_UNSPACED}][{_MARKS}]*+)"
_WORD = re.compile(
    rf"""https?://[^\s\u3000-\u303f\uff00-\uff65{_UNSPACED}]*(?:{_LETTER}|/)
    | [A-Za-z0-9_][A-Za-z0-9_.+-]{{0,63}}@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]+)+
    | (?:[A-Za-z]\.){{2,}}
    | (?:Mr|Mrs|Ms|Dr|Prof|St|[A-Z])\.(?=\ )
    | \d++(?:[.,:]\d+)+
    | (?<=\w)['’](?:s|re|ve|ll|d|m)\b
    | [@\#]?{_LETTER}+(?:(?:[-&]|['’](?!(?:s|re|ve|ll|d|m)\b)){_LETTER}+)*
    | \.{{2,}}
    | \S(?:[{_MARKS}\U0001f3fb-\U0001f3ff]|\u200d\S)*""",
    re.VERBOSE,
)
_SENTENCE_ENDS = frozenset(".!?。！？।؟")
_CLOSERS = frozenset("\"'”’)]»」")


def split_words(text: str) -> list[Offsets]:
    return [match.span() for match in _WORD.finditer(text)]


def split_sentences(text: str) -> list[list[Offsets]]:
    """A sentence ends at a blank line, and after final punctuation unless a lower-case word follows."""
    sentences: list[list[Offsets]] = []
    ended, previous_end = False, 0
    for start, end in split_words(text):
        word, gap = text[start:end], text[previous_end:start]
        trails = word in _SENTENCE_ENDS or (word in _CLOSERS and not gap)
        if not sentences or gap.count("\n") > 1 or (ended and not trails and not word[0].islower()):
            sentences.append([])
        sentences[-1].append((start, end))
        ended, previous_end = word in _SENTENCE_ENDS or (ended and trails), end
    return sentences
