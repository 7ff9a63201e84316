"""MERGED."""

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ner_trainer.data.columns import TEXT_NAMES, holds_spans, text_of
from ner_trainer.data.files import JsonValue
from ner_trainer.data.formats.objects import objects_in, only_objects, read_objects, warn_of_uncorrected
from ner_trainer.data.label_columns import holds_entities, is_named_as_predictions, several_labels
from ner_trainer.data.marks import MAX_SPANS, CharSpan, SpanStyle, are_tags, marks_to_learn_from
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, as_id, quoted
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

# --- was data/formats/tools/label_studio.py
# Label Studio's JSON and JSON-MIN exports, of which only the annotations are read.
#
# The tasks that `suggest` writes have none, and there the predictions are read.


def is_label_studio(source: Source) -> bool:
    match source.first_record:
        case {"data": dict(), "annotations": _} | {"data": dict(), "completions": _} | {"annotation_id": _}:
            return True
        case {"data": {"uncertainty": _}, "predictions": _}:  # as `suggest` writes
            return True
    return False


def read_label_studio(source: Source) -> Iterator[Sentence]:
    def annotations_of(task: dict[str, Any], line: int) -> list[list[Any]]:
        return _annotations(task, asked) if isinstance(task.get("data"), dict) else _minimal(task, source, line)

    def marks_of(task: dict[str, Any], line: int) -> list[CharSpan]:
        return [mark for spans in annotations_of(task, line) for mark in marks_to_learn_from(spans, source)]

    def read_task(task: dict[str, Any], line: int) -> list[Sentence]:
        text = _text(task["data"] if isinstance(task.get("data"), dict) else task, source.options.text_column_name)
        if not (annotations := annotations_of(task, line)):
            source.repair(line, "tasks that nobody has labelled left out", text_of(text))
            return []
        source.id = as_id(task.get("id"))
        readings = [read_spans(text, spans, source, line, style=style) for spans in annotations]
        if len({str([(sentence.tokens, sentence.entities) for sentence in reading]) for reading in readings}) > 1:
            cause = f"{len(readings)} annotations disagree on {quoted(text)}"
            raise BadRow("tasks labelled in several ways", cause, "Mark one as the ground truth")
        return readings[0]

    asked, trial = source.options.label_column_name, source.silent_copy([])
    if asked and not any(asked in _controls(task) for _, task in only_objects(trial.records(), trial)):
        raise InputError(f"{source.name} has no annotations under {quoted(asked)}. Fix {source.options.column_flag}.")
    if _is_as_suggested(first := source.first_record):
        warn_of_uncorrected(source, 1)
    elif source.options.role == "predicted" and isinstance(first, dict) and first.get("predictions"):
        detail = "its annotations are scored, and not the predictions beside them. For those, pass the imported tasks"
        source.findings.add("warning", "exports of Label Studio read as predictions", source.place(None), detail)
    first_marks = islice(trial.each(only_objects(trial.records(), trial), marks_of), MAX_SPANS)
    style = SpanStyle(tagged=are_tags(first_marks))
    return source.each(only_objects(source.records(), source), read_task)


def _is_as_suggested(task: Any) -> bool:
    """An export has further keys."""
    match task:
        case {"data": {"uncertainty": _}, "predictions": _, **others}:
            return not others
    return False


def _done(task: dict[str, Any]) -> list[dict[str, Any]]:
    if _is_as_suggested(task):
        return objects_in(task, "predictions")
    return objects_in(task, "annotations") or objects_in(task, "completions")


def _controls(task: dict[str, Any]) -> list[Any]:
    if not isinstance(task.get("data"), dict):
        return list(task)
    with suppress(BadRow):  # it is reported when the task is read
        return [result.get("from_name") for annotation in _done(task) for result in objects_in(annotation, "result")]
    return []


def _text(data: dict[str, Any], asked: str | None) -> Any:
    texts = [name for name, value in data.items() if isinstance(value, str)]
    usual = [name for name in (*TEXT_NAMES, "ner") if name in texts]
    if not asked and not usual and len(texts) != 1:
        cause = f"the text may be any of {quoted(', '.join(texts))}"
        raise BadRow("missing words", cause, "Name it with --text_column_name")
    return data.get(asked or (usual or texts)[0])


def _annotations(task: dict[str, Any], control: str | None) -> list[list[Any]]:
    kept = [annotation for annotation in _done(task) if not annotation.get("was_cancelled")]
    return [
        [
            result.get("value")
            for result in objects_in(annotation, "result")
            if result.get("type", "labels") == "labels" and control in (None, result.get("from_name"))
        ]
        for annotation in [annotation for annotation in kept if annotation.get("ground_truth")] or kept
    ]


