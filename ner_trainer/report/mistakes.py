"""Sort the differences between a sentence's gold and predicted entities into kinds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ner_trainer.data.text.tags import Span

KINDS = MISSED, SPURIOUS, WRONG_TYPE, WRONG_BOUNDARY = "missed", "spurious", "wrong type", "wrong boundary"


class Mistake(NamedTuple):
    """Entities that overlap are one mistake, so a name that is cut in two is not also a spurious one."""

    start: int
    end: int
    gold: tuple[Span, ...]
    predicted: tuple[Span, ...]

    @property
    def kind(self) -> str:
        if not (self.gold and self.predicted):
            return MISSED if self.gold else SPURIOUS
        return WRONG_TYPE if self.gold[0][:2] == self.predicted[0][:2] else WRONG_BOUNDARY


def find_mistakes(gold: Sequence[Span], predicted: Sequence[Span]) -> Iterator[Mistake]:
    """Each entity that is on one side only is in exactly one mistake."""
    in_gold = set(gold)
    for group in _overlapping(sorted(in_gold.symmetric_difference(predicted))):
        yield Mistake(
            group[0].start,
            max(span.end for span in group),
            tuple(span for span in group if span in in_gold),
            tuple(span for span in group if span not in in_gold),
        )


def _overlapping(spans: list[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    end = 0
    for span in spans:
        if span.start >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.end)
    return groups
