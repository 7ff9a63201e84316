"""Readers for annotation tools: Label Studio, Prodigy, Dataturks, SageMaker, Azure AI Language and brat."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse, groupby, islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from ner_trainer.data.char_spans import (
    MAX_SAMPLED_SPANS,
    CharSpan,
    SpanStyle,
    are_tags,
    as_object,
    span_fields,
    spans_for_inference,
)
from ner_trainer.data.columns import (
    TEXT_NAMES,
    holds_entities,
    holds_spans,
    is_named_as_predictions,
    several_labels_error,
    spans_in,
    text_of,
)
from ner_trainer.data.files import JsonValue
from ner_trainer.data.formats.objects import objects_in, only_objects, read_objects, refuse_unlabelled_pick
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import VERSION_KEY, BadRow, Sentence, as_id, printable, quoted
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.sheets import csv_table
from ner_trainer.data.source import TO_THE_END, Source
from ner_trainer.errors import InputError

_LABEL_STUDIO_CSV = re.compile(r'[^\n]*\bannotation_id"?([,\t])"?annotator\b.*?""labels""', re.DOTALL)
_LINK = re.compile(r"(?:[\w-]+://|/data/)\S+")
_BRAT_ENTITY = re.compile(r"T\S*\s+(\S.*?) (\d{1,12} \d{1,12}(?:;\d{1,12} \d{1,12})*)(?:\s(.*))?")
_BRAT_OTHER_LINE = re.compile(r"[REAMN]\d|[#*]|\s*$")  # relations, events, attributes, norms and notes


Task = tuple[int, dict[str, Any]]  # with its line


def is_label_studio(source: Source) -> bool:
    """Tell whether a file is a Label Studio export, or tasks that `suggest` wrote for it."""
    match source.first_record:
        case {"data": dict(), "annotations": _} | {"data": dict(), "completions": _} | {"annotation_id": _}:
            return True
        case {"data": {"uncertainty": _}, "predictions": _}:  # as `suggest` writes
            return True
    return bool(_LABEL_STUDIO_CSV.match(source.file.start))


def read_label_studio(source: Source) -> Iterator[Sentence]:
    """Read the annotations of Label Studio's JSON, JSON-MIN or CSV export.

    The tasks that `suggest` writes have no annotations, and there the predictions are read.
    """

    def sampled_spans(records: list[dict[str, Any]], line: int) -> list[CharSpan]:
        """Return the spans of all of a task's annotations, to infer whether their types are tags."""
        return [span for spans in _annotations(records, trial, line) for span in spans_for_inference(spans, source)]

    def read_task(records: list[dict[str, Any]], line: int) -> list[Sentence]:
        """Convert a task to sentences, or raise BadRow if its annotations disagree."""
        text = _task_text(records[0], source.options.text_column_name)
        if _is_suggested_task(records[0]):
            refuse_unlabelled_pick(records[0]["data"], source)
        if not (annotations := _annotations(records, source, line)):
            source.add_repair(line, "tasks that nobody has labelled left out", text_of(text))
            return []
        quotes = (text_of(span_fields(span)[3]) for spans in annotations for span in spans)
        if _LINK.fullmatch(text_of(text)) and not all(quote and quote in text for quote in quotes):
            raise InputError(
                f"{source.place(line)}: {quoted(text)} is the URL of a text, and the offsets count that text. "
                "Put each text itself in place of its URL."
            )
        source.id = as_id(records[0].get("id"))
        # `predict` may have been run on an export, and has then added its own entities.
        source.by_model = _is_suggested_task(records[0]) or (asked == "entities" and VERSION_KEY in records[0])
        readings = [read_spans(text, spans, source, line, style=style) for spans in annotations]
        if len({str([(sentence.tokens, sentence.entities) for sentence in reading]) for reading in readings}) > 1:
            cause = f"{len(readings)} annotations disagree on {quoted(text)}"
            fix = "Delete the wrong ones, or mark one as the ground truth and export as JSON"
            raise BadRow("tasks labelled in several ways", cause, fix)
        return readings[0]

    asked, trial = source.options.label_column_name, source.silent_copy()
    if asked and asked not in trial.read_each(_tasks(trial), _control_names):
        raise InputError(f"{source.name} has no annotations under {quoted(asked)}. Fix {source.options.column_flag}.")
    first = as_object(source.first_record)
    if source.options.role == "predicted" and first.get("predictions") and not _is_suggested_task(first):
        detail = "its annotations are scored, and not the predictions beside them. For those, pass the imported tasks"
        source.findings.add("warning", "exports of Label Studio read as predictions", source.place(None), detail)
    first_spans = islice(trial.read_each(_tasks(trial), sampled_spans), MAX_SAMPLED_SPANS)
    style = SpanStyle(types_are_tags=are_tags(first_spans))
    return source.read_each(_tasks(source), read_task)


