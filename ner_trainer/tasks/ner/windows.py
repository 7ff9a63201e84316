"""Passages to windows of subwords, with context from the neighbouring passages.

The windows of a long passage overlap, and each word, or each span, is owned by just one of them.
"""

import copy
import math
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from operator import add
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.spans import Span
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import Arrays, FastTokenizer, MicroBatch, fill_rows
from ner_trainer.tasks.ner.splitting import Passage

OVERLAP = 0.25  # so a word has an eighth of a window of context on either side, wherever the sentence has it
MARGIN = 24  # the subwords that an example shares with each of its neighbours in a passage
PASSAGES_AT_ONCE = 256
# Put before the rest of a word, so that it is not tokenized as the start of one. No vocabulary has this character.
_MID_WORD = "\ue000"
_IN_ASCII_WORD = re.compile(r"(?<=\w)\w", re.ASCII)


class Window(NamedTuple):
    """One input of the model, and the words of its passage that are read from it."""

    input_ids: list[int]
    first_word: int  # it reads this word of the passage and the following ones, one for each of `word_starts`
    word_starts: list[int]  # where in input_ids each of those begins
    first_ends: list[int]  # for a span head: of the spans from each of those, it owns the ones that end here or later
    char_starts: Sequence[int] = ()  # where each of those starts and ends in the text
    char_ends: Sequence[int] = ()
    line_starts: Sequence[int] = ()  # the positions in the passage of those that follow a line break

    @property
    def words(self) -> range:
        """Return the positions in the passage of the words that this window labels."""
        return range(self.first_word, self.first_word + len(self.word_starts))

    def owns(self, span: Span) -> bool:
        """Tell whether this is the one window that scores the span."""
        first, last = span.start - self.first_word, span.end - 1 - self.first_word
        return first >= 0 and last < len(self.word_starts) and last >= self.first_ends[first]


def crosses_line(span: Span, line_starts: Sequence[int]) -> bool:
    """Tell whether a span of words has a line break in it. `line_starts` are the words after one, in order."""
    return bisect_right(line_starts, span.start) < bisect_left(line_starts, span.end)


class Subwords(NamedTuple):
    """One tokenized passage. Words that share a subword have become one."""

    ids: list[int]
    word_starts: list[int]
    follows: bool  # whether it continues the passage before it
    offsets: Sequence[Offsets] = ()  # of the words, in the text
    line_starts: Sequence[int] = ()  # the words that follow a line break
    cuts: Sequence[int] = ()  # the subwords at which another example starts


