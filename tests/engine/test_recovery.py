"""Running out of memory costs one rank some time, and changes nothing else."""

import ctypes
import resource
from functools import partial

import psutil
import pytest
import torch

from ner_trainer.errors import TrainingError
from ner_trainer.runtime.batching import TokenBudget
from ner_trainer.runtime.devices import is_out_of_memory
from ner_trainer.runtime.pretrained import checkpoints_activations
from ner_trainer.tasks.ner.task import NerTask
from tests.support.faults import around_loss, before_each_step, failing_mid_backward, out_of_memory
from tests.support.ranks import Ranks, outcomes_on, own_rank, train_on, train_with
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights

M_ARENA_MAX = -8


def fail_once(fail, at_step, at_call):
    calls = []

    def wrapper(step, loss, model, inputs):
        calls.append(step)
        return fail(loss, model, inputs) if step == at_step and calls.count(step) == at_call else loss(model, inputs)

    around_loss(wrapper, rank=1)


@pytest.mark.parametrize(
    ("fail", "at_step", "at_call"),
    [
        (failing_mid_backward, 3, 2),
        pytest.param(out_of_memory, 0, 1, marks=pytest.mark.distributed),
        pytest.param(failing_mid_backward, 0, 1, marks=pytest.mark.exhaustive),
        pytest.param(out_of_memory, 3, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_one_rank_redoes_its_share(options, fail, at_step, at_call):
    options |= PLAIN_SGD | {"max_tokens": 64}
    result = train_on(2, options, partial(fail_once, fail, at_step, at_call))
    assert result.metrics["train"]["oom_recoveries"] == 1
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def fail_in_the_synchronising_pass(fail):
    TokenBudget.is_safe = lambda *_: True
    fail_once(fail, at_step=3, at_call=1)


@pytest.mark.distributed
def test_the_forward_of_the_synchronising_pass_can_still_be_retried(options):
    options |= PLAIN_SGD
    result = train_on(2, options, partial(fail_in_the_synchronising_pass, out_of_memory))
    assert result.metrics["train"]["oom_recoveries"] == 1
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.distributed
def test_the_backward_of_the_synchronising_pass_is_fatal_and_names_a_budget(options):
    errors = outcomes_on(2, train_with, options, partial(fail_in_the_synchronising_pass, failing_mid_backward))
    assert isinstance(errors[0], Exception)
    assert "Run the same command with --max_tokens" in str(errors[1])


def fail_without_recomputation():
    around_loss(
        lambda _, loss, model, inputs: (loss if checkpoints_activations(model) else out_of_memory)(model, inputs),
        rank=1,
    )


@pytest.mark.distributed
def test_gradient_checkpointing_comes_after_the_smallest_budget(options):
    options |= PLAIN_SGD
    with Ranks(2, train_with, options, fail_without_recomputation) as ranks:
        result, _ = ranks.outcomes()
        *budgets, last = [line for line in ranks.log(1).splitlines() if "ran out of memory" in line]
    assert budgets
    assert all("tokens at a time" in line for line in budgets)
    assert "gradient checkpointing" in last
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.distributed
def test_when_nothing_helps_every_rank_fails_with_the_breakdown(options):
    for error in outcomes_on(2, train_with, options, partial(around_loss, out_of_memory, rank=1)):
        assert isinstance(error, TrainingError)
        assert all(part in str(error) for part in ("Rank 1 has no memory", "weights", "activations", "--max_length"))


def fail_large_predictions():
    predict = NerTask.predict

    def patched(task, model, inputs):
        fails = own_rank() == 1 and inputs["input_ids"].numel() > 200
        return (out_of_memory if fails else predict)(task, model, inputs)

    NerTask.predict = patched


@pytest.mark.distributed
def test_evaluation_recovers_with_the_same_scores(options, trained_model, tmp_path):
    options |= {"model_name_or_path": trained_model, "test_file": SAMPLE / "test.csv", "learning_rate": 1e-4}
    result = train_on(2, options, fail_large_predictions)
    assert result.metrics["train"]["oom_recoveries"] >= 1
    assert result.metrics["test"] == train_on(1, options | {"output_dir": tmp_path / "calm"}).metrics["test"]
    assert result.metrics["test"]["f1"] > 0


def limit_address_space():
    # When an allocation fails, glibc may reserve 64 MiB of addresses for a new arena, which the limit would count.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)

    def limit(loop):
        if own_rank() == 1 and loop.state.step == 1:
            loop.worker.budget.max_tokens = 100_000
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, -1))

    before_each_step(limit)


@pytest.mark.distributed
def test_a_real_allocation_failure_is_survived(options, tiny_model, tmp_path):
    # A rank's share needs about 300 MiB at once in this wide model.
    options |= PLAIN_SGD | {"model_name_or_path": tiny_model(intermediate_size=4096), "max_tokens": 256}
    options |= {"train_file": write_csv(tmp_path / "all.csv", sample_rows("train")), "batch_size": 400}
    result = train_on(2, options, limit_address_space)
    assert result.metrics["train"]["oom_recoveries"] >= 1
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def test_every_kind_of_out_of_memory_error_is_recognised():
    messages = ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: can't allocate memory"]
    assert all(map(is_out_of_memory, [MemoryError(), torch.OutOfMemoryError(), *map(RuntimeError, messages)]))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
