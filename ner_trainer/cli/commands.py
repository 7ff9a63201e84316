"""The arguments of each command but `azure`, and the function that runs it and prints its result.

What only some commands need is imported inside their functions, or loads on first use as `ner_trainer.NAME`. So --help
and a bad option are answered at once, `doctor` starts in a broken install, and an exported model runs without torch.
"""

import gc
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

import ner_trainer
from ner_trainer.cli.parsing import Parser, config_for_a_model, config_from, keywords_for, keywords_of
from ner_trainer.cli.printing import (
    print_check_report,
    print_comparison,
    print_distillation,
    print_folds,
    print_highlighted,
    print_json,
    print_json_lines,
    print_masked,
    print_plan,
    print_scores,
    print_terms_scores,
    stdout_to_stderr,
)
from ner_trainer.config import GENERATION_OPTIONS, RUNNING_OPTIONS, Metric, Requirement, TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, ReadOptions
from ner_trainer.errors import GateFailed, InputError, TrainingError
from ner_trainer.runtime.platform import BuildName
from ner_trainer.storage import json_line


def add_train_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print metrics.json in place of the table.")
    parser.add_argument("--model_output", type=Path, metavar="DIR", help="Also copy the model alone to DIR/model.")
    parser.add_argument("--mlflow_dir", type=Path, metavar="DIR", help="Also write the model here, as MLflow's.")
    parser.add_train_options()


def run_train(arguments: Namespace) -> None:
    """Train a model, write the copies that --model_output and --mlflow_dir ask for, and print its scores."""
    config = config_from(arguments)
    with stdout_to_stderr():
        import_for_good("ner_trainer.commands.train")
        from ner_trainer.commands import export
        from ner_trainer.launch import current_launch
        from ner_trainer.serving import model_output

        for option in ("model_output", "mlflow_dir"):
            if folder := getattr(arguments, option):
                _refuse_replacing_input_model(config, option, folder)
        if current_launch().rank == 0:  # another node may see only half of an earlier attempt's files
            if arguments.model_output:
                model_output.check_is_free(config, arguments.model_output)
            if arguments.mlflow_dir:
                export.check_is_free(arguments.mlflow_dir, overwrite=True)  # a job may be restarted
        result = ner_trainer.train(config)
        if not result.is_main_process:
            return
        if arguments.model_output:
            model_output.write_model_output(Path(config.output_dir), arguments.model_output)
        if arguments.mlflow_dir:
            export.write_mlflow_model(result.model_dir, arguments.mlflow_dir, overwrite=True)
    if arguments.json:
        print_json(result.metrics)
    else:
        for split in ("validation", "test"):
            if split in result.metrics:
                print_scores(result.metrics[split], split)
        if "terms" in result.metrics:
            print_terms_scores(result.metrics)
        if "distillation" in result.metrics:
            print_distillation(result.metrics["distillation"])
    log.info(f"The model is in {result.model_dir}")


def import_for_good(module: str) -> None:
    """Import a module, and keep the garbage collector away from all that it loads, now and until the process ends.

    The objects that torch and transformers make as they load never become garbage, so walking them is wasted time.
    """
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()


def _refuse_replacing_input_model(config: TrainConfig, option: str, folder: Path) -> None:
    """Refuse to copy the new model to `folder` if the starting model or the teacher is in its model/."""
    for name in ("model_name_or_path", "teacher"):
        if (model := getattr(config, name)) and Path(model).resolve().is_relative_to(folder.resolve() / "model"):
            raise InputError(f"--{option} would replace --{name} {model}. Pass another --{option}.")


def add_evaluate_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("file", help="The labelled data.")
    parser.add_flag("json", "Print the scores as JSON.")
    parser.add_argument("--report", type=Path, metavar="FILE", help="Also write an HTML report of the model's errors.")
    parser.add_argument(
        "--train_file",
        action="append",
        metavar="FILE",
        help="The model's training data, for the report's recall on seen and unseen names. Default: that of its run.",
    )
    _add_threshold_arguments(parser, "Leave out the entities that `predict --min_precision` does.")
    parser.add_argument("--types", metavar="A,B", help="Score only these types, as `redact --types` masks only those.")
    parser.add_options([*READ_OPTIONS, *GENERATION_OPTIONS, *RUNNING_OPTIONS])


