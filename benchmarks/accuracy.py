"""Mean test F1 over several seeds. Every other option goes to `ner-trainer train`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"])
    options, train_options = parser.parse_known_args()
    scores = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "-m", "ner_trainer", *train_options, "--seed", seed, "--output_dir", output]
            metrics = json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)
        scores.append(100 * metrics["test"]["f1"])
        print(f"seed {seed}: test F1 {scores[-1]:.2f}", flush=True)
    print(f"mean {statistics.mean(scores):.2f}")


if __name__ == "__main__":
    main()
