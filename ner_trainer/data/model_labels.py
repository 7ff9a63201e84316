"""Read what a record says of its own labels: that a model wrote them, or which words and types nobody labelled."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from ner_trainer.data.columns import as_list, holds_spans, is_empty, spans_in, text_of
from ner_trainer.data.files import literal_in
from ner_trainer.data.layout import TableLayout
from ner_trainer.data.records import BY_MODEL, NOT_LABELLED, VERSION_KEY, BadRow
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.data.tags import map_type

_PREDICTED_KEYS = ("start", "end", "text", "label", "score")  # of an entity, in every release
_STATED = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}


_NUMPY_ARRAY = re.compile(r"array\((\[[\d\s,]*\])(?:,\s*dtype=\w+)?\),?")  # as pandas prints a list's items in CSV


class ModelLabels:
    """Judges each row by its `by_model`, or else by whether `predict` wrote the labels that are read.

    An annotation tool passes unknown keys on, and keeps the score of a span that someone accepted. So in its export
    only a column that the tool does not edit can be the model's.
    """

    def __init__(self, layout: TableLayout, source: Source) -> None:
        self.layout, self.source, header = layout, source, layout.header
        self.at = {name: header.index(name) for name in (BY_MODEL, VERSION_KEY) if name in header}
        name = header[layout.tags] if header else None
        is_doccano = "Comments" in header and name == "label"
        is_prodigy = "answer" in header and name == "spans" and "accept" in layout.head[header.index("answer")]
        self.is_corrected = is_doccano or is_prodigy
        self.is_as_predicted = header[:2] == ["text", "entities"] and name == "entities"
        # A row without entities shows nothing, so it is judged as the last one that had some. Where files were joined,
        # the rows that state a version are another file's than those that do not.
        self.last_verdict: dict[bool, bool] = {}
        if layout.row_holds == "spans":
            for cells in reversed(list(zip(*layout.head, strict=True))):
                self.includes(cells)

    def includes(self, cells: Sequence[Any]) -> bool:
        """Tell whether a row's labels are a model's. Ask for each row in turn."""
        if self.is_corrected:
            return False
        if (stated := _STATED.get(self._cell(BY_MODEL, cells).lower())) is not None:
            return stated
        if self.layout.row_holds != "spans":
            return False
        has_version = bool(self._cell(VERSION_KEY, cells))
        if not is_empty(labels := cells[self.layout.tags]):
            self.last_verdict[has_version] = has_predicted_span(labels)
        return (has_version and self.is_as_predicted) or self.last_verdict.get(has_version, False)

    def _cell(self, name: str, cells: Sequence[Any]) -> str:
        return text_of(cells[self.at[name]] if name in self.at else self.source.late_marks.get(name))


def has_predicted_span(cell: Any) -> bool:
    """Tell whether a cell has a span in the form that `predict` writes."""
    if not holds_spans(cell) or (isinstance(cell, str) and "score" not in cell):
        return False
    spans = spans_in(cell)
    return isinstance(spans, list) and any(
        isinstance(span, dict) and None not in map(span.get, _PREDICTED_KEYS) for span in spans
    )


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
