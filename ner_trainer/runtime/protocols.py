"""What is read of transformers' configs and tokenizers by code that must also run without transformers."""

from typing import Any, NamedTuple, Protocol

from tokenizers import Tokenizer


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
