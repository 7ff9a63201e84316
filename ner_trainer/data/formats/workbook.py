"""Excel workbooks, with a sentence or a word a row on one sheet."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from ner_trainer.data.findings import quoted
from ner_trainer.data.io.table import Row, Table, is_workbook, open_tables
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.data.tabular.layout import find_layout, no_layout
from ner_trainer.data.tabular.rows import RowReader
from ner_trainer.errors import InputError

T = TypeVar("T")


def recognises(source: Source) -> bool:
    return is_workbook(source.file)


def read(source: Source) -> Iterator[Sentence]:
    sheet, layout = labelled_sheet(source, find_layout, no_layout)
    return RowReader(layout, source).read(sheet.rows())


def labelled_sheet(
    source: Source, find: Callable[[list[Row], Source], T | None], refusal: Callable[[list[Row], Source], InputError]
) -> tuple[Table, T]:
    """The one sheet in which a layout is found, with that layout."""
    if not is_workbook(source.file):
        raise InputError(f"{source.name} is not an Excel workbook. Drop --format.")
    source.unit = "row"
    sheets = open_tables(source.file)
    labelled = [(sheet, layout) for sheet in sheets if (layout := find(sheet.head, source))]
    if not labelled:
        raise refusal([row for sheet in sheets for row in sheet.head], source)
    if len(labelled) > 1:  # they may be splits, which must not be joined
        names = " and ".join(quoted(sheet.sheet) for sheet, _ in labelled)
        raise InputError(f"{source.name} has labelled data on the sheets {names}. Save each as a file of its own.")
    return labelled[0]
