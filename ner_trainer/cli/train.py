from argparse import Namespace
from pathlib import Path

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_distillation, print_json, print_scores, stdout_to_stderr
from ner_trainer.console import log


def add_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print metrics.json in place of the table.")
    parser.add_argument("--mlflow_dir", type=Path, metavar="DIR", help="Also write the model here, as MLflow's.")
    parser.add_train_options()


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.serving.mlflow_model import check_is_free, write_mlflow_model
        from ner_trainer.training import train

        if arguments.mlflow_dir:
            check_is_free(arguments.mlflow_dir, overwrite=True)
        result = train(config)
        if arguments.mlflow_dir and result.is_main_process:
            write_mlflow_model(result.model_dir, arguments.mlflow_dir, overwrite=True)  # a job may be restarted
    if not result.is_main_process:
        return
    if arguments.json:
        print_json(result.metrics)
    else:
        for split in ("validation", "test"):
            if split in result.metrics:
                print_scores(result.metrics[split], split)
        if "distillation" in result.metrics:
            print_distillation(result.metrics["distillation"])
    log.info(f"The model is in {result.model_dir}")
