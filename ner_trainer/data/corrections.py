"""`--corrections`: lay reviewed labels over the data as it is read, so that the user's files stay as they are.

A correction is found by its text alone. Texts are compared by their letters: the characters that are left without
spaces and invisible marks, with accents decomposed. So files, line ends and the division into words play no part.
"""

import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain, filterfalse, pairwise
from typing import Any, NamedTuple

from ner_trainer.config import list_paths
from ner_trainer.console import counted, log
from ner_trainer.data.char_spans import DECLARED, CharSpan, parse_spans
from ner_trainer.data.model_labels import has_predicted_span, parse_types, read_unlabelled
from ner_trainer.data.offsets import clean_spans, cut_at_edges
from ner_trainer.data.records import (
    BY_MODEL,
    OVERLAPPING_SPANS,
    UNPLACED_CORRECTIONS,
    BadRow,
    Findings,
    Place,
    ReadOptions,
    Record,
    Sentence,
    printable,
    quoted,
    require_known_record,
)
from ner_trainer.data.segmentation import INVISIBLE, SENTENCE_ENDS, WORD, Offsets, locate_words, split_sentences
from ner_trainer.data.source import Source, require_within
from ner_trainer.data.spans import Span, overlap_of, to_char_spans
from ner_trainer.errors import InputError

REVIEWED_TYPES = "reviewed_types"  # the key for the types that a correction speaks for. Without it, that is all types
# A shorter text may be a name, whose labels as a heading say nothing of it inside a sentence.
MIN_WORDS_ANYWHERE, MIN_WORDS_OF_A_SENTENCE = 12, 5
INDEXED_LETTERS = 24  # of each correction. An automaton of whole texts would take 50 bytes for each letter

_NO_LETTER = re.compile(rf"[\s{INVISIBLE}]+")
WRAPPED_LINE = re.compile(r"[^\n]{50,130}[\w,]\s*")  # such a line's sentence may go on in the next
_SHAPE = 'Write it as {"text": "Ada left.", "entities": [[0, 3, "PER"]]}, as the page of `ner-trainer review` does'


def letters_of(text: str) -> str:
    """Return what two texts must share to be the same text."""
    return unicodedata.normalize("NFD", _NO_LETTER.sub("", text))


@lru_cache(maxsize=2**12)
def _count_letters(character: str) -> int:
    return len(letters_of(character))


def _letters_before(text: str) -> list[int]:
    """Count the letters before each offset of a text, its end included."""
    return list(accumulate(map(_count_letters, text), initial=0))


class Correction(NamedTuple):
    """The right labels of one text. Its offsets count letters."""

    number: int  # in the order of reading. Where two overlap, the later is right
    length: int
    entities: list[Span]
    unlabelled: list[Offsets]  # where it says nothing
    reviewed_types: list[str] | None
    unlabelled_types: list[str]
    fits_anywhere: bool  # it is long enough to be found between any two words
    place: Place
    quote: str

    def speaks_for(self, entity_type: str) -> bool:
        """Tell whether whoever made this correction looked for entities of this type."""
        is_reviewed = self.reviewed_types is None or entity_type in self.reviewed_types
        return is_reviewed and entity_type not in self.unlabelled_types


class Match(NamedTuple):
    """A correction, and the number of letters before it in a text of the data."""

    start: int
    correction: Correction

    @property
    def end(self) -> int:
        return self.start + self.correction.length


