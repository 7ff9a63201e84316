"""`auto` never gives fp16 to a model that overflows in it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForTokenClassification

from ner_trainer import NerTrainerError, Tagger
from ner_trainer.cli import main
from ner_trainer.runtime.packing import TorchRuntime
from tests.support.models import save_tiny_model
from tests.support.ranks import train_on


@pytest.fixture(params=["hardware", pytest.param("launch config", marks=pytest.mark.slow)])
def fp16_is_offered(request, monkeypatch):
    if request.param == "launch config":
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
        return
    for module in ("engine.run", "runtime.packing"):
        monkeypatch.setattr(f"ner_trainer.{module}.native_precision", lambda device: "fp16")


@pytest.fixture
def overflowing_t5(tmp_path):
    """As in the pretrained ones, the feed-forward layers' outputs pass 65,504."""
    folder = save_tiny_model("t5", tmp_path / "t5")
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] *= 1000 if "DenseReluDense" in name else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_t5_trains_and_tags_where_fp16_would_overflow(options, overflowing_t5, fp16_is_offered, tmp_path):
    options |= {"model_name_or_path": overflowing_t5, "mixed_precision": "auto"}
    model = train_on(1, options).model_dir
    assert isinstance(Tagger.from_pretrained(model)("Ada left."), list)
    with pytest.raises(NerTrainerError, match="overflows in fp16"):
        train_on(1, options | {"mixed_precision": "fp16", "output_dir": tmp_path / "forced"})


def test_other_models_keep_fp16(options, fp16_is_offered, caplog):
    caplog.set_level("INFO", "ner_trainer")
    train_on(1, options | {"mixed_precision": "auto", "max_train_steps": 1})
    assert "precision fp16" in caplog.text


@pytest.mark.parametrize(("family", "precision"), [("t5", "no"), ("bert", "fp16")])
def test_plan_also_avoids_fp16_for_t5(tiny_model, capfd, family, precision):
    assert (
        main(["plan", "--model_name_or_path", tiny_model(family), "--vm_size", "Standard_NC4as_T4_v3", "--json"]) == 0
    )
    assert json.loads(capfd.readouterr().out)["mixed_precision"] == precision


@pytest.mark.floors
@pytest.mark.parametrize("model_type", ["fnet", "mra"])
def test_a_model_with_steps_in_fp32_predicts_in_bf16(model_type):
    def logits(model, inputs):
        return list(model(**inputs).logits.float().numpy())

    config = AutoConfig.for_model(model_type, vocab_size=50, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    runtime = TorchRuntime(lambda: AutoModelForTokenClassification.from_config(config), logits, "cpu", "bf16")
    assert runtime({"input_ids": torch.arange(8)[None]})[0].shape == (8, 2)
