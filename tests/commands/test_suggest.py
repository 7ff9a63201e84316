import io
import json
import subprocess
import sys

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from ner_trainer import InputError, Tagger, read_corpus, score
from ner_trainer.cli import main
from ner_trainer.commands.suggest import suggest
from ner_trainer.data.corpus import entities_in
from tests.support.commands import ROOT
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.tasks.ner.test_onnx_runtime import HEAVY, RELEASED, run_without_heavy_packages

TEXT = "Mara Quillon flew to Eldermouth for the talks."
LEARNT = "Most of the money will be spent on new pipes ."
ODD = "Quorvex zandible Ulmstadt between Holdings of Maya wugs and Falls near Blick Systems Orla today"
OTHERS = ["Heavy rain closed the road between Ulmstadt and Wexmoor .", "The painting once belonged to Karim Dravec ."]


@pytest.fixture
def command(trained_model, capfd):
    def run(*arguments):
        capfd.readouterr()
        assert main(["suggest", str(trained_model), *map(str, arguments)]) == 0
        return capfd.readouterr().out

    return run


def texts_of(lines):
    return [line["text"] for line in lines]


def entities_read_from(file, **options):
    corpus = read_corpus(file, **options)
    rows = zip(corpus["tokens"], entities_in(corpus), strict=True)
    return [("".join(words[start:end]), name) for words, spans in rows for start, end, name in spans]