def _tasks(source: Source) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Yield each Label Studio task's line and records. JSON-MIN and CSV have a record for each annotation."""

    def task_of(row: tuple[int, dict[str, Any]]) -> object:
        """Return what the records of one task have in common. In joined exports, an id alone is not enough."""
        shared = [row[1].get(name) for name in ("id", source.options.text_column_name or "", *TEXT_NAMES)]
        return shared if "annotation_id" in row[1] and shared[0] is not None else object()

    for _, group in groupby(only_objects(_label_studio_records(source), source), task_of):
        lines, task = zip(*group, strict=True)
        yield lines[0], list(task)


def _label_studio_records(source: Source) -> Iterator[JsonValue]:
    """Yield the records of Label Studio's JSON, or the rows of its CSV as those of JSON-MIN."""
    if source.first_record is not None or not (found := _LABEL_STUDIO_CSV.match(source.file.start)):
        yield from source.records()
        return
    rows = (row for row in csv_table(source.file, found[1]).rows() if row[1])
    _, header = next(rows)
    for line, cells in rows:
        # A cell that does not parse becomes a faulty span, and so does not pass for one without entities.
        parsed = ((spans_in(cell) or [{"cell": cell}]) if holds_spans(cell) else cell for cell in cells)
        record = dict(zip(header, parsed, strict=False))
        yield line, record | {"id": int(name) if (name := text_of(record.get("id"))).isdecimal() else name}


def _is_suggested_task(task: Any) -> bool:
    """Tell whether a Label Studio task is just as `suggest` wrote it. An exported one has further keys."""
    match task:
        case {"data": {"uncertainty": _}, "predictions": _, **others}:
            return not others
    return False


def _task_annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a Label Studio task's annotations, or its predictions if `suggest` wrote it."""
    if _is_suggested_task(task):
        return objects_in(task, "predictions")
    return objects_in(task, "annotations") or objects_in(task, "completions")


def _control_names(records: list[dict[str, Any]], line: int) -> list[Any]:
    """List the names of the Label Studio controls under which a task may have labels."""
    if not isinstance(records[0].get("data"), dict):
        return [name for record in records for name in record]
    return [result.get("from_name") for it in _task_annotations(records[0]) for result in objects_in(it, "result")]


def _task_text(task: dict[str, Any], asked: str | None) -> Any:
    """Return the text in a Label Studio task's data: under the key asked for, a usual key, or the only one."""
    data = task["data"] if isinstance(task.get("data"), dict) else task
    texts = [name for name, value in data.items() if isinstance(value, str)]
    usual = [name for name in (*TEXT_NAMES, "ner") if name in texts]
    if not asked and not usual and len(texts) != 1:
        cause = f"the text may be any of {quoted(', '.join(texts))}"
        raise BadRow("missing words", cause, "Name it with --text_column_name")
    return data.get(asked or (usual or texts)[0])


def _annotations(records: list[dict[str, Any]], source: Source, line: int) -> list[list[Any]]:
    """Return the spans of each annotation of a Label Studio task: of the ground truth alone, if there is one."""
    if not isinstance(records[0].get("data"), dict):
        return [spans for it in _without_copies(records, source) for spans in _spans_of_min_task(it, source, line)]
    kept = [annotation for annotation in _task_annotations(records[0]) if not annotation.get("was_cancelled")]
    kept = [annotation for annotation in kept if annotation.get("ground_truth")] or _without_copies(kept, source)
    return [_spans_of_results(objects_in(annotation, "result"), source) for annotation in kept]


def _without_copies(annotations: list[dict[str, Any]], source: Source) -> list[dict[str, Any]]:
    """Drop the annotations that Label Studio copied from predictions, or raise BadRow if a task has no others.

    Such a copy has no `lead_time` until someone updates it. JSON-MIN and CSV name no parent, but show our picks' key.
    """

    def is_copy(annotation: dict[str, Any]) -> bool:
        is_of_a_pick = "uncertainty" in annotation and annotation.get("annotation_id")
        return annotation.get("lead_time", 0) in (None, "") and bool(
            annotation.get("parent_prediction") or is_of_a_pick
        )

    if source.options.role == "predicted" or source.options.as_released:
        return annotations
    if not (kept := list(filterfalse(is_copy, annotations))) and annotations:
        cause = 'nobody has submitted this annotation, as after "Create Annotations From Predictions"'
        raise BadRow("predictions copied to annotations", cause, "Delete it in Label Studio, and label its task")
    return kept


