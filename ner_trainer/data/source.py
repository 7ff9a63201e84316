"""One file or data set while it is read: where readers report, and where sentences are made."""

import copy
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeVar

from ner_trainer.data.files import JsonValue, TextFile, is_json, read_values
from ner_trainer.data.records import (
    BadRow,
    Findings,
    Place,
    RawText,
    ReadOptions,
    RecordId,
    Sentence,
    as_id,
    printable,
    quoted,
    storable,
)
from ner_trainer.data.segmentation import locate_words
from ner_trainer.data.spans import Span, in_text_order, outermost, to_iob2
from ner_trainer.errors import InputError

DOCUMENTS_REMEMBERED = 50_000  # so that memory stays bounded where each row names a document of its own

T = TypeVar("T")
Made = TypeVar("Made")


class Source:
    def __init__(
        self, name: str, options: ReadOptions, findings: Findings, first_document: int = 0, root: Path | None = None
    ) -> None:
        """`root` is the corpus's folder, where it is more than one named file."""
        self.name, self.options, self.findings = printable(name), options, findings
        self.file = self._open(Path(name))
        self.unit = "line"  # or "row", where there are no lines
        self.label_names = _label_names(options.label_names) if options.label_names else []
        self.document: Hashable = None  # any key: sentences made under equal keys share a number
        self.in_document = False
        self.next_document = first_document
        self.name_in_corpus = storable(Path(name).relative_to(root).as_posix()) if root else None
        # What the next sentences get, where a reader sets it.
        self.id: RecordId | None = None
        self.document_name: str | None = None
        self.text: str | None = None  # their words as they were written
        self._documents: dict[Hashable, int] = {}

    def silent_copy(self, label_names: list[str]) -> "Source":
        """For a trial reading, which reports nothing and numbers no document."""
        twin = self.with_names(label_names)
        twin.findings, twin._documents = Findings(), {}
        return twin

    def with_names(self, label_names: list[str]) -> "Source":
        """For the tags of another column, which has its own `label_names`. They yield to the option's."""
        twin = copy.copy(self)
        twin.label_names = self.label_names if self.options.label_names else label_names
        return twin

    def start_document(self, name: object = None) -> None:
        """A `name` must outlast a change to the other records, so it is no running number."""
        self.document, self.in_document = object(), True
        self.name_document(name)

    def name_document(self, name: object) -> None:
        self.document_name = None if (stated := as_id(name)) is None else str(stated)

    def place(self, line: int | None) -> Place:
        return Place(self.name, line, self.unit)

    def fault(self, line: int, error: BadRow) -> None:
        self.findings.add("fault", error.kind, self.place(error.line or line), error.cause, error.fix)

    def repair(self, line: int, kind: str, text: str = "") -> None:
        self.findings.add("repair", kind, self.place(line), text and quoted(text))

    def text_beside(self, path: Path) -> str:
        """The whole of a file that this one labels."""
        return self._open(path).whole()

    def records(self) -> Iterator[JsonValue]:
        return read_values(self.file, self.fault)

    @cached_property
    def first_record(self) -> Any:
        """What the JSON formats are told by. None in any other file."""
        records = read_values(self.file, lambda line, error: None) if is_json(self.file) else ()
        return next((record for _, record in islice(records, 100) if record), None)

    def each(self, rows: Iterable[tuple[int, T]], read: Callable[[T, int], list[Made]]) -> Iterator[Made]:
        """Read every row, and go on past the faulty ones."""
        for line, row in rows:
            try:
                yield from read(row, line)
            except BadRow as error:
                self.fault(line, error)

    def sentence(self, words: list[str], spans: list[Span], line: int, written: str | None = None) -> list[Sentence]:
        """`spans` overlap only under --on_overlap keep. The result is empty if no word is left.

        `written` is the raw text that the words were cut from.
        """
        written = (written or self.text) if self.options.keeps_text else None
        raw = RawText(written, locate_words(words, written)) if written else None
        text = " ".join(words)
        words = self.normalised(words, text, line)
        if text.split() != words:
            words, spans = self._without_blanks(words, spans, line)
        if not words:
            return []
        if self.document not in self._documents:
            if len(self._documents) == DOCUMENTS_REMEMBERED:
                self._documents.clear()
            self._documents[self.document] = self.next_document
            self.next_document += 1
        kept = in_text_order(set(spans)) if self.options.on_overlap == "keep" else None
        tags = to_iob2(outermost(kept) if kept else spans, len(words))
        number, name = self._documents[self.document], self.document_name
        name = name if self.in_document else name or self.name_in_corpus
        return [Sentence(words, tags, number, self.name, line, kept, self.id, None, name, raw, self.in_document)]

    def normalised(self, words: list[str], text: str, line: int) -> list[str]:
        """Words or whole texts, as they are stored. `text` is all of them, joined."""
        if "\0" in text or "\x1b" in text:
            self.findings.add("warning", "sentences with NULs or terminal codes", self.place(line), quoted(text))
        if text.isascii():
            return words
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("broken characters", f"half of an emoji's surrogate pair in {quoted(text)}") from None
        if words[0].startswith("\ufeff") and len(words[0]) > 1:  # as where files were joined
            self.repair(line, "byte-order marks dropped inside a file")
            words = [words[0][1:], *words[1:]]
        if not unicodedata.is_normalized("NFC", text):
            self.repair(line, "sentences with accents joined to their letters (NFC)", text)
            words = [unicodedata.normalize("NFC", word) for word in words]
        return words

    def _without_blanks(self, words: list[str], spans: list[Span], line: int) -> tuple[list[str], list[Span]]:
        words = [word.strip() for word in words]
        if all(words):
            return words, spans
        kept_before = list(accumulate(map(bool, words), initial=0))
        spans = [Span(kept_before[start], kept_before[end], name) for start, end, name in spans]
        if any(span.start == span.end for span in spans):
            raise BadRow("missing words", f"an entity has no word in {quoted(' '.join(words))}", "Fill the word in")
        self.repair(line, "sentences with blank words dropped", " ".join(words))
        return [word for word in words if word], spans

    def _open(self, path: Path) -> TextFile:
        warn = partial(self.findings.add, "warning", "files whose encoding was guessed", Place(printable(str(path))))
        return TextFile(path, self.options.encoding, warn)


def _label_names(option: str) -> list[str]:
    with suppress(OSError):  # a long list of names is too long for a path
        if Path(option).is_file():
            option = ",".join(line for line in TextFile(Path(option), None).lines() if line.strip())
    listed = option.strip().strip("[]").rstrip(",")
    names = [name.strip().strip("'\"") for name in listed.split("," if "," in listed else None)]
    if len(names) < 2 or not all(names):
        raise InputError(f"--label_names {quoted(option)} is neither a file nor a list such as O,B-PER,I-PER.")
    return names
