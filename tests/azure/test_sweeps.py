import json
import math
import shutil
from pathlib import Path

import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer.azure.job import OBJECTIVES
from ner_trainer.azure.local.run import rehearse
from ner_trainer.cli import main
from ner_trainer.config import TASKS
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.sample import SAMPLE

STORE = "azureml://datastores/lake/paths"
GRID = ("--sweep", "learning_rate=2e-5,5e-5", "--sweep", "batch-size=16, 32")


@pytest.fixture
def options(options):
    return options | {"learning_rate": None, "batch_size": None, "holdout_fraction": None}


def test_lists_make_a_grid_over_the_same_trial(generate):
    plain = load_job(generate(instance_count=2, learning_rate=0.5, batch_size=7, compute="gpus"))
    sweep = load_job(generate(*GRID, instance_count=2, compute="gpus"))
    assert sweep.trial.command.replace("/$AZUREML_RUN_ID", "") == plain.command.replace(
        "0.5", "${{search_space.learning_rate}}"
    ).replace("--batch_size 7", "--batch_size ${{search_space.batch_size}}")
    assert (sweep.trial.distribution, sweep.compute) == (plain.distribution, plain.compute)
    assert sweep.trial.resources.instance_count == 2
    assert {name: choice.values for name, choice in sweep.search_space.items()} == {
        "learning_rate": [2e-5, 5e-5],
        "batch_size": [16, 32],
    }
    assert type(sweep.search_space["batch_size"].values[0]) is int
    assert (sweep.sampling_algorithm, sweep.limits.max_total_trials) == ("grid", 4)


@pytest.mark.parametrize(("more", "trials"), [(("--sweep", "weight_decay=1e-5..1e-4"), 12), (("--max_trials", "3"), 3)])
def test_a_range_or_a_small_budget_is_sampled_at_random(generate, more, trials):
    sweep = load_job(generate(*GRID, *more, concurrent_trials=2))
    assert sweep.sampling_algorithm.type.lower() == "random"
    assert (sweep.limits.max_total_trials, sweep.limits.max_concurrent_trials) == (trials, 2)
    if decay := sweep.search_space.get("weight_decay"):
        assert [math.exp(decay.min_value), math.exp(decay.max_value)] == pytest.approx([1e-5, 1e-4])


@pytest.mark.parametrize("paths", [{}, {"output_dir": f"{STORE}/models/", "checkpoint_dir": f"{STORE}/state"}])
def test_trials_share_no_output(generate, paths):
    outputs = load_job(generate(*GRID, register="ner", register_format="mlflow", **paths)).outputs
    assert outputs.keys() == {"model", "mlflow_model", "run", "checkpoints"}
    assert all(port.path is None or port.path.endswith("/${{name}}") for port in outputs.values())
    assert not any(port.name for port in outputs.values())


def test_the_objective_is_the_tasks_monitor(generate, tmp_path):
    def objective(**changes):
        found = load_job(generate(*GRID, **changes)).objective
        return found.primary_metric, found.goal.lower()

    scored, unscored = (write_pairs(tmp_path / f"{s}.csv", sample_pairs(40, scored=s)) for s in (True, False))
    assert OBJECTIVES.keys() == TASKS.keys()
    assert objective() == ("best_validation_f1", "maximize")
    assert objective(task="text2text") == ("best_validation_loss", "minimize")
    assert objective(task="text2text", objective="bleu") == ("best_validation_bleu", "maximize")
    assert objective(task="pairs", train_file=scored) == ("best_validation_spearman", "maximize")
    assert objective(task="pairs", train_file=scored, validation_file=unscored) == ("best_validation_mrr", "maximize")


@pytest.mark.parametrize(
    ("more", "changes", "message"),
    [
        ("learning_rate", {}, "Write it as in learning_rate=2e-5,5e-5"),
        ("learning_rte=1,2", {}, "Did you mean learning_rate"),
        ("train_file=a,b", {}, "cannot vary train_file"),
        ("learning_rate=1e-5", {}, "has one value"),
        ("learning_rate=1e-5,fast", {}, "--learning_rate cannot be 'fast'"),
        ("learning_rate=1e-4..1e-5", {}, "LOW..HIGH"),
        ("learning_rate=1e-5...1e-3", {}, "Write it as in"),
        ("learning_rate=1e-5,", {}, "with no space"),
        ("epochs=1,2", {"num_train_epochs": None, "max_train_steps": 2}, "changes nothing"),
        ("weight_decay=0..1", {}, "both above 0"),
        ("batch_size=8..64", {}, "takes no range"),
        ("model_name_or_path=a;id,b", {"model_name_or_path": None}, "cannot hold 'a;id'"),
        ("model_name_or_path=./a,./b", {"model_name_or_path": None}, "cannot hold './a'"),
        ("temperature=0.1,0.2", {}, "is for --task pairs"),
        ("learning_rate=1,2", {"learning_rate": 3}, "given twice"),
        ("learning_rate=1,2", {"objective": "bleu"}, "it takes f1"),
        ("learning_rate=1,2", {"max_trials": 0}, "at least 1"),
        ("learning_rate=1..2", {"max_trials": 1001}, "up to 1,000"),
        ("learning_rate=1,2", {"report_to": "none"}, "from MLflow"),
        ("learning_rate=1,2", {"pipeline": True}, "either a pipeline or a sweep"),
        ("learning_rate=1,2", {"push_to_hub": True}, "every trial would upload"),
        ("learning_rate=1,2", {"task": "pairs", "train_file": "azureml:pairs:1"}, "--objective spearman"),
        ("learning_rate=1,2", {"test_file": SAMPLE / "test.csv", "skip_checks": False}, "Pass --validation_file"),
        ("seed=1,2", {"train_file": "azureml:c:1", "test_file": "azureml:t:1", "skip_checks": False}, "has none"),
        (None, {"max_trials": 3}, "Add --sweep"),
    ],
)
def test_bad_sweeps_are_refused(generate, capsys, more, changes, message):
    assert not generate(sweep=more, **changes, status=2).parent.exists()
    assert message in capsys.readouterr().err


