"""A text-to-text model from its data to its predictions, as a user gets them."""

import io
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file, save_file

from ner_trainer import InputError, TrainConfig, read_corpus, train
from ner_trainer.cli import main
from ner_trainer.tasks.text2text.task import Generation, TextToTextTask, text_scores
from tests.support.commands import flags
from tests.support.ranks import train_with
from tests.support.texts import sample_texts, save_tiny_seq2seq, write_texts

LEARNT = [("Ada met him", "he met Ada in the city"), ("<b>Bo left", "no"), ("We saw it", "it was seen by us")]


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A run that knows LEARNT by heart. Its frame has the target first."""
    folder = tmp_path_factory.mktemp("learnt")
    frame = pd.DataFrame(LEARNT, columns=["source_text", "target_text"]).iloc[:, ::-1]
    settings = {
        "num_train_epochs": 200,
        "eval_steps": 100,
        "learning_rate": 0.01,
        "dropout": 0,
        "mixed_precision": "no",
    }
    settings |= {"source_prefix": "say: ", "max_target_length": 24, "num_beams": 2, "use_cpu": True}
    start = save_tiny_seq2seq(folder / "t5")
    config = TrainConfig(task="text2text", model_name_or_path=start, output_dir=folder / "out", **settings)
    return train(config, train_dataset=frame, validation_dataset=frame)


def build_task(options):
    """Build a run's task, for the rules that need no training."""
    return TextToTextTask(TrainConfig(**options), {"train": read_corpus(options["train_file"], task="text2text")})


@pytest.fixture
def run(capsys):
    def run_command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        shown = capsys.readouterr()
        return [json.loads(line) for line in shown.out.splitlines() if line.startswith("{")], shown.err

    return run_command


@pytest.mark.floors
def test_the_run_and_evaluate_give_the_same_scores(learnt, run, tmp_path):
    scores = learnt.metrics["validation"]
    expected = {"loss": 0, "bleu": 100, "rouge_l": 1, "exact_match": 1, "support": 3}
    assert scores == pytest.approx(expected | {"seen_in_training": 3, "unseen": None}, abs=0.1)
    file, report = write_texts(tmp_path / "a.csv", LEARNT), tmp_path / "report.html"
    [found], _ = run("evaluate", learnt.model_dir, file, "--json", "--mixed_precision", "no", "--report", report)
    assert found == pytest.approx(scores, abs=1e-4)
    for page in (report.read_text(), (learnt.model_dir.parent / "report.html").read_text()):
        assert re.search(r'&lt;b&gt;Bo left</td><td dir="auto">no</td><td dir="auto" class="exact">no<', page)


@pytest.mark.floors
def test_the_cards_code_generates_in_plain_transformers(learnt):
    [code] = re.findall(r"(?s)```python\n(.*?)```", (learnt.model_dir / "README.md").read_text())
    code = code.replace("path/to/this/folder", str(learnt.model_dir)).replace("Your text.", LEARNT[0][0])
    *setup, last = code.strip().splitlines()
    exec("\n".join(setup), names := {})
    assert eval(last, names) == LEARNT[0][1]
    assert "say: Ada" in code
    assert (names["model"].generation_config.num_beams, names["model"].generation_config.max_new_tokens) == (2, 24)


@pytest.mark.floors
def test_predict_keeps_the_other_fields_and_counts_what_it_cuts(learnt, run, monkeypatch):
    records = [{"id": 7, "input": LEARNT[0][0], "prediction": "old"}, {"id": 8, "input": " "}]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(map(json.dumps, records)).encode())))
    assert run("predict", learnt.model_dir, "--mixed_precision", "no")[0] == [
        {"source": LEARNT[0][0], "prediction": LEARNT[0][1], "id": 7, "input_prediction": "old"},
        {"source": " ", "prediction": "", "id": 8},
    ]
    [found], said = run("predict", learnt.model_dir, "--text", LEARNT[0][0], "--max_target_length", 3, "--num_beams", 1)
    assert found["prediction"] not in ("", LEARNT[0][1])
    assert LEARNT[0][1].startswith(found["prediction"])
    assert found["truncated_texts"] == ["prediction"]
    assert "Predictions cut at 3 subwords (see --max_target_length): 1" in said


