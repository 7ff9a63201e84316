"""What `sample` and `suggest` share: their arguments, near-duplicates and `--exclude`, and the forms of their picks.

Near-duplicates share half their shingles (short runs of letters) by MinHash, however their words are divided.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from itertools import chain, filterfalse, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.discovery import NoDataFiles, find_files, find_texts, is_unread_document, require_table
from ner_trainer.data.documents import DocumentReader, is_document
from ner_trainer.data.files import as_json
from ner_trainer.data.formats.objects import SUGGESTED, doccano_labels
from ner_trainer.data.read import read_records, reads_as
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY, Findings, ReadOptions, Sentence, printable
from ner_trainer.data.segmentation import split_sentences
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line
from ner_trainer.tasks import Output, add_input_fields
from ner_trainer.tasks.ner.tagger import Entity

FROM_NAME, TO_NAME = "label", "text"  # as in Label Studio's template for named entities
DIGITS = 6  # of an uncertainty in the output
# The tools use these names themselves. An input field that had one would fail the import, or spoil the export.
_RESERVED_NAMES = (
    *("data", "filename", "upload_name", "example_uuid", "cls", "Comments", "relations"),  # doccano
    *("annotation_id", "annotator"),  # Label Studio
)


# The command's reading options describe the pool alone. Only the texts count, so any labels pass, checked or not.
EXCLUDE_OPTIONS = ReadOptions(on_overlap="keep", as_released=True)

HASHES = 240  # few enough to count in a byte
MIN_SIMILARITY = 0.5  # the share of hashes on which near-duplicates agree
SHINGLE_BYTES = 6  # of UTF-8, so six Latin letters or two Chinese characters
SHINGLES_AT_ONCE = 4096
_FACTORS = np.frombuffer(hashlib.shake_128(b"near-copies").digest(8 * HASHES), dtype="<u8") | np.uint64(1)

_LINK_OR_PUNCTUATION = re.compile(r"https?://[!-~]+|[\W_]")
_LIKE_A_PATH = re.compile(r"\S*[/*]\S*|\S+\.[a-z]+")
_WORD_AND_TAG = re.compile(r"(?:\S+\s+){1,3}(?:O|\d+|[BIESLU]-\S+)\s*")

Signature = NDArray[np.uint8]  # one byte of the minimum of each hash function


class Pick(NamedTuple):
    """A text to be labelled, with the entities that a model or a list of terms found in it."""

    source: Text
    entities: list[Entity]
    uncertainty: float | None  # None where no model has read it


class LabelStudioTags(NamedTuple):
    """The `name`s of a Label Studio project's <Labels> and <Text>."""

    from_name: str
    to_name: str


def require_count(count: object) -> int:
    """Return the number of texts to pick, or refuse it."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count cannot be {count!r}. It takes a whole number from 1.")
    return int(count)


def label_studio_tags(label_studio: bool, from_name: str, to_name: str) -> LabelStudioTags | None:
    """Return the tags that Label Studio's tasks are for, or None if JSON Lines are wanted."""
    if not label_studio and (from_name, to_name) != (FROM_NAME, TO_NAME):
        raise InputError("--from_name and --to_name name tags of Label Studio. Add --label_studio, or drop them.")
    return LabelStudioTags(from_name, to_name) if label_studio else None


def open_pool(data: Any, config: TrainConfig) -> AbstractContextManager[Texts]:
    """Open the texts to pick from, or standard input if `data` is None."""
    if data is None and sys.stdin.isatty():
        raise InputError("There is no text to read. Pass a file, or pipe text in.")
    return open_texts(data, ReadOptions.of(config))


def as_printed(outputs: list[Output]) -> list[Output]:
    """Return outputs as the command's reader would get them, so that a date is a string here too."""
    return [json.loads(json_line(output)) for output in outputs]


def format_picks(picks: list[Pick], label_studio: LabelStudioTags | None) -> list[Output]:
    """Format picks as JSON lines, or as Label Studio's tasks."""
    reserved = [*_RESERVED_NAMES, *(label_studio or ())[:1]]
    lines = [_as_json_line(pick, reserved) for pick in picks]
    return [_as_label_studio_task(line, label_studio) for line in lines] if label_studio else _fill_gaps(lines)


def _as_json_line(pick: Pick, reserved: list[str]) -> Output:
    """Format a pick as `predict` does, with its uncertainty, and its entities again for doccano.

    doccano edits `label` and drops `entities`, so only the copy under `suggested` shows later what was changed.
    """
    text, entities = pick.source.text, pick.entities
    uncertainty = pick.uncertainty and round(pick.uncertainty, DIGITS)
    line: Output = {"text": text, "entities": entities, "uncertainty": uncertainty}
    line |= {name: doccano_labels(text, entities) for name in ("label", SUGGESTED)} | {VERSION_KEY: RECORD_VERSION}
    with_fields = add_input_fields(dict.fromkeys(reserved) | line, pick.source.fields)
    return line | {name: value for name, value in with_fields.items() if name not in reserved}


