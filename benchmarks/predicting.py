"""Measure how fast `Tagger` is in each runtime, against a release of ours and the usual other ways to tag.

Each contender has a process of its own, in alternation. None is timed while it imports, loads its model or warms up.
The documents are the same sentences, joined 50 at a time. The OpenVINO loop needs `pip install --no-deps openvino`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import ratios, run_python, spread

WARM_UP_TEXTS = 16
SENTENCES_IN_A_DOCUMENT = 50
PIPELINE_BATCH_SIZES = {"cpu": 4, "cuda": 128}  # on a CPU, the best of 1 to 128
BARE_BATCH_TOKENS = 1024


class Row(NamedTuple):
    title: str
    loader: str = "tagger"
    export: str | None = None
    released: bool = False
    baseline: str = "torch"


ROWS = {
    "pipeline": Row("transformers' `pipeline`", "pipeline"),
    "released": Row("PyTorch, released", released=True),
    "torch": Row("PyTorch", baseline="released"),
    "fp32": Row("ONNX, fp32", export="fp32"),
    "openvino": Row("A bare OpenVINO loop over that graph", "openvino", "fp32", baseline="int8"),
    "released_int8": Row("ONNX, int8, released", export="int8", released=True),
    "int8": Row("ONNX, int8", export="int8", baseline="released_int8"),
}


def load_tagger(model):
    from ner_trainer import Tagger

    return Tagger.from_pretrained(model)


def load_pipeline(model):
    import torch
    from transformers import pipeline

    from ner_trainer.runtime.devices import DTYPES, native_precision

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = DTYPES[native_precision(device)]
    tag = pipeline("token-classification", model, aggregation_strategy="first", dtype=dtype, device=device)
    return lambda texts: tag(texts, batch_size=PIPELINE_BATCH_SIZES[device.type])


def load_openvino(model):
    """Return a loop that tokenizes, sorts by length and runs the graph. It decodes nothing."""
    sys.modules["openvino_telemetry"] = None
    import openvino
    from tokenizers import Tokenizer

    graph = openvino.Core().compile_model(f"{model}/model.onnx", "CPU")
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")

    def run(texts):
        rows = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts)), key=len, reverse=True)
        while rows:
            length = len(rows[0])
            batch, rows = rows[: BARE_BATCH_TOKENS // length], rows[BARE_BATCH_TOKENS // length :]
            ids = np.array([row + [0] * (length - len(row)) for row in batch])
            graph([ids, (np.arange(length) < [[len(row)] for row in batch]).astype(np.int64)])

    return run


LOADERS = {"tagger": load_tagger, "pipeline": load_pipeline, "openvino": load_openvino}


def time_contender(loader, model, file):
    """Return the seconds for the sentences and, for a `Tagger`, for the documents and for a lone sentence."""
    tag, sentences = LOADERS[loader](model), json.loads(Path(file).read_text())
    starts = range(0, len(sentences), SENTENCES_IN_A_DOCUMENT)
    documents = [" ".join(sentences[start : start + SENTENCES_IN_A_DOCUMENT]) for start in starts]
    tag(sentences[:WARM_UP_TEXTS])

    def seconds_for(*calls):
        started = time.perf_counter()
        for texts in calls:
            tag(texts)
        return (time.perf_counter() - started) / len(calls)

    found = {"sentences": seconds_for(sentences)}
    if loader == "tagger":
        found |= {"documents": seconds_for(documents), "lone": seconds_for(*sentences[:WARM_UP_TEXTS])}
    return found


def int8_ceiling(model, sentences):
    """Return the sentences a second if the layers' int8 products were all there is, on every core at their best."""
    import onnx
    import onnxruntime
    from tokenizers import Tokenizer

    graph, cores, rows = onnx.load(f"{model}/model.onnx").graph, os.cpu_count(), 512
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    matrices = [shapes[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    width, columns = max(matrices, key=lambda shape: shape[1])
    product = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        product (uint8[{rows}, {width}] x) => (int32[{rows}, {columns}] y) {{ y = MatMulInteger (x, w) }}""")
    product.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((width, columns), np.int8), "w"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, best = onnxruntime.InferenceSession(product.SerializeToString(), options), 0
    inputs = [{"x": np.ones((rows, width), np.uint8)}] * (20 * cores)
    for _ in range(5):
        started = time.perf_counter()
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda feed: session.run(None, feed)[0].size, inputs))
        best = max(best, len(inputs) * rows * width * columns / (time.perf_counter() - started))
    subwords = sum(map(len, Tokenizer.from_file(f"{model}/tokenizer.json").encode_batch(sentences)))
    return best / sum(map(np.prod, matrices)) * len(sentences) / subwords


def print_table(rounds, sentences):
    """Print each contender's words a second, and its speed as a multiple of its baseline's and of PyTorch's."""
    words = sum(len(sentence.split()) for sentence in sentences)
    print(f"\n{len(sentences):,} sentences, {words:,} words. Each cell is the median of the rounds, and their range.\n")
    print("| | Words/s | x PyTorch | Against | Sentences | Documents | A lone sentence, ms |\n" + "|---" * 7 + "|")

    def seconds(name, kind):
        return [found[name][kind] for found in rounds if kind in found.get(name, {})]

    def lead(name, baseline, kind):
        own, other = seconds(name, kind), seconds(baseline, kind)
        return ratios(other, own) if own and other else ""

    for name in rounds[0]:
        row, lone = ROWS[name], [1000 * it for it in seconds(name, "lone")]
        cells = [row.title, spread((words / it for it in seconds(name, "sentences")), ",.0f")]
        cells += [lead(name, "torch", "sentences"), row.baseline]
        cells += [lead(name, row.baseline, kind) for kind in ("sentences", "documents")]
        print("| " + " | ".join([*cells, spread(lone, ".0f") if lone else ""]) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="Labelled sentences.")
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--release", type=Path, help="A checkout of an earlier release, for the rows that need one.")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="Of the contenders.")
    parser.add_argument("--every", type=int, default=1, help="Time only every Nth sentence.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scores", action="store_true", help="Also score the exports on the whole file.")
    parser.add_argument("--work", type=Path, help="Keep the exports here, and take those that are there.")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from ner_trainer import evaluate, read_corpus

    rows = {name: ROWS[name] for name in options.only if options.release or not ROWS[name].released}
    sentences = [" ".join(words) for words in read_corpus(options.file)[:: options.every]["tokens"]]
    variables = {name: {"PYTHONPATH": str(options.release)} if row.released else {} for name, row in rows.items()}
    with tempfile.TemporaryDirectory() as scratch:
        (texts := Path(scratch, "texts.json")).write_text(json.dumps(sentences))
        models = dict.fromkeys(rows, options.model)
        for name, row in rows.items():
            if row.export:
                models[name] = (options.work or Path(scratch)) / f"{'released_' * row.released}{row.export}"
                if not models[name].exists():
                    run_python(__file__, "export", options.model, models[name], row.export, variables=variables[name])

        rounds, ceilings = [], []
        for number in range(options.rounds):
            rounds.append({})
            for name, row in rows.items():
                found = run_python(__file__, "time", row.loader, models[name], texts, variables=variables[name])
                rounds[-1][name] = found
                print(f"round {number}, {name}: {found}", flush=True)
            if "int8" in rows:
                ceilings.append(len(sentences) / int8_ceiling(models["int8"], sentences))
        if rounds:
            print_table(rounds, sentences)
        if ceilings:
            print(f"\nint8 reaches {ratios(ceilings, (it['int8']['sentences'] for it in rounds))} of its ceiling.")
        for name in ("fp32", "int8") if options.scores else ():
            print(f"F1 in {name}: {100 * evaluate(models[name], options.file)['f1']:.2f}", flush=True)


def export(model, out, kind):
    import ner_trainer

    ner_trainer.export(model, out, int8=kind == "int8")


if __name__ == "__main__":
    if step := {"time": time_contender, "export": export}.get(sys.argv[1] if sys.argv[1:] else None):
        print(json.dumps(step(*sys.argv[2:])))
    else:
        main()
