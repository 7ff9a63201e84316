"""Read JSON records of words and tags, or of a text and its spans, as the rows of a table; and a run's own splits.

The records of doccano, Argilla, `suggest` and `read_corpus` are first cleared of what would pass for a second column
of labels. A sentence may also be a list of [word, tag] or (word, part of speech, tag), in JSON or as Python prints it.
"""

import re
import reprlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import regex

from ner_trainer.data.char_spans import BY_WORD, as_object, span_fields
from ner_trainer.data.columns import (
    SUGGESTION,
    as_list,
    holds_entities,
    holds_spans,
    is_named_as_predictions,
    several_labels_error,
    spans_in,
    tags_in,
    text_of,
)
from ner_trainer.data.files import GAP, OPENING, STRING, JsonValue, Row, TextFile, is_json, read_literals
from ner_trainer.data.layout import MAX_COLUMNS, find_layout, no_layout_error
from ner_trainer.data.model_labels import read_unlabelled
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import (
    BY_MODEL,
    ID_IS_INTEGER,
    NOT_LABELLED,
    VERSION_KEY,
    BadRow,
    Example,
    Findings,
    Pair,
    ReadOptions,
    Record,
    Sentence,
    as_id,
    printable,
    quoted,
    require_known_record,
)
from ner_trainer.data.rows import RowReader
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, outermost, to_iob2
from ner_trainer.data.tags import TagScheme, is_integer, is_tag_or_unknown
from ner_trainer.errors import InputError

HEAD_RECORDS = 500
CORPUS_COLUMNS = {"tokens", "ner_tags", "spans", "file", "line"}  # of `read_corpus`, where overlaps are kept
SUGGESTED = "suggested"  # the key of a pick's `label` as we wrote it, which doccano passes on unchanged

_CONVERTED_KEYS = {*Sentence._fields, "word_offsets", ID_IS_INTEGER}
_RESPONSES = ".responses"  # ends the name of a column of annotations in Argilla
_INPUT_LABELS = ("input_entities", "input_label", "input_suggested")  # that a pick's text came with
_STALE_KEYS = ("entities", SUGGESTED, *_INPUT_LABELS)
_WORD_TAGS = regex.compile(rf"{OPENING}{STRING}(?:,{GAP}(?P<cell>{STRING}|(?:-?\d++|None|null){GAP}))++,?{GAP}[\])]")


SplitRow = dict[str, Any]
SplitReader = Callable[[SplitRow, Source], Callable[[SplitRow, int], list[Any]]]  # makes a reader from the first row

_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"source_row":\s*\d+,\s*"file":')
_FIELDS = {*Sentence._fields, *Pair._fields, *Example._fields}
_KEYS = {*_FIELDS, "entities", "overlaps", "label_map", VERSION_KEY}
_IOB2 = re.compile(r"[BI]-\S.*")


def is_json_objects(source: Source) -> bool:
    """Tell whether a file is JSON or JSON Lines of any kind."""
    return is_json(source.file)


def as_table(
    records: Iterable[JsonValue], source: Source, on_late_key: Callable[[int, str, Any], None] = lambda *_: None
) -> tuple[list[str], list[Row], Iterable[Row]]:
    """Turn objects into a table whose header is the first ones' keys. Return the header, the first rows and all rows.

    A key that only a later object has is passed to `on_late_key`, and ignored with a warning.
    """
    objects = only_objects(records, source)
    first = list(islice(objects, HEAD_RECORDS))
    header = list(dict.fromkeys(name for _, record in first for name in record))[:MAX_COLUMNS]
    head = [(line, [record.get(name) for name in header]) for line, record in first]

    def later_rows() -> Iterator[Row]:
        """Yield the rows after the first ones, and report each key that the header lacks."""
        # Where files were joined, these keys may first appear after the rows that gave the header.
        late = [name for name in (BY_MODEL, VERSION_KEY, *NOT_LABELLED) if name not in header]
        known = {*header, *late}
        for line, record in objects:
            source.late_marks = {name: record[name] for name in late if name in record}
            if not known.issuperset(record):
                for name in sorted(record.keys() - known):
                    on_late_key(line, name, record[name])
                unknown = quoted(", ".join(sorted(record.keys() - known)))
                source.findings.add(
                    "warning", "records with keys that the first ones lack", source.place(line), f"{unknown}, ignored"
                )
            yield line, list(map(record.get, header))

    return header, head, chain(head, later_rows())


