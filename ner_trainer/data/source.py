"""`Source`: the file or data set that is being read. Readers report to it, and make their sentences through it."""

import copy
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, compress, groupby, islice
from pathlib import Path
from typing import Any, TypeVar

from ner_trainer.console import counted
from ner_trainer.data.files import JsonValue, TextFile, is_json, read_values
from ner_trainer.data.records import (
    BadRow,
    Findings,
    Place,
    ReadOptions,
    RecordId,
    Sentence,
    as_id,
    escape_surrogates,
    printable,
    quoted,
    without_surrogates,
)
from ner_trainer.data.segmentation import INVISIBLE, Offsets, locate_words
from ner_trainer.data.spans import Span, in_text_order, outermost, to_char_spans, to_iob2
from ner_trainer.errors import InputError

MAX_DOCUMENTS_REMEMBERED = 50_000  # so that memory stays bounded where each row names a document of its own
TO_THE_END = 2**62  # the end of a range that takes all the rest of a text, however that is counted

Row = TypeVar("Row")
Result = TypeVar("Result")


class Source:
    """One file or data set while it is read, with the current document and record id."""

    def __init__(
        self,
        name: str,
        options: ReadOptions,
        findings: Findings,
        first_document: int = 0,
        name_in_corpus: str | None = None,
    ) -> None:
        """Prepare to read `name`. `name_in_corpus` is for a file of a folder, a glob or a list of files."""
        self.name, self.options, self.findings = printable(name), options, findings
        self.file = self._open(Path(name))
        self.in_memory: Callable[[], Iterator[JsonValue]] | None = None  # gives the records where there is no file
        self.unit = "line"  # or "row", where there are no lines
        self.label_names = parse_label_names(options.label_names) if options.label_names else []
        self.document: Hashable = None  # any key: sentences made under equal keys share a number
        self.in_document = False
        self.next_document = first_document
        self.name_in_corpus = name_in_corpus and escape_surrogates(name_in_corpus)
        # A reader may set these, and the sentences that it makes next get them.
        self.id: RecordId | None = None
        self.document_name: str | None = None
        self.text: str | None = None  # their words as they were written
        self.text_start: int | None = None  # for raw text: where `text` starts in the user's record
        self.by_model = False
        self.annotator: str | None = None
        self.unlabelled_types: list[str] | None = None
        self.late_marks: dict[str, Any] = {}  # a row's keys of ours, such as `by_model`, that the first rows lack
        self._document_numbers: dict[Hashable, int] = {}

    def silent_copy(self) -> "Source":
        """Return a copy for a trial reading, whose findings and document numbers do not reach this one."""
        other = copy.copy(self)
        other.findings, other._document_numbers = Findings(), {}
        return other

    def with_label_names(self, label_names: list[str]) -> "Source":
        """Return a copy that reads integer tags by another column's `label_names`, unless --label_names is given."""
        other = copy.copy(self)
        other.label_names = self.label_names if self.options.label_names else label_names
        return other

    def start_document(self, name: object = None) -> None:
        """Put the next sentences in a new document.

        `name` must stay the same when other records change, so it cannot be a running number.
        """
        self.document, self.in_document = object(), True
        self.name_document(name)

    def name_document(self, name: object) -> None:
        """Set the current document's name from a cell of any type."""
        self.document_name = None if (as_read := as_id(name)) is None else str(as_read)

    def place(self, line: int | None) -> Place:
        """Return the position of a line of this source, for messages."""
        return Place(self.name, line, self.unit)

    def add_fault(self, line: int, error: BadRow) -> None:
        """Record a faulty row among the findings."""
        self.findings.add("fault", error.kind, self.place(error.line or line), error.cause, error.fix)

    def add_repair(self, line: int, kind: str, text: str = "") -> None:
        """Record among the findings that something on this line was repaired."""
        self.findings.add("repair", kind, self.place(line), text and quoted(text))

    def read_text(self, path: Path) -> str:
        """Read the whole of another file in this one's encoding, such as a text that this one labels."""
        return self._open(path).whole()

    def records(self) -> Iterator[JsonValue]:
        """Yield each JSON value in the file with its line, and record invalid JSON as faults."""
        return self.in_memory() if self.in_memory else read_values(self.file, self.add_fault)

    @cached_property
    def first_record(self) -> Any:
        """Return the file's first JSON value that is not empty, to recognise formats by, or None if it is no JSON."""
        if self.in_memory:
            return next((record for _, record in self.in_memory()), None)
        records = read_values(self.file, lambda line, error: None) if is_json(self.file) else ()
        return next((record for _, record in islice(records, 100) if record), None)

    def read_each(self, rows: Iterable[tuple[int, Row]], read: Callable[[Row, int], list[Result]]) -> Iterator[Result]:
        """Yield the results of `read` for every row. A row that raises BadRow is recorded as a fault and skipped."""
        for line, row in rows:
            try:
                yield from read(row, line)
            except BadRow as error:
                self.add_fault(line, error)

    def sentence(
        self,
        words: list[str],
        spans: list[Span],
        line: int,
        raw_text: str | None = None,
        start: int | None = None,
        unlabelled: Sequence[Offsets] = (),
    ) -> list[Sentence]:
        """Return a list of one cleaned Sentence in the current document, or an empty list if no word is left.

        `spans` overlap only under --on_overlap keep. `raw_text` is the words as they were written. `start` is
        given only for raw text, and is where `raw_text` starts in the user's record. `unlabelled` are ranges of words,
        which may overlap each other and the entities.
        """
        ranges = outside_entities(unlabelled, spans, words) if unlabelled else None
        raw_text, start = raw_text or self.text, self.text_start if start is None else start
        offsets = locate_words(words, raw_text) if raw_text and start is not None else None
        text = " ".join(words)
        words = self.normalise(words, text, line)
        if text.split() != words:
            words, spans = self._drop_blank_words(words, spans, line)
        if not words:
            return []
        if self.document not in self._document_numbers:
            if len(self._document_numbers) == MAX_DOCUMENTS_REMEMBERED:
                self._document_numbers.clear()
            self._document_numbers[self.document] = self.next_document
            self.next_document += 1
        all_spans = in_text_order(set(spans)) if self.options.on_overlap == "keep" else None
        tags = to_iob2(outermost(all_spans) if all_spans else spans, len(words))
        number, name = self._document_numbers[self.document], self.document_name
        name = name if self.in_document else name or self.name_in_corpus
        raw_text = raw_text and without_surrogates(raw_text)
        found = Sentence(
            words, tags, number, self.name, line, all_spans, self.id, None, name, self.in_document, raw_text
        )
        if offsets and raw_text:
            char_spans = dict.fromkeys(_visible_part(span, raw_text) for span in to_char_spans(found.entities, offsets))
            found = found._replace(text_start=start, char_spans=list(char_spans))
        if self.by_model or self.annotator:
            found = found._replace(by_model=self.by_model or None, annotator=self.annotator)
        if (ranges or self.unlabelled_types) and self.options.keeps_unknown:
            found = found._replace(unlabelled=ranges or None, unlabelled_types=self.unlabelled_types or None)
        return [found]

    def normalise(self, words: list[str], text: str, line: int) -> list[str]:
        """Return words or whole texts in NFC and without a byte-order mark. `text` is all of them, joined.

        Control codes get a warning, and a lone surrogate raises BadRow.
        """
        if "\0" in text or "\x1b" in text:
            self.findings.add("warning", "sentences with NULs or terminal codes", self.place(line), quoted(text))
        if text.isascii():
            return words
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("broken characters", f"half of an emoji's surrogate pair in {quoted(text)}") from None
        if words[0].startswith("\ufeff") and len(words[0]) > 1:  # as where files were joined
            self.add_repair(line, "byte-order marks dropped inside a file")
            words = [words[0][1:], *words[1:]]
        if not unicodedata.is_normalized("NFC", text):
            self.add_repair(line, "sentences with accents joined to their letters (NFC)", text)
            words = [unicodedata.normalize("NFC", word) for word in words]
        return words

    def _drop_blank_words(self, words: list[str], spans: list[Span], line: int) -> tuple[list[str], list[Span]]:
        """Strip the words and drop the empty ones, moving the spans to match."""
        words = [word.strip() for word in words]
        if all(words):
            return words, spans
        kept_before = list(accumulate(map(bool, words), initial=0))
        spans = [Span(kept_before[start], kept_before[end], name) for start, end, name in spans]
        if any(span.start == span.end for span in spans):
            raise BadRow("missing words", f"an entity has no word in {quoted(' '.join(words))}", "Fill the word in")
        self.add_repair(line, "sentences with blank words dropped", " ".join(words))
        return [word for word in words if word], spans

    def _open(self, path: Path) -> TextFile:
        """Return a TextFile that warns among the findings if its encoding has to be guessed."""
        warn = partial(self.findings.add, "warning", "files whose encoding was guessed", Place(printable(str(path))))
        return TextFile(path, self.options.encoding, warn)


