"""spaCy's JSON: [text, {"entities": [...]}] pairs, and the paragraphs of BILOU tokens that version 2 trained on."""

import reprlib
from collections.abc import Iterator
from typing import Any

from ner_trainer.data.findings import BadRow
from ner_trainer.data.formats.objects import objects_in
from ner_trainer.data.labels.scheme import Scheme
from ner_trainer.data.labels.spans import read_spans
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.data.tabular.cells import text_of


def recognises(source: Source) -> bool:
    match source.first_record:
        case [str(), dict()] | {"paragraphs": list()}:
            return True
    return False


def read(source: Source) -> Iterator[Sentence]:
    scheme = Scheme(source, [], 1)

    def read_tokens(sentence: dict[str, Any], line: int) -> list[Sentence]:
        tokens = objects_in(sentence, "tokens")
        words, tags = ([text_of(token.get(key)) for token in tokens] for key in ("orth", "ner"))
        return scheme.sentence(words, tags, line)

    def read_record(record: Any, line: int) -> list[Sentence]:
        match record:
            case [text, {"entities": spans}]:
                return read_spans(text, spans, source, line)
            case {"paragraphs": _}:
                source.start_document()
                parts = objects_in(record, "paragraphs")
                sentences = [(line, sentence) for part in parts for sentence in objects_in(part, "sentences")]
                return list(source.each(sentences, read_tokens))
        raise BadRow("invalid records", f'{reprlib.repr(record)} is not [text, {{"entities": [...]}}]')

    return source.each(source.records(), read_record)
