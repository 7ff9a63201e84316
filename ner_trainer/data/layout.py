"""Find a table's layout from its first rows: its sheet or separator, its header, and what its columns hold.

`open_table` and `find_header` serve every task, and `predict`. The rest finds the words, tags and ids of sentences.
"""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, Generic, Literal, TypeVar

from ner_trainer.data import columns as cols
from ner_trainer.data.columns import (
    ID_NAMES,
    SENTENCE_NAMES,
    TEXT_NAMES,
    as_list,
    columns_named,
    holds_spans,
    is_named_as_predictions,
    key,
    label_columns,
    text_of,
)
from ner_trainer.data.files import HEAD_ROWS, Row
from ner_trainer.data.records import ID_IS_INTEGER, UNKNOWN_TAGS, Place, RecordId, as_id, quoted
from ner_trainer.data.segmentation import UNSPACED
from ner_trainer.data.sheets import SEPARATORS, Table, csv_table, is_workbook, list_sheets
from ner_trainer.data.source import Source
from ner_trainer.data.tags import has_bare_types, is_explicit_tag, is_integer, is_tag_or_unknown
from ner_trainer.errors import InputError

Layout = TypeVar("Layout")

DOCSTART = "-DOCSTART-"
MAX_TITLE_ROWS = 30
MAX_COLUMNS = 1000
_NO_SEPARATOR = "\x1f"  # a character that texts do not have, since `csv` needs a delimiter
METADATA_COMMENT = re.compile(r"#+ *(?P<key>newdoc id|sent_id|id|text) *= *(?P<value>.*)")
_BARE_ID = re.compile(r"# id (\S+)")  # MultiCoNER's, which its domain may follow
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_UNSPACED_CLAUSE = re.compile(rf"[{UNSPACED}]{{4}}[。，！？]|[{UNSPACED}]{{20}}")


@dataclass(frozen=True)
class ColumnFinder(Generic[Layout]):
    """How one task finds its columns. Each function takes a table's first rows and the `Source`.

    `layout` and `error` also take a header, where the format names its own columns.
    """

    header: Callable[[list[Row], Source], Row]
    layout: Callable[..., Layout | None]
    error: Callable[..., InputError]  # for rows in which `layout` finds none
    has_words: bool = False  # the table has words and their tags, and not whole texts
    content: str = "labelled data"  # in messages


def open_table(source: Source, finder: ColumnFinder[Layout]) -> tuple[Table, Layout]:
    """Return a workbook or a separated text file as the one table that has the task's columns, with its layout."""
    if is_workbook(source.file):
        source.unit = "row"
        tables = list_sheets(source.file)
        found = [(sheet, layout) for sheet in tables if (layout := finder.layout(sheet.head, source))]
        found = [(sheet, layout) for sheet, layout in found if len(sheet.head) > 1] or found[:1]  # not a bare header
        if len(found) > 1:  # they may be splits, which must not be joined
            names = " and ".join(quoted(sheet.sheet) for sheet, _ in found)
            raise InputError(
                f"{source.name} has {finder.content} on the sheets {names}. Save each as a file of its own."
            )
        if not found:
            raise finder.error([row for sheet in tables for row in sheet.head], source)
        return found[0]
    if (source.options.format or "").lower() == "xlsx":
        raise InputError(f"{source.name} is not an Excel workbook. Drop --format.")
    tables = csv_tables(source, finder) or [csv_table(source.file, ",")]
    line, header = finder.header(tables[0].head, source)
    if len(header) == 1 and set(SEPARATORS).isdisjoint(next(islice(source.file.lines(), line - 1, None))):
        tables = [csv_table(source.file, _NO_SEPARATOR)]  # there is one column, so every comma is part of a text
    # Tags show that a separator is right. Any cut gives texts, so for them only the likeliest is tried.
    for table in tables if finder.has_words else tables[:1]:
        if layout := finder.layout(table.head, source):
            return table, layout
    raise finder.error(tables[0].head, source)


