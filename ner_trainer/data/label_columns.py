"""Choose the column of labels.

Names decide among several: those of predictions are left out, and those of layers are read together. Any other choice
is the user's.
"""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ner_trainer.data import columns as cols
from ner_trainer.data.char_spans import span_fields
from ner_trainer.data.columns import holds_spans, is_empty, spans_in, text_of
from ner_trainer.data.records import NOT_LABELLED, printable
from ner_trainer.data.source import Source
from ner_trainer.data.tags import is_integer, without_unknown
from ner_trainer.errors import InputError

SUGGESTION = ".suggestion"  # ends the name of a column of predictions in Argilla

_LAYER_NAME = re.compile(r"(?<![a-z])(?:nested|inner|layer)(?![a-z])", re.IGNORECASE)
_PREDICTIONS_NAME = re.compile(
    r"(?:y|ner|model|label|tag)?s?pred(?:s|ict.*|tags?|labels?|ner.*|entities|spans|scores?)?|.*suggest(?:ions?|ed.*)"
)
_CORRECTIONS_NAME = re.compile(r"correct|fixed|gold|label|entit|span")
_OTHER_ANNOTATION_NAME = re.compile(r".*(?:chunk|relation|box).*|rels?|(?:prev|next).*")


def label_columns(columns: cols.Columns, header: list[Any], source: Source) -> list[int]:
    """Return the column of labels to read, followed by the others that hold labels or may do so further down.

    The options decide, then names and content, and never the order of named columns.
    """
    if asked := source.options.label_column_name:
        if onwards := re.fullmatch(r"([1-9][0-9]*)-", asked):  # a folder's files may differ in width
            return list(range(int(onwards[1]) - 1, len(columns)))
        return cols.find_columns(asked, header)
    if masks := cols.columns_named(header, ("privacymask",)):  # ai4privacy derives its other labels from these
        return masks
    if any(name in NOT_LABELLED for name in header):  # printed, their ranges look like spans
        columns = [["-"] * len(it) if name in NOT_LABELLED else it for name, it in zip(header, columns, strict=True)]
    possible = [
        n for n, column in enumerate(columns) if _may_hold_labels(column, cols.key(header[n]) if header else None)
    ]
    if not (found := _likeliest_label_columns(columns, header, possible) if header else cols.tag_columns(columns)):
        return []
    if not header:
        return sorted({*found, *(number for number in possible if number > found[0])})
    candidates = [found[0], *sorted(set(possible) - {found[0]}, key=lambda number: text_of(header[number]))]
    predictions = [number for number in candidates if is_named_as_predictions(header[number])]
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


def _likeliest_label_columns(columns: cols.Columns, header: list[Any], possible: list[int]) -> list[int]:
    """Return the columns of labels under a header, best first: by their names, or else by their content."""
    by_name = cols.columns_named(header, cols.TAG_NAMES)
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
    unnamed = [number for number in possible if any(map(holds_entities, columns[number]))]
    unnamed.sort(key=lambda number: (-cols.tag_share(columns[number]), text_of(header[number])))
    if by_name:  # predictions are no stand-in for labels that are empty
        unnamed = [number for number in unnamed if not is_named_as_predictions(header[number])]
    empty_lists = [number for number in by_name if number not in filled and columns[number][0] in ([], "[]")]
    return unnamed or empty_lists or filled or by_name or cols.tag_columns(columns)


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
    tags = without_unknown(cols.sampled_tags_in(filled))
    if _is_named_as_labels(key) and all(map(is_integer, tags)):
        return True
    # An id such as s_1 looks like a tag too, but has no O beside it.
    has_entities = key is not None and any(tag.startswith("B-") and tag[2:].isalpha() for tag in tags)
    is_tagged = "O" in tags or has_entities or _is_named_as_labels(key)
    return is_tagged and cols.tag_share(filled) >= cols.MIN_TAG_SHARE and not cols.are_chunks(filled)


def states_labels(column: list[Any], key: str | None, *, empty_counts: bool) -> bool:
    """Tell whether a further column that may hold labels has any in the first rows, and is not just an unused field.

    `empty_counts` is for a file with a model's output, where "no entities" may be the prediction or its correction.
    """
    if not all(map(is_empty, column)):
        return key is not None or empty_counts or bool(cols.types_in(column))
    is_named = _is_named_as_labels(key) or bool(_CORRECTIONS_NAME.search(key or ""))
    has_lists = [cell in ([], "[]") for cell in column]
    return is_named and any(has_lists) and (empty_counts or not all(has_lists))  # on only some rows, [] deletes


def are_named_as_layers(names: Sequence[Any]) -> bool:
    """Tell whether all these names but one have a word such as `nested` or `layer`."""
    return len(names) > 1 and sum(not _LAYER_NAME.search(text_of(name)) for name in names) <= 1
