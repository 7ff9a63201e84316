"""A span head trains alike on any number of ranks and any budget, resumes exactly, and is forecast rightly."""

import json
from functools import partial
from itertools import combinations_with_replacement, cycle, islice

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import binary_cross_entropy_with_logits, gelu, linear, logsigmoid
from transformers import AutoModel, AutoTokenizer

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.commands.plan import planned_task
from ner_trainer.engine.memory_estimate import Forecaster, Hardware
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.faults import around_loss, failing_mid_backward, signal_at_step
from tests.support.models import WORDS
from tests.support.nested import nested_rows, read_spans, write_spans
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.scoring import scores_of
from tests.support.tensor_memory import measured_peak
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, weights_of

SGD = PLAIN_SGD | {"learning_rate": 0.1}


def textbook_loss(hidden, head, spans, types):
    """Span by span, with positions as turns in the complex plane."""

    def layer(name, vectors):
        return linear(vectors, head[f"classifier.{name}.weight"], head[f"classifier.{name}.bias"])

    first, last = torch.tensor(list(combinations_with_replacement(range(len(hidden)), 2))).T
    opening, closing = gelu(layer("as_first.0", hidden))[first], gelu(layer("as_last.0", hidden))[last]
    queries, keys = layer("queries", opening).view(len(first), len(types), 65), layer("keys", closing)[:, None]
    turn = torch.exp(1j * (first - last)[:, None, None] / 10_000 ** (torch.arange(32) / 32))
    products = torch.complex(queries[..., :32], queries[..., 32:64]) * torch.complex(*keys.chunk(2, -1)).conj() * turn
    within = (first[:, None] <= torch.arange(len(hidden))) & (torch.arange(len(hidden)) <= last[:, None])
    logits = products.real.sum(-1) / 8 + queries[..., 64] + layer("ends", closing)
    logits = logits + within.float() @ logsigmoid(layer("insides", hidden))
    gold = [[[a, b + 1, name] in spans for name in types] for a, b in zip(first.tolist(), last.tolist(), strict=True)]
    return binary_cross_entropy_with_logits(logits, torch.tensor(gold).float(), reduction="sum")


