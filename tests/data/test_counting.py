"""What offsets count: a format declares it or a quote proves it, and spans that plainly count otherwise are refused."""

import json
from pathlib import Path

import pytest

from ner_trainer import InputError, check
from tests.data.test_properties import json_lines

CASES = Path(__file__).parents[1] / "cases"
ADA = "Ada Lovelace left"
RIGHT, SHORT = {"text": ADA, "label": [[0, 12, "PER"]]}, {"text": ADA, "label": [[0, 11, "PER"]]}
OTHER_WAYS = [
    ("😀😀 to Oslo now", 8, 12, "UTF-16 units"),
    ("é à Oslo now", 6, 10, "bytes"),
    ("a\r\nb\r\nOslo now", 4, 8, "code points without CRs"),
    ("a\nb\nOslo now", 6, 10, "code points with CRs that the text has lost"),
]


def span(start, end, **more):
    return {"start": start, "end": end, "label": "X", **more}


def mentions(found):
    return [" ".join(words[start:end]) for words, spans in found.entities for start, end, _ in spans]


@pytest.mark.parametrize(("text", "start", "end", "way"), OTHER_WAYS)
def test_another_way_of_counting_is_refused_unless_a_quote_proves_it(read, text, start, end, way):
    with pytest.raises(InputError, match=f'unless they count {way}\\. .* give each span its "text"'):
        read(json.dumps({"text": text, "label": [span(start, end)]}))
    found = read(json.dumps({"text": text, "label": [span(start, end, text="Oslo")]}))
    assert (mentions(found), found.repairs) == (["Oslo"], {f"texts with offsets counted in {way}": 1})


def test_doccano_declares_utf16(read):
    record = {"text": "😀小明去北京开会", "label": [[5, 7, "LOC"]]}
    assert mentions(read(json.dumps(record), format="doccano")) == ["北 京"]
    assert mentions(read(json.dumps(record | {"Comments": []}))) == ["北 京"]
    suggested = record | {"entities": [], "uncertainty": 0.5, "ner_trainer_record": 1}
    assert mentions(read(json.dumps(suggested), format="jsonl")) == ["北 京"]
    passed_on = suggested | {"label": [], "labels": [[4, 6, "LOC"]]}
    assert mentions(read(json.dumps(passed_on), label_column_name="labels")) == ["北 京"]
    imported = json.dumps({"text": "😀😀 to Oslo now", "label": [[6, 10, "LOC"]], "Comments": []})
    with pytest.raises(InputError, match="unless they count code points"):
        read(imported)
    assert mentions(read(imported, format="jsonl")) == ["Oslo"]


@pytest.mark.parametrize(("text", "start", "end"), [(ADA, 4, 11), *(way[:3] for way in OTHER_WAYS)])
def test_our_own_records_declare_exclusive_code_points(read, text, start, end):
    for entity in (span(start, end), [start, end, "X"]):
        found = read(
            json_lines([{"text": text, "entities": [entity], "ner_trainer_record": 1, "by_model": False}] * 12)
        )
        assert (mentions(found), found.warnings) == ([" ".join(text[start:end].split())] * 12, {})


@pytest.mark.parametrize("quoted", [False, True])
def test_a_stray_span_is_a_fault_of_its_own(read, quoted):
    text = "Log\nMonday\nWe met Mira Holt.\nOff to Port Elm"
    spans = [span(18, 27, text="Mira Holt"), span(36, 44, text="Port Elm"), span(28, 29, text="\n")]
    with pytest.raises(InputError, match="the span 28 to 29 covers no word"):
        read(json.dumps({"text": text, "label": [it if quoted else list(it.values())[:3] for it in spans]}))


def test_a_way_that_earlier_records_rule_out_is_not_fitted_to_an_entity_inside_a_word(read):
    records = [{"text": "é à Oslo now", "label": [span(*edges)]} for edges in ((4, 8), (6, 10))]
    assert mentions(read(json_lines(records))) == ["Oslo", "lo n"]


@pytest.mark.parametrize(
    "content",
    [
        json_lines([SHORT]),
        json_lines([SHORT] * 2),
        json_lines([RIGHT] * 200 + [SHORT] * 20),
        json_lines([RIGHT] * 600 + [SHORT] * 20),
        json.dumps({"text": "IBM 1984 Paris", "label": [[0, 2, "A"], [4, 7, "B"], [9, 13, "C"]]}),
        json.dumps({"text": "في القاهرة", "label": [[3, 9, "LOC"]]}),
        json.dumps([[ADA, {"entities": SHORT["label"]}]]),
    ],
    ids=["one", "two", "late", "beyond the head", "capitals", "arabic", "spacy"],
)
def test_inclusive_ends_without_quotes_are_refused(read, content):
    with pytest.raises(InputError, match="If the ends are inclusive, add 1"):
        read(content, on_bad_rows="skip")


