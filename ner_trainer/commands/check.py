"""`check` and `convert`: report on labelled data, or rewrite it as JSON Lines or CoNLL. Neither needs a model."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, get_args

from ner_trainer.config import PathLike, config_from_keywords, list_paths
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.check import check as check_corpora
from ner_trainer.data.corrections import Corrections
from ner_trainer.data.coverage import Coverage
from ner_trainer.data.discovery import locate
from ner_trainer.data.inputs import is_private
from ner_trainer.data.layout import DOCSTART
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import (
    AS_WRITTEN,
    BY_MODEL,
    NOT_LABELLED,
    PROVENANCE,
    READ_OPTIONS,
    UNCORRECTED,
    UNKNOWN,
    Finding,
    Findings,
    Level,
    Place,
    ReadOptions,
    Record,
    Sentence,
    quoted,
)
from ner_trainer.data.segmentation import locate_words
from ner_trainer.data.spans import overlapping_pairs
from ner_trainer.errors import InputError
from ner_trainer.manifest import folder_that_wrote
from ner_trainer.storage import json_line, whole_or_absent

if TYPE_CHECKING:
    from ner_trainer.data.corpus import Data

_BACKFILL_VALUES = {"document": "0", "in_document": "false"}  # as JSON, for the lines above the first document
_NOT_CONTENT = {*PROVENANCE, *AS_WRITTEN, *NOT_LABELLED}


def check(*data: "Data", **options: Any) -> dict[str, Any]:
    """Check files, folders, globs, data sets or DataFrames, the training data first. The options are `read_corpus`'s.

    Returns `ok`, `faults`, `repairs`, `warnings` and `corpora`. Faults in the data are listed there, and not raised.
    """
    read_options = ReadOptions.of(config_from_keywords("check", options, READ_OPTIONS))
    if not data:
        raise InputError("check() has nothing to check. Pass a path, a data set or a DataFrame.")
    with showing_messages():
        return build_check_report(check_corpora(data, read_options))


def build_check_report(corpus_check: CorpusCheck) -> dict[str, Any]:
    """Return the findings and statistics of a check, as `check --json` prints them."""
    findings = corpus_check.findings
    return {
        "ok": not findings.must_refuse(corpus_check.options.on_bad_rows),
        **{f"{level}s": list(map(_finding_as_json, findings.of(level))) for level in get_args(Level)},
        "corpora": [corpus.summary() for corpus in corpus_check.corpora],
    }


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    examples = [
        {"file": example.place.file, "line": example.place.line, "message": str(example), "fix": example.fix or None}
        for example in finding.examples
    ]
    return {"kind": finding.kind, "count": finding.count, "examples": examples}


def convert(data: "Data", output: PathLike, *, reviewed: bool = False, **options: Any) -> dict[str, Any]:
    """Write a corpus to a .jsonl or .conll file, whole or not at all. The options are `read_corpus`'s.

    `reviewed` says that someone has checked every label, so that none counts as a model's any more.
    Returns the path as `output`, and as `records` the number of sentences, pairs or examples in it.
    """
    read_options = ReadOptions.of(config_from_keywords("convert", options, READ_OPTIONS))
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"convert() writes to a path, not to a {type(output).__name__}. Pass one such as out.jsonl.")
    with showing_messages():
        count = write_converted(data, target := Path(output).expanduser(), read_options, reviewed=reviewed)
        log.info(f"Wrote {counted(count, read_options.noun)} to {output}")
    return {"output": str(target), "records": count}


def write_converted(source: "Data", target: Path, options: ReadOptions, *, reviewed: bool = False) -> int:
    """Read a corpus and write it to `target`, in the format of that name's suffix. Return the number of records."""
    if (suffix := target.suffix.lower()) not in (".jsonl", ".conll"):
        raise InputError(f"Cannot tell which format to write to {target}. End its name in .jsonl or .conll.")
    if suffix not in (suffixes := KINDS[options.noun].converts_to):
        raise InputError(f"CoNLL cannot hold {options.noun}s. End the name of {target} in {' or '.join(suffixes)}.")
    findings = Findings()
    data, name = locate(source, "the data set", options, findings)
    inputs = [
        *(data if isinstance(data, list) else ()),
        *filter(os.path.isfile, [options.label_names or "", *map(os.path.expanduser, list_paths(options.corrections))]),
    ]
    with whole_or_absent(target, private=is_private([source], options)) as draft:
        if target.exists() and any(map(target.samefile, inputs)):
            raise InputError(f"{target} is also an input, which would be lost. Write to another file.")
        if owner := folder_that_wrote(target):
            raise InputError(f"{target} is part of what ner_trainer wrote in {owner}. Write to another file.")

        def read(findings: Findings) -> Iterator[Record]:
            """Yield the records to be written, with their corrections."""
            for record in read_records(data, name, options, findings, corrections := Corrections(options)):
                yield record._replace(by_model=None) if reviewed and isinstance(record, Sentence) else record
            corrections.report(findings)

        write, coverage = _write_json_lines if suffix == ".jsonl" else _write_conll, Coverage(options)
        count = write(coverage.watch(read(findings)), draft)
        coverage.decide(findings)
        # One file no longer shows which source lacks what, so it must say so itself.
        if coverage.has_marks() and not findings.must_refuse(options.on_bad_rows):
            write(coverage.mark(read(Findings())), draft)
        if reviewed:
            findings.forget(UNCORRECTED)
        findings.raise_or_log(options.on_bad_rows)
    return count


