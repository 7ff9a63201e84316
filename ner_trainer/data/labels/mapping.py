"""`--label_map`: renaming, merging and dropping types, and suggesting that where two sides name them differently."""

import shlex
from collections.abc import Collection

from ner_trainer.data.findings import Findings, Place, quoted
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.source import Source

UNUSED = "types in --label_map that the data lacks"
_SYNONYMS = {"corporation": "org", "company": "org", "place": "loc", "gpe": "loc", "people": "per"}


def mapped(name: str, source: Source, line: int) -> str:
    """The type's new name, which is O if it is dropped."""
    if (new := source.options.new_types.get(name)) is None:
        return name
    source.repair(line, _repair(name, new))
    return new


def warn_of_unused(options: ReadOptions, findings: Findings, place: Place) -> None:
    """Once, and not of predictions, whose types a map is usually there to match."""
    unused = [old for old, new in options.new_types.items() if not findings.get(_repair(old, new))]
    if unused and options.role != "predicted" and not findings.get(UNUSED):
        findings.add("warning", UNUSED, place, f"{', '.join(map(quoted, unused))}. Write each as `check` lists it")


def suggest_label_map(unknown: Collection[str], known: Collection[str]) -> str:
    """A sentence for a warning, where types that only the data has seem to be other names for `known` ones."""
    matches = {name: [other for other in sorted(known) if _are_alike(name, other)] for name in sorted(unknown)}
    if pairs := [f"{name}={found[0]}" for name, found in matches.items() if len(found) == 1]:
        return f"If only the names differ, pass --label_map {shlex.quote(','.join(pairs))}"
    return "To rename or drop them, pass --label_map OLD=NEW,OTHER=O"


def _are_alike(*names: str) -> bool:
    letters = ("".join(filter(str.isalnum, name.casefold())) for name in names)
    short, long = sorted((_SYNONYMS.get(name, name).replace("z", "s") for name in letters), key=len)
    return short == long or (len(short) >= 3 and long.startswith(short))


def _repair(old: str, new: str) -> str:
    return f"{quoted(old)} read as {quoted(new)}, by --label_map"
