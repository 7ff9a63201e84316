"""MERGED."""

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
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ner_trainer.config import RUNNING_OPTIONS, PathLike, TrainConfig, config_of, inference_options, model_name
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.discovery import find_files, require_table
from ner_trainer.data.formats.objects import as_label
from ner_trainer.data.read import read_records, reads_as
from ner_trainer.data.records import Findings, ReadOptions, Sentence, printable, quoted
from ner_trainer.data.segmentation import UNSPACED, split_sentences
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.errors import InputError
from ner_trainer.storage import json_line
from ner_trainer.tasks.ner.tagger import Entity, Tagger
from ner_trainer.tasks.streams import Output, Request, in_batches, showing_progress, weight_of, with_fields

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory


# --- was suggesting/copies.py
# Near-copies, by MinHash: texts that share half their runs of letters. It does not matter how words are divided.

Signature = NDArray[np.uint8]  # a byte of each least hash

HASHES = 240  # few enough to count in a byte
MIN_SHARE = 0.5
RUN_BYTES = 6  # of UTF-8, so six Latin letters or two Chinese characters
RUNS_AT_ONCE = 4096

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_NOISE = re.compile(r"https?://[!-~]+|[\W_]")
_FACTORS = np.frombuffer(hashlib.shake_128(b"near-copies").digest(8 * HASHES), dtype="<u8") | np.uint64(1)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def signature_of(text: str) -> Signature:
    """Case, spaces, punctuation and links are passed over, and all numbers are alike."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    letters = (re.sub(r"\d+", "0", _NOISE.sub("", plain)) or plain).encode(errors="replace").ljust(RUN_BYTES)
    codes, count = np.frombuffer(letters, dtype=np.uint8).astype(np.uint64), len(letters) - RUN_BYTES + 1
    runs = np.zeros(count, dtype=np.uint64)
    for place in range(RUN_BYTES):
        runs = runs << np.uint64(8) | codes[place : place + count]
    runs *= _FACTORS[0]
    runs ^= runs >> np.uint64(32)  # or runs that differ by a letter would have related hashes
    parts = np.split(runs, range(RUNS_AT_ONCE, count, RUNS_AT_ONCE))
    least = np.min([(part[:, None] * _FACTORS).min(0) for part in parts], axis=0)
    signature: Signature = (least >> np.uint64(24)).astype(np.uint8)
    return signature


class Signatures:
    """A row of bytes for each text, which can be compared with all the others at once."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def put(self, signature: Signature, row: int | None = None) -> None:
        start = len(self._bytes) if row is None else row * HASHES
        self._bytes[start : start + HASHES] = signature.tobytes()

    def rows_like(self, signature: Signature) -> list[int]:
        agree = np.frombuffer(self._bytes, dtype=np.uint8).reshape(-1, HASHES) == signature
        return list(map(int, np.flatnonzero(agree.view(np.uint8).sum(1, dtype=np.uint8) >= MIN_SHARE * HASHES)))


# --- was suggesting/uncertainty.py
# How unsure a model is of a text.

MIN_WORDS = 15


class Candidate(NamedTuple):
    source: Text
    entities: list[Entity]
    uncertainty: float


def candidates_among(batch: list[Text], tagger: Tagger) -> Iterator[Candidate]:
    """Those that have a letter or a digit."""
    for number, answers in groupby(tagger._answers([item.text for item in batch]), key=lambda answer: answer[0]):
        entities, log_probability = [], 0.0
        for _, found, reading in answers:
            entities += found
            log_probability += reading.log_probability()
        if words := words_in(batch[number].text):
            yield Candidate(batch[number], entities, uncertainty_of(log_probability, words))


def uncertainty_of(log_probability: float, words: list[str]) -> float:
    """From 0 to 1: the doubt per word, as in MNLP (arXiv 1707.05928), since it is words that cost a labeller's time.

    That alone would favour scraps, where one odd word is all there is, so few different words count for less.
    """
    return max(0.0, -math.expm1(log_probability / len(words))) * min(1.0, len(set(words)) / MIN_WORDS) ** 2


# --- was suggesting/shortlist.py
# The best texts of a stream, in memory that their number bounds.

T = TypeVar("T")


