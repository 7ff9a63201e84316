"""Files and data sets to one stream of sentences. Faults are collected on the way, so that all are told at once."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ner_trainer.data.findings import UNREADABLE, Findings
from ner_trainer.data.readers import arrow, reader_for
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset


def read_sentences(
    data: "list[Path] | Dataset", name: str, options: ReadOptions, findings: Findings
) -> Iterator[Sentence]:
    """The sound sentences of one corpus. `findings` is complete when they run out, and must then be settled."""
    document, faults_before, any_read = 0, findings.count("fault"), False
    for path in data if isinstance(data, list) else [name]:
        source = Source(str(path), options, findings, document)
        try:
            yield from reader_for(source).read(source) if isinstance(data, list) else arrow.read_dataset(data, source)
        except InputError as error:
            findings.add("fault", UNREADABLE, source.place(None), str(error))
        any_read |= source.next_document > document
        document = source.next_document
    only_faults = findings.count("fault") > faults_before
    if not any_read and not (only_faults and findings.stop_reading(options.on_bad_rows)):
        whole = Source(name, options, findings)
        cause = "has no sentence without a fault" if only_faults else "holds no sentences. Check the path"
        findings.add("fault", UNREADABLE, whole.place(None), f"{whole.name} {cause}.")
