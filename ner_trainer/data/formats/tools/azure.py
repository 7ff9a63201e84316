"""Azure AI Language's labels file for custom NER, beside the text files that it names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ner_trainer.data.findings import BadRow, quoted
from ner_trainer.data.formats.objects import objects_in, only_objects
from ner_trainer.data.labels.spans import read_spans
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.data.tabular.cells import text_of


def recognises(source: Source) -> bool:
    match source.first_record:
        case {"assets": {"documents": _}}:
            return True
    return False


def files_beside(source: Source) -> list[Path]:
    documents = objects_in(source.first_record["assets"], "documents") if recognises(source) else []
    return [path for document in documents if "entities" in document and (path := _text_file(document, source))]


def read(source: Source) -> Iterator[Sentence]:
    def read_project(project: dict[str, Any], line: int) -> list[Sentence]:
        if not isinstance(project.get("assets"), dict):
            raise BadRow("invalid records", 'no "assets", which an Azure labels file has', "Drop --format")
        utf16 = project.get("stringIndexType", "Utf16CodeUnit") == "Utf16CodeUnit"
        documents = objects_in(project["assets"], "documents")
        if {text_of(document.get("dataset")).lower() for document in documents} >= {"train", "test"}:
            detail = "its Train and Test documents are read together. To keep them apart, save a labels file for each"
            source.findings.add("warning", "projects with splits of their own", source.place(None), detail)
        numbered = enumerate(documents, start=1)
        source.unit = "document"  # the file is one JSON value, so its lines would say little
        return list(source.each(numbered, lambda document, number: _read_document(document, number, source, utf16)))

    return source.each(only_objects(source.records(), source), read_project)


def _read_document(document: dict[str, Any], number: int, source: Source, utf16: bool) -> list[Sentence]:
    location = Path(text_of(document.get("location")))
    if "entities" not in document:
        source.repair(number, "documents that nobody has labelled left out", str(location))
        return []
    if (path := _text_file(document, source)) is None:
        raise BadRow("missing texts", f"there is no text {quoted(str(location))}", "Put it beside the labels file")
    spans = [label for region in objects_in(document, "entities") for label in objects_in(region, "labels")]
    source.start_document(location.as_posix())
    source.id = source.document_name
    return read_spans(source.text_beside(path), spans, source, number, utf16=utf16)


def _text_file(document: dict[str, Any], source: Source) -> Path | None:
    location, folder = Path(text_of(document.get("location"))), source.file.path.parent
    # A labels file may name only what lies in its own folder.
    inside = [] if location.is_absolute() or ".." in location.parts else [folder / location]
    return next((path for path in [*inside, folder / location.name] if os.path.isfile(path)), None)  # noqa: PTH113
