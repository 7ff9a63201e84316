"""The texts that `sample` and `suggest` pick, in the forms that `review`, doccano and Label Studio take."""

from typing import NamedTuple

from ner_trainer.data.formats.objects import doccano_labels
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY
from ner_trainer.data.unlabelled import Text
from ner_trainer.tasks.ner.tagger import Entity
from ner_trainer.tasks.streams import Output, add_input_fields

FROM_NAME, TO_NAME = "label", "text"  # as in Label Studio's template for named entities
DIGITS = 6  # of an uncertainty in the output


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
    lines = list(map(_as_json_line, picks))
    return [_as_label_studio_task(line, label_studio) for line in lines] if label_studio else lines


def _as_json_line(pick: Pick) -> Output:
    """Format a pick as `predict` does, with its uncertainty, and its entities again under `label` for doccano."""
    text, entities = pick.source.text, pick.entities
    line = {"text": text, "entities": entities, "uncertainty": pick.uncertainty and round(pick.uncertainty, DIGITS)}
    return add_input_fields(
        {**line, "label": doccano_labels(text, entities), VERSION_KEY: RECORD_VERSION}, pick.source.fields
    )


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
    data = {name: value for name, value in line.items() if name not in ("entities", "label", VERSION_KEY)}
    return {"data": data, "predictions": [{"model_version": "ner_trainer", **score, "result": regions}]}
