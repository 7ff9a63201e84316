"""One reader a format: a module with `recognises(source)` and `read(source)`, and a line in FORMATS."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Protocol, cast

from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError

# Each module, with its names for --format. The first that recognises a file reads it.
FORMATS = {
    "arrow": ("parquet", "arrow"),
    "workbook": ("xlsx",),
    "tools.spacy_binary": ("docbin",),
    "tools.brat": ("brat",),
    "tools.webanno": ("webanno", "inception"),
    "corpora.pubtator": ("pubtator",),
    "tools.spacy_tuples": ("spacy_tuples",),
    "word_tags": ("word_tags",),
    "tools.azure": ("azure",),
    "tools.label_studio": ("label_studio",),
    "tools.prodigy": ("prodigy",),
    "tools.spacy": ("spacy",),
    "tools.dataturks": ("dataturks",),
    "tools.sagemaker": ("sagemaker",),
    "corpora.cluener": ("cluener",),
    "corpora.dygie": ("dygie",),
    "objects": ("json", "jsonl", "doccano", "gliner", "spert"),
    "conllu": ("conllu",),
    "separated": ("csv", "tsv"),
    "conll": ("conll",),
}
# Those that take any file of their shape, which may therefore be of another format or task.
_GENERAL = ("arrow", "workbook", "word_tags", "objects", "separated", "conll")


class Reader(Protocol):
    """One that reads other files with the one that it is given also has `files_beside(source)`, which lists them."""

    def recognises(self, source: Source) -> bool: ...
    def read(self, source: Source) -> Iterator[Sentence]: ...


def reader_for(source: Source, among: Sequence[str] = tuple(FORMATS)) -> Reader:
    """The last of the modules `among` reads what no other recognises."""
    asked = (source.options.format or "auto").lower().replace("-", "_")
    for module in among:
        reader = cast(Reader, import_module(f"{__name__}.{module}"))
        if asked in FORMATS[module] or (asked == "auto" and (module == among[-1] or reader.recognises(source))):
            return reader
    known = ", ".join(name for module in among for name in FORMATS[module])
    raise InputError(f"--format cannot be {source.options.format!r}. It takes one of {known}.")


def has_a_reader_of_its_own(source: Source) -> bool:
    with suppress(InputError):
        return reader_for(source) not in [import_module(f"{__name__}.{module}") for module in _GENERAL]
    return False
