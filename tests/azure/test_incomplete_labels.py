"""Jobs that train on --partial_file and --terms, or with --keep_types."""

import shlex

import pytest
from azure.ai.ml import load_job

from ner_trainer.azure.local.run import rehearse
from ner_trainer.cli import main
from tests.azure.test_generation import listing, option, read
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, sample_rows, write_csv, write_raw
from tests.support.weights import PLAIN_SGD, assert_same_training

REMOTE = "azureml:stored:1"


@pytest.fixture
def incomplete(tmp_path):
    """Give the options of a run whose training labels are all incomplete."""
    rows = sample_rows("train")
    names = {f"{word},{tag[2:]}" for words, tags in rows[33:73] for word, tag in zip(words, tags, strict=True)}
    (terms := tmp_path / "names.csv").write_text("\n".join(["name,type", *sorted(n for n in names if ",PER" in n)]))
    return {
        "train_file": None,
        "partial_file": write_csv(tmp_path / "some.csv", rows[:30]),
        "terms": terms,
        "unlabelled_file": write_raw(tmp_path / "raw.txt"),
        "validation_file": write_csv(tmp_path / "complete.csv", rows[80:140]),
    }


def test_each_value_is_an_input_and_only_what_is_read_is_uploaded(generate, incomplete, tmp_path):
    (folder := tmp_path / "batch").mkdir()
    for name in ("march.csv", "contract.pdf"):
        write_csv(folder / name, sample_rows("train")[:5])
    (tmp_path / "note.txt").write_text("Ada left.")
    (tmp_path / "note.ann").write_text("T1\tPER 0 3\tAda\n")
    more = ["--partial_file", str(folder), "--partial_file", str(tmp_path / "note.ann"), "--terms", REMOTE]
    job_file = generate(*more, **incomplete, keep_types="false", missing_types="absent", model_name_or_path="a/b")
    assert listing(job_file.with_name("inputs")) == [
        "partial_file/some.csv",
        "partial_file_2/march.csv",
        "partial_file_3/note.ann",
        "partial_file_3/note.txt",
        "terms/names.csv",
        "unlabelled_file/raw.txt",
        "validation_file/complete.csv",
    ]
    assert read(job_file)["inputs"]["terms_2"] == {"type": "uri_file", "path": REMOTE, "mode": "download"}
    assert [option(job_file, name) for name in ("keep_types", "missing_types")] == ["false", "absent"]
    assert load_job(job_file)._validate().passed


def test_a_folder_of_terms_and_a_file_that_is_reached_twice_are_refused(generate, incomplete, tmp_path, capsys):
    for terms in (tmp_path, f"{REMOTE}/", f"{REMOTE}/MLTable"):
        generate(**incomplete | {"terms": terms}, status=2)
        assert "Pass --terms for each file" in capsys.readouterr().err
    generate("--partial_file", f"{tmp_path}/./some.csv", **incomplete, status=2)
    assert "--partial_file reaches" in capsys.readouterr().err


@pytest.mark.parametrize("lacking", ["validation_file", "unlabelled_file"])
def test_a_job_that_lacks_what_terms_need_is_refused_without_reading_them(generate, incomplete, capsys, lacking):
    generate(**incomplete | {"terms": REMOTE, lacking: None}, status=2)
    assert f"--{lacking}" in capsys.readouterr().err


@pytest.mark.parametrize("dropped", [["partial_file"], ["terms", "unlabelled_file"]])
def test_either_kind_of_label_is_enough_for_a_forecast(generate, incomplete, capsys, dropped):
    generate(**incomplete | dict.fromkeys(dropped), skip_checks=None)
    assert "It fits" in capsys.readouterr().err


@pytest.mark.parametrize("remote", ["validation_file", "partial_file", "terms", "unlabelled_file", "train_file"])
def test_what_only_the_job_can_read_is_no_reason_to_refuse(generate, incomplete, trained_model, remote):
    job_file = generate(**incomplete | {remote: REMOTE}, model_name_or_path=trained_model, skip_checks=None)
    assert read(job_file)["inputs"][remote]["path"] == REMOTE


@pytest.mark.parametrize("remote", ["train_file", "model_name_or_path"])
def test_types_can_be_kept_where_the_model_or_the_data_is_on_azure(generate, trained_model, remote):
    settings = {"model_name_or_path": trained_model, remote: REMOTE, "keep_types": "true", "skip_checks": None}
    assert option(generate(**settings), "keep_types") == "true"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("partial_file", "text,labels\nAda left Oslo,B-PER O\n", "some.csv, line 2"),
        ("terms", "pattern,type\n(a,PER\n", "is not a valid regular expression"),
    ],
)
def test_local_faults_are_found_beside_remote_data(generate, incomplete, capsys, name, content, message):
    incomplete[name].write_text(content)
    generate(**incomplete | {"validation_file": REMOTE}, skip_checks=None, status=2)
    assert message in capsys.readouterr().err


def test_a_pipeline_checks_partial_labels_apart_and_each_step_takes_its_flags(generate, incomplete, trained_model):
    settings = {"test_file": SAMPLE / "test.csv", "missing_labels": "unknown"}
    steps = read(generate(**incomplete, **settings, pipeline=True, baseline=trained_model))["jobs"]
    assert steps["check"]["inputs"].keys() == {"partial_file", "validation_file", "test_file"}
    assert steps["train"]["inputs"].keys() >= {"partial_file", "terms", "unlabelled_file"}
    _, partial, _ = steps["check"]["command"].split("&&")
    words = shlex.split(partial.replace("${{inputs.partial_file}}", str(incomplete["partial_file"])))
    assert words[-4:] == ["--missing_types", "absent", "--missing_labels", "absent"]
    assert main(words[words.index("check") :]) == 0
    assert all("--missing_labels unknown" in steps[name]["command"] for name in ("train", "evaluate", "gate"))


@pytest.mark.slow
def test_a_rehearsed_job_learns_from_partial_labels_and_terms_as_one_process_does(
    generate, guarded, options, incomplete
):
    options |= PLAIN_SGD | incomplete
    [verdict] = rehearse(guarded(generate(launcher="pytorch", instance_count=2, gpus=1, skip_checks=None)))
    assert (verdict.fault, verdict.groups) == (None, [2])
    alone = train_on(1, options).model_dir
    assert_same_training(verdict.outputs["model"] / "model", alone, options["model_name_or_path"])
    card = (verdict.outputs["model"] / "model" / "README.md").read_text()
    assert not any(name in card for name in ("some.csv", "names.csv", "raw.txt"))
    assert "names.csv" in (verdict.outputs["run"] / "report.html").read_text()
