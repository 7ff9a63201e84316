"""Pairs of texts, with or without scores, from any table: separated text, a workbook, JSON, Parquet or a data set."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from ner_trainer.console import counted
from ner_trainer.data.findings import BadRow, quoted
from ner_trainer.data.formats import arrow, objects, reader_for, workbook
from ner_trainer.data.io.json import JsonValue
from ner_trainer.data.io.table import SEPARATORS, Row, Table, open_tables
from ner_trainer.data.pairs.layout import (
    PairLayout,
    find_pair_layout,
    header_row,
    is_label_name,
    no_pair_layout,
    not_scores,
)
from ner_trainer.data.records import Pair
from ner_trainer.data.source import Source
from ner_trainer.data.tabular.cells import as_score, text_of
from ner_trainer.data.tabular.columns import key, usual_width
from ner_trainer.data.tabular.rows import below_header

_TABLES = ("arrow", "workbook", "objects", "separated")
_UNLIKE = re.compile(r"no.*|un.*|dis.*|neg.*|irrelevant|different|false")  # the name of class 0, of two
_STS = PairLayout([], 0, 7, (5, 6), 4)  # the original benchmark, where some rows go on to name their sources


def read_pairs(source: Source) -> Iterator[Pair]:
    reader: object = reader_for(source, _TABLES)
    if reader is arrow:
        return arrow.read_file(source, pairs_in)
    if reader is objects:
        return pairs_in(source.records(), {}, source)
    if reader is workbook:
        sheet, layout = workbook.labelled_sheet(source, find_pair_layout, no_pair_layout)
        return _read_rows(sheet.rows(), layout, source, cut_at=None)
    tables = open_tables(source.file, "\t" if source.options.format == "tsv" else SEPARATORS)
    for table in sorted(tables, key=partial(_merit, source), reverse=True)[:1]:
        if found := find_pair_layout(table.head, source):
            return _read_rows(table.rows(), found, source, table.separator)
        raise no_pair_layout(table.head, source)
    raise no_pair_layout([(1, source.file.start.strip().splitlines()[:1])], source)


def _merit(source: Source, table: Table) -> tuple[bool, float, int]:
    """Texts are full of commas, so the separator is the one that gives a header, and rows of one width."""
    rows = [cells for _, cells in table.head if cells]
    width = usual_width(rows)
    regular = sum(len(cells) >= width if table.separator == "\t" else len(cells) == width for cells in rows if width)
    return bool(header_row(table.head, source)[1]), regular / max(len(rows), 1), ",;|\t".find(table.separator or "")


def pairs_in(records: Iterable[JsonValue], features: dict[str, Any], source: Source) -> Iterator[Pair]:
    """Objects, or arrays as rows without a header. `features` are those that `datasets` saved."""
    records = iter(records)
    first = list(islice(records, objects.HEAD_RECORDS))
    header: list[str] | None
    if first and isinstance(first[0][1], list):
        rows: Iterable[Row] = ((n, row if isinstance(row, list) else [row]) for n, row in chain(first, records))
        header, head = None, [(n, row) for n, row in first if isinstance(row, list)]
    else:
        header, head, rows = objects.as_table(map(_with_inner_labels, chain(first, records)), source)
    if not head:
        return iter(())
    if (layout := find_pair_layout(head, source, header)) is None:
        raise no_pair_layout(head, source, header)
    if header and layout.score is not None:
        _refuse_classes(header[layout.score], objects.class_names(features, header[layout.score]), source)
    return _read_rows(rows, layout, source, cut_at=None if header else ",")


def _with_inner_labels(value: JsonValue) -> JsonValue:
    """A score inside an object becomes a column, named as in annotation.similarity."""
    line, record = value
    if not isinstance(record, dict):
        return value
    inner = [(name, *item) for name, cell in record.items() if isinstance(cell, dict) for item in cell.items()]
    return line, record | {f"{name}.{key}": cell for name, key, cell in inner if is_label_name(key)}


def _refuse_classes(column: str, names: list[str], source: Source) -> None:
    """The numbers of classes are scores only where they rise with likeness. In GLUE's RTE, 0 is entailment."""
    counts_up = all(as_score(name) == number for number, name in enumerate(names))
    if not counts_up and not (len(names) == 2 and _UNLIKE.fullmatch(key(names[0]))):
        raise not_scores(source, column, names)


def _read_rows(rows: Iterable[Row], layout: PairLayout, source: Source, cut_at: str | None) -> Iterator[Pair]:
    """`cut_at` is the separator. Where there is one, a cell too many may be the rest of a text."""

    def read_row(cells: list[Any], line: int) -> list[Pair]:
        if not cells:
            return []
        if len(cells) > layout.width and cut_at and (replace(layout, header_line=0), cut_at) != (_STS, "\t"):
            cause = f"{counted(len(cells), 'cell')} under {layout.width} columns in {_shown(cells)}"
            raise BadRow("rows with too many cells", cause, "Quote each text that holds the separator")
        cells = cells + [None] * (layout.width - len(cells))
        texts = [_text(cells[at], cells) for at in layout.texts]
        score = None if layout.score is None else _score(cells[layout.score], cells)
        return [source.pair(texts, score, line)]

    return source.each(below_header(rows, layout.header, layout.header_line, source), read_row)


def _text(cell: Any, cells: list[Any]) -> str:
    if isinstance(cell, list | dict | bytes):
        raise BadRow("invalid texts", f"{text_of(cell)} is not one text", "Give each pair a row of its own")
    if cell is None or cell != cell or not (text := str(cell).strip()):  # pandas writes a gap as NaN
        raise BadRow("missing texts", f"a text is missing in {_shown(cells)}", "Fill it in")
    return text


def _score(cell: Any, cells: list[Any]) -> float:
    if (score := as_score(cell)) is not None:
        return score
    if not text_of(cell).strip():
        raise BadRow("missing scores", f"{_shown(cells)} has no score", "Give it one")
    raise BadRow("invalid scores", f"the score {quoted(text_of(cell))} is not a number")


def _shown(cells: list[Any]) -> str:
    return quoted(" | ".join(map(text_of, cells)).strip(" |"))
