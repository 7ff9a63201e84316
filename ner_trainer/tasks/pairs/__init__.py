"""MERGED."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel
from typing_extensions import Self

from ner_trainer.config import PathLike, TrainConfig, inference_options
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.corpus import ROWS_AT_ONCE
from ner_trainer.data.records import Pair, ReadOptions
from ner_trainer.data.unlabelled import read_text_pairs
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch, ModelConfig, RowShape, TokenBudget
from ner_trainer.runtime.packing import Inputs, TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks import SavedModel
from ner_trainer.tasks.pairs.model import (
    Embeddings,
    TextEncoder,
    build_encoder,
    collate_texts,
    embed_texts,
    has_pipeline,
)
from ner_trainer.tasks.pairs.task import PairExamples, PairsTask, parse_range, texts_by_pair
from ner_trainer.tasks.streams import (
    Output,
    Request,
    as_in_training,
    in_batches,
    showing_progress,
    strings_in,
    weight_of,
    with_fields,
)

# --- was tasks/pairs/predictor.py
# A model of sentence pairs on one device: one that was trained here, or one from sentence-transformers.


class PairPredictor(SavedModel):
    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        config = load_config(name)
        self.encoder = TextEncoder(name, config, max_length)
        self.runtime = TorchRuntime(partial(build_encoder, name, config), _embeddings, device, mixed_precision)
        self.budget = TokenBudget(self.runtime.max_tokens)
        self.texts_cut, self.width = 0, self.runtime.model.config.hidden_size

    def embed(self, texts: Sequence[str]) -> Embeddings:
        if not texts:
            return np.zeros((0, self.width), np.float32)
        ids, cut = self.encoder(texts)
        self.texts_cut += sum(cut)

        def predict(micro_batch: MicroBatch) -> list[Embeddings]:
            chosen = [ids[index] for index in micro_batch.examples]
            return self.runtime(collate_texts(chosen, RowShape(), self.encoder.pipeline.pooling, self.encoder.pad_id))

        sizes = np.array(list(map(len, ids)))
        embeddings = np.stack(predict_examples(predict, range(len(ids)), sizes, self.budget, self.runtime.device))
        return _of_length_one(embeddings) if self.encoder.pipeline.normalize else embeddings

    def cosines(self, first: Sequence[str], second: Sequence[str]) -> list[float]:
        cosines: list[float] = np.multiply(*np.split(_of_length_one(self.embed([*first, *second])), 2)).sum(-1).tolist()
        return cosines

    def predict(self, corpus: Dataset) -> tuple[PairExamples, list[Embeddings]]:
        examples = PairExamples("evaluation", corpus, self.encoder)
        examples.warn_of_cut_texts()
        embeddings = np.zeros((*examples.present.shape, self.width), np.float32)
        for number, rows in enumerate(corpus.iter(ROWS_AT_ONCE)):
            part = slice(number * ROWS_AT_ONCE, (number + 1) * ROWS_AT_ONCE)
            embeddings[part][examples.present[part]] = _of_length_one(self.embed(list(chain(*texts_by_pair(rows)))))
        return examples, list(embeddings)

    def warn_of_cut_texts(self) -> None:
        if self.texts_cut:
            log.warning(f"Texts cut at {self.encoder.max_length} subwords (see --max_length): {self.texts_cut:,}")
        self.texts_cut = 0


def _embeddings(model: PreTrainedModel, inputs: Inputs) -> list[Embeddings]:
    return list(embed_texts(model, inputs).cpu().numpy())


def _of_length_one(embeddings: Embeddings) -> Embeddings:
    return torch.nn.functional.normalize(torch.from_numpy(embeddings), dim=-1).numpy()


# --- was tasks/pairs/__init__.py
# Sentence pairs: one encoder for both texts, trained so that the cosine of their embeddings means something.

build = PairsTask


def load(model: str, config: TrainConfig) -> PairPredictor:
    return PairPredictor(model, **inference_options(config))


def made_up(config: TrainConfig, words: list[str]) -> list[Pair]:
    """With scores, since the contrastive loss too holds one micro-batch's activations."""
    return [Pair(" ".join(words), " ".join(words), score, "", 0) for score in parse_range(config.score_range or "0,1")]


def recognises(model: str, config: ModelConfig) -> bool:
    return has_pipeline(model)


def predict(request: Request) -> Iterator[list[Output]]:
    """The cosine of each pair, or the embedding of each single text."""
    request.refuse_entity_options("embeds texts")
    request.require_input()
    if request.text is not None:
        predictor = load(request.model, request.config)
        yield [{"text": request.text, "embedding": predictor.embed([as_in_training(request.text)])[0].tolist()}]
    else:
        rows = read_text_pairs(request.data, ReadOptions.of(request.config))
        first = list(islice(rows, 1))  # so that a wrong file is refused before the model loads
        predictor = load(request.model, request.config)
        with showing_progress(None) as advance:
            for batch in in_batches(chain(first, rows), _characters):
                pairs, fields = zip(*batch, strict=True)
                yield list(map(with_fields, _answers(predictor, pairs), fields))
                advance(len(batch) * (2 if pairs[0].sentence2 else 1), pairs[-1].line)
    predictor.warn_of_cut_texts()


def _characters(row: tuple[Pair, dict[str, Any]]) -> int:
    pair, fields = row
    return len(pair.sentence1) + len(pair.sentence2 or "") + weight_of(fields)


def _answers(predictor: PairPredictor, pairs: tuple[Pair, ...]) -> Iterator[Output]:
    first, second = [pair.sentence1 for pair in pairs], [pair.sentence2 for pair in pairs if pair.sentence2]
    if second:
        for pair, cosine in zip(pairs, predictor.cosines(first, second), strict=True):
            yield {"sentence1": pair[0], "sentence2": pair[1], "score": round(cosine, 4), "line": pair.line}
    else:
        for pair, embedding in zip(pairs, predictor.embed(first), strict=True):
            yield {"text": pair.sentence1, "embedding": embedding.tolist(), "line": pair.line}


# --- was tasks/pairs/embedder.py
# Texts in, embeddings out.


class Embedder:
    """Embeds texts as sentence-transformers does with the same model. A text is cut at `max_length`, with a warning."""

    def __init__(self, predictor: PairPredictor) -> None:
        self._predictor = predictor

    @classmethod
    def from_pretrained(
        cls, model: PathLike, *, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> Self:
        """Load a folder or a hub model, with its own pooling."""
        return cls(PairPredictor(os.fspath(model), device, max_length, mixed_precision))

    def __call__(self, text: str | Iterable[str]) -> Embeddings:
        """The float32 vector of one text, or a matrix with a row for each of several."""
        embeddings = self._predictor.embed(_texts(text))
        self._warn()
        return embeddings.squeeze(0) if isinstance(text, str) else embeddings

    def cosines(self, first: Iterable[str], second: Iterable[str]) -> list[float]:
        """Of each text in `first` with the one at the same place in `second`."""
        ones, others = _texts(first), _texts(second)
        if len(ones) != len(others):
            raise InputError(f"There are {counted(len(ones), 'first text')} and {len(others):,} second. Pass as many.")
        cosines = self._predictor.cosines(ones, others)
        self._warn()
        return cosines

    def _warn(self) -> None:
        with showing_messages():
            self._predictor.warn_of_cut_texts()


def _texts(given: str | Iterable[str]) -> list[str]:
    return list(map(as_in_training, strings_in([given] if isinstance(given, str) else given, "An Embedder")))
