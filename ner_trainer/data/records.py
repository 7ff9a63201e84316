"""MERGED."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

from typing_extensions import Self

from ner_trainer.config import DEFAULT_TASK, TASKS, OnOverlap, TaskName, TrainConfig, parse_label_map
from ner_trainer.console import counted, log
from ner_trainer.data.spans import Span, to_spans
from ner_trainer.errors import InputError

# --- was data/records.py
# What every reader is told, and what it yields. The command line imports this before it parses, so it stays light.


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of TrainConfig that say how to read."""

    task: TaskName = DEFAULT_TASK
    format: str | None = None
    encoding: str | None = None
    text_column_name: str | None = None
    label_column_name: str | None = None
    label_names: str | None = None
    label_map: str | None = None
    on_bad_rows: Literal["error", "skip"] = "error"
    on_overlap: OnOverlap = "error"

    # No options: these come from the command.
    role: Literal["training", "gold", "predicted"] = "training"
    column_flag: str = "--label_column_name"  # the one that sets label_column_name for this file
    keeps_text: bool = False  # whether sentences get their `raw` text

    @cached_property
    def new_types(self) -> dict[str, str]:
        return parse_label_map(self.label_map)

    @property
    def noun(self) -> str:
        return TASKS[self.task].record

    @property
    def held_out(self) -> Self:
        """Single texts are scored on pairs, so what asks for them holds for the training data alone."""
        if self.task != "pairs":
            return self
        columns = self.text_column_name if "," in (self.text_column_name or "") else None
        return replace(
            self, text_column_name=columns, format=None if self.format in ("lines", "document") else self.format
        )

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        options = cls(**{name: getattr(config, name) for name in READ_OPTIONS})
        keeps = config.head == "spans" and config.on_overlap == "error"
        return replace(options, on_overlap="keep") if keeps else options


READ_OPTIONS = [item.name for item in fields(ReadOptions) if hasattr(TrainConfig, item.name)]
ENTITY_READ_OPTIONS = [name for name in READ_OPTIONS if name != "task"]  # for the commands that only NER has


RecordId = int | str
# Beside the column `id`, which is always text, so that any two corpora can be concatenated.
ID_IS_INTEGER = "id_is_integer"


class RawText(NamedTuple):
    text: str
    word_offsets: list[tuple[int, int]] | None  # None where the words do not spell the text, as with contractions


class Sentence(NamedTuple):
    tokens: list[str]
    ner_tags: list[str]  # IOB2, so of entities that overlap only the outermost
    document: int  # the same for all sentences of a file that marks no documents
    file: str
    line: int
    spans: list[Span] | None = None  # every entity, in text order, throughout a corpus whose overlaps are kept
    id: RecordId | None = None  # its record's own, where that has one
    source_row: int | None = None  # in a held-out split: its number in the whole corpus
    document_name: str | None = None  # or that of its file in a folder, if it is in no document
    raw: RawText | None = None
    in_document: bool = False  # one that the data marks, or a long text that was cut into sentences

    @property
    def entities(self) -> list[Span]:
        return to_spans(self.ner_tags) if self.spans is None else self.spans


class Pair(NamedTuple):
    sentence1: str
    # A field of content that may be None is so throughout a corpus, or nowhere in it.
    sentence2: str | None
    score: float | None  # as the file has it
    file: str
    line: int
    negatives: list[str] | None = None
    id: RecordId | None = None
    source_row: int | None = None


class Example(NamedTuple):
    source: str
    target: str
    file: str
    line: int
    id: RecordId | None = None
    source_row: int | None = None


Record = Sentence | Pair | Example
# A record's other fields are its content.
PROVENANCE = ("document", "file", "line", "id", "source_row", "document_name", "raw", "in_document")


def as_id(value: object) -> RecordId | None:
    """Of a cell that may hold anything."""
    if isinstance(value, str):
        return storable(value) if value.strip() else None
    if isinstance(value, float) and math.isfinite(value):  # pandas makes floats of a column that has gaps
        return int(value) if value.is_integer() else str(value)
    return value if type(value) is int else None


