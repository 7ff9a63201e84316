"""Character offsets as tools count them: in code points or UTF-16 units, and with or without carriage returns."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

UTF16 = "in UTF-16 units"
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")


class Mark(NamedTuple):
    """An annotation of raw text."""

    start: int
    end: int
    type: str
    quote: str | None = None  # what the tool says that it covers
    line: int | None = None  # where each has a line of its own


def interpretations(text: str, marks: list[Mark]) -> Iterator[tuple[str, list[Mark]]]:
    """The marks in code points of `text`, under each way of counting that could apply. The plainest comes first."""
    units: dict[str, dict[int, int]] = {"": {}}  # the characters that count for other than one, and their excess
    line_ends: dict[str, dict[int, int]] = {"": {}}
    if astral := {match.start(): 1 for match in _ASTRAL.finditer(text)}:
        units[UTF16] = astral
    if "\r\n" in text:
        line_ends["without CRs"] = {match.start(): -1 for match in re.finditer("\r\n", text)}
    elif "\n" in text:
        line_ends["with CRs that the text has lost"] = {match.start(): 1 for match in re.finditer("\n", text)}
    for line_name, line_excess in line_ends.items():
        for unit_name, unit_excess in units.items():
            convert = _to_code_points(unit_excess | line_excess)
            converted = [Mark(convert(mark.start), convert(mark.end), *mark[2:]) for mark in marks]
            yield f"{unit_name} {line_name}".strip(), converted


def _to_code_points(excess: dict[int, int]) -> Callable[[int], int]:
    counted_at, totals = [], [0]
    for position in sorted(excess):
        counted_at.append(position + totals[-1])
        totals.append(totals[-1] + excess[position])
    return lambda offset: offset - totals[bisect_left(counted_at, offset)]
