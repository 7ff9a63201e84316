"""Read back the splits that a run holds out, as `splits.write_split` writes them. Records keep their origin."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ner_trainer.data.char_spans import BY_WORD
from ner_trainer.data.columns import as_list, tags_in
from ner_trainer.data.files import TextFile
from ner_trainer.data.formats.objects import only_objects
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import (
    BY_MODEL,
    VERSION_KEY,
    BadRow,
    Example,
    Findings,
    Pair,
    ReadOptions,
    Record,
    Sentence,
    as_id,
    printable,
    require_known_record,
)
from ner_trainer.data.source import Source
from ner_trainer.data.tags import TagScheme
from ner_trainer.data.unknown import read_unlabelled
from ner_trainer.errors import InputError

Row = dict[str, Any]
SplitReader = Callable[[Row, Source], Callable[[Row, int], list[Any]]]  # given the first row, makes a row reader

_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"source_row":\s*\d+,\s*"file":')
_FIELDS = {*Sentence._fields, *Pair._fields, *Example._fields}
_KEYS = {*_FIELDS, "entities", "overlaps", "label_map", VERSION_KEY}
_IOB2 = re.compile(r"[BI]-\S.*")


def is_split_file(path: Path, text_column: str = "line") -> bool:
    """Tell whether a run wrote this file as a held-out split. One with a further key, such as predictions, is not."""
    with suppress(InputError):
        if _START.match(TextFile(path, None).magic):
            first = Source(str(path), ReadOptions(encoding="utf-8"), Findings()).first_record
            if isinstance(first, dict) and {"line"} <= first.keys() <= _KEYS:
                return text_column in first or (text_column == "tokens" and {"entities", VERSION_KEY} <= first.keys())
    return False


def read_split_file(source: Source, reader_for: SplitReader) -> Iterator[Record]:
    """Read a held-out split, ignoring the options that described the run's data, such as columns and encoding."""
    source.file = TextFile(source.file.path, "utf-8")
    first = source.first_record
    if source.options.new_types == first.get("label_map"):  # applied twice, it could swap types back
        source.options = replace(source.options, label_map=None)
    if ("spans" in first or first.get("overlaps")) and source.options.on_overlap == "error":
        source.options = replace(source.options, on_overlap="keep")
    read_content = reader_for(first, source)

    def read_row(row: Row, line: int) -> list[Record]:
        """Read one row, and give its records the file, line and row number that they first came from."""
        require_known_record(row)
        source.id, source.document = as_id(row.get("id")), str(row.get("document"))
        source.in_document = row.get("in_document") is not False
        source.by_model = row.get(BY_MODEL) is True
        source.name_document(row.get("document_name"))
        records = read_content(row, line)
        match row:
            case {"file": str(file), "line": int(original_line), "source_row": int(number)}:
                if 0 <= original_line < 2**32 and 0 <= number < 2**32:
                    origin: Row = {"file": printable(file), "line": original_line}
                    return [it._replace(**origin, source_row=at) for at, it in enumerate(records, number)]
        return records  # someone added this row, so its origin is this file

    return source.read_each(only_objects(source.records(), source), read_row)


def sentence_reader(first: Row, source: Source) -> Callable[[Row, int], list[Sentence]]:
    """Return a function that reads one row of a held-out split of sentences."""
    scheme, style = TagScheme(source, ["O", "B-X"], 1), BY_WORD._replace(types_are_final=True)

    def read_sentence(row: Row, line: int) -> list[Sentence]:
        """Read a row's raw text with its entities, or its words with their spans or else their tags."""
        text, start = row.get("text"), row.get("text_start")
        source.text = text if isinstance(text, str) else None
        source.text_start = start if type(start) is int and 0 <= start < 2**32 else None
        unlabelled = read_unlabelled(row, source, line)
        if "entities" in row:
            by_character = style._replace(counts_words=False)
            return read_spans(text, row["entities"], source, line, style=by_character, unlabelled=unlabelled)
        if (words := as_list(row.get("tokens"))) is None:
            raise BadRow("missing words", 'this record has no list under "tokens"')
        if "spans" in row:
            return read_spans(words, row["spans"], source, line, style=style, words=words, unlabelled=unlabelled)
        tags = tags_in(row.get("ner_tags"))
        # A type that came from spans may look like several tags, as "Vitamin B-12" does.
        scheme.known |= {
            tag: tag for tag in set(tags) - scheme.known.keys() if _IOB2.fullmatch(tag) and tag.isprintable()
        }
        return scheme.sentence(words, tags, line, unlabelled)

    return read_sentence
