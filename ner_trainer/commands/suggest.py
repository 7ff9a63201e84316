"""`suggest`: pick the unlabelled texts that are most worth labelling. Memory grows with --count, not with the pool.

Texts are ranked by the model's uncertainty. Near-duplicates, of one another or of excluded texts, are left out: these
are texts that share half their shingles (short runs of letters) by MinHash, however their words are divided.
"""

from __future__ import annotations

import glob
import hashlib
import heapq
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, filterfalse, groupby, islice
from numbers import Integral
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import (
    RUNNING_OPTIONS,
    PathLike,
    TrainConfig,
    config_from_keywords,
    inference_options,
    model_name,
)
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.discovery import find_files, require_table
from ner_trainer.data.formats.objects import doccano_labels
from ner_trainer.data.read import read_records, reads_as
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY, Findings, ReadOptions, Sentence, printable, quoted
from ner_trainer.data.segmentation import UNSPACED, split_sentences
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line
from ner_trainer.tasks.ner.tagger import Entity, Tagger
from ner_trainer.tasks.streams import Output, Request, add_input_fields, in_batches, showing_progress, size_of_fields

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory

OPTIONS = ("format", "text_column_name", "encoding", "on_bad_rows", "terms", *RUNNING_OPTIONS)
EXCLUDE_OPTIONS = ReadOptions(on_overlap="keep")  # the command's reading options describe the pool alone
FROM_NAME, TO_NAME = "label", "text"  # as in Label Studio's template for named entities
DIGITS = 6  # of an uncertainty in the output
MIN_WORDS = 15  # with fewer distinct words, a text's uncertainty is scaled down

HASHES = 240  # few enough to count in a byte
MIN_SIMILARITY = 0.5  # the share of hashes on which near-duplicates agree
SHINGLE_BYTES = 6  # of UTF-8, so six Latin letters or two Chinese characters
SHINGLES_AT_ONCE = 4096
_FACTORS = np.frombuffer(hashlib.shake_128(b"near-copies").digest(8 * HASHES), dtype="<u8") | np.uint64(1)

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_LINK_OR_PUNCTUATION = re.compile(r"https?://[!-~]+|[\W_]")
_LIKE_A_PATH = re.compile(r"\S*[/*]\S*|\S+\.[a-z]+")
_WORD_AND_TAG = re.compile(r"(?:\S+\s+){1,3}(?:O|\d+|[BIESLU]-\S+)\s*")

Signature = NDArray[np.uint8]  # one byte of the minimum of each hash function
T = TypeVar("T")


class Candidate(NamedTuple):
    """A text of the pool, with the model's entities and uncertainty."""

    source: Text
    entities: list[Entity]
    uncertainty: float


def suggest(
    model: PathLike,
    data: PathLike | InMemory | Iterable[str],
    *,
    count: int,
    exclude: PathLike | InMemory | Iterable[Any] | None = None,
    label_studio: bool = False,
    from_name: str = FROM_NAME,
    to_name: str = TO_NAME,
    **options: Any,
) -> list[Output]:
    """Return the `count` texts that the model is least sure of, with no near-duplicates, the most useful first.

    `data` is as for `predict`. `exclude` is one or several paths or tables, labelled or not, whose texts are not to be
    chosen. It also takes earlier suggestions, a Series, and texts in a list of their own: `exclude=[texts]`.
    With `label_studio` they come as its tasks, for the labelling tag `from_name` on the text tag `to_name`.
    `terms` names lists whose matches are added to the entities. They do not change which texts are chosen.
    """
    if data is None:
        raise InputError("suggest() has no text to read. Pass a path, a table or a list of texts.")
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    config = config_from_keywords("suggest", options, OPTIONS)
    with showing_messages():
        chosen = select_texts(model_name(model), data, config, count, exclude, label_studio, from_name, to_name)
    return [json.loads(json_line(output)) for output in chosen]  # so a date is a string here too


