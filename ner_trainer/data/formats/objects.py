"""MERGED."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import regex

from ner_trainer.data.columns import as_list, holds_spans, spans_in, text_of
from ner_trainer.data.files import GAP, OPENING, STRING, JsonValue, Row, is_json, read_literals
from ner_trainer.data.label_columns import SUGGESTION, holds_entities, is_named_as_predictions, several_labels
from ner_trainer.data.layout import MAX_COLUMNS, find_layout, no_layout
from ner_trainer.data.records import BadRow, Sentence, quoted
from ner_trainer.data.rows import RowReader
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, outermost, to_iob2
from ner_trainer.data.tags import is_evident, is_integer

# --- was data/formats/derived_tags.py
# What `read_corpus` returns where overlaps are kept: every entity under `spans`, and the outermost as tags too.

COLUMNS = {"tokens", "ner_tags", "spans", "file", "line"}


def without_derived_tags(records: Iterable[JsonValue], head: list[JsonValue], source: Source) -> Iterable[JsonValue]:
    """Tags that say anything else stay, and so are compared with the spans. Other files' records pass as they are."""
    if source.options.label_column_name or not all(_has_derived_tags(record) for _, record in head):
        return records
    if not any(record["spans"] or "line" in record for _, record in head):  # nothing shows whose records they are
        return records
    return ((line, _without_tags(record) if _has_derived_tags(record) else record) for line, record in records)


def parsed(header: list[str], cells: list[str]) -> dict[str, Any]:
    """The record that a row of CSV prints."""
    parsers = {"tokens": as_list, "ner_tags": as_list, "spans": spans_in}
    return {name: parsers.get(name, str)(cell) for name, cell in zip(header, cells, strict=False)}


def _has_derived_tags(record: Any) -> bool:
    match record:
        case {"tokens": list(words), "ner_tags": list(tags), "spans": list(listed)} if "text" not in record:
            spans = [span for item in listed if (span := _as_span(item, len(words)))]
            return len(spans) == len(listed) and tags == to_iob2(outermost(spans), len(words))
    return False


def _as_span(item: Any, words: int) -> Span | None:
    match item:
        case {"start": int(start), "end": int(end), "type": str(name)} | [int(start), int(end), str(name)]:
            return Span(start, end, name) if 0 <= start < end <= words else None
    return None


def _without_tags(record: dict[str, Any]) -> dict[str, Any]:
    return {name: cell for name, cell in record.items() if name != "ner_tags"}


# --- was data/formats/tools/argilla.py
# Argilla's flat export, in JSON or Parquet: each annotator's response to a question, and a model's suggestion.

RESPONSES = ".responses"


def with_agreed_responses(records: Iterable[JsonValue], head: list[JsonValue], source: Source) -> Iterable[JsonValue]:
    """Each list of responses becomes the spans that were submitted. Any other file's records pass as they are."""
    cells = [cell for _, record in head if isinstance(record, dict) for cell in record.items() if "." in cell[0]]
    answered = {key for key, cell in cells if key.endswith(RESPONSES) and any(map(holds_spans, _listed(cell)))}
    suggested = [key for key, cell in cells if key.endswith(SUGGESTION) and holds_spans(cell)]
    answered |= {key.removesuffix(SUGGESTION) + RESPONSES for key in suggested} & {key for key, cell in cells if cell}
    asked, is_gold = source.options.label_column_name, source.options.role != "predicted"
    if not answered or (asked in suggested and is_gold):
        return records
    return _agreed(records, {asked} if asked in answered else answered, source)


def _agreed(records: Iterable[JsonValue], questions: set[Any], source: Source) -> Iterator[JsonValue]:
    def read(record: Any, line: int) -> list[JsonValue]:
        if not isinstance(record, dict):
            return [(line, record)]
        submitted = {key: _submitted(record, key) for key in questions}
        if not any(submitted.values()):
            source.repair(line, "tasks that nobody has labelled left out")
            return []
        for key, responses in submitted.items():
            if len({str(sorted(map(str, _listed(spans)))) for spans in responses}) > 1:
                raise BadRow("tasks labelled in several ways", f"the {quoted(key)} disagree", "Submit only one")
        return [(line, record | {key: next(iter(responses), None) for key, responses in submitted.items()})]

    return source.each(records, read)


