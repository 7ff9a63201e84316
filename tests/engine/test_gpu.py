"""What only CUDA can show. These need no download."""

from functools import partial

import pytest
import torch

from ner_trainer import InputError, Tagger
from ner_trainer.engine.launch import REQUIRE_GPU
from tests.support.faults import before_each_step, signal_at_step
from tests.support.pairs import reference_pair_weights, sample_pairs, write_pairs
from tests.support.ranks import outcomes_on, own_rank, torch_variables, train_on, train_with
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _never_on_the_cpu(monkeypatch):
    monkeypatch.setenv(REQUIRE_GPU, "1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("max_tokens", [64, "auto"])
def test_a_gpu_matches_an_independent_loop_on_the_cpu(options, max_tokens):
    options |= PLAIN_SGD | {"max_tokens": max_tokens}
    result = train_on(1, options)
    assert result.metrics["train"]["peak_memory_kind"] == "device"
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_and_tags(options, precision):
    options |= {"train_file": SAMPLE / "train.csv", "test_file": SAMPLE / "train.csv", "num_train_epochs": 8}
    result = train_on(1, options | {"mixed_precision": precision})
    assert result.metrics["test"]["f1"] > 0.8
    assert Tagger.from_pretrained(result.model_dir)("Mara Quillon flew to Eldermouth for the talks.")


@pytest.mark.parametrize("scored", [True, False])
def test_pairs_match_an_independent_loop_too(options, tiny_model, tmp_path, scored):
    pairs = sample_pairs(33, scored)
    options |= PLAIN_SGD | {"task": "pairs", "learning_rate": 0.05 if scored else 0.005, "max_tokens": 256}
    options |= {"train_file": write_pairs(tmp_path / "pairs.csv", pairs), "model_name_or_path": tiny_model(head=False)}
    expected = reference_pair_weights(options, pairs)
    assert_same_training(train_on(1, options).model_dir, expected, options["model_name_or_path"])


def cap_memory_after_the_first_step():
    def cap(loop):
        if loop.state.step == 1:
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + 100 * 2**20
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
            loop.worker.budget.max_tokens = 100_000

    before_each_step(cap)


def test_the_real_allocator_running_out_is_survived(options, tiny_model, tmp_path):
    options |= PLAIN_SGD | {"model_name_or_path": tiny_model(intermediate_size=4096), "max_tokens": 256}
    options |= {"train_file": write_csv(tmp_path / "all.csv", sample_rows("train")), "batch_size": 400}
    result = train_on(1, options, cap_memory_after_the_first_step)
    assert result.metrics["train"]["oom_recoveries"] >= 1
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def test_a_gpus_checkpoint_resumes_on_the_cpu(options, tmp_path, monkeypatch):
    options |= {"checkpointing_steps": 2}
    outcomes_on(1, train_with, options, partial(signal_at_step, 3))
    expected = train_on(1, options | {"output_dir": tmp_path / "unbroken"})
    monkeypatch.delenv(REQUIRE_GPU)
    assert distance(train_on(1, options | {"use_cpu": True}).model_dir, expected.model_dir) < 1e-3


def test_two_ranks_on_one_gpu_are_refused(options):
    errors = outcomes_on(2, train_with, options, variables=lambda *place: torch_variables(*place) | {"LOCAL_RANK": 0})
    assert any(isinstance(error, InputError) and "same GPU" in str(error) for error in errors)


def train_and_list_contexts(options):
    train_with(options)
    return own_rank(), [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("sharding", ["none", "optimizer", "fsdp", "zero2", "zero3"])
def test_two_gpus_match_it_and_each_rank_touches_only_its_own(options, sharding):
    if sharding.startswith("zero"):
        pytest.importorskip("deepspeed")
    options |= PLAIN_SGD | {"sharding": sharding, "max_tokens": 64}
    assert outcomes_on(2, train_and_list_contexts, options) == [(0, [0]), (1, [1])]
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])
