"""Readers of a word on each line: CoNLL, CoNLL-U, and WebAnno TSV 3, which INCEpTION also writes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, dropwhile, groupby, islice, pairwise
from typing import NamedTuple

from ner_trainer.console import counted
from ner_trainer.data.char_spans import DECLARED, CharSpan
from ner_trainer.data.columns import are_chunks, find_columns, key, several_labels_error, text_of, types_in
from ner_trainer.data.files import HEAD_ROWS, Line, Row, blocks
from ner_trainer.data.layout import DOCSTART, METADATA_COMMENT, find_layout, no_layout_error
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import UNKNOWN, BadRow, Sentence, as_id, printable, quoted
from ner_trainer.data.rows import RowReader
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.data.spans import split_prefix
from ner_trainer.data.tags import is_explicit_tag, without_unknown
from ner_trainer.errors import InputError

_WORD_OF_A_TYPE = re.compile(r"\(?[^\W\d][\w&/'),-]*|[&/]")  # no number, and no comment
_RANGE_ID = re.compile(r"\d+[-.]\d+")  # CoNLL-U's id of a contraction, whose words follow, or of an unspoken word

_CONLLU_COLUMNS = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_DECLARED_COLUMNS = re.compile(r"^# *global\.columns *=(.*)", re.MULTILINE)
_TEN_COLUMNS = re.compile(r"^1(?:\t[^\t\n]+){5}\t[\d_-]+(?:\t[^\t\n]+){3}[\t ]*$", re.MULTILINE)
_COMMENT_OR_RANGE = re.compile(r"#|\d+[-.]\d+\t")
_NUMBERED_ENTITY = re.compile(r"\w+_\d+(?:-\w+_\d+)*|\d+(?::\w+)?(?:;.*)?")  # NameTag's ORG_1-LOC_2, RONEC's 1;2:GPE
_MISC_ITEM = re.compile(r"([^|=]+)=([^|]*(?:\|[BIESLU]-[^|=]+(?![^|]))*)")  # with any tags stacked after it
_NAMED_TAG = re.compile(r"[\t|]([\w:]*?(?i:ne)[\w:]*)=(B-[^|\s]+)")
_UNFILLED = ("", "_", "*")


FORMAT = "#FORMAT=WebAnno"
_LAYER = re.compile(r"#T_(SP|CH|RL)=([^|]+)\|?(.*)")
_ROW = re.compile(r"\d+-\d+(?P<part>\.\d+)?\t(?P<start>\d{1,12})-(?P<end>\d{1,12})\t(?P<word>[^\t]*)")
_ANNOTATION = re.compile(r"(?=[^|])((?:\\.|[^|])*?)(?:\[(\d+)\])?(?:\||$)")  # its value, and its id if it needs one
_GRAMMAR = re.compile(r"(?:de\.tudarmstadt\.ukp|org\.dkpro)\..*(?<!\.NamedEntity)")  # built-in layers but NamedEntity


def is_conll(source: Source) -> bool:
    """Accept any file, since CoNLL is the format of last resort."""
    return True


def read_conll(source: Source) -> Iterator[Sentence]:
    """Read CoNLL, whose columns are divided by tabs or spaces."""
    tabbed = [line.rstrip().split("\t") for line in islice(source.file.lines(), HEAD_ROWS) if "\t" in line.strip()]
    # Runs of tabs either align the columns, or enclose empty ones.
    aligned = len({sum(map(bool, cells)) for cells in tabbed}) < len(set(map(len, tabbed)))
    rows: Iterator[Row] = dropwhile(lambda row: not row[1], _conll_rows(source.file.lines(), aligned))
    first = list(islice(rows, HEAD_ROWS))
    words = [cells for _, cells in first if len(cells) > 1 and DOCSTART not in cells and cells[0][:1] != "#"]
    rows = chain(first, rows) if tabbed else _join_spaced_types(chain(first, rows), words)
    if sum(cells[0].isdecimal() for cells in words) > len(words) / 2 and min(map(len, words)) > 2:  # they are numbered
        rows = _drop_range_rows(rows, source)
    return _read_word_rows(rows, source, "\t" if tabbed else " ")


def _conll_rows(lines: Iterable[str], aligned: bool) -> Iterator[Row]:
    """Split lines into numbered rows of cells. If the columns are `aligned`, a run of tabs counts as one."""
    for number, raw in enumerate(lines, start=1):
        line = (raw[1:] if raw.startswith("\ufeff#") else raw).rstrip()  # as where files were joined
        if "\t" in line:
            cells = line.split("\t")
            yield number, [cell for cell in cells if cell] if aligned else cells
        elif (line.startswith("```") and line[3:].isalnum()) or line == "```":  # the fence around pasted text
            yield number, []
        elif line.startswith(" ") and is_explicit_tag(line.lstrip()) and " " not in line.lstrip():
            yield number, ["", line.lstrip()]  # the word is a space
        else:
            cells = line.split(" ")  # not at no-break spaces, which belong to words
            yield number, [cell for cell in cells if cell] if "" in cells else cells


def _read_word_rows(
    rows: Iterator[Row], source: Source, separator: str | None = None, header: list[str] | None = None
) -> Iterator[Sentence]:
    """Find the columns of words and tags in rows of one word each, and read the rows into sentences."""
    head = list(islice(rows, HEAD_ROWS))
    layout = find_layout(head, source, header)
    if layout is None:
        raise no_layout_error(head, source, header)
    source.in_document |= any(DOCSTART in cells for _, cells in head)  # some files put it only between documents
    sample = [text_of(cells[layout.tags]) for _, cells in head if len(cells) == layout.width]
    if layout.row_holds != "word":
        layout = replace(layout, row_holds="word", sample=sample)
    return RowReader(layout, source, separator).read(chain(head, rows))


def _drop_range_rows(rows: Iterator[Row], source: Source) -> Iterator[Row]:
    """Drop the rows with ids such as 1-2 or 1.1. Refuse a contraction that opens an entity which its words lack."""
    for (line, cells), (_, below) in pairwise(chain(rows, [(0, list[str]())])):
        if not (cells and _RANGE_ID.fullmatch(cells[0])):
            yield line, cells
        elif "-" in cells[0] and types_in([*filter(is_explicit_tag, cells[2:])]) - types_in(below[2:]):
            raise InputError(f"{source.place(line)}: the range {cells[0]} has a tag that its words lack. Tag those.")


def _join_spaced_types(rows: Iterator[Row], head: list[list[str]]) -> Iterator[Row]:
    """Rejoin types with spaces in them, such as "B-Body of water", that were split into several cells.

    This applies where the tag is the last column, and not to a type whose first word is a type too.
    """
    widths = Counter(len(cells) for cells in head if cells[-1] in ("O", UNKNOWN))
    if 2 * widths.total() <= sum("O" in cells[1:] or cells[-1] == UNKNOWN for cells in head):
        return rows
    [(width, _)] = widths.most_common(1)
    one_word_types = {cells[-1][2:] for cells in head if len(cells) == width}

    def join_type(cells: list[str]) -> list[str]:
        """Join the cells after a row's tag to it, if they look like the rest of its type."""
        tag, *rest = cells[width - 1 :]
        if (
            tag == "O"
            or not is_explicit_tag(tag)
            or tag[2:] in one_word_types
            or any(map(is_explicit_tag, rest))
            or not all(map(_WORD_OF_A_TYPE.fullmatch, rest))
        ):
            return cells
        return [*cells[: width - 1], " ".join([tag, *rest])]

    return (row if len(row[1]) <= width else (row[0], join_type(row[1])) for row in rows)


