"""The few words of a sentence that show a mistake, bounded whatever the data holds."""

from collections.abc import Sequence
from typing import NamedTuple

from ner_trainer.data.text.tags import Span
from ner_trainer.report.mistakes import Mistake

CONTEXT_WORDS = 10
MOST_CHARACTERS = 100  # of each part
MOST_ENTITIES = 6  # on each side of a mistake


class Excerpt(NamedTuple):
    before: str
    marked: str
    after: str
    gold: list[tuple[str, str]]  # each entity's text and type
    predicted: list[tuple[str, str]]


def excerpt(words: Sequence[str], mistake: Mistake) -> Excerpt:
    def entities(spans: Sequence[Span]) -> list[tuple[str, str]]:
        return [(_clipped(" ".join(words[start:end])), name) for start, end, name in spans[:MOST_ENTITIES]]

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
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
