"""Run an exported folder on the CPU, with onnxruntime and tokenizers, and without torch or transformers."""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from ner_trainer.errors import InputError, first_line, require_extra
from ner_trainer.runtime.batching import (
    DEFAULT_MAX_LENGTH,
    GROUPED_BY_LENGTH,
    Arrays,
    Collate,
    Cut,
    MicroBatch,
    ModelConfig,
    ModelSize,
    Sizes,
    cut_by_equal_length,
)
from ner_trainer.tasks import EXPORTED_AS, saved_settings
from ner_trainer.tasks.ner.head import Codec, WindowScores, WordOutputs

GRAPH_FILE = "model.onnx"
INPUT_NAMES = ("input_ids", "attention_mask")
INT8_RANGES, BY_ROW = "int8_ranges", "row"  # the setting of an export in which each subword is rounded by its own range
SLOW_FUSION = "SkipLayerNormFusion"  # its kernel takes four times as long as the addition and the norm that it replaces
TOKENS_PER_THREAD = 128  # in a micro-batch: more are no faster, and bring more padding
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
        settings = saved_settings(config)
        kind = settings[EXPORTED_AS]
        if device not in (None, "cpu") or mixed_precision not in ("auto", "no"):
            raise InputError(
                f"{name} is an exported model, which runs on the CPU at the precision that it was exported in. "
                "Leave the device and mixed_precision unset, or name the model that it was exported from."
            )
        require_extra("onnxruntime", "onnx", f"The exported model {name}")
        # In int8, padding would change the last bits of attention, and rounding would amplify that.
        self.cut: Cut = cut_by_equal_length if kind == "int8" else GROUPED_BY_LENGTH.cut
        # Up to release 8d6dfc4, int8 rounded by the range of all that ran together, and its products could saturate.
        is_early_int8 = kind == "int8" and settings.get(INT8_RANGES) != BY_ROW
        # Much of an int8 graph is short passes over activations, which threads share badly. So several workers run a
        # micro-batch each, and half the cores are threads that help any of them, or a lone text.
        cores = _choose_thread_count()
        threads = max(1, cores // 2) if kind == "int8" else cores
        self.workers = cores - threads + 1
        self.max_tokens = 1 if is_early_int8 else TOKENS_PER_THREAD * max(2, threads)
        with without_telemetry():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            options.enable_mem_pattern = False  # a plan for each shape costs memory, and shapes seldom repeat
            if is_early_int8 and not _has_vnni():  # with VNNI nothing saturates, and this would halve the speed
                options.add_session_config_entry("session.x64quantprecision", "1")
            skipped = [] if is_early_int8 else [SLOW_FUSION]  # another kernel would change how that export rounds
            with _loading(name, GRAPH_FILE) as graph:
                self.session = onnxruntime.InferenceSession(
                    graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=skipped
                )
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

    @contextmanager
    def running(self, collate: Collate, sizes: Sizes, codec: Codec) -> Iterator[Callable[[], list[WindowScores]]]:
        """Run the graph on all windows, in other threads. Yield a function that waits for their scores."""

        def score(micro_batch: MicroBatch) -> list[WindowScores]:
            inputs = collate(micro_batch)
            return codec.summarise(self(inputs), inputs["word_counts"])

        def wait() -> list[WindowScores]:
            examples = (index for micro_batch in micro_batches for index in micro_batch.examples)
            scores = dict(zip(examples, chain.from_iterable(results), strict=True))
            return [scores[index] for index in range(len(sizes))]

        micro_batches, pool = self.cut(range(len(sizes)), sizes, self.max_tokens), ThreadPoolExecutor(self.workers)
        try:
            results = pool.map(score, micro_batches)
            yield wait
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, only what has begun is finished

    def __call__(self, inputs: Arrays) -> WordOutputs:
        """Run the graph, and return its outputs for all the words."""
        [logits] = self.session.run(None, {name: inputs[name] for name in INPUT_NAMES})
        outputs: WordOutputs = logits.reshape(-1, logits.shape[-1])[inputs["word_slots"]]
        return outputs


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
