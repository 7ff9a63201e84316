"""`export`: a model as an ONNX folder, checked against PyTorch, and written whole or not at all."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ner_trainer.errors import InputError, NerTrainerError, first_line, require_extra
from ner_trainer.manifest import Manifest
from ner_trainer.migrations import without_file_names
from ner_trainer.runtime.batching import Arrays, MicroBatch
from ner_trainer.runtime.packing import TorchRuntime, as_tensors, run_model
from ner_trainer.storage import whole_or_absent
from ner_trainer.tasks import EXPORTED_AS, record_settings
from ner_trainer.tasks.ner.head import WordOutputs
from ner_trainer.tasks.ner.onnx import GRAPH_FILE, INPUT_NAMES, OnnxRuntime, without_telemetry
from ner_trainer.tasks.ner.span_decoding import ROPE_INV_FREQ, span_logits, split_outputs
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.tag_decoding import TAG_SCHEME, TagCodec
from ner_trainer.tasks.ner.tagger import Predictor
from ner_trainer.tasks.ner.windows import Windower, collate_windows

Logits = NDArray[np.float32]  # a row for each choice among labels
MAX_SAMPLED_WORDS = 16
MAX_GRAPH_BYTES = 1.5 * 2**30  # in one file, with a margin below protobuf's 2 GB
# The error that is allowed in the labels' scores, as a share of their spread (both are root mean squares).
TOLERANCE = {"fp32": 1e-3, "int8": 0.25}
PROBE = "On 3 May , Ada Lovelace of the Royal Society left London for a meeting with Siemens in Berlin ."
CARD = """# A named-entity model, exported to ONNX ({kind})

```python
from ner_trainer import Tagger

Tagger.from_pretrained("path/to/this/folder")("Ada Lovelace lived in London.")
```

`model.onnx` maps `input_ids` and `attention_mask` to `logits`. {outputs}
`SOURCE.md`, if it is here, is the card of the PyTorch model, whose scores are not this export's.
"""
TAG_OUTPUTS = "Read a word's label at its first subword; `config.json` names the labels."
SPAN_OUTPUTS = "They are the vectors of a span head, which `Tagger` pairs into entities."


def export(name: str, target: Path, *, int8: bool = False) -> float:
    """Export a model to the folder `target`. Return its largest error against PyTorch, as TOLERANCE measures it."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx", "Exporting")
    with whole_or_absent(target) as draft, without_telemetry():
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise InputError(f"{target} exists, and is not an empty folder. Delete it, or name another.")
        draft.mkdir()
        source = Predictor(name, "cpu", mixed_precision="no")
        if not isinstance(source.runtime, TorchRuntime):
            raise InputError(f"{name} is an exported model already. Name the model that it was exported from.")
        kind, probes = "int8" if int8 else "fp32", _make_probes(source.windower)
        with _quietly():
            # A large graph keeps its weights in a second file, which an int8 export must not carry along.
            graph = (draft.parent if int8 else draft) / GRAPH_FILE
            _write_graph(name, source.runtime.model, probes[0], graph)
            if int8:
                _quantize(graph, draft / GRAPH_FILE)
        config = cast(PreTrainedConfig, source.config)
        settings, outputs, logits_of = {**source.settings, EXPORTED_AS: kind}, SPAN_OUTPUTS, _sample_span_logits
        if isinstance(source.codec, TagCodec):
            settings[TAG_SCHEME] = "iob1" if source.codec.decoder.iob1 else "iob2"
            outputs, logits_of = TAG_OUTPUTS, lambda outputs: outputs
        record_settings(config, **settings)
        config.save_pretrained(draft)
        cast(PreTrainedTokenizerBase, source.windower.tokenizer).save_pretrained(draft)
        (draft / "README.md").write_text(CARD.format(kind=kind, outputs=outputs), encoding="utf-8")
        if (card := Path(name) / "README.md").is_file():
            (draft / "SOURCE.md").write_bytes(without_file_names(card.read_bytes()))
        Manifest.of(draft, "onnx").track([path.name for path in sorted(draft.iterdir())])

        exported = OnnxRuntime(str(draft), config, "cpu", "no")
        return max(_check_error(source.runtime, exported, inputs, kind, logits_of) for inputs in probes)


