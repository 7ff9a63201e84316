"""A model is retrained on data that grows: its split stays, and no score hides what was trained on."""

import json
import shutil
import stat
from pathlib import Path

import pytest

from ner_trainer import InputError, TrainConfig, audit, compare, crossval, evaluate, export, read_corpus, train
from ner_trainer.cli import main
from ner_trainer.commands.earlier_runs import find_training_data, read_split_from
from tests.support.commands import ROOT
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, read_csv, sample_rows, write_csv
from tests.support.texts import save_tiny_seq2seq

ROWS = sample_rows("train")


def quick(model, data, out, **more):
    options = {"max_train_steps": 2, "learning_rate": 1e-2, "mixed_precision": "no", "use_cpu": True}
    return TrainConfig(model_name_or_path=model, train_file=data, output_dir=out, **options | more)


def texts(path):
    return {" ".join(words) for words in read_corpus(path)["tokens"]}


def held_out(run):
    return texts(run / "splits/validation.jsonl") | texts(run / "splits/test.jsonl")


@pytest.fixture(scope="module")
def first(tiny_model, tmp_path_factory):
    """A run on 100 sentences, whose data has since grown to 160."""
    folder = tmp_path_factory.mktemp("first")
    train(quick(tiny_model(), write_csv(folder / "data.csv", ROWS[:100]), folder / "run"))
    write_csv(folder / "data.csv", ROWS[:160])
    return folder / "run"


@pytest.fixture
def grown(first):
    return first.parent / "data.csv"


@pytest.mark.parametrize("option", ["split_from", "model_name_or_path", "teacher"])
def test_a_later_run_keeps_the_split_under_another_seed(first, grown, tiny_model, tmp_path, option):
    model, more = tiny_model(), {"split_from": first}
    if option == "model_name_or_path":
        model, more = first / "model", {}
    elif option == "teacher":
        (raw := tmp_path / "raw.txt").write_text("".join(" ".join(words) + "\n" for words, _ in ROWS[200:210]))
        more = {"teacher": first / "model", "unlabelled_file": raw}
    metrics = train(quick(model, grown, tmp_path / "out", split_seed=7, **more)).metrics
    old = {" ".join(words) for words, _ in ROWS[:100]}
    for split in ("validation", "test"):
        now = texts(tmp_path / "out" / "splits" / f"{split}.jsonl")
        assert now & old == texts(first / "splits" / f"{split}.jsonl") != now
        assert (metrics[split]["seen_in_training"], "unseen" in metrics[split]) == (0, False)
    assert compare(first / "model", tmp_path / "out/model", tmp_path / "out/splits/test.jsonl")["seen_in_training"] == 0
    assert len(find_training_data(str(tmp_path / "out/model"))) < 160
    if option == "teacher":
        assert evaluate(tmp_path / "out/model", write_csv(tmp_path / "a.csv", ROWS[205:215]))["seen_in_training"] == 5


def test_going_on_with_the_earlier_test_file_does_not_train_on_it_unless_all_is_asked_for(first, grown, tmp_path):
    test = first / "splits/test.jsonl"
    metrics = train(quick(first / "model", grown, tmp_path / "a", test_file=test)).metrics
    assert metrics["test"]["seen_in_training"] == metrics["validation"]["seen_in_training"] == 0
    metrics = train(quick(first / "model", grown, tmp_path / "b", test_file=test, holdout_fraction=0)).metrics
    assert metrics["test"]["seen_in_training"] == len(texts(test))


def test_without_the_split_what_the_starting_model_saw_is_counted(first, grown, tmp_path):
    metrics = train(quick(first / "model", grown, tmp_path / "out", split_seed=7, split_from="none")).metrics
    trained = {" ".join(words) for words, _ in ROWS[:100]} - held_out(first)
    seen = len(texts(test := tmp_path / "out/splits/test.jsonl") & trained)
    assert metrics["test"]["seen_in_training"] == seen > 0
    assert compare(first / "model", tmp_path / "out/model", test)["seen_by"] == {"a": seen, "b": seen}