class Windower:
    """Tokenizes passages, and cuts each into windows of at most `max_length` subwords."""

    def __init__(self, tokenizer: FastTokenizer, max_length: int, context: int = 0, *, for_spans: bool = False) -> None:
        """Set the tokenizer up. A window reads the words that it owns or, with `for_spans`, all that it holds."""
        self.tokenizer, self.max_length, self.context, self.for_spans = tokenizer, max_length, context, for_spans
        self.pad_id: int = tokenizer.pad_token_id or 0  # GPT-2 has none, and padding is masked
        backend = tokenizer.backend_tokenizer
        # A tokenizer.json may ask for both, which would lose words or add slots.
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode(["a", "b"], is_pretokenized=True)
        inside = [place for place, word in enumerate(probe.word_ids) if word is not None]
        self.prefix, self.suffix = probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]
        # Byte-level tokenizers need the spaces between words, or they read each as the tail of the one before.
        self.space = "" if probe.ids == backend.encode("a b").ids else " "
        self.unknown = [tokenizer.unk_token_id or 0]
        # A tokenizer that drops line breaks gets its separator in their place, so the model needs no new embedding.
        drops_line_breaks = backend.encode("a\nb").ids == backend.encode("a b").ids
        self.line_mark = (self.suffix[-1:] or self.unknown) if drops_line_breaks else []
        backend.encode_special_tokens = True  # a word such as "[SEP]" or "<pad>" is text like any other

    def __call__(self, passages: Iterable[Passage]) -> Iterator[list[Window]]:
        """Yield each passage's windows."""
        capacity = self.max_length - len(self.prefix) - len(self.suffix)
        for before, passage, after in add_context(self._tokenize(iter(passages)), self.context):
            ids, starts, windows = passage.ids, passage.word_starts, list[Window]()
            for begin, end, own_from, own_until in _place_examples(len(ids), passage.cuts, capacity):
                if not (owned := _words_between(starts, own_from, own_until)):
                    continue  # it is the inside of one very long word
                # Context takes only the room that the example leaves, so it never adds a window.
                room, context = capacity - (end - begin), self.context
                left = _tail(before + ids[max(0, begin - context) : begin], context)
                right = (ids[end : end + context] + after)[:context]
                left = _tail(left, max(room // 2, room - len(right)))
                input_ids = self.prefix + left + ids[begin:end] + right[: room - len(left)] + self.suffix

                read, first_ends = owned, []
                if self.for_spans:
                    read = _words_between(starts, begin, end)
                    first_ends = _first_ends(read, owned, windows[-1].words.stop if windows else 0)
                word_starts = [starts[word] - begin + len(self.prefix) + len(left) for word in read]
                char_starts, char_ends = zip(*passage.offsets[read.start : read.stop], strict=True)
                lines = [passage.line_starts[at] for at in _words_between(passage.line_starts, read.start, read.stop)]
                windows.append(Window(input_ids, read.start, word_starts, first_ends, char_starts, char_ends, lines))
            yield windows

    def _tokenize(self, passages: Iterator[Passage]) -> Iterator[Subwords]:
        """Tokenize passages in batches."""
        backend = self.tokenizer.backend_tokenizer
        if not backend.encode_special_tokens:  # pickling loses the setting
            backend.encode_special_tokens = True
        while batch := list(islice(passages, PASSAGES_AT_ONCE)):
            batch = [passage._replace(follows=passage.follows and self.context > 0) for passage in batch]
            inputs = list(map(self._tokenizer_input, batch))
            encodings = backend.encode_batch(inputs, is_pretokenized=True, add_special_tokens=False)
            for passage, [first, *_], encoding in zip(batch, inputs, encodings, strict=True):
                if passage.gaps is None:
                    yield self._read_words(passage, encoding)
                else:
                    yield self._read_text(passage, passage.gaps, first, encoding)

    def _tokenizer_input(self, passage: Passage) -> list[str]:
        """Return the strings to tokenize: each word of a passage, or else its whole text."""
        first = self.space + passage.words[0] if passage.follows else passage.words[0]
        if passage.gaps is None:
            return [first, *(self.space + word for word in passage.words[1:])]
        return [first + "".join(map(add, passage.gaps[1:], passage.words[1:]))]

    def _read_words(self, passage: Passage, encoding: Encoding) -> Subwords:
        """Find where each word starts, in a passage that was tokenized word by word."""
        pieces: list[list[int]] = [[] for _ in passage.words]
        for piece, word in zip(encoding.ids, encoding.word_ids, strict=True):
            if word is not None:
                pieces[word].append(piece)
        # A word that yields no subwords, such as a control character, keeps its place as the unknown token.
        pieces = [word or self.unknown for word in pieces]
        starts = [0, *accumulate(map(len, pieces[:-1]))]
        cuts = [starts[word] for word in passage.cuts]
        return Subwords(list(chain.from_iterable(pieces)), starts, passage.follows, passage.offsets, (), cuts)

    def _read_text(self, passage: Passage, gaps: Sequence[str], text: str, encoding: Encoding) -> Subwords:
        """Find where each word starts, in a passage that was tokenized as one text.

        A word whose first subword starts in the word before is joined to that, unless it is one of the passage's edges.
        Nor does an unknown character, such as an emoji, take its neighbours into the unknown token.
        """
        sizes = np.fromiter(map(len, passage.words), np.int64)
        ends = np.cumsum(sizes + np.fromiter(map(len, gaps), np.int64))
        ends += len(text) - ends[-1]  # the first word's gap may be left out
        starts, edges = ends - sizes, set(passage.edges)
        ids, offsets, forced = encoding.ids, encoding.offsets, list[int]()
        while True:
            subword_starts, subword_ends = np.array([*offsets, (len(text), len(text) + 1)]).T
            firsts = np.searchsorted(np.maximum.accumulate(subword_ends), starts, side="right")
            is_joined = subword_starts[firsts] < np.append(0, ends[:-1])
            missing = [
                start
                for word, start in zip(np.flatnonzero(is_joined).tolist(), starts[is_joined].tolist(), strict=True)
                if word in edges or ([ids[firsts[word]]] == self.unknown and not _IN_ASCII_WORD.match(text, start))
            ]
            if not missing:
                break
            forced = sorted(forced + missing)
            ids, offsets = self._encode_in_pieces(text, forced)

        has_subwords = subword_starts[firsts] < ends
        if not len(kept := np.flatnonzero(has_subwords & ~is_joined)):
            return Subwords(self.unknown, [0], passage.follows, [(passage.offsets[0][0], passage.offsets[-1][1])])
        spelt = np.flatnonzero(has_subwords)
        lasts = spelt[np.searchsorted(spelt, np.append(kept[1:], len(sizes))) - 1]
        places = [
            (passage.offsets[a][0], passage.offsets[b][1]) for a, b in zip(kept.tolist(), lasts.tolist(), strict=True)
        ]

        breaks = np.zeros(len(kept) + 1, dtype=np.int64)  # before each word
        if "\n" in text:
            np.maximum.at(breaks, np.searchsorted(kept, np.arange(len(gaps))), [gap.count("\n") for gap in gaps])
        breaks, word_starts = breaks[:-1], firsts[kept]
        if self.line_mark and breaks.any():
            ids = np.insert(ids, np.repeat(word_starts, breaks), self.line_mark).tolist()
            word_starts = word_starts + breaks.cumsum()
        cuts = sorted({int(word_starts[at]) for at in np.searchsorted(kept, passage.cuts) if 0 < at < len(kept)})
        return Subwords(ids, word_starts.tolist(), passage.follows, places, np.flatnonzero(breaks).tolist(), cuts)

    def _encode_in_pieces(self, text: str, cuts: list[int]) -> tuple[list[int], list[Offsets]]:
        """Tokenize a text so that a subword starts at each of `cuts`. Return the subwords and their offsets."""
        bounds = list(pairwise([0, *cuts, len(text)]))
        pieces = [_MID_WORD * bool(start) + text[start:end] for start, end in bounds]
        encodings = self.tokenizer.backend_tokenizer.encode_batch(pieces, add_special_tokens=False)
        ids, offsets = [], []
        for (start, _), encoding in zip(bounds, encodings, strict=True):
            shift = start - bool(start)
            for subword, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if end + shift > start:
                    ids.append(subword)
                    offsets.append((max(start, begin + shift), end + shift))
        return ids, offsets


def copy_tokenizer(tokenizer: FastTokenizer) -> FastTokenizer:
    """Copy a caller's tokenizer, since a `Windower` changes its settings. Refuse anything but a fast one."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer cannot be a {type(tokenizer).__name__}. Pass a fast one, as AutoTokenizer loads."
        )
    return copy.deepcopy(tokenizer)


def add_context(passages: Iterable[Subwords], context: int) -> Iterator[tuple[list[int], Subwords, list[int]]]:
    """Yield each passage between up to `context` subwords from either side, reading no further ahead than that."""
    before: list[int] = []
    waiting: deque[Subwords] = deque()
    for arriving in chain(passages, [None]):
        after = list(chain.from_iterable(passage.ids for passage in islice(waiting, 1, None)))
        ended = arriving is None or not arriving.follows
        while waiting and (ended or len(after) >= context):
            passage = waiting.popleft()
            yield before, passage, after[:context]
            before = _tail(before + passage.ids, context)
            after = after[len(waiting[0].ids) :] if waiting else []
        if ended:
            before = []
        if arriving:
            waiting.append(arriving)


def _tail(ids: list[int], count: int) -> list[int]:
    """Return the last `count` ids, which may be none."""
    return ids[-count:] if count else []


def _place_examples(length: int, cuts: Sequence[int], capacity: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the bounds of each window of a passage, and those of the subwords that it owns.

    Each example between two cuts gets a margin of its neighbours, and as many windows as it then needs.
    """
    margin = min(MARGIN, capacity // 4)
    for start, stop in pairwise([0, *cuts, length]):
        low, high = max(0, start - margin), min(length, stop + margin)
        for begin, own_from, own_until in place_windows(high - low, capacity):
            yield low + begin, min(high, low + begin + capacity), max(start, low + own_from), min(stop, low + own_until)


def place_windows(length: int, capacity: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start, and the bounds of the subwords that it owns. Neighbours halve their overlap."""
    stride = max(1, int(capacity * (1 - OVERLAP)))
    gaps = max(0, math.ceil((length - capacity) / stride))
    begins = [gap * (length - capacity) // gaps if gap else 0 for gap in range(gaps + 1)]
    borders = [0, *((left + capacity + right) // 2 for left, right in pairwise(begins)), length]
    return zip(begins, borders[:-1], borders[1:], strict=True)


def _words_between(starts: Sequence[int], begin: int, end: int) -> range:
    """Return the words whose first subword lies from `begin` up to `end`."""
    return range(bisect_left(starts, begin), bisect_left(starts, end))


def _first_ends(held: range, owned: range, held_before: int) -> list[int]:
    """Return, for each word that a window holds, the earliest last word of the spans from it that the window owns.

    A span belongs to the owner of its first word or, if it ends beyond that window, to the first window that holds it.
    """
    ends = (word if word in owned else held_before if word < owned.start else held.stop for word in held)
    return [end - held.start for end in ends]


def collate_windows(in_order: Iterable[Window], micro_batch: MicroBatch, pad_id: int) -> Arrays:
    """Lay out windows that come in the micro-batch's order. `word_slots` has each word's slot in the flattened rows."""
    windows = iter(in_order)
    rows, slots = [], []
    for number, members in enumerate(micro_batch.rows):
        row, offset = [], number * micro_batch.length
        for _ in members:
            window = next(windows)
            row.append(window.input_ids)
            slots.append(np.array(window.word_starts, dtype=np.int64) + offset)
            offset += len(window.input_ids)
        rows.append(row)
    return {
        **fill_rows(rows, micro_batch.length, pad_id),
        "word_slots": np.concatenate(slots),
        "word_counts": np.array([len(owned) for owned in slots], dtype=np.int64),
    }
