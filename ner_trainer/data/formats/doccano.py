"""Read doccano's export: a zip with all.jsonl, or with a file for each member where annotations are not shared.

It does not say which texts were approved. Unless it was made of those alone, it also has the texts that nobody
reached, with the labels that were imported or with none.
"""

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
from ner_trainer.data.formats.objects import SUGGESTED
from ner_trainer.data.records import BadRow, Sentence, printable, quoted
from ner_trainer.data.sheets import is_workbook
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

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
    return members if all(_is_exported(it) for member in members if (it := next(_records(member), None))) else []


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
    if is_checked and not (is_of_approved or _APPROVED.search(source.file.path.name.lower())):
        _refuse_unchanged_texts(members or [source.file], source)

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
        yield from read_json(source)
    for member in members:
        source.name = f"{zip_name}/{printable(member.name)}"
        yield from read_any_objects(source.read_each(read_values(member, source.add_fault), if_first), {}, source)


def _refuse_unchanged_texts(files: Sequence[TextFile], source: Source) -> None:
    """Raise an InputError if any text shows no sign that someone has worked on it."""
    if unchanged := {_key(record) for file in files for record in _records(file) if not _has_new_span(record)}:
        suffix = printable("".join(source.file.path.suffixes))
        advice = " Without shared annotations, each member's file has every text." * (len(files) > 1)
        raise InputError(
            f"{source.name} has {counted(len(unchanged), 'text')} with no labels but those that were imported, if any. "
            f"doccano does not say whether someone accepted such a text, or nobody reached it.{advice} "
            'Export with "Export only approved documents" ticked. Then, or if you did, say so by putting "approved" '
            f"in the file's name, as in approved{suffix}."
        )


def _has_new_span(record: dict[str, Any]) -> bool:
    """Tell whether someone has marked a span in a text.

    Other changes prove nothing: the import drops spans that overlap, and a type is renamed or deleted in all texts.
    """
    if "uncertainty" in record and SUGGESTED not in record:  # an earlier release kept no copy of its suggestions
        return False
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
