"""Text to text has all that NER has: processes, budgets, recovery, resume and sharding change nothing."""

from functools import partial
from itertools import product

import pytest

from ner_trainer.tasks.text2text.task import TextToTextTask, loss_and_generation, summed_loss
from tests.support.faults import before_each_step, current, out_of_memory, signal_at_step
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with
from tests.support.texts import reference_text_weights, sample_texts, save_tiny_seq2seq, write_texts
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def options(options, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return options | PLAIN_SGD | {"learning_rate": 0.1}


def assert_matches_textbook(result, options, rows):
    assert_same_training(result.model_dir, reference_text_weights(options, rows), options["model_name_or_path"])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({}, marks=pytest.mark.floors),
        pytest.param({"packing": False}, marks=SLOW),
        pytest.param({"pad_to_max_length": True, "max_source_length": 96}, marks=SLOW),
    ],
)
def test_packed_and_padded_rows_match_an_independent_loop(options, rows, change, caplog):
    caplog.set_level("INFO", "ner_trainer")
    assert_matches_textbook(train_on(1, options | change), options, rows)
    assert ("padded rows" if change else "packed rows") in caplog.text


@pytest.mark.slow
def test_a_model_with_absolute_positions_is_padded(options, rows, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    options |= {"model_name_or_path": save_tiny_seq2seq(tmp_path / "bart", "bart"), "max_target_length": 64}
    assert_matches_textbook(train_on(1, options), options, rows)
    assert "padded instead of packed" in caplog.text


@pytest.mark.parametrize(
    ("world_size", "max_tokens"),
    [
        (2, 96),
        pytest.param(2, 4096, marks=pytest.mark.distributed),
        pytest.param(1, 96, marks=EXHAUSTIVE),
        pytest.param(1, 4096, marks=EXHAUSTIVE),
    ],
)
def test_ranks_and_budgets_give_the_same_weights(options, rows, world_size, max_tokens):
    assert_matches_textbook(train_on(world_size, options | {"max_tokens": max_tokens}), options, rows)


@pytest.mark.distributed
def test_ranks_and_budgets_give_the_same_scores(options, tmp_path):
    """Only a trained model has a BLEU. It trains on at a low rate, or amplified rounding could turn a near tie."""
    head_start = {"optim": "adamw", "learning_rate": 0.003, "max_grad_norm": 1.0, "max_train_steps": 300}
    trained = train_on(1, options | head_start | {"output_dir": tmp_path / "start"})
    options |= {"model_name_or_path": trained.model_dir, "test_file": options["train_file"]}
    options |= {"learning_rate": 1e-3}
    first, *others = (
        train_on(ranks, options | {"max_tokens": budget, "output_dir": tmp_path / f"{ranks}-{budget}"}).metrics["test"]
        for ranks, budget in product((1, 2), (96, 4096))
    )
    assert first["bleu"] > 50, "or any generation would agree"
    assert others == [pytest.approx(first, abs=1e-4)] * 3


def record_generated_lengths(folder):
    def predict(model, inputs):
        found = loss_and_generation(model, inputs)
        with (folder / f"lengths-{own_rank()}").open("a") as file:
            print(len(found[0].subwords), file=file)
        return found

    TextToTextTask.predict = staticmethod(predict)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("sharding", "num_beams"),
    [
        ("fsdp", 1),
        pytest.param("zero3", 3, marks=SLOW),
        pytest.param("fsdp", 3, marks=EXHAUSTIVE),
        pytest.param("zero3", 1, marks=[SLOW, EXHAUSTIVE]),
    ],
)
def test_sharded_ranks_generate_texts_of_different_lengths(options, tmp_path, sharding, num_beams):
    rows = [("Ada", "no"), ("He", "we met in the city and he left")]
    options |= {"train_file": write_texts(tmp_path / "two.csv", rows), "optim": "adamw", "learning_rate": 0.02}
    learnt = train_with(options | {"num_train_epochs": 60, "output_dir": tmp_path / "learnt"}).model_dir
    options |= {"model_name_or_path": learnt, "learning_rate": 1e-6, "validation_file": options["train_file"]}
    options |= {"sharding": sharding, "num_beams": num_beams, "ddp_timeout": 60, "num_train_epochs": 1}
    assert train_on(2, options, partial(record_generated_lengths, tmp_path)).metrics["validation"]["exact_match"] == 1
    assert (tmp_path / "lengths-0").read_text() != (tmp_path / "lengths-1").read_text()


@pytest.mark.distributed
@pytest.mark.parametrize(
    "sharding", ["fsdp", pytest.param("zero3", marks=SLOW), pytest.param("zero2", marks=[SLOW, EXHAUSTIVE])]
)
def test_sharding_changes_no_weight(options, rows, sharding):
    options |= {"sharding": sharding, "max_tokens": 128, "num_train_epochs": 1}
    assert_matches_textbook(train_on(2, options), options, rows)


def fail_once():
    failed = []
    before_each_step(lambda loop: None)

    def loss(model, inputs):
        if current["step"] == 1 and own_rank() == 1 and not failed:
            failed.append(True)
            out_of_memory()
        return summed_loss(model, inputs)

    TextToTextTask.loss = staticmethod(loss)


@pytest.mark.distributed
def test_running_out_of_memory_changes_nothing(options, rows):
    result = train_on(2, options, fail_once)
    assert result.metrics["train"]["oom_recoveries"] == 1
    assert_matches_textbook(result, options, rows)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(options, tmp_path):
    validation_file = write_texts(tmp_path / "dev.csv", sample_texts(4, "test"))
    options |= {"dropout": 0.1, "checkpointing_steps": 2, "validation_file": validation_file, "max_target_length": 8}
    whole = train_on(1, options | {"output_dir": tmp_path / "whole"})
    outcomes_on(1, train_with, options, partial(signal_at_step, 5))
    resumed = train_on(1, options)
    assert resumed.metrics["train"]["resumed_from_step"] == 4
    assert distance(resumed.model_dir, whole.model_dir) == 0
