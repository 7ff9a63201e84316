from argparse import Namespace
from pathlib import Path

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_distillation, print_json, print_scores, stdout_to_stderr
from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.errors import InputError


def add_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print metrics.json in place of the table.")
    parser.add_argument("--model_output", type=Path, metavar="DIR", help="Also copy the model alone to DIR/model.")
    parser.add_argument("--mlflow_dir", type=Path, metavar="DIR", help="Also write the model here, as MLflow's.")
    parser.add_train_options()


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.engine.distributed.launch import current_launch
        from ner_trainer.serving import mlflow_model, model_output
        from ner_trainer.training import train

        for option in ("model_output", "mlflow_dir"):
            _refuse_replacing_a_model(config, option, getattr(arguments, option))
        if current_launch().rank == 0:  # another node may see only half of an earlier attempt's files
            if arguments.model_output:
                model_output.check_is_free(config, arguments.model_output)
            if arguments.mlflow_dir:
                mlflow_model.check_is_free(arguments.mlflow_dir, overwrite=True)  # a job may be restarted
        result = train(config)
        if arguments.model_output and result.is_main_process:
            model_output.write_model_output(Path(config.output_dir), arguments.model_output)
        if arguments.mlflow_dir and result.is_main_process:
            mlflow_model.write_mlflow_model(result.model_dir, arguments.mlflow_dir, overwrite=True)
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


def _refuse_replacing_a_model(config: TrainConfig, option: str, folder: Path | None) -> None:
    for name in ("model_name_or_path", "teacher"):
        if (
            folder
            and (model := getattr(config, name))
            and Path(model).resolve().is_relative_to(folder.resolve() / "model")
        ):
            raise InputError(f"--{option} would replace --{name} {model}. Pass another --{option}.")
