"""Read a list of names and patterns, which is a table or spaCy's JSON Lines, and find them in raw text.

Names and text are cut into words alike, and matched in one pass by an Aho-Corasick automaton. So the time grows with
the text and not with the list, and the spaces between words and around punctuation do not matter.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import regex  # for its timeout, and since its \w includes accents and vowel signs

from ner_trainer.config import parse_label_map
from ner_trainer.console import counted, log
from ner_trainer.data.files import Row, TextFile, is_json, read_values
from ner_trainer.data.records import MAX_EXAMPLES_SHOWN, BadRow, printable, quoted, without_surrogates
from ner_trainer.data.segmentation import INVISIBLE, UNSPACED
from ner_trainer.data.sheets import FormattedValue, Table, csv_table, is_workbook, list_sheets
from ner_trainer.data.spans import Span, outermost, overlapping_pairs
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


# The time that one pattern may take on one text. An ordinary pattern needs a fiftieth of it, or less.
PATTERN_SECONDS = 5.0
PATTERN_SECONDS_PER_CHARACTER = 2e-5
NO_TYPE = "O"  # of a match that is no entity, but still hides the shorter matches that it overlaps

_LETTER = rf"[^\W{UNSPACED}]"
# A run of letters and digits, or any other one character with its accents. A soft hyphen does not end a word.
_WORD = regex.compile(rf"({_LETTER}+(?:\xad{_LETTER}+)*|[^\s\x1c-\x1f{INVISIBLE}]\p{{M}}*)")
INSIDE_A_WORD = "|".join(
    (
        rf"(?<={_LETTER}\xad?)\xad?{_LETTER}",
        r"\p{M}",
        r"(?<=\d)[.,:]\d|(?<=\d[.,:])\d",  # 3.5
        r"(?<=n)['’]t\b|(?<=n['’])t\b|(?<=\bO)['’]\p{Lu}|(?<=\bO['’])\p{Lu}",  # Don't, O'Brien
        r"(?<=\p{Lu})&\p{Lu}|(?<=\p{Lu}&)\p{Lu}",  # AT&T
        r"(?<=\b\p{Lu})(?:\+\+|\#)",  # C++
    )
)
_EDGE = f"(?-i:(?!{INSIDE_A_WORD}))"
_AT_EDGE = regex.compile(_EDGE)
# Editors replace what was typed by these, so a list and a text often differ in them.
_PLAIN_PUNCTUATION = str.maketrans("’‘ʼ“”‐‑‒–", "'''\"\"----", "\xad")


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


class _Name(NamedTuple):
    """One of the names that have the same words but for case."""

    length: int  # in words
    cased: tuple[tuple[int, str], ...]  # the number and the spelling of each word whose case must match
    type: str


def new_automaton(needed_by: str) -> Any:
    """Return an empty Aho-Corasick automaton, or explain that its package is missing."""
    try:
        import ahocorasick  # type: ignore[import-not-found]
    except ImportError:  # a machine that only runs an exported model may lack it
        raise InputError(f"{needed_by} needs a package that is not installed. Run: pip install pyahocorasick") from None
    return ahocorasick.Automaton()


class Terms:
    """Names and regular expressions with their entity types, ready to be matched."""

    def __init__(self, terms: Iterable[Term], label_map: str | None = None) -> None:
        """Index the terms, with their types renamed or dropped by `label_map`."""
        self._names = new_automaton("--terms")
        self._patterns: dict[tuple[str, str], tuple[regex.Pattern[str], Term]] = {}
        self._name_count = 0
        self._ambiguous: dict[tuple[str, object], Term] = {}  # for each such name, the row that gave it a second type
        self._warned_of_tie = False
        self._files: dict[Path, int] = {}  # that `read` took them from, with the times of their last changes
        new_types, spellings = parse_label_map(label_map), dict[str, Term]()
        for term in terms:
            if term.type in new_types:
                term = term._replace(type=new_types[term.type])
            if (first := spellings.setdefault(term.type.casefold(), term)).type != term.type:
                raise InputError(
                    f"{term.place}: the type {quoted(term.type)} is spelt {quoted(first.type)} in {first.place}. "
                    "Spell them alike."
                )
            if term.is_pattern:
                self._patterns.setdefault((term.text, term.type), (_compile(term), term))
            else:
                self._add_name(term, first.type)
        self._names.make_automaton()
        self.types: set[str] = {name.type for names in self._names.values() for name in names}
        self.types = (self.types | {name for _, name in self._patterns}) - {NO_TYPE}
        self._warn_of_ambiguous_names()

    @classmethod
    def read(cls, paths: Sequence[str], label_map: str | None = None) -> "Terms":
        """Read one or more lists as one. Refuse them if they are faulty, or could match nothing."""
        terms = cls(chain.from_iterable(map(read_terms, paths)), label_map)
        if not terms.types:
            raise InputError(
                f"--terms {', '.join(paths)} leaves nothing to match: each term has two types, or the type O"
                f"{' under --label_map' if label_map else ''}. Give a term one type."
            )
        terms._files = {(file := Path(path).expanduser().absolute()): file.stat().st_mtime_ns for path in paths}
        return terms

    def unchanged_files(self) -> list[str]:
        """Return the files that these terms were read from, and refuse if reading them again might give others."""
        for file, changed in self._files.items():
            if not file.is_file() or file.stat().st_mtime_ns != changed:
                raise InputError(f"{file} has changed since the Tagger read its terms. Make the Tagger again.")
        return list(map(str, self._files))

    @classmethod
    def read_by_type(cls, paths: Sequence[str]) -> dict[str, "Terms"]:
        """Read lists as one `Terms` for each type, so that a name under two types is matched under both."""
        by_type: dict[str, list[Term]] = {}
        for term in chain.from_iterable(map(read_terms, paths)):
            by_type.setdefault(term.type, []).append(term)
        exceptions = by_type.pop(NO_TYPE, [])
        if not by_type:
            raise InputError(f"--terms {', '.join(paths)} leaves nothing to match: each term has the type O.")
        return {name: cls([*terms, *exceptions]) for name, terms in by_type.items()}

    def __len__(self) -> int:
        """Count the different names and patterns that can give an entity."""
        return self._name_count + sum(name != NO_TYPE for _, name in self._patterns)

    def find(self, text: str) -> list[Span]:
        """Return the matches in a text by character, in text order. Of those that overlap, the longest is kept."""
        return [span for span in _longest(self._matches(text)) if span.type != NO_TYPE]

    def find_all(self, text: str) -> list[Span]:
        """Return the matches in a text, also those that overlap. Only one inside a match of type O is left out."""
        pairs = overlapping_pairs(matches := self._matches(text))
        hidden = {inner for outer, inner, kind in pairs if kind == "nested" and outer.type == NO_TYPE}
        return [span for span in matches if span.type != NO_TYPE and span not in hidden]

    def _matches(self, text: str) -> list[Span]:
        """Return every place that a pattern or a name matches, with its type, which may be none."""
        types: dict[tuple[int, int], str] = {}
        for pattern, term in self._patterns.values():
            for place in _find_pattern(pattern, term, text):
                if types.setdefault(place, term.type) != term.type:
                    types[place] = self._leave_out_tie(term)
        types.update(self._find_names(text))  # a name says more about its words than a pattern does
        return [Span(*place, name) for place, name in types.items()]

    def _add_name(self, term: Term, entity_type: str) -> None:
        """Index a name. One that is already there under another type gets no type."""
        if term.tokens:
            words = [(word, is_cased) for token, is_cased in term.tokens for word in _split_name(token)]
        else:
            words = [(word, word != word.lower()) for word in _split_name(term.text)]
        if all(unicodedata.category(word[0])[0] in "PC" for word, _ in words):
            raise InputError(f"{term.place}: {quoted(term.text)} has no letter, digit or symbol. Delete the row.")
        key = _fold(" ".join(word for word, _ in words))
        cased = tuple((number, word) for number, (word, is_cased) in enumerate(words) if is_cased)
        names: tuple[_Name, ...] = self._names.get(key, ())
        if same := next((name for name in names if name.cased == cased), None):
            if same.type == entity_type:
                return
            self._ambiguous.setdefault((key, cased), term)
            self._name_count -= same.type != NO_TYPE
            names, entity_type = tuple(name for name in names if name is not same), NO_TYPE
        self._name_count += entity_type != NO_TYPE
        self._names.add_word(key, (*names, _Name(len(words), cased, entity_type)))

    def _find_names(self, text: str) -> Iterator[tuple[tuple[int, int], str]]:
        """Yield the place and the type of every listed name in a text, also of those that overlap."""
        if not len(self._names):
            return
        parts = _WORD.split(text)  # a gap, a word, a gap, and so on
        edges = list(accumulate(map(len, parts)))
        spaced = normalise(" ".join(parts[1::2]))
        del parts
        words, folded = spaced.split(" "), _fold(spaced)
        stop = position = 0  # the count of words up to this position in `folded`
        for last, names in self._names.iter(folded):
            stop, position = stop + folded.count(" ", position, last), last
            first = stop - names[0].length
            start, end = edges[2 * first], edges[2 * stop - 1]
            fitting = [name for name in names if all(words[first + number] == word for number, word in name.cased)]
            if fitting and _AT_EDGE.match(text, start) and _AT_EDGE.match(text, end):
                # "Apple" is the company and not the fruit, if the list has both.
                most = max(len(name.cased) for name in fitting)
                types = {name.type for name in fitting if len(name.cased) == most}
                yield (start, end), types.pop() if len(types) == 1 else NO_TYPE

    def _warn_of_ambiguous_names(self) -> None:
        """Say which names are listed under several types."""
        if rows := list(self._ambiguous.values()):
            shown = "; ".join(f"{quoted(term.text)} ({term.place})" for term in rows[:MAX_EXAMPLES_SHOWN])
            log.warning(
                f"Not matching {counted(len(rows), 'name')} with more than one type, since only the context can tell "
                f"which is right: {shown}. To match such a name, list it under one type."
            )

    def _leave_out_tie(self, term: Term) -> str:
        """Return the type of words that patterns of two types match, which is none. Warn of it the first time."""
        if not self._warned_of_tie:
            self._warned_of_tie = True
            log.warning(
                f"{term.place}: the pattern {quoted(term.text)} matches the same words as an earlier one of another "
                "type. Such matches are left out. To keep them, narrow one of the patterns."
            )
        return NO_TYPE


def normalise(text: str) -> str:
    """Return a text in NFC, with plain quotes and hyphens."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_PLAIN_PUNCTUATION)


