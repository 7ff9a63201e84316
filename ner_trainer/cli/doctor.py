from argparse import Namespace

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_json, stdout_to_stderr
from ner_trainer.console import counted
from ner_trainer.diagnosis import NOT_RUN, OPTIONS, TIMEOUT, Diagnosis, doctor
from ner_trainer.errors import TrainingError


def add_arguments(parser: Parser) -> None:
    parser.add_flag("json", "Print the checks as JSON.")
    parser.add_options(OPTIONS, ddp_timeout=TIMEOUT)


def run(arguments: Namespace) -> None:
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
