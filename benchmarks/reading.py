"""Time and peak memory of `check` and `convert`, each in a process of its own, at two sizes ten times apart.

python benchmarks/reading.py [--sentences 1000000] [--check FILE]
"""

import argparse
import csv
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TYPES = ("PER", "ORG", "LOC", "MISC")


def sentences(count):
    """15 words on average, of which a sixth are in entities, as in CoNLL-2003."""
    chance = random.Random(0)
    vocabulary = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, 8))) for _ in range(30_000)]
    vocabulary[::200] = [f"{word}é" for word in vocabulary[::200]]
    for _ in range(count):
        words = chance.choices(vocabulary, k=chance.randint(5, 25))
        tags = ["O"] * len(words)
        for start in range(0, len(words) - 1, 3):
            if chance.random() < 1 / 3:
                name, length = chance.choice(TYPES), chance.randint(1, 2)
                tags[start : start + length] = [f"B-{name}", f"I-{name}"][:length]
        yield words, tags


def write_inputs(folder, count):
    paths = [folder / f"input.{suffix}" for suffix in ("conll", "csv", "jsonl")]
    settings = {"mode": "w", "encoding": "utf-8", "newline": ""}
    with paths[0].open(**settings) as conll, paths[1].open(**settings) as table, paths[2].open(**settings) as lines:
        rows = csv.writer(table)
        rows.writerow(["text", "labels"])
        for words, tags in sentences(count):
            conll.write("".join(f"{word} {tag}\n" for word, tag in zip(words, tags, strict=True)) + "\n")
            rows.writerow([" ".join(words), " ".join(tags)])
            lines.write(json.dumps({"tokens": words, "ner_tags": tags}) + "\n")
    return paths


def measure(title, *arguments):
    started = time.perf_counter()
    command = [sys.executable, "-m", "ner_trainer", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"| {title} | {wall:.1f} s | {cpu:.1f} s | {usage.ru_maxrss / 1024:.0f} MiB |", flush=True)


def measure_one_document():
    """Print the time that a document of 20,000 spans takes to read, over that of one of 2,000: the best of three."""
    from ner_trainer import read_corpus

    line, times = "😀 Mira Holt sailed to Tarn.\r\n", {}
    with tempfile.TemporaryDirectory() as folder:
        for count in (2000, 20_000) * 3:
            starts = range(2, count * len(line), len(line))
            spans = [{"start": start, "end": start + 9, "label": "PER"} for start in starts]
            (path := Path(folder, "document.jsonl")).write_text(json.dumps({"text": line * count, "entities": spans}))
            started = time.perf_counter()
            read_corpus(path)
            times.setdefault(count, []).append(time.perf_counter() - started)
    small, large = map(min, times.values())
    print(f"One document: 2,000 spans {small:.2f} s, 20,000 spans {large:.2f} s, {large / small:.1f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=1_000_000)
    parser.add_argument("--check", type=Path, help="A real file on which to time check.")
    options = parser.parse_args()
    print("| Run | Time | CPU time | Peak memory |\n|---|---|---|---|")
    if options.check:
        measure(f"`check` on {options.check.name}", "check", options.check)
    for count in (options.sentences // 10, options.sentences):
        with tempfile.TemporaryDirectory() as folder:
            for path in write_inputs(Path(folder), count):
                measure(f"`convert`, {count:,} sentences, {path.suffix}", "convert", path, Path(folder) / "out.jsonl")
    measure_one_document()


if __name__ == "__main__":
    main()
