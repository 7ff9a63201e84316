"""Entities that are listed by their text, without offsets."""

import json
import unicodedata

import pandas
import pytest
from datasets import Dataset

from ner_trainer import InputError, check, convert, read_corpus
from ner_trainer.data.formats.mentions import NOT_IN_TEXT
from ner_trainer.data.formats.objects import HEAD_RECORDS

TEXT, READ = "Ada Quill left Oslo.", "[Ada Quill](PER) left [Oslo](LOC) ."
BY_TYPE = {"PER": ["Ada Quill"], "LOC": ["Oslo"]}


def extraction(text, name, *interval):
    at = dict(zip(("start_pos", "end_pos"), interval, strict=False))
    return {"extraction_class": name, "extraction_text": text, "char_interval": at or None}


# Each form of a record with entities, and of one without.
FORMS = {
    "by type": ({"text": TEXT, "entities": BY_TYPE}, {"text": "It rained", "entities": {"PER": []}}),
    "pairs": ({"text": TEXT, "label": [["Ada Quill", "PER"], ["Oslo", "LOC"]]}, {"text": "It rained", "label": []}),
    "objects": (
        {"sentence": TEXT, "mentions": [{"text": "Ada Quill", "label": "PER"}, {"entity": "Oslo", "type": "LOC"}]},
        {"sentence": "It rained", "mentions": []},
    ),
    "gliner2": (
        {"input": TEXT, "output": {"entities": BY_TYPE, "entity_descriptions": {"PER": "A person"}}},
        {"input": "It rained", "output": {"entities": {}}},
    ),
    "langextract": (
        {"extractions": [extraction("Ada Quill", "PER", 0, 9), extraction("Oslo", "LOC")], "text": TEXT},
        {"extractions": [], "text": "It rained"},
    ),
}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_however_it_is_saved(read, read_path, tmp_path, form):
    full, empty = FORMS[form]
    records, expected = [empty, full], f"It rained / {READ}"
    assert str(read(json.dumps(records, indent=2))) == expected
    assert {str(read(lines(*records), format=name)) for name in ("mentions", "jsonl")} == {expected}
    assert str(read(pandas.DataFrame(records).to_csv(index=False), "data.csv")) == expected
    Dataset.from_list([full, empty]).to_parquet(tmp_path / "data.parquet")
    assert str(read_path(tmp_path / "data.parquet")) == f"{READ} / It rained"
    assert str(read(lines(empty))) == "It rained"
    late = read(lines(*[empty] * (HEAD_RECORDS + 1), full))
    assert str(late).endswith(READ)
    assert {sentence.by_model for sentence in late.sentences} == {form == "langextract" or None}


@pytest.mark.parametrize(
    ("text", "mentions", "expected"),
    [
        ("Ada met Adam , ada and Ada", {"PER": ["Ada"]}, "[Ada](PER) met Adam , ada and [Ada](PER)"),
        ("Oslo Bank left Oslo", {"LOC": ["Oslo"], "ORG": ["Oslo Bank"]}, "[Oslo Bank](ORG) left [Oslo](LOC)"),
        ("Ada's Oslo-based firm", {"PER": ["Ada"], "LOC": ["Oslo"]}, "[Ada](PER) 's [Oslo](LOC) -based firm"),
        ("Don said : Don't take 3.5 , take 3", {"X": ["Don", "3"]}, "[Don](X) said : Don't take 3.5 , take [3](X)"),
        ("to a@b.org", {"E-MAIL": ["a@b.org"]}, "to [a@b.org](E-MAIL)"),
        ("in Port\nElm", {"LOC": [" Port Elm"]}, "in [Port Elm](LOC)"),
        ("😀 Zoe\u0308 met Zoë", {"PER": ["Zoë"], "X": ["Zoe"]}, "😀 [Zoë](PER) met [Zoë](PER)"),
        ("Zoë left", {"PER": [unicodedata.normalize("NFD", "Zoë")]}, "[Zoë](PER) left"),
        ("我在北京住", {"LOC": ["北京"]}, "我 在 [北 京](LOC) 住"),
        ("서울에 갔다", {"LOC": ["서울"]}, "[서울](LOC) 에 갔다"),
    ],
)
def test_a_mention_stands_wherever_it_is_whole_words(read, text, mentions, expected):
    assert str(read(lines({"text": text, "entities": mentions}))) == expected


def test_mentions_that_the_text_lacks_are_counted_and_those_inside_longer_ones_are_not(tmp_path):
    mentions = {"PER": ["Ada Quill", "Ada", "Jon", ""], "LOC": ["Osl", "OSLO"]}
    (path := tmp_path / "data.jsonl").write_text(lines({"text": TEXT, "entities": mentions}))
    [finding] = [finding for finding in check(path)["warnings"] if finding["kind"] == NOT_IN_TEXT]
    assert finding["count"] == 4
    assert 'line 1: "Jon", left out' in finding["examples"][1]["message"]


def test_overlaps_are_kept_on_request(read):
    content = lines({"text": "Oslo Bank", "entities": {"LOC": ["Oslo"], "ORG": ["Oslo Bank", "Oslo"]}})
    assert set(read(content, on_overlap="keep").entities[0][1]) == {(0, 2, "ORG"), (0, 1, "LOC"), (0, 1, "ORG")}
    assert str(read(content)) == "[Oslo Bank](ORG)"


