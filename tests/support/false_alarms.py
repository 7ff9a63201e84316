"""Simulated pairs of systems, which go through the same counting and test as in `compare`."""

import numpy as np

from ner_trainer.tasks.ner.metrics import ALPHA, Bootstrap, Tally, compare_tallies

ENTITIES_PER_SENTENCE = {"PER": 0.7, "ORG": 0.5, "LOC": 0.45, "MISC": 0.05}
SKILL, GAIN = 1.5, 0.4  # as logits of finding an entity: F1 is about 0.80, and the gain about 0.04


def simulate_comparison(random, sentences, documents, *, clustering=0.0, gain=0.0, by_sentence=False):
    """Simulate two systems on one test set, and compare them.

    Both find the same sentences hard. `clustering` is the spread of each one's own skill by document.
    """
    sizes = random.lognormal(0, 0.7, documents)
    document = np.sort(
        np.append(np.arange(documents), random.choice(documents, sentences - documents, p=sizes / sizes.sum()))
    )
    bootstrap = Bootstrap(document * (not by_sentence))
    tallies, ease = (Tally(bootstrap), Tally(bootstrap)), SKILL + random.normal(0, 1, sentences)
    skills = [ease + more + random.normal(0, clustering, documents)[document] for more in (0, gain)]
    for name, rate in ENTITIES_PER_SENTENCE.items():
        gold = random.poisson(rate, sentences)
        for tally, skill in zip(tallies, skills, strict=True):
            misses = 1 / (1 + np.exp(skill))
            correct = random.binomial(gold, 1 - misses)
            counts = correct, gold, correct + random.poisson(0.6 * rate * misses)
            tally.by_type[name] += [np.bincount(bootstrap.group_of, count, bootstrap.groups) for count in counts]
    return compare_tallies(*tallies)


def shares_called_different(trials, sentences, documents, **settings):
    """Return the shares of trials in which the systems are called different: overall, and for any type."""
    random = np.random.default_rng(0)
    results = (simulate_comparison(random, sentences, documents, **settings) for _ in range(trials))
    p_values = [(found["p_value"], min(row["p_value"] for row in found["per_type"].values())) for found in results]
    return (np.array(p_values) < ALPHA).mean(0)
