"""What only CUDA can show. These need no download, and one GPU: where there is no second, two ranks share it."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from ner_trainer import InputError, Tagger
from ner_trainer.engine import distributed
from ner_trainer.engine.loop import Loop
from ner_trainer.launch import REQUIRE_GPU
from ner_trainer.tasks.ner.model import TorchNerRuntime
from tests.support.commands import flags
from tests.support.faults import before_each_step, freeze_at_step, signal_at_step
from tests.support.incomplete import partial_options
from tests.support.pairs import reference_pair_weights, sample_pairs, write_pairs
from tests.support.ranks import Ranks, free_port, outcomes_on, torch_variables, train_on, train_with
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.support.texts import reference_text_weights, sample_texts, save_tiny_seq2seq, write_texts
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights

pytestmark = pytest.mark.gpu
cuda_only = pytest.mark.gpu(dry_run=False)

GPUS = torch.cuda.device_count()


@pytest.fixture(autouse=True)
def _never_on_the_cpu(monkeypatch):
    monkeypatch.setenv(REQUIRE_GPU, "1" if GPUS else "0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("max_tokens", [64, "auto"])
def test_a_gpu_matches_an_independent_loop_on_the_cpu(options, max_tokens):
    options |= PLAIN_SGD | {"max_tokens": max_tokens}
    result = train_on(1, options)
    assert result.metrics["train"]["peak_memory_kind"] == ("device" if GPUS else "resident")
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def train_and_count_skipped_graphs(options):
    """A failure to compile or to capture only logs a line, and trains eagerly."""
    compiled = []
    before_each_step(lambda loop: compiled.append(loop.worker.compiled))
    train_with(options, allow_a_shared_gpu)
    as_asked = all(layers and layers.uses_cuda_graphs == bool(GPUS) for layers in compiled)
    return as_asked, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=cuda_only)])
def test_cuda_graphs_match_an_independent_loop(options, world_size):
    options |= PLAIN_SGD | {"max_tokens": 256, "torch_compile": True}
    found = outcomes_on(world_size, train_and_count_skipped_graphs, options, variables=as_if_on_two_hosts)
    assert found == [(True, 0)] * world_size
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


def forbid_waiting_for_the_device():
    train_step = Loop.train_step

    def strict(loop, *arguments):
        torch.cuda.set_sync_debug_mode("error" if loop.state.step else "default")
        try:
            return train_step(loop, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    Loop.train_step = strict


@cuda_only
def test_the_host_queues_a_step_without_waiting(options):
    # Only full batches: transformers reads the mask of a lone sentence, which is not packed.
    options |= {"train_file": SAMPLE / "train.csv", "num_train_epochs": None, "max_train_steps": 3}
    result = train_on(1, options | {"mixed_precision": "fp16"}, forbid_waiting_for_the_device)
    assert result.metrics["train"]["steps"] == 3


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_partial_labels_train_as_on_the_cpu(options, tmp_path, monkeypatch, head):
    options |= PLAIN_SGD | partial_options(tmp_path) | {"head": head, "learning_rate": 0.1}
    found = train_on(1, options).model_dir
    monkeypatch.delenv(REQUIRE_GPU)
    assert distance(found, train_on(1, options | {"use_cpu": True, "output_dir": tmp_path / "cpu"}).model_dir) < 1e-4


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_and_tags(options, precision):
    options |= {"train_file": SAMPLE / "train.csv", "test_file": SAMPLE / "train.csv", "num_train_epochs": 8}
    result = train_on(1, options | {"mixed_precision": precision})
    assert result.metrics["test"]["f1"] > 0.8
    assert Tagger.from_pretrained(result.model_dir)("Mara Quillon flew to Eldermouth for the talks.")


TEXTS = [" ".join(words) for words, _ in sample_rows("train")[:200]]


def test_a_gpu_finds_the_entities_that_a_cpu_does(trained_model):
    texts = [*TEXTS, " ".join(TEXTS)]
    found, expected = (
        [
            entity
            for own in Tagger.from_pretrained(trained_model, device=device, mixed_precision="no")(texts)
            for entity in own
        ]
        for device in (None, "cpu")
    )
    assert len(found) > 200
    assert found == [pytest.approx(entity, abs=1e-3) for entity in expected]


@cuda_only
@pytest.mark.parametrize("count", [1, 200])
def test_the_host_queues_a_prediction_without_waiting(trained_model, monkeypatch, count):
    def strict(*arguments, start=TorchNerRuntime._start):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return start(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    tagger = Tagger.from_pretrained(trained_model)
    expected = tagger(TEXTS[:count])
    monkeypatch.setattr(TorchNerRuntime, "_start", strict)
    assert tagger(TEXTS[:count]) == expected


@pytest.mark.parametrize("scored", [True, False])
def test_pairs_match_an_independent_loop(options, tiny_model, tmp_path, scored):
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


def test_text_to_text_matches_an_independent_loop(options, tmp_path):
    pytest.importorskip("sacrebleu")
    pytest.importorskip("rouge_score")
    rows, start = sample_texts(33), save_tiny_seq2seq(tmp_path / "t5")
    options |= {"task": "text2text", "train_file": write_texts(tmp_path / "a.csv", rows), "model_name_or_path": start}
    options |= PLAIN_SGD | {"learning_rate": 0.1, "max_target_length": 32, "num_beams": 2}
    assert_same_training(train_on(1, options).model_dir, reference_text_weights(options, rows), start)


@cuda_only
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


@cuda_only
def test_two_ranks_on_one_gpu_are_refused(options):
    errors = outcomes_on(2, train_with, options, variables=lambda *place: torch_variables(*place) | {"LOCAL_RANK": 0})
    assert any(isinstance(error, InputError) and "same GPU" in str(error) for error in errors)


@cuda_only
def test_attention_never_runs_in_cudnn(options, tiny_model):
    options |= {"model_name_or_path": tiny_model(hidden_size=128), "mixed_precision": "fp16", "max_train_steps": 1}
    with torch.autograd.profiler.profile() as recording:
        Tagger.from_pretrained(train_on(1, options).model_dir)(["Ada left.", "Mara Quillon flew to Eldermouth."])
    kernels = {event.name for event in recording.function_events if "_scaled_dot_product_" in event.name}
    assert kernels
    assert not [name for name in kernels if "cudnn" in name]


def as_if_on_two_hosts(rank, world_size, port):
    """NCCL refuses two ranks of one host on one GPU."""
    return torch_variables(rank, world_size, port) | ({"NCCL_HOSTID": rank, "NCCL_IB_DISABLE": 1} if GPUS == 1 else {})


def allow_a_shared_gpu():
    distributed.refuse_clashing_devices = lambda devices: None


def train_and_list_contexts(options, prepare=None):
    allow_a_shared_gpu()
    train_with(options, prepare)
    return torch.distributed.get_backend(), [index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)]


@pytest.mark.parametrize("backend", [pytest.param("nccl", marks=cuda_only), "gloo"])
@pytest.mark.parametrize("sharding", ["none", "optimizer", "fsdp", "zero2", "zero3"])
def test_two_ranks_match_an_independent_loop_and_each_touches_only_its_own_gpu(options, sharding, backend):
    if sharding.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    options |= PLAIN_SGD | {"sharding": sharding, "max_tokens": 64, "ddp_backend": backend, "ddp_timeout": 60}
    found = outcomes_on(2, train_and_list_contexts, options, variables=as_if_on_two_hosts)
    assert found == [(backend, [rank % GPUS] if GPUS else []) for rank in (0, 1)]
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize(("hook", "error"), [("fp16", 2e-3), pytest.param("bf16", 2e-2, marks=cuda_only)])
def test_compression_only_rounds_the_gradients(options, hook, error):
    options |= PLAIN_SGD | {"ddp_comm_hook": hook, "ddp_timeout": 60}
    outcomes_on(2, train_and_list_contexts, options, variables=as_if_on_two_hosts)
    assert 1e-5 < distance(options["output_dir"] / "model", reference_weights(options)) < error


@cuda_only
def test_a_frozen_peer_is_explained_though_nccl_aborts(options, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")  # or torch waits a minute before it aborts
    options |= {"ddp_timeout": 20}
    with Ranks(2, train_and_list_contexts, options, partial(freeze_at_step, 2), variables=as_if_on_two_hosts) as ranks:
        ranks.wait_until(lambda: "same command resumes" in ranks.log(0), while_running=False)


FAILING_SCRIPT = """
import time
from ner_trainer import train
from ner_trainer.provisional import parse_options
from tests.engine.test_gpu import allow_a_shared_gpu
from tests.support.faults import before_each_step
from tests.support.ranks import own_rank

allow_a_shared_gpu()
before_each_step(lambda loop: loop.state.step == 2 and (time.sleep(600) if own_rank() else 1 / 0))
train(parse_options())
"""


def test_a_script_that_fails_on_one_rank_exits_without_the_other(options):
    port, command = free_port(), [sys.executable, "-c", FAILING_SCRIPT, *flags(options)]
    variables = [{name: str(value) for name, value in as_if_on_two_hosts(rank, 2, port).items()} for rank in (0, 1)]
    with subprocess.Popen(command, env=os.environ | variables[1]) as other:
        try:
            done = subprocess.run(command, env=os.environ | variables[0], capture_output=True, text=True, timeout=120)
        finally:
            other.kill()
    assert done.returncode
    assert "ZeroDivisionError" in done.stderr
