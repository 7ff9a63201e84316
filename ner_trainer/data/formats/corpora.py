"""Readers of the formats of particular corpora: CLUENER, DyGIE (SciERC) and PubTator."""

import re
import reprlib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from ner_trainer.data.char_spans import DECLARED, GLINER, CharSpan, why_invalid
from ner_trainer.data.columns import as_list
from ner_trainer.data.files import JsonValue, Line
from ner_trainer.data.formats.objects import only_objects, read_objects
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, as_id, quoted
from ner_trainer.data.source import Source

_DYGIE_PREDICTIONS = "predicted_ner"

_PUBTATOR_START = re.compile(r"\s*([^\s|]+)\|t\|.*\s+\1(?:\|a\||\t\d)")
_PUBTATOR_PASSAGE = re.compile(r"([^\s|]+)\|([ta])\|(.*)")
_PUBTATOR_MENTION = re.compile(r"(\S+)\t(\d{1,12})\t(\d{1,12})\t([^\t]*)\t([^\t]+)(?:\t.*)?")
_PUBTATOR_RELATION = re.compile(r"\S+\t[^\W\d][^\t]*\t[^\t]+\t.+")


def is_cluener(source: Source) -> bool:
    """Tell whether a file has CLUENER's records: a text, and each type's mentions under "label"."""
    match source.first_record:
        case {"text": str(), "label": dict(types)}:
            return _has_mentions(types)
    return False


def read_cluener(source: Source) -> Iterator[Sentence]:
    """Read CLUENER: under "label", each type's mentions, each with the offsets of its first and last character."""
    return read_objects(source.read_each(only_objects(source.records(), source), _with_cluener_spans), {}, source)


def _has_mentions(types: Any) -> bool:
    """Tell whether a value maps each type to an object of mentions, as CLUENER's "label" does."""
    return isinstance(types, dict) and all(isinstance(mentions, dict) for mentions in types.values())


def _with_cluener_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
    """Rewrite a CLUENER record's "label" as a list of spans."""
    if _has_mentions(record.get("label")):
        spans = [
            _cluener_span(place, name, mention)
            for name, mentions in record["label"].items()
            for mention, places in mentions.items()
            for place in (places if isinstance(places, list) else [places])
        ]
        record = record | {"label": spans}
    return [(line, record)]


def _cluener_span(place: Any, name: str, mention: str) -> dict[str, Any]:
    """Convert CLUENER's [first, last] of a mention to a span with an exclusive end."""
    match place:
        case [int(first), int(last)]:
            return {"start": first, "end": last + 1, "label": name, "text": mention}
    raise BadRow("invalid spans", f"{reprlib.repr(place)} is not [first, last], the place of {reprlib.repr(mention)}")


def is_dygie(source: Source) -> bool:
    """Tell whether a file has DyGIE's documents: "sentences", and a list of spans for each."""
    match source.first_record:
        case {"sentences": [list(), *_]} as document:
            match document.get(_dygie_gold_key(document)):
                case [[] | [list(), *_], *_]:
                    return True
    return False


def read_dygie(source: Source) -> Iterator[Sentence]:
    """Read DyGIE: a document on each line, whose spans count words through the document and include the last."""

    def read_sentence(sentence: tuple[list[str], list[Any], int], line: int) -> list[Sentence]:
        """Read one sentence, given as its words, its spans, and the number of its first word in the document."""
        words, spans, first = sentence
        spans = [_shift_to_sentence(span, first, words) for span in spans]
        return read_spans(words, spans, source, line, style=GLINER, words=words)

    def read_document(document: dict[str, Any], line: int) -> list[Sentence]:
        """Convert one document to its sentences, whose spans it counts from the document's first word."""
        is_predicted = source.options.role == "predicted" and _DYGIE_PREDICTIONS in document
        name = source.options.label_column_name or (_DYGIE_PREDICTIONS if is_predicted else _dygie_gold_key(document))
        sentences = [as_list(words) or [] for words in _lists_by_sentence(document, "sentences")]
        spans = _lists_by_sentence(document, name)
        if len(sentences) != len(spans):
            cause = f"the {len(sentences):,} sentences have {len(spans):,} lists under {quoted(name)}"
            raise BadRow("invalid records", cause, "Give each sentence one, with [] if it has no entity")
        source.id = as_id(document.get("doc_key"))
        source.start_document(source.id)
        parts = zip(sentences, spans, accumulate(map(len, sentences), initial=0), strict=False)
        return list(source.read_each(((line, part) for part in parts), read_sentence))

    return source.read_each(only_objects(source.records(), source), read_document)