def csv_tables(source: Source, finder: ColumnFinder[Any]) -> list[Table]:
    """Return a text file cut at each separator that occurs in it, the likeliest first.

    Texts are full of commas, so the likeliest is the one that gives a header, and then rows of one width.
    """
    preferred = SEPARATORS if finder.has_words else "\t|;,"  # in a tie. Beside texts, a comma may be a decimal one

    def rank(table: Table) -> tuple[int, int, float, int]:
        """Return a sort key for cutting the file at one separator: the earliest header wins, then even rows."""
        header_line, header = finder.header(table.head, source)
        rows = [cells for _, cells in table.head if cells]
        width = 1 if len(header) == 1 else cols.usual_width(rows)
        may_be_longer = table.separator == "\t" and width > 1
        regular = sum(len(cells) >= width if may_be_longer else len(cells) == width for cells in rows)
        return min(len(header), 2), -header_line, regular / max(len(rows), 1), -preferred.find(table.separator or "")

    lines = source.file.start.split("\n", HEAD_ROWS)[:HEAD_ROWS]
    allowed = "\t" if source.options.format == "tsv" else SEPARATORS
    separators = [separator for separator in allowed if any(separator in line for line in lines)]
    tables = [csv_table(source.file, separator, has_words=finder.has_words) for separator in separators]
    return sorted(tables, key=rank, reverse=True) if len(tables) > 1 else tables


def find_header(
    head: list[Row], is_header: Callable[[Row], bool], is_data: Callable[[list[Any]], bool] = lambda cells: False
) -> Row:
    """Return the first row that names a task's columns, or `(0, [])` if data comes first. Rows above it are titles."""
    for line, cells in head[:MAX_TITLE_ROWS]:
        if is_header((line, cells)):
            return line, cells
        if is_data(cells):
            break
    return 0, []


def list_cells(cells: list[Any]) -> str:
    """Quote a row's first cells for a message."""
    return ", ".join(quoted(text_of(cell), 30) for cell in cells[:12])


@dataclass(frozen=True)
class TableLayout:
    """Which columns of a table hold the words and the labels, and what divides its sentences."""

    header: list[Any]  # empty if there is none
    header_line: int  # this line and those above it are not data
    width: int
    words: int
    tags: int
    sample: list[str]  # the tags of the first rows
    row_holds: Literal["word", "sentence", "spans"] = "sentence"
    document: int | None = None
    sentence: int | None = None  # a column that names each word's sentence
    position: int | None = None  # a column that counts the words of each sentence
    other_labels: tuple[int, ...] = ()  # further columns that hold labels, or may do so below the first rows
    head: list[list[Any]] = field(default_factory=list)  # the first rows, by column

    def column_name(self, column: int) -> str:
        """Return a column's quoted name, or else its number, for a message."""
        return quoted(text_of(self.header[column])) if self.header else str(column + 1)


def find_layout(head: list[Row], source: Source, header: list[str] | None = None) -> TableLayout | None:
    """Find the columns of words and tags, or return None. `header` is for formats that name their own columns."""
    line, names = (0, header) if header is not None else sentence_header(head, source)
    layout = _find_columns([row for row in head if row[0] > line], names, line, source)
    if layout and header is None and not names and (guessed := _guess_header(head, layout)):
        layout = _find_columns([row for row in head if row[0] > guessed[0]], guessed[1], guessed[0], source)
    return layout


