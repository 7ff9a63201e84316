"""Words to windows of subwords. Long inputs overlap, and each word belongs to exactly one window."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import PreTrainedTokenizerBase

from ner_trainer.engine.batching import MicroBatch
from ner_trainer.engine.packing import lay_out
from ner_trainer.engine.task import Inputs

OVERLAP = 0.25  # so a word has an eighth of a window of context on either side, wherever the sentence has it


class Window(NamedTuple):
    input_ids: list[int]
    first_word: int  # it owns this word of the sentence and the following ones, one for each of `word_starts`
    word_starts: list[int]  # where in input_ids each owned word begins


class Windower:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.pad_id: int = tokenizer.pad_token_id or 0  # GPT-2 has none, and padding is masked
        probe = tokenizer(["a", "b"], is_split_into_words=True)
        inside = [place for place, word in enumerate(probe.word_ids()) if word is not None]
        self.prefix, self.suffix = probe["input_ids"][: inside[0]], probe["input_ids"][inside[-1] + 1 :]
        # Byte-level tokenizers need the spaces between words, or they read each as the tail of the one before.
        self.space = "" if probe["input_ids"] == tokenizer("a b")["input_ids"] else " "

    def __call__(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[Window]]:
        prefix, suffix = self.prefix, self.suffix
        capacity = self.max_length - len(prefix) - len(suffix)
        for pieces in self._subwords(sentences):
            ids = [piece for word in pieces for piece in word]
            starts = np.cumsum([0, *map(len, pieces[:-1])])
            windows = []
            for begin, own_from, own_until in place_windows(len(ids), capacity):
                first, last = np.searchsorted(starts, [own_from, own_until]).tolist()
                if first < last:  # else it is the inside of one very long word
                    owned = starts[first:last] - begin + len(prefix)
                    windows.append(Window(prefix + ids[begin : begin + capacity] + suffix, first, owned.tolist()))
            yield windows

    def _subwords(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[list[int]]]:
        # A word such as "[SEP]" or "<pad>" is text like any other.
        encoded = self.tokenizer(
            [[words[0], *(self.space + word for word in words[1:])] for words in sentences],
            is_split_into_words=True,
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        # A word that yields no subwords, such as a zero-width space, keeps its place as the unknown token.
        stand_in = self.tokenizer.unk_token_id or 0
        for index, words in enumerate(sentences):
            pieces: list[list[int]] = [[] for _ in words]
            for piece, word in zip(encoded["input_ids"][index], encoded.word_ids(index), strict=True):
                if word is not None:
                    pieces[word].append(piece)
            yield [word or [stand_in] for word in pieces]


def place_windows(length: int, capacity: int) -> Iterator[tuple[int, int, int]]:
    """Each window's start, and the subwords that it owns: neighbours divide their overlap in the middle."""
    stride = max(1, int(capacity * (1 - OVERLAP)))
    gaps = max(0, math.ceil((length - capacity) / stride))
    begins = [gap * (length - capacity) // gaps if gap else 0 for gap in range(gaps + 1)]
    borders = [0, *((left + capacity + right) // 2 for left, right in pairwise(begins)), length]
    return zip(begins, borders[:-1], borders[1:], strict=True)


def collate_windows(
    input_ids: Sequence[ArrayLike], word_starts: Sequence[ArrayLike], micro_batch: MicroBatch, pad_id: int
) -> Inputs:
    """The windows come in the micro-batch's order. `word_slots` indexes the flattened rows, a slot a word."""
    windows = iter(zip(map(np.asarray, input_ids), map(np.asarray, word_starts), strict=True))
    rows, slots = [], []
    for number, members in enumerate(micro_batch.rows):
        row, offset = [], number * micro_batch.length
        for _ in members:
            ids, starts = next(windows)
            row.append(ids)
            slots.append(starts.astype(np.int64) + offset)
            offset += len(ids)
        rows.append(row)
    return {
        **lay_out(rows, micro_batch.length, pad_id),
        "word_slots": torch.from_numpy(np.concatenate(slots)),
        "word_counts": torch.tensor([len(owned) for owned in slots]),
    }
