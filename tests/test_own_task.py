"""Tasks of the user's own: the example, and the T5 script that the first release had in its place."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from ner_trainer import InputError, TrainConfig, train
from ner_trainer.cli import main
from tests.support.commands import ROOT, flags
from tests.support.models import family_parts
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import outcomes_on
from tests.support.sample import sample_rows
from tests.support.texts import write_texts
from tests.support.weights import PLAIN_SGD, assert_same_training

EXAMPLE = str(ROOT / "tests" / "support" / "released_t5_task.py")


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


def test_an_own_task_stops_early_and_keeps_the_lowest_loss(options, monkeypatch, caplog):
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


def test_an_own_tasks_adapters_are_saved_as_they_were_scored(options, capsys):
    result = train_example(options | {"lora_rank": 4})
    data = [str(options["validation_file"]), "--text_column_name", "1,2", "--mixed_precision", "no", "--json"]
    assert main(["evaluate", str(result.model_dir), *data]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.metrics["validation"]["loss"], abs=1e-4)


def test_a_task_that_does_not_subclass_task_is_refused(options):
    config = TrainConfig(**options)
    task = runpy.run_path(EXAMPLE)["TextToText"](config)
    lookalike = SimpleNamespace(**{name: getattr(task, name) for name in dir(task) if not name.startswith("_")})
    with pytest.raises(
        InputError, match=r"task cannot be a SimpleNamespace.*subclass of ner_trainer\.provisional\.Task"
    ):
        train(config, task=lookalike)
    assert not options["output_dir"].exists()


def test_the_example_learns_to_classify(tiny_model, tmp_path, monkeypatch):
    rows = [(" ".join(words), "place" if "B-LOC" in tags else "none") for words, tags in sample_rows("train")[:32]]
    file = write_texts(tmp_path / "classes.csv", rows, ("text", "label"))
    options = {"train_file": file, "validation_file": file, "model_name_or_path": tiny_model(head=False), "epochs": 30}
    script = str(ROOT / "examples" / "sentence_classification.py")
    monkeypatch.setattr(
        sys, "argv", [script, *flags(options | {"learning_rate": 0.01, "output_dir": tmp_path / "out"})]
    )
    result = runpy.run_path(script, run_name="__main__")["result"]
    assert result.metrics["validation"]["accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(result.model_dir))
    assert [found["label"] for found in classify([text for text, _ in rows])] == [label for _, label in rows]


@pytest.mark.distributed
def test_an_own_task_gives_the_same_weights_on_two_sharded_ranks(options, tmp_path):
    options |= PLAIN_SGD | {"learning_rate": 0.1}
    alone = train_example(options | {"output_dir": tmp_path / "alone"})
    together, _ = outcomes_on(2, train_example, options | {"sharding": "fsdp", "max_tokens": 128})
    assert_same_training(together.model_dir, alone.model_dir, options["model_name_or_path"])
