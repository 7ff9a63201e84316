"""MERGED."""

import bisect
import heapq
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer

from ner_trainer.errors import InputError

# --- was runtime/protocols.py
# What is read of transformers' configs and tokenizers by code that must also run without transformers.


class ModelConfig(Protocol):
    """The keys of a config.json, as attributes."""

    @property
    def name_or_path(self) -> str | None: ...

    @property
    def model_type(self) -> str: ...

    @property
    def architectures(self) -> list[str] | None: ...

    @property
    def id2label(self) -> dict[Any, str] | None: ...


class FastTokenizer(Protocol):
    backend_tokenizer: Tokenizer
    pad_token_id: int | None
    unk_token_id: int | None
    model_max_length: int


class ModelSize(NamedTuple):
    parameters: int | None  # an exported graph does not tell them from its constants
    bytes: int  # of the weights, in float32 or as they were exported


# --- was runtime/lengths.py
# How many subwords a model takes at once.

DEFAULT_MAX_LENGTH = 512


def choose_max_length(
    asked: int | None, config: ModelConfig, tokenizer: FastTokenizer | None, option: str = "max_length"
) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is not None and limit < 1:  # XLNet's way to say that there is none
        limit = None
    if limit and any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        limit -= 2  # their positions start at 2
    if asked and limit and asked > limit:
        comfort = " For NER nothing is lost, since longer inputs are split into windows." * (option == "max_length")
        raise InputError(f"--{option} is {asked}, but this model takes at most {limit} subwords. Lower it.{comfort}")
    stated = tokenizer.model_max_length if tokenizer is not None else DEFAULT_MAX_LENGTH
    return asked or int(min(limit or DEFAULT_MAX_LENGTH, stated, DEFAULT_MAX_LENGTH))


# --- was runtime/batching.py
# Which examples make a step, which of them a rank takes, and how many it holds in memory at once.

# More tokens at once than these buy no speed.
MAX_TOKEN_BUDGET = {"cpu": 4096, "cuda": 32768}
# To predict on a CPU, activations should stay in the cache; and a smaller batch of sorted rows has less padding.
CPU_TOKENS = 1024

Sizes = NDArray[np.int64]
Footprint = tuple[tuple[int, int], ...]  # the slots and the row length of each stack's input, as a task laid it out

# At about this row length, attention costs as much as the rest of a layer.
ATTENTION_PARITY = 1024
ROW_LENGTHS_TRIED = 8
# And at this one it takes as much memory, in a model with unusually narrow heads.
EARLIEST_PARITY = 64
PADDING_SHARE = 0.12  # of a micro-batch's subwords: so much is never worth another pass
FIXED_LENGTH = 128  # the shortest fixed row: nearly any sentence fits, and attention is still cheap
T = TypeVar("T")


class GlobalBatches:
    """A step's examples depend on the seed and the step alone. Nothing about hardware enters here."""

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
    """Balance by tokens: longest first, each to the rank with the fewest so far. A share may be empty."""
    if world_size == 1:
        return [list(batch)]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for index in _longest_first(batch, sizes):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + int(sizes[index]), rank))
    return shares


