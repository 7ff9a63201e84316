"""MERGED."""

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
from ner_trainer.data.tags import name_of
from ner_trainer.errors import InputError

# --- was data/labels/marks.py
# One annotation of raw text, under the names that tools give its parts.

# In order of preference, in lower case and without underscores.
_PLACES = ("", "offset", "char", "position", "pos", "index", "idx")
_STARTS = (*(f"start{place}" for place in _PLACES), "begin", "offset", "beginoffset", "charstart")
_ENDS = (*(f"end{place}" for place in _PLACES), "charend", "stop")
_TYPES = ("label", "labels", "entitytype", "type", "category", "entitygroup", "entity", "tag", "tagname", "labelname")
_HINTS = ("value", "entityvalue", "word", "mention", "surface", "entitytext")
_TAG = re.compile(r"[BIESLU]-\S.*")


class CharSpan(NamedTuple):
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


def as_marks(spans: Iterable[Any], source: Source) -> Iterator[CharSpan]:
    """A span with a list of types is a mark for each."""
    for span in spans:
        start, end, types, quote, hint = (*span[:4], None) if isinstance(span, CharSpan) else parts_of(span)
        quote, hint = (text if isinstance(text, str) else None for text in (quote, hint))
        line = span.line if isinstance(span, CharSpan) else None
        for given in types if types and isinstance(types, list) else [types]:
            name = name_of(given, source) if type(given) is int else given
            name = " ".join(name.split()) if isinstance(name, str) else ""
            if start is None or end is None or not name or not name.isprintable():
                cause = f"{reprlib.repr(span)} is not a span with a start, an end and a type"
                raise BadRow("invalid spans", cause, line=line)
            yield CharSpan(start, end, name, quote, line, hint)


def flaw_of(text: str, mark: CharSpan) -> str | None:
    covered = text[mark.start : mark.end]
    if mark.end > len(text):
        return f"ends beyond the {len(text):,} characters of {quoted(text)}"
    if not covered.strip():
        return f"covers no word of {quoted(text)}"
    # Tools differ in how they quote line breaks.
    if mark.quote is not None and _letters(mark.quote) != _letters(covered):
        return f"covers {quoted(covered)} but claims {quoted(mark.quote)}"
    return None


def _letters(text: str) -> str:
    return "".join(text.replace("\\n", "").split())


def trimmed(text: str, mark: CharSpan) -> CharSpan:
    covered = text[mark.start : mark.end]
    start = mark.start + len(covered) - len(covered.lstrip())
    return CharSpan(start, start + len(covered.strip()), mark.type, line=mark.line)


def is_outside(mark: CharSpan) -> bool:
    return mark.type in ("O", "o")


def are_tags(marks: Iterable[CharSpan]) -> bool:
    """Whether the types are all tags such as B-PER. E-MAIL alone is not one, nor B-cell beside T-cell."""
    types = {mark.type for mark in marks}
    return all(map(_TAG.fullmatch, types)) and any(name[0] in "BI" for name in types)


def joined(text: str, marks: list[CharSpan]) -> Iterator[CharSpan]:
    """Marks whose types are tags, as entities. One continues another if only space lies between them."""
    unfinished: dict[str, CharSpan] = {}  # by type, since entities of different types may overlap
    for mark in sorted(marks, key=lambda mark: mark[:2]):
        prefix, name = parse_tag(mark.type) if _TAG.fullmatch(mark.type) else ("S", mark.type)
        entity = unfinished.pop(name, None)
        if entity and prefix in "IE" and entity.end <= mark.start and not text[entity.end : mark.start].strip():
            entity = entity._replace(end=mark.end)
        else:
            yield from filter(None, [entity])
            entity = mark._replace(type=name)
        if prefix in "ES":
            yield entity
        else:
            unfinished[name] = entity
    yield from unfinished.values()


def _offset(value: Any) -> int | None:
    digits = str(value).removesuffix(".0") if isinstance(value, int | float | str) else ""
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None


