"""Readers of spaCy's formats: its JSON, its training tuples in Python, and its binary .spacy files."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import regex

from ner_trainer.data.char_spans import DECLARED, CharSpan, SpanSample, infer_span_style
from ner_trainer.data.columns import several_labels_error, text_of
from ner_trainer.data.files import GAP, OPENING, STRING, JsonValue, read_literals
from ner_trainer.data.formats.objects import HEAD_RECORDS, objects_in
from ner_trainer.data.model_labels import read_unlabelled
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import UNKNOWN, BadRow, Sentence, as_id, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.tags import TagScheme
from ner_trainer.errors import InputError, first_line

ENTITIES = "entities"  # the key of an example's entities
ENTS = "ents"  # stands for a document's `ents` among its groups of spans
_TUPLES_START = regex.compile(rf"{OPENING}{STRING},{GAP}(?:\{{{GAP}u?['\"](?:entities|spans)['\"]|\[{GAP}\({GAP}\d)")


def is_spacy_json(source: Source) -> bool:
    """Tell whether a file has spaCy's JSON: [text, annotations] pairs, or documents with "paragraphs"."""
    match source.first_record:
        case [str(), dict()] | {"paragraphs": list()}:
            return True
    return False


def read_spacy_json(source: Source) -> Iterator[Sentence]:
    """Read spaCy's JSON: [text, {"entities": [...]}] pairs, or version 2's paragraphs of BILOU tokens."""
    return _read_examples(Source.records, source)


def _read_examples(records_of: Callable[[Source], Iterator[JsonValue]], source: Source) -> Iterator[Sentence]:
    """Read spaCy's training examples into sentences. `records_of` parses them, from JSON or from Python."""
    head = [record for _, record in islice(records_of(source.silent_copy()), HEAD_RECORDS)]
    asked = [name.strip() for name in (source.options.label_column_name or "").split(",")]
    chosen = asked if set(asked) <= {ENTITIES}.union(*map(_span_groups, head)) else []
    samples = filter(None, (_text_and_spans(record, chosen) for record in head))
    scheme, style = TagScheme(source, [], 1), infer_span_style(samples, source, source.place(1))

    def read_tokens(sentence: dict[str, Any], line: int) -> list[Sentence]:
        """Read one sentence of version 2's tagged tokens."""
        tokens = objects_in(sentence, "tokens")
        words = [text_of(token.get("orth")) for token in tokens]
        # spaCy's own mark for a word that nobody labelled is a dash.
        tags = [UNKNOWN if (tag := token.get("ner", "")) in (None, "-") else text_of(tag) for token in tokens]
        return scheme.sentence(words, tags, line)

    def read_record(record: Any, line: int) -> list[Sentence]:
        """Read one example, which is a text with its spans or a document of paragraphs."""
        if sample := _text_and_spans(record, chosen):
            fields = record[1] if isinstance(record[1], dict) else {}
            source.id, unlabelled = as_id(fields.get("id")), read_unlabelled(fields, source, line)
            groups = {} if chosen else _span_groups(record)
            if others := [name for name in groups if name != ENTITIES and groups[name] not in ([], sample.spans)]:
                raise several_labels_error(list(map(quoted, [ENTITIES, *others])), source, line, layers=True)
            return read_spans(sample.text, sample.spans, source, line, style=style, unlabelled=unlabelled)
        match record:
            case None:  # as the NER Annotator writes
                source.add_repair(line, "tasks that nobody has labelled left out")
                return []
            case {"paragraphs": _}:
                source.start_document()
                source.id = as_id(record.get("id"))
                parts = objects_in(record, "paragraphs")
                sentences = [(line, sentence) for part in parts for sentence in objects_in(part, "sentences")]
                return list(source.read_each(sentences, read_tokens))
        raise BadRow("invalid records", f'{reprlib.repr(record)} is not [text, {{"entities": [...]}}]')

    return source.read_each(records_of(source), read_record)


def _span_groups(record: Any) -> dict[str, Any]:
    """Return the entities and the groups of spans in a spaCy example, by name."""
    match record:
        case [_, dict(labels)]:
            spans = labels.get("spans") or {}
            named = spans if isinstance(spans, dict) else {"spans": spans}
            return {str(name): named[name] for name in named} | {it: labels[it] for it in labels if it == ENTITIES}
        case [str(), list(spans)]:  # as version 3's guide has them
            return {ENTITIES: spans}
    return {}


