from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ner_trainer.azure.endpoint import DEPLOYMENT_FILE, ENDPOINT_FILE, is_deployment
from ner_trainer.cli.parsing import Parser
from ner_trainer.errors import InputError, TrainingError

JOB_OPTIONS = ("max_train_steps", "preempt_at_step", "max_trials")


class Verdict(Protocol):
    @property
    def fault(self) -> str | None: ...
    def lines(self) -> list[str]: ...


def add_arguments(parser: Parser) -> None:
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
        type=_stand_in,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="A local file or folder in place of an input, or of STEP.INPUT, such as one on Azure. May be repeated.",
    )


def run(arguments: Namespace) -> None:
    for verdict in (_of_deployment if is_deployment(arguments.job_file) else _of_job)(arguments):
        print(*verdict.lines(), sep="\n", flush=True)
        if verdict.fault:
            raise TrainingError(verdict.fault)


def _of_job(arguments: Namespace) -> Sequence[Verdict]:
    from ner_trainer.azure.rehearsal import rehearse

    given = arguments.job_file
    if given.name == ENDPOINT_FILE and is_deployment(beside := given.with_name(DEPLOYMENT_FILE)):
        raise InputError(f"{given} only names the endpoint. Rehearse {beside}.")
    if is_deployment(inside := given / DEPLOYMENT_FILE):
        raise InputError(f"{given} is a folder. Rehearse {inside}.")
    if arguments.text is not None:
        raise InputError(f"--text is for an endpoint, and {arguments.job_file} is no deployment. Drop it.")
    return rehearse(
        arguments.job_file,
        arguments.out,
        max_train_steps=arguments.max_train_steps,
        preempt_at_step=arguments.preempt_at_step,
        max_trials=arguments.max_trials,
        inputs=dict(arguments.input),
    )


def _of_deployment(arguments: Namespace) -> Sequence[Verdict]:
    from ner_trainer.azure.endpoint.rehearsal import rehearse_deployment

    if given := next((name for name in JOB_OPTIONS if getattr(arguments, name)), None):
        raise InputError(f"--{given} is for a job, and {arguments.job_file} is a deployment. Drop it.")
    return [rehearse_deployment(arguments.job_file, arguments.out, inputs=dict(arguments.input), text=arguments.text)]


def _step(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text}")
    return int(text)


def _stand_in(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not path:
        raise ArgumentTypeError(f"expected NAME=PATH, not {text}")
    return name, Path(path)
