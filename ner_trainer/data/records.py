"""What every reader is given and gives back: the reading options, the records, and the findings to report.

The command line imports this before it parses its arguments, so it must stay quick to import.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

from typing_extensions import Self

from ner_trainer.config import (
    DEFAULT_TASK,
    TASKS,
    MissingLabels,
    MissingTypes,
    OnOverlap,
    TaskName,
    TrainConfig,
    parse_label_map,
)
from ner_trainer.console import counted, log
from ner_trainer.data.spans import Span, to_spans
from ner_trainer.errors import InputError

RecordId = int | str
# The column `id` is always text, so that any two corpora can be concatenated. This one marks the integers.
ID_IS_INTEGER = "id_is_integer"
# This column is true where a record's labels are a model's, and nobody has corrected them.
BY_MODEL = "by_model"
REVIEWED = "reviewed"  # this one is true where --corrections has confirmed or replaced all of a sentence's labels
NOT_STORED = ("annotator", "uncorrected_types")  # the fields that only the checks need
# The fields that say where a record came from, and how it was written. Its other fields are its content.
PROVENANCE = (
    *("document", "file", "line", "id", "source_row", "document_name", "in_document"),
    *(BY_MODEL, REVIEWED, *NOT_STORED),
)
AS_WRITTEN = ("text", "text_start", "char_spans")

# Splits, `predict`, `audit` and `suggest` state the version of their records under this key.
VERSION_KEY, RECORD_VERSION = "ner_trainer_record", 1
NOT_LABELLED = ("unlabelled", "unlabelled_types")  # the fields for the words, and the types, that nobody labelled
UNKNOWN = "?"  # the tag of a word that nobody labelled
UNKNOWN_TAGS = frozenset((UNKNOWN, "-100", "-100.0"))

Level = Literal["fault", "repair", "warning"]
MAX_EXAMPLES_KEPT = 1000  # of each kind of finding
MAX_EXAMPLES_SHOWN = 5
MAX_NAMED = 30  # of the files or corrections that were not used

# Kinds of finding that code looks for. A kind is also the heading under which the user sees it.
SKIPPED_FILES = "files passed over"
EXCLUDED_FILES = "files left out"
OVERLAPPING_SPANS = "overlapping spans"
OVERLAPS_DROPPED = "spans dropped for overlapping a longer one"
SPLIT_WORDS = "words split at the edge of a span"
UNCORRECTED = "corpora with labels that nobody has corrected"
UNREADABLE = "unreadable files"
TWO_LABELLINGS = "sources that label the same documents differently"
MODEL_AS_GOLD = "validation or test sets that a model labelled"
UNLABELLED_STRETCHES = "long stretches without a label"
TYPES_NAMED_TWICE = "sources that name one type in two ways"
UNPLACED_CORRECTIONS = "corrections whose text is not in this data"
# These faults are no one row's.
UNSKIPPABLE = (UNREADABLE, TWO_LABELLINGS, MODEL_AS_GOLD, UNLABELLED_STRETCHES, TYPES_NAMED_TWICE)

IF_REVIEWED = "If someone has reviewed them all, use the output of `ner-trainer convert FILE OUT.jsonl --reviewed`"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of TrainConfig that say how to read data."""

    task: TaskName = DEFAULT_TASK
    format: str | None = None
    encoding: str | None = None
    text_column_name: str | None = None
    label_column_name: str | None = None
    label_names: str | None = None
    label_map: str | None = None
    on_bad_rows: Literal["error", "skip"] = "error"
    on_overlap: OnOverlap = "error"
    missing_types: MissingTypes = "auto"
    missing_labels: MissingLabels = "error"
    corrections: str | tuple[str, ...] | None = None

    # These are set by the command, not by the user.
    role: Literal["training", "gold", "predicted"] = "training"
    column_flag: str = "--label_column_name"  # the flag that sets label_column_name for this file, for messages
    takes_format: bool = True  # false if no option states this file's format, so that no message advises one
    reports_corrections: bool = True  # false for data whose corrections are counted along with those of other data
    as_released: bool = False  # take all labels for complete, as releases up to 8d6dfc4 did, to resume a run of theirs

    @cached_property
    def new_types(self) -> dict[str, str]:
        """Return the new name of each entity type that --label_map renames."""
        return parse_label_map(self.label_map)

    @property
    def keeps_unknown(self) -> bool:
        """Tell whether what nobody labelled is read as unknown, and not as no entity."""
        return self.role != "predicted" and not self.as_released

    @property
    def noun(self) -> str:
        """Return what the task calls one record: "sentence", "pair" or "example"."""
        return TASKS[self.task].record

    @property
    def held_out(self) -> Self:
        """Return the options for validation and test data.

        A model that trains on single texts is scored on pairs, so options that ask for single texts are dropped.
        """
        if self.task != "pairs":
            return self
        columns = self.text_column_name if "," in (self.text_column_name or "") else None
        return replace(
            self, text_column_name=columns, format=None if self.format in ("lines", "document") else self.format
        )

    @property
    def partial(self) -> Self:
        """Return the options for --partial_file. Any of its words may lack a label, so no gaps are looked for."""
        return replace(self, missing_types="absent", missing_labels="absent", reports_corrections=False)

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        """Take the reading options from a config. A span head keeps overlaps that would otherwise be errors."""
        options = cls(**{name: getattr(config, name) for name in READ_OPTIONS})
        keeps_overlaps = config.head == "spans" and config.on_overlap == "error"
        return replace(options, on_overlap="keep") if keeps_overlaps else options


