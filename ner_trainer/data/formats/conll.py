"""CoNLL: a word a line, in columns divided by tabs or spaces, with a blank line between sentences."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile, islice

from ner_trainer.data.io.table import HEAD_ROWS, Row
from ner_trainer.data.labels.scheme import is_evident
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.data.tabular.cells import text_of
from ner_trainer.data.tabular.layout import find_layout, no_layout
from ner_trainer.data.tabular.rows import RowReader


def recognises(source: Source) -> bool:
    return True


def read(source: Source) -> Iterator[Sentence]:
    tabbed = [line.rstrip().split("\t") for line in islice(source.file.lines(), HEAD_ROWS) if "\t" in line.strip()]
    # Runs of tabs either align the columns, or enclose empty ones.
    aligned = len({sum(map(bool, cells)) for cells in tabbed}) < len(set(map(len, tabbed)))
    head = list(islice(dropwhile(lambda row: not row[1], _rows(source.file.lines(), aligned)), HEAD_ROWS))
    layout = find_layout(head, source)
    if layout is None:
        raise no_layout(head, source)
    sample = [text_of(cells[layout.tags]) for _, cells in head if len(cells) == layout.width]
    if layout.row_holds != "word":
        layout = replace(layout, row_holds="word", sample=sample)
    return RowReader(layout, source, "\t" if tabbed else " ").read(_rows(source.file.lines(), aligned))


def _rows(lines: Iterable[str], aligned: bool) -> Iterator[Row]:
    for number, raw in enumerate(lines, start=1):
        line = raw.rstrip()
        if "\t" in line:
            cells = line.split("\t")
            yield number, [cell for cell in cells if cell] if aligned else cells
        elif (line.startswith("```") and line[3:].isalnum()) or line == "```":  # the fence around pasted text
            yield number, []
        elif line.startswith(" ") and is_evident(line.lstrip()) and " " not in line.lstrip():
            yield number, ["", line.lstrip()]  # the word is a space
        else:
            cells = line.split(" ")  # not at no-break spaces, which belong to words
            yield number, [cell for cell in cells if cell] if "" in cells else cells
