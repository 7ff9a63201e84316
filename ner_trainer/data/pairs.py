"""Read pairs of texts, and sources with their targets, from tables.

A pair may have a score or hard negatives, or be a single text. Columns are found as the options say, or else by their
names. Only pairs may come without either, and are then two texts and perhaps a score, in that order.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from ner_trainer.data import columns as cols
from ner_trainer.data.columns import as_list, as_score, distinct_names, is_named_as_predictions, key, text_of
from ner_trainer.data.files import JsonValue, Row, as_json
from ner_trainer.data.formats.objects import class_names
from ner_trainer.data.layout import MAX_COLUMNS, ColumnFinder, find_header, list_cells
from ner_trainer.data.records import BadRow, Example, Pair, printable, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.tags import is_integer
from ner_trainer.data.text_tables import STS, TableReader, TextLayout, is_gap, quote_row, read_texts, with_inner_cells
from ner_trainer.errors import InputError

T = TypeVar("T")

NO_SCORES = "none"  # as --label_column_name

# As `columns.key` spells them, in order of preference.
_STEMS = ("sentence", "sent", "text", "question", "query", "word", "s", "q")
_PAIR_NAMES = (
    *((stem + first, stem + second) for stem in _STEMS for first, second in ("12", "ab")),
    ("sent0", "sent1"),
    ("1string", "2string"),
    ("a", "b"),
)
_FIRST_NAMES = ("anchor", "query", "question", "premise", "left", "source", "src")
_SECOND_NAMES = ("positive", "pos", "answer", "passage", "hypothesis", "right", "target", "tgt", "document")
_SINGLE_TEXT_NAMES = ("text", "texts", "sentence", "sentences", "sentence1")
_SCORE_NAME = re.compile(r"(?!.*dis[st]).*(?:score|similarity|relatedness)s?|sim")
_LABEL_NAME = re.compile(
    rf"{_SCORE_NAME.pattern}|.*labels?|is(?:duplicate|paraphrase|similar|match)|duplicate|quality|rating|relevance|gold"
)
_NEGATIVES_NAME = re.compile(r"(?:hard)?neg(?:ative)?s?\d*")
_ID_NAME = re.compile(r"|unnamed\d+|.*(?:(?<!val)id|idx|index)\d?|indexlevel\d|no|nr|row")
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\d]\S*")  # a date or a time has none
_ANY_NAME = re.compile(r"\s*(?:[^\W\d]\w*(?:[ -]\w+)?)?\s*")
_UNLIKE_CLASS = re.compile(r"no.*|un.*|dis.*|neg.*|irrelevant|different|false")  # the name of class 0, of two

# As `columns.key` spells them.
SOURCE_NAMES = (
    *("source", "sourcetext", "src", "srctext", "input", "inputs", "inputtext", "prompt", "instruction", "question"),
    *("context", "article", "document", "dialogue", "text", "sentence"),
)
TARGET_NAMES = (
    *("target", "targets", "targettext", "tgt", "tgttext", "trg", "output", "outputs", "outputtext", "completion"),
    *("response", "answer", "summary", "highlights"),
)
_SPREADSHEET_ERROR = re.compile(r"#(?:VALUE!|NAME\?|REF!|DIV/0!|NUM!|N/A)")
_HOW_TO_STATE_COLUMNS = "Name or number the source and then the target, as in --text_column_name SOURCE,TARGET."


def _pair_layout(head: list[Row], source: Source, header: list[str] | None = None) -> TextLayout | None:
    """Find the columns of texts and of the score, or return None. `header` is for formats that name their own."""
    line, names = (0, header) if header is not None else _pair_header(head, source)
    rows = [cells for number, cells in head if number > line and cells and cells != names]
    width = len(names) or cols.usual_width(rows)
    if not rows or not 1 <= width <= MAX_COLUMNS:
        return None
    table = _PairColumns(rows, names, width, source, next(number for number, cells in head if cells))
    if not (texts := table.find_texts()):
        return None
    if line and names and not _named_texts(names) and (source.options.text_column_name or "")[:1].isdigit():
        source.add_repair(line, "first rows taken for a header", ", ".join(names))
    if not line and not names and width > 2:  # under two columns, a lone cell is as likely half a pair as a title
        line = next(number for number, cells in head if len(cells) > 1) - 1
    return TextLayout(names, line, width, texts[:2], table.find_score(texts), texts[2:])


def _pair_layout_error(head: list[Row], source: Source, header: list[str] | None = None) -> InputError:
    """Build the error for rows in which no two columns of text were found."""
    line, cells = next((row for row in head if row[1]), (None, []))
    if line is None or (header is None and _pair_header(head, source)[0] == max(n for n, row in head if row)):
        return InputError(f"{source.name} holds no pairs. Check that it is the right file.")
    asked = f" for {quoted(name)}" if (name := source.options.text_column_name) else ""
    has_breaks = any("\n" in text_of(cell) for _, row in head for cell in row)
    divide = " Where a line break divides two texts in one cell, give each a column." if has_breaks else ""
    return InputError(
        f"{source.place(line)}: found no two columns of text{asked} among {list_cells(header or cells)}. Name or "
        f"number them, as in --text_column_name 1,2. Any more that you name are negatives.{divide} "
        "For one text a line, pass --format lines, and for words and their tags, --task ner."
    )


def _pair_header(head: list[Row], source: Source) -> Row:
    """Find the row that names two texts, as the options do or by their usual names, or else guess at a header."""
    asked = [name for name in _stated_text_columns(source) if not name.isdigit()]

    def is_header(row: Row) -> bool:
        """Tell whether a row names the columns of texts, and holds no number."""
        _, cells = row
        is_named = _named_texts(cells) or (asked and all(cols.find_column(name, cells) is not None for name in asked))
        return bool(is_named) and not any(map(_is_number, cells))  # in a list of words, "question,answer,8.5" is data

    rows = _rows_of_several_cells(head)
    line, cells = find_header(rows, is_header)
    if cells:
        return line, cells
    line, cells = next((row for row in head if row[1]), (0, []))
    if len(cells) == 1 and cols.columns_named(cells, (*_SINGLE_TEXT_NAMES, *map(key, asked))):
        return line, cells
    if not rows:
        return 0, []
    line, cells = rows[0]
    if cells[not cells[0] :] in (["0", "1"], ["0", "1", "2"]):  # pandas numbers the columns that have no names
        return line, []
    return (line, cells) if _looks_like_header(cells, [cells for _, cells in rows[1:]]) else (0, [])


def _rows_of_several_cells(head: list[Row]) -> list[Row]:
    return [(line, list(map(text_of, cells))) for line, cells in head if len(cells) > 1]


def _looks_like_header(cells: list[str], rows: list[list[str]]) -> bool:
    """Tell whether cells are short words of which one is a usual name, or which stand above numbers or long texts."""
    if not all(map(_ANY_NAME.fullmatch, cells)) or any(map(_is_number, cells)):
        return False
    if cols.columns_named(cells, (*cols.TEXT_NAMES, *cols.TAG_NAMES, "score")):
        return True
    below = [[row[n] for row in rows if n < len(row)] for n, name in enumerate(cells) if name]
    return any(_mostly(column, _is_number) for column in below) or (
        all(len(name.split()) < 2 for name in cells) and any(_is_prose(column, 3) for column in below)
    )


def _stated_text_columns(source: Source) -> list[str]:
    """Return the names or numbers that --text_column_name lists."""
    names = [name.strip() for name in (source.options.text_column_name or "").split(",")]
    if source.options.text_column_name and (not all(names) or len(set(names)) < len(names)):
        raise InputError("--text_column_name takes different columns, as in question,answer or 1,2.")
    return names if all(names) else []


def _named_texts(header: list[Any]) -> tuple[int, int] | None:
    """Return the two columns whose names are usual for a pair, such as sentence1 and sentence2, or None."""
    keys = list(map(key, header))
    for first, second in (*_PAIR_NAMES, *((first, second) for first in _FIRST_NAMES for second in _SECOND_NAMES)):
        if first in keys and second in keys:
            return keys.index(first), keys.index(second)
    return None


def _mostly(column: list[Any], test: Callable[[Any], object]) -> bool:
    """Tell whether more than half of a column's cells pass the test."""
    return sum(bool(test(cell)) for cell in column) > len(column) / 2


