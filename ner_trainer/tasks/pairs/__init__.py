"""Sentence pairs: one encoder for both texts, trained so that the cosine of their embeddings means something."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ner_trainer.data.cache import ROWS_AT_ONCE
from ner_trainer.data.fingerprints import Fingerprints
from ner_trainer.data.records import Pair, ReadOptions
from ner_trainer.data.unlabelled import read_text_pairs
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch, ModelConfig, RowShape, TokenBudget
from ner_trainer.runtime.packing import Inputs, TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks import (
    AnsweringModel,
    Identities,
    Output,
    Partners,
    Request,
    SavedModel,
    add_input_fields,
    in_batches,
    mark_cut_texts,
    normalize_text,
    require_strings,
    showing_progress,
    size_of_fields,
)
from ner_trainer.tasks.pairs.model import Embeddings, TextEncoder, build_encoder, embed_texts, has_pipeline
from ner_trainer.tasks.pairs.task import PairExamples, PairsTask, parse_range, texts_by_pair


class PairPredictor(AnsweringModel, SavedModel):
    """A model of sentence pairs on one device: one that was trained here, or one from sentence-transformers."""

    takes_pairs = True

    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        config = load_config(name)
        self.encoder = TextEncoder(name, config, max_length)
        self.runtime = TorchRuntime(partial(build_encoder, name, config), _embed_as_arrays, device, mixed_precision)
        self.budget = TokenBudget(self.runtime.max_tokens)
        self.texts_cut, self.width = 0, self.runtime.model.config.hidden_size

    def answer(self, texts: Sequence[str], partners: Partners = None) -> list[Output]:
        """Score each text that has a partner by their cosine, and embed the others."""
        rows = list(zip(texts, partners or [None] * len(texts), strict=True))
        pairs = [(text, partner) for text, partner in rows if partner is not None]
        scored = iter(self.score_pairs([text for text, _ in pairs], [partner for _, partner in pairs]))
        embedded = zip(*self.embed([text for text, partner in rows if partner is None]), strict=True)
        answers = []
        for text, partner in rows:
            if partner is None:
                embedding, is_cut = next(embedded)
                answers.append(mark_cut_texts({"text": text, "embedding": embedding.tolist()}, text=is_cut))
            else:
                cosine, first_is_cut, second_is_cut = next(scored)
                answer = {"sentence1": text, "sentence2": partner, "score": round(cosine, 4)}
                answers.append(mark_cut_texts(answer, sentence1=first_is_cut, sentence2=second_is_cut))
        return answers

    def embed(self, texts: Sequence[str]) -> tuple[Embeddings, list[bool]]:
        """Return a row for each text, of length 1 if the model normalises, and whether each was cut. Count those."""
        if not texts:
            return np.zeros((0, self.width), np.float32), []
        ids, cut = self.encoder(list(map(normalize_text, texts)))
        self.texts_cut += sum(cut)

        def embed_micro_batch(micro_batch: MicroBatch) -> list[Embeddings]:
            return self.runtime(self.encoder.collate([ids[index] for index in micro_batch.examples], RowShape()))

        sizes = np.array(list(map(len, ids)))
        rows = np.stack(predict_examples(embed_micro_batch, range(len(ids)), sizes, self.budget, self.runtime.device))
        return _l2_normalize(rows) if self.encoder.pipeline.normalize else rows, cut

    def score_pairs(self, first: Sequence[str], second: Sequence[str]) -> list[tuple[float, bool, bool]]:
        """Return the cosine of each text in `first` with the one at its place in `second`, and whether each was cut."""
        embeddings, cut = self.embed([*first, *second])
        cosines = np.multiply(*np.split(_l2_normalize(embeddings), 2)).sum(-1).tolist()
        return list(zip(cosines, cut[: len(first)], cut[len(first) :], strict=True))

    def predict(self, corpus: Dataset) -> tuple[PairExamples, list[Embeddings]]:
        """Encode a corpus, and return its examples with the unit embeddings of each one's texts."""
        examples = PairExamples("evaluation", corpus, self.encoder)
        examples.warn_of_cut_texts()
        embeddings = np.zeros((*examples.present.shape, self.width), np.float32)
        for number, rows in enumerate(corpus.iter(ROWS_AT_ONCE)):
            part = slice(number * ROWS_AT_ONCE, (number + 1) * ROWS_AT_ONCE)
            found, _ = self.embed(list(chain(*texts_by_pair(rows))))
            embeddings[part][examples.present[part]] = _l2_normalize(found)
        return examples, list(embeddings)

    def warn_of_cut_texts(self) -> None:
        if self.texts_cut:
            log.warning(f"Texts cut at {self.encoder.max_length} subwords (see --max_length): {self.texts_cut:,}")
        self.texts_cut = 0