class Corrections:
    """The corrections of one command. Pass all its corpora through `apply`, and then call `report`."""

    def __init__(self, options: ReadOptions) -> None:
        """Read the files that the options name, and refuse them if they have any fault. Predictions get none."""
        self.options = options
        self._by_letters: dict[str, Correction] = {}
        self._superseded = 0
        self._placed: set[int] = set()
        self._changing: set[int] = set()  # those that differ from the data's own labels
        self._changed: list[tuple[Place, str]] = []  # the sentences whose labels changed, each with its start
        paths = list_paths(options.corrections) if options.role != "predicted" else []
        for number, (letters, correction) in enumerate(chain(*(_read_file(path, options) for path in paths))):
            self._superseded += letters in self._by_letters
            self._by_letters[letters] = correction._replace(number=number)
        if self._by_letters:
            import ahocorasick  # type: ignore[import-not-found]  # a machine that only predicts may lack it

            self._starts = ahocorasick.Automaton()
            for letters in self._by_letters:
                _, lengths = self._starts.get(start := letters[:INDEXED_LETTERS], (0, set()))
                lengths.add(len(letters))
                self._starts.add_word(start, (len(start), lengths))
            self._starts.make_automaton()

    def apply(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yield the records of one file with their corrections."""
        return chain.from_iterable(map(self._correct_text, _whole_texts(records))) if self._by_letters else records

    def report(self, findings: Findings) -> None:
        """Add to the findings how many corrections were applied, and which have no text in the data."""
        if not (self._by_letters and self.options.reports_corrections):
            return
        place, changing = Place(printable(list_paths(self.options.corrections)[0])), len(self._changing)
        summary = (
            f"Applied {len(self._placed):,} of {counted(len(self._by_letters), 'correction')}. Of those, {changing:,} "
            f"changed labels, in {counted(len(self._changed), 'sentence')}, and {len(self._placed) - changing:,} "
            "confirmed them."
        )
        if self._superseded:
            summary += f" Replaced by a later line for the same text: {self._superseded:,}."
        findings.add("repair", "data with corrections", place, summary, is_whole_message=True)
        for changed in self._changed:
            findings.add("repair", "sentences whose labels a correction changed", *changed)
        for correction in sorted(self._by_letters.values()):
            if correction.number not in self._placed:
                findings.add("warning", UNPLACED_CORRECTIONS, correction.place, correction.quote)

    def _correct_text(self, rows: list[Sentence]) -> Iterator[Sentence]:
        """Yield the sentences of one text, with the corrections that stand in it."""
        texts = list(map(_text_of, rows))
        letters = list(map(letters_of, texts))
        bounds = list(accumulate(map(len, letters), initial=0))  # the letters before each row
        done = 0
        for first, end, matches in _group_by_rows(self._find("".join(texts), "".join(letters), bounds), bounds):
            yield from rows[done:first]
            passage, done = _Passage(rows[first:end], self.options), end
            for start, correction in sorted(matches, key=lambda match: match.correction.number):
                has_changed = passage.apply(Match(start - bounds[first], correction))
                if has_changed is not None:
                    self._placed.add(correction.number)
                if has_changed:
                    self._changing.add(correction.number)
            for sentence, has_changed in passage.sentences():
                if has_changed:
                    self._changed.append((Place(sentence.file, sentence.line), quoted(_text_of(sentence).strip())))
                yield sentence
        yield from rows[done:]

    def _find(self, text: str, letters: str, bounds: list[int]) -> list[Match]:
        """Return the corrections that stand in a text as whole sentences or lines, or are too long to be a name."""
        matches, edges = [], None
        for last, (indexed, lengths) in self._starts.iter(letters):
            start = last + 1 - indexed
            for length in lengths:
                found = self._by_letters.get(letters[start : start + length])
                if not found or found.length != length:
                    continue
                if length < len(letters):
                    edges = edges or _find_edges(text, bounds)
                    if not edges.fit(start, start + length, anywhere=found.fits_anywhere):
                        continue
                matches.append(Match(start, found))
        return matches


def _read_file(path: str, options: ReadOptions) -> list[tuple[str, Correction]]:
    """Read a file of corrections, each with its letters. A fault cannot be skipped, since a wrong label would stay."""
    if not os.path.isfile(name := os.path.expanduser(path)):  # noqa: PTH111, PTH113 (pathlib raises for odd names)
        raise InputError(f"--corrections {printable(path)} is no file. Name each file that the review page saved.")
    # An audit shows types under their new names, so those are not renamed again.
    renamed = (f"{old}={new}" for old, new in options.new_types.items() if old not in options.new_types.values())
    source = Source(name, ReadOptions(label_map=",".join(renamed), on_overlap=options.on_overlap), Findings())
    if source.file.path.suffix.lower() in (".html", ".htm"):
        raise InputError(f"--corrections {source.name} is a page. Press S on it, and pass the file that it downloads.")
    if source.first_record is None and source.file.start.strip():
        raise InputError(f"--corrections {source.name} is not JSON Lines. {_SHAPE}.")
    found = list(source.read_each(source.records(), lambda record, line: [_parse(record, source, line)]))
    if faults := source.findings.of("fault"):
        first, others = faults[0].examples[0], source.findings.count("fault") - 1
        on_the_page = ", or delete one on the page and save again" * (faults[0].kind == OVERLAPPING_SPANS)
        raise InputError(
            f"{first}. {first.fix}{on_the_page}." + f" There are {others:,} more faulty lines." * (others > 0)
        )
    if not found:
        log.warning(f"--corrections {source.name} is empty, so it corrects nothing.")
    return found


def _parse(record: Any, source: Source, line: int) -> tuple[str, Correction]:
    """Convert one line of a corrections file, or raise BadRow."""
    if isinstance(record, dict) and (
        record.get(BY_MODEL) is True
        or {"uncertainty", "doubt"} & record.keys()
        or has_predicted_span(record.get("entities"))
    ):
        fix = "Correct them on the page of `ner-trainer review`, and pass the file that it saves"
        raise BadRow("invalid records", "these labels are no corrections, since nobody has reviewed them", fix)
    match record:
        case {"text": str(text), "entities": list(entities)} if letters := letters_of(text):
            require_known_record(record)
        case _:
            raise BadRow("invalid records", 'a correction needs a "text" and its "entities"', _SHAPE)
    spans = clean_spans(text, list(parse_spans(entities, source)), DECLARED, source, line)
    require_within(unlabelled := read_unlabelled(record, source, line), len(text), "character", text)
    types = record.get(REVIEWED_TYPES)
    before, words = _letters_before(text), WORD.findall(text)
    return letters, Correction(
        number=0,
        length=len(letters),
        entities=[Span(before[it.start], before[it.end], it.type) for it in spans if before[it.start] < before[it.end]],
        unlabelled=[(before[start], before[end]) for start, end in unlabelled],
        reviewed_types=None if types is None else parse_types(types, source, line, REVIEWED_TYPES),
        unlabelled_types=source.unlabelled_types or [],
        fits_anywhere=len(words) >= (MIN_WORDS_OF_A_SENTENCE if words[-1] in SENTENCE_ENDS else MIN_WORDS_ANYWHERE),
        place=source.place(line),
        quote=quoted(text.strip()),
    )


def _whole_texts(records: Iterable[Record]) -> Iterator[list[Sentence]]:
    """Group the sentences that one long text was cut into. Any other sentence is a group of its own."""
    rows: list[Sentence] = []
    for row in records:
        assert isinstance(row, Sentence)
        last = rows[-1] if rows else None
        if last and (last.text_start is None or (row.document, row.text_start) != (last.document, _text_end(last))):
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows


def _text_end(row: Sentence) -> int:
    return (row.text_start or 0) + len(row.text or "")


def _text_of(row: Sentence) -> str:
    """Return a row's raw text, or else its words with spaces between them."""
    return " ".join(row.tokens) if row.text_start is None else row.text or ""


class _Edges(NamedTuple):
    """Where a correction may start and end in a text, in letters."""

    words: set[int]
    breaks: set[int]  # of rows and sentences, and of lines that were not wrapped
    lines: set[Offsets]  # those that are not the end of a wrapped sentence

    def fit(self, start: int, end: int, *, anywhere: bool) -> bool:
        """Tell whether a range is whole sentences or lines, or just whole words if it may stand `anywhere`."""
        return {start, end} <= (self.words if anywhere else self.breaks) or (start, end) in self.lines


def _find_edges(text: str, row_bounds: list[int]) -> _Edges:
    """Find the edges of a text's words, and those of its rows, sentences and lines."""
    before, sentences = _letters_before(text), list(split_sentences(text, cased=False))
    breaks, lines, is_wrapped = {*row_bounds, *(before[words[0][0]] for words in sentences)}, set(), False
    for line in re.finditer(r"[^\n]*\n?", text):
        if not (is_wrapped and line[0].rstrip()[-1:] in SENTENCE_ENDS):
            lines.add((before[line.start()], before[line.end()]))
        if not (is_wrapped := bool(WRAPPED_LINE.fullmatch(line[0]))):
            breaks.add(before[line.end()])
    return _Edges(breaks | {before[start] for words in sentences for start, _ in words}, breaks, lines)


def _group_by_rows(matches: list[Match], bounds: list[int]) -> list[tuple[int, int, list[Match]]]:
    """Gather the matches that share rows. Return each group with its first row, and the row after its last."""
    groups: list[tuple[int, int, list[Match]]] = []
    for match in sorted(matches):
        first, end = bisect_right(bounds, match.start) - 1, bisect_left(bounds, match.end)
        members: list[Match] = []
        if groups and first < groups[-1][1]:
            first, earlier_end, members = groups.pop()
            end = max(end, earlier_end)
        members.append(match)
        groups.append((first, end, members))
    return groups


class _Passage:
    """The labels of some rows of one text while they are corrected. Offsets count the letters of all these rows."""

    def __init__(self, rows: list[Sentence], options: ReadOptions) -> None:
        self.rows, self.keeps_overlaps = rows, rows[0].spans is not None
        self.options = replace(options, on_overlap="keep" if self.keeps_overlaps else "error", label_names=None)
        self.bounds = [0]  # the letters before each row
        self.given: list[set[Span]] = []  # each row's entities in the data
        self.is_unknown = bytearray()  # by letter, as is the next
        for row in rows:
            text, start = _text_of(row), self.bounds[-1]
            before, words = _letters_before(text), locate_words(row.tokens, text) or []
            spans = to_char_spans(row.entities, words) if row.char_spans is None else row.char_spans
            self.given.append({Span(before[it.start], before[it.end], it.type).shifted(start) for it in spans})
            self.bounds.append(start + before[-1])
            self.is_unknown += bytes(before[-1])
            for first, end in row.unlabelled or ():
                _fill(self.is_unknown, start + before[words[first][0]], start + before[words[end - 1][1]], value=True)
        self.is_reviewed = bytearray(len(self.is_unknown))
        self.entities = set[Span]().union(*self.given)
        self.unlabelled_types = [row.unlabelled_types or [] for row in rows]

    def apply(self, match: Match) -> bool | None:
        """Replace the labels of a correction's text. Tell whether they differed, or return None if it does not fit."""
        (start, correction), end = match, match.end
        if any(span.start < edge < span.end for span in self.entities for edge in (start, end)):
            return None  # the same letters, but as part of a longer name
        new = {span.shifted(start) for span in correction.entities}
        gaps = [(start + first, start + last) for first, last in correction.unlabelled]

        def stays(span: Span) -> bool:
            """Tell whether an entity of the data is one that the correction says nothing of."""
            if span.end <= start or end <= span.start:
                return True
            is_in_gap = any(first <= span.start and span.end <= last for first, last in gaps)
            if correction.speaks_for(span.type) and not is_in_gap:
                return False
            return self.keeps_overlaps or not any(overlap_of(span, other) for other in new)

        before, self.entities = self.entities, new.union(filter(stays, self.entities))
        _fill(self.is_reviewed, start, end, value=True)
        _fill(self.is_unknown, start, end, value=False)
        for gap in gaps:
            _fill(self.is_unknown, *gap, value=True)
        for row in range(bisect_left(self.bounds, start), bisect_right(self.bounds, end) - 1):  # those wholly inside
            self.unlabelled_types[row] = list(filterfalse(correction.speaks_for, self.unlabelled_types[row]))
        return before != self.entities

    def sentences(self) -> Iterator[tuple[Sentence, bool]]:
        """Yield the corrected rows, each with whether its entities changed. Rows that an entity now crosses are one."""
        rows_of = {it: (bisect_right(self.bounds, it.start), bisect_left(self.bounds, it.end)) for it in self.entities}
        crossed = {edge for first, end in rows_of.values() for edge in range(first, end)}
        cuts = [edge for edge in range(len(self.bounds)) if edge not in crossed]
        entities: dict[int, set[Span]] = {cut: set() for cut in cuts}
        for span, (after_first, _) in rows_of.items():
            entities[cuts[bisect_left(cuts, after_first) - 1]].add(span)
        for first, end in pairwise(cuts):
            rows, letters = self.rows[first:end], slice(self.bounds[first], self.bounds[end])
            if not any(self.is_reviewed[letters]):
                yield from ((row, False) for row in rows)
                continue
            row, has_changed = rows[0], entities[first] != set[Span]().union(*self.given[first:end])
            if has_changed or any(it.unlabelled for it in rows) or any(self.is_unknown[letters]):
                own = [span.shifted(-letters.start) for span in entities[first]]
                row = self._relabel(rows, own, self.is_unknown[letters])
            is_reviewed = all(self.is_reviewed[letters])
            corrected = row._replace(
                by_model=None if is_reviewed else row.by_model,
                unlabelled_types=sorted(set(chain(*self.unlabelled_types[first:end]))) or None,
                reviewed=is_reviewed or None,
                uncorrected_types=sorted({span.type for spans in self.given[first:end] for span in spans}),
            )
            yield corrected, has_changed

    def _relabel(self, rows: list[Sentence], entities: list[Span], is_unknown: Sequence[int]) -> Sentence:
        """Make one row of these with new labels, as a reader would have made it of a corrected file."""
        row, text = rows[0], "".join(map(_text_of, rows))
        source, before = Source(row.file, self.options, Findings()), _letters_before(text)
        spans = [CharSpan(bisect_right(before, it.start) - 1, bisect_left(before, it.end), it.type) for it in entities]
        is_raw = row.text_start is not None
        words = [word.span() for word in WORD.finditer(text)] if is_raw else locate_words(row.tokens, text) or []
        words = cut_at_edges(text, words, spans, source, row.line)
        starts, tokens = [start for start, _ in words], [text[start:end] for start, end in words]
        by_word = [Span(bisect_left(starts, span.start), bisect_left(starts, span.end), span.type) for span in spans]
        unknown = [
            (at, at + 1) for at, (start, end) in enumerate(words) if any(is_unknown[before[start] : before[end]])
        ]
        [new] = source.sentence(tokens, by_word, row.line, text if is_raw else row.text, row.text_start, unknown)
        labels = ("tokens", "ner_tags", "spans", "text", "char_spans", "unlabelled")
        return row._replace(**{name: getattr(new, name) for name in labels})


def _fill(mask: bytearray, start: int, end: int, *, value: bool) -> None:
    mask[start:end] = bytes([value]) * (end - start)
