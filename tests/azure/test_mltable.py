"""MLTable inputs, through the real mltable: `make test-mltable`."""

import json
import shutil
from pathlib import Path

import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.azure.local.run import rehearse
from ner_trainer.azure.node import save_table
from tests.support.sample import SAMPLE

pytest.importorskip("mltable", reason="it needs an older pyarrow: run `make test-mltable`")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Writes an MLTable whose data lies elsewhere."""
    monkeypatch.chdir(tmp_path)

    def write(paths, *transformations):
        (folder := tmp_path / "asset").mkdir()
        (folder / "MLTable").write_text(json.dumps({"paths": paths, "transformations": list(transformations)}))
        return str(folder)

    return write


READ_CSV = {"read_delimited": {"delimiter": ",", "header": "all_files_same_headers", "encoding": "utf8"}}


def sentences(path):
    return [(row["tokens"], row["ner_tags"]) for row in read_corpus(path)]


def test_a_tabular_mltable_gives_its_transformed_rows(table):
    asset = table([{"file": str(SAMPLE / "train.csv")}], READ_CSV, {"skip": 5}, {"take": 20})
    assert sentences(save_table(asset)) == sentences(SAMPLE / "train.csv")[5:25]


def test_an_mltable_of_files_gives_those_files(table, tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        shutil.copy(SAMPLE / f"{split}.csv", tmp_path / split / "data.csv")
    folder = Path(save_table(table([{"file": str(tmp_path / split / "data.csv")} for split in ("train", "test")])))
    for split in ("train", "test"):
        assert (folder / split / "data.csv").read_bytes() == (SAMPLE / f"{split}.csv").read_bytes()


def test_automls_mltable_gives_the_text_beside_it(table):
    asset = table([{"file": "./train.txt"}], {"take": 1})
    Path(asset, "train.txt").write_text("Ada B-PER\nleft O\n")
    assert sentences(save_table(asset)) == [(["Ada", "left"], ["B-PER", "O"])]


def test_an_mltable_whose_data_is_gone_is_refused(table, tmp_path):
    with pytest.raises(InputError, match="Cannot read the MLTable"):
        save_table(table([{"file": str(tmp_path / "gone.csv")}], READ_CSV))


def test_a_job_trains_on_a_table_and_a_registered_model(table, generate, guarded, options, tmp_path):
    asset = table([{"file": str(SAMPLE / "train.csv")}], READ_CSV, {"take": 16})
    shutil.copytree(options["model_name_or_path"], tmp_path / "registered" / "model")
    changes = {"train_file": "azureml:corpus:1/MLTable", "model_name_or_path": "azureml:base:1", "batch_size": 4}
    job_file = guarded(generate(**changes, num_train_epochs=1, holdout_fraction=0, gpus=1, launcher="pytorch"))
    [verdict] = rehearse(job_file, inputs={"train_file": Path(asset), "model_name_or_path": tmp_path / "registered"})
    assert (verdict.fault, verdict.training["steps"]) == (None, 4)
