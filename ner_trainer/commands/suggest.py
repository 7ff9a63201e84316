"""`suggest` and `sample`: choose texts to label, in one pass. Memory grows with --count, not with the pool.

`suggest` ranks texts by the model's uncertainty, and leaves out near-duplicates of one another or of excluded texts.

`sample` ranks them by a hash of the seed and their letters. So the order of the files plays no part, copies of a text
count once, and a larger sample starts with the smaller one.
"""

from __future__ import annotations

import hashlib
import heapq
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from numbers import Integral
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ner_trainer.commands.picks import (
    FROM_NAME,
    TO_NAME,
    ExcludedTexts,
    LabelStudioTags,
    MinHashIndex,
    Pick,
    as_printed,
    format_picks,
    label_studio_tags,
    minhash,
    open_pool,
    require_count,
)
from ner_trainer.config import (
    RUNNING_OPTIONS,
    PathLike,
    TrainConfig,
    config_from_keywords,
    list_paths,
)
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.columns import DOCUMENT_NAMES, columns_named
from ner_trainer.data.corrections import WRAPPED_LINE, letters_of
from ner_trainer.data.offsets import MAX_WORDS_KEPT_WHOLE
from ner_trainer.data.segmentation import UNSPACED, Offsets, split_sentences
from ner_trainer.data.terms import Terms
from ner_trainer.data.unlabelled import Text, Texts
from ner_trainer.errors import InputError
from ner_trainer.tasks import Model, Output, add_input_fields, in_batches, showing_progress, size_of_fields
from ner_trainer.tasks.ner.tagger import Tagger, entity_of_term, load_tagger, model_argument

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory

OPTIONS = ("format", "text_column_name", "encoding", "on_bad_rows", "terms", *RUNNING_OPTIONS)
MIN_WORDS = 15  # with fewer distinct words, a text's uncertainty is scaled down

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
T = TypeVar("T")


DEFAULT_SEED = 42
# Once a passage has the minimum, it ends at a line break. It also ends before a sentence that would exceed the maximum.
MIN_PASSAGE_WORDS, MAX_PASSAGE_WORDS = 40, MAX_WORDS_KEPT_WHOLE
MAX_SENTENCE_WORDS = 400  # a longer one, as in text without punctuation, is cut between any two words

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


def suggest(
    model: PathLike | Tagger,
    data: PathLike | InMemory | Iterable[str],
    *,
    count: int,
    exclude: PathLike | InMemory | Iterable[Any] | None = None,
    label_studio: bool = False,
    from_name: str = FROM_NAME,
    to_name: str = TO_NAME,
    **options: Any,
) -> list[Output]:
    """Return the `count` texts that the model is least sure of, with no near-duplicates, the most useful first.

    `data` is as for `predict`. `exclude` is one or several paths or tables, labelled or not, whose texts are not to be
    chosen. It also takes earlier suggestions, a Series, and texts in a list of their own: `exclude=[texts]`.
    With `label_studio` they come as its tasks, for the labelling tag `from_name` on the text tag `to_name`.
    `terms` names lists whose matches are added to the entities. They do not change which texts are chosen.
    """
    if data is None:
        raise InputError("suggest() has no text to read. Pass a path, a table or a list of texts.")
    config = config_from_keywords("suggest", options, OPTIONS)
    tags = label_studio_tags(label_studio, from_name, to_name)
    with showing_messages():
        return as_printed(select_texts(model_argument(model, config), data, config, count, exclude, tags))


def select_texts(
    model: Model, data: Any, config: TrainConfig, count: int, exclude: Any, tags: LabelStudioTags | None
) -> list[Output]:
    """Pick and format the texts that `suggest` returns. With no `data`, read the pool from standard input."""
    shortlist = Shortlist[Pick](require_count(count))
    with open_pool(data, config) as texts:
        excluded = ExcludedTexts(exclude, config.text_column_name)
        tagger = load_tagger(model, config)
        for candidate in tag_with_uncertainty(texts, tagger):
            text, uncertainty = candidate.source.text, candidate.uncertainty or 0.0
            if shortlist.has_room_for(uncertainty) and not excluded.covers(text):
                shortlist.offer(candidate, text, uncertainty)
    lines = shortlist.best_first()
    if len(lines) < count:
        log.warning(
            f"Found only {counted(len(lines), 'text')}, apart from any that are blank, near-copies or excluded."
        )
    return format_picks(lines, tags)


def tag_with_uncertainty(texts: Texts, tagger: Tagger) -> Iterator[Pick]:
    """Tag the texts in batches, and yield each that has a letter or a digit with its entities and uncertainty."""
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + size_of_fields(item.fields)):
            for number, answers in groupby(tagger._tag_passages([item.text for item in batch]), key=itemgetter(0)):
                entities, log_probability = [], 0.0
                for _, found, prediction in answers:
                    entities += found
                    log_probability += prediction.log_probability()
                if words := _WORD.findall(batch[number].text.casefold()):
                    entities = tagger._add_terms(batch[number].text, entities)
                    yield Pick(batch[number], entities, compute_uncertainty(log_probability, words))
            advance(len(batch), batch[-1].line)