def _spans_of_results(results: list[dict[str, Any]], source: Source) -> list[Any]:
    """Return the spans of one Label Studio annotation. Raise BadRow if a control other than Labels marks some."""
    results = [result for result in results if source.options.label_column_name in (None, result.get("from_name"))]
    spans = [result.get("value") for result in results if result.get("type", "labels") == "labels"]
    labelled = {span_fields(span)[:2] for span in spans}  # a choice or a note may describe such a span further
    for result in results:
        if None not in (offsets := span_fields(result.get("value"))[:2]) and offsets not in labelled:
            cause = f"a {quoted(text_of(result.get('type')))} control marks spans, and only those of Labels are read"
            fix = f"Mark them with Labels, name the one control to read with {source.options.column_flag}"
            raise BadRow("spans of other controls", cause, fix)
    return spans


def _spans_of_min_task(task: dict[str, Any], source: Source, line: int) -> list[list[Any]]:
    """Return the spans of the one annotation in a task of Label Studio's JSON-MIN, or none if it is unlabelled.

    JSON-MIN has a key for each control, and leaves it out where an annotator found no entity.
    """
    by_key = {key: value for key, value in task.items() if isinstance(value, list) and holds_spans(value)}
    is_tagged = source.options.role == "predicted" and "entities" in task  # as `predict` writes
    if control := source.options.label_column_name or (is_tagged and "entities"):
        by_key = {key: value for key, value in by_key.items() if key == control}
    elif foreign := [key for key, value in by_key.items() if holds_entities(value) and "labels" not in value[0]]:
        names = sorted({*by_key, "Label Studio's own"} if by_key.keys() == set(foreign) else by_key)
        raise several_labels_error(list(map(quoted, names)), source, line, "hold labels")
    spans = [span for key in sorted(by_key) if control or not is_named_as_predictions(key) for span in by_key[key]]
    return [spans] if spans or task.get("annotation_id") else []


def is_prodigy(source: Source) -> bool:
    """Tell whether a file is Prodigy's export: its first record has a text and an answer."""
    first = source.first_record
    return isinstance(first, dict) and "text" in first and first.get("answer") in ("accept", "reject", "ignore")


def read_prodigy(source: Source) -> Iterator[Sentence]:
    """Read the accepted tasks in the output of Prodigy's `db-out`, which has a task on each line."""

    def accepted_tasks() -> Iterator[JsonValue]:
        """Yield the accepted tasks with their spans and ids, and record the others as left out."""
        tasks = only_objects(source.records(), source)
        for line, task in tasks if source.options.as_released else with_answers_merged(tasks, source):
            if task.get("answer", "accept") == "accept":
                meta = task["meta"] if isinstance(task.get("meta"), dict) else {}
                record_id = task.get("id", meta.get("id", task.get("_input_hash")))
                spans = given = task.get("spans") or []
                if isinstance(given, list):
                    spans = [span for span in given if as_object(span).get("answer", "accept") == "accept"]
                if spans != given:
                    source.add_repair(line, "texts whose rejected and ignored spans were dropped")
                yield line, task | {"spans": spans, "id": record_id}
            else:
                source.add_repair(line, "rejected and ignored tasks left out")

    return read_objects(accepted_tasks(), {}, source)


def is_dataturks(source: Source) -> bool:
    """Tell whether a file is a Dataturks export: its annotations have "points"."""
    match source.first_record:
        case {"annotation": [{"points": _}, *_] | [] | None} as record:
            has_text = "content" in record or {"text", "entities"} <= record.keys()  # the second as `predict` writes
            return has_text and bool(record["annotation"] or re.search(r'"points"\s*:', source.file.start))
    return False


