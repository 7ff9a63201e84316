import re
from xml.etree import ElementTree

import numpy as np
import pytest
from datasets import Dataset

from ner_trainer.data.corpus import texts_in
from ner_trainer.data.spans import labels_for, to_spans
from ner_trainer.report.errors import analyse
from ner_trainer.tasks.ner.examples import ProbabilityScorer
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from tests.support.scoring import score_spans, whole_window


def corpus_of(words, tags):
    lines = range(1, len(words) + 1)
    return Dataset.from_dict(
        {
            "tokens": words,
            "ner_tags": tags,
            "file": ["data/gold.csv" for _ in lines],
            "line": lines,
            "document": [0] * len(lines),
        }
    )


@pytest.fixture(scope="session")
def analysis_of():
    """A function from gold and predicted tags to their analysis. `sure` has the model's probability by sentence."""

    def analysis(gold, predicted, *, words=None, sure=None, training=None, labels=None, threshold=0):
        labels = labels or labels_for({tag[2:] for tags in gold + predicted for tag in tags if tag != "O"})
        words = words or [[f"w{number}" for number in range(len(tags))] for tags in gold]
        scores = [
            np.log(np.where(np.array(tags)[:, None] == labels, probability, 1e-3), dtype=np.float32)
            for tags, probability in zip(predicted, sure or [0.9] * len(gold), strict=True)
        ]
        codec = TagCodec(labels)
        corpus, training = corpus_of(words, gold), training and corpus_of(*training)
        readings = (
            (text, TextPrediction([([whole_window(text)], *codec.read([([], [sentence])]))]))
            for text, sentence in zip(texts_in(corpus), scores, strict=True)
        )

        def choose(reading):
            return {span: score for span, score in reading.entities.items() if score >= threshold}

        return analyse(corpus, readings, codec.types, training, choose, ProbabilityScorer(corpus))

    return analysis


@pytest.fixture(scope="session")
def score_tags():
    return lambda gold, predicted: score_spans(map(to_spans, gold), map(to_spans, predicted))


@pytest.fixture(scope="session")
def rows_of():
    """A function from a page, and the id of a table or of its section, to the text of the table's cells."""

    def rows(page, name):
        table = re.search(rf'<table id="{name}".*?</table>|(?<=id="{name}">).*?</table>', page, re.DOTALL)[0]
        tree = ElementTree.fromstring(table[table.index("<table") :].replace("<br>", " "))
        return [[" ".join("".join(cell.itertext()).split()) for cell in row] for row in tree.iter("tr")][1:]

    return rows
