from datasets import Dataset

from ner_trainer.tasks.ner.metrics import score_corpus


def score_spans(gold, predicted, documents=None):
    """Score predicted entities against gold ones. Both have a list of spans for each sentence."""
    spans = [[span._asdict() for span in entities] for entities in gold]
    return score_corpus(Dataset.from_dict({"spans": spans, "document": documents or [0] * len(spans)}), predicted)