def run_evaluate(arguments: Namespace) -> None:
    """Score a model on a labelled file, and print the scores."""
    options = keywords_of(arguments, config_for_a_model(arguments))
    limits = {name: getattr(arguments, name) for name in ("threshold", "min_precision", "min_recall", "types")}
    scores = ner_trainer.evaluate(arguments.model, arguments.file, report=arguments.report, **limits, **options)
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type" if "per_type" in scores else "score")


def _add_threshold_arguments(parser: Parser, min_precision_help: str) -> None:
    """Add --threshold and --min_precision, which leave out the least sure entities, and --min_recall."""
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="X", help="Leave out entities that score below this, 0 to 1."
    )
    parser.add_argument("--min_precision", type=float, metavar="X", help=min_precision_help)
    _add_min_recall(parser)


def _add_min_recall(parser: Parser) -> None:
    help = "Add less likely words to the entities, so that this share of mentions is covered, by the validation data."
    parser.add_argument("--min_recall", type=float, metavar="X", help=help)


def add_score_arguments(parser: Parser) -> None:
    parser.add_argument("gold", help="The right tags.")
    parser.add_argument("predicted", help="The same sentences, with the tags to score.")
    parser.add_flag("json", "Print the scores as JSON.")
    _add_label_arguments(parser)


def run_score(arguments: Namespace) -> None:
    """Score a file of predictions against a gold file, and print the scores."""
    options = keywords_of(arguments, config_from(arguments))
    columns = {"gold_column": arguments.gold_column, "predicted_column": arguments.predicted_column}
    scores = ner_trainer.score(arguments.gold, arguments.predicted, **columns, **options)
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type")


def _add_label_arguments(parser: Parser) -> None:
    """Add --gold_column, --predicted_column, and the options for reading labelled entities."""
    for side in ("gold", "predicted"):
        help = f"As --label_column_name, for the {side} labels alone."
        parser.add_argument(f"--{side}_column", metavar="TEXT", help=help)
    parser.add_options(ENTITY_READ_OPTIONS)


def add_compare_arguments(parser: Parser) -> None:
    parser.add_argument("a", help="A model's folder, a model's name on the hub, or a file of predictions.")
    parser.add_argument("b", help="Another. The difference is its score minus the first one's.")
    parser.add_argument("gold", help="Labelled data. What either model trained on is left out.")
    parser.add_argument(
        "--require",
        choices=get_args(Requirement),
        help="Exit with status 3 unless the second is really better; or no worse, overall and on each type.",
    )
    parser.add_argument("--metric", choices=get_args(Metric), default="f1", help="The score to compare. Default: f1.")
    parser.add_flag("by_sentence", "Resample sentences, even where the gold data has documents.")
    parser.add_flag("json", "Print the comparison as JSON.")
    _add_label_arguments(parser)
    parser.add_options(RUNNING_OPTIONS)


def run_compare(arguments: Namespace) -> None:
    """Compare two models or files of predictions on a gold file, and print the result."""
    options = keywords_of(arguments, config_from(arguments))
    own = ("require", "metric", "by_sentence", "gold_column", "predicted_column")
    options |= {name: getattr(arguments, name) for name in own}
    comparison = ner_trainer.compare(arguments.a, arguments.b, arguments.gold, **options)
    (print_json if arguments.json else print_comparison)(comparison)
    if comparison.get("passed") is False:
        raise GateFailed(f"{arguments.b} does not meet --require {arguments.require} against {arguments.a}.")


def add_crossval_arguments(parser: Parser) -> None:
    parser.add_argument("--folds", type=int, default=5, metavar="K", help="How many runs to train. Default: 5.")
    parser.add_flag("json", "Print metrics.json in place of the tables.")
    parser.add_train_options()


def run_crossval(arguments: Namespace) -> None:
    """Cross-validate, and on rank 0 print the scores of each fold and of all folds pooled."""
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.commands.train import AUDIT, cross_validate

        metrics, is_main_process = cross_validate(config, arguments.folds)
    if not is_main_process:
        return
    if arguments.json:
        print_json(metrics)
    else:
        print_folds(metrics)
    if "pooled" in metrics:
        if not arguments.json:
            print_scores(metrics["pooled"], "pooled")
        log.info(f"The labels are ranked by doubt in {Path(config.output_dir, AUDIT)}")


