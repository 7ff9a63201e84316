"""A tokenizer that drops line breaks gets a token for them, where the training data has any."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from ner_trainer import TrainConfig, evaluate, plan, predict, read_corpus
from ner_trainer.engine.checkpoint import identify_run
from ner_trainer.tasks.text2text import build
from ner_trainer.tasks.text2text.task import text_scores
from tests.support.ranks import train_on, train_with
from tests.support.texts import save_tiny_seq2seq, write_texts
from tests.support.weights import PLAIN_SGD, distance

ROWS = [("Ada met\nhim", "he\nmet\n\nAda"), ("Ada met him", "he met Ada")]


@pytest.fixture
def rows():
    return ROWS


def build_task(options, earlier=(), **corpora):
    corpora = {"train": options["train_file"]} | corpora
    read = {split: read_corpus(file, task="text2text") for split, file in corpora.items()}
    return build(TrainConfig(**options), read, earlier)


@pytest.mark.floors
def test_a_model_reads_and_writes_line_breaks_also_in_plain_transformers(options):
    options |= {"validation_file": options["train_file"], "learning_rate": 0.01, "dropout": 0}
    result = train_with(options | {"num_train_epochs": 150, "eval_steps": 150})
    assert result.metrics["validation"]["exact_match"] == 1
    found = predict(result.model_dir, [source for source, _ in ROWS], mixed_precision="no")
    assert [(row["source"], row["prediction"]) for row in found] == ROWS
    [code] = re.findall(r"(?s)```python\n(.*?)```", (result.model_dir / "README.md").read_text())
    code = code.replace("path/to/this/folder", str(result.model_dir)).replace("Your text.", r"Ada met\nhim")
    *setup, last = code.strip().splitlines()
    exec("\n".join(setup), names := {})
    assert eval(last, names) == ROWS[0][1]
    assert build_task(options | {"model_name_or_path": result.model_dir}).new_token is None


def test_a_lost_line_break_is_no_exact_match():
    assert text_scores(["a b", "a\nb", "a\nb"], ["a\nb", "a \r\n b", "a\n\nb"])["exact_match"] == 1 / 3


def test_only_the_training_data_adds_the_token(options, tmp_path, caplog):
    flat = options | {"train_file": write_texts(tmp_path / "flat.csv", ROWS[1:])}
    task = build_task(flat, validation=options["train_file"])
    assert (task.new_token, task.other_inputs, task.codec.keeps_line_breaks) == (None, {}, False)
    assert "In the validation data, 1 target of 2 had characters that this model's tokenizer lacks" in caplog.text


def test_a_tokenizer_that_keeps_line_breaks_is_left_alone(options, tmp_path):
    task = build_task(options | {"model_name_or_path": save_tiny_seq2seq(tmp_path / "bart", "bart")})
    assert task.new_token is None
    assert task.codec.decode(task.codec.encode_targets(["a\n b"])[0]) == ["a\n b"]


def test_a_run_goes_on_with_or_without_the_token_as_it_began(options):
    config, task = TrainConfig(**options), build_task(options)
    new = identify_run(config, task, 1)
    old = new | {"data": {"train": new["data"]["train"]}}
    for earlier, token in ((new, task.new_token), (old, None)):
        resumed = build_task(options, [earlier])
        assert (identify_run(config, resumed, 1), resumed.new_token) == (earlier, token)
    assert task.new_token is not None


@pytest.mark.floors
def test_under_lora_an_untied_model_keeps_its_rows_and_gains_one(options):
    folder = options["model_name_or_path"]
    settings, before = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    untied = {"tie_word_embeddings": False, "scale_decoder_outputs": False}
    (folder / "config.json").write_text(json.dumps(settings | untied))
    save_file(before := before | {"lm_head.weight": before["shared.weight"].flip(0) / 10}, folder / "model.safetensors")
    options |= {"lora_rank": 2, "test_file": options["train_file"], "max_target_length": 8}
    result = train_with(options)
    after = load_file(result.model_dir / "model.safetensors")
    assert all(torch.equal(after[name][:-1], before[name]) for name in ("shared.weight", "lm_head.weight"))
    scores = evaluate(result.model_dir, options["train_file"], mixed_precision="no")
    assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], abs=1e-4)


@pytest.mark.floors
def test_plan_counts_the_new_row(options, tmp_path):
    def planned_weights(file):
        config = TrainConfig(task="text2text", model_name_or_path=options["model_name_or_path"], train_file=file)
        return plan(config, vm_size="Standard_NC4as_T4_v3")["breakdown"]["weights"]

    flat = write_texts(tmp_path / "flat.csv", ROWS[1:])
    assert planned_weights(options["train_file"]) - planned_weights(flat) == 4 * 32


@pytest.mark.distributed
def test_two_ranks_give_the_weights_of_one(options, tmp_path):
    options |= PLAIN_SGD | {"learning_rate": 0.1}
    one, two = (train_on(ranks, options | {"output_dir": tmp_path / str(ranks)}).model_dir for ranks in (1, 2))
    assert distance(one, two) < 1e-4
