"""How entities overlap, and which of them a tag a word can hold."""

from collections.abc import Iterable, Iterator
from typing import Literal

from ner_trainer.data.text.tags import Span

Overlap = Literal["nested", "crossing", "coincident"]  # the last: the same words under two types


def overlap_of(one: Span, other: Span) -> Overlap | None:
    if one.end <= other.start or other.end <= one.start:
        return None
    if one[:2] == other[:2]:
        return "coincident"
    return "crossing" if (one.start - other.start) * (one.end - other.end) > 0 else "nested"


def in_text_order(spans: Iterable[Span]) -> list[Span]:
    """Each before those inside it."""
    return sorted(spans, key=lambda span: (span.start, -span.end, span.type))


def overlapping_pairs(spans: Iterable[Span]) -> Iterator[tuple[Span, Span, Overlap]]:
    """The two are in text order, so of a nested pair the second is the inner one."""
    unfinished: list[Span] = []
    for span in in_text_order(spans):
        unfinished = [earlier for earlier in unfinished if earlier.end > span.start]
        yield from ((earlier, span, kind) for earlier in unfinished if (kind := overlap_of(earlier, span)))
        unfinished.append(span)


def depths(spans: Iterable[Span]) -> dict[Span, int]:
    """1 for an entity that is inside no longer one, 2 for one inside that, and so on."""
    found = dict.fromkeys(spans, 1)
    for outer, inner, kind in overlapping_pairs(found):
        if kind == "nested":
            found[inner] = max(found[inner], found[outer] + 1)
    return found


def outermost_first(span: Span) -> tuple[int, Span]:
    return span.start - span.end, span


def outermost(spans: Iterable[Span]) -> list[Span]:
    """Of those that overlap, the one of most words, and of equally long ones the first."""
    kept, taken = [], set[int]()
    for span in sorted(spans, key=outermost_first):
        if taken.isdisjoint(words := range(span.start, span.end)):
            kept.append(span)
            taken.update(words)
    return sorted(kept)


def most_apart(spans: Iterable[Span]) -> int:
    """How many of them tags could hold at best. Whichever ends first leaves the most room for the rest."""
    count = end = 0
    for span in sorted(spans, key=lambda span: span.end):
        if span.start >= end:
            count, end = count + 1, span.end
    return count
