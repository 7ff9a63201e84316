"""Choose the column of labels, and decide what any others are.

They may be layers of nested entities, as in GermEval and LitBank, which are read together. Otherwise they are
secondary columns, which must say the same as the chosen one on every row.
"""

import re
import shlex
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ner_trainer.data import columns as cols
from ner_trainer.data.char_spans import SpanSample, SpanStyle, infer_span_style, span_fields
from ner_trainer.data.columns import holds_spans, is_empty, spans_in, tags_in, text_of, words_in
from ner_trainer.data.files import HEAD_ROWS
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, printable
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, overlap_of, split_prefix, to_nonspace_offsets, to_spans
from ner_trainer.data.tags import TagScheme, is_explicit_tag, is_integer
from ner_trainer.errors import InputError

MIN_NESTED = 3  # entities, to show that two columns with the same types are layers
PADDING = ("_", "-")  # for O, in a layer after the first
SUGGESTION = ".suggestion"  # ends the name of a column of predictions in Argilla

_LAYER_NAME = re.compile(r"(?<![a-z])(?:nested|inner|layer)(?![a-z])", re.IGNORECASE)
_PREDICTIONS_NAME = re.compile(
    r"(?:y|ner|model|label|tag)?s?pred(?:s|ict.*|tags?|labels?|ner.*|entities|spans|scores?)?|.*suggest(?:ions?|ed.*)"
)
_CORRECTIONS_NAME = re.compile(r"correct|fixed|gold|label|entit|span")
_OTHER_ANNOTATION_NAME = re.compile(r".*(?:chunk|relation|box).*|rels?|(?:prev|next).*")


def label_columns(columns: cols.Columns, header: list[Any], source: Source, line: int) -> list[int]:
    """Return the column of labels to read, followed by its secondary columns or layers.

    The options decide, then names and content, and never the order of named columns.
    """
    if asked := source.options.label_column_name:
        if onwards := re.fullmatch(r"([1-9][0-9]*)-", asked):  # a folder's files may differ in width
            return list(range(int(onwards[1]) - 1, len(columns)))
        return cols.find_columns(asked, header)
    found = _likeliest_label_columns(columns, header) if header else cols.tag_columns(columns)
    if found and not header:
        tagged = sorted(
            {*found, *(number for number in _possible_label_columns(columns, header) if number > min(found))}
        )
        padded = [n for n in range(min(found), len(columns)) if n not in tagged and _is_padded_layer(columns[n])]
        if padded and are_layers([columns[number] for number in sorted(tagged + padded)]):
            return sorted(tagged + padded)
        if len(found) > 1:
            if not are_layers([columns[number] for number in tagged]):
                names = [str(number + 1) for number in tagged]
                raise several_labels_error(names, source, line, "hold tags", layers=True, width=len(columns))
            return tagged
    if not found:
        return []
    candidates = [
        found[0],
        *sorted(set(_possible_label_columns(columns, header)) - {found[0]}, key=lambda n: _name_rank(header, n)),
    ]
    predictions = [n for n in candidates if header and is_named_as_predictions(header[n])]
    if source.options.role == "predicted":
        given = [number for number in predictions if any(cell not in (None, "") for cell in columns[number])]
        return [number for number in candidates if number in given or are_scored(columns[number])] or candidates
    others = [number for number in candidates if number not in predictions]
    if found[0] in others or not all(is_empty(cell) for number in others for cell in columns[number]):
        return others
    if (name := text_of(header[found[0]])).endswith(SUGGESTION):
        raise InputError(
            f"{source.name} has a model's suggestions, and no responses that can be read: those need JSON or Parquet. "
            f"To take the suggestions for labels, pass {source.options.column_flag} {printable(name)}."
        )
    return candidates


def is_named_as_predictions(name: Any) -> bool:
    """Tell whether a column's name, such as `pred` or `suggestion`, says that a model filled it."""
    return bool(_PREDICTIONS_NAME.fullmatch(cols.key(name)))


def are_scored(column: list[Any]) -> bool:
    """Tell whether a column holds spans that all have a score, as those of `predict` do."""
    spans = [span for cell in column if holds_spans(cell) for span in spans_in(cell) or [None]]
    return bool(spans) and all(isinstance(span, dict) and "score" in span for span in spans)


def holds_entities(cell: Any) -> bool:
    """Tell whether a cell marks at least one entity, by tags or by spans."""
    if is_empty(cell):
        return False
    if not holds_spans(cell):
        return cols.tag_share([cell]) >= cols.MIN_TAG_SHARE and bool(cols.types_in([cell]))
    start, end, name, *_ = span_fields(first := (spans_in(cell) or [None])[0])
    return None not in (start, end, name) and (
        isinstance(name, str | list) or not isinstance(first, list) or len(first) == 3
    )


