"""Scoring a saved model on a labelled corpus, as a stream: nothing of a sentence is kept once it is counted."""

from collections.abc import Collection, Iterator, Mapping

from datasets import Dataset

from ner_trainer.data.corpus import column, entities_in
from ner_trainer.data.spans import Span
from ner_trainer.engine.task import Scores
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.examples import find_neighbours, warn_of_unreachable_entities
from ner_trainer.tasks.ner.head import Prediction
from ner_trainer.tasks.ner.metrics import Bootstrap, Scorer
from ner_trainer.tasks.ner.tagger import Predictor


class ProbabilityScorer(Scorer):
    """A `Scorer` that also measures the calibration of the entities' probabilities."""

    def __init__(self, corpus: Dataset) -> None:
        super().__init__(Bootstrap.of(corpus))
        self.reliability = Reliability()

    def add_with_probabilities(self, gold: Collection[Span], predicted: Mapping[Span, float]) -> None:
        """Count the next sentence, whose predicted entities come with their probabilities."""
        self.add(gold, predicted)
        right = set(gold)
        for span, probability in predicted.items():
            self.reliability.add(probability, span in right)

    def scores(self) -> Scores:
        """Return the entity scores, with the calibration error."""
        return {**super().scores(), "calibration_error": self.reliability.error}


def predict_corpus(predictor: Predictor, corpus: Dataset) -> Iterator[Prediction]:
    """Warn of the gold entities that the model cannot find, and return a stream of its predictions by sentence."""
    warn_of_unreachable_entities("evaluation", corpus, predictor.codec, _count_out_of_reach(predictor, corpus))
    return predictor.read(column(corpus, "tokens"), find_neighbours(corpus))


def _count_out_of_reach(predictor: Predictor, corpus: Dataset) -> int:
    """Count the gold entities that the model's head cannot predict."""
    if not (predictor.windower.for_spans or "spans" in corpus.column_names):  # tags can hold all that tags gave
        return 0
    sentences = zip(predictor.windower(column(corpus, "tokens")), entities_in(corpus), strict=True)
    return sum(predictor.codec.targets(windows, spans)[1] for windows, spans in sentences)
