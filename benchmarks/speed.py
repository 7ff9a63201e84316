"""Training speed and memory against the usual ways to train, on the same sentences, in alternation.

On a machine with several GPUs, choose one with CUDA_VISIBLE_DEVICES.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from harness import ratios, run_python, spread
from transformers import AutoConfig, AutoModel

from ner_trainer import read_corpus
from ner_trainer.runtime.devices import DTYPES, native_precision
from ner_trainer.runtime.platform import KERNEL_CACHES, MAX_CACHED_KERNELS

# What our command line sets for itself, as anyone can give it to any program.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    **dict.fromkeys(KERNEL_CACHES, str(MAX_CACHED_KERNELS)),
}


class Row(NamedTuple):
    title: str
    contender: str
    compiled: bool = False
    variables: dict | None = None


ROWS = {
    "padded": Row("Plain loop, padded to 512", "padded"),
    "plain": Row("Plain loop, dynamic padding", "plain"),
    "trainer": Row("`Trainer`, tuned", "trainer"),
    "allocator": Row("`Trainer`, with our allocator", "trainer", variables=ALLOCATOR),
    "borrowing": Row("`Trainer`, with our allocator, compiled", "trainer", compiled=True, variables=ALLOCATOR),
    "released": Row("The release's command line", "command"),
    "library": Row("ner_trainer, `train()`", "library"),
    "command": Row("ner_trainer, command line", "command"),
    "compiled": Row("ner_trainer, `--torch_compile`", "command", compiled=True),
}
HELD_OUT = 128  # sentences


def ceiling(model_name, device, precision):
    """Tokens a second if the weights' products, 6 operations a weight, were all there is and ran at their best rate."""
    config = AutoConfig.from_pretrained(model_name)
    with torch.device("meta"):
        layers = AutoModel.from_config(config).named_parameters()
    weights = sum(
        p.numel() for name, p in layers if not any(part in name for part in ("embed", "pooler", "wte", "wpe"))
    )
    best, width = 0, config.hidden_size
    for rows in (1024, 4096) if device.type == "cpu" else (4096, 32768):
        for columns in (width, 4 * width):
            left, right = (torch.randn(n, width, device=device, dtype=DTYPES[precision]) for n in (rows, columns))
            for _ in range(5):
                started = time.perf_counter()
                float([left @ right.T for _ in range(4)][-1][0, 0])  # float() waits for the device
                best = max(best, 4 * 2 * rows * width * columns / (time.perf_counter() - started))
    return best / (6 * weights)


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--mixed_precision", default=native_precision(device))
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=26 if device.type == "cpu" else 200, help="At most an epoch.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="Of the contenders.")
    parser.add_argument("--untraced", action="store_true", help="On a CPU, skip the runs that count tensor memory.")
    parser.add_argument("--release", type=Path, help="A checkout of an earlier release, for the row that needs one.")
    options = parser.parse_args()
    options.only = [name for name in options.only if options.release or name != "released"]
    release = vars(options).pop("release")
    corpus = read_corpus(options.train_file).select_columns(["tokens", "ner_tags"])
    grouped = max(1, min(len(corpus) // (4 * options.batch_size), 50))  # what Trainer chooses on the whole corpus

    def measure(name, seed, traced=False):
        row, shuffled = ROWS[name], corpus.shuffle(seed, keep_in_memory=True).to_list()
        files = {
            "train_file": shuffled[HELD_OUT:][: options.steps * options.batch_size],
            "validation_file": shuffled[:HELD_OUT],
        }
        with tempfile.TemporaryDirectory() as folder:
            settings = vars(options) | {"seed": seed, "traced": traced, "compiled": row.compiled}
            settings |= {option: f"{folder}/{option}.jsonl" for option in files} | {"batches_grouped": grouped}
            for option, sentences in files.items():
                Path(settings[option]).write_text("".join(json.dumps(item) + "\n" for item in sentences))
            script, variables = Path(__file__).with_name("contenders.py"), row.variables
            if name == "released":
                script, variables = release / "benchmarks/contenders.py", {"PYTHONPATH": str(release)}
            started = time.perf_counter()
            found = run_python(script, row.contender, json.dumps(settings), variables=variables)
            found["seconds"] = time.perf_counter() - started
        print(f"round {seed}, {name}{', traced' * traced}: {found}", flush=True)
        return found

    ceilings, rounds = [], []
    for seed in range(options.rounds):
        ceilings.append(ceiling(options.model, device, options.mixed_precision))
        rounds.append({contender: measure(contender, seed) for contender in options.only})
    speeds = {contender: [found[contender]["speed"] for found in rounds] for contender in options.only}
    baselines = [name for name in ("plain", "trainer", "borrowing", "released") if name in speeds]
    traced = [
        name for name in ("trainer", "command") if name in speeds and device.type == "cpu" and not options.untraced
    ]
    tensors = {name: f"{measure(name, 0, traced=True)['peak'] / 2**30:.2f}" for name in traced}

    print(f"\n{options.model} on {device}, precision {options.mixed_precision}, batch {options.batch_size}")
    print(f"Ceiling: {spread(ceilings, ',.0f')} tokens/s. Each cell is the median of the rounds, and their range.\n")
    kind = "Resident" if device.type == "cpu" else "Device"
    header = [
        "",
        "Tokens/s",
        *(f"x {name}" for name in baselines),
        "Of the ceiling",
        "Whole job, s",
        "Whole job, x `Trainer`",
        f"{kind} GiB",
        "Tensor GiB",
    ]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for contender, own in speeds.items():
        peak = max(found[contender]["peak"] for found in rounds)
        job = ["", ""]
        if contender not in ("padded", "plain"):  # these neither validate nor save
            seconds = [found[contender]["seconds"] for found in rounds]
            lead = ratios((found["trainer"]["seconds"] for found in rounds), seconds) if "trainer" in speeds else ""
            job = [spread(seconds, ".0f"), lead]
        cells = [ROWS[contender].title, spread(own, ",.0f"), *(ratios(own, speeds[name]) for name in baselines)]
        cells += [ratios(own, ceilings), *job, f"{peak / 2**30:.2f}", tensors.get(contender, "")]
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
