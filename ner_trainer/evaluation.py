"""`evaluate`: a saved model on a labelled file. The file is read first, so its faults come before the model loads."""

from dataclasses import replace

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.data.corpus import load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.engine.task import Scores
from ner_trainer.report import analyse_examples
from ner_trainer.report.analysis import Analysis
from ner_trainer.report.training_data import training_data
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.pairs.predictor import Embedder


def evaluate_entities(model: str, file: str, config: TrainConfig, *, analysed: bool) -> tuple[Scores, Analysis | None]:
    corpus = load_corpus(file, ReadOptions.of(config))
    training = training_data(model, config) if analysed else None
    predictor = Predictor(model, **inference_options(config))
    if not analysed:
        return predictor.evaluate(corpus), None
    examples, predictions = predictor.predict(corpus)
    return examples.score(predictions), analyse_examples(examples, predictions, training)


def evaluate_pairs(model: str, file: str, config: TrainConfig) -> Scores:
    corpus = load_corpus(file, ReadOptions.of(replace(config, task="pairs")))
    return Embedder(model, **inference_options(config)).evaluate(corpus)
