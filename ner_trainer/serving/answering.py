"""Texts in, and for each the object that `predict` prints. Every way of serving a model answers through this."""

import shutil
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ner_trainer.config import TrainConfig, inference_options, is_turned_on
from ner_trainer.console import log, showing_messages
from ner_trainer.engine.distributed.launch import REQUIRE_GPU
from ner_trainer.errors import InputError
from ner_trainer.serving.request import TEXT, TEXT_PAIR
from ner_trainer.tasks import task_of
from ner_trainer.tasks.settings import is_exported
from ner_trainer.versions import installed_version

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
    from ner_trainer.tasks.pairs.embedder import Embedder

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
    from ner_trainer.tasks.text2text.predictor import TextPredictor

    predictor = TextPredictor(model, config)

    def answer(texts: Sequence[str], _: Partners) -> Answers:
        predictor.sources_cut = predictor.outputs_cut = 0
        written = predictor.generate(texts)
        predictor.warn_of_cuts()
        return [{"source": text, "prediction": output} for text, output in zip(texts, written, strict=True)]

    return answer


LOADERS = {"ner": _tagging, "pairs": _embedding, "text2text": _writing}