def _fill_gaps(lines: list[Output]) -> list[Output]:
    """Give all lines the same keys. doccano makes NaN of a missing key or a null among numbers, and imports nothing."""
    gaps: dict[str, str | None] = {name: None for line in lines for name in line}
    gaps |= {name: "" for line in lines for name, value in line.items() if type(as_json(value)) in (int, float)}
    return [
        {name: gap if as_json(line.get(name)) is None else line[name] for name, gap in gaps.items()} for line in lines
    ]


def _as_label_studio_task(line: Output, tags: LabelStudioTags) -> Output:
    """Turn a JSON line into a task for Label Studio, which counts code points and can sort by a prediction's score."""
    regions = [
        {
            "id": f"entity{number}",
            **tags._asdict(),
            "type": "labels",
            "value": {"start": found["start"], "end": found["end"], "text": found["text"], "labels": [found["label"]]},
            "score": found["probability"],
        }
        for number, found in enumerate(line["entities"], 1)
    ]
    score = {} if line["uncertainty"] is None else {"score": round(1 - line["uncertainty"], DIGITS)}
    data = {name: value for name, value in line.items() if name not in ("entities", "label", SUGGESTED, VERSION_KEY)}
    return {"data": data, "predictions": [{"model_version": "ner_trainer", **score, "result": regions}]}


def minhash(text: str) -> Signature:
    """Return a text's MinHash signature. Case, spaces, punctuation and links are ignored, and all numbers are alike."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = re.sub(r"\d+", "0", _LINK_OR_PUNCTUATION.sub("", plain)) or plain
    letters = plain.encode(errors="replace").ljust(SHINGLE_BYTES)
    codes = np.frombuffer(letters, dtype=np.uint8).astype(np.uint64)
    count = len(letters) - SHINGLE_BYTES + 1
    shingles = np.zeros(count, dtype=np.uint64)
    for offset in range(SHINGLE_BYTES):
        shingles = shingles << np.uint64(8) | codes[offset : offset + count]
    shingles *= _FACTORS[0]
    shingles ^= shingles >> np.uint64(32)  # otherwise shingles that differ by a letter would have related hashes
    parts = np.split(shingles, range(SHINGLES_AT_ONCE, count, SHINGLES_AT_ONCE))
    minima = np.min([(part[:, None] * _FACTORS).min(0) for part in parts], axis=0)
    signature: Signature = (minima >> np.uint64(24)).astype(np.uint8)
    return signature


class MinHashIndex:
    """The MinHash signatures of many texts, a row of bytes each, which are searched all at once."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def put(self, signature: Signature, row: int | None = None) -> None:
        """Append a signature, or store it in place of the one in `row`."""
        start = len(self._bytes) if row is None else row * HASHES
        self._bytes[start : start + HASHES] = signature.tobytes()

    def find_similar(self, signature: Signature) -> list[int]:
        """Return the rows whose texts are near-duplicates of the text with this signature."""
        agree = np.frombuffer(self._bytes, dtype=np.uint8).reshape(-1, HASHES) == signature
        matches = agree.view(np.uint8).sum(1, dtype=np.uint8)
        return list(map(int, np.flatnonzero(matches >= MIN_SIMILARITY * HASHES)))


class ExcludedTexts:
    """The texts that `--exclude` names, indexed whole, by sentence and by line, since the pool may be cut otherwise."""

    def __init__(self, sources: Any, text_column: str | None) -> None:
        self._signatures, self._is_empty = MinHashIndex(), True
        documents = 0
        with DocumentReader(None) as reader:
            for data, name in _flatten_sources(sources):
                path, table = (str(data), None) if isinstance(data, Path) else (name, data)
                if isinstance(data, Path) and is_document(data):
                    documents += self._add([reader.read(data)])
                elif not isinstance(data, list) and reads_as(path, EXCLUDE_OPTIONS, table):
                    count = self._add(_read_labelled(data, name))
                    log.info(f"Excluding {counted(count, 'sentence')} of {name}.")
                else:
                    count = self._add(_read_unlabelled(data, name, text_column))
                    log.info(f"Excluding {counted(count, 'text')} of {name}.")
        if documents:
            log.info(f"Excluding {counted(documents, 'document')}.")

    def _add(self, texts: Iterable[str]) -> int:
        """Index these texts, and return their number."""
        count = 0
        for text in texts:
            for part in {text, *_inner_sentences(text), *_inner_lines(text)}:
                self._signatures.put(minhash(part))
            count, self._is_empty = count + 1, False
        return count

    def covers(self, text: str) -> bool:
        """Tell whether a text, or most of it by sentences or by lines, is a near-duplicate of excluded text."""
        if self._is_empty:
            return False
        if self._has_duplicate(text):
            return True
        # A heading or a list of names is one sentence of many lines, and a wrapped sentence is too.
        divided = (_inner_sentences(text), _inner_lines(text))
        return any(sum(map(len, filter(self._has_duplicate, parts))) > sum(map(len, parts)) / 2 for parts in divided)

    def _has_duplicate(self, text: str) -> bool:
        """Tell whether any one excluded text or sentence is a near-duplicate of this text."""
        return bool(self._signatures.find_similar(minhash(text)))


