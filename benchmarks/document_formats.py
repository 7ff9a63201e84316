"""Time and peak memory of reading documents and of refusing bad ones, each in a process of its own with its worker.

python benchmarks/document_formats.py [--files 10000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ner_trainer.data.documents import DocumentReader
from ner_trainer.errors import InputError

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import documents

FAULTS = ("torn", "encrypted", "oversized", "swollen")


def read(path, count):
    """Read a file `count` times, and print the seconds that took and whether it was refused."""
    started, refused = time.perf_counter(), False
    with DocumentReader(None) as reader:
        try:
            for _ in range(count):
                reader.read(path)
        except InputError:
            refused = True
    print(json.dumps([time.perf_counter() - started, refused]))


def measure(path, count=1, *, must_refuse):
    """Return the seconds, with the worker's start, and the peak MiB of the reading process and its worker together."""
    command = [sys.executable, __file__, "--read", os.fspath(path), "--files", str(count)]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(it.memory_info().rss for it in [process, *process.children(recursive=True)]))
            time.sleep(0.005 if must_refuse else 0.05)
        seconds, refused = json.loads(process.stdout.read())
    if refused != must_refuse:
        sys.exit(f"{path.name} was {'refused' if refused else 'read'}.")
    return seconds, peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read(options.read, options.files)
        return
    counts = (options.files // 10, options.files)
    titles = ["Format", *map(str.title, FAULTS), *(f"{count:,} letters" for count in counts), "A letter"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in documents.SUFFIXES:
            bad = (getattr(documents, f"save_{fault}")(Path(folder, fault + suffix)) for fault in FAULTS)
            letter = documents.save_as(documents.LETTER, Path(folder, f"letter{suffix}"))
            results = [measure(path, must_refuse=True) for path in bad]
            results += [measure(letter, count, must_refuse=False) for count in counts]
            cells = " | ".join(f"{seconds:.2f} s, {memory:.0f} MiB" for seconds, memory in results)
            print(f"| {suffix} | {cells} | {1000 * results[-1][0] / options.files:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
