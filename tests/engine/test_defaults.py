"""The rate follows the model, and the epochs the data."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
from transformers import AlbertConfig, AutoModel, BertConfig

from ner_trainer import TrainConfig
from ner_trainer.engine.checkpoint import BATCH_FACTORS, resumed_identity
from ner_trainer.engine.model import with_defaults
from tests.support.faults import signal_at_step
from tests.support.ranks import outcomes_on, train_on, train_with

MINI = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}


def derived(model_config=MINI, examples=10_000, **options):
    splits = {"train": SimpleNamespace(sizes=range(examples))}
    task = SimpleNamespace(
        splits=splits,
        epochs_factor=1,
        learning_rate_factor=1,
        max_learning_rate=1,
        small_model_lr_decay=0.8,
        build_model=lambda pretrained: AutoModel.from_config(model_config),
    )
    return with_defaults(TrainConfig(**options), task, 1)


@pytest.mark.parametrize(
    ("model_config", "rate"),
    [(MINI, 3e-4), (BertConfig(), 5e-5), (BertConfig(**LARGE), 2e-5), (AlbertConfig(**LARGE), 2e-5)],
)
def test_larger_models_learn_more_slowly(model_config, rate):
    assert derived(model_config).learning_rate == rate
    assert derived(model_config, lora_rank=4).learning_rate == pytest.approx(5 * rate)


def test_layer_wise_decay_comes_with_the_default_rate_of_a_small_model_alone():
    assert (derived().layer_lr_decay, derived(layer_lr_decay=1).layer_lr_decay) == (0.8, 1)
    others = derived(BertConfig()), derived(learning_rate=3e-4), derived(lora_rank=4), derived(optim="sgd")
    assert [config.layer_lr_decay for config in others] == [None] * 4


@pytest.mark.parametrize(("examples", "epochs"), [(10_000, 3), (1600, 6), (400, 24), (40, 30)])
def test_a_small_corpus_gets_more_epochs(examples, epochs):
    assert derived(examples=examples).num_train_epochs == epochs


@pytest.mark.parametrize(("examples", "eval_steps"), [(10_000, None), (1600, None), (400, 4 * 13), (40, 5 * 2)])
def test_the_extra_epochs_of_a_small_corpus_bring_no_more_than_six_validations(examples, eval_steps):
    assert derived(examples=examples).eval_steps == eval_steps


@pytest.mark.parametrize("counted", ["num_train_epochs", "max_train_steps", "early_stopping_patience"])
def test_stated_epochs_steps_or_patience_give_a_validation_each_epoch(counted):
    assert derived(examples=40, **{counted: 30}).eval_steps is None


def test_a_run_from_before_a_default_resumes_without_it():
    earlier = {"derived": ["num_train_epochs"], "num_train_epochs": 30, "eval_steps": None}
    now = {**dict.fromkeys(BATCH_FACTORS), **earlier, "derived": ["num_train_epochs", "eval_steps"], "eval_steps": 10}
    now |= {"derived": [*now["derived"], "layer_lr_decay"], "layer_lr_decay": 0.8}
    assert resumed_identity(earlier, now) == now | {"eval_steps": None, "layer_lr_decay": None}


def test_a_number_of_steps_leaves_no_epochs_to_misreport():
    assert derived(max_train_steps=5).num_train_epochs is None


def test_stated_options_are_not_replaced_by_defaults():
    found = derived(examples=40, num_train_epochs=1, learning_rate=0.5)
    assert (found.num_train_epochs, found.learning_rate) == (1, 0.5)


def test_a_resume_keeps_what_its_first_start_derived(options, monkeypatch):
    options |= {"learning_rate": None, "checkpointing_steps": 1}
    outcomes_on(1, train_with, options, partial(signal_at_step, 2))
    monkeypatch.setattr("ner_trainer.engine.model.LEARNING_RATES", {1e12: 0.5})  # as a later release may
    assert train_on(1, options).metrics["train"]["resumed_from_step"] == 2
    assert json.loads((options["output_dir"] / "run.json").read_text())["identity"]["learning_rate"] == 3e-4
    assert "\nlayer_lr_decay: 0.8\n" in (options["output_dir"] / "config.yaml").read_text()
