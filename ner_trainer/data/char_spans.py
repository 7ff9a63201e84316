"""Spans as annotation tools write them: parsing one, and reading from a file's first records how all are counted."""

import re
import reprlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import regex

from ner_trainer.data.records import BadRow, Place, quoted
from ner_trainer.data.segmentation import UNSPACED
from ner_trainer.data.source import Source
from ner_trainer.data.spans import parse_tag
from ner_trainer.data.tags import label_name
from ner_trainer.errors import InputError

# The keys that tools give a span's fields, in order of preference, in lower case and without underscores.
_OFFSET_SUFFIXES = ("", "offset", "char", "position", "pos", "index", "idx")
_STARTS = (*(f"start{suffix}" for suffix in _OFFSET_SUFFIXES), "begin", "offset", "beginoffset", "charstart")
_ENDS = (*(f"end{suffix}" for suffix in _OFFSET_SUFFIXES), "charend", "stop")
_TYPES = (
    *("label", "labels", "entitytype", "entitylabel", "type", "category", "entitygroup", "entity", "tag", "tagname"),
    *("labelname", "displayname"),
)
_TEXT_HINTS = ("value", "entityvalue", "word", "mention", "surface", "entitytext", "entity")
_NORMAL_FORM = re.compile(r"value|word|norm|canon|lemma|concept|wiki|link|id$", re.IGNORECASE)  # in a key
_TAG = re.compile(r"[BIESLU]-\S.*")

MAX_SAMPLED_SPANS = 300
MAX_SHORT_ENDS = 10  # in a row. Fewer may be slips, or names before a suffix of one letter
# A character that continues a word. A name rightly stops before a genitive's s, a Korean particle, or the 1 of BRCA1.
_SMALL = r"[\p{Ll}\p{Lo}\p{M}]"
_SAME_WORD = regex.compile(rf"(?![s\p{{Hangul}}{UNSPACED}])(?:(?<={_SMALL}){_SMALL}|(?<=\p{{Lu}})\p{{Lu}}|(?<=\d)\d)")
_LAST_OF_WORD = regex.compile(r"\S(?!\w)")


class CharSpan(NamedTuple):
    """An annotation of raw text by its offsets. They count characters once the file's `SpanStyle` has been applied."""

    start: int
    end: int
    type: str
    text: str | None = None  # what the tool says that it covers
    line: int | None = None  # in formats that give each span a line of its own
    text_hint: str | None = None  # what it may cover: some tools give a normal form here

    @property
    def quote(self) -> str | None:
        return self.text_hint if self.text is None else self.text


class SpanStyle(NamedTuple):
    """How a file writes its spans: what the offsets count, where a span ends, and whether types are tags."""

    counts_words: bool = False
    inclusive: bool = False  # the end is the span's last word, not the first after it
    types_are_tags: bool | None = None  # such as B-PER. None: decide for each text
    customary: bool = False  # the format prescribes this style, so reading it is no repair
    types_are_final: bool = False  # an earlier reading gave these types, and has warned of any that look like tags
    utf16: bool = False  # the format declares that characters are counted in UTF-16 units
    mention_key: str | None = None  # where spans quote their text under a key other than "text"
    # These two grow while a file is read, where no format says how it counts.
    last_ends: deque[bool] | None = None  # whether each of the latest spans stopped short
    ruled_out: set[tuple[str, str]] | None = None  # other ways of counting, which some record did not fit


DECLARED = SpanStyle(types_are_tags=False)  # for a format with a field for the type, in which B-cell is a type
BY_WORD = SpanStyle(counts_words=True, types_are_tags=False, customary=True)  # as `convert` and SpERT write
GLINER = BY_WORD._replace(inclusive=True)


class SpanSample(NamedTuple):
    """A record's text and spans as the file has them, from which to infer its style."""

    text: Any
    spans: Any
    words: list[str] | None = None  # where the record lists them


def parse_spans(raw_spans: Iterable[Any], source: Source, mention_key: str | None = None) -> Iterator[CharSpan]:
    """Yield a CharSpan for each span as a file has it, or raise BadRow. A list of types gives one for each type."""
    for raw in raw_spans:
        start, end, types, mention, hint = (*raw[:4], None) if type(raw) is CharSpan else span_fields(raw, mention_key)
        mention, hint = (text if isinstance(text, str) else None for text in (mention, hint))
        line = raw.line if isinstance(raw, CharSpan) else None
        for given in types if types and isinstance(types, list) else [types]:
            name = label_name(given, source) if type(given) is int else given
            name = " ".join(name.split()) if isinstance(name, str) else ""
            if start is None or end is None or not name or not name.isprintable():
                cause = f"{reprlib.repr(raw)} is not a span with a start, an end and a type"
                raise BadRow("invalid spans", cause, line=line)
            yield CharSpan(start, end, name, mention, line, hint)