def no_layout_error(head: list[Row], source: Source, header: list[str] | None = None) -> InputError:
    """Build the error for rows in which no columns of words and tags were found."""
    line, cells = next((row for row in head if row[1]), (None, []))
    if line is None or (header is None and sentence_header(head, source)[0] == max(n for n, row in head if row)):
        return InputError(f"{source.name} holds no sentences. Check that it is the right file.")
    line, cells = next((row for row in head if row[1] and row[1][0] != "#"), (line, cells))
    asked = [quoted(name) for name in (source.options.text_column_name, source.options.label_column_name) if name]
    rows, flag = [cells for _, cells in head if cells and text_of(cells[0])[:1] != "#"], source.options.column_flag
    if cols.are_all_tags(rows):
        return InputError(
            f"{source.name} has only tags. If another file has their words, join the two: a word and its tag a line, "
            "or a table with a sentence under `text` and its tags under `labels`."
        )
    if not asked and cols.is_raw_text(rows):
        return InputError(
            f"{source.name} looks like raw text, with no tags or spans. Label it in an annotation tool and pass the "
            f"export, or have a model tag it with `ner-trainer predict`. If a column has labels, name it with {flag}."
        )
    return InputError(
        f"{source.place(line)}: found no columns of words and tags{' for ' * bool(asked)}{' and '.join(asked)} among "
        f"{list_cells(header or cells)}. Name or number them with "
        f"--text_column_name and {flag}, or name the format with --format."
    )


def is_comment(cells: list[Any], width: int, tags: Container[str] = ()) -> bool:
    """Tell whether a row is a comment. One that starts with # may be a word: hashtags are words, and so is #."""
    first = text_of(cells[0])
    if not first.startswith("#"):
        return False
    if len(cells) == 1:
        return len(first.split()) > 1 or "=" in first or not first.strip("#")
    if "=" in cells[1:3]:
        return True
    if len(cells) == width and " " not in first and text_of(cells[-1]) in UNKNOWN_TAGS:
        return False
    if re.match(r"#+ ", first):  # no word has a space there, so the tabs are the comment's own
        return not any(tag in tags or is_explicit_tag(tag) for tag in map(text_of, cells[1:]))
    tagged = any(
        tag in tags or is_explicit_tag(tag) or is_integer(tag) or tag.isupper() for tag in map(text_of, cells[1:])
    )
    return len(cells) != width and not tagged if first.strip("#") else len(cells) != width or not tagged


def sentence_header(head: list[Row], source: Source) -> Row:
    """Find the row that names the columns of words and labels, as the options do or by their usual names."""
    options = (source.options.text_column_name, source.options.label_column_name)
    asked = [name for name in options if name and not re.fullmatch(r"[\d, ]+-?", name)]

    def has_tags(cells: list[Any]) -> bool:
        return any(is_tag_or_unknown(text_of(cell).strip()) for cell in cells[1:])

    def is_header(row: Row) -> bool:
        """Tell whether a row names the columns of words and labels."""
        line, cells = row
        if asked:
            return all(cols.find_columns(name, cells) for name in asked)
        labels = columns_named(cells, cols.TAG_NAMES) or [
            n for n, name in enumerate(cells) if is_named_as_predictions(name)
        ]
        if not labels or has_tags(cells):
            return False
        below = (other[n] for at, other in head[:100] if at > line and len(other) == len(cells) > 1 for n in labels)
        return bool(columns_named(cells, cols.WORD_NAMES)) or any(map(_is_surely_labels, below))

    # A comment of CoNLL-U Plus names its columns, and is no header.
    rows = [(line, cells) for line, cells in head[:MAX_TITLE_ROWS] if cells[:1] != ["#"] or "=" not in cells[1:3]]
    return find_header(rows, is_header, is_data=has_tags)


def _is_surely_labels(cell: Any) -> bool:
    """Tell whether a cell holds spans or a B- tag."""
    return holds_spans(cell) or any(tag.startswith("B-") for tag in cols.sampled_tags(cell))


def _guess_header(head: list[Row], layout: TableLayout) -> Row | None:
    """Find a header with unknown names: the row above the first tags, if it has a name where they have tags."""
    above = None
    for line, cells in head[:MAX_TITLE_ROWS]:
        cell = cells[layout.tags] if len(cells) > layout.tags else ""
        tags = cols.sampled_tags(cell)
        if holds_spans(cell) or cell == "[]" or any(is_tag_or_unknown(tag) or is_integer(tag) for tag in tags):
            break
        if tags and len(cells) == layout.width and not is_comment(cells, layout.width):
            above = line, cells
    if above is None:
        return None
    name = text_of(above[1][layout.tags]).strip()
    # In a file of bare types or of B, I and O alone, the first row's cell is a tag though it does not look it.
    could_be_tag = len(name) < 2 or has_bare_types(tag for tag in layout.sample if tag != name) is not False
    is_named = columns_named([name], cols.TAG_NAMES) or columns_named(above[1], cols.WORD_NAMES)
    return above if layout.row_holds == "spans" or not could_be_tag or (is_named and not name.isupper()) else None


