"""MERGED."""

import io
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from rich import box
from rich.table import Column, Table

from ner_trainer.azure.job import find_vm_size
from ner_trainer.cli.parsing import Parser, config_for_a_model, config_from, keywords_of
from ner_trainer.cli.printing import (
    print_comparison,
    print_distillation,
    print_json,
    print_json_lines,
    print_scores,
    print_table,
    stdout_to_stderr,
)
from ner_trainer.commands.doctor import NOT_RUN, OPTIONS, TIMEOUT, Diagnosis, doctor
from ner_trainer.commands.export import Format, export
from ner_trainer.commands.suggest import FROM_NAME, TO_NAME, choose
from ner_trainer.config import GENERATION_OPTIONS, RUNNING_OPTIONS, TrainConfig
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.data.records import ENTITY_READ_OPTIONS, READ_OPTIONS, Findings, Level
from ner_trainer.data.unlabelled import FORMATS
from ner_trainer.errors import InputError, TrainingError
from ner_trainer.runtime.platform import BuildName
from ner_trainer.storage import json_line

if TYPE_CHECKING:
    from ner_trainer.data.statistics import Statistics


# --- was cli/train.py


def add_train_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print metrics.json in place of the table.")
    parser.add_argument("--model_output", type=Path, metavar="DIR", help="Also copy the model alone to DIR/model.")
    parser.add_argument("--mlflow_dir", type=Path, metavar="DIR", help="Also write the model here, as MLflow's.")
    parser.add_train_options()


def run_train(arguments: Namespace) -> None:
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.commands import export
        from ner_trainer.commands.train import train
        from ner_trainer.launch import current_launch
        from ner_trainer.serving import model_output

        for option in ("model_output", "mlflow_dir"):
            _refuse_replacing_a_model(config, option, getattr(arguments, option))
        if current_launch().rank == 0:  # another node may see only half of an earlier attempt's files
            if arguments.model_output:
                model_output.check_is_free(config, arguments.model_output)
            if arguments.mlflow_dir:
                export.check_is_free(arguments.mlflow_dir, overwrite=True)  # a job may be restarted
        result = train(config)
        if arguments.model_output and result.is_main_process:
            model_output.write_model_output(Path(config.output_dir), arguments.model_output)
        if arguments.mlflow_dir and result.is_main_process:
            export.write_mlflow_model(result.model_dir, arguments.mlflow_dir, overwrite=True)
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


# --- was cli/evaluate.py


def add_evaluate_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("file", help="The labelled data.")
    parser.add_flag("json", "Print the scores as JSON.")
    parser.add_argument("--report", type=Path, metavar="FILE", help="Also write an HTML report of the model's errors.")
    parser.add_argument(
        "--train_file",
        metavar="FILE",
        help="The model's training data, for the report's recall on seen and unseen names. Default: that of its run.",
    )
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="X", help="Leave out entities that score below this, 0 to 1."
    )
    parser.add_argument(
        "--min_precision", type=float, metavar="X", help="Leave out the entities that `predict --min_precision` does."
    )
    parser.add_options([*READ_OPTIONS, *GENERATION_OPTIONS, *RUNNING_OPTIONS])


def run_evaluate(arguments: Namespace) -> None:
    options = keywords_of(arguments, config_for_a_model(arguments))
    from ner_trainer.commands.evaluate import evaluate

    limits = {"threshold": arguments.threshold, "min_precision": arguments.min_precision}
    scores = evaluate(arguments.model, arguments.file, report=arguments.report, **limits, **options)
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type" if "per_type" in scores else "score")


# --- was cli/score.py


def add_score_arguments(parser: Parser) -> None:
    parser.add_argument("gold", help="The right tags.")
    parser.add_argument("predicted", help="The same sentences, with the tags to score.")
    parser.add_flag("json", "Print the scores as JSON.")
    add_label_options(parser)


def add_label_options(parser: Parser) -> None:
    for side in ("gold", "predicted"):
        parser.add_argument(
            f"--{side}_column", metavar="TEXT", help=f"As --label_column_name, for the {side} labels alone."
        )
    parser.add_options(ENTITY_READ_OPTIONS)


def run_score(arguments: Namespace) -> None:
    options = keywords_of(arguments, config_from(arguments))
    from ner_trainer.commands.evaluate import score

    columns = {"gold_column": arguments.gold_column, "predicted_column": arguments.predicted_column}
    scores = score(arguments.gold, arguments.predicted, **columns, **options)
    if arguments.json:
        print_json(scores)
    else:
        print_scores(scores, "type")


# --- was cli/compare.py


