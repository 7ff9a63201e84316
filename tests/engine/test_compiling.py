"""--torch_compile changes the time alone, and whatever it cannot do runs eagerly, with a message."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ner_trainer.engine import run
from ner_trainer.engine.step import Worker
from ner_trainer.runtime.packing import CompiledLayers
from tests.support.commands import accelerate_launch, flags
from tests.support.faults import around_loss, before_each_step, out_of_memory, signal_at_step
from tests.support.pairs import reference_pair_weights, sample_pairs, write_pairs
from tests.support.ranks import Ranks, outcomes_on, train_on, train_with
from tests.support.sample import write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights

BACKEND = "ACCELERATE_DYNAMO_BACKEND"


@pytest.fixture
def options(options, monkeypatch):
    """aot_eager traces as Inductor does, and spares the C++ compiler. Rows of 128 two at a time are two shapes."""
    monkeypatch.setenv(BACKEND, "aot_eager")
    return options | PLAIN_SGD | {"torch_compile": True, "max_tokens": 256}


@pytest.fixture
def only_traced(options, monkeypatch):
    """Use the backend that only traces, where the subject is when to compile and not what comes of it."""
    monkeypatch.setenv(BACKEND, "eager")


def train_counting(options, prepare=None):
    """Dynamo's counts, and for each forward pass whether it was compiled."""
    passes, select = [], Worker.select_layers

    def watched(worker, inputs):
        select(worker, inputs)
        if inputs is not None:  # else it is about to predict
            passes.append(bool(worker.compiled and worker.compiled.selected))

    Worker.select_layers = watched
    train_with(options, prepare)
    counters = torch._dynamo.utils.counters
    return {"graphs": counters["stats"]["unique_graphs"], "breaks": len(counters["graph_break"]), "passes": passes}


def assert_trains_compiled(world_size, options, expected):
    for found in outcomes_on(world_size, train_counting, options):
        assert found["graphs"]
        assert not found["breaks"]
        assert all(found["passes"])
    assert_same_training(options["output_dir"] / "model", expected, options["model_name_or_path"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "world_size", "recomputes"),
    [
        ("bert", 2, False),
        ("modernbert", 1, True),
        pytest.param("roberta", 1, False, marks=pytest.mark.exhaustive),
        pytest.param("modernbert", 1, False, marks=pytest.mark.exhaustive),
    ],
)
def test_compiled_layers_match_eager_ones(options, tiny_model, tmp_path, family, world_size, recomputes):
    options |= {"model_name_or_path": tiny_model(family), "gradient_checkpointing": recomputes}
    eager = train_on(1, options | {"torch_compile": False, "output_dir": tmp_path / "eager"})
    assert_trains_compiled(world_size, options, eager.model_dir)


@pytest.mark.floors
def test_a_dynamo_backend_in_the_environment_compiles_padded_rows_with_gradient_checkpointing(options):
    options |= {"gradient_checkpointing": True, "pad_to_max_length": True, "max_length": 64, "max_tokens": 1024}
    options |= {"torch_compile": None}
    assert_trains_compiled(1, options, reference_weights(options))


@pytest.mark.slow
def test_compiled_layers_match_an_independent_loop_for_a_contrastive_loss(options, tiny_model, tmp_path):
    pairs = sample_pairs(32, scored=False)
    options |= {
        "task": "pairs",
        "learning_rate": 0.005,
        "max_tokens": 4096,
        "model_name_or_path": tiny_model(head=False),
    }
    options |= {"train_file": write_pairs(tmp_path / "pairs.csv", pairs), "num_train_epochs": 1}
    assert_trains_compiled(1, options, reference_pair_weights(options, pairs))


