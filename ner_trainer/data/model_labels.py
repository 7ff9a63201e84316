"""Tell which rows of a table hold a model's labels that nobody has corrected."""

from collections.abc import Sequence
from typing import Any

from ner_trainer.data.columns import holds_spans, is_empty, spans_in, text_of
from ner_trainer.data.layout import TableLayout
from ner_trainer.data.records import BY_MODEL, VERSION_KEY
from ner_trainer.data.source import Source

_PREDICTED_KEYS = ("start", "end", "text", "label", "score")  # of an entity, in every release
_STATED = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}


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
