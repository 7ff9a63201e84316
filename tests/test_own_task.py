"""A task of the user's own, through examples/t5_text_to_text.py and a tiny T5."""

import runpy
import sys

import pytest
import torch
import transformers

from ner_trainer import TrainConfig, train
from tests.support.commands import ROOT, flags
from tests.support.models import family_parts
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import outcomes_on
from tests.support.weights import PLAIN_SGD, assert_same_training

EXAMPLE = str(ROOT / "examples" / "t5_text_to_text.py")


@pytest.fixture
def options(options, tmp_path):
    tokenizer, shape = family_parts("t5")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
    for part in (tokenizer, transformers.T5ForConditionalGeneration(config)):
        part.save_pretrained(tmp_path / "t5")
    train_file = write_pairs(tmp_path / "train.csv", sample_pairs(17, scored=False))
    validation_file = write_pairs(tmp_path / "validation.csv", sample_pairs(8, False, "test"))
    return options | {
        "model_name_or_path": tmp_path / "t5",
        "train_file": train_file,
        "validation_file": validation_file,
    }


def test_it_stops_early_and_keeps_the_lowest_loss(options, monkeypatch, caplog):
    caplog.set_level("INFO", "ner_trainer")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *flags(options | {"num_train_epochs": 100})])
    result = runpy.run_path(EXAMPLE, run_name="__main__")["result"]
    losses = [float(line.split(": ")[1].split()[0]) for line in caplog.messages if line.startswith("Validation loss")]
    assert 3 < len(losses) < 100
    assert result.metrics["validation"]["loss"] == pytest.approx(min(losses), abs=1e-4) == losses[-3]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(result.model_dir)
    assert model.generate(torch.tensor([[5, 6, 1]]), max_new_tokens=2).shape[1] > 1
    card = (result.model_dir / "README.md").read_text()
    assert all(row in card for row in ("| validation |", "| task | `TextToText` |"))
    assert "| context |" not in card


def train_example(options):
    config = TrainConfig(**options)
    return train(config, task=runpy.run_path(EXAMPLE)["TextToText"](config))


def test_it_gives_the_same_weights_on_two_sharded_ranks(options, tmp_path):
    options |= PLAIN_SGD | {"learning_rate": 0.1}
    alone = train_example(options | {"output_dir": tmp_path / "alone"})
    together, _ = outcomes_on(2, train_example, options | {"sharding": "fsdp", "max_tokens": 128})
    assert_same_training(together.model_dir, alone.model_dir, options["model_name_or_path"])
