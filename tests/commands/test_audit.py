import json
import re

import pandas as pd
import pytest

from ner_trainer import InputError, audit, evaluate
from ner_trainer.cli import main
from tests.support.sample import planted_records, write_json_lines


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A file with planted errors, its records, and the ids of the wrong ones."""
    records, wrong = planted_records()
    return write_json_lines(tmp_path_factory.mktemp("audit") / "planted.jsonl", records), records, wrong


@pytest.fixture(scope="module")
def findings(trained_model, planted):
    return audit(trained_model, planted[0], use_cpu=True)


def test_planted_errors_of_each_kind_come_first(findings, planted):
    _, records, wrong = planted
    assert {finding["id"] for finding in findings[: len(wrong)]} == wrong
    assert sorted(finding["line"] for finding in findings) == list(range(1, len(records) + 1))
    doubts = [finding["doubt"] for finding in findings]
    assert doubts == sorted(doubts, reverse=True)
    assert 0 <= doubts[-1] < 0.5 < doubts[len(wrong) - 1] <= 1


def test_a_finding_leads_to_its_record_and_shows_gold_and_predicted_entities(findings, planted):
    file, records, wrong = planted
    for finding in findings[: len(wrong)]:
        record = records[finding["line"] - 1]
        assert (finding["file"], finding["id"], finding["text"]) == (
            str(file),
            record["id"],
            " ".join(record["tokens"]),
        )
        gold, predicted = (
            [(e["start"], e["end"], e["label"]) for e in finding[side]] for side in ("gold", "predicted")
        )
        assert gold != predicted
        assert len(gold) == sum(tag.startswith("B-") for tag in record["ner_tags"])
        assert all(finding["text"][e["start"] : e["end"]] == e["text"] for e in finding["gold"] + finding["predicted"])
        assert all(0 < entity["probability"] <= 1 for entity in finding["predicted"])


def test_the_command_prints_what_the_function_returns_and_warns_of_training_data(
    trained_model, planted, findings, capfd
):
    assert main(["audit", str(trained_model), str(planted[0])]) == 0
    printed = capfd.readouterr()
    assert list(map(json.loads, printed.out.splitlines())) == findings
    assert "To audit training data, run `ner-trainer crossval`" in printed.err


def test_a_type_that_the_model_lacks_is_not_doubted(trained_model, planted):
    _, records, wrong = planted
    frame = pd.DataFrame([record for record in records if record["id"] not in wrong])
    renamed = audit(trained_model, frame, label_map={"PER": "PERSON"})
    assert any(entity["label"] == "PERSON" for finding in renamed for entity in finding["gold"])
    assert renamed[0]["doubt"] < 0.9


def test_a_misspelt_option_is_refused(trained_model, planted):
    with pytest.raises(InputError, match=r"audit\(\) has no option labelmap. Did you mean label_map"):
        audit(trained_model, planted[0], labelmap="A=B")


def test_what_corrections_confirm_or_replace_is_not_raised_again(trained_model, planted, findings, tmp_path):
    kept, taken = findings[:2]
    verdicts = [
        {"text": it["text"], "entities": [[e["start"], e["end"], e["label"]] for e in it[side]]}
        for it, side in ((kept, "gold"), (taken, "predicted"))
    ]
    corrections = write_json_lines(tmp_path / "reviewed.jsonl", verdicts)
    rest = [it for it in findings if it["text"] not in (kept["text"], taken["text"])]
    assert audit(trained_model, planted[0], corrections=corrections, use_cpu=True) == rest
    assert audit(trained_model, corrections, corrections=corrections, use_cpu=True) == []
    pages = []
    for options in ({}, {"corrections": corrections}):
        evaluate(trained_model, planted[0], report=tmp_path / "report.html", use_cpu=True, **options)
        pages.append(re.search(r'(?s)id="disputes".*?</table>', (tmp_path / "report.html").read_text())[0])
    assert [f":{kept['line']}<" in page for page in pages] == [True, False]


def test_an_entry_says_what_the_model_could_not_judge_and_what_nobody_labelled(trained_model):
    record = {"text": "Ada left Oslo in May", "entities": [[0, 3, "PER"], [17, 20, "DATE"]], "unlabelled": [[9, 13]]}
    [entry] = audit(trained_model, pd.DataFrame([record | {"unlabelled_types": ["ORG"]}]), use_cpu=True)
    assert [entity.get("judged") for entity in entry["gold"]] == [None, False]
    assert (entry["unlabelled"], entry["unlabelled_types"]) == ([[9, 13]], ["ORG"])
