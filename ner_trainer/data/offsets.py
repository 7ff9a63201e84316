"""Convert raw text with spans to sentences, each of which keeps its text and its spans by character.

On the way, offsets are converted to code points, the spans are checked, and --label_map and --on_overlap are applied.
"""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

from ner_trainer.data.char_spans import (
    CharSpan,
    SpanStyle,
    are_tags,
    is_outside,
    join_tagged,
    parse_spans,
    trim_spaces,
    why_invalid,
)
from ner_trainer.data.records import OVERLAPPING_SPANS, OVERLAPS_DROPPED, SPLIT_WORDS, BadRow, Sentence, quoted
from ner_trainer.data.segmentation import Offsets, split_sentences
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span
from ner_trainer.data.tags import map_type

_IN_UTF16 = "in UTF-16 units"
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")

# A record of up to this many words is one sentence. A longer one is a document, whose sentences may be held out singly.
MAX_WORDS_KEPT_WHOLE = 128
MAX_WORDS_KEPT_WHOLE_ON_ONE_LINE = 512


def read_spans(
    text: Any,
    raw_spans: Any,
    source: Source,
    line: int,
    *,
    style: SpanStyle = SpanStyle(),  # noqa: B008
    words: list[str] | None = None,
    utf16: bool = False,
    word_offsets: list[Offsets] | None = None,
    is_raw: bool = True,
) -> list[Sentence]:
    """Convert one record's text and spans to sentences, or raise BadRow.

    `raw_spans` holds CharSpans, [start, end, type] lists, or objects with such keys. `utf16` says that the format
    declares offsets in UTF-16 units. `words` are those that the record lists, which its spans may count. `word_offsets`
    are where the format itself cuts the text, and its offsets then count code points. `is_raw` is false where
    a reader has made the text by joining those words.
    """
    raw_text = text if isinstance(text, str) else None
    if style.counts_words and (words or text == []):
        text = " ".join(words or [])
    if not isinstance(text, str):
        raise BadRow("missing words", f"character spans need a text, not {reprlib.repr(text)}")
    if not isinstance(raw_spans, list):
        raise BadRow("missing tags", f"no list of spans for {quoted(text)}", "Label it, with [] if it has no entity")
    spans = list(parse_spans(raw_spans, source))
    if any(map(is_outside, spans)):
        source.add_repair(line, "texts whose spans of the type O were dropped")
        spans = [span for span in spans if not is_outside(span)]
    if spans and style.inclusive:
        if not style.customary:
            source.add_repair(line, "texts whose spans have inclusive ends")
        spans = [span._replace(end=span.end + 1) for span in spans]
    if style.counts_words:
        if not style.customary:
            source.add_repair(line, "texts whose spans count words")
        return _read_word_spans(words or text.split(), spans, style, source, line, raw_text)
    return _read_character_spans(text, spans, style, source, line, utf16, word_offsets, is_raw)


def _read_word_spans(
    words: list[str], spans: list[CharSpan], style: SpanStyle, source: Source, line: int, raw_text: str | None
) -> list[Sentence]:
    """Make a sentence from a list of words and spans that count those words."""
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    for span in spans:
        if not span.start < span.end <= len(words):
            raise BadRow("invalid spans", f"{quoted(text)} has no words {span.start} to {span.end}", "Fix the span")
    spans = [span._replace(start=starts[span.start], end=starts[span.end] - 1) for span in spans]
    found = _clean_spans(text, spans, style, source, line)
    entities = [Span(bisect_right(starts, span.start) - 1, bisect_left(starts, span.end), span.type) for span in found]
    return source.sentence(words, entities, line, raw_text)


