"""MERGED."""

import re
import shlex
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ner_trainer.data import columns as cols
from ner_trainer.data.columns import holds_spans, is_empty, spans_in, tags_in, text_of, words_in
from ner_trainer.data.files import HEAD_ROWS
from ner_trainer.data.marks import Sample, SpanStyle, learn_style, parts_of
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, printable
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, overlap_of, spans_by_letter, split_prefix, to_spans
from ner_trainer.data.tags import Scheme, is_evident, is_integer
from ner_trainer.errors import InputError

# --- was data/tabular/stacking.py
# The evidence that columns of tags are layers, as in GermEval and LitBank, and not rivals.

MIN_NESTED = 3
PADDING = ("_", "-")  # for O, in a layer after the first
_INNER = re.compile(r"(?<![a-z])(?:nested|inner|layer)(?![a-z])", re.IGNORECASE)


def are_named_as_layers(names: Sequence[Any]) -> bool:
    return sum(not _INNER.search(text_of(name)) for name in names) <= 1


def is_padded(column: list[Any]) -> bool:
    return any(cell in PADDING for cell in column) and not cols.are_chunks(_without_padding(column))


def is_padded_layer(column: list[Any]) -> bool:
    return is_padded(column) and bool(tags := _without_padding(column)) and all(map(is_evident, tags))


def _without_padding(column: list[Any]) -> list[str]:
    return list({text_of(cell).strip() for cell in column}.difference(PADDING, ["", "O"]))


def are_stacked(columns: cols.Columns) -> bool:
    """Whether each column's entities lie in or around those to its left. A rival would repeat many of them."""
    layers = [to_spans([tag if split_prefix(tag) else "O" for tag in map(text_of, column)]) for column in columns]
    if (rows := len(columns[0])) > HEAD_ROWS / 2:  # the first rows of a file may end inside an entity
        layers = [[span for span in layer if span.end < rows] for layer in layers]
    later = sum(map(len, islice(filter(None, layers), 1, None)))
    pairs = stacked_pairs(layers)
    nested = [(span, other) for span, other in pairs if overlap_of(span, other) == "nested"]
    if not nested or len(pairs) < 0.9 * later:
        return False
    # One or two of the same type may be where a rival disagrees about an edge.
    return len(nested) >= MIN_NESTED or len(layers) > 2 or any(span.type != other.type for span, other in nested)


def stacked_pairs(layers: Sequence[Sequence[Span]]) -> list[tuple[Span, Span]]:
    """Each entity that overlaps one of an earlier layer and repeats none, with that one."""
    pairs: list[tuple[Span, Span]] = []
    earlier: dict[int, list[Span]] = {}  # by word
    for layer in layers:
        for span in layer:
            others = [other for word in range(span.start, span.end) for other in earlier.get(word, [])]
            if others and span not in others:
                pairs.append((span, others[0]))
            for word in range(span.start, span.end):
                earlier.setdefault(word, []).append(span)
    return pairs


# --- was data/tabular/rivals.py
# Where several columns hold labels: which one is read, and the check that the others say the same on every row.

SUGGESTION = ".suggestion"  # Argilla's
_PREDICTED = re.compile(
    r"(?:y|ner|model|label|tag)?s?pred(?:s|ict.*|tags?|labels?|ner.*|entities|spans|scores?)?|.*suggest(?:ions?|ed.*)"
)
_CORRECTIONS = re.compile(r"correct|fixed|gold|label|entit|span")
_NO_ENTITIES = re.compile(r".*(?:chunk|relation|box).*|rels?|(?:prev|next).*")


