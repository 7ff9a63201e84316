"""A sentence from a record with named fields, as tables, JSON and data sets have them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ner_trainer.data.sentence import ReadOptions, Sentence, make_sentence
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset

WORD_COLUMNS = ("tokens", "words", "text", "sentence")
TAG_COLUMNS = ("ner_tags", "labels", "tags", "label", "ner")


def find_columns(names: Iterable[str], options: ReadOptions, place: str) -> tuple[str, str]:
    by_key = {name.strip().lower(): name for name in names}

    def find(chosen: str | None, usual: tuple[str, ...], option: str) -> str:
        wanted = (chosen.lower(),) if chosen else usual
        for key in wanted:
            if key in by_key:
                return by_key[key]
        raise InputError(
            f"{place}: no column is named {' or '.join(wanted)}; there are {', '.join(by_key.values())}. "
            f"Name the right one with --{option}."
        )

    return (
        find(options.text_column_name, WORD_COLUMNS, "text_column_name"),
        find(options.label_column_name, TAG_COLUMNS, "label_column_name"),
    )


def from_record(record: Mapping[str, Any], columns: tuple[str, str], place: str, line: int) -> Sentence:
    words, tags = (_strings(record.get(column), column, place) for column in columns)
    document = record.get("document")
    return make_sentence(words, tags, place, line, document if isinstance(document, int) else 0)


def from_dataset(dataset: "Dataset", name: str, options: ReadOptions) -> Iterator[Sentence]:
    columns = find_columns(dataset.column_names, options, name)
    names = getattr(getattr(dataset.features[columns[1]], "feature", None), "names", None)
    for row, record in enumerate(dataset.with_format(None), start=1):
        if names:
            record[columns[1]] = [names[tag] if tag >= 0 else str(tag) for tag in record[columns[1]]]
        yield from_record(record, columns, f"{name}, row {row}", row)


def _strings(value: Any, column: str, place: str) -> list[str]:
    items = value.split() if isinstance(value, str) else value
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        return items
    if isinstance(items, list) and all(isinstance(item, int) for item in items):
        raise InputError(f'{place}: "{column}" holds integers with no names. Write the tags out, as in B-PER.')
    raise InputError(f'{place}: "{column}" must be a list of strings, or one string with spaces. Fix the row.')
