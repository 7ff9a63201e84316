"""Pairs of texts, with scores or negatives, from every kind of table."""

import gzip
import json
import random
import re
from contextlib import suppress
from pathlib import Path

import datasets
import openpyxl
import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.data.corpus import content_hash
from ner_trainer.data.read import read_records
from ner_trainer.data.records import Findings, ReadOptions
from ner_trainer.data.splits import load_splits
from ner_trainer.data.unlabelled import read_text_pairs
from ner_trainer.tasks.pairs.task import score_range

A, B, C, D = "A boat leaves.", "A ship departs now.", "Rain fell today.", "Cats nap all day."
SCORED = [(A, B, 4.5), (C, D, 0.0)]
BINARY = [(A, B, 1.0), (C, D, 0.0)]
UNSCORED = [(A, B), (C, D)]


def rows_of(corpus):
    return [
        tuple(row[name] for name in row if name in ("sentence1", "sentence2", "score", "negatives")) for row in corpus
    ]


def filled(content):
    return re.sub(r"\$([A-D])", lambda match: globals()[match[1]], content)


@pytest.fixture
def pairs(tmp_path):
    def read_content(content, name="data.csv", **settings):
        (tmp_path / name).write_text(filled(content), encoding="utf-8")
        return rows_of(read_corpus(tmp_path / name, task="pairs", **settings))

    return read_content


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Sentence 1,Sentence 2,Label\n$A,$B,4.5\n\n$C,$D,0\n", SCORED),
        ("My pairs, May\n\nid,score,text_b,text_a,remark\n7,4.5,$B,$A,not so sure\n9,0,$D,$C,quite so\n", SCORED),
        (",sentA,sentB,score\n0,$A,$B,4.5\n1,$C,$D,0\n", SCORED),
        ("sep=,\nMy pairs\n$A,$B,4.5\n$C,$D,0\n", SCORED),
        ("$A;$B;4,5\n$C;$D;0,0\n", SCORED),
        ("news\tMSR\t2012\t0001\t4.500\t$A\t$B\nforum\tdeft\t2014\t0004\t0.000\t$C\t$D\tits source\tsame\n", SCORED),
        ("pair_ID\tsentence_A\tsentence_B\trelatedness_score\tlabel\n1\t$A\t$B\t4.5\tYES\n2\t$C\t$D\t0\tNO\n", SCORED),
        ("id,qid1,qid2,question1,question2,is_duplicate\n0,1,2,$A,$B,TRUE\n1,3,4,$C,$D,false\n", BINARY),
        ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t70\t71\t$A\t$B\n0\t72\t73\t$C\t$D\n", BINARY),
        ('{"text1": "$A", "text2": "$B", "label": true}\n{"text1": "$C", "text2": "$D", "label": 0}', BINARY),
        ("anchor,positive\n$A,$B\n$C,$D\n", UNSCORED),
        ("id,answer,question,\n1,$B,$A,\n2,$D,$C,\n", UNSCORED),
        ("0,1,2\n$A,$B,4.5\n$C,$D,0\n", SCORED),
        ("$A;$B;4,5 %\n$C;$D;0%\n", SCORED),
        ('[{"query": "$A", "passage": "$B"}, {"query": "$C", "passage": "$D"}]', UNSCORED),
        ("tiger,cat,7.35\nquestion,answer,8.5\n", [("tiger", "cat", 7.35), ("question", "answer", 8.5)]),
        ('text1,text2\nNA,null\n"Yes, ""we""\ncan", 007\n', [("NA", "null"), ('Yes, "we"\ncan', "007")]),
        ("Well, yes\tOh, no\nSo, then\tAh, well\n", [("Well, yes", "Oh, no"), ("So, then", "Ah, well")]),
    ],
)  # fmt: skip
def test_columns_are_found(pairs, content, expected):
    assert pairs(content) == expected