def label_columns(columns: cols.Columns, header: list[Any], source: Source, line: int) -> list[int]:
    """The one to read, then its rivals or layers. Names and content decide, and never the order of named columns."""
    if asked := source.options.label_column_name:
        if onwards := re.fullmatch(r"([1-9][0-9]*)-", asked):  # a folder's files may differ in width
            return list(range(int(onwards[1]) - 1, len(columns)))
        return cols.all_chosen(asked, header)
    found = _by_name_or_content(columns, header) if header else cols.tag_columns(columns)
    if found and not header:
        tagged = sorted({*found, *(number for number in _labelled(columns, header) if number > min(found))})
        padded = [n for n in range(min(found), len(columns)) if n not in tagged and is_padded_layer(columns[n])]
        if padded and are_stacked([columns[number] for number in sorted(tagged + padded)]):
            return sorted(tagged + padded)
        if len(found) > 1:
            if not are_stacked([columns[number] for number in tagged]):
                names = [str(number + 1) for number in tagged]
                raise several_labels(names, source, line, "hold tags", layers=True, width=len(columns))
            return tagged
    if not found:
        return []
    candidates = [found[0], *sorted(set(_labelled(columns, header)) - {found[0]}, key=lambda n: _rank(header, n))]
    named_so = [n for n in candidates if header and is_named_as_predictions(header[n])]
    if source.options.role == "predicted":
        given = [number for number in named_so if any(cell not in (None, "") for cell in columns[number])]
        return [number for number in candidates if number in given or are_scored(columns[number])] or candidates
    others = [number for number in candidates if number not in named_so]
    if found[0] in others or not all(is_empty(cell) for number in others for cell in columns[number]):
        return others
    if (name := text_of(header[found[0]])).endswith(SUGGESTION):
        raise InputError(
            f"{source.name} has a model's suggestions, and no responses that can be read: those need JSON or Parquet. "
            f"To take the suggestions for labels, pass {source.options.column_flag} {printable(name)}."
        )
    return candidates


def is_named_as_predictions(name: Any) -> bool:
    return bool(_PREDICTED.fullmatch(cols.key(name)))


def are_scored(column: list[Any]) -> bool:
    """Whether it holds spans that all have a score, as those of `predict` do."""
    spans = [span for cell in column if holds_spans(cell) for span in spans_in(cell) or [None]]
    return bool(spans) and all(isinstance(span, dict) and "score" in span for span in spans)


def holds_entities(cell: Any) -> bool:
    if is_empty(cell):
        return False
    if not holds_spans(cell):
        return cols.evidence([cell]) >= cols.MIN_EVIDENT and bool(cols.types_in([cell]))
    start, end, name, *_ = parts_of(first := (spans_in(cell) or [None])[0])
    return None not in (start, end, name) and (
        isinstance(name, str | list) or not isinstance(first, list) or len(first) == 3
    )


def several_labels(
    names: list[str],
    source: Source,
    line: int,
    trouble: str = "hold different labels",
    *,
    layers: bool = False,
    width: int = 0,
) -> InputError:
    """`layers`: they could be read together. `width` is that of a table whose columns go by their numbers."""
    columns, flag = " and ".join(names[:5]), source.options.column_flag
    listed = shlex.quote(",".join(name.strip('"') for name in names))
    if names == [str(number) for number in range(width - len(names) + 1, width + 1)]:
        listed = f"{names[0]}-"  # a list would drop the further layers of a wider file
    together = f", or, if they are layers of nested entities, pass {flag} {listed}" * layers
    return InputError(f"{source.place(line)}: columns {columns} {trouble}. Choose one with {flag}{together}.")


def _rank(header: list[Any], number: int) -> tuple[int, str]:
    by_name = [cols.TAG_NAMES.index(key) for key in map(cols.key, header[number : number + 1]) if key in cols.TAG_NAMES]
    return min(by_name, default=len(cols.TAG_NAMES)), "".join(map(text_of, header[number : number + 1]))


def _by_name_or_content(columns: cols.Columns, header: list[Any]) -> list[int]:
    by_name = sorted(cols.named(header, cols.TAG_NAMES), key=lambda number: _rank(header, number))
    if cols.named(header, ("tokenizedtext",)) and cols.named(header, ("ner",)):
        by_name = [n for n in by_name if cols.key(header[n]) != "nerlabels"]  # GLiNER lists the types there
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
        (n for n in _labelled(columns, header) if any(map(holds_entities, columns[n]))),
        key=lambda n: (not any(map(holds_spans, columns[n])), -cols.evidence(columns[n]), text_of(header[n])),
    )
    if by_name:  # predictions are no stand-in for labels that are empty
        unnamed = [number for number in unnamed if not is_named_as_predictions(header[number])]
    empty_lists = [number for number in by_name if number not in filled and columns[number][0] in ([], "[]")]
    return unnamed or empty_lists or filled or by_name or cols.tag_columns(columns)


def _labelled(columns: cols.Columns, header: list[Any]) -> list[int]:
    return [n for n, column in enumerate(columns) if _may_hold_labels(column, cols.key(header[n]) if header else None)]


def _is_named_as_labels(key: str | None) -> bool:
    return key in cols.TAG_NAMES or is_named_as_predictions(key)


