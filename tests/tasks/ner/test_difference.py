from functools import partial
from itertools import product

import numpy as np
import pytest

from ner_trainer.data.spans import Span
from ner_trainer.tasks.ner.metrics import Bootstrap, Tally, compare_tallies
from tests.support.false_alarms import GAIN, shares_called_different, simulate_comparison


@pytest.fixture
def share_called_different(monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.ner.metrics.RESAMPLES", 1000)
    return shares_called_different


@pytest.mark.parametrize(("sentences", "documents", "clustering"), [(40, 1, 0), (200, 15, 0.7), (200, 3, 1.5)])
def test_about_one_in_twenty_pairs_of_equal_systems_is_called_different(
    share_called_different, sentences, documents, clustering
):
    overall, by_type = share_called_different(400, sentences, documents, clustering=clustering)
    assert 0.02 <= overall <= 0.08
    assert by_type <= 0.08


def test_sentences_alone_would_raise_many_more_alarms_and_a_real_gain_is_found(share_called_different):
    assert share_called_different(60, 200, 15, clustering=0.7, by_sentence=True)[0] > 0.15
    assert share_called_different(60, 200, 15, gain=1)[0] > 0.85


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sentences", "documents"), [(30, 1), (300, 1), (300, 2), (300, 5), (300, 10), (300, 30), (1000, 100)]
)
def test_false_alarms_are_rare_on_every_size_of_test_set(share_called_different, sentences, documents):
    """With -rP, this prints the rows of the table of false alarms in docs/performance.md."""
    share = partial(share_called_different, sentences=sentences, documents=documents)
    equal = [share(2000), share(2000, clustering=0.7)] if documents > 1 else [share(2000)]
    assert np.max(equal) <= 0.07
    cells = [f"{overall:.1%} ({by_type:.1%})" for overall, by_type in equal]
    cells += [f"{share(200, clustering=0.7, by_sentence=True)[0]:.0%}"] if documents > 1 else ["", ""]
    print(f"| {sentences:,} | {documents} | {' | '.join(cells)} | {share(200, gain=GAIN)[0]:.0%} |")


@pytest.mark.parametrize("documents", [1, 3, 12])
def test_the_interval_leaves_out_zero_just_when_p_is_low(documents):
    chance, verdicts = np.random.default_rng(0), set()
    for _ in range(40):
        found = simulate_comparison(chance, 60, documents, gain=chance.uniform(-2, 2))
        for row in (found, *found["per_type"].values()):
            low, high = row["interval"]
            assert low <= row["difference"] <= high
            assert row["difference"] == pytest.approx(row["b"] - row["a"])
            assert (row["p_value"] < 0.05) == (not low <= 0 <= high)
            verdicts.add(row["p_value"] < 0.05)
    assert verdicts == {True, False}


def compared(right_in_a, right_in_b, types="X"):
    """Each sentence has an entity of each type, which a system gets right or misplaces."""
    bootstrap = Bootstrap(np.zeros(len(right_in_a), int))
    tallies = Tally(bootstrap), Tally(bootstrap)
    for tally, rights in zip(tallies, (right_in_a, right_in_b), strict=True):
        for right in rights:
            tally.add([Span(0, 1, name) for name in types], [Span(0, 2 - right, name) for name in types])
    return compare_tallies(*tallies)


@pytest.mark.parametrize(("wins", "losses"), [(3, 0), (5, 0), (6, 0), (9, 2), (2, 9)])
def test_on_few_disagreements_p_is_that_of_trying_every_swap(wins, losses):
    found = compared([0] * wins + [1] * losses + [1] * 20, [1] * wins + [0] * losses + [1] * 20)
    exact = np.mean([abs(sum(signs)) >= abs(wins - losses) for signs in product((1, -1), repeat=wins + losses)])
    assert found["p_value"] == pytest.approx(exact, rel=0.2)


def test_the_types_share_the_chance_of_a_false_alarm():
    found = compared([0] * 6, [1] * 6, types="XYZ")
    assert found["p_value"] < 0.05 < found["per_type"]["X"]["p_value"] == pytest.approx(3 * found["p_value"])
