"""Convert raw text with spans to sentences, each of which keeps its text and its spans by character.

On the way, offsets are converted to code points, the spans are checked, and --label_map and --on_overlap are applied.
"""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise, product
from typing import Any

from ner_trainer.data.char_spans import (
    MAX_SHORT_ENDS,
    CharSpan,
    SpanStyle,
    are_tags,
    inclusive_ends_error,
    is_outside,
    is_quoted_as,
    join_tagged,
    parse_spans,
    stops_short,
    trim_spaces,
    why_invalid,
)
from ner_trainer.data.records import OVERLAPPING_SPANS, OVERLAPS_DROPPED, SPLIT_WORDS, BadRow, Sentence, quoted
from ner_trainer.data.segmentation import Offsets, split_sentences
from ner_trainer.data.source import Source, require_within
from ner_trainer.data.spans import Span
from ner_trainer.data.tags import map_type

# A way of counting is a unit and a kind of line end. Each says how much a character counts.
_UNITS: dict[str, Callable[[str], int]] = {
    "code points": len,
    "UTF-16 units": lambda character: 1 + (character > "\uffff"),
    "bytes": lambda character: len(character.encode(errors="surrogatepass")),
}
_LINE_ENDS = {"": {}, " without CRs": {"\r": 0}, " with CRs that the text has lost": {"\n": 2}}
_CODE_POINTS, _UTF16 = ("code points", ""), ("UTF-16 units", "")
_HANGUL = re.compile(r"[\uac00-\ud7af]")  # a Korean name rightly stops before the particle in its word
MAX_MISCOUNT = 100  # characters. A span's value that stands this near is its mention, and no normal form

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
    word_offsets: list[Offsets] | None = None,
    is_raw: bool = True,
    unlabelled: Sequence[Offsets] = (),
) -> list[Sentence]:
    """Convert one record's text and spans to sentences, or raise BadRow.

    `raw_spans` holds CharSpans, [start, end, type] lists, or objects with such keys. `words` are those that the record
    lists, which its spans may count. `word_offsets` are where the format itself cuts the text, and its offsets then
    count code points. `is_raw` is false where a reader has made the text by joining those words. `unlabelled` are
    the ranges that nobody labelled, counted as the spans are. They never change the words or the sentences.
    """
    raw_text = text if isinstance(text, str) else None
    if style.counts_words and (words or text == []):
        text = " ".join(words or [])
    if not isinstance(text, str):
        raise BadRow("missing words", f"character spans need a text, not {reprlib.repr(text)}")
    if not isinstance(raw_spans, list):
        raise BadRow("missing tags", f"no list of spans for {quoted(text)}", "Label it, with [] if it has no entity")
    spans = list(parse_spans(raw_spans, source, style.mention_key))
    if any(map(is_outside, spans)):
        source.add_repair(line, "texts whose spans of the type O were dropped")
        spans = [span for span in spans if not is_outside(span)]
    if style.counts_words:
        if not style.customary:
            source.add_repair(line, "texts whose spans count words" + ", with inclusive ends" * style.inclusive)
        spans = [span._replace(end=span.end + style.inclusive) for span in spans]
        unlabelled = [(start, end + style.inclusive) for start, end in unlabelled]
        return _read_word_spans(words or text.split(), spans, style, source, line, raw_text, unlabelled)
    return _read_character_spans(text, spans, style, source, line, word_offsets, is_raw, unlabelled)


def _read_word_spans(
    words: list[str],
    spans: list[CharSpan],
    style: SpanStyle,
    source: Source,
    line: int,
    raw_text: str | None,
    unlabelled: Sequence[Offsets],
) -> list[Sentence]:
    """Make a sentence from a list of words and spans that count those words."""
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    for span in spans:
        if not span.start < span.end <= len(words):
            raise BadRow("invalid spans", f"{quoted(text)} has no words {span.start} to {span.end}", "Fix the span")
    spans = [span._replace(start=starts[span.start], end=starts[span.end] - 1) for span in spans]
    found = clean_spans(text, spans, style, source, line)
    entities = [Span(bisect_right(starts, span.start) - 1, bisect_left(starts, span.end), span.type) for span in found]
    return source.sentence(words, entities, line, raw_text, unlabelled=unlabelled)


