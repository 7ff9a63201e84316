"""What a step costs the host, which is what bounds a fast GPU: operations, reads of a device's values, and time.

The model is BERT with 12 layers of width 8. What only a CPU has is off for both: our CPU kernels, and oneDNN.
There is no dropout, so that attention is one operation, as on a GPU.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch
from contenders import CONTENDERS
from harness import ratios, run_python, spread
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer, BertConfig, BertModel

from ner_trainer import read_corpus
from ner_trainer.engine import ddp
from ner_trainer.engine import model as engine_model

TITLES = {"trainer": "`Trainer`, tuned", "library": "ner_trainer"}
COUNTED_STEPS, TIMED_STEPS = 10, 100
counts = Counter()


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        counts["operations"] += func.namespace == "aten" and not is_view
        counts["reads"] += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """Those that a CPU's tensors serve without any operation."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        counts["reads"] += func in (torch.Tensor.tolist, torch.Tensor.numpy) and args[0].is_floating_point()
        return func(*args, **(kwargs or {}))


class Steps:
    """Takes the place of the contenders' clock."""

    def __init__(self):
        self.marks = []

    def step(self, _):
        self.marks.append((time.perf_counter(), Counter(counts)))

    def stop(self):
        (_, before), (_, after) = self.marks[1], self.marks[-1]
        self.found = {name: (after[name] - before[name]) / (len(self.marks) - 2) for name in ("operations", "reads")}
        self.found["speed"] = 1 / statistics.median(end - start for (start, _), (end, _) in pairwise(self.marks))


def run_contender(name, settings):
    torch.set_num_threads(1)  # as one thread queues all of a GPU's work
    torch.backends.mkldnn.enabled = False
    engine_model.tune_model = ddp.add_embedding_gradients_in_place = lambda *_: None
    options, steps = argparse.Namespace(**settings), Steps()
    if options.counted:
        with Operations(), Reads():
            CONTENDERS[name](options, steps)
    else:
        CONTENDERS[name](options, steps)
    print(json.dumps(steps.found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-cased")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        run_contender(options.contender[0], json.loads(options.contender[1]))
        return
    sentences = read_corpus(options.train_file).select_columns(["tokens", "ner_tags"]).to_list()
    with tempfile.TemporaryDirectory() as folder:
        (tokenizer := AutoTokenizer.from_pretrained(options.tokenizer)).save_pretrained(folder)
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": len(tokenizer)}
        BertModel(BertConfig(**shape, hidden_dropout_prob=0, attention_probs_dropout_prob=0)).save_pretrained(folder)

        def measure(name, precision, steps, words=None, counted=False):
            settings = {"model": folder, "batch_size": 32, "batches_grouped": 26, "seed": 0, "compiled": False}
            for option, part in (("train_file", sentences[: 32 * steps]), ("validation_file", sentences[-8:])):
                rows = ({key: value[:words] for key, value in sentence.items()} for sentence in part)
                settings[option] = f"{folder}/{option}.jsonl"
                Path(settings[option]).write_text("".join(json.dumps(row) + "\n" for row in rows))
            settings |= {"mixed_precision": precision, "counted": counted}
            return run_python(__file__, options.train_file, "--contender", name, json.dumps(settings))

        print("| | " + " | ".join(TITLES.values()) + " | Ratio |\n|---|---|---|---|")
        for precision, title in (("bf16", "bf16"), ("no", "fp32")):
            theirs, ours = (measure(name, precision, COUNTED_STEPS, counted=True) for name in TITLES)
            for key, what in (("operations", "Operations that are not views"), ("reads", "Reads of a value")):
                print(f"| {what}, {title} | {theirs[key]:,.1f} | {ours[key]:,.1f} | |", flush=True)
        for words, title in ((None, "Steps/s, fp32"), (2, "The same, two words a sentence")):
            rounds = [
                [measure(name, "no", TIMED_STEPS, words)["speed"] for name in TITLES] for _ in range(options.rounds)
            ]
            theirs, ours = zip(*rounds, strict=True)
            print(f"| {title} | {spread(theirs, '.1f')} | {spread(ours, '.1f')} | {ratios(ours, theirs)} |", flush=True)


if __name__ == "__main__":
    main()