def _read_character_spans(
    text: str,
    spans: list[CharSpan],
    style: SpanStyle,
    source: Source,
    line: int,
    utf16: bool,
    word_offsets: list[Offsets] | None,
    is_raw: bool,
) -> list[Sentence]:
    """Make a sentence from a text and spans that count its characters, or several from a long text."""
    sentences = list(split_sentences(text))
    words = word_offsets or list(chain.from_iterable(sentences))
    if spans and not (word_offsets or style.types_are_final):
        spans = _to_code_points(text, words, spans, source, line, utf16)
    spans = _clean_spans(text, spans, style, source, line)
    words = _cut_at_edges(text, words, spans, source, line)

    starts = [start for start, _ in words]
    entities = [Span(bisect_left(starts, span.start), bisect_left(starts, span.end), span.type) for span in spans]
    tokens = [text[start:end] for start, end in words]
    offset = source.text_start or 0
    if not is_raw:
        return source.sentence(tokens, entities, line)
    if len(words) <= (MAX_WORDS_KEPT_WHOLE if "\n" in text.strip() else MAX_WORDS_KEPT_WHOLE_ON_ONE_LINE):
        return source.sentence(tokens, entities, line, text, offset)

    # The record is a document. Cut it at the start of each sentence that does not start inside an entity.
    inside = {word for entity in entities for word in range(entity.start + 1, entity.end)}
    firsts = (bisect_left(starts, sentence[0][0]) for sentence in sentences)
    cuts = [*(first for first in firsts if first not in inside), len(words)]
    parts: list[list[Span]] = [[] for _ in cuts]
    for entity in entities:
        part = bisect_right(cuts, entity.start) - 1
        parts[part].append(entity.shifted(-cuts[part]))
    # Each sentence keeps the space after it, so that together they are the whole text.
    edges = [0, *(starts[cut] for cut in cuts[1:-1]), len(text)]
    was_in_document = source.in_document
    source.start_document(source.document_name)
    found = [
        sentence
        for (start, end), part_entities, edge in zip(pairwise(cuts), parts, pairwise(edges), strict=False)
        for sentence in source.sentence(tokens[start:end], part_entities, line, text[slice(*edge)], offset + edge[0])
    ]
    source.start_document(source.document_name)
    source.in_document = was_in_document
    return found


def _cut_at_edges(text: str, words: list[Offsets], spans: list[CharSpan], source: Source, line: int) -> list[Offsets]:
    """Split the words inside which a span starts or ends."""
    edges = sorted({edge for span in spans for edge in (span.start, span.end)}.difference(*words))
    if not edges:
        return words
    pieces: list[Offsets] = []
    for start, end in words:
        if inside := edges[bisect_right(edges, start) : bisect_left(edges, end)]:
            source.add_repair(line, SPLIT_WORDS, text[start:end])
        pieces += pairwise([start, *inside, end])
    return pieces


def _clean_spans(text: str, spans: list[CharSpan], style: SpanStyle, source: Source, line: int) -> list[CharSpan]:
    """Return a text's entities: valid, under their final types, and without overlaps unless those are kept."""
    faults: list[BadRow] = []
    spans = _drop_invalid(text, spans, source, line, faults)
    if spans and (are_tags(spans) if style.types_are_tags is None else style.types_are_tags):
        source.add_repair(line, "texts whose spans were tags such as B-PER")
        spans = list(join_tagged(text, spans))
    elif not style.types_are_final and (tagged := [span.type for span in spans if span.type.startswith(("B-", "I-"))]):
        detail = f"{quoted(tagged[0])} is taken for a type, since others have no prefix or the format has no tags"
        source.findings.add("warning", "types that look like tags", source.place(line), detail)
    if source.options.new_types:
        renamed = (span._replace(type=map_type(span.type, source, line)) for span in spans)
        spans = list({span[:3]: span for span in renamed if not is_outside(span)}.values())
    if source.options.on_overlap != "keep":
        spans = _drop_overlaps(text, spans, source, line, faults)
    if faults:
        # Where each span has a line of its own, each fault is reported. Elsewhere the record is one fault.
        *others, last = faults if faults[0].line else faults[:1]
        for fault in others:
            source.add_fault(line, fault)
        raise last
    return spans


def _drop_invalid(text: str, spans: list[CharSpan], source: Source, line: int, faults: list[BadRow]) -> list[CharSpan]:
    """Return the valid spans, trimmed of spaces and without repeats. Add the invalid ones to `faults`."""
    unique: dict[tuple[int, int, str], CharSpan] = {}
    for span in spans:
        if reason := why_invalid(text, span):
            cause = f"the span {span.start} to {span.end} {reason}"
            faults.append(BadRow("invalid spans", cause, "Fix its offsets", span.line))
            continue
        trimmed = trim_spaces(text, span)
        if trimmed[:2] != span[:2]:
            source.add_repair(span.line or line, "spans trimmed of edge spaces", text[span.start : span.end])
        if trimmed[:3] in unique:
            source.add_repair(span.line or line, "repeated spans dropped", text[trimmed.start : trimmed.end])
        unique[trimmed[:3]] = trimmed
    return list(unique.values())


