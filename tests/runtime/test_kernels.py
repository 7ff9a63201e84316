"""Tuning changes the time, and neither the mathematics nor any other model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForTokenClassification

from ner_trainer.runtime import kernels
from ner_trainer.runtime.kernels import cpu_dropout, use_cpu_kernels
from ner_trainer.runtime.packing import lay_out, read_end_to_end, read_slots, run_model
from ner_trainer.tasks.text2text.task import Markers, lay_out_texts, summed_loss
from tests.support.models import FAMILIES, SHAPE
from tests.support.texts import save_tiny_seq2seq

pytestmark = pytest.mark.floors


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(999, 1001, requires_grad=True)
    found = cpu_dropout(ones, rate)
    dropped = (found == 0).flatten().float()
    assert float(dropped.mean()) == pytest.approx(rate, rel=0.03)
    assert float((dropped[1:] * dropped[:-1]).mean()) == pytest.approx(rate**2, rel=0.3)
    assert float(found.detach().mean()) == pytest.approx(1, abs=0.005)
    assert torch.equal(torch.autograd.grad(found.sum(), ones)[0], found)


@pytest.mark.parametrize("rows", [[[range(5, 45), range(9, 12)]], [[range(5, 48)], [range(9, 12)]], [[range(5, 48)]]])
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"deberta-v2", "t5"}))
def test_attention_is_torchs_for_packed_padded_and_unmasked_rows(tiny_model, monkeypatch, family, rows):
    model = AutoModelForTokenClassification.from_pretrained(tiny_model(family)).eval()
    inputs = lay_out(rows, 43, model.config.pad_token_id or 0)
    expected, attend = run_model(model, inputs), kernels._attend
    # A rate that drops nothing takes the path for dropout, with a result that can be compared.
    monkeypatch.setattr(kernels, "_attend", lambda *given, **named: attend(*given, **named | {"dropout": 1e-9}))
    use_cpu_kernels(model, "cpu")
    assert model.config._attn_implementation == kernels.CPU_ATTENTION
    real = inputs.get("segments", inputs.get("attention_mask")) > 0
    torch.testing.assert_close(run_model(model, inputs)[real], expected[real], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("packed", [True, False])
def test_attention_is_torchs_with_t5s_position_bias_and_cross_attention(tmp_path, monkeypatch, packed):
    model = AutoModelForSeq2SeqLM.from_pretrained(save_tiny_seq2seq(tmp_path)).eval()
    sources, targets = (
        [texts] if packed else [[ids] for ids in texts] for texts in ([[5] * 9, [6, 7]], [[8], [9, 7, 5]])
    )
    inputs, attend, calls = lay_out_texts(sources, targets, Markers(0, 1, 0)), kernels._attend, []

    def loss_and_gradients():
        return (loss := summed_loss(model, inputs)), torch.autograd.grad(loss, list(model.parameters()))

    expected = loss_and_gradients()
    monkeypatch.setattr(kernels, "_attend", lambda *given, **named: attend(*given, **named | {"dropout": 1e-9}))
    monkeypatch.setattr(kernels, "cpu_dropout", lambda values, rate: calls.append(rate) or values)
    use_cpu_kernels(model, "cpu")
    torch.testing.assert_close(loss_and_gradients(), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) >= 4


def outputs_and_gradients(model, inputs, slots):
    outputs = read_slots(model, inputs, slots)
    return outputs, torch.autograd.grad(outputs.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("rows", [[[range(5, 45), range(9, 12)]], [[range(5, 48)], [range(9, 12)]]])
@pytest.mark.parametrize("family", kernels.BERT_FAMILY)
@pytest.mark.parametrize("training", [True, False], ids=["joined projections", "separate projections"])
def test_the_fused_layer_gives_the_outputs_and_gradients_of_transformers_own(family, rows, training):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = AutoConfig.for_model(family, vocab_size=50, **SHAPE, **no_dropout)
    model = AutoModelForTokenClassification.from_config(config).train(training)
    inputs = lay_out(rows, 43, config.pad_token_id)
    slots, last_rows = torch.tensor([41, 0, 7]), []
    expected = outputs_and_gradients(model, inputs, slots)
    kernels.use_fused_layers(model)
    model.base_model.encoder.layer[-1].output.register_forward_hook(lambda *call: last_rows.append(len(call[-1])))
    torch.testing.assert_close(outputs_and_gradients(model, inputs, slots), expected)
    assert last_rows == [len(slots)]


@pytest.mark.parametrize("family", kernels.BERT_FAMILY)
def test_sequences_end_to_end_give_what_each_gives_alone_though_the_row_outruns_the_positions(family):
    config = AutoConfig.for_model(family, vocab_size=50, max_position_embeddings=16, initializer_range=0.3, **SHAPE)
    model, lengths = AutoModelForTokenClassification.from_config(config).eval(), [14, 9, 9, 9, 4, 1, 1]
    sequences = [range(5 + number, 5 + number + length) for number, length in enumerate(lengths)]
    expected = torch.cat([run_model(model, lay_out([[ids]], len(ids), 0))[0] for ids in sequences])
    kernels.use_fused_layers(model)
    slots = torch.arange(0, sum(lengths), 2)
    found = read_end_to_end(model, lay_out([sequences], sum(lengths), 0), slots, lengths)
    torch.testing.assert_close(found, expected[slots], atol=1e-4, rtol=1e-4)


def test_other_models_are_left_alone(tiny_model):
    tuned, other = (AutoModelForTokenClassification.from_pretrained(tiny_model()) for _ in range(2))
    use_cpu_kernels(tuned, "cpu")
    assert [model.config._attn_implementation for model in (tuned, other)] == [kernels.CPU_ATTENTION, "sdpa"]
    assert [type(model.dropout) is torch.nn.Dropout for model in (tuned, other)] == [False, True]
