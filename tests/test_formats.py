"""What a release saved opens in every later one. Add a folder to tests/formats for each new version; change none.

tests/azure opens the jobs and endpoints in its `folders-N`, and test_released_formats.py its `release-COMMIT`.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from ner_trainer import Tagger, TrainConfig, evaluate, read_corpus, review
from ner_trainer.cli import main
from ner_trainer.commands.earlier_runs import find_training_data
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.checkpoint import _inputs_hash, identify_model
from ner_trainer.launch import JOB_KIND
from tests.support.ranks import train_on
from tests.support.weights import assert_same_training

pytestmark = pytest.mark.floors

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture(params=sorted(FORMATS.glob("[0-9]*")), ids=lambda path: path.name)
def saved(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "saved"))
    return json.loads(Path("expected.json").read_text())


def test_a_stopped_run_goes_on_from_its_options_and_its_checkpoint(saved):
    assert main(["train", "--config", "stopped/config.yaml"]) == 0
    assert json.loads(Path("stopped/metrics.json").read_text())["train"]["resumed_from_step"] == saved["stopped_at"]
    assert_same_training("stopped/model", "tagger", "base")


def test_a_tagger_finds_the_same_entities(saved):
    found = Tagger.from_pretrained("tagger", mixed_precision="no")(saved["text"])
    assert found
    assert all(0 < entity.pop("probability") < 1 for entity in found)  # the oldest examples were saved without it
    assert found == [pytest.approx(entity, abs=1e-3) for entity in saved["entities"]]


@pytest.mark.parametrize("saved", [FORMATS / "1"], ids="1", indirect=True)  # the others add buffers, and spans
def test_a_pairs_model_gives_the_same_embedding(saved, capsys):
    assert main(["predict", "embedder", "--text", saved["text"], "--mixed_precision", "no"]) == 0
    assert json.loads(capsys.readouterr().out)["embedding"] == pytest.approx(saved["embedding"], abs=1e-4)


# Release 56e7af6 made this run, which held its data out by a shuffle under --seed.
before_split_seed = pytest.mark.parametrize("saved", [FORMATS / "4"], ids="4", indirect=True)


def resumed_from(folder="stopped"):
    return json.loads(Path(folder, "metrics.json").read_text())["train"]["resumed_from_step"]


@before_split_seed
def test_an_old_split_is_kept_by_its_own_run_alone(saved, capsys):
    command = ["train", "--config", "stopped/config.yaml"]
    assert main([*command, "--split_seed", "1"]) == 2
    assert "its test data differs" in capsys.readouterr().err
    assert main([*command, "--dropout", "0.5"]) == 2
    assert "holds another run: its --dropout is 0.0, not 0.5." in capsys.readouterr().err
    assert main(command) == main(command) == 0
    assert "holds this run, finished" in capsys.readouterr().err
    assert len(read_corpus("stopped/splits/test.jsonl")) == 5
    assert len(find_training_data("stopped/model")) == 38

    assert main([*command, "--overwrite_output_dir", "--max_train_steps", "1"]) == 0
    new = load_splits(TrainConfig(train_file="train.csv"), {})
    assert list(read_corpus("stopped/splits/test.jsonl")["line"]) == list(new["test"]["line"])
    assert len(find_training_data("stopped/model")) == len(new["train"]) != 38


@pytest.mark.distributed
@before_split_seed
def test_an_old_split_is_known_by_its_checkpoints_on_several_ranks(saved):
    options = yaml.safe_load(Path("stopped/config.yaml").read_text())
    options |= {name: Path(options[name]).absolute() for name in ("train_file", "model_name_or_path")}
    train_on(2, options | {"output_dir": Path.cwd() / "new", "checkpoint_dir": Path.cwd() / "stopped/checkpoints"})
    assert resumed_from("new") == saved["stopped_at"]


@before_split_seed
@pytest.mark.parametrize("folder", ["shared", "shared/inputs-{}"])
def test_an_old_split_is_found_among_the_checkpoints_of_a_job(saved, monkeypatch, tiny_model, folder):
    monkeypatch.setenv(JOB_KIND, "command")
    identity = json.loads(Path("stopped/run.json").read_text())["identity"]
    identity |= identify_model("base")
    shutil.copytree("stopped/checkpoints", folder.format(_inputs_hash(identity)))
    command = ["train", "--config", "stopped/config.yaml", "--checkpoint_dir", "shared", "--output_dir"]
    assert main([*command, "again"]) == 0
    assert resumed_from("again") == saved["stopped_at"]
    assert main([*command, "other", "--model_name_or_path", str(tiny_model()), "--max_train_steps", "1"]) == 0
    assert json.loads(Path("other/run.json").read_text())["identity"]["split_seed"] == 42


@pytest.mark.parametrize("saved", [FORMATS / "9"], ids="9", indirect=True)
def test_fingerprints_still_know_their_text(saved):
    assert evaluate("tagger", "stopped/splits/test.jsonl")["seen_in_training"] == saved["seen_in_test"]
    assert evaluate("tagger", "train.jsonl")["seen_in_training"] == saved["seen_in_all"]
    options = [
        "--config",
        "stopped/config.yaml",
        "--split_from",
        "tagger",
        "--split_seed",
        "1",
        "--max_train_steps",
        "1",
    ]
    assert main(["train", *options, "--output_dir", "later"]) == 0
    assert Path("later/splits/test.jsonl").read_text() == Path("stopped/splits/test.jsonl").read_text()


def test_what_the_review_page_saved_is_data_and_corrections_and_opens_again(tmp_path):
    saved = FORMATS / "review-1" / "audit.reviewed.jsonl"
    corpus = read_corpus(saved)
    assert list(corpus["ner_tags"]) == [["O", "B-PER", "O", "O", "B-LOC", "O"], ["B-PER", "O", "O", "O", "B-DATE"]]
    assert (list(corpus["unlabelled_types"]), list(corpus["unlabelled"])) == ([["DATE"], None], [None, [[2, 3]]])
    (data := tmp_path / "data.csv").write_text("text,labels\nAda left Bergen in May,B-LOC O B-LOC O O\n")
    assert read_corpus(data, corrections=saved)["ner_tags"][0] == ["B-PER", "O", "B-LOC", "O", "B-DATE"]
    assert review(saved, tmp_path / "page.html")["texts"] == 2
