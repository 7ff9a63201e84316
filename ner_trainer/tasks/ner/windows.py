"""Words to windows of subwords, with context from the neighbouring sentences.

The windows of a long sentence overlap, and each word, or each span, is owned by just one of them.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import NamedTuple

import numpy as np

from ner_trainer.data.spans import Span
from ner_trainer.runtime.batching import Arrays, FastTokenizer, MicroBatch, fill_rows

OVERLAP = 0.25  # so a word has an eighth of a window of context on either side, wherever the sentence has it
SENTENCES_AT_ONCE = 256


class Window(NamedTuple):
    """One input of the model, and the words of its sentence that are read from it."""

    input_ids: list[int]
    first_word: int  # it reads this word of the sentence and the following ones, one for each of `word_starts`
    word_starts: list[int]  # where in input_ids each of those begins
    first_ends: list[int]  # for a span head: of the spans from each of those, it owns the ones that end here or later

    @property
    def words(self) -> range:
        """Return the positions in the sentence of the words that this window labels."""
        return range(self.first_word, self.first_word + len(self.word_starts))

    def owns(self, span: Span) -> bool:
        """Tell whether this is the one window that scores the span."""
        first, last = span.start - self.first_word, span.end - 1 - self.first_word
        return first >= 0 and last < len(self.word_starts) and last >= self.first_ends[first]


class Subwords(NamedTuple):
    """One tokenized sentence."""

    ids: list[int]
    word_starts: list[int]
    follows: bool  # whether it continues the sentence before it


class Windower:
    """Tokenizes sentences, and cuts each into windows of at most `max_length` subwords."""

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
        backend.encode_special_tokens = True  # a word such as "[SEP]" or "<pad>" is text like any other

    def __call__(
        self, sentences: Iterable[Sequence[str]], follows: Iterable[bool] | None = None
    ) -> Iterator[list[Window]]:
        """Yield each sentence's windows. `follows` says of each whether it continues the one before it."""
        capacity = self.max_length - len(self.prefix) - len(self.suffix)
        continues = repeat(False) if follows is None else (flag and self.context > 0 for flag in follows)
        for before, (ids, starts, _), after in add_context(
            self._tokenize(zip(sentences, continues, strict=False)), self.context
        ):
            # Context takes only the room that the sentence leaves, so it never adds a window.
            room = max(0, capacity - len(ids))
            before = _tail(before, max(room // 2, room - len(after)))
            prefix, suffix = self.prefix + before, after[: room - len(before)] + self.suffix
            windows: list[Window] = []
            for begin, own_from, own_until in place_windows(len(ids), capacity):
                if not (owned := _words_between(starts, own_from, own_until)):
                    continue  # it is the inside of one very long word
                read, first_ends = owned, []
                if self.for_spans:
                    read = _words_between(starts, begin, begin + capacity)
                    first_ends = _first_ends(read, owned, windows[-1].words.stop if windows else 0)
                word_starts = [starts[word] - begin + len(prefix) for word in read]
                windows.append(
                    Window(prefix + ids[begin : begin + capacity] + suffix, read.start, word_starts, first_ends)
                )
            yield windows

    def _tokenize(self, sentences: Iterator[tuple[Sequence[str], bool]]) -> Iterator[Subwords]:
        """Tokenize sentences in batches. Each comes as its words, and whether it continues the one before it."""
        # A word that yields no subwords, such as a zero-width space, keeps its place as the unknown token.
        unknown, backend = [self.tokenizer.unk_token_id or 0], self.tokenizer.backend_tokenizer
        if not backend.encode_special_tokens:  # pickling loses the setting
            backend.encode_special_tokens = True
        while batch := list(islice(sentences, SENTENCES_AT_ONCE)):
            spaced = [
                [self.space + word if place or follows else word for place, word in enumerate(words)]
                for words, follows in batch
            ]
            encodings = backend.encode_batch(spaced, is_pretokenized=True, add_special_tokens=False)
            for (words, follows), encoding in zip(batch, encodings, strict=True):
                pieces: list[list[int]] = [[] for _ in words]
                for piece, word in zip(encoding.ids, encoding.word_ids, strict=True):
                    if word is not None:
                        pieces[word].append(piece)
                pieces = [word or unknown for word in pieces]
                yield Subwords(list(chain.from_iterable(pieces)), [0, *accumulate(map(len, pieces[:-1]))], follows)


def add_context(sentences: Iterable[Subwords], context: int) -> Iterator[tuple[list[int], Subwords, list[int]]]:
    """Yield each sentence between up to `context` subwords from either side, reading no further ahead than that."""
    before: list[int] = []
    waiting: deque[Subwords] = deque()
    for arriving in chain(sentences, [None]):
        after = list(chain.from_iterable(sentence.ids for sentence in islice(waiting, 1, None)))
        ended = arriving is None or not arriving.follows
        while waiting and (ended or len(after) >= context):
            sentence = waiting.popleft()
            yield before, sentence, after[:context]
            before = _tail(before + sentence.ids, context)
            after = after[len(waiting[0].ids) :] if waiting else []
        if ended:
            before = []
        if arriving:
            waiting.append(arriving)


def _tail(ids: list[int], count: int) -> list[int]:
    """Return the last `count` ids, which may be none."""
    return ids[-count:] if count else []


def place_windows(length: int, capacity: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start, and the bounds of the subwords that it owns. Neighbours halve their overlap."""
    stride = max(1, int(capacity * (1 - OVERLAP)))
    gaps = max(0, math.ceil((length - capacity) / stride))
    begins = [gap * (length - capacity) // gaps if gap else 0 for gap in range(gaps + 1)]
    borders = [0, *((left + capacity + right) // 2 for left, right in pairwise(begins)), length]
    return zip(begins, borders[:-1], borders[1:], strict=True)


def _words_between(starts: list[int], begin: int, end: int) -> range:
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
