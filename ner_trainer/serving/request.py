"""The body of a request to an endpoint: its limits, and its texts."""

import json
from collections.abc import Collection, Mapping
from typing import IO, Any, NamedTuple

from ner_trainer.errors import InputError

TEXT, TEXT_PAIR = "text", "text_pair"  # as transformers names them
SHAPE = 'Send {"text": "..."} or {"text": ["...", "..."]}.'
BYTES_A_CHARACTER = 12  # an emoji as JSON escapes it
BYTES_A_TEXT = 64  # quotes, commas and indentation
CHUNK_BYTES = 2**16


class Limits(NamedTuple):
    max_texts: int = 100
    max_characters: int = 20_000  # of all the texts together

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> "Limits":
        return cls(*(int(variables.get(name, default)) for name, default in cls().as_variables().items()))

    def as_variables(self) -> dict[str, str]:
        return {f"NER_TRAINER_{name.upper()}": str(value) for name, value in self._asdict().items()}

    @property
    def max_bytes(self) -> int:
        return BYTES_A_CHARACTER * self.max_characters + BYTES_A_TEXT * (2 * self.max_texts + 1)


class Query(NamedTuple):
    texts: list[str]
    partners: list[str] | None
    is_single: bool  # one string, which gets one object and no list


def read_query(body: IO[bytes], limits: Limits, keys: Collection[str]) -> Query:
    """`keys` are those that the model takes. An InputError has the cause, in words for the caller."""
    content = _json(body, limits)
    if not isinstance(content, dict) or TEXT not in content:
        raise InputError(f'The body is not an object with the key "{TEXT}". {SHAPE}')
    if unknown := [key for key in content if key not in keys]:
        raise InputError(f"This model takes no {unknown[0][:40]!r}. {SHAPE}")
    texts = _strings(content, TEXT)
    partners = _strings(content, TEXT_PAIR) if TEXT_PAIR in content else None
    if partners and len(partners) != len(texts):
        raise InputError(f'"{TEXT}" has {len(texts):,} and "{TEXT_PAIR}" {len(partners):,} texts. Send as many.')
    for what, count, most in (
        ("texts", len(texts), limits.max_texts),
        ("characters", sum(map(len, [*texts, *(partners or ())])), limits.max_characters),
    ):
        if count > most:
            raise InputError(f"The request has {count:,} {what}, and the limit is {most:,}. Split it into several.")
    return Query(texts, partners, isinstance(content[TEXT], str))


def _json(body: IO[bytes], limits: Limits) -> Any:
    data, size = bytearray(), 0
    # To the end, but keeping little: a caller who is still sending would see a broken connection, and not the cause.
    while chunk := body.read(CHUNK_BYTES):
        size += len(chunk)
        if size <= limits.max_bytes:
            data += chunk
    if size > limits.max_bytes:
        raise InputError(
            f"The body has {size:,} bytes, too many for the limit of {limits.max_texts:,} texts and "
            f"{limits.max_characters:,} characters. Split it into several requests."
        )
    if not data.strip():
        raise InputError(f"The body is empty. {SHAPE}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON in UTF-8: {error}. {SHAPE}") from None


def _strings(content: dict[str, Any], key: str) -> list[str]:
    texts = content[key] if isinstance(content[key], list) else [content[key]]
    if not texts:
        raise InputError(f'"{key}" is an empty list. {SHAPE}')
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'"{key}" is neither a string nor a list of strings. {SHAPE}')
    return texts
