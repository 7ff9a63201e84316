from argparse import Namespace

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_json, print_scores
from ner_trainer.data.records import READ_OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_argument("gold", help="The right tags.")
    parser.add_argument("predicted", help="The same sentences, with the tags to score.")
    for side in ("gold", "predicted"):
        parser.add_argument(
            f"--{side}_column", metavar="TEXT", help=f"As --label_column_name, for the {side} file alone."
        )
    parser.add_flag("json", "Print the scores as JSON.")
    parser.add_options([name for name in READ_OPTIONS if name != "task"])


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    from ner_trainer.data.records import ReadOptions
    from ner_trainer.evaluation import score_files

    scores = score_files(
        arguments.gold, arguments.predicted, ReadOptions.of(config), arguments.gold_column, arguments.predicted_column
    )
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type")
