"""How often `compare` calls two equally good systems different, and how often it finds a real difference.

python benchmarks/false_alarms.py [--trials 2000] [--resamples 1000]

The systems are simulated, and go through the same counting and test as in `compare`.
"""

import argparse

import numpy as np

import ner_trainer.tasks.ner.metrics
from ner_trainer.tasks.ner.metrics import LEVEL, Bootstrap, Tally, compare_tallies

ENTITIES_A_SENTENCE = {"PER": 0.7, "ORG": 0.5, "LOC": 0.45, "MISC": 0.05}
SKILL, GAIN = 1.5, 0.4  # as logits of finding an entity: F1 is about 0.80, and the gain about 0.04
TEST_SETS = [(30, 1), (300, 1), (300, 2), (300, 5), (300, 10), (300, 30), (1000, 100)]  # sentences, documents


def trial(chance, sentences, documents, *, clustering=0.0, gain=0.0, by_sentence=False):
    """Both systems find the same sentences hard. `clustering` is the spread of each one's own skill by document."""
    sizes = chance.lognormal(0, 0.7, documents)
    document = np.sort(
        np.append(np.arange(documents), chance.choice(documents, sentences - documents, p=sizes / sizes.sum()))
    )
    bootstrap = Bootstrap(document * (not by_sentence))
    tallies, ease = (Tally(bootstrap), Tally(bootstrap)), SKILL + chance.normal(0, 1, sentences)
    skills = [ease + more + chance.normal(0, clustering, documents)[document] for more in (0, gain)]
    for name, rate in ENTITIES_A_SENTENCE.items():
        gold = chance.poisson(rate, sentences)
        for tally, skill in zip(tallies, skills, strict=True):
            misses = 1 / (1 + np.exp(skill))
            correct = chance.binomial(gold, 1 - misses)
            counts = correct, gold, correct + chance.poisson(0.6 * rate * misses)
            tally.by_type[name] += [np.bincount(bootstrap.group_of, its, bootstrap.groups) for its in counts]
    return compare_tallies(*tallies)


def shares_called_different(trials, *test_set, **settings):
    """Overall, and for any type."""
    chance = np.random.default_rng(0)
    results = (trial(chance, *test_set, **settings) for _ in range(trials))
    p_values = [(found["p_value"], min(row["p_value"] for row in found["per_type"].values())) for found in results]
    return (np.array(p_values) < LEVEL).mean(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="For false alarms. The last two columns get a tenth.")
    parser.add_argument("--resamples", type=int, default=1000, help="`compare` takes 10000, which is slower.")
    options = parser.parse_args()
    trials, ner_trainer.tasks.ner.metrics.RESAMPLES = options.trials, options.resamples
    print(
        "| Sentences | Documents | Equal (any type) | Equal, clustered (any type) | The same, by sentence | B better |"
    )
    print("|---|---|---|---|---|---|")
    for sentences, documents in TEST_SETS:
        cells = ["{:.1%} ({:.1%})".format(*shares_called_different(trials, sentences, documents)), "", ""]
        if documents > 1:
            cells[1] = "{:.1%} ({:.1%})".format(*shares_called_different(trials, sentences, documents, clustering=0.7))
            naive, _ = shares_called_different(trials // 10, sentences, documents, clustering=0.7, by_sentence=True)
            cells[2] = f"{naive:.0%}"
        power, _ = shares_called_different(trials // 10, sentences, documents, gain=GAIN)
        print(f"| {sentences:,} | {documents} | {' | '.join(cells)} | {power:.0%} |", flush=True)


if __name__ == "__main__":
    main()