def _drop_overlaps(text: str, spans: list[CharSpan], source: Source, line: int, faults: list[BadRow]) -> list[CharSpan]:
    """Drop each span that overlaps a longer one: as a repair under --on_overlap longest, and else into `faults`."""
    kept: list[CharSpan] = []  # in the order of the text
    for span in sorted(spans, key=lambda span: (span.start - span.end, span.start)):
        at = bisect_left(kept, span[:2], key=lambda other: other[:2])
        neighbours = kept[max(at - 1, 0) : at + 1]
        longer = next((other for other in neighbours if other.start < span.end and span.start < other.end), None)
        if longer is None:
            kept.insert(at, span)
        elif source.options.on_overlap == "longest":
            source.add_repair(line, OVERLAPS_DROPPED, text[span.start : span.end])
        else:
            both = " and ".join(f"{quoted(text[it.start : it.end])} ({it.type})" for it in (longer, span))
            fix = "Pass --on_overlap keep for both (--head spans learns both) or --on_overlap longest for the longer"
            faults.append(BadRow(OVERLAPPING_SPANS, f"{both} overlap", fix, span.line))
    return kept


def _to_code_points(
    text: str, words: list[Offsets], spans: list[CharSpan], source: Source, line: int, utf16: bool
) -> list[CharSpan]:
    """Convert the spans' offsets to code points, from whichever way of counting fits the text best.

    A way fits better if more spans are valid under it, and then if more of their edges are edges of words.
    """
    ways = dict(_interpretations(text, spans, utf16))
    if len(ways) == 1:
        return next(iter(ways.values()))
    starts, ends = {start for start, _ in words}, {end for _, end in words}

    def fit(name: str) -> tuple[int, int, int]:
        """Score a way of counting: its valid spans, then their edges at edges of words, trimmed and as they are."""
        possible = [span for span in ways[name] if not why_invalid(text, span)]
        trimmed = [trim_spaces(text, span) for span in possible]
        on_edges = [sum((span.start in starts) + (span.end in ends) for span in side) for side in (trimmed, possible)]
        return len(possible), on_edges[0], on_edges[1]

    fits = {name: fit(name) for name in ways}
    plainest, best = next(iter(ways)), max(ways, key=fits.__getitem__)
    if fits[best][:2] == fits[plainest][:2] and _cover_same_text(text, ways[best], ways[plainest]):
        best = plainest
    if best != plainest:
        source.add_repair(line, f"texts with offsets counted {best}", text)
    elif not utf16 and fits.get(_IN_UTF16) == fits[best] and not _cover_same_text(text, ways[_IN_UTF16], ways[best]):
        detail = f"counted as code points in {quoted(text)}"
        source.findings.add("warning", "texts whose offsets fit UTF-16 units as well", source.place(line), detail)
    return ways[best]


def _cover_same_text(text: str, these: list[CharSpan], those: list[CharSpan]) -> bool:
    """Tell whether two lists of spans are equal but for spaces at their edges."""
    return [trim_spaces(text, span) for span in these] == [trim_spaces(text, span) for span in those]


def _interpretations(text: str, spans: list[CharSpan], utf16: bool) -> Iterator[tuple[str, list[CharSpan]]]:
    """Yield each way in which a tool may have counted this text, plainest first, with the spans in code points."""
    units: dict[str, dict[int, int]] = {"": {}}  # for each way, how much more than 1 each character counts
    line_ends: dict[str, dict[int, int]] = {"": {}}
    if astral := {match.start(): 1 for match in _ASTRAL.finditer(text)}:
        units = {_IN_UTF16: astral} if utf16 else {"": {}, _IN_UTF16: astral}
    if "\r\n" in text:
        line_ends["without CRs"] = {match.start(): -1 for match in re.finditer("\r\n", text)}
    elif "\n" in text:
        line_ends["with CRs that the text has lost"] = {match.start(): 1 for match in re.finditer("\n", text)}
    for line_name, line_excess in line_ends.items():
        for unit_name, unit_excess in units.items():
            convert = _offset_converter(unit_excess | line_excess)
            converted = [CharSpan(convert(span.start), convert(span.end), *span[2:]) for span in spans]
            yield f"{unit_name} {line_name}".strip(), converted


def _offset_converter(excess: dict[int, int]) -> Callable[[int], int]:
    """Return a function from a tool's offsets to code points. `excess` has the extra count at each position."""
    counted_at, totals = [], [0]
    for position in sorted(excess):
        counted_at.append(position + totals[-1])
        totals.append(totals[-1] + excess[position])
    return lambda offset: offset - totals[bisect_left(counted_at, offset)]
