"""The promise: processes, token budgets and packing change the time, and nothing else."""

import os
from functools import partial

import pytest
import torch

from ner_trainer.tasks.ner.task import NerTask
from tests.support.faults import around_loss, before_each_step
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.sample import SAMPLE
from tests.support.weights import PLAIN_SGD, TOLERANCE, assert_same_training, distance, reference_weights

pytestmark = pytest.mark.floors


@pytest.mark.parametrize(
    ("world_size", "max_tokens"),
    [
        (1, 64),
        (1, 4096),
        (2, 64),
        pytest.param(3, 4096, marks=pytest.mark.distributed),
        pytest.param(2, 4096, marks=pytest.mark.exhaustive),
        pytest.param(3, 64, marks=pytest.mark.exhaustive),
    ],
)
def test_unclipped_sgd_matches_an_independent_loop(options, world_size, max_tokens):
    options |= PLAIN_SGD | {"max_tokens": max_tokens}
    result = train_on(world_size, options)
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize(
    "change", [{"packing": False}, {"pad_to_max_length": True, "max_length": 64}, {"gradient_checkpointing": True}]
)
def test_padding_and_gradient_checkpointing_match_an_independent_loop(options, change):
    options |= PLAIN_SGD | change | {"max_grad_norm": 0.5, "max_tokens": 256}
    assert_same_training(train_on(1, options).model_dir, reference_weights(options), options["model_name_or_path"])


def modes_of_a_model_built_partly_in_eval_mode(options):
    """As when a task wraps a pretrained encoder, which arrives in evaluation mode, in a new module."""
    modes, build = [], NerTask.build_model

    def build_partly_in_eval_mode(task, **settings):
        (model := build(task, **settings).train()).bert.eval()
        return model

    NerTask.build_model = build_partly_in_eval_mode
    around_loss(lambda _, loss, model, inputs: modes.append(model.bert.training) or loss(model, inputs))
    train_with(options | {"packing": False})
    return set(modes)


def test_every_module_trains_in_training_mode(options):
    assert outcomes_on(1, modes_of_a_model_built_partly_in_eval_mode, options) == [{True}]


def leave_the_encoder_out_of_odd_steps():
    def wrapper(step, loss, model, inputs):
        return model.classifier.bias.square().sum() * len(inputs["word_slots"]) if step % 2 else loss(model, inputs)

    around_loss(wrapper)


@pytest.mark.distributed
def test_a_weight_that_a_step_leaves_unused_moves_alike_on_one_rank_and_two(options, tmp_path):
    options |= {"dropout": 0, "learning_rate": 0.01, "weight_decay": 0.1, "mixed_precision": "no"}
    [one], [two, _] = (
        outcomes_on(
            ranks, train_with, options | {"output_dir": tmp_path / str(ranks)}, leave_the_encoder_out_of_odd_steps
        )
        for ranks in (1, 2)
    )
    assert_same_training(two.model_dir, one.model_dir, options["model_name_or_path"])


@pytest.mark.distributed
def test_adamw_gives_the_same_weights_and_scores(options, trained_model, tmp_path):
    options |= {"model_name_or_path": trained_model, "num_train_epochs": 3, "learning_rate": 3e-3}
    # 50 sentences leave a last batch of 2.
    options |= {"train_file": SAMPLE / "validation.csv", "validation_file": SAMPLE / "validation.csv"}
    options |= {"test_file": SAMPLE / "test.csv"}
    alone = train_on(1, options)
    assert alone.metrics["validation"]["f1"] > 0
    for world_size, max_tokens in [(2, 4096), (3, 64)]:
        found = train_on(world_size, options | {"max_tokens": max_tokens, "output_dir": tmp_path / str(world_size)})
        assert_same_training(found.model_dir, alone.model_dir, options["model_name_or_path"])
        assert found.metrics["validation"] == alone.metrics["validation"]
        assert found.metrics["test"] == alone.metrics["test"]


def overflow_on_rank_1(at_step):
    # A low scale to start from, so that this is the only overflow.
    before_each_step(lambda loop: loop.state.step or loop.replica.load_scaler_state({"scale": 1024, "good_steps": 0}))
    around_loss(lambda step, loss, model, inputs: loss(model, inputs) * (1e6 if step == at_step else 1), rank=1)


@pytest.mark.distributed
@pytest.mark.parametrize("sharding", ["none", "optimizer", "fsdp"])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(options, sharding):
    options |= PLAIN_SGD | {"mixed_precision": "fp16", "sharding": sharding, "learning_rate": 0.02}
    result = train_on(2, options, partial(overflow_on_rank_1, 1))
    expected = reference_weights(options, skipped_steps=[1])
    assert_same_training(result.model_dir, expected, options["model_name_or_path"])
    assert distance(result.model_dir, reference_weights(options)) > 10 * TOLERANCE


def test_a_launch_configs_accumulation_cannot_scale_the_gradient(options, monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    options |= PLAIN_SGD
    assert_same_training(train_on(1, options).model_dir, reference_weights(options), options["model_name_or_path"])
    assert "gradient_accumulation_steps has no effect" in caplog.text


def train_twice_in_own_group(options):
    address = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
    torch.distributed.init_process_group("gloo", address, rank=int(os.environ["TEST_RANK"]), world_size=2)
    first = train_with(options)
    second = train_with(options | {"mixed_precision": "bf16", "output_dir": options["output_dir"] / "again"})
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    return first, second, int(total)


@pytest.mark.distributed
def test_an_existing_group_is_adopted_and_left_open(options):
    options |= PLAIN_SGD
    (first, second, total), _ = outcomes_on(
        2, train_twice_in_own_group, options, variables=lambda rank, _, port: {"TEST_RANK": rank, "TEST_PORT": port}
    )
    assert total == first.metrics["train"]["world_size"] == second.metrics["train"]["world_size"] == 2
    assert_same_training(first.model_dir, reference_weights(options), options["model_name_or_path"])
    assert 0 < distance(first.model_dir, second.model_dir) < 0.02
