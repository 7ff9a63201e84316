"""The columns of a table: their usual names, what a cell may hold, and choosing among several columns of labels.

A cell may hold a list, a printed list, items with spaces between them, spans, or a score.

Names decide among several: those of predictions are left out, and those of layers are read together. Any other choice
is the user's.
"""

import math
import re
import reprlib
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import regex  # for possessive quantifiers, which re lacks before Python 3.11

from ner_trainer.data.char_spans import span_fields
from ner_trainer.data.files import literal_in
from ner_trainer.data.records import NOT_LABELLED, UNKNOWN, UNKNOWN_TAGS, BadRow, printable
from ner_trainer.data.source import Source
from ner_trainer.data.spans import split_prefix
from ner_trainer.data.tags import is_explicit_tag, is_integer, is_tag_or_unknown, outside_tag, without_unknown
from ner_trainer.errors import InputError

Columns = list[list[Any]]

MIN_TAG_SHARE = 0.2  # of a column of tags. It is low because among bare types only the O is evidently a tag

# In order of preference, as `key` spells them.
TEXT_NAMES = (
    *("text", "sentence", "sentences", "content", "data", "texts", "document", "utterance", "input", "fulltext"),
    *("sourcetext", "rawtext"),
)
WORD_NAMES = ("tokens", "words", "token", "word", "form", "tokenizedtext", "chars", *TEXT_NAMES)
TAG_NAMES = (
    *("nertags", "nertag", "nerlabels", "nerlabel", "ner", "ne", "biotags", "biotag", "iobtags", "iobtag", "bio"),
    *("iob", "iob2", "labels", "label", "tags", "tag", "wordlabels", "entities", "entity", "spans", "ents"),
    *("annotations", "annotation"),
)
SENTENCE_NAMES = ("sentenceid", "sentid", "sentenceidx", "sentenceno", "sentencenumber", "sentenceindex", "sentence")
DOCUMENT_NAMES = ("documentid", "docid", "document", "doc")
ID_NAMES = (
    *("id", "recordid", "exampleid", "sampleid", "textid", "pairid", "sentenceid", "sentid", "externalid", "origid"),
    *("uuid", "guid", "uid", "idx"),
)
ANNOTATOR_NAMES = ("annotatorid", "annotator", "annotatedby", "labeler", "labeller", "coder", "rater", "workerid")
OTHER_NAMES = (
    *("pos", "postag", "postags", "upos", "xpos", "chunk", "chunktags", "lemma", "id", "index", "documentname"),
    *("bymodel", "unlabelled", "unlabelledtypes"),
)

