"""MERGED."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, dropwhile, islice

from ner_trainer.console import counted
from ner_trainer.data.columns import all_chosen, are_chunks, key, text_of
from ner_trainer.data.files import HEAD_ROWS, Line, Row, blocks
from ner_trainer.data.layout import DOCSTART, STATEMENT, find_layout, no_layout
from ner_trainer.data.records import BadRow, Sentence, printable, quoted
from ner_trainer.data.rows import RowReader
from ner_trainer.data.source import Source
from ner_trainer.data.spans import split_prefix
from ner_trainer.data.tags import is_evident

# --- was data/formats/conll.py
# CoNLL: a word a line, in columns divided by tabs or spaces, with a blank line between sentences.

_WORD = re.compile(r"\(?[^\W\d][\w&/'),-]*|[&/]")  # of a type's name: no number, and no comment
RANGE = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids for a contraction, whose words follow, and for an unspoken word


def is_conll(source: Source) -> bool:
    return True


def read_conll(source: Source) -> Iterator[Sentence]:
    tabbed = [line.rstrip().split("\t") for line in islice(source.file.lines(), HEAD_ROWS) if "\t" in line.strip()]
    # Runs of tabs either align the columns, or enclose empty ones.
    aligned = len({sum(map(bool, cells)) for cells in tabbed}) < len(set(map(len, tabbed)))
    rows: Iterator[Row] = dropwhile(lambda row: not row[1], _rows(source.file.lines(), aligned))
    first = list(islice(rows, HEAD_ROWS))
    words = [cells for _, cells in first if len(cells) > 1 and DOCSTART not in cells and cells[0][:1] != "#"]
    rows = (_without_ranges if tabbed else _with_spaced_types)(chain(first, rows), words)
    return read_word_rows(rows, source, "\t" if tabbed else " ")


def read_word_rows(
    rows: Iterator[Row], source: Source, separator: str | None = None, header: list[str] | None = None
) -> Iterator[Sentence]:
    head = list(islice(rows, HEAD_ROWS))
    layout = find_layout(head, source, header)
    if layout is None:
        raise no_layout(head, source, header)
    source.in_document |= any(DOCSTART in cells for _, cells in head)  # some files put it only between documents
    sample = [text_of(cells[layout.tags]) for _, cells in head if len(cells) == layout.width]
    if layout.row_holds != "word":
        layout = replace(layout, row_holds="word", sample=sample)
    return RowReader(layout, source, separator).read(chain(head, rows))


def _without_ranges(rows: Iterator[Row], head: list[list[str]]) -> Iterator[Row]:
    if sum(cells[0].isdecimal() for cells in head) <= len(head) / 2 or min(map(len, head)) < 3:
        return rows
    return (row for row in rows if not (row[1] and RANGE.fullmatch(row[1][0]) and not any(map(is_evident, row[1][2:]))))


def _with_spaced_types(rows: Iterator[Row], head: list[list[str]]) -> Iterator[Row]:
    """Where the tag is the last column, what follows B- or I- is its type, unless that type also stands alone."""
    widths = Counter(len(cells) for cells in head if cells[-1] == "O")
    if 2 * widths.total() <= sum("O" in cells[1:] for cells in head):
        return rows
    [(width, _)] = widths.most_common(1)
    whole = {cells[-1][2:] for cells in head if len(cells) == width}

    def mended(cells: list[str]) -> list[str]:
        tag, *rest = cells[width - 1 :]
        if (
            tag == "O"
            or not is_evident(tag)
            or tag[2:] in whole
            or any(map(is_evident, rest))
            or not all(map(_WORD.fullmatch, rest))
        ):
            return cells
        return [*cells[: width - 1], " ".join([tag, *rest])]

    return (row if len(row[1]) <= width else (row[0], mended(row[1])) for row in rows)


def _rows(lines: Iterable[str], aligned: bool) -> Iterator[Row]:
    for number, raw in enumerate(lines, start=1):
        line = (raw[1:] if raw.startswith("\ufeff#") else raw).rstrip()  # as where files were joined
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


# --- was data/formats/conllu.py
# CoNLL-U with its tags under a key of MISC, and CoNLL-U Plus, whose first comment names its columns.

STANDARD = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_DECLARATION = re.compile(r"^# *global\.columns *=(.*)", re.MULTILINE)
_TEN_COLUMNS = re.compile(r"^1(?:\t[^\t\n]+){5}\t[\d_-]+(?:\t[^\t\n]+){3}[\t ]*$", re.MULTILINE)
_NO_WORD = re.compile(r"#|\d+[-.]\d+\t")
_NUMBERED = re.compile(r"\w+_\d+(?:-\w+_\d+)*|\d+(?::\w+)?(?:;.*)?")  # NameTag's ORG_1-LOC_2, and RONEC's 1;2:GPE
_ITEM = re.compile(r"([^|=]+)=([^|]*(?:\|[BIESLU]-[^|=]+(?![^|]))*)")  # of MISC, with any tags stacked after it
_NAMED_TAG = re.compile(r"[\t|]([\w:]*?(?i:ne)[\w:]*)=(B-[^|\s]+)")
_UNFILLED = ("", "_", "*")


def is_conllu(source: Source) -> bool:
    return bool(_label_fields(source))


def read_conllu(source: Source) -> Iterator[Sentence]:
    if not (fields := _label_fields(source)):
        return read_conll(source)
    return read_word_rows(_conllu_rows(source, fields), source, header=["FORM", *fields])


def _columns(source: Source) -> list[str]:
    if declared := _DECLARATION.search(source.file.start):
        return declared[1].upper().split()
    return STANDARD if _TEN_COLUMNS.search(source.file.start) else []


def _label_fields(source: Source) -> list[str]:
    """The columns and keys of MISC that hold tags. None where the file is to be read as any other CoNLL is."""
    columns, asked = _columns(source), source.options.label_column_name
    if "FORM" not in columns or source.options.text_column_name or re.search(r"(?:^|,) *\d+ *(?:,|-?$)", asked or ""):
        return []
    values: dict[str, list[str]] = {}
    *lines, last = source.file.start.split("\n")
    lines = [line.rstrip() for line in lines or [last] if "\t" in line.strip() and not _NO_WORD.match(line)]
    for line in lines:
        for name, value in _fields(line.split("\t"), columns).items():
            values.setdefault(name, []).append(value.partition("|")[0])
    for chunk in source.file.chunks():  # the first nested entity may come late
        values |= {name: [tag] for name, tag in _NAMED_TAG.findall(chunk) if name not in values}
    names = [name for name in values if name not in ("ID", "FORM", "MISC") and not _are_numbered(values[name])]
    if asked and (chosen := all_chosen(asked, names)):
        return [names[at] for at in chosen]
    found = [name for name in names if _holds_tags(name, values[name])]
    if full := [name for name in found if name in columns and len(values[name]) == len(lines)]:
        # Columns with a tag on every row are read as CoNLL, unless a layer with gaps would be lost.
        found = [
            name for name in found if name in full or "ne" in key(name) or (name in columns and name not in STANDARD)
        ]
    is_plain = found == full or (columns is STANDARD and set(found) <= set(columns))
    return [] if is_plain else found


def _are_numbered(values: list[str]) -> bool:
    return all(map(_NUMBERED.fullmatch, values)) and not all(map(str.isdecimal, values))


def _holds_tags(name: str, values: list[str]) -> bool:
    if key(name.rpartition(":")[2]) in ("ne", "ner"):
        return True
    if name in ("LEMMA", "XPOS") or are_chunks(values):
        return False
    is_tagged = key(name) == "name" or any(value[:2] in ("O", "B-", "I-", "S-", "U-") for value in values)
    return is_tagged and sum(map(is_evident, values)) > 0.9 * len(values)


def _fields(cells: list[str], columns: list[str]) -> dict[str, str]:
    """Those that are filled."""
    row = dict(zip(columns, cells, strict=False))
    misc: dict[str, str] = {}
    for name, value in _ITEM.findall(row.get("MISC", "")):
        misc[name] = value if misc.get(name, value) == value else f"{misc[name]}|{value}"
    return {name: value for name, value in (misc | row).items() if value not in _UNFILLED}


def _conllu_rows(source: Source, fields: list[str]) -> Iterator[Row]:
    columns = _columns(source)

    def read_block(lines: list[Line], _: int) -> list[Row]:
        rows: list[Row] = []
        contraction: dict[str, str] = {}  # a range row, whose tags go to its words
        for line, text in lines:
            if text.startswith("#") and (columns[0] == "ID" or text.count("\t") != len(columns) - 1):
                rows += [(line, [DOCSTART])] * text.lstrip("# ").startswith("newdoc")
                if stated := STATEMENT.match(text):
                    rows.append((line, [f"# {stated['key']} = {stated['value']}"]))
                continue
            if len(cells := text.split("\t")) != len(columns):
                cause = f"{counted(len(cells), 'cell')} under {len(columns)} columns in {quoted(' '.join(cells))}"
                raise BadRow("invalid rows", cause, "Put one tab between cells, and _ in empty ones", line)
            found = _fields(cells, columns)
            if stacked := next((name for name in fields if "|" in found.get(name, "")), None):
                fix = f"Give the inner one a key of its own, such as {printable(stacked)}_nested"
                raise BadRow("invalid tags", f"{quoted(found[stacked])} is several tags for one word", fix, line)
            if RANGE.fullmatch(number := found.get("ID", "")):
                contraction = _with_prefixes(found, {"S": "B", "E": "I"}) if "-" in number else contraction
                continue
            rows.append(
                (line, [cells[columns.index("FORM")], *((contraction | found).get(name, "O") for name in fields)])
            )
            ends = contraction.get("ID", "").endswith(f"-{number}")
            contraction = {} if ends else _with_prefixes(contraction, {"B": "I"})
        return [*rows, (lines[-1][0] + 1, [])]

    return source.each(blocks(source.file), read_block)


def _with_prefixes(fields: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    tags = {name: parts for name, value in fields.items() if (parts := split_prefix(value)) and parts[0] in new}
    return fields | {name: f"{new[prefix]}-{entity_type}" for name, (prefix, entity_type) in tags.items()}