def compute_uncertainty(log_probability: float, words: list[str]) -> float:
    """Return a text's uncertainty per word, from 0 to 1, as in MNLP (arXiv 1707.05928): words cost a labeller's time.

    That alone would favour short texts with one odd word, so texts of few distinct words are scaled down.
    """
    return max(0.0, -math.expm1(log_probability / len(words))) * min(1.0, len(set(words)) / MIN_WORDS) ** 2


class Shortlist(Generic[T]):
    """The `count` highest-scoring items of a stream, of which no two are near-duplicates.

    Near-duplicates compete for one slot as they come, so that a flood of them cannot crowd other texts out.
    """

    def __init__(self, count: int) -> None:
        self._count, self._offers, self._signatures = count, 0, MinHashIndex()
        self._items: list[T] = []  # by slot, as the signatures are
        self._heap: list[tuple[float, int, int]] = []  # (score, -arrival, slot), with the next to be evicted on top

    def has_room_for(self, score: float) -> bool:
        """Tell whether a slot is free, or `score` beats the lowest that is kept."""
        return len(self._items) < self._count or score > self._heap[0][0]

    def offer(self, item: T, text: str, score: float) -> None:
        """Keep an item if it beats its near-duplicate or, having none, finds a free slot or beats the lowest score."""
        if not self.has_room_for(score):
            return
        self._offers += 1
        duplicates = self._signatures.find_similar(signature := minhash(text))
        if len(duplicates) > 1:  # evicting several would leave a gap, and the items that could fill it are gone
            return
        if duplicates:
            slot = duplicates[0]
            position = next(position for position, entry in enumerate(self._heap) if entry[2] == slot)
            if score <= self._heap[position][0]:
                return
            self._heap[position] = score, -self._offers, slot
            heapq.heapify(self._heap)
        elif (slot := len(self._items)) < self._count:
            heapq.heappush(self._heap, (score, -self._offers, slot))
        else:
            slot = self._heap[0][2]
            heapq.heapreplace(self._heap, (score, -self._offers, slot))
        self._items[slot : slot + 1] = [item]
        self._signatures.put(signature, slot)

    def best_first(self) -> list[T]:
        """Return the kept items, the highest score first."""
        return [self._items[slot] for *_, slot in sorted(self._heap, reverse=True)]


class Passage(NamedTuple):
    """A short text, or a part of a long one."""

    source: Text  # with the passage as its text
    start: int | None  # in the long text


def sample(
    data: PathLike | InMemory | Iterable[str],
    *,
    count: int,
    model: PathLike | Tagger | None = None,
    seed: int = DEFAULT_SEED,
    exclude: PathLike | InMemory | Iterable[Any] | None = None,
    label_studio: bool = False,
    from_name: str = FROM_NAME,
    to_name: str = TO_NAME,
    **options: Any,
) -> list[Output]:
    """Return `count` different texts, drawn at random, in the form of `suggest`. Long texts are cut into passages.

    The entities of `model` and the matches of `terms` are filled in. Neither changes which texts are drawn.
    The other arguments are those of `suggest`.
    """
    if data is None:
        raise InputError("sample() has no text to read. Pass a path, a table or a list of texts.")
    config = config_from_keywords("sample", options, OPTIONS)
    name = None if model is None else model_argument(model, config)
    tags = label_studio_tags(label_studio, from_name, to_name)
    with showing_messages():
        return as_printed(draw_sample(name, data, config, count, exclude, tags, seed=seed))


def draw_sample(
    model: Model | None,
    data: Any,
    config: TrainConfig,
    count: int,
    exclude: Any,
    tags: LabelStudioTags | None,
    *,
    seed: int,
) -> list[Output]:
    """Draw, pre-label and format the texts that `sample` returns. With no `data`, read the pool from standard input."""
    count = require_count(count)
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise InputError(f"--seed cannot be {seed!r}. It takes a whole number.")
    with open_pool(data, config) as texts:
        # These come first, so that a fault in one costs no pass over the pool.
        excluded = ExcludedTexts(exclude, config.text_column_name)
        tagger = load_tagger(model, config) if model else None
        terms = Terms.read(list_paths(config.terms)) if config.terms and not model else None
        drawn = _with_origin(_draw(_passages_in(texts), count, int(seed), excluded))
    if len(drawn) < count:
        log.warning(f"Found only {counted(len(drawn), 'text')}, apart from any that are blank, copies or excluded.")
    if not config.format:
        _warn_of_wrapped_lines(drawn)
    if tagger:
        return format_picks(list(tag_with_uncertainty(Texts(iter(drawn)), tagger)), tags)
    matches = ([entity_of_term(span, it.text) for span in terms.find(it.text)] if terms else [] for it in drawn)
    return format_picks([Pick(text, entities, None) for text, entities in zip(drawn, matches, strict=True)], tags)


