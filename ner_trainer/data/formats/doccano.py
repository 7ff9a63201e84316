"""Read doccano's export: a zip with all.jsonl, or with a file for each member where annotations are not shared.

It does not say which texts were approved. Unless it was made of those alone, it also has the texts that nobody
reached, with the labels that were imported or with none. So a pick of ours that shows no work never counts as a
person's, unless the file's name says "approved", and an export with too many such is refused.
"""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ner_trainer.console import counted
from ner_trainer.data.char_spans import span_fields
from ner_trainer.data.files import ZIP_MAGIC, JsonValue, TextFile, ZipMember, read_values
from ner_trainer.data.formats.mentions import read_any_objects, read_json
from ner_trainer.data.formats.objects import SUGGESTED, doccano_labels
from ner_trainer.data.records import BadRow, Sentence, printable, quoted
from ner_trainer.data.sheets import is_workbook
from ner_trainer.data.source import Source, outside_entities
from ner_trainer.errors import InputError

# An export is unfinished if too few of its texts show work, or if chance cannot explain why the last ones show none.
MIN_SHARE_WITH_WORK, MIN_CHANCE_OF_ITS_END = 0.2, 0.02

_HOW_TO_APPROVE = 'Export with "Export only approved documents" ticked, and say so with "approved" in the file\'s name'
_MEMBER = re.compile(r"(?!.*train(?:ing)?[^a-z])[^/]+\.jsonl")  # a zip of a corpus's splits must not be joined
_APPROVED = re.compile(r"(?<![a-z])(?<!not.)(?<!non.)approved")


def is_doccano(source: Source) -> bool:
    """Tell whether a file is doccano's zip, or a file from it whose texts `sample` or `suggest` picked."""
    if source.file.magic.startswith(ZIP_MAGIC):
        return bool(list_members(source.file))
    return _is_exported(source.first_record) and "uncertainty" in source.first_record


def list_members(file: TextFile) -> list[ZipMember]:
    """List the files in doccano's zip, or none for any other file. Refuse a zip that is damaged or too large."""
    if is_workbook(file) or not file.magic.startswith(ZIP_MAGIC):
        return []
    with zipfile.ZipFile(file.path) as archive:
        members = [ZipMember(file.path, name) for name in sorted(archive.namelist())]
    if not all(_MEMBER.fullmatch(member.name) for member in members):
        return []
    firsts = filter(None, (next(_records(member), None) for member in members))
    return members if all("id" in it and it.keys() & {"label", "entities"} for it in firsts) else []


def first_text(file: TextFile) -> str | None:
    """Return the key of the first text in an export, zipped or not, or None for any other file."""
    if members := list_members(file):
        return next((_key(record) for member in members for record in _records(member)), None)
    first = next(_records(file), {}) if '"Comments"' in file.start else {}
    return _key(first) if _is_exported(first) else None


def read_doccano(source: Source) -> Iterator[Sentence]:
    """Read each approved text of an export once, and report those on which its members disagree."""
    source.options = replace(source.options, format="doccano")
    if not is_doccano(source):  # --format names it for its way of counting
        yield from read_json(source)
        return
    members, zip_name = list_members(source.file), source.name
    labellings: dict[str, dict[str, str]] = defaultdict(dict)  # by text, the spans that each member gave it
    for member in members:
        for record in _records(member):
            labellings[_key(record)][member.name] = str(sorted(map(str, _spans(record, "label", "entities"))))
    if members and not labellings:
        raise InputError(f"{zip_name} has no texts. Approve each in doccano with its tick, and export again.")
    # An export of all texts gives each member every one.
    is_of_approved = any(len(by_member) < len(members) for by_member in labellings.values())
    is_checked = source.options.role != "predicted" and not source.options.as_released
    unsure: dict[int, bool] = {}
    if is_checked and not (is_of_approved or _APPROVED.search(source.file.path.name.lower())):
        unsure = _lines_without_work(members or [source.file], source)

    def marked(sentence: Sentence) -> Sentence:
        """Mark a pick that nobody may have reached. If no model has read it either, its other words are unknown."""
        if sentence.line not in unsure:
            return sentence
        if not unsure[sentence.line]:
            ranges = outside_entities([(0, len(sentence.tokens))], sentence.entities, sentence.tokens)
            sentence = sentence._replace(unlabelled=ranges or None)
        return sentence._replace(by_model=True)

    def if_first(record: Any, line: int) -> list[JsonValue]:
        """Pass a record on unless an earlier member has its text. Raise BadRow if another labels that differently."""
        if not (by_member := labellings.get(_key(record)) if isinstance(record, dict) else None):
            return [(line, record)]
        if member.name != min(by_member):
            return []
        if len(set(by_member.values())) > 1 and not source.options.as_released:
            cause = f"{printable(' and '.join(by_member))} disagree on {quoted(str(record.get('text')))}"
            raise BadRow("tasks labelled in several ways", cause, "Leave it approved by one member, and export again")
        return [(line, record)]

    if not members:
        yield from map(marked, read_json(source))
    for member in members:
        source.name = f"{zip_name}/{printable(member.name)}"
        records = source.read_each(read_values(member, source.add_fault), if_first)
        yield from map(marked, read_any_objects(records, {}, source))


