"""Texts to subwords, exactly as sentence-transformers will do it with the saved model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedConfig

from ner_trainer.config import Pooling
from ner_trainer.runtime.lengths import choose_max_length
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.pairs.pooling import load_pipeline

ABSENT = 0  # in place of a text's id, where a pair has fewer negatives than another


def text_id(subwords: list[int]) -> int:
    """Equal where the model sees the same."""
    digest = hashlib.blake2b(np.array(subwords, np.int32).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


class TextEncoder:
    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        max_length: int | None = None,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
    ) -> None:
        self.tokenizer, own = load_tokenizer(name), load_pipeline(name, config, pooling)
        self.max_length = choose_max_length(max_length or own.max_length, config, self.tokenizer)
        normalize = own.normalize if normalize is None else normalize
        self.pipeline = replace(own, max_length=self.max_length, normalize=normalize)
        # Padding is masked, so any token serves a decoder that has none. On the left it would shift the positions.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        self.pad_id: int = self.tokenizer.pad_token_id or 0

    def __call__(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text's subwords, and whether it was cut at `max_length`."""
        texts = [text.lower() if self.pipeline.lower_case else text for text in texts]
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        stand_in = [self.tokenizer.unk_token_id or 0]  # for a text that yields no subwords
        return [ids or stand_in for ids in encoded["input_ids"]], [bool(e.overflowing) for e in encoded.encodings or ()]
