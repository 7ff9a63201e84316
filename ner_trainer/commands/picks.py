"""The texts that `sample` and `suggest` pick, in the forms that `review`, doccano and Label Studio take."""

from typing import NamedTuple

from ner_trainer.data.files import as_json
from ner_trainer.data.formats.objects import SUGGESTED, doccano_labels
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY
from ner_trainer.data.unlabelled import Text
from ner_trainer.tasks.ner.tagger import Entity
from ner_trainer.tasks.streams import Output, add_input_fields

FROM_NAME, TO_NAME = "label", "text"  # as in Label Studio's template for named entities
DIGITS = 6  # of an uncertainty in the output
# The tools use these names themselves. An input field that had one would fail the import, or spoil the export.
_RESERVED_NAMES = (
    *("data", "filename", "upload_name", "example_uuid", "cls", "Comments", "relations"),  # doccano
    *("annotation_id", "annotator"),  # Label Studio
)


class Pick(NamedTuple):
    """A text to be labelled, with the entities that a model or a list of terms found in it."""

    source: Text
    entities: list[Entity]
    uncertainty: float | None  # None where no model has read it


class LabelStudioTags(NamedTuple):
    """The `name`s of a Label Studio project's <Labels> and <Text>."""

    from_name: str
    to_name: str


def format_picks(picks: list[Pick], label_studio: LabelStudioTags | None) -> list[Output]:
    """Format picks as JSON lines, or as Label Studio's tasks."""
    reserved = [*_RESERVED_NAMES, *(label_studio or ())[:1]]
    lines = [_as_json_line(pick, reserved) for pick in picks]
    return [_as_label_studio_task(line, label_studio) for line in lines] if label_studio else _fill_gaps(lines)


def _as_json_line(pick: Pick, reserved: list[str]) -> Output:
    """Format a pick as `predict` does, with its uncertainty, and its entities again for doccano.

    doccano edits `label` and drops `entities`, so only the copy under `suggested` shows later what was changed.
    """
    text, entities = pick.source.text, pick.entities
    uncertainty = pick.uncertainty and round(pick.uncertainty, DIGITS)
    line: Output = {"text": text, "entities": entities, "uncertainty": uncertainty}
    line |= {name: doccano_labels(text, entities) for name in ("label", SUGGESTED)} | {VERSION_KEY: RECORD_VERSION}
    with_fields = add_input_fields(dict.fromkeys(reserved) | line, pick.source.fields)
    return line | {name: value for name, value in with_fields.items() if name not in reserved}


def _fill_gaps(lines: list[Output]) -> list[Output]:
    """Give all lines the same keys. doccano makes NaN of a missing key or a null among numbers, and imports nothing."""
    gaps: dict[str, str | None] = {name: None for line in lines for name in line}
    gaps |= {name: "" for line in lines for name, value in line.items() if type(as_json(value)) in (int, float)}
    return [
        {name: gap if as_json(line.get(name)) is None else line[name] for name, gap in gaps.items()} for line in lines
    ]


def _as_label_studio_task(line: Output, tags: LabelStudioTags) -> Output:
    """Turn a JSON line into a task for Label Studio, which counts code points and can sort by a prediction's score."""
    regions = [
        {
            "id": f"entity{number}",
            **tags._asdict(),
            "type": "labels",
            "value": {"start": found["start"], "end": found["end"], "text": found["text"], "labels": [found["label"]]},
            "score": found["probability"],
        }
        for number, found in enumerate(line["entities"], 1)
    ]
    score = {} if line["uncertainty"] is None else {"score": round(1 - line["uncertainty"], DIGITS)}
    data = {name: value for name, value in line.items() if name not in ("entities", "label", SUGGESTED, VERSION_KEY)}
    return {"data": data, "predictions": [{"model_version": "ner_trainer", **score, "result": regions}]}