def _may_hold_labels(column: list[Any], key: str | None) -> bool:
    if key in (*cols.WORD_NAMES, *cols.OTHER_NAMES) or _NO_ENTITIES.fullmatch(key or ""):
        return False
    if not (filled := [cell for cell in column if not is_empty(cell)]):
        return key is not None  # it may be filled further down
    if any(map(holds_spans, filled)):
        return any(map(holds_entities, filled))
    tags = [tag for cell in filled for tag in cols.sampled_tags(cell)]
    if _is_named_as_labels(key) and all(map(is_integer, tags)):
        return True
    # An id such as s_1 looks like a tag too, but has no O beside it.
    has_entities = key is not None and any(tag.startswith("B-") and tag[2:].isalpha() for tag in tags)
    is_tagged = "O" in tags or has_entities or _is_named_as_labels(key)
    return is_tagged and cols.evidence(filled) >= cols.MIN_EVIDENT and not cols.are_chunks(filled)


def _is_unused(column: list[Any], key: str | None, role: str) -> bool:
    """Tools leave a field empty on every row. Among predictions, that may be all that a model found."""
    if all(map(is_empty, column)):
        is_sparse = any(cell != column[0] for cell in column)
        if is_sparse and (_is_named_as_labels(key) or _CORRECTIONS.search(key or "")):
            return False  # an empty list on some rows deletes their entities
        return role != "predicted" or not _is_named_as_labels(key)
    return key is None and role != "predicted" and not cols.types_in(column)


class Rival:
    """A column that is not read, and so must agree with the one that is."""

    def __init__(
        self,
        name: str,
        key: str | None,
        head: list[Sample],
        source: Source,
        label_names: list[str],
        line: int,
        custom: SpanStyle | None,
    ) -> None:
        """Each of `head` has this column's cell as its spans. A column without a header has no `key`."""
        self.name, self.source, self.silent_copy = name, source, source.silent_copy(label_names)
        cells = [sample.spans for sample in head]
        self.is_unused = _is_unused(cells, key, source.options.role)
        self.is_readable = any(holds_entities(cell) or _has_numbers(cell) for cell in cells)
        self.scheme: Scheme | None = None
        self.style = SpanStyle()
        tags = [tag for sample in head if not holds_spans(sample.spans) for tag in cols.sampled_tags(sample.spans)]
        try:
            spans = (sample._replace(spans=spans_in(sample.spans)) for sample in head if holds_spans(sample.spans))
            self.style = learn_style(spans, self.silent_copy, source.place(line), custom)
            self.scheme = Scheme(self.silent_copy, tags, line)
        except InputError:  # integers without names, or spans that could mean two things
            self.is_readable = False
        if self.scheme and self.scheme.numbered and "O" not in self.silent_copy.label_names:  # such as parts of speech
            self.scheme, self.is_readable = None, False

    def has_a_say(self, cell: Any) -> bool:
        return cell not in (None, "") and (not self.is_unused or holds_entities(cell))

    def check(self, cell: Sample, read: list[Sentence], read_from: str, line: int) -> None:
        if not read:
            return
        try:
            found = self._read(cell, line)
        except (BadRow, InputError):
            if self.is_readable:
                detail = (
                    f"{self.name} is passed over for {read_from}. To choose, pass {self.source.options.column_flag}"
                )
                self.source.findings.add("warning", "other labels that cannot be read", self.source.place(line), detail)
            return
        if _by_letter(found) != _by_letter(read):
            raise several_labels(sorted([read_from, self.name]), self.source, line, layers=cell.text is None)

    def _read(self, cell: Sample, line: int) -> list[Sentence]:
        if holds_spans(cell.spans) or is_empty(cell.spans):
            text = cell.text if isinstance(cell.text, str) else " ".join(cell.words or [])
            return read_spans(text, spans_in(cell.spans), self.silent_copy, line, style=self.style, words=cell.words)
        if self.scheme is None:
            raise BadRow("invalid tags", "")
        tags = tags_in(cell.spans)
        return self.scheme.sentence(cell.words or words_in(cell.text, len(tags)), tags, line)


def _has_numbers(cell: Any) -> bool:
    tags = cols.sampled_tags(cell)
    return len(tags) > 1 and all(map(is_integer, tags))


def _by_letter(sentences: Sequence[Sentence]) -> list[Span]:
    words: list[str] = []
    spans: list[Span] = []
    for sentence in sentences:
        spans += (span.shifted(len(words)) for span in sentence.entities)
        words += sentence.tokens
    return spans_by_letter(words, spans)
