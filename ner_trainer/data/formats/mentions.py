"""Read entities that are listed by their text and have no offsets, as language models write them.

They come by type, as pairs, in GLiNER2's training records or in LangExtract's files. Each mention is placed in its text
by exact match, and the record is then read like any other with spans.
"""

import re
import reprlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import regex

from ner_trainer.data import columns as cols
from ner_trainer.data.char_spans import CharSpan, is_quoted_as, span_fields
from ner_trainer.data.columns import holds_entities, several_labels_error
from ner_trainer.data.files import JsonValue, literal_in
from ner_trainer.data.formats.objects import read_objects
from ner_trainer.data.records import BY_MODEL, BadRow, Sentence, quoted
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.sheets import SEPARATORS, csv_table
from ner_trainer.data.source import Source
from ner_trainer.data.terms import INSIDE_A_WORD

NOT_IN_TEXT = "mentions that are not in their text"
MAX_VOTES = 100  # of the records with labels, from which a file's form is told

_LANGEXTRACT = "extractions"
_GLINER2 = ("output", "schema")
_GLINER2_OTHER_TASKS = {"classifications", "json_structures", "relations"}
_LABEL_NAMES = (*cols.TAG_NAMES, "mentions", "namedentities", _LANGEXTRACT, *_GLINER2)
_OFFSET_KEY = re.compile(r"start|begin|offset|position|^end|end$|^stop$|^span$", re.IGNORECASE)
_PRINTED = re.compile(r"""\s*(?:\{|\[\s*[\[({\]])""")  # an object, or a list that is not one of words or tags
_INSIDE_WORD = regex.compile(INSIDE_A_WORD)
_PARTICLE = regex.compile(r"[\uac00-\ud7af]")  # a Korean name ends before the particle in its word


class Mention(NamedTuple):
    """An entity's text and type."""

    text: str
    type: str
    interval: Offsets | None = None  # where LangExtract has aligned it, perhaps only roughly


def is_mentions(source: Source) -> bool:
    """Tell whether a file of JSON or CSV has texts with lists of mentions."""
    return _find_mentions_key(_records(source.silent_copy()), source) is not None


def read_mentions(source: Source) -> Iterator[Sentence]:
    """Read a file of JSON or CSV that has texts with lists of mentions."""
    return read_any_objects(_records(source), {}, source)


def read_json(source: Source) -> Iterator[Sentence]:
    """Read a file of JSON records, whether they have tags, spans or mentions."""
    return read_any_objects(source.records(), {}, source)


