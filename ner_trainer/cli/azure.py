"""The flags of `ner-trainer azure` and of its commands: job, endpoint, rehearse, submit and follow."""

import logging
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ner_trainer.azure.commands import (
    azure_endpoint,
    azure_follow,
    azure_job,
    azure_rehearse,
    azure_submit,
    require_sdk,
)
from ner_trainer.azure.endpoint import Endpoint
from ner_trainer.azure.job import SWEEP_EXAMPLES, SWEEP_RANGE, Job, Sweep, option_names, sweepable_option
from ner_trainer.cli.parsing import Parser, config_from, keywords_for
from ner_trainer.cli.printing import stdout_to_stderr
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from azure.ai.ml import MLClient

SUMMARIES = {
    "job": "Write a folder with an Azure ML job and all that it refers to.",
    "endpoint": "Write a folder with a managed online endpoint that serves a model.",
    "rehearse": "Run a job or an endpoint's deployment on this machine, as Azure would.",
    "submit": "Submit a job and stream its log, or create an endpoint.",
    "follow": "Stream the log of a job that was submitted, and fetch its model.",
}


def add_azure_arguments(parser: Parser) -> None:
    """Add the five commands of `ner-trainer azure`, each with its flags."""
    parser.add_commands(SUMMARIES)
    _add_job_arguments(parser.commands["job"])
    _add_endpoint_arguments(parser.commands["endpoint"])
    _add_rehearse_arguments(parser.commands["rehearse"])
    submit, follow = parser.commands["submit"], parser.commands["follow"]
    submit.add_argument("job_file", metavar="FILE.yml", help="A job, or an endpoint's deployment.")
    follow.add_argument("name", metavar="NAME", help="The job, as `submit` named it.")
    for command in (submit, follow):
        workspace = command.add_argument_group(
            "Workspace", "Default: the one in config.json, in this folder or above it."
        )
        command.add_argument("--subscription_id", metavar="ID", help="The workspace's subscription.", group=workspace)
        command.add_argument("--resource_group", metavar="NAME", help="Its resource group.", group=workspace)
        command.add_argument("--workspace_name", metavar="NAME", help="Its name.", group=workspace)
        command.add_argument("--download", metavar="DIR", help="Fetch the model here when the job has completed.")
    submit.add_flag("no_wait", "Return once the job is submitted.")


def run_azure(arguments: Namespace) -> None:
    """Call the function of the `azure` command that was given. `job` and `endpoint` print the file that they wrote."""
    match arguments.command:
        case "job":
            config, sweep = config_from(arguments), _parse_sweep_flags(arguments)
            with stdout_to_stderr():
                job_file = azure_job(config, sweep=sweep, **_folder_keywords(arguments, Job, Sweep))
            print(job_file)
        case "endpoint":
            print(azure_endpoint(arguments.model, **_folder_keywords(arguments, Endpoint)))
        case "rehearse":
            azure_rehearse(**keywords_for(azure_rehearse, arguments, inputs=_parse_input_flags(arguments)))
        case "submit":
            azure_submit(
                _connect(arguments), arguments.job_file, wait=not arguments.no_wait, download=arguments.download
            )
        case "follow":
            azure_follow(_connect(arguments), arguments.name, download=arguments.download)


def _add_job_arguments(parser: Parser) -> None:
    """Add the flags of `azure job`: its own, those of a sweep, and all of `train`'s."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_flag("overwrite", "Replace the job that the folder holds.")
    parser.add_declared_options(Job)
    parser.add_argument("script_arguments", nargs="*", metavar="-- ARGUMENT", help="More arguments for the script.")
    group = parser.add_argument_group("Sweep")
    parser.add_argument(
        "--sweep", action="append", metavar="NAME=A,B", group=group, help=f"As in {SWEEP_EXAMPLES}. May be repeated."
    )
    parser.add_declared_options(Sweep, group)
    parser.add_train_options()


def _add_endpoint_arguments(parser: Parser) -> None:
    """Add the flags of `azure endpoint`."""
    parser.add_argument(
        "model", help="A trained or exported model's folder, a job's output, or azureml:NAME:VERSION or @latest."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_flag("overwrite", "Replace the endpoint that the folder holds, and keep its names.")
    parser.add_declared_options(Endpoint)


def _add_rehearse_arguments(parser: Parser) -> None:
    """Add the flags of `azure rehearse`."""
    parser.add_argument(
        "job_file", metavar="JOB.yml", help="A command job, a pipeline or a sweep; or an endpoint's deployment.yml."
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="For outputs and logs. Default: a new rehearsal-N beside the job."
    )
    for name, help in (
        ("max_train_steps", "Stop each training after N steps."),
        ("preempt_at_step", "Save at step N, kill every process, and start again."),
        ("max_trials", "Of a sweep, how many trials to run. Default: 3."),
    ):
        parser.add_argument(f"--{name}", type=_parse_positive_int, metavar="N", help=help)
    parser.add_argument("--text", help="Of a deployment, the text whose answer is printed.")
    parser.add_argument(
        "--input",
        dest="inputs",
        type=_parse_name_and_path,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="A local file or folder in place of an input, or of STEP.INPUT, such as one on Azure. May be repeated.",
    )


def _folder_keywords(arguments: Namespace, *classes: type) -> dict[str, Any]:
    """Return the keywords of a function that writes a folder: `out`, `overwrite`, and the options of these classes."""
    return {name: getattr(arguments, name) for name in ("out", "overwrite", *option_names(*classes))}


def _parse_sweep_flags(arguments: Namespace) -> dict[str, list[Any] | str]:
    """Turn each --sweep NAME=A,B into an entry of the keyword `sweep`. A value is parsed as its own flag would be."""
    sweep: dict[str, list[Any] | str] = {}
    for item in arguments.sweep or ():
        name, _, text = (part.strip() for part in item.partition("="))
        if not text or "..." in text or text.endswith(","):
            raise InputError(f"--sweep cannot be {item!r}. Write it as in {SWEEP_EXAMPLES}, with no space.")
        name = sweepable_option(name.lstrip("-").replace("-", "_"))
        if name in sweep or getattr(arguments, name) is not None:
            raise InputError(f"{name} is given twice. Put all its values into one --sweep, and drop --{name}.")
        configs = (config_from(Namespace(**vars(arguments) | {name: word.strip()})) for word in text.split(","))
        sweep[name] = text if SWEEP_RANGE.fullmatch(text) else [getattr(config, name) for config in configs]
    return sweep


def _parse_input_flags(arguments: Namespace) -> dict[str, Path]:
    """Turn each --input NAME=PATH into an entry of the keyword `inputs`, and refuse two paths for one name."""
    inputs: dict[str, Path] = {}
    for name, path in arguments.inputs:
        if inputs.setdefault(name, path) != path:
            raise InputError(
                f"--input {name} takes one value, and is given twice: {inputs[name]} and {path}. Drop one."
            )
    return inputs


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text}")
    return int(text)


def _parse_name_and_path(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not path:
        raise ArgumentTypeError(f"expected NAME=PATH, not {text}")
    return name, Path(path)


def _connect(arguments: Namespace) -> "MLClient":
    """Return a client for the workspace that the flags name."""
    require_sdk()
    from ner_trainer.azure.submission import connect

    # It warns, six times a job, of experimental classes that only the SDK itself uses.
    logging.getLogger("azure.ai.ml._utils._experimental").setLevel(logging.ERROR)
    return connect(arguments.subscription_id, arguments.resource_group, arguments.workspace_name)
