import re
import subprocess
import sys

import pytest

from ner_trainer import InputError, TrainConfig
from ner_trainer.cli import COMMANDS, commands, main
from ner_trainer.cli.parsing import Parser, config_from


def parse(*arguments):
    parser = Parser()
    parser.add_train_options()
    return config_from(parser.parse([str(argument) for argument in arguments]))


def test_flags_take_dashes_aliases_and_bare_booleans():
    found = parse("--data-dir", "a-b.csv", "--epochs=2", "--use_cpu", "--packing", "False", "--max-tokens", "64")
    assert found == TrainConfig(train_file="a-b.csv", num_train_epochs=2, use_cpu=True, packing=False, max_tokens=64)


@pytest.mark.parametrize("text", ["null", "007", "a: b", "true", "$HOME; ls", "@options.txt"])
def test_a_text_value_is_not_interpreted(text):
    assert parse("--train_file", text).train_file == text


def test_flags_override_a_config_file_wherever_they_stand(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("learning-rate: 1e-4\nepochs: 5\nmixed_precision: no\nseed: 1\ndropout: null\npacking: false\n")
    expected = TrainConfig(learning_rate=1e-4, num_train_epochs=5, mixed_precision="no", seed=2, packing=False)
    assert parse("--seed", 2, "--config", path) == parse("--config", path, "--seed", 2) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nbatchsize: 2", "line 2: there is no option batchsize. Did you mean batch_size?"),
        ("seed: [1, 2]", "line 1: seed takes one value"),
        ("- seed", "not a list of options"),
        ("seed: 'open", "Cannot read the config file"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        parse("--config", tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("flag", "advice"), [("--per_device_eval_batch_size", "Drop it"), ("--with-tracking", "--report_to")]
)
def test_an_option_of_transformers_scripts_is_not_taken_for_a_typo(flag, advice):
    with pytest.raises(InputError, match=advice):
        parse(flag)


@pytest.mark.parametrize("arguments", [["--hub_token", "hf_secret"], ["--hub-token=hf_secret"]])
def test_a_hub_token_is_refused_without_being_printed(arguments):
    with pytest.raises(InputError, match=r"HF_TOKEN.*hf auth login") as refusal:
        parse(*arguments)
    assert "hf_secret" not in str(refusal.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"ner-trainer {command}" in capsys.readouterr().out


IN_A_BROKEN_INSTALL = """
import sys
from contextlib import suppress

sys.modules |= dict.fromkeys(["accelerate", "datasets", "huggingface_hub", "pandas", "scipy", "torch", "transformers"])
from ner_trainer.cli import COMMANDS, main

for command in COMMANDS:
    with suppress(SystemExit):
        main([command, "--help"])
assert main(["train", "--epochs", "many"]) == main(["evaluate", "model", "file", "--nope"]) == 2
assert main(["doctor"]) == 1
"""


def test_help_bad_options_and_doctor_need_no_heavy_package():
    done = subprocess.run([sys.executable, "-c", IN_A_BROKEN_INSTALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^usage: ner-trainer (\w+)", done.stdout) == list(COMMANDS)
    assert re.search("FAILED +kernels +ModuleNotFoundError", done.stdout)
    assert "This needs" not in done.stderr


def test_an_unknown_command_lists_the_known_ones(capsys):
    assert main(["trian"]) == 2
    assert "train, evaluate" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["--pretty m f --threshold .5", "m --threshold .5 --pretty f", "m --pretty true f --threshold=.5"]
)
def test_flags_stand_anywhere_among_the_arguments(line):
    commands.add_predict_arguments(parser := Parser())
    found = parser.parse(line.split())
    assert (found.model, found.file, found.pretty, found.threshold) == ("m", "f", True, 0.5)


def test_a_value_may_start_with_a_minus():
    assert parse("--task", "pairs", "--score_range", "-5,5").score_range == "-5,5"


def test_train_file_may_be_repeated_or_a_list_and_flags_replace_the_files_list(tmp_path):
    assert parse("--train_file", "a", "--data-dir=b", "--train-file", "a").train_file == ("a", "b")
    (path := tmp_path / "run.yaml").write_text("train_file: [a, 007]")
    assert parse("--config", path).train_files == ["a", "007"]
    assert parse("--config", path, "--train_file", "c").train_file == "c"


@pytest.mark.parametrize(
    "line",
    [
        "train --test_file a --test-file=b",
        "train --epochs 1 --num_train_epochs 2",
        "train --use_cpu --use_cpu false",
        "train --config a --config b",
        "check a --label_map A=B b --label_map C=D",
        "predict model --text a --text b",
        "score a b --json --json=no",
        "crossval --folds 5 --folds 3",
        "azure job --out a --out b",
        "azure rehearse job.yml --input a=b --input a=c",
    ],
)
def test_another_option_with_two_values_is_refused(line, capsys):
    assert main(line.split()) == 2
    assert "takes one value, and is given twice" in capsys.readouterr().err


def test_an_option_may_repeat_its_value_in_any_spelling():
    found = parse("--learning_rate", "1e-4", "--learning-rate=0.0001", "--use_cpu", "--use_cpu", "yes")
    assert found == TrainConfig(learning_rate=1e-4, use_cpu=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs: 1\nnum-train-epochs: 2", "line 2: num_train_epochs is already given on line 1"),
        ("train_file: a\ndata_dir: b", "Write one list"),
        ("train_file: []", "a path, or a list of paths"),
        ("train_file: [a, [b]]", "a path, or a list of paths"),
    ],
)
def test_a_key_twice_or_a_bad_list_in_a_config_file_is_refused(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        parse("--config", tmp_path / "run.yaml")