def read_dataturks(source: Source) -> Iterator[Sentence]:
    """Read a Dataturks export: a text under "content", and points that include their last character."""

    def with_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
        """Rewrite a record's annotations as spans with exclusive ends. Drop it if it is unlabelled."""
        if record.get("annotation") is None and source.options.role != "predicted":
            source.add_repair(line, "tasks that nobody has labelled left out", text_of(record.get("content")))
            return []
        spans = []
        for annotation in objects_in(record, "annotation"):
            points = objects_in(annotation, "points")
            if not points:
                raise BadRow("invalid spans", f'{reprlib.repr(annotation)} has no "points"')
            if annotation.get("label") == []:
                source.add_repair(line, "spans without a type dropped", text_of(points[0].get("text")))
                continue
            for point in points:
                end = last + 1 if isinstance(last := point.get("end"), int) else None
                spans.append(point | {"end": end, "label": annotation.get("label")})
        return [(line, record | {"annotation": spans})]

    return read_objects(source.read_each(only_objects(source.records(), source), with_spans), {}, source)


def is_sagemaker(source: Source) -> bool:
    """Tell whether a file is a SageMaker Ground Truth manifest of text spans."""
    record = source.first_record
    return isinstance(record, dict) and (bool(_spans_by_job(record)) or '"groundtruth/text-span"' in source.file.start)


def read_sagemaker(source: Source) -> Iterator[Sentence]:
    """Read SageMaker Ground Truth's output manifest: a text under "source", and entities under each job's name."""

    def with_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
        """Rewrite a record as a text with a list of spans for each job. Drop it if it is unlabelled."""
        text = record.get("source", record.get("text"))  # the second as `predict` writes it
        if text is None and "source-ref" in record:
            cause = f"the text is not here, but in {quoted(text_of(record['source-ref']))}"
            raise BadRow("missing texts", cause, 'Put it under "source"')
        if not (jobs := _spans_by_job(record)) and "entities" not in record:
            source.add_repair(line, "tasks that nobody has labelled left out", text_of(text))
            return []
        others = {name: record[name] for name in record if name not in ("source", *jobs) and "-metadata" not in name}
        if len(jobs) == 1 and "label" not in record and not source.options.label_column_name:
            jobs = {"label": jobs.popitem()[1]}  # under a usual name, it is found even while it is empty
        return [(line, others | jobs | {"text": text})]

    return read_objects(source.read_each(only_objects(source.records(), source), with_spans), {}, source)


def _spans_by_job(record: dict[str, Any]) -> dict[str, Any]:
    """Return the spans of each labelling job in a record of a SageMaker manifest, by the job's name."""
    jobs = {}
    for name, value in record.items():
        match value:
            case {"annotations": {"entities": spans}}:
                jobs[name] = spans
    return jobs


def is_azure_language(source: Source) -> bool:
    """Tell whether a file is the labels file of Azure AI Language."""
    match source.first_record:
        case {"assets": {"documents": _}}:
            return True
    return False


def azure_language_texts(source: Source) -> list[Path]:
    """List the text files of the labelled documents in Azure AI Language's labels file."""
    documents = objects_in(source.first_record["assets"], "documents") if is_azure_language(source) else []
    return [path for document in documents if "entities" in document and (path := _azure_text_file(document, source))]


def read_azure_language(source: Source) -> Iterator[Sentence]:
    """Read Azure AI Language's labels file for custom NER, with the text files that it names."""

    def read_project(project: dict[str, Any], line: int) -> list[Sentence]:
        """Read the sentences of all of a project's documents."""
        if not isinstance(project.get("assets"), dict):
            raise BadRow("invalid records", 'no "assets", which an Azure labels file has', "Drop --format")
        utf16 = project.get("stringIndexType", "Utf16CodeUnit") == "Utf16CodeUnit"
        documents = objects_in(project["assets"], "documents")
        if {text_of(document.get("dataset")).lower() for document in documents} >= {"train", "test"}:
            detail = "its Train and Test documents are read together. To keep them apart, save a labels file for each"
            source.findings.add("warning", "projects with splits of their own", source.place(None), detail)
        numbered = enumerate(documents, start=1)
        source.unit = "document"  # the file is one JSON value, so its lines would say little
        return list(source.read_each(numbered, partial(_read_azure_document, source=source, utf16=utf16)))

    return source.read_each(only_objects(source.records(), source), read_project)


