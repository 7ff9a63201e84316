"""Files and data sets to one stream of sentences or pairs. Faults are collected, so that all are told at once."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ner_trainer.data.findings import UNREADABLE, Findings, Place, printable
from ner_trainer.data.formats.arrow import read_dataset
from ner_trainer.data.formats.unread import ADVICE, shows_entities, unread_format
from ner_trainer.data.kinds import KINDS
from ner_trainer.data.labels.mapping import warn_of_unused
from ner_trainer.data.records import ReadOptions, Record
from ner_trainer.data.source import Source
from ner_trainer.data.statistics import Ending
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
        refusal, tally, ending = "", findings.tally(), Ending()
        try:
            for record in _read(source, dataset):
                first = first or record
                if not sound:
                    _refuse_mixture(first, record)
                sound += 1
                ending.note(record)
                yield record
        except InputError as error:
            refusal = str(error)
        failed = findings.count("fault") - earlier_faults + bool(refusal) > sound
        ending.warn_if_unlabelled(source)
        if failed and options.noun == "sentence":
            if dataset is None and (unread := unread_format(source)):
                findings.roll_back(tally)  # its rows are not at fault
                refusal = f"{source.name} looks like {unread}, which ner_trainer does not read. {ADVICE}"
            elif _looks_like_pairs(source, dataset):
                refusal = f"{source.name} looks like pairs of texts, for which pass --task pairs. {refusal}".strip()
        if refusal:
            findings.add("fault", UNREADABLE, source.place(None), refusal)
        document = source.next_document
    warn_of_unused(options, findings, Place(printable(name)))
    only_faults = findings.count("fault") > faults_before
    if first is None and not (only_faults and findings.stop_reading(options.on_bad_rows)):
        cause = f"has no {options.noun} without a fault" if only_faults else f"holds no {options.noun}s. Check the path"
        findings.add("fault", UNREADABLE, Place(printable(name)), f"{printable(name)} {cause}.")


def _read(source: Source, dataset: "Dataset | None") -> Iterator[Record]:
    kind = KINDS[source.options.noun]
    return kind.read_file(source) if dataset is None else read_dataset(dataset, source, kind.read_values)


def _refuse_mixture(first: Record, record: Record) -> None:
    """A score is the one field that may be absent."""
    if (None in first) != (None in record):
        scored, unscored = (record, first) if None in first else (first, record)
        raise InputError(
            f"{scored.file} has scores and {unscored.file} has none, so they cannot be one corpus. "
            "Name one of them, or pass --label_column_name none to leave the scores out."
        )


def _looks_like_pairs(source: Source, dataset: "Dataset | None") -> bool:
    options = ReadOptions(task="pairs", format=source.options.format, encoding=source.options.encoding)
    return not shows_entities(source) and reads_as(str(source.file.path), options, dataset)


def reads_as(path: str, options: ReadOptions, dataset: "Dataset | None" = None) -> bool:
    """Whether its first records are nearly all sound and plausible, for a file that may be anything."""
    source = Source(path, options, Findings())
    with suppress(InputError):
        records = list(islice(_read(source, dataset), 100))
        plausible = sum(map(KINDS[options.noun].is_plausible, records))
        return plausible > len(records) / 2 and len(records) > 4 * source.findings.count("fault")
    return False
