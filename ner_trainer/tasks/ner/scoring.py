"""Scoring a saved model on a labelled corpus, as a stream: nothing of a text is kept once it is counted."""

from collections.abc import Iterator, Mapping
from itertools import islice, tee

from datasets import Dataset

from ner_trainer.data.corpus import LabelledText
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.data.spans import Span
from ner_trainer.engine.task import Scores
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.examples import encode_texts, warn_of_ceiling
from ner_trainer.tasks.ner.metrics import Bootstrap, Scorer, by_sentence
from ner_trainer.tasks.ner.predictions import OutOfReach, TextPrediction
from ner_trainer.tasks.ner.tagger import Predictor


class ProbabilityScorer(Scorer):
    """A `Scorer` that also measures the calibration of the entities' probabilities, and scores the `unseen` rows."""

    def __init__(self, corpus: Dataset, unseen: RowMask | None = None) -> None:
        super().__init__(Bootstrap.of(corpus))
        self.reliability, self._unseen_rows = Reliability(), unseen
        self.unseen = Scorer(Bootstrap.of(corpus, unseen)) if unseen is not None and unseen.any() else None

    def add_text(self, text: LabelledText, predicted: Mapping[Span, float]) -> None:
        """Count the next text, whose predicted entities come with their probabilities."""
        for sentence in by_sentence(text, predicted):
            self.add(*sentence)
        if self.unseen:
            for sentence in by_sentence(text, predicted, self._unseen_rows):
                self.unseen.add(*sentence)
        right = set(text.entities)
        for span, probability in predicted.items():
            self.reliability.add(probability, span in right)

    def scores(self) -> Scores:
        """Return the entity scores, with the calibration error."""
        return {**super().scores(), "calibration_error": self.reliability.error}


def predict_texts(predictor: Predictor, corpus: Dataset) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text of a corpus with the model's prediction, which is the one that `Tagger` makes of that text."""
    texts, ahead = tee(encode_texts(corpus, predictor.splitting, predictor.windower))
    decoded = predictor.decode(windows for _, passages in ahead for windows in passages)
    return ((text, TextPrediction(list(islice(decoded, len(passages))))) for text, passages in texts)


def predict_corpus(predictor: Predictor, corpus: Dataset) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text with the prediction to score, and then warn of the gold entities that were out of reach."""
    lost = OutOfReach()
    for text, prediction in predict_texts(predictor, corpus):
        lost.add(text, prediction.index, predictor.codec)
        yield text, prediction.for_scoring(text)
    warn_of_ceiling("evaluation", corpus, predictor.codec, lost)
