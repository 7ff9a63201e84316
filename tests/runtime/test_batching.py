import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.runtime.batching import (
    GROUPED_BY_LENGTH,
    GlobalBatches,
    MicroBatch,
    RowShape,
    TokenBudget,
    cut_by_equal_length,
    cut_end_to_end,
    split_into_shares,
)

SENTENCES = np.random.RandomState(0).gamma(3, 9, 3200).astype(np.int64) + 3
seeded = settings(derandomize=True, deadline=None, database=None)
sizes_lists = st.lists(st.integers(1, 200), max_size=60).map(lambda sizes: np.array(sizes, dtype=np.int64))


def test_an_epoch_has_each_example_once_and_depends_on_the_seed_alone():
    batches = GlobalBatches(10, 4, seed=1)
    first, second = [batches[step] for step in range(3)], [batches[step] for step in range(3, 6)]
    assert [len(batch) for batch in first] == [4, 4, 2]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(10))
    assert first != second
    assert GlobalBatches(10, 4, seed=1)[4] == second[1] != GlobalBatches(10, 4, seed=2)[4]


@seeded
@given(sizes_lists, st.integers(1, 9))
def test_shares_hold_each_example_once_and_differ_by_one_example_at_most(sizes, world_size):
    shares = split_into_shares(range(len(sizes)), sizes, world_size)
    assert sorted(index for share in shares for index in share) == list(range(len(sizes)))
    loads = [sizes[share].sum() for share in shares]
    assert max(loads) - min(loads) <= sizes.max(initial=0)


@seeded
@given(sizes_lists, st.integers(1, 2000), st.booleans(), st.sampled_from([1, 8]))
def test_micro_batches_hold_each_example_once_within_the_budget(sizes, max_tokens, packing, multiple):
    micro_batches = RowShape(packing, multiple, max_row_length=200).cut(range(len(sizes)), sizes, max_tokens)
    assert sorted(index for found in micro_batches for index in found.examples) == list(range(len(sizes)))
    for found in micro_batches:
        assert found.slots <= max_tokens or len(found.examples) == 1
        assert found.length % multiple == 0
        assert found.length <= 200
        assert all(sizes[row].sum() <= found.length and (packing or len(row) == 1) for row in found.rows)


@seeded
@given(sizes_lists, st.integers(1, 2000), st.sampled_from([RowShape(True, 8, 200, fixed=True), GROUPED_BY_LENGTH]))
def test_fixed_and_grouped_micro_batches_hold_each_example_once_within_the_budget(sizes, max_tokens, layout):
    micro_batches = layout.cut(range(len(sizes)), sizes, max_tokens)
    assert sorted(index for found in micro_batches for index in found.examples) == list(range(len(sizes)))
    for found in micro_batches:
        assert found.slots <= max_tokens or len(found.examples) == 1
        assert all(sizes[row].sum() <= found.length <= 200 for row in found.rows)


@pytest.mark.parametrize("max_tokens", [256, 4096, 32768, 10**9])
def test_prediction_pads_little_at_any_budget(max_tokens):
    micro_batches = GROUPED_BY_LENGTH.cut(range(len(SENTENCES)), SENTENCES, max_tokens)
    assert sum(found.slots for found in micro_batches) < 1.15 * SENTENCES.sum()


def test_fixed_rows_have_few_shapes_and_little_padding():
    batches, layout = GlobalBatches(len(SENTENCES), 32, seed=0), RowShape(packing=True, fixed=True)
    micro_batches = [found for step in range(300) for found in layout.cut(batches[step], SENTENCES, 4096)]
    assert len({(len(found.rows), found.length) for found in micro_batches}) <= 8
    assert sum(found.slots for found in micro_batches) < 1.1 * 3 * SENTENCES.sum()


def test_packing_wastes_few_slots():
    sizes, batches = SENTENCES, GlobalBatches(len(SENTENCES), 32, seed=0)

    def slots_a_token(layout):
        return sum(found.slots for step in range(100) for found in layout.cut(batches[step], sizes, 4096)) / sizes.sum()

    assert slots_a_token(RowShape(packing=True)) < 1.06
    assert slots_a_token(RowShape(max_padding=64)) < 1.25
    assert slots_a_token(RowShape()) > 2


def test_a_footprint_is_safe_only_within_the_margin_of_one_that_has_fitted():
    def shaped(rows, length):
        return MicroBatch([[row] for row in range(rows)], length)

    def stack(rows, length):
        return ((rows * length, length),)

    budget = TokenBudget(4096)
    assert not budget.is_safe(stack(1, 8))
    for rows in (4, 10, 6):
        budget.record_fit(stack(rows, 100))
    assert budget.is_safe(stack(8, 100))
    assert budget.is_safe(stack(10, 100))
    assert not budget.is_safe(stack(11, 100))
    assert not budget.is_safe(stack(2, 400))  # fewer slots, but a larger attention matrix
    budget.margin = 1.25
    assert budget.is_safe(stack(12, 100))
    assert not budget.is_safe(stack(13, 100))
    assert budget.shrink(shaped(10, 100))
    assert (budget.max_tokens, budget.margin) == (500, 1)
    assert not budget.is_safe(stack(1, 8))
    assert not budget.shrink(shaped(1, 100))
    budget.record_fit(stack(4, 100) + stack(4, 10))
    assert budget.is_safe(stack(4, 90) + stack(4, 10))
    assert not budget.is_safe(stack(4, 10) + stack(4, 20))  # a decoder's slots weigh more than an encoder's


@seeded
@given(sizes_lists, st.integers(1, 600), st.sampled_from([cut_end_to_end, cut_by_equal_length]))
def test_the_cuts_without_padding_have_each_example_once_and_keep_the_budget(sizes, max_tokens, cut):
    micro_batches = cut(range(len(sizes)), sizes, max_tokens)
    assert sorted(index for micro_batch in micro_batches for index in micro_batch.examples) == list(range(len(sizes)))
    for micro_batch in micro_batches:
        assert micro_batch.slots == sizes[micro_batch.examples].sum()
        assert micro_batch.slots <= max_tokens or len(micro_batch.examples) == 1
