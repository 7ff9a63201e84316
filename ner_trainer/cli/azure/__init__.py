from argparse import Namespace

from ner_trainer.cli.azure import endpoint, follow, job, rehearse, submit
from ner_trainer.cli.parsing import Parser

COMMANDS = {
    "job": (job, "Write a folder with an Azure ML job and all that it refers to."),
    "endpoint": (endpoint, "Write a folder with a managed online endpoint that serves a model."),
    "rehearse": (rehearse, "Run a job or an endpoint's deployment on this machine, as Azure would."),
    "submit": (submit, "Submit a job and stream its log, or create an endpoint."),
    "follow": (follow, "Stream the log of a job that was submitted, and fetch its model."),
}


def add_arguments(parser: Parser) -> None:
    parser.add_commands({name: summary for name, (_, summary) in COMMANDS.items()})
    for name, (command, _) in COMMANDS.items():
        command.add_arguments(parser.commands[name])


def run(arguments: Namespace) -> None:
    command, _ = COMMANDS[arguments.command]
    command.run(arguments)