def _split_name(name: str) -> list[str]:
    """Cut a name into normalised words, exactly as a text is cut."""
    return list(map(normalise, _WORD.findall(name)))


def _fold(spaced_words: str) -> str:
    """Return words as the automaton reads them: without case, and between spaces so that only whole words match."""
    return f" {spaced_words.replace('İ', 'i').casefold()} "  # casefold alone leaves a dot that no typed i has


def _compile(term: Term) -> regex.Pattern[str]:
    """Compile a pattern so that it starts and ends on word edges. Refuse one that is invalid or matches no text."""
    try:
        alone = regex.compile(term.text, cache_pattern=False)
        end_of_comment = "\n" if alone.flags & regex.VERBOSE else ""
        pattern = regex.compile(f"{_EDGE}(?:{term.text}{end_of_comment}){_EDGE}", regex.MULTILINE, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{term.place}: {quoted(term.text)} is not a valid regular expression ({error}). Fix it. If the column "
            "holds plain names, head it name."
        ) from None
    if any(start == end for probe in ("", "Aa 1.") for start, end in _run_pattern(alone, term, probe)):
        raise InputError(
            f"{term.place}: the pattern {quoted(term.text)} matches the empty string. Make it need a character, as "
            "with + in place of *."
        )
    return pattern


def _run_pattern(pattern: regex.Pattern[str], term: Term, text: str) -> list[tuple[int, int]]:
    """Return the places of all of a pattern's matches. One that runs out of time is refused, and never cut short."""
    seconds = PATTERN_SECONDS + PATTERN_SECONDS_PER_CHARACTER * len(text)
    try:
        return [match.span() for match in pattern.finditer(text, timeout=seconds)]
    except (TimeoutError, MemoryError):
        raise InputError(
            f"{term.place}: the pattern {quoted(term.text)} is too slow, and was stopped on a text of "
            f"{counted(len(text), 'character')}. Rewrite it so that it can match a text in only one way: a repeat "
            "inside a repeat, as in (\\w+ ?)+, is the usual cause."
        ) from None


def _find_pattern(pattern: regex.Pattern[str], term: Term, text: str) -> Iterator[tuple[int, int]]:
    """Yield the places of a pattern's matches, without any space at their ends."""
    for start, end in _run_pattern(pattern, term, text):
        if kept := text[start:end].lstrip():
            yield end - len(kept), end - len(kept) + len(kept.rstrip())


def _longest(spans: Iterable[Span]) -> Iterator[Span]:
    """Yield what `outermost` keeps, a run of overlapping spans at a time, since it holds each character in a set."""
    run, end = list[Span](), 0
    for span in sorted(spans):
        if span.start >= end:
            yield from outermost(run) if len(run) > 1 else run
            run = []
        run.append(span)
        end = max(end, span.end)
    yield from outermost(run)
