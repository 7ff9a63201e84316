"""MERGED."""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

from ner_trainer.data.marks import CharSpan, SpanStyle, are_tags, as_marks, flaw_of, is_outside, joined, trimmed
from ner_trainer.data.records import BadRow, Sentence, quoted
from ner_trainer.data.segmentation import Offsets, split_sentences
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span
from ner_trainer.data.tags import mapped

# --- was data/labels/offsets.py
# Offsets in code points, from whichever way a tool counted them.

UTF16 = "in UTF-16 units"
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")


def in_code_points(
    text: str, words: list[Offsets], marks: list[CharSpan], source: Source, line: int, utf16: bool
) -> list[CharSpan]:
    """Count the offsets in the way under which the spans fit best: their quotes first, then the edges of words."""
    ways = dict(_interpretations(text, marks))
    if utf16 and UTF16 in ways:
        ways = {name: converted for name, converted in ways.items() if name.startswith(UTF16)}
    if len(ways) == 1:
        return next(iter(ways.values()))
    starts, ends = {start for start, _ in words}, {end for _, end in words}

    def fit(name: str) -> tuple[int, int, int]:
        possible = [mark for mark in ways[name] if not flaw_of(text, mark)]
        bare = [trimmed(text, mark) for mark in possible]
        on_edges = [sum((mark.start in starts) + (mark.end in ends) for mark in side) for side in (bare, possible)]
        return len(possible), on_edges[0], on_edges[1]

    fits = {name: fit(name) for name in ways}
    plainest, best = next(iter(ways)), max(ways, key=fits.__getitem__)
    if fits[best][:2] == fits[plainest][:2] and _same_words(text, ways[best], ways[plainest]):
        best = plainest
    if best != plainest:
        source.repair(line, f"texts with offsets counted {best}", text)
    elif not utf16 and fits.get(UTF16) == fits[best] and not _same_words(text, ways[UTF16], ways[best]):
        detail = f"counted as code points in {quoted(text)}"
        source.findings.add("warning", "texts whose offsets fit UTF-16 units as well", source.place(line), detail)
    return ways[best]


def _same_words(text: str, these: list[CharSpan], those: list[CharSpan]) -> bool:
    return [trimmed(text, mark) for mark in these] == [trimmed(text, mark) for mark in those]


def _interpretations(text: str, marks: list[CharSpan]) -> Iterator[tuple[str, list[CharSpan]]]:
    """The marks in code points of `text`, under each way of counting that could apply. The plainest comes first."""
    units: dict[str, dict[int, int]] = {"": {}}  # the characters that count for other than one, and their excess
    line_ends: dict[str, dict[int, int]] = {"": {}}
    if astral := {match.start(): 1 for match in _ASTRAL.finditer(text)}:
        units[UTF16] = astral
    if "\r\n" in text:
        line_ends["without CRs"] = {match.start(): -1 for match in re.finditer("\r\n", text)}
    elif "\n" in text:
        line_ends["with CRs that the text has lost"] = {match.start(): 1 for match in re.finditer("\n", text)}
    for line_name, line_excess in line_ends.items():
        for unit_name, unit_excess in units.items():
            convert = _to_code_points(unit_excess | line_excess)
            converted = [CharSpan(convert(mark.start), convert(mark.end), *mark[2:]) for mark in marks]
            yield f"{unit_name} {line_name}".strip(), converted


def _to_code_points(excess: dict[int, int]) -> Callable[[int], int]:
    counted_at, totals = [], [0]
    for position in sorted(excess):
        counted_at.append(position + totals[-1])
        totals.append(totals[-1] + excess[position])
    return lambda offset: offset - totals[bisect_left(counted_at, offset)]


# --- was data/labels/entities.py
# Which of a text's marks are its entities: their faults, --label_map and --on_overlap.


