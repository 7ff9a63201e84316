"""Spans as annotation tools write them: parsing one, and inferring from a file's first records how all are counted."""

import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, product
from typing import Any, NamedTuple

from ner_trainer.data.records import BadRow, Place, quoted
from ner_trainer.data.segmentation import Offsets, split_sentences
from ner_trainer.data.source import Source
from ner_trainer.data.spans import parse_tag
from ner_trainer.data.tags import label_name
from ner_trainer.errors import InputError

# The keys that tools give a span's fields, in order of preference, in lower case and without underscores.
_OFFSET_SUFFIXES = ("", "offset", "char", "position", "pos", "index", "idx")
_STARTS = (*(f"start{suffix}" for suffix in _OFFSET_SUFFIXES), "begin", "offset", "beginoffset", "charstart")
_ENDS = (*(f"end{suffix}" for suffix in _OFFSET_SUFFIXES), "charend", "stop")
_TYPES = ("label", "labels", "entitytype", "type", "category", "entitygroup", "entity", "tag", "tagname", "labelname")
_TEXT_HINTS = ("value", "entityvalue", "word", "mention", "surface", "entitytext")
_TAG = re.compile(r"[BIESLU]-\S.*")

MIN_VOTES = 3  # for an unusual style, unless every span says what it covers
MAX_SAMPLED_SPANS = 300
_HANGUL = re.compile(r"[\uac00-\ud7af]")  # a Korean name rightly stops one syllable before the end of its word


class CharSpan(NamedTuple):
    """An annotation of raw text by its offsets. They count characters once the file's `SpanStyle` has been applied."""

    start: int
    end: int
    type: str
    text: str | None = None  # what the tool says that it covers
    line: int | None = None  # in formats that give each span a line of its own
    text_hint: str | None = None  # what it may cover: some tools give a normal form here


class SpanStyle(NamedTuple):
    """How a file writes its spans: what the offsets count, where a span ends, and whether types are tags."""

    counts_words: bool = False
    inclusive: bool = False  # the end is the last one in the span, not the first after it
    types_are_tags: bool | None = None  # such as B-PER. None: decide for each text
    customary: bool = False  # the format prescribes this style, so reading it is no repair
    types_are_final: bool = False  # an earlier reading gave these types, and has warned of any that look like tags


DECLARED = SpanStyle(types_are_tags=False)  # for a format with a field for the type, in which B-cell is a type
BY_WORD = SpanStyle(counts_words=True, types_are_tags=False, customary=True)  # as `convert` and SpERT write
GLINER = BY_WORD._replace(inclusive=True)


class SpanSample(NamedTuple):
    """A record's text and spans as the file has them, from which to infer its style."""

    text: Any
    spans: Any
    words: list[str] | None = None  # where the record lists them


def parse_spans(raw_spans: Iterable[Any], source: Source) -> Iterator[CharSpan]:
    """Yield a CharSpan for each span as a file has it, or raise BadRow. A list of types gives one for each type."""
    for raw in raw_spans:
        start, end, types, mention, hint = (*raw[:4], None) if isinstance(raw, CharSpan) else span_fields(raw)
        mention, hint = (text if isinstance(text, str) else None for text in (mention, hint))
        line = raw.line if isinstance(raw, CharSpan) else None
        for given in types if types and isinstance(types, list) else [types]:
            name = label_name(given, source) if type(given) is int else given
            name = " ".join(name.split()) if isinstance(name, str) else ""
            if start is None or end is None or not name or not name.isprintable():
                cause = f"{reprlib.repr(raw)} is not a span with a start, an end and a type"
                raise BadRow("invalid spans", cause, line=line)
            yield CharSpan(start, end, name, mention, line, hint)


def span_fields(raw: Any) -> tuple[int | None, int | None, Any, Any, Any]:
    """Return the start, end, type, text and text hint of a span that is a list or an object. Each may be None."""
    if isinstance(raw, list | tuple) and len(raw) >= 3:
        return _parse_offset(raw[0]), _parse_offset(raw[1]), raw[2], None, None
    if not isinstance(raw, dict):
        return None, None, None, None, None
    filled = tuple(key for key, value in raw.items() if value is not None)
    start, end, name, hint, mention, length = map(raw.get, _find_field_keys(filled))
    if end is None and isinstance(start, int) and isinstance(length, int):
        end = start + length
    return _parse_offset(start), _parse_offset(end), name, mention, hint