def _text_and_spans(record: Any, chosen: list[str]) -> SpanSample | None:
    """Return a spaCy example's text with the spans of the chosen groups, or None if it has no such group."""
    groups = _span_groups(record)
    if not (found := [groups[name] for name in chosen or [ENTITIES] if name in groups]):
        return None
    are_lists = all(isinstance(spans, list) for spans in found)
    return SpanSample(record[0], list(chain.from_iterable(found)) if are_lists else None)


def is_spacy_tuples(source: Source) -> bool:
    """Tell whether a file has spaCy's training tuples as Python source, and not as JSON."""
    if not _TUPLES_START.match(source.file.start):
        return False
    with suppress(InputError):
        return source.first_record is None  # else it is JSON
    return True


def read_spacy_tuples(source: Source) -> Iterator[Sentence]:
    """Read spaCy's training tuples as Python writes them: [("text", {"entities": [(0, 4, "LOC")]}), ...]."""
    return _read_examples(lambda reader: read_literals(reader.file, 1, reader.add_fault), source)


def is_docbin(source: Source) -> bool:
    """Tell whether a file is spaCy's binary DocBin, by its suffix."""
    return source.file.path.suffix.lower() == ".spacy"


def read_docbin(source: Source) -> Iterator[Sentence]:
    """Read a .spacy file, which needs spaCy: documents with their `ents`, or with groups of spans."""
    documents = _open_docbin(source)
    source.unit = "document"
    groups = _choose_docbin_groups(documents, source)

    def read_document(document: Any, number: int) -> list[Sentence]:
        """Read one spaCy document into sentences, with spaCy's own words."""
        if not any(document.has_annotation("ENT_IOB") if it == ENTS else it in document.spans for it in groups):
            source.add_repair(number, "documents that nobody has labelled left out", document.text)
            return []
        is_partial = groups == [ENTS] and not document.has_annotation("ENT_IOB", require_complete=True)
        missing = [(word.idx, word.idx + len(word)) for word in document if not word.ent_iob] if is_partial else []
        spans = [span for group in groups for span in _docbin_spans(document, group)]
        words = [(word.idx, word.idx + len(word)) for word in document if not word.text.isspace()]
        return read_spans(document.text, spans, source, number, style=DECLARED, word_offsets=words, unlabelled=missing)

    return source.read_each(documents(), read_document)


def _open_docbin(source: Source) -> Callable[[], Iterator[tuple[int, Any]]]:
    """Return a function that iterates over a .spacy file's numbered documents. Refuse if spaCy is missing."""
    try:
        from spacy.tokens import DocBin
        from spacy.vocab import Vocab
    except ImportError:
        raise InputError(f"{source.name} can be read only with spaCy. Run `pip install spacy`.") from None

    def numbered_documents() -> Iterator[tuple[int, Any]]:
        try:
            yield from enumerate(DocBin().from_disk(source.file.path).get_docs(Vocab()), start=1)
        except Exception as error:  # zlib, msgpack, NumPy and spaCy each raise their own kinds
            raise InputError(f"{source.name} is no whole DocBin ({first_line(error)}). Save it again.") from None

    return numbered_documents


def _docbin_spans(document: Any, group: str) -> list[CharSpan]:
    """Return a spaCy document's `ents`, or one of its groups of spans."""
    spans = document.ents if group == ENTS else document.spans.get(group, [])
    return [CharSpan(span.start_char, span.end_char, span.label_) for span in spans]


def _choose_docbin_groups(documents: Callable[[], Iterator[tuple[int, Any]]], source: Source) -> list[str]:
    """Return the groups of spans that --label_column_name lists, or else the one that includes all others."""
    found: dict[str, set[tuple[int, CharSpan]]] = {ENTS: set()}
    for number, document in documents():
        for group in (ENTS, *document.spans):
            found.setdefault(group, set()).update((number, span) for span in _docbin_spans(document, group))
    if asked := source.options.label_column_name:
        if not found.keys() >= set(groups := [group.strip() for group in asked.split(",")]):
            raise InputError(
                f"{source.name} has no spans under {quoted(asked)}, only under {', '.join(map(quoted, found))}. "
                f"Fix {source.options.column_flag}."
            )
        return groups
    largest = max(found, key=lambda group: len(found[group]))
    if others := set().union(*found.values()) - found[largest]:
        raise several_labels_error(
            [quoted(group) for group in found if found[group]], source, min(others)[0], layers=True
        )
    return [largest]
