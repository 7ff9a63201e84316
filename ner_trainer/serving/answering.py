"""MERGED."""

import json
import shutil
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple

from ner_trainer.config import TrainConfig, inference_options, is_turned_on
from ner_trainer.console import log, showing_messages
from ner_trainer.errors import InputError
from ner_trainer.launch import REQUIRE_GPU
from ner_trainer.tasks import is_exported, task_of
from ner_trainer.versions import installed_version

# --- was serving/request.py
# The body of a request to an endpoint: its limits, and its texts.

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


# --- was serving/answering.py
# Texts in, and for each the object that `predict` prints. Every way of serving a model answers through this.

Answers = list[dict[str, Any]]
Partners = Sequence[str | None]
Answer = Callable[[Sequence[str], Partners], Answers]


class Answerer:
    def __init__(self, model: str, *, use_cpu: bool = False) -> None:
        self.task = task_of(model)
        self.columns = [TEXT, TEXT_PAIR] if self.task == "pairs" else [TEXT]
        self._answer = LOADERS[self.task](model, TrainConfig(task=self.task, use_cpu=use_cpu))
        self._lock = threading.Lock()  # MLflow's server calls from several threads, which a tokenizer does not bear

    def __call__(self, texts: Sequence[str], partners: Partners | None = None) -> Answers:
        """A model of pairs scores each text that has a partner, and embeds the others."""
        with self._lock:
            return self._answer(texts, partners or [None] * len(texts))


def load_for_serving(model: str) -> Answerer:
    """Load a model for a server, and log its device. Where a GPU is required, refuse to serve from the CPU."""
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


# Each imports its own task, so that an exported tagger loads no torch.
def _tagging(model: str, config: TrainConfig) -> Answer:
    from ner_trainer.tasks.ner.tagger import Tagger

    tagger = Tagger.from_pretrained(model, **inference_options(config))
    return lambda texts, _: [
        {"text": text, "entities": entities} for text, entities in zip(texts, tagger(texts), strict=True)
    ]


def _embedding(model: str, config: TrainConfig) -> Answer:
    from ner_trainer.tasks.pairs import Embedder

    embedder = Embedder.from_pretrained(model, **inference_options(config))

    def answer(texts: Sequence[str], partners: Partners) -> Answers:
        rows = list(zip(texts, partners, strict=True))
        pairs = [(text, partner) for text, partner in rows if partner is not None]
        cosines = iter(embedder.cosines(*zip(*pairs, strict=True)) if pairs else ())
        embeddings = iter(embedder([text for text, partner in rows if partner is None]))
        return [
            {"text": text, "embedding": next(embeddings).tolist()}
            if partner is None
            else {"sentence1": text, "sentence2": partner, "score": round(next(cosines), 4)}
            for text, partner in rows
        ]

    return answer


def _writing(model: str, config: TrainConfig) -> Answer:
    from ner_trainer.tasks.text2text import TextPredictor

    predictor = TextPredictor(model, config)

    def answer(texts: Sequence[str], _: Partners) -> Answers:
        predictor.sources_cut = predictor.outputs_cut = 0
        written = predictor.generate(texts)
        predictor.warn_of_cuts()
        return [{"source": text, "prediction": output} for text, output in zip(texts, written, strict=True)]

    return answer


LOADERS = {"ner": _tagging, "pairs": _embedding, "text2text": _writing}