@pytest.mark.parametrize(
    ("content", "texts", "score", "expected"),
    [
        (",0,1,2\n0,$A,$B,4.5\n1,$C,$D,0\n", "2,3", "4", SCORED),
        ("satz,vergleich,score\n$A,$B,4.5\n$C,$D,0\n", "satz,vergleich", None, SCORED),
        ("4.5|$A|$B\n0|$C|$D\n", "2,3", "1", SCORED),
        ("p-1,$A,$B,4.5\np-2,$C,$D,0\n", "2,3", "4", SCORED),
        ("id,answer,question,topic\n1,$B,$A,sea\n2,$D,$C,home\n", None, "none", UNSCORED),
        ("english,german\n$A,$B\n$C,$D\n", "1,2", None, UNSCORED),
        ("1\t$A\t$B\n2\t$C\t$D\n", "2,3", "none", UNSCORED),
        ("anchor,positive,other\n$A,$B,$C\n$C,$D,$A\n", None, "none", UNSCORED),
        ("$A,$B,$C\n$C,$D,$A\n", "1,2", None, UNSCORED),
        ('{"a": "$A", "b": "$B", "by": {"score": 4.5}}', None, "by.score", SCORED[:1]),
    ],
)
def test_columns_that_no_name_or_order_explains_need_an_option(pairs, content, texts, score, expected):
    with pytest.raises(InputError, match="--text_column_name" if texts else "--label_column_name"):
        pairs(content)
    assert pairs(content, text_column_name=texts, label_column_name=score) == expected


def test_a_column_named_text_is_not_read_alone_beside_another_text(pairs):
    assert pairs("text,topic\n$A,sea\n", label_column_name="none") == [(A,)]
    with pytest.raises(InputError, match="--text_column_name"):
        pairs("text,paraphrase\n$A,$B\n", label_column_name="none")


@pytest.mark.floors
def test_every_container_reads_and_hashes_alike(tmp_path):
    dataset = datasets.Dataset.from_list([dict(zip(("a", "b", "score"), row, strict=True)) for row in SCORED])
    dataset.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(filled("$A,$B,4.50\r\n$C,$D,0\r\n").encode("utf-16")))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, SCORED)))
    book = openpyxl.Workbook()
    for row in SCORED:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    corpora = [read_corpus(source, task="pairs") for source in (dataset, *tmp_path.glob("a.*"))]
    assert list(map(rows_of, corpora)) == [SCORED] * 5
    assert len(set(map(content_hash, corpora))) == 1
    assert content_hash(corpora[0]) != content_hash(read_corpus(dataset.remove_columns("score"), task="pairs"))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("negative_1,anchor,positive,negative_2\n$C,$A,$B,$D\n,$C,$D,$A\n", {}),
        ("sent0,sent1,hard_neg\n$A,$B,\"['$C', '$D']\"\n$C,$D,$A\n", {}),
        ('{"query": "$A", "pos": ["$B"], "neg": ["$C", "$D"]}\n{"query": "$C", "pos": "$D", "neg": "$A"}', {}),
        ("$A,$B,$C,$D\n$C,$D,$A,\n$A,,$C,$D\n", {"text_column_name": "1,2,3,4", "on_bad_rows": "skip"}),
    ],
)
def test_negatives_are_columns_or_lists(tmp_path, content, settings):
    (tmp_path / "a").write_text(filled(content))
    corpus = read_corpus(tmp_path / "a", task="pairs", **settings)
    assert [(row["sentence1"], row["sentence2"], row["negatives"]) for row in corpus] == [(A, B, [C, D]), (C, D, [A])]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ('Text\n$A\n"Well, yes"\n', {}),
        ("sentence\n$A\nWell, yes\n", {}),
        ('{"id": 1, "text": "$A"}\n{"id": 2, "text": "Well, yes"}', {}),
        ("$A\n\nWell, yes\n", {"format": "lines"}),
        ("title;body\n$B;$A\n$C;Well, yes\n", {"text_column_name": "body"}),
    ],
)
def test_one_column_is_single_texts(pairs, content, settings):
    assert pairs(content, **settings) == [(A,), ("Well, yes",)]


