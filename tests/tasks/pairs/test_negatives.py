"""Hard negatives, and single texts."""

import json

import numpy as np
import pytest
import torch

from ner_trainer import Embedder
from ner_trainer.cli import main
from ner_trainer.tasks.pairs.task import ABSENT, InBatchNegatives
from tests.support.pairs import reference_pair_weights, sample_pairs
from tests.support.ranks import train_on, train_with
from tests.support.weights import PLAIN_SGD, assert_same_training, distance


@pytest.fixture
def triplets(pairs, options):
    """Most have one negative, some two and some none."""
    spare = iter(text for pair in sample_pairs(40, False, "test") for text in pair)
    rows = [[*pair, [next(spare) for _ in range((1, 1, 2, 0)[number % 4])]] for number, pair in enumerate(pairs)]
    records = (dict(zip(("anchor", "positive", "negatives"), row, strict=True)) for row in rows)
    options["train_file"].write_text("\n".join(map(json.dumps, records)))
    return rows


@pytest.mark.parametrize(
    ("world_size", "max_tokens"),
    [
        (1, 160),
        pytest.param(2, 160, marks=pytest.mark.distributed),
        pytest.param(2, 4096, marks=pytest.mark.distributed),
        pytest.param(1, 4096, marks=pytest.mark.exhaustive),
    ],
)
def test_triplets_are_trained_and_scored_as_by_an_independent_loop(options, triplets, capsys, world_size, max_tokens):
    options |= PLAIN_SGD | {"learning_rate": 0.005, "test_file": options["train_file"], "max_tokens": max_tokens}
    result = train_on(world_size, options)
    assert_same_training(result.model_dir, reference_pair_weights(options, triplets), options["model_name_or_path"])
    scores = result.metrics["test"]
    capsys.readouterr()
    assert main(["evaluate", str(result.model_dir), str(options["train_file"]), "--json", "--mixed_precision=no"]) == 0
    assert scores == pytest.approx(json.loads(capsys.readouterr().out), abs=1e-4)

    embedder = Embedder.from_pretrained(result.model_dir, mixed_precision="no")
    first, second, negatives = zip(*triplets, strict=True)
    candidates = embedder([*second, *(text for texts in negatives for text in texts)])
    cosines = embedder(first) @ (candidates / np.linalg.norm(candidates, axis=1, keepdims=True)).T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
    assert scores["mrr"] == pytest.approx((1 / ranks).mean(), abs=1e-4)


def test_a_negative_that_is_a_texts_own_partner_or_absent_does_not_count():
    text_ids = np.array([(1, 8, 8), (1, 9, ABSENT)])
    assert sum(InBatchNegatives(text_ids, 0.05).losses(range(2), torch.randn(2, 3, 4))) == 0


def test_a_model_without_dropout_is_given_some_for_single_texts(options, build_task, tiny_model):
    options |= {"model_name_or_path": tiny_model("modernbert", head=False), "dropout": None}
    assert build_task(options, text_column_name="sentence1").build_model().config.mlp_dropout == 0.1
    assert build_task(options).build_model().config.mlp_dropout == 0


@pytest.mark.slow
def test_single_texts_learn_from_dropout(options, pairs, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    options["train_file"].write_text("\n".join(first for first, _ in pairs))
    options |= PLAIN_SGD | {"format": "lines", "holdout_fraction": 0.1, "learning_rate": 0.005, "temperature": 0.001}
    noisy = train_with(options | {"dropout": 0.1})
    assert "33 single texts" in caplog.text
    assert "no noise" not in caplog.text
    quiet = train_with(options | {"output_dir": tmp_path / "quiet"})
    assert "no noise" in caplog.text
    start = options["model_name_or_path"]
    assert distance(noisy.model_dir, start) > 10 * distance(quiet.model_dir, start)
    assert list(noisy.metrics) == ["train"]