READ_OPTIONS = [item.name for item in fields(ReadOptions) if hasattr(TrainConfig, item.name)]
ENTITY_READ_OPTIONS = [name for name in READ_OPTIONS if name != "task"]  # for the commands that only NER has


class Sentence(NamedTuple):
    """The record of NER: a short text or one sentence of a long one, with its entities.

    Raw text is `text` and `char_spans`. Its words are then cut at the edges of its entities so that tags can hold
    them, which gives the answer away: they are for counting and converting, and no model reads them.
    """

    tokens: list[str]
    ner_tags: list[str]  # IOB2. Where entities overlap, these hold only the outermost
    document: int  # the same for all sentences of a file that marks no documents
    file: str
    line: int
    spans: list[Span] | None = None  # every entity, in text order. None unless the corpus keeps overlaps
    id: RecordId | None = None  # as the data gives it, if it does
    source_row: int | None = None  # in a held-out split: its number in the whole corpus
    document_name: str | None = None  # outside any document: the name of its file in a folder
    in_document: bool = False  # true in a document that the data marks, or a long text cut into sentences
    text: str | None = None  # as the user wrote it. Data that comes as words may have none
    # These two are None for data that comes as words. The sentences of a long text add up to all of it.
    text_start: int | None = None  # where `text` starts in the user's record
    char_spans: list[Span] | None = None  # every entity, by the characters of `text`
    by_model: bool | None = None  # true where its labels are a model's uncorrected output, and else None
    # These two are None where the labels are complete.
    unlabelled: list[tuple[int, int]] | None = None  # the ranges of words that nobody labelled, outside all entities
    unlabelled_types: list[str] | None = None  # the types, sorted, that nobody looked for in this sentence
    annotator: str | None = None  # where an export names one
    reviewed: bool | None = None  # true where corrections cover all of it, and else None
    uncorrected_types: list[str] | None = None  # where a correction covers any of it: the types that the data gave it

    @property
    def entities(self) -> list[Span]:
        """Return the sentence's entities as spans of words, with any that overlap."""
        return to_spans(self.ner_tags) if self.spans is None else self.spans


class Pair(NamedTuple):
    """The record of the pairs task: one or two texts, and perhaps a score or hard negatives."""

    sentence1: str
    # `sentence2`, `score` and `negatives` are each None in every pair of a corpus, or in none.
    sentence2: str | None
    score: float | None  # as the file has it
    file: str
    line: int
    negatives: list[str] | None = None
    id: RecordId | None = None
    source_row: int | None = None


class Example(NamedTuple):
    """The record of the text-to-text task."""

    source: str
    target: str
    file: str
    line: int
    id: RecordId | None = None
    source_row: int | None = None


Record = Sentence | Pair | Example


def as_id(value: object) -> RecordId | None:
    """Convert a cell of any type to a record id, or to None if it cannot be one."""
    if isinstance(value, str):
        return escape_surrogates(value) if value.strip() else None
    if isinstance(value, float) and math.isfinite(value):  # pandas makes floats of a column that has gaps
        return int(value) if value.is_integer() else str(value)
    return value if type(value) is int else None


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON and file names may hold but Arrow refuses."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def without_surrogates(text: str) -> str:
    """Replace each lone surrogate, which would stop Arrow or a tokenizer, by one character, so that offsets hold."""
    return text if text.isascii() else re.sub(r"[\ud800-\udfff]", "\ufffd", text)


class BadRow(Exception):
    """A fault in one sentence or record. The code that catches it reports it with its line, and reads on."""

    def __init__(self, kind: str, cause: str, fix: str = "Fix the row", line: int | None = None) -> None:
        """Describe the fault. Give `line` only if it is not the line on which the record starts."""
        self.kind, self.cause, self.fix, self.line = kind, cause, fix, line


def require_known_record(record: dict[str, object]) -> None:
    """Raise BadRow for a record that a later release wrote."""
    if record.get(VERSION_KEY) not in (None, RECORD_VERSION):
        raise BadRow("records of a later release", "this ner_trainer cannot read this record", "Upgrade ner_trainer")


class Place(NamedTuple):
    """A position in the data, for messages."""

    file: str
    line: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"


class Occurrence(NamedTuple):
    """One instance of a finding: where it is, what was seen, and how to fix it."""

    place: Place
    detail: str = ""
    fix: str = ""
    is_whole_message: bool = False  # the detail names the place itself

    def __str__(self) -> str:
        return self.detail if self.is_whole_message else f"{self.place}: {self.detail}".removesuffix(": ")


