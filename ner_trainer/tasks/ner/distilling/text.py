"""The unlabelled text as a corpus, and which of its sentences a student may see."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import REHEARSAL_VARIABLES, TrainConfig
from ner_trainer.console import log
from ner_trainer.data.corpus import column, store
from ner_trainer.data.records import ReadOptions, Sentence, storable
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.data.text.words import split_sentences
from ner_trainer.data.unlabelled import open_texts
from ner_trainer.errors import InputError
from ner_trainer.tasks.texts import as_in_training

# The usual ones describe the labelled files.
OWN_OPTIONS = {
    "format": "unlabelled_format",
    "encoding": "unlabelled_encoding",
    "text_column_name": "unlabelled_column_name",
}
SENTENCES_REHEARSED = 500  # where a rehearsal is cut short, so is the teacher's work
LEAST_LETTERS = 24  # a shorter sentence may stand inside another by chance
_NO_LETTERS = re.compile(r"[\W_]+")


def read_unlabelled(config: TrainConfig, rule: SplittingRule) -> Dataset:
    """Each text is a document, whose sentences and words are those that `predict` would see."""
    file = str(config.unlabelled_file)
    stated = {name: getattr(config, own) for name, own in OWN_OPTIONS.items()}
    most = SENTENCES_REHEARSED if os.environ.get(REHEARSAL_VARIABLES["max_train_steps"]) else None

    def sentences() -> Iterator[Sentence]:
        count = 0
        with open_texts(file, replace(ReadOptions.of(config), **stated)) as texts:
            for document, (text, _, line) in enumerate(texts.items):
                for offsets in rule.split(text):
                    words, count = [as_in_training(text[start:end]) for start, end in offsets], count + 1
                    yield Sentence(words, ["O"] * len(words), document, storable(file), line)
        if not count:
            raise InputError(f"{file} holds no text. Pass another --unlabelled_file.")

    log.info(f"Reading {file}.")
    try:
        return Dataset.from_file(str(store(islice(sentences(), most))))
    except InputError as error:
        message = str(error).replace(", or pass a text with --text", " of --unlabelled_file")
        for name, own in OWN_OPTIONS.items():
            message = message.replace(f"--{name}", f"--{own}")
        raise InputError(message) from None


def stands_in(text: Dataset, corpora: Iterable[Dataset]) -> NDArray[np.bool_]:
    """For each sentence, whether it is or holds one of those corpora's, by its letters alone and in any case."""
    whole = {letters for corpus in corpora for words in column(corpus, "tokens") for letters in _sentences_in(words)}
    by_start = defaultdict(list)
    for letters in whole:
        if len(letters) >= LEAST_LETTERS:
            by_start[letters[:LEAST_LETTERS]].append(letters)

    def is_known(words: Sequence[str]) -> bool:
        """Raw text has no mark where a headline ends, so a known sentence may start at any word."""
        parts = list(map(_letters, words))
        letters = "".join(parts)
        return (letters or "".join(words)) in whole or any(
            letters.startswith(known, start)
            for start in accumulate(map(len, parts), initial=0)
            for known in by_start.get(letters[start : start + LEAST_LETTERS], ())
        )

    if not whole:
        return np.zeros(len(text), dtype=bool)
    return np.fromiter(map(is_known, column(text, "tokens")), dtype=bool)


def _sentences_in(words: Sequence[str]) -> Iterator[str]:
    """An example may hold several, which the teacher's rule would part."""
    text = " ".join(words)
    yield _letters(text) or "".join(words)
    parts = (_letters(text[sentence[0][0] : sentence[-1][1]]) for sentence in split_sentences(text))
    yield from (letters for letters in parts if len(letters) >= LEAST_LETTERS)


def _letters(text: str) -> str:
    return _NO_LETTERS.sub("", text.casefold())
