"""MERGED."""

import logging
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ner_trainer.azure.commands import (
    FORMS,
    RANGE,
    azure_endpoint,
    azure_follow,
    azure_job,
    azure_rehearse,
    azure_submit,
    require_sdk,
    sweepable,
)
from ner_trainer.azure.endpoint import Endpoint
from ner_trainer.azure.job import CONCURRENT_TRIALS, RANDOM_TRIALS, Launcher, ModelFormat
from ner_trainer.cli.commands import add_hardware_arguments
from ner_trainer.cli.parsing import Parser, config_from, keywords_for
from ner_trainer.cli.printing import stdout_to_stderr
from ner_trainer.errors import InputError
from ner_trainer.serving.answering import Limits

if TYPE_CHECKING:
    from azure.ai.ml import MLClient


# --- was cli/azure/sweep.py
# The flags that turn a job into a sweep.


def add_sweep_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("Sweep")
    parser.add_argument(
        "--sweep", action="append", metavar="NAME=A,B", group=group, help=f"As in {FORMS}. May be repeated."
    )
    parser.add_argument(
        "--objective", metavar="SCORE", group=group, help="The validation score to optimize. Default: the task's own."
    )
    parser.add_argument(
        "--max_trials", type=int, metavar="N", group=group,
        help=f"Default: every combination, or {RANDOM_TRIALS} with a range.",
    )  # fmt: skip
    parser.add_argument(
        "--concurrent_trials", type=int, metavar="N", group=group,
        help=f"Each takes nodes of its own. Default: {CONCURRENT_TRIALS}.",
    )  # fmt: skip


def sweep_from(arguments: Namespace) -> dict[str, list[Any] | str]:
    sweep: dict[str, list[Any] | str] = {}
    for item in arguments.sweep or ():
        name, _, text = (part.strip() for part in item.partition("="))
        if not text or "..." in text or text.endswith(","):
            raise InputError(f"--sweep cannot be {item!r}. Write it as in {FORMS}, with no space.")
        name = sweepable(name.lstrip("-").replace("-", "_"))
        if name in sweep or getattr(arguments, name) is not None:
            raise InputError(f"{name} is given twice. Put all its values into one --sweep, and drop --{name}.")
        words = map(str.strip, text.split(","))
        sweep[name] = text if RANGE.fullmatch(text) else [_value(name, word, arguments) for word in words]
    return sweep


def _value(name: str, text: str, arguments: Namespace) -> Any:
    """As the flag would be read, and refused."""
    return getattr(config_from(Namespace(**vars(arguments) | {name: text})), name)


# --- was cli/azure/job.py


