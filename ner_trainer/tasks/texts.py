"""Texts as a caller hands them to a trained model."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from ner_trainer.data.tabular.columns import TEXT_NAMES, named
from ner_trainer.errors import InputError

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def strings_in(given: Any, taker: str) -> list[str]:
    """The items of any iterable, or a DataFrame's one column of texts."""
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and isinstance(given, pandas.DataFrame):
        names = list(given.columns)
        if len(columns := [0] if len(names) == 1 else named(names, TEXT_NAMES)) == 1:
            given = given.iloc[:, columns[0]]
    if isinstance(given, Mapping) or hasattr(given, "columns"):  # it would give the names of its columns
        kind = type(given).__name__
        raise InputError(f'{taker} takes strings, not a whole {kind}. Pass one column, as in data["text"].')
    texts = list(given) if isinstance(given, Iterable) else [given]
    if wrong := [type(item).__name__ for item in texts if not isinstance(item, str)]:
        raise InputError(f"{taker} takes a string or a list of strings, not {wrong[0]}.")
    return texts


def as_in_training(text: str) -> str:
    """Reading joins accents to their letters. Half an emoji, left where a text was cut, would stop a tokenizer."""
    return text if text.isascii() else unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text))
