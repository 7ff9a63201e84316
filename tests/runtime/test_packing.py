import pytest
from transformers import AutoModelForTokenClassification

from ner_trainer.runtime import packing
from ner_trainer.runtime.packing import packing_fault
from tests.support.models import FAMILIES
from tests.support.ranks import train_on


def load(folder, **settings):
    return AutoModelForTokenClassification.from_pretrained(folder, **settings)


@pytest.mark.floors
@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "deberta-v2"])
def test_packed_logits_equal_unpacked_ones(tiny_model, family, attention):
    assert packing_fault(load(tiny_model(family), attn_implementation=attention), longest=100) is None


@pytest.mark.floors
def test_wrong_positions_are_noticed(tiny_model, monkeypatch):
    monkeypatch.setattr(packing, "first_position", lambda model: 0)
    assert "change its logits" in packing_fault(load(tiny_model("roberta")), longest=20)


@pytest.mark.floors
def test_a_lost_sliding_window_is_noticed_on_a_long_input_alone(tiny_model, monkeypatch):
    block_mask = packing._block_mask
    monkeypatch.setattr(packing, "_block_mask", lambda *arguments: block_mask(*arguments)["full_attention"])
    model = load(tiny_model("modernbert"))
    assert packing_fault(model, longest=12) is None
    assert "change its logits" in packing_fault(model, longest=100)


@pytest.mark.floors
def test_a_model_that_cannot_be_packed_is_padded_with_a_message(options, tiny_model, caplog):
    caplog.set_level("INFO", "ner_trainer")
    train_on(1, options | {"model_name_or_path": tiny_model("deberta-v2"), "max_train_steps": 1})
    assert "padded instead of packed" in caplog.text
    assert "padded rows" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-t5/t5-small", "distilbert/distilgpt2"])
def test_rounding_in_pretrained_models_is_not_taken_for_a_fault(name):
    assert packing_fault(load(name), longest=200) is None
