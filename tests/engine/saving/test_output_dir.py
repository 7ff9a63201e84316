import shutil

import pytest

from ner_trainer import InputError, read_corpus, train
from ner_trainer.data.corpus import content_hash
from ner_trainer.errors import TrainingError
from ner_trainer.provisional import parse_options
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE
from tests.support.weights import PLAIN_SGD, distance


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_reported_and_left_alone(options, tmp_path):
    first = train_on(1, options)
    before = snapshot(options["output_dir"])
    moved = {
        "train_file": shutil.copy(options["train_file"], tmp_path / "moved.csv"),
        "model_name_or_path": shutil.copytree(options["model_name_or_path"], tmp_path / "moved"),
    }
    assert train_on(1, options | moved | {"max_tokens": 64, "mixed_precision": "bf16"}) == first
    assert snapshot(options["output_dir"]) == before


def test_another_run_is_refused_by_name_until_overwriting_is_asked_for(options, tiny_model, tmp_path):
    first = shutil.copytree(train_on(1, options).model_dir, tmp_path / "first")
    before = snapshot(options["output_dir"])
    for change, cause in [
        ({"learning_rate": 0.5}, "its --learning_rate is 0.01, not 0.5"),
        ({"train_file": SAMPLE / "test.csv"}, "its train data differs"),
        ({"test_file": SAMPLE / "test.csv"}, "its test data differs"),
        ({"model_name_or_path": tiny_model("roberta")}, "its --model_name_or_path"),
        ({"model_name_or_path": tmp_path / "absent", "overwrite_output_dir": True}, "does not exist"),
        ({"model_name_or_path": options["output_dir"] / "model", "overwrite_output_dir": True}, "would delete"),
    ]:
        with pytest.raises(InputError, match=cause):
            train_on(1, options | change)
    assert snapshot(options["output_dir"]) == before
    (options["output_dir"] / "notes.txt").write_text("mine")
    second = train_on(1, options | {"seed": 1, "overwrite_output_dir": True})
    assert second.metrics["train"]["resumed_from_step"] == 0
    assert distance(first, second.model_dir) > 0
    assert (options["output_dir"] / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "run.json", "model/weights.bin"])
def test_somebody_elses_files_are_not_overwritten(options, name):
    path = options["output_dir"] / name
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not from a run of ner_trainer"):
        train_on(1, options)
    assert path.read_text() == '{"mine": 1}'


def test_a_run_that_saved_nothing_does_not_block_its_folder(options):
    with pytest.raises(TrainingError):
        train_on(1, options | PLAIN_SGD | {"learning_rate": 1e30})
    assert train_on(1, options).metrics["train"]["steps"] == 6


def test_a_folder_that_cannot_be_made_is_refused(options):
    with pytest.raises(InputError, match="another --output_dir"):
        train_on(1, options | {"output_dir": options["train_file"] / "out"})


def test_the_saved_options_repeat_the_run_from_any_folder(options, tmp_path, monkeypatch):
    monkeypatch.chdir(options["train_file"].parent)
    first = train_on(1, options | {"train_file": "trai*.csv", "checkpoint_dir": tmp_path / "mount"})
    monkeypatch.chdir(tmp_path)
    again = train(parse_options(["--config", "out/config.yaml", "--output_dir", "again"]))
    assert again.metrics["train"]["resumed_from_step"] == 0
    assert distance(first.model_dir, again.model_dir) == 0


def test_the_card_has_the_data_the_labels_the_settings_and_the_scores(options):
    result = train_on(1, options | {"test_file": SAMPLE / "test.csv"})
    card = (result.model_dir / "README.md").read_text()
    assert f"| train | `train.csv` | 33 | {content_hash(read_corpus(options['train_file']))} |" in card
    assert all(part in card for part in ("`B-PER`", "| learning_rate | `0.01` |", "Tagger.from_pretrained"))
    assert f"{result.metrics['test']['f1']:.4f} | {result.metrics['test']['support']} |" in card
    assert str(options["train_file"].parent) not in card