# --- was data/labels/style.py
# A file's own way of writing spans, learnt from its first records: what the offsets count, and where one ends.

MIN_VOTES = 3  # unless every span says what it covers
MAX_SPANS = 300
_HANGUL = re.compile(r"[\uac00-\ud7af]")  # a Korean name rightly stops one syllable before the end of its word


class SpanStyle(NamedTuple):
    counts_words: bool = False
    inclusive: bool = False  # the end is the last one in the span, not the first after it
    tagged: bool | None = None  # the types are tags such as B-PER. None: the one text must tell
    customary: bool = False  # the format prescribes it, so it is no repair
    settled: bool = False  # an earlier reading gave these types, and has warned of any that look like tags


DECLARED = SpanStyle(tagged=False)  # of a format that has a field for the type, so that B-cell is one
BY_WORD = SpanStyle(counts_words=True, tagged=False, customary=True)  # as `convert` and SpERT write
GLINER = BY_WORD._replace(inclusive=True)


class Sample(NamedTuple):
    text: Any
    spans: Any
    words: list[str] | None = None  # where the record lists them


def customary_style(words_key: str, spans_key: str, cells: list[Any]) -> SpanStyle | None:
    """Of the format that has these keys, as `columns.key` spells them."""
    objects = [span if isinstance(span, dict) else {} for cell in cells if isinstance(cell, list) for span in cell]
    if any("token_start" in span for span in objects):  # Prodigy's, whose start and end count characters
        return None
    if (words_key, spans_key) == ("tokens", "entities"):
        return BY_WORD if all("type" in span for span in objects) else None
    return {("tokens", "spans"): BY_WORD, ("tokenizedtext", "ner"): GLINER}.get((words_key, spans_key))


def marks_to_learn_from(spans: Any, source: Source) -> list[CharSpan]:
    with suppress(BadRow):  # it is reported when the record is read
        return [mark for mark in as_marks(spans, source) if not is_outside(mark)] if isinstance(spans, list) else []
    return []


def learn_style(samples: Iterable[Sample], source: Source, place: Place, custom: SpanStyle | None = None) -> SpanStyle:
    """`custom` holds for spans that count words, unless they contradict it."""
    as_characters: Counter[str] = Counter()
    as_words: Counter[str] = Counter()
    on_edges: Counter[bool] = Counter()  # of the listed words, as characters, by whether the end is inclusive
    seen: list[CharSpan] = []
    listed = has_text = False
    for text, spans, words in samples:
        listed, has_text = listed or bool(words), has_text or isinstance(text, str)
        if not (marks := marks_to_learn_from(spans, source)):
            continue
        if isinstance(text, str):
            as_characters.update(_votes_of_characters(text, marks))
            on_edges.update(_fits_of_characters(text, marks, words or []))
        if words or isinstance(text, str):
            as_words.update(vote for mark in marks for vote in _votes_of_words(words or text.split(), mark))
        if len(seen := seen + marks) >= MAX_SPANS:
            break
    tagged = are_tags(seen) if seen else None
    if stated := {"gliner": GLINER, "spert": BY_WORD}.get((source.options.format or "").lower()):
        return stated._replace(tagged=bool(tagged))
    most_beyond = len(seen) / (2 if custom and not has_text else 20)
    may_count_words = (listed or any(mark.quote for mark in seen)) and as_words["beyond"] <= most_beyond
    if (may_count_words and (seen or custom)) and (
        not has_text
        or as_characters["off"] > len(seen) / 2
        or (listed and _count_the_listed_words(on_edges, len(seen), custom, place))
    ):
        inclusive = _words_are_inclusive(as_words, len(seen), custom, place)
        return SpanStyle(True, inclusive, bool(tagged), customary=custom is not None and inclusive == custom.inclusive)
    votes = as_characters["inclusive"] + as_characters["said inclusive"]
    is_enough = votes >= MIN_VOTES or as_characters["said inclusive"] == len(seen) > 0
    return SpanStyle(False, is_enough and votes >= 9 * as_characters["exclusive"], tagged)