def test_a_given_test_file_is_scored_whole_and_also_without_what_was_trained_on(tiny_model, tmp_path, capsys):
    shouted = [([word.upper() for word in words], tags) for words, tags in ROWS[:12]]
    test, rest = write_csv(tmp_path / "a.csv", shouted + ROWS[300:]), write_csv(tmp_path / "b.csv", ROWS[300:])
    data = write_csv(tmp_path / "c.csv", ROWS[:100])
    config = quick(tiny_model(), data, tmp_path / "out", test_file=test, validation_file=test, max_train_steps=30)
    result = train(config)
    whole, alone = (evaluate(result.model_dir, file, mixed_precision="no") for file in (test, rest))
    assert 0 < alone["f1"] != whole["f1"]
    for scores in (result.metrics["test"], result.metrics["validation"], whole):
        assert (scores["seen_in_training"], scores["f1"]) == (12, whole["f1"])
        assert scores["unseen"].items() <= alone.items()
    card = (result.model_dir / "README.md").read_text()
    assert "trained on: validation 12, test 12." in card
    assert f"| test, unseen | {alone['precision']:.4f}" in card
    assert "The model was trained on 12 of these records" in (tmp_path / "out/report.html").read_text()
    assert main(["evaluate", str(result.model_dir), str(test)]) == 0
    assert "trained on 12 of these records. The rest alone:" in capsys.readouterr().out
    assert sum(entry["seen_in_training"] for entry in audit(result.model_dir, test)) == 12


@pytest.mark.distributed
def test_two_ranks_count_what_is_seen_and_keep_a_split(first, grown, options):
    train_on(2, options | {"train_file": grown, "test_file": grown, "split_from": first, "num_train_epochs": 1})
    metrics = json.loads((options["output_dir"] / "metrics.json").read_text())
    assert metrics["test"]["seen_in_training"] == 160 - len(held_out(first))
    assert metrics["validation"]["seen_in_training"] == 0


@pytest.mark.parametrize("task", ["pairs", "text2text"])
def test_the_other_tasks_count_what_is_seen(tiny_model, tmp_path, task):
    lines = [f"{' '.join(ROWS[n][0][:5])} {n},{' '.join(ROWS[n + 1][0][:3])},{n / 20}" for n in range(12)]
    header = "sentence1,sentence2,score" if task == "pairs" else "source,target,other"
    for name, part in (("a", lines[:8]), ("b", lines[5:]), ("c", lines[8:])):
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *(line.replace(" ,", "") for line in part)]))
    more = {"max_target_length": 8} if task == "text2text" else {}
    model = save_tiny_seq2seq(tmp_path / "base") if task == "text2text" else tiny_model()
    result = train(quick(model, tmp_path / "a.csv", tmp_path / "out", task=task, test_file=tmp_path / "b.csv", **more))
    whole, alone = (evaluate(result.model_dir, tmp_path / name, mixed_precision="no") for name in ("b.csv", "c.csv"))
    assert result.metrics["test"]["seen_in_training"] == whole["seen_in_training"] == 3
    assert alone.pop("seen_in_training") == 0
    assert whole["unseen"] == pytest.approx(alone, abs=1e-4)


def test_crossval_from_a_trained_model_scores_the_unseen_apart(first, grown, tmp_path):
    metrics = crossval(quick(first / "model", grown, tmp_path), folds=2)
    seen = 100 - len(held_out(first))
    assert metrics["seen_in_training"] == metrics["pooled"]["seen_in_training"] == seen
    assert 0 < metrics["pooled"]["unseen"]["support"] < metrics["pooled"]["support"]
    assert (tmp_path / "audit.jsonl").read_text().count('"seen_in_training": true') == seen


