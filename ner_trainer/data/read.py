"""Read files and data sets into one stream of records. Faults are collected, so that all are reported at once."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ner_trainer.console import counted
from ner_trainer.data.corrections import Corrections
from ner_trainer.data.files import JsonValue
from ner_trainer.data.formats import format_in_memory, format_of, has_specific_format, mentions, objects
from ner_trainer.data.formats.tables import ValueReader, read_dataset
from ner_trainer.data.pairs import ExampleReader, PairReader
from ner_trainer.data.records import (
    IF_REVIEWED,
    UNCORRECTED,
    UNREADABLE,
    Findings,
    Place,
    ReadOptions,
    Record,
    Sentence,
    printable,
)
from ner_trainer.data.source import Source
from ner_trainer.data.statistics import ExampleStatistics, PairStatistics, SentenceStatistics, Statistics
from ner_trainer.data.tags import warn_of_unused_mappings
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.data.corpus import InMemory

# Formats of entities that no reader takes, each with a pattern that its start matches.
_UNSUPPORTED_FORMATS = {
    "CoNLL-U with numbered entities, as NameTag and RONEC have": (
        r"^\d+\t.*[\t|]NE=\w+_\d+\b|\A# *global\.columns(?s:.*?)\t1:[A-Z_]+$"
    ),
    "CoNLL-U with no column of entity tags": r"^1(?:\t[^\t\n]*){5}\t[\d_]+(?:\t(?![BI]-|O\b)[^\t\n]*){3}\n2\t",
    "CoNLL-2012, whose entities are in brackets": r"^\S+[ \t]+\d+[ \t]+\d+[ \t].*[ \t]\([A-Z_]+[*)]\s",
    "a table with one span a row": (
        r"(?i)\A(?!.*\b(?:word|token))(?=.*\b(?:start|begin)(?:_?offset|_?char)?\b)"
        r"(?=.*\bend(?:_?offset|_?char)?\b)[\w ,;\t\"]+\n"
    ),
    "a table with a name or a mention a row": r'(?i)\A"?(?:name|term|mention)"?[,;\t]"?(?:type|label)"?$',
    "XML, or text with inline markup": (
        r"\A<\?xml|\A(?![^\n]*,\w)(?:[^\t\n{]*\n){0,5}[^\t\n{]*?<([A-Z]\w*)\b[^<>\n]*>[^<>\n]+</\1>"
    ),
}
_TAG_OR_SPAN = re.compile(r"""\b[BI]-[A-Za-z]|^T\d+\t|['"](?i:start|begin)\w*['"]+:|[\[(]\d+, ?\d+, ?['"]""", re.M)
_MAX_SNIFFED_CHARACTERS = 20_000

# The fields that all records of a corpus have or lack together: what messages call each, and the fix for a mixture.
_OPTIONAL_FIELDS = {
    "sentence2": ("second texts", "choose the same columns in both with --text_column_name"),
    "score": ("scores", "pass --label_column_name none to leave the scores out"),
    "negatives": ("negatives", "name two columns with --text_column_name to leave the negatives out"),
    "spans": ("spans that may overlap", "pass --on_overlap keep"),
}
_USE_OF_MODEL_LABELS = {
    "training": "which may be trained on and are never held out",
    "gold": "so the scores show agreement with that model, and not accuracy",
}


class RecordKind(NamedTuple):
    """All that differs between the kinds of record that tasks train on."""

    read_file: Callable[[Source], Iterator[Record]]
    read_values: ValueReader[Record]  # from the rows of a data set
    split_reader: objects.SplitReader
    statistics: type[Statistics]
    text_columns: tuple[str, ...]
    is_plausible: Callable[..., bool]  # whether a record looks like real data, and not like misread notes
    converts_to: tuple[str, ...] = (".jsonl",)
    has_documents: bool = False


KINDS = {
    "sentence": RecordKind(
        lambda source: format_of(source).read(source),
        mentions.read_any_objects,
        objects.sentence_reader,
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


class CorpusFiles(list[Path]):
    """The files of folders or globs, each with a name of its own. A file that is one document goes by that name."""

    def __init__(self, names: Mapping[Path, str]) -> None:
        super().__init__(names)
        self.names = names


def read_records(
    data: "list[Path] | InMemory",
    name: str,
    options: ReadOptions,
    findings: Findings,
    corrections: Corrections | None = None,
) -> Iterator[Record]:
    """Yield the valid records of one corpus, and add its faults to `findings`.

    Nothing is raised for them: call `Findings.raise_or_log` once the records have run out.
    """
    dataset, paths = (None, list(map(str, data))) if isinstance(data, list) else (data, [name])
    names = data.names if isinstance(data, CorpusFiles) else {}
    faults_before_corpus = findings.count("fault")
    first: Record | None = None
    document, was_mapped, by_model = 0, False, 0
    first_by_model: Place | None = None
    for path in paths:
        source = Source(path, options, findings, document, names.get(Path(path)))
        faults_before, counts_before = findings.count("fault"), findings.counts_by_kind()
        valid, refusal = 0, ""
        try:
            records = _read_source(source, dataset)
            for record in corrections.apply(records) if corrections else records:
                first = first or record
                if not valid:
                    _require_same_fields(first, record)
                valid += 1
                if isinstance(record, Sentence) and record.by_model:
                    by_model, first_by_model = by_model + 1, first_by_model or Place(record.file, record.line)
                if record.source_row is None and first.source_row is not None:  # someone added it to a held-out split
                    record = record._replace(source_row=valid)
                yield record
        except InputError as error:
            refusal = str(error)
        mostly_failed = findings.count("fault") - faults_before + bool(refusal) > valid
        if mostly_failed and options.noun == "sentence" and (dataset is not None or not has_specific_format(source)):
            if dataset is None and (unsupported := _unsupported_format(source)):
                findings.roll_back(counts_before)  # its rows are not at fault
                advice = "Convert it to CoNLL, or to JSON Lines of a text and its spans."
                refusal = f"{source.name} looks like {unsupported}, which ner_trainer does not read. {advice}"
            elif _looks_like_pairs(source, dataset):
                advice = "pass --task pairs or text2text."
                refusal = f"{source.name} looks like pairs of texts, for which {advice} {refusal}".strip()
        if refusal:
            findings.add("fault", UNREADABLE, source.place(None), refusal)
        document = source.next_document
        was_mapped = was_mapped or bool(source.options.label_map)
    if was_mapped:
        warn_of_unused_mappings(options, findings, Place(printable(name)))
    if first_by_model and options.role != "predicted":
        detail = f"a model labelled {counted(by_model, 'sentence')}, {_USE_OF_MODEL_LABELS[options.role]}"
        findings.add("warning", UNCORRECTED, first_by_model, f"{detail}. {IF_REVIEWED}")
    has_faults = findings.count("fault") > faults_before_corpus
    if first is None and not (has_faults and findings.must_refuse(options.on_bad_rows)):
        cause = f"has no {options.noun} without a fault" if has_faults else f"holds no {options.noun}s. Check the path"
        findings.add("fault", UNREADABLE, Place(printable(name)), f"{printable(name)} {cause}.")


def reads_as(path: str, options: ReadOptions, dataset: "InMemory | None" = None) -> bool:
    """Tell whether a file reads as the task's data: its first records are nearly all valid, and most are plausible."""
    source = Source(path, options, Findings())
    with suppress(InputError):
        records = list(islice(_read_source(source, dataset), 100))
        plausible = sum(map(KINDS[options.noun].is_plausible, records))
        return plausible > len(records) / 2 and len(records) > 4 * source.findings.count("fault")
    return False


