"""A model's ONNX and int8 exports against PyTorch, on the CPU: F1, agreement and speed on a labelled file."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import ratios, spread

from ner_trainer import read_corpus
from ner_trainer.runtime.devices import native_precision
from ner_trainer.runtime.platform import keep_freed_memory
from ner_trainer.tasks.ner.export import export
from ner_trainer.tasks.ner.tagger import Predictor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    corpus = read_corpus(options.file)
    keep_freed_memory()
    predictors = {"PyTorch, fp32": Predictor(options.model, "cpu", mixed_precision="no")}
    if native_precision(torch.device("cpu")) == "bf16":
        predictors["PyTorch, bf16"] = Predictor(options.model, "cpu", mixed_precision="bf16")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("fp32", "int8"):
            export(options.model, Path(folder, kind), int8=kind == "int8")
            predictors[f"ONNX, {kind}"] = Predictor(f"{folder}/{kind}")

    speeds, spans, f1 = {name: [] for name in predictors}, {}, {}
    for _ in range(options.rounds):
        for name, predictor in predictors.items():
            started = time.perf_counter()
            examples, predictions = predictor.predict(corpus)
            speeds[name].append(len(corpus) / (time.perf_counter() - started))
            spans[name] = [reading.entities.keys() for reading in examples.readings(predictions)]
            f1[name] = 100 * examples.score(predictions)["f1"]
    print(f"| | F1 | Sentences of {len(corpus):,} that differ | Sentences/s | x PyTorch, fp32 |\n" + "|---" * 5 + "|")
    for name, own in speeds.items():
        differ = sum(found != expected for found, expected in zip(spans[name], spans["PyTorch, fp32"], strict=True))
        print(f"| {name} | {f1[name]:.2f} | {differ} | {spread(own, '.0f')} | {ratios(own, speeds['PyTorch, fp32'])} |")


if __name__ == "__main__":
    main()
