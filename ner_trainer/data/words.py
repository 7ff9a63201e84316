"""Raw text to sentences of words, each with its character offsets."""

import re

Offsets = tuple[int, int]

_UNSPACED = r"\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"  # kana and Han: a word a character
_LETTER = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])"
_WORD = re.compile(
    rf"""https?://\S*[\w/]
    | [\w.+-]{{1,64}}@[\w-]+(?:\.[\w-]+)+
    | (?:[A-Za-z]\.){{2,}}
    | (?:Mr|Mrs|Ms|Dr|Prof|St|[A-Z])\.(?=\ )
    | \d+(?:[.,:]\d+)+
    | (?<=\w)['’](?:s|re|ve|ll|d|m)\b
    | [@\#]?{_LETTER}+(?:(?:[-&]|['’](?!(?:s|re|ve|ll|d|m)\b)){_LETTER}+)*
    | \.{{2,}}
    | \S(?:[\ufe0f\U0001f3fb-\U0001f3ff]|\u200d\S)*""",
    re.VERBOSE,
)
_SENTENCE_ENDS = frozenset(".!?。！？")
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
