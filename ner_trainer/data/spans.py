"""Entities as spans of words or characters: converting them from and to tags, and how they overlap."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple

ANY_TYPE = ""  # in a span of text that nobody has labelled
UNTYPED = "ENTITY"  # the type in a corpus that is tagged with B, I and O alone

# BILOU's last and unit, and BMES's and BMEWO's middle and whole, are BIOES by other names.
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I", "W": "S"}
_PREFIXED = re.compile(r"(?P<prefix>[BIESLUMW])[-_] ?(?P<type>\S.*)", re.IGNORECASE | re.ASCII)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<prefix>[BIESLUMW])", re.IGNORECASE | re.ASCII)
_BARE = re.compile(r"(?!(?:LABEL_\d+|nan?|n/a|null|none)$)[^\W\d_](?:.*[^-_])?", re.IGNORECASE)

Overlap = Literal["nested", "crossing", "coincident"]  # coincident: the same words under two types


class Span(NamedTuple):
    """An entity, as the words or characters from `start` up to but not including `end`."""

    start: int
    end: int
    type: str

    def shifted(self, by: int) -> "Span":
        """Return this span moved to the right."""
        return Span(self.start + by, self.end + by, self.type)


@lru_cache(maxsize=2**14)
def split_prefix(tag: str) -> tuple[str, str] | None:
    """Return the prefix and type of a tag such as O, B-PER, b_per or PER-B. Return None if it has no prefix."""
    if tag in ("O", "o"):
        return "O", ""
    match = _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)
    return (_PREFIXES[match["prefix"].upper()], match["type"]) if match else None


@lru_cache(maxsize=2**14)
def parse_tag(tag: str) -> tuple[str, str]:
    """Split a tag into its prefix (O, B, I, E or S) and its type. A bare type, such as PER, is I-PER."""
    if parts := split_prefix(tag):
        return parts
    if tag.upper() in _PREFIXES:
        return _PREFIXES[tag.upper()], UNTYPED
    if _BARE.fullmatch(tag):
        return "I", tag
    raise ValueError(f'"{tag}" is not a tag such as O, B-PER or I-PER')


def to_spans(tags: Sequence[str]) -> list[Span]:
    """Convert tags in any scheme to entities. As in conlleval, an I- that continues nothing opens an entity."""
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        if tag == "O":
            open_type = None
            continue
        prefix, entity_type = parse_tag(tag)
        if prefix in "IE" and entity_type == open_type:
            spans[-1] = Span(spans[-1].start, position + 1, entity_type)
        elif prefix != "O":
            spans.append(Span(position, position + 1, entity_type))
        open_type = entity_type if prefix in "BI" else None
    return spans


def to_char_spans(spans: Iterable[Span], word_offsets: Sequence[tuple[int, int]]) -> list[Span]:
    """Convert spans of words to spans of characters."""
    return [Span(word_offsets[start][0], word_offsets[end - 1][1], name) for start, end, name in spans]


def span_as_json(span: Span, text: str, text_start: int = 0) -> dict[str, Any]:
    """Return a span of a text's characters as records hold it. `text_start` is added to its offsets."""
    start, end, name = span.shifted(text_start)
    return {"start": start, "end": end, "text": text[span.start : span.end], "label": name}


def to_nonspace_offsets(words: Sequence[str], spans: Iterable[Span]) -> list[Span]:
    """Convert spans of words to offsets in the characters other than spaces, which no tokenization changes."""
    edges = [0, *accumulate(len("".join(word.split())) for word in words)]
    return [Span(edges[start], edges[end], name) for start, end, name in spans]


def to_iob2(spans: Iterable[Span], length: int) -> list[str]:
    """Return the IOB2 tags of a sentence of `length` words, whose spans must not overlap."""
    tags = ["O"] * length
    for start, end, entity_type in spans:
        tags[start:end] = [f"B-{entity_type}"] + [f"I-{entity_type}"] * (end - start - 1)
    return tags


def labels_for(types: Iterable[str]) -> list[str]:
    """List O and each type's B- and I- tag, sorted so that every process and every run numbers them alike."""
    return sorted(["O", *(f"{prefix}-{entity_type}" for entity_type in types for prefix in "BI")])


def overlap_of(one: Span, other: Span) -> Overlap | None:
    """Return how two spans overlap, or None if they do not."""
    if one.end <= other.start or other.end <= one.start:
        return None
    if one[:2] == other[:2]:
        return "coincident"
    return "crossing" if (one.start - other.start) * (one.end - other.end) > 0 else "nested"


def in_text_order(spans: Iterable[Span]) -> list[Span]:
    """Sort spans by their start, each before those inside it."""
    return sorted(spans, key=lambda span: (span.start, -span.end, span.type))


def overlapping_pairs(spans: Iterable[Span]) -> Iterator[tuple[Span, Span, Overlap]]:
    """Yield every two spans that overlap, in text order, and how. Of a nested pair, the inner is second."""
    unfinished: list[Span] = []
    for span in in_text_order(spans):
        unfinished = [earlier for earlier in unfinished if earlier.end > span.start]
        yield from ((earlier, span, kind) for earlier in unfinished if (kind := overlap_of(earlier, span)))
        unfinished.append(span)


def merge_touching(spans: Iterable[Span]) -> list[Span]:
    """Merge the spans of each type that overlap or touch. Return them by type, and then in text order."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.type, span.start)):
        if merged and merged[-1].type == span.type and span.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    return merged


def depths(spans: Iterable[Span]) -> dict[Span, int]:
    """Return each span's depth of nesting: 1 if it is inside no longer one, 2 inside such a span, and so on."""
    found = dict.fromkeys(spans, 1)
    for outer, inner, kind in overlapping_pairs(found):
        if kind == "nested":
            found[inner] = max(found[inner], found[outer] + 1)
    return found


def outermost_first(span: Span) -> tuple[int, Span]:
    """Return a sort key that puts longer spans first, and of equally long ones the earlier."""
    return span.start - span.end, span


def outermost(spans: Iterable[Span]) -> list[Span]:
    """Return the spans without overlaps, keeping the longest, and of equally long ones the first."""
    kept, taken = [], set[int]()
    for span in sorted(spans, key=outermost_first):
        if taken.isdisjoint(words := range(span.start, span.end)):
            kept.append(span)
            taken.update(words)
    return sorted(kept)


def max_disjoint(spans: Iterable[Span]) -> int:
    """Count the most spans that can be chosen without overlap, which is the most that tags could hold."""
    count = end = 0
    for span in sorted(spans, key=lambda span: span.end):  # whichever ends first leaves the most room for the rest
        if span.start >= end:
            count, end = count + 1, span.end
    return count
