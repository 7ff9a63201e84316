"""`sample`: draw texts to label at random, in one pass. Memory grows with --count, not with the pool.

Each text gets a rank from a hash of the seed and its letters, and those of the lowest ranks are the sample. So the
order of the files plays no part, copies of a text count once, and a larger sample starts with the smaller one.
"""

from __future__ import annotations

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from ner_trainer.commands.exclusion import ExcludedTexts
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
from ner_trainer.commands.suggest import OPTIONS, tag_with_uncertainty
from ner_trainer.config import PathLike, TrainConfig, config_from_keywords, list_paths
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.columns import DOCUMENT_NAMES, columns_named
from ner_trainer.data.corrections import WRAPPED_LINE, letters_of
from ner_trainer.data.offsets import MAX_WORDS_KEPT_WHOLE
from ner_trainer.data.segmentation import Offsets, split_sentences
from ner_trainer.data.terms import Terms
from ner_trainer.data.unlabelled import Text, Texts
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.tagger import Tagger, entity_of_term, load_tagger, model_argument
from ner_trainer.tasks.streams import Model, Output, add_input_fields, showing_progress

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory

DEFAULT_SEED = 42
# Once a passage has the minimum, it ends at a line break. It also ends before a sentence that would exceed the maximum.
MIN_PASSAGE_WORDS, MAX_PASSAGE_WORDS = 40, MAX_WORDS_KEPT_WHOLE
MAX_SENTENCE_WORDS = 400  # a longer one, as in text without punctuation, is cut between any two words

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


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
