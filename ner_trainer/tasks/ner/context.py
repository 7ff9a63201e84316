"""Document context: which sentences are neighbours, and the subwords that each of them sees of the others."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.data.corpus import content_hash
from ner_trainer.data.splits import SOURCE_ROW


class Subwords(NamedTuple):
    ids: list[int]
    word_starts: list[int]
    follows: bool  # it goes on from the sentence before it


def find_neighbours(corpus: Dataset) -> NDArray[np.bool_]:
    """For each sentence, whether it comes right after the one before it in one document."""
    follows = np.diff(corpus.data.column("document").to_numpy()) == 0
    if SOURCE_ROW in corpus.column_names:
        follows &= np.diff(corpus.data.column(SOURCE_ROW).to_numpy()) == 1
    return np.append(False, follows)


def hash_in_context(corpus: Dataset, context: int) -> str:
    """Only with context do the bounds of documents change what the model sees."""
    content = content_hash(corpus)
    return hashlib.sha256(content.encode() + find_neighbours(corpus).tobytes()).hexdigest() if context else content


def surround(sentences: Iterable[Subwords], context: int) -> Iterator[tuple[list[int], Subwords, list[int]]]:
    """Each sentence between up to `context` subwords from either side. It reads no further ahead than that."""
    before: list[int] = []
    waiting: deque[Subwords] = deque()
    for arriving in chain(sentences, [None]):
        after = list(chain.from_iterable(sentence.ids for sentence in islice(waiting, 1, None)))
        ended = arriving is None or not arriving.follows
        while waiting and (ended or len(after) >= context):
            sentence = waiting.popleft()
            yield before, sentence, after[:context]
            before = last(before + sentence.ids, context)
            after = after[len(waiting[0].ids) :] if waiting else []
        if ended:
            before = []
        if arriving:
            waiting.append(arriving)


def last(ids: list[int], count: int) -> list[int]:
    return ids[-count:] if count else []
