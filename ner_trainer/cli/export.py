from argparse import Namespace
from pathlib import Path

from ner_trainer.cli.parsing import Parser
from ner_trainer.console import log


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("out", help="The folder to write. It must be new or empty.")
    parser.add_flag("int8", "Quantize the weights: a quarter of the size, faster on a CPU, and a little less exact.")


def run(arguments: Namespace) -> None:
    from ner_trainer.tasks.ner.export import export

    error = export(arguments.model, Path(arguments.out), int8=arguments.int8)
    log.info(f"Wrote {arguments.out}. At several shapes, its scores are within {error:.1e} of PyTorch's (relative).")
