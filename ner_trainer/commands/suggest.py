"""`suggest`: pick the unlabelled texts that are most worth labelling. Memory grows with --count, not with the pool.

Texts are ranked by the model's uncertainty. Near-duplicates, of one another or of excluded texts, are left out.
"""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ner_trainer.commands.exclusion import ExcludedTexts, MinHashIndex, minhash
from ner_trainer.commands.picks import (
    FROM_NAME,
    TO_NAME,
    LabelStudioTags,
    Pick,
    as_printed,
    format_picks,
    label_studio_tags,
    open_pool,
    require_count,
)
from ner_trainer.config import (
    RUNNING_OPTIONS,
    PathLike,
    TrainConfig,
    config_from_keywords,
)
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.segmentation import UNSPACED
from ner_trainer.data.unlabelled import Texts
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.tagger import Tagger, load_tagger, model_argument
from ner_trainer.tasks.streams import Model, Output, in_batches, showing_progress, size_of_fields

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory

OPTIONS = ("format", "text_column_name", "encoding", "on_bad_rows", "terms", *RUNNING_OPTIONS)
MIN_WORDS = 15  # with fewer distinct words, a text's uncertainty is scaled down

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
T = TypeVar("T")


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
