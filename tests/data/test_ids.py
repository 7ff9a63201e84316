"""Records keep their own ids, and documents their names."""

import json
import shutil

import datasets
import pandas as pd
import pytest

from ner_trainer import read_corpus
from ner_trainer.data.corpus import ROWS_AT_ONCE, content_hash, document_names_in, ids_in

ADA = {"text": "Ada left", "label": [[0, 3, "PER"]]}
TAGGED = {"tokens": ["Ada", "left"], "ner_tags": ["B-PER", "O"]}
RESULT = {"result": [{"type": "labels", "value": {"start": 0, "end": 3, "labels": ["PER"]}}], "id": 99}
TASK = {"text": "Ada left", "spans": [{"start": 0, "end": 3, "label": "PER"}], "answer": "accept"}
CONLL = "Ada B-PER\nleft O\n\n"
CONLLU = "1\tAda\t_\t_\t_\t_\t0\t_\t_\tNE=B-PER\n2\tleft\t_\t_\t_\t_\t1\t_\t_\t_\n\n"
WEBANNO = "#FORMAT=WebAnno TSV 3.3\n#T_SP=webanno.custom.Thing|value\n\n\n"
WEBANNO_ROWS = "#Text=Ada left\n1-1\t0-3\tAda\tPER\n1-2\t4-8\tleft\t_\n\n"
LONG = {"text": "Ada left. " + "It rained.\n" * 50, "label": [[0, 3, "PER"]]}


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (lines(ADA | {"id": 7}, ADA, ADA | {"id": "7"}, ADA | {"id": [1]}), [7, None, "7", None]),
        (lines(TAGGED | {"uuid": "a", "ID": 1}, TAGGED | {"ID": "\ud83d"}), [1, "\\ud83d"]),
        (json.dumps([{"id": 4, "data": {"text": "Ada left"}, "annotations": [RESULT]}]), [4]),
        (lines(TASK | {"_input_hash": -5}, TASK | {"_input_hash": 6, "meta": {"id": "m"}}), [-5, "m"]),
        ("id,text,labels\n12,Ada left,B-PER O\n,Ada left,B-PER O\n", [12, None]),
        ("id,text,labels\n12,Ada left,B-PER O\n007,Ada left,B-PER O\n", ["12", "007"]),
        ("id,sentence_id,word,tag\n1,s1,Ada,B-PER\n2,,left,O\n3,s2,Oslo,B-LOC\n", ["s1", "s2"]),
        ("id,word,tag\n1,Ada,B-PER\n2,left,O\n\n1,Oslo,B-LOC\n", [None, None]),
        (f"# sent_id = a-1\n{CONLL}{CONLL}# id f3\tdomain=en\n{CONLL}", ["a-1", None, "f3"]),
        (f"# sent_id = a-1\n{CONLLU}{CONLLU}", ["a-1", None]),
        ("11|t|Ada\n11|a|left\n11\t0\t3\tAda\tPER\n", ["11"]),
        (lines({"doc_key": 3, "sentences": [["Ada"], ["left"]], "ner": [[[0, 0, "PER"]], []]}), [3, 3]),
        (f"{WEBANNO}#Sentence.id=w1\n{WEBANNO_ROWS}{WEBANNO_ROWS}", ["w1", None]),
        (lines(LONG | {"id": 1}, ADA | {"id": 2}), [*[1] * 51, 2]),
    ],
)
def test_every_sentence_has_its_records_id(read, content, ids):
    assert [sentence.id for sentence in read(content).sentences] == ids


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (CONLL, [None]),
        (f"# newdoc id = a b\n\n{CONLL}{CONLL}# newdoc\n{CONLL}", ["a b", "a b", None]),
        (f"# newdoc id = a\n{CONLLU}# newdoc id = b\n{CONLLU}{CONLLU}", ["a", "b", "b"]),
        (lines(TAGGED | {"document_id": 5}, TAGGED, TAGGED | {"document_id": "x"}), ["5", "5", "x"]),
        (lines(LONG | {"doc_id": "x"}, ADA), ["x"] * 52),
        (lines(LONG | {"id": 1}), [None] * 51),  # an export renumbers its records
    ],
)
def test_documents_have_the_names_that_the_file_gives_them(read, content, names):
    assert [sentence.document_name for sentence in read(content).sentences] == names


def test_a_file_is_named_from_the_corpus_wherever_that_lies_and_whatever_else_it_holds(tmp_path, read_path):
    (first := tmp_path / "first" / "news").mkdir(parents=True)
    (first / "a.conll").write_text(CONLL)
    (first / "b.txt").write_text("Ada left")
    (first / "b.ann").write_text("T1\tPER 0 3\tAda\n")
    (first / "c.tsv").write_text(WEBANNO + WEBANNO_ROWS)
    (moved := shutil.copytree(first.parent, tmp_path / "moved") / "0.conll").write_text(CONLL)

    def names(path):
        return [(sentence.id, sentence.document_name) for sentence in read_path(path).sentences]

    expected = [(None, "news/a.conll"), ("news/b", "news/b"), (None, "news/c")]
    assert names(first.parent) == names(first.parent / "*/*") == names(moved.parent)[1:] == expected


@pytest.mark.parametrize(("task", "columns"), [("pairs", ("anchor", "positive")), ("text2text", ("source", "target"))])
@pytest.mark.floors
def test_whole_texts_have_ids_too(tmp_path, task, columns):
    frame = pd.DataFrame({"id": [3, None], columns[0]: ["A boat", "A cat"], columns[1]: ["A ship", "A pet"]})
    frame.astype({"id": "Int64"}).to_csv(tmp_path / "a.csv", index=False)
    for data in (frame, tmp_path / "a.csv"):
        assert repr(list(ids_in(read_corpus(data, task=task)))) == "[3, None]"


@pytest.mark.floors
def test_ids_change_no_hash_and_may_change_their_type_late(tmp_path):
    ids = [None, *range(ROWS_AT_ONCE), "last"]
    (tmp_path / "a.jsonl").write_text(lines(*(TAGGED | {"id": its_id} for its_id in ids)))
    (tmp_path / "b.jsonl").write_text(lines(*[TAGGED] * len(ids)))
    corpus, plain = read_corpus(tmp_path / "a.jsonl"), read_corpus(tmp_path / "b.jsonl")
    assert list(ids_in(corpus)) == ids
    assert content_hash(corpus) == content_hash(plain)
    assert plain.column_names == ["tokens", "ner_tags", "document", "file", "line"]
    assert set(ids_in(plain)) == set(document_names_in(plain)) == {None}


@pytest.mark.floors
def test_corpora_can_be_joined_and_read_again_and_a_documents_number_is_no_name():
    rows = ([TAGGED | {"id": 1, "doc_id": "x"}], [TAGGED | {"id": "1"}], [TAGGED])
    corpora = [read_corpus(datasets.Dataset.from_list(its)) for its in rows]
    again = read_corpus(datasets.concatenate_datasets(corpora))
    assert list(zip(ids_in(again), document_names_in(again), strict=True)) == [(1, "x"), ("1", None), (None, None)]
    assert list(document_names_in(read_corpus(corpora[2]))) == [None]
