import json

import pandas as pd
import pytest

from ner_trainer import InputError, TrainConfig, read_corpus, train
from ner_trainer.cli import main
from ner_trainer.commands.evaluate import evaluate
from ner_trainer.commands.score import score
from tests.support.sample import SAMPLE


def test_files_that_tokenize_one_text_differently_are_aligned_by_characters(tmp_path):
    gold, found = tmp_path / "gold.conll", tmp_path / "found.jsonl"
    gold.write_text("Oslo-bound O\nAda B-PER\n. O\n\nAcme B-ORG\ngrew O\n")
    spans = [{"start": 0, "end": 4, "label": "LOC"}, {"start": 11, "end": 14, "label": "PER", "text": "Ada"}]
    found.write_text(json.dumps({"text": "Oslo-bound Ada. Acme grew", "entities": spans}))
    scores = score(gold, found)
    assert (scores["precision"], scores["recall"], scores["per_type"]["PER"]["f1"]) == (0.5, 0.5, 1)
    found.write_text(json.dumps({"text": "Oslo-bound Ada.", "entities": spans}))
    for pair in ((gold, found), (found, gold)):
        with pytest.raises(InputError, match="one ends before the other"):
            score(*pair)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([[7, 19, "ORG"], [15, 19, "LOC"], [0, 4, "LOC"]], (2 / 3, 2 / 3)),
        ([[7, 19, "ORG"]], (1, 1 / 3)),
    ],
)
def test_nested_gold_is_scored_whole_across_other_words_and_sentences(tmp_path, spans, expected):
    gold, found = tmp_path / "gold.jsonl", tmp_path / "found.jsonl"
    nested = {"text": "Bank of Tarn grew", "label": [[0, 12, "ORG"], [0, 12, "LOC"], [8, 12, "LOC"]]}
    gold.write_text(json.dumps({"text": "Oslos.", "label": []}) + "\n" + json.dumps(nested))
    found.write_text(json.dumps({"text": "Oslos. Bank of Tarn grew", "label": spans}))
    scores = score(gold, found, on_overlap="keep")
    assert (scores["precision"], scores["recall"], scores["support"]) == (*expected, 3)
    with pytest.raises(InputError, match="--on_overlap keep"):
        score(gold, found)


def test_a_flat_model_misses_the_inner_entities_of_nested_gold(trained_model, tmp_path, caplog):
    spans = [[0, 12, "PER"], [5, 12, "PER"], [21, 31, "LOC"]]
    gold = tmp_path / "gold.jsonl"
    gold.write_text(json.dumps({"text": "Mara Quillon flew to Eldermouth for the talks.", "label": spans}))
    scores = evaluate(trained_model, gold, on_overlap="keep", report=tmp_path / "out.html")
    assert (scores["precision"], scores["recall"], scores["support"]) == (1, 2 / 3, 3)
    assert "disputes no label" in (tmp_path / "out.html").read_text()
    assert "3 entities, 1 count as missed" in caplog.text


def test_an_entity_that_runs_over_a_gold_sentences_end_overlaps_once():
    words = [["Ada"], ["Quill"], ["Bo"]]
    predicted = pd.DataFrame({"tokens": [["Ada", "Quill", "Bo"]], "ner_tags": [["B-PER", "I-PER", "O"]]})
    for first, recall in (("O", 1 / 2), ("B-PER", 1 / 3)):
        scores = score(pd.DataFrame({"tokens": words, "ner_tags": [[first], ["B-PER"], ["B-PER"]]}), predicted)
        assert (scores["f1"], scores["overlap"]["precision"], scores["overlap"]["recall"]) == (0, 1, recall)


@pytest.fixture(scope="module")
def calibrated_model(trained_model, tmp_path_factory):
    files = {"train_file": SAMPLE / "validation.csv", "validation_file": SAMPLE / "train.csv"}
    folder = tmp_path_factory.mktemp("calibrated")
    return train(
        TrainConfig(**files, model_name_or_path=trained_model, output_dir=folder, max_train_steps=1, use_cpu=True)
    ).model_dir


@pytest.mark.parametrize("limit", [{}, {"threshold": 0.9}, {"min_precision": 0.9}])
def test_evaluate_agrees_with_the_score_of_its_predictions(calibrated_model, tmp_path, capsys, limit):
    gold, tagged = SAMPLE / "test.csv", tmp_path / "tagged.jsonl"
    flags = ["--mixed_precision=no", *(f"--{name}={value}" for name, value in limit.items())]
    assert main(["predict", str(calibrated_model), str(gold), *flags]) == 0
    tagged.write_text(capsys.readouterr().out)
    assert main(["evaluate", str(calibrated_model), str(gold), "--json", *flags]) == 0
    scores = json.loads(capsys.readouterr().out)
    error = scores.pop("calibration_error")
    del scores["leaks"], scores["masking"]
    assert scores == score(gold, tagged, predicted_column="entities") | {"seen_in_training": 0}
    assert 0 < scores["f1"] < scores["overlap"]["f1"]

    entities = pd.DataFrame([it for line in tagged.read_text().splitlines() for it in json.loads(line)["entities"]])
    assert abs(entities["probability"].mean() - scores["precision"]) - 1e-4 <= error < 1


def test_the_functions_take_data_in_memory(trained_model, tmp_path):
    corpus, page = read_corpus(SAMPLE / "test.csv"), tmp_path / "out.html"
    expected = evaluate(trained_model, SAMPLE / "test.csv", threshold=0.9)
    assert evaluate(trained_model, corpus, threshold=0.9, report=page) == expected
    assert "--threshold 0.9" in page.read_text()
    assert score(corpus, corpus.to_pandas(), label_map={"PER": "O"})["per_type"].keys() == {"LOC", "ORG"}


def test_the_terminal_shows_the_interval_the_overlap_and_the_calibration(trained_model, capsys):
    scores = evaluate(trained_model, SAMPLE / "test.csv")
    assert main(["evaluate", str(trained_model), str(SAMPLE / "test.csv")]) == 0
    shown = capsys.readouterr().out
    assert all(
        f"{it:.4f}" in shown for it in (*scores["f1_interval"], scores["overlap"]["f1"], scores["calibration_error"])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 90}, "from 0 to 1"),
        ({"min_precision": 0.9}, "without a calibration"),
        ({"threshold": 0.5, "task": "pairs"}, "finds no entities"),
        ({"treshold": 0.5}, "has no option treshold"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(trained_model, monkeypatch, options, message):
    monkeypatch.delattr("ner_trainer.tasks.ner.load")
    with pytest.raises(InputError, match=message):
        evaluate(trained_model, SAMPLE / "test.csv", **options)