@dataclass(frozen=True)
class RowShape:
    packing: bool = False
    multiple: int = 1  # rows are padded to a multiple of this
    longest_row: int = sys.maxsize  # some models reject a row longer than their positions, however it is packed
    most_padding: int | None = None  # slots; with more, the shorter rows get a pass of their own
    fixed: bool = False  # packed rows come in a few lengths and counts, for compilation

    def cut(self, share: Sequence[int], sizes: Sizes, max_tokens: int) -> "list[MicroBatch]":
        """Micro-batches of at most `max_tokens` slots, the longest first. One row is never split, however long."""
        order = _longest_first(share, sizes)
        size_of = dict(zip(order, sizes[order].tolist(), strict=True))
        if not self.packing or not order:
            return self._stack([[index] for index in order], size_of, max_tokens)
        longest, total = size_of[order[0]], sum(size_of.values())
        if self.fixed and longest <= (limit := min(max_tokens, self.longest_row)):
            length = min(limit, max(FIXED_LENGTH, 1 << (longest - 1).bit_length()))
            return self._stack_fixed(_pack(size_of, length), length, max_tokens)
        # The shortest rows that would hold everything with no padding, if n of them were filled evenly.
        most_rows = max(1, total // longest)
        even = (math.ceil(total / rows) + 1 for rows in range(most_rows, max(0, most_rows - ROW_LENGTHS_TRIED), -1))
        limit = min(max_tokens, self.longest_row)
        capacities = {
            min(self._padded(length), limit - limit % self.multiple)
            for length in (longest, *even)
            if length <= 2 * longest
        }
        candidates = [self._stack(_pack(size_of, capacity), size_of, max_tokens) for capacity in sorted(capacities)]
        return min(candidates, key=lambda micro_batches: sum(micro_batch.cost for micro_batch in micro_batches))

    def _padded(self, length: int) -> int:
        return math.ceil(length / self.multiple) * self.multiple

    def _stack(self, rows: list[list[int]], size_of: dict[int, int], max_tokens: int) -> "list[MicroBatch]":
        filled = sorted(((sum(map(size_of.__getitem__, row)), row) for row in rows), reverse=True)
        # A task that lays a micro-batch out again must get one back.
        layout = self if self.most_padding is None else replace(self, most_padding=None)
        micro_batches, start = [], 0
        while start < len(filled):
            length = self._padded(filled[start][0])
            end = start + self._rows_worth_padding(filled[start : start + max(1, max_tokens // length)], length)
            micro_batches.append(MicroBatch([row for _, row in filled[start:end]], length, layout))
            start = end
        return micro_batches

    def _rows_worth_padding(self, filled: list[tuple[int, list[int]]], length: int) -> int:
        if self.most_padding is not None:
            for count, used in enumerate(accumulate(self._padded(size) for size, _ in filled), start=1):
                if count * length - used > max(self.most_padding, PADDING_SHARE * used):
                    return count - 1
        return len(filled)

    def _stack_fixed(self, rows: list[list[int]], length: int, max_tokens: int) -> "list[MicroBatch]":
        most = _round_count(max_tokens // length, math.floor)
        parts = (rows[start : start + most] for start in range(0, len(rows), most))
        return [
            MicroBatch(part + [[] for _ in range(_round_count(len(part), math.ceil) - len(part))], length, self)
            for part in parts
        ]


GROUPED_BY_LENGTH = RowShape(most_padding=32)  # for prediction


@dataclass(frozen=True)
class MicroBatch:
    rows: list[list[int]]  # the examples in each row
    length: int
    layout: RowShape = RowShape()  # for a task whose examples are several sequences, which it lays out again

    @property
    def examples(self) -> list[int]:
        return [index for row in self.rows for index in row]

    @property
    def slots(self) -> int:
        return len(self.rows) * self.length

    @property
    def cost(self) -> float:
        """Roughly proportional to its time and its memory."""
        return self.slots * (1 + self.length / ATTENTION_PARITY)


def _longest_first(indices: Sequence[int], sizes: Sizes) -> list[int]:
    chosen = np.asarray(indices, dtype=np.int64)
    order: list[int] = chosen[np.argsort(-sizes[chosen], kind="stable")].tolist()
    return order


def _round_count(count: int, rounding: Callable[[float], int]) -> int:
    """To four significant bits, so by an eighth at most: 1 to 16, then 18, 20 and so on."""
    unit = 1 << max(0, count.bit_length() - 4)
    return rounding(count / unit) * unit


def _pack(longest_first: dict[int, int], capacity: int) -> list[list[int]]:
    """Best fit: each example goes to the fullest row that still has room for it."""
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


@dataclass
class TokenBudget:
    max_tokens: int
    margin: float = 1.0  # how many times as large as one that has fitted a micro-batch may be, and still be safe
    recoveries: int = 0
    _fitted: list[Footprint] = field(default_factory=list)  # the largest

    def note_fitted(self, footprint: Footprint) -> None:
        if not any(_is_within(footprint, fitted) for fitted in self._fitted):
            self._fitted = [*(fitted for fitted in self._fitted if not _is_within(fitted, footprint)), footprint]

    def is_safe(self, footprint: Footprint) -> bool:
        return any(_is_within(footprint, fitted, self.margin) for fitted in self._fitted)

    def forget(self) -> None:
        self._fitted.clear()
        self.margin = 1.0

    def shrink(self, failed: MicroBatch) -> bool:
        """Halve the budget, unless what failed was one example already."""
        self.forget()
        if len(failed.examples) == 1:
            return False
        self.max_tokens = max(1, min(self.max_tokens, failed.slots) // 2)
        return True


def _is_within(footprint: Footprint, other: Footprint, margin: float = 1.0) -> bool:
    """In each stack, however much of the memory goes to attention."""
    return all(
        slots / margin * max(1, (EARLIEST_PARITY + length) / (EARLIEST_PARITY + other_length)) <= other_slots
        for (slots, length), (other_slots, other_length) in zip(footprint, other, strict=False)
    )


def batches_of(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """A batch ends with the item that brings it to `size`."""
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


# --- was runtime/rows.py
# Sequences of subword ids to rows of one length, in NumPy, for PyTorch and onnxruntime alike.

Arrays = dict[str, NDArray[Any]]


def fill_rows(rows: Sequence[Sequence[ArrayLike]], length: int, pad_id: int) -> Arrays:
    """With an attention mask if each row has one sequence, else with each slot's segment and position."""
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
