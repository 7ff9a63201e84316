"""MERGED."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ner_trainer.data.formats import format_of, has_specific_format, held_out, objects
from ner_trainer.data.formats.tables import ValueReader, read_dataset
from ner_trainer.data.pairs import ExampleReader, PairReader
from ner_trainer.data.records import UNREADABLE, Findings, Place, ReadOptions, Record, printable
from ner_trainer.data.source import Source
from ner_trainer.data.statistics import Ending, ExampleStatistics, PairStatistics, SentenceStatistics, Statistics
from ner_trainer.data.tags import warn_of_unused
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.data.corpus import InMemory


# --- was data/kinds.py
# The kinds of record that tasks are trained on, and all that differs between them.


class RecordKind(NamedTuple):
    read_file: Callable[[Source], Iterator[Record]]
    read_values: ValueReader[Record]  # from the rows of a data set
    split_reader: held_out.SplitReader
    statistics: type[Statistics]
    text_columns: tuple[str, ...]
    is_plausible: Callable[..., bool]  # of a record from a file that may be anything
    converts_to: tuple[str, ...] = (".jsonl",)
    has_documents: bool = False


KINDS = {
    "sentence": RecordKind(
        lambda source: format_of(source).read(source),
        objects.read_objects,
        held_out.sentence_reader,
        SentenceStatistics,
        text_columns=("tokens",),
        is_plausible=lambda sentence: not "".join(sentence.tokens).isdecimal(),  # as in a numbered list of tags
        converts_to=(".jsonl", ".conll"),
        has_documents=True,
    ),
    "pair": RecordKind(
        PairReader().read_file,
        PairReader().read_values,
        PairReader().split_reader,
        PairStatistics,
        text_columns=("sentence1", "sentence2"),
        is_plausible=lambda pair: all(text and (" " in text or not text.isascii()) for text in pair[:2]),
    ),
    "example": RecordKind(
        ExampleReader().read_file,
        ExampleReader().read_values,
        ExampleReader().split_reader,
        ExampleStatistics,
        text_columns=("source",),
        is_plausible=lambda example: True,  # its columns were named
    ),
}


# --- was data/formats/unread.py
# Formats that hold entities, and that no reader takes. A file that could not be read is named as one, if it is.

ADVICE = "Convert it to CoNLL, or to JSON Lines of a text and its spans."

_BY_TEXT = {
    "CoNLL-U with numbered entities, as NameTag and RONEC have": (
        r"^\d+\t.*[\t|]NE=\w+_\d+\b|\A# *global\.columns(?s:.*?)\t1:[A-Z_]+$"
    ),
    "CoNLL-U with no column of entity tags": r"^1(?:\t[^\t\n]*){5}\t[\d_]+(?:\t(?![BI]-|O\b)[^\t\n]*){3}\n2\t",
    "CoNLL-2012, whose entities are in brackets": r"^\S+[ \t]+\d+[ \t]+\d+[ \t].*[ \t]\([A-Z_]+[*)]\s",
    "a table with one span a row": (
        r"(?i)\A(?!.*\b(?:word|token))(?=.*\b(?:start|begin)(?:_?offset|_?char)?\b)"
        r"(?=.*\bend(?:_?offset|_?char)?\b)[\w ,;\t\"]+\n"
    ),
    "XML, or text with inline markup": (
        r"\A<\?xml|\A(?![^\n]*,\w)(?:[^\t\n{]*\n){0,5}[^\t\n{]*?<([A-Z]\w*)\b[^<>\n]*>[^<>\n]+</\1>"
    ),
}
_SHOWS_ENTITIES = re.compile(r"""\b[BI]-[A-Za-z]|^T\d+\t|['"](?i:start|begin)\w*['"]+:|[\[(]\d+, ?\d+, ?['"]""", re.M)
_LOOKED_AT = 20_000  # characters


def unread_format(source: Source) -> str | None:
    try:
        if source.first_record is not None:
            return _by_record(source.first_record)
    except InputError:
        pass
    return next((name for name, sign in _BY_TEXT.items() if re.search(sign, _start(source), re.M)), None)


def shows_entities(source: Source) -> bool:
    """Whether it has tags or spans, and so is no file of another task's."""
    return bool(_SHOWS_ENTITIES.search(_start(source)))


def _by_record(record: Any) -> str | None:
    match record:
        case {"fields": dict(), "responses": _}:
            return "Argilla's nested JSON"
        case {"start": int(), "end": int()} if record.keys().isdisjoint(("word", "token", "words", "tokens")):
            return "a table with one span a row"
    return None