def _read_source(source: Source, dataset: "InMemory | None") -> Iterator[Record]:
    """Yield the records of one file or data set, with the reader that suits it."""
    kind = KINDS[source.options.noun]
    if dataset is not None:
        source.in_memory = partial(read_dataset, dataset, source, _without_gaps)
        tool = format_in_memory(source) if source.options.noun == "sentence" else None
        return tool.read(source) if tool else read_dataset(dataset, source, kind.read_values)
    if objects.is_split_file(source.file.path, kind.text_columns[0]):
        return objects.read_split_file(source, kind.split_reader)
    return kind.read_file(source)


def _without_gaps(rows: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[JsonValue]:
    """Drop the nulls with which a table fills in the keys that a record lacks."""
    return ((number, {key: cell for key, cell in row.items() if cell is not None}) for number, row in rows)


def _require_same_fields(first: Record, record: Record) -> None:
    """Raise an InputError if only one of two records has an optional field, such as a score."""
    for field, one, other in zip(first._fields, first, record, strict=True):
        if field in _OPTIONAL_FIELDS and (one is None) != (other is None):
            having, lacking = (record, first) if one is None else (first, record)
            what, fix = _OPTIONAL_FIELDS[field]
            raise InputError(
                f"{having.file} has {what} and {lacking.file} has none, so they cannot be one corpus. "
                f"Name one of them, or {fix}."
            )


def _looks_like_pairs(source: Source, dataset: "InMemory | None") -> bool:
    """Tell whether data shows no tags or spans, and reads as pairs of texts."""
    options = ReadOptions(task="pairs", format=source.options.format, encoding=source.options.encoding)
    return not _TAG_OR_SPAN.search(_start_of_text(source)) and reads_as(str(source.file.path), options, dataset)


def _unsupported_format(source: Source) -> str | None:
    """Name the format of a file if it is a known one that no reader takes."""
    with suppress(InputError):
        match source.first_record:
            case {"fields": dict(), "responses": _}:
                return "Argilla's nested JSON"
            case {"start": int(), "end": int()} as row if row.keys().isdisjoint(("word", "token", "words", "tokens")):
                return "a table with one span a row"
        if source.first_record is not None:
            return None
    start = _start_of_text(source)
    return next((name for name, pattern in _UNSUPPORTED_FORMATS.items() if re.search(pattern, start, re.M)), None)


def _start_of_text(source: Source) -> str:
    """Return the start of a file's text, or an empty string if it is not text."""
    try:
        return source.file.start[:_MAX_SNIFFED_CHARACTERS]
    except InputError:  # it is not text
        return ""
