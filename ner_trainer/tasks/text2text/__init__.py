"""Text to text: an encoder-decoder model, such as T5, learns to write each source's target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from datasets import Dataset
from transformers import PreTrainedConfig

from ner_trainer.config import DEFAULT_TARGET_LENGTH, TrainConfig, inference_options
from ner_trainer.console import log
from ner_trainer.data.columns import key
from ner_trainer.data.corpus import content_hash
from ner_trainer.data.fingerprints import Fingerprints
from ner_trainer.data.pairs import SOURCE_NAMES
from ner_trainer.data.records import Example
from ner_trainer.data.unlabelled import TextColumn
from ner_trainer.runtime.batching import MAX_TOKEN_BUDGET, MicroBatch, ModelConfig, Sizes, TokenBudget
from ner_trainer.runtime.packing import Inputs, TorchRuntime, predict_examples
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks import (
    AnsweringModel,
    Identities,
    Output,
    Partners,
    Request,
    SavedModel,
    answer_texts,
    mark_cut_texts,
    normalize_text,
    saved_column_options,
)
from ner_trainer.tasks.text2text.task import (
    Generation,
    TextCodec,
    TextExamples,
    TextToTextTask,
    build_seq2seq,
    generation_sizes,
    is_seq2seq,
    lay_out_texts,
    loss_and_generation,
)


class TextPredictor(AnsweringModel, SavedModel):
    """A text-to-text model on one device: one that was trained here, or any encoder-decoder."""

    def __init__(self, name: str, options: TrainConfig) -> None:
        model_config = load_config(name)
        self.codec = TextCodec(name, model_config, options)
        load = partial(build_seq2seq, name, model_config, self.codec)
        device = inference_options(options)["device"]
        self.runtime = TorchRuntime(load, loss_and_generation, device, options.mixed_precision)
        self.budget = TokenBudget(MAX_TOKEN_BUDGET[self.runtime.device.type])  # decoding wants wide batches on CPUs too
        self.sources_cut = self.outputs_cut = 0

    def predict(self, corpus: Dataset) -> tuple[TextExamples, list[Generation]]:
        """Encode a corpus. Return its examples, and what the model generates for each."""
        examples = TextExamples("evaluation", corpus, self.codec)
        examples.warn_of_lost_text()
        return examples, self._generate_in_batches(examples.collate, examples.sizes)

    def answer(self, texts: Sequence[str], partners: Partners = None) -> list[Output]:
        """Return each text with the one that is generated from it, or with a blank if it is blank."""
        non_blank = [normalize_text(text).strip() for text in texts if text.strip()]
        generated = iter(self._generate(non_blank) if non_blank else ())
        return [{"source": text} | (next(generated) if text.strip() else {"prediction": ""}) for text in texts]

    def warn_of_cut_texts(self) -> None:
        for what, option, count in (
            ("Sources cut", "max_source_length", self.sources_cut),
            ("Predictions cut", "max_target_length", self.outputs_cut),
        ):
            if count:
                log.warning(f"{what} at {self.codec.settings[option]} subwords (see --{option}): {count:,}")
        self.sources_cut = self.outputs_cut = 0

    def _generate(self, texts: Sequence[str]) -> list[Output]:
        """Generate a prediction from each text. Mark and count the sources and the predictions that are truncated."""
        codec = self.codec
        sources, cut = codec.encode_sources(texts)

        def collate(micro_batch: MicroBatch) -> Inputs:
            """Lay out a micro-batch's sources, each with an empty target."""
            rows = [[sources[index]] for index in micro_batch.examples]
            return lay_out_texts(rows, [[[codec.markers.end]]] * len(rows), codec.markers)

        sizes = generation_sizes(codec, np.array(list(map(len, sources))))
        outputs = [generation.subwords for generation in self._generate_in_batches(collate, sizes)]
        # An end token in the last place does not count, since some models are forced to end at the limit.
        unfinished = [codec.markers.end not in ids[: codec.max_target_length - 1] for ids in outputs]
        self.sources_cut += sum(cut)
        self.outputs_cut += sum(unfinished)
        return [
            mark_cut_texts({"prediction": text}, source=source_is_cut, prediction=is_unfinished)
            for text, source_is_cut, is_unfinished in zip(codec.decode(outputs), cut, unfinished, strict=True)
        ]

    def _generate_in_batches(self, collate: Callable[[MicroBatch], Inputs], sizes: Sizes) -> list[Generation]:
        """Return each example's loss and generated subwords, from micro-batches that fit in memory."""
        indices, device = range(len(sizes)), self.runtime.device
        return predict_examples(lambda batch: self.runtime(collate(batch)), indices, sizes, self.budget, device)


load = load_answering_model = TextPredictor


def build(
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    earlier: Identities = (),
    split_from: Sequence[Fingerprints] = (),
) -> TextToTextTask:
    """Build the task. Add no token for line breaks if one of the `earlier` identities is of this run without one."""
    hashes = {split: content_hash(corpus) for split, corpus in corpora.items()} if earlier else {}
    return TextToTextTask(config, corpora, line_breaks=all(run.get("data") != hashes for run in earlier))


def dummy_records(config: TrainConfig, words: list[str]) -> list[Example]:
    """Make one example with a source and a target of the greatest lengths, for `plan` without data."""
    lengths = config.max_source_length or len(words), config.max_target_length or DEFAULT_TARGET_LENGTH
    source, target = (" ".join(words[:1] * length) for length in lengths)
    return [Example(source, target, "", 0)]


def recognises(model: str, config: ModelConfig) -> bool:
    """Tell whether a model is an encoder-decoder that generates text."""
    return isinstance(config, PreTrainedConfig) and is_seq2seq(config)


def predict(request: Request) -> Iterator[list[Output]]:
    """Yield the request's sources with the texts generated from them, a batch at a time."""
    request.refuse_entity_options("writes texts")
    if asked := request.config.text_column_name:  # it may name the target too, as in training
        request = request._replace(config=replace(request.config, text_column_name=asked.partition(",")[0]))
    with request.open_texts(_choose_source_column(saved_column_options(request.model))) as texts:
        yield from answer_texts(texts, TextPredictor(str(request.model), request.config))


def _choose_source_column(stated: dict[str, str]) -> TextColumn:
    """Choose the names that the column of sources may have, given the columns that were `stated` in training.

    The name of training's target is never among them, even if it is a usual name for a source.
    """
    source, _, target = stated.get("text_column_name", "").partition(",")
    target = target or stated.get("label_column_name", "")
    if source.strip().isdigit() or (not source and target.strip().isdigit()):  # numbers suit only that file
        return TextColumn(())
    names = dict.fromkeys((source, "source") if source else SOURCE_NAMES)
    return TextColumn(tuple(name for name in names if key(name) != key(target)), ranked=bool(source))
