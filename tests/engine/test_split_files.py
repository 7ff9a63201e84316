"""OUTPUT_DIR/splits: what a run has held out."""

import pytest

from ner_trainer import InputError, TrainConfig, read_corpus, train
from ner_trainer.data.splits import load_splits


@pytest.fixture
def options(options):
    return options | {"holdout_fraction": 0.2, "num_train_epochs": None, "max_train_steps": 2}


@pytest.fixture
def test_file(options):
    return options["output_dir"] / "splits" / "test.jsonl"


def run(options, callback=None, **changes):
    return train(TrainConfig(**options | changes), callback=callback)


def break_off(options, at_step):
    def fail(progress):
        if progress.step == at_step:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        run(options, fail)


def test_the_splits_are_written_before_the_first_step_and_read_back_with_their_source(options, test_file):
    break_off(options, 1)
    expected = load_splits(TrainConfig(**options), {})
    for split in ("validation", "test"):
        found = read_corpus(test_file.with_stem(split))
        for name in ("tokens", "ner_tags", "file", "line"):
            assert list(found[name]) == list(expected[split][name])

    # That run saved nothing, so another may take its folder, but not its place as an input.
    with pytest.raises(InputError, match="would delete --test_file"):
        run(options, test_file=test_file)
    run(options, holdout_fraction=0)
    assert not test_file.parent.exists()


def test_the_split_seed_counts_only_where_it_decides_something(options, tmp_path):
    run(options)
    with pytest.raises(InputError, match=r"another run: its --split_seed is 42, not 1\. Pass"):
        run(options, split_seed=1)
    options |= {"holdout_fraction": 0, "output_dir": tmp_path / "whole"}
    assert run(options).metrics == run(options, split_seed=1).metrics


def test_corrected_labels_are_never_lost(options, test_file, caplog):
    options |= {"max_train_steps": 4, "eval_steps": 1}
    break_off(options, 3)
    test_file.write_text(corrected := test_file.read_text().replace('"O"', '"B-PER"', 1))
    test_file.with_stem("validation").unlink()
    assert run(options).metrics["train"]["resumed_from_step"]
    assert "correct labels in the training data" in caplog.text
    assert test_file.with_stem("validation").exists()
    with pytest.raises(InputError, match=r"have changed since: \S+test\.jsonl"):
        run(options, overwrite_output_dir=True)
    assert test_file.read_text() == corrected


def test_overwriting_spares_a_split_that_is_an_input(options, test_file):
    run(options)
    for path in (test_file, test_file.parent, test_file.with_name("t*.jsonl")):
        with pytest.raises(InputError, match="would delete --test_file"):
            run(options, test_file=path, overwrite_output_dir=True)


def test_split_files_that_no_run_wrote_are_left_alone(options, test_file):
    test_file.parent.mkdir(parents=True)
    test_file.write_text("mine")
    with pytest.raises(InputError, match="not from a run of ner_trainer"):
        run(options, overwrite_output_dir=True)
    run(options, holdout_fraction=0)
    assert test_file.read_text() == "mine"


def test_a_folder_of_data_may_hold_the_output(options, tmp_path):
    (tmp_path / "data.csv").write_bytes(options["train_file"].read_bytes())
    assert run(options, train_file=tmp_path).metrics == run(options, train_file=tmp_path).metrics
