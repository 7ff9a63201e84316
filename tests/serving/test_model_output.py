"""`train --model_output`: the copy of the model that a job registers."""

import pytest

from ner_trainer.cli import main
from tests.serving.support import files_of
from tests.support.commands import flags


@pytest.fixture
def options(options, tmp_path):
    return options | {"holdout_fraction": 0.1, "max_train_steps": 1, "model_output": tmp_path / "copy"}


def test_the_copy_has_only_the_models_own_files_also_after_a_restart(options):
    assert main(flags(options)) == 0
    model = files_of(options["output_dir"] / "model")
    (options["output_dir"] / "model" / "customers.csv").write_text("Not for the registry.")
    (options["model_output"] / "model" / "config.json").unlink()
    assert main(flags(options)) == 0
    assert files_of(options["model_output"] / "model") == model
    assert sorted(path.name for path in options["model_output"].iterdir()) == ["model", "ner_trainer_model.json"]


def test_it_replaces_no_other_model_and_refuses_before_training(options, tmp_path, capsys):
    assert main(flags(options | {"mlflow_dir": tmp_path / "mlflow"})) == 0
    before, copy = files_of(tmp_path), options["model_output"]
    for change, message in [
        ({}, "holds the model of another run"),
        ({"model_name_or_path": copy / "model", "overwrite_output_dir": True}, "--model_output would replace"),
        ({"model_name_or_path": tmp_path / "mlflow/model", "mlflow_dir": tmp_path / "mlflow"}, "--mlflow_dir would"),
        ({"model_output": tmp_path / "second" / "copy"}, "apart from --output_dir"),
        ({"model_output": tmp_path / "out"}, "not an empty folder"),
    ]:
        assert main(flags(options | {"output_dir": tmp_path / "second"} | change)) == 2
        assert message in capsys.readouterr().err
    assert files_of(tmp_path) == before