def test_an_objective_that_the_local_data_cannot_give_is_refused(generate, tmp_path, capsys):
    (folder := tmp_path / "splits").mkdir()
    for split in ("train", "test"):
        shutil.copy(SAMPLE / f"{split}.csv", folder)
    generate(*GRID, train_file=folder, skip_checks=False, status=2)
    assert "Pass --validation_file" in capsys.readouterr().err
    unscored = write_pairs(tmp_path / "pairs.csv", sample_pairs(40, scored=False))
    generate(*GRID, task="pairs", train_file=unscored, objective="pearson", skip_checks=False, status=2)
    assert "scored by mrr, and have no pearson" in capsys.readouterr().err


SCORER = """
import json, sys
from pathlib import Path
folder = Path(sys.argv[2])
train = dict(steps=1, world_size=1, resumed_from_step=0, peak_memory_bytes=1, peak_memory_kind="resident")
(folder / "metrics.json").write_text(json.dumps({"train": train, "validation": {"loss": float(sys.argv[1])}}))
(folder / "run.json").touch()
"""


def own_sweep(folder, distribution, metric="validation_loss", goal="Minimize"):
    (folder / "score.py").write_text(SCORER)
    trial = {"code": "score.py", "command": "python score.py ${{search_space.x}} ${{outputs.out}}"}
    job = {"type": "sweep", "search_space": {"x": distribution}, "outputs": {"out": None}, "trial": trial}
    (folder / "job.yml").write_text(yaml.safe_dump(job | {"objective": {"primary_metric": metric, "goal": goal}}))
    return folder / "job.yml"


@pytest.mark.parametrize(("goal", "best"), [("Minimize", 1), ("maximize", 3)])
def test_the_best_trial_follows_the_goal(tmp_path, capsys, goal, best):
    job_file = own_sweep(tmp_path, {"type": "choice", "values": [2, 1, 3]}, goal=goal)
    assert main(["azure", "rehearse", str(job_file), "--max_trials", "5"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("passed") == 3
    assert shown.splitlines()[-1].endswith(f"(x={best}), with validation_loss {best}.0000")


def test_a_range_is_drawn_between_its_ends(tmp_path):
    distribution = {"type": "loguniform", "min_value": math.log(1e-5), "max_value": math.log(1e-4)}
    drawn = {trial.metrics["validation"]["loss"] for trial in rehearse(own_sweep(tmp_path, distribution))}
    assert len(drawn) == 3
    assert all(1e-5 <= value <= 1e-4 for value in drawn)


def test_an_objective_that_no_trial_has_is_a_fault(tmp_path):
    [trial] = rehearse(own_sweep(tmp_path, {"type": "randint", "upper": 9}, "validation_f1"), max_trials=1)
    assert "No trial has a validation_f1" in trial.fault


@pytest.mark.slow
def test_a_generated_sweep_trains_its_trials_on_two_ranks_and_names_the_best(generate, guarded, trained_model):
    changes = {"model_name_or_path": trained_model, "validation_file": SAMPLE / "validation.csv", "warmup_ratio": 0}
    changes["train_file"] = changes["validation_file"]  # so that two steps can beat the starting model
    job_file = guarded(generate("--sweep", "learning_rate=3e-3,1", gpus=2, launcher="pytorch", **changes))
    trials = {trial.trial_values: trial for trial in rehearse(job_file, max_train_steps=2)}
    gentle, wild = trials["learning_rate=0.003"], trials["learning_rate=1.0"]
    assert [(trial.fault, trial.groups) for trial in trials.values()] == [(None, [2])] * 2
    score = json.loads(Path(gentle.outputs["run"], "metrics.json").read_text())["validation"]["f1"]
    assert score > wild.metrics["validation"]["f1"]
    assert [*trials.values()][-1].summary_lines()[
        -1
    ] == f"best: {gentle.step} ({gentle.trial_values}), with best_validation_f1 {score:.4f}"