@pytest.mark.parametrize("asked", [{"format": "lines"}, {"text_column_name": "body"}])
def test_single_texts_are_validated_on_pairs(tmp_path, asked):
    (tmp_path / "a").write_text(filled("body\n$A\n"))
    (tmp_path / "b").write_text(filled("anchor,positive\n$A,$B\n$C,$D\n"))
    splits = load_splits(
        TrainConfig(task="pairs", train_file=tmp_path / "a", validation_file=tmp_path / "b", **asked), {}
    )
    assert (rows_of(splits["train"])[-1], rows_of(splits["validation"])) == ((A,), UNSCORED)


def test_options_overrule_the_columns_that_are_found(pairs):
    content = "anchor,positive,negative,year\n$B,$A,x y,4.5\n$D,$C,y z,0\n"
    assert pairs(content, text_column_name="positive,anchor", label_column_name="year") == SCORED
    assert pairs(content, text_column_name="2,1", label_column_name="none") == UNSCORED
    assert [row[2] for row in pairs("$A,$B,2\n$C,$D,0\n$A,$D,1\n", label_column_name="3")] == [2, 0, 1]
    for settings in ({"text_column_name": "anchor,anchor"}, {"text_column_name": "anchor,other"}):
        with pytest.raises(InputError, match="--text_column_name"):
            pairs(content, **settings)
    with pytest.raises(InputError, match='no column "grade"'):
        pairs(content, text_column_name="1,2", label_column_name="grade")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("anchor,positive,negative,score\n$A,$B,rain,1\n", "goes with exactly two texts"),
        ("$A\n$B\n", "--format lines"),
        ("text,label\n$A,1\n$B,0\n", "no two columns"),
        ("$A,$B,$C\n$B,$C,$D\n", "--text_column_name 1,2"),
        ("premise,hypothesis,label\n$A,$B,entailment\n$C,$D,neutral\n", '"label" holds classes ("entailment"'),
        ("$A,$B,entailment\n$C,$D,neutral\n", '"3" holds classes'),
        ("premise,hypothesis,label\n$A,$B,0\n$C,$D,2\n$A,$D,1\n", "may number classes"),
        ("premise,hypothesis,label\n$A,$B,0\n$C,$D,1\n", "may number classes"),
        ("$A,$B,0\n$C,$D,2\n$A,$D,1\n", "may number classes"),
        ("a,b,relation\n$A,$B,entailment\n$C,$D,neutral\n", '"relation" may say which pairs belong'),
        ("$A,$B,4,5\n$C,$D,0,2\n", "--text_column_name 1,2"),
        ("a,b,label,rating\n$A,$B,1,5\n", '"label" and "rating" may be the scores'),
        ("a,,b\n$A,1,$B\n$C,0,$D\n", "--label_column_name 2"),
        ("a,b,score\n$A,$B,\n", "has no score"),
        ("".join(f"$A,$B,{n}\n" for n in range(40)), "may number the rows"),
        ('id,text,score\n1,"$A\n$B",1\n', "line break divides two texts in one cell, give each a column"),
        ("a,b,dissimilarity\n$A,$B,0.1\n", "--label_column_name dissimilarity"),
        ("a,b,valid\n" + "$A,$B,1\n$C,$D,0\n" * 5, "--label_column_name valid"),
        ("question,answer,year\n$A,$B,1999\n", "--label_column_name none"),
        ("a,b,score\n$A,$B,4.5\n$C,$D,nan\n$C,$D,1\n", 'line 3: the score "nan" is not a number'),
        ("a,b\n$A,$B\nWell, yes,$D\n", "line 3: 3 cells under 2 columns"),
        ("a,b\n$A,$B\n,$D\n", "line 3: a text is missing"),
        ('{"query": "$A", "pos": ["$B", "$C"]}', "is not one text"),
        ("a,b,score\n", "holds no pairs"),
        ("Ada B-PER\nleft O\n", "--task ner"),
        ("Ada\tB-PER\nleft\tO\n", "--task ner"),
        ("text,labels\nAda left,B-PER O\n", "--task ner"),
        ("Ada left,1 0\nIt is,0 0\n", "--task ner"),
        ('{"tokens": ["Ada"], "ner_tags": ["B-PER"]}', "--task ner"),
        ('{"text": "Ada left", "label": [[0, 3, "PER"]]}', "--task ner"),
    ],
)
def test_what_could_be_misread_is_refused(pairs, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(content)


@pytest.mark.parametrize(
    "content", ["$A,$B,4.5\n$C,$D,0\n", "sentence1,sentence2,label\n$A,$B,1\n$C,$D,0\n", "anchor\tpositive\n$A\t$B\n"]
)
def test_pairs_read_as_ner_name_the_task(read, content):
    with pytest.raises(InputError, match="--task pairs"):
        read(filled(content), on_bad_rows="skip")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ann", "T1\tLOC 0 8\tNew York\nT2\tLOC 4 13\tYork City\nT3\tLOC 0 13\tNew York City\n"),
        ("a.conllu", "".join(f"{n}\tword{n}\tlemma{n}\tX\t_\t_\t0\tdep\t_\t_\n" for n in range(1, 9))),
        ("a.jsonl", '{"title": "A long day", "text": "Ada left us", "label": [[0, 90, "PER"]]}\n' * 3),
        ("a.tsv", "Ada\tNNP\nleft\tVBD\nearly\tRB\n"),
    ],
)
def test_other_files_are_not_said_to_be_pairs(read, tmp_path, name, content):
    (tmp_path / "a.txt").write_text("New York City")
    with pytest.raises(InputError) as refusal:
        read(content, name)
    assert "--task pairs" not in str(refusal.value)


