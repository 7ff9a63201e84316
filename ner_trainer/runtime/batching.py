"""Batching: which examples make a step, which of them a rank takes, and how they are laid out in rows.

It needs neither torch nor transformers, so an exported model is batched by the same code.
"""

from __future__ import annotations

import bisect
import heapq
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer

from ner_trainer.errors import InputError

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
Sizes = NDArray[np.int64]  # each example's subwords
Footprint = tuple[tuple[int, int], ...]  # the slots and the row length of each stack's input, as a task laid it out

DEFAULT_MAX_LENGTH = 512
# More tokens at once than these buy no speed.
MAX_TOKEN_BUDGET = {"cpu": 4096, "cuda": 32768}
# To predict on a CPU, activations should stay in the cache; and a smaller batch of sorted rows has less padding.
CPU_TOKENS = 1024
# At about this row length, attention costs as much as the rest of a layer.
ATTENTION_PARITY = 1024
# And at this one it takes as much memory, in a model with unusually narrow heads.
ATTENTION_MEMORY_PARITY = 64
ROW_LENGTHS_TRIED = 8
PADDING_SHARE = 0.12  # of a micro-batch's subwords: this much padding is always cheaper than another pass
MIN_FIXED_LENGTH = 128  # the shortest fixed row: nearly any sentence fits, and attention is still cheap


class ModelConfig(Protocol):
    """The keys of a config.json, as attributes, for code that must also run without transformers."""

    @property
    def name_or_path(self) -> str | None: ...

    @property
    def model_type(self) -> str: ...

    @property
    def architectures(self) -> list[str] | None: ...

    @property
    def id2label(self) -> dict[Any, str] | None: ...


class FastTokenizer(Protocol):
    """The attributes of a transformers tokenizer that an exported model's tokenizer has too."""

    backend_tokenizer: Tokenizer
    pad_token_id: int | None
    unk_token_id: int | None
    model_max_length: int


class ModelSize(NamedTuple):
    parameters: int | None  # None for an exported graph, where they cannot be told from constants
    bytes: int  # of the weights, in float32 or as they were exported


def choose_max_length(
    asked: int | None, config: ModelConfig | None, tokenizer: FastTokenizer | None, option: str = "max_length"
) -> int:
    """Return how many subwords the model takes at once: `asked`, if it has that many positions, else a default."""
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is not None and limit < 1:  # XLNet's way to say that there is none
        limit = None
    if (
        config
        and limit
        and any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer"))
    ):
        limit -= 2  # their positions start at 2
    if asked and limit and asked > limit:
        reassurance = " For NER nothing is lost, since longer inputs are split into windows." * (option == "max_length")
        raise InputError(
            f"--{option} is {asked}, but this model takes at most {limit} subwords. Lower it.{reassurance}"
        )
    stated = tokenizer.model_max_length if tokenizer is not None else DEFAULT_MAX_LENGTH
    return asked or int(min(limit or DEFAULT_MAX_LENGTH, stated, DEFAULT_MAX_LENGTH))


