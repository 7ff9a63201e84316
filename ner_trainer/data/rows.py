"""Turn the rows of any table into sentences, whether a row is a word, a sentence, or a text with spans."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from ner_trainer.console import counted
from ner_trainer.data import columns as cols
from ner_trainer.data.char_spans import BY_WORD, SpanSample, SpanStyle, customary_style, infer_span_style
from ner_trainer.data.columns import as_list, holds_spans, is_empty, key, sampled_tags, spans_in, tags_in, text_of
from ner_trainer.data.files import Row
from ner_trainer.data.label_columns import (
    PADDING,
    SecondaryLabelColumn,
    are_layers,
    are_named_as_layers,
    are_scored,
    is_padded,
    overlaps_across_layers,
    several_labels_error,
)
from ner_trainer.data.layout import DOCSTART, MetadataColumns, TableLayout, is_comment, read_comment
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.tags import TagScheme, is_explicit_tag
from ner_trainer.errors import InputError

Tags = dict[int, list[str]]  # of one sentence, by column

MAX_SENTENCE_WORDS = 1_000_000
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
        self.layers = Layers(layout, self.scheme, label_names, line)
        secondary = () if self.layers.columns else layout.other_labels
        self.secondary = {at: self._secondary_column(at, label_names.get(at, []), line) for at in secondary}
        self.style = self._learn_span_style(line) if layout.row_holds == "spans" else SpanStyle()
        words = layout.head[layout.words]
        self.metadata = MetadataColumns(layout, source)
        self.has_language_prefixes = len(words) > 2 and all(_LANGUAGE_PREFIX.match(text_of(word)) for word in words)

    def read(self, rows: Iterable[Row]) -> Iterator[Sentence]:
        """Yield the sentences of these rows, leaving out those with faults."""
        if self.layout.header_line:
            rows = below_header(rows, self.layout.header, self.layout.header_line, self.source)
        if self.layout.row_holds == "word":
            return self.source.read_each(self._group_by_sentence(rows), self._read_block)
        return self.source.read_each(rows, self._read_row)

    def _secondary_column(self, at: int, label_names: list[str], line: int) -> SecondaryLabelColumn:
        """Set up the check of a column of labels that is not read."""
        its_key = key(self.layout.header[at]) if self.layout.header else None
        return SecondaryLabelColumn(
            self._column_name(at),
            its_key,
            self._head_samples(at),
            self.source,
            label_names,
            line,
            self._default_style(at),
        )

    def _default_style(self, column: int) -> SpanStyle | None:
        """Return how a column's spans count by convention, where the columns' names show a known format."""
        if not (header := self.layout.header):
            return None
        cells = [spans_in(cell) for cell in self.layout.head[column] if holds_spans(cell)]
        return customary_style(key(header[self.word_column]), key(header[column]), cells)

    def _learn_span_style(self, line: int) -> SpanStyle:
        """Work out from the first rows what the spans' offsets count, and warn if they look like predictions."""
        column, place = self.layout.tags, self.source.place(line)
        if self.source.options.role == "gold" and are_scored(self.layout.head[column]):
            detail = f"every span in {self._column_name(column)} has a score, as a model's predictions do"
            self.source.findings.add("warning", "gold labels that may be predictions", place, detail)
        samples = (sample._replace(spans=spans_in(sample.spans)) for sample in self._head_samples(column))
        return infer_span_style(samples, self.source, place, self._default_style(column))

    def _head_samples(self, labels: int) -> list[SpanSample]:
        """Return the text, the words and the cell of the column `labels` for each of the first rows."""
        return [self._sample(cells, labels) for cells in zip(*self.layout.head, strict=True)]

    def _read_row(self, cells: list[Any], line: int) -> list[Sentence]:
        """Read a row that holds a sentence with its tags, or a text with its spans."""
        if not cells:
            return []
        if len(cells) != self.layout.width:
            cells = self._fit_to_width(cells, line)
        self.metadata.read(cells)
        text, labels = cells[self.layout.words], cells[self.layout.tags]
        if text is None and labels is None:
            names = (quoted(text_of(self.layout.header[at])) for at in (self.layout.words, self.layout.tags))
            raise BadRow("invalid records", f"this record has neither {' nor '.join(names)}", "Name its keys so")
        if text == labels == "":
            self.source.add_repair(line, "rows without words or tags passed over")
            return []
        if self.layout.row_holds == "spans":
            words = self._sample(cells, self.layout.tags).words if self.style.counts_words else None
            text = as_list(text) if self.has_printed_words else text
            found = read_spans(text, self.layers.spans_of_row(cells), self.source, line, style=self.style, words=words)
        else:
            tags = tags_in(labels)
            found = self.layers.sentence(cols.words_in(text, len(tags)), tags, self.layers.tags_of_row(cells), line)
        for at, column in self.secondary.items():
            if cells[at] != labels and column.is_filled(cells[at]):
                column.check(self._sample(cells, at), found, self._column_name(self.layout.tags), line)
        return found

    def _sample(self, cells: Sequence[Any], labels: int) -> SpanSample:
        """Return a row's text, its cell in the column `labels`, and its list of words if it has one."""
        text = cells[self.text_column]
        try:
            words = as_list(cells[self.word_column])
            return SpanSample(as_list(text) if self.has_printed_words else text, cells[labels], words)
        except BadRow:  # such as the objects that Prodigy lists its tokens as
            return SpanSample(text, cells[labels])

    def _column_name(self, column: int) -> str:
        return quoted(text_of(self.layout.header[column])) if self.layout.header else str(column + 1)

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
        words, line = [cells[word_at] for _, cells in block], block[0][0]
        if self.separator not in (None, " ") and "\n" in "".join(words):
            self._refuse_swallowed_rows(block)
        if self.has_language_prefixes and all(map(_LANGUAGE_PREFIX.match, words)):
            self.source.add_repair(line, "sentences with a language's code dropped from each word", words[0])
            words = [word.partition(":")[2] for word in words]
        found = self.layers.sentence(words, tags, self.layers.tags_of_block(block), line)
        for at, column in self.secondary.items():
            other_tags = [cells[at] for _, cells in block]
            if any(other_tags):  # a column of corrections may be filled only where it differs
                other_tags = [its or tag for its, tag in zip(other_tags, tags, strict=True)]
                if column.is_filled(other_tags):
                    column.check(SpanSample(None, other_tags, words), found, self._column_name(tag_at), line)
        return found

    def _refuse_swallowed_rows(self, block: list[Row]) -> None:
        """Raise if a pair of stray quotes has joined several rows into one word."""
        for line, cells in block:
            if "\n" in (word := cells[self.layout.words].strip()) and self.separator in word:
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
                    raise BadRow("missing tags", cause, "Tag it, with O if it is no entity")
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
        if self.separator in (None, "\t") and not any(map(is_explicit_tag, sampled_tags(cells[-1]))):
            return cells[:-extra]  # a note beside the table
        pieces = cells[at : at + extra + 1]
        tagged = any(all(map(is_explicit_tag, tags)) for piece in pieces if (tags := sampled_tags(piece)))
        if self.separator is None or tagged:
            cause = f"{counted(len(cells), 'cell')} under {self.layout.width} columns in {quoted(' '.join(cells))}"
            raise BadRow("rows with too many cells", cause)
        words = self.separator.replace("\t", " ").join(pieces)
        self.source.add_repair(line, "rows with a separator inside their words", words)
        return [*cells[:at], words, *cells[at + extra + 1 :]]