def _read_character_spans(
    text: str,
    spans: list[CharSpan],
    style: SpanStyle,
    source: Source,
    line: int,
    word_offsets: list[Offsets] | None,
    is_raw: bool,
    unlabelled: Sequence[Offsets],
) -> list[Sentence]:
    """Make a sentence from a text and spans that count its characters, or several from a long text."""
    sentences = list(split_sentences(text))
    words = word_offsets or list(chain.from_iterable(sentences))
    counting = (*(_UTF16 if style.utf16 else _CODE_POINTS), False)
    if spans and not (word_offsets or style.types_are_final):
        spans, counting = _to_code_points(text, words, spans, style, source, line)
    spans = clean_spans(text, spans, style, source, line)
    words = cut_at_edges(text, words, spans, source, line)

    starts = [start for start, _ in words]
    entities = [Span(bisect_left(starts, span.start), bisect_left(starts, span.end), span.type) for span in spans]
    tokens = [text[start:end] for start, end in words]
    offset = source.text_start or 0
    unknown = _words_touched(text, words, unlabelled, *counting) if unlabelled else []
    if not is_raw:
        return source.sentence(tokens, entities, line, unlabelled=unknown)
    if len(words) <= (MAX_WORDS_KEPT_WHOLE if "\n" in text.strip() else MAX_WORDS_KEPT_WHOLE_ON_ONE_LINE):
        return source.sentence(tokens, entities, line, text, offset, unknown)

    # The record is a document. Cut it at the start of each sentence that does not start inside an entity.
    inside = {word for entity in entities for word in range(entity.start + 1, entity.end)}
    firsts = (bisect_left(starts, sentence[0][0]) for sentence in sentences)
    cuts = [*(first for first in firsts if first not in inside), len(words)]
    parts: list[list[Span]] = [[] for _ in cuts]
    for entity in entities:
        part = bisect_right(cuts, entity.start) - 1
        parts[part].append(entity.shifted(-cuts[part]))
    unknown_parts: list[list[Offsets]] = [[] for _ in cuts]
    for first, end in unknown:
        for part in range(bisect_right(cuts, first) - 1, bisect_left(cuts, end)):
            unknown_parts[part].append((max(first - cuts[part], 0), min(end, cuts[part + 1]) - cuts[part]))
    # Each sentence keeps the space after it, so that together they are the whole text.
    edges = [0, *(starts[cut] for cut in cuts[1:-1]), len(text)]
    was_in_document = source.in_document
    source.start_document(source.document_name)
    found = [
        sentence
        for cut, part, edge, ranges in zip(pairwise(cuts), parts, pairwise(edges), unknown_parts, strict=False)
        for sentence in source.sentence(tokens[slice(*cut)], part, line, text[slice(*edge)], offset + edge[0], ranges)
    ]
    source.start_document(source.document_name)
    source.in_document = was_in_document
    return found


def _words_touched(
    text: str, words: list[Offsets], ranges: Sequence[Offsets], unit: str, line_end: str, inclusive: bool
) -> list[Offsets]:
    """Convert ranges of a text, in the given way of counting, to ranges of the words that lie even partly in them."""
    recounted = _recount(text, [CharSpan(*it, "") for it in ranges], unit, line_end)
    beyond = [given for given, it in zip(ranges, recounted, strict=True) if it.end > len(text)]
    require_within(beyond, len(text), "character", text)
    starts, ends = [start for start, _ in words], [end for _, end in words]
    filled = (it for it in recounted if it.start < it.end + inclusive)
    found = ((bisect_right(ends, it.start), bisect_left(starts, it.end + inclusive)) for it in filled)
    return [(first, end) for first, end in found if first < end]


def cut_at_edges(text: str, words: list[Offsets], spans: list[CharSpan], source: Source, line: int) -> list[Offsets]:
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


