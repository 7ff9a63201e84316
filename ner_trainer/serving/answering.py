"""Answer a server's requests: load a model of any task, and read the body of a request to an endpoint.

The tasks are imported on first use. The command line imports `Limits`, and the scoring script must set the number of
threads before NumPy or torch loads.
"""

import json
import shutil
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple

from ner_trainer.config import TrainConfig, is_turned_on
from ner_trainer.console import log, showing_messages
from ner_trainer.errors import InputError, installed_version
from ner_trainer.launch import REQUIRE_GPU

TEXT, TEXT_PAIR = "text", "text_pair"  # as transformers names them
ANSWER = "answer"  # the MLflow model's output column
BODY_ADVICE = 'Send {"text": "..."} or {"text": ["...", "..."]}.'
MAX_BYTES_PER_CHARACTER = 12  # an emoji as JSON escapes it
MAX_PADDING_PER_TEXT = 64  # bytes of quotes, commas and indentation
CHUNK_BYTES = 2**16


class Answerer:
    """A model of any task that gives the objects that `predict` prints. It may be called from several threads."""

    def __init__(self, model: str, *, use_cpu: bool = False) -> None:
        from ner_trainer.tasks import package_of, task_of

        self.task = task_of(model)
        self._model = package_of(self.task).load_answering_model(model, TrainConfig(task=self.task, use_cpu=use_cpu))
        self.columns = [TEXT, TEXT_PAIR] if self._model.takes_pairs else [TEXT]
        self._lock = threading.Lock()  # MLflow's server calls from several threads, and a tokenizer is not thread-safe

    def __call__(self, texts: Sequence[str], partners: Sequence[str | None] | None = None) -> list[dict[str, Any]]:
        """Return an output object for each text. Only a model of pairs reads `partners`."""
        with self._lock:
            answers = self._model.answer(texts, partners)
            with showing_messages():
                self._model.warn_of_cut_texts()
        return answers


def load_for_serving(model: str) -> Answerer:
    """Load a model for a server, and log its device. Where a GPU is required, refuse to serve from the CPU."""
    from ner_trainer.tasks import is_exported

    device, is_onnx = "cpu", is_exported(model)
    if not is_onnx:
        from ner_trainer.runtime.devices import choose_device, describe_device

        device = describe_device(choose_device(None))
    on_cpu = device.startswith("cpu")
    if on_cpu and is_turned_on(REQUIRE_GPU):
        cause = f"{model} is an ONNX export" if is_onnx else f"torch {installed_version('torch')} sees none"
        raise InputError(
            f"This deployment needs a GPU ({REQUIRE_GPU}), but {cause}, so the model would run on the CPU. Use a "
            "CUDA build of torch that the driver supports and a PyTorch model, or a VM size without a GPU."
        )
    with showing_messages(even_if_configured=True):  # servers set up logging, at a level that would hide this
        log.info(f"Loading {model} on {device}.")
        if on_cpu and not is_onnx and shutil.which("nvidia-smi"):
            log.warning("This machine has NVIDIA's driver, but the model runs on the CPU. Check the build of torch.")
    return Answerer(model)


class Limits(NamedTuple):
    """The most that one request may hold."""

    max_texts: int = 100
    max_characters: int = 20_000  # of all the texts together

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> "Limits":
        """Read the limits from environment variables, with the default for any that is unset."""
        return cls(*(int(variables.get(name, default)) for name, default in cls().as_variables().items()))

    def as_variables(self) -> dict[str, str]:
        """Return the environment variables that set these limits on a server."""
        return {f"NER_TRAINER_{name.upper()}": str(value) for name, value in self._asdict().items()}

    @property
    def max_bytes(self) -> int:
        """Return the size of the largest JSON body that may be within the limits."""
        return MAX_BYTES_PER_CHARACTER * self.max_characters + MAX_PADDING_PER_TEXT * (2 * self.max_texts + 1)


class Query(NamedTuple):
    """The texts of one request."""

    texts: list[str]
    partners: list[str] | None
    is_single: bool  # one string, which gets one object and no list


def read_query(body: IO[bytes], limits: Limits, keys: Collection[str]) -> Query:
    """Parse a request's body, which may have only these `keys`. Raise an InputError in words for the client."""
    content = _read_json(body, limits)
    if not isinstance(content, dict) or TEXT not in content:
        raise InputError(f'The body is not an object with the key "{TEXT}". {BODY_ADVICE}')
    if unknown := [key for key in content if key not in keys]:
        raise InputError(f"This model takes no {unknown[0][:40]!r}. {BODY_ADVICE}")
    texts = _require_strings(content, TEXT)
    partners = _require_strings(content, TEXT_PAIR) if TEXT_PAIR in content else None
    if partners and len(partners) != len(texts):
        raise InputError(f'"{TEXT}" has {len(texts):,} and "{TEXT_PAIR}" {len(partners):,} texts. Send as many.')
    for what, count, limit in (
        ("texts", len(texts), limits.max_texts),
        ("characters", sum(map(len, [*texts, *(partners or ())])), limits.max_characters),
    ):
        if count > limit:
            raise InputError(f"The request has {count:,} {what}, and the limit is {limit:,}. Split it into several.")
    return Query(texts, partners, isinstance(content[TEXT], str))


def _read_json(body: IO[bytes], limits: Limits) -> Any:
    """Parse a body as JSON, and refuse one that is too large, empty or malformed."""
    data, size = bytearray(), 0
    # Read to the end even past the limit, or a client that is still sending would see only a broken connection.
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
        raise InputError(f"The body is empty. {BODY_ADVICE}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON in UTF-8: {error}. {BODY_ADVICE}") from None


def _require_strings(content: dict[str, Any], key: str) -> list[str]:
    """Return the string or the strings under a key as a list, and refuse any other value."""
    texts = content[key] if isinstance(content[key], list) else [content[key]]
    if not texts:
        raise InputError(f'"{key}" is an empty list. {BODY_ADVICE}')
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'"{key}" is neither a string nor a list of strings. {BODY_ADVICE}')
    return texts
