"""One annotation of raw text, under the names that tools give its parts."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ner_trainer.data.findings import BadRow
from ner_trainer.data.labels.scheme import name_of
from ner_trainer.data.source import Source
from ner_trainer.data.text.tags import parse_tag

# In order of preference, in lower case and without underscores.
_PLACES = ("", "offset", "char", "position", "pos", "index", "idx")
_STARTS = (*(f"start{place}" for place in _PLACES), "begin", "offset", "beginoffset", "charstart")
_ENDS = (*(f"end{place}" for place in _PLACES), "charend", "stop")
_TYPES = ("label", "labels", "entitytype", "type", "category", "entitygroup", "entity", "tag", "tagname", "labelname")
_HINTS = ("value", "entityvalue", "word", "mention", "surface", "entitytext")
_TAG = re.compile(r"[BIESLU]-\S.*")


class Mark(NamedTuple):
    start: int
    end: int
    type: str
    quote: str | None = None  # what the tool says that it covers
    line: int | None = None  # where each has a line of its own
    hint: str | None = None  # what it may cover: some tools give a normal form here


def parts_of(span: Any) -> tuple[int | None, int | None, Any, Any, Any]:
    """The start, the end, the type, the quote and the hint. Each is None if it is absent."""
    if isinstance(span, list | tuple) and len(span) >= 3:
        return _offset(span[0]), _offset(span[1]), span[2], None, None
    if not isinstance(span, dict):
        return None, None, None, None, None
    filled = tuple(key for key, value in span.items() if value is not None)
    start, end, name, hint, quote, length = map(span.get, _keys_of_parts(filled))
    if end is None and isinstance(start, int) and isinstance(length, int):
        end = start + length
    return _offset(start), _offset(end), name, quote, hint


@lru_cache(maxsize=256)  # a file's spans nearly all have the same keys
def _keys_of_parts(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of two spellings of one key the sorted last counts, so that their order does not."""
    spelt = {str(key).lower().replace("_", ""): key for key in sorted(keys, key=str)}
    parts = (_STARTS, _ENDS, _TYPES, _HINTS, ("text",), ("length",))
    return tuple(next((spelt[name] for name in names if name in spelt), None) for names in parts)


def as_mark(span: Any, source: Source) -> Mark:
    start, end, name, quote, hint = (*span[:4], None) if isinstance(span, Mark) else parts_of(span)
    if isinstance(name, list) and len(name) == 1:
        name = name[0]
    if type(name) is int:
        name = name_of(name, source)
    name = " ".join(name.split()) if isinstance(name, str) else ""
    if start is None or end is None or not name or not name.isprintable():
        raise BadRow("invalid spans", f"{reprlib.repr(span)} is not a span with a start, an end and one type")
    quote, hint = (text if isinstance(text, str) else None for text in (quote, hint))
    return Mark(start, end, name, quote, span.line if isinstance(span, Mark) else None, hint)


def is_outside(mark: Mark) -> bool:
    return mark.type in ("O", "o")


def are_tags(marks: Iterable[Mark]) -> bool:
    """Whether the types are all tags such as B-PER. E-MAIL alone is not one, nor B-cell beside T-cell."""
    types = {mark.type for mark in marks}
    return all(map(_TAG.fullmatch, types)) and any(name[0] in "BI" for name in types)


def joined(text: str, marks: list[Mark]) -> Iterator[Mark]:
    """Marks whose types are tags, as entities. One continues another if only space lies between them."""
    entity = None
    for mark in sorted(marks, key=lambda mark: mark[:2]):
        prefix, name = parse_tag(mark.type) if _TAG.fullmatch(mark.type) else ("S", mark.type)
        adjoins = entity and entity.end <= mark.start and not text[entity.end : mark.start].strip()
        if entity and adjoins and prefix in "IE" and name == entity.type:
            entity = entity._replace(end=mark.end)
        else:
            yield from filter(None, [entity])
            entity = mark._replace(type=name)
        if prefix in "ES":
            yield entity
            entity = None
    yield from filter(None, [entity])


def _offset(value: Any) -> int | None:
    digits = str(value).removesuffix(".0") if isinstance(value, int | float | str) else ""
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None
