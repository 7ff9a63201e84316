"""What every reader yields."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted
from ner_trainer.data.tags import to_iob2, to_spans
from ner_trainer.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    text_column_name: str | None = None
    label_column_name: str | None = None

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        return cls(**{item.name: getattr(config, item.name) for item in fields(cls)})


class Sentence(NamedTuple):
    tokens: list[str]
    ner_tags: list[str]  # IOB2
    document: int  # the same for all sentences of a file that marks no documents
    line: int


def make_sentence(words: Sequence[str], tags: Sequence[str], place: str, line: int, document: int = 0) -> Sentence:
    """Check one sentence and rewrite its tags in IOB2. `place` says where it is, as in "train.csv, line 4"."""
    if len(words) != len(tags):
        excerpt = " ".join(words)[:60]
        raise InputError(
            f'{place}: {counted(len(words), "word")} but {counted(len(tags), "tag")} ("{excerpt}"). '
            "Give each word one tag."
        )
    try:
        return Sentence(list(words), to_iob2(to_spans(tags), len(tags)), document, line)
    except ValueError as error:
        raise InputError(f"{place}: {error}. Fix the tag.") from None