def add_compare_arguments(parser: Parser) -> None:
    parser.add_argument("a", help="A model's folder, a model's name on the hub, or a file of predictions.")
    parser.add_argument("b", help="Another. The difference is its F1 minus the first one's.")
    parser.add_argument("gold", help="Labelled data that neither was trained on.")
    parser.add_flag("by_sentence", "Resample sentences, even where the gold data has documents.")
    parser.add_flag("json", "Print the comparison as JSON.")
    add_label_options(parser)
    parser.add_options(RUNNING_OPTIONS)


def run_compare(arguments: Namespace) -> None:
    options = keywords_of(arguments, config_from(arguments))
    options |= {name: getattr(arguments, name) for name in ("by_sentence", "gold_column", "predicted_column")}
    from ner_trainer.commands.evaluate import compare

    (print_json if arguments.json else print_comparison)(compare(arguments.a, arguments.b, arguments.gold, **options))


# --- was cli/crossval.py


def add_crossval_arguments(parser: Parser) -> None:
    parser.add_argument("--folds", type=int, default=5, metavar="K", help="How many runs to train. Default: 5.")
    parser.add_flag("json", "Print metrics.json in place of the tables.")
    parser.add_train_options()


def run_crossval(arguments: Namespace) -> None:
    config = config_from(arguments)
    with stdout_to_stderr():
        from ner_trainer.commands.train import AUDIT, cross_validate

        metrics, is_main_process = cross_validate(config, arguments.folds)
    if not is_main_process:
        return
    if arguments.json:
        print_json(metrics)
    else:
        print_table(_by_fold(metrics))
    if "pooled" in metrics:
        if not arguments.json:
            print_scores(metrics["pooled"], "pooled")
        log.info(f"The labels are ranked by doubt in {Path(config.output_dir, AUDIT)}")


def _by_fold(metrics: dict[str, Any]) -> Table:
    names = [name for name in metrics["folds"][0] if f"{name}_mean" in metrics]
    table = Table("fold", *(Column(name, justify="right") for name in names), box=box.SIMPLE_HEAD)
    for number, scores in enumerate(metrics["folds"], 1):
        table.add_row(str(number), *(format_score(scores[name]) for name in names))
    for summary, style in (("mean", "bold"), ("std", None)):
        table.add_row(summary, *(format_score(metrics[f"{name}_{summary}"]) for name in names), style=style)
    return table


# --- was cli/audit.py


def add_audit_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument("file", help="Labelled data that the model was not trained on.")
    parser.add_options([*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS])


def run_audit(arguments: Namespace) -> None:
    config = config_from(arguments)
    from ner_trainer.commands.evaluate import stream_audit

    for finding in stream_audit(arguments.model, arguments.file, config):
        print_json_lines([finding])


# --- was cli/suggest.py


def add_suggest_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument("file", nargs="?", help="Unlabelled texts, as for `predict`. Default: standard input.")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="How many texts to pick.")
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="FILE",
        help="A file or folder, labelled or not, whose texts and their near-copies are not picked. May be repeated.",
    )
    parser.add_flag("label_studio", "Print Label Studio's tasks. Default: JSON Lines, which doccano imports.")
    parser.add_argument("--from_name", default=FROM_NAME, metavar="NAME", help="Its <Labels> tag. Default: label.")
    parser.add_argument("--to_name", default=TO_NAME, metavar="NAME", help="Its <Text> tag. Default: text.")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="lines: a text a line; document: a text a file. Default: a table or JSON if it is, else lines.",
    )
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of the texts. Default: found.")
    parser.add_options(["encoding", "on_bad_rows", *RUNNING_OPTIONS])


def run_suggest(arguments: Namespace) -> None:
    file = None if arguments.file == "-" else arguments.file
    form = arguments.label_studio, arguments.from_name, arguments.to_name
    chosen = choose(arguments.model, file, config_from(arguments), arguments.count, arguments.exclude, *form)
    if arguments.label_studio:  # it imports one list, and no JSON Lines
        tasks = ",\n".join(map(json_line, chosen))
        sys.stdout.buffer.write(f"[\n{tasks}\n]\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    else:
        print_json_lines(chosen)


# --- was cli/predict.py


def add_predict_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument(
        "file",
        nargs="?",
        help="Text, a table, JSON Lines, Parquet or a folder. Default: standard input. A pairs model also takes pairs.",
    )
    parser.add_argument("--text", help="One text, in place of a file.")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="lines: a text a line; document: all of it is one text. Default: a table or JSON if it is, else lines.",
    )
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of the texts. Default: found.")
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="X", help="Leave out entities that score below this, 0 to 1."
    )
    parser.add_argument(
        "--min_precision",
        type=float,
        metavar="X",
        help="Leave out the least probable entities, so that this share of the rest is right, by the validation data.",
    )
    parser.add_flag("pretty", "Show the texts with their entities highlighted, in place of JSON Lines.")
    parser.add_options(["encoding", "on_bad_rows", "max_length", *GENERATION_OPTIONS, "mixed_precision", "use_cpu"])