def as_object(raw: Any) -> dict[Any, Any]:
    """Return a span's fields by name. In a list the type follows the offsets, perhaps after the span's text."""
    if isinstance(raw, list | tuple):
        return dict(zip(("start", "end", "label", "type"), raw, strict=False))
    return raw if isinstance(raw, dict) else {}


def span_fields(raw: Any, mention_key: str | None = None) -> tuple[int | None, int | None, Any, Any, Any]:
    """Return the start, end, type, text and text hint of a span that is a list or an object. Each may be None."""
    fields = as_object(raw)
    filled = tuple(key for key, value in fields.items() if value is not None and key != mention_key)
    start, end, name, hint, mention, length = map(fields.get, _find_field_keys(filled))
    if end is None and isinstance(start, int) and isinstance(length, int):
        end = start + length
    return _parse_offset(start), _parse_offset(end), name, fields.get(mention_key, mention), hint


@lru_cache(maxsize=256)  # a file's spans nearly all have the same keys
def _find_field_keys(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return which of a span object's keys hold its start, end, type, text hint, text and length.

    Of two spellings of one key, the one that sorts last counts, so that their order does not matter.
    """
    spelt = {str(key).lower().replace("_", ""): key for key in sorted(keys, key=str)}
    parts = (_STARTS, _ENDS, _TYPES, _TEXT_HINTS, ("text",), ("length",))
    return tuple(next((spelt.pop(name) for name in names if name in spelt), None) for names in parts)


def _parse_offset(value: Any) -> int | None:
    """Convert a number or a string of digits to an offset, or anything else to None."""
    digits = str(value).removesuffix(".0") if isinstance(value, int | float | str) else ""
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None


def why_invalid(text: str, span: CharSpan) -> str | None:
    """Return what is wrong with a span of this text, or None if it is valid."""
    covered = text[span.start : span.end]
    if span.end > len(text):
        return f"ends beyond the {len(text):,} characters of {quoted(text)}"
    if not covered.strip():
        return f"covers no word of {quoted(text)}"
    if span.text is not None and not is_quoted_as(covered, span):
        return f"covers {quoted(covered)} but claims {quoted(span.text)}"
    return None


def is_quoted_as(covered: str, span: CharSpan) -> bool:
    """Tell whether a span quotes this text. Tools differ in case, in spaces, and in how they write line breaks."""
    quote, found = ("".join(it.replace("\\n", "").casefold().split()) for it in (span.quote or "", covered))
    return quote == found != ""


def trim_spaces(text: str, span: CharSpan) -> CharSpan:
    """Return a span without the spaces at its edges, and without the text that it claimed."""
    covered = text[span.start : span.end]
    start = span.start + len(covered) - len(covered.lstrip())
    return CharSpan(start, start + len(covered.strip()), span.type, line=span.line)


def is_outside(span: CharSpan) -> bool:
    """Tell whether a span has the type O, and so is no entity."""
    return span.type in ("O", "o")


def are_tags(spans: Iterable[CharSpan]) -> bool:
    """Tell whether the spans' types are all tags such as B-PER. E-MAIL alone is not one, nor B-cell beside T-cell."""
    types = {span.type for span in spans}
    return all(map(_TAG.fullmatch, types)) and any(name[0] in "BI" for name in types)


def join_tagged(text: str, spans: list[CharSpan]) -> Iterator[CharSpan]:
    """Join spans whose types are tags into entities. One continues another if only space lies between them."""
    unfinished: dict[str, CharSpan] = {}  # by type, since entities of different types may overlap
    for span in sorted(spans, key=lambda span: span[:2]):
        prefix, name = parse_tag(span.type) if _TAG.fullmatch(span.type) else ("S", span.type)
        entity = unfinished.pop(name, None)
        if entity and prefix in "IE" and entity.end <= span.start and not text[entity.end : span.start].strip():
            entity = entity._replace(end=span.end)
        else:
            yield from filter(None, [entity])
            entity = span._replace(type=name)
        if prefix in "ES":
            yield entity
        else:
            unfinished[name] = entity
    yield from unfinished.values()


def customary_style(words_key: str, spans_key: str, cells: list[Any]) -> SpanStyle | None:
    """Return the style of the known format that has these keys, spelt as by `columns.key`, or None."""
    objects = [span if isinstance(span, dict) else {} for cell in cells if isinstance(cell, list) for span in cell]
    if any("token_start" in span for span in objects):  # Prodigy's, whose start and end count characters
        return None
    if (words_key, spans_key) == ("tokens", "entities"):
        return BY_WORD if all("type" in span for span in objects) else None
    return {("tokens", "spans"): BY_WORD, ("tokenizedtext", "ner"): GLINER}.get((words_key, spans_key))


def spans_for_inference(raw_spans: Any, source: Source, mention_key: str | None = None) -> list[CharSpan]:
    """Parse a record's spans of entities in order to infer a style. A faulty record gives none."""
    if isinstance(raw_spans, list):
        with suppress(BadRow):  # it is reported when the record is read
            return [span for span in parse_spans(raw_spans, source, mention_key) if not is_outside(span)]
    return []


def infer_span_style(
    samples: Iterable[SpanSample], source: Source, place: Place, customary: SpanStyle | None = None
) -> SpanStyle:
    """Read a file's span style from its format and its first records, or raise an InputError if they leave it open.

    `customary` is the style of the format whose keys the records have.
    """
    records = [record for record in samples if isinstance(record.spans, list)]
    mention_key, stated = _find_mention_key(records), (source.options.format or "").lower()
    parsed = ((record, span) for record in records for span in spans_for_inference(record.spans, source, mention_key))
    seen = list(islice(parsed, MAX_SAMPLED_SPANS))
    tagged = are_tags(span for _, span in seen) if seen else None
    if style := {"gliner": GLINER, "spert": BY_WORD}.get(stated) or _word_style(records, seen, customary, place):
        return style._replace(types_are_tags=bool(tagged), mention_key=mention_key)
    ends = {stops_short(record.text, span) for record, span in seen if isinstance(record.text, str)}
    if ends - {None} == {True}:
        raise inclusive_ends_error(place, "every span")
    style = SpanStyle(types_are_tags=tagged, utf16=stated == "doccano", mention_key=mention_key)
    return style._replace(last_ends=deque(maxlen=MAX_SHORT_ENDS), ruled_out=set())


def _find_mention_key(records: list[SpanSample]) -> str | None:
    """Return the key under which most of the first spans have a piece of their text that is as long as they are."""
    spans = list(islice(((record, raw) for record in records for raw in record.spans), MAX_SAMPLED_SPANS))
    keys: Counter[str] = Counter()
    for (text, _, words), raw in spans:
        start, end, _, mention, _ = span_fields(raw)
        for key, value in as_object(raw).items():
            if mention is None and start is not None and end and isinstance(value, str) and not value.isdecimal():
                is_piece = isinstance(text, str) and len(value) - (end - start) in (0, 1) and value in text
                keys[key] += is_piece or value == " ".join((words or [])[start:end])
    likely = (key for key, count in keys.most_common() if count > len(spans) / 2)
    return next((key for key in likely if not _NORMAL_FORM.search(str(key))), None)


def _word_style(
    records: list[SpanSample], seen: list[tuple[SpanSample, CharSpan]], customary: SpanStyle | None, place: Place
) -> SpanStyle | None:
    """Return the style of spans that count words, or None if they count characters. Refuse if it could be either."""
    as_words: set[bool] = set()  # whether the ends are inclusive, for each quote that is right if they count words
    listed: list[tuple[CharSpan, int]] = []  # with the number of their record's words
    for (text, _, words), span in seen:
        text = text if isinstance(text, str) else ""
        if words and len(words) != len(text):  # else each word is a character, and both counts are the same
            listed.append((span, len(words)))
        words = words or text.split(maxsplit=span.end + 1)
        possible = (it for it in (False, True) if span.end + it <= len(words))
        ends = {it for it in possible if is_quoted_as("".join(words[span.start : span.end + it]), span)}
        if not ends and any(is_quoted_as(text[span.start : span.end + it], span) for it in (False, True)):
            return None
        if not is_quoted_as(text[span.start : span.end], span):  # a quote that is right both ways shows nothing
            as_words |= ends
    if not as_words and sum(span.end > length for span, length in listed) > len(listed) / 2:
        return None
    if not as_words and customary != GLINER and any(isinstance(record.text, str) for record in records):
        if not listed:
            return None
        raise InputError(
            f"{place}: the spans may count the characters of the text, or the listed words. "
            "Name the column that they count with --text_column_name."
        )
    if len(as_words) == 1 and (customary is None or as_words != {customary.inclusive}):
        return SpanStyle(counts_words=True, inclusive=as_words.pop())
    if not listed and not as_words:
        return customary
    # A span that the custom cannot explain may be faulty, or may show that the file does not follow it.
    if customary and not any(it.end == (length if customary.inclusive else it.start) for it, length in listed):
        return customary
    raise InputError(
        f"{place}: the spans count words, as in GLiNER and SpERT, and too little shows whether an end is a span's "
        "last word or the one after. For JSON, pass --format gliner if it is the last, or else --format spert. "
        'Or give each span its "text", or write a tag for each word.'
    )


def stops_short(text: str, span: CharSpan) -> bool | None:
    """Tell whether a span lacks just the last letter of a word. Return None if either kind of end would suit it."""
    if span.text or (span.text_hint and text.startswith(span.text_hint, span.start)):
        return None
    return bool(_LAST_OF_WORD.match(text, span.end)) and (True if _SAME_WORD.match(text, span.end) else None)


def inclusive_ends_error(place: Place, which: str) -> InputError:
    """Build the error for spans that stop one letter short, and quote no text that would show whether they mean to."""
    return InputError(
        f"{place}: {which} stops one letter before the end of a word. If the ends are inclusive, add 1 to each. "
        'If they are meant so, give each span its "text", as in {"start": 0, "end": 3, "label": "PER", "text": "Ada"}.'
    )
