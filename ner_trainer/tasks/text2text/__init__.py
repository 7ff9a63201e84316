"""MERGED."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from datasets import Dataset
from transformers import PreTrainedConfig

from ner_trainer.config import DEFAULT_TARGET_LENGTH, TrainConfig, inference_options
from ner_trainer.console import log
from ner_trainer.data.columns import key
from ner_trainer.data.pairs import SOURCE_NAMES
from ner_trainer.data.records import Example
from ner_trainer.data.unlabelled import TextColumn
from ner_trainer.runtime.batching import MAX_TOKEN_BUDGET, MicroBatch, ModelConfig, Sizes, TokenBudget
from ner_trainer.runtime.packing import Inputs, TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks import SavedModel, stated_columns
from ner_trainer.tasks.streams import Output, Request, answer_texts, as_in_training
from ner_trainer.tasks.text2text.model import Generation, TextCodec, is_seq2seq, lay_out_texts, loss_and_output
from ner_trainer.tasks.text2text.task import TextExamples, TextToTextTask, build_seq2seq, generation_sizes

# --- was tasks/text2text/predictor.py
# A text-to-text model on one device: one that was trained here, or any encoder-decoder.


class TextPredictor(SavedModel):
    def __init__(self, name: str, options: TrainConfig) -> None:
        model_config = load_config(name)
        self.codec = TextCodec(name, model_config, options)
        load = partial(build_seq2seq, name, model_config, self.codec)
        self.runtime = TorchRuntime(
            load, loss_and_output, inference_options(options)["device"], options.mixed_precision
        )
        self.budget = TokenBudget(
            MAX_TOKEN_BUDGET[self.runtime.device.type]
        )  # decoding wants wide batches on a CPU too
        self.sources_cut = self.outputs_cut = 0

    def predict(self, corpus: Dataset) -> tuple[TextExamples, list[Generation]]:
        examples = TextExamples("evaluation", corpus, self.codec)
        examples.warn_of_losses()
        return examples, self._run(examples.collate, examples.sizes)

    def generate(self, texts: Sequence[str]) -> list[str]:
        """A blank text gets a blank answer."""
        codec, filled = self.codec, [as_in_training(text).strip() for text in texts if text.strip()]
        if not filled:
            return [""] * len(texts)
        sources, cut = codec.sources(filled)

        def collate(micro_batch: MicroBatch) -> Inputs:
            rows = [[sources[index]] for index in micro_batch.examples]
            return lay_out_texts(rows, [[[codec.markers.end]]] * len(rows), codec.markers)

        found = self._run(collate, generation_sizes(codec, np.array(list(map(len, sources)))))
        self.sources_cut += sum(cut)
        # Some models are forced to end at the limit.
        self.outputs_cut += sum(codec.markers.end not in its.subwords[: codec.max_target_length - 1] for its in found)
        written = iter(codec.decode([prediction.subwords for prediction in found]))
        return [next(written) if text.strip() else "" for text in texts]

    def warn_of_cuts(self) -> None:
        for what, option, count in (
            ("Sources cut", "max_source_length", self.sources_cut),
            ("Predictions cut", "max_target_length", self.outputs_cut),
        ):
            if count:
                log.warning(f"{what} at {self.codec.settings[option]} subwords (see --{option}): {count:,}")

    def _run(self, collate: Callable[[MicroBatch], Inputs], sizes: Sizes) -> list[Generation]:
        return predict_examples(
            lambda micro_batch: self.runtime(collate(micro_batch)),
            range(len(sizes)),
            sizes,
            self.budget,
            self.runtime.device,
        )


# --- was tasks/text2text/__init__.py
# Text to text: an encoder-decoder model, such as T5, learns to write each source's target.

build, load = TextToTextTask, TextPredictor


def made_up(config: TrainConfig, words: list[str]) -> list[Example]:
    lengths = config.max_source_length or len(words), config.max_target_length or DEFAULT_TARGET_LENGTH
    source, target = (" ".join(words[:1] * length) for length in lengths)
    return [Example(source, target, "", 0)]


def recognises(model: str, config: ModelConfig) -> bool:
    return isinstance(config, PreTrainedConfig) and is_seq2seq(config)


def predict(request: Request) -> Iterator[list[Output]]:
    def write(sources: list[str]) -> Iterator[Output]:
        for source, prediction in zip(sources, predictor.generate(sources), strict=True):
            yield {"source": source, "prediction": prediction}

    request.refuse_entity_options("writes texts")
    if asked := request.config.text_column_name:  # it may name the target too, as in training
        request = request._replace(config=replace(request.config, text_column_name=asked.partition(",")[0]))
    stated = stated_columns(request.model)
    with request.open_texts(_source_column(stated)) as texts:
        predictor = TextPredictor(request.model, request.config)
        yield from answer_texts(texts, write)
    predictor.warn_of_cuts()


def _source_column(stated: dict[str, str]) -> TextColumn:
    """Where training was told its columns, a usual name of a source may be that of the target."""
    source, _, target = stated.get("text_column_name", "").partition(",")
    target = target or stated.get("label_column_name", "")
    if source.strip().isdigit() or (not source and target.strip().isdigit()):  # which says nothing of another file
        return TextColumn(())
    names = dict.fromkeys((source, "source") if source else SOURCE_NAMES)
    return TextColumn(tuple(name for name in names if key(name) != key(target)), ranked=bool(source))