class Shortlist(Generic[T]):
    """Near-copies compete for one place as they come, so no flood of them can crowd other texts out."""

    def __init__(self, count: int) -> None:
        self._count, self._offers, self._signatures = count, 0, Signatures()
        self._items: list[T] = []
        self._ranks: list[tuple[float, int, int]] = []  # a heap of (worth, -arrival, place): the first to go is on top

    def has_room_for(self, worth: float) -> bool:
        return len(self._items) < self._count or worth > self._ranks[0][0]

    def offer(self, item: T, text: str, worth: float) -> None:
        if not self.has_room_for(worth):
            return
        self._offers += 1
        rivals = self._signatures.rows_like(signature := signature_of(text))
        if len(rivals) > 1:  # taking the place of several would leave a gap, which nothing that has passed could fill
            return
        if rivals:
            at = next(at for at, (*_, place) in enumerate(self._ranks) if place == rivals[0])
            if worth <= self._ranks[at][0]:
                return
            self._ranks[at] = worth, -self._offers, (place := rivals[0])
            heapq.heapify(self._ranks)
        elif len(self._items) < self._count:
            heapq.heappush(self._ranks, (worth, -self._offers, place := len(self._items)))
        else:
            heapq.heapreplace(self._ranks, (worth, -self._offers, place := self._ranks[0][2]))
        self._items[place : place + 1] = [item]
        self._signatures.put(signature, place)

    def best_first(self) -> list[T]:
        return [self._items[place] for *_, place in sorted(self._ranks, reverse=True)]


# --- was suggesting/outputs.py
# A suggestion as the annotation tools import it.

FROM_NAME, TO_NAME = "label", "text"  # as in Label Studio's template for named entities
DIGITS = 6


def as_line(candidate: Candidate) -> Output:
    """As `predict` writes it, with the entities again under `label`, which is where doccano looks."""
    (text, fields, *_), entities, uncertainty = candidate
    label = as_label(text, entities)
    own = {"text": text, "entities": entities, "uncertainty": round(uncertainty, DIGITS), "label": label}
    return with_fields(own, fields)


def as_task(line: Output, from_name: str, to_name: str) -> Output:
    """For Label Studio, which counts code points, and can sort by a prediction's score."""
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
    data = {name: value for name, value in line.items() if name not in ("entities", "label")}
    return {"data": data, "predictions": [prediction]}


# --- was suggesting/excluded.py
# `--exclude`: text that is labelled already, or held out.

EXCLUDE_OPTIONS = ReadOptions(on_overlap="keep")  # those of the command describe the pool
_LIKE_A_PATH = re.compile(r"\S*[/*]\S*|\S+\.[a-z]+")
_WORD_AND_TAG = re.compile(r"(?:\S+\s+){1,3}(?:O|\d+|[BIESLU]-\S+)\s*")


class Excluded:
    def __init__(self, sources: Any, config: TrainConfig) -> None:
        self._signatures, self._is_empty = Signatures(), True
        for data, name in _each(sources):
            dataset, count = None if isinstance(data, Path) else data, 0
            path = name if dataset is not None else str(data)
            is_labelled = not isinstance(data, list) and reads_as(path, EXCLUDE_OPTIONS, dataset)
            for text in _labelled(data, name) if is_labelled else _unlabelled(data, name, config.text_column_name):
                for part in {text, *_sentences(text)}:
                    self._signatures.put(signature_of(part))
                count, self._is_empty = count + 1, False
            log.info(f"Excluding {counted(count, 'labelled sentence' if is_labelled else 'text')} of {name}.")

    def holds(self, text: str) -> bool:
        """A near-copy of it, or of most of it: a labelled document is read as its sentences."""
        if self._is_empty:
            return False
        return self._has(text) or 2 * sum(map(len, filter(self._has, _sentences(text)))) > len(text)

    def _has(self, text: str) -> bool:
        return bool(self._signatures.rows_like(signature_of(text)))


def _sentences(text: str) -> list[str]:
    """None, if the text is only one."""
    sentences = [text[words[0][0] : words[-1][1]] for words in split_sentences(text, cased=not text.islower())]
    return sentences if len(sentences) > 1 else []


def _each(sources: Any, *, is_inner: bool = False) -> Iterator[tuple[Any, str]]:
    """Each file, table, or list of texts or records, with its name. A folder's splits are all taken."""
    if isinstance(sources, str | os.PathLike):
        yield from ((file, printable(str(file))) for file in _files(sources))
    elif isinstance(sources, dict):  # as a DatasetDict is
        yield from _each(list(sources.values()))
    elif _is_table(sources):
        yield require_table(sources, "What is excluded") if hasattr(sources, "columns") else sources, "the table"
    elif hasattr(sources, "dtype") or hasattr(sources, "features"):  # a column of one
        yield list(sources), "the column"
    elif isinstance(sources, Iterable) and not isinstance(sources, bytes):
        items = list(sources)
        if is_inner and _are_texts(items):
            yield items, "the list"
            return
        if records := list(filter(_is_record, items)):  # a task of Label Studio has its text under "data"
            yield [it["data"] if isinstance(it.get("data"), dict) else it for it in records], "the list"
        for item in filterfalse(_is_record, items):
            yield from _each(item, is_inner=True)
    elif sources is not None:
        raise InputError(f"exclude takes paths, tables, and lists of texts or dicts, not {type(sources).__name__}.")