def _find_columns(head: list[Row], header: list[Any], header_line: int, source: Source) -> TableLayout | None:
    """Work out the layout from the rows below the header, or return None if they have no words and tags."""
    filled = [cells for _, cells in head if cells and DOCSTART not in cells and cells != header]
    width = len(header) or cols.usual_width([cells for cells in filled if text_of(cells[0])[:1] != "#"] or filled)
    rows = [cells for cells in filled if not is_comment(cells, width)] or filled
    if not 2 <= width <= MAX_COLUMNS or not rows:
        return None
    if not header and (sum(len(cells) > 1 for cells in rows) <= len(rows) / 4 or cols.are_all_tags(rows)):
        return None
    regular = [cells for cells in rows if (len(cells) <= width if header else len(cells) == width)] or rows
    columns = [[cells[number] if number < len(cells) else "" for cells in regular] for number in range(width)]

    tags, *other_labels = label_columns(columns, header, source) or [width]
    if max([tags, *other_labels]) >= width or (not header and cols.are_questions(rows, columns[tags])):
        return None
    spans = any(map(holds_spans, columns[tags])) or all(cell in ([], "[]") for cell in columns[tags])
    if source.options.text_column_name:
        words = cols.find_column(source.options.text_column_name, header)
    else:
        words = _word_column(columns, header, tags, spans, source.place(head[0][0]))
    if words is None or words >= width or words == tags:
        return None

    document = next((n for n in columns_named(header, cols.DOCUMENT_NAMES) if n not in (words, tags)), None)
    sample = cols.sampled_tags_in(columns[tags])
    layout = TableLayout(header, header_line, width, words, tags, sample, "spans" if spans else "sentence", document)
    layout = replace(layout, other_labels=tuple(number for number in other_labels if number != words), head=columns)
    if spans:
        return layout
    if sum(map(_is_sentence_as_one_word, columns[words], columns[tags])) > len(regular) / 2:
        raise InputError(
            f"{source.place(head[0][0])}: whole sentences stand as one word with one tag, as when text without spaces "
            "is exported as CoNLL. Export it with character spans, as Label Studio's JSON has them."
        )
    return _with_row_shape(layout, columns, head, source.place(head[0][0]))


def _word_column(columns: cols.Columns, header: list[Any], tags: int, spans: bool, place: Place) -> int | None:
    """Find the column of words or texts, by name or else by content. Refuse where several fit alike."""
    by_name = [
        n for n in columns_named(header, (*TEXT_NAMES, *cols.WORD_NAMES) if spans else cols.WORD_NAMES) if n != tags
    ]
    ids = [
        n for n in columns_named(header, cols.DOCUMENT_NAMES) if not any(" " in text_of(cell) for cell in columns[n])
    ]
    if any(isinstance(columns[n][0], list) for n in by_name):  # beside a list of words, "document" may only name one
        by_name = [n for n in by_name if n not in ids]
    if by_name:
        found = [number for number in by_name if key(header[number]) == key(header[by_name[0]])]
    else:
        labelled = [n for n in range(len(header)) if cols.tag_share(columns[n]) > 0.5]
        taken = (tags, *labelled, *columns_named(header, cols.OTHER_NAMES))
        found = cols.word_columns(
            columns, tags, [n for n in range(len(columns)) if n not in taken], by_place=not header
        )
    if any(columns[number] != columns[found[0]] for number in found):
        names = " and ".join(quoted(text_of(header[number])) for number in found[:5])
        raise InputError(f"{place}: columns {names} may be the words. Choose one with --text_column_name.")
    return next(iter(found), None)


