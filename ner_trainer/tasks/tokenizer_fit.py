"""How well a tokenizer fits the training text, and what follows: a multilingual default model, or advice.

docs/performance.md has the figures behind the limits.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import regex
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ner_trainer.config import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, TrainConfig, list_paths
from ner_trainer.console import log, silenced
from ner_trainer.data.discovery import locate
from ner_trainer.data.read import read_records
from ner_trainer.data.records import Findings, ReadOptions, Sentence
from ner_trainer.data.unlabelled import open_texts
from ner_trainer.errors import InputError, first_line
from ner_trainer.runtime.pretrained import load_tokenizer, quiet_transformers

TEXT_COLUMNS = ("tokens", "sentence1", "sentence2", "source", "target")
MAX_ROWS, MAX_CHARACTERS = 1000, 1000  # of the sample, and of each text in it
MIN_BYTES = 100  # of words: less is no evidence

# Bytes of UTF-8 serve every script: three are an English syllable, or one Chinese character.
MIN_SUBWORD_BYTES = 3
MAX_SHATTERED, MAX_UNKNOWN = 0.25, 0.05
# English jargon and code are shattered too, but no less by the multilingual tokenizer.
MAX_MULTILINGUAL_RATIO = 0.75
MULTILINGUAL_GENERATOR = "google/mt5-base"

# Common in English and rare elsewhere, which rules out "of", "in" and "is". Their neighbours count as English.
ENGLISH_WORDS = frozenset(
    "the and with that this you your from were which what who how they their there she his it not been would".split()  # noqa: SIM905
)
NEIGHBOURS = 30
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_NOT_PROSE = regex.compile(r"^[#@]|://|_|[A-Za-z]\d|\d[A-Za-z]")  # hashtags, addresses and identifiers


class Fit(NamedTuple):
    """The shares of a text's words, by their length, that a tokenizer does not know, and that it shatters."""

    unknown: float = 0
    shattered: float = 0  # includes the unknown

    @property
    def is_poor(self) -> bool:
        return self.shattered > MAX_SHATTERED or self.unknown > MAX_UNKNOWN

    def describe(self) -> str:
        """Say what is wrong, to follow "the tokenizer"."""
        if self.unknown > MAX_UNKNOWN:
            return f"reads {self.unknown:.0%} of the training text as unknown"
        return f"shatters {self.shattered:.0%} of the training text into pieces of a letter or two"


def may_replace_model(config: TrainConfig) -> bool:
    """Tell whether the model is a default that the multilingual one may replace."""
    return not config.states_model and config.model_name_or_path == DEFAULT_ENCODER


def choose_model(config: TrainConfig, corpora: Mapping[str, Dataset]) -> str:
    """Return the model to train: the multilingual one if the default does not fit the text and that one fits better.

    Any other model is kept, with a warning if it does not fit.
    """
    model = str(config.model_name_or_path)
    try:
        tokenizer = load_tokenizer(model)
    except InputError:  # the task reports it, and a plan does without
        return model
    texts = (
        sample_texts(corpora["train"]) if "train" in corpora else _sample_partial(config) + _sample_unlabelled(config)
    )
    if not (fit := measure_fit(tokenizer, texts)).is_poor:
        return model
    cause = f"The tokenizer of {model} {fit.describe()}"
    if not may_replace_model(config):
        log.warning(f"{cause}. {advise_model(model, generates=config.task == 'text2text')}")
        return model
    try:
        other = measure_fit(load_tokenizer(MULTILINGUAL_ENCODER), texts)
    except InputError as error:
        raise InputError(
            f"{cause}, so the text needs {MULTILINGUAL_ENCODER}, which cannot be loaded: "
            f"{first_line(error.__cause__ or error).rstrip('.')}. Fetch it with `hf download {MULTILINGUAL_ENCODER}`, "
            f"or name a model for this text with --model_name_or_path. If it is English, name {model}."
        ) from error
    if other.shattered > MAX_MULTILINGUAL_RATIO * fit.shattered:
        log.warning(f"{cause}, and {MULTILINGUAL_ENCODER} fits no better. {advise_model(MULTILINGUAL_ENCODER)}")
        return model
    log.info(
        f"{cause}, so the text is not English. The run takes {MULTILINGUAL_ENCODER}, which shatters "
        f"{other.shattered:.0%}. To choose the model yourself, pass --model_name_or_path."
    )
    return MULTILINGUAL_ENCODER