def _is_number(cell: Any) -> bool:
    return _as_number(cell) is not None


def _as_number(cell: Any) -> float | None:
    """Parse a score, which may have the percent sign that a spreadsheet saves with it."""
    return as_score(cell.strip().removesuffix("%") if isinstance(cell, str) else cell)


def _is_prose(column: list[Any], words: int = 2) -> bool:
    """Tell whether most cells have at least so many words. In scripts without spaces, a character is a word."""
    return _mostly(column, lambda cell: isinstance(cell, str) and len(_WORD.findall(cell)) >= words)


def _may_be_texts(column: list[Any]) -> bool:
    """Tell whether a column without a name may hold texts, and not numbers or tags."""
    is_numbers = _mostly(column, lambda cell: _is_number(cell) or all(map(is_integer, cols.sampled_tags(cell))))
    return bool(column) and not is_numbers and cols.tag_share(column[:200]) <= 0.5


class _PairColumns:
    """A table's first rows by column. Options, names or order choose among them, and the content can only refuse."""

    def __init__(self, rows: list[list[Any]], header: list[Any], width: int, source: Source, line: int) -> None:
        self.header, self.source, self.place = header, source, source.place(line)
        self.keys = list(map(key, header)) or [""] * width
        self.names = [printable(text_of(name).strip()) or str(n + 1) for n, name in enumerate(header or self.keys)]
        filled = ([cells[n] for cells in rows if n < len(cells) and text_of(cells[n]).strip()] for n in range(width))
        self.columns = list(filled)
        self.negatives = [n for n, name in enumerate(self.keys) if _NEGATIVES_NAME.fullmatch(name)]
        self.is_sts = not header and width == STS.width and _mostly(self.columns[STS.texts[0] - 1], _is_number)
        self.is_unscored = (source.options.label_column_name or "").lower() == NO_SCORES

    def find_texts(self) -> tuple[int, ...] | None:
        """Return the column of single texts, or a pair's two and then any of negatives, or None."""
        if asked := _stated_text_columns(self.source):
            chosen = [n for n in map(self._find_column, asked) if n is not None]
            return tuple(chosen) if len(set(chosen)) == len(asked) else None
        if named := _named_texts(self.header):
            return (*named, *(n for n in self.negatives if not _mostly(self.columns[n], _is_number)))
        if single := cols.columns_named(self.header, _SINGLE_TEXT_NAMES)[:1]:
            others = [self.columns[n] for n in self._unexplained(single)]
            # Beside another text it may be half of a pair, and beside labels it is data of another kind.
            return None if (any(map(_is_prose, others)) if self.is_unscored else others) else tuple(single)
        texts, rest = (STS.texts, []) if self.is_sts else ((0, 1), self.columns[2:])
        if self.header or len(self.columns) < 2 or len(rest) > 1 or any(map(_is_prose, rest)):
            return None
        return texts if all(_may_be_texts(self.columns[n]) for n in texts) else None

    def find_score(self, texts: tuple[int, ...]) -> int | None:
        """Return the column of scores, or None. Refuse one that holds classes, or may."""
        asked = self.source.options.label_column_name
        if self.is_unscored or (len(texts) == 1 and not asked):
            return None
        if asked and self._find_column(asked) in (None, *texts):
            raise InputError(f"{self.place}: no column {quoted(asked)} beside the texts. Fix --label_column_name.")
        if (found := self._find_column(asked) if asked else self._usual_score(texts)) is None:
            return None
        if len(texts) != 2:
            raise InputError(
                f"{self.place}: a score, as in column {quoted(self.names[found])}, goes with exactly two texts. "
                f"Name two with --text_column_name, or pass --label_column_name {NO_SCORES} to train without scores."
            )
        values = list(dict.fromkeys(map(text_of, self.columns[found])))
        is_score = asked or _SCORE_NAME.fullmatch(self.keys[found])
        if values and not (any(map(_is_number, values)) if is_score else _mostly(self.columns[found], _is_number)):
            raise _classes_error(self.source, self.names[found], values)
        if not is_score and (set(values) - {"-1"} == {"0", "1", "2"} or "hypothesis" in self.keys):
            raise self._doubtful_scores_error(found, "may number classes, such as entailment and contradiction")
        if not (asked or self.header) and len(values) == len(self.columns[found]) > 30 and "".join(values).isdecimal():
            raise self._doubtful_scores_error(found, "may number the rows")
        return found

    def _usual_score(self, texts: tuple[int, ...]) -> int | None:
        """Return the column whose name or place is that of scores. If there is none, refuse any that may hold them."""
        others = self._unexplained(texts)
        if self.is_sts and texts == STS.texts:
            return STS.score
        if not self.header and others == [2] and not _is_prose(self.columns[2]):
            return 2
        # A score inside an object, such as annotation.score, may be anyone's.
        own = [n for n in others if "." not in self.names[n] and not is_named_as_predictions(self.names[n])]
        labels = [n for n in own if _LABEL_NAME.fullmatch(self.keys[n])]
        scores = [n for n in labels if _SCORE_NAME.fullmatch(self.keys[n])]
        numeric = [n for n in others if _mostly(self.columns[n], _is_number)]
        found = (
            [n for n in scores if self.keys[n] == "score"]
            or scores
            or [n for n in labels if n in numeric]
            or labels[:1]
        )
        if len(found) > 1:
            names = " and ".join(quoted(self.names[n]) for n in found[:5])
            raise InputError(f"{self.place}: columns {names} may be the scores. Choose one with --label_column_name.")
        if self.source.options.text_column_name:  # the user has chosen among the texts
            others = [n for n in others if not _is_prose(self.columns[n], 3)]
        if others and not found:  # read without it, every pair would train as a match
            likeliest = max(others, key=lambda n: (bool(_SCORE_NAME.fullmatch(self.keys[n])), n in numeric, n))
            raise self._doubtful_scores_error(likeliest, "may say which pairs belong together")
        return found[0] if found else None

    def _unexplained(self, texts: Container[int]) -> list[int]:
        """List the columns that hold something, and are neither these texts nor named as ids or negatives."""
        ids = [n for n, name in enumerate(self.header) if _ID_NAME.fullmatch(key(name))]
        ids = [n for n in ids if self.keys[n] or n == 0]  # pandas writes its index first, without a name
        filled = [n for n, cells in enumerate(self.columns) if cells or _LABEL_NAME.fullmatch(self.keys[n])]
        return [n for n in filled if n not in texts and n not in ids + self.negatives]

    def _doubtful_scores_error(self, number: int, cause: str) -> InputError:
        name = self.names[number]
        return InputError(
            f"{self.place}: column {quoted(name)} {cause}. If it holds numbers, and higher means more alike, pass "
            f"--label_column_name {name}. Otherwise keep only the pairs that belong together, and pass "
            f"--label_column_name {NO_SCORES}."
        )

    def _find_column(self, option: str) -> int | None:
        number = cols.find_column(option, self.header)
        return number if number is not None and number < len(self.columns) else None


