"""Peak resident memory and seconds to the first answer, of a fresh process with a Tagger: PyTorch and ONNX. Linux."""

import argparse
import tempfile
import time
from pathlib import Path

from harness import run_python, spread

import ner_trainer
from ner_trainer.tasks.ner.export import export

# The process that is measured imports only what a user's would.
TAGGING = """
import json, sys, time
from ner_trainer import Tagger

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

model, *sentences = sys.argv[1:]
tagger = Tagger.from_pretrained(model, device="cpu", mixed_precision="no")
tagger("Ada Lovelace lived in London.")
answered, peaks = time.time(), [peak()]
if sentences:
    tagger(sentences)
    peaks.append(peak())
    tagger("the " * 800)  # one sentence that fills two windows of 512 subwords
    peaks.append(peak())
print(json.dumps([answered, peaks]))
"""


def measure(model, sentences):
    started = time.time()
    answered, peaks = run_python("-c", TAGGING, model, *sentences, variables={"HF_HUB_OFFLINE": "1"})
    return answered - started, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    corpus = ner_trainer.read_corpus(Path(ner_trainer.__file__).with_name("sample") / "test.csv")
    sentences = [" ".join(words) for words in corpus["tokens"]]
    peaks_at = f"Peak MB by then | After {len(sentences)} sentences | After full windows"
    print(f"| Model | Runtime | model.onnx, MB | First answer, s | {peaks_at} |\n" + "|---" * 7 + "|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            contenders = {"PyTorch, fp32": model}
            for kind in ("fp32", "int8"):
                contenders[f"ONNX, {kind}"] = Path(folder, kind)
                export(model, Path(folder, kind), int8=kind == "int8")
            runs = {name: [] for name in contenders}
            for number in range(options.rounds):
                for name, path in contenders.items():
                    runs[name].append(measure(path, [] if number else sentences))  # memory hardly varies
            for name, path in contenders.items():
                size = "" if path == model else f"{(path / 'model.onnx').stat().st_size / 1e6:.1f}"
                seconds, peaks = zip(*runs[name], strict=True)
                cells = [model, name, size, spread(seconds), *(f"{peak:.0f}" for peak in peaks[0])]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
