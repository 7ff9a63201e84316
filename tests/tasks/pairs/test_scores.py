import numpy as np
import pytest
import torch

from ner_trainer.engine.checkpoint import RunState
from ner_trainer.tasks.pairs import task
from tests.support.pairs import sample_pairs, textbook_loss, write_pairs
from tests.support.ranks import train_with
from tests.support.weights import distance


def at_angles(*pairs):
    """Unit vectors in a plane, by degrees."""
    radians = np.radians(np.array(pairs, dtype=np.float32))
    return np.stack([np.cos(radians), np.sin(radians)], axis=-1)


def test_cosines_are_correlated_with_the_gold_scores():
    scores = task.correlation_scores("test", at_angles((0, 90), (0, 60), (0, 0)), np.array([1.0, 2.0, 10.0]))
    assert scores == {"spearman": pytest.approx(1), "pearson": pytest.approx(0.9122, abs=1e-4), "support": 3}


@pytest.mark.parametrize(
    ("angles", "gold", "cause"), [([(0, 10), (0, 50)], [3, 3], "one score"), ([(0, 10), (5, 15)], [1, 3], "one cosine")]
)
def test_an_undefined_correlation_is_explained(angles, gold, cause, caplog):
    assert task.correlation_scores("test", at_angles(*angles), np.array(gold))["spearman"] is None
    assert cause in caplog.text


@pytest.mark.parametrize("cosines_at_once", [4, 100])
def test_retrieval_ranks_distinct_texts_and_accepts_any_partner(monkeypatch, cosines_at_once):
    monkeypatch.setattr(task, "MAX_COSINES_AT_ONCE", cosines_at_once)
    # Text 1 has two partners, text 10 is two texts' partner, and text 3 prefers both others to its own.
    ids = np.array([(1, 10), (1, 11), (2, 10), (3, 12)])
    scores = task.retrieval_scores("test", at_angles((0, 5), (0, 40), (10, 5), (20, 170)), ids)
    assert scores == {"recall_at_1": 0.75, "mrr": pytest.approx((3 + 1 / 3) / 4), "support": 4}


def test_a_collapsed_model_ranks_last():
    assert task.retrieval_scores("test", at_angles(*[(0, 0)] * 4), np.arange(8).reshape(4, 2))["mrr"] == 0.25


def contrastive_loss(text_ids, embeddings):
    parts = task.InBatchNegatives(np.array(text_ids), 0.05).losses(range(len(text_ids)), embeddings)
    return float(sum(parts))


def test_the_contrastive_loss_in_parts_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(task, "MAX_ANCHORS_AT_ONCE", 3)
    embeddings = torch.tensor(at_angles(*np.random.RandomState(0).uniform(0, 90, (8, 2))))
    expected = 8 * textbook_loss(*embeddings.unbind(1), None)
    assert contrastive_loss(np.arange(16).reshape(8, 2), embeddings) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("text_ids", [[(1, 9), (2, 9)], [(1, 8), (1, 9)], [(1, 2), (2, 1)]])
def test_duplicate_texts_are_not_each_others_negatives(text_ids):
    embeddings = torch.tensor(at_angles((0, 20), (10, 15)))
    assert contrastive_loss(text_ids, embeddings) == 0
    assert contrastive_loss([(1, 2), (3, 4)], embeddings) > 0.5


def test_a_partner_is_no_negative_in_another_texts_pair():
    embeddings = torch.tensor(at_angles((0, 20), (0, 15), (90, 15)), requires_grad=True)
    sum(task.InBatchNegatives(np.array([(1, 8), (1, 9), (2, 9)]), 0.05).losses(range(3), embeddings)).backward()
    assert [bool(gradient.any()) for gradient in embeddings.grad[:, 0]] == [False, False, True]


def test_many_pairs_are_ranked_in_groups(monkeypatch):
    embeddings, ids = at_angles((0, 10), (90, 100), (5, 1), (95, 91)), np.arange(8).reshape(4, 2)
    assert task.retrieval_scores("test", embeddings, ids)["recall_at_1"] == 0.5
    monkeypatch.setattr(task, "MAX_PAIRS_RANKED_TOGETHER", 3)
    assert task.retrieval_scores("test", embeddings, ids) == {"recall_at_1": 1, "mrr": 1, "support": 4}


@pytest.mark.parametrize(("greater_is_better", "best_step"), [(True, 4), (False, 2)])
def test_an_undefined_score_is_never_the_best(greater_is_better, best_step):
    state = RunState()
    for state.step, score in enumerate([None, -0.5, float("nan"), 0.25, None], start=1):
        state.record_validation({"score": score}, "score", greater_is_better)
    assert state.best_step == best_step


@pytest.mark.slow
def test_a_run_whose_score_is_never_defined_keeps_its_last_model(options, tmp_path, caplog):
    last = train_with(options | {"output_dir": tmp_path / "unvalidated"})
    options["validation_file"] = write_pairs(
        tmp_path / "flat.csv", [[*pair, 3] for pair in sample_pairs(4, False, "test")]
    )
    result = train_with(options)
    assert result.metrics["validation"]["spearman"] is None
    assert distance(result.model_dir, last.model_dir) == 0
    assert "never defined, so the last model is kept" in caplog.text


@pytest.mark.parametrize("scored", [False, True])
def test_some_rows_score_as_a_file_of_them_alone(options, pairs, build_task, tmp_path):
    rows, embeddings = np.arange(33) % 3 == 1, at_angles(*np.random.RandomState(0).uniform(0, 90, (33, 2)))
    whole = build_task(options).splits["train"]
    part = build_task(options | {"train_file": write_pairs(tmp_path / "part.csv", pairs[1::3])}).splits["train"]
    assert whole.score_rows(list(embeddings), rows) == part.score(list(embeddings[rows]))
    assert whole.score_rows(list(embeddings), rows)["support"] == 11