def _classes_error(source: Source, name: str, classes: list[str]) -> InputError:
    """Build the error for a column of labels that holds classes and not scores."""
    return InputError(
        f"{source.name}: column {quoted(name)} holds classes ({', '.join(quoted(text, 30) for text in classes[:3])}), "
        "not scores. Replace them with numbers, higher for more alike, or keep only the pairs that belong together "
        f"and pass --label_column_name {NO_SCORES}."
    )


class _PairTable(TableReader[T]):
    """Reads pairs from a table, or single texts from plain text."""

    columns = ColumnFinder(_pair_header, _pair_layout, _pair_layout_error)

    def read_file(self, source: Source) -> Iterator[T]:
        """Read a table of pairs or, under --format lines or document, single texts."""
        if source.options.format not in ("lines", "document"):
            return super().read_file(source)
        texts = source.file.lines() if source.options.format == "lines" else [source.file.whole()]
        rows = ((line, [text]) for line, text in enumerate(texts, start=1) if text.strip())
        return self.read_rows(rows, TextLayout([], 0, 1, (0,)), source, separator=None)


class PairReader(_PairTable[Pair]):
    """Reads each row as a pair with its score or negatives, or as a single text."""

    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> Pair:
        """Make a `Pair` of a row's texts, score and negatives."""
        negatives = [text for at in layout.negatives for text in _texts_in(cells[at]) if not is_gap(text)]
        first, *others = read_texts([*(cells[at] for at in layout.texts), *negatives], cells, source, line)
        score = None if layout.score is None else _parse_score(cells[layout.score], cells)
        second, hard = others[0] if others else None, others[1:] if layout.negatives else None
        return Pair(first, second, score, source.name, line, hard, source.id)

    def flatten(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterable[JsonValue]:
        """Give each value inside an object a key such as annotation.similarity."""
        return with_inner_cells(records)

    def split_layout(self, first: dict[str, Any], source: Source) -> TextLayout:
        """Return the columns of a run's held-out split of pairs, from its first record."""
        has_scores = "score" in first and (source.options.label_column_name or "").lower() != NO_SCORES
        texts, negatives = (0, 1) if "sentence2" in first else (0,), (3,) if "negatives" in first else ()
        header = ["sentence1", "sentence2", "score", "negatives"]
        return TextLayout(header, 0, len(header), texts, 2 if has_scores else None, negatives)

    def check_features(self, layout: TextLayout, features: dict[str, Any], source: Source) -> None:
        """Refuse classes as scores unless their numbers rise with likeness. In GLUE's RTE, 0 is entailment."""
        if layout.header and layout.score is not None:
            names = class_names(features, column := layout.header[layout.score])
            counts_up = all(as_score(name) == number for number, name in enumerate(names))
            if not counts_up and not (len(names) == 2 and _UNLIKE_CLASS.fullmatch(key(names[0]))):
                raise _classes_error(source, column, names)


class UnlabelledPairReader(_PairTable[tuple[Pair, dict[str, Any]]]):
    """Reads each row as a pair to predict on, with its other fields as they are."""

    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> tuple[Pair, dict[str, Any]]:
        """Make a `Pair` of a row's texts, and return it with the row's other fields."""
        names = distinct_names(layout.header or [""] * layout.width)
        fields = {name: as_json(cells[at]) for at, name in enumerate(names) if at not in layout.texts}
        return PairReader().record(cells, replace(layout, negatives=()), source, line), fields


def _texts_in(cell: Any) -> list[Any]:
    """Return the items of a cell that holds a list, or else the cell alone."""
    listed = cell if isinstance(cell, list) else as_list(cell)
    return [cell] if listed is None else listed


def _parse_score(cell: Any, cells: list[Any]) -> float:
    if (score := _as_number(cell)) is not None:
        return score
    if not text_of(cell).strip():
        raise BadRow("missing scores", f"{quote_row(cells)} has no score", "Give it one")
    raise BadRow("invalid scores", f"the score {quoted(text_of(cell))} is not a number")


def _example_header(head: list[Row], source: Source) -> Row:
    """Find the row that names a source and a target, or else whatever header a table of pairs would have."""
    by_number = all(name and name.isdigit() for name in _stated_source_and_target(source))
    rows = [] if by_number else _rows_of_several_cells(head)
    line, names = find_header(rows, lambda row: all(_source_and_target_columns(row[1], source)))
    return (line, names) if names else _pair_header(head, source)


def _example_layout(head: list[Row], source: Source, header: list[str] | None = None) -> TextLayout | None:
    """Find the columns of the source and the target, or return None. Refuse where several fit one side."""
    line, names = (0, header) if header is not None else _example_header(head, source)
    width = len(names) or cols.usual_width([cells for _, cells in head])
    sources, targets = _source_and_target_columns(names, source)
    if not (sources and targets) or sources == targets or max(*sources, *targets) >= width:
        return None
    for side, found in (("source", sources), ("target", targets)):
        if len(found) > 1:
            example = ",".join(printable(names[at]) if names else str(at + 1) for at in (sources[0], targets[0]))
            raise InputError(
                f"{source.place(line or head[0][0])}: columns {' and '.join(quoted(names[at]) for at in found)} "
                f"may each be the {side}. Choose one, as in --text_column_name {example}, or join them."
            )
    stated = _stated_source_and_target(source)
    if line and names and not cols.columns_named(names, SOURCE_NAMES) and all(map(str.isdigit, map(str, stated))):
        source.add_repair(line, "first rows taken for a header", ", ".join(names))
    layout = TextLayout(names, line, width, (sources[0], targets[0]))
    if not any(stated):
        _warn_of_other_texts([cells for number, cells in head if number > line], layout, source)
    return layout


def _example_layout_error(head: list[Row], source: Source, header: list[str] | None = None) -> InputError:
    """Build the error for rows in which no source and target were found."""
    line, cells = next((row for row in head if row[1]), (None, []))
    if line is None:
        return InputError(f"{source.name} holds no examples. Check that it is the right file.")
    asked = ",".join(filter(None, _stated_source_and_target(source)))
    cause = f"found no two columns for {quoted(asked)}" if asked else "no names tell the source from the target"
    return InputError(f"{source.place(line)}: {cause} among {list_cells(header or cells)}. {_HOW_TO_STATE_COLUMNS}")


def _warn_of_other_texts(rows: list[list[Any]], layout: TextLayout, source: Source) -> None:
    """Warn of columns of text that are not read, such as the passage that a question needs."""
    for at, name in enumerate(layout.header):
        texts = [cell for cells in rows for cell in cells[at : at + 1] if isinstance(cell, str)]
        if at not in layout.texts and (_is_prose(texts, 3) or key(name) == "prefix"):
            read = " to ".join(quoted(layout.header[chosen]) for chosen in layout.texts)
            detail = f"{quoted(name)}. It reads {read}; see --text_column_name"
            source.findings.add("warning", "columns of text that are left out", source.place(None), detail)


def _stated_source_and_target(source: Source) -> list[str | None]:
    """Return the source's column and the target's as the options state them, with None for one that they do not."""
    options = source.options
    stated = (options.text_column_name or "").split(",") + (options.label_column_name or "").split(",")
    names = [name.strip() or None for name in stated]
    if len(names) == 3 and all(names[:2]) and not options.label_column_name:
        return names[:2]
    if len(names) != 2:
        raise InputError(f"--task text2text reads two columns. {_HOW_TO_STATE_COLUMNS}")
    return names


def _source_and_target_columns(header: list[Any], source: Source) -> tuple[list[int], list[int]]:
    """Return the columns that may be the source, and those that may be the target."""
    asked = _stated_source_and_target(source)
    stated = [cols.find_column(name, header) if name else None for name in asked]
    by_name = (
        cols.columns_named(header, SOURCE_NAMES),
        cols.columns_named(header, TARGET_NAMES) or cols.columns_named(header, ("label",)),
    )
    sources, targets = (
        ([] if column is None else [column]) if name else [at for at in found if at not in stated]
        for name, column, found in zip(asked, stated, by_name, strict=True)
    )
    return sources, targets


class ExampleReader(TableReader[Example]):
    """Reads each row as a source and its target."""

    columns = ColumnFinder(_example_header, _example_layout, _example_layout_error)

    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> Example:
        """Make an `Example` of a row's source and target, and warn of a spreadsheet's error in either."""
        text, target = read_texts((cells[at] for at in layout.texts), cells, source, line)
        for error in filter(_SPREADSHEET_ERROR.fullmatch, (text, target)):
            source.findings.add("warning", "texts that are a spreadsheet's error", source.place(line), quoted(error))
        return Example(text, target, source.name, line, source.id)

    def flatten(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterator[JsonValue]:
        """Give each text inside an object a key such as translation.en, and replace each class by its name."""
        classes = {column: dict(enumerate(names)) for column in features if (names := class_names(features, column))}
        for line, record in with_inner_cells(records):
            if isinstance(record, dict):
                record |= {name: its.get(record[name]) for name, its in classes.items() if type(record[name]) is int}
            yield line, record
