import json
import shutil

import pytest

from ner_trainer import TrainConfig, train
from ner_trainer.cli import main
from tests.data.test_cache import with_small_files
from tests.support.ranks import Ranks
from tests.support.sample import SAMPLE, sample_rows, write_csv


@pytest.fixture
def evaluate(tmp_path, capfd):
    def report(*arguments):
        capfd.readouterr()
        path = tmp_path / "new folder" / "out.html"
        assert main(["evaluate", *map(str, arguments), "--json", "--report", str(path)]) == 0
        out, err = capfd.readouterr()
        return json.loads(out), path.read_text(), err

    return report


@pytest.mark.parametrize("context", [pytest.param(0, marks=pytest.mark.slow), 8])
def test_the_training_split_of_the_run_is_found_while_it_is_unchanged(options, tmp_path, evaluate, rows_of, context):
    options |= {"context": context}
    rows = [([f"Name{number}", "left"], ["B-PER", "O"]) for number in range(30)]
    data, copy = (write_csv(tmp_path / name, rows) for name in ("data.csv", "copy.csv"))
    run = train(TrainConfig(**options | {"train_file": data, "holdout_fraction": 0.1}))
    model, held_out = run.model_dir, sum(run.metrics[split]["support"] for split in ("validation", "test"))

    def seen_and_unseen(*more):
        _, page, err = evaluate(model, copy, *more)
        assert "holdout_fraction" not in err
        assert ("--train_file" in page) == ("--train_file" in err) == ("Recall, seen" not in page)
        return rows_of(page, "types")[-1][10::2]

    assert seen_and_unseen() == [f"of {30 - held_out}", f"of {held_out}"]
    write_csv(data, rows[15:])
    assert seen_and_unseen() == []
    data.unlink()
    assert seen_and_unseen() == []
    assert seen_and_unseen("--train_file", copy) == ["of 30", "of 0"]


def test_a_model_outside_its_run_gets_scores_and_disputed_labels(trained_model, tmp_path, evaluate, rows_of):
    words, tags = next((words, tags) for words, tags in sample_rows("train") if tags.count("B-PER") == 1)
    mislabelled = write_csv(tmp_path / "gold.csv", [(words, tags), (words, [t.replace("PER", "LOC") for t in tags])])
    (tmp_path / "config.yaml").write_text("another: tool")
    scores, page, _ = evaluate(shutil.copytree(trained_model, tmp_path / "model"), mislabelled)
    assert rows_of(page, "types")[-1][6] == f"{scores['f1']:.3f}"
    [(kind, _, gold, predicted, _, place)] = rows_of(page, "disputes")
    assert (kind, gold[-3:], predicted[-3:], place) == ("wrong type", "LOC", "PER", "gold.csv:3")


def test_the_report_never_takes_the_place_of_an_input(trained_model, tmp_path, capfd):
    data = shutil.copy(SAMPLE / "test.csv", tmp_path / "data.html")
    (link := tmp_path / "link.html").symlink_to(data)
    for arguments in ([data, "--report", link], [SAMPLE / "test.csv", "--train_file", data, "--report", data]):
        assert main(["evaluate", *map(str, [trained_model, *arguments])]) == 2
        assert "which is an input" in capfd.readouterr().err
    assert data.read_bytes() == (SAMPLE / "test.csv").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--report", "."], "Cannot write .: Is a directory"),
        (["--report", "data.csv/out.html"], "Cannot write data.csv/out.html: Not a directory"),
        (["--report", "data.csv"], "would overwrite data.csv"),
        (["--train_file", "data.csv"], "Add --report"),
        (["--report", "out.html", "--train_file", "gone.csv"], "gone.csv"),
    ],
)
def test_refusals_come_before_the_model_loads(tiny_model, tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.delattr("ner_trainer.tasks.ner.load")
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE / "test.csv", "data.csv")
    assert main(["evaluate", tiny_model(), "data.csv", *arguments]) == 2
    assert message in capfd.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_the_report_replaces_only_an_earlier_page_of_evaluate(trained_model, tmp_path, capfd):
    (mine := tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    of_a_run = shutil.copy(trained_model.with_name("report.html"), tmp_path)
    command = ["evaluate", str(trained_model), str(SAMPLE / "test.csv"), "--report"]
    for page in (mine, of_a_run):
        assert main([*command, str(page)]) == 2
        assert "which `evaluate` did not write" in capfd.readouterr().err
    assert main([*command, str(tmp_path / "errors.html")]) == main([*command, str(tmp_path / "errors.html")]) == 0


def test_a_full_disk_leaves_the_earlier_report_whole(trained_model, tmp_path):
    data, page = write_csv(tmp_path / "data.csv", sample_rows("test")[:2]), tmp_path / "errors.html"
    command = ["evaluate", str(trained_model), str(data), "--report", str(page)]
    assert main(command) == 0
    before = page.read_bytes()
    with Ranks(1, with_small_files, len(before) // 2, main, command) as process:
        process.outcomes()
        assert f"Cannot write {page}" in process.log()
    assert page.read_bytes() == before