def test_one_string_under_two_types_is_a_fault_unless_the_types_are_merged_or_aligned(read):
    text = "Jordan left Jordan"
    content = lines({"text": text, "entities": {"PER": ["Jordan"], "LOC": ["Jordan"]}})
    with pytest.raises(InputError, match=r'"Jordan" is listed as "LOC" and as "PER"\. Keep one type'):
        read(content, on_overlap="longest")
    for label_map in ("LOC=PER", "LOC=O"):
        assert str(read(content, label_map=label_map)) == "[Jordan](PER) left [Jordan](PER)"
    aligned = [extraction("Jordan", "PER", 0, 6), extraction("Jordan", "LOC", 12, 18)]
    assert str(read(lines({"text": text, "extractions": aligned}))) == "[Jordan](PER) left [Jordan](LOC)"


def test_an_interval_counts_only_if_it_covers_the_mention(read):
    found = [
        extraction("may", "DATE", 3, 6),
        extraction("Oslo", "LOC", 7, 10),
        extraction("Ada Quill", "PER", 7, 10),
        extraction("Tarn", "LOC", None, None),
    ]
    result = read(lines({"text": "In May Ada may leave Oslo for Tarn", "extractions": found}))
    assert str(result) == "In [May](DATE) Ada may leave [Oslo](LOC) for [Tarn](LOC)"
    assert result.warnings[NOT_IN_TEXT] == 1


def test_whose_labels_they_are_can_be_stated(read, read_path, tmp_path):
    by_type, extracted = FORMS["by type"][0], FORMS["langextract"][0]
    assert read(lines(by_type | {"by_model": True})).sentences[0].by_model
    assert not read(lines(extracted | {"by_model": False})).sentences[0].by_model
    (path := tmp_path / "extracted.jsonl").write_text(lines(extracted))
    convert(path, tmp_path / "reviewed.jsonl", reviewed=True)
    assert not read_path(tmp_path / "reviewed.jsonl").sentences[0].by_model


def test_gliner2s_records_for_other_tasks_are_left_out(read):
    other = {"text": "Jon left", "schema": {"classifications": [{"task": "mood"}]}}
    result = read(lines(other, other, {"text": TEXT, "schema": {"entities": BY_TYPE}}), format="gliner2")
    assert (str(result), result.repairs) == (READ, {"records of GLiNER2's other tasks left out": 2})


@pytest.mark.parametrize(
    "labels",
    [{"spans": [[0, 3, "X"]]}, {"tokens": ["Ada", "Quill", "left", "Oslo", "."], "ner_tags": ["B-X", *"OOOO"]}],
)
def test_spans_and_tags_are_read_in_place_of_mentions_unless_those_are_named(read, labels):
    content = lines({"text": TEXT, "mentions": BY_TYPE, **labels})
    assert str(read(content)) == "[Ada](X) Quill left Oslo ."
    assert str(read(content, label_column_name="mentions")) == READ


def test_two_lists_of_mentions_need_a_choice(read):
    with pytest.raises(InputError, match=r'"entities" and "mentions" list mentions\. Choose one'):
        read(lines({"text": TEXT, "entities": BY_TYPE, "mentions": BY_TYPE}))


@pytest.mark.parametrize(
    ("usual", "faulty", "message"),
    [
        (BY_TYPE, [{"text": "Oslo", "label": "LOC", "start": 15}], "is not a span with a start, an end"),
        ([{"text": "Oslo", "label": "LOC", "end": 19}], [], "is not a span with a start, an end"),
        ([[15, 19, "LOC"]], [{"text": "Oslo", "label": "LOC"}], "line 3: .* is not a span with a start, an end"),
        (BY_TYPE, {"LOC": "Oslo"}, "line 3: .* is not a list of mentions with their types"),
        (BY_TYPE, None, "line 3: no list of spans"),
    ],
)
def test_what_is_neither_mentions_nor_spans_is_a_fault(read, usual, faulty, message):
    with pytest.raises(InputError, match=message):
        read(lines(*({"text": TEXT, "entities": cell} for cell in (usual, usual, faulty))))


@pytest.mark.parametrize("table", [Dataset.from_list, pandas.DataFrame])
def test_mentions_in_memory_read_as_those_in_a_file(table):
    [sentence] = read_corpus(table([{"text": TEXT, "entities": BY_TYPE}]))
    assert sentence["ner_tags"] == ["B-PER", "I-PER", "O", "B-LOC", "O"]


def test_a_models_raw_answer_beside_the_spans_is_no_column_of_labels(read):
    record = {"text": TEXT, "answer_text": json.dumps({"entities": BY_TYPE}), "label": [[0, 9, "PER"], [15, 19, "LOC"]]}
    assert str(read(lines(record))) == READ


def test_a_long_text_with_many_mentions_is_read_whole(read):
    names = [f"Name{number}" for number in range(20_000)]
    content = lines({"text": " ".join(f"{name} left." for name in names), "entities": {"PER": names}})
    assert sum(len(spans) for _, spans in read(content).entities) == len(names)
