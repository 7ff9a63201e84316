"""What MLflow imports to load an exported model. Every export names this module, so it must keep its name."""

import json
from typing import Any

from pandas import DataFrame

from ner_trainer.errors import InputError
from ner_trainer.serving.answering import ANSWER, TEXT, TEXT_PAIR, load_for_serving


class PyfuncModel:
    def __init__(self, model: str) -> None:
        self._answerer = load_for_serving(model)

    def predict(self, frame: DataFrame, params: dict[str, Any] | None = None) -> DataFrame:
        """Answer each row with a JSON string. A null text counts as empty, so that one does not fail a Spark job."""
        texts = [text or "" for text in _read_column(frame, TEXT)]
        answers = self._answerer(texts, _read_column(frame, TEXT_PAIR) if TEXT_PAIR in frame else None)
        # In ASCII, since Arrow cannot hold half an emoji.
        return DataFrame({ANSWER: list(map(json.dumps, answers))}, index=frame.index, dtype=object)


def _read_column(frame: DataFrame, column: str) -> list[str | None]:
    """Return a column's strings, with None for a missing value. Refuse any other type."""
    values = [None if missing else value for value, missing in zip(frame[column], frame[column].isna(), strict=True)]
    if wrong := [type(value).__name__ for value in values if not isinstance(value, str | None)]:
        raise InputError(
            f'The column "{column}" must hold strings, not {wrong[0]}. Pass a DataFrame with a text a row.'
        )
    return values


def _load_pyfunc(path: str) -> PyfuncModel:
    """Load the model in a folder. MLflow calls this function by its name."""
    return PyfuncModel(path)
