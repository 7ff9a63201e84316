"""`train(config, callback=...)`."""

import json
import shutil

import numpy as np
import pytest

from ner_trainer import InputError, TrainConfig, train
from ner_trainer.errors import TrainingError
from tests.support.ranks import outcomes_on, own_rank
from tests.support.weights import distance


class Pruned(Exception):
    pass


@pytest.fixture
def options(options):
    return options | {"validation_file": options["train_file"], "num_train_epochs": 4}  # 3 steps each


def test_the_callback_gets_every_step_and_validation_and_changes_nothing(options, tmp_path):
    calls = []

    def record(progress):
        calls.append((progress, dict(progress.validation or {})))
        (progress.validation or {}).clear()
        return 1  # true, but not True

    result = train(TrainConfig(**options), callback=record)
    plain = train(TrainConfig(**options | {"output_dir": tmp_path / "plain"}))
    assert distance(result.model_dir, plain.model_dir) == 0
    steps = [progress for progress, scores in calls if not scores]
    assert [(it.step, it.total_steps, it.epoch) for it in steps] == [(n, 12, n / 3) for n in range(1, 13)]
    state = json.loads(max(options["output_dir"].glob("checkpoints/*/state.json")).read_text())["state"]
    assert [[it.step, it.loss] for it in steps][: state["step"]] == state["losses"]
    assert [progress.step for progress, scores in calls if scores] == [0, 3, 6, 9, 12]
    assert result.metrics["validation"] == plain.metrics["validation"]
    assert any(scores and scores.items() <= result.metrics["validation"].items() for _, scores in calls)


@pytest.mark.parametrize("validates", [True, False])
def test_a_run_that_the_callback_stops_stays_finished(options, validates):
    config = TrainConfig(**options | {"eval_steps": 100} | ({} if validates else {"validation_file": None}))
    calls = []
    result = train(config, callback=lambda progress: calls.append(progress.step) or np.int64(progress.step) == 2)
    assert calls == [*[0] * validates, 1, 2, *[5] * validates]
    assert result.metrics["train"]["steps"] == 5
    assert ("validation" in result.metrics) == validates
    assert train(config, callback=pytest.fail).metrics == result.metrics
    shutil.rmtree(result.model_dir)
    assert train(config, callback=pytest.fail).metrics["train"]["steps"] == 5
    assert (result.model_dir / "model.safetensors").exists()


def test_a_callback_that_cannot_be_called_is_refused(options):
    with pytest.raises(InputError, match="callback cannot be a list"):
        train(TrainConfig(**options), callback=[print])


def outcomes_of_several_runs(options):
    """Each outcome in turn, in the same processes."""
    error, outcomes = Pruned(), []

    def attempt(folder, step, validation, raises):
        def callback(progress):
            assert own_rank() == 0
            is_due = (progress.step, bool(progress.validation)) == (step, validation)
            if is_due and raises:
                raise error
            return is_due

        config = TrainConfig(**options | {"output_dir": options["output_dir"] / folder})
        try:
            found = train(config, callback=callback).metrics["train"]
            outcomes.append((found["resumed_from_step"], found["steps"]))
        except (Pruned, TrainingError) as raised:
            outcomes.append("the same" if raised is error else str(raised))

    attempt("pruned", 3, True, True)
    attempt("pruned", 12, False, True)
    attempt("stopped", 6, True, False)
    options |= {"eval_steps": 100}
    attempt("mid-way", 1, False, True)
    attempt("mid-way", 2, False, False)
    return outcomes


@pytest.mark.distributed
def test_the_callback_stops_all_ranks_and_they_can_train_again(options):
    first, second = outcomes_on(2, outcomes_of_several_runs, options)
    assert first == ["the same", "the same", (0, 6), "the same", (0, 5)]
    assert second == ["On rank 0, the callback raised Pruned." if it == "the same" else it for it in first]
