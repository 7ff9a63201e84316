"""Lists of paths, of dicts and of tags in place of a file."""

import random

import numpy as np
import pytest
from seqeval.metrics import f1_score, precision_score

from ner_trainer import InputError, TrainConfig, check, compare, convert, evaluate, predict, read_corpus, score, train
from tests.support.sample import SAMPLE, sample_rows, write_csv, write_json_lines

ROWS = sample_rows("test")
RECORDS = [{"tokens": words, "ner_tags": tags} for words, tags in ROWS]
TAGS = [tags for _, tags in ROWS]


@pytest.fixture
def halves(tmp_path):
    return [write_csv(tmp_path / "b.csv", ROWS[:30]), str(write_csv(tmp_path / "a.csv", ROWS[30:]))]


def test_lists_of_paths_and_of_dicts_read_as_the_file_does(halves, trained_model, tmp_path):
    expected = evaluate(trained_model, SAMPLE / "test.csv")["per_type"]
    for data in ([*halves, halves[0]], RECORDS):
        assert list(read_corpus(data)["ner_tags"]) == TAGS
        assert sum(corpus["sentences"] for corpus in check(data)["corpora"]) == len(ROWS)
        assert convert(data, tmp_path / "out.jsonl")["records"] == len(ROWS)
        assert evaluate(trained_model, data)["per_type"] == expected


def test_train_takes_such_lists(options, halves):
    result = train(TrainConfig(**options | {"train_file": None}), train_dataset=RECORDS[:20], test_dataset=halves)
    assert result.metrics["test"]["support"] == score(TAGS, TAGS)["support"]


def test_one_private_file_in_a_list_makes_the_copy_private_and_no_input_is_overwritten(halves, trained_model, tmp_path):
    halves[0].chmod(0o600)
    convert(halves, tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").stat().st_mode & 0o077
    with pytest.raises(InputError, match="which is an input"):
        evaluate(trained_model, halves, report=halves[1])


def test_among_texts_only_path_objects_are_files(trained_model, tmp_path):
    (file := tmp_path / "letter.txt").write_text("Mara Quillon left.")
    assert [line["text"] for line in predict(trained_model, [file])] == ["Mara Quillon left."]
    assert [line["text"] for line in predict(trained_model, [str(file)])] == [str(file)]


@pytest.mark.parametrize(("data", "message"), [([], "empty list"), (["a.csv", RECORDS[0]], "not all of paths")])
def test_other_lists_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        read_corpus(data)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_lists_of_tags_score_as_in_seqeval(prefixes):
    draw, tags = random.Random(0), ["O"] * 3 + [f"{prefix}-{name}" for prefix in prefixes for name in ("A", "B")]
    gold = [draw.choices(tags, k=draw.randrange(12)) for _ in range(300)]
    predicted = [[tag if draw.random() < 0.8 else draw.choice(tags) for tag in row] for row in gold]
    scores = score(gold, predicted)
    assert scores["f1"] == pytest.approx(f1_score(gold, predicted))
    assert scores["precision"] == pytest.approx(precision_score(gold, predicted))


def test_tags_may_be_ids_one_sentence_or_beside_a_corpus(trained_model):
    ids = score(np.array([[-100, 1, -100, 0, 1]]), np.array([[1, 1, 1, 0, 0]]), label_names=["O", "B-PER"])
    assert (ids["precision"], ids["recall"]) == (1, 0.5)
    assert score(["B-PER", "O"], ["B-PERSON", "O"], label_map={"PERSON": "PER"})["f1"] == 1
    assert score(SAMPLE / "test.csv", TAGS)["f1"] == score(read_corpus(RECORDS)["ner_tags"], RECORDS)["f1"] == 1
    assert compare(trained_model, TAGS, RECORDS)["b"] == 1


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        ([["O"]], "Sentence 1 of the predicted data has 1 tag, and the other side 2"),
        ([["O", "O"], ["O"]], "has 2 sentences"),
        ([[0, 1]], "label_names"),
        ([["O", "LABEL_1"]], "is not a tag"),
    ],
)
def test_wrong_lists_of_tags_are_refused(predicted, message):
    with pytest.raises(InputError, match=message):
        score([["B-PER", "O"]], predicted)


@pytest.mark.parametrize("tool", ["prodigy", "label_studio"])
def test_a_tools_records_read_as_its_file_does(tool, tmp_path):
    span = {"start": 0, "end": 3}
    if tool == "prodigy":
        answers = {"Ada left": "accept", "The end": "reject", "Bob went": "ignore"}
        records = [{"text": text, "spans": [span | {"label": "PER"}], "answer": it} for text, it in answers.items()]
    else:
        result = {"type": "labels", "from_name": "label", "to_name": "text", "value": span | {"labels": ["PER"]}}
        records = [{"data": {"text": "Ada left"}, "annotations": [{"result": [result]}]}]
    for data in (records, write_json_lines(tmp_path / "export.jsonl", records)):
        assert list(read_corpus(data)["ner_tags"]) == [["B-PER", "O"]]


def test_label_names_go_by_their_ids_and_not_by_their_order():
    label2id = {"B-PER": 1, "I-PER": 2, "O": 0}
    for names in (label2id, {str(number): name for name, number in label2id.items()}):
        assert [score([1, 2, 0], tags, label_names=names)["f1"] for tags in ([1, 0, 0], [1, 2, 0])] == [0, 1]
    for names in (set(label2id), {"O": 0, "B-PER": 2}):
        with pytest.raises(InputError, match="which label has which id"):
            score([1, 2, 0], [1, 0, 0], label_names=names)
