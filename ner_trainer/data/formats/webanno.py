"""The reader of WebAnno TSV 3, which INCEpTION also writes: a row for each token, a column for each layer's feature."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ner_trainer.data.char_spans import DECLARED, CharSpan
from ner_trainer.data.files import Line, blocks
from ner_trainer.data.label_columns import several_labels_error
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, as_id, quoted
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

FORMAT = "#FORMAT=WebAnno"
_LAYER = re.compile(r"#T_(SP|CH|RL)=([^|]+)\|?(.*)")
_ROW = re.compile(r"\d+-\d+(?P<part>\.\d+)?\t(?P<start>\d{1,12})-(?P<end>\d{1,12})\t(?P<word>[^\t]*)")
_ANNOTATION = re.compile(r"(?=[^|])((?:\\.|[^|])*?)(?:\[(\d+)\])?(?:\||$)")  # its value, and its id if it needs one
_GRAMMAR = re.compile(r"(?:de\.tudarmstadt\.ukp|org\.dkpro)\..*(?<!\.NamedEntity)")  # built-in layers but NamedEntity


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
