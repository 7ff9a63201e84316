"""`predict`: a saved model of any task on unlabelled texts."""

import json
import os
from collections.abc import Iterator
from typing import Any

from ner_trainer.config import GENERATION_OPTIONS, RUNNING_OPTIONS, PathLike, config_from_keywords
from ner_trainer.console import showing_messages
from ner_trainer.data.unlabelled import Unlabelled, require_file
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line
from ner_trainer.tasks import Output, Request, package_of, task_of
from ner_trainer.tasks.ner.calibration import check_filter
from ner_trainer.tasks.ner.tagger import Tagger, model_argument

PREDICT_OPTIONS = (
    *("format", "text_column_name", "encoding", "on_bad_rows", "terms"),
    *GENERATION_OPTIONS,
    *RUNNING_OPTIONS,
)


def predict(
    model: PathLike | Tagger,
    data: Unlabelled | None = None,
    *,
    text: str | None = None,
    threshold: float = 0,
    min_precision: float | None = None,
    min_recall: float | None = None,
    **options: Any,
) -> list[Output]:
    """Run a model on texts, and return the objects that the command prints, one for each text and in their order.

    `data` is a path, a `Dataset`, a DataFrame or a list of texts. A string is a path: one text goes in `text`.
    `terms` names one or more lists of names or patterns, whose matches are added to a tagger's entities.
    """
    if data is None and text is None:
        raise InputError("predict() has no text to read. Pass a path, a table or a list of texts, or text=.")
    if not isinstance(text, str | None):
        raise InputError(f"text= takes one string, not {type(text).__name__}. Pass several texts as data=.")
    config = config_from_keywords("predict", options, PREDICT_OPTIONS)
    with showing_messages():
        request = Request(model_argument(model, config), data, text, config, threshold, min_precision, min_recall)
        batches = stream_predictions(request)
        # Through JSON, so that a date is a string here as it is in the command's output.
        return [json.loads(json_line(output)) for batch in batches for output in batch]


def stream_predictions(request: Request) -> Iterator[list[Output]]:
    """Return the outputs for a request, a batch at a time. Bad options are refused before the model is read."""
    check_filter(**request.limits)
    if request.data is not None and request.text is not None:
        raise InputError("Both a file and --text are given. Pass one of them.")
    if isinstance(request.data, str | os.PathLike):
        require_file(request.data, "Check the path, or pass a text with --text")
    return package_of(task_of(request.model, request.config)).predict(request)