def _open_output(path: Path) -> TextIO:
    """Open a UTF-8 file for writing. Half a surrogate pair, which raw text may hold, is written as JSON's escape."""
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")


def _write_json_lines(records: Iterable[Record], path: Path) -> int:
    """Write records as JSON Lines, and return their number.

    Every line has the same keys, since readers take the columns from the first ones.
    """
    first_lines: dict[str, int] = {}  # the first line that has each of the optional keys
    count = 0
    with _open_output(path) as file:
        for record in records:
            content, optional = _content_fields(record), _optional_fields(record)
            if optional.keys() - first_lines.keys():
                first_lines = dict.fromkeys(optional, count) | first_lines
            if "document" in first_lines and isinstance(record, Sentence):
                optional |= _document_fields(record)
            file.write(json_line(content | {name: optional.get(name) for name in first_lines}) + "\n")
            count += 1
    if any(first_lines.values()):
        _backfill_keys(path, first_lines)
    return count


def _content_fields(record: Record) -> dict[str, Any]:
    """Return a record's text and labels as JSON fields, without where it came from."""
    fields = zip(record._fields, record, strict=True)
    content = {name: value for name, value in fields if name not in _NOT_CONTENT and value is not None}
    if "spans" in content:  # the tags hold only some of them
        del content["ner_tags"]
    return content


def _optional_fields(record: Record) -> dict[str, Any]:
    """Return the JSON fields that only some records have: id, raw text, document, and notes on the labels."""
    fields: dict[str, Any] = {} if record.id is None else {"id": record.id}
    if isinstance(record, Sentence):
        if record.text:
            fields |= {"text": record.text, "word_offsets": locate_words(record.tokens, record.text)}
        fields |= {} if record.text_start is None else {"text_start": record.text_start}
        # A record of nothing but words and tags gets no document fields, unless its document has a name.
        if record.document_name or (fields and (record.document or record.in_document)):
            fields |= _document_fields(record)
        fields |= {name: mark for name in (BY_MODEL, *NOT_LABELLED) if (mark := getattr(record, name))}
    return fields


def _document_fields(sentence: Sentence) -> dict[str, Any]:
    return {name: getattr(sentence, name) for name in ("document", "document_name", "in_document")}


def _backfill_keys(path: Path, first_lines: dict[str, int]) -> None:
    """Rewrite a JSON Lines file so that the lines above each key's first appearance have that key too."""
    with (
        path.replace(path.with_name("uneven")).open(encoding="utf-8", newline="\n") as uneven,
        _open_output(path) as file,
    ):
        for number, line in enumerate(islice(uneven, max(first_lines.values()))):
            late = (name for name, first in first_lines.items() if number < first)
            added = "".join(f', "{name}": {_BACKFILL_VALUES.get(name, "null")}' for name in late)
            file.write(line.removesuffix("}\n") + added + "}\n")
        shutil.copyfileobj(uneven, file)


def _write_conll(records: Iterable[Record], path: Path) -> int:
    """Write sentences as CoNLL, and return their number. Ids are left out: most readers take a comment for a word."""
    count = document = 0
    with _open_output(path) as file:
        for sentence in records:
            assert isinstance(sentence, Sentence)
            _check_fits_conll(sentence)
            if sentence.document != document:
                file.write(f"{DOCSTART}\tO\n\n")
                document = sentence.document
            tags = sentence.ner_tags.copy()
            for start, end in sentence.unlabelled or ():
                tags[start:end] = [UNKNOWN] * (end - start)
            file.write("\n".join(map("\t".join, zip(sentence.tokens, tags, strict=True))) + "\n\n")
            count += 1
    return count


def _check_fits_conll(sentence: Sentence) -> None:
    """Refuse a sentence that CoNLL cannot hold: for a model's labels, unknown types, its words, or overlaps."""
    if sentence.by_model:
        raise InputError(
            f"{Place(sentence.file, sentence.line)}: these labels are a model's. CoNLL cannot mark them, so they would "
            "pass for gold. Write a .jsonl file, or pass --reviewed to drop the mark."
        )
    if sentence.unlabelled_types:
        raise InputError(
            f"{Place(sentence.file, sentence.line)}: nobody labelled {', '.join(sentence.unlabelled_types)} here. "
            "CoNLL cannot say so, and its O would mean that there is no such entity. Write a .jsonl file instead."
        )
    if DOCSTART in sentence.tokens or re.search(r"[\t\r\n]", "".join(sentence.tokens)):
        raise InputError(
            f"{Place(sentence.file, sentence.line)}: CoNLL cannot hold a word with a tab or a line break in it, "
            f"nor the word {DOCSTART}. Write a .jsonl file instead."
        )
    for *pair, _ in overlapping_pairs(sentence.spans or ()):
        both = " and ".join(f"{quoted(' '.join(sentence.tokens[start:end]))} ({name})" for start, end, name in pair)
        raise InputError(
            f"{Place(sentence.file, sentence.line)}: {both} overlap, and CoNLL has one tag a word. "
            "For both, write a .jsonl file. For one, pass --on_overlap longest."
        )
