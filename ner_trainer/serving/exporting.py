"""`export`: a model in a form that other programs load."""

from pathlib import Path
from typing import Literal, get_args

from ner_trainer.config import PathLike
from ner_trainer.console import log, showing_messages
from ner_trainer.errors import InputError
from ner_trainer.keywords import model_name
from ner_trainer.runtime.builds import BuildName

Format = Literal["onnx", "mlflow"]


def export(
    model: PathLike, out: PathLike, *, format: Format = "onnx", int8: bool = False, torch_build: BuildName = "cpu"
) -> None:
    """Write a model's folder, or a model on the hub, to `out`, which must be new or empty.

    `torch_build` is the build of torch in an MLflow model's conda.yaml.
    """
    if torch_build not in get_args(BuildName):
        raise InputError(f"--torch_build cannot be {torch_build!r}. It takes {', '.join(get_args(BuildName))}.")
    if torch_build != "cpu" and format != "mlflow":
        raise InputError("--torch_build is for --format mlflow: an ONNX export runs without torch. Drop it.")
    if format not in get_args(Format):
        raise InputError(f"--format cannot be {format!r}. It takes {' or '.join(get_args(Format))}.")
    if int8 and format != "onnx":
        raise InputError("--int8 is for ONNX. Export with it first, then export that folder with --format mlflow.")
    with showing_messages():
        if format == "onnx":
            from ner_trainer.tasks.ner.export import export as write_onnx

            error = write_onnx(model_name(model), Path(out), int8=int8)
            log.info(f"Wrote {out}. At several shapes, its scores are within {error:.1e} of PyTorch's (relative).")
        else:
            from ner_trainer.serving.mlflow_model import write_mlflow_model

            write_mlflow_model(model_name(model), out, torch_build=torch_build)
            log.info(f"Wrote {out}, an MLflow model that maps the column text to JSON.")