@pytest.mark.floors
def test_class_labels_are_scores_only_if_they_rise_with_likeness():
    def labelled(*names):
        dataset = datasets.Dataset.from_dict({"text1": [A, C], "text2": [B, D], "label": [1, 0]})
        return dataset.cast_column("label", datasets.ClassLabel(names=list(names)))

    assert rows_of(read_corpus(labelled("not_equivalent", "equivalent"), task="pairs")) == BINARY
    for names in (("entailment", "not_entailment"), ("entailment", "neutral", "contradiction")):
        with pytest.raises(InputError, match="holds classes"):
            read_corpus(labelled(*names), task="pairs", label_column_name="label")


def test_scores_that_begin_after_the_first_records_are_not_dropped_in_silence(pairs, caplog):
    pairs('{"a": "$A", "b": "$B"}\n' * 500 + '{"a": "$C", "b": "$D", "score": 0}')
    assert 'line 501: "score", ignored' in caplog.text


def test_faults_are_reported_together_or_skipped(pairs):
    content = "a,b,score\n$A,$B,4.5\n$A,,1\n$A,$B,\n$C,$D,0\n"
    with pytest.raises(InputError, match=r"(?s)2 faults.*line 3.*line 4"):
        pairs(content)
    assert pairs(content, on_bad_rows="skip") == SCORED


def test_splits_may_differ_in_having_scores_but_the_files_of_one_may_not(tmp_path, caplog):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "train.csv").write_text(filled("$A,$B\n$C,$D\n"))
    (folder / "dev.csv").write_text(filled("$A,$D,1\n$B,$A,4.5\n"))
    config = TrainConfig(task="pairs", train_file=folder)
    splits = load_splits(config, {})
    assert (rows_of(splits["train"]), rows_of(splits["validation"])) == (UNSCORED, [(A, D, 1), (B, A, 4.5)])
    assert re.search(r"pairs that are in two splits: 1.*dev.csv, line 2.*train.csv, line 1", caplog.text)
    assert "two ways" not in caplog.text
    (folder / "train2.csv").write_text(filled("$A,$C,1\n"))
    with pytest.raises(InputError, match=r"train2.csv has scores and .*train.csv has none"):
        load_splits(config, {})


@pytest.mark.floors
def test_a_hub_split_with_secret_labels_is_left_out(tmp_path):
    for split, labels in (("train", [4.5, 0.0]), ("validation", [1.0, -1.0]), ("test", [-1.0, -1.0])):
        dataset = datasets.Dataset.from_dict({"sentence1": [A, C], "sentence2": [B, D], "label": labels})
        dataset.to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    assert list(load_splits(TrainConfig(task="pairs", dataset_name=str(tmp_path)), {})) == ["train", "validation"]


