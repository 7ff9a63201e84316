"""Training speed against a plain Accelerate loop: each in its own process, in alternation, as a ratio."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from ner_trainer.engine.precision import native_precision


def last_line(*command: str) -> str:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.splitlines()[-1]


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--mixed_precision", default=native_precision(device))
    parser.add_argument("--batch_size", default="32")
    parser.add_argument("--steps", default="8" if device.type == "cpu" else "200")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.model} on {device}, precision {options.mixed_precision}, batch {options.batch_size}")

    ratios = []
    for seed in range(options.rounds):
        shared = [
            *("--train_file", options.train_file, "--model_name_or_path", options.model, "--seed", str(seed)),
            *("--mixed_precision", options.mixed_precision, "--batch_size", options.batch_size),
            *("--max_train_steps", options.steps),
        ]
        plain = float(last_line(str(Path(__file__).with_name("plain_loop.py")), *shared))
        with tempfile.TemporaryDirectory() as output:
            metrics = last_line(
                "-m", "ner_trainer", *shared, "--holdout_fraction=0", f"--output_dir={output}", "--json"
            )
        ours = json.loads(metrics)["train"]["tokens_per_second"]
        ratios.append(ours / plain)
        print(f"plain loop {plain:,.0f} tokens/s, ner_trainer {ours:,.0f} tokens/s: {ratios[-1]:.2f}x", flush=True)
    print(f"median {statistics.median(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
