from argparse import Namespace

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_json, print_scores, stdout_to_stderr
from ner_trainer.console import log


def add_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print metrics.json in place of the table.")
    parser.add_train_options()


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.training import train

        result = train(config)
    if not result.is_main_process:
        return
    if arguments.json:
        print_json(result.metrics)
    else:
        for split in ("validation", "test"):
            if split in result.metrics:
                print_scores(result.metrics[split], split)
    log.info(f"The model is in {result.model_dir}")
