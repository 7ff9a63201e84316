"""Compare encoders on one corpus: F1, the time to train, and sentences a second. Other options go to `train`.

Finished runs in --work are kept, so the scores can be made first (--rounds 0) and the times later, on an idle machine.
The time to train is that of a run's steps, from a few that are timed in each round.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from harness import spread

from ner_trainer import NerTrainerError, Tagger, export, read_corpus, train
from ner_trainer.provisional import parse_options
from ner_trainer.runtime.platform import keep_freed_memory

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilroberta-base",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
)
STEPS_A_ROUND = 3
TIMED_SENTENCES = 128


class EnoughSteps(Exception):
    """Ends a timed run before it validates or saves."""


def config_for(model, seed, folder, shared):
    return parse_options([*shared, "--model_name_or_path", model, "--seed", seed, "--output_dir", str(folder)])


def trained(work, model, seed, shared):
    """Train the model unless that is done. Return its run's folder and metrics."""
    run = work / f"{Path(model).name}-{seed}"
    if not (run / "metrics.json").exists():
        train(config_for(model, seed, run, shared))
    return run, json.loads((run / "metrics.json").read_text())


def seconds_a_step(model, shared, rounds):
    """Return the mean time of a step in each round. The first step is off the clock."""
    ends = []

    def note_time(progress):
        ends.append(time.perf_counter())
        if len(ends) > rounds * STEPS_A_ROUND:
            raise EnoughSteps

    with tempfile.TemporaryDirectory() as folder, suppress(EnoughSteps):
        train(config_for(model, "1", folder, shared), callback=note_time)
    return [(end - start) / STEPS_A_ROUND for start, end in pairwise(ends[::STEPS_A_ROUND])]


def sentences_a_second(model, sentences, rounds):
    """Return the speed of a `Tagger` in each round."""
    tagger, speeds = Tagger.from_pretrained(model), []
    tagger(sentences[:8])
    for _ in range(rounds):
        started = time.perf_counter()
        tagger(sentences)
        speeds.append(len(sentences) / (time.perf_counter() - started))
    return speeds


def time_model(model, run, steps, shared, rounds):
    """Return the cells for the minutes to train, and the sentences a second in PyTorch and in int8."""
    corpus = read_corpus(parse_options(shared).test_file)
    sentences = [" ".join(words) for words in corpus[:: max(1, len(corpus) // TIMED_SENTENCES)]["tokens"]]
    if not (run / "int8").exists():
        with suppress(NerTrainerError):  # int8 changes some models too much
            export(run / "model", run / "int8", int8=True, check_file=sentences)
    minutes = spread((steps * seconds / 60 for seconds in seconds_a_step(model, shared, rounds)), ".0f")
    folders = (run / "model", run / "int8")
    return [
        minutes,
        *(spread(sentences_a_second(it, sentences, rounds), ".0f") if it.exists() else "" for it in folders),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--work", type=Path, required=True, help="For one corpus's runs.")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seeds", nargs="+", default=["1"])
    parser.add_argument("--rounds", type=int, default=3, help="Of timing; 0 for none.")
    options, shared = parser.parse_known_args()
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    print("| | Validation F1 | Test F1 | Training, min | Sentences/s | In int8 |\n" + "|---" * 6 + "|")
    for model in options.models:
        runs, metrics = zip(*(trained(options.work, model, seed, shared) for seed in options.seeds), strict=True)
        scores = ([100 * it[split]["f1"] for it in metrics if split in it] for split in ("validation", "test"))
        cells = [f"{statistics.mean(by_seed):.1f}" if by_seed else "" for by_seed in scores]
        if options.rounds:
            cells += time_model(model, runs[0], metrics[0]["train"]["steps"], shared, options.rounds)
        print(f"| {Path(model).name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
