from datasets import Dataset

from ner_trainer.data.corpus import LabelledText
from ner_trainer.tasks.ner.metrics import score_texts
from ner_trainer.tasks.ner.windows import Window


def score_spans(gold, predicted, documents=None):
    """Score predicted entities against gold ones. Both have a list of spans for each sentence."""
    gold, predicted = list(map(list, gold)), list(map(list, predicted))
    letters = "x" * max((span[1] for spans in gold + predicted for span in spans), default=0)
    texts = [LabelledText(letters, entities, row, [0]) for row, entities in enumerate(gold)]
    corpus = Dataset.from_dict({"document": documents or [0] * len(texts)})
    return score_texts(corpus, zip(texts, predicted, strict=True))


def whole_window(text):
    """Make one window that owns every word and every span of a `LabelledText` of words."""
    places = list(range(len(text.words)))
    return Window([0] * len(places), 0, places, places, *zip(*text.word_offsets, strict=True))


def scores_of(model, corpus):
    """Score a loaded model of any task on a labelled corpus."""
    examples, predictions = model.predict(corpus)
    return examples.score(predictions)
