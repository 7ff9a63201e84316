"""Files and data sets to one stream of sentences or pairs. Faults are collected, so that all are told at once."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ner_trainer.data.findings import UNREADABLE, Findings, Place, printable
from ner_trainer.data.formats import arrow, objects, reader_for
from ner_trainer.data.pairs import reader as pairs
from ner_trainer.data.records import Pair, ReadOptions, Record
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset


def read_records(data: "list[Path] | Dataset", name: str, options: ReadOptions, findings: Findings) -> Iterator[Record]:
    """The sound sentences or pairs of one corpus. `findings` is complete when they run out, and is then to settle."""
    document, faults_before = 0, findings.count("fault")
    first: Record | None = None
    dataset, paths = (None, list(map(str, data))) if isinstance(data, list) else (data, [name])
    for path in paths:
        source, sound, earlier_faults = Source(path, options, findings, document), 0, findings.count("fault")
        refusal = ""
        try:
            for record in _read(source, dataset):
                first = first or record
                if not sound:
                    _refuse_mixture(first, record)
                sound += 1
                yield record
        except InputError as error:
            refusal = str(error)
        failed = findings.count("fault") - earlier_faults + bool(refusal) > sound
        if failed and options.task == "ner" and _holds_pairs(path, dataset, options):
            refusal = f"{source.name} looks like pairs of texts, for which pass --task pairs. {refusal}".strip()
        if refusal:
            findings.add("fault", UNREADABLE, source.place(None), refusal)
        document = source.next_document
    only_faults = findings.count("fault") > faults_before
    if first is None and not (only_faults and findings.stop_reading(options.on_bad_rows)):
        cause = f"has no {options.noun} without a fault" if only_faults else f"holds no {options.noun}s. Check the path"
        findings.add("fault", UNREADABLE, Place(printable(name)), f"{printable(name)} {cause}.")


def _read(source: Source, dataset: "Dataset | None") -> Iterator[Record]:
    if source.options.task == "pairs":
        return pairs.read_pairs(source) if dataset is None else arrow.read_dataset(dataset, source, pairs.pairs_in)
    if dataset is None:
        return reader_for(source).read(source)
    return arrow.read_dataset(dataset, source, objects.read_objects)


def _refuse_mixture(first: Record, record: Record) -> None:
    if isinstance(first, Pair) and isinstance(record, Pair) and (first.score is None) != (record.score is None):
        scored, unscored = (record, first) if first.score is None else (first, record)
        raise InputError(
            f"{scored.file} has scores and {unscored.file} has none, so they cannot be one corpus. "
            "Name one of them, or pass --label_column_name none to leave the scores out."
        )


def _holds_pairs(path: str, dataset: "Dataset | None", options: ReadOptions) -> bool:
    source = Source(path, ReadOptions(task="pairs", format=options.format), Findings())
    with suppress(InputError):
        return len(list(islice(_read(source, dataset), 100))) > 4 * source.findings.count("fault")
    return False
