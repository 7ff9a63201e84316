"""--partial_file, --terms and --corrections are inputs like any other: private, never deleted, and read as text."""

from unittest.mock import Mock

import pytest

from ner_trainer import InputError, TrainConfig
from ner_trainer.data.inputs import has_private_data
from ner_trainer.engine.run_dir import OutputDir
from ner_trainer.engine.tracking import tracking
from ner_trainer.tasks.tokenizer_fit import choose_model
from tests.support.languages import NOT_ENGLISH
from tests.support.sample import write_csv
from tests.test_privacy import plant, work  # noqa: F401

repeatable = pytest.mark.parametrize("option", ["partial_file", "terms", "corrections"])


@repeatable
def test_one_private_file_makes_the_run_private(work, option):  # noqa: F811
    files = [plant("data", name, "train", 0o644) for name in ("first", "second")]
    config = TrainConfig(**{option: files})
    assert not has_private_data(config, [])
    files[1].chmod(0o600)
    assert has_private_data(config, [])


@repeatable
def test_a_run_does_not_delete_them(tmp_path, option):
    config = TrainConfig(output_dir=tmp_path, **{option: ["other.csv", tmp_path / "splits" / "test.jsonl"]})
    with pytest.raises(InputError, match=f"would delete --{option}"):
        OutputDir(config).refuse_deleting_inputs(["splits/test.jsonl"], "Overwriting")


def test_a_tracker_gets_a_repeated_option_as_text(monkeypatch):
    tracker = Mock()
    monkeypatch.setattr("ner_trainer.engine.tracking._create_tracker", lambda *_: tracker)
    with tracking(["tensorboard"], TrainConfig(terms=["a.csv", "b.csv"])):
        pass
    assert tracker.store_init_configuration.call_args.args[0]["terms"] == "a.csv, b.csv"


@pytest.mark.parametrize("source", ["partial_file", "unlabelled_file"])
def test_the_tokenizer_is_judged_by_the_text_that_there_is(tiny_model, tmp_path, caplog, source):
    rows = [(words := text.split(), ["B-PER", *["O"] * (len(words) - 1)]) for text in NOT_ENGLISH["Dutch"]]
    files = {source: write_csv(tmp_path / "dutch.csv", rows), "terms": "names.csv"}
    choose_model(TrainConfig(model_name_or_path=tiny_model(), **files), {})
    assert "pretrained on this language" in caplog.text
