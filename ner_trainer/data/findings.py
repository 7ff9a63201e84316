"""What reading has to tell the user: faults, repairs and warnings, counted by kind."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ner_trainer.console import counted, log
from ner_trainer.errors import InputError

Level = Literal["fault", "repair", "warning"]
KEPT_OF_A_KIND = 1000
SHOWN_OF_A_KIND = 5
MOST_FILES_NAMED = 30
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
        shown = MOST_FILES_NAMED if self.is_of_files else 1 if self.level == "repair" else SHOWN_OF_A_KIND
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