def _submitted(record: dict[str, Any], question: str) -> list[Any]:
    responses = _listed(record.get(question))
    statuses = _listed(record.get(f"{question}.status")) or ["submitted"] * len(responses)
    return [spans for spans, status in zip(responses, statuses, strict=False) if status == "submitted"]


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else []


# --- was data/formats/tools/doccano.py
# What `suggest` writes for doccano, and its export, which still has the model's entities beside the corrected ones.

STALE = ("entities", "input_entities", "input_label")


def as_label(text: str, entities: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
    return [[_in_utf16(text, found["start"]), _in_utf16(text, found["end"]), found["label"]] for found in entities]


def _in_utf16(text: str, offset: int) -> int:
    """doccano's page counts as JavaScript does, where an emoji is two."""
    return offset if text.isascii() else len(text[:offset].encode("utf-16-le", "surrogatepass")) // 2


def without_suggestions(records: Iterable[JsonValue], source: Source) -> Iterator[JsonValue]:
    """Among predictions, it is the corrections that are dropped."""
    asked, role = source.options.label_column_name, source.options.role
    is_untouched, first_line = True, None
    for line, record in records:
        is_untouched, first_line = is_untouched and _is_as_suggested(record), first_line or line
        match record:
            case {"text": str(text), "uncertainty": _, "label": list(label), "entities": list(suggested)} if (
                asked not in STALE
            ):
                kept = {name: value for name, value in record.items() if name not in (*STALE, "label")}
                if role == "predicted" and not asked:
                    yield line, kept | {"entities": suggested}
                else:
                    names = [entity.get("text") for entity in suggested if isinstance(entity, dict)]
                    yield line, kept | {"label": [_quoted(span, text, names) for span in label]}
            case _:
                yield line, record
    # Gold labels that have scores get a warning of their own.
    if first_line and is_untouched and (asked in (None, "label") or (asked == "entities" and role != "gold")):
        warn_of_uncorrected(source, first_line)


def warn_of_uncorrected(source: Source, line: int) -> None:
    if source.options.role != "predicted":
        detail = "its labels are the model's guesses. Correct them in doccano or Label Studio, and pass the export"
        source.findings.add("warning", "files from `suggest` that nobody has corrected", source.place(line), detail)


def _is_as_suggested(record: Any) -> bool:
    """doccano's export starts with its own id, also where every suggestion was accepted."""
    if isinstance(record, dict) and list(record)[:4] == ["text", "entities", "uncertainty", "label"]:
        with suppress(AttributeError, KeyError, TypeError):  # someone has edited it
            return bool(record["label"] == as_label(record["text"], record["entities"]))
    return False


def _quoted(span: Any, text: str, names: list[Any]) -> Any:
    """A suggestion that was kept shows how the offsets count, which words without spaces cannot."""
    match span:
        case [int(start), int(end), name] if max(text, default="") > "\uffff":
            units = text.encode("utf-16-le", "surrogatepass")[2 * start : 2 * end]
            if (quote := units.decode("utf-16-le", "surrogatepass")) in names:
                return {"start": start, "end": end, "label": name, "text": quote}
    return span


# --- was data/formats/objects.py
# JSON and JSON Lines whose objects have words and tags, or a text and its spans, as doccano writes them.

HEAD_RECORDS = 500
_CONVERTED = {"tokens", "ner_tags", "spans", "id", "text", "word_offsets", "document", "document_name", "in_document"}


def is_json_objects(source: Source) -> bool:
    return is_json(source.file)


def read_json_objects(source: Source) -> Iterator[Sentence]:
    return read_objects(source.records(), {}, source)


def as_table(
    records: Iterable[JsonValue], source: Source, on_late_key: Callable[[int, str, Any], None] = lambda *_: None
) -> tuple[list[str], list[Row], Iterable[Row]]:
    """Objects are the rows of a table, and their keys its header. Gives that, the first rows, and all the rows."""
    objects = only_objects(records, source)
    first = list(islice(objects, HEAD_RECORDS))
    header = list(dict.fromkeys(name for _, record in first for name in record))[:MAX_COLUMNS]
    head = [(line, [record.get(name) for name in header]) for line, record in first]

    def later_rows() -> Iterator[Row]:
        known = set(header)
        for line, record in objects:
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
    """`features` are those that `datasets` saved."""

    def refuse_late_labels(line: int, name: str, cell: Any) -> None:
        if holds_entities(cell) and not (source.options.label_column_name or is_named_as_predictions(name)):
            raise several_labels([quoted(read_from), quoted(name)], source, line, "hold labels")

    records = without_suggestions(records, source)
    first = list(islice(records, HEAD_RECORDS))
    if not source.options.text_column_name and _are_converted(first):
        source.options = replace(source.options, text_column_name="tokens")
    records = without_derived_tags(with_agreed_responses(chain(first, records), first, source), first, source)
    header, head, rows = as_table(records, source, refuse_late_labels)
    if not head:
        return iter(())
    if (layout := find_layout(head, source, header)) is None:
        raise no_layout(head, source, header)
    read_from = header[layout.tags]
    if (names := class_names(features, read_from)) and not source.options.label_column_name:
        twins = {n for n, name in enumerate(header) if class_names(features, name) == names} - {layout.tags}
        layout = replace(layout, rivals=tuple(sorted({*layout.rivals, *twins})))
    source.label_names = source.label_names or names
    if layout.row_holds == "word":
        rows = ((line, list(map(text_of, cells))) for line, cells in rows)
    return RowReader(layout, source, label_names={n: class_names(features, header[n]) for n in layout.rivals}).read(
        rows
    )


def _are_converted(head: list[JsonValue]) -> bool:
    """Whether `convert` wrote them with their raw text, so that any spans count the words and not that."""
    return all(
        isinstance(record, dict) and {"tokens", "text", "word_offsets"} <= record.keys() <= _CONVERTED
        for _, record in head
    )


def class_names(features: dict[str, Any], column: str) -> list[str]:
    feature = features.get(column) or {}
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return list(inner.get("names") or [])


def only_objects(records: Iterable[JsonValue], source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, record in records:
        if isinstance(record, dict):
            yield line, record
        else:
            source.fault(line, BadRow("invalid records", f"{reprlib.repr(record)} is not a JSON object"))


def objects_in(record: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """The list of objects under a key, which may be absent."""
    value = record.get(name) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow("invalid records", f'"{name}" is {reprlib.repr(value)}, not a list of objects')
    return value


# --- was data/formats/word_tags.py
# A sentence as a list of [word, tag] or (word, part of speech, tag), in JSON or as Python prints it.

_START = regex.compile(rf"{OPENING}{STRING}(?:,{GAP}(?P<cell>{STRING}|\d++{GAP}))++,?{GAP}[\])]")


def is_word_tags(source: Source) -> bool:
    if not (start := _START.match(source.file.start)) or len(regex.sub(GAP, "", start["brackets"])) < 2:
        return False
    last = start["cell"].strip().strip("'\"")
    return is_evident(last) or is_integer(last) or (last.isupper() and " " not in last)


def read_word_tags(source: Source) -> Iterator[Sentence]:
    return read_objects(source.each(read_literals(source.file, 2, source.fault), _as_columns), {}, source)


def _as_columns(items: Any, line: int) -> list[JsonValue]:
    """Named by their numbers, but for the words."""
    if not isinstance(items, list | tuple):
        items = [items]
    for item in items:
        if not isinstance(item, list | tuple) or len(item) < 2 or len(item) != len(items[0]):
            raise BadRow("invalid records", f"{reprlib.repr(item)} is not [word, tag], as the others are")
    columns = enumerate(zip(*items, strict=True), start=1)
    return [(line, {"words" if at == 1 else str(at): list(cells) for at, cells in columns})] if items else []
