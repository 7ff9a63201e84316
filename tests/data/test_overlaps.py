from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.data.spans import Span, depths, in_text_order, max_disjoint, outermost, overlap_of, overlapping_pairs

SPAN = st.builds(
    lambda at, size, name: Span(at, at + size, name), st.integers(0, 6), st.integers(1, 4), st.sampled_from("XY")
)


def are_apart(spans):
    words = [word for span in spans for word in range(span.start, span.end)]
    return len(words) == len(set(words))


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(4, 5, None), (0, 1, None), (1, 4, "coincident"), (1, 2, "nested"), (2, 4, "nested"), (3, 5, "crossing")],
)
def test_the_kinds_of_overlap(start, end, expected):
    one, other = Span(1, 4, "X"), Span(start, end, "Y")
    assert overlap_of(one, other) == overlap_of(other, one) == expected


def test_text_order_has_each_before_those_inside_it():
    spans = [Span(0, 3, "X"), Span(0, 3, "Y"), Span(0, 1, "X"), Span(2, 5, "X"), Span(2, 3, "X")]
    assert in_text_order(reversed(spans)) == spans


def test_the_outermost_is_the_longest_and_then_the_first():
    spans = [Span(0, 2, "X"), Span(1, 5, "X"), Span(1, 5, "Y"), Span(2, 3, "X"), Span(4, 8, "X"), Span(6, 7, "X")]
    assert outermost(reversed(spans)) == [Span(1, 5, "X"), Span(6, 7, "X")]


def test_only_a_longer_entity_around_one_makes_it_deeper():
    expected = {Span(0, 6, "X"): 1, Span(0, 6, "Y"): 1, Span(0, 3, "X"): 2, Span(2, 5, "X"): 2, Span(2, 3, "X"): 3}
    assert depths(reversed(expected)) == expected


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sets(SPAN, max_size=7))
def test_overlap_functions_agree_with_brute_force(spans):
    pairs = {pair for pair in combinations(in_text_order(spans), 2) if not are_apart(pair)}
    assert sorted(overlapping_pairs(spans)) == sorted((*pair, overlap_of(*pair)) for pair in pairs)
    assert max_disjoint(spans) == max(size for size in range(8) if any(map(are_apart, combinations(spans, size))))
    assert are_apart(kept := outermost(spans))
    assert not any(are_apart([*kept, span]) for span in spans)