def _lines_without_work(files: Sequence[TextFile], source: Source) -> dict[int, bool]:
    """Return the lines of the picks that nobody may have reached, each with whether a model has read it.

    Refuse an export that is evidently unfinished. Texts that are no picks are taken as labelled, as in any format.
    """
    if len(files) > 1:
        raise InputError(
            f"{source.name} has every text in each member's file, whether that member has reached it or not. "
            f"{_HOW_TO_APPROVE}."
        )
    lines, total, reached = {}, 0, 0  # people work from the top, so they have reached the last text that shows work
    for line, record in read_values(files[0], lambda line, error: None):
        if isinstance(record, dict) and (SUGGESTED in record or {"uncertainty", "entities", "label"} <= record.keys()):
            total += 1
            if _has_new_span(record):
                reached = total
            else:
                lines[line] = record.get("uncertainty") not in (None, "")
    if not lines:
        return lines
    seen = (
        f"{len(lines):,} of the {counted(total, 'text')} in {source.name} have no span but those that were imported. "
        "doccano does not say whether someone accepted such a text, or nobody reached it"
    )
    chance = math.comb(reached, worked := total - len(lines)) / math.comb(total, worked)
    if worked < MIN_SHARE_WITH_WORK * total or chance < MIN_CHANCE_OF_ITS_END:
        raise InputError(f"{seen}, but this export looks unfinished. {_HOW_TO_APPROVE}.")
    message = f"{seen}, so they count as a model's. {_HOW_TO_APPROVE}."
    source.findings.add("warning", "exports that may be unfinished", source.place(None), message, is_whole_message=True)
    return lines


def _has_new_span(record: dict[str, Any]) -> bool:
    """Tell whether someone has marked a span in a pick.

    Other changes prove nothing: the import drops spans that overlap, and a type is renamed or deleted in all texts.
    """
    if SUGGESTED not in record:  # in picks of an earlier release, `entities` is the model's
        found = (
            {"start": start or 0, "end": end or 0, "label": name} for start, end, name in _spans(record, "entities")
        )
        record = record | {SUGGESTED: doccano_labels(str(record.get("text")), found)}
    return bool({it[:2] for it in _spans(record, "label", "entities")} - {it[:2] for it in _spans(record, SUGGESTED)})


def _spans(record: dict[str, Any], *names: str) -> list[tuple[Any, ...]]:
    """Return the spans under the first of these keys that a record has. A project with relations has "entities"."""
    spans = next((record[name] for name in names if name in record), None)
    return [span_fields(span)[:3] for span in spans] if isinstance(spans, list) else []


def _records(file: TextFile) -> Iterator[dict[str, Any]]:
    """Yield a file's JSON objects. Anything else is reported when the file is read."""
    return (record for _, record in read_values(file, lambda line, error: None) if isinstance(record, dict))


def _is_exported(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= {"id", "text", "Comments"}


def _key(record: dict[str, Any]) -> str:
    """Return what tells a text from the others. An imported "id" replaces doccano's own, and may repeat."""
    return str((record.get("id"), record.get("text")))
