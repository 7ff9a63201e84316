"""`export`: a model as an ONNX folder, checked against PyTorch, and written whole or not at all."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ner_trainer.console import counted, log
from ner_trainer.errors import InputError, NerTrainerError, first_line, require_extra
from ner_trainer.manifest import Manifest
from ner_trainer.migrations import without_file_names
from ner_trainer.runtime.batching import Arrays, MicroBatch
from ner_trainer.runtime.kernels import BERT_FAMILY
from ner_trainer.runtime.packing import TorchRuntime, as_tensors, run_model
from ner_trainer.storage import whole_or_absent
from ner_trainer.tasks import EXPORTED_AS, record_settings
from ner_trainer.tasks.ner.head import WordOutputs, split_by_window
from ner_trainer.tasks.ner.model import load_saved_model
from ner_trainer.tasks.ner.onnx import BY_ROW, GRAPH_FILE, INPUT_NAMES, INT8_RANGES, OnnxRuntime, without_telemetry
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.span_decoding import ROPE_INV_FREQ, span_logits, split_outputs
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.tag_decoding import TAG_SCHEME, TagCodec
from ner_trainer.tasks.ner.windows import Windower, collate_windows

Logits = NDArray[np.float32]  # a row for each choice among labels
MAX_SAMPLED_WORDS = 16
# Opset 23 has an operator for attention, which onnxruntime runs as one kernel. Other families keep torch's default,
# since at 23 the exporter also rewrites rotary positions, and gets ModernBERT's wrong.
OPSETS = dict.fromkeys([*BERT_FAMILY, "distilbert"], 23)
# The error that is allowed in the labels' scores, as a share of their spread (both are root mean squares).
TOLERANCE = {"fp32": 1e-3, "int8": 0.25}
# Any rounding tips some entities that a model is unsure of. One has changed if its probability also moved this far.
MAX_PROBABILITY_SHIFT = 0.2
MAX_CHANGED_SHARE = 0.02  # of the entities that either model finds
CHANCE_CHANGES = 2  # allowed beyond that share, for a short text
MIN_ENTITIES = 30  # to judge by
ADVICE = {
    "fp32": "Nothing was written. Run this model in PyTorch.",
    "int8": "Nothing was written. Export without --int8.",
}
PROBE = "On 3 May , Ada Lovelace of the Royal Society left London for a meeting with Siemens in Berlin ."
# Sentences to check an int8 model on, where the user gives none.
TEMPLATES = (
    "{person} of {company} arrived in {place} on {date}.",
    "On {date}, a court in {place} ordered {company} to pay {amount} to {person}.",
    "{person}, who lives in {place}, has been treated for {disease} since {date}.",
    "{company} will spend {amount} on research into {disease}, {person} said.",
)
FILLERS = {
    "person": ("Maria Jensen", "Dr Kwame Mensah", "Li Wei", "Mr Novak", "Anna Schmidt", "Pedro García", "Priya Nair"),
    "company": ("Siemens", "the European Commission", "Marlin Engines Ltd", "Toyota", "the University of Leeds"),
    "place": ("Berlin", "New York", "Kenya", "São Paulo"),
    "date": ("3 May 2019", "Monday", "12/07/2021"),
    "amount": ("EUR 25,000", "$1.2 million"),
    "disease": ("breast cancer", "type 2 diabetes", "asthma"),
}
TEXTS_A_TEMPLATE = 12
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


def export(name: str, target: Path, *, int8: bool = False, texts: Sequence[str] = ()) -> float:
    """Export a model to the folder `target`. Return its largest error against PyTorch, as TOLERANCE measures it.

    The export must also find nearly the same entities as the original in `texts`, or for int8 in invented ones.
    """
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
            # Loaded again, since the predictor's fused layers take arguments that a graph does not have.
            _write_graph(name, load_saved_model(name, source.config), probes, draft / GRAPH_FILE, int8=int8)
        config = cast(PreTrainedConfig, source.config)
        settings, outputs, logits_of = {**source.settings, EXPORTED_AS: kind}, SPAN_OUTPUTS, _sample_span_logits
        if isinstance(source.codec, TagCodec):
            settings[TAG_SCHEME] = "iob1" if source.codec.decoder.iob1 else "iob2"
            outputs, logits_of = TAG_OUTPUTS, lambda outputs: outputs
        if int8:
            settings[INT8_RANGES] = BY_ROW
        record_settings(config, **settings)
        config.save_pretrained(draft)
        cast(PreTrainedTokenizerBase, source.windower.tokenizer).save_pretrained(draft)
        (draft / "README.md").write_text(CARD.format(kind=kind, outputs=outputs), encoding="utf-8")
        if (card := Path(name) / "README.md").is_file():
            (draft / "SOURCE.md").write_bytes(without_file_names(card.read_bytes()))
        Manifest.of(draft, "onnx").track([path.name for path in sorted(draft.iterdir())])

        exported = Predictor(str(draft))
        graph = cast(OnnxRuntime, exported.runtime)
        error = max(_check_error(source.runtime, graph, inputs, kind, logits_of) for inputs in probes)
        if texts or int8:
            _check_entities(source, exported, texts or _invent_texts(), kind)
        return error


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


def _write_graph(name: str, model: PreTrainedModel, probes: list[Arrays], path: Path, *, int8: bool) -> None:
    """Trace the model on the first probe, and save it as an ONNX graph that takes any batch size and length."""
    from ner_trainer.tasks.ner.quantization import find_smoothing, quantize  # it needs the onnx extra

    logits = _Logits(model).eval()
    example, *_, sentences = [[torch.from_numpy(it[key]) for key in INPUT_NAMES] for it in probes]
    try:
        program = torch.onnx.export(
            logits,
            tuple(example),
            input_names=INPUT_NAMES,
            output_names=["logits"],
            dynamic_shapes={key: {0: "batch", 1: "sequence"} for key in INPUT_NAMES},
            opset_version=OPSETS.get(model.config.model_type),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch.onnx cannot export {name}, a {model.config.model_type} model: "
            f"{first_line(error.__cause__ or error).rstrip('.')}. Run it in PyTorch, or train another kind of model."
        ) from error
    assert program is not None
    if int8:
        # The same channels are outliers in any text. A built-in one finds them, so the user's leaves no trace.
        quantize(program.model, find_smoothing(model, lambda: logits(*sentences)))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    program.save(path)  # from 1.5 GiB on, the weights go into model.onnx.data


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which warns of its own internals. `_check_error` judges the result."""
    disabled = logging.getLogger().manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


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
    advice = ADVICE[kind]
    expected = np.concatenate(list(map(logits_of, source(as_tensors(inputs)))))
    try:
        outputs = exported(inputs)
    except Exception as failure:  # onnxruntime's errors share no other base
        raise NerTrainerError(f"The export fails on {shape} subwords: {first_line(failure)} {advice}") from failure
    found = np.concatenate(list(map(logits_of, split_by_window(outputs, inputs["word_counts"]))))
    error = float(np.sqrt((found - expected).var(-1).mean() / expected.var(-1).mean()))
    if not error <= TOLERANCE[kind]:  # so that NaN fails too
        raise NerTrainerError(
            f"On {shape} subwords, the export's scores differ from PyTorch's by {error:.1%}. {advice}"
        )
    return error


