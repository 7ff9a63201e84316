"""Uncertainty, near-copies and the shortlist, with no model."""

import math
import random
import string
import tracemalloc
from itertools import combinations

import pytest

from ner_trainer.commands.suggest import Shortlist, Signatures, signature_of, uncertainty_of

ENGLISH = "Mara Quillon didn't fly to Eldermouth on 3 May for the trade talks, her office said."
CHINESE = "王小明昨天从北京飞往上海参加一年一度的国际贸易会议并且发表了讲话"


def are_copies(one, other):
    (signatures := Signatures()).put(signature_of(one))
    return signatures.rows_like(signature_of(other)) == [0]


def made_up(rng, words=12):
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
def test_near_copies(one, other, expected):
    assert are_copies(one, other) == expected


def test_a_long_text_is_told_by_all_of_it():
    opening, one, other = (made_up(random.Random(seed), words) for seed, words in enumerate((1000, 2000, 2000)))
    assert are_copies(opening + one, one)
    assert not are_copies(opening + one, opening + other)


def test_neither_length_nor_one_odd_word_wins():
    words, doubt = made_up(random.Random(0), 20).split(), math.log(0.5)
    assert uncertainty_of(50 * doubt, words * 50) == pytest.approx(uncertainty_of(doubt, words))
    assert uncertainty_of(doubt, words) > uncertainty_of(5 * doubt, made_up(random.Random(1), 200).split())
    assert uncertainty_of(doubt, words) > uncertainty_of(-99, ["xq"]) == uncertainty_of(-9999, ["xq"] * 50)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_of_each_group_of_copies_competes(seed):
    rng = random.Random(seed)
    originals, shortlist = [made_up(rng) for _ in range(40)], Shortlist(10)
    offers = [(rng.random(), group) for group in rng.choices(range(40), k=300)]
    for worth, group in offers:
        shortlist.offer((worth, group), f"{originals[group]} {made_up(rng, 1)}", worth)
    best = {group: worth for worth, group in sorted(offers)}
    assert shortlist.best_first() == sorted(((worth, group) for group, worth in best.items()), reverse=True)[:10]


def test_a_text_like_two_others_leaves_no_gap_and_no_copies():
    left, middle, right = (made_up(random.Random(seed), words) for seed, words in enumerate((10, 10, 10)))
    shortlist = Shortlist(2)
    for worth, text in enumerate([left + middle, middle + right, left + middle + right]):
        shortlist.offer(text, text, worth)
    assert len(shortlist.best_first()) == 2
    assert not any(are_copies(*pair) for pair in combinations(shortlist.best_first(), 2))


def test_a_flood_takes_one_place_and_no_memory():
    rng, shortlist = random.Random(0), Shortlist(3)
    for text in (others := [made_up(rng) for _ in range(3)]):
        shortlist.offer(text, text, 0.1)
    tracemalloc.start()
    for number in range(2000):
        shortlist.offer(text := f"{ENGLISH} {number}", text, 1 + number)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shortlist.best_first() == [f"{ENGLISH} 1999", *others[:2]]
    assert held < 50_000
