import json

import datasets
import pandas as pd
import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.cli import main
from ner_trainer.commands.check import check, convert

ROWS = [{"id": 4, "tokens": ["Ada", "left"], "ner_tags": ["B-PER", "O"]}]


@pytest.mark.parametrize(
    ("content", "task"), [("Ada B-PER\nleft O\n\nOslo\n", "ner"), ("a,b,score\nA boat,A ship,1\nA cat,,0\n", "pairs")]
)
def test_check_returns_what_the_command_prints_and_raises_no_fault(tmp_path, capsys, content, task):
    (path := tmp_path / "a.txt").write_text(content)
    assert main(["check", str(path), "--json", "--task", task]) == 2
    report = check(path, task=task)
    assert report == json.loads(capsys.readouterr().out)
    assert (report["ok"], len(report["faults"])) == (False, 1)
    assert check(path, task=task, on_bad_rows="skip")["ok"]
    assert not check(tmp_path / "missing")["ok"]


def test_check_finds_a_leak_between_tables_in_memory():
    report = check(pd.DataFrame(ROWS), datasets.Dataset.from_list(ROWS), label_map={"PER": "NAME"})
    assert [(it["name"], it["types"]) for it in report["corpora"]] == [(f"data set {n}", {"NAME": 1}) for n in (1, 2)]
    assert "sentences that are in two splits" in [warning["kind"] for warning in report["warnings"]]


@pytest.mark.parametrize("table", [pd.DataFrame, datasets.Dataset.from_list])
def test_convert_takes_a_table(tmp_path, table):
    assert convert(table(ROWS), path := tmp_path / "a.jsonl") == {"output": str(path), "records": 1}
    assert json.loads(path.read_text()) == ROWS[0]


@pytest.mark.parametrize(
    ("content", "text", "offsets"),
    [
        ("# text = Ada,\n1\tAda\tB-PER\n2\t,\tO\n", "Ada,", [[0, 3], [3, 4]]),
        ("# text = Ada's\n1\tAda\tB-PER\n2\tis\tO\n", "Ada's", None),
        ('{"text": " Ada,", "tokens": ["Ada", ","], "ner_tags": ["B-PER", "O"]}', " Ada,", [[1, 4], [4, 5]]),
        ('{"text": "Bo Ada,", "tokenized_text": ["Bo", "Ada"], "ner": [[1, 1, "PER"]]}', "Bo Ada,", [[0, 2], [3, 6]]),
    ],
)
def test_convert_keeps_the_text_beside_listed_words(tmp_path, content, text, offsets):
    (tmp_path / "in.txt").write_text(content)
    convert(tmp_path / "in.txt", path := tmp_path / "a.jsonl", on_overlap="keep")
    written = json.loads(path.read_text())
    assert (written["text"], written["word_offsets"]) == (text, offsets)
    assert read_corpus(path)[0]["ner_tags"] == read_corpus(tmp_path / "in.txt")[0]["ner_tags"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (check, "nothing to check"),
        (lambda: check(3), "Pass a path"),
        (lambda: check("a", label_maps="A=B"), "Did you mean label_map"),
        (lambda: convert("a", None), "writes to a path"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
