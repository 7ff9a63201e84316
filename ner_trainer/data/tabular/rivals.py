"""Where several columns hold labels: which one is read, and the check that the others say the same on every row."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ner_trainer.data.findings import BadRow, quoted
from ner_trainer.data.labels.marks import parts_of
from ner_trainer.data.labels.scheme import Scheme, is_integer
from ner_trainer.data.labels.spans import read_spans
from ner_trainer.data.labels.style import Sample, SpanStyle, learn_style
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.data.tabular import columns as cols
from ner_trainer.data.tabular.cells import holds_spans, is_empty, spans_in, tags_in, text_of, words_in
from ner_trainer.data.text.tags import to_spans
from ner_trainer.errors import InputError

_PREDICTED = re.compile(
    r"(?:y|ner|model|label|tag)?s?pred(?:s|ict.*|tags?|labels?|ner.*|entities|spans)?|.*suggest(?:ions?|ed.*)"
)


def label_columns(columns: cols.Columns, header: list[Any], source: Source, line: int) -> list[int]:
    """The one to read, and then its rivals. Names and content decide, and never the order of named columns."""
    if asked := source.options.label_column_name:
        return [number for number in [cols.chosen(asked, header)] if number is not None]
    found = _by_name_or_content(columns, header) if header else cols.tag_columns(columns)
    if not header and len(found) > 1:
        raise several_labels([str(number + 1) for number in sorted(found)], source, line, "hold tags")
    if not found:
        return []
    rivals = _labelled(columns, header, max(cols.LEAST_EVIDENT, 0.8 * cols.evidence(columns[found[0]])))
    candidates = [found[0], *sorted(set(rivals) - {found[0]}, key=lambda number: _rank(header, number))]
    named_so = [n for n in candidates if header and is_named_as_predictions(header[n])]
    filled = [n for n in candidates if not all(map(is_empty, columns[n]))]
    if source.options.role == "predicted":
        return [n for n in named_so if n in filled] or [n for n in filled if are_scored(columns[n])] or candidates
    others = [n for n in candidates if n not in named_so]
    return others if found[0] in others or set(others) & set(filled) else candidates


def is_named_as_predictions(name: Any) -> bool:
    return bool(_PREDICTED.fullmatch(cols.key(name)))


def are_scored(column: list[Any]) -> bool:
    """Whether it holds spans that all have a score, as those of `predict` do."""
    spans = [span for cell in column if holds_spans(cell) for span in spans_in(cell) or [None]]
    return bool(spans) and all(isinstance(span, dict) and "score" in span for span in spans)


def holds_entities(cell: Any) -> bool:
    if not holds_spans(cell):
        return cols.evidence([cell]) >= cols.LEAST_EVIDENT and bool(cols.types_in([cell]))
    return all(part is not None for part in parts_of((spans_in(cell) or [None])[0])[:3])


def several_labels(names: list[str], source: Source, line: int, trouble: str = "hold different labels") -> InputError:
    columns, flag = " and ".join(names[:5]), source.options.column_flag
    return InputError(f"{source.place(line)}: columns {columns} {trouble}. Choose one with {flag}.")


def _rank(header: list[Any], number: int) -> tuple[int, str]:
    by_name = [cols.TAG_NAMES.index(key) for key in map(cols.key, header[number : number + 1]) if key in cols.TAG_NAMES]
    return min(by_name, default=len(cols.TAG_NAMES)), "".join(map(text_of, header[number : number + 1]))


def _by_name_or_content(columns: cols.Columns, header: list[Any]) -> list[int]:
    by_name = sorted(cols.named(header, cols.TAG_NAMES), key=lambda number: _rank(header, number))
    filled = [number for number in by_name if not all(map(is_empty, columns[number]))]
    if filled and cols.key(header[filled[0]]).startswith("ner"):
        return filled
    # A "label" may be the class of the whole sentence, and "tags" its parts of speech.
    if evident := [number for number in filled if cols.evidence(columns[number])]:
        return evident
    if several := [n for n in filled if any(len(cols.sampled_tags(cell)) > 1 for cell in columns[n])]:
        return several
    # Under other names spans come first, since tags beside them may be those of one model's subwords.
    unnamed = sorted(
        (n for n in _labelled(columns, header, cols.LEAST_EVIDENT) if any(map(holds_entities, columns[n]))),
        key=lambda n: (not any(map(holds_spans, columns[n])), -cols.evidence(columns[n]), text_of(header[n])),
    )
    if by_name:  # predictions are no stand-in for labels that are empty
        unnamed = [number for number in unnamed if not is_named_as_predictions(header[number])]
    empty_lists = [number for number in by_name if number not in filled and columns[number][0] in ([], "[]")]
    return unnamed or empty_lists or filled or by_name or cols.tag_columns(columns)


def _labelled(columns: cols.Columns, header: list[Any], least_evident: float) -> list[int]:
    return [n for n, column in enumerate(columns) if _may_hold_labels(column, header[n : n + 1], least_evident)]


def _may_hold_labels(column: list[Any], name: list[Any], least_evident: float) -> bool:
    """`name` is the column's one cell of the header, if there is any."""
    if cols.named(name, (*cols.WORD_NAMES, *cols.OTHER_NAMES)):
        return False
    is_named = bool(cols.named(name, cols.TAG_NAMES)) or any(map(is_named_as_predictions, name))
    if not (filled := [cell for cell in column if not is_empty(cell)]):
        return bool(name)  # it may be filled further down
    if any(map(holds_spans, filled)):
        return any(map(holds_entities, filled))
    if is_named and all(is_integer(tag) for cell in filled for tag in cols.sampled_tags(cell)):
        return True
    return cols.evidence(filled) >= (cols.LEAST_EVIDENT if is_named else least_evident) and not cols.are_chunks(filled)


