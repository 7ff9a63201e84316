import json
import subprocess
import sys
import weakref

import pandas as pd
import pytest

from ner_trainer import InputError, compare, evaluate, read_corpus
from ner_trainer.cli import main
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.commands import ROOT
from tests.support.sample import SAMPLE, sample_rows, write_csv

GOLD = SAMPLE / "test.csv"


def frame(sentences, *, documents=1, missing=()):
    """Return labelled sentences in equal documents. Those whose numbers are in `missing` lack their PER."""
    tags = [["O" if row in missing else "B-PER", "O", "B-LOC"] for row in range(sentences)]
    names = [f"d{row * documents // sentences}" for row in range(sentences)]
    return pd.DataFrame({"tokens": [["Ada", "left", "Oslo"]] * sentences, "ner_tags": tags, "document_id": names})


@pytest.mark.parametrize("documents", [1, 2, 20])
def test_identical_systems_do_not_differ(documents):
    system = frame(40, missing=range(9))
    found = compare(system, system, frame(40, documents=documents))
    for row in (found, *found["per_type"].values()):
        assert (row["difference"], row["interval"], row["p_value"]) == (0, [0, 0], 1)
    assert "no real difference" in found["verdict"]


def test_the_verdict_names_the_winner_its_types_and_what_it_leaves_out():
    worse, better = frame(100, missing=range(30)), frame(100, missing=[99])
    found, swapped = compare(worse, better, frame(100)), compare(better, worse, frame(100))
    assert found["verdict"].startswith("B is better than A, and the difference is real")
    assert "B is better on PER." in found["verdict"]
    assert "100 sentences, and does not cover the variation between training seeds" in found["verdict"]
    assert "A is better on PER." in swapped["verdict"]
    assert (swapped["interval"], swapped["p_value"]) == ([-end for end in found["interval"][::-1]], found["p_value"])


@pytest.mark.parametrize("documents", [3, 12])
def test_a_gain_is_significant_only_if_it_is_spread_over_documents(documents):
    gold = frame(240, documents=documents)
    worse_in_one = frame(240, missing=range(20))
    assert compare(worse_in_one, gold, gold)["p_value"] > 0.3
    assert compare(worse_in_one, gold, gold, by_sentence=True)["p_value"] < 0.001
    found = compare(frame(240, missing=range(0, 240, 11)), gold, gold)
    assert found["p_value"] < 0.01
    assert f"{documents} documents" in found["verdict"]


def test_files_and_runs_of_short_records_are_not_resampled_as_documents(tmp_path):
    gold, long = frame(200).drop(columns="document_id"), {"text": "Ada left.\n" * 100, "label": []}
    for number in range(2):
        gold[number::2].to_json(tmp_path / f"{number}.jsonl", orient="records", lines=True)
    found = compare(frame(200, missing=range(30)), gold, tmp_path)
    assert found["p_value"] < 0.001
    short = [{"text": "Ada left", "label": [[0, 3, "PER"]]}] * 100
    missed = [{"text": "Ada left", "label": []}] * 20 + short[20:]
    gold, worse = (pd.DataFrame([*rows, long, *short]) for rows in (short, missed))
    assert compare(worse, gold, gold, missing_labels="absent")["p_value"] < 0.001


def test_a_model_is_judged_only_by_what_it_did_not_train_on(trained_model, tmp_path):
    mixed = write_csv(tmp_path / "mixed.csv", sample_rows("train")[:50] + sample_rows("test"))
    alone, found = compare(trained_model, GOLD, GOLD), compare(trained_model, mixed, mixed)
    assert (alone["seen_in_training"], alone["seen_by"], "unseen" in alone) == (None, {"a": 0, "b": None}, False)
    assert "Whether B trained on this data is unknown" in alone["verdict"]
    assert found["a"] == found["unseen"]["a"] == alone["a"] < evaluate(trained_model, mixed)["f1"]
    assert (found["seen_in_training"], found["support"]) == (50, alone["support"])
    with pytest.raises(InputError, match="Each of the gold data's 400 sentences was trained on: A on 400"):
        compare(trained_model, SAMPLE / "train.csv", SAMPLE / "train.csv")