def several_labels_error(
    names: list[str],
    source: Source,
    line: int,
    cause: str = "hold different labels",
    *,
    layers: bool = False,
    width: int = 0,
) -> InputError:
    """Build the error that asks the user to choose among several columns of labels.

    `layers` says that they could be read together. `width` is that of a table whose columns go by their numbers.
    """
    columns, flag = " and ".join(names[:5]), source.options.column_flag
    listed = shlex.quote(",".join(name.strip('"') for name in names))
    if names == [str(number) for number in range(width - len(names) + 1, width + 1)]:
        listed = f"{names[0]}-"  # a list would drop the further layers of a wider file
    together = f", or, if they are layers of nested entities, pass {flag} {listed}" * layers
    return InputError(f"{source.place(line)}: columns {columns} {cause}. Choose one with {flag}{together}.")


def _name_rank(header: list[Any], number: int) -> tuple[int, str]:
    """Return a sort key that puts the usual names of labels first, and does not depend on a column's place."""
    by_name = [cols.TAG_NAMES.index(key) for key in map(cols.key, header[number : number + 1]) if key in cols.TAG_NAMES]
    return min(by_name, default=len(cols.TAG_NAMES)), "".join(map(text_of, header[number : number + 1]))


def _likeliest_label_columns(columns: cols.Columns, header: list[Any]) -> list[int]:
    """Return the columns of labels under a header, best first: by their names, or else by their content."""
    by_name = sorted(cols.columns_named(header, cols.TAG_NAMES), key=lambda number: _name_rank(header, number))
    if cols.columns_named(header, ("tokenizedtext",)) and cols.columns_named(header, ("ner",)):
        by_name = [n for n in by_name if cols.key(header[n]) != "nerlabels"]  # GLiNER lists the types there
    filled = [number for number in by_name if not all(map(is_empty, columns[number]))]
    if filled and cols.key(header[filled[0]]).startswith("ner"):
        return filled
    # A "label" may be the class of the whole sentence, and "tags" its parts of speech.
    if evident := [number for number in filled if cols.tag_share(columns[number])]:
        return evident
    if several := [n for n in filled if any(len(cols.sampled_tags(cell)) > 1 for cell in columns[n])]:
        return several
    # Under other names spans come first, since tags beside them may be those of one model's subwords.
    unnamed = sorted(
        (n for n in _possible_label_columns(columns, header) if any(map(holds_entities, columns[n]))),
        key=lambda n: (not any(map(holds_spans, columns[n])), -cols.tag_share(columns[n]), text_of(header[n])),
    )
    if by_name:  # predictions are no stand-in for labels that are empty
        unnamed = [number for number in unnamed if not is_named_as_predictions(header[number])]
    empty_lists = [number for number in by_name if number not in filled and columns[number][0] in ([], "[]")]
    return unnamed or empty_lists or filled or by_name or cols.tag_columns(columns)


def _possible_label_columns(columns: cols.Columns, header: list[Any]) -> list[int]:
    return [n for n, column in enumerate(columns) if _may_hold_labels(column, cols.key(header[n]) if header else None)]


def _is_named_as_labels(key: str | None) -> bool:
    return key in cols.TAG_NAMES or is_named_as_predictions(key)


def _may_hold_labels(column: list[Any], key: str | None) -> bool:
    """Tell whether a column may hold entity labels. `key` is its normalised name, or None without a header."""
    if key in (*cols.WORD_NAMES, *cols.OTHER_NAMES) or _OTHER_ANNOTATION_NAME.fullmatch(key or ""):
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
    return is_tagged and cols.tag_share(filled) >= cols.MIN_TAG_SHARE and not cols.are_chunks(filled)


def _is_unused(column: list[Any], key: str | None, role: str) -> bool:
    """Tell whether a column is a field that a tool left empty. Among predictions, nothing may be all that was found."""
    if all(map(is_empty, column)):
        is_sparse = any(cell != column[0] for cell in column)
        if is_sparse and (_is_named_as_labels(key) or _CORRECTIONS_NAME.search(key or "")):
            return False  # an empty list on some rows deletes their entities
        return role != "predicted" or not _is_named_as_labels(key)
    return key is None and role != "predicted" and not cols.types_in(column)


def are_named_as_layers(names: Sequence[Any]) -> bool:
    """Tell whether all these names but one have a word such as `nested` or `layer`."""
    return sum(not _LAYER_NAME.search(text_of(name)) for name in names) <= 1


def is_padded(column: list[Any]) -> bool:
    """Tell whether a column has `_` or `-` in some cells, and is not one of chunks."""
    return any(cell in PADDING for cell in column) and not cols.are_chunks(_without_padding(column))


def _is_padded_layer(column: list[Any]) -> bool:
    """Tell whether a column has tags, with `_` or `-` between them."""
    return is_padded(column) and bool(tags := _without_padding(column)) and all(map(is_explicit_tag, tags))