def textbook_weights(options):
    """A sentence at a time. It shares nothing with ner_trainer but the order of the examples."""
    rows, folder = read_spans(options["train_file"]), options["model_name_or_path"]
    tokenizer, encoder = (
        AutoTokenizer.from_pretrained(folder),
        AutoModel.from_pretrained(folder, add_pooling_layer=False),
    )
    types = list(json.loads((folder / "config.json").read_text())["label2id"])
    head = {name: weight.requires_grad_() for name, weight in load_file(folder / "span_head.safetensors").items()}
    optimizer = torch.optim.SGD([*encoder.eval().parameters(), *head.values()], options["learning_rate"])
    batches = GlobalBatches(len(rows), options["batch_size"], 42)
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        batch = [rows[index] for index in batches[step]]
        for words, spans in batch:
            inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
            hidden = encoder(**inputs)[0][0, [inputs.word_to_tokens(word).start for word in range(len(words))]]
            (textbook_loss(hidden, head, spans, types) / sum(len(words) for words, _ in batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in (dict(encoder.named_parameters()) | head).items()}


@pytest.fixture(scope="module")
def textbook(tiny_model, tmp_path_factory):
    """Options that go on from a head that is nearly new, and the weights that they must give.

    The types fill more than one group, which is then computed again in backward.
    """
    folder = tmp_path_factory.mktemp("textbook")
    rows = [
        (words, [(start, end, f"{name}{number % 2}") for start, end, name in spans])
        for number, (words, spans) in enumerate(nested_rows("train")[:33])
    ]
    options = {"train_file": write_spans(folder / "train.jsonl", rows), "holdout_fraction": 0, "dropout": 0}
    options |= SGD | {"batch_size": 16, "num_train_epochs": 2, "mixed_precision": "no", "use_cpu": True}
    new = {"model_name_or_path": tiny_model(), "head": "spans", "output_dir": folder / "start", "max_train_steps": 1}
    options["model_name_or_path"] = train_with(options | new).model_dir
    assert len(weights_of(options["model_name_or_path"])["classifier.ends.bias"]) > 8
    return options, textbook_weights(options)


@pytest.mark.parametrize(
    ("world_size", "change"),
    [
        pytest.param(1, {"max_tokens": 64}, marks=pytest.mark.floors),
        (1, {"packing": False, "gradient_checkpointing": True}),
        (1, {"pad_to_max_length": True, "max_length": 64}),
        pytest.param(2, {"max_tokens": 4096}, marks=pytest.mark.distributed),
        pytest.param(3, {"max_tokens": 64}, marks=pytest.mark.distributed),
        # These two shard the head's weights, which are then saved in a file of their own.
        pytest.param(2, {"sharding": "fsdp", "max_tokens": 64}, marks=pytest.mark.distributed),
        pytest.param(2, {"sharding": "zero3", "max_tokens": 64}, marks=pytest.mark.slow),
        pytest.param(1, {"max_tokens": 4096}, marks=pytest.mark.exhaustive),
        pytest.param(2, {"max_tokens": 64}, marks=pytest.mark.exhaustive),
        pytest.param(3, {"max_tokens": 4096}, marks=pytest.mark.exhaustive),
        pytest.param(2, {"sharding": "optimizer"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_unclipped_sgd_matches_an_independent_loop(textbook, tmp_path, monkeypatch, world_size, change):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    options, expected = textbook
    result = train_on(world_size, options | change | {"output_dir": tmp_path})
    assert_same_training(result.model_dir, expected, options["model_name_or_path"])


def fail_large_micro_batches(step, loss, model, inputs):
    return failing_mid_backward(loss, model, inputs) if inputs["input_ids"].numel() > 100 else loss(model, inputs)


@pytest.mark.distributed
def test_a_rank_that_runs_out_of_memory_still_matches_the_independent_loop(textbook, tmp_path):
    options, expected = textbook
    result = train_on(2, options | {"output_dir": tmp_path}, partial(around_loss, fail_large_micro_batches, rank=1))
    assert result.metrics["train"]["oom_recoveries"] > 0
    assert_same_training(result.model_dir, expected, options["model_name_or_path"])


@pytest.mark.distributed
def test_windows_and_context_are_alike_on_one_rank_and_three(options, tmp_path):
    options |= SGD | {"max_length": 16, "context": 4}
    start = train_on(1, options | {"output_dir": tmp_path / "start", "learning_rate": 1e-12})
    one, three = train_on(1, options), train_on(3, options | {"output_dir": tmp_path / "3", "max_tokens": 32})
    assert_same_training(three.model_dir, one.model_dir, start.model_dir)


@pytest.mark.distributed
def test_a_killed_run_resumes_bit_for_bit(options, tmp_path):
    options |= {"dropout": 0.1, "checkpointing_steps": 2}
    assert outcomes_on(2, train_with, options, partial(signal_at_step, 3)) == [None] * 2
    resumed, unbroken = train_on(2, options), train_on(2, options | {"output_dir": tmp_path / "unbroken"})
    assert resumed.metrics["train"]["resumed_from_step"] == 2
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


@pytest.mark.slow
def test_lora_trains_the_whole_head_and_is_merged(options, span_model):
    options |= {"model_name_or_path": span_model, "lora_rank": 4, "learning_rate": 1e-3}
    result = train_on(1, options | {"test_file": options["train_file"]})
    before, after = weights_of(span_model), weights_of(result.model_dir)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys()
    assert {name for name in before if name.startswith("classifier")} < changed
    assert not any("embeddings" in name for name in changed)
    gold = read_corpus(options["train_file"], on_overlap="keep")
    saved = scores_of(Predictor(str(result.model_dir), mixed_precision="no"), gold)
    assert saved | {"seen_in_training": 33, "unseen": None} == result.metrics["test"]


@pytest.mark.slow
@pytest.mark.parametrize(("types", "max_tokens", "precision"), [(4, 512, "no"), (4, 2048, "bf16"), (20, 1024, "no")])
def test_the_forecast_is_within_a_tenth_on_sentences_of_500_subwords(options, tmp_path, types, max_tokens, precision):
    row = list(islice(cycle(WORDS), 498)), [(word, word + 300, f"T{word}") for word in range(types)]
    options |= {"train_file": write_spans(tmp_path / "long.jsonl", [row] * 4), "max_tokens": max_tokens}
    options |= {"max_train_steps": 1, "mixed_precision": precision, "dropout": 0.1}
    with planned_task(config := TrainConfig(**options), 1) as task_for:
        forecast = Forecaster(task_for(None), config, Hardware("cpu", 2**40, precision)).best()
    assert (forecast.heaviest.length, forecast.heaviest.slots) == (500, max_tokens // 500 * 500)
    [measured] = outcomes_on(1, measured_peak, options)
    assert forecast.breakdown.total - forecast.breakdown.runtime == pytest.approx(measured, rel=0.1)
