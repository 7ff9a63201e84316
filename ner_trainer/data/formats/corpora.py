"""MERGED."""

import re
import reprlib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from ner_trainer.data.columns import as_list
from ner_trainer.data.files import JsonValue, Line
from ner_trainer.data.formats.objects import only_objects, read_objects
from ner_trainer.data.marks import DECLARED, GLINER, CharSpan, flaw_of
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, as_id, quoted
from ner_trainer.data.source import Source

# --- was data/formats/corpora/cluener.py
# CLUENER: under "label", each type's mentions, each with the places of its first and last character.


def is_cluener(source: Source) -> bool:
    match source.first_record:
        case {"text": str(), "label": dict(types)}:
            return _has_mentions(types)
    return False


def read_cluener(source: Source) -> Iterator[Sentence]:
    return read_objects(source.each(only_objects(source.records(), source), _with_spans), {}, source)


def _has_mentions(types: Any) -> bool:
    return isinstance(types, dict) and all(isinstance(mentions, dict) for mentions in types.values())


def _with_spans(record: dict[str, Any], line: int) -> list[JsonValue]:
    if _has_mentions(record.get("label")):
        spans = [
            _span(place, name, mention)
            for name, mentions in record["label"].items()
            for mention, places in mentions.items()
            for place in (places if isinstance(places, list) else [places])
        ]
        record = record | {"label": spans}
    return [(line, record)]


def _span(place: Any, name: str, mention: str) -> dict[str, Any]:
    match place:
        case [int(first), int(last)]:
            return {"start": first, "end": last + 1, "label": name, "text": mention}
    raise BadRow("invalid spans", f"{reprlib.repr(place)} is not [first, last], the place of {reprlib.repr(mention)}")


# --- was data/formats/corpora/dygie.py
# DyGIE and SciERC: a document a line, whose spans count words through the document and include the last.

PREDICTED = "predicted_ner"


def is_dygie(source: Source) -> bool:
    match source.first_record:
        case {"sentences": [list(), *_]} as document:
            match document.get(_gold_key(document)):
                case [[] | [list(), *_], *_]:
                    return True
    return False


def read_dygie(source: Source) -> Iterator[Sentence]:
    def read_sentence(sentence: tuple[list[str], list[Any], int], line: int) -> list[Sentence]:
        words, spans, first = sentence
        return read_spans(
            words, [_shifted(span, first, words) for span in spans], source, line, style=GLINER, words=words
        )

    def read_document(document: dict[str, Any], line: int) -> list[Sentence]:
        is_predicted = source.options.role == "predicted" and PREDICTED in document
        name = source.options.label_column_name or (PREDICTED if is_predicted else _gold_key(document))
        sentences, spans = [as_list(words) or [] for words in _lists(document, "sentences")], _lists(document, name)
        if len(sentences) != len(spans):
            cause = f"the {len(sentences):,} sentences have {len(spans):,} lists under {quoted(name)}"
            raise BadRow("invalid records", cause, "Give each sentence one, with [] if it has no entity")
        source.id = as_id(document.get("doc_key"))
        source.start_document(source.id)
        parts = zip(sentences, spans, accumulate(map(len, sentences), initial=0), strict=False)
        return list(source.each(((line, part) for part in parts), read_sentence))

    return source.each(only_objects(source.records(), source), read_document)


def _gold_key(document: dict[str, Any]) -> str:
    return "ners" if "ners" in document and "ner" not in document else "ner"


def _lists(document: dict[str, Any], name: str) -> list[list[Any]]:
    value = document.get(name)
    if not isinstance(value, list) or not all(isinstance(item, list) for item in value):
        raise BadRow("invalid records", f"{quoted(name)} is {reprlib.repr(value)}, not a list for each sentence")
    return value


def _shifted(span: Any, first: int, words: list[str]) -> list[Any]:
    match span:
        case [int(start), int(last), name, *_] if first <= start <= last < first + len(words):
            return [start - first, last - first, name]
    place = f"words {first} to {first + len(words) - 1} of the document"
    raise BadRow(
        "invalid spans", f"{reprlib.repr(span)} is no span of {quoted(' '.join(words))}, {place}", "Fix the span"
    )


# --- was data/formats/corpora/pubtator.py
# PubTator: a title, an abstract, and a line for each mention, whose offsets count through both.

_START = re.compile(r"\s*([^\s|]+)\|t\|.*\s+\1(?:\|a\||\t\d)")
_PASSAGE = re.compile(r"([^\s|]+)\|([ta])\|(.*)")
_MENTION = re.compile(r"(\S+)\t(\d{1,12})\t(\d{1,12})\t([^\t]*)\t([^\t]+)(?:\t.*)?")
_RELATION = re.compile(r"\S+\t[^\W\d][^\t]*\t[^\t]+\t.+")


def is_pubtator(source: Source) -> bool:
    return bool(_START.match(source.file.start))


def read_pubtator(source: Source) -> Iterator[Sentence]:
    def read_article(lines: list[Line], first: int) -> list[Sentence]:
        passages: list[str] = []
        marks: list[CharSpan] = []
        article = re.split(r"[|\t]", lines[0][1])[0]
        for line, text in lines:
            if (passage := _PASSAGE.fullmatch(text)) and passage[1] == article:
                passages.append(passage[3])
            elif (mention := _MENTION.fullmatch(text)) and mention[1] == article:
                marks.append(CharSpan(int(mention[2]), int(mention[3]), mention[5], mention[4] or None, line))
            elif not _RELATION.fullmatch(text):
                cause = f"{quoted(text)} is no title, abstract, mention or relation of the article {quoted(article)}"
                raise BadRow("invalid spans", cause, "Write its id, start, end, text and type, with tabs between", line)
        # Blanks after a title count, unless an editor has added them.
        texts = (" ".join(passages), " ".join(map(str.rstrip, passages)))
        whole = min(texts, key=lambda text: sum(bool(flaw_of(text, mark)) for mark in marks))
        source.start_document(article)
        source.id = article
        return read_spans(whole, [_with_its_quotes(mark, whole) for mark in marks], source, first, style=DECLARED)

    return source.each(_articles(source), read_article)


def _articles(source: Source) -> Iterator[tuple[int, list[Line]]]:
    """Each begins at its title, whether or not a blank line comes first."""
    lines: list[Line] = []
    for line, text in enumerate((line.lstrip("\ufeff") for line in source.file.lines()), start=1):
        if lines and (passage := _PASSAGE.fullmatch(text)) and passage[2] == "t":
            yield lines[0][0], lines
            lines = []
        if text.strip():
            lines.append((line, text))
    if lines:
        yield lines[0][0], lines


def _with_its_quotes(mark: CharSpan, text: str) -> CharSpan:
    """A mention may have spaces where the text has quotation marks."""
    covered = text[mark.start : mark.end]
    return mark._replace(quote=covered) if covered.replace('"', " ") == mark.quote else mark