def add_audit_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument("file", help="Labelled data that the model was not trained on.")
    parser.add_options([*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS])


def run_audit(arguments: Namespace) -> None:
    """Print a labelled file's sentences as JSON Lines, those whose labels a model doubts most first."""
    config = config_from(arguments)
    from ner_trainer.commands.evaluate import stream_audit

    for finding in stream_audit(arguments.model, arguments.file, config):
        print_json_lines([finding])


def add_sample_arguments(parser: Parser) -> None:
    from ner_trainer.commands.suggest import DEFAULT_SEED

    _add_picking_arguments(parser)
    parser.add_argument("--model", help="A model whose entities are filled in, so that there is less to label.")
    parser.add_argument("--seed", type=int, default=DEFAULT_SEED, metavar="N", help=f"Default: {DEFAULT_SEED}.")


def run_sample(arguments: Namespace) -> None:
    """Print a random sample of texts to label."""
    from ner_trainer.commands.suggest import draw_sample

    _print_picks(partial(draw_sample, seed=arguments.seed), arguments)


def add_suggest_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    _add_picking_arguments(parser)


def run_suggest(arguments: Namespace) -> None:
    """Print the texts that are most worth labelling."""
    from ner_trainer.commands.suggest import select_texts

    _print_picks(select_texts, arguments)


def _add_picking_arguments(parser: Parser) -> None:
    """Add the arguments that `sample` and `suggest` share."""
    from ner_trainer.commands.picks import FROM_NAME, TO_NAME

    parser.add_argument("file", nargs="?", help="Unlabelled texts, as for `predict`. Default: standard input.")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="How many texts to pick.")
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="FILE",
        help="A file or folder, labelled or not, whose texts and their near-copies are not picked. May be repeated.",
    )
    parser.add_flag("label_studio", "Print Label Studio's tasks. Default: JSON Lines, for review or doccano.")
    parser.add_argument("--from_name", default=FROM_NAME, metavar="NAME", help="Its <Labels> tag. Default: label.")
    parser.add_argument("--to_name", default=TO_NAME, metavar="NAME", help="Its <Text> tag. Default: text.")
    _add_text_arguments(parser, document_help="a text a file")
    parser.add_options(["terms", "encoding", "on_bad_rows", *RUNNING_OPTIONS])