def _make_probes(windower: Windower) -> list[Arrays]:
    """Make batches of several shapes, with and without padding, from one word to a full window."""
    words, full = PROBE.split(), windower.max_length
    probes = []
    for lengths in ([12, 5], [1], [len(words)], [full], [full, 40, 3], list(range(2, 19))):
        sentences = [(words * full)[start : start + length] for start, length in enumerate(lengths)]
        windows = [first for first, *_ in windower(map(Passage.of_words, sentences))]
        shape = MicroBatch([[row] for row in range(len(lengths))], max(len(window.input_ids) for window in windows))
        probes.append(collate_windows(windows, shape, windower.pad_id))
    return probes


class _Logits(torch.nn.Module):
    """The model as it is exported: from input ids and an attention mask to logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return run_model(self.model, {"input_ids": input_ids, "attention_mask": attention_mask})


def _write_graph(name: str, model: PreTrainedModel, example: Arrays, path: Path) -> None:
    """Trace the model on `example`, and save it as an ONNX graph that takes any batch size and length."""
    try:
        program = torch.onnx.export(
            _Logits(model).eval(),
            tuple(torch.from_numpy(example[key]) for key in INPUT_NAMES),
            input_names=INPUT_NAMES,
            output_names=["logits"],
            dynamic_shapes={key: {0: "batch", 1: "sequence"} for key in INPUT_NAMES},
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch.onnx cannot export {name}, a {model.config.model_type} model: "
            f"{first_line(error.__cause__ or error).rstrip('.')}. Run it in PyTorch, or train another kind of model."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    program.save(path)  # from 1.5 GiB on, the weights go into model.onnx.data


def _quantize(source: Path, target: Path) -> None:
    """Write a copy of the graph with int8 weights."""
    from onnxruntime.quantization import quantize_dynamic

    int8_bytes = sum(path.stat().st_size for path in source.parent.glob(f"{source.name}*")) / 4
    quantize_dynamic(source, target, per_channel=True, use_external_data_format=int8_bytes > MAX_GRAPH_BYTES)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter and the quantizer, which warn of their own internals. `_check_error` judges the result."""
    root = logging.getLogger()
    disabled, handlers = root.manager.disable, root.handlers[:]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers  # the quantizer configures the root logger


def _sample_span_logits(outputs: WordOutputs) -> Logits:
    """Return the logits of the spans between a sample of the words, each with a zero for "no entity".

    They are compared in place of the words' vectors, among which an error that decides an entity is small.
    """
    words = outputs[:: 1 + len(outputs) // MAX_SAMPLED_WORDS]
    first, last = np.triu_indices(len(words))
    logits = span_logits(*split_outputs(words), np.arange(len(words))[:, None] * ROPE_INV_FREQ, np)
    return np.pad(logits[first, :, last], ((0, 0), (0, 1)))


def _check_error(
    source: TorchRuntime, exported: OnnxRuntime, inputs: Arrays, kind: str, logits_of: Callable[[WordOutputs], Logits]
) -> float:
    """Return the export's error against PyTorch on one batch, and raise if it exceeds TOLERANCE."""
    shape = " x ".join(map(str, inputs["input_ids"].shape))
    advice = "Nothing was written. " + ("Export without --int8." if kind == "int8" else "Run this model in PyTorch.")
    expected = np.concatenate(list(map(logits_of, source(as_tensors(inputs)))))
    try:
        found = np.concatenate(list(map(logits_of, exported(inputs))))
    except Exception as failure:  # onnxruntime's errors share no other base
        raise NerTrainerError(f"The export fails on {shape} subwords: {first_line(failure)} {advice}") from failure
    error = float(np.sqrt((found - expected).var(-1).mean() / expected.var(-1).mean()))
    if not error <= TOLERANCE[kind]:  # so that NaN fails too
        raise NerTrainerError(
            f"On {shape} subwords, the export's scores differ from PyTorch's by {error:.1%}. {advice}"
        )
    return error