def _inner_sentences(text: str) -> list[str]:
    """Split a text into its sentences. Return an empty list if it has only one."""
    sentences = [text[words[0][0] : words[-1][1]] for words in split_sentences(text, cased=not text.islower())]
    return sentences if len(sentences) > 1 else []


def _inner_lines(text: str) -> list[str]:
    """Split a text into its lines, and those into their sentences. Return an empty list if it has only one line."""
    lines = list(filter(str.strip, text.split("\n")))
    return [part for line in lines for part in _inner_sentences(line) or [line]] if len(lines) > 1 else []


def _flatten_sources(sources: Any, *, is_inner: bool = False) -> Iterator[tuple[Any, str]]:
    """Yield each file, table, or list of texts or records in the `exclude` argument, with its name for messages."""
    if isinstance(sources, str | os.PathLike):
        yield from ((file, printable(str(file))) for file in _list_excluded_files(sources))
    elif isinstance(sources, dict):  # such as a DatasetDict
        yield from _flatten_sources(list(sources.values()))
    elif _is_table(sources):
        yield require_table(sources, "What is excluded") if hasattr(sources, "columns") else sources, "the table"
    elif hasattr(sources, "dtype") or hasattr(sources, "features"):  # a column of a table
        yield list(sources), "the column"
    elif isinstance(sources, Iterable) and not isinstance(sources, bytes):
        items = list(sources)
        if is_inner and _are_texts(items):
            yield items, "the list"
            return
        if records := list(filter(_is_record, items)):  # a task of Label Studio has its text under "data"
            yield [it["data"] if isinstance(it.get("data"), dict) else it for it in records], "the list"
        for item in filterfalse(_is_record, items):
            yield from _flatten_sources(item, is_inner=True)
    elif sources is not None:
        raise InputError(f"exclude takes paths, tables, and lists of texts or dicts, not {type(sources).__name__}.")


def _list_excluded_files(path: PathLike) -> list[Path]:
    """List the documents, and the data files of all splits, in a file, folder or glob that `exclude` names."""
    findings, documents = Findings(), list[Path]()
    with suppress(InputError):  # `find_files` says the same
        texts = find_texts(path, Findings())
        documents = [file for file in texts if is_document(file) or is_unread_document(file)]
    try:
        files = list(chain(*find_files(path, EXCLUDE_OPTIONS, findings, set(documents)).values()))
    except InputError as error:
        if documents and isinstance(error, NoDataFiles):
            return documents
        if isinstance(path, str) and not (_LIKE_A_PATH.fullmatch(path) or os.path.exists(path)):  # noqa: PTH110
            raise InputError(f"{error} From Python, texts go in a list of their own: exclude=[texts].") from None
        raise
    findings.raise_or_log("skip")
    return list(dict.fromkeys([*files, *documents]))


def _is_table(item: Any) -> bool:
    return hasattr(item, "columns") or hasattr(item, "with_format")


def _is_record(item: Any) -> bool:
    """Tell whether an item is a dict of one text's fields, and not a dict of tables."""
    return isinstance(item, dict) and not any(map(_is_table, item.values()))


def _are_texts(items: list[Any]) -> bool:
    """Tell whether a list holds texts, and not paths. Paths taken for texts would exclude nothing."""
    if not all(isinstance(item, str) for item in items):
        return False
    return not any(map(os.path.isfile, items)) and not all(map(_LIKE_A_PATH.fullmatch, items))


def _read_labelled(data: Any, name: str) -> Iterator[str]:
    """Yield the text of each sentence in a labelled file or table, and warn of the faulty records that are skipped."""
    findings = Findings()
    for record in read_records([data] if isinstance(data, Path) else data, name, EXCLUDE_OPTIONS, findings):
        assert isinstance(record, Sentence)
        yield record.text or " ".join(record.tokens)
    if findings.must_refuse("skip"):
        findings.raise_or_log("skip")
    if faults := findings.count("fault"):  # repairs to labels do not affect the text
        log.warning(
            f"{name} has {counted(faults, 'faulty record')}, whose text is not excluded. Run `ner-trainer check`."
        )


def _read_unlabelled(data: Any, name: str, column: str | None) -> Iterator[str]:
    """Yield the texts of an unlabelled file, table or list. Refuse a file that looks like unreadable CoNLL."""
    data = str(data) if isinstance(data, Path) else data
    with ExitStack() as stack:
        try:
            found = stack.enter_context(open_texts(data, replace(EXCLUDE_OPTIONS, text_column_name=column)))
        except InputError:  # --text_column_name describes the pool, and need not fit this file
            found = stack.enter_context(open_texts(data, EXCLUDE_OPTIONS))
        texts = (item.text for item in found.items if item.text.strip())
        first = list(islice(texts, 100))
        if isinstance(data, str) and sum(bool(_WORD_AND_TAG.fullmatch(text)) for text in first) > 0.9 * len(first):
            raise InputError(
                f"{name} seems to have a word and its tag a line, but cannot be read so. `ner-trainer check` says why. "
                "Exclude what `ner-trainer convert` makes of it."
            )
        yield from chain(first, texts)