class Rival:
    """A column that is not read, and so must agree with the one that is."""

    def __init__(self, name: str, head: list[Sample], source: Source, label_names: list[str], line: int) -> None:
        """Each of `head` has this column's cell as its spans."""
        self.name, self.source, self.unheard = name, source, source.unheard(label_names)
        # One that is empty in the first rows is a tool's unused field. Among predictions, it may be all that was found.
        self.is_used = any(holds_entities(sample.spans) or _has_numbers(sample.spans) for sample in head)
        self.may_be_unused = not self.is_used and not (
            source.options.role == "predicted" and name == quoted("entities")
        )
        self.scheme: Scheme | None = None
        self.style = SpanStyle()
        tags = [tag for sample in head if not holds_spans(sample.spans) for tag in cols.sampled_tags(sample.spans)]
        try:
            spans = (sample._replace(spans=spans_in(sample.spans)) for sample in head if holds_spans(sample.spans))
            self.style = learn_style(spans, self.unheard, source.place(line))
            self.scheme = Scheme(self.unheard, tags, line)
        except InputError:  # integers without names, or spans that could mean two things
            self.is_used = False
        if self.scheme and self.scheme.numbered and "O" not in self.unheard.label_names:  # such as parts of speech
            self.scheme, self.is_used = None, False

    def check(self, cell: Sample, read: list[Sentence], read_from: str, line: int) -> None:
        if cell.spans in (None, "") or not read or (self.may_be_unused and not holds_entities(cell.spans)):
            return
        try:
            found = self._read(cell, line)
        except (BadRow, InputError):
            if self.is_used:
                detail = (
                    f"{self.name} is passed over for {read_from}. To choose, pass {self.source.options.column_flag}"
                )
                self.source.findings.add("warning", "other labels that cannot be read", self.source.place(line), detail)
            return
        if _by_letter(found) != _by_letter(read):
            raise several_labels(sorted([read_from, self.name]), self.source, line)

    def _read(self, cell: Sample, line: int) -> list[Sentence]:
        if holds_spans(cell.spans) or is_empty(cell.spans):
            text = cell.text if isinstance(cell.text, str) else " ".join(cell.words or [])
            return read_spans(text, spans_in(cell.spans), self.unheard, line, style=self.style, words=cell.words)
        if self.scheme is None:
            raise BadRow("invalid tags", "")
        tags = tags_in(cell.spans)
        return self.scheme.sentence(cell.words or words_in(cell.text, len(tags)), tags, line)


def _has_numbers(cell: Any) -> bool:
    tags = cols.sampled_tags(cell)
    return len(tags) > 1 and all(map(is_integer, tags))


def _by_letter(sentences: Sequence[Sentence]) -> list[tuple[int, int, str]]:
    """Tags and spans cut one text into different words."""
    edges = [0, *accumulate(len("".join(word.split())) for sentence in sentences for word in sentence.tokens)]
    spans = to_spans([tag for sentence in sentences for tag in sentence.ner_tags])
    return [(edges[start], edges[end], name) for start, end, name in spans]