@dataclass
class Finding:
    """All faults, repairs or warnings of one kind: their count, and the first examples."""

    level: Level
    kind: str
    count: int = 0
    examples: list[Occurrence] = field(default_factory=list)

    def listing(self) -> Iterator[str]:
        """Yield the lines that show this finding: a heading with the count, then a few examples."""
        yield f"{self.kind[0].upper()}{self.kind[1:]}: {self.count:,}"
        shown = MAX_NAMED if self.names_each else 1 if self.level == "repair" else MAX_EXAMPLES_SHOWN
        for example in self.examples[:shown]:
            yield f"  {example}. {example.fix}." if example.fix else f"  {example}"
        if self.count > shown > 1:
            yield f"  and {self.count - shown:,} more"

    @property
    def names_each(self) -> bool:
        """Tell whether this finding is about files or corrections that were not used, each of which is named."""
        return self.kind in (SKIPPED_FILES, EXCLUDED_FILES, UNPLACED_CORRECTIONS)

    def summarise(self, opening: str) -> str:
        """Return a log message with the count and the first example, or with all if it names each."""
        if self.names_each:
            return "\n".join(self.listing())
        if self.examples[0].is_whole_message:
            return str(self.examples[0])
        return f"{opening} {self.kind}: {self.count:,}, the first at {self.examples[0]}"


class Findings:
    """The faults, repairs and warnings that reading has found so far, grouped by kind."""

    def __init__(self) -> None:
        self._by_kind: dict[str, Finding] = {}

    def add(
        self, level: Level, kind: str, place: Place, detail: str = "", fix: str = "", *, is_whole_message: bool = False
    ) -> None:
        """Count one finding, and keep its details if it is among the first of its kind."""
        if kind not in self._by_kind:
            self._by_kind[kind] = Finding(level, kind)
        finding = self._by_kind[kind]
        finding.count += 1
        if finding.count <= MAX_EXAMPLES_KEPT:
            finding.examples.append(Occurrence(place, detail, fix, is_whole_message or kind in UNSKIPPABLE))

    def get(self, kind: str) -> Finding | None:
        """Return the finding of this kind, if there is one."""
        return self._by_kind.get(kind)

    def forget(self, kind: str) -> None:
        """Drop the finding of this kind, if there is one."""
        self._by_kind.pop(kind, None)

    def of(self, level: Level) -> list[Finding]:
        """List the findings of one level."""
        return [finding for finding in self._by_kind.values() if finding.level == level]

    def count(self, level: Level) -> int:
        """Count the occurrences of all findings of one level."""
        return sum(finding.count for finding in self.of(level))

    def counts_by_kind(self) -> dict[str, int]:
        return {kind: finding.count for kind, finding in self._by_kind.items()}

    def roll_back(self, counts: dict[str, int]) -> None:
        """Forget whatever was found since `counts_by_kind` returned `counts`."""
        self._by_kind = {kind: self._by_kind[kind] for kind in counts}
        for kind, finding in self._by_kind.items():
            finding.count, finding.examples = counts[kind], finding.examples[: counts[kind]]

    def must_refuse(self, on_bad_rows: str) -> bool:
        """Tell whether the data must be refused: it has faults that cannot be skipped, or may not be."""
        return any(on_bad_rows == "error" or fault.kind in UNSKIPPABLE for fault in self.of("fault"))

    def raise_or_log(self, on_bad_rows: str) -> None:
        """Raise an InputError that lists the faults if the data must be refused. Otherwise log all findings."""
        if self.must_refuse(on_bad_rows):
            raise InputError(self._refusal())
        for finding in self.of("repair"):
            log.info(finding.summarise("Repaired:"))
        for finding in self.of("fault"):
            log.warning("Left out. " + "\n".join(finding.listing()))
        for finding in self.of("warning"):
            log.warning(finding.summarise("Found"))

    def _refusal(self) -> str:
        """Return the error message that lists the faults and says what to do."""
        faults, skippable = self.of("fault"), not self.must_refuse("skip")
        if self.count("fault") == 1:
            only = faults[0].examples[0]
            return f"{only}. {only.fix}, or pass --on_bad_rows skip." if skippable else str(only)
        lines = [f"The data has {counted(self.count('fault'), 'fault')}."]
        lines += [line for finding in faults for line in finding.listing()]
        return "\n".join([*lines, "Fix them, or pass --on_bad_rows skip." if skippable else "Fix them and run again."])


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


_is_withheld = ContextVar("is_withheld", default=False)


def quoted(text: str, max_length: int = 60) -> str:
    """Return a text for a message: shortened, escaped, and in double quotes."""
    max_length = 0 if _is_withheld.get() else max_length
    return f'"{printable(text[:max_length])}{"…" if len(text) > max_length else ""}"'


@contextmanager
def withholding_quotes() -> Iterator[None]:
    """Make `quoted` give only an ellipsis, so that messages have the place of a text and not the text."""
    token = _is_withheld.set(True)
    try:
        yield
    finally:
        _is_withheld.reset(token)
