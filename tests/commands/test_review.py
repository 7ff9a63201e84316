"""What `review` puts on its page, and what it refuses. test_review_page.py has the page in a browser."""

import io
import json
import re
import stat
import sys

import pytest

from ner_trainer import InputError, predict, review, suggest
from ner_trainer.cli import main
from ner_trainer.commands.review import MAX_CHARACTERS_OF_A_TEXT, MAX_TEXTS
from tests.support.sample import write_json_lines
from tests.test_privacy import work  # noqa: F401

ADA = {"text": "Ada left.", "entities": [[0, 3, "PER"]]}


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def content_of(page):
    return json.loads(re.search(r'id="content">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def audited(text, gold, predicted, start=0, **more):
    def entities(spans):
        return [{"start": start + a, "end": start + b, "label": name, **dict(rest)} for a, b, name, *rest in spans]

    return {"text": text, "text_start": start, "gold": entities(gold), "predicted": entities(predicted), **more}


def test_it_takes_predictions_and_suggestions(trained_model, page):
    texts = ["Mateo Elsworthy took the ferry to Lorvaine.", " ", "Mateo  Elsworthy took the ferry to Lorvaine.\n"]
    for records in (predict(trained_model, texts, use_cpu=True), suggest(trained_model, texts, count=1, use_cpu=True)):
        found = [[it["start"], it["end"], it["label"]] for it in records[0]["entities"]]
        types = ["X", *sorted({name for *_, name in found})]
        assert review(records, page, types="X") == {"output": str(page), "texts": 1, "types": types}
        assert [item["entities"] for item in content_of(page)["items"]] == [found]


def test_an_audit_shows_its_disputes_by_the_offsets_of_their_own_text(page):
    unjudged = ("judged", False)
    records = [
        audited("Ada left. ", [(0, 3, "LOC")], [(0, 3, "PER"), (4, 14, "ORG")], 500, unlabelled=[[504, 510]]),
        audited("Bo came.", [(0, 2, "NAME")], [(0, 2, "NAME")]),
        audited("Cy took Foo.", [(8, 11, "DRUG", unjudged)], [(0, 2, "PER"), (8, 11, "ORG")]),
        audited("Foo helps.", [(0, 3, "DRUG", unjudged)], [(0, 3, "ORG")]),
        audited("Bank of Oslo", [(0, 12, "ORG"), (8, 12, "LOC", unjudged)], [(0, 12, "PER")]),
    ]
    assert review(records, page)["types"] == ["DRUG", "LOC", "NAME", "ORG", "PER"]
    first, second, third = content_of(page)["items"]
    assert (first["entities"], first["model"]) == ([[0, 3, "LOC"]], [[0, 3, "PER"], [4, 9, "ORG"]])
    assert first["unlabelled"] == [[4, 10]]
    assert second["model"] == [[0, 2, "PER"], [8, 11, "DRUG"]]
    assert third["model"] == [[0, 12, "PER"], [8, 12, "LOC"]]


def test_the_page_asks_for_nothing_from_elsewhere(page):
    review([ADA], page)
    text = page.read_text(encoding="utf-8")
    assert "default-src 'none'" in text
    assert not re.search(r"https?:|\bsrc=|<link|url\(|@import", text)


@pytest.mark.parametrize(
    ("records", "types", "message"),
    [
        ([], None, "it has no text"),
        ([{"text": "Ada", "entities": []}], None, "--types PER,LOC"),
        ([ADA], "per", "Spell them alike"),
        ([ADA], "B-PER", "not tags"),
        ([ADA], "PER;LOC", "between commas"),
        ([ADA, {"text": "Bo", "label": []}], None, 'item 2: this record has no "text" with its "entities"'),
        ([ADA | {"Comments": []}], None, "takes the JSON Lines of sample"),
        ([ADA | {"text": "A"}], None, "item 1: the span 0 to 3 ends beyond"),
        ([ADA | {"ner_trainer_record": 2}], None, "Upgrade"),
        ([audited("Ada", [], [])], "PER", "the model agrees with every label"),
        ([ADA | {"text": "Ada " * MAX_CHARACTERS_OF_A_TEXT}], None, "Draw passages of it"),
        (iter(lambda: ADA, None), None, f"head -n {MAX_TEXTS}`"),
        (({"text": f"{n} {'a' * 99_000}", "entities": []} for n in range(10**6)), "PER", "head -n 101`"),
        ("nowhere.jsonl", None, "There is no file"),
        (ADA, None, "cannot read a dict"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(page, records, types, message):
    with pytest.raises(InputError, match=message):
        review(records, page, types=types)
    assert not page.exists()


def test_it_replaces_only_its_own_pages(page, tmp_path):
    review([ADA], page)
    first = content_of(page)["id"]
    review([ADA], page, types=["LOC"])
    assert (content_of(page)["id"], content_of(page)["types"]) == (first, ["LOC", "PER"])
    page.write_text("<!doctype html><title>Mine</title>")
    for target, message in ((page, "did not write"), (tmp_path / "page.jsonl", "End its name in .html")):
        with pytest.raises(InputError, match=message):
            review([ADA], target)
    assert "Mine" in page.read_text()


@pytest.mark.parametrize("mode", [0o644, 0o600])
def test_the_page_is_as_private_as_its_source(work, mode):  # noqa: F811
    write_json_lines(work / "picks.jsonl", [ADA]).chmod(mode)
    assert main(["review", "picks.jsonl", "--out", "page.html"]) == 0
    assert stat.S_IMODE((work / "page.html").stat().st_mode) == mode


def test_the_command_reads_a_pipe_and_refuses_raw_text(page, monkeypatch, capsys):
    for text, status in (("Ada left.\n", 2), (json.dumps(ADA) + "\n", 0)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        assert main(["review", "-", "--out", str(page)]) == status
    assert "run `ner-trainer sample`" in capsys.readouterr().err
    assert content_of(page)["items"][0]["text"] == ADA["text"]