class Layers:
    """The further columns of labels that are read together with the first, and whose entities may overlap its own."""

    def __init__(self, layout: TableLayout, first: TagScheme, label_names: Mapping[int, list[str]], line: int) -> None:
        self.layout, self.first, self.source = layout, first, first.source
        options, all_labels = self.source.options, (layout.tags, *layout.other_labels)
        unnamed = layout.row_holds == "word" and not (layout.header or options.label_column_name)
        # Columns that are all O at first show only further down what they are.
        self.is_unconfirmed = unnamed and not any(cols.types_in(layout.head[at]) for at in layout.other_labels)
        if options.label_column_name or not layout.other_labels:
            self.columns = layout.other_labels
        elif self.is_unconfirmed:
            self.columns = layout.other_labels if options.role != "predicted" else ()
        elif are_layers([layout.head[at] for at in all_labels]) if unnamed else _has_layer_names(layout):
            self.source.add_repair(line, "tables whose columns of tags are read as layers")
            self.columns = layout.other_labels
        else:
            self.columns = ()
        # These hold remarks, as in Universal NER, or a layer that the first rows do not show to be one.
        unread = [at for at in range(layout.tags, layout.width) if at not in (layout.words, *all_labels)]
        self.padded = [] if options.label_column_name else [at for at in unread if is_padded(layout.head[at])]
        self.schemes = {
            at: TagScheme(
                self.source.with_label_names(label_names.get(at, [])), _tags_without_padding(layout.head[at]), line
            )
            for at in self.columns
            if layout.row_holds != "spans"
        }

    def spans_of_row(self, cells: list[Any]) -> Any:
        """Return the spans of every layer, the first included, or None if a cell holds something else."""
        spans = spans_in(cells[self.layout.tags])
        for more in (spans_in(cells[at]) for at in self.columns if not is_empty(cells[at])):
            spans = spans + more if isinstance(spans, list) and isinstance(more, list) else None
        return spans

    def tags_of_row(self, cells: list[Any]) -> Tags:
        """Return the tags of each further layer that has any, where a row is a sentence."""
        return {at: tags for at in self.columns if (tags := tags_in(cells[at]))}

    def tags_of_block(self, block: list[Row]) -> Tags:
        """Return the tags of each further layer that has any, where a row is a word. A blank cell is O."""
        for at, (line, cells) in product(self.padded, block):
            if cells[at].startswith("B-") and cells[at] != cells[self.layout.tags] and is_explicit_tag(cells[at]):
                both = f"{self.source.options.column_flag} {self.layout.tags + 1},{at + 1}"
                detail = f"{quoted(cells[at])}. If that column is a layer of nested entities, pass {both}"
                self.source.findings.add(
                    "warning", "tags in a column that is not read", self.source.place(line), detail
                )
        found: Tags = {}
        for at, scheme in self.schemes.items():
            tags = ["O" if cells[at].strip() in ("", *PADDING) else cells[at] for _, cells in block]
            if tags.count("O") < len(tags):
                found[at] = tags
                _learn_tags(tags, block, scheme)
        return found

    def sentence(self, words: list[str], tags: list[str], others: Tags, line: int) -> list[Sentence]:
        """Make a sentence with the entities of the first column's `tags` and of the `others`."""
        if not others:
            return self.first.sentence(words, tags, line)
        layers = [self.first.spans(words, tags, line)]
        layers += [self.schemes[at].spans(words, its, line) for at, its in others.items()]
        if self.is_unconfirmed and len(overlaps_across_layers(layers)) < sum(map(len, layers[1:])):
            numbers = sorted([self.layout.tags, *self.columns])
            raise several_labels_error(
                [str(at + 1) for at in numbers], self.source, line, layers=True, width=self.layout.width
            )
        spans = [span for layer in layers for span in layer]
        return read_spans(None, spans, self.source, line, style=BY_WORD, words=words)


def _has_layer_names(layout: TableLayout) -> bool:
    """Tell whether the header names the columns of tags as layers."""
    names = [layout.header[at] for at in (layout.tags, *layout.other_labels) if layout.header]
    return bool(names) and layout.row_holds != "spans" and are_named_as_layers(names)


def _tags_without_padding(column: list[Any]) -> list[str]:
    return [tag for cell in column for tag in sampled_tags(cell) if tag not in PADDING]


def _learn_tags(tags: list[str], block: list[Row], scheme: TagScheme) -> None:
    """Add a sentence's new tags to the scheme one by one, so that a fault names its own line."""
    for tag, (line, _) in zip(tags, block, strict=True):
        try:
            if tag not in scheme.known:
                scheme.learn(tag)
        except BadRow as error:
            error.line = line
            raise
