"""Named-entity recognition: words to windows of subwords, and logits back to entities."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext

from transformers import PreTrainedConfig

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.data.records import ReadOptions, Sentence
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.tagger import Entity, Tagger
from ner_trainer.tasks.ner.tagging.labels import labels_of
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.streams import Output, Request, in_batches, showing_progress

build, load = NerTask, Predictor


def made_up(config: TrainConfig, words: list[str]) -> list[Sentence]:
    return [Sentence(words, [f"B-{name}"] * len(words), 0, "", 0) for name in ("PER", "ORG", "LOC", "MISC")]


def recognises(model: str, config: PreTrainedConfig) -> bool:
    return bool(labels_of(config))


def predict(request: Request) -> Iterator[list[Output]]:
    if request.file is None and request.text is None and sys.stdin.isatty():
        raise InputError("There is no text to tag. Pass a file or --text, or pipe text in.")
    given = None if request.text is None else nullcontext(Texts(iter([Text(request.text, {}, 1)])))
    with given or open_texts(request.file, ReadOptions.of(request.config)) as texts:
        tagger = Tagger.from_pretrained(request.model, **inference_options(request.config))
        with showing_progress(texts.lines) as advance:
            # The other fields wait in memory too, but take far less of it than a text that is being tagged.
            for batch in in_batches(texts.items, lambda item: len(item.text) + len(str(item.fields)) // 16):
                found = tagger(item.text for item in batch)
                sure = ([entity for entity in its if entity["score"] >= request.threshold] for its in found)
                yield list(map(_output, batch, sure))
                advance(len(batch), batch[-1].line)


def _output(item: Text, entities: list[Entity]) -> Output:
    """It reads back as training data."""
    output = {"text": item.text, "entities": entities}
    for name, value in item.fields.items():
        while name in output:
            name = f"input_{name}"
        output[name] = value
    return output
