"""Named-entity recognition: words to windows of subwords, and logits back to entities."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.data.records import Sentence
from ner_trainer.engine.task import Task
from ner_trainer.runtime.batching import ModelConfig
from ner_trainer.tasks.ner.head import head_of
from ner_trainer.tasks.ner.tagger import Predictor, Tagger
from ner_trainer.tasks.streams import Output, Request, answer_texts

if TYPE_CHECKING:
    from datasets import Dataset


def build(config: TrainConfig, corpora: Mapping[str, Dataset]) -> Task:
    # These load torch, which an exported model runs without.
    from ner_trainer.tasks.ner.distillation import DistillationTask
    from ner_trainer.tasks.ner.task import NerTask

    return (DistillationTask if config.teacher else NerTask)(config, corpora)


def load(model: str, config: TrainConfig) -> Predictor:
    return Predictor(model, **inference_options(config))


def made_up(config: TrainConfig, words: list[str]) -> list[Sentence]:
    return [Sentence(words, [f"B-{name}"] * len(words), 0, "", 0) for name in ("PER", "ORG", "LOC", "MISC")]


def recognises(model: str, config: ModelConfig) -> bool:
    return bool(head_of(config))


def predict(request: Request) -> Iterator[list[Output]]:
    """Its output reads back as training data."""

    def tag(batch: list[str]) -> Iterator[Output]:
        for text, entities in zip(batch, tagger(batch), strict=True):
            yield {"text": text, "entities": entities}

    with request.open_texts() as texts:
        options = inference_options(request.config)
        tagger = Tagger.from_pretrained(
            request.model, threshold=request.threshold, min_precision=request.min_precision, **options
        )
        yield from answer_texts(texts, tag)
