"""Turn the rows of any table into sentences, whether a row is a word, a sentence, or a text with spans."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from ner_trainer.console import counted
from ner_trainer.data import columns as cols
from ner_trainer.data.char_spans import BY_WORD, SpanSample, SpanStyle, customary_style, infer_span_style
from ner_trainer.data.columns import (
    are_named_as_layers,
    are_scored,
    as_list,
    holds_entities,
    holds_spans,
    is_empty,
    key,
    sampled_tags,
    several_labels_error,
    spans_in,
    states_labels,
    tags_in,
    text_of,
)
from ner_trainer.data.files import Row
from ner_trainer.data.layout import DOCSTART, MetadataColumns, TableLayout, is_comment, read_comment
from ner_trainer.data.model_labels import ModelLabels, UnlabelledColumns, has_predicted_span
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import UNKNOWN_TAGS, BadRow, Sentence, quoted
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.sheets import LINE_BREAK, FormattedValue
from ner_trainer.data.source import Source
from ner_trainer.data.tags import TAG_IT, TagScheme, is_explicit_tag, is_integer, without_unknown
from ner_trainer.errors import InputError

Tags = dict[int, list[str]]  # of one sentence, by column

MAX_SENTENCE_WORDS = 1_000_000
_PADDING = ("_", "-")  # for O, in a layer after the first
_UNER_REMARK = "B-OTH"  # Universal NER's mark, beside its tags, on names of no type that it has
_LANGUAGE_PREFIX = re.compile(r"[a-z]{2,3}(?:-[a-z-]+)?:(?=[^/]|/$)")  # as WikiANN puts before each word


def below_header(rows: Iterable[Row], header: list[Any], header_line: int, source: Source) -> Iterator[Row]:
    """Yield the rows of data, and report the titles and repeated headers that are skipped."""
    for line, cells in rows:
        if line > header_line and cells != header:
            yield line, cells
        elif cells and (line != header_line or cells != header):
            source.add_repair(line, "title rows and repeated headers passed over", " ".join(map(text_of, cells)))


class RowReader:
    """Reads the rows of a table with a known layout as sentences, and reports faults to the source."""

    def __init__(
        self,
        layout: TableLayout,
        source: Source,
        separator: str | None = None,
        label_names: Mapping[int, list[str]] = {},
    ) -> None:
        """Learn how the labels are written from the layout's first rows.

        `separator` is what stood between the cells, and may stand inside a word too. `label_names` are by column.
        """
        self.layout, self.source, self.separator = layout, source, separator
        line = layout.header_line + 1
        self.scheme = TagScheme(source, [] if layout.row_holds == "spans" else layout.sample, line)
        self.usual_tags = set(layout.sample)
        # Tags go with a list of words and spans with a text, and a row may have both.
        self.word_column, self.text_column = (
            layout.words
            if source.options.text_column_name
            else next((at for at in cols.columns_named(layout.header, names) if at != layout.document), layout.words)
            for names in (cols.WORD_NAMES, cols.TEXT_NAMES)
        )
        texts = layout.head[self.text_column]
        self.has_printed_words = sum(isinstance(it, str) and as_list(it) is not None for it in texts) > len(texts) / 2
        self.others = OtherLabels(layout, self.scheme, label_names, line)
        self.model_labels = ModelLabels(layout, source)
        self.style = self._learn_span_style(line) if layout.row_holds == "spans" else SpanStyle()
        words = layout.head[layout.words]
        self.metadata = MetadataColumns(layout, source)
        self.unlabelled = UnlabelledColumns(layout.header, source)
        is_conll = not (layout.header or self.scheme.bare)  # whose prefixes show that its rows are words
        self.has_only_names = layout.row_holds == "word" and not is_conll and self.scheme.has_only_names(layout.sample)
        self.has_language_prefixes = len(words) > 2 and all(_LANGUAGE_PREFIX.match(text_of(word)) for word in words)

    def read(self, rows: Iterable[Row]) -> Iterator[Sentence]:
        """Yield the sentences of these rows, leaving out those with faults."""
        if self.layout.header_line:
            rows = below_header(rows, self.layout.header, self.layout.header_line, self.source)
        if self.layout.row_holds == "word":
            return self.source.read_each(self._group_by_sentence(rows), self._read_block)
        return self.source.read_each(rows, self._read_row)

    def _learn_span_style(self, line: int) -> SpanStyle:
        """Work out from the first rows what the spans' offsets count, and warn if they look like predictions."""
        layout, place = self.layout, self.source.place(line)
        labels = layout.head[layout.tags]  # `ModelLabels` is sure of those that `predict` wrote
        if self.source.options.role == "gold" and are_scored(labels) and not any(map(has_predicted_span, labels)):
            detail = f"every span in {layout.column_name(layout.tags)} has a score, as a model's predictions do"
            self.source.findings.add("warning", "gold labels that may be predictions", place, detail)
        samples = [self._sample(cells) for cells in zip(*layout.head, strict=True)]
        customary = None
        if layout.header:  # the columns' names may show a known format
            spans = [spans_in(cell) for cell in layout.head[layout.tags] if holds_spans(cell)]
            customary = customary_style(key(layout.header[self.word_column]), key(layout.header[layout.tags]), spans)
        return infer_span_style(samples, self.source, place, customary)

    def _read_row(self, cells: list[Any], line: int) -> list[Sentence]:
        """Read a row that holds a sentence with its tags, or a text with its spans."""
        if not cells:
            return []
        if len(cells) != self.layout.width:
            cells = self._fit_to_width(cells, line)
        self.metadata.read(cells)
        self.source.by_model = self.model_labels.includes(cells)
        text, labels = cells[self.layout.words], cells[self.layout.tags]
        if text is None and labels is None:
            names = (quoted(text_of(self.layout.header[at])) for at in (self.layout.words, self.layout.tags))
            raise BadRow("invalid records", f"this record has neither {' nor '.join(names)}", "Name its keys so")
        if text == labels == "":
            self.source.add_repair(line, "rows without words or tags passed over")
            return []
        _require_text(text, line)
        self.others.check_row(cells, line)
        unlabelled = self.unlabelled.read(cells, line)
        if self.layout.row_holds == "spans":
            words = self._sample(cells).words if self.style.counts_words else None
            text = as_list(text) if self.has_printed_words else text
            spans = self.others.spans_of_row(cells)
            return read_spans(text, spans, self.source, line, style=self.style, words=words, unlabelled=unlabelled)
        tags, others = tags_in(labels), self.others.tags_of_row(cells)
        return self.others.sentence(cols.words_in(text, len(tags)), tags, others, line, unlabelled)

    def _sample(self, cells: Sequence[Any]) -> SpanSample:
        """Return a row's text, its spans, and its list of words if it has one."""
        text, spans = cells[self.text_column], spans_in(cells[self.layout.tags])
        try:
            words = as_list(cells[self.word_column])
            return SpanSample(as_list(text) if self.has_printed_words else text, spans, words)
        except BadRow:  # such as the objects that Prodigy lists its tokens as
            return SpanSample(text, spans)

    def _group_by_sentence(self, rows: Iterable[Row]) -> Iterator[tuple[int, list[Row]]]:
        """Yield the rows of each sentence. Documents begin here, so read one block before asking for the next."""
        if any(column is not None for column in (self.layout.sentence, self.layout.position, self.layout.document)):
            rows = self._with_sentence_breaks(rows)
        block: list[Row] = []
        for row in rows:
            if row[1] and DOCSTART not in row[1]:
                block.append(row)
                if len(block) > MAX_SENTENCE_WORDS:
                    raise InputError(
                        f"{self.source.place(block[0][0])}: a sentence of over {MAX_SENTENCE_WORDS:,} words. "
                        "Put a blank line between sentences, or add a column named sentence_id."
                    )
                continue
            if block:
                yield block[0][0], block
                block = []
            if row[1]:
                self.source.start_document()
        if block:
            yield block[0][0], block

    def _with_sentence_breaks(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Insert a blank row wherever the columns say that a sentence begins. An empty cell continues the one above."""
        names = [column for column in (self.layout.sentence, self.layout.document) if column is not None]
        current: dict[int, Any] = {}
        position, first_position = self.layout.position, None
        for line, cells in rows:
            if not cells and self.layout.sentence is not None:
                continue
            for column in names:
                if column < len(cells) and text_of(cells[column]).strip() and cells[column] != current.get(column):
                    current[column] = cells[column]
                    yield line, []
            if position is not None and position < len(cells):
                first_position = cells[position] if first_position is None else first_position
                if cells[position] == first_position:
                    yield line, []
            yield line, cells

    def _read_block(self, block: list[Row], line: int) -> list[Sentence]:
        """Read the rows of one sentence, each of which holds a word."""
        width, word_at, tag_at = self.layout.width, self.layout.words, self.layout.tags
        tags = [cells[tag_at] for _, cells in block if len(cells) == width]
        self.source.id = self.source.text = None
        if len(tags) < len(block) or not all(map(self.scheme.known.__contains__, tags)):
            if not (block := self._check_rows(block)):
                return []
            tags = [cells[tag_at] for _, cells in block]
        self.metadata.read(block[0][1])
        self.source.by_model = self.model_labels.includes(block[0][1])
        words, line = [cells[word_at] for _, cells in block], block[0][0]
        if self.separator is None:
            for word_line, cells in block:
                _require_text(cells[word_at], word_line)
        elif self.separator != " " and LINE_BREAK.search("".join(words)):
            self._refuse_swallowed_rows(block)
        if self.has_only_names and (len(block) > 1 or self.metadata.repeats_sentence):
            raise InputError(
                f"{self.source.place(line)}: no word is tagged O, so this looks like a table with a name or a mention "
                "a row. Training needs whole sentences: give every word a tag, or each text its character spans. "
                "If one of these tags stands for O, pass --label_map TAG=O."
            )
        if self.has_language_prefixes and all(map(_LANGUAGE_PREFIX.match, words)):
            self.source.add_repair(line, "sentences with a language's code dropped from each word", words[0])
            words = [word.partition(":")[2] for word in words]
        self.others.check_block(block)
        unlabelled = self.unlabelled.read(block[0][1], line)
        return self.others.sentence(words, tags, self.others.tags_of_block(block), line, unlabelled)

    def _refuse_swallowed_rows(self, block: list[Row]) -> None:
        """Raise if a pair of stray quotes has joined several rows into one word."""
        for line, cells in block:
            if LINE_BREAK.search(word := cells[self.layout.words].strip()) and self.separator in word:
                cause = f"a quotation mark joins several rows into the word {quoted(word)}"
                raise BadRow("stray quotes", cause, 'Put such a word in quotes and double its own, as in """Hi"', line)

    def _check_rows(self, block: list[Row]) -> list[Row]:
        """Return a sentence's rows without comments, or report their faults and return none. It is the slow path."""
        rows: list[Row] = []
        faulty = False
        for line, cells in block:
            if is_comment(cells, self.layout.width, self.usual_tags) and (not rows or " = " in " ".join(cells)):
                read_comment(" ".join(cells), self.source)
                continue
            try:
                fitted = cells if len(cells) == self.layout.width else self._fit_to_width(cells, line)
                if not (tag := fitted[self.layout.tags]).strip():
                    cause = f"{quoted(' '.join(cells).strip())} has no tag"
                    raise BadRow("missing tags", cause, TAG_IT)
                if tag not in self.scheme.known:
                    self.scheme.learn(tag)
                rows.append((line, fitted))
            except BadRow as error:
                self.source.add_fault(line, error)
                faulty = True
        return [] if faulty else rows

    def _fit_to_width(self, cells: list[str], line: int) -> list[str]:
        """Pad a short row. In a long one, rejoin words that held the separator, unless they would take in a tag."""
        at, extra = self.layout.words, len(cells) - self.layout.width
        if extra < 0:
            return cells + [""] * -extra
        ends_in_tag = any(map(is_explicit_tag, sampled_tags(cells[-1])))
        if self.separator is None and not ends_in_tag:
            return cells[:-extra]  # a note beside a sheet's table, which cannot have moved its cells
        pieces = cells[at : at + extra + 1]
        tagged = any(all(map(is_explicit_tag, tags)) for piece in pieces if (tags := sampled_tags(piece)))
        ends_in_tag |= text_of(cells[-1]) in UNKNOWN_TAGS
        if self.separator is None or tagged or (self.separator == "\t" and not ends_in_tag):
            cause = f"{counted(len(cells), 'cell')} under {self.layout.width} columns in {quoted(' '.join(cells))}"
            raise BadRow("rows with too many cells", cause, "Remove the extra cell, or name its column in a header")
        words = self.separator.replace("\t", " ").join(pieces)
        self.source.add_repair(line, "rows with a separator inside their words", words)
        return [*cells[:at], words, *cells[at + extra + 1 :]]


def _require_text(cell: Any, line: int) -> None:
    """Raise BadRow if Excel has made a date, a time or a formatted number of a word, which loses its spelling."""
    if isinstance(cell, FormattedValue):
        fix = "Save the sheet as CSV, which holds what Excel shows"
        raise BadRow("words that are not text", f"Excel has stored a word as the value {cell}", fix, line)


class OtherLabels:
    """The further columns of labels.

    They are layers, which are read together with the first and may overlap its entities, or else must stay unused.
    """

    def __init__(self, layout: TableLayout, first: TagScheme, label_names: Mapping[int, list[str]], line: int) -> None:
        """Find the layers, and refuse the table if another column has labels in its first rows."""
        self.layout, self.first, self.source = layout, first, first.source
        asked, others = self.source.options.label_column_name, layout.other_labels
        sources = {at: self.source.with_label_names(label_names.get(at, [])) for at in others}
        names = [layout.header[at] for at in (layout.tags, *others) if layout.header and layout.row_holds != "spans"]
        self.layers = others if asked or are_named_as_layers(names) else ()
        self.unused = () if self.layers else others
        if self.layers and not asked:
            self.source.add_repair(line, "tables whose columns of tags are read as layers")
        if stated := [at for at in self.unused if self._states_labels(at, sources[at].label_names)]:
            raise self._choice_error(stated, line)
        # These hold remarks, as in Universal NER, or a layer whose first entity may come late.
        unread = [at for at in range(layout.tags + 1, layout.width) if at not in (layout.words, *others) and not asked]
        self.padded = [at for at in unread if _is_padded(layout.head[at])]
        self.schemes = {
            at: TagScheme(sources[at], _tags_without_padding(layout.head[at]), line)
            for at in self.layers
            if layout.row_holds != "spans"
        }

    def _states_labels(self, at: int, label_names: list[str]) -> bool:
        """Tell whether a column's first rows have labels, and not classes of sentences or numbered parts of speech."""
        layout, column = self.layout, self.layout.head[at]
        if not any(map(holds_spans, column)) and (cells := list(filter(None, map(sampled_tags, column)))):
            is_class = layout.row_holds != "word" and max(map(len, cells)) == 1 and not isinstance(column[0], list)
            firsts = [tag for tags in cells for tag in without_unknown(tags)[:1]]
            if is_class or (firsts and all(map(is_integer, firsts)) and "O" not in label_names):
                return False
        from_model = self.source.options.role == "predicted" or are_scored(layout.head[layout.tags])
        return states_labels(column, key(layout.header[at]) if layout.header else None, empty_counts=from_model)

    def _choice_error(self, others: list[int], line: int) -> InputError:
        """Build the error that asks for a choice between the first column of labels and these."""
        layout = self.layout
        numbers = sorted({layout.tags, *others, *(() if layout.header else self.unused)})
        are_alike = len({any(map(holds_spans, layout.head[at])) for at in numbers}) == 1
        names = list(map(layout.column_name, numbers))
        return several_labels_error(names, self.source, line, "hold labels", layers=are_alike, width=layout.width)

    def check_row(self, cells: list[Any], line: int) -> None:
        """Refuse the table if an unused column has entities after all, where a row is a sentence."""
        if filled := [at for at in self.unused if holds_entities(cells[at])]:
            raise self._choice_error(filled, line)

    def check_block(self, block: list[Row]) -> None:
        """Refuse the table if an unused or padded column has entities after all, where a row is a word."""
        for at in self.unused:
            tags = [cells[at] for _, cells in block if cells[at]]
            if tags.count("O") < len(tags) and holds_entities(tags):
                raise self._choice_error([at], block[0][0])
        for at, (line, cells) in product(self.padded, block):
            if cells[at].startswith("B-") and cells[at] not in (cells[self.layout.tags], _UNER_REMARK):
                raise self._choice_error([at], line)

    def spans_of_row(self, cells: list[Any]) -> Any:
        """Return the spans of every layer, the first included, or None if a cell holds something else."""
        spans = spans_in(cells[self.layout.tags])
        for more in (spans_in(cells[at]) for at in self.layers if not is_empty(cells[at])):
            spans = spans + more if isinstance(spans, list) and isinstance(more, list) else None
        return spans

    def tags_of_row(self, cells: list[Any]) -> Tags:
        """Return the tags of each further layer that has any, where a row is a sentence."""
        return {at: tags for at in self.layers if (tags := tags_in(cells[at]))}

    def tags_of_block(self, block: list[Row]) -> Tags:
        """Return the tags of each further layer that has any, where a row is a word. A blank cell is O."""
        found: Tags = {}
        for at, scheme in self.schemes.items():
            tags = ["O" if cells[at].strip() in ("", *_PADDING) else cells[at] for _, cells in block]
            if tags.count("O") < len(tags):
                found[at] = tags
                _learn_tags(tags, block, scheme)
        return found

    def sentence(
        self, words: list[str], tags: list[str], others: Tags, line: int, unlabelled: Sequence[Offsets]
    ) -> list[Sentence]:
        """Make a sentence with the entities of the first column's `tags` and of the `others`.

        A word that is unknown in any layer is unknown, unless it is in an entity.
        """
        if not others:
            return self.first.sentence(words, tags, line, unlabelled)
        layers = [self.first.spans(words, tags, line)]
        layers += [self.schemes[at].spans(words, its, line) for at, its in others.items()]
        spans = [span for entities, _ in layers for span in entities]
        unlabelled = [*unlabelled, *(word for _, unknown in layers for word in unknown)]
        return read_spans(None, spans, self.source, line, style=BY_WORD, words=words, unlabelled=unlabelled)


def _is_padded(column: list[Any]) -> bool:
    """Tell whether a column has `_` or `-` in some cells, and is not one of chunks."""
    return any(cell in _PADDING for cell in column) and not cols.are_chunks(_tags_without_padding(column))


def _tags_without_padding(column: list[Any]) -> list[str]:
    return [tag for tag in cols.sampled_tags_in(column) if tag not in _PADDING]


def _learn_tags(tags: list[str], block: list[Row], scheme: TagScheme) -> None:
    """Add a sentence's new tags to the scheme one by one, so that a fault names its own line."""
    for tag, (line, _) in zip(tags, block, strict=True):
        try:
            if tag not in scheme.known:
                scheme.learn(tag)
        except BadRow as error:
            error.line = line
            raise