def _print_picks(pick: Callable[..., list[dict[str, Any]]], arguments: Namespace) -> None:
    """Have `sample` or `suggest` pick texts, and print them as JSON Lines or as Label Studio's tasks."""
    from ner_trainer.commands.picks import label_studio_tags

    file = None if arguments.file == "-" else arguments.file
    tags = label_studio_tags(arguments.label_studio, arguments.from_name, arguments.to_name)
    chosen = pick(arguments.model, file, config_from(arguments), arguments.count, arguments.exclude, tags)
    if tags:  # Label Studio imports one JSON list, and not JSON Lines
        tasks = ",\n".join(map(json_line, chosen))
        sys.stdout.buffer.write(f"[\n{tasks}\n]\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    else:
        print_json_lines(chosen)


def add_review_arguments(parser: Parser) -> None:
    parser.add_argument("file", help="What sample, suggest, predict or audit printed, or - for standard input.")
    parser.add_argument("--out", required=True, metavar="PAGE", help="The page to write. Its name ends in .html.")
    parser.add_argument("--types", metavar="A,B", help="The types to offer, before any others that the file has.")


def run_review(arguments: Namespace) -> None:
    """Write the page on which texts are labelled or corrected."""
    from ner_trainer.commands.review import write_page

    write_page(None if arguments.file == "-" else arguments.file, arguments.out, arguments.types)


def _add_text_arguments(
    parser: Parser, document_help: str, default_help: str = "a table, JSON or a document if it is one, else lines"
) -> None:
    """Add --format and --text_column_name, which say how unlabelled text is read."""
    from ner_trainer.data.unlabelled import FORMATS

    help = f"lines: a text a line; document: {document_help}. Default: {default_help}."
    parser.add_argument("--format", choices=FORMATS, help=help)
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of the texts. Default: found.")


def add_predict_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument(
        "file",
        nargs="?",
        help="Text, a document, a table or a folder. Default: standard input. A pairs model also takes pairs.",
    )
    parser.add_argument("--text", help="One text, in place of a file.")
    _add_text_arguments(parser, document_help="all of it is one text")
    _add_threshold_arguments(
        parser,
        "Leave out the least probable entities, so that this share of the rest is right, by the validation data.",
    )
    parser.add_flag("pretty", "Show the texts with their entities highlighted, in place of JSON Lines.")
    parser.add_options(["terms", "encoding", "on_bad_rows", *GENERATION_OPTIONS, *RUNNING_OPTIONS])


def run_predict(arguments: Namespace) -> None:
    """Run a model on a file, --text or standard input, and print its outputs a batch at a time."""
    config = config_for_a_model(arguments)
    from ner_trainer.commands.predict import stream_predictions
    from ner_trainer.tasks import Request

    file = None if arguments.file == "-" and arguments.text is None else arguments.file
    limits = arguments.threshold, arguments.min_precision, arguments.min_recall
    show = print_highlighted if arguments.pretty else print_json_lines
    for batch in stream_predictions(Request(arguments.model, file, arguments.text, config, *limits, arguments.pretty)):
        show(batch)


def add_redact_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument("file", help="A document, a table, or a folder or glob of them.")
    parser.add_argument("--out", required=True, metavar="DIR", help="The folder to write. It must be new or empty.")
    parser.add_argument("--types", metavar="A,B", help="Mask only these types. Default: all.")
    _add_min_recall(parser)
    parser.add_flag("numbered", "Write [PER_1] and [PER_2] for [PER], with one number for one name in a document.")
    parser.add_flag("number_files", "Name the files 1.txt, 2.txt and so on, since their own names may hold names.")
    parser.add_argument("--key_file", metavar="FILE", help="Write here, outside DIR, which file got which number.")
    parser.add_flag("json", "Print the counts as JSON.")
    _add_text_arguments(parser, document_help="a text a file", default_help="by each file's suffix")
    parser.add_options(["terms", "encoding", *RUNNING_OPTIONS])


def run_redact(arguments: Namespace) -> None:
    """Mask documents and tables, and print how many entities of each type were masked."""
    options = keywords_of(arguments, config_from(arguments))
    options |= {name: getattr(arguments, name) for name in ("types", "min_recall", "numbered", "number_files")}
    counts = ner_trainer.redact(arguments.model, arguments.file, arguments.out, key_file=arguments.key_file, **options)
    (print_json if arguments.json else print_masked)(counts)


def add_check_arguments(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", metavar="file", help="Labelled files, folders or globs, training first.")
    parser.add_flag("json", "Print the report as JSON.")
    parser.add_options(READ_OPTIONS)


def run_check(arguments: Namespace) -> None:
    """Print the findings and statistics of labelled files, and fail if they have faults that would stop training."""
    config = config_from(arguments)
    from ner_trainer.commands.check import build_check_report
    from ner_trainer.data.check import check

    corpus_check = check(arguments.files, ReadOptions.of(config))
    findings = corpus_check.findings
    if arguments.json:
        print(json.dumps(build_check_report(corpus_check)))
    else:
        print_check_report(findings, corpus_check.corpora, overlaps_kept=config.on_overlap == "keep")
    if findings.must_refuse(config.on_bad_rows):
        first = findings.of("fault")[0].examples[0]
        raise InputError(f"{counted(findings.count('fault'), 'fault')} to fix. The first: {first}")


def add_convert_arguments(parser: Parser) -> None:
    parser.add_argument("input", help="A labelled file, or a folder or glob of them.")
    parser.add_argument("output", help="The file to write. Its name ends in .jsonl or .conll.")
    parser.add_flag("reviewed", "Someone has checked every label, so none counts as a model's any more.")
    parser.add_options(READ_OPTIONS)


def run_convert(arguments: Namespace) -> None:
    """Rewrite a labelled file as JSON Lines or CoNLL."""
    options = keywords_of(arguments, config_from(arguments))
    ner_trainer.convert(arguments.input, arguments.output, reviewed=arguments.reviewed, **options)


def add_plan_arguments(parser: Parser) -> None:
    from ner_trainer.azure.job import HardwareOptions

    parser.add_declared_options(HardwareOptions)
    parser.add_flag("json", "Print the forecast as JSON.")
    parser.add_train_options()


def run_plan(arguments: Namespace) -> None:
    """Forecast a run's memory and speed on the hardware that the flags describe, and print the plan."""
    from ner_trainer.azure.job import HardwareOptions, option_names

    config = config_from(arguments)
    given = {name: getattr(arguments, name) for name in option_names(HardwareOptions)}
    hardware = HardwareOptions(**{name: value for name, value in given.items() if value is not None})
    with stdout_to_stderr():
        from ner_trainer.azure.preflight import plan_on

        plan = plan_on(config, hardware.size, hardware.instance_count)
    if arguments.json:
        print_json(plan.as_json())
    else:
        print_plan(plan.as_json(), f"{plan.model} on {hardware.size.name}")
        if plan.scaling:
            print(f"Estimated speed: {plan.scaling}.")


def add_doctor_arguments(parser: Parser) -> None:
    from ner_trainer.commands.doctor import OPTIONS, TIMEOUT

    parser.add_flag("json", "Print the checks as JSON.")
    parser.add_options(OPTIONS, ddp_timeout=TIMEOUT)


def run_doctor(arguments: Namespace) -> None:
    """Run the checks, print them on rank 0, and fail on every rank if one of them failed."""
    options = keywords_of(arguments, config_from(arguments))
    with stdout_to_stderr():
        diagnosis = ner_trainer.doctor(**options)
    if diagnosis.is_main_process and arguments.json:
        print_json(diagnosis.as_json())
    elif diagnosis.is_main_process:
        print(diagnosis.as_text(), flush=True)
    if failed := next((check for check in diagnosis.checks if not check.ok), None):
        error = TrainingError(f"The check {failed.name} failed. {failed.detail}")
        error.is_echo = not diagnosis.is_main_process
        raise error


def add_export_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("out", help="The folder to write. It must be new or empty.")
    parser.add_argument(
        "--format",
        choices=("onnx", "mlflow"),
        default="onnx",
        help="onnx (the default): a tagger for onnxruntime. mlflow: any model, for MLflow, Spark and Azure.",
    )
    parser.add_flag("int8", "Quantize ONNX's weights: a quarter of the size, faster on a CPU, and a little less exact.")
    parser.add_argument(
        "--check_file",
        metavar="FILE",
        help="Text like yours, in which an ONNX export must find the model's entities. Default for --int8: built in.",
    )
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of its texts. Default: found.")
    parser.add_argument("--encoding", metavar="TEXT", help="Its encoding. Default: detected.")
    parser.add_argument(
        "--torch_build",
        choices=get_args(BuildName),
        default="cpu",
        help="The torch in an MLflow model's conda.yaml: cpu (the default), cu126 for a GPU, or cu130 for a B200.",
    )


def run_export(arguments: Namespace) -> None:
    """Write a model as ONNX, or as an MLflow model."""
    ner_trainer.export(**keywords_for(ner_trainer.export, arguments))


# For each command, the function that declares its arguments and the one that runs it.
HANDLERS = {
    "train": (add_train_arguments, run_train),
    "evaluate": (add_evaluate_arguments, run_evaluate),
    "score": (add_score_arguments, run_score),
    "compare": (add_compare_arguments, run_compare),
    "crossval": (add_crossval_arguments, run_crossval),
    "audit": (add_audit_arguments, run_audit),
    "sample": (add_sample_arguments, run_sample),
    "suggest": (add_suggest_arguments, run_suggest),
    "review": (add_review_arguments, run_review),
    "predict": (add_predict_arguments, run_predict),
    "redact": (add_redact_arguments, run_redact),
    "check": (add_check_arguments, run_check),
    "convert": (add_convert_arguments, run_convert),
    "plan": (add_plan_arguments, run_plan),
    "doctor": (add_doctor_arguments, run_doctor),
    "export": (add_export_arguments, run_export),
}