def is_conllu(source: Source) -> bool:
    """Tell whether a file is CoNLL-U whose tags the plain CoNLL reader would miss."""
    return bool(_label_fields(source))


def read_conllu(source: Source) -> Iterator[Sentence]:
    """Read CoNLL-U with its tags under a key of MISC, or CoNLL-U Plus, whose first comment names its columns."""
    if not (fields := _label_fields(source)):
        return read_conll(source)
    return _read_word_rows(_conllu_rows(source, fields), source, header=["FORM", *fields])


def _conllu_columns(source: Source) -> list[str]:
    """Return the names of a CoNLL-U file's columns, or an empty list for any other file."""
    if declared := _DECLARED_COLUMNS.search(source.file.start):
        return declared[1].upper().split()
    return _CONLLU_COLUMNS if _TEN_COLUMNS.search(source.file.start) else []


def _label_fields(source: Source) -> list[str]:
    """List the columns and keys of MISC that hold tags. The list is empty if the file reads as plain CoNLL."""
    columns, asked = _conllu_columns(source), source.options.label_column_name
    if "FORM" not in columns or source.options.text_column_name or re.search(r"(?:^|,) *\d+ *(?:,|-?$)", asked or ""):
        return []
    values: dict[str, list[str]] = {}
    *lines, last = source.file.start.split("\n")
    lines = [line.rstrip() for line in lines or [last] if "\t" in line.strip() and not _COMMENT_OR_RANGE.match(line)]
    for line in lines:
        for name, value in _filled_fields(line.split("\t"), columns).items():
            values.setdefault(name, []).append(value.partition("|")[0])
    for chunk in source.file.chunks():  # the first nested entity may come late
        values |= {name: [tag] for name, tag in _NAMED_TAG.findall(chunk) if name not in values}
    names = [name for name in values if name not in ("ID", "FORM", "MISC") and not _are_numbered_entities(values[name])]
    if asked and (chosen := find_columns(asked, names)):
        return [names[at] for at in chosen]
    found = [name for name in names if _holds_tags(name, values[name])]
    if full := [name for name in found if name in columns and len(values[name]) == len(lines)]:
        # Columns with a tag on every row are read as CoNLL, unless a layer with gaps would be lost.
        found = [
            name
            for name in found
            if name in full or "ne" in key(name) or (name in columns and name not in _CONLLU_COLUMNS)
        ]
    is_plain = found == full or (columns is _CONLLU_COLUMNS and set(found) <= set(columns))
    return [] if is_plain else found


