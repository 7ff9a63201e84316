"""brat's standoff format: a .ann file of spans beside a .txt file of the same name."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path, PurePosixPath

from ner_trainer.data.marks import CharSpan
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import BadRow, Sentence, printable, quoted
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

_ENTITY = re.compile(r"T\S*\s+(\S.*?) (\d{1,12} \d{1,12}(?:;\d{1,12} \d{1,12})*)(?:\s(.*))?")
_OTHER = re.compile(r"[REAMN]\d|[#*]|\s*$")  # relations, events, attributes, norms and notes


def is_brat(source: Source) -> bool:
    path = source.file.path
    return path.suffix.lower() == ".ann" or (path.suffix.lower() == ".txt" and _beside(path, ".ann").is_file())


def brat_texts(source: Source) -> list[Path]:
    return [_beside(source.file.path, suffix) for suffix in (".ann", ".txt")]


def read_brat(source: Source) -> Iterator[Sentence]:
    annotations, text_file = (_beside(source.file.path, suffix) for suffix in (".ann", ".txt"))
    if not annotations.is_file() or not text_file.is_file():
        raise InputError(f"{source.name} is half of a brat pair. Put {annotations.name} beside {text_file.name}.")
    source.name = printable(str(annotations))
    source.start_document(PurePosixPath(source.name_in_corpus or annotations.name).with_suffix("").as_posix())
    source.id = source.document_name
    text = source.text_beside(text_file)
    spans: list[CharSpan] = []
    faulty = False
    for number, line in enumerate(re.split(r"\r\n?|\n", source.text_beside(annotations)), start=1):
        if match := _ENTITY.fullmatch(line):
            spans += _spans(match, number, text, source)
        elif not _OTHER.match(line):
            source.fault(number, BadRow("invalid spans", f'{quoted(line)} is not like "T1 LOC 21 25 Oslo"'))
            faulty = True
    try:
        sentences = read_spans(text, spans, source, 1)
        yield from () if faulty else sentences
    except BadRow as error:
        source.fault(1, error)


def _spans(match: re.Match[str], line: int, text: str, source: Source) -> list[CharSpan]:
    pieces = sorted((int(start), int(end)) for start, end in map(str.split, match[2].split(";")))
    # brat cuts an entity at each line break. One with words in its gaps cannot be tagged as one.
    if not any(text[end:start].strip() for (_, end), (start, _) in pairwise(pieces)):
        return [CharSpan(pieces[0][0], pieces[-1][1], match[1], match[3] or None, line)]
    source.repair(line, "discontinuous entities read as one for each piece", match[3] or "")
    return [CharSpan(start, end, match[1], None, line) for start, end in pieces]


def _beside(path: Path, suffix: str) -> Path:
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)
