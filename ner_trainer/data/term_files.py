"""Read the rows of a list of terms: a table of names or patterns with their types, or spaCy's JSON Lines."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ner_trainer.console import counted, log
from ner_trainer.data.files import Row, TextFile, is_json, read_values
from ner_trainer.data.records import BadRow, printable, quoted, without_surrogates
from ner_trainer.data.sheets import FormattedValue, Table, csv_table, is_workbook, list_sheets
from ner_trainer.errors import InputError

# The headings of each column, the clearest first: "entity" and "label" head names in some lists and types in others.
TYPE_HEADINGS = (
    *("type", "entitytype", "nertype", "entitylabel", "nerlabel", "label", "tag", "nertag", "category", "class"),
    *("kind", "typ", "tipo", "entity"),
)
NAME_HEADINGS = (
    *("name", "term", "entityname", "phrase", "keyword", "text", "entitytext", "mention", "word", "string", "alias"),
    *("entity", "value", "label"),
)
PATTERN_HEADINGS = ("pattern", "regex", "regexp", "regularexpression", "regexpattern")
SEPARATORS = "\t;,|"  # of two that fit as well, the earlier is less likely to be part of a name
MAX_TYPES_WITHOUT_HEADER = 20  # more, with few names each, show that the column holds something else

_LIKE_A_PATTERN = re.compile(r"\\[bdswDSW.]|\[\^?\w-\w|\{\d+(?:,\d*)?\}|\(\?[:i]|\.[*+]|\(\w+\|\w+")
_ADD_HEADER = "Add a first row that heads the columns, as in name,type or pattern,type"


class Term(NamedTuple):
    """One row of a list."""

    text: str
    type: str
    file: str  # with the sheet, for a workbook
    line: int
    is_pattern: bool = False
    tokens: Sequence[tuple[str, bool]] = ()  # of a spaCy pattern: each token, and whether its case must match

    @property
    def place(self) -> str:
        """Return where the row stands, for messages."""
        return f"{self.file}, line {self.line}"


class _Columns(NamedTuple):
    """Where a table has its names, patterns and types."""

    name: int | None
    pattern: int | None
    type: int
    width: int
    header_line: int = 0  # this line and those above it are not data


def read_terms(path: str) -> Iterator[Term]:
    """Yield the rows of one list, and refuse a list that has none."""
    name, location = printable(path), Path(path).expanduser()
    if not location.is_file():
        cause = "is a folder. Pass --terms for each file" if location.is_dir() else "is no file. Check the path"
        raise InputError(f"--terms {name} {cause}.")
    file = TextFile(
        location, None, lambda guess: log.warning(f"{name} was {guess.partition('. If not')[0]}. If not, use UTF-8.")
    )
    terms: Iterator[Term]
    if is_workbook(file):
        terms = (term for sheet in list_sheets(file) for term in _read_table(sheet, f"{name}, sheet {sheet.sheet}"))
    elif is_json(file):
        terms = _read_json(file, name)
    else:
        terms = _read_table(max((csv_table(file, separator) for separator in SEPARATORS), key=_rate_separator), name)
    if (first := next(terms, None)) is None:
        raise InputError(f"{name} lists no terms. Write one a row with its type, as in Ada Lovelace,PER.")
    yield first
    yield from terms


def _filled(rows: Sequence[Row]) -> list[Row]:
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]


def _rate_separator(table: Table) -> tuple[bool, int]:
    """Return a sort key that is highest for the separator that gives a header, or else divides the most rows."""
    return bool(_find_header(_filled(table.head))), sum(len(cells) > 1 for _, cells in table.head)


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _find_column(cells: list[str], headings: Sequence[str], taken: int | None = None) -> int | None:
    """Return the column with the earliest of these headings, in the singular or the plural."""
    columns = {_heading(cell): index for index, cell in reversed(list(enumerate(cells))) if index != taken}
    return next((columns[form] for name in headings for form in (name, f"{name}s") if form in columns), None)


def _find_header(head: list[Row]) -> _Columns | None:
    """Return the columns that the first row names, or None if it is no header. A title may stand above it."""
    line, cells = next((row for row in head[:5] if len(row[1]) > 1), (0, []))
    if (type_column := _find_column(cells, TYPE_HEADINGS)) is None:
        return None
    name, pattern = _find_column(cells, NAME_HEADINGS, type_column), _find_column(cells, PATTERN_HEADINGS)
    if name is None and pattern is None:
        # As in drug,type. But CLASS in Algebra,CLASS is a type, which is likely if another row has it too.
        is_a_type = any(cells[type_column] in other for _, other in head if other != cells)
        if len(cells) > 2 or is_a_type or (cells[type_column].isupper() and not cells[1 - type_column].isupper()):
            return None
        name = 1 - type_column
    return _Columns(name, pattern, type_column, len(cells), line)


def _assume_columns(head: list[Row], file: str) -> _Columns:
    """Take a table without a header for names and then types, unless its rows speak against that."""
    rows = [(cells[0].strip(), cells[1].strip()) for _, cells in head if len(cells) > 1]
    place, first = f"{file}, line {head[0][0]}", quoted(" | ".join(head[0][1]))
    if 2 * len(rows) < len(head):
        raise InputError(
            f"{place}: the list has one column, so {first} has no type. Add a column of types, as in Ada Lovelace,PER."
        )
    names, types = {name for name, _ in rows}, {name for _, name in rows}
    has_heading = any(_find_column(head[0][1], known) is not None for known in (NAME_HEADINGS, PATTERN_HEADINGS))
    others = {name for _, name in rows[1:]}
    stands_out = bool(others) and all(map(str.isupper, others)) and rows[0][1].upper() not in others
    if (has_heading or stands_out) and not rows[0][1].isupper() and rows[0][1] not in others:
        raise InputError(f"{place}: {first} may be a header or a term. Head the columns name and type.")
    if all(map(str.isupper, rows[0])) and others and not any(map(str.isupper, others)):
        raise InputError(f"{place}: {first} seems to head a column for each type. Write a name and its type a row.")
    # Extra columns count only if all rows have them: in a few rows, they come from a separator inside a name.
    width = min(len(cells) for _, cells in head if len(cells) > 1)
    is_reversed = len(types) > len(names) and (all(map(str.isupper, names)) or len(types) > 2 * len(names))
    is_a_name = is_reversed or (width > 2 and len(types) > len(rows) / 2)  # as in PER,Ada and in Smith,John,PER
    if (is_a_name and not all(map(str.isupper, types))) or len(types) > max(MAX_TYPES_WITHOUT_HEADER, len(rows) / 2):
        raise InputError(f"{place}: the second column does not seem to hold types, as in {first}. {_ADD_HEADER}.")
    return _Columns(0, None, 1, width)


def _read_table(table: Table, file: str) -> Iterator[Term]:
    """Yield the terms of a sheet or a separated file. A row without a name or a pattern is skipped."""
    if not (head := _filled(table.head)):
        return
    columns = _find_header(head) or _assume_columns(head, file)
    header = dict(head).get(columns.header_line)
    for line, cells in table.rows():
        if line <= columns.header_line or cells == header:  # joining two files repeats it
            continue
        if table.separator and len(cells) > columns.width and any(map(str.strip, cells[columns.width :])):
            raise InputError(
                f"{file}, line {line}: {counted(len(cells), 'cell')} under {columns.width} columns in "
                f"{quoted(table.separator.join(cells))}. Put quotes around a term that holds the separator, or head "
                "every column in a first row."
            )
        name, pattern, entity_type = (
            cells[index].strip() if index is not None and index < len(cells) else "" for index in columns[:3]
        )
        if not (name or pattern):
            continue
        # Beside a pattern, a name only says what the pattern is for.
        term = _checked(Term(pattern or name, entity_type, file, line, is_pattern=bool(pattern)))
        if not pattern and isinstance(cells[columns.name or 0], FormattedValue):  # Excel makes a date of the gene SEPT2
            raise InputError(
                f"{term.place}: the workbook holds {quoted(name)} as a date or a formatted number. Format the column "
                "as text, and type the name again."
            )
        if not header and _LIKE_A_PATTERN.search(name):
            raise InputError(f"{term.place}: {quoted(name)} may be a name or a regular expression. {_ADD_HEADER}.")
        yield term


def _read_json(file: TextFile, name: str) -> Iterator[Term]:
    """Yield the terms of spaCy's patterns. As in spaCy, a string under "pattern" is a name."""

    def refuse(line: int, fault: BadRow) -> NoReturn:
        raise InputError(f"{name}, line {line}: invalid JSON. Write one object a line, as spaCy does.") from fault

    for line, record in read_values(file, refuse):
        place = f"{name}, line {line}"
        pattern = record.get("pattern") if isinstance(record, dict) else None
        if not (pattern and isinstance(pattern, str | list)):
            raise InputError(f'{place}: there is no pattern. Write {{"label": "PER", "pattern": "Ada Lovelace"}}.')
        tokens = [_read_token(token, place) for token in pattern] if isinstance(pattern, list) else []
        text = " ".join(word for word, _ in tokens) if tokens else without_surrogates(str(pattern))
        label = record.get("label", record.get("type"))
        yield _checked(Term(text, "" if label is None else str(label).strip(), name, line, tokens=tokens))


