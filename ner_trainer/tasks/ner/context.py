"""Document context: the subwords that each sentence sees of its neighbours."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple


class Subwords(NamedTuple):
    ids: list[int]
    word_starts: list[int]
    follows: bool  # it goes on from the sentence before it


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