def read_any_objects(records: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[Sentence]:
    """Read JSON objects as sentences, after placing their mentions if that is what they have."""
    first, records = tee(records)
    if name := _find_mentions_key(first, source):
        records = source.read_each(records, partial(_with_spans, name, source))
    return read_objects(records, features, source)


def _records(source: Source) -> Iterator[JsonValue]:
    """Yield the records of a JSON file, or the rows of a CSV file whose first line names a column of labels."""
    if source.first_record is not None:
        yield from source.records()
        return
    first_line = source.file.start.partition("\n")[0]
    separator = max(SEPARATORS, key=first_line.count)
    if _label_keys(first_line.split(separator), source):
        rows = iter(csv_table(source.file, separator).rows())
        _, header = next(rows)
        yield from ((line, dict(zip(header, cells, strict=False))) for line, cells in rows if cells)


def _label_keys(names: Iterable[str], source: Source) -> list[str]:
    """List the keys that may hold mentions: the one that the user has named, or those with a usual name."""
    asked = source.options.label_column_name
    return [name for name in names if cols.key(name) in ((cols.key(asked),) if asked else _LABEL_NAMES)]


def _text_in(record: Any, source: Source) -> str | None:
    """Return a record's text, or None if it has none."""
    if not isinstance(record, dict):
        return None
    asked, cells = source.options.text_column_name, list(record.values())
    named = cols.columns_named(list(record), (cols.key(asked),) if asked else cols.TEXT_NAMES)
    return next((cells[at] for at in named if isinstance(cells[at], str)), None)


def _find_mentions_key(records: Iterable[JsonValue], source: Source) -> str | None:
    """Return the key under which most of the first labelled records list mentions, or None.

    Records without entities show little, so they decide only where there are no others.
    """
    votes: Counter[str | None] = Counter()
    if_all_empty = None
    for line, record in records:
        names = _label_keys(record, source) if _text_in(record, source) is not None else []
        listed = {name: found for name in names if (found := _parse_mentions(record[name])) is not None}
        if not listed or (not source.options.label_column_name and _has_other_labels(record, listed)):
            votes[None] += not _is_for_another_task(record)
        elif len(filled := [name for name in listed if listed[name]]) > 1:
            raise several_labels_error(list(map(quoted, filled)), source, line, "list mentions")
        elif filled:
            votes[filled[0]] += 1
        else:
            shown = (name for name in listed if cols.key(name) not in cols.TAG_NAMES or not cols.is_empty(record[name]))
            if_all_empty = if_all_empty or next(shown, None)
        if votes.total() == MAX_VOTES:
            break
    return max([None, *votes], key=votes.__getitem__) if votes.total() else if_all_empty


def _has_other_labels(record: dict[str, Any], listed: Iterable[str]) -> bool:
    """Tell whether a record has spans or tags beside its mentions. Those say more, so they are read."""
    for name in record.keys() - set(listed):
        cell, key = record[name], cols.key(name)
        is_labels = cols.holds_spans(cell) or (key not in cols.WORD_NAMES and len(cols.sampled_tags(cell)) > 1)
        if is_labels and (key in cols.TAG_NAMES or holds_entities(cell)):
            return True
    return False


def _is_for_another_task(record: Any) -> bool:
    """Tell whether a record of GLiNER2's has only classes, structures or relations, and so says nothing of entities."""
    outputs = [record.get(name) for name in _GLINER2] if isinstance(record, dict) else []
    return any(
        isinstance(output, dict) and output.get("entities") is None and _GLINER2_OTHER_TASKS & output.keys()
        for output in outputs
    )


def _parse_mentions(cell: Any) -> list[Mention] | None:
    """Return the mentions in a cell, or None if it holds anything else."""
    if isinstance(cell, str) and _PRINTED.match(cell):
        cell = literal_in(cell)
    if isinstance(cell, dict):
        cell = cell.get("entities", cell)
    if isinstance(cell, dict):  # Arrow gives every record all the types, with None for those that it lacks
        if not all(isinstance(texts, list | None) for texts in cell.values()):
            return None
        cell = [(text, name) for name, texts in cell.items() for text in texts or ()]
    if not isinstance(cell, list):
        return None
    mentions = list(filter(None, map(_parse_mention, cell)))
    return mentions if len(mentions) == len(cell) else None


def _parse_mention(item: Any) -> Mention | None:
    """Parse a pair or an object. Return None for a word with its tag, and for a span, even one that lacks an offset."""
    match item:
        case {"extraction_text": str(text), "extraction_class": str(name)}:
            match item.get("char_interval"):
                case {"start_pos": int(start), "end_pos": int(end)}:
                    return Mention(text, name, (start, end))
            return Mention(text, name)
        case [str(text), str(name)] if name != "O" and not name.startswith(("B-", "I-")):
            return Mention(text, name)
        case dict() if all(value is None for key, value in item.items() if _OFFSET_KEY.search(str(key))):
            _, _, label, quote, hint = span_fields(item)
            return _parse_mention([quote or hint or item.get("name"), label])
    return None


def _with_spans(name: str, source: Source, record: Any, line: int) -> list[JsonValue]:
    """Replace a record's mentions by spans. A record that has none is left for `read_objects` to judge."""
    if not isinstance(record, dict):
        return [(line, record)]
    if _is_for_another_task(record):
        source.add_repair(line, "records of GLiNER2's other tasks left out")
        return []
    cell, text = record.get(name), _text_in(record, source)
    if (mentions := _parse_mentions(cell)) is not None:
        cell = _place_mentions(text, mentions, source, line) if text is not None else []
    elif not (cols.is_empty(cell) or cols.holds_spans(cell)):
        fix = 'Write them as {"PER": ["Ada"]} or as [["Ada", "PER"]]'
        raise BadRow("invalid records", f"{reprlib.repr(cell)} is not a list of mentions with their types", fix)
    record = {key: value for key, value in record.items() if key != name}
    if name == _LANGEXTRACT and cols.is_empty(record.get(BY_MODEL)):
        record[BY_MODEL] = True
    return [(line, record | {name if source.options.label_column_name else "entities": cell})]


def _place_mentions(text: str, mentions: list[Mention], source: Source, line: int) -> list[dict[str, Any]]:
    """Return the spans of a text's mentions, and report those that it lacks.

    A mention stands at its interval if the text there is its own, and otherwise wherever it occurs.
    """
    aligned: dict[Offsets, set[str]] = defaultdict(set)
    types_of: dict[str, set[str]] = defaultdict(set)
    for mention, name, at in mentions:
        if at and 0 <= at[0] < at[1] <= len(text) and is_quoted_as(text[slice(*at)], CharSpan(*at, name, mention)):
            aligned[at].add(name)
        else:
            types_of[unicodedata.normalize("NFC", " ".join(mention.split()))].add(name)
    found = _find_occurrences(text, types_of)
    for mention in sorted(types_of.keys() - found.values()):
        source.findings.add("warning", NOT_IN_TEXT, source.place(line), f"{quoted(mention)}, left out")
    types_at = {at: types_of[mention] for at, mention in found.items()} | aligned
    if source.options.on_overlap != "keep":
        types_at = {at: types_at[at] for at in _longest(types_at, len(text))}
        for at, names in types_at.items():
            if len({source.options.new_types.get(name, name) for name in names} - {"O"}) > 1:
                cause = f"{quoted(text[slice(*at)])} is listed as {' and as '.join(map(quoted, sorted(names)))}"
                fix = "Keep one type, give the record spans with offsets, pass --on_overlap keep for both"
                raise BadRow("mentions with several types", cause, fix)
    return [
        {"start": start, "end": end, "label": name, "text": text[start:end]}
        for (start, end), names in sorted(types_at.items())
        for name in sorted(names)
    ]


def _find_occurrences(text: str, mentions: Iterable[str]) -> dict[Offsets, str]:
    """Find the mentions on word edges, in one pass. Accents may be composed or not, and a space may be a line break."""
    import ahocorasick  # type: ignore[import-not-found]  # an exported model runs without it

    automaton = ahocorasick.Automaton()
    for mention in filter(None, mentions):
        for spelling in (mention, unicodedata.normalize("NFD", mention)):
            automaton.add_word(spelling, (len(spelling), mention))
    if not len(automaton):
        return {}
    automaton.make_automaton()
    matches = (
        (last + 1 - size, last + 1, mention) for last, (size, mention) in automaton.iter(re.sub(r"\s", " ", text))
    )
    return {
        (start, end): mention
        for start, end, mention in matches
        if not _INSIDE_WORD.match(text, start) and (not _INSIDE_WORD.match(text, end) or _PARTICLE.match(text, end))
    }


def _longest(places: Iterable[Offsets], length: int) -> Iterator[Offsets]:
    """Yield the places that no longer one overlaps, in a text of this length. Of two as long, the first is kept."""
    taken = bytearray(length)
    for start, end in sorted(places, key=lambda at: (at[0] - at[1], at[0])):
        if not (taken[start] or taken[end - 1]):  # a longer one that overlaps it covers one of its ends
            taken[start:end] = b"\1" * (end - start)
            yield start, end