def run_predict(arguments: Namespace) -> None:
    config = config_for_a_model(arguments)
    from ner_trainer.cli.printing import print_highlighted, print_json_lines
    from ner_trainer.commands.predict import stream_predictions
    from ner_trainer.tasks.streams import Request

    file = None if arguments.file == "-" and arguments.text is None else arguments.file
    choice = arguments.threshold, arguments.min_precision
    show = print_highlighted if arguments.pretty else print_json_lines
    for batch in stream_predictions(Request(arguments.model, file, arguments.text, config, *choice, arguments.pretty)):
        show(batch)


# --- was cli/check.py

MAX_COLUMNS = 4  # of corpora in the table of types; more are added up


def add_check_arguments(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", metavar="file", help="Labelled files, folders or globs, training first.")
    parser.add_flag("json", "Print the report as JSON.")
    parser.add_options(READ_OPTIONS)


def run_check(arguments: Namespace) -> None:
    config = config_from(arguments)
    from ner_trainer.commands.check import report_of
    from ner_trainer.data.check import check
    from ner_trainer.data.records import ReadOptions

    corpus_check = check(arguments.files, ReadOptions.of(config))
    findings, corpora = corpus_check.findings, corpus_check.corpora
    refused = findings.stop_reading(config.on_bad_rows)
    if arguments.json:
        print(json.dumps(report_of(corpus_check)))
    else:
        _print_report(findings, corpora, overlaps_kept=config.on_overlap == "keep")
    if refused:
        first = findings.of("fault")[0].examples[0]
        raise InputError(f"{counted(findings.count('fault'), 'fault')} to fix. The first: {first}")


def _print_report(findings: Findings, corpora: "list[Statistics]", *, overlaps_kept: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack the data's script
    for level in get_args(Level):
        print(f"{level.capitalize()}s: {findings.count(level) or 'none'}")
        for finding in findings.of(level):
            print(*(f"  {line}" for line in finding.listing()), sep="\n")
    corpora = [corpus for corpus in corpora if corpus.files or corpus.nesting]
    for corpus in corpora:
        files = [counted(len(corpus.files), "file")] if len(corpus.files) > 1 else []
        lengths = "median {median:,}, 95% up to {p95:,}, longest {longest:,}".format(**corpus.summary()["lengths"])
        print(f"\n{corpus.name}: {', '.join(files + corpus.describe())}\n  Words in {corpus.measured}: {lengths}")
        if corpus.nesting:
            _print_nesting(corpus.nesting.summary(), "Overlaps" if overlaps_kept else "With --on_overlap keep")
    if any(corpus.types for corpus in corpora):
        print_table(_types_table(corpora))


def _print_nesting(nesting: dict[str, Any], title: str) -> None:
    print(
        f"  {title}: {nesting['nested']:,} of {nesting['entities']:,} entities inside a longer one, "
        f"{counted(nesting['crossing_pairs'], 'crossing pair')}, "
        f"{counted(nesting['spans_with_several_types'], 'span')} with several types, "
        f"greatest depth {nesting['greatest_depth']}\n"
        f"  Best F1 of a flat tagger: {format_score(nesting['outermost_f1'])} with the outermost entities, which "
        f"--head tags learns, and {format_score(nesting['best_flat_f1'])} at most. --head spans has no such limit"
    )


def _types_table(corpora: "list[Statistics]") -> Table:
    groups = [[corpus] for corpus in corpora] if len(corpora) <= MAX_COLUMNS else [corpora]
    titles = ["entities"] if len(groups) == 1 else [corpus.split or corpus.name for corpus in corpora]
    numbers = (Column(title, justify="right", overflow="fold") for title in titles)
    table = Table(Column("type", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for name in sorted({name for corpus in corpora for name in corpus.types}):
        table.add_row(name, *(f"{sum(corpus.types.get(name, 0) for corpus in group):,}" for group in groups))
    return table


# --- was cli/convert.py


def add_convert_arguments(parser: Parser) -> None:
    parser.add_argument("input", help="A labelled file, or a folder or glob of them.")
    parser.add_argument("output", help="The file to write. Its name ends in .jsonl or .conll.")
    parser.add_options(READ_OPTIONS)


def run_convert(arguments: Namespace) -> None:
    config = config_from(arguments)
    from ner_trainer.commands.check import convert

    convert(arguments.input, arguments.output, **{name: getattr(config, name) for name in READ_OPTIONS})


# --- was cli/plan.py


def add_hardware_arguments(parser: Parser) -> None:
    parser.add_argument("--vm_size", metavar="SIZE", help="An Azure VM size, such as Standard_NC64as_T4_v3.")
    parser.add_argument("--instance_count", type=int, default=1, metavar="N", help="Nodes. Default: 1.")
    parser.add_argument("--gpus", type=int, metavar="N", help="GPUs a node. Default: the VM size's, or 1.")
    parser.add_argument("--gpu_memory", type=float, metavar="GIB", help="Of one GPU. Default: the VM size's.")
    parser.add_argument(
        "--gpu_capability", type=float, metavar="X", help="Decides the precision. Default: the VM size's, or 7.5."
    )


def add_plan_arguments(parser: Parser) -> None:
    add_hardware_arguments(parser)
    parser.add_flag("json", "Print the forecast as JSON.")
    parser.add_train_options()


def run_plan(arguments: Namespace) -> None:
    config = config_from(arguments)
    size = find_vm_size(arguments.vm_size, arguments.gpus, arguments.gpu_memory, arguments.gpu_capability)
    with stdout_to_stderr():
        from ner_trainer.azure.preflight import plan_on

        plan = plan_on(config, size, arguments.instance_count)
    found = plan.as_json()
    if arguments.json:
        print_json(found)
        return
    print(
        f"{config.model_name_or_path} on {size.name}: {counted(found['world_size'], 'GPU')}, mixed precision "
        f"{found['mixed_precision']}, sharding {found['sharding']}, up to {found['max_tokens']:,} tokens at a time"
    )
    table = Table("on each GPU", Column(justify="right"), box=box.SIMPLE_HEAD)
    for name, needed in found["breakdown"].items():
        if needed or name != "loading":
            table.add_row(name, gib(needed))
    table.add_row("peak", gib(found["peak_bytes"]), style="bold")
    table.add_row("available", gib(found["available_bytes"]))
    print_table(table)
    print(found["advice"])
    if plan.scaling:
        print(f"Estimated speed: {plan.scaling}.")


# --- was cli/doctor.py


def add_doctor_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print the checks as JSON.")
    parser.add_options(OPTIONS, ddp_timeout=TIMEOUT)


def run_doctor(arguments: Namespace) -> None:
    config = config_from(arguments, ddp_timeout=TIMEOUT)
    with stdout_to_stderr():
        diagnosis = doctor(**{name: getattr(config, name) for name in OPTIONS})
    if diagnosis.is_main_process and arguments.json:
        print_json(diagnosis.as_json())
    elif diagnosis.is_main_process:
        print(_as_text(diagnosis), flush=True)
    if failed := next((check for check in diagnosis.checks if not check.ok), None):
        error = TrainingError(f"The check {failed.name} failed. {failed.detail}")
        error.is_echo = not diagnosis.is_main_process
        raise error


def _as_text(diagnosis: Diagnosis) -> str:
    """Plain text, to paste into a report."""
    verdict = "passed" if diagnosis.ok else "FAILED"
    lines = [f"ner-trainer doctor, {counted(diagnosis.world_size, 'process')}: {verdict}"]
    for check in diagnosis.checks:
        status = "ok" if check.ok else "-" if check.detail == NOT_RUN else "FAILED"
        lines.append(f"{status:<8}{check.name:<17}{check.detail}")
    return "\n".join(lines)


# --- was cli/export.py


def add_export_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("out", help="The folder to write. It must be new or empty.")
    parser.add_argument(
        "--format",
        choices=get_args(Format),
        default="onnx",
        help="onnx (the default): a tagger for onnxruntime. mlflow: any model, for MLflow, Spark and Azure.",
    )
    parser.add_flag("int8", "Quantize ONNX's weights: a quarter of the size, faster on a CPU, and a little less exact.")
    parser.add_argument(
        "--torch_build",
        choices=get_args(BuildName),
        default="cpu",
        help="The torch in an MLflow model's conda.yaml: cpu (the default), cu126 for a GPU, or cu130 for a B200.",
    )


def run_export(arguments: Namespace) -> None:
    export(
        arguments.model, arguments.out, format=arguments.format, int8=arguments.int8, torch_build=arguments.torch_build
    )