class GlobalBatches:
    """The examples of each step. They depend on the seed and the step alone, never on the hardware."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = count, batch_size, seed
        self.steps_per_epoch = math.ceil(count / batch_size)
        self._epoch: int | None = None

    def __getitem__(self, step: int) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            # RandomState's stream is frozen, so a checkpoint resumes under any NumPy.
            self._epoch, self._order = epoch, np.random.RandomState([self.seed, epoch]).permutation(self.count)
        batch: list[int] = self._order[position * self.batch_size : (position + 1) * self.batch_size].tolist()
        return batch


def split_into_shares(batch: Sequence[int], sizes: Sizes, world_size: int) -> list[list[int]]:
    """Divide a batch among the ranks: longest first, each to the rank with the fewest tokens. A share may be empty."""
    if world_size == 1:
        return [list(batch)]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for index in _sort_longest_first(batch, sizes):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + int(sizes[index]), rank))
    return shares


def batches_of(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Group a stream into lists. Each ends with the item that brings its total size to `size`."""
    batch: list[T] = []
    filled = 0
    for item in items:
        batch.append(item)
        filled += size_of(item)
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class RowShape:
    """The rules for laying examples out in the rows of micro-batches."""

    packing: bool = False
    multiple: int = 1  # rows are padded to a multiple of this
    max_row_length: int = sys.maxsize  # some models reject a row longer than their positions, however it is packed
    max_padding: int | None = None  # slots; with more, the shorter rows get a pass of their own
    fixed: bool = False  # packed rows come in a few lengths and counts, for compilation

    def cut(self, share: Sequence[int], sizes: Sizes, max_tokens: int) -> list[MicroBatch]:
        """Cut examples into micro-batches of at most `max_tokens` slots, longest first. A row is never split."""
        order = _sort_longest_first(share, sizes)
        size_of = dict(zip(order, sizes[order].tolist(), strict=True))
        if not self.packing or not order:
            return self._stack([[index] for index in order], size_of, max_tokens)
        longest, total = size_of[order[0]], sum(size_of.values())
        if self.fixed and longest <= (limit := min(max_tokens, self.max_row_length)):
            length = min(limit, max(MIN_FIXED_LENGTH, 1 << (longest - 1).bit_length()))
            return self._stack_fixed(_pack(size_of, length), length, max_tokens)
        # The shortest rows that would hold everything with no padding, if n of them were filled evenly.
        max_rows = max(1, total // longest)
        even = (math.ceil(total / rows) + 1 for rows in range(max_rows, max(0, max_rows - ROW_LENGTHS_TRIED), -1))
        limit = min(max_tokens, self.max_row_length)
        capacities = {
            min(self._padded_length(length), limit - limit % self.multiple)
            for length in (longest, *even)
            if length <= 2 * longest
        }
        candidates = [self._stack(_pack(size_of, capacity), size_of, max_tokens) for capacity in sorted(capacities)]
        return min(candidates, key=lambda micro_batches: sum(micro_batch.cost for micro_batch in micro_batches))

    def _padded_length(self, length: int) -> int:
        return math.ceil(length / self.multiple) * self.multiple

    def _stack(self, rows: list[list[int]], size_of: dict[int, int], max_tokens: int) -> list[MicroBatch]:
        """Stack rows into micro-batches, fullest first, each padded to the length of its first row."""
        filled = sorted(((sum(map(size_of.__getitem__, row)), row) for row in rows), reverse=True)
        # When a task lays the micro-batch out again, it must stay one micro-batch.
        layout = self if self.max_padding is None else replace(self, max_padding=None)
        micro_batches, start = [], 0
        while start < len(filled):
            length = self._padded_length(filled[start][0])
            end = start + self._count_rows_to_stack(filled[start : start + max(1, max_tokens // length)], length)
            micro_batches.append(MicroBatch([row for _, row in filled[start:end]], length, layout))
            start = end
        return micro_batches

    def _count_rows_to_stack(self, filled: list[tuple[int, list[int]]], length: int) -> int:
        """Count the leading rows that can be padded to `length` before the padding costs more than another pass."""
        if self.max_padding is not None:
            for count, used in enumerate(accumulate(self._padded_length(size) for size, _ in filled), start=1):
                if count * length - used > max(self.max_padding, PADDING_SHARE * used):
                    return count - 1
        return len(filled)

    def _stack_fixed(self, rows: list[list[int]], length: int, max_tokens: int) -> list[MicroBatch]:
        """Stack rows of one length into micro-batches, with empty rows added so that few row counts occur."""
        max_rows = _round_count(max_tokens // length, math.floor)
        parts = (rows[start : start + max_rows] for start in range(0, len(rows), max_rows))
        return [
            MicroBatch(part + [[] for _ in range(_round_count(len(part), math.ceil) - len(part))], length, self)
            for part in parts
        ]


GROUPED_BY_LENGTH = RowShape(max_padding=32)  # for prediction


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward pass, in rows of `length` slots."""

    rows: list[list[int]]  # the examples in each row
    length: int
    layout: RowShape = RowShape()  # for a task whose examples are several sequences, which it lays out again

    @property
    def examples(self) -> list[int]:
        return [index for row in self.rows for index in row]

    @property
    def slots(self) -> int:
        """Return the number of positions in all rows, padding included."""
        return len(self.rows) * self.length

    @property
    def cost(self) -> float:
        """Return a figure roughly proportional to its time and its memory."""
        return self.slots * (1 + self.length / ATTENTION_PARITY)


Collate = Callable[[MicroBatch], Arrays]
Cut = Callable[[Sequence[int], Sizes, int], list[MicroBatch]]  # as `RowShape.cut`


def cut_end_to_end(indices: Sequence[int], sizes: Sizes, max_tokens: int) -> list[MicroBatch]:
    """Cut examples into micro-batches of one row each, longest first and with no padding."""
    rows: list[list[int]] = []
    room = 0
    for index in _sort_longest_first(indices, sizes):
        if sizes[index] > room:
            rows.append([])
            room = max_tokens
        rows[-1].append(index)
        room -= sizes[index]
    return [MicroBatch([row], int(sizes[row].sum())) for row in rows]


def cut_by_equal_length(indices: Sequence[int], sizes: Sizes, max_tokens: int) -> list[MicroBatch]:
    """Cut examples into micro-batches in which all have one length, longest first and with no padding."""
    groups = groupby(_sort_longest_first(indices, sizes), sizes.__getitem__)
    return [micro_batch for _, group in groups for micro_batch in RowShape().cut(list(group), sizes, max_tokens)]


def _sort_longest_first(indices: Sequence[int], sizes: Sizes) -> list[int]:
    """Sort example indices by size, longest first."""
    chosen = np.asarray(indices, dtype=np.int64)
    order: list[int] = chosen[np.argsort(-sizes[chosen], kind="stable")].tolist()
    return order


def _round_count(count: int, rounding: Callable[[float], int]) -> int:
    """Round to four significant bits, so by an eighth at most: 1 to 16, then 18, 20 and so on."""
    unit = 1 << max(0, count.bit_length() - 4)
    return rounding(count / unit) * unit


def _pack(longest_first: dict[int, int], capacity: int) -> list[list[int]]:
    """Pack examples into rows by best fit: each goes to the fullest row that still has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for index, size in longest_first.items():
        place = bisect.bisect_left(rooms, (size, 0))
        if place == len(rooms):
            room, row = capacity, len(rows)
            rows.append([])
        else:
            room, row = rooms.pop(place)
        rows[row].append(index)
        bisect.insort(rooms, (room - size, row))
    return rows


def fill_rows(rows: Sequence[Sequence[ArrayLike]], length: int, pad_id: int) -> Arrays:
    """Write each row's sequences of subword ids into padded arrays.

    They come with an attention mask if each row has one sequence, else with each slot's segment and position.
    """
    input_ids = np.full((len(rows), length), pad_id, dtype=np.int64)
    segments, positions = np.zeros_like(input_ids), np.zeros_like(input_ids)
    for row, sequences in enumerate(rows):
        start = 0
        for segment, ids in enumerate(map(np.asarray, sequences), start=1):
            span = row, slice(start, start + len(ids))
            input_ids[span], segments[span], positions[span] = ids, segment, np.arange(len(ids))
            start += len(ids)
    packed = any(len(sequences) != 1 for sequences in rows)
    arrays = {"segments": segments, "positions": positions} if packed else {"attention_mask": segments}
    return {"input_ids": input_ids, **arrays}


@dataclass
class TokenBudget:
    """The most slots that a micro-batch may have, and the largest footprints that have fitted in memory."""

    max_tokens: int
    margin: float = 1.0  # a micro-batch counts as safe up to this many times the size of one that has fitted
    recoveries: int = 0
    _fitted: list[Footprint] = field(default_factory=list)  # only the largest are kept

    def record_fit(self, footprint: Footprint) -> None:
        """Record that a micro-batch with this footprint fitted in memory."""
        if not any(_is_within(footprint, fitted) for fitted in self._fitted):
            self._fitted = [*(fitted for fitted in self._fitted if not _is_within(fitted, footprint)), footprint]

    def is_safe(self, footprint: Footprint) -> bool:
        """Tell whether this footprint is within `margin` of one that has fitted."""
        return any(_is_within(footprint, fitted, self.margin) for fitted in self._fitted)

    def forget(self) -> None:
        """Drop the record of what has fitted, and the margin."""
        self._fitted.clear()
        self.margin = 1.0

    def shrink(self, failed: MicroBatch) -> bool:
        """Halve the budget and return True, unless the micro-batch that failed was a single example."""
        self.forget()
        if len(failed.examples) == 1:
            return False
        self.max_tokens = max(1, min(self.max_tokens, failed.slots) // 2)
        return True


def _is_within(footprint: Footprint, other: Footprint, margin: float = 1.0) -> bool:
    """Tell whether `footprint` needs at most `margin` times the memory of `other`, whatever share attention takes."""
    return all(
        slots / margin * max(1, (ATTENTION_MEMORY_PARITY + length) / (ATTENTION_MEMORY_PARITY + other_length))
        <= other_slots
        for (slots, length), (other_slots, other_length) in zip(footprint, other, strict=False)
    )
