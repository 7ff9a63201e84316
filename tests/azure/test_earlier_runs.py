"""A job splits its data as the same command does here: --split_from, fingerprints, and several training files."""

import json
import shlex
import shutil

import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer import TrainConfig, train
from ner_trainer.azure.local.run import rehearse
from ner_trainer.commands.earlier_runs import find_lineage
from ner_trainer.config import DEFAULT_ENCODER
from tests.serving.support import files_of
from tests.support.sample import SAMPLE, sample_rows, write_csv, write_raw

RUN = "azureml://datastores/lake/paths/azureml/7f3a/run"
KINDS = {"command": {}, "pipeline": {"pipeline": True}, "sweep": {"sweep": "weight_decay=0,0.1"}}


def read(job_file):
    return yaml.safe_load(job_file.read_text())


def values_of(command, option):
    words = shlex.split(command)
    return [words[number + 1] for number, word in enumerate(words) if word == f"--{option}"]


def on_the_node(job_file, option):
    """Return the path that the job's command gives an option, with the folder's copy in place of the input."""
    job = read(job_file)
    [word] = values_of(job["command"], option)
    return word.replace(f"${{{{inputs.{option}}}}}", str(job_file.parent / job["inputs"][option]["path"]))


def sides(config):
    lineage = find_lineage(config)
    return [[found.to_bytes() for found in part] for part in (lineage.parents, lineage.split_from)]


@pytest.fixture(scope="module")
def earlier(tiny_model, train_file, tmp_path_factory):
    """The folder of a run that has held data out."""
    run = tmp_path_factory.mktemp("earlier")
    settings = {"max_train_steps": 1, "mixed_precision": "no", "holdout_fraction": 0.2, "split_seed": 1}
    train(TrainConfig(train_file=train_file, model_name_or_path=tiny_model(), output_dir=run, **settings))
    return run


@pytest.fixture
def older(earlier, tmp_path):
    """That run as a release without fingerprints would have left it."""
    run = shutil.copytree(earlier, tmp_path / "older")
    (run / "model.fingerprints").unlink()
    config = json.loads((run / "model/config.json").read_text())
    del config["ner_trainer"]["fingerprints"]
    (run / "model/config.json").write_text(json.dumps(config))
    return run


@pytest.mark.parametrize("named", ["", "model", "model.fingerprints"])
def test_split_from_uploads_the_fingerprints_alone(generate, earlier, named):
    job_file = generate(split_from=earlier / named)
    assert files_of(job_file.parent / "inputs/split_from") == {
        "model.fingerprints": (earlier / "model.fingerprints").read_bytes()
    }
    assert on_the_node(job_file, "split_from") == str(job_file.parent / "inputs/split_from/model.fingerprints")


@pytest.mark.parametrize("release", ["earlier", "older"])
@pytest.mark.parametrize("option", ["split_from", "model_name_or_path", "teacher"])
def test_the_node_finds_the_fingerprints_that_train_finds_here(generate, options, tmp_path, request, option, release):
    given = {option: request.getfixturevalue(release) / "model", "holdout_fraction": 0.1}
    given |= {"unlabelled_file": write_raw(tmp_path / "raw.txt")} if option == "teacher" else {}
    job_file, here = generate(**given), sides(TrainConfig(**options | given))
    assert here[1]
    assert sides(TrainConfig(**options | given | {option: on_the_node(job_file, option)})) == here
    uploaded = job_file.parent / "inputs" / option
    assert not list(uploaded.rglob("*.jsonl"))
    assert (uploaded / "model.fingerprints").stat().st_mode & 0o77 == 0


@pytest.mark.parametrize(
    ("option", "given", "kind", "address", "subpath"),
    [
        ("split_from", RUN, "uri_folder", RUN, ""),
        ("split_from", f"{RUN}/model/", "uri_file", f"{RUN}/model.fingerprints", ""),
        ("split_from", f"{RUN}/model.fingerprints", "uri_file", f"{RUN}/model.fingerprints", ""),
        ("split_from", "azureml:prints:2", "uri_file", "azureml:prints:2", ""),
        ("model_name_or_path", f"{RUN}/model", "uri_folder", f"{RUN}/", "/model"),
    ],
)
def test_a_run_on_azure_is_an_input_with_its_fingerprints(generate, option, given, kind, address, subpath):
    job = read(generate(**{option: given}, skip_checks=None))
    assert (job["inputs"][option]["type"], job["inputs"][option]["path"]) == (kind, address)
    assert values_of(job["command"], option) == [f"${{{{inputs.{option}}}}}{subpath}"]


