"""Scoring a saved model on a labelled corpus, as a stream: nothing of a text is kept once it is counted."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice, tee

from datasets import Dataset

from ner_trainer.data.corpus import LabelledText
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.data.spans import Span
from ner_trainer.engine.task import Scores
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.examples import encode_texts, warn_of_ceiling
from ner_trainer.tasks.ner.metrics import TextScorer
from ner_trainer.tasks.ner.predictions import BEST_READING, OutOfReach, TextPrediction
from ner_trainer.tasks.ner.predictor import Predictor


class ProbabilityScorer(TextScorer):
    """A scorer that also measures the calibration of the entities' probabilities, and scores the `unseen` rows."""

    def __init__(self, corpus: Dataset, unseen: RowMask | None = None) -> None:
        super().__init__(corpus)
        self.reliability = Reliability()
        self.unseen = TextScorer(corpus, unseen) if unseen is not None and unseen.any() else None

    def add_entities(self, text: LabelledText, predicted: Mapping[Span, float]) -> dict[Span, float]:
        """Count the next text, whose predicted entities come with their probabilities. Return the scored ones."""
        scored, right = {span: predicted[span] for span in self.add_text(text, predicted)}, set(text.entities)
        if self.unseen:
            self.unseen.add_text(text, predicted)
        for span, probability in scored.items():
            self.reliability.add(probability, span in right)
        return scored

    def scores(self) -> Scores:
        """Return the entity scores, with the calibration error."""
        return {**super().scores(), "calibration_error": self.reliability.error}


def predict_texts(predictor: Predictor, corpus: Dataset) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text of a corpus with the model's prediction, which is the one that `Tagger` makes of that text."""
    texts, ahead = tee(encode_texts(corpus, predictor.splitting, predictor.windower))
    decoded = predictor.decode(windows for _, passages in ahead for windows in passages)
    return ((text, TextPrediction(list(islice(decoded, len(passages))))) for text, passages in texts)


def predict_corpus(
    predictor: Predictor, corpus: Dataset, cutoff: float = BEST_READING, types: Collection[str] | None = None
) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text with the prediction to score, and then warn of the gold entities that were out of reach.

    The predictions are widened to `cutoff`. With `types`, both they and the texts have no other entities.
    """
    lost = OutOfReach()
    for text, prediction in predict_texts(predictor, corpus):
        lost.add(text, prediction.index, predictor.codec)
        if types is not None:
            text = text._replace(entities=[span for span in text.entities if span.type in types])
        yield text, prediction.widened(cutoff, types).for_scoring(text)
    warn_of_ceiling("evaluation", corpus, predictor.codec, lost)
