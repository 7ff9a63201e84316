"""Training from --partial_file and --terms, as a user does."""

import json
import re

import pytest
from transformers import pipeline

import ner_trainer
from ner_trainer import InputError, Tagger, TrainConfig, train
from ner_trainer.cli import main
from tests.support.commands import flags
from tests.support.incomplete import partial_options, terms_options, with_types
from tests.support.sample import SAMPLE, sample_rows, write_csv


@pytest.fixture
def learning(options, tiny_model):
    return options | {"model_name_or_path": tiny_model(head=False), "num_train_epochs": 8, "batch_size": 32}


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_partial_labels_beat_taking_the_rest_for_no_entity_and_the_saved_model_scores_alike(learning, tmp_path, head):
    learning |= partial_options(tmp_path, 1000) | {"head": head, "test_file": SAMPLE / "test.csv"}
    learning |= {"num_train_epochs": 8 if head == "tags" else 20}
    result = train(TrainConfig(**learning))
    as_complete = {"train_file": learning["partial_file"], "partial_file": None, "output_dir": tmp_path / "naive"}
    naive = train(TrainConfig(**learning | as_complete))
    assert result.metrics["test"]["recall"] > naive.metrics["test"]["recall"] + 0.1
    for split in ("validation", "test"):
        saved = ner_trainer.evaluate(result.model_dir, SAMPLE / f"{split}.csv", mixed_precision="no")
        assert saved["per_type"] == result.metrics[split]["per_type"]


def test_the_bias_is_in_the_weights_that_transformers_loads(learning, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    model = train(TrainConfig(**learning | partial_options(tmp_path, 1000))).model_dir
    assert float(re.search(r"(\S+) is added to the logits", caplog.text)[1]) != 0
    text = "Mara Quillon flew to Eldermouth"
    theirs = pipeline("token-classification", str(model), aggregation_strategy="first")(text)
    assert [(it["start"], it["end"]) for it in theirs] == [
        (it["start"], it["end"]) for it in Tagger.from_pretrained(model)(text)
    ]


def test_the_score_of_the_terms_stands_beside_the_models(options, tmp_path, capsys):
    options |= terms_options(tmp_path) | {
        "test_file": write_csv(tmp_path / "t.csv", [(["Eve", "saw", "Al"], ["B-PER", "O", "B-PER"])])
    }
    options["terms"].write_text(options["terms"].read_text() + "Eve,PER\n")
    assert not main(["train", *flags({name: value for name, value in options.items() if value is not None})])
    scores = json.loads((tmp_path / "out" / "metrics.json").read_text())["terms"]["test"]
    assert (scores["precision"], scores["recall"]) == (1, 0.5)
    assert "test, terms alone" in capsys.readouterr().out
    assert "0.6667 on the test data." in (tmp_path / "out" / "report.html").read_text()


def test_a_model_that_does_not_beat_its_terms_gets_advice(options, tmp_path, caplog):
    options |= terms_options(tmp_path) | {"validation_file": write_csv(tmp_path / "v.csv", sample_rows("train")[:99])}
    train(TrainConfig(**options | {"learning_rate": 1e-9, "max_train_steps": 1}))
    assert "no better than the terms alone" in caplog.text


def test_complete_data_gives_the_validation_data_and_held_out_text_is_not_trained_on(options, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    options |= {"train_file": SAMPLE / "train.csv", "partial_file": SAMPLE / "train.csv", "holdout_fraction": 0.1}
    result = train(TrainConfig(**options, max_train_steps=1))
    assert result.metrics["test"]["seen_in_training"] == 0
    assert int(re.search(r"has them too: (\d+)", caplog.text)[1]) > 40


def test_what_an_earlier_run_held_out_is_not_trained_on(options, tmp_path):
    earlier = options | {
        "train_file": SAMPLE / "train.csv",
        "holdout_fraction": 0.1,
        "output_dir": tmp_path / "earlier",
    }
    train(TrainConfig(**earlier, max_train_steps=1))
    options |= partial_options(tmp_path, 1000) | {"split_from": tmp_path / "earlier", "max_train_steps": 1}
    model = train(TrainConfig(**options)).model_dir
    assert ner_trainer.evaluate(model, tmp_path / "earlier" / "splits" / "test.jsonl")["seen_in_training"] == 0


def test_a_type_that_only_the_partial_labels_have_is_unknown_in_the_other_data(learning, tmp_path):
    rows = sample_rows("train")
    learning |= partial_options(tmp_path) | {
        "train_file": write_csv(tmp_path / "a.csv", with_types(rows, "PER", "ORG"))
    }
    write_csv(learning["partial_file"], with_types(rows[::2], "LOC"))
    model = train(TrainConfig(**learning)).model_dir
    assert json.loads((model / "config.json").read_text())["ner_trainer"]["labelled_apart"] == ["LOC"]
    assert ner_trainer.evaluate(model, SAMPLE / "train.csv")["per_type"]["LOC"]["recall"] > 0.8


def test_partial_text_counts_as_trained_on(options, tmp_path):
    options |= partial_options(tmp_path)
    model = train(TrainConfig(**options)).model_dir
    assert ner_trainer.evaluate(model, options["partial_file"])["seen_in_training"] == 33


@pytest.mark.parametrize("name", ["terms", "partial_file"])
def test_other_labels_are_another_run(options, tmp_path, name):
    options |= terms_options(tmp_path) | partial_options(tmp_path) | {"max_train_steps": 1}
    train(TrainConfig(**options))
    options[name].write_text("".join(options[name].read_text().splitlines(keepends=True)[:-4]))
    with pytest.raises(InputError, match="its partial data differs"):
        train(TrainConfig(**options))


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_plan_forecasts_partial_labels_and_terms(options, tmp_path, head, capsys):
    options |= terms_options(tmp_path) | partial_options(tmp_path) | {"head": head, "vm_size": "Standard_NC4as_T4_v3"}
    assert not main(["plan", "--json", *flags({name: value for name, value in options.items() if value is not None})])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["fits"]
    assert "rough" not in printed.err


def test_refusals_name_the_cause_and_the_fix(options, tmp_path):
    partial, terms, rows = partial_options(tmp_path), terms_options(tmp_path), sample_rows("validation")
    (unmatched := tmp_path / "unmatched.csv").write_text("name,type\nNobody Here,PER\n")
    renamed = [(words, [tag.replace("PER", "PERSON") for tag in tags]) for words, tags in rows]
    answers = [(words, ["?" if tag == "O" else tag for tag in tags]) for words, tags in rows]
    for change, message in [
        (partial | {"validation_file": None}, "needs completely labelled validation data.*100 or more sentences"),
        (terms | {"unlabelled_file": None}, "--terms needs --unlabelled_file"),
        (terms | {"terms": None}, "needs --teacher or --terms"),
        (terms | {"teacher": "any"}, "does not go with --teacher"),
        (terms | {"terms": unmatched}, "has no entities"),
        (partial | {"partial_file": SAMPLE / "validation.csv"}, "also stands in the validation or test data"),
        (partial | {"validation_file": write_csv(tmp_path / "a.csv", renamed)}, "--label_map PER=PERSON"),
        (partial | {"validation_file": write_csv(tmp_path / "b.csv", with_types(rows, "LOC"))}, "has ORG, PER, and no"),
        (partial | {"validation_file": write_csv(tmp_path / "c.csv", answers)}, "no completely labelled sentence"),
        ({"train_file": tmp_path / "c.csv"}, "find entities everywhere. Pass such data as --partial_file"),
    ]:
        with pytest.raises(InputError, match=message):
            train(TrainConfig(**options | change))
    assert not options["output_dir"].exists()