def as_entities(text: str, marks: list[CharSpan], style: SpanStyle, source: Source, line: int) -> list[CharSpan]:
    """Sound, under their final types, and apart from each other unless overlaps are kept."""
    faults: list[BadRow] = []
    marks = _checked(text, marks, source, line, faults)
    if marks and (are_tags(marks) if style.tagged is None else style.tagged):
        source.repair(line, "texts whose spans were tags such as B-PER")
        marks = list(joined(text, marks))
    elif not style.settled and (tagged := [mark.type for mark in marks if mark.type.startswith(("B-", "I-"))]):
        detail = f"{quoted(tagged[0])} is taken for a type, since others have no prefix or the format has no tags"
        source.findings.add("warning", "types that look like tags", source.place(line), detail)
    if source.options.new_types:
        renamed = (mark._replace(type=mapped(mark.type, source, line)) for mark in marks)
        marks = list({mark[:3]: mark for mark in renamed if not is_outside(mark)}.values())
    if source.options.on_overlap != "keep":
        marks = _without_overlaps(text, marks, source, line, faults)
    if faults:
        # Where each span has a line of its own, each fault is told. Elsewhere the record is one fault.
        *others, last = faults if faults[0].line else faults[:1]
        for fault in others:
            source.fault(line, fault)
        raise last
    return marks


def _checked(text: str, marks: list[CharSpan], source: Source, line: int, faults: list[BadRow]) -> list[CharSpan]:
    unique: dict[tuple[int, int, str], CharSpan] = {}
    for mark in marks:
        if flaw := flaw_of(text, mark):
            cause = f"the span {mark.start} to {mark.end} {flaw}"
            faults.append(BadRow("invalid spans", cause, "Fix its offsets", mark.line))
            continue
        bare = trimmed(text, mark)
        if bare[:2] != mark[:2]:
            source.repair(mark.line or line, "spans trimmed of edge spaces", text[mark.start : mark.end])
        if bare[:3] in unique:
            source.repair(mark.line or line, "repeated spans dropped", text[bare.start : bare.end])
        unique[bare[:3]] = bare
    return list(unique.values())


def _without_overlaps(
    text: str, marks: list[CharSpan], source: Source, line: int, faults: list[BadRow]
) -> list[CharSpan]:
    kept: list[CharSpan] = []  # in the order of the text
    for mark in sorted(marks, key=lambda mark: (mark.start - mark.end, mark.start)):
        at = bisect_left(kept, mark[:2], key=lambda other: other[:2])
        rival = next((it for it in kept[max(at - 1, 0) : at + 1] if it.start < mark.end and mark.start < it.end), None)
        if rival is None:
            kept.insert(at, mark)
        elif source.options.on_overlap == "longest":
            source.repair(line, "spans dropped for overlapping a longer one", text[mark.start : mark.end])
        else:
            both = " and ".join(f"{quoted(text[it.start : it.end])} ({it.type})" for it in (rival, mark))
            fix = "Pass --on_overlap keep for both (--head spans learns both) or --on_overlap longest for the longer"
            faults.append(BadRow("overlapping spans", f"{both} overlap", fix, mark.line))
    return kept


# --- was data/labels/spans.py
# Raw text with character spans to sentences, by the same splitting into words as `predict` uses.

# A record of up to this many words stays one example. A longer one is a document, and is cut as `predict` cuts it.
WORDS_KEPT_WHOLE = 128
WORDS_KEPT_WHOLE_ON_ONE_LINE = 512

SPLIT_WORDS = "words split at the edge of a span"