@pytest.mark.slow
def test_columns_stated_against_their_names_are_not_swapped_later(options, run, tmp_path):
    file = write_texts(tmp_path / "a.csv", LEARNT, ("question", "answer"))
    result = train_with(options | {"train_file": file, "test_file": file, "text_column_name": "answer,question"})
    [scores], _ = run("evaluate", result.model_dir, file, "--json", "--mixed_precision", "no")
    assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], abs=1e-4)
    for stated in ([], ["--text_column_name", "answer,question"]):
        assert run("predict", result.model_dir, file, *stated)[0][0]["source"] == LEARNT[0][1]
    (tmp_path / "a.jsonl").write_text('{"translation": {"en": "Ada", "de": "Bo"}}')
    [found], _ = run("predict", result.model_dir, tmp_path / "a.jsonl", "--text_column_name", "translation.de")
    found.pop("truncated_texts", None)  # a model that has hardly trained may never stop writing
    assert (found["source"], list(found)) == ("Bo", ["source", "prediction", "translation"])


@pytest.mark.slow
def test_columns_stated_by_number_are_not_assumed_of_another_file(options, run):
    model = train_with(options | {"text_column_name": "2,1", "max_train_steps": 1, "max_target_length": 2}).model_dir
    assert "State them again" in run("evaluate", model, options["train_file"], status=2)[1]
    assert "Name it with --text_column_name" in run("predict", model, options["train_file"], status=2)[1]
    assert run("predict", model, options["train_file"], "--text_column_name", "2")[0]


def test_predict_does_not_choose_between_two_sources(learnt, run, tmp_path):
    file = write_texts(tmp_path / "a.csv", [("Ada met him", "a newspaper")], ("article", "source"))
    assert '"source" and "article" may each hold the text' in run("predict", learnt.model_dir, file, status=2)[1]


@pytest.mark.slow
def test_an_untied_output_layer_is_saved_as_untied(options, run):
    folder = options["model_name_or_path"]
    settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(settings | {"tie_word_embeddings": False, "scale_decoder_outputs": False})
    )
    save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0) / 10}, folder / "model.safetensors")
    result = train_with(options | {"test_file": options["train_file"], "max_target_length": 4})
    assert json.loads((result.model_dir / "config.json").read_text())["tie_word_embeddings"] is False
    [scores], _ = run("evaluate", result.model_dir, options["train_file"], "--json", "--mixed_precision", "no")
    assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], abs=1e-4)


@pytest.mark.parametrize(("prefix", "is_kept"), [(None, True), ("", False)])
def test_an_empty_prefix_overrules_the_saved_one(learnt, options, caplog, prefix, is_kept):
    caplog.set_level("INFO", "ner_trainer")
    build_task(options | {"model_name_or_path": learnt.model_dir, "source_prefix": prefix})
    assert ('turn "say: ' in caplog.text) == is_kept


@pytest.mark.floors
def test_plan_counts_the_output_layer_that_later_t5s_do_not_tie(options, run, tmp_path):
    def planned_weights():
        arguments = ["--task", "text2text", "--model_name_or_path", tmp_path / "t5", "--json"]
        return run("plan", *arguments, "--vm_size", "Standard_NC4as_T4_v3")[0][0]["breakdown"]["weights"]

    tied, settings = planned_weights(), json.loads((file := tmp_path / "t5" / "config.json").read_text())
    del settings["scale_decoder_outputs"]
    file.write_text(json.dumps(settings | {"tie_word_embeddings": False}))  # as Flan-T5's has it
    assert planned_weights() - tied == 4 * settings["vocab_size"] * settings["d_model"]


def test_what_is_cut_or_cannot_be_written_is_counted(options, tmp_path, caplog):
    rows = [("a", "b"), ("a " * 20, "b"), ("a " * 30, "b " * 9), ("c", "größer")]
    options |= {"train_file": write_texts(tmp_path / "a.csv", rows), "max_source_length": 16, "max_target_length": 9}
    build_task(options)
    assert re.search(r"2 sources of 4 had to be cut at 16 subwords.*a.csv, line 3", caplog.text)
    assert re.search(r"1 target of 4 had to be cut at 9 subwords.*line 4", caplog.text)
    assert re.search(r"1 target of 4 had characters that this model's tokenizer lacks.*line 5", caplog.text)


