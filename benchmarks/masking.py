"""Measure what masking leaks, and how `redact` scales.

python benchmarks/masking.py leaks FOLDER MODEL [MODEL ...] [--min_recall 0.98]
python benchmarks/masking.py scale MODEL [--documents 1000]

For `leaks`, each .jsonl file of FOLDER is a document, as for documents.py. `scale` masks a folder of invented letters
in all formats, and one that has ten times as many.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from documents import as_document

from ner_trainer import InputError, evaluate
from ner_trainer.tasks.ner.masking import Redactor
from ner_trainer.tasks.ner.predictor import Predictor

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.documents import SUFFIXES, save_as
from tests.support.sample import sample_rows


def leaks_of_redact(model, documents, min_recall):
    """Count, apart from `evaluate`, what stays visible in whole documents once repeats are masked too."""
    predictor = Predictor(model, mixed_precision="no")
    redactor = Redactor(predictor, predictor.cutoff_for(min_recall), {}, None, numbered=False)
    leaked, other, over_masked = [], 0, 0
    for document, masked in zip(documents, redactor([it["text"] for it in documents]), strict=True):
        letters = {at for at, letter in enumerate(document["text"]) if not letter.isspace()}
        hidden = {at for start, end, _ in masked.places for at in range(start, end)}
        mentions = [letters.intersection(range(start, end)) for start, end, _ in document["label"]]
        leaked.append([not mention <= hidden for mention in mentions])
        rest = letters.difference(*mentions)
        other, over_masked = other + len(rest), over_masked + len(rest & hidden)
    return (
        f"{sum(map(sum, leaked))} of {sum(map(len, leaked))} mentions leak, in {sum(map(any, leaked))} of "
        f"{len(leaked)} documents; {over_masked / other:.1%} of other text is masked"
    )


def measure_leaks(arguments):
    files = [file.read_text(encoding="utf-8").split("\n") for file in sorted(arguments.folder.glob("*.jsonl"))]
    documents = [as_document([json.loads(line) for line in lines if line.strip()]) for lines in files]
    for model in arguments.models:
        for min_recall in (None, arguments.min_recall):
            try:
                scores = evaluate(model, arguments.folder, min_recall=min_recall, mixed_precision="no")
            except InputError as error:
                print(error)
                continue
            leaks = ", ".join(f"{share:.1%} of {unit}" for unit, share in scores["leaks"].items())
            print(
                f"{model}, --min_recall {min_recall}\n"
                f"  evaluate: {round(scores['leaks']['mentions'] * scores['support'])} mentions leak ({leaks}); "
                f"{scores['masking']['other_text']:.1%} of other text is masked; precision {scores['precision']:.3f}, "
                f"by overlap {scores['overlap']['precision']:.3f}; exact recall {scores['recall']:.3f}\n"
                f"  redact: {leaks_of_redact(model, documents, min_recall)}",
                flush=True,
            )


def run_redact(model, folder, out):
    """Run the command, and return its seconds and its peak resident MB, with those of its worker."""
    command, started, peak = (
        [sys.executable, "-m", "ner_trainer", "redact", model, folder, "--out", out],
        time.time(),
        0,
    )
    child = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (child, *child.children())))
        time.sleep(0.1)
    if child.returncode or len(list(out.iterdir())) != len(list(folder.iterdir())):
        sys.exit(f"redact failed on {folder}")
    return time.time() - started, peak / 1e6


def measure_scale(arguments):
    sentences, rng, results = [" ".join(words) for words, _ in sample_rows("train")], random.Random(0), []
    suffixes = (".txt", *SUFFIXES)
    for count in (len(suffixes), arguments.documents, 10 * arguments.documents):  # the first shows the start's cost
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "letters")).mkdir()
            for number in range(count):
                save_as("\n\n".join(rng.sample(sentences, 8)), folder / f"{number}{suffixes[number % len(suffixes)]}")
            results.append(run_redact(arguments.model, folder, Path(scratch, "masked")))
        print("{:,} documents: {:.1f} s, {:.0f} MB".format(count, *results[-1]), flush=True)
    (start, _), (small, small_peak), (large, large_peak) = results
    print(
        f"Ten times the documents: {large / small:.1f} times the time, or {(large - start) / (small - start):.1f} "
        f"without the start, and {large_peak / small_peak:.2f} times the memory"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    leaks, scale = commands.add_parser("leaks"), commands.add_parser("scale")
    leaks.add_argument("folder", type=Path)
    leaks.add_argument("models", nargs="+")
    leaks.add_argument("--min_recall", type=float, default=0.98)
    leaks.set_defaults(run=measure_leaks)
    scale.add_argument("model")
    scale.add_argument("--documents", type=int, default=1000)
    scale.set_defaults(run=measure_scale)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
