"""Run an exported folder on the CPU, with onnxruntime and tokenizers, and without torch or transformers."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ner_trainer.errors import InputError, first_line, require_extra
from ner_trainer.runtime.batching import (
    CPU_TOKENS,
    DEFAULT_MAX_LENGTH,
    GROUPED_BY_LENGTH,
    Arrays,
    MicroBatch,
    ModelConfig,
    ModelSize,
    Sizes,
)
from ner_trainer.tasks import EXPORTED_AS, saved_settings
from ner_trainer.tasks.ner.head import Codec, WindowScores, WordOutputs

GRAPH_FILE = "model.onnx"
INPUT_NAMES = ("input_ids", "attention_mask")
CPU_INFO = Path("/proc/cpuinfo")
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


@dataclass
class ExportedTokenizer:
    """A `FastTokenizer` that needs no transformers."""

    backend_tokenizer: Tokenizer
    pad_token_id: int | None
    unk_token_id: int | None
    model_max_length: int


class OnnxRuntime:
    """The `Runtime` of an exported model."""

    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None:
        self.kind = saved_settings(config)[EXPORTED_AS]
        if device not in (None, "cpu") or mixed_precision not in ("auto", "no"):
            raise InputError(
                f"{name} is an exported model, which runs on the CPU at the precision that it was exported in. "
                "Leave the device and mixed_precision unset, or name the model that it was exported from."
            )
        require_extra("onnxruntime", "onnx", f"The exported model {name}")
        with without_telemetry():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = _choose_thread_count()
            options.enable_mem_pattern = False  # a plan for each shape costs memory, and shapes seldom repeat
            # Without VNNI, x86's fastest int8 products saturate, which turns BERT's scores into noise.
            # With it they are exact, and onnxruntime's precaution would halve the speed.
            options.add_session_config_entry("session.x64quantprecision", "0" if _has_vnni() else "1")
            with _loading(name, GRAPH_FILE) as graph:
                self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._bytes = sum(file.stat().st_size for file in Path(name).glob(f"{GRAPH_FILE}*"))

    def size(self) -> ModelSize:
        """Return the size of the graph's files. Its number of parameters is not known."""
        return ModelSize(None, self._bytes)

    @staticmethod
    def load_tokenizer(name: str) -> ExportedTokenizer:
        """Load an exported folder's tokenizer, without transformers."""
        with _loading(name, "tokenizer.json") as path:
            backend = Tokenizer.from_file(str(path))
        with _loading(name, "tokenizer_config.json") as path:
            saved = json.loads(path.read_bytes())
            pad, unknown = (saved.get(f"{role}_token") for role in ("pad", "unk"))
            return ExportedTokenizer(
                backend,
                backend.token_to_id(pad) if pad else None,
                backend.token_to_id(unknown) if unknown else None,
                saved.get("model_max_length") or DEFAULT_MAX_LENGTH,
            )

    def score_windows(self, collate: Callable[[MicroBatch], Arrays], sizes: Sizes, codec: Codec) -> list[WindowScores]:
        """Run the graph on all windows, grouped by length. Return each window's scores for decoding."""
        scores: dict[int, WindowScores] = {}
        for micro_batch in GROUPED_BY_LENGTH.cut(range(len(sizes)), sizes, CPU_TOKENS):
            scores.update(zip(micro_batch.examples, map(codec.summarise, self(collate(micro_batch))), strict=True))
        return [scores[index] for index in range(len(sizes))]

    def __call__(self, inputs: Arrays) -> list[WordOutputs]:
        """Run the graph, and return an array of its words' outputs for each window."""
        ids, mask = (inputs[name] for name in INPUT_NAMES)
        if self.kind == "int8":  # activations are rounded by the range of all that runs together, padding included
            alone = (row[None, real] for row, real in zip(ids, mask > 0, strict=True))
            rows = [self._logits(row, np.ones_like(row))[0] for row in alone]
            logits = np.zeros((*ids.shape, rows[0].shape[-1]), np.float32)
            logits[mask > 0] = np.concatenate(rows)
        else:
            logits = self._logits(ids, mask)
        return np.split(logits.reshape(ids.size, -1)[inputs["word_slots"]], np.cumsum(inputs["word_counts"])[:-1])

    def _logits(self, *arrays: NDArray[np.int64]) -> NDArray[np.float32]:
        """Run the graph on input ids and an attention mask."""
        logits: NDArray[np.float32] = self.session.run(None, dict(zip(INPUT_NAMES, arrays, strict=True)))[0]
        return logits


def _has_vnni() -> bool:
    """Tell whether the CPU is known to have AVX-512 VNNI. Only Linux says."""
    return CPU_INFO.is_file() and b"avx512_vnni" in CPU_INFO.read_bytes()


def _choose_thread_count() -> int:
    """Choose the number of threads as torch does.

    onnxruntime's own default ignores OMP_NUM_THREADS, and the cores that a process may use.
    """
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


@contextmanager
def _loading(folder: str, file: str) -> Iterator[Path]:
    """Yield the path of an exported folder's file, and turn any failure inside the block into an InputError."""
    try:
        yield (path := Path(folder, file))
    except Exception as error:  # the errors of onnxruntime and tokenizers share no other base
        raise InputError(
            f"Cannot load {path}: {first_line(error).rstrip('.')}. "
            "Copy the whole exported folder to this machine, or export it again."
        ) from error


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Keep an onnxruntime that starts up inside the block from reporting its use to Microsoft."""
    was_unset = _NO_TELEMETRY not in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "1")
    try:
        yield
    finally:
        if was_unset:
            del os.environ[_NO_TELEMETRY]