def _warn_of_wrapped_lines(drawn: list[Text]) -> None:
    """Warn if a file of hard-wrapped prose seems to have been read as a text a line."""
    fragments = sum(bool(WRAPPED_LINE.fullmatch(it.text)) and it.text[0].islower() and not it.fields for it in drawn)
    if fragments > len(drawn) / 3:
        log.warning(
            "Many of these texts seem to be lines of wrapped prose. For whole passages, pass --format document."
        )


def _passages_in(texts: Texts) -> Iterator[Passage]:
    """Yield each short text, and the passages of each long one. Those without a letter or a digit are left out."""
    with showing_progress(texts.lines) as advance:
        for item in texts.items:
            # No text has more words than characters, and most are short enough to need no splitting.
            parts = list(split_passages(item.text)) if len(item.text) > MAX_PASSAGE_WORDS else []
            passages = (Passage(item._replace(text=item.text[start:end]), start) for start, end in parts)
            for passage in passages if len(parts) > 1 else [Passage(item, None)]:
                if _LETTER_OR_DIGIT.search(passage.source.text):
                    yield passage
            advance(1, item.line)


def split_passages(text: str) -> Iterator[Offsets]:
    """Cut a text into passages of whole sentences, at line breaks where it can. One that is short stays whole."""
    sentences = (part for words in split_sentences(text, cased=not text.islower()) for part in _shorten(words, text))
    parts = [(words[0][0], words[-1][1], len(words)) for words in sentences]
    is_short = sum(length for *_, length in parts) <= MAX_PASSAGE_WORDS
    start = end = words = 0
    for first, last, length in parts:
        ends_paragraph = words >= MIN_PASSAGE_WORDS and "\n" in text[end:first] and not is_short
        is_inside_name = first == end and text[end - 1] == "."  # as in initials with a non-breaking hyphen
        if words and not is_inside_name and (ends_paragraph or words + length > MAX_PASSAGE_WORDS):
            yield start, end
            words = 0
        start, end, words = start if words else first, last, words + length
    if words:
        yield start, end


def _shorten(sentence: list[Offsets], text: str) -> Iterator[list[Offsets]]:
    """Yield a sentence whole. Divide one that is longer than a passage at its line breaks, as a list or a log needs.

    Where the lines seem to be wrapped, a break may lie inside a name, and is taken only as a last resort.
    """
    if len(sentence) <= MAX_PASSAGE_WORDS:
        yield sentence
        return
    earliest = max(sentence[0][0] - 200, 0)  # a longer line was not wrapped, wherever it starts
    first, line_start = 0, max(text.rfind("\n", earliest, sentence[0][0]) + 1, earliest)
    for at in range(1, len(sentence)):
        (_, end), (start, _), words = sentence[at - 1], sentence[at], at - first
        is_cut = words == MAX_SENTENCE_WORDS
        if "\n" in text[end:start]:
            is_cut = words > MAX_SENTENCE_WORDS - MIN_PASSAGE_WORDS or not WRAPPED_LINE.fullmatch(text, line_start, end)
            line_start = start
        if is_cut:
            yield sentence[first:at]
            first = at
    yield sentence[first:]


def _draw(passages: Iterable[Passage], count: int, seed: int, excluded: ExcludedTexts) -> list[Passage]:
    """Return the `count` passages of the lowest ranks that are not excluded, the lowest first."""
    kept: dict[int, Passage] = {}  # by rank
    highest_first: list[int] = []  # a heap of the negated ranks
    for passage in passages:
        content = f"sample {seed} {letters_of(passage.source.text)}".encode(errors="surrogatepass")
        rank = int.from_bytes(hashlib.blake2b(content, digest_size=16).digest(), "big")
        if rank in kept or (len(kept) == count and rank > -highest_first[0]) or excluded.covers(passage.source.text):
            continue
        kept[rank] = passage
        heapq.heappush(highest_first, -rank)
        if len(kept) > count:
            del kept[-heapq.heappop(highest_first)]
    return [kept[rank] for rank in sorted(kept)]


def _with_origin(passages: list[Passage]) -> list[Text]:
    """Add each passage's offset and document to its fields, so that a split keeps a document's passages together."""
    if all(passage.start is None for passage in passages):
        return [passage.source for passage in passages]
    texts = []
    for source, start in passages:
        origin: Output = {"passage_start": start or 0}
        if not columns_named(list(source.fields), DOCUMENT_NAMES):
            origin["document_id"] = f"{source.fields.get('file', 'line')}:{source.line}"
        texts.append(source._replace(fields=add_input_fields(origin, source.fields)))
    return texts