def select_texts(
    model: str,
    data: Any,
    config: TrainConfig,
    count: int,
    exclude: Any,
    label_studio: bool,
    from_name: str,
    to_name: str,
) -> list[Output]:
    """Pick and format the texts that `suggest` returns. With no `data`, read the pool from standard input."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count cannot be {count!r}. It takes a whole number from 1.")
    if not label_studio and (from_name, to_name) != (FROM_NAME, TO_NAME):
        raise InputError("--from_name and --to_name name tags of Label Studio. Add --label_studio, or drop them.")
    if isinstance(data, str) and not (glob.has_magic(data) or os.path.exists(os.path.expanduser(data))):  # noqa: PTH110, PTH111
        raise InputError(f"There is no file {quoted(data, 200)}. Check the path.")  # `predict` would advise --text
    shortlist = Shortlist[Candidate](count)
    with Request(model, data, None, config).open_texts() as texts:
        excluded = ExcludedTexts(exclude, config.text_column_name)
        tagger = Tagger.from_pretrained(model, terms=config.terms, **inference_options(config))
        for candidate in _score_texts(texts, tagger):
            if shortlist.has_room_for(candidate.uncertainty) and not excluded.covers(candidate.source.text):
                shortlist.offer(candidate, candidate.source.text, candidate.uncertainty)
    lines = list(map(_as_json_line, shortlist.best_first()))
    if len(lines) < count:
        log.warning(
            f"Found only {counted(len(lines), 'text')}, apart from any that are blank, near-copies or excluded."
        )
    return [_as_label_studio_task(line, from_name, to_name) for line in lines] if label_studio else lines


def _score_texts(texts: Texts, tagger: Tagger) -> Iterator[Candidate]:
    """Tag the texts in batches, and yield each that has a letter or a digit with its entities and uncertainty."""
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + size_of_fields(item.fields)):
            for number, answers in groupby(tagger._tag_passages([item.text for item in batch]), key=itemgetter(0)):
                entities, log_probability = [], 0.0
                for _, found, prediction in answers:
                    entities += found
                    log_probability += prediction.log_probability()
                if words := _WORD.findall(batch[number].text.casefold()):
                    entities = tagger._add_terms(batch[number].text, entities)
                    yield Candidate(batch[number], entities, compute_uncertainty(log_probability, words))
            advance(len(batch), batch[-1].line)


def compute_uncertainty(log_probability: float, words: list[str]) -> float:
    """Return a text's uncertainty per word, from 0 to 1, as in MNLP (arXiv 1707.05928): words cost a labeller's time.

    That alone would favour short texts with one odd word, so texts of few distinct words are scaled down.
    """
    return max(0.0, -math.expm1(log_probability / len(words))) * min(1.0, len(set(words)) / MIN_WORDS) ** 2


def _as_json_line(candidate: Candidate) -> Output:
    """Format a candidate as `predict` does, with its uncertainty, and its entities again under `label` for doccano."""
    text, entities = candidate.source.text, candidate.entities
    line = {"text": text, "entities": entities, "uncertainty": round(candidate.uncertainty, DIGITS)}
    return add_input_fields(
        {**line, "label": doccano_labels(text, entities), VERSION_KEY: RECORD_VERSION}, candidate.source.fields
    )


def _as_label_studio_task(line: Output, from_name: str, to_name: str) -> Output:
    """Turn a JSON line into a task for Label Studio, which counts code points and can sort by a prediction's score."""
    regions = [
        {
            "id": f"entity{number}",
            "from_name": from_name,
            "to_name": to_name,
            "type": "labels",
            "value": {"start": found["start"], "end": found["end"], "text": found["text"], "labels": [found["label"]]},
            "score": found["probability"],
        }
        for number, found in enumerate(line["entities"], 1)
    ]
    prediction = {"model_version": "ner_trainer", "score": round(1 - line["uncertainty"], DIGITS), "result": regions}
    data = {name: value for name, value in line.items() if name not in ("entities", "label", VERSION_KEY)}
    return {"data": data, "predictions": [prediction]}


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


