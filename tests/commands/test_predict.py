"""`predict` from Python returns what the command prints."""

import datetime
import json

import pandas as pd
import pytest
from datasets import Dataset

from ner_trainer import InputError, compare, read_corpus, score
from ner_trainer.cli import main
from ner_trainer.commands.predict import predict
from ner_trainer.data.splits import write_split
from tests.serving.support import EMBEDDER
from tests.support.sample import SAMPLE
from tests.support.texts import save_tiny_seq2seq

TEXTS = ["Mara Quillon flew to Eldermouth for the talks.", "Zork Blag met Xu in Qqq."]
FRAME = pd.DataFrame({"id": [7, 8], "text": TEXTS, "day": [datetime.date(2020, 1, 2)] * 2})


@pytest.fixture(params=["entities", "embedding", "prediction"])
def case(request, trained_model, tmp_path):
    """The key of a task's answer, a model, and its options."""
    if request.param == "prediction":
        return request.param, save_tiny_seq2seq(tmp_path / "t5"), {"max_target_length": 4}
    return request.param, trained_model if request.param == "entities" else EMBEDDER, {}


@pytest.mark.floors
def test_every_kind_of_data_gives_what_the_command_prints(case, tmp_path, capfd):
    key, model, options = case

    def printed(*arguments):
        capfd.readouterr()
        assert main(["predict", str(model), *map(str, arguments), *(f"--{k}={v}" for k, v in options.items())]) == 0
        return list(map(json.loads, capfd.readouterr().out.splitlines()))

    (folder := tmp_path / "texts").mkdir()
    FRAME.to_parquet(file := folder / "texts.parquet")
    expected = printed(file, "--format", "parquet")
    assert [(key in answer, answer["id"], answer["day"]) for answer in expected] == [
        (True, number, "2020-01-02") for number in (7, 8)
    ]
    for data in (file, str(file), FRAME, Dataset.from_pandas(FRAME)):
        assert predict(model, data, **options) == expected
    assert predict(model, folder, **options) == printed(folder) == [it | {"file": str(file)} for it in expected]
    for texts in (TEXTS, iter(TEXTS), FRAME["text"]):
        assert [answer[key] for answer in predict(model, texts, **options)] == [answer[key] for answer in expected]
    assert predict(model, text=TEXTS[0], **options) == printed("--text", TEXTS[0])
    assert predict(model, [], **options) == []


def test_the_threshold_leaves_entities_out_and_keeps_their_text(trained_model):
    everything = predict(trained_model, TEXTS)
    best = max(entity["score"] for answer in everything for entity in answer["entities"])
    expected = [it | {"entities": [e for e in it["entities"] if e["score"] == best]} for it in everything]
    assert predict(trained_model, TEXTS, threshold=best) == expected != everything


@pytest.mark.parametrize("choice", ["threshold", "min_precision"])
def test_another_task_refuses_the_options_that_filter_entities(choice):
    with pytest.raises(InputError, match=f"finds no entities. Drop .*--{choice}"):
        predict(EMBEDDER, TEXTS, **{choice: 0.9})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no text to read"),
        ({"data": TEXTS[0]}, "There is no file"),
        ({"data": TEXTS, "text": ""}, "Pass one of them"),
        ({"text": TEXTS}, "takes one string, not list"),
        ({"text": "a", "min_precision": 95}, "below 1"),
        ({"text": "a", "max_lenght": 9}, "Did you mean max_length"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(arguments, message):
    with pytest.raises(InputError, match=message):
        predict("./no-model", **arguments)


def test_score_and_compare_take_what_it_returns_for_a_split_or_a_table(trained_model, tmp_path):
    write_split(corpus := read_corpus(SAMPLE / "test.csv").select(range(9)), split := tmp_path / "test.jsonl")
    answers = predict(trained_model, split)
    assert [(it["text"], it["line"]) for it in answers] == [(" ".join(row["tokens"]), row["line"]) for row in corpus]
    assert list(answers[0]) == ["text", "entities", "ner_trainer_record", "file", "line", "id"]
    frame = pd.read_csv(SAMPLE / "test.csv").head(9)
    from_frame = predict(trained_model, frame)
    assert score(split, answers)["f1"] == score(frame, from_frame)["f1"] > 0
    assert compare(answers, from_frame, split)["difference"] == 0
    with pytest.raises(InputError, match="Lists of entities have no text"):
        score(split, [it["entities"] for it in answers])
