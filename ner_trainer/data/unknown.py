"""Read what a record says that nobody labelled: its keys `unlabelled` and `unlabelled_types`."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from ner_trainer.data.columns import as_list, is_empty
from ner_trainer.data.files import literal_in
from ner_trainer.data.records import NOT_LABELLED, BadRow
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.data.tags import map_type

_NUMPY_ARRAY = re.compile(r"array\((\[[\d\s,]*\])(?:,\s*dtype=\w+)?\),?")  # as pandas prints a list's items in CSV


class UnlabelledColumns:
    """The columns of a table that say which words and types of each row nobody labelled."""

    def __init__(self, header: list[Any], source: Source) -> None:
        self.source = source
        self.at = {name: header.index(name) for name in NOT_LABELLED if name in header}

    def read(self, cells: Sequence[Any], line: int) -> list[Offsets]:
        """Read a row as `read_unlabelled` does. In JSON its keys may be ones that the first rows lack."""
        self.source.unlabelled_types = None
        if not self.at and not self.source.late_marks:
            return []
        record = self.source.late_marks | {name: cells[at] for name, at in self.at.items()}
        return read_unlabelled(record, self.source, line)


def read_unlabelled(record: dict[str, Any], source: Source, line: int) -> list[Offsets]:
    """Set the source's unlabelled types from a record, and return its unlabelled ranges. Or raise BadRow."""
    if not source.options.keeps_unknown:  # in predictions such keys come from the gold data, and may count otherwise
        return []
    ranges, types = map(record.get, NOT_LABELLED)
    source.unlabelled_types = None if is_empty(types) else parse_types(types, source, line, "unlabelled_types")
    return [] if is_empty(ranges) else _parse_ranges(ranges)


def parse_types(cell: Any, source: Source, line: int, key: str) -> list[str]:
    """Return the types in a list, which may be printed, under their names in --label_map."""
    listed = cell if isinstance(cell, list) else as_list(cell)
    names = [" ".join(name.split()) if isinstance(name, str) else "" for name in listed or [""]]
    if not all(name and name.isprintable() for name in names):
        cause = f'"{key}" is {reprlib.repr(cell)}, which is no list of types'
        raise BadRow("invalid records", cause, 'Write it as ["PER", "LOC"]')
    return sorted({map_type(name, source, line) for name in names} - {"O"})


def _parse_ranges(cell: Any) -> list[Offsets]:
    """Return the pairs of offsets in a list, which may be printed."""
    ranges = literal_in(_NUMPY_ARRAY.sub(r"\1,", cell.strip())) if isinstance(cell, str) else cell
    if not isinstance(ranges, list) or not all(map(_is_range, ranges)):
        cause = f'"unlabelled" is {reprlib.repr(cell)}, which is no list of ranges'
        raise BadRow("invalid ranges", cause, "Write it as [[start, end]], counted as the record's labels are")
    return [(start, end) for start, end in ranges]


def _is_range(item: Any) -> bool:
    """Tell whether an item is a start and an end. They may be equal, since some files' ends are inclusive."""
    return isinstance(item, list | tuple) and [*map(type, item)] == [int, int] and 0 <= item[0] <= item[1]
