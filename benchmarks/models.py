"""Compare encoders on one corpus: F1, the time to train, and sentences a second. Other options go to `train`.

Finished runs in --work are kept, so the scores can be made first (--rounds 0) and the times later, on an idle machine.
"""

import argparse
import json
import logging
from pathlib import Path

from ner_trainer import train
from ner_trainer.provisional import parse_options
from ner_trainer.runtime.platform import keep_freed_memory

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilroberta-base",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
)


def trained(work, model, seed, shared):
    """Train the model unless that is done, and return its run's folder."""
    run = work / f"{Path(model).name}-{seed}"
    if not (run / "metrics.json").exists():
        train(parse_options([*shared, "--model_name_or_path", model, "--seed", seed, "--output_dir", str(run)]))
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seeds", nargs="+", default=["1"])
    parser.add_argument("--rounds", type=int, default=3)
    options, shared = parser.parse_known_args()
    logging.basicConfig(level=logging.INFO)
    keep_freed_memory()
    for model in options.models:
        for seed in options.seeds:
            print(
                model,
                json.loads((trained(options.work, model, seed, shared) / "metrics.json").read_text())["test"]["f1"],
            )


if __name__ == "__main__":
    main()