def _invent_texts() -> list[str]:
    """Fill the templates with names, dates, amounts and diseases."""
    return [
        template.format_map({slot: values[number % len(values)] for slot, values in FILLERS.items()})
        for template in TEMPLATES
        for number in range(TEXTS_A_TEMPLATE)
    ]


def _check_entities(source: Predictor, exported: Predictor, texts: Sequence[str], kind: str) -> None:
    """Tag the texts with both models. Log how far they agree, and raise if too many of their entities differ."""
    entities = differing = changed = 0
    for (_, expected), (_, found) in zip(source.read_texts(texts), exported.read_texts(texts), strict=True):
        entities += len(expected.entities | found.entities)
        for span in expected.entities.keys() ^ found.entities.keys():
            differing += 1
            changed += abs(expected.probability(span) - found.probability(span)) > MAX_PROBABILITY_SHIFT
    outcome = (
        f"The export and the original agree on {entities - differing:,} of the {counted(entities, 'entity')} that "
        f"they find in {counted(len(texts), 'text')}"
    )
    if changed > MAX_CHANGED_SHARE * entities + CHANCE_CHANGES:
        raise NerTrainerError(
            f"{outcome}, and clearly disagree on {changed:,}, which is over {MAX_CHANGED_SHARE:.0%}. {ADVICE[kind]}"
        )
    outcome += f", and clearly disagree on {changed:,}." if differing else "."
    if entities < MIN_ENTITIES:
        log.warning(f"{outcome} That is too few to judge by: pass text with more entities as --check_file.")
    else:
        log.info(outcome)
