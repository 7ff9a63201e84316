"""Prodigy's `db-out`: a task a line, of which only the accepted ones are gold."""

from collections.abc import Iterator
from typing import Any

from ner_trainer.data.formats.objects import only_objects
from ner_trainer.data.labels.spans import read_spans
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source


def recognises(source: Source) -> bool:
    first = source.first_record
    return isinstance(first, dict) and "text" in first and first.get("answer") in ("accept", "reject", "ignore")


def read(source: Source) -> Iterator[Sentence]:
    def read_task(task: dict[str, Any], line: int) -> list[Sentence]:
        if task.get("answer", "accept") != "accept":
            source.repair(line, "rejected and ignored tasks left out")
            return []
        return read_spans(task.get("text"), task.get("spans") or [], source, line)

    return source.each(only_objects(source.records(), source), read_task)
