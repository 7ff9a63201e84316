"""MERGED."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, get_args

from ner_trainer.config import PathLike, config_of
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.check import CorpusCheck
from ner_trainer.data.check import check as check_corpora
from ner_trainer.data.discovery import locate
from ner_trainer.data.inputs import is_private
from ner_trainer.data.layout import DOCSTART
from ner_trainer.data.read import KINDS, read_records
from ner_trainer.data.records import (
    PROVENANCE,
    READ_OPTIONS,
    Finding,
    Findings,
    Level,
    Place,
    ReadOptions,
    Record,
    Sentence,
    quoted,
)
from ner_trainer.data.spans import overlapping_pairs
from ner_trainer.errors import InputError
from ner_trainer.manifest import folder_that_wrote
from ner_trainer.storage import json_line, whole_or_absent

if TYPE_CHECKING:
    from ner_trainer.data.corpus import InMemory


# --- was data/convert.py
# `convert`: any corpus to JSON Lines or CoNLL, written whole or not at all.

_BEFORE_ANY = {"document": "0", "in_document": "false"}  # as JSON, for the lines above the first document


def write_converted(source: "PathLike | InMemory", target: Path, options: ReadOptions) -> int:
    """Returns the number of records written."""
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise InputError(f"Cannot tell which format to write to {target}. End its name in {' or '.join(_WRITERS)}.")
    if target.suffix.lower() not in (suffixes := KINDS[options.noun].converts_to):
        raise InputError(f"CoNLL cannot hold {options.noun}s. End the name of {target} in {' or '.join(suffixes)}.")
    findings = Findings()
    data, name = locate(source, "the data set", options, findings)
    inputs = [*(data if isinstance(data, list) else ()), *filter(os.path.isfile, [options.label_names or ""])]
    with whole_or_absent(target, private=is_private([source], options)) as draft:
        if target.exists() and any(map(target.samefile, inputs)):
            raise InputError(f"{target} is also an input, which would be lost. Write to another file.")
        if owner := folder_that_wrote(target):
            raise InputError(f"{target} is part of what ner_trainer wrote in {owner}. Write to another file.")
        count = write(
            read_records(data, name, replace(options, keeps_text=write is _write_json_lines), findings), draft
        )
        findings.settle(options.on_bad_rows)
    return count


def _open(path: Path) -> TextIO:
    # A raw text may hold half a surrogate pair, which then is written as JSON escapes it.
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")


def _write_json_lines(records: Iterable[Record], path: Path) -> int:
    """Every line has the same keys, since readers take the columns from the first ones."""
    first_lines: dict[str, int] = {}  # at which each of the optional keys appears
    count = 0
    with _open(path) as file:
        for record in records:
            content, optional = _content(record), _optional(record)
            if optional.keys() - first_lines.keys():
                first_lines = dict.fromkeys(optional, count) | first_lines
            if "document" in first_lines and isinstance(record, Sentence):
                optional |= _document(record)
            file.write(json_line(content | {name: optional.get(name) for name in first_lines}) + "\n")
            count += 1
    if any(first_lines.values()):
        _add_late_keys(path, first_lines)
    return count


def _content(record: Record) -> dict[str, Any]:
    fields = zip(record._fields, record, strict=True)
    content = {name: value for name, value in fields if name not in PROVENANCE and value is not None}
    if "spans" in content:  # the tags hold only some of them
        del content["ner_tags"]
    return content


def _optional(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {} if record.id is None else {"id": record.id}
    if isinstance(record, Sentence):
        found |= record.raw._asdict() if record.raw else {}
        if record.document_name or (found and (record.document or record.in_document)):  # bare words and tags stay bare
            found |= _document(record)
    return found


def _document(sentence: Sentence) -> dict[str, Any]:
    return {name: getattr(sentence, name) for name in ("document", "document_name", "in_document")}


def _add_late_keys(path: Path, first_lines: dict[str, int]) -> None:
    with path.rename(path.with_name("uneven")).open(encoding="utf-8", newline="\n") as uneven, _open(path) as file:
        for number, line in enumerate(islice(uneven, max(first_lines.values()))):
            late = (name for name, first in first_lines.items() if number < first)
            added = "".join(f', "{name}": {_BEFORE_ANY.get(name, "null")}' for name in late)
            file.write(line.removesuffix("}\n") + added + "}\n")
        shutil.copyfileobj(uneven, file)


def _write_conll(sentences: Iterable[Sentence], path: Path) -> int:
    """Without ids: to most readers of CoNLL, a comment is a word."""
    with _open(path) as file:
        return sum(1 for _ in map(file.write, _conll(sentences)))


def _conll(sentences: Iterable[Sentence]) -> Iterator[str]:
    document = 0
    for sentence in sentences:
        if DOCSTART in sentence.tokens or re.search(r"[\t\r\n]", "".join(sentence.tokens)):
            raise InputError(
                f"{Place(sentence.file, sentence.line)}: CoNLL cannot hold a word with a tab or a line break in it, "
                f"nor the word {DOCSTART}. Write a .jsonl file instead."
            )
        _refuse_overlaps(sentence)
        opening = f"{DOCSTART}\tO\n\n" if sentence.document != document else ""
        document = sentence.document
        yield opening + "\n".join(map("\t".join, zip(sentence.tokens, sentence.ner_tags, strict=True))) + "\n\n"


def _refuse_overlaps(sentence: Sentence) -> None:
    for *pair, _ in overlapping_pairs(sentence.spans or ()):
        both = " and ".join(f"{quoted(' '.join(sentence.tokens[start:end]))} ({name})" for start, end, name in pair)
        raise InputError(
            f"{Place(sentence.file, sentence.line)}: {both} overlap, and CoNLL has one tag a word. "
            "For both, write a .jsonl file. For one, pass --on_overlap longest."
        )


_WRITERS: dict[str, Callable[[Iterable[Any], Path], int]] = {".jsonl": _write_json_lines, ".conll": _write_conll}


# --- was checking.py
# `check` and `convert`: labelled data read for its own sake, with no model.


def check(*data: "PathLike | InMemory", **options: Any) -> dict[str, Any]:
    """Check files, folders, globs, data sets or DataFrames, the training data first. The options are `read_corpus`'s.

    Returns `ok`, `faults`, `repairs`, `warnings` and `corpora`. Faults in the data are listed there, and not raised.
    """
    read_options = ReadOptions.of(config_of("check", options, READ_OPTIONS))
    if not data:
        raise InputError("check() has nothing to check. Pass a path, a data set or a DataFrame.")
    with showing_messages():
        return report_of(check_corpora(data, read_options))


def convert(data: "PathLike | InMemory", output: PathLike, **options: Any) -> dict[str, Any]:
    """Write a corpus to a .jsonl or .conll file, whole or not at all. The options are `read_corpus`'s.

    Returns the path as `output`, and as `records` the number of sentences, pairs or examples in it.
    """
    read_options = ReadOptions.of(config_of("convert", options, READ_OPTIONS))
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"convert() writes to a path, not to a {type(output).__name__}. Pass one such as out.jsonl.")
    with showing_messages():
        count = write_converted(data, target := Path(output).expanduser(), read_options)
        log.info(f"Wrote {counted(count, read_options.noun)} to {output}")
    return {"output": str(target), "records": count}


def report_of(corpus_check: CorpusCheck) -> dict[str, Any]:
    findings = corpus_check.findings
    return {
        "ok": not findings.stop_reading(corpus_check.options.on_bad_rows),
        **{f"{level}s": list(map(_as_json, findings.of(level))) for level in get_args(Level)},
        "corpora": [corpus.summary() for corpus in corpus_check.corpora],
    }


def _as_json(finding: Finding) -> dict[str, Any]:
    examples = [
        {"file": example.place.file, "line": example.place.line, "message": str(example), "fix": example.fix or None}
        for example in finding.examples
    ]
    return {"kind": finding.kind, "count": finding.count, "examples": examples}