def _without_padding(column: list[Any]) -> list[str]:
    return list({text_of(cell).strip() for cell in column}.difference(PADDING, ["", "O"]))


def are_layers(columns: cols.Columns) -> bool:
    """Tell whether each column's entities lie in or around those to its left. A second annotation would repeat many."""
    layers = [to_spans([tag if split_prefix(tag) else "O" for tag in map(text_of, column)]) for column in columns]
    if (rows := len(columns[0])) > HEAD_ROWS / 2:  # the first rows of a file may end inside an entity
        layers = [[span for span in layer if span.end < rows] for layer in layers]
    later = sum(map(len, islice(filter(None, layers), 1, None)))
    pairs = overlaps_across_layers(layers)
    nested = [(span, other) for span, other in pairs if overlap_of(span, other) == "nested"]
    if not nested or len(pairs) < 0.9 * later:
        return False
    # One or two of the same type may be where a second annotation disagrees about an edge.
    return len(nested) >= MIN_NESTED or len(layers) > 2 or any(span.type != other.type for span, other in nested)


def overlaps_across_layers(layers: Sequence[Sequence[Span]]) -> list[tuple[Span, Span]]:
    """Pair each entity with one of an earlier layer that it overlaps, unless it repeats one."""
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


class SecondaryLabelColumn:
    """A column of labels that is not read, and so must agree with the one that is."""

    def __init__(
        self,
        name: str,
        key: str | None,
        head: list[SpanSample],
        source: Source,
        label_names: list[str],
        line: int,
        default_style: SpanStyle | None,
    ) -> None:
        """Learn how the column is written from `head`, whose `spans` are its cells. Without a header, `key` is None."""
        self.name, self.source, self.silent_copy = name, source, source.silent_copy(label_names)
        cells = [sample.spans for sample in head]
        self.is_unused = _is_unused(cells, key, source.options.role)
        self.is_readable = any(holds_entities(cell) or _has_integer_tags(cell) for cell in cells)
        self.scheme: TagScheme | None = None
        self.style = SpanStyle()
        tags = [tag for sample in head if not holds_spans(sample.spans) for tag in cols.sampled_tags(sample.spans)]
        try:
            spans = (sample._replace(spans=spans_in(sample.spans)) for sample in head if holds_spans(sample.spans))
            self.style = infer_span_style(spans, self.silent_copy, source.place(line), default_style)
            self.scheme = TagScheme(self.silent_copy, tags, line)
        except InputError:  # integers without names, or spans that could mean two things
            self.is_readable = False
        if self.scheme and self.scheme.numbered and "O" not in self.silent_copy.label_names:  # such as parts of speech
            self.scheme, self.is_readable = None, False

    def is_filled(self, cell: Any) -> bool:
        """Tell whether a cell of this column states labels, and so has to be compared."""
        return cell not in (None, "") and (not self.is_unused or holds_entities(cell))

    def check(self, cell: SpanSample, expected: list[Sentence], main_name: str, line: int) -> None:
        """Refuse the file if a cell's entities differ from `expected`, which the column `main_name` gave."""
        if not expected:
            return
        try:
            found = self._read(cell, line)
        except (BadRow, InputError):
            if self.is_readable:
                detail = (
                    f"{self.name} is passed over for {main_name}. To choose, pass {self.source.options.column_flag}"
                )
                self.source.findings.add("warning", "other labels that cannot be read", self.source.place(line), detail)
            return
        if _entities_by_letter(found) != _entities_by_letter(expected):
            raise several_labels_error(sorted([main_name, self.name]), self.source, line, layers=cell.text is None)

    def _read(self, cell: SpanSample, line: int) -> list[Sentence]:
        """Read a cell's spans or tags into sentences, reporting nothing."""
        if holds_spans(cell.spans) or is_empty(cell.spans):
            text = cell.text if isinstance(cell.text, str) else " ".join(cell.words or [])
            return read_spans(text, spans_in(cell.spans), self.silent_copy, line, style=self.style, words=cell.words)
        if self.scheme is None:
            raise BadRow("invalid tags", "")
        tags = tags_in(cell.spans)
        return self.scheme.sentence(cell.words or words_in(cell.text, len(tags)), tags, line)


def _has_integer_tags(cell: Any) -> bool:
    tags = cols.sampled_tags(cell)
    return len(tags) > 1 and all(map(is_integer, tags))


def _entities_by_letter(sentences: Sequence[Sentence]) -> list[Span]:
    """Return the entities with offsets in letters, so that they compare equal however the words were split."""
    words: list[str] = []
    spans: list[Span] = []
    for sentence in sentences:
        spans += (span.shifted(len(words)) for span in sentence.entities)
        words += sentence.tokens
    return to_nonspace_offsets(words, spans)