_CHUNK_TYPES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC", "PC"}
_INDEX = re.compile(r"\s*\d+(?:[-.]\d+)?\s*")
_ITEM = regex.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|-?\d++(?:\.\d+)?""", regex.DOTALL)
# NumPy prints no commas, and `ast.literal_eval` would then join all the words into one.
_PRINTED_LIST = regex.compile(rf"\s*[\[(]\s*(?:(?:{_ITEM.pattern})[\s,]*+)*+[\])]\s*", regex.DOTALL)
_GAPS = ("None", "null", "nan", "NaN", "<NA>")
_TAG_ITEM = regex.compile(rf"-?\d++\.(?!\d)|{_ITEM.pattern}|{'|'.join(_GAPS)}", regex.DOTALL)  # NumPy's 1.0 is "1."
_PRINTED_TAGS = regex.compile(rf"\s*\[\s*(?:(?:{_TAG_ITEM.pattern})[\s,]*+)*+\]\s*", regex.DOTALL)
_PRINTED_SPANS = re.compile(r"""\s*(?:\[\s*(?:[\[(]\s*\d|\{\s*['"])|\{\s*['"]entities['"]\s*:)""")
_NUMBER = regex.compile(r"[-+]?(?:\d+\.?\d*+|\.\d+)(?:e[-+]?\d+)?")
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


SUGGESTION = ".suggestion"  # ends the name of a column of predictions in Argilla

_LAYER_NAME = re.compile(r"(?<![a-z])(?:nested|inner|layer)(?![a-z])", re.IGNORECASE)
_PREDICTIONS_NAME = re.compile(
    r"(?:y|ner|model|label|tag)?s?pred(?:s|ict.*|tags?|labels?|ner.*|entities|spans|scores?)?|.*suggest(?:ions?|ed.*)"
)
_CORRECTIONS_NAME = re.compile(r"correct|fixed|gold|label|entit|span")
_OTHER_ANNOTATION_NAME = re.compile(r".*(?:chunk|relation|box).*|rels?|(?:prev|next).*")


def text_of(cell: Any) -> str:
    """Return a cell as text: a string as it is, None as "", and anything else as a short repr."""
    return cell if isinstance(cell, str) else "" if cell is None else reprlib.repr(cell)


def as_list(cell: Any) -> list[str] | None:
    """Return the items of a list, or of one printed by Python, NumPy or JSON. Return None for anything else."""
    if isinstance(cell, str):
        return [_unquote(item) for item in _ITEM.findall(cell)] if _PRINTED_LIST.fullmatch(cell) else None
    if not isinstance(cell, list):
        return None
    kinds = set(map(type, cell))
    if kinds <= {str}:
        return cell
    if kinds <= {str, int, float}:
        return [str(item) for item in cell]
    raise BadRow("invalid lists", f"{reprlib.repr(cell)} holds something other than words or tags")


def tags_in(cell: Any) -> list[str]:
    """Return the tags in a cell: a list, a printed list, or text with spaces or commas between them.

    A null in a list becomes "?".
    """
    if isinstance(cell, list):
        if set(map(type, cell)) <= {str}:
            return cell
        cell = [UNKNOWN if tag is None or (isinstance(tag, float) and math.isnan(tag)) else tag for tag in cell]
    if (listed := as_list(cell)) is not None:
        return listed
    if isinstance(cell, str) and _PRINTED_TAGS.fullmatch(cell):
        return [UNKNOWN if item in _GAPS else _unquote(item.rstrip(".")) for item in _TAG_ITEM.findall(cell)]
    return text_of(cell).strip().removeprefix("[").removesuffix("]").replace(",", " ").split()


def words_in(cell: Any, count: int) -> list[str]:
    """Split a cell into words, in the first way that gives `count` of them, or else in the most usual way."""
    usual = None
    for words in _ways_to_split(cell):
        if len(words) == count:
            return words
        usual = words if usual is None else usual
    return usual or []


def _ways_to_split(cell: Any) -> Iterator[list[str]]:
    """Yield each list of words that a cell may stand for, the most usual first."""
    if (listed := as_list(cell)) is not None:
        yield listed
    if isinstance(cell, list | dict):
        return
    text = text_of(cell)
    yield text.split()
    yield re.findall(r"[^ \t\r\n]+", text)  # no-break spaces inside words
    if re.search(r"[\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]", text):  # a tag a character
        yield list("".join(text.split()))
        yield list(text)


def holds_spans(cell: Any) -> bool:
    """Tell whether a cell holds a list of spans, parsed or printed, rather than tags or text."""
    if isinstance(cell, str):
        return bool(_PRINTED_SPANS.match(cell))
    if isinstance(cell, dict):  # spaCy's way
        return isinstance(cell.get("entities"), list)
    first = cell[0] if isinstance(cell, list) and cell else None
    if isinstance(first, list) and len(first) > 2:  # Arrow's lists have one type, so there the offsets are strings
        return isinstance(first[0], int) or all(str(offset).isdecimal() for offset in first[:2])
    return isinstance(first, dict)


def spans_in(cell: Any) -> Any:
    """Return the list of spans in a cell, parsed if it is printed, and taken out of spaCy's {"entities": ...}."""
    # NumPy prints no commas between objects.
    spans = literal_in(re.sub(r"\}\s*\n\s*\{", "}, {", cell.strip())) if isinstance(cell, str) else cell
    spans = spans.get("entities") if isinstance(spans, dict) else spans
    return None if isinstance(spans, dict) else spans  # such as mentions by type


def is_empty(cell: Any) -> bool:
    return cell in ([], "[]", "", None)


def as_score(cell: Any) -> float | None:
    """Parse a finite number, with a decimal point or comma, or true or false. Return None for anything else."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if len(text) < 100 and _NUMBER.fullmatch(text) and math.isfinite(score := float(text)):
        return score
    return _BOOLEANS.get(text)


def _unquote(item: str) -> str:
    if item[0] not in "'\"":
        return item
    return item[1:-1] if "\\" not in item else literal_in(item) or item[1:-1]


def key(name: Any) -> str:
    """Normalise a column's name for matching: lower case, and only its letters and digits."""
    return re.sub(r"[\W_]", "", text_of(name).casefold())


def columns_named(header: list[Any], names: tuple[str, ...]) -> list[int]:
    """Return the indices of the columns whose normalised name is among `names`, in the order of `names`."""
    keys = [key(name) for name in header]
    return [number for name in names if name in keys for number, found in enumerate(keys) if found == name]


def find_column(option: str, header: list[Any]) -> int | None:
    """Return the index of the column that an option gives by its name, or else by its number counted from 1."""
    exact = [number for number, name in enumerate(header) if name == option]
    if found := exact or columns_named(header, (key(option),) if key(option) else ()):
        return found[0]
    return int(option) - 1 if re.fullmatch(r"[1-9][0-9]{0,3}", option) else None


def find_columns(option: str, header: list[Any]) -> list[int]:
    """Return the indices of the columns that an option lists with commas, or none at all if one is missing."""
    parts = [option] if option in header else [part.strip() for part in option.split(",")]
    found = [number for part in parts if (number := find_column(part, header)) is not None]
    if len(found) < len(parts):
        return [number for number in [find_column(option, header)] if number is not None]
    return list(dict.fromkeys(found))


def distinct_names(header: list[str]) -> list[str]:
    """Return the header with `column_N` in place of each name that is empty or repeats an earlier one."""
    return [name if name and name not in header[:n] else f"column_{n + 1}" for n, name in enumerate(header)]


def sampled_tags(cell: Any) -> list[str]:
    """Return the first tags of a cell, or none if it cannot be parsed."""
    with suppress(BadRow):
        return [tag.strip() for tag in tags_in(cell)[:200]]
    return []


def sampled_tags_in(column: list[Any]) -> list[str]:
    """Return the first tags of each of a column's cells."""
    return [tag for cell in column for tag in sampled_tags(cell)]


def tag_share(column: list[Any]) -> float:
    """Return the share of a column that is evidently tags or spans.

    Words may be "?" too, so it counts for a tag only where most of the column is unknown.
    """
    known = without_unknown(tags := sampled_tags_in(column))
    if tags and not known:
        return 1.0
    if all(map(is_integer, known)) and not any(map(holds_spans, column)):
        return 0.0
    outside, unknown = _outside_tag_in(column), 1 - len(known) / len(tags) if tags else 0.0
    cells = [cell for cell in column if not unknown or without_unknown(sampled_tags(cell) or [""])]
    return max(sum(_tag_share_of_cell(cell, outside) for cell in cells) / len(cells), unknown * (unknown > 0.5))


def _outside_tag_in(column: list[Any]) -> str | None:
    """Return the tag that stands for O in a column that spells it otherwise."""
    return outside_tag([tag for cell in column if not holds_spans(cell) for tag in sampled_tags(cell)])


def _tag_share_of_cell(cell: Any, outside: str | None) -> float:
    """Return the share of a cell's items that are evidently tags, or 1 if it holds spans."""
    if cell in ([], "[]") or holds_spans(cell):
        return 1.0
    tags = without_unknown(sampled_tags(cell)) if "#" not in text_of(cell) else []
    return sum(tag in ("0", outside) or is_explicit_tag(tag) for tag in tags) / max(len(tags), 1)


def tag_columns(columns: Columns) -> list[int]:
    """Return the columns that look like entity tags. More than one means that the user must choose."""
    shares = {number: share for number, column in enumerate(columns) if (share := tag_share(column)) >= MIN_TAG_SHARE}
    # A column in which nothing is known holds the tags only where no other can.
    is_any_known = any(without_unknown(sampled_tags_in(columns[number]) or [""]) for number in shares)
    if not shares or (not is_any_known and _integer_column(columns)):
        return _integer_column(columns)
    not_chunks = [number for number in shares if not are_chunks(columns[number])] or [*shares]
    # Universal NER has remarks beside its tags, with a dash for none.
    not_chunks = [number for number in not_chunks if not _outside_tag_in(columns[number])] or not_chunks
    # A 0 may stand for O, but a column with no other tag is likelier to hold ids.
    not_chunks = [number for number in not_chunks if _has_tags_or_spans(columns[number])] or not_chunks
    best = max(shares[number] for number in not_chunks)
    likely = [number for number in not_chunks if shares[number] >= 0.8 * best]
    if len(likely) == len(columns):  # one of them has to be the words
        likely = likely[1:]
    return [number for number in likely if types_in(columns[number])] or likely[-1:]


def _has_tags_or_spans(column: list[Any]) -> bool:
    return any(map(holds_spans, column)) or any(map(is_explicit_tag, sampled_tags_in(column)))


def are_chunks(column: list[Any]) -> bool:
    """Tell whether a column tags syntactic chunks, such as B-NP, and not entities."""
    return set() < types_in(column) <= _CHUNK_TYPES


def types_in(column: list[Any]) -> set[str]:
    """Return the entity types that a column's tags name."""
    return {(split_prefix(tag) or ("", tag))[1] for tag in set(sampled_tags_in(column))} - {"", "0", *UNKNOWN_TAGS}


def _integer_column(columns: Columns) -> list[int]:
    """Return the last column, in a list, if it holds integers that may be tags."""
    tags = sampled_tags_in(columns[-1])
    are_tags = not {"0", *UNKNOWN_TAGS}.isdisjoint(tags) and all(map(is_integer, without_unknown(tags)))
    return [len(columns) - 1] if len(columns) > 1 and are_tags else []


def word_columns(columns: Columns, tags: int, among: list[int], *, by_place: bool) -> list[int]:
    """Return those of the columns `among` that are likeliest to hold the words for the column `tags`.

    They have a word for each tag, and are neither an index, a sentence's id nor parts of speech. `by_place` is for a
    table without a header, and takes the first such column, if possible to the left of the tags.
    """

    def rank(number: int) -> tuple[bool, ...]:
        """Return what speaks for a column as the words, the weightiest test first."""
        column, fitting = columns[number], 0
        for cell, tag_cell in zip(column, columns[tags], strict=True):
            with suppress(BadRow):
                count = len(sampled_tags(tag_cell))
                fitting += " " in text_of(cell) if holds_spans(tag_cell) else len(words_in(cell, count)) == count
        is_index = sum(bool(_INDEX.fullmatch(text_of(cell))) for cell in column) > 0.9 * len(column)
        fits = (not has_runs(column), fitting > len(column) / 4)
        if by_place:
            return any(column), not is_index, number < tags, *fits
        return any(column), not is_index, *fits, any(text_of(cell) != text_of(cell).upper() for cell in column)

    ranks = {number: rank(number) for number in among}
    highest = max(ranks.values(), default=())
    best = [number for number in among if ranks[number] == highest]
    return best[:1] if by_place else best


def has_runs(column: list[Any]) -> bool:
    """Tell whether values come in runs and never return, as the ids of sentences do when a row is a word."""
    filled = [text for cell in column if (text := text_of(cell).strip())]
    runs = 1 + sum(before != after for before, after in pairwise(filled))
    return bool(filled) and runs == len(set(filled)) and runs <= 0.6 * len(column)


def usual_width(rows: list[list[Any]]) -> int:
    """Return the commonest number of cells in the rows that have more than one."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], -width), default=0)


def are_all_tags(rows: list[list[Any]]) -> bool:
    """Tell whether rows hold tags and nothing else."""
    return any(rows) and all(is_tag_or_unknown(piece) for cells in rows for piece in _pieces(cells))


def is_raw_text(rows: list[list[Any]]) -> bool:
    """Tell whether rows are running text: of several words each, of uneven lengths, and with no O or spans."""
    lengths = [len(_pieces(cells)) for cells in rows]
    is_even = len(rows) > 1 and len(set(lengths)) == 1  # as the columns of CoNLL are
    has_labels = any("O" in _pieces(cells) or any(map(holds_spans, cells)) for cells in rows)
    return sum(lengths) > 3 * len(rows) and not is_even and not has_labels


def are_questions(rows: list[list[Any]], tags: list[Any]) -> bool:
    """Tell whether rows are running text, whose question marks only look like the column `tags`."""
    return UNKNOWN in tags and not _has_tags_or_spans(tags) and is_raw_text(rows)


def _pieces(cells: list[Any]) -> list[str]:
    return " ".join(map(text_of, cells)).split()


def label_columns(columns: Columns, header: list[Any], source: Source) -> list[int]:
    """Return the column of labels to read, followed by the others that hold labels or may do so further down.

    The options decide, then names and content, and never the order of named columns.
    """
    if asked := source.options.label_column_name:
        if onwards := re.fullmatch(r"([1-9][0-9]*)-", asked):  # a folder's files may differ in width
            return list(range(int(onwards[1]) - 1, len(columns)))
        return find_columns(asked, header)
    if masks := columns_named(header, ("privacymask",)):  # ai4privacy derives its other labels from these
        return masks
    if any(name in NOT_LABELLED for name in header):  # printed, their ranges look like spans
        columns = [["-"] * len(it) if name in NOT_LABELLED else it for name, it in zip(header, columns, strict=True)]
    possible = [n for n, column in enumerate(columns) if _may_hold_labels(column, key(header[n]) if header else None)]
    if not (found := _likeliest_label_columns(columns, header, possible) if header else tag_columns(columns)):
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
    return bool(_PREDICTIONS_NAME.fullmatch(key(name)))


def are_scored(column: list[Any]) -> bool:
    """Tell whether a column holds spans that all have a score, as those of `predict` do."""
    spans = [span for cell in column if holds_spans(cell) for span in spans_in(cell) or [None]]
    return bool(spans) and all(isinstance(span, dict) and "score" in span for span in spans)


def holds_entities(cell: Any) -> bool:
    """Tell whether a cell marks at least one entity, by tags or by spans."""
    if is_empty(cell):
        return False
    if not holds_spans(cell):
        return tag_share([cell]) >= MIN_TAG_SHARE and bool(types_in([cell]))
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


def _likeliest_label_columns(columns: Columns, header: list[Any], possible: list[int]) -> list[int]:
    """Return the columns of labels under a header, best first: by their names, or else by their content."""
    by_name = columns_named(header, TAG_NAMES)
    if columns_named(header, ("tokenizedtext",)) and columns_named(header, ("ner",)):
        by_name = [n for n in by_name if key(header[n]) != "nerlabels"]  # GLiNER lists the types there
    filled = [number for number in by_name if not all(map(is_empty, columns[number]))]
    if filled and key(header[filled[0]]).startswith("ner"):
        return filled
    # A "label" may be the class of the whole sentence, and "tags" its parts of speech.
    if evident := [number for number in filled if tag_share(columns[number])]:
        return evident
    if several := [n for n in filled if any(len(sampled_tags(cell)) > 1 for cell in columns[n])]:
        return several
    unnamed = [number for number in possible if any(map(holds_entities, columns[number]))]
    unnamed.sort(key=lambda number: (-tag_share(columns[number]), text_of(header[number])))
    if by_name:  # predictions are no stand-in for labels that are empty
        unnamed = [number for number in unnamed if not is_named_as_predictions(header[number])]
    empty_lists = [number for number in by_name if number not in filled and columns[number][0] in ([], "[]")]
    return unnamed or empty_lists or filled or by_name or tag_columns(columns)


def _is_named_as_labels(key: str | None) -> bool:
    return key in TAG_NAMES or is_named_as_predictions(key)


def _may_hold_labels(column: list[Any], key: str | None) -> bool:
    """Tell whether a column may hold entity labels. `key` is its normalised name, or None without a header."""
    if key in (*WORD_NAMES, *OTHER_NAMES) or _OTHER_ANNOTATION_NAME.fullmatch(key or ""):
        return False
    if not (filled := [cell for cell in column if not is_empty(cell)]):
        return key is not None  # it may be filled further down
    if any(map(holds_spans, filled)):
        return any(map(holds_entities, filled))
    tags = without_unknown(sampled_tags_in(filled))
    if _is_named_as_labels(key) and all(map(is_integer, tags)):
        return True
    # An id such as s_1 looks like a tag too, but has no O beside it.
    has_entities = key is not None and any(tag.startswith("B-") and tag[2:].isalpha() for tag in tags)
    is_tagged = "O" in tags or has_entities or _is_named_as_labels(key)
    return is_tagged and tag_share(filled) >= MIN_TAG_SHARE and not are_chunks(filled)


def states_labels(column: list[Any], key: str | None, *, empty_counts: bool) -> bool:
    """Tell whether a further column that may hold labels has any in the first rows, and is not just an unused field.

    `empty_counts` is for a file with a model's output, where "no entities" may be the prediction or its correction.
    """
    if not all(map(is_empty, column)):
        return key is not None or empty_counts or bool(types_in(column))
    is_named = _is_named_as_labels(key) or bool(_CORRECTIONS_NAME.search(key or ""))
    has_lists = [cell in ([], "[]") for cell in column]
    return is_named and any(has_lists) and (empty_counts or not all(has_lists))  # on only some rows, [] deletes


def are_named_as_layers(names: Sequence[Any]) -> bool:
    """Tell whether all these names but one have a word such as `nested` or `layer`."""
    return len(names) > 1 and sum(not _LAYER_NAME.search(text_of(name)) for name in names) <= 1