def test_fingerprints_lie_beside_a_model_and_are_taken_for_no_other(first, grown, trained_model, tmp_path):
    assert not list((first / "model").glob("*finger*"))
    copy = shutil.copytree(first / "model", tmp_path / "copy")
    assert evaluate(copy, grown)["seen_in_training"] is None
    shutil.copy(trained_model.with_name("model.fingerprints"), tmp_path / "copy.fingerprints")
    assert evaluate(copy, grown)["seen_in_training"] is None
    shutil.copy(first / "model.fingerprints", tmp_path / "copy.fingerprints")
    assert evaluate(copy, grown)["seen_in_training"] == 100 - len(held_out(first))


def test_going_on_from_a_model_without_its_run_says_that_nothing_is_known(first, grown, tmp_path, caplog):
    copy = shutil.copytree(first / "model", tmp_path / "copy")
    assert train(quick(copy, grown, tmp_path / "a")).metrics["test"]["seen_in_training"] is None
    assert "pass that as --split_from" in caplog.text
    assert evaluate(tmp_path / "a/model", grown)["seen_in_training"] is None  # its own training is only a part
    found = compare(tmp_path / "a/model", grown, grown)
    assert found["seen_by"]["a"] is None
    assert found["seen_in_training"] == 160 - len(held_out(tmp_path / "a"))
    assert train(quick(copy, grown, tmp_path / "b", split_from=first)).metrics["test"]["seen_in_training"] == 0


@pytest.mark.parametrize("format", ["mlflow", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_has_them_beside_it_too(trained_model, tmp_path, format):
    export(trained_model, out := tmp_path / "shipped", format=format)
    assert not list(out.rglob("*.fingerprints"))
    scores = evaluate(out / "model" if format == "mlflow" else out, SAMPLE / "train.csv")
    assert (scores["seen_in_training"], scores["unseen"]) == (400, None)
    assert read_split_from(str(out)).digest == read_split_from(str(trained_model.parent)).digest


def test_the_fingerprints_of_private_data_stay_private_in_later_runs(first, tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.commands.train.has_private_data", lambda *_: False)
    assert stat.S_IMODE((first / "model.fingerprints").stat().st_mode) == 0o600
    train(quick(first / "model", SAMPLE / "test.csv", tmp_path))
    assert stat.S_IMODE((tmp_path / "model.fingerprints").stat().st_mode) == 0o600
    assert (tmp_path / "report.html").stat().st_mode & stat.S_IROTH


def test_a_run_may_keep_its_own_split_while_it_overwrites_itself(first, grown, tiny_model, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    train(quick(tiny_model(), grown, run, split_from=run, split_seed=7, overwrite_output_dir=True))
    assert texts(first / "splits/test.jsonl") < texts(run / "splits/test.jsonl")
    before = (run / "metrics.json").stat().st_mtime_ns
    train(quick(tiny_model(), grown, run, split_from=run, split_seed=7))
    assert (run / "metrics.json").stat().st_mtime_ns == before


def test_split_from_must_name_a_run(grown, tiny_model, tmp_path):
    for wrong in (tmp_path, grown, tiny_model()):
        with pytest.raises(InputError, match="does not say what a run held out"):
            train(quick(tiny_model(), grown, tmp_path / "out", split_from=wrong))
    with pytest.raises(InputError, match="missing does not exist"):
        train(quick(tiny_model(), grown, tmp_path / "out", split_from=tmp_path / "missing"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_grown", [False, True])
def test_a_run_of_release_8d6dfc4_passes_on_its_split(tmp_path, monkeypatch, has_grown):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/release-8d6dfc4", tmp_path / "saved"))
    old = read_csv("train.csv")
    data = write_csv(Path("train.csv" if has_grown else "more.csv"), old + sample_rows("test"))
    train(quick("finished/model", data, "out", split_seed=7))
    before, now = texts("finished/splits/test.jsonl"), texts("out/splits/test.jsonl")
    assert now & {" ".join(words) for words, _ in old} == before
    assert (now == before) == has_grown  # without its data, new text cannot be told from what it trained on
    assert evaluate("finished/model", "out/splits/test.jsonl")["seen_in_training"] == (None if has_grown else 0)
