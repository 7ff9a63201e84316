"""Texts that occur twice: leaks, stray conflicts, and sources that label the same documents differently."""

import json
from pathlib import Path

import pytest

from ner_trainer import InputError, TrainConfig, check
from ner_trainer.data.records import TWO_LABELLINGS
from ner_trainer.data.splits import read_splits


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled(numbers, other=(), **keys):
    """Label a sentence for each number, as ORG for those in `other` and else as PER."""
    return [
        {"text": f"Ada sold {number} boats.", "label": [[0, 3, "ORG" if number in other else "PER"]], **keys}
        for number in numbers
    ]


def write(files):
    for name, records in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return list(files)


def as_document(records):
    starts = [sum(len(record["text"]) + 1 for record in records[:at]) for at in range(len(records))]
    spans = [[start, start + 3, record["label"][0][2]] for start, record in zip(starts, records, strict=True)]
    return {"text": "\n".join(record["text"] for record in records), "label": spans}


def warnings_of(*sources, **options):
    return {finding["kind"]: finding["count"] for finding in check(*sources, **options)["warnings"]}


ALL, TENTH = range(100), range(0, 1000, 10)
DOCUMENTS = [as_document(labelled(range(start, start + 30))) for start in range(0, 300, 30)]
DISAGREEING = {
    "annotators": {"a.jsonl": labelled(ALL), "b.jsonl": labelled(reversed(ALL), TENTH)},
    "one correction in a copy": {"a.jsonl": labelled(ALL), "b.jsonl": labelled(ALL, [7])},
    "corrections": {"a.jsonl": labelled(ALL), "b.jsonl": labelled([3, 50, 9], ALL)},
    "a shared sample": {"a.jsonl": labelled(range(300)), "b.jsonl": labelled(range(270, 570), TENTH)},
    "seven annotators": {f"{n}.jsonl": labelled(ALL, [n]) for n in range(7)},
    "one export": {"a.jsonl": labelled(ALL) + labelled(ALL, TENTH)},
    "a sample in one export": {
        "a.jsonl": labelled(range(300), annotator="ann") + labelled(range(270, 570), TENTH, annotator="bo")
    },
    "a document twice": {"a.jsonl": [*DOCUMENTS, as_document(labelled(range(30), [7]))]},
    "folders of short texts": {f"{who}/{n}.jsonl": labelled([n], [4] * (who == "b")) for who in "ab" for n in range(9)},
}


@pytest.mark.parametrize("case", DISAGREEING)
def test_sources_that_disagree_are_refused_and_cannot_be_skipped(case):
    names = write(DISAGREEING[case])
    with pytest.raises(InputError, match=r"Two sources label the same .* at \S+, line \d+.* and \S+, line \d+"):
        read_splits(TrainConfig(train_file=names, on_bad_rows="skip"), {})
    report = check(".", on_bad_rows="skip")
    assert (report["ok"], [fault["kind"] for fault in report["faults"]]) == (False, [TWO_LABELLINGS])


def test_the_refusal_names_both_places_and_its_advice_works():
    names = write(DISAGREEING["corrections"])
    [fault] = check(*names)["faults"][0]["examples"]
    assert "same 3 sentences, 3 of them differently, as at a.jsonl, line 4 and b.jsonl, line 1" in fault["message"]
    assert len(read_splits(TrainConfig(train_file=names), {}, begun=True)["train"]) == 103
    write({"a.jsonl": labelled(number for number in ALL if number not in (3, 50, 9))})
    assert len(read_splits(TrainConfig(train_file=names), {})["train"]) == 100


AGREEING = {
    "strays": {"a.jsonl": labelled(ALL) + labelled([1, 2], ALL), "b.jsonl": labelled(range(97, 200), [97, 98])},
    "equal copies": {"a.jsonl": labelled(ALL), "b.jsonl": labelled(ALL)},
    "forms": {f"{n}.jsonl": labelled([*range(40), 100 + n], [n] * (n in (2, 5))) for n in range(8)},
    "a model and a person": {"a.jsonl": labelled(ALL, ALL, by_model=True), "b.jsonl": labelled(ALL)},
    "a test file inside training": {"train.jsonl": labelled(ALL), "test.jsonl": labelled(range(20), [7])},
    "a test file that overlaps": {"train.jsonl": labelled(ALL), "test.jsonl": labelled(range(70, 130), TENTH)},
}


@pytest.mark.parametrize("case", AGREEING)
def test_stray_conflicts_are_not_refused(case):
    write(AGREEING[case])
    assert check(".")["faults"] == []


def test_another_annotators_labels_of_the_training_data_are_no_test_file():
    train, test = write(DISAGREEING["annotators"])
    with pytest.raises(InputError, match="Two sources"):
        read_splits(TrainConfig(train_file=train, test_file=test), {})


def test_labels_are_compared_by_characters():
    raw = [{"text": f"Ada-led crew {n}", "label": [[0, 7, "PER"]]} for n in range(5)]
    words = [{"tokens": ["Ada", "-led", "crew", str(n)], "ner_tags": ["B-PER", "I-PER", "O", "O"]} for n in range(5)]
    assert check(*write({"a.jsonl": raw, "b.jsonl": words}))["ok"]
    shorter = [record | {"label": [[0, 3, "PER"]]} for record in raw]
    assert not check(*write({"a.jsonl": shorter, "b.jsonl": words}))["ok"]


def test_two_scores_for_the_same_pairs_are_refused_but_two_targets_and_two_scales_are_not():
    def scored(top):
        return [{"sentence1": f"A boat {n}", "sentence2": "A ship", "score": top * n / 10} for n in range(10)]

    assert not check(*write({"a.jsonl": scored(5), "b.jsonl": scored(4)}), task="pairs")["ok"]
    assert check(*write({"train.jsonl": scored(5), "dev.jsonl": scored(1)}), task="pairs")["ok"]
    targets = {f"{word}.jsonl": [{"source": f"Boot {n}", "target": word} for n in ALL] for word in ("boat", "ship")}
    assert check(*write(targets), task="text2text")["ok"]


@pytest.mark.parametrize(
    ("task", "record", "copy"),
    [
        ("ner", {"text": "Ada left\nOslo.", "label": []}, {"text": "ADA  left oslo .", "label": []}),
        ("pairs", {"sentence1": "A boat", "sentence2": "A ship"}, {"sentence1": "a  ship", "sentence2": "A BOAT"}),
        ("text2text", {"source": "Große Boote", "target": "a"}, {"source": "GROSSE  BOOTE", "target": "a"}),
    ],
)
def test_a_leak_is_found_whatever_the_case_and_spacing(task, record, copy):
    found = warnings_of(*write({"train.jsonl": [record], "test.jsonl": [copy]}), task=task)
    assert [count for kind, count in found.items() if "in two" in kind] == [1]


@pytest.mark.parametrize(("label", "conflicts"), [([], None), ([[5, 7, "LOC"]], None), ([[5, 7, "ORG"]], 1)])
def test_case_may_unmake_a_name_but_not_change_its_type(label, conflicts):
    records = [{"text": "Tell US", "label": [[5, 7, "LOC"]]}, {"text": "Tell us", "label": label}]
    assert warnings_of(*write({"a.jsonl": records})).get("sentences labelled in two ways") == conflicts