def advise_model(model: str, *, generates: bool = False) -> str:
    """Return the advice for a model whose tokenizer does not fit."""
    multilingual = MULTILINGUAL_GENERATOR if generates else MULTILINGUAL_ENCODER
    example = "" if model == multilingual else f", such as {multilingual}"
    return f"Pass a --model_name_or_path that was pretrained on this language or kind of text{example}."


def explain_poor_fit(model: str, tokenizer: PreTrainedTokenizerBase, corpus: Dataset) -> str | None:
    """Blame an encoder's tokenizer for a run that has learnt nothing, with advice. Return None if it fits."""
    fit = measure_fit(tokenizer, sample_texts(corpus))
    return f"Its tokenizer {fit.describe()}. {advise_model(model)}" if fit.is_poor else None


def sample_texts(corpus: Dataset) -> list[str]:
    """Return the starts of the texts in some rows, which are spread evenly over the corpus."""
    rows = corpus.select_columns([name for name in TEXT_COLUMNS if name in corpus.column_names])
    columns = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_ROWS), dtype=int).tolist()]
    cells = (cell for column in columns.values() for cell in column if cell)
    return [(cell if isinstance(cell, str) else " ".join(cell))[:MAX_CHARACTERS] for cell in cells]


def _sample_partial(config: TrainConfig) -> list[str]:
    """Return the starts of the first sentences of each --partial_file that can be read."""
    options, findings, texts = ReadOptions.of(config), Findings(), list[str]()
    for path in list_paths(config.partial_file):
        with suppress(InputError):  # the task reads the file again, and reports on it
            records = islice(read_records(*locate(path, path, options, findings), options, findings), MAX_ROWS)
            texts += (" ".join(record.tokens)[:MAX_CHARACTERS] for record in records if isinstance(record, Sentence))
    return texts


def _sample_unlabelled(config: TrainConfig) -> list[str]:
    """Return the starts of the first texts of --unlabelled_file, or nothing if they cannot be read."""
    if not config.unlabelled_file:
        return []
    options = replace(
        ReadOptions.of(config),
        format=config.unlabelled_format,
        encoding=config.unlabelled_encoding,
        text_column_name=config.unlabelled_column_name,
    )
    # The task reads the file again, and reports on it.
    with suppress(InputError), silenced(), open_texts(str(config.unlabelled_file), options) as texts:
        return [text[:MAX_CHARACTERS] for text, *_ in islice(texts.items, MAX_ROWS)]
    return []


def measure_fit(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> Fit:
    """Measure how much of the texts' words is unknown, and how much is shattered outside English sentences."""
    counts = Counter(found for text in texts for found in _ordinary_words(text))
    total = sum(count * len(word.encode()) for (word, _), count in counts.items())
    if total < MIN_BYTES:
        return Fit()
    spaced = [f" {word}" for word, _ in counts]  # as in running text
    with quiet_transformers():  # a run of Thai or Chinese may be longer than the model's limit
        encodings = tokenizer(spaced, add_special_tokens=False).encodings or ()
    unknown = shattered = 0
    for ((word, is_english), count), text, encoding in zip(counts.items(), spaced, encodings, strict=True):
        size = len(word.encode())
        lost = (span for span, id in zip(encoding.offsets, encoding.ids, strict=True) if id == tokenizer.unk_token_id)
        unknown_size = sum(len(text[start:end].strip().encode()) for start, end in lost)
        pieces = sum(token != "▁" for token in encoding.tokens)  # SentencePiece's lone mark of a word's start
        is_shattered = not is_english and pieces > 1 and size < MIN_SUBWORD_BYTES * pieces
        unknown += count * unknown_size
        shattered += count * (size if is_shattered else unknown_size)
    return Fit(unknown / total, shattered / total)


def _ordinary_words(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the words that show a text's language, each with whether a common English word is near.

    Those with capitals are left out, since every tokenizer shatters names. Text in upper case is read in lower case.
    """
    parts = (text.lower() if text.isupper() else text).split()
    words = [word for part in parts if not _NOT_PROSE.search(part) for word in _WORD.findall(part)]
    for start in range(0, len(words), NEIGHBOURS):
        near = words[start : start + NEIGHBOURS]
        is_english = not ENGLISH_WORDS.isdisjoint(map(str.lower, near))
        yield from ((word, is_english) for word in near if word == word.lower())