def _read_token(token: Any, place: str) -> tuple[str, bool]:
    """Return the text of a token in a spaCy pattern, and whether its case must match."""
    if isinstance(token, dict) and len(token) == 1:
        [(key, value)] = token.items()
        if key.upper() in ("ORTH", "TEXT", "LOWER") and isinstance(value, str):
            return without_surrogates(value), key.upper() != "LOWER"
    raise InputError(
        f"{place}: the token {quoted(json.dumps(token, ensure_ascii=False))} needs spaCy's matcher. Give each token "
        "one string under ORTH, TEXT or LOWER, or write a regular expression in a table of pattern,type."
    )


def _checked(term: Term) -> Term:
    """Return a term with its type normalised, or refuse it if it has no valid type."""
    if not term.type:
        raise InputError(f"{term.place}: {quoted(term.text)} has no type. Give it one, such as PER, or delete the row.")
    if (entity_type := _normalise_type(term.type)) is None:
        raise InputError(
            f"{term.place}: {quoted(term.type)} is not a type. Write one such as PER, without B- or I-. {_ADD_HEADER}, "
            "if the types are in another column."
        )
    return term if entity_type == term.type else term._replace(type=entity_type)


@lru_cache(maxsize=2**10)
def _normalise_type(name: str) -> str | None:
    """Return a type as labelled data spells it, or None if it is a number, a tag or several types."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    is_valid = name.isprintable() and re.match(r"(?![BI]-)\w", name) and re.search(r"[^\W\d]", name)
    return name if is_valid and not re.search(r"[,;|{}]", name) else None
