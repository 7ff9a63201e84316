"""A trained model on one device: sentences of words in, a score for each word and label out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from datasets import Dataset
from transformers import AutoModelForTokenClassification, PreTrainedConfig

from ner_trainer.config import TASKS
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.data.text.tags import parse_tag
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch, Sizes, TokenBudget, batches_of
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.predicting import TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import choose_max_length, load_tokenizer, load_weights
from ner_trainer.tasks import SavedModel, task_of
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.onnx_runtime import EXPORTED_AS, OnnxRuntime
from ner_trainer.tasks.ner.tagging.head import WordScores, load_ner_config, word_scores
from ner_trainer.tasks.ner.tagging.labels import labels_of
from ner_trainer.tasks.ner.tagging.scheme import PROBES, SCHEMES, TAG_SCHEME, is_iob2
from ner_trainer.tasks.ner.tagging.viterbi import Decoder
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows
from ner_trainer.tasks.settings import saved_settings

# The more are sorted by length together, the less is padding; fewer would keep less in memory.
SUBWORDS_AT_ONCE = 2**16
# Some models have labels for padding and special tokens, or write a zero for O.
_NO_TAG = re.compile(r"\[\w+\]|</?\w+>|PAD|0")


class Predictor(SavedModel):
    def __init__(
        self, name: str, device: str | None = None, max_length: int | None = None, mixed_precision: str = "auto"
    ) -> None:
        self.config = config = load_ner_config(name)
        self.settings = saved_settings(config)
        if "task" in self.settings:  # NER, the first there was, is the one that a model does not name
            raise InputError(
                f"{name} {TASKS[task_of(name)].purpose}, and tags no words. Name a model that was trained with "
                "--task ner. This one's README.md says how to load it."
            )
        labels = _labels(name, config)
        self.splitting = SplittingRule(**self.settings.get("splitting", {}))
        tokenizer = load_tokenizer(name)
        max_length = choose_max_length(max_length or self.settings.get("max_length"), config, tokenizer)
        self.windower = Windower(tokenizer, max_length, self.settings.get("context", 0))
        load = partial(load_weights, AutoModelForTokenClassification, name, config)
        self.runtime = (
            OnnxRuntime(name, self.settings[EXPORTED_AS], device, mixed_precision)
            if EXPORTED_AS in self.settings
            else TorchRuntime(load, word_scores, device, mixed_precision)
        )
        self.budget = TokenBudget(self.runtime.max_tokens)
        self.decoder = Decoder(labels, maybe_iob1=not self._is_iob2(name, labels))

    def score_words(
        self, sentences: Iterable[Sequence[str]], follows: Iterable[bool] | None = None
    ) -> Iterator[WordScores]:
        """No sentence may be empty. `follows` says of each whether it goes on from the one before it."""
        by_sentence = self.windower(sentences, follows)
        for batch in batches_of(by_sentence, lambda windows: sum(len(w.input_ids) for w in windows), SUBWORDS_AT_ONCE):
            found = iter(self._predict_windows([window for windows in batch for window in windows]))
            yield from (np.concatenate(list(islice(found, len(windows)))) for windows in batch)

    def predict(self, corpus: Dataset) -> tuple[NerExamples, list[WordScores]]:
        """The corpus as windows, and one prediction for each."""
        examples = NerExamples("evaluation", corpus, self.windower, self.decoder.labels, maybe_iob1=self.decoder.iob1)
        examples.warn_of_unknown_types()
        return examples, self._run(examples.collate, examples.sizes)

    def _is_iob2(self, name: str, labels: list[str]) -> bool:
        if (stated := self.settings.get(TAG_SCHEME)) is None:  # our own models have a splitting rule
            return "splitting" in self.settings or is_iob2(labels, self.score_words(map(str.split, PROBES)))
        if str(stated).lower() not in SCHEMES:
            raise InputError(f"The {TAG_SCHEME} of {name} cannot be {stated!r}. Write iob1 or iob2 in its config.json.")
        return str(stated).lower() == "iob2"

    def _predict_windows(self, windows: list[Window]) -> list[WordScores]:
        def collate(micro_batch: MicroBatch) -> Inputs:
            input_ids, _, word_starts = zip(*(windows[index] for index in micro_batch.examples), strict=True)
            return collate_windows(input_ids, word_starts, micro_batch, self.windower.pad_id)

        return self._run(collate, np.array([len(window.input_ids) for window in windows], dtype=np.int64))

    def _run(self, collate: Callable[[MicroBatch], Inputs], sizes: Sizes) -> list[WordScores]:
        return predict_examples(
            lambda batch: self.runtime(collate(batch)), range(len(sizes)), sizes, self.budget, self.runtime.device
        )


def _labels(name: str, config: PreTrainedConfig) -> list[str]:
    if not (labels := labels_of(config)):
        raise InputError(f"{name} has not been trained to tag words. Train it first, or name a model that has.")
    try:
        return ["O" if _NO_TAG.fullmatch(label) or parse_tag(label)[0] == "O" else label for label in labels]
    except ValueError as error:
        raise InputError(f"The labels of {name} cannot be read: {error}. Fix id2label in its config.json.") from None
