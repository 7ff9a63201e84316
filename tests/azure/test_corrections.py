"""Jobs that read their data with --corrections."""

import pytest

from ner_trainer.azure.local.run import rehearse
from tests.azure.test_generation import listing, read
from tests.commands.test_corrected_runs import spoil
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE
from tests.support.weights import PLAIN_SGD, assert_same_training


def test_corrections_go_into_every_step_that_reads_labels(generate, trained_model, tmp_path):
    more = ["--corrections", "azureml:older:1"]
    job_file = generate(*more, **spoil(tmp_path), test_file=SAMPLE / "test.csv", pipeline=True, baseline=trained_model)
    assert any(name.endswith("/reviewed.jsonl") for name in listing(job_file.parent / "inputs"))
    for name, step in read(job_file)["jobs"].items():
        assert ({"corrections", "corrections_2"} <= step["inputs"].keys()) == (name != "release")
        assert step["command"].count("--corrections") == 2 * (name != "release")


def test_faulty_corrections_are_refused_even_if_the_data_is_on_azure(generate, tmp_path, capsys):
    (file := tmp_path / "fixes.jsonl").write_text('{"text": "Ada"}\n')
    generate(train_file="azureml:stored:1", corrections=file, skip_checks=None, status=2)
    assert "fixes.jsonl, line 1" in capsys.readouterr().err
    generate(corrections=tmp_path, status=2)
    assert "Pass --corrections for each file" in capsys.readouterr().err


@pytest.mark.slow
def test_a_rehearsed_job_learns_the_corrected_labels(generate, guarded, options, tmp_path):
    options |= PLAIN_SGD
    [verdict] = rehearse(guarded(generate(**spoil(tmp_path), launcher="pytorch", instance_count=2, gpus=1)))
    assert (verdict.fault, verdict.groups) == (None, [2])
    clean = train_on(1, options).model_dir
    assert_same_training(verdict.outputs["model"] / "model", clean, options["model_name_or_path"])