def clean_spans(text: str, spans: list[CharSpan], style: SpanStyle, source: Source, line: int) -> list[CharSpan]:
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
    text: str, words: list[Offsets], spans: list[CharSpan], style: SpanStyle, source: Source, line: int
) -> tuple[list[CharSpan], tuple[str, str, bool]]:
    """Convert offsets to exclusive code points: as all the spans' quotes prove, or else as the format declares.

    Also return how they were counted: the unit, the kind of line end, and whether ends are inclusive.
    """
    declared = _UTF16 if style.utf16 else _CODE_POINTS
    if all(span.quote for span in spans):
        for (line_end, unit), inclusive in product(product(_LINE_ENDS, _UNITS), (False, True)):
            found = [span._replace(end=span.end + inclusive) for span in _recount(text, spans, unit, line_end)]
            if inclusive and not all(text[span.end - 1 : span.end].strip() for span in found):
                continue  # quotes are compared without spaces, so those of exclusive ends would seem right too
            if all(span.end <= len(text) and is_quoted_as(text[span.start : span.end], span) for span in found):
                if found != spans:
                    way = unit + line_end + ", with inclusive ends" * inclusive
                    source.add_repair(line, f"texts with offsets counted in {way}", text)
                is_as_declared = found == _recount(text, spans, *declared)
                return found, (*declared, False) if is_as_declared else (unit, line_end, inclusive)
    if unquoted := [span for span in spans if span.text is None]:
        _refuse_other_counting(text, words, unquoted, declared, style, source, line)
    spans = [_with_missed_mention(text, span) for span in _recount(text, spans, *declared)]
    if style.last_ends is not None:
        ends = [short for span in spans if (short := stops_short(text, span)) is not None]
        for short in ends:
            style.last_ends.append(short)
            if sum(style.last_ends) == MAX_SHORT_ENDS:
                raise inclusive_ends_error(source.place(line), f"each of the last {MAX_SHORT_ENDS} spans")
        if ends and all(ends):
            detail = f"each span of {quoted(text)} stops one letter before the end of a word"
            source.findings.add("warning", "texts whose ends may be inclusive", source.place(line), detail)
    return spans, (*declared, False)


def _refuse_other_counting(
    text: str,
    words: list[Offsets],
    spans: list[CharSpan],
    declared: tuple[str, str],
    style: SpanStyle,
    source: Source,
    line: int,
) -> None:
    """Raise BadRow if the spans cut words, and most of those would not if they were counted in another way."""
    if text.isascii() and "\n" not in text:
        return
    starts, ends = {start for start, _ in words}, {end for _, end in words}

    def covered(way: tuple[str, str]) -> list[Offsets | None]:
        """Return the offsets of the whole words that each span covers, or None for a span that covers none."""
        found = (None if why_invalid(text, it) else trim_spaces(text, it) for it in _recount(text, spans, *way))
        return [
            it[:2] if it and it.start in starts and (it.end in ends or _HANGUL.match(text, it.end)) else None
            for it in found
        ]

    expected, ruled_out = covered(declared), set() if style.ruled_out is None else style.ruled_out
    for way in ((unit, line_end) for line_end, unit in product(_LINE_ENDS, _UNITS)):
        if way == declared or way in ruled_out or (other := covered(way)) == expected:
            continue
        if other.count(None) < expected.count(None) / 2:
            cause = f"the spans of {quoted(text)} cut its words, unless they count {''.join(way)}"
            fix = f'Count the {declared[0]} of this text, give each span its "text"'
            fix += ", for doccano's export pass --format doccano" * (way == _UTF16)
            raise BadRow("miscounted offsets", cause, fix)
        if other.count(None) > expected.count(None) and way not in (_CODE_POINTS, _UTF16):
            ruled_out.add(way)  # or it would by chance fit some later entity that lies inside a word
        elif way == _UTF16 and None not in other:
            detail = f"counted as code points in {quoted(text)}"
            source.findings.add("warning", "texts whose offsets fit UTF-16 units as well", source.place(line), detail)


def _with_missed_mention(text: str, span: CharSpan) -> CharSpan:
    """Take a span's hint for its text if it stands nearby, unless it is just some of the span's own words."""
    hint, near = span.text_hint, text[max(span.start - MAX_MISCOUNT, 0) : span.end + MAX_MISCOUNT]
    is_missed = hint and hint.strip() and hint in near and f" {hint} " not in f" {text[span.start : span.end]} "
    return span._replace(text=span.quote) if is_missed else span


def _recount(text: str, spans: list[CharSpan], unit: str, line_end: str) -> list[CharSpan]:
    """Convert offsets to code points from the given way of counting."""
    widths = {character: _LINE_ENDS[line_end].get(character, _UNITS[unit](character)) for character in set(text)}
    if set(widths.values()) == {1}:
        return spans
    counted = list(accumulate(map(widths.__getitem__, text), initial=0))
    return [CharSpan(bisect_left(counted, span.start), bisect_left(counted, span.end), *span[2:]) for span in spans]