def read_spans(
    text: Any,
    spans: Any,
    source: Source,
    line: int,
    *,
    style: SpanStyle = SpanStyle(),  # noqa: B008
    words: list[str] | None = None,
    utf16: bool = False,
    word_offsets: list[Offsets] | None = None,
) -> list[Sentence]:
    """`spans` holds Marks, [start, end, type] lists or objects with such keys. `utf16`: that unit is declared.

    `words` are those that the record lists, which its spans may count. `word_offsets` are where the format itself
    cuts the text, and its offsets then count code points.
    """
    written = text if isinstance(text, str) else None
    if style.counts_words and (words or text == []):
        text = " ".join(words or [])
    if not isinstance(text, str):
        raise BadRow("missing words", f"character spans need a text, not {reprlib.repr(text)}")
    if not isinstance(spans, list):
        raise BadRow("missing tags", f"no list of spans for {quoted(text)}", "Label it, with [] if it has no entity")
    marks = list(as_marks(spans, source))
    if any(map(is_outside, marks)):
        source.repair(line, "texts whose spans of the type O were dropped")
        marks = [mark for mark in marks if not is_outside(mark)]
    if marks and style.inclusive:
        if not style.customary:
            source.repair(line, "texts whose spans have inclusive ends")
        marks = [mark._replace(end=mark.end + 1) for mark in marks]
    if style.counts_words:
        if not style.customary:
            source.repair(line, "texts whose spans count words")
        return _read_word_spans(words or text.split(), marks, style, source, line, written)
    return _read_character_spans(text, marks, style, source, line, utf16, word_offsets)


def _read_word_spans(
    words: list[str], marks: list[CharSpan], style: SpanStyle, source: Source, line: int, written: str | None
) -> list[Sentence]:
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    for mark in marks:
        if not mark.start < mark.end <= len(words):
            raise BadRow("invalid spans", f"{quoted(text)} has no words {mark.start} to {mark.end}", "Fix the span")
    marks = [mark._replace(start=starts[mark.start], end=starts[mark.end] - 1) for mark in marks]
    found = as_entities(text, marks, style, source, line)
    spans = [Span(bisect_right(starts, mark.start) - 1, bisect_left(starts, mark.end), mark.type) for mark in found]
    return source.sentence(words, spans, line, written)


def _read_character_spans(
    text: str,
    marks: list[CharSpan],
    style: SpanStyle,
    source: Source,
    line: int,
    utf16: bool,
    word_offsets: list[Offsets] | None,
) -> list[Sentence]:
    sentences = list(split_sentences(text))
    words = word_offsets or list(chain.from_iterable(sentences))
    if marks and not word_offsets:
        marks = in_code_points(text, words, marks, source, line, utf16)
    marks = as_entities(text, marks, style, source, line)
    words = _cut_at_edges(text, words, marks, source, line)

    starts = [start for start, _ in words]
    entities = [Span(bisect_left(starts, mark.start), bisect_left(starts, mark.end), mark.type) for mark in marks]
    tokens = [text[start:end] for start, end in words]
    written = source.text or text  # they differ where a reader has joined listed words
    if len(words) <= (WORDS_KEPT_WHOLE if "\n" in text.strip() else WORDS_KEPT_WHOLE_ON_ONE_LINE):
        return source.sentence(tokens, entities, line, written)
    inside = {word for span in entities for word in range(span.start + 1, span.end)}
    firsts = (bisect_left(starts, sentence[0][0]) for sentence in sentences)
    cuts = [*(first for first in firsts if first not in inside), len(words)]
    parts: list[list[Span]] = [[] for _ in cuts]
    for span in entities:
        part = bisect_right(cuts, span.start) - 1
        parts[part].append(span.shifted(-cuts[part]))
    # Each sentence keeps the space after it, so that together they are the whole text.
    edges = [0, *(starts[cut] for cut in cuts[1:-1]), len(text)]
    was_in_document = source.in_document
    source.start_document(source.document_name)
    found = [
        made
        for (start, end), spans, edge in zip(pairwise(cuts), parts, pairwise(edges), strict=False)
        for made in source.sentence(tokens[start:end], spans, line, text[slice(*edge)])
    ]
    source.start_document(source.document_name)
    source.in_document = was_in_document
    return found


def _cut_at_edges(text: str, words: list[Offsets], marks: list[CharSpan], source: Source, line: int) -> list[Offsets]:
    edges = sorted({edge for mark in marks for edge in (mark.start, mark.end)}.difference(*words))
    if not edges:
        return words
    pieces: list[Offsets] = []
    for start, end in words:
        if inside := edges[bisect_right(edges, start) : bisect_left(edges, end)]:
            source.repair(line, SPLIT_WORDS, text[start:end])
        pieces += pairwise([start, *inside, end])
    return pieces
