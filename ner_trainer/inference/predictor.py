"""A trained model on one device: sentences of words in, a score for each word and label out."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForTokenClassification

from ner_trainer.engine.batching import MicroBatch
from ner_trainer.engine.budget import TokenBudget
from ner_trainer.engine.forecast import MOST_TOKENS
from ner_trainer.engine.precision import autocast, choose_precision, native_precision
from ner_trainer.engine.predicting import predict_examples
from ner_trainer.engine.pretrained import choose_max_length, load_tokenizer, load_weights
from ner_trainer.engine.task import Inputs, Scores
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.decoding import Decoder
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.model import SETTINGS_KEY, WordScores, load_ner_config, word_scores
from ner_trainer.tasks.ner.windows import Windower, collate_windows


class Predictor:
    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        config = load_ner_config(name)
        if not any(kind.endswith("ForTokenClassification") for kind in config.architectures or ()):
            raise InputError(f"{name} has not been trained to tag words. Train it first, or name a model that has.")
        names = {int(number): label for number, label in (config.id2label or {}).items()}
        try:
            self.decoder = Decoder([names[number] for number in sorted(names)])
        except ValueError as error:
            raise InputError(
                f"The labels of {name} cannot be read: {error}. Fix id2label in its config.json."
            ) from None
        tokenizer = load_tokenizer(name)
        trained_length = getattr(config, SETTINGS_KEY, {}).get("max_length")
        self.windower = Windower(tokenizer, choose_max_length(max_length or trained_length, config, tokenizer))
        self.device = _choose_device(device)
        on_gpu = self.device.type == "cuda"
        self.precision = choose_precision(mixed_precision, native_precision(self.device), on_gpu=on_gpu)
        self.budget = TokenBudget(MOST_TOKENS["cuda" if on_gpu else "cpu"])
        self.model = load_weights(AutoModelForTokenClassification, name, config).eval()
        torch.nn.Module.to(self.model, self.device)

    def score_words(self, sentences: Sequence[Sequence[str]]) -> list[WordScores]:
        """No sentence may be empty."""
        by_sentence = list(self.windower(sentences)) if sentences else []
        windows = [window for sentence in by_sentence for window in sentence]

        def predict(micro_batch: MicroBatch) -> list[WordScores]:
            input_ids, _, word_starts = zip(*(windows[index] for index in micro_batch.examples), strict=True)
            return self._run(collate_windows(input_ids, word_starts, micro_batch, self.windower.pad_id))

        sizes = np.array([len(window.input_ids) for window in windows], dtype=np.int64)
        found = predict_examples(predict, range(len(windows)), sizes, self.budget, self.device)
        in_order = (found[index] for index in range(len(windows)))
        return [np.concatenate(list(islice(in_order, len(sentence)))) for sentence in by_sentence]

    def predict(self, corpus: Dataset) -> tuple[NerExamples, list[WordScores]]:
        """The corpus as windows, and one prediction for each."""
        examples = NerExamples("evaluation", corpus, self.windower, self.decoder.labels)
        examples.warn_of_unknown_types()
        indices = range(len(examples.sizes))
        found = predict_examples(
            lambda micro_batch: self._run(examples.collate(micro_batch)),
            indices,
            examples.sizes,
            self.budget,
            self.device,
        )
        return examples, [found[index] for index in indices]

    def evaluate(self, corpus: Dataset) -> Scores:
        examples, predictions = self.predict(corpus)
        return examples.score(predictions)

    def _run(self, inputs: Inputs) -> list[WordScores]:
        with autocast(self.device, self.precision):
            return word_scores(self.model, {name: tensor.to(self.device) for name, tensor in inputs.items()})


def _choose_device(asked: str | None) -> torch.device:
    try:
        return torch.empty(0, device=asked or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError):  # torch asserts when it was built without CUDA
        raise InputError(f"There is no device {asked} here. Use cpu, or cuda where there is a GPU.") from None
