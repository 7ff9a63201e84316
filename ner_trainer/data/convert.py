"""`convert`: any corpus to JSON Lines or CoNLL, written whole or not at all."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ner_trainer.data.files import find_files, one_corpus
from ner_trainer.data.findings import Findings, Place
from ner_trainer.data.layout import DOCSTART
from ner_trainer.data.reading import read_sentences
from ner_trainer.data.sentence import ReadOptions, Sentence
from ner_trainer.errors import InputError


def convert(source: str, target: Path, options: ReadOptions) -> int:
    """Returns the number of sentences written."""
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise InputError(f"Cannot tell which format to write to {target}. End its name in {' or '.join(_WRITERS)}.")
    findings = Findings()
    files = one_corpus(source, find_files(source, options, findings))
    draft, count = target.with_name(f".{target.name}.{os.getpid()}"), 0
    try:
        if target.exists() and any(map(target.samefile, files)):
            raise InputError(f"{target} is also the input, which would be lost. Write to another file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                for text in write(read_sentences(files, source, options, findings)):
                    file.write(text)
                    count += 1
            findings.settle(options.on_bad_rows)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from None
    return count


def _json_lines(sentences: Iterable[Sentence]) -> Iterator[str]:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for sentence in sentences:
        yield encode({"tokens": sentence.tokens, "ner_tags": sentence.ner_tags}) + "\n"


def _conll(sentences: Iterable[Sentence]) -> Iterator[str]:
    document = 0
    for sentence in sentences:
        if DOCSTART in sentence.tokens or re.search(r"[\t\r\n]", "".join(sentence.tokens)):
            raise InputError(
                f"{Place(sentence.file, sentence.line)}: CoNLL cannot hold a word with a tab or a line break in it, "
                f"nor the word {DOCSTART}. Write a .jsonl file instead."
            )
        opening = f"{DOCSTART}\tO\n\n" if sentence.document != document else ""
        document = sentence.document
        yield opening + "\n".join(map("\t".join, zip(sentence.tokens, sentence.ner_tags, strict=True))) + "\n\n"


_WRITERS: dict[str, Callable[[Iterable[Sentence]], Iterator[str]]] = {".jsonl": _json_lines, ".conll": _conll}