def _is_sentence_as_one_word(words: Any, tags: Any) -> bool:
    """Tell whether a row has a whole clause in a script without spaces, and only one tag for it."""
    return (
        isinstance(words, str)
        and bool(_UNSPACED_CLAUSE.search(words))
        and [*map(is_explicit_tag, cols.sampled_tags(tags))] == [True]
    )


def _with_row_shape(layout: TableLayout, columns: cols.Columns, head: list[Row], place: Place) -> TableLayout:
    """Complete a layout with whether a row is a sentence or a word, and which column then divides sentences."""
    pairs = list(zip(columns[layout.words], columns[layout.tags], strict=True))
    if sum(_is_sentence(words, tags) for words, tags in pairs) > len(pairs) / 4:
        return layout
    layout = replace(layout, row_holds="word", sample=[text_of(cell).strip() for cell in columns[layout.tags]])
    others = [n for n in range(layout.width) if n not in (layout.words, layout.tags, *layout.other_labels)]
    others.sort(key=lambda number: list(map(text_of, layout.header[number : number + 1])))
    if by_name := [n for n in columns_named(layout.header, SENTENCE_NAMES) if n in others]:
        return replace(layout, sentence=by_name[0])
    if any(not before and after for (_, before), (_, after) in pairwise(head[1:])):
        return layout
    leading = {
        n: [text_of(cell).strip() for cell in columns[n]]
        for n in others
        if (layout.header or n < layout.words) and not _is_annotation(columns[n])
    }
    for number, values in leading.items():
        if values[:2] in (["0", "1"], ["1", "2"]) and values.count(values[0]) > 1:
            return replace(layout, position=number)
    if runs := [number for number, values in leading.items() if values[0] and cols.has_runs(values)]:
        return replace(layout, sentence=max(runs, key=lambda number: len(set(leading[number]))))
    names_sentences = layout.header and key(layout.header[layout.words]) in ("text", "sentence")
    if names_sentences and (len(pairs) == 1 or any(sum(map(is_explicit_tag, it.split())) > 1 for it in layout.sample)):
        return replace(layout, row_holds="sentence", sample=cols.sampled_tags_in(columns[layout.tags]))
    if names_sentences and not any(tag.startswith("I-") for tag in layout.sample):
        raise InputError(
            f"{place}: each row has one tag, and nothing divides sentences. The rows may be names, short sentences or "
            "the words of one text. Training needs sentences: put a blank row after each, or add a column sentence_id."
        )
    return layout


def _is_annotation(column: list[Any]) -> bool:
    """Tell whether a column holds tags or parts of speech, which in a short file may come in runs as ids do."""
    return all(is_explicit_tag(text) or (text.isalpha() and text.isupper()) for text in map(text_of, column))


def _is_sentence(words: Any, tags: Any) -> bool:
    """Tell whether a row with these cells is a whole sentence, and not one word."""
    if isinstance(words, list) or isinstance(tags, list) or text_of(tags).lstrip().startswith("["):
        return True
    several = cols.sampled_tags(tags)
    evident = sum(is_tag_or_unknown(tag) or is_integer(tag) for tag in several)
    spaced = len(text_of(words).split())
    # Two pieces may be one tag, as in "B-spare part", and two words one name.
    return evident > 1 or spaced > 3 or (len(several) > 1 and spaced > 1)


def read_comment(comment: str, source: Source) -> None:
    """Set the source's id, raw text or document from a comment above a sentence, as in CoNLL-U."""
    name, value = stated.groups() if (stated := METADATA_COMMENT.match(comment)) else (None, "")
    if comment.lstrip("# ").startswith(("newdoc", "begin document")):
        source.start_document(value.strip())
    elif name == "text":
        source.text = value
    elif name:
        source.id = as_id(value.strip())
    elif bare := _BARE_ID.match(comment):
        source.id = as_id(bare[1])