def _start(source: Source) -> str:
    try:
        return source.file.start[:_LOOKED_AT]
    except InputError:  # it is not text
        return ""


# --- was data/reading.py
# Files and data sets to one stream of records. Faults are collected, so that all are told at once.

_OPTIONAL_FIELDS = {
    "sentence2": ("second texts", "choose the same columns in both with --text_column_name"),
    "score": ("scores", "pass --label_column_name none to leave the scores out"),
    "negatives": ("negatives", "name two columns with --text_column_name to leave the negatives out"),
    "spans": ("spans that may overlap", "pass --on_overlap keep"),
}


class Files(list[Path]):
    """Those that a folder or a glob holds. A file that is one document is named by its path from `root`."""

    def __init__(self, paths: Iterable[Path], root: Path) -> None:
        super().__init__(paths)
        self.root = root


def read_records(
    data: "list[Path] | InMemory", name: str, options: ReadOptions, findings: Findings
) -> Iterator[Record]:
    """The sound records of one corpus. `findings` is complete when they run out, and is then to settle."""
    document, faults_before = 0, findings.count("fault")
    first: Record | None = None
    dataset, paths = (None, list(map(str, data))) if isinstance(data, list) else (data, [name])
    root, was_mapped = data.root if isinstance(data, Files) else None, False
    for path in paths:
        source, sound, earlier_faults = Source(path, options, findings, document, root), 0, findings.count("fault")
        refusal, tally, ending = "", findings.tally(), Ending()
        try:
            for record in _read(source, dataset):
                first = first or record
                if not sound:
                    _refuse_mixture(first, record)
                sound += 1
                if record.source_row is None:  # a split's end is not its file's
                    ending.note(record)
                if record.source_row is None and first.source_row is not None:  # it was added to a split
                    record = record._replace(source_row=sound)
                yield record
        except InputError as error:
            refusal = str(error)
        failed = findings.count("fault") - earlier_faults + bool(refusal) > sound
        ending.warn_if_unlabelled(source)
        if failed and options.noun == "sentence" and (dataset is not None or not has_specific_format(source)):
            if dataset is None and (unread := unread_format(source)):
                findings.roll_back(tally)  # its rows are not at fault
                refusal = f"{source.name} looks like {unread}, which ner_trainer does not read. {ADVICE}"
            elif _looks_like_pairs(source, dataset):
                refusal = (
                    f"{source.name} looks like pairs of texts, for which pass --task pairs or text2text. {refusal}"
                )
                refusal = refusal.strip()
        if refusal:
            findings.add("fault", UNREADABLE, source.place(None), refusal)
        document, was_mapped = source.next_document, was_mapped or bool(source.options.label_map)
    if was_mapped:
        warn_of_unused(options, findings, Place(printable(name)))
    only_faults = findings.count("fault") > faults_before
    if first is None and not (only_faults and findings.stop_reading(options.on_bad_rows)):
        cause = f"has no {options.noun} without a fault" if only_faults else f"holds no {options.noun}s. Check the path"
        findings.add("fault", UNREADABLE, Place(printable(name)), f"{printable(name)} {cause}.")


def _read(source: Source, dataset: "InMemory | None") -> Iterator[Record]:
    kind = KINDS[source.options.noun]
    if dataset is not None:
        return read_dataset(dataset, source, kind.read_values)
    if held_out.is_split_file(source.file.path, kind.text_columns[0]):
        return held_out.read(source, kind.split_reader)
    return kind.read_file(source)


def _refuse_mixture(first: Record, record: Record) -> None:
    for field, one, other in zip(first._fields, first, record, strict=True):
        if field in _OPTIONAL_FIELDS and (one is None) != (other is None):
            having, lacking = (record, first) if one is None else (first, record)
            what, fix = _OPTIONAL_FIELDS[field]
            raise InputError(
                f"{having.file} has {what} and {lacking.file} has none, so they cannot be one corpus. "
                f"Name one of them, or {fix}."
            )


def _looks_like_pairs(source: Source, dataset: "InMemory | None") -> bool:
    options = ReadOptions(task="pairs", format=source.options.format, encoding=source.options.encoding)
    return not shows_entities(source) and reads_as(str(source.file.path), options, dataset)


def reads_as(path: str, options: ReadOptions, dataset: "InMemory | None" = None) -> bool:
    """Whether its first records are nearly all sound and plausible, for a file that may be anything."""
    source = Source(path, options, Findings())
    with suppress(InputError):
        records = list(islice(_read(source, dataset), 100))
        plausible = sum(map(KINDS[options.noun].is_plausible, records))
        return plausible > len(records) / 2 and len(records) > 4 * source.findings.count("fault")
    return False