def _files(path: PathLike) -> list[Path]:
    findings = Findings()
    try:
        files = list(chain(*find_files(path, EXCLUDE_OPTIONS, findings).values()))
    except InputError as error:
        if isinstance(path, str) and not (_LIKE_A_PATH.fullmatch(path) or os.path.exists(path)):  # noqa: PTH110
            raise InputError(f"{error} From Python, texts go in a list of their own: exclude=[texts].") from None
        raise
    findings.settle("skip")
    return files


def _is_table(item: Any) -> bool:
    return hasattr(item, "columns") or hasattr(item, "with_format")


def _is_record(item: Any) -> bool:
    return isinstance(item, dict) and not any(map(_is_table, item.values()))


def _are_texts(items: list[Any]) -> bool:
    """A list of paths must not pass for texts, or nothing would be excluded."""
    if not all(isinstance(item, str) for item in items):
        return False
    return not any(map(os.path.isfile, items)) and not all(map(_LIKE_A_PATH.fullmatch, items))


def _labelled(data: Any, name: str) -> Iterator[str]:
    findings = Findings()
    for record in read_records([data] if isinstance(data, Path) else data, name, EXCLUDE_OPTIONS, findings):
        assert isinstance(record, Sentence)
        yield " ".join(record.tokens)
    if findings.stop_reading("skip"):
        findings.settle("skip")
    if faults := findings.count("fault"):  # its repairs are of no matter here
        log.warning(
            f"{name} has {counted(faults, 'faulty record')}, whose text is not excluded. Run `ner-trainer check`."
        )


def _unlabelled(data: Any, name: str, column: str | None) -> Iterator[str]:
    data = str(data) if isinstance(data, Path) else data
    with ExitStack() as stack:
        try:
            found = stack.enter_context(open_texts(data, replace(EXCLUDE_OPTIONS, text_column_name=column)))
        except InputError:  # the option is the pool's, and need not fit
            found = stack.enter_context(open_texts(data, EXCLUDE_OPTIONS))
        texts = (item.text for item in found.items if item.text.strip())
        first = list(islice(texts, 100))
        if isinstance(data, str) and sum(bool(_WORD_AND_TAG.fullmatch(text)) for text in first) > 0.9 * len(first):
            raise InputError(
                f"{name} seems to have a word and its tag a line, but cannot be read so. `ner-trainer check` says why. "
                "Exclude what `ner-trainer convert` makes of it."
            )
        yield from chain(first, texts)


# --- was suggesting/__init__.py
# `suggest`: the unlabelled texts that are most worth labelling.

OPTIONS = ("format", "text_column_name", "encoding", "on_bad_rows", *RUNNING_OPTIONS)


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
    """The `count` texts that the model is least sure of, with no near-copies, the most useful first.

    `data` is as for `predict`. `exclude` is one or several paths or tables, labelled or not, whose texts are not to be
    chosen. It also takes earlier suggestions, a Series, and texts in a list of their own: `exclude=[texts]`.
    With `label_studio` they come as its tasks, for the labelling tag `from_name` on the text tag `to_name`.
    """
    if data is None:
        raise InputError("suggest() has no text to read. Pass a path, a table or a list of texts.")
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    config = config_of("suggest", options, OPTIONS)
    with showing_messages():
        chosen = choose(model_name(model), data, config, count, exclude, label_studio, from_name, to_name)
    return [json.loads(json_line(output)) for output in chosen]  # so a date is a string here too


def choose(
    model: str,
    data: Any,
    config: TrainConfig,
    count: int,
    exclude: Any,
    label_studio: bool,
    from_name: str,
    to_name: str,
) -> list[Output]:
    """With no `data`, from standard input."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count cannot be {count!r}. It takes a whole number from 1.")
    if not label_studio and (from_name, to_name) != (FROM_NAME, TO_NAME):
        raise InputError("--from_name and --to_name name tags of Label Studio. Add --label_studio, or drop them.")
    if isinstance(data, str) and not (glob.has_magic(data) or os.path.exists(os.path.expanduser(data))):  # noqa: PTH110, PTH111
        raise InputError(f"There is no file {quoted(data, 200)}. Check the path.")  # `predict` would advise --text
    shortlist = Shortlist[Candidate](count)
    with Request(model, data, None, config).open_texts() as texts:
        excluded = Excluded(exclude, config)
        for candidate in _candidates(texts, Tagger.from_pretrained(model, **inference_options(config))):
            if shortlist.has_room_for(candidate.uncertainty) and not excluded.holds(candidate.source.text):
                shortlist.offer(candidate, candidate.source.text, candidate.uncertainty)
    lines = list(map(as_line, shortlist.best_first()))
    if len(lines) < count:
        log.warning(
            f"Found only {counted(len(lines), 'text')}, apart from any that are blank, near-copies or excluded."
        )
    return [as_task(line, from_name, to_name) for line in lines] if label_studio else lines


def _candidates(texts: Texts, tagger: Tagger) -> Iterator[Candidate]:
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + weight_of(item.fields)):
            yield from candidates_among(batch, tagger)
            advance(len(batch), batch[-1].line)
