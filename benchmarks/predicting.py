"""`predict` against transformers' pipeline at its best batch size, on the sentences of a labelled file.

Each side has its own process, in alternation. Neither is timed while it imports, loads its model or warms up.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from harness import run_python, spread

from ner_trainer import Tagger, cli, read_corpus
from ner_trainer.runtime.devices import DTYPES, native_precision
from ner_trainer.runtime.platform import keep_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP_TEXTS = 32


def time_pipeline(options: argparse.Namespace, texts: list[str]) -> dict[str, float]:
    from transformers import pipeline

    dtype = DTYPES[options.mixed_precision]
    tag = pipeline("token-classification", options.model, aggregation_strategy="first", dtype=dtype, device=DEVICE)
    tag(texts[:WARM_UP_TEXTS], batch_size=8)
    seconds = {}
    for batch_size in options.batch_sizes:
        start = time.perf_counter()
        tag(texts, batch_size=int(batch_size))
        seconds[batch_size] = time.perf_counter() - start
    return seconds


def time_predict(options: argparse.Namespace, texts: list[str]) -> float:
    """The whole command, from reading the file to writing JSON, with the model loaded beforehand."""
    keep_freed_memory()  # as the command does before it loads a model
    tagger = Tagger.from_pretrained(options.model, mixed_precision=options.mixed_precision)
    tagger(texts[:WARM_UP_TEXTS])
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
        patch.object(Tagger, "from_pretrained", return_value=tagger),
    ):
        (file := Path(folder) / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
        start = time.perf_counter()
        if cli.main(["predict", options.model, str(file), "--format", "lines"]):
            sys.exit(1)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--mixed_precision", default=native_precision(DEVICE))
    parser.add_argument("--batch_sizes", nargs="+", default=["1", "2", "4", "8", "16", "32", "64", "128"])
    parser.add_argument("--every", type=int, default=1, help="Take only every Nth sentence.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["pipeline", "predict"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    texts = [" ".join(words) for words in read_corpus(options.file)[:: options.every]["tokens"]]
    if options.side:
        print(json.dumps((time_pipeline if options.side == "pipeline" else time_predict)(options, texts)))
        return

    print(f"{options.model} on {DEVICE}, precision {options.mixed_precision}, {len(texts):,} texts")
    ratios, batch_sizes = [], options.batch_sizes
    for _ in range(options.rounds):
        theirs = run_python(*sys.argv, "--side", "pipeline", "--batch_sizes", *batch_sizes)
        ours = run_python(*sys.argv, "--side", "predict")
        batch_sizes = sorted(theirs, key=theirs.get)[:2]  # later rounds repeat the best two
        ratios.append(min(theirs.values()) / ours)
        rates = ", ".join(f"{len(texts) / seconds:.0f} at batch {size}" for size, seconds in theirs.items())
        print(f"texts/s: pipeline {rates}; predict {len(texts) / ours:.0f}: {ratios[-1]:.2f}x", flush=True)
    print(f"speed ratio: {spread(ratios)}")


if __name__ == "__main__":
    main()