def _edges(text: str, marks: list[CharSpan], words: list[str]) -> tuple[set[int], set[int]]:
    """Where the listed words start and end. Without them, or if one is not in the text, where `predict` cuts."""
    found: list[Offsets] = []
    for word in words:
        if (start := text.find(word, found[-1][1] if found else 0)) >= 0:
            found.append((start, start + len(word)))
    if not words or len(found) < len(words):
        found = list(chain.from_iterable(split_sentences(text[: max(mark.end for mark in marks) + 100])))
    return {start for start, _ in found}, {end for _, end in found}


def _votes_of_characters(text: str, marks: list[CharSpan]) -> Iterable[str]:
    starts, ends = _edges(text, marks[:MAX_SPANS], [])
    for start, end, _, quote, _, hint in marks[:MAX_SPANS]:
        if (said := quote or hint) and said in (text[start:end], text[start : end + 1]):
            yield "exclusive" if said == text[start:end] else "said inclusive"
        elif quote or start not in starts:
            yield "off"
        elif start == end or (end not in ends and end + 1 in ends and not _HANGUL.match(text, end)):
            yield "inclusive"
        elif end + 1 not in ends:
            yield "exclusive"


def _fits_of_characters(text: str, marks: list[CharSpan], words: list[str]) -> Iterable[bool]:
    """For each span, the ends (inclusive or not) under which it covers its quote, or else whole words."""
    starts, ends = _edges(text, marks, words)
    for (start, end, _, quote, _, hint), inclusive in product(marks, (False, True)):
        end += inclusive
        is_whole = start < end and start in starts and (end in ends or bool(_HANGUL.match(text, end)))
        if text[start:end] in (quote, hint) or (is_whole and not quote):
            yield inclusive


def _count_the_listed_words(on_edges: Counter[bool], spans: int, custom: SpanStyle | None, place: Place) -> bool:
    """Of spans that stay within both a record's text and its list of words."""
    fitting = max(on_edges.values(), default=0)
    if custom != GLINER and fitting >= 0.9 * spans:  # GLiNER's keys are no one else's
        return False
    if custom and fitting <= spans / 2:
        return True
    raise InputError(
        f"{place}: the spans may count the characters of the text, or the listed words. "
        "Name the column that they count with --text_column_name."
    )


def _votes_of_words(words: list[str], mark: CharSpan) -> list[str]:
    said = "".join((mark.quote or mark.hint or "").split())
    if mark.end > len(words):
        return ["beyond"]
    if said == "".join(words[mark.start : mark.end]) != "":
        return ["exclusive", "said"]
    if mark.end == len(words):
        return ["exclusive"]
    if said == "".join(words[mark.start : mark.end + 1]):
        return ["inclusive", "said"]
    return ["inclusive"] if mark.start == mark.end else []


def _words_are_inclusive(votes: Counter[str], spans: int, custom: SpanStyle | None, place: Place) -> bool:
    inclusive, exclusive = votes["inclusive"], votes["exclusive"]
    is_clear = bool(inclusive) != bool(exclusive)
    if custom:
        own, other = (inclusive, exclusive) if custom.inclusive else (exclusive, inclusive)
        if other <= own:
            return custom.inclusive
        # A few spans against the custom may be faulty, and must not move every end.
        is_clear &= bool(votes["said"]) or (other >= min(MIN_VOTES, spans) and other > spans / 10)
    if not is_clear:
        raise InputError(
            f"{place}: the spans count words, as in GLiNER and SpERT, and too little shows whether an end is a span's "
            "last word or the one after. For JSON, pass --format gliner if it is the last, or else --format spert. "
            'Or give each span its "text", or write a tag for each word.'
        )
    return bool(inclusive)
