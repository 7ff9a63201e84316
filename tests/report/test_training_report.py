import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import InputError, TrainConfig, train
from ner_trainer.commands.evaluate import evaluate
from ner_trainer.console import format_score
from ner_trainer.engine.checkpoint import Evaluation, Outcome
from ner_trainer.report import X_EDGES, Y_EDGES, learning_curves, scores_report, training_report
from ner_trainer.tasks.ner.predictor import check_filter_for
from tests.support.sample import SAMPLE

RUN = {
    "steps": 20,
    "world_size": 2,
    "tokens_per_second": 1234.5,
    "peak_memory_bytes": 2**30,
    "peak_memory_kind": "device",
    "oom_recoveries": 0,
    "resumed_from_step": 0,
}


def charts_in(page):
    return re.findall("<figcaption>(.*?)<", page)


def scores_in(page, split):
    card = re.search(f'data-split="{split}".*?</dl>', page, re.DOTALL)[0]
    return dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", card))


def test_a_run_reports_on_its_test_data(options, rows_of):
    files = {"validation_file": SAMPLE / "validation.csv", "test_file": SAMPLE / "test.csv"}
    scores = train(TrainConfig(**options, **files)).metrics["test"]
    page = (options["output_dir"] / "report.html").read_text()
    assert charts_in(page)[1:4] == ["Validation f1", "Validation precision", "Validation recall"]
    assert scores_in(page, "test")["f1"] == f"{scores['f1']:.4f}"
    assert "95% interval {} to {}".format(*map(format_score, scores["f1_interval"])) in page
    assert "fitted on this same data" not in page
    card = (options["output_dir"] / "model" / "README.md").read_text()
    assert "| Data | precision | recall | f1 | support |\n" in card
    assert rows_of(page, "kinds")[-1][2] == str(scores["support"])
    assert rows_of(page, "types")[-1][-1] == f"of {scores['support']}"  # the sample's test names are all unseen
    assert rows_of(page, "disputes")[0][-1].startswith("test.csv:")
    assert '<div class="changed"><dt>batch_size</dt><dd>16</dd>' in page


def test_the_plots_are_of_the_saved_calibration_and_say_that_it_was_fitted_there(options, trained_model):
    data = SAMPLE / "validation.csv"
    model = train(TrainConfig(**options | {"model_name_or_path": trained_model}, validation_file=data)).model_dir
    page = (options["output_dir"] / "report.html").read_text()
    assert charts_in(page)[-3:] == ["Precision against recall", "Reliability", "Leaks against other text masked"]
    assert "fitted on this same data" in page
    offered = float(re.search(r"--min_precision</code> takes up to ([\d.]+),", page)[1])
    check_filter_for(str(model), 0, offered)
    with pytest.raises(InputError, match="does not bear out"):
        check_filter_for(str(model), 0, offered + 0.01)
    shown = float(re.search(r"calibration error is (\S+)\.\s", page)[1])
    assert shown == pytest.approx(evaluate(model, data, mixed_precision="no")["calibration_error"], abs=1e-4)


def test_scores_on_the_training_data_come_with_a_warning(trained_model):
    page = (trained_model.parent / "report.html").read_text()
    assert "These are scores on the training data" in page
    assert "unseen" not in page


def test_a_failing_report_loses_no_run(options, monkeypatch, caplog):
    monkeypatch.setattr("ner_trainer.report.analyse", lambda *_: float("<b>"))
    metrics = train(TrainConfig(**options)).metrics
    assert json.loads((options["output_dir"] / "metrics.json").read_text()) == metrics
    assert "The report could not be made" in caplog.text
    assert "&lt;b&gt;" in (options["output_dir"] / "report.html").read_text()


def test_any_task_has_curves_scores_and_options():
    scores = {"pearson": None, "spearman": 0.5, "tiny": 1e-7, "pairs": 1500, "detail": {"a": 1}}
    validations = [(10, {"pairs": 1500}), (20, {"pairs": 1500, "tiny": 1e-7, "spearman": 0.5})]
    evaluation = Evaluation("validation", 20, scores, [])
    outcome = Outcome({"train": RUN, "validation": scores}, [(10, 2.0), (20, 0.1)], validations, 20, evaluation)
    task = SimpleNamespace(monitor="spearman", splits={"train": object(), "validation": object()}, undrawn=None)
    page = training_report(task, TrainConfig(task="pairs"), outcome)
    assert charts_in(page) == ["Training loss (log scale)", "Validation spearman", "Validation tiny"]
    shown = {"pearson": "undefined", "spearman": "0.5000", "tiny": "1.000e-07", "pairs": "1,500"}
    assert scores_in(page, "validation") == scores_in(scores_report("model", "file", scores), "evaluation") == shown
    assert "<dt>temperature" in page
    assert "<dt>context" not in page


def test_a_run_without_scores_has_a_report_that_can_be_written():
    outcome = Outcome({"train": RUN}, [(20, 0.0)], [], 20, None)
    page = training_report(SimpleNamespace(monitor="f1"), TrainConfig(train_file="caf\udce9.csv"), outcome)
    assert charts_in(page) == ["Training loss"]
    assert "There are no scores" in page
    assert b"caf?.csv" in page.encode()


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_every_point_and_tick_is_inside_its_chart(values):
    points = list(enumerate(values, 1))
    validations = [(step, {"score": value}) for step, value in points]
    loss, score = learning_curves(Outcome({"train": {"steps": len(values)}}, points, validations, 1, None), "score")
    for _, _, x, y in (loss, score):
        assert all(X_EDGES[0] <= x.place(step) <= X_EDGES[1] for step in [*x.ticks, len(values)])
        assert all(Y_EDGES[1] <= y.place(value) <= Y_EDGES[0] for value in values + y.ticks)
        assert 2 <= len(y.ticks) <= 8


def test_a_long_curve_is_thinned_but_keeps_the_best_step():
    validations = [(step, {"f1": step / 1e4}) for step in range(1, 10_001)]
    [chart] = learning_curves(Outcome({"train": {"steps": 10_000}}, [], validations, 777, None), "f1")
    assert len(chart.points) == pytest.approx(200, abs=2)
    assert {777, 10_000} <= dict(chart.points).keys()


@pytest.mark.parametrize("steps", [0, 20])
def test_the_report_says_that_the_starting_weights_were_kept(steps):
    validations = [(0, {"f1": 0.8}), (20, {"f1": 0.7})][: 1 + bool(steps)]
    outcome = Outcome({"train": RUN | {"steps": steps}, "validation": {"f1": 0.8}}, [], validations, 0, None)
    page = training_report(SimpleNamespace(monitor="f1"), TrainConfig(), outcome)
    assert "ended with its starting weights" in page
    assert f'<path class="kept" d="M{X_EDGES[0]:.1f} ' in page