def _are_numbered_entities(values: list[str]) -> bool:
    """Tell whether a field's values number their entities, as NameTag's and RONEC's do, and are no tags."""
    return all(map(_NUMBERED_ENTITY.fullmatch, values)) and not all(map(str.isdecimal, values))


def _holds_tags(name: str, values: list[str]) -> bool:
    """Tell from its name and its values whether a field of CoNLL-U holds entity tags."""
    if key(name.rpartition(":")[2]) in ("ne", "ner"):
        return True
    if name in ("LEMMA", "XPOS") or are_chunks(values):
        return False
    values = without_unknown(values)
    is_tagged = key(name) == "name" or any(value[:2] in ("O", "B-", "I-", "S-", "U-") for value in values)
    return is_tagged and sum(map(is_explicit_tag, values)) > 0.9 * len(values)


def _filled_fields(cells: list[str], columns: list[str]) -> dict[str, str]:
    """Return a CoNLL-U row's columns and items of MISC by name, without the empty ones."""
    row = dict(zip(columns, cells, strict=False))
    misc: dict[str, str] = {}
    for name, value in _MISC_ITEM.findall(row.get("MISC", "")):
        misc[name] = value if misc.get(name, value) == value else f"{misc[name]}|{value}"
    return {name: value for name, value in (misc | row).items() if value not in _UNFILLED}


def _conllu_rows(source: Source, fields: list[str]) -> Iterator[Row]:
    """Convert CoNLL-U to CoNLL rows, each of a word and its tags under `fields`."""
    columns = _conllu_columns(source)

    def read_block(lines: list[Line], _: int) -> list[Row]:
        """Convert one sentence's lines to rows. The tags of a contraction go to its words."""
        rows: list[Row] = []
        contraction: dict[str, str] = {}  # a range row, whose tags go to its words
        for line, text in lines:
            if text.startswith("#") and (columns[0] == "ID" or text.count("\t") != len(columns) - 1):
                rows += [(line, [DOCSTART])] * text.lstrip("# ").startswith("newdoc")
                if stated := METADATA_COMMENT.match(text):
                    rows.append((line, [f"# {stated['key']} = {stated['value']}"]))
                continue
            if len(cells := text.split("\t")) != len(columns):
                cause = f"{counted(len(cells), 'cell')} under {len(columns)} columns in {quoted(' '.join(cells))}"
                raise BadRow("invalid rows", cause, "Put one tab between cells, and _ in empty ones", line)
            found = _filled_fields(cells, columns)
            if stacked := next((name for name in fields if "|" in found.get(name, "")), None):
                fix = f"Give the inner one a key of its own, such as {printable(stacked)}_nested"
                raise BadRow("invalid tags", f"{quoted(found[stacked])} is several tags for one word", fix, line)
            if _RANGE_ID.fullmatch(number := found.get("ID", "")):
                contraction = _replace_prefixes(found, {"S": "B", "E": "I"}) if "-" in number else contraction
                continue
            rows.append(
                (line, [cells[columns.index("FORM")], *((contraction | found).get(name, "O") for name in fields)])
            )
            ends = contraction.get("ID", "").endswith(f"-{number}")
            contraction = {} if ends else _replace_prefixes(contraction, {"B": "I"})
        return [*rows, (lines[-1][0] + 1, [])]

    return source.read_each(blocks(source.file), read_block)