def _embed_as_arrays(model: PreTrainedModel, inputs: Inputs) -> list[Embeddings]:
    return list(embed_texts(model, inputs).cpu().numpy())


def _l2_normalize(embeddings: Embeddings) -> Embeddings:
    return torch.nn.functional.normalize(torch.from_numpy(embeddings), dim=-1).numpy()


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
        """Return the float32 vector of one text, or a matrix with a row for each of several."""
        embeddings, _ = self._predictor.embed(_as_list_of_texts(text))
        with showing_messages():
            self._predictor.warn_of_cut_texts()
        return embeddings.squeeze(0) if isinstance(text, str) else embeddings

    def cosines(self, first: Iterable[str], second: Iterable[str]) -> list[float]:
        """Return the cosine of each text in `first` with the one at the same place in `second`."""
        ones, others = _as_list_of_texts(first), _as_list_of_texts(second)
        if len(ones) != len(others):
            raise InputError(f"There are {counted(len(ones), 'first text')} and {len(others):,} second. Pass as many.")
        cosines = [cosine for cosine, *_ in self._predictor.score_pairs(ones, others)]
        with showing_messages():
            self._predictor.warn_of_cut_texts()
        return cosines


def _as_list_of_texts(given: str | Iterable[str]) -> list[str]:
    return require_strings([given] if isinstance(given, str) else given, "An Embedder")


def load(model: str, config: TrainConfig) -> PairPredictor:
    """Load a saved model of pairs, or one from sentence-transformers."""
    return PairPredictor(model, **inference_options(config))


load_answering_model = load


def build(
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    earlier: Identities = (),
    split_from: Sequence[Fingerprints] = (),
) -> PairsTask:
    """Build the task. Every release has read pairs alike."""
    return PairsTask(config, corpora)


def dummy_records(config: TrainConfig, words: list[str]) -> list[Pair]:
    """Make two scored pairs of these words, for `plan`. The contrastive loss holds no more activations than theirs."""
    return [Pair(" ".join(words), " ".join(words), score, "", 0) for score in parse_range(config.score_range or "0,1")]


def recognises(model: str, config: ModelConfig) -> bool:
    """Tell whether a model has the files of sentence-transformers."""
    return has_pipeline(model)


def predict(request: Request) -> Iterator[list[Output]]:
    """Yield the cosine of each of the request's pairs, or the embedding of each single text, a batch at a time."""
    request.refuse_entity_options("embeds texts")
    request.require_input()
    if request.text is not None:
        model = load(str(request.model), request.config)
        yield model.answer([request.text])
    else:
        rows = read_text_pairs(request.data, ReadOptions.of(request.config))
        first = list(islice(rows, 1))  # so that a wrong file is refused before the model loads
        model = load(str(request.model), request.config)
        with showing_progress(None) as advance:
            for batch in in_batches(chain(first, rows), _count_characters):
                pairs, fields = zip(*batch, strict=True)
                answers = model.answer([pair.sentence1 for pair in pairs], [pair.sentence2 for pair in pairs])
                numbered = (answer | {"line": pair.line} for answer, pair in zip(answers, pairs, strict=True))
                yield list(map(add_input_fields, numbered, fields))
                advance(len(batch) * (2 if pairs[0].sentence2 else 1), pairs[-1].line)
    model.warn_of_cut_texts()


def _count_characters(row: tuple[Pair, dict[str, Any]]) -> int:
    """Count the characters of a pair's texts, with an allowance for its other fields."""
    pair, fields = row
    return len(pair.sentence1) + len(pair.sentence2 or "") + size_of_fields(fields)
