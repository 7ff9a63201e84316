"""MERGED."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from ner_trainer.data import columns as cols
from ner_trainer.data.columns import as_list, as_score, distinct_names, key, text_of
from ner_trainer.data.files import JsonValue, Row, as_json
from ner_trainer.data.formats.objects import class_names
from ner_trainer.data.label_columns import is_named_as_predictions
from ner_trainer.data.layout import MAX_COLUMNS, MAX_TITLE_ROWS
from ner_trainer.data.records import BadRow, Example, Pair, printable, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.tags import is_integer
from ner_trainer.data.text_tables import TableReader, TextLayout, inner_cells, is_gap, read_texts, shown
from ner_trainer.errors import InputError

# --- was data/pairs/layout.py
# Which columns of a table hold the texts and the score: as the options say, else by name, else by content.

NO_SCORES = "none"  # as --label_column_name

# As `columns.key` spells them, in order of preference.
_STEMS = ("sentence", "sent", "text", "question", "query", "word", "s", "q")
_NAMES = (
    *((stem + first, stem + second) for stem in _STEMS for first, second in ("12", "ab")),
    ("1string", "2string"),
    ("a", "b"),
)
_FIRST = ("anchor", "query", "question", "premise", "left", "source", "src")
_SECOND = ("positive", "pos", "answer", "passage", "hypothesis", "right", "target", "tgt", "document")
_ALONE = ("text", "texts", "sentence", "sentences", "sentence1")  # a single column
_SCORE = re.compile(r"(?!.*dis[st]).*(?:score|similarity|relatedness)s?|sim")
_LABEL = re.compile(r".*labels?|is(?:duplicate|paraphrase|similar|match)|duplicate|quality|rating|relevance|gold")
_VERDICT = re.compile(r"(?:no[nt]?.?)?(?:entail|contradict|paraphrase|duplicate|similar|match)\w*", re.IGNORECASE)
_CATEGORY = re.compile(  # the name of a column of a few words that says nothing of likeness
    r"""(?!same|is[_ ])(?:.*[\W_])?
    (?:genre|topic|domain|category|subject|section|lang|language|locale|country|source|origin|split|subset|(?:data)?set
    |file|corpus|type|level|title|product|intent|author|annotator|user|name|date|id)s?\d?""",
    re.IGNORECASE | re.VERBOSE,
)
_NEGATIVE = re.compile(r"(?:hard)?neg(?:ative)?s?\d*")
_ID = re.compile(r"|unnamed\d+|.*(?:id|idx|index)\d?|indexlevel\d|no|nr|row")
_CODE = re.compile(r"(?=.*\d)[!-~]+")
_NAME = re.compile(r"\s*(?:[^\W\d]\w*(?:[ -]\w+)?)?\s*")


def find_pair_layout(head: list[Row], source: Source, header: list[str] | None = None) -> TextLayout | None:
    """None if these rows have no columns of text. `header` is for formats that name their own columns."""
    line, names = (0, header) if header is not None else header_row(head, source)
    rows = [cells for number, cells in head if number > line and cells and cells != names]
    width = len(names) or cols.usual_width(rows)
    if not rows or not 1 <= width <= MAX_COLUMNS:
        return None
    table = _Columns(rows, names, width, source, next(number for number, cells in head if cells))
    if (texts := table.texts()) is None:
        return None
    if line and names and len(texts) > 1 and not _named_texts(names) and not source.options.text_column_name:
        source.repair(line, "first rows taken for a header", ", ".join(names))
    if not line and not names and width > 2:  # under two columns, a lone cell is as likely half a pair as a title
        line = next(number for number, cells in head if len(cells) > 1) - 1
    return TextLayout(names, line, width, texts[:2], table.score(texts), texts[2:])


def no_pair_layout(head: list[Row], source: Source, header: list[str] | None = None) -> InputError:
    line, cells = next((row for row in head if row[1]), (None, []))
    if line is None or (header is None and header_row(head, source)[0] == max(n for n, row in head if row)):
        return InputError(f"{source.name} holds no pairs. Check that it is the right file.")
    asked = f" for {quoted(name)}" if (name := source.options.text_column_name) else ""
    return InputError(
        f"{source.place(line)}: found no two columns of text{asked} among "
        f"{', '.join(quoted(text_of(cell), 30) for cell in (header or cells)[:12])}. Name or number them, as in "
        "--text_column_name 1,2. For one text a line, pass --format lines, and for words and their tags, --task ner."
    )


def is_label_name(name: str) -> bool:
    return bool(_SCORE.fullmatch(cols.key(name)) or _LABEL.fullmatch(cols.key(name)))


def header_row(head: list[Row], source: Source) -> tuple[int, list[Any]]:
    asked = [name for name in _asked_texts(source) if not name.isdigit()]
    rows = [(line, list(map(text_of, cells))) for line, cells in head if len(cells) > 1]
    for line, cells in rows[:MAX_TITLE_ROWS]:
        named = _named_texts(cells) or (asked and all(cols.chosen(name, cells) is not None for name in asked))
        if named and not any(map(_is_number, cells)):  # in a list of words, "question,answer,8.5" is data
            return line, cells
    line, cells = next((row for row in head if row[1]), (0, []))
    if len(cells) == 1 and cols.named(cells, (*_ALONE, *map(cols.key, asked))):
        return line, cells
    if not rows:
        return 0, []
    line, cells = rows[0]
    if cells[not cells[0] :] in (["0", "1"], ["0", "1", "2"]):  # pandas numbers the columns that have no names
        return line, []
    return (line, cells) if _are_names(cells, [cells for _, cells in rows[1:]]) else (0, [])


def _are_names(cells: list[str], rows: list[list[str]]) -> bool:
    """Short words, of which one is a usual name, or which stand above numbers or longer texts."""
    if not all(map(_NAME.fullmatch, cells)) or any(map(_is_number, cells)):
        return False
    if cols.named(cells, (*cols.TEXT_NAMES, *cols.TAG_NAMES, "score")):
        return True
    below = [[row[n] for row in rows if n < len(row)] for n, name in enumerate(cells) if name]
    return any(_mostly(column, _is_number) for column in below) or (
        all(len(name.split()) < 2 for name in cells) and any(is_prose(column, 3) for column in below)
    )


def _asked_texts(source: Source) -> list[str]:
    names = [name.strip() for name in (source.options.text_column_name or "").split(",")]
    if source.options.text_column_name and (not all(names) or len(set(names)) < len(names)):
        raise InputError("--text_column_name takes different columns, as in question,answer or 1,2.")
    return names if all(names) else []


def _named_texts(header: list[Any]) -> tuple[int, int] | None:
    keys = list(map(cols.key, header))
    for first, second in (*_NAMES, *((first, second) for first in _FIRST for second in _SECOND)):
        if first in keys and second in keys:
            return keys.index(first), keys.index(second)
    return None


def _mostly(column: list[Any], test: Callable[[Any], object]) -> bool:
    return sum(bool(test(cell)) for cell in column) > len(column) / 2


def _is_number(cell: Any) -> bool:
    return as_score(cell) is not None


def is_prose(column: list[Any], words: int = 2) -> bool:
    """In scripts without spaces, a few characters are a few words."""
    return _mostly(column, lambda cell: len(re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|\S+", text_of(cell))) >= words)


class _Columns:
    def __init__(self, rows: list[list[Any]], header: list[Any], width: int, source: Source, line: int) -> None:
        self.header, self.source, self.place = header, source, source.place(line)
        self.keys = list(map(cols.key, header)) or [""] * width
        filled = ([cells[n] for cells in rows if n < len(cells) and text_of(cells[n]).strip()] for n in range(width))
        self.columns = list(filled)
        self.numbers = [n for n, column in enumerate(self.columns) if _mostly(column, _is_number)]
        self.labels = [
            n
            for n, name in enumerate(header)
            if is_label_name(text_of(name)) or is_label_name(text_of(name).rpartition(".")[2])
        ]
        self.words = [
            number
            for number, column in enumerate(self.columns)
            if _mostly(column, lambda cell: isinstance(cell, str))
            and number not in (*self.numbers, *self.labels)
            and not (header and re.fullmatch(r"|id|index|idx", self.keys[number]))
        ]

    def texts(self) -> tuple[int, ...] | None:
        """One column, or a pair's two and then any of negatives."""
        if asked := _asked_texts(self.source):
            chosen = [n for n in map(self._chosen, asked) if n is not None]
            return tuple(chosen) if len(set(chosen)) == len(asked) else None
        negatives = [n for n, key in enumerate(self.keys) if _NEGATIVE.fullmatch(key) and n not in self.numbers]
        by_name = _named_texts(self.header)
        if not by_name and any(map(self._holds_tags, self.words)):
            return None
        varied = [n for n in self.words if n not in negatives and not self._holds_classes(n)]
        prose = [n for n in varied if is_prose(self.columns[n])]
        texts = list(by_name or (prose if len(prose) > 1 else [n for n in varied if not self._holds_ids(n)]))
        if not self.labels and self.source.options.role != "predicted":  # else a third text is a remark
            texts += [n for n in prose if n not in texts]
        if len(texts) > 2:
            names = [self._name(n) for n in texts]
            raise InputError(
                f"{self.place}: columns {', '.join(map(quoted, names[:6]))} all hold texts, and a pair has two. "
                f"Choose them, as in --text_column_name {names[0]},{names[1]}. Any more that you name are negatives."
            )
        if len(texts) == 1 and self.keys[texts[0]] in _ALONE:  # beside labels it is data of another kind
            others = set(range(len(self.keys))) - {*texts}
            is_alone = self.source.options.label_column_name == NO_SCORES or all(
                _ID.fullmatch(self.keys[n]) for n in others
            )
            return tuple(texts) if is_alone else None
        return (*texts, *negatives) if len(texts) == 2 else None

    def score(self, texts: tuple[int, ...]) -> int | None:
        asked = self.source.options.label_column_name
        if (asked or "").lower() == NO_SCORES or (len(texts) == 1 and not asked):
            return None
        if asked and self._chosen(asked) in (None, *texts):
            raise InputError(f"{self.place}: no column {quoted(asked)} beside the texts. Fix --label_column_name.")
        found = self._chosen(asked) if asked else self._likely_score(texts)
        if found is None:
            return None
        if len(texts) != 2:
            raise InputError(
                f"{self.place}: a score, as in column {quoted(self._name(found))}, goes with exactly two texts. "
                f"Name two with --text_column_name, or pass --label_column_name {NO_SCORES} to train without scores."
            )
        values = list(dict.fromkeys(map(text_of, self.columns[found])))
        is_score = asked or _SCORE.fullmatch(self.keys[found])
        if values and found not in self.numbers and not (is_score and any(map(_is_number, values))):
            raise not_scores(self.source, self._name(found), values)
        if not is_score and (set(values) - {"-1"} == {"0", "1", "2"} or "hypothesis" in self.keys):
            raise self._doubt(found, "may number classes, such as entailment and contradiction")
        return found

    def _likely_score(self, texts: tuple[int, ...]) -> int | None:
        inner = [n for n in self.labels if "." in self._name(n) and is_label_name(self._name(n).rpartition(".")[2])]
        doubtful = [n for n in self.labels if n in inner or is_named_as_predictions(self.header[n])]
        if doubtful and set(self.labels) <= {*doubtful, *texts}:
            raise self._doubt(doubtful[0], "may or may not be the scores")
        if labels := [n for n in self.labels if n not in (*texts, *doubtful)]:
            scores = [n for n in labels if _SCORE.fullmatch(self.keys[n])]
            exact = [n for n in scores if self.keys[n] == "score"]
            return self._only(exact or scores or [n for n in labels if n in self.numbers] or labels[:1])
        numbers = [n for n in self.numbers if n not in texts and not self._is_index(n, n < min(texts))]
        if numbers and self.header:
            raise self._doubt(numbers[-1], "holds numbers, and its name does not say that they are scores")
        if numbers:  # a year may stand beside them
            return self._only(
                [n for n in numbers if re.search(r"[.,]", "".join(map(text_of, self.columns[n])))] or numbers
            )
        # Words beside the texts may be labels, and then not every pair belongs together.
        others = [n for n in self.words if n not in texts and not is_prose(self.columns[n], 3)]
        if self.header:
            return next(filter(self._may_hold_verdicts, others), None)
        return next((n for n in others if not self._holds_ids(n)), None)

    def _only(self, candidates: list[int]) -> int:
        if len(candidates) > 1:
            names = " and ".join(quoted(self._name(n)) for n in candidates[:5])
            raise InputError(f"{self.place}: columns {names} may be the scores. Choose one with --label_column_name.")
        return candidates[0]

    def _doubt(self, number: int, cause: str) -> InputError:
        return InputError(
            f"{self.place}: column {quoted(self._name(number))} {cause}. If higher means more alike, pass "
            f"--label_column_name {self._name(number)}. Otherwise keep only the pairs that belong together, and pass "
            f"--label_column_name {NO_SCORES}."
        )

    def _chosen(self, option: str) -> int | None:
        number = cols.chosen(option, self.header)
        return number if number is not None and number < len(self.columns) else None

    def _name(self, number: int) -> str:
        return printable(text_of(self.header[number]).strip() if self.header else "") or str(number + 1)

    def _holds_tags(self, number: int) -> bool:
        column = self.columns[number][:200]
        integers = _mostly(column, lambda cell: all(map(is_integer, cols.sampled_tags(cell))))
        return integers or cols.evidence(column) > 0.5

    def _holds_classes(self, number: int) -> bool:
        column = self.columns[number]
        return len(set(map(text_of, column))) <= len(column) / 10 and not is_prose(column)

    def _may_hold_verdicts(self, number: int) -> bool:
        values = set(map(text_of, self.columns[number]))
        is_few = 2 <= len(values) <= min(3, max(2, len(self.columns[number]) / 2))
        return any(map(_VERDICT.fullmatch, values)) or (is_few and not _CATEGORY.fullmatch(self._name(number)))

    def _holds_ids(self, number: int) -> bool:
        return _mostly(self.columns[number], lambda cell: _CODE.fullmatch(text_of(cell)))

    def _is_index(self, number: int, leading: bool) -> bool:
        cells = [text_of(cell).strip() for cell in self.columns[number]]
        if self.header:  # "valid" ends as "qid" does
            return bool(_ID.fullmatch(self.keys[number])) and (len(cells) < 10 or len(set(cells)) > 2)
        if not all(map(str.isdecimal, cells)):
            return False
        values = [as_score(cell) or 0 for cell in cells]
        distinct = len(set(values)) == len(values)
        return (distinct and len(values) > 30) or (
            leading and (max(values) > 100 or (distinct and values == sorted(values)))
        )


