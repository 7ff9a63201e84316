"""What `sample` and `suggest` share: their arguments, and the forms of their picks that annotation tools take."""

import json
import sys
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, NamedTuple

from ner_trainer.config import TrainConfig
from ner_trainer.data.files import as_json
from ner_trainer.data.formats.objects import SUGGESTED, doccano_labels
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY, ReadOptions
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line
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


def require_count(count: object) -> int:
    """Return the number of texts to pick, or refuse it."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count cannot be {count!r}. It takes a whole number from 1.")
    return int(count)


def label_studio_tags(label_studio: bool, from_name: str, to_name: str) -> LabelStudioTags | None:
    """Return the tags that Label Studio's tasks are for, or None if JSON Lines are wanted."""
    if not label_studio and (from_name, to_name) != (FROM_NAME, TO_NAME):
        raise InputError("--from_name and --to_name name tags of Label Studio. Add --label_studio, or drop them.")
    return LabelStudioTags(from_name, to_name) if label_studio else None


def open_pool(data: Any, config: TrainConfig) -> AbstractContextManager[Texts]:
    """Open the texts to pick from, or standard input if `data` is None."""
    if data is None and sys.stdin.isatty():
        raise InputError("There is no text to read. Pass a file, or pipe text in.")
    return open_texts(data, ReadOptions.of(config))


def as_printed(outputs: list[Output]) -> list[Output]:
    """Return outputs as the command's reader would get them, so that a date is a string here too."""
    return [json.loads(json_line(output)) for output in outputs]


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
