from argparse import Namespace
from typing import get_args

from ner_trainer.cli.parsing import Parser
from ner_trainer.runtime.builds import BuildName
from ner_trainer.serving.exporting import Format, export


def add_arguments(parser: Parser) -> None:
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


def run(arguments: Namespace) -> None:
    export(
        arguments.model, arguments.out, format=arguments.format, int8=arguments.int8, torch_build=arguments.torch_build
    )