def _dygie_gold_key(document: dict[str, Any]) -> str:
    """Return the key under which a DyGIE document has its gold entities."""
    return "ners" if "ners" in document and "ner" not in document else "ner"


def _lists_by_sentence(document: dict[str, Any], name: str) -> list[list[Any]]:
    """Return a DyGIE document's value under `name`, or raise BadRow unless it is a list of lists."""
    value = document.get(name)
    if not isinstance(value, list) or not all(isinstance(item, list) for item in value):
        raise BadRow("invalid records", f"{quoted(name)} is {reprlib.repr(value)}, not a list for each sentence")
    return value


def _shift_to_sentence(span: Any, first: int, words: list[str]) -> list[Any]:
    """Recount a DyGIE span from its sentence's first word, or raise BadRow if it is not in that sentence."""
    match span:
        case [int(start), int(last), name, *_] if first <= start <= last < first + len(words):
            return [start - first, last - first, name]
    place = f"words {first} to {first + len(words) - 1} of the document"
    raise BadRow(
        "invalid spans", f"{reprlib.repr(span)} is no span of {quoted(' '.join(words))}, {place}", "Fix the span"
    )


def is_pubtator(source: Source) -> bool:
    """Tell whether a file begins with a PubTator title line."""
    return bool(_PUBTATOR_START.match(source.file.start))


def read_pubtator(source: Source) -> Iterator[Sentence]:
    """Read PubTator: a title, an abstract, and a line for each mention, whose offsets count through both."""

    def read_article(lines: list[Line], first: int) -> list[Sentence]:
        """Read one article's title, abstract and mentions into sentences."""
        passages: list[str] = []
        spans: list[CharSpan] = []
        article = re.split(r"[|\t]", lines[0][1])[0]
        for line, text in lines:
            if (passage := _PUBTATOR_PASSAGE.fullmatch(text)) and passage[1] == article:
                passages.append(passage[3])
            elif (mention := _PUBTATOR_MENTION.fullmatch(text)) and mention[1] == article:
                spans.append(CharSpan(int(mention[2]), int(mention[3]), mention[5], mention[4] or None, line))
            elif not _PUBTATOR_RELATION.fullmatch(text):
                cause = f"{quoted(text)} is no title, abstract, mention or relation of the article {quoted(article)}"
                raise BadRow("invalid spans", cause, "Write its id, start, end, text and type, with tabs between", line)
        # Blanks after a title count, unless an editor has added them.
        texts = (" ".join(passages), " ".join(map(str.rstrip, passages)))
        whole = min(texts, key=lambda text: sum(bool(why_invalid(text, span)) for span in spans))
        source.start_document(article)
        source.id = article
        spans = [_restore_quotation_marks(span, whole) for span in spans]
        return read_spans(whole, spans, source, first, style=DECLARED)

    return source.read_each(_pubtator_articles(source), read_article)


def _pubtator_articles(source: Source) -> Iterator[tuple[int, list[Line]]]:
    """Yield each article's first line number and its lines. One begins at its title, even with no blank line."""
    lines: list[Line] = []
    for line, text in enumerate((line.lstrip("\ufeff") for line in source.file.lines()), start=1):
        if lines and (passage := _PUBTATOR_PASSAGE.fullmatch(text)) and passage[2] == "t":
            yield lines[0][0], lines
            lines = []
        if text.strip():
            lines.append((line, text))
    if lines:
        yield lines[0][0], lines


def _restore_quotation_marks(span: CharSpan, text: str) -> CharSpan:
    """Put the quotation marks back into a span's text, where PubTator has written spaces for them."""
    covered = text[span.start : span.end]
    return span._replace(text=covered) if covered.replace('"', " ") == span.text else span