def test_the_most_uncertain_texts_come_first_in_the_form_of_predict(trained_model, command, tmp_path):
    pool = [LEARNT, "", " \t", "?!", "Xq", ODD, *[f"{ODD} {number}" for number in range(50)], TEXT]
    records = [{"id": number, "body": text, "label": "news"} for number, text in enumerate(pool)]
    (file := tmp_path / "pool.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = list(map(json.loads, command(file, "--count", 9, "--text_column_name", "body").splitlines()))

    assert lines[0]["text"].startswith(ODD)
    assert sorted(texts_of(lines[1:])) == sorted([LEARNT, "Xq", TEXT])
    assert [line["uncertainty"] for line in lines] == sorted((line["uncertainty"] for line in lines), reverse=True)
    assert all(pool[line["id"]] == line["text"] and line["input_label"] == "news" for line in lines)
    expected = Tagger.from_pretrained(trained_model)(texts_of(lines))
    assert [line["entities"] for line in lines] == [[pytest.approx(e, abs=0.02) for e in its] for its in expected]
    assert [] in expected
    assert suggest(trained_model, file, count=2, text_column_name="body") == lines[:2]
    assert suggest(trained_model, pd.DataFrame(records), count=2, text_column_name="body") == lines[:2]


def test_the_best_text_is_found_across_batches_of_standard_input(command, monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.MAX_BATCH_CHARACTERS", 100)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([LEARNT, *OTHERS, ODD, "", TEXT])))
    assert json.loads(command("--count", 1))["text"] == ODD


def test_a_span_model_ranks_texts_too():
    lines = suggest(ROOT / "tests/formats/3/tagger", [TEXT, "", TEXT.lower(), ODD], count=3)
    assert len(lines) == 2
    assert 1 > lines[0]["uncertainty"] > lines[1]["uncertainty"] > 0


def test_what_is_labelled_or_held_out_is_excluded(trained_model, command, tmp_path):
    pool = [
        TEXT,
        ODD,
        LEARNT,
        " ".join(OTHERS),
        f"{OTHERS[0]} Then the sun came out, and all the children went to swim.",
    ]
    rows = [(text.split(), ["O"] * (len(text.split()) - 1) + ["B-LOC"]) for text in OTHERS]
    (splits := tmp_path / "splits").mkdir()
    write_csv(splits / "test.csv", rows[:1])
    (splits / "dev.conll").write_text("".join(f"{word} {tag}\n" for word, tag in zip(*rows[1], strict=True)))
    (plain := tmp_path / "sent.txt").write_text(f"{ODD.upper()}!\nNothing like it.\n")
    (file := tmp_path / "pool.txt").write_text("\n".join(pool))
    frame = pd.DataFrame({"text": [LEARNT]})

    chosen = suggest(trained_model, file, count=5, exclude=[splits, plain, frame])
    assert sorted(texts_of(chosen)) == sorted([TEXT, pool[-1]])
    for form in ([], ["--label_studio"]):  # a second round, while the first is still being labelled
        (first := tmp_path / "first.json").write_text(command(file, "--count", 2, *form))
        later = command(file, "--count", 5, "--exclude", first).splitlines()
        assert len(later) == 3
        assert not any(json.dumps(json.loads(line)["text"]) in first.read_text() for line in later)


def test_the_training_data_is_excluded_as_a_file_or_a_dataset(trained_model):
    pool = [ODD, *(" ".join(words).replace(" .", ".") for words, _ in sample_rows("train")[:40])]
    for known in (SAMPLE / "train.csv", read_corpus(SAMPLE / "train.csv")):
        assert texts_of(suggest(trained_model, pool, count=9, exclude=known)) == [ODD]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"count": 0}, "--count cannot be 0"),
        ({"count": "5"}, "whole number"),
        ({"from_name": "ner"}, "Add --label_studio"),
        ({"exclude": "absent.csv"}, "absent.csv"),
        ({"exclude": [["absent.csv"]]}, "absent.csv"),
        ({"exclude": [TEXT]}, r"exclude=\[texts\]"),
        ({"exclude": 7}, "exclude takes paths"),
        ({"exclude": "numbered.txt"}, "a word and its tag a line"),
        ({"formt": "csv"}, "Did you mean format"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numbered.txt").write_text("Mara 1\nflew 0\nhome 0\n\n" * 5)
    with pytest.raises(InputError, match=message):
        suggest("no model", [TEXT], **{"count": 1} | keywords)


def test_doccano_gets_its_own_offsets_and_its_export_reads_as_corrected(command, tmp_path):
    (pool := tmp_path / "pool.txt").write_text(text := f"😀😀😀😀😀 {TEXT}", encoding="utf-8")
    (file := tmp_path / "out.jsonl").write_text(out := command(pool, "--count", 1), encoding="utf-8")
    line, units = json.loads(out), text.encode("utf-16-le")
    suggested = [(entity["text"], entity["label"]) for entity in line["entities"]]
    assert ("Eldermouth", "LOC") in suggested
    assert [(units[2 * start : 2 * end].decode("utf-16-le"), name) for start, end, name in line["label"]] == suggested
    assert entities_read_from(file) == [(words.replace(" ", ""), name) for words, name in suggested]

    file = tmp_path / "approved.jsonl"
    del line["entities"]  # doccano exports every other field that it was given
    for label, expected in (([[11, 15, "PET"]], [("Mara", "PET")]), ([], [])):
        file.write_text(json.dumps({"id": 1, **line, "label": label, "Comments": []}))
        assert entities_read_from(file) == expected


def test_an_accepted_entity_shows_that_doccanos_chinese_offsets_are_utf16(tmp_path):
    entity = {"start": 1, "end": 3, "text": "小明", "label": "PER", "score": 0.9}
    record = {
        "text": "😀小明去北京开会",
        "entities": [entity],
        "uncertainty": 0.1,
        "label": [[2, 4, "PER"], [5, 7, "LOC"]],
    }
    (file := tmp_path / "export.jsonl").write_text(json.dumps(record))
    assert entities_read_from(file) == [("小明", "PER"), ("北京", "LOC")]


def test_label_studio_gets_predictions_and_its_exports_read_as_corrected(trained_model, command, tmp_path):
    (pool := tmp_path / "pool.jsonl").write_text(json.dumps({"text": (text := f"😀 {TEXT}"), "source": "wire"}))
    out = command(pool, "--count", 1, "--label_studio", "--from_name", "ner")
    [task] = json.loads(out)
    assert [task] == suggest(trained_model, pool, count=1, label_studio=True, from_name="ner")
    assert task["data"] == {"text": text, "source": "wire", "uncertainty": task["data"]["uncertainty"]}
    regions = task["predictions"][0]["result"]
    assert {(region["from_name"], region["to_name"], region["type"]) for region in regions} == {
        ("ner", "text", "labels")
    }
    assert len({region["id"] for region in regions}) == len(regions) > 1
    assert all(text[value["start"] : value["end"]] == value["text"] for value in (r["value"] for r in regions))
    (file := tmp_path / "tasks.json").write_text(out, encoding="utf-8")
    assert ("Eldermouth", "LOC") in entities_read_from(file)

    value = {"start": 2, "end": 6, "text": "Mara", "labels": ["PET"]}
    whole = {"id": 1, **task, "annotations": [{"result": [regions[0] | {"value": value}]}]}
    minimal = {**task["data"], "id": 1, "ner": [value], "annotation_id": 1}
    for export in ([whole, {"id": 2, **task, "annotations": []}], [minimal]):
        file.write_text(json.dumps(export))
        assert entities_read_from(file) == [("Mara", "PET")]


def test_suggest_imports_nothing_heavy():
    code = f"import sys, ner_trainer.commands.suggest; print([name for name in {HEAVY} if name in sys.modules])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.slow
def test_an_export_suggests_where_torch_is_absent(tmp_path):
    (file := tmp_path / "pool.txt").write_text(TEXT + "\n" + " ".join(sample_rows("train")[0][0]))
    done = run_without_heavy_packages("suggest", RELEASED, file, "--count", 2, "--exclude", SAMPLE / "train.csv")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["text"] == TEXT


UNCORRECTED = "nobody has corrected"


@pytest.mark.parametrize("form", [[], ["--label_studio"]])
def test_uncorrected_suggestions_get_one_warning_unless_they_are_predictions(command, tmp_path, caplog, form):
    (pool := tmp_path / "pool.txt").write_text(f"😀 {TEXT}\n{LEARNT}", encoding="utf-8")
    (file := tmp_path / "out.json").write_text(command(pool, "--count", 2, *form), encoding="utf-8")
    corpus = read_corpus(file)
    assert caplog.text.count(UNCORRECTED) == 1
    assert list(corpus["by_model"]) == [True, True]
    assert score(corpus.remove_columns("by_model"), file)["f1"] == 1
    assert caplog.text.count(UNCORRECTED) == 1


def test_other_labels_and_exports_are_not_called_uncorrected(trained_model, tmp_path, caplog):
    [line] = suggest(trained_model, [{"text": TEXT, "labels": [[0, 4, "PET"]]}], count=1)
    (file := tmp_path / "out.jsonl").write_text(json.dumps(line))
    assert entities_read_from(file, label_column_name="labels") == [("Mara", "PET")]
    del line["labels"]
    [task] = suggest(trained_model, [TEXT], count=1, label_studio=True)
    accepted, file = {"id": 1, **line, "Comments": []}, tmp_path / "approved.jsonl"
    for records in ([accepted], [line, line | {"label": []}], [{"id": 1, **task, "annotations": task["predictions"]}]):
        file.write_text(json.dumps(records))
        assert entities_read_from(file)
    assert UNCORRECTED not in caplog.text
    score(file, file)
    assert "its annotations are scored" in caplog.text


def test_in_doccanos_export_the_models_entities_are_the_predictions(trained_model, tmp_path):
    [line] = suggest(trained_model, [TEXT], count=1)
    (file := tmp_path / "export.jsonl").write_text(json.dumps({"id": 1, **line, "label": line["label"][:1]}))
    scores = score(file, file)
    assert (scores["precision"], scores["recall"]) == (0.5, 1)
    assert score(file, file, predicted_column="label")["f1"] == 1


def test_texts_and_earlier_suggestions_are_excluded_from_memory(trained_model, tmp_path):
    (file := tmp_path / "sent.txt").write_text(TEXT)
    lines, tasks = (suggest(trained_model, [TEXT], count=1, label_studio=form) for form in (False, True))
    table = Dataset.from_dict({"text": [TEXT]})
    texts = ([[TEXT]], pd.Series([TEXT, None]), [table["text"]], lines, [lines], tasks)
    for known in (*texts, [[str(file)]], {"train": str(file)}, [DatasetDict(train=table)]):
        assert texts_of(suggest(trained_model, [TEXT, ODD], count=2, exclude=known)) == [ODD]
