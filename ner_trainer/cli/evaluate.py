from argparse import Namespace

from ner_trainer.cli.parsing import READ_OPTIONS, Parser, config_from
from ner_trainer.cli.printing import print_json, print_scores


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("file", help="The labelled sentences.")
    parser.add_flag("json", "Print the scores as JSON.")
    parser.add_options([*READ_OPTIONS, "max_length", "mixed_precision", "use_cpu"])


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    from ner_trainer.data.corpus import load_corpus
    from ner_trainer.data.sentence import ReadOptions

    corpus = load_corpus(arguments.file, ReadOptions.of(config))
    from ner_trainer.inference.predictor import Predictor

    predictor = Predictor(arguments.model, "cpu" if config.use_cpu else None, config.max_length, config.mixed_precision)
    scores = predictor.evaluate(corpus)
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type")
