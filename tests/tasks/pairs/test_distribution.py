"""Pairs have all that NER has: processes, budgets, recovery, resume and sharding change nothing."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from ner_trainer.engine.loop import Loop
from ner_trainer.errors import TrainingError
from ner_trainer.tasks.pairs.model import embed_pairs
from ner_trainer.tasks.pairs.task import InBatchNegatives
from tests.support.faults import before_each_step, current, out_of_memory, signal_at_step
from tests.support.pairs import reference_pair_weights, sample_pairs, textbook_loss, write_pairs
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with
from tests.support.tensor_memory import measured_memory
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

DISTRIBUTED, EXHAUSTIVE = pytest.mark.distributed, pytest.mark.exhaustive
DEEPSPEED = [pytest.param(mode, marks=[pytest.mark.slow, EXHAUSTIVE]) for mode in ("zero2", "zero3")]


@pytest.fixture
def options(options, scored, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return options | PLAIN_SGD | {"learning_rate": 0.05 if scored else 0.005}


def assert_matches_textbook(result, options, pairs):
    assert_same_training(result.model_dir, reference_pair_weights(options, pairs), options["model_name_or_path"])


@pytest.mark.parametrize(
    ("scored", "world_size", "rows"),
    [
        pytest.param(False, 2, {"max_tokens": 128}, marks=pytest.mark.floors),
        (True, 1, {"max_tokens": 128}),
        (False, 1, {"max_tokens": 512, "packing": False}),
        pytest.param(True, 2, {"max_tokens": 4096}, marks=DISTRIBUTED),
        pytest.param(False, 2, {"max_tokens": 4096}, marks=DISTRIBUTED),
        pytest.param(False, 2, {"max_tokens": 512, "pad_to_max_length": True, "max_length": 96}, marks=DISTRIBUTED),
        pytest.param(False, 1, {"max_tokens": 4096}, marks=pytest.mark.slow),
        pytest.param(False, 1, {"max_tokens": 128}, marks=EXHAUSTIVE),
        pytest.param(True, 1, {"max_tokens": 4096}, marks=EXHAUSTIVE),
        pytest.param(True, 2, {"max_tokens": 128}, marks=EXHAUSTIVE),
    ],
)
def test_both_losses_match_an_independent_loop(options, pairs, world_size, rows):
    assert_matches_textbook(train_on(world_size, options | rows), options, pairs)


@pytest.mark.distributed
@pytest.mark.parametrize("sharding", ["fsdp", pytest.param("optimizer", marks=EXHAUSTIVE), *DEEPSPEED])
def test_the_contrastive_loss_matches_an_independent_loop_under_every_sharding(options, pairs, sharding):
    """In CI, the engine's launch matrix has the other shardings."""
    assert_matches_textbook(train_on(2, options | {"sharding": sharding, "max_tokens": 128}), options, pairs)


def fail_once(with_gradients, at_call):
    """Run out of memory on rank 1 in step 1: while it embeds for the gather, or after the others have used that."""
    calls = []
    before_each_step(lambda loop: None)

    def embed(model, inputs):
        if current["step"] == 1 and own_rank() == 1 and torch.is_grad_enabled() == with_gradients:
            calls.append(inputs)
            if len(calls) == at_call:
                out_of_memory()
        return embed_pairs(model, inputs)

    InBatchNegatives.embed = staticmethod(embed)


@pytest.mark.distributed
@pytest.mark.parametrize(("with_gradients", "at_call"), [(False, 1), (True, 2)])
def test_out_of_memory_on_one_rank_is_survived(options, pairs, with_gradients, at_call):
    result = train_on(2, options | {"max_tokens": 256}, partial(fail_once, with_gradients, at_call))
    assert result.metrics["train"]["oom_recoveries"] == 1
    assert_matches_textbook(result, options, pairs)


def fail_always():
    if own_rank() == 1:
        before_each_step(lambda loop: setattr(InBatchNegatives, "embed", staticmethod(out_of_memory)))


@pytest.mark.distributed
def test_a_rank_with_no_memory_at_all_stops_every_rank(options):
    for error in outcomes_on(2, train_with, options, fail_always):
        assert isinstance(error, TrainingError)
        assert "no memory for one example" in str(error)


def gradients_with_dropout(options, prepare=None):
    """Return step 1's gradient from the engine, and that of one graph over the whole batch with the same masks."""

    def compare(loop):
        worker, batch, current["step"] = loop.worker, loop.batches[1], 1
        plain = copy.deepcopy(worker.replica.model).train()
        plain.get_input_embeddings().sparse = False
        worker.replica.model.train()
        worker.forward_backward(batch, 1)
        turns = worker.schedule(batch, worker.examples.sizes, worker.row_shape)
        embedded, cuts = {}, worker.cluster.gather([turn.micro_batch for turn in turns])
        for rank, micro_batches in enumerate(cuts):
            peer = copy.copy(worker)
            peer.cluster = replace(worker.cluster, rank=rank)
            for number, micro_batch in enumerate(micro_batches):
                peer.seed_dropout(1, number)
                embedded.update(
                    zip(micro_batch.examples, embed_pairs(plain, worker.examples.collate(micro_batch)), strict=True)
                )
        plain.zero_grad()
        textbook_loss(*torch.stack([embedded[index] for index in batch]).unbind(1), None).backward()
        cached = {name: parameter.grad.clone() for name, parameter in worker.replica.parameters.items()}
        raise GradientsFound(
            cached, {name: plain.get_parameter(name).grad for name in cached}, len(cuts[-1]), worker.budget.recoveries
        )

    Loop.train = compare
    with pytest.raises(GradientsFound) as caught:
        train_with(options, prepare)
    return caught.value.args


class GradientsFound(Exception):
    pass


@pytest.mark.distributed
@pytest.mark.parametrize("prepare", [None, partial(fail_once, True, 2)])
def test_the_cached_gradient_is_the_whole_batchs_with_dropout_and_after_a_retry(options, prepare):
    options |= {"dropout": 0.3, "max_tokens": 256}
    for cached, plain, micro_batches, _ in (found := outcomes_on(2, gradients_with_dropout, options, prepare)):
        assert micro_batches > 1
        assert distance(cached, plain) < 1e-5 * max(gradient.abs().max() for gradient in plain.values())
    assert [recoveries for *_, recoveries in found] == [0, bool(prepare)]


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(options, tmp_path):
    options |= {"optim": "adamw", "dropout": 0.1, "max_tokens": 256, "checkpointing_steps": 1}
    unbroken = train_on(1, options | {"output_dir": tmp_path / "unbroken"})
    assert outcomes_on(1, train_with, options, partial(signal_at_step, 4)) == [None]
    resumed = train_on(1, options)
    assert resumed.metrics["train"]["resumed_from_step"] == 4
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


@pytest.mark.slow
def test_a_batch_of_1024_needs_hardly_more_memory_than_one_of_64(options, tiny_model, tmp_path):
    options |= {"train_file": write_pairs(tmp_path / "many.csv", sample_pairs(1024, scored=False))}
    options |= {"model_name_or_path": tiny_model(head=False, hidden_size=128, intermediate_size=512)}
    options |= {"max_tokens": 2048, "max_train_steps": 1, "dropout": 0.1}
    [(_, small)], [(_, large)] = (outcomes_on(1, measured_memory, options | {"batch_size": n}) for n in (64, 1024))
    print(f"activations: {small:,} bytes at 64, {large:,} at 1,024")
    assert large < 1.15 * small