def require_within(unlabelled: Sequence[Offsets], length: int, unit: str, text: str) -> None:
    """Raise BadRow if a range ends beyond a text of `length` words or characters, as when it counts the other."""
    for start, end in unlabelled:
        if length < end < TO_THE_END:
            cause = f"the unlabelled range {start} to {end} ends beyond the {counted(length, unit)} of {quoted(text)}"
            raise BadRow("invalid ranges", cause, f"Count {unit}s there, as this record's labels do")


def outside_entities(ranges: Sequence[Offsets], entities: list[Span], words: list[str]) -> list[Offsets]:
    """Return the words that are in some range and in no entity, as sorted ranges that do not count blank words."""
    require_within(ranges, len(words), "word", " ".join(words))
    is_unknown = [False] * len(words)
    for value, marked in ((True, ranges), (False, entities)):
        for start, end, *_ in marked:
            is_unknown[start:end] = [value] * (min(end, len(words)) - start)
    found, start = [], 0
    for value, run in groupby(compress(is_unknown, map(str.strip, words))):
        end = start + len(list(run))
        found += [(start, end)] * value
        start = end
    return found


def _visible_part(span: Span, text: str) -> Span:
    """Trim a span of the invisible characters at its edges, which no model reads."""
    visible = text[span.start : span.end].strip(INVISIBLE + " ")
    return Span(start := text.index(visible, span.start), start + len(visible), span.type) if visible else span


def parse_label_names(option: str) -> list[str]:
    """Parse --label_names, which is a list of names or the path of a file with one on each line."""
    with suppress(OSError):  # a long list of names is too long for a path
        if Path(option).is_file():
            option = ",".join(line for line in TextFile(Path(option), None).lines() if line.strip())
    listed = option.strip().strip("[]").rstrip(",")
    names = [name.strip().strip("'\"") for name in listed.split("," if "," in listed else None)]
    if len(names) < 2 or not all(names):
        raise InputError(f"--label_names {quoted(option)} is neither a file nor a list such as O,B-PER,I-PER.")
    return names
