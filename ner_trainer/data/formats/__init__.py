"""The formats of labelled files, and how to choose the reader for one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ner_trainer.data.formats import annotation_tools as tools
from ner_trainer.data.formats import conll, corpora, doccano, mentions, objects, spacy, tables
from ner_trainer.data.records import Sentence
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError


class Format(NamedTuple):
    """A format of labelled sentences, with the functions that recognise and read it."""

    names: tuple[str, ...]  # for --format
    recognises: Callable[[Source], bool]
    read: Callable[[Source], Iterator[Sentence]]
    files_beside: Callable[[Source], list[Path]] | None = None  # lists the other files that `read` opens
    is_general: bool = False  # it takes any file of its shape, which may therefore be of another format or task
    reads_from_memory: bool = False  # it needs only JSON records, so a list of dicts serves as well as a file


_read_arrow = partial(tables.read_arrow_file, read_values=mentions.read_any_objects)
ARROW = Format(("parquet", "arrow"), tables.is_arrow, _read_arrow, is_general=True)
XLSX = Format(("xlsx",), tables.is_xlsx, tables.read_xlsx, is_general=True)
JSON = Format(
    ("json", "jsonl", "doccano", "gliner", "spert"), objects.is_json_objects, mentions.read_json, is_general=True
)
CSV = Format(("csv", "tsv"), tables.is_csv, tables.read_csv, is_general=True)

# The first that recognises a file reads it.
FORMATS = (
    ARROW,
    XLSX,
    Format(("docbin",), spacy.is_docbin, spacy.read_docbin),
    Format(("brat",), tools.is_brat, tools.read_brat, tools.brat_files),
    Format(("doccano",), doccano.is_doccano, doccano.read_doccano, is_general=True),
    Format(("webanno", "inception"), conll.is_webanno, conll.read_webanno),
    Format(("pubtator",), corpora.is_pubtator, corpora.read_pubtator),
    Format(("spacy_tuples",), spacy.is_spacy_tuples, spacy.read_spacy_tuples),
    Format(("word_tags",), objects.is_word_tags, objects.read_word_tags, is_general=True),
    Format(("azure",), tools.is_azure_language, tools.read_azure_language, tools.azure_language_texts),
    Format(("label_studio",), tools.is_label_studio, tools.read_label_studio, reads_from_memory=True),
    Format(("prodigy",), tools.is_prodigy, tools.read_prodigy, reads_from_memory=True),
    Format(("spacy",), spacy.is_spacy_json, spacy.read_spacy_json, reads_from_memory=True),
    Format(("dataturks",), tools.is_dataturks, tools.read_dataturks, reads_from_memory=True),
    Format(("sagemaker",), tools.is_sagemaker, tools.read_sagemaker, reads_from_memory=True),
    Format(("mentions", "gliner2", "langextract"), mentions.is_mentions, mentions.read_mentions),
    Format(("cluener",), corpora.is_cluener, corpora.read_cluener, reads_from_memory=True),
    Format(("dygie",), corpora.is_dygie, corpora.read_dygie, reads_from_memory=True),
    JSON,
    Format(("conllu",), conll.is_conllu, conll.read_conllu),
    CSV,
    Format(("conll",), conll.is_conll, conll.read_conll, is_general=True),
)


def format_of(source: Source, among: Sequence[Format] = FORMATS) -> Format:
    """Return the format that --format names, else the first that recognises the file, else the last of `among`."""
    asked = (source.options.format or "auto").lower().replace("-", "_")
    for candidate in among:
        if asked in candidate.names or (asked == "auto" and (candidate is among[-1] or candidate.recognises(source))):
            return candidate
    known = ", ".join(dict.fromkeys(name for candidate in among for name in candidate.names))
    raise InputError(f"--format cannot be {source.options.format!r}. It takes one of {known}.")


def format_in_memory(source: Source) -> Format | None:
    """Return the format of records in memory if they are one tool's or corpus's own, and otherwise None."""
    for candidate in FORMATS:
        with suppress(InputError):  # a format that does not know the record may go on to look for a file
            if candidate.reads_from_memory and candidate.recognises(source):
                return candidate
    return None


def has_specific_format(source: Source) -> bool:
    """Tell whether a file is in the format of one tool or corpus, and so surely holds entities."""
    with suppress(InputError):
        return not format_of(source).is_general
    return False
