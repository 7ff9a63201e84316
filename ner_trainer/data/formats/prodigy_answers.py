"""Merge Prodigy's yes-or-no tasks, each of which asks about one span and says nothing of its text's other words."""

from collections.abc import Iterable, Iterator
from typing import Any

from ner_trainer.data.char_spans import span_fields
from ner_trainer.data.columns import text_of
from ner_trainer.data.formats.objects import objects_in
from ner_trainer.data.records import BadRow, quoted
from ner_trainer.data.source import TO_THE_END, Source

Task = tuple[int, dict[str, Any]]  # with its line


def with_answers_merged(tasks: Iterable[Task], source: Source) -> Iterator[Task]:
    """Yield the other tasks as they are, and then one task for each text that has only yes-or-no tasks."""

    def merge(group: list[Task], line: int) -> list[Task]:
        """Return a text's task with all its accepted spans, or none if it has no such span or has complete labels."""
        first = group[0][1]
        if hash(text := text_of(first.get("text"))) in complete:
            source.add_repair(line, "yes-or-no answers left out, since their text is labelled in full", text)
        elif spans := _accepted_spans(group):
            source.add_repair(line, "texts whose yes-or-no answers were merged, with the other words unknown", text)
            return [(line, first | {"spans": spans, "answer": "accept", "unlabelled": [[0, TO_THE_END]]})]
        else:
            source.add_repair(line, "texts with no accepted span left out", text)
        return []

    groups: dict[tuple[str, str], list[Task]] = {}
    complete: set[int] = set()  # the hashes of texts, which take less memory
    for line, task in tasks:
        text = text_of(task.get("text"))
        if task.get("_view_id") == "ner":
            groups.setdefault((text_of(task.get("_input_hash")), text), []).append((line, task))
            continue
        if task.get("answer", "accept") == "accept":
            complete.add(hash(text))
        yield line, task
    yield from source.read_each(((group[0][0], group) for group in groups.values()), merge)


def _accepted_spans(tasks: list[Task]) -> list[dict[str, Any]]:
    """Return each span that one text's tasks accept. Raise BadRow if another of them rejects it."""
    accepted: dict[str, tuple[int, dict[str, Any]]] = {}
    rejected: dict[str, int] = {}
    for line, task in tasks:
        spans, answer = objects_in(task, "spans"), task.get("answer", "accept")
        for span in spans:
            key, own_answer = repr(span_fields(span)[:3]), span.get("answer", "accept")
            if answer == own_answer == "accept":
                accepted.setdefault(key, (line, span))
            elif (answer == "reject" and len(spans) == 1) or (answer, own_answer) == ("accept", "reject"):
                rejected.setdefault(key, line)  # a no to several spans at once does not say which is wrong
    for key, (line, span) in accepted.items():
        if key in rejected:
            start, end, name, *_ = span_fields(span)
            mention = f"{quoted(text_of(tasks[0][1].get('text'))[start:end])} as {quoted(text_of(name))}"
            cause = f"{mention} is accepted here and rejected on line {rejected[key]}"
            raise BadRow("tasks labelled in several ways", cause, "Delete the wrong answer", line)
    return [span for _, span in accepted.values()]