def id_column(header: list[Any], taken: Container[int | None]) -> int | None:
    """Return the column that is named as ids are, and is not `taken` for something else."""
    return next((at for at in columns_named(header, ID_NAMES) if at not in taken), None)


class IdColumn:
    """The column of a table that holds each record's id, if it has one."""

    def __init__(self, at: int | None, header: list[Any], header_line: int, head: Iterable[Sequence[Any]]) -> None:
        """Decide from the first rows whether the ids are integers, since in CSV every cell is text."""
        self.at = at
        self.flag_at = header.index(ID_IS_INTEGER) if ID_IS_INTEGER in header else None
        cells = (text_of(row[at]) for row in head if at is not None and at < len(row))
        self.are_integers = bool(header_line) and all(map(_INTEGER.fullmatch, filter(None, cells)))

    def read(self, cells: Sequence[Any]) -> RecordId | None:
        """Return a row's id, or None if it has none."""
        if self.at is None:
            return None
        cell = cells[self.at]
        is_integer = self.are_integers if self.flag_at is None else cells[self.flag_at] in (True, "True")
        return int(cell) if is_integer and isinstance(cell, str) and _INTEGER.fullmatch(cell) else as_id(cell)


class MetadataColumns:
    """The columns that hold a sentence's id, its document and its raw text."""

    def __init__(self, layout: TableLayout, source: Source) -> None:
        self.source, self.document_at, header = source, layout.document, layout.header
        taken = (layout.words, layout.tags, *layout.other_labels)
        at = _sentence_id_column(layout) if layout.row_holds == "word" else id_column(header, taken[:2])
        self.ids = IdColumn(at, header, layout.header_line, zip(*layout.head, strict=True))
        self.repeats_sentence = at is None and layout.sentence in columns_named(header, TEXT_NAMES)  # beside each word
        self.name_at = layout.document
        self.flag_at = header.index("in_document") if "in_document" in header else None
        self.annotator_at = next((at for at in columns_named(header, cols.ANNOTATOR_NAMES) if at not in taken), None)
        # As `read_corpus` and `convert` write it, "document" is a running number.
        if layout.document is not None and header[layout.document] == "document":
            if "document_name" in header:
                self.name_at = header.index("document_name")
            elif all(name in header for name in ("tokens", "file", "line")):
                self.name_at = None
        texts = [n for n in columns_named(header, TEXT_NAMES) if n not in (*taken, layout.document, layout.sentence)]
        lists_words = layout.row_holds == "sentence" or any(map(_is_list, layout.head[layout.words][:10]))
        self.text_at = next(iter(texts), None) if lists_words else None
        self.start_at = header.index("text_start") if "text_start" in header and self.text_at is not None else None

    def read(self, cells: Sequence[Any]) -> None:
        """Set the source's id, document and raw text from a row, for the sentences that it makes next."""
        source = self.source
        if self.ids.at is not None:
            source.id = self.ids.read(cells)
        if self.document_at is not None and (document := cells[self.document_at]) not in ("", None):
            source.document = str(document)
            source.in_document = self.flag_at is None or cells[self.flag_at] not in (False, "False")
            source.name_document(None if self.name_at is None else cells[self.name_at])
        if self.annotator_at is not None:
            source.annotator = text_of(cells[self.annotator_at])
        if self.text_at is not None:
            source.text = text if isinstance(text := cells[self.text_at], str) else None
        if self.start_at is not None:  # `read_corpus` and `convert` mark raw text so
            start = text_of(cells[self.start_at]).removesuffix(".0")
            source.text_start = int(start) if start.isdecimal() and len(start) < 10 else None


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or as_list(cell) is not None


def _sentence_id_column(layout: TableLayout) -> int | None:
    """Return the column of sentence ids where a row is a word. "id" may count words, and "sentence" hold them all."""
    if (at := layout.sentence) is None or not layout.header:
        return None
    is_short = all(len(text_of(cell).split()) <= 2 for cell in layout.head[at])
    return at if is_short and key(layout.header[at]) in (*ID_NAMES, *SENTENCE_NAMES) else None