def add_job_arguments(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_flag("overwrite", "Replace the job that the folder holds.")
    add_hardware_arguments(parser)
    parser.add_argument("--compute", metavar="NAME", help="A cluster of that VM size. Default: serverless.")
    parser.add_flag("spot", "Use serverless spot nodes, which cost less and may be pre-empted.")
    parser.add_argument(
        "--launcher",
        choices=get_args(Launcher),
        default="accelerate",
        help="accelerate (the default): `accelerate launch` once a node. pytorch, mpi: plain `python` once a GPU.",
    )
    parser.add_argument("--register", metavar="NAME[:VERSION]", help="Register the model in the workspace.")
    parser.add_argument(
        "--register_format",
        choices=get_args(ModelFormat),
        default="custom",
        help="custom (the default): the output folder. mlflow: an MLflow model, which Azure deploys with no code.",
    )
    parser.add_argument(
        "--environment",
        metavar="E",
        help="A registered or curated environment (azureml:...), or an image. Default: Azure builds one.",
    )
    parser.add_argument(
        "--identity", metavar="user|managed[:CLIENT_ID]", help="Who reads the inputs and writes the outputs."
    )
    parser.add_flag("pipeline", "Write a pipeline of three steps: check, train, and evaluate on test_file.")
    parser.add_flag("doctor", "Run `doctor` in place of training: the same nodes, launcher and environment, no data.")
    parser.add_flag("skip_checks", "Neither read the data nor forecast the memory.")
    parser.add_argument("--script", type=Path, metavar="FILE", help="Run this script, and pass it the options.")
    parser.add_argument("script_arguments", nargs="*", metavar="-- ARGUMENT", help="More arguments for the script.")
    add_sweep_arguments(parser)
    parser.add_train_options()


def run_job(arguments: Namespace) -> None:
    keywords = keywords_for(azure_job, arguments, config=config_from(arguments), sweep=sweep_from(arguments))
    with stdout_to_stderr():
        job_file = azure_job(**keywords)
    print(job_file)


# --- was cli/azure/endpoint.py

COUNTS = {
    "instance_count": (Endpoint.instance_count, "Machines."),
    "workers": (Endpoint.workers, "Requests that a machine scores at once, each with its own copy of the model."),
    "request_timeout_ms": (Endpoint.request_timeout_ms, "The time that a request may take, up to 180000."),
    "max_texts": (Limits().max_texts, "The most texts in a request."),
    "max_characters": (Limits().max_characters, "The most characters in a request."),
}


def add_endpoint_arguments(parser: Parser) -> None:
    parser.add_argument(
        "model", help="A trained or exported model's folder, a job's output, or azureml:NAME:VERSION or @latest."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_flag("overwrite", "Replace the endpoint that the folder holds, and keep its names.")
    parser.add_argument("--name", help="The endpoint's name, unique in its region. Default: ner-trainer-RANDOM.")
    parser.add_argument("--deployment_name", metavar="NAME", help="Default: blue.")
    parser.add_argument(
        "--instance_type", default=Endpoint.instance_type, metavar="SIZE", help="A VM size. Default: %(default)s."
    )
    parser.add_argument(
        "--environment", metavar="E", help="A registered environment or an image, with what environment.yml lists."
    )
    for name, (default, help) in COUNTS.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{help} Default: {default}.")


def run_endpoint(arguments: Namespace) -> None:
    print(azure_endpoint(**keywords_for(azure_endpoint, arguments)))


# --- was cli/azure/rehearse.py


def add_rehearse_arguments(parser: Parser) -> None:
    parser.add_argument(
        "job_file",
        type=Path,
        metavar="JOB.yml",
        help="A command job, a pipeline or a sweep; or an endpoint's deployment.yml.",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="For outputs and logs. Default: a new rehearsal-N beside the job."
    )
    parser.add_argument("--max_train_steps", type=_step, metavar="N", help="Stop each training after N steps.")
    parser.add_argument(
        "--preempt_at_step", type=_step, metavar="N", help="Save at step N, kill every process, and start again."
    )
    parser.add_argument("--max_trials", type=_step, metavar="N", help="Of a sweep, how many trials to run. Default: 3.")
    parser.add_argument("--text", help="Of a deployment, the text whose answer is printed.")
    parser.add_argument(
        "--input",
        dest="inputs",
        type=_stand_in,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="A local file or folder in place of an input, or of STEP.INPUT, such as one on Azure. May be repeated.",
    )


def run_rehearse(arguments: Namespace) -> None:
    azure_rehearse(**keywords_for(azure_rehearse, arguments, inputs=dict(arguments.inputs)))


def _step(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text}")
    return int(text)


def _stand_in(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not path:
        raise ArgumentTypeError(f"expected NAME=PATH, not {text}")
    return name, Path(path)


# --- was cli/azure/submit.py


def add_submit_arguments(parser: Parser) -> None:
    parser.add_argument("job_file", metavar="FILE.yml", help="A job, or an endpoint's deployment.")
    add_workspace_arguments(parser)
    parser.add_flag("no_wait", "Return once the job is submitted.")


def add_workspace_arguments(parser: Parser) -> None:
    workspace = parser.add_argument_group("Workspace", "Default: the one in config.json, in this folder or above it.")
    parser.add_argument("--subscription_id", metavar="ID", group=workspace)
    parser.add_argument("--resource_group", metavar="NAME", group=workspace)
    parser.add_argument("--workspace_name", metavar="NAME", group=workspace)
    parser.add_argument("--download", metavar="DIR", help="Fetch the model here when the job has completed.")


def run_submit(arguments: Namespace) -> None:
    azure_submit(client_from(arguments), arguments.job_file, wait=not arguments.no_wait, download=arguments.download)


def client_from(arguments: Namespace) -> "MLClient":
    require_sdk()
    from ner_trainer.azure.submission import connect

    # It warns, six times a job, of experimental classes that only the SDK itself uses.
    logging.getLogger("azure.ai.ml._utils._experimental").setLevel(logging.ERROR)
    return connect(arguments.subscription_id, arguments.resource_group, arguments.workspace_name)


# --- was cli/azure/follow.py


def add_follow_arguments(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="The job, as `submit` named it.")
    add_workspace_arguments(parser)


def run_follow(arguments: Namespace) -> None:
    azure_follow(client_from(arguments), arguments.name, download=arguments.download)


# --- was cli/azure/__init__.py

COMMANDS = {
    "job": (add_job_arguments, run_job, "Write a folder with an Azure ML job and all that it refers to."),
    "endpoint": (
        add_endpoint_arguments,
        run_endpoint,
        "Write a folder with a managed online endpoint that serves a model.",
    ),
    "rehearse": (
        add_rehearse_arguments,
        run_rehearse,
        "Run a job or an endpoint's deployment on this machine, as Azure would.",
    ),
    "submit": (add_submit_arguments, run_submit, "Submit a job and stream its log, or create an endpoint."),
    "follow": (add_follow_arguments, run_follow, "Stream the log of a job that was submitted, and fetch its model."),
}


def add_azure_arguments(parser: Parser) -> None:
    parser.add_commands({name: summary for name, (_, _, summary) in COMMANDS.items()})
    for name, (add_arguments, _, _) in COMMANDS.items():
        add_arguments(parser.commands[name])


def run_azure(arguments: Namespace) -> None:
    _, run, _ = COMMANDS[arguments.command]
    run(arguments)