def _read_azure_document(document: dict[str, Any], number: int, source: Source, utf16: bool) -> list[Sentence]:
    """Read one document of an Azure labels file, with its text file, into sentences."""
    location = Path(text_of(document.get("location")))
    if "entities" not in document:
        source.add_repair(number, "documents that nobody has labelled left out", str(location))
        return []
    if (path := _azure_text_file(document, source)) is None:
        raise BadRow("missing texts", f"there is no text {quoted(str(location))}", "Put it beside the labels file")
    regions = objects_in(document, "entities")
    spans = [label for region in regions for label in objects_in(region, "labels")]
    unlabelled = [] if source.options.as_released else _outside_regions(regions)
    source.start_document(location.as_posix())
    source.id = source.document_name
    return read_spans(
        source.read_text(path), spans, source, number, style=SpanStyle(utf16=utf16), unlabelled=unlabelled
    )


def _outside_regions(regions: list[dict[str, Any]]) -> list[Offsets]:
    """Return the ranges of a document that lie in none of its regions, which are all that Azure trains on.

    A region that states no bounds is the whole document.
    """
    bounds = []
    for region in regions:
        start, length = region.get("regionOffset") or 0, region.get("regionLength")
        length = TO_THE_END if length is None else length
        if not (type(start) is type(length) is int and min(start, length) >= 0):
            cause = f"a region has the offset {reprlib.repr(start)} and the length {reprlib.repr(length)}"
            raise BadRow("invalid ranges", cause, "Make regionOffset and regionLength whole numbers from 0 up")
        bounds.append((start, start + length))
    gaps, covered = [], 0
    for start, end in [*sorted(bounds), (TO_THE_END, TO_THE_END)]:
        gaps += [(covered, start)] * (covered < start)
        covered = max(covered, end)
    return gaps


def _azure_text_file(document: dict[str, Any], source: Source) -> Path | None:
    """Find the text file of a document in an Azure labels file, or return None."""
    location, folder = Path(text_of(document.get("location"))), source.file.path.parent
    # A labels file may name only what lies in its own folder.
    inside = [] if location.is_absolute() or ".." in location.parts else [folder / location]
    return next((path for path in [*inside, folder / location.name] if os.path.isfile(path)), None)  # noqa: PTH113


def is_brat(source: Source) -> bool:
    """Tell whether a file is brat's .ann file, or a .txt file that has one."""
    path = source.file.path
    return path.suffix.lower() == ".ann" or (path.suffix.lower() == ".txt" and _sibling(path, ".ann").is_file())


def brat_files(source: Source) -> list[Path]:
    """Return the paths of a brat document's .ann file and its .txt file."""
    return [_sibling(source.file.path, suffix) for suffix in (".ann", ".txt")]


def read_brat(source: Source) -> Iterator[Sentence]:
    """Read brat's standoff format: a .ann file of spans beside a .txt file of the same name."""
    annotations, text_file = brat_files(source)
    if not annotations.is_file() or not text_file.is_file():
        raise InputError(f"{source.name} is half of a brat pair. Put {annotations.name} beside {text_file.name}.")
    source.name = printable(str(annotations))
    source.start_document(PurePosixPath(source.name_in_corpus or annotations.name).with_suffix("").as_posix())
    source.id = source.document_name
    text = source.read_text(text_file)
    spans: list[CharSpan] = []
    faulty = False
    for number, line in enumerate(re.split(r"\r\n?|\n", source.read_text(annotations)), start=1):
        if match := _BRAT_ENTITY.fullmatch(line):
            spans += _brat_spans(match, number, text, source)
        elif not _BRAT_OTHER_LINE.match(line):
            source.add_fault(number, BadRow("invalid spans", f'{quoted(line)} is not like "T1 LOC 21 25 Oslo"'))
            faulty = True
    try:
        sentences = read_spans(text, spans, source, 1)
        yield from () if faulty else sentences
    except BadRow as error:
        source.add_fault(1, error)


def _brat_spans(match: re.Match[str], line: int, text: str, source: Source) -> list[CharSpan]:
    """Convert an entity's line in a .ann file to one span, or to several if the entity is discontinuous."""
    pieces = sorted((int(start), int(end)) for start, end in map(str.split, match[2].split(";")))
    # brat cuts an entity at each line break. One with words in its gaps cannot be tagged as one.
    if not any(text[end:start].strip() for (_, end), (start, _) in pairwise(pieces)):
        return [CharSpan(pieces[0][0], pieces[-1][1], match[1], match[3] or None, line)]
    source.add_repair(line, "discontinuous entities read as one for each piece", match[3] or "")
    return [CharSpan(start, end, match[1], None, line) for start, end in pieces]


def _sibling(path: Path, suffix: str) -> Path:
    """Return a path with another suffix, in upper case if its own is."""
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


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
