"""Document context: which sentences are neighbours, and the subwords that each of them sees of the others."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray


class Subwords(NamedTuple):
    ids: list[int]
    word_starts: list[int]
    follows: bool  # it goes on from the sentence before it


def find_neighbours(corpus: Dataset) -> NDArray[np.bool_]:
    """For each sentence, whether it comes right after the one before it in one document."""
    # A hold-out selects rows, and `datasets` has no public way to ask which.
    rows = np.arange(len(corpus)) if corpus._indices is None else corpus._indices.column(0).to_numpy()
    documents = corpus.data.column("document").to_numpy()[rows]
    return np.append(False, (np.diff(rows) == 1) & (np.diff(documents) == 0))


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
