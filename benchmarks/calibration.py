"""How far a model's confidences can be trusted on labelled data that neither trained nor calibrated it."""

import argparse

from ner_trainer import InputError, read_corpus
from ner_trainer.data.corpus import count_entities, entities_in
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.tagger import Predictor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("test_file")
    parser.add_argument("--min_precision", type=float, nargs="+", default=[0.9])
    options = parser.parse_args()
    corpus, predictor = read_corpus(options.test_file, on_overlap="keep"), Predictor(options.model)
    examples, predictions = predictor.predict(corpus)
    sentences = list(zip(examples.readings(predictions), map(set, entities_in(corpus)), strict=True))

    confidences = {
        "`score`": lambda reading: reading.entities,
        "Raw probability": lambda reading: {span: reading.probability(span) for span in reading.entities},
        "`probability`": predictor.probabilities,
    }
    print("| Confidence | Calibration error |\n|---|---|")
    for name, confidence in confidences.items():
        reliability = Reliability()
        for reading, gold in sentences:
            for span, value in confidence(reading).items():
                reliability.add(value, span in gold)
        print(f"| {name} | {'no entities' if reliability.error is None else format(reliability.error, '.3f')} |")

    print("\n| `--min_precision` | Entities kept | Precision | Recall |\n|---|---|---|---|")
    for wanted in [None, *options.min_precision]:
        try:
            choose = predictor.chooser(min_precision=wanted)
        except InputError as error:
            print(f"| {wanted} | Refused: {error} | | |")
            continue
        right = [span in gold for reading, gold in sentences for span in choose(reading)]
        precision, recall = sum(right) / max(len(right), 1), sum(right) / count_entities(corpus).total()
        print(f"| {wanted or 'Unset'} | {len(right):,} | {precision:.3f} | {recall:.3f} |")


if __name__ == "__main__":
    main()