def not_scores(source: Source, name: str, classes: list[str]) -> InputError:
    return InputError(
        f"{source.name}: column {quoted(name)} holds classes ({', '.join(quoted(text, 30) for text in classes[:3])}), "
        "not scores. Replace them with numbers, higher for more alike, or keep only the pairs that belong together "
        f"and pass --label_column_name {NO_SCORES}."
    )


# --- was data/pairs/reader.py
# Pairs of texts, perhaps with a score or with hard negatives, and single texts.

_UNLIKE = re.compile(r"no.*|un.*|dis.*|neg.*|irrelevant|different|false")  # the name of class 0, of two

T = TypeVar("T")


class _PairTable(TableReader[T]):
    header_row, find_layout = staticmethod(header_row), staticmethod(find_pair_layout)
    no_layout = staticmethod(no_pair_layout)

    def read_file(self, source: Source) -> Iterator[T]:
        if source.options.format not in ("lines", "document"):
            return super().read_file(source)
        texts = source.file.lines() if source.options.format == "lines" else [source.file.whole()]
        rows = ((line, [text]) for line, text in enumerate(texts, start=1) if text.strip())
        return self.read_rows(rows, TextLayout([], 0, 1, (0,)), source, cut_at=None)


class PairReader(_PairTable[Pair]):
    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> Pair:
        return _pair(cells, layout, source, line)

    def flattened(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterable[JsonValue]:
        return map(_with_inner_labels, records)

    def split_layout(self, first: dict[str, Any], source: Source) -> TextLayout:
        has_scores = "score" in first and (source.options.label_column_name or "").lower() != NO_SCORES
        texts, negatives = (0, 1) if "sentence2" in first else (0,), (3,) if "negatives" in first else ()
        header = ["sentence1", "sentence2", "score", "negatives"]
        return TextLayout(header, 0, len(header), texts, 2 if has_scores else None, negatives)

    def check_features(self, layout: TextLayout, features: dict[str, Any], source: Source) -> None:
        """The numbers of classes are scores only where they rise with likeness. In GLUE's RTE, 0 is entailment."""
        if layout.header and layout.score is not None:
            names = class_names(features, column := layout.header[layout.score])
            counts_up = all(as_score(name) == number for number, name in enumerate(names))
            if not counts_up and not (len(names) == 2 and _UNLIKE.fullmatch(key(names[0]))):
                raise not_scores(source, column, names)


class RowsOfPairs(_PairTable[tuple[Pair, dict[str, Any]]]):
    """For predicting: each pair's texts, and its other fields as they are."""

    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> tuple[Pair, dict[str, Any]]:
        names = distinct_names(layout.header or [""] * layout.width)
        fields = {name: as_json(cells[at]) for at, name in enumerate(names) if at not in layout.texts}
        return _pair(cells, replace(layout, negatives=()), source, line), fields


def _pair(cells: list[Any], layout: TextLayout, source: Source, line: int) -> Pair:
    negatives = [text for at in layout.negatives for text in _one_or_several(cells[at]) if not is_gap(text)]
    first, *others = read_texts([*(cells[at] for at in layout.texts), *negatives], cells, source, line)
    score = None if layout.score is None else _score(cells[layout.score], cells)
    second, hard = others[0] if others else None, others[1:] if layout.negatives else None
    return Pair(first, second, score, source.name, line, hard, source.id)


def _one_or_several(cell: Any) -> list[Any]:
    listed = cell if isinstance(cell, list) else as_list(cell)
    return [cell] if listed is None else listed


def _with_inner_labels(value: JsonValue) -> JsonValue:
    """A score inside an object becomes a column, named as in annotation.similarity."""
    line, record = value
    if not isinstance(record, dict):
        return value
    return line, record | {name: cell for name, (key, cell) in inner_cells(record).items() if is_label_name(key)}


def _score(cell: Any, cells: list[Any]) -> float:
    if (score := as_score(cell)) is not None:
        return score
    if not text_of(cell).strip():
        raise BadRow("missing scores", f"{shown(cells)} has no score", "Give it one")
    raise BadRow("invalid scores", f"the score {quoted(text_of(cell))} is not a number")


# --- was data/pairs/ordered.py
# Sources and their targets. The columns are found by name or stated, and never by their order or their content.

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
_STATE_THEM = "Name or number the source and then the target, as in --text_column_name SOURCE,TARGET."


class ExampleReader(TableReader[Example]):
    def header_row(self, head: list[Row], source: Source) -> tuple[int, list[Any]]:
        rows = [(line, list(map(text_of, cells))) for line, cells in head if len(cells) > 1]
        by_number = all(name and name.isdigit() for name in _asked(source))
        for line, cells in () if by_number else rows[:MAX_TITLE_ROWS]:
            if all(_candidates(cells, source)):
                return line, cells
        return header_row(head, source)

    def find_layout(self, head: list[Row], source: Source, header: list[str] | None = None) -> TextLayout | None:
        line, names = (0, header) if header is not None else self.header_row(head, source)
        width = len(names) or cols.usual_width([cells for _, cells in head])
        sources, targets = _candidates(names, source)
        if not (sources and targets) or sources == targets or max(*sources, *targets) >= width:
            return None
        for side, found in (("source", sources), ("target", targets)):
            if len(found) > 1:
                example = ",".join(printable(names[at]) if names else str(at + 1) for at in (sources[0], targets[0]))
                raise InputError(
                    f"{source.place(line or head[0][0])}: columns {' and '.join(quoted(names[at]) for at in found)} "
                    f"may each be the {side}. Choose one, as in --text_column_name {example}, or join them."
                )
        if line and names and not cols.named(names, SOURCE_NAMES) and all(map(str.isdigit, map(str, _asked(source)))):
            source.repair(line, "first rows taken for a header", ", ".join(names))
        layout = TextLayout(names, line, width, (sources[0], targets[0]))
        if not any(_asked(source)):
            _warn_of_other_texts([cells for number, cells in head if number > line], layout, source)
        return layout

    def no_layout(self, head: list[Row], source: Source, header: list[str] | None = None) -> InputError:
        line, cells = next((row for row in head if row[1]), (None, []))
        if line is None:
            return InputError(f"{source.name} holds no examples. Check that it is the right file.")
        asked = ",".join(filter(None, _asked(source)))
        cause = f"found no two columns for {quoted(asked)}" if asked else "no names tell the source from the target"
        listing = ", ".join(quoted(text_of(cell), 30) for cell in (header or cells)[:12])
        return InputError(f"{source.place(line)}: {cause} among {listing}. {_STATE_THEM}")

    def record(self, cells: list[Any], layout: TextLayout, source: Source, line: int) -> Example:
        text, target = read_texts((cells[at] for at in layout.texts), cells, source, line)
        for error in filter(_SPREADSHEET_ERROR.fullmatch, (text, target)):
            source.findings.add("warning", "texts that are a spreadsheet's error", source.place(line), quoted(error))
        return Example(text, target, source.name, line, source.id)

    def flattened(self, records: Iterable[JsonValue], features: dict[str, Any]) -> Iterator[JsonValue]:
        """A text inside an object is named as in translation.en, and a class goes by its name."""
        classes = {column: dict(enumerate(names)) for column in features if (names := class_names(features, column))}
        for line, record in records:
            if isinstance(record, dict):
                record = record | {name: cell for name, (_, cell) in inner_cells(record).items()}
                record |= {name: its.get(record[name]) for name, its in classes.items() if type(record[name]) is int}
            yield line, record


def _warn_of_other_texts(rows: list[list[Any]], layout: TextLayout, source: Source) -> None:
    """Such as a question's passage, without which there is nothing to learn."""
    for at, name in enumerate(layout.header):
        texts = [cell for cells in rows for cell in cells[at : at + 1] if isinstance(cell, str)]
        if at not in layout.texts and (is_prose(texts, 3) or cols.key(name) == "prefix"):
            read = " to ".join(quoted(layout.header[chosen]) for chosen in layout.texts)
            detail = f"{quoted(name)}. It reads {read}; see --text_column_name"
            source.findings.add("warning", "columns of text that are left out", source.place(None), detail)


def _asked(source: Source) -> list[str | None]:
    """The source's column and the target's, where the options state them."""
    options = source.options
    stated = (options.text_column_name or "").split(",") + (options.label_column_name or "").split(",")
    names = [name.strip() or None for name in stated]
    if len(names) == 3 and all(names[:2]) and not options.label_column_name:
        return names[:2]
    if len(names) != 2:
        raise InputError(f"--task text2text reads two columns. {_STATE_THEM}")
    return names


def _candidates(header: list[Any], source: Source) -> tuple[list[int], list[int]]:
    """The columns that may be the source, and those that may be the target."""
    asked = _asked(source)
    stated = [cols.chosen(name, header) if name else None for name in asked]
    by_name = cols.named(header, SOURCE_NAMES), cols.named(header, TARGET_NAMES) or cols.named(header, ("label",))
    sources, targets = (
        ([] if column is None else [column]) if name else [at for at in found if at not in stated]
        for name, column, found in zip(asked, stated, by_name, strict=True)
    )
    return sources, targets
