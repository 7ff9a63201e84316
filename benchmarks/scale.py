"""The time of a step, and the memory outside mapped files, on two corpora ten times apart in size. Linux only."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import ratios, spread
from reading import sentences


def measure(options, file):
    """Tokens a second, and the peak of anonymous memory from start to exit. Each run reads and tokenizes anew."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        settings = {"train_file": file, "model_name_or_path": options.model, "max_train_steps": options.steps}
        settings |= {"holdout_fraction": 0, "output_dir": scratch}
        command = [sys.executable, "-m", "ner_trainer", *(f"--{name}={value}" for name, value in settings.items())]
        process, peak = (
            psutil.Popen(command, env=os.environ | {"HF_DATASETS_CACHE": scratch}, stdout=log, stderr=log),
            0,
        )
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)
        if process.returncode:
            sys.exit(Path(log.name).read_text())
        return json.loads(Path(scratch, "metrics.json").read_text())["train"]["tokens_per_second"], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--sentences", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    counts = (options.sentences // 10, options.sentences)
    speeds, peaks = ({count: [] for count in counts} for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        for count in counts:
            with Path(folder, f"{count}.jsonl").open("w") as file:
                file.writelines(json.dumps({"tokens": w, "ner_tags": tags}) + "\n" for w, tags in sentences(count))
        for count in counts * options.rounds:
            speed, peak = measure(options, Path(folder, f"{count}.jsonl"))
            speeds[count].append(speed)
            peaks[count].append(peak)
            print(f"{count:,} sentences: {speed:,.0f} tokens/s, {peak / 2**20:.0f} MiB", flush=True)
    small, large = counts
    growth = ((more - less) / (large - small) for less, more in zip(peaks[small], peaks[large], strict=True))
    print(f"A step takes {ratios(speeds[small], speeds[large])} times as long.")
    print(f"Memory grows by {spread(growth, '.0f')} bytes a sentence.")


if __name__ == "__main__":
    main()