def test_split_from_none_is_passed_on_and_a_folder_without_a_run_is_refused(generate, tmp_path, capsys):
    assert values_of(read(generate(split_from="none"))["command"], "split_from") == ["none"]
    assert not generate(split_from=tmp_path, status=2).exists()
    assert "does not say what a run held out" in capsys.readouterr().err


def test_a_sweep_may_take_its_validation_data_from_split_from(generate, earlier):
    settings = KINDS["sweep"] | {"test_file": SAMPLE / "test.csv", "skip_checks": None}
    assert not generate(**settings, status=2).exists()
    assert generate(**settings, split_from=earlier).exists()


@pytest.mark.parametrize("kind", KINDS)
def test_each_training_file_is_an_input_of_its_own(generate, tmp_path, capsys, kind):
    (tmp_path / "more").mkdir()
    write_csv(tmp_path / "more/train.csv", sample_rows("train")[40:50])
    more = ["--train_file", "azureml:corpus:1", "--train_file", str(tmp_path / "more")]
    splits = {f"{split}_file": SAMPLE / f"{split}.csv" for split in ("validation", "test")}
    job_file = generate(*more, **KINDS[kind], **splits, skip_checks=None)
    assert "only the job can read it: part of --train_file" in capsys.readouterr().err
    assert load_job(job_file).type == kind
    job = read(job_file)
    names = ["train_file", "train_file_2", "train_file_3"]
    paths = ["inputs/train_file/train.csv", "azureml:corpus:1", "inputs/train_file_3"]
    assert [job["inputs"][name]["path"] for name in names] == paths
    assert list(files_of(job_file.parent / paths[2])) == ["train.csv"]
    step = job["jobs"]["train"] if kind == "pipeline" else job.get("trial", job)
    assert values_of(step["command"], "train_file") == [f"${{{{inputs.{name}}}}}" for name in names]
    assert kind != "pipeline" or set(names) < set(job["jobs"]["check"]["inputs"])


def test_a_faulty_training_file_beside_a_remote_one_and_one_named_twice_are_refused(generate, tmp_path, capsys):
    (tmp_path / "bad.csv").write_text("text,labels\nAda left,B-PER O\nBo left,B-PER\n")
    generate("--train_file", "azureml:corpus:1", train_file=tmp_path / "bad.csv", skip_checks=None, status=2)
    assert "bad.csv" in capsys.readouterr().err
    generate("--train_file", str(SAMPLE), train_file=SAMPLE / "train.csv", status=2)
    assert "would read it twice" in capsys.readouterr().err


@pytest.mark.parametrize("model", [None, DEFAULT_ENCODER])
def test_the_command_states_the_default_model_only_if_the_user_did(generate, model):
    command = read(generate(model_name_or_path=model))["command"]
    assert values_of(command, "model_name_or_path") == ([model] if model else [])


@pytest.mark.slow
def test_a_job_on_grown_data_holds_out_what_the_same_command_does_here(generate, guarded, options, earlier, tmp_path):
    more = write_csv(tmp_path / "more.csv", sample_rows("train")[33:90])
    options |= {"model_name_or_path": earlier / "model", "holdout_fraction": 0.2, "max_train_steps": 1}
    [verdict] = rehearse(guarded(generate("--train_file", str(more), gpus=1, launcher="pytorch")))
    assert verdict.fault is None
    train(TrainConfig(**options | {"train_file": [options["train_file"], more]}))
    there, here = (run / "model.fingerprints" for run in (verdict.outputs["run"], options["output_dir"]))
    assert there.read_bytes() == here.read_bytes()
    assert not list(verdict.outputs["model"].rglob("*.fingerprints"))
