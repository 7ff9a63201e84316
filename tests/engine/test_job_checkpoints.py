"""A job's submissions share one checkpoint folder, and each has an output folder of its own."""

import pytest

from ner_trainer import InputError
from ner_trainer.launch import JOB_KIND
from tests.support.faults import before_each_step
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE
from tests.support.weights import distance


@pytest.fixture
def submit(options, tmp_path, monkeypatch):
    monkeypatch.setenv(JOB_KIND, "command")
    shared = {"checkpoint_dir": tmp_path / "shared", "checkpointing_steps": 1, "max_train_steps": 4}
    return lambda name, *faults, **more: train_on(1, options | shared | {"output_dir": tmp_path / name} | more, *faults)


def preempt():
    def at_step_2(loop):
        if loop.state.step == 2:
            raise ConnectionError("The node is gone.")

    before_each_step(at_step_2)


@pytest.mark.parametrize("what", ["data", pytest.param("model", marks=pytest.mark.slow)])
def test_other_data_or_another_model_starts_afresh_and_both_runs_still_resume(submit, tiny_model, tmp_path, what):
    change = {"train_file": SAMPLE / "test.csv"} if what == "data" else {"model_name_or_path": tiny_model("roberta")}
    first = submit("first")
    with pytest.raises(ConnectionError):
        submit("second", preempt, **change)
    second, unbroken = submit("second", **change), submit("alone", **change, checkpoint_dir=tmp_path / "unshared")
    assert second.metrics["train"]["resumed_from_step"] == 2
    assert distance(second.model_dir, unbroken.model_dir) == 0
    again = submit("third")
    assert again.metrics["train"]["resumed_from_step"] == 4
    assert distance(again.model_dir, first.model_dir) == 0


def test_other_options_are_refused_with_advice_that_a_job_can_take(submit):
    submit("first")
    with pytest.raises(InputError, match=r"its --seed is 42, not 1\. Write the job again") as refusal:
        submit("second", seed=1)
    assert "overwrite" not in str(refusal.value)
