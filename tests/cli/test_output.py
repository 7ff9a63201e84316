"""What the commands print is safe for a terminal, and a full disk is explained."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from ner_trainer.cli import main
from tests.serving.support import TAGGER
from tests.support.commands import flags
from tests.support.ranks import Ranks
from tests.support.sample import SAMPLE

DATA = SAMPLE / "test.csv"


def main_on_a_full_disk(command):
    with Path("/dev/full").open("w") as sys.stdout:
        status = main(list(map(str, command)))
    sys.stdout = sys.__stdout__
    return status


@pytest.mark.parametrize(
    "command",
    [
        ["check", DATA],
        ["check", DATA, "--json"],
        ["predict", TAGGER, DATA],
        ["evaluate", TAGGER, DATA],
        ["score", DATA, DATA, "--json"],
        ["audit", TAGGER, DATA],
        ["suggest", TAGGER, DATA, "--count", 2],
        ["--version"],
    ],
    ids=lambda command: command[0],
)
def test_standard_output_on_a_full_disk_is_one_message(command):
    with Ranks(1, main_on_a_full_disk, command) as process:
        assert process.outcomes() == [1]
        assert "Error: Cannot write the output: No space left on device" in process.log()
        assert "Traceback" not in process.log()


def test_json_holds_no_raw_control_character(tmp_path, capfd):
    word = "Ada\x9b2J\x7f"
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"tokens": [word], "ner_tags": ["B-PER"]}))
    assert (
        main(["predict", str(TAGGER), "--text", word]) == main(["convert", str(data), str(tmp_path / "out.jsonl")]) == 0
    )
    for line in (capfd.readouterr().out, (tmp_path / "out.jsonl").read_text()):
        assert line.strip().isprintable()
        assert word in (json.loads(line).get("text") or json.loads(line)["tokens"])


def test_control_characters_in_file_names_reach_neither_the_log_nor_the_card(options, tmp_path, capfd):
    (folder := tmp_path / "a\x1b[2J").mkdir()
    options |= {"train_file": shutil.copy(DATA, folder / "b\x1b[2J.csv"), "output_dir": folder / "out"}
    options["model_name_or_path"] = shutil.copytree(options["model_name_or_path"], tmp_path / "c\x1b[2J")
    assert main(flags(options)) == 0
    assert main(flags(options | {"seed": 1})) == 2
    assert "\x1b[2J" not in "".join(capfd.readouterr()) + (folder / "out/model/README.md").read_text()