class Shortlist(Generic[T]):
    """The `count` highest-scoring items of a stream, of which no two are near-duplicates.

    Near-duplicates compete for one slot as they come, so that a flood of them cannot crowd other texts out.
    """

    def __init__(self, count: int) -> None:
        self._count, self._offers, self._signatures = count, 0, MinHashIndex()
        self._items: list[T] = []  # by slot, as the signatures are
        self._heap: list[tuple[float, int, int]] = []  # (score, -arrival, slot), with the next to be evicted on top

    def has_room_for(self, score: float) -> bool:
        """Tell whether a slot is free, or `score` beats the lowest that is kept."""
        return len(self._items) < self._count or score > self._heap[0][0]

    def offer(self, item: T, text: str, score: float) -> None:
        """Keep an item if it beats its near-duplicate or, having none, finds a free slot or beats the lowest score."""
        if not self.has_room_for(score):
            return
        self._offers += 1
        duplicates = self._signatures.find_similar(signature := minhash(text))
        if len(duplicates) > 1:  # evicting several would leave a gap, and the items that could fill it are gone
            return
        if duplicates:
            slot = duplicates[0]
            position = next(position for position, entry in enumerate(self._heap) if entry[2] == slot)
            if score <= self._heap[position][0]:
                return
            self._heap[position] = score, -self._offers, slot
            heapq.heapify(self._heap)
        elif (slot := len(self._items)) < self._count:
            heapq.heappush(self._heap, (score, -self._offers, slot))
        else:
            slot = self._heap[0][2]
            heapq.heapreplace(self._heap, (score, -self._offers, slot))
        self._items[slot : slot + 1] = [item]
        self._signatures.put(signature, slot)

    def best_first(self) -> list[T]:
        """Return the kept items, the highest score first."""
        return [self._items[slot] for *_, slot in sorted(self._heap, reverse=True)]


class ExcludedTexts:
    """The texts that `--exclude` names, indexed whole and by sentence, since labelled data is read as sentences."""

    def __init__(self, sources: Any, text_column: str | None) -> None:
        self._signatures, self._is_empty = MinHashIndex(), True
        for data, name in _flatten_sources(sources):
            path, table = (str(data), None) if isinstance(data, Path) else (name, data)
            is_labelled = not isinstance(data, list) and reads_as(path, EXCLUDE_OPTIONS, table)
            count = 0
            for text in _read_labelled(data, name) if is_labelled else _read_unlabelled(data, name, text_column):
                for part in {text, *_inner_sentences(text)}:
                    self._signatures.put(minhash(part))
                count, self._is_empty = count + 1, False
            log.info(f"Excluding {counted(count, 'labelled sentence' if is_labelled else 'text')} of {name}.")

    def covers(self, text: str) -> bool:
        """Tell whether a text, or the sentences that make up most of it, are near-duplicates of excluded text."""
        if self._is_empty:
            return False
        if self._has_duplicate(text):
            return True
        return sum(map(len, filter(self._has_duplicate, _inner_sentences(text)))) > len(text) / 2

    def _has_duplicate(self, text: str) -> bool:
        """Tell whether any one excluded text or sentence is a near-duplicate of this text."""
        return bool(self._signatures.find_similar(minhash(text)))


def _inner_sentences(text: str) -> list[str]:
    """Split a text into its sentences. Return an empty list if it has only one."""
    sentences = [text[words[0][0] : words[-1][1]] for words in split_sentences(text, cased=not text.islower())]
    return sentences if len(sentences) > 1 else []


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
    """List the data files of all splits in a file, folder or glob that `exclude` names."""
    findings = Findings()
    try:
        files = list(chain(*find_files(path, EXCLUDE_OPTIONS, findings).values()))
    except InputError as error:
        if isinstance(path, str) and not (_LIKE_A_PATH.fullmatch(path) or os.path.exists(path)):  # noqa: PTH110
            raise InputError(f"{error} From Python, texts go in a list of their own: exclude=[texts].") from None
        raise
    findings.raise_or_log("skip")
    return files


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
        yield " ".join(record.tokens)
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
