"""CoNLL columns: a word a line with its tag last, and a blank line between sentences."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ner_trainer.data.sentence import ReadOptions, Sentence, make_sentence
from ner_trainer.data.tags import parse_tag
from ner_trainer.data.textfile import read_lines
from ner_trainer.errors import InputError


def recognises(path: Path) -> bool:
    return True


def read(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    words: list[str] = []
    tags: list[str] = []
    document = 0
    for number, line in enumerate(chain(read_lines(path), [""]), start=1):
        cells = [cell for cell in line.strip(" \t\n").split("\t" if "\t" in line else " ") if cell]
        if cells and cells[0] != "-DOCSTART-":
            try:
                if len(cells) == 1:
                    raise ValueError(f'"{cells[0]}" has no tag')
                parse_tag(cells[-1])
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}. Put a word and its tag on each line.") from None
            words.append(cells[0])
            tags.append(cells[-1])
            continue
        if words:
            first = number - len(words)
            yield make_sentence(words, tags, f"{path}, line {first}", first, document)
            words, tags = [], []
        document += bool(cells)