@lru_cache(maxsize=256)  # a file's spans nearly all have the same keys
def _find_field_keys(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return which of a span object's keys hold its start, end, type, text hint, text and length.

    Of two spellings of one key, the one that sorts last counts, so that their order does not matter.
    """
    spelt = {str(key).lower().replace("_", ""): key for key in sorted(keys, key=str)}
    parts = (_STARTS, _ENDS, _TYPES, _TEXT_HINTS, ("text",), ("length",))
    return tuple(next((spelt[name] for name in names if name in spelt), None) for names in parts)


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
    # Tools differ in how they quote line breaks.
    if span.text is not None and _without_whitespace(span.text) != _without_whitespace(covered):
        return f"covers {quoted(covered)} but claims {quoted(span.text)}"
    return None


def _without_whitespace(text: str) -> str:
    """Remove all whitespace from a text, and line breaks that are written as a backslash and an n."""
    return "".join(text.replace("\\n", "").split())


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


def spans_for_inference(raw_spans: Any, source: Source) -> list[CharSpan]:
    """Parse a record's spans of entities in order to infer a style. A faulty record gives none."""
    if isinstance(raw_spans, list):
        with suppress(BadRow):  # it is reported when the record is read
            return [span for span in parse_spans(raw_spans, source) if not is_outside(span)]
    return []


def infer_span_style(
    samples: Iterable[SpanSample], source: Source, place: Place, customary: SpanStyle | None = None
) -> SpanStyle:
    """Infer a file's span style from its first records, or raise an InputError if they leave it open.

    Spans that count words are taken to follow the format's `customary` style, unless they contradict it.
    """
    as_characters: Counter[str] = Counter()
    as_words: Counter[str] = Counter()
    fitting_ends: Counter[bool] = Counter()  # spans that fit as characters, by whether the end is inclusive
    seen: list[CharSpan] = []
    has_words = has_text = False
    for text, raw_spans, words in samples:
        has_words, has_text = has_words or bool(words), has_text or isinstance(text, str)
        if not (spans := spans_for_inference(raw_spans, source)):
            continue
        if isinstance(text, str):
            as_characters.update(_votes_as_characters(text, spans))
            fitting_ends.update(_fitting_ends(text, spans, words or []))
        if words or isinstance(text, str):
            as_words.update(vote for span in spans for vote in _votes_as_words(words or text.split(), span))
        if len(seen := seen + spans) >= MAX_SAMPLED_SPANS:
            break
    tagged = are_tags(seen) if seen else None
    if stated := {"gliner": GLINER, "spert": BY_WORD}.get((source.options.format or "").lower()):
        return stated._replace(types_are_tags=bool(tagged))
    max_beyond = len(seen) / (2 if customary and not has_text else 20)
    may_count_words = (has_words or any(span.text for span in seen)) and as_words["beyond"] <= max_beyond
    if (may_count_words and (seen or customary)) and (
        not has_text
        or as_characters["misaligned"] > len(seen) / 2
        or (has_words and _spans_count_words(fitting_ends, len(seen), customary, place))
    ):
        inclusive = _word_ends_are_inclusive(as_words, len(seen), customary, place)
        is_customary = customary is not None and inclusive == customary.inclusive
        return SpanStyle(counts_words=True, inclusive=inclusive, types_are_tags=bool(tagged), customary=is_customary)
    votes = as_characters["inclusive"] + as_characters["inclusive by mention"]
    is_enough = votes >= MIN_VOTES or as_characters["inclusive by mention"] == len(seen) > 0
    return SpanStyle(inclusive=is_enough and votes >= 9 * as_characters["exclusive"], types_are_tags=tagged)


def _word_boundaries(text: str, spans: list[CharSpan], words: list[str]) -> tuple[set[int], set[int]]:
    """Return the offsets at which the listed words start, and those at which they end.

    With no words, or if one is not in the text, the text is cut into words as `predict` cuts it.
    """
    found: list[Offsets] = []
    for word in words:
        if (start := text.find(word, found[-1][1] if found else 0)) >= 0:
            found.append((start, start + len(word)))
    if not words or len(found) < len(words):
        found = list(chain.from_iterable(split_sentences(text[: max(span.end for span in spans) + 100])))
    return {start for start, _ in found}, {end for _, end in found}


def _votes_as_characters(text: str, spans: list[CharSpan]) -> Iterable[str]:
    """Yield what each span shows if offsets count characters: an exclusive end, an inclusive one, or no fit."""
    starts, ends = _word_boundaries(text, spans[:MAX_SAMPLED_SPANS], [])
    for start, end, _, mention, _, hint in spans[:MAX_SAMPLED_SPANS]:
        if (claimed := mention or hint) and claimed in (text[start:end], text[start : end + 1]):
            yield "exclusive" if claimed == text[start:end] else "inclusive by mention"
        elif mention or start not in starts:
            yield "misaligned"
        elif start == end or (end not in ends and end + 1 in ends and not _HANGUL.match(text, end)):
            yield "inclusive"
        elif end + 1 not in ends:
            yield "exclusive"


def _fitting_ends(text: str, spans: list[CharSpan], words: list[str]) -> Iterable[bool]:
    """Yield False for each span that fits with an exclusive end, and True for each that fits with an inclusive one.

    A span fits if, counted in characters, it covers the text that it claims, or else whole words.
    """
    starts, ends = _word_boundaries(text, spans, words)
    for (start, end, _, mention, _, hint), inclusive in product(spans, (False, True)):
        end += inclusive
        is_whole = start < end and start in starts and (end in ends or bool(_HANGUL.match(text, end)))
        if text[start:end] in (mention, hint) or (is_whole and not mention):
            yield inclusive


def _spans_count_words(fitting_ends: Counter[bool], total: int, customary: SpanStyle | None, place: Place) -> bool:
    """Tell whether spans that lie within both a record's text and its words count the words. Refuse if unclear."""
    fitting = max(fitting_ends.values(), default=0)
    if customary != GLINER and fitting >= 0.9 * total:  # no other format uses GLiNER's keys
        return False
    if customary and fitting <= total / 2:
        return True
    raise InputError(
        f"{place}: the spans may count the characters of the text, or the listed words. "
        "Name the column that they count with --text_column_name."
    )


def _votes_as_words(words: list[str], span: CharSpan) -> list[str]:
    """Return what a span shows if offsets count words: an exclusive end, an inclusive one, or an end too far."""
    claimed = "".join((span.text or span.text_hint or "").split())
    if span.end > len(words):
        return ["beyond"]
    if claimed == "".join(words[span.start : span.end]) != "":
        return ["exclusive", "by mention"]
    if span.end == len(words):
        return ["exclusive"]
    if claimed == "".join(words[span.start : span.end + 1]):
        return ["inclusive", "by mention"]
    return ["inclusive"] if span.start == span.end else []


def _word_ends_are_inclusive(votes: Counter[str], total: int, customary: SpanStyle | None, place: Place) -> bool:
    """Decide from the votes whether a span's end is its last word, or raise an InputError if they are unclear."""
    inclusive, exclusive = votes["inclusive"], votes["exclusive"]
    is_clear = bool(inclusive) != bool(exclusive)
    if customary:
        own, other = (inclusive, exclusive) if customary.inclusive else (exclusive, inclusive)
        if other <= own:
            return customary.inclusive
        # A few spans against the customary style may be faulty, and must not move every end.
        is_clear &= bool(votes["by mention"]) or (other >= min(MIN_VOTES, total) and other > total / 10)
    if not is_clear:
        raise InputError(
            f"{place}: the spans count words, as in GLiNER and SpERT, and too little shows whether an end is a span's "
            "last word or the one after. For JSON, pass --format gliner if it is the last, or else --format spert. "
            'Or give each span its "text", or write a tag for each word.'
        )
    return bool(inclusive)
