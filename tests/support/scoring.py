from datasets import Dataset

from ner_trainer.data.corpus import LabelledText
from ner_trainer.tasks.ner.metrics import score_texts


def score_spans(gold, predicted, documents=None):
    """Score predicted entities against gold ones. Both have a list of spans for each sentence."""
    texts = [LabelledText("", list(entities), row, [0]) for row, entities in enumerate(gold)]
    corpus = Dataset.from_dict({"document": documents or [0] * len(texts)})
    return score_texts(corpus, zip(texts, predicted, strict=True))