@pytest.mark.usefixtures("only_traced")
@pytest.mark.slow
@pytest.mark.parametrize("at_first", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_run_resumes_with_the_flag_changed(options, at_first):
    options |= {"checkpointing_steps": 2, "max_tokens": 128}
    assert outcomes_on(1, train_with, options | {"torch_compile": at_first}, partial(signal_at_step, 3)) == [None]
    [result] = outcomes_on(1, train_with, options | {"torch_compile": not at_first})
    assert result.metrics["train"]["resumed_from_step"] == 2
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def forecast_a_budget(max_tokens):
    forecast = run._forecast
    run._forecast = lambda *given: (replace(forecast(*given)[0], max_tokens=max_tokens), False)


def die_on_a_small_budget():
    forecast_a_budget(128)
    signal_at_step(3)


@pytest.mark.usefixtures("only_traced")
@pytest.mark.slow
def test_a_resume_with_more_memory_compiles_the_shapes_of_its_saved_budget(options):
    options |= {"checkpointing_steps": 2, "max_tokens": "auto"}
    assert outcomes_on(1, train_with, options, die_on_a_small_budget) == [None]
    [found] = outcomes_on(1, train_counting, options, partial(forecast_a_budget, 1024))
    assert found["passes"]
    assert all(found["passes"])


@pytest.mark.slow
def test_inductor_matches_and_resumes_bit_for_bit_with_dropout(options, tmp_path, monkeypatch):
    monkeypatch.delenv(BACKEND)
    options |= {"max_tokens": 128}
    assert_trains_compiled(1, options | {"output_dir": tmp_path / "exact"}, reference_weights(options))
    options |= {"dropout": 0.1, "checkpointing_steps": 2}
    assert outcomes_on(1, train_with, options, partial(signal_at_step, 3)) == [None]
    [resumed], [unbroken] = (outcomes_on(1, train_with, options | o) for o in ({}, {"output_dir": tmp_path / "whole"}))
    assert distance(resumed.model_dir, unbroken.model_dir) == 0
    assert distance(resumed.model_dir, tmp_path / "exact" / "model") > 1e-3


@pytest.mark.exhaustive
def test_a_real_launcher_with_a_dynamo_backend_compiles(options, monkeypatch):
    monkeypatch.delenv(BACKEND)
    options |= {"torch_compile": None, "max_tokens": 128}
    launcher = ["--num_processes", 1, "--dynamo_backend", "aot_eager", "--num_cpu_threads_per_process", 1]
    done = accelerate_launch(*launcher, "-m", "ner_trainer", *flags(options))
    assert "Compiling took" in done.stderr
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize(
    ("world_size", "change", "reason"),
    [
        pytest.param(2, {"sharding": "fsdp"}, "does not work with --sharding fsdp", marks=pytest.mark.distributed),
        (1, {"packing": False}, "rows that are packed"),
    ],
)
def test_what_has_no_fixed_shapes_runs_eagerly(options, world_size, change, reason):
    assert_falls_back(world_size, options | change, reason)


def test_gradient_caching_runs_eagerly(options, tiny_model, tmp_path, caplog):
    options |= {"task": "pairs", "model_name_or_path": tiny_model(head=False), "max_tokens": 64}
    train_on(1, options | {"train_file": write_pairs(tmp_path / "pairs.csv", sample_pairs(32, scored=False))})
    assert "a share does not fit in one micro-batch" in caplog.text


def lose_the_compiler():
    torch._inductor.config.cpp.cxx = (None, "/no/such/compiler")
    torch._inductor.config.force_disable_caches = True


@pytest.mark.slow
def test_a_machine_without_a_compiler_runs_eagerly(options, monkeypatch):
    monkeypatch.delenv(BACKEND)
    assert_falls_back(1, options, "C++ compiler", lose_the_compiler)


def assert_falls_back(world_size, options, reason, prepare=None):
    with Ranks(world_size, train_with, options, prepare) as ranks:
        result, *_ = ranks.outcomes()
        [message] = [line for line in ranks.log().splitlines() if "goes on without --torch_compile" in line]
    assert reason in message
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def fail_once_then_die():
    steps = []

    def wrapper(step, loss, model, inputs):
        steps.append(step)
        return (out_of_memory if steps.count(1) == step == 1 else loss)(model, inputs)

    around_loss(wrapper)
    signal_at_step(3)


def fail_to_compile_then_die():
    CompiledLayers.select = out_of_memory
    signal_at_step(3)


@pytest.mark.usefixtures("only_traced")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [(fail_once_then_die, "redoes its share with no compilation"), (fail_to_compile_then_die, "compiling failed")],
)
def test_out_of_memory_ends_compilation_for_good(options, fault, message):
    options |= {"checkpointing_steps": 2, "max_tokens": 128}
    with Ranks(1, train_with, options, fault) as ranks:
        assert ranks.outcomes() == [None]
        assert message in ranks.log()
    with Ranks(1, train_with, options) as ranks:
        [result] = ranks.outcomes()
        assert "stays eager" in ranks.log()
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def graphs_by_step(options):
    graphs = []
    before_each_step(lambda loop: graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    train_with(options)
    return [*graphs, torch._dynamo.utils.counters["stats"]["unique_graphs"]]


@pytest.mark.usefixtures("only_traced")
@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
def test_rows_with_and_without_padding_compile_before_the_first_step(options, tmp_path, packing):
    rows = [(["a"] * length, ["B-PER"] * length) for length in [62, 62, 62, 55] * 6]
    options |= {"train_file": write_csv(tmp_path / "full.csv", rows), "max_length": 64, "batch_size": 2}
    [graphs] = outcomes_on(1, graphs_by_step, options | {"packing": packing, "pad_to_max_length": not packing})
    assert len(set(graphs)) == 1
    assert graphs[0]