@pytest.mark.slow
def test_it_stops_early_and_keeps_the_lowest_loss(options, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ner_trainer.engine.task.SMALL_VALIDATION", 0)
    caplog.set_level("INFO", "ner_trainer")
    options |= {"validation_file": write_texts(tmp_path / "dev.csv", sample_texts(8, "test")), "max_target_length": 6}
    result = train_with(options | {"num_train_epochs": 100, "early_stopping_patience": 2, "learning_rate": 0.1})
    losses = list(map(float, re.findall(r"Validation loss at step \d+: (\S+)", caplog.text)))
    assert 3 < len(losses) < 100
    assert result.metrics["validation"]["loss"] == pytest.approx(min(losses), abs=1e-4) == losses[-3]


@pytest.mark.slow
def test_lora_leaves_the_embeddings_alone_and_saves_the_model_that_was_scored(options, run):
    result = train_with(options | {"lora_rank": 4, "test_file": options["train_file"], "max_target_length": 6})
    before, after = (
        load_file(folder / "model.safetensors") for folder in (options["model_name_or_path"], result.model_dir)
    )
    assert before.keys() == after.keys()
    assert torch.equal(before["shared.weight"], after["shared.weight"])
    assert not all(torch.equal(before[name], after[name]) for name in before)
    [scores], _ = run("evaluate", result.model_dir, options["train_file"], "--json", "--mixed_precision", "no")
    assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], abs=1e-4)


@pytest.mark.floors
def test_a_models_earlier_generation_settings_are_dropped(options, tmp_path):
    earlier = transformers.GenerationConfig(min_length=56, num_beams=4, early_stopping=True, length_penalty=2.0)
    earlier.save_pretrained(options["model_name_or_path"])
    task = build_task(options)
    task.save_model(task.build_model(), tmp_path / "saved")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (saved.min_length or 0, saved.num_beams) == (0, 1)


@pytest.mark.parametrize("with_data", [True, False])
def test_plan_grows_with_the_targets(options, run, with_data):
    options = {name: options[name] for name in ("task", "model_name_or_path", *["train_file"] * with_data)}
    short, long = (
        run("plan", *flags(options), "--vm_size", "Standard_NC4as_T4_v3", "--max_target_length", length, "--json")[0][0]
        for length in (2, 128)
    )
    assert short["breakdown"]["activations"] < long["breakdown"]["activations"]


def test_an_encoder_is_refused_and_the_default_model_is_flan_t5(options, tiny_model, trained_model, run):
    with pytest.raises(InputError, match="needs one with an encoder and a decoder"):
        train_with(options | {"model_name_or_path": tiny_model()})
    assert "an encoder and a decoder" in run("predict", trained_model, "--text", "a", "--num_beams", 2, status=2)[1]
    assert TrainConfig(task="text2text").model_name_or_path == "google/flan-t5-base"
    assert TrainConfig(task="text2text", model_name_or_path="FacebookAI/roberta-base").model_name_or_path[0] == "F"


def test_rouge_is_the_librarys_on_ascii_and_sees_other_scripts():
    written, target = "The cat's 2 hats, under_lined!", "the cat has 2 under lined hats"
    expected = RougeScorer(["rougeL"]).score(target, written)["rougeL"].fmeasure
    assert 0 < text_scores([written], [target])["rouge_l"] == expected < 1
    assert text_scores(["кот спит", "猫が寝る"], ["кот ест", "猫が走る"])["rouge_l"] == pytest.approx((0.5 + 0.75) / 2)
    assert text_scores(["a  b", "A b"], ["a b", "a b"])["exact_match"] == 0.5


@pytest.mark.slow
def test_t5_gets_three_times_the_default_rate_of_an_encoder_of_its_size(options):
    train_with(options | {"learning_rate": None, "max_train_steps": 1})
    assert json.loads((options["output_dir"] / "run.json").read_text())["identity"]["learning_rate"] == 9e-4


def test_some_rows_score_as_a_file_of_them_alone(options, rows, tmp_path):
    whole = build_task(options).splits["train"]
    part = build_task(options | {"train_file": write_texts(tmp_path / "part.csv", rows[1::3])}).splits["train"]
    targets = whole.encoded.data.column("target").to_pylist()
    found = [Generation(loss=number, subwords=ids[number % 2 :]) for number, ids in enumerate(targets)]
    assert whole.score_rows(found, np.arange(33) % 3 == 1) == part.score(found[1::3]) != whole.score(found)