@pytest.mark.parametrize(
    ("missing", "better", "no_worse"), [(5, 0, 0), (19, 3, 0), (20, 3, 0), (21, 3, 0), (35, 3, 3)], ids=str
)
def test_the_gate_decides_by_exit_status(tmp_path, capsys, missing, better, no_worse):
    files = []
    for name, count in (("a", 20), ("b", missing), ("gold", 0)):
        files.append(str(tmp_path / f"{name}.jsonl"))
        frame(100, missing=range(count)).to_json(files[-1], orient="records", lines=True)
    for require, status in (("better", better), ("no_worse", no_worse)):
        assert main(["compare", *files, "--require", require, "--json"]) == status
        assert json.loads(capsys.readouterr().out)["passed"] == (status == 0)
    assert main(["compare", *files]) == 0


def test_the_gate_follows_the_metric():
    gold, cautious = frame(200, missing=range(100, 200)), frame(200, missing=range(70, 200))
    eager = frame(200, missing=range(160, 200))
    passes = {name: compare(cautious, eager, gold, require="better", metric=name) for name in ("recall", "precision")}
    assert [(found["a"], found["passed"]) for found in passes.values()] == [(0.9, True), (1, False)]
    with pytest.raises(InputError, match="--metric cannot be 'F2'"):
        compare(gold, gold, gold, metric="F2")


def test_no_worse_fails_a_model_that_gains_overall_and_loses_a_type():
    a, b = frame(200, missing=range(100)), frame(200)
    b["ner_tags"] = [["B-PER", "O", "O" if row < 30 else "B-LOC"] for row in range(200)]
    assert compare(a, b, frame(200), require="better")["passed"]
    assert (
        "B fails --require no_worse: its F1 is lower on LOC" in compare(a, b, frame(200), require="no_worse")["verdict"]
    )


def test_no_worse_fails_a_large_drop_that_two_documents_cannot_show_to_be_real():
    found = compare(frame(200), frame(200, missing=range(90)), frame(200, documents=2), require="no_worse")
    assert (found["p_value"] > 0.05, found["passed"]) == (True, False)
    assert "may be chance but is too much to risk" in found["verdict"]


def test_no_model_passes_on_a_handful_of_entities():
    found = compare(frame(9), frame(9), frame(9), require="no_worse")
    assert not found["passed"]
    assert found["verdict"].endswith("it takes 20 gold entities to judge by, and there are 18.")


def test_a_model_equals_its_own_predictions_on_differently_split_text(trained_model, tmp_path, capsys):
    text = "\n\n".join(" ".join(words) for words in read_corpus(GOLD)["tokens"])
    assert main(["predict", str(trained_model), "--text", text, "--mixed_precision=no"]) == 0
    (tagged := tmp_path / "tagged.jsonl").write_text(capsys.readouterr().out)
    assert main(["compare", *map(str, (trained_model, tagged, GOLD)), "--mixed_precision=no", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["a"] == found["b"] == evaluate(trained_model, GOLD, mixed_precision="no")["f1"]
    assert found["p_value"] == 1


@pytest.mark.slow
def test_the_first_model_is_freed_before_the_second_loads(tiny_model, trained_model, monkeypatch, capsys):
    loaded = []

    def load(*arguments, **options):
        assert not any(model() for model in loaded)
        predictor = Predictor(*arguments, **options)
        loaded.append(weakref.ref(predictor.runtime.model))
        return predictor

    monkeypatch.setattr("ner_trainer.tasks.ner.tagger.Predictor", load)
    assert main(["compare", *map(str, (tiny_model(), trained_model, GOLD))]) == 0
    assert len(loaded) == 2
    assert "B is better than A" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ROOT / "tests/formats/1/embedder", "takes only models that find entities"),
        (ROOT / "tests/formats/1/stopped", "is not a model, but holds one"),
        (SAMPLE / "train.csv", "has other words"),
        ("mistyped.jsonl", "no file or folder mistyped.jsonl"),
        ("./mistyped", "folder ./mistyped does not exist"),
        ([["B-PER"]], "B has 1 sentence, and the other side 70"),
    ],
)
def test_refusals_come_before_a_model_loads(trained_model, monkeypatch, other, message):
    monkeypatch.delattr("ner_trainer.tasks.ner.tagger.Predictor")
    with pytest.raises(InputError, match=message):
        compare(trained_model, other, GOLD)


def test_files_are_scored_and_compared_without_loading_torch():
    code = """
import sys, ner_trainer.cli as cli
file = sys.argv[1]
statuses = [cli.main(["score", file, file]), cli.main(["compare", file, file, file])]
print(statuses, [name for name in ("torch", "transformers") if name in sys.modules])"""
    done = subprocess.run([sys.executable, "-c", code, SAMPLE / "test.csv"], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 0] []\n"), done.stderr