def test_one_short_end_among_right_ones_gets_a_warning(read):
    assert read(json_lines([RIGHT, SHORT, RIGHT])).warnings == {"texts whose ends may be inclusive": 1}


def test_a_quote_says_which_end_is_meant_for_its_own_record_alone(read):
    records = [{"text": ADA, "label": [span(4, 11, text=quote)]} for quote in ("Lovelace", "Lovelac")]
    assert mentions(read(json_lines([*records, RIGHT]))) == ["Lovelace", "Lovelac", "Ada Lovelace"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("한지우가 솔빛시에 갔다.", "한지우"),
        ("그 한지우가 갔다.", "한지우"),
        ("See cv_Lovelace_2031.pdf", "Lovelace"),
        ("Write to lovelace@tarn.org", "lovelace"),
        ("A Zürich-owned firm", "Zürich"),
        ("Müllers Haus", "Müller"),
        ("BRCA1 binds", "BRCA"),
        ("TNFα rose", "TNF"),
        ("hTERT rose", "TERT"),
    ],
)
def test_entities_inside_words_are_read_without_doubt(read, tmp_path, text, name):
    record = {"text": text, "label": [[text.index(name), text.index(name) + len(name), "X"]]}
    assert mentions(read(json_lines([record] * 20))) == [name] * 20
    assert not any(word in str(check(tmp_path / "data.txt")["warnings"]) for word in ("offsets", "inclusive"))


@pytest.mark.parametrize("key", ["text", "entity", "mention", "value", "word", "name", "Surface Form"])
def test_a_mention_under_any_key_must_agree(read, key):
    def content(*edges):
        return json_lines({"text": ADA, "label": [span(*it, **{key: "Lovelace"})]} for it in [(4, 12), (4, 12), edges])

    assert mentions(read(content(4, 11))) == ["Lovelace"] * 3
    with pytest.raises(InputError, match=r'line 3: the span 0 to 3 covers "Ada" but claims "Lovelace"'):
        read(content(0, 3))


@pytest.mark.parametrize(
    "more", [{"value": "Augusta King"}, {"value": "Ada"}, {"word": "ada lovelace"}, {"normalized": "Ada Lovelace left"}]
)
def test_a_normal_form_is_no_mention(read, more):
    assert mentions(read(json.dumps({"text": ADA, "label": [span(0, 12, role="left", **more)]}))) == ["Ada Lovelace"]


@pytest.mark.parametrize(
    "entity", [[0, 3, "Ada", "PER"], [0, 3, "PER", "Ada"], {"start": 0, "end": 3, "entity": "Ada", "tag": "PER"}]
)
def test_a_mention_is_never_the_type(read, entity):
    assert str(read(json.dumps({"text": ADA, "entities": [entity]}))) == "[Ada](PER) Lovelace left"
    with pytest.raises(InputError, match="is not a span with a start, an end and a type"):
        read(json.dumps({"text": ADA, "entities": [[0, 3, "Ada"]]}))


def test_the_advice_for_deleted_predictions_and_other_controls_works(read_path):
    corrected = CASES / "corrections-delete-all/input.jsonl"
    assert mentions(read_path(corrected, label_column_name="label")) == []
    assert mentions(read_path(corrected, label_column_name="entities")) == ["Monday", "Friday"]
    found = read_path(CASES / "label-studio-other-controls/input.json", label_column_name="label")
    assert mentions(found) == ["Mira Holt", "Brindle Works", "Jon Vale"]


def test_label_studios_records_of_one_task_are_one_sentence_if_they_agree(read):
    cell = '"[{""start"": 0, ""end"": 3, ""labels"": [""PER""]}]"'
    content = f"annotation_id,annotator,id,label,text\n1,1,7,{cell},Ada left\n2,2,7,{cell},Ada left\n,,8,,Unread\n"
    found = read(content, "export.csv")
    assert (str(found), found.sentences[0].id) == ("[Ada](PER) left", 7)
    with pytest.raises(InputError, match="line 2: 2 annotations disagree"):
        read(content.replace(f"2,2,7,{cell}", "2,2,7,"), "export.csv")
    with pytest.raises(InputError, match="is not a span"):
        read(content.replace("}]", "}"), "export.csv")


def test_label_studio_may_describe_a_span_further_and_label_a_link(read):
    value = {"start": 8, "end": 12, "text": "tarn"}
    results = [{"type": "labels", "value": value | {"labels": ["ORG"]}}, {"type": "choices", "value": value}]
    task = {"data": {"text": "https://tarn.org"}, "annotations": [{"result": results}]}
    assert mentions(read(json.dumps([task]))) == ["tarn"]
