"""Read --unlabelled_file as a corpus, for a teacher or a list of terms, and find what of it is held out elsewhere."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import REHEARSAL_VARIABLES, TrainConfig
from ner_trainer.console import log
from ner_trainer.data.char_spans import DECLARED
from ner_trainer.data.corpus import column, store
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import Findings, ReadOptions, Sentence, escape_surrogates, without_surrogates
from ner_trainer.data.segmentation import split_sentences
from ner_trainer.data.source import Source
from ner_trainer.data.terms import Terms
from ner_trainer.data.unlabelled import open_texts, require_file
from ner_trainer.errors import InputError
from ner_trainer.migrations import pack_sentences
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.streams import normalize_text

# The reading options describe the labelled files, so the unlabelled one has these of its own.
UNLABELLED_OPTIONS = {
    "format": "unlabelled_format",
    "encoding": "unlabelled_encoding",
    "text_column_name": "unlabelled_column_name",
}
MAX_REHEARSAL_SENTENCES = 500  # where a rehearsal is cut short, so is the teacher's work
MIN_LETTERS = 24  # a shorter sentence may occur inside another by chance
_NO_LETTERS = re.compile(r"[\W_]+")


def read_unlabelled(config: TrainConfig, rule: SplittingRule, *, as_words: bool = False) -> Dataset:
    """Read --unlabelled_file for a teacher. Each text is a document, with a row for each example under the rule."""
    file = escape_surrogates(str(config.unlabelled_file))

    def cut(text: str, document: int, line: int) -> Iterator[Sentence]:
        for words, raw in _cut_into_words(text, rule) if as_words else _cut_into_rows(text, rule):
            yield Sentence(words, ["O"] * len(words), document, file, line, **raw)

    is_rehearsal = os.environ.get(REHEARSAL_VARIABLES["max_train_steps"])
    return _read_texts(config, cut, MAX_REHEARSAL_SENTENCES if is_rehearsal else None)


def label_by_terms(config: TrainConfig, terms: Terms) -> Dataset:
    """Read --unlabelled_file as labelled text is read, with the matches of the terms as its entities."""
    source = Source(str(config.unlabelled_file), ReadOptions(), Findings())

    def label(text: str, _: int, line: int) -> list[Sentence]:
        text = without_surrogates(text)
        return read_spans(text, terms.find(text), source, line, style=DECLARED._replace(types_are_final=True))

    return _read_texts(config, label)


def _read_texts(
    config: TrainConfig, to_sentences: Callable[[str, int, int], Iterable[Sentence]], limit: int | None = None
) -> Dataset:
    """Store --unlabelled_file as a corpus. `to_sentences` takes a text, its number and its line."""
    file = str(config.unlabelled_file)
    stated = {name: getattr(config, own) for name, own in UNLABELLED_OPTIONS.items()}

    def sentences() -> Iterator[Sentence]:
        """Yield the sentences of all the file's texts, and refuse a file without any."""
        sentence = None
        with open_texts(file, replace(ReadOptions.of(config), **stated)) as texts:
            for number, (text, _, line) in enumerate(texts.items):
                for sentence in to_sentences(text, number, line):
                    yield sentence
        if sentence is None:
            raise InputError(f"{file} holds no text. Pass another --unlabelled_file.")

    log.info(f"Reading {file}.")
    require_file(file, "Check the path of --unlabelled_file")
    try:
        return Dataset.from_file(str(store(islice(sentences(), limit))))
    except InputError as error:  # it names the reading options, which have other names for this file
        message = str(error)
        for name, own in UNLABELLED_OPTIONS.items():
            message = message.replace(f"--{name}", f"--{own}")
        raise InputError(message) from None


def _cut_into_rows(text: str, rule: SplittingRule) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each example's words, and the fields of its raw text. Together those are the whole text."""
    examples = replace(rule, margins=False, edges=()).split(text)
    start = 0
    for example, following in pairwise(chain(examples, [None])):
        end = following.offsets[0][0] if following else len(text)
        assert example
        raw = {"text": without_surrogates(text[start:end]), "text_start": start, "char_spans": [], "in_document": True}
        yield list(example.words), raw
        start = end


def _cut_into_words(text: str, rule: SplittingRule) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each example's words as releases up to 8d6dfc4 cut them, without the raw text."""
    sentences = (rule.recut(text, words) for words in split_sentences(text, cased=rule.cased))
    for offsets in pack_sentences(sentences, rule.passage_words):
        yield [normalize_text(text[start:end]) for start, end in offsets], {}


def find_leaks(text: Dataset, corpora: Iterable[Dataset]) -> NDArray[np.bool_]:
    """Tell for each sentence whether it is or contains a sentence of those corpora, by its letters in any case."""
    whole = {letters for corpus in corpora for words in column(corpus, "tokens") for letters in _sentence_keys(words)}
    by_start = defaultdict(list)
    for letters in whole:
        if len(letters) >= MIN_LETTERS:
            by_start[letters[:MIN_LETTERS]].append(letters)

    def is_known(words: Sequence[str]) -> bool:
        """Look for a known sentence at every word, since raw text does not mark where a headline ends."""
        parts = list(map(_letters, words))
        letters = "".join(parts)
        return (letters or "".join(words)) in whole or any(
            letters.startswith(known, start)
            for start in accumulate(map(len, parts), initial=0)
            for known in by_start.get(letters[start : start + MIN_LETTERS], ())
        )

    if not whole:
        return np.zeros(len(text), dtype=bool)
    return np.fromiter(map(is_known, column(text, "tokens")), dtype=bool)


def _sentence_keys(words: Sequence[str]) -> Iterator[str]:
    """Yield the letters of an example, and of each long sentence in it, which raw text would have on its own."""
    text = " ".join(words)
    yield _letters(text) or "".join(words)
    parts = (_letters(text[sentence[0][0] : sentence[-1][1]]) for sentence in split_sentences(text))
    yield from (letters for letters in parts if len(letters) >= MIN_LETTERS)


def _letters(text: str) -> str:
    """Return the text's letters and digits, case-folded."""
    return _NO_LETTERS.sub("", text.casefold())