def read_objects(records: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[Sentence]:
    """Read JSON objects as sentences. `features` are those that `datasets` saved."""

    def refuse_late_labels(line: int, name: str, cell: Any) -> None:
        """Refuse a key that the first records lack, if it holds entities too."""
        if holds_entities(cell) and not (source.options.label_column_name or is_named_as_predictions(name)):
            raise several_labels_error([quoted(read_from), quoted(name)], source, line, "hold labels")

    records = _without_suggestions(source.read_each(records, partial(_as_declared, source)), source)
    first = list(islice(records, HEAD_RECORDS))
    if not source.options.text_column_name and _are_converted(first):
        source.options = replace(source.options, text_column_name="tokens")
    records = _without_derived_tags(_with_agreed_responses(chain(first, records), first, source), first, source)
    header, head, rows = as_table(records, source, refuse_late_labels)
    if not head:
        return iter(())
    if (layout := find_layout(head, source, header)) is None:
        raise no_layout_error(head, source, header)
    read_from = header[layout.tags]
    if (names := class_names(features, read_from)) and not source.options.label_column_name:
        same_classes = {n for n, name in enumerate(header) if class_names(features, name) == names} - {layout.tags}
        layout = replace(layout, other_labels=tuple(sorted({*layout.other_labels, *same_classes})))
    source.label_names = source.label_names or names
    if layout.row_holds == "word":
        rows = ((line, list(map(text_of, cells))) for line, cells in rows)
    label_names = {at: class_names(features, header[at]) for at in layout.other_labels}
    return RowReader(layout, source, label_names=label_names).read(rows)


def _as_declared(source: Source, record: Any, line: int) -> list[JsonValue]:
    """Pass a record on with what it says of its offsets, unless a later release wrote it."""
    if isinstance(record, dict):
        require_known_record(record)
        if record.keys() >= {"uncertainty", "label", "entities"}:  # `suggest` passes other labels on as they were
            is_doccano = source.options.label_column_name in (None, "label")
        else:
            is_doccano = "Comments" in record and source.options.format in (None, "auto")
        if is_doccano and source.options.format != "doccano":
            source.options = replace(source.options, format="doccano")
    match record:
        case {"text": str(text), "entities": list(spans)} if record.get(VERSION_KEY):
            # Our offsets are exclusive code points, and a span that quotes its text is not doubted.
            quotes = [{"text": text[slice(*span_fields(it)[:2])]} if "start" in as_object(it) else {} for it in spans]
            record = record | {"entities": [quote | as_object(it) for quote, it in zip(quotes, spans, strict=True)]}
    return [(line, record)]


def _are_converted(head: list[JsonValue]) -> bool:
    """Tell whether `convert` or `read_corpus` gave these records with their text, so that any spans count words."""
    return bool(head) and all(
        isinstance(record, dict)
        and {"tokens", "text"} <= record.keys() <= _CONVERTED_KEYS
        and not record.keys().isdisjoint(("word_offsets", "text_start"))
        for _, record in head
    )


def class_names(features: dict[str, Any], column: str) -> list[str]:
    """Return the names of a column's `ClassLabel`, or none if it has no such feature."""
    feature = features.get(column) or {}
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return list(inner.get("names") or [])


def only_objects(records: Iterable[JsonValue], source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the records that are JSON objects, and report each other one as a fault."""
    for line, record in records:
        if isinstance(record, dict):
            yield line, record
        else:
            source.add_fault(line, BadRow("invalid records", f"{reprlib.repr(record)} is not a JSON object"))


def objects_in(record: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """Return the list of objects under a key, or an empty list if the key is absent."""
    value = record.get(name) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow("invalid records", f'"{name}" is {reprlib.repr(value)}, not a list of objects')
    return value


def doccano_labels(text: str, entities: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
    """Convert entities to doccano's `label`: [start, end, type] in JavaScript's count, in which an emoji is two."""
    wide = [] if text.isascii() else [at for at, character in enumerate(text) if character > "\uffff"]
    return [
        [*(found[edge] + bisect_left(wide, found[edge]) for edge in ("start", "end")), found["label"]]
        for found in entities
    ]


def _without_suggestions(records: Iterable[JsonValue], source: Source) -> Iterator[JsonValue]:
    """Drop the model's entities from records that `suggest` wrote, and keep the corrected ones.

    Where the file is read as predictions, drop the corrections instead. Other records pass as they are.
    """
    asked, role = source.options.label_column_name, source.options.role
    for line, record, is_untouched in _with_untouched_flag(iter(records)):
        match record:
            case {"text": str(), "uncertainty": _, "label": list(), "entities": list()} if asked not in _STALE_KEYS:
                wanted = "entities" if role == "predicted" and not asked else "label"
                mark = (
                    {BY_MODEL: is_untouched and record.get(BY_MODEL) is not False} if asked in (None, "label") else {}
                )
                if mark.get(BY_MODEL):
                    refuse_unlabelled_pick(record, source)
                yield line, _without(record, *_STALE_KEYS, "label") | {wanted: record[wanted]} | mark
            case {"uncertainty": _, "Comments": _} if asked not in _INPUT_LABELS:  # doccano has dropped `entities`
                yield line, _without(record, *_INPUT_LABELS)
            case {"entities": [{"score": _}, *_], "label": []} if role != "predicted" and not asked:
                # Someone may have deleted the model's entities, or nobody may have looked at them.
                raise several_labels_error(['"entities"', '"label"'], source, line)
            case _:
                yield line, record


def refuse_unlabelled_pick(fields: dict[str, Any], source: Source) -> None:
    """Raise an InputError for an untouched pick that no model has read, since its words would pass for no entities."""
    if fields["uncertainty"] is None and source.options.role != "predicted" and not source.options.as_released:
        raise InputError(
            f"{source.name} has texts that were picked for labelling, and that nobody has labelled yet. Label them "
            f"first, with `ner-trainer review {source.name} --out PAGE`, or in doccano or Label Studio."
        )


def _with_untouched_flag(records: Iterator[JsonValue]) -> Iterator[tuple[int, Any, bool]]:
    """Add to each record whether `suggest` wrote it, and nobody has changed the labels of any that it wrote.

    One change shows that someone has been through the file, and has accepted the rest.
    """
    for line, record in records:
        if not _is_from_suggest(record):
            yield line, record, False
            continue
        rest = [(line, record), *records]
        is_untouched = all(_has_suggested_labels(it) for _, it in rest if _is_from_suggest(it))
        yield from ((line, it, is_untouched and _is_from_suggest(it)) for line, it in rest)


def _is_from_suggest(record: Any) -> bool:
    """Tell whether a record has the keys of `suggest`, in its order. doccano's export starts with an id."""
    return isinstance(record, dict) and list(islice(record, 4)) == ["text", "entities", "uncertainty", "label"]


def _has_suggested_labels(record: dict[str, Any]) -> bool:
    """Tell whether a record of `suggest` still has the model's entities as its `label`."""
    with suppress(AttributeError, KeyError, TypeError):  # someone has edited it
        return bool(record["label"] == doccano_labels(record["text"], record["entities"]))
    return False


def _with_agreed_responses(records: Iterable[JsonValue], head: list[JsonValue], source: Source) -> Iterable[JsonValue]:
    """Replace each list of responses in Argilla's flat export by the submitted spans. Leave other records alone."""
    cells = [cell for _, record in head if isinstance(record, dict) for cell in record.items() if "." in cell[0]]
    answered = {key for key, cell in cells if key.endswith(_RESPONSES) and any(map(holds_spans, _list_or_empty(cell)))}
    suggested = [key for key, cell in cells if key.endswith(SUGGESTION) and holds_spans(cell)]
    answered |= {key.removesuffix(SUGGESTION) + _RESPONSES for key in suggested} & {key for key, cell in cells if cell}
    asked, is_gold = source.options.label_column_name, source.options.role != "predicted"
    if not answered or (asked in suggested and is_gold):
        return records
    return _merge_responses(records, {asked} if asked in answered else answered, source)


def _merge_responses(records: Iterable[JsonValue], questions: set[Any], source: Source) -> Iterator[JsonValue]:
    """Keep one submitted response to each question. Skip a record that has none, and report one where they disagree."""

    def merge(record: Any, line: int) -> list[JsonValue]:
        """Return an Argilla record with its submitted responses as its labels, or nothing if it has none."""
        if not isinstance(record, dict):
            return [(line, record)]
        submitted = {key: _submitted_responses(record, key) for key in questions}
        if not any(submitted.values()):
            source.add_repair(line, "tasks that nobody has labelled left out")
            return []
        for key, responses in submitted.items():
            if len({str(sorted(map(str, _list_or_empty(spans)))) for spans in responses}) > 1:
                raise BadRow("tasks labelled in several ways", f"the {quoted(key)} disagree", "Submit only one")
        return [(line, record | {key: next(iter(responses), None) for key, responses in submitted.items()})]

    return source.read_each(records, merge)


def _submitted_responses(record: dict[str, Any], question: str) -> list[Any]:
    responses = _list_or_empty(record.get(question))
    statuses = _list_or_empty(record.get(f"{question}.status")) or ["submitted"] * len(responses)
    return [spans for spans, status in zip(responses, statuses, strict=False) if status == "submitted"]


def _list_or_empty(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else []


def _without_derived_tags(records: Iterable[JsonValue], head: list[JsonValue], source: Source) -> Iterable[JsonValue]:
    """Drop `ner_tags` where they are just the outermost of `spans`, as `read_corpus` gives them.

    Tags that say anything else stay, and the user must then choose. Other files' records pass as they are.
    """
    if source.options.label_column_name or not all(_has_derived_tags(record) for _, record in head):
        return records
    if not any(record["spans"] or "line" in record for _, record in head):  # nothing shows whose records they are
        return records
    return ((line, _without(record, "ner_tags") if _has_derived_tags(record) else record) for line, record in records)


def _without(record: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: cell for name, cell in record.items() if name not in names}


def parse_row(header: list[str], cells: list[str]) -> dict[str, Any]:
    """Parse a row of CSV that was saved from `read_corpus` back into its record."""
    parsers = {"tokens": as_list, "ner_tags": as_list, "spans": spans_in}
    return {name: parsers.get(name, str)(cell) for name, cell in zip(header, cells, strict=False)}


def _has_derived_tags(record: Any) -> bool:
    """Tell whether a record's `ner_tags` are exactly the outermost of its `spans`."""
    match record:
        case {"tokens": list(words), "ner_tags": list(tags), "spans": list(listed)}:
            spans = [Span(*span_fields(item)[:3]) for item in listed]  # type: ignore[arg-type]
            fit = (
                type(name) is str and end and start in range(end) and end <= len(words) for start, end, name in spans
            )
            return all(fit) and tags == to_iob2(outermost(spans), len(words))
    return False


def is_word_tags(source: Source) -> bool:
    """Tell whether a file starts with a list of [word, tag] lists or tuples."""
    if not (start := _WORD_TAGS.match(source.file.start)) or len(regex.sub(GAP, "", start["brackets"])) < 2:
        return False
    last = start["cell"].strip().strip("'\"")
    return (
        is_tag_or_unknown(last) or is_integer(last) or last in ("None", "null") or (last.isupper() and " " not in last)
    )


def read_word_tags(source: Source) -> Iterator[Sentence]:
    """Read sentences that are lists of (word, tag) or (word, part of speech, tag)."""
    return read_objects(source.read_each(read_literals(source.file, 2, source.add_fault), _as_columns), {}, source)


def _as_columns(items: Any, line: int) -> list[JsonValue]:
    """Turn a list of [word, tag] into one record with a list for each column: "words", and the others by number."""
    if not isinstance(items, list | tuple):
        items = [items]
    for item in items:
        if not isinstance(item, list | tuple) or len(item) < 2 or len(item) != len(items[0]):
            raise BadRow("invalid records", f"{reprlib.repr(item)} is not [word, tag], as the others are")
    columns = enumerate(zip(*items, strict=True), start=1)
    return [(line, {"words" if at == 1 else str(at): list(cells) for at, cells in columns})] if items else []


def is_split_file(path: Path, text_column: str = "line") -> bool:
    """Tell whether a run wrote this file as a held-out split. One with a further key, such as predictions, is not."""
    with suppress(InputError):
        if _START.match(TextFile(path, None).magic):
            first = Source(str(path), ReadOptions(encoding="utf-8"), Findings()).first_record
            if isinstance(first, dict) and {"line"} <= first.keys() <= _KEYS:
                return text_column in first or (text_column == "tokens" and {"entities", VERSION_KEY} <= first.keys())
    return False


def read_split_file(source: Source, reader_for: SplitReader) -> Iterator[Record]:
    """Read a held-out split, ignoring the options that described the run's data, such as columns and encoding."""
    source.file = TextFile(source.file.path, "utf-8")
    first = source.first_record
    if source.options.new_types == first.get("label_map"):  # applied twice, it could swap types back
        source.options = replace(source.options, label_map=None)
    if ("spans" in first or first.get("overlaps")) and source.options.on_overlap == "error":
        source.options = replace(source.options, on_overlap="keep")
    read_content = reader_for(first, source)

    def read_row(row: SplitRow, line: int) -> list[Record]:
        """Read one row, and give its records the file, line and row number that they first came from."""
        require_known_record(row)
        source.id, source.document = as_id(row.get("id")), str(row.get("document"))
        source.in_document = row.get("in_document") is not False
        source.by_model = row.get(BY_MODEL) is True
        source.name_document(row.get("document_name"))
        records = read_content(row, line)
        match row:
            case {"file": str(file), "line": int(original_line), "source_row": int(number)}:
                if 0 <= original_line < 2**32 and 0 <= number < 2**32:
                    origin: SplitRow = {"file": printable(file), "line": original_line}
                    return [it._replace(**origin, source_row=at) for at, it in enumerate(records, number)]
        return records  # someone added this row, so its origin is this file

    return source.read_each(only_objects(source.records(), source), read_row)


def sentence_reader(first: SplitRow, source: Source) -> Callable[[SplitRow, int], list[Sentence]]:
    """Return a function that reads one row of a held-out split of sentences."""
    scheme, style = TagScheme(source, ["O", "B-X"], 1), BY_WORD._replace(types_are_final=True)

    def read_sentence(row: SplitRow, line: int) -> list[Sentence]:
        """Read a row's raw text with its entities, or its words with their spans or else their tags."""
        text, start = row.get("text"), row.get("text_start")
        source.text = text if isinstance(text, str) else None
        source.text_start = start if type(start) is int and 0 <= start < 2**32 else None
        unlabelled = read_unlabelled(row, source, line)
        if "entities" in row:
            by_character = style._replace(counts_words=False)
            return read_spans(text, row["entities"], source, line, style=by_character, unlabelled=unlabelled)
        if (words := as_list(row.get("tokens"))) is None:
            raise BadRow("missing words", 'this record has no list under "tokens"')
        if "spans" in row:
            return read_spans(words, row["spans"], source, line, style=style, words=words, unlabelled=unlabelled)
        tags = tags_in(row.get("ner_tags"))
        # A type that came from spans may look like several tags, as "Vitamin B-12" does.
        scheme.known |= {
            tag: tag for tag in set(tags) - scheme.known.keys() if _IOB2.fullmatch(tag) and tag.isprintable()
        }
        return scheme.sentence(words, tags, line, unlabelled)

    return read_sentence