def storable(text: str) -> str:
    """Arrow refuses half a surrogate pair, which JSON and the names of files may hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


# --- was data/findings.py
# What reading has to tell the user: faults, repairs and warnings, counted by kind.

Level = Literal["fault", "repair", "warning"]
KEPT_OF_A_KIND = 1000
SHOWN_OF_A_KIND = 5
MAX_FILES_NAMED = 30
PASSED_OVER, LEFT_OUT = "files passed over", "files left out"  # of these kinds, each is named
UNREADABLE = "unreadable files"  # the one kind of fault that cannot be skipped


class BadRow(Exception):
    """A fault in one sentence or record. Whoever catches it knows the line, and reads on."""

    def __init__(self, kind: str, cause: str, fix: str = "Fix the row", line: int | None = None) -> None:
        """`line` is for a fault that lies on another line than its record starts on."""
        self.kind, self.cause, self.fix, self.line = kind, cause, fix, line


class Place(NamedTuple):
    file: str
    line: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"


class Occurrence(NamedTuple):
    place: Place
    detail: str = ""
    fix: str = ""
    names_place: bool = False  # the detail is a whole message

    def __str__(self) -> str:
        return self.detail if self.names_place else f"{self.place}: {self.detail}".removesuffix(": ")


@dataclass
class Finding:
    level: Level
    kind: str
    count: int = 0
    examples: list[Occurrence] = field(default_factory=list)

    def listing(self) -> Iterator[str]:
        yield f"{self.kind[0].upper()}{self.kind[1:]}: {self.count:,}"
        shown = MAX_FILES_NAMED if self.is_of_files else 1 if self.level == "repair" else SHOWN_OF_A_KIND
        for example in self.examples[:shown]:
            yield f"  {example}. {example.fix}." if example.fix else f"  {example}"
        if self.count > shown > 1:
            yield f"  and {self.count - shown:,} more"

    @property
    def is_of_files(self) -> bool:
        return self.kind in (PASSED_OVER, LEFT_OUT)

    def summary(self, opening: str) -> str:
        if self.is_of_files:
            return "\n".join(self.listing())
        return f"{opening} {self.kind}: {self.count:,}, the first at {self.examples[0]}"


class Findings:
    def __init__(self) -> None:
        self._by_kind: dict[str, Finding] = {}

    def add(self, level: Level, kind: str, place: Place, detail: str = "", fix: str = "") -> None:
        if kind not in self._by_kind:
            self._by_kind[kind] = Finding(level, kind)
        finding = self._by_kind[kind]
        finding.count += 1
        if finding.count <= KEPT_OF_A_KIND:
            finding.examples.append(Occurrence(place, detail, fix, names_place=kind == UNREADABLE))

    def get(self, kind: str) -> Finding | None:
        return self._by_kind.get(kind)

    def of(self, level: Level) -> list[Finding]:
        return [finding for finding in self._by_kind.values() if finding.level == level]

    def count(self, level: Level) -> int:
        return sum(finding.count for finding in self.of(level))

    def tally(self) -> dict[str, int]:
        return {kind: finding.count for kind, finding in self._by_kind.items()}

    def roll_back(self, tally: dict[str, int]) -> None:
        """Forget what was found since then."""
        self._by_kind = {kind: self._by_kind[kind] for kind in tally}
        for kind, finding in self._by_kind.items():
            finding.count, finding.examples = tally[kind], finding.examples[: tally[kind]]

    def stop_reading(self, on_bad_rows: str) -> bool:
        return UNREADABLE in self._by_kind or (on_bad_rows == "error" and bool(self.of("fault")))

    def settle(self, on_bad_rows: str) -> None:
        """Refuse the data with all its faults, or else log what was done to it."""
        if self.stop_reading(on_bad_rows):
            raise InputError(self._refusal())
        for finding in self.of("repair"):
            log.info(finding.summary("Repaired:"))
        for finding in self.of("fault"):
            log.warning("Left out. " + "\n".join(finding.listing()))
        for finding in self.of("warning"):
            log.warning(finding.summary("Found"))

    def _refusal(self) -> str:
        faults, skippable = self.of("fault"), UNREADABLE not in self._by_kind
        if self.count("fault") == 1:
            only = faults[0].examples[0]
            return f"{only}. {only.fix}, or pass --on_bad_rows skip." if skippable else str(only)
        lines = [f"The data has {counted(self.count('fault'), 'fault')}."]
        lines += [line for finding in faults for line in finding.listing()]
        return "\n".join([*lines, "Fix them, or pass --on_bad_rows skip." if skippable else "Fix them and run again."])


def printable(text: str) -> str:
    """With control characters spelt out, so that no file can drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def quoted(text: str, most: int = 60) -> str:
    return f'"{printable(text[:most])}{"…" if len(text) > most else ""}"'
