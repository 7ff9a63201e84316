"""Each sharding, and LoRA, gives the weights of one plain process, and resumes under any other."""

import shutil
from functools import partial

import pytest
import torch

from ner_trainer import InputError, read_corpus
from ner_trainer.engine import checkpointer
from ner_trainer.launch import choose_sharding
from ner_trainer.runtime.devices import peak_memory
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.faults import around_loss, out_of_memory, signal_at_step
from tests.support.models import download
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.sample import SAMPLE
from tests.support.scoring import scores_of
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights, weights_of

pytestmark = pytest.mark.floors

MODES = ["optimizer", "fsdp", "zero2", "zero3"]


def case(sharding, *values, exhaustive=False):
    """Make the parameters of a test that `make test` leaves out. DeepSpeed is optional, and so is `slow`."""
    mark = pytest.mark.slow if sharding.startswith("zero") else pytest.mark.distributed
    return pytest.param(sharding, *values, marks=[mark, pytest.mark.exhaustive] if exhaustive else [mark])


@pytest.fixture(autouse=True)
def _deepspeed_on_cpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.mark.parametrize(
    ("sharding", "max_grad_norm"),
    [
        ("fsdp", 0),
        *(case(mode, 0.5) for mode in MODES),
        *(case(mode, 0, exhaustive=True) for mode in MODES if mode != "fsdp"),
    ],
)
def test_each_sharding_matches_an_independent_loop(options, sharding, max_grad_norm):
    options["layer_lr_decay"] = 0.5 if max_grad_norm else None  # many groups, some of them empty on a rank
    options |= PLAIN_SGD | {"sharding": sharding, "max_tokens": 64, "max_grad_norm": max_grad_norm}
    assert_same_training(train_on(2, options).model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.distributed
def test_fsdp_saves_a_tensor_with_fewer_rows_than_ranks(options):
    options |= PLAIN_SGD | {"sharding": "fsdp"}  # BERT has two types of token
    assert_same_training(train_on(3, options).model_dir, reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize("sharding", [case(mode, exhaustive=mode == "zero2") for mode in MODES])
def test_a_sharded_run_resumes_sharded_and_on_one_process(options, trained_model, tmp_path, sharding):
    options |= {"model_name_or_path": trained_model, "train_file": SAMPLE / "validation.csv", "learning_rate": 3e-3}
    options |= {"validation_file": SAMPLE / "test.csv", "test_file": options["train_file"], "num_train_epochs": 3}
    options |= {"max_tokens": 512, "checkpointing_steps": 1}
    for step in (2, 10):
        assert outcomes_on(2, train_with, options | {"sharding": sharding}, partial(signal_at_step, step)) == [None] * 2
    expected = train_on(1, options | {"output_dir": tmp_path / "unbroken"})
    copy = options | {"output_dir": shutil.copytree(options["output_dir"], tmp_path / "copy")}
    for result in (train_on(2, options | {"sharding": sharding}), train_on(1, copy)):
        assert result.metrics["train"]["resumed_from_step"] == 10
        assert_same_training(result.model_dir, expected.model_dir, trained_model)
        assert all(result.metrics[split] == expected.metrics[split] for split in ("validation", "test"))
        assert sorted(path.name for path in result.model_dir.iterdir()) == sorted(
            path.name for path in trained_model.iterdir()
        )


@pytest.mark.parametrize("sharding", [case("fsdp"), case("zero3"), case("zero2", exhaustive=True)])
def test_a_sharded_model_trains_in_bf16_with_gradient_checkpointing(options, sharding):
    options |= PLAIN_SGD | {"sharding": sharding, "mixed_precision": "bf16", "gradient_checkpointing": True}
    expected = reference_weights(options)
    assert (
        0 < distance(train_on(2, options).model_dir, expected) < distance(options["model_name_or_path"], expected) / 10
    )


@pytest.mark.distributed
def test_out_of_memory_in_lockstep_names_a_budget(options):
    errors = outcomes_on(2, train_with, options | {"sharding": "fsdp"}, partial(around_loss, out_of_memory, rank=1))
    assert "Run the same command with --max_tokens" in str(errors[1])


@pytest.mark.parametrize(
    "family", ["bert", pytest.param("gpt2", marks=pytest.mark.slow), pytest.param("t5", marks=pytest.mark.slow)]
)
def test_lora_is_merged_into_a_plain_model(options, tiny_model, family):
    options |= {
        "model_name_or_path": tiny_model(family, initializer_range=0.2),
        "lora_rank": 4,
        "train_file": SAMPLE / "train.csv",
    }
    options |= {"num_train_epochs": 5, "learning_rate": 0.01}
    result = train_on(1, options | {"test_file": options["train_file"]})
    before, after = weights_of(options["model_name_or_path"]), weights_of(result.model_dir)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys()
    assert {"classifier.weight", "classifier.bias"} < changed
    assert not any(part in name.lower() for name in changed for part in ("embed", "wte", "shared", "norm", "ln_"))
    assert not list(result.model_dir.glob("adapter*"))
    saved = scores_of(Predictor(str(result.model_dir), mixed_precision="no"), read_corpus(options["train_file"]))
    assert saved | {"seen_in_training": 400, "unseen": None} == result.metrics["test"]
    assert saved["f1"] > 0


@pytest.mark.parametrize(
    "sharding",
    [case("none"), case("fsdp"), case("zero3"), case("optimizer", exhaustive=True), case("zero2", exhaustive=True)],
)
def test_lora_gives_the_same_model_under_any_sharding_and_after_a_resume(options, tmp_path, sharding):
    options |= PLAIN_SGD | {"lora_rank": 4, "max_tokens": 256, "checkpointing_steps": 2}
    expected = train_on(1, options | {"output_dir": tmp_path / "alone"})
    options |= {"sharding": sharding, "gradient_checkpointing": True}
    assert outcomes_on(2, train_with, options, partial(signal_at_step, 3)) == [None] * 2
    assert_same_training(train_on(2, options).model_dir, expected.model_dir, options["model_name_or_path"])


def test_the_launch_config_may_choose_the_sharding_and_is_never_ignored(monkeypatch):
    assert choose_sharding("auto", 2) == "none"
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "none")
    assert choose_sharding("auto", 2) == choose_sharding("zero3", 2) == "zero3"
    with pytest.raises(InputError, match="launch config asks for zero3"):
        choose_sharding("none", 2)
    with pytest.raises(InputError, match="there is one"):
        choose_sharding("auto", 1)
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "cpu")
    with pytest.raises(InputError, match="offload_param_device"):
        choose_sharding("auto", 2)


def peak_of_training(options):
    checkpointer.free_memory = lambda *_: 0  # no save in the background, whose timing would move rank 0's peak
    assert train_with(options).metrics["train"]["world_size"] == 2
    return peak_memory(torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, pytest.param("EleutherAI/gpt-neo-125m", marks=pytest.mark.exhaustive)])
def test_fsdp_lowers_the_peak_memory_of_each_rank(options, tiny_model, tmp_path, name):
    model = download(name) if name else tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=14)
    options |= {"model_name_or_path": model, "max_train_steps": 2, "batch_size": 4, "learning_rate": 1e-5}
    whole, sharded = (
        outcomes_on(2, peak_of_training, options | {"sharding": mode, "output_dir": tmp_path / mode})
        for mode in ("none", "fsdp")
    )
    print(f"peak bytes by rank: {whole} whole, {sharded} under fsdp")
    assert sharded[0] < whole[0]
    assert sharded[1] < whole[1]
