"""A score over several seeds, for each of several settings. Every other option goes to `ner-trainer train`."""

import argparse
import logging
import shlex
import statistics
import tempfile

from ner_trainer import train
from ner_trainer.provisional import parse_options
from ner_trainer.runtime.platform import keep_freed_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--split", choices=["validation", "test"], default="validation", help="Choose by validation.")
    parser.add_argument("--score", default="f1", help="For pairs, spearman or mrr.")
    parser.add_argument("--compare", nargs="+", default=[""], help='Settings, as in "--epochs 2" "--epochs 4".')
    options, shared = parser.parse_known_args()
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    for setting in options.compare:
        scores = []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as output:
                config = parse_options([*shared, *shlex.split(setting), "--seed", seed, "--output_dir", output])
                scores.append(100 * train(config).metrics[options.split][options.score])
        by_seed = ", ".join(f"{score:.2f}" for score in scores)
        print(
            f"{setting or 'as given'}: {options.split} {options.score} {statistics.mean(scores):.2f} ({by_seed})",
            flush=True,
        )


if __name__ == "__main__":
    main()