def _replace_prefixes(fields: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Return the fields with the prefixes of their tags replaced as `new` says."""
    tags = {name: parts for name, value in fields.items() if (parts := split_prefix(value)) and parts[0] in new}
    return fields | {name: f"{new[prefix]}-{entity_type}" for name, (prefix, entity_type) in tags.items()}


class Feature(NamedTuple):
    """One feature of a layer of spans, which is one column of the file."""

    layer: str
    name: str  # empty in a layer without features, whose own name is then the type
    column: int
    is_likely: bool  # to hold the types of entities

    def __str__(self) -> str:
        return f"{self.layer}.{self.name}".rstrip(".")


def is_webanno(source: Source) -> bool:
    return source.file.start.lstrip().startswith(FORMAT)


def read_webanno(source: Source) -> Iterator[Sentence]:
    """Read sentences from WebAnno TSV 3, and refuse a file without its header."""
    if not is_webanno(source):
        raise InputError(f"{source.name} does not start with {FORMAT}. Export it as WebAnno TSV 3, or drop --format.")
    return source.read_each(_sentence_rows(source), lambda sentence, line: _read_sentence(*sentence, source, line))


def _sentence_rows(source: Source) -> Iterator[tuple[int, tuple[list[Line], list[Feature]]]]:
    """Yield each sentence's rows and the features to read. Sentences that an entity runs across are joined."""
    features: list[Feature] = []
    pending: list[Line] = []
    name = source.name_in_corpus and source.name_in_corpus.removesuffix(".tsv")
    header: list[Line] = []  # until its first row, since blank lines may lie inside it
    for _, lines in blocks(source.file):
        rows = [line for line in lines if not line[1].startswith("#")]
        is_header = lines[0][1].startswith(FORMAT)
        if pending and (is_header or (rows and not _continues_sentence(pending, rows, features))):
            yield pending[0][0], (pending, features)
            pending = []
        if is_header or header:
            header = lines if is_header else header + lines
        if header and rows:
            source.start_document(name)
            name = None  # in a file joined from several, only the first document gets the file's name
            features, header = _choose_features(_declared_features(header, rows[0], source), source, header[0][0]), []
        if rows:
            _read_comments(lines, source, continues=bool(pending))
        pending += rows
    if pending:
        yield pending[0][0], (pending, features)


def _read_comments(lines: list[Line], source: Source, *, continues: bool) -> None:
    """Set the source's text and id from a sentence's comments. If it `continues` one, extend that one's text."""

    def values_of(key: str) -> list[str]:
        """List the values of the comments that start with `key`."""
        return [_unescape(text.removeprefix(key)) for _, text in lines if text.startswith(key)]

    source.text = "\n".join([source.text or ""] * continues + values_of("#Text=")) or None
    source.id = source.id if continues else as_id("".join(values_of("#Sentence.id=")))


def _declared_features(header: list[Line], row: Line, source: Source) -> list[Feature]:
    """List the features of the span layers in a header. Refuse if the first `row` has more cells than it declares."""
    features, column = [], 3
    for kind, layer, listed in (found.groups() for _, text in header if (found := _LAYER.fullmatch(text))):
        names = listed.split("|")
        # A slot takes two columns: its role, and then its target.
        slots = {at + offset for at, name in enumerate(names) if name.startswith("ROLE_") for offset in (0, 1)}
        for at, name in enumerate(names):
            if kind == "SP" and at not in slots:
                is_type = name == "value" if "value" in names else name != "identifier"
                is_likely = is_type and not _GRAMMAR.fullmatch(layer)
                features.append(Feature(layer.rpartition(".")[2], name, column + at, is_likely))
        column += len(names)
    if (cells := row[1].count("\t") + 1) > column:
        raise InputError(
            f"{source.place(row[0])}: {cells} cells, of which the header declares {column}, so a line such as "
            "#T_SP=... is missing. Export the file again."
        )
    return features


def _choose_features(features: list[Feature], source: Source, line: int) -> list[Feature]:
    """Return the features that --label_column_name names, or else the one that is likely to hold entities."""
    likely = [feature for feature in features if feature.is_likely]
    if not (asked := source.options.label_column_name):
        if len(likely) > 1:
            raise several_labels_error(
                [quoted(str(it)) for it in likely], source, line, "may hold entities", layers=True
            )
        if not likely:  # a layer that a document does not use may be left out of its file
            source.findings.add("warning", "files without a layer of entities", source.place(line))
        return likely
    chosen = []
    for name in map(str.strip, asked.split(",")):
        found = [it for it in features if name in (str(it), it.layer, it.name, str(it.column + 1))]
        found = [it for it in found if it.is_likely] or found
        if len(found) > 1:
            raise several_labels_error(
                [quoted(str(it)) for it in found], source, line, "may hold entities", layers=True
            )
        if not found:
            detail = f"{quoted(name)} is not among {', '.join(map(quoted, map(str, features))) or 'its layers'}"
            source.findings.add("warning", "files without a layer that was asked for", source.place(line), detail)
        chosen += found
    if likely and not chosen:
        names = ", ".join(quoted(str(it)) for it in likely)
        raise InputError(f"{source.name} has no layer {quoted(asked)}, but {names}. Fix {source.options.column_flag}.")
    return chosen


def _annotations(row: str, features: list[Feature]) -> Iterator[tuple[Feature, str, str]]:
    """Yield the feature, value and id of each annotation in a row."""
    cells = row.split("\t")
    for feature in features:
        if feature.column < len(cells) and cells[feature.column] != "_":
            yield from ((feature, value, number) for value, number in _ANNOTATION.findall(cells[feature.column]))


def _continues_sentence(pending: list[Line], rows: list[Line], features: list[Feature]) -> bool:
    """Tell whether `rows` belong to the pending sentence: they have its number, or an entity runs on into them."""
    sentence, _, token = rows[0][1].partition("\t")[0].partition("-")
    is_same = token != "1" and pending[-1][1].startswith(f"{sentence}-")  # after a stray blank line
    return is_same or bool(_ids_on_first_token(reversed(pending), features) & _ids_on_first_token(rows, features))


def _ids_on_first_token(rows: Iterable[Line], features: list[Feature]) -> set[tuple[Feature, str, str]]:
    """Return the annotations with an id on the first token of these rows, or on its parts."""
    _, token = next(groupby(rows, lambda row: re.split(r"[.\t]", row[1])[0]))
    return {annotation for _, row in token for annotation in _annotations(row, features) if annotation[2]}


def _read_sentence(rows: list[Line], features: list[Feature], source: Source, first: int) -> list[Sentence]:
    """Read one sentence's rows into its words and entities."""
    words: list[str] = []
    offsets: list[Offsets] = []  # in those words, joined by spaces
    spans: dict[object, CharSpan] = {}
    word_start = 0  # as the file counts
    for line, text in rows:
        row = _ROW.match(text)
        if not row or (row["part"] and not words) or any(it.column > text.count("\t") for it in features):
            cause = f'{quoted(text)} is not like "1-1 0-4 Oslo LOC", with tabs between and a cell for each feature'
            raise BadRow("invalid rows", cause, line=line)
        if row["part"]:
            start = offsets[-1][0] + _count_code_points(words[-1], int(row["start"]) - word_start)
            end = offsets[-1][0] + _count_code_points(words[-1], int(row["end"]) - word_start)
        else:
            words.append(_unescape(row["word"]))
            word_start, start = int(row["start"]), offsets[-1][1] + 1 if offsets else 0
            offsets.append((start, end := start + len(words[-1])))
        for feature, value, number in _annotations(text, features):
            if value == "*" and feature.name:
                raise BadRow("invalid spans", f"the entity at {quoted(row['word'])} has no type", "Give it one", line)
            name = _unescape(value) if feature.name else feature.layer
            key = (feature, name, number) if number else len(spans)
            span = spans.get(key, CharSpan(start, end, name, line=line))
            spans[key] = span._replace(start=min(span.start, start), end=max(span.end, end))
    return read_spans(
        " ".join(words), list(spans.values()), source, first, style=DECLARED, word_offsets=offsets, is_raw=False
    )


def _count_code_points(word: str, units: int) -> int:
    """Count the code points in the first `units` UTF-16 units of a word."""
    return len(word.encode("utf-16-le")[: 2 * max(units, 0)].decode("utf-16-le", "ignore"))


def _unescape(text: str) -> str:
    """Undo WebAnno's backslash escapes. Tabs and line breaks become spaces."""
    return re.sub(r"\\([\\\[\]|_;*tnr]|->)", lambda found: " " if found[1] in "tnr" else found[1], text)
