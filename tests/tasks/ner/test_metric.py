from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from seqeval.metrics import classification_report

from ner_trainer.data.spans import Span, labels_for, to_spans
from ner_trainer.tasks.ner.metrics import _count_matches, _overlapping_errors
from tests.support.scoring import score_spans

TAG = st.sampled_from(labels_for(["PER", "per", "a-b", "-", "_", "O", "B", "I-X", "two words", "地"]))
SENTENCES = st.lists(st.lists(st.tuples(TAG, st.none() | TAG), min_size=1, max_size=8), min_size=1, max_size=6)


@pytest.mark.floors
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(SENTENCES)
def test_on_flat_data_every_score_is_seqevals(sentences):
    gold = [["B-PER"], *([right for right, _ in sentence] for sentence in sentences)]  # its report needs an entity
    predicted = [["O"], *([wrong or right for right, wrong in sentence] for sentence in sentences)]
    report = classification_report(gold, predicted, output_dict=True, zero_division=0)
    rows = {name: {key.removesuffix("-score"): value for key, value in row.items()} for name, row in report.items()}
    per_type = {name: row for name, row in rows.items() if not name.endswith(" avg")}
    with patch("ner_trainer.tasks.ner.metrics.ENTITIES_AT_ONCE", 7):
        scores = score_spans(map(to_spans, gold), map(to_spans, predicted))
    (low, high), overlap = scores.pop("f1_interval"), scores.pop("overlap")
    del scores["leaks"], scores["masking"]
    assert scores == {**rows["micro avg"], "per_type": per_type}
    assert 0 <= low <= scores["f1"] <= high <= 1
    assert all(scores[name] <= value <= 1 for name, value in overlap.items())


def test_an_entity_counts_only_with_its_type_and_both_ends():
    gold = [[Span(0, 2, "PER"), Span(3, 4, "LOC")], [Span(0, 1, "a-b")], [Span(0, 1, "LOC")]]
    scores = score_spans(gold, [[Span(0, 1, "PER"), Span(3, 4, "LOC")], [Span(0, 1, "ORG")], []])
    assert (scores["precision"], scores["recall"], scores["support"]) == (1 / 3, 1 / 4, 4)
    assert scores["per_type"]["LOC"] == {"precision": 1, "recall": 0.5, "f1": pytest.approx(2 / 3), "support": 2}
    supports = {name: row["support"] for name, row in scores["per_type"].items()}
    assert supports == {"LOC": 2, "ORG": 0, "PER": 1, "a-b": 1}


def test_entities_that_overlap_count_each_for_itself():
    gold = [Span(0, 4, "ORG"), Span(0, 4, "LOC"), Span(1, 3, "ORG"), Span(3, 5, "ORG")]
    scores = score_spans([gold], [[gold[0], gold[2], Span(1, 3, "LOC")]])
    assert (scores["precision"], scores["recall"], scores["support"]) == (2 / 3, 1 / 2, 4)
    assert scores["per_type"]["ORG"] == {"precision": 1, "recall": 2 / 3, "f1": pytest.approx(0.8), "support": 3}


def test_no_entities_at_all_score_zero():
    zero = {"precision": 0, "recall": 0, "f1": 0}
    assert score_spans([[]], [[]]) == {**zero, "support": 0, "per_type": {}, "f1_interval": [0, 0], "overlap": zero} | {
        "leaks": {"characters": 0, "mentions": 0, "documents": 0},
        "masking": {"documents": 0, "other_text": 0, "leaks_by_type": {}},
    }


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        ([(1, 3, "X")], (1, 1 / 2)),
        ([(1, 3, "Y")], (0, 0)),
        ([(2, 4, "X")], (0, 0)),  # it touches both, and shares a word with neither
        ([(0, 6, "X")], (1, 1 / 2)),  # one long entity finds only one
        ([(0, 1, "X"), (1, 2, "X")], (1 / 2, 1 / 2)),  # and of two halves, one is wrong
    ],
)
def test_overlap_takes_the_type_and_a_shared_word_and_pairs_one_to_one(predicted, expected):
    overlap = score_spans([[Span(0, 2, "X"), Span(4, 6, "X")]], [map(Span._make, predicted)])["overlap"]
    assert (overlap["precision"], overlap["recall"]) == expected


SPAN = st.builds(
    lambda at, size, name: Span(at, at + size, name), st.integers(0, 9), st.integers(1, 5), st.sampled_from("XXY")
)


@pytest.mark.floors
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sets(SPAN, min_size=2, max_size=9), st.sets(SPAN, min_size=2, max_size=9))
def test_nested_entities_pair_as_many_as_can_be(gold, predicted):
    may_pair = np.zeros((9, 9))
    for row, one in enumerate(gold - predicted):
        for column, other in enumerate(predicted - gold):
            may_pair[row, column] = one.type == other.type and one.start < other.end and other.start < one.end
    most = may_pair[linear_sum_assignment(may_pair, maximize=True)].sum()
    assert _count_matches(list(_overlapping_errors(gold, predicted))) == most


def test_overlaps_are_matched_within_each_sentence_across_batches(monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.ner.metrics.ENTITIES_AT_ONCE", 7)
    gold, predicted = [Span(0, 2, "X"), Span(4, 6, "X"), Span(7, 8, "X")], [Span(1, 5, "X"), Span(7, 8, "X")]
    overlap = score_spans([gold] * 10, [predicted] * 10)["overlap"]
    assert (overlap["precision"], overlap["recall"]) == (1, 2 / 3)


@pytest.mark.parametrize(("units", "sentences_each"), [(400, 1), (6000, 1), (200, 9)])
def test_the_interval_is_as_wide_as_theory_says(units, sentences_each):
    """A sentence's entities, or a document's, are found or missed together. The misses recur, which must not matter."""
    spans, documents = [Span(0, 1, "X"), Span(1, 2, "X")], np.arange(units).repeat(sentences_each).tolist()
    predicted = [spans * (unit % 10 < 7) for unit in documents]
    scores = score_spans([spans] * len(documents), predicted, documents if sentences_each > 1 else None)
    reach = 1.96 * np.sqrt(0.7 * 0.3 / units)
    recalls = np.array([0.7 - reach, 0.7 + reach])
    assert scores["f1_interval"] == pytest.approx(2 * recalls / (1 + recalls), abs=0.08 * reach)
