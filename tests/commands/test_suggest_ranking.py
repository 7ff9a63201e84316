"""Uncertainty, near-duplicates and the shortlist, with no model."""

import math
import random
import string
import tracemalloc
from itertools import combinations

import pytest

from ner_trainer.commands.picks import MinHashIndex, minhash
from ner_trainer.commands.suggest import Shortlist, compute_uncertainty

ENGLISH = "Mara Quillon didn't fly to Eldermouth on 3 May for the trade talks, her office said."
CHINESE = "王小明昨天从北京飞往上海参加一年一度的国际贸易会议并且发表了讲话"


def are_near_duplicates(one, other):
    (signatures := MinHashIndex()).put(minhash(one))
    return signatures.find_similar(minhash(other)) == [0]


def random_text(rng, words=12):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (ENGLISH, ENGLISH.upper(), True),
        (ENGLISH, "Mara Quillon did n't fly to Eldermouth on 28 May for the trade talks , her office said .", True),
        (ENGLISH, f"RT @news: {ENGLISH} https://example.org/{string.ascii_letters * 3}", True),
        (ENGLISH, ENGLISH.replace("trade", "peace"), True),
        (ENGLISH, "Mara Quillon, who lives in Eldermouth, has written three novels about the sea.", False),
        (CHINESE, CHINESE.replace("昨天", "今天") + "。", True),
        (CHINESE, " ".join(CHINESE), True),
        (CHINESE, "王小明在上海的一所大学里教数学他的学生都很喜欢他", False),
        ("Иван Петров вчера прилетел в Москву на переговоры", "Иван Петров вчера прилетел в Москву на встречу", True),
        ("Ada", "Bob", False),
        ("Ada \ud83d", "ada", True),
        ("https://example.org/a", "https://other.net/page", False),
    ],
)
def test_which_texts_are_near_duplicates(one, other, expected):
    assert are_near_duplicates(one, other) == expected


def test_the_signature_of_a_long_text_covers_all_of_it():
    opening, one, other = (random_text(random.Random(seed), words) for seed, words in enumerate((1000, 2000, 2000)))
    assert are_near_duplicates(opening + one, one)
    assert not are_near_duplicates(opening + one, opening + other)


def test_uncertainty_favours_neither_long_texts_nor_one_odd_word():
    words, doubt = random_text(random.Random(0), 20).split(), math.log(0.5)
    assert compute_uncertainty(50 * doubt, words * 50) == pytest.approx(compute_uncertainty(doubt, words))
    assert compute_uncertainty(doubt, words) > compute_uncertainty(
        5 * doubt, random_text(random.Random(1), 200).split()
    )
    assert (
        compute_uncertainty(doubt, words) > compute_uncertainty(-99, ["xq"]) == compute_uncertainty(-9999, ["xq"] * 50)
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_shortlist_keeps_the_best_of_each_group_of_near_duplicates(seed):
    rng = random.Random(seed)
    originals, shortlist = [random_text(rng) for _ in range(40)], Shortlist(10)
    offers = [(rng.random(), group) for group in rng.choices(range(40), k=300)]
    for score, group in offers:
        shortlist.offer((score, group), f"{originals[group]} {random_text(rng, 1)}", score)
    best = {group: score for score, group in sorted(offers)}
    assert shortlist.best_first() == sorted(((score, group) for group, score in best.items()), reverse=True)[:10]


def test_a_near_duplicate_of_two_kept_texts_does_not_evict_both():
    left, middle, right = (random_text(random.Random(seed), words) for seed, words in enumerate((10, 10, 10)))
    shortlist = Shortlist(2)
    for score, text in enumerate([left + middle, middle + right, left + middle + right]):
        shortlist.offer(text, text, score)
    assert len(shortlist.best_first()) == 2
    assert not any(are_near_duplicates(*pair) for pair in combinations(shortlist.best_first(), 2))


def test_thousands_of_near_duplicates_take_one_slot_and_no_memory():
    rng, shortlist = random.Random(0), Shortlist(3)
    for text in (others := [random_text(rng) for _ in range(3)]):
        shortlist.offer(text, text, 0.1)
    tracemalloc.start()
    for number in range(2000):
        shortlist.offer(text := f"{ENGLISH} {number}", text, 1 + number)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shortlist.best_first() == [f"{ENGLISH} 1999", *others[:2]]
    assert held < 50_000