def _minimal(task: dict[str, Any], source: Source, line: int) -> list[list[Any]]:
    """JSON-MIN has a key for each control, and leaves it out where an annotator found no entity."""
    held = {key: value for key, value in task.items() if isinstance(value, list) and holds_spans(value)}
    is_tagged = source.options.role == "predicted" and "entities" in task  # as `predict` writes
    if control := source.options.label_column_name or (is_tagged and "entities"):
        held = {key: value for key, value in held.items() if key == control}
    elif foreign := [key for key, value in held.items() if holds_entities(value) and "labels" not in value[0]]:
        names = sorted({*held, "Label Studio's own"} if held.keys() == set(foreign) else held)
        raise several_labels(list(map(quoted, names)), source, line, "hold labels")
    spans = [span for key in sorted(held) if control or not is_named_as_predictions(key) for span in held[key]]
    return [spans] if spans or task.get("annotation_id") else []


# --- was data/formats/tools/prodigy.py
# Prodigy's `db-out`: a task a line, of which only the accepted ones are gold.


def is_prodigy(source: Source) -> bool:
    first = source.first_record
    return isinstance(first, dict) and "text" in first and first.get("answer") in ("accept", "reject", "ignore")


def read_prodigy(source: Source) -> Iterator[Sentence]:
    def accepted() -> Iterator[JsonValue]:
        for line, task in only_objects(source.records(), source):
            if task.get("answer", "accept") == "accept":
                meta = task["meta"] if isinstance(task.get("meta"), dict) else {}
                its_id = task.get("id", meta.get("id", task.get("_input_hash")))
                yield line, task | {"spans": task.get("spans") or [], "id": its_id}
            else:
                source.repair(line, "rejected and ignored tasks left out")

    return read_objects(accepted(), {}, source)


# --- was data/formats/tools/dataturks.py
# Dataturks: a text under "content", and annotations whose points include their last character.


def is_dataturks(source: Source) -> bool:
    match source.first_record:
        case {"annotation": [{"points": _}, *_] | [] | None} as record:
            has_text = "content" in record or {"text", "entities"} <= record.keys()  # the second as `predict` writes
            return has_text and bool(record["annotation"] or re.search(r'"points"\s*:', source.file.start))
    return False


def read_dataturks(source: Source) -> Iterator[Sentence]:
    def with_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
        if record.get("annotation") is None and source.options.role != "predicted":
            source.repair(line, "tasks that nobody has labelled left out", text_of(record.get("content")))
            return []
        spans = []
        for annotation in objects_in(record, "annotation"):
            points = objects_in(annotation, "points")
            if not points:
                raise BadRow("invalid spans", f'{reprlib.repr(annotation)} has no "points"')
            if annotation.get("label") == []:
                source.repair(line, "spans without a type dropped", text_of(points[0].get("text")))
            else:
                spans += [_span(point, annotation.get("label")) for point in points]
        return [(line, record | {"annotation": spans})]

    return read_objects(source.each(only_objects(source.records(), source), with_spans), {}, source)


def _span(point: dict[str, Any], types: Any) -> dict[str, Any]:
    last = point.get("end")
    return point | {"end": last + 1 if isinstance(last, int) else None, "label": types}


# --- was data/formats/tools/sagemaker.py
# SageMaker Ground Truth's output manifest: a text under "source", and each job's entities under its name.

METADATA = "-metadata"


def is_sagemaker(source: Source) -> bool:
    record = source.first_record
    return isinstance(record, dict) and (bool(_jobs(record)) or '"groundtruth/text-span"' in source.file.start)


def read_sagemaker(source: Source) -> Iterator[Sentence]:
    def with_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
        text = record.get("source", record.get("text"))  # the second as `predict` writes it
        if text is None and "source-ref" in record:
            cause = f"the text is not here, but in {quoted(text_of(record['source-ref']))}"
            raise BadRow("missing texts", cause, 'Put it under "source"')
        if not (jobs := _jobs(record)) and "entities" not in record:
            source.repair(line, "tasks that nobody has labelled left out", text_of(text))
            return []
        others = {name: record[name] for name in record if name not in ("source", *jobs) and METADATA not in name}
        if len(jobs) == 1 and "label" not in record and not source.options.label_column_name:
            jobs = {"label": jobs.popitem()[1]}  # under a usual name, it is found even while it is empty
        return [(line, others | jobs | {"text": text})]

    return read_objects(source.each(only_objects(source.records(), source), with_spans), {}, source)


def _jobs(record: dict[str, Any]) -> dict[str, Any]:
    jobs = {}
    for name, value in record.items():
        match value:
            case {"annotations": {"entities": spans}}:
                jobs[name] = spans
    return jobs


# --- was data/formats/tools/azure.py
# Azure AI Language's labels file for custom NER, beside the text files that it names.


def is_azure_language(source: Source) -> bool:
    match source.first_record:
        case {"assets": {"documents": _}}:
            return True
    return False


def azure_language_texts(source: Source) -> list[Path]:
    documents = objects_in(source.first_record["assets"], "documents") if is_azure_language(source) else []
    return [path for document in documents if "entities" in document and (path := _text_file(document, source))]


def read_azure_language(source: Source) -> Iterator[Sentence]:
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
