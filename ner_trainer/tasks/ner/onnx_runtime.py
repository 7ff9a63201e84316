"""Run an exported model's forward pass in onnxruntime, on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ner_trainer.errors import InputError, first_line, require_extra
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.predicting import CPU_TOKENS
from ner_trainer.tasks.ner.tagging.head import WordScores

EXPORTED_AS = "onnx"  # the key in an exported model's settings; its value is "fp32" or "int8"
GRAPH_FILE = "model.onnx"
INPUT_NAMES = ("input_ids", "attention_mask")
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


class OnnxRuntime:
    device, max_tokens = torch.device("cpu"), CPU_TOKENS

    def __init__(self, name: str, kind: str, device: str | None = None, mixed_precision: str = "auto") -> None:
        self.kind = kind
        if device not in (None, "cpu") or mixed_precision not in ("auto", "no"):
            raise InputError(
                f"{name} is an exported model, which runs on the CPU at the precision that it was exported in. "
                "Leave the device and mixed_precision unset, or name the model that it was exported from."
            )
        require_extra("onnxruntime", "onnx", f"The exported model {name}")
        with without_telemetry():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()  # so that OMP_NUM_THREADS holds here too
            graph = Path(name) / GRAPH_FILE
            try:
                self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
            except Exception as error:  # onnxruntime's errors share no other base
                raise InputError(
                    f"Cannot load {graph}: {first_line(error).rstrip('.')}. "
                    "Copy the whole exported folder to this machine, or export it again."
                ) from error

    def __call__(self, inputs: Inputs) -> list[WordScores]:
        ids, mask = (inputs[name].numpy() for name in INPUT_NAMES)
        if self.kind == "int8":  # activations are rounded by the range of all that runs together, padding included
            alone = (row[None, real] for row, real in zip(ids, mask > 0, strict=True))
            rows = [self._logits(row, np.ones_like(row))[0] for row in alone]
            logits = np.zeros((*ids.shape, rows[0].shape[-1]), np.float32)
            logits[mask > 0] = np.concatenate(rows)
        else:
            logits = self._logits(ids, mask)
        scores = torch.from_numpy(logits).flatten(0, 1)[inputs["word_slots"]].log_softmax(-1).numpy()
        return np.split(scores, np.cumsum(inputs["word_counts"].tolist())[:-1])

    def _logits(self, *arrays: NDArray[np.int64]) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self.session.run(None, dict(zip(INPUT_NAMES, arrays, strict=True)))[0]
        return logits


@contextmanager
def without_telemetry() -> Iterator[None]:
    """onnxruntime reports its use to Microsoft, unless this variable is set when it starts up."""
    was_unset = _NO_TELEMETRY not in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "1")
    try:
        yield
    finally:
        if was_unset:
            del os.environ[_NO_TELEMETRY]
