"""MERGED."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import regex

from ner_trainer.data.columns import text_of
from ner_trainer.data.files import GAP, OPENING, STRING, JsonValue, read_literals
from ner_trainer.data.formats.objects import HEAD_RECORDS, objects_in
from ner_trainer.data.label_columns import several_labels
from ner_trainer.data.marks import DECLARED, CharSpan, Sample, learn_style
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, as_id, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.tags import Scheme
from ner_trainer.errors import InputError, first_line

# --- was data/formats/tools/spacy.py
# spaCy's JSON: [text, {"entities": [...]}] pairs, and the paragraphs of BILOU tokens that version 2 trained on.

ENTITIES = "entities"


def is_spacy_json(source: Source) -> bool:
    match source.first_record:
        case [str(), dict()] | {"paragraphs": list()}:
            return True
    return False


def read_spacy_json(source: Source) -> Iterator[Sentence]:
    return read_examples(Source.records, source)


def read_examples(records_of: Callable[[Source], Iterator[JsonValue]], source: Source) -> Iterator[Sentence]:
    head = [record for _, record in islice(records_of(source.silent_copy([])), HEAD_RECORDS)]
    asked = [name.strip() for name in (source.options.label_column_name or "").split(",")]
    chosen = asked if set(asked) <= {ENTITIES}.union(*map(_groups, head)) else []
    samples = filter(None, (_sample(record, chosen) for record in head))
    scheme, style = Scheme(source, [], 1), learn_style(samples, source, source.place(1))

    def read_tokens(sentence: dict[str, Any], line: int) -> list[Sentence]:
        tokens = objects_in(sentence, "tokens")
        words, tags = ([text_of(token.get(key)) for token in tokens] for key in ("orth", "ner"))
        return scheme.sentence(words, tags, line)

    def read_record(record: Any, line: int) -> list[Sentence]:
        if sample := _sample(record, chosen):
            source.id = as_id(record[1].get("id")) if isinstance(record[1], dict) else None
            groups = {} if chosen else _groups(record)
            if others := [name for name in groups if name != ENTITIES and groups[name] not in ([], sample.spans)]:
                raise several_labels(list(map(quoted, [ENTITIES, *others])), source, line, layers=True)
            return read_spans(sample.text, sample.spans, source, line, style=style)
        match record:
            case None:  # as the NER Annotator writes
                source.repair(line, "tasks that nobody has labelled left out")
                return []
            case {"paragraphs": _}:
                source.start_document()
                source.id = as_id(record.get("id"))
                parts = objects_in(record, "paragraphs")
                sentences = [(line, sentence) for part in parts for sentence in objects_in(part, "sentences")]
                return list(source.each(sentences, read_tokens))
        raise BadRow("invalid records", f'{reprlib.repr(record)} is not [text, {{"entities": [...]}}]')

    return source.each(records_of(source), read_record)


def _groups(record: Any) -> dict[str, Any]:
    """A pair's entities, and its groups of spans."""
    match record:
        case [_, dict(labels)]:
            spans = labels.get("spans") or {}
            named = spans if isinstance(spans, dict) else {"spans": spans}
            return {str(name): named[name] for name in named} | {it: labels[it] for it in labels if it == ENTITIES}
        case [str(), list(spans)]:  # as version 3's guide has them
            return {ENTITIES: spans}
    return {}


def _sample(record: Any, chosen: list[str]) -> Sample | None:
    groups = _groups(record)
    if not (found := [groups[name] for name in chosen or [ENTITIES] if name in groups]):
        return None
    are_lists = all(isinstance(spans, list) for spans in found)
    return Sample(record[0], list(chain.from_iterable(found)) if are_lists else None)


# --- was data/formats/tools/spacy_tuples.py
# spaCy's training tuples as Python has them: [("text", {"entities": [(0, 4, "LOC")]}), ...].

_START = regex.compile(rf"{OPENING}{STRING},{GAP}(?:\{{{GAP}u?['\"](?:entities|spans)['\"]|\[{GAP}\({GAP}\d)")


def is_spacy_tuples(source: Source) -> bool:
    if not _START.match(source.file.start):
        return False
    with suppress(InputError):
        return source.first_record is None  # else it is JSON
    return True


def read_spacy_tuples(source: Source) -> Iterator[Sentence]:
    return read_examples(lambda reader: read_literals(reader.file, 1, reader.fault), source)


# --- was data/formats/tools/spacy_binary.py
# spaCy's .spacy files, which only spaCy can open: documents with their `ents`, or with groups of spans.

ENTS = "ents"


def is_docbin(source: Source) -> bool:
    return source.file.path.suffix.lower() == ".spacy"


def read_docbin(source: Source) -> Iterator[Sentence]:
    documents = _opened(source)
    source.unit = "document"
    groups = _chosen_groups(documents, source)

    def read_document(document: Any, number: int) -> list[Sentence]:
        if not any(document.has_annotation("ENT_IOB") if it == ENTS else it in document.spans for it in groups):
            source.repair(number, "documents that nobody has labelled left out", document.text)
            return []
        if groups == [ENTS] and not document.has_annotation("ENT_IOB", require_complete=True):
            cause = f"some words of {quoted(document.text)} are marked as unlabelled"
            raise BadRow("missing tags", cause, 'Set its entities with default="outside"')
        marks = [mark for group in groups for mark in _marks(document, group)]
        words = [(word.idx, word.idx + len(word)) for word in document if not word.text.isspace()]
        return read_spans(document.text, marks, source, number, style=DECLARED, word_offsets=words)

    return source.each(documents(), read_document)


def _opened(source: Source) -> Callable[[], Iterator[tuple[int, Any]]]:
    try:
        from spacy.tokens import DocBin
        from spacy.vocab import Vocab
    except ImportError:
        raise InputError(f"{source.name} can be read only with spaCy. Run `pip install spacy`.") from None

    def documents() -> Iterator[tuple[int, Any]]:
        try:
            yield from enumerate(DocBin().from_disk(source.file.path).get_docs(Vocab()), start=1)
        except Exception as error:  # zlib, msgpack, NumPy and spaCy each raise their own kinds
            raise InputError(f"{source.name} is no whole DocBin ({first_line(error)}). Save it again.") from None

    return documents


def _marks(document: Any, group: str) -> list[CharSpan]:
    spans = document.ents if group == ENTS else document.spans.get(group, [])
    return [CharSpan(span.start_char, span.end_char, span.label_) for span in spans]


def _chosen_groups(documents: Callable[[], Iterator[tuple[int, Any]]], source: Source) -> list[str]:
    """Those that the option lists, or else the one that has the entities of all the others."""
    found: dict[str, set[tuple[int, CharSpan]]] = {ENTS: set()}
    for number, document in documents():
        for group in (ENTS, *document.spans):
            found.setdefault(group, set()).update((number, mark) for mark in _marks(document, group))
    if asked := source.options.label_column_name:
        if not found.keys() >= set(groups := [group.strip() for group in asked.split(",")]):
            raise InputError(
                f"{source.name} has no spans under {quoted(asked)}, only under {', '.join(map(quoted, found))}. "
                f"Fix {source.options.column_flag}."
            )
        return groups
    largest = max(found, key=lambda group: len(found[group]))
    if strays := set().union(*found.values()) - found[largest]:
        raise several_labels([quoted(group) for group in found if found[group]], source, min(strays)[0], layers=True)
    return [largest]
