"""A source and its target are never swapped."""

import json
import re

import datasets
import pandas as pd
import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.cli import main
from ner_trainer.data.splits import load_splits


@pytest.fixture
def examples(tmp_path):
    def read_content(content, **settings):
        if isinstance(content, str):
            (tmp_path / "data").write_text(content, encoding="utf-8")
            content = tmp_path / "data"
        return [(row["source"], row["target"]) for row in read_corpus(content, task="text2text", **settings)]

    return read_content


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("source,target\nGo on,yes\n", {}),
        ("Target Text;id;Source Text\nyes;1;Go on\n", {}),
        ("My examples\n\noutput\tinput\nyes\tGo on\n", {}),
        ('{"summary": "yes", "article": "Go on", "label": 3}', {}),
        ("text,label\nGo on,yes\n", {}),
        ("source,target\nyes,Go on\n", {"text_column_name": "target,source"}),
        ("de,en\nyes,Go on\n", {"text_column_name": "en", "label_column_name": "de"}),
        ("context,question,answer\nx,Go on,yes\n", {"text_column_name": "question"}),
        ("text,fixed\nGo on,yes\n", {"label_column_name": "fixed"}),
        ("yes,Go on\n", {"text_column_name": "2,1"}),
        ("target,source\nyes,Go on\n", {"text_column_name": "2,1"}),
        ('{"translation": {"de": "yes", "en": "Go on"}}', {"text_column_name": "translation.en,translation.de"}),
    ],
)
def test_columns_are_found_by_name_or_stated(examples, content, settings):
    assert examples(content, **settings) == [("Go on", "yes")]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("Go on now,yes\nStop it now,no\n", {}, "no names tell the source from the target"),
        ("english,german\nGo on now,Mach weiter\n", {}, "--text_column_name SOURCE,TARGET"),
        ("sentence1,sentence2\nGo on,yes\n", {}, "--text_column_name SOURCE,TARGET"),
        ("instruction,input,output\nSay,Go on,yes\n", {}, '"input" and "instruction" may each be the source'),
        ("source,target\nGo on,yes\n", {"text_column_name": "source,tagret"}, 'no two columns for "source,tagret"'),
        ("source,target\nGo on,yes\n", {"text_column_name": "source,source"}, "no two columns"),
        ("source,target\nGo on,yes\n", {"text_column_name": "1,2,3"}, "reads two columns"),
        ("source,target\nGo on,yes\nStop,\n", {}, "line 3: a text is missing"),
        ("source,target\n", {}, "holds no examples"),
        ("text,labels\nAda left,B-PER O\n", {}, "no names tell"),
    ],
)
def test_what_could_be_misread_is_refused(examples, content, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        examples(content, **settings)


def test_a_text_that_is_left_out_is_named(examples, caplog):
    examples("id,question,label\n7,Is it so,yes\n")
    assert not caplog.text
    examples("question,passage,label\nIs it so,It is indeed so,yes\n")
    assert '"passage". It reads "question" to "label"' in caplog.text


@pytest.mark.floors
def test_classes_are_targets_by_their_names(examples):
    dataset = datasets.Dataset.from_dict({"text": ["Fine", "Poor"], "label": [1, 0]})
    assert examples(dataset) == [("Fine", "1"), ("Poor", "0")]
    named = dataset.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    assert examples(named) == [("Fine", "good"), ("Poor", "bad")]


def test_the_targets_of_one_source_are_held_out_together():
    frame = pd.DataFrame([(f"text {n // 2}", f"target {n}") for n in range(200)], columns=["source", "target"])
    splits = load_splits(TrainConfig(task="text2text"), {"train": frame}).values()
    assert [len(split) / len(set(split["source"])) for split in splits] == [2, 2, 2]
    assert sum(map(len, splits)) == 200


def test_check_and_convert_take_sources_and_targets(tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("output,input\nyes,Go on\n#VALUE!,Go on\n")
    assert main(["check", str(file), "--task", "text2text"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("labelled in two ways: 1", "a spreadsheet's error: 1", "2 examples"))
    assert main(["convert", str(file), str(tmp_path / "a.jsonl"), "--task", "text2text"]) == 0
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0]) == {"source": "Go on", "target": "yes"}


def test_a_tables_line_ends_do_not_change_its_texts(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'source,target\r\n"buy\r\nthese","bread\r\nmilk"\r\n')
    row = read_corpus(tmp_path / "a.csv", task="text2text")[0]
    assert (row["source"], row["target"]) == ("buy\nthese", "bread\nmilk")
