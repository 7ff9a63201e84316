"""A teacher and its student on the same sentences and the same device: their size, speed and agreement."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ner_trainer.data.text.tags import Span
from ner_trainer.runtime.memory import release_memory
from ner_trainer.tasks.cache import lengths_of
from ner_trainer.tasks.ner.metric import rates
from ner_trainer.tasks.ner.neighbours import find_neighbours
from ner_trainer.tasks.ner.predictor import Predictor

WORDS_TIMED = 2**13  # the other ranks wait meanwhile
WARM_UP_SENTENCES = 8


class Trial(NamedTuple):
    figures: dict[str, Any]
    entities: set[tuple[int, Span]]  # with the numbers of their sentences


def try_model(load: Callable[[], Predictor], corpus: Dataset, device: torch.device) -> Trial:
    """On the start of the corpus. The model is out of memory again afterwards."""
    count = int(np.searchsorted(lengths_of(corpus, "tokens").cumsum(), WORDS_TIMED)) + 1
    sentences, follows, predictor = corpus[:count]["tokens"], find_neighbours(corpus), load()
    list(predictor.read(sentences[:WARM_UP_SENTENCES]))
    started = time.perf_counter()
    readings = enumerate(predictor.read(sentences, follows))
    entities = {(number, span) for number, reading in readings for span in reading.entities}
    speed = len(sentences) / (time.perf_counter() - started)
    figures = {**predictor.runtime.size()._asdict(), "sentences_per_second": speed}
    del predictor, readings
    release_memory(device)
    return Trial(figures, entities)


def agreement(teacher: Trial, student: Trial, new_types: dict[str, str]) -> float:
    """The student's F1 if the teacher were always right."""
    renamed = ((number, span._replace(type=new_types[span.type])) for number, span in teacher.entities)
    taught = {(number, span) for number, span in renamed if span.type != "O"}
    return rates(len(taught & student.entities), len(taught), len(student.entities))["f1"]