def test_swapped_duplicates_are_held_out_together():
    left, right = ([f"{word} {number}" for number in range(100)] for word in ("left", "right"))
    dataset = datasets.Dataset.from_dict({"anchor": left + right, "positive": right + [text.upper() for text in left]})
    splits = load_splits(TrainConfig(task="pairs"), {"train": dataset}).values()
    assert [len(split) / len({text.split()[1] for text in split["sentence1"]}) for split in splits] == [2, 2, 2]
    assert sum(map(len, splits)) == 200


def test_texts_to_predict_ignore_scores_and_stop_at_a_fault(tmp_path):
    (tmp_path / "a.csv").write_text(filled("a,b,label\n$A,$B,entailment\n$C,$D,\n$A\n$B,$C,neutral\n"))
    stream = read_text_pairs(tmp_path / "a.csv", ReadOptions())
    assert [next(stream)[0][:2], next(stream)[0][:2]] == UNSCORED
    with pytest.raises(InputError, match="line 4"):
        next(stream)


def test_damaged_files_give_pairs_or_our_own_error(tmp_path):
    seeds = ["a,b,score\n$A,$B,4.5\n$C,$D,0\n", "0\t$A\t$B\t1\n1\t$C\t$D\t0\n", '[["$A", "$B", 1], ["$C", "$D", 0]]']
    seeds += ['{"a": "$A", "b": "$B", "label": 1}\n' * 2]
    pieces = ["", ",", "\t", "\n", '"', "[", "]", "{}", "null", "1e999", "\\ud83d", "\0", "9" * 5000, "\xe9"]
    chance, path = random.Random(0), tmp_path / "a.txt"
    for _ in range(1500):
        parts = re.split(r"(\W)", chance.choice(seeds).replace("$", "_"))
        for _ in range(chance.randint(1, 4)):
            parts[chance.randrange(len(parts))] = chance.choice(pieces)
        path.write_text(filled("".join(parts).replace("_", "$")), encoding="utf-8")
        with suppress(InputError):
            for pair in read_records([path], "a", ReadOptions(task="pairs"), Findings()):
                assert pair.sentence1.strip().encode()
                assert pair.sentence2.strip().encode()


def scored(*scores):
    columns = {"a": [A] * len(scores), "b": [B] * len(scores), "score": scores}
    return read_corpus(datasets.Dataset.from_dict(columns), task="pairs")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((0.6, 0.9), (0, 1)), ((-0.4, 0.9), (-1, 1)), ((0, 4.5), (0, 5)), ((1, 4.8), (1, 5)), ((0, 4), (0, 4)),
     ((0.2, 9.8), (0, 10)), ((3, 97), (0, 100))],
)  # fmt: skip
def test_a_usual_scale_is_inferred_without_a_warning(scores, expected, caplog):
    assert score_range(scored(*scores), None) == expected
    assert not caplog.text


def test_any_other_scale_is_the_observed_one_with_a_warning(caplog):
    assert score_range(scored(-3, 250), None) == (-3, 250)
    assert score_range(scored(*[0, 5] * 200, 50), None) == (0, 50)
    assert "to 50 (the data set, line 401)" in caplog.text


def test_a_stated_scale_is_checked():
    assert score_range(scored(1, 4), "0, 5") == (0, 5)
    for scores, stated, message in [
        ((1, 6), "0,5", "line 2: the score 6 is outside"),
        ((1, 4), "5,0", "as in 0,5"),
        ((1, 4), "5", "as in 0,5"),
        ((1, 1), None, "--label_column_name none"),
    ]:
        with pytest.raises(InputError, match=message):
            score_range(scored(*scores), stated)


def test_a_blank_row_in_a_column_of_single_texts_is_skipped(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"Ada, of London"\n""\n  \nBob left.\n')
    assert rows_of(read_corpus(tmp_path / "a.csv", task="pairs")) == [("Ada, of London",), ("Bob left.",)]


def test_the_advice_names_the_likeliest_score_inside_an_object():
    with pytest.raises(InputError, match=r"--label_column_name annotation\.similarity"):
        read_corpus(Path(__file__).parents[1] / "cases/pairs-nested-score/input.json", task="pairs")
