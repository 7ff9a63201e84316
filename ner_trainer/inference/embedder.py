"""A model of sentence pairs on one device: one that was trained here, or one from sentence-transformers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel

from ner_trainer.engine.batching import MicroBatch, Sizes
from ner_trainer.engine.budget import TokenBudget
from ner_trainer.engine.forecast import MOST_TOKENS
from ner_trainer.engine.precision import autocast, choose_precision, native_precision
from ner_trainer.engine.predicting import choose_device, predict_examples
from ner_trainer.engine.pretrained import load_config
from ner_trainer.engine.task import Inputs, Scores
from ner_trainer.tasks.ner.head import labels_of
from ner_trainer.tasks.pairs.examples import PairExamples
from ner_trainer.tasks.pairs.model import Embeddings, build_encoder, collate_texts, embed_pairs, embed_texts
from ner_trainer.tasks.pairs.pipeline import has_pipeline
from ner_trainer.tasks.pairs.texts import TextEncoder
from ner_trainer.tasks.settings import saved_settings


def is_pairs_model(name: str) -> bool:
    config = load_config(name)
    return saved_settings(config).get("task") == "pairs" or (not labels_of(config) and has_pipeline(name))


class Embedder:
    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        config = load_config(name)
        self.encoder, self.device = TextEncoder(name, config, max_length), choose_device(device)
        on_gpu = self.device.type == "cuda"
        self.precision = choose_precision(mixed_precision, native_precision(self.device), on_gpu=on_gpu)
        self.budget = TokenBudget(MOST_TOKENS["cuda" if on_gpu else "cpu"])
        self.model = build_encoder(name, config).eval()
        torch.nn.Module.to(self.model, self.device)
        self.texts_cut = 0

    def embed(self, texts: Sequence[str]) -> Embeddings:
        ids, cut = self.encoder(texts)
        self.texts_cut += sum(cut)

        def collate(micro_batch: MicroBatch) -> Inputs:
            chosen = [ids[index] for index in micro_batch.examples]
            return collate_texts(chosen, micro_batch.layout, self.encoder.pipeline.pooling, self.encoder.pad_id)

        found = np.stack(self._run(embed_texts, collate, np.array(list(map(len, ids)))))
        return _of_length_one(found) if self.encoder.pipeline.normalize else found

    def cosines(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        embeddings = _of_length_one(self.embed([text for pair in pairs for text in pair]))
        cosines: list[float] = (embeddings[::2] * embeddings[1::2]).sum(-1).tolist()
        return cosines

    def evaluate(self, corpus: Dataset) -> Scores:
        examples = PairExamples("evaluation", corpus, self.encoder)
        examples.warn_of_cut_texts()
        return examples.score(self._run(embed_pairs, examples.collate, examples.sizes))

    def _run(
        self,
        embed: Callable[[PreTrainedModel, Inputs], torch.Tensor],
        collate: Callable[[MicroBatch], Inputs],
        sizes: Sizes,
    ) -> list[Embeddings]:
        def predict(micro_batch: MicroBatch) -> list[Embeddings]:
            inputs = {name: tensor.to(self.device) for name, tensor in collate(micro_batch).items()}
            with autocast(self.device, self.precision):
                return list(embed(self.model, inputs).cpu().numpy())

        found = predict_examples(predict, range(len(sizes)), sizes, self.budget, self.device)
        return [found[index] for index in range(len(sizes))]


def _of_length_one(embeddings: Embeddings) -> Embeddings:
    return torch.nn.functional.normalize(torch.from_numpy(embeddings), dim=-1).numpy()
