"""JSON, and the exports of annotation tools."""

import json
import re

import pytest

from ner_trainer import InputError
from ner_trainer.data.segmentation import split_sentences

RECORD = {"tokens": ["Ada", "left"], "ner_tags": ["B-PER", "O"]}
LINE = json.dumps(RECORD)


def doccano(text, *spans):
    return json.dumps({"text": text, "label": spans})


def tokens(*pairs):
    return {"tokens": [{"orth": word, "ner": tag} for word, tag in pairs]}


@pytest.mark.parametrize(
    "content",
    [
        f"// ours\n{LINE},\n\n\ufeff{LINE}\n",
        f"[\n{LINE},\n{LINE},\n]",
        json.dumps(RECORD, indent=2) * 2,
        json.dumps({"version": 1, "data": [RECORD] * 2}),
        json.dumps({name: {"0": value, "1": value} for name, value in RECORD.items()}),
        json.dumps([{"Words": "Ada left", "pos_tags": [3, 0], "Labels": "B-PER O"}] * 2),
        json.dumps([RECORD | {"text": "Ada left!"}] * 2),
        json.dumps(
            [{"sentence_id": n, "word": w, "tag": t} for n in (0, 1) for w, t in zip(*RECORD.values(), strict=True)]
        ),
        json.dumps([{"data": "Ada left", "label": [], "entities": [{"start": 0, "end": 3, "type": "PER"}]}] * 2),
        json.dumps({"classes": ["PER"], "annotations": [["Ada left", {"entities": [[0, 3, "PER"]]}]] * 2}),
        json.dumps([{"paragraphs": [{"sentences": [tokens(("Ada", "U-PER"), ("left", "O"))] * 2}]}]),
        json.dumps([{"annotation_id": 1, "text": "Ada left", "ner": [{"start": 0, "end": 3, "labels": ["PER"]}]}] * 2),
    ],
)
def test_every_shape_of_json_reads_alike(read, content):
    assert str(read(content)) == "[Ada](PER) left / [Ada](PER) left"


def test_the_class_of_a_sentence_is_not_taken_for_its_tags(read):
    content = '{"tokens": ["Ada", "left"], "label": 1, "tags": [1, 0]}'
    assert str(read(content, label_names="O,B-PER")) == "[Ada](PER) left"


def test_an_array_is_streamed_across_chunks_with_its_lines(read, monkeypatch):
    monkeypatch.setattr("ner_trainer.data.files.CHUNK_SIZE", 64)
    records = [{"tokens": ["é\\" * number, "x"], "ner_tags": ["B-X", "O"]} for number in range(1, 100)]
    found = read(json.dumps(records, indent=0)).sentences
    assert [(row.tokens, row.line) for row in found] == [(r["tokens"], 2 + 10 * n) for n, r in enumerate(records)]


@pytest.mark.parametrize(
    ("text", "spans", "expected", "repair"),
    [
        ("to Oslo now", [[2, 8, "L"]], "to [Oslo](L) now", "spans trimmed of edge spaces"),
        ("to Oslo now", [[3, 7, "L"], [3, 7, "L"]], "to [Oslo](L) now", "repeated spans dropped"),
        ("Oslo-bound", [[0, 4, "L"]], "[Oslo](L) -bound", "words split at the edge of a span"),
        ("😀😀 to Oslo now", [[6, 10, "L"]], "😀 😀 to [Oslo](L) now", None),
        ("我在北京。東京へ", [[2, 4, "L"], [5, 7, "L"]], "我 在 [北 京](L) 。 [東 京](L) へ", None),
    ],
)
def test_spans_are_repaired_and_the_repair_is_counted(read, text, spans, expected, repair):
    found = read(doccano(text, *spans))
    assert (str(found), found.repairs) == (expected, {repair: 1} if repair else {})


def test_offsets_that_fit_code_points_and_utf16_get_a_warning(read):
    assert "texts whose offsets fit UTF-16 units as well" in read(doccano("😀我在北京好", [3, 5, "L"])).warnings


def test_the_longest_of_overlapping_spans_can_be_kept(read):
    content = doccano("Bank of Oslo Fjord", [8, 12, "LOC"], [0, 12, "ORG"], [8, 18, "LOC"], [13, 18, "SEA"])
    found = read(content, on_overlap="longest")
    assert (str(found), sum(found.repairs.values())) == ("[Bank of Oslo](ORG) [Fjord](SEA)", 2)
    with pytest.raises(InputError, match="--on_overlap longest"):
        read(content)


def test_a_long_document_is_cut_as_predict_cuts_it_but_never_inside_an_entity(read):
    text = "We sold it to Yahoo! Japan in May.\n" + "It rained all day.\n" * 30
    found = read("\n".join([doccano("Short. Kept."), doccano(text, [14, 26, "ORG"]), doccano("After")]))
    assert str(found).startswith("Short . Kept . / We sold it to [Yahoo ! Japan](ORG) in May . / It rained all day . /")
    assert [row.tokens for row in found.sentences[2:-1]] == [
        [text[a:b] for a, b in s] for s in list(split_sentences(text))[2:]
    ]
    assert [row.document for row in found.sentences] == [0, *[1] * 31, 2]


def task(*annotations):
    return {"data": {"body": "Ada left"}, "annotations": annotations, "predictions": [annotation("GUESS")]}


def annotation(name, **more):
    value = {"start": 0, "end": 3, "text": "Ada", "labels": [name]}
    return {"result": [{"type": "choices", "value": {}}, {"type": "labels", "value": value}], **more}


def test_label_studio_gives_only_what_was_labelled_and_agreed(read):
    tasks = [task(), task(annotation("A", was_cancelled=True)), task(annotation("B"), annotation("B"))]
    found = read(json.dumps([*tasks, task(annotation("C"), annotation("D", ground_truth=True))]))
    assert (str(found), sum(found.repairs.values())) == ("[Ada](B) left / [Ada](D) left", 2)
    with pytest.raises(InputError, match="2 annotations disagree"):
        read(json.dumps([task(annotation("C"), annotation("D"))]))


def test_brat_joins_pieces_across_lines_and_locates_a_faulty_span(read, tmp_path):
    (tmp_path / "a.txt").write_text("New\nYork or Old Town")
    content = "T1\tLOC 0 3;4 8\tNew York\nR1\tNear Arg1:T1 Arg2:T2\nT2\tLOC 12 20\tOld Town\n"
    assert str(read(content, "a.ann")) == "[New York](LOC) or [Old Town](LOC)"
    with pytest.raises(InputError, match=r'a\.ann, line 3: the span 12 to 20 covers "Old Town" but claims "Old Tower"'):
        read(content.replace("Town", "Tower"), "a.ann")


def test_a_brat_file_reports_all_its_faults_at_once(read, tmp_path):
    (tmp_path / "a.txt").write_text("Bank of Oslo and Port Elm")
    spans = ["ORG 0 12", "LOC 8 12", "LOC 17 25", "TREE 22 25", "LOC 90 99", "oops"]
    with pytest.raises(InputError) as refusal:
        read("".join(f"T{number}\t{span}\n" for number, span in enumerate(spans)), "a.ann")
    assert sorted(re.findall(r"line (\d)", str(refusal.value))) == ["2", "4", "5", "6"]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [("Ada Quill left", [0, 3, "B-PER"], [4, 9, "E-PER"]), ("Oslo", [0, 4, "S-LOC"])],
            "[Ada Quill](PER) left / [Oslo](LOC)",
        ),
        ([("Ada or Bo", [0, 3, "B-PER"], [7, 9, "I-PER"])], "[Ada](PER) or [Bo](PER)"),
        ([("a@b.c", [0, 5, "E-MAIL"])], "[a@b.c](E-MAIL)"),
        ([("Romreise war teuer", [0, 3, "LOC"])] * 3, " / ".join(["[Rom](LOC) reise war teuer"] * 3)),
        ([("CD19", [0, 4, "B-cell"]), ("CD4", [0, 3, "T-cell"])], "[CD19](B-cell) / [CD4](T-cell)"),
        ([("서울에 갔다", [0, 2, "LOC"])] * 3, " / ".join(["[서울](LOC) 에 갔다"] * 3)),
        (
            [("Oslos Hafen", [0, 4, "LOC"]), ("in Oslo an", [3, 7, "LOC"])] * 3,
            " / ".join(["[Oslo](LOC) s Hafen / in [Oslo](LOC) an"] * 3),
        ),
    ],
)
def test_an_unusual_span_style_is_inferred_only_on_evidence(read, records, expected):
    assert str(read("\n".join(doccano(*record) for record in records))) == expected


def test_azure_labels_name_only_texts_in_their_own_folder(read, tmp_path):
    (tmp_path / "outside.txt").write_text("Ada")
    (tmp_path / "project").mkdir()
    content = json.dumps({"assets": {"documents": [{"location": "../outside.txt", "entities": []}]}})
    with pytest.raises(InputError, match="document 1: there is no text"):
        read(content, "project/labels.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE[:-3]}\n{LINE}\n", "line 1: invalid JSON"),
        (f"[\n{LINE},\n{LINE[:-1]}\n]", "line 4: invalid JSON"),
        (f"[\n{LINE},\n", "never closed"),
        (f"{LINE}\n3\n", "line 2: 3 is not a JSON object"),
        (f'{LINE}\n{{"text": "Ada left"}}', 'line 2: this record has neither "tokens" nor "ner_tags"'),
        (f'{LINE}\n{{"tokens": ["Ada", null], "ner_tags": ["O", "O"]}}', "line 2: ['Ada', None] holds something other"),
        (f'{LINE}\n{{"tokens": ["\\ud83d"], "ner_tags": ["O"]}}', "line 2: half of an emoji"),
        (doccano("Ada", [0, 3, "P"]) + '\n{"text": "Oslo"}', "line 2: no list of spans"),
        (doccano("Ada left", [3, 4, "P"]), "covers no word"),
        (doccano("Ada left", [-1, 3, "P"]), "is not a span"),
        (doccano("Ada left", [0, 3, 7]), "--label_names"),
        ('{"tokens": ["Ada"], "entities": [{"start": 0, "end": 3, "type": "P"}]}', "character spans need a text"),
        ('{"tokens": ["Ada", "Quill", "left"], "ner": [[0, 1, "P"]]}', "the spans count words"),
    ],
)
def test_faults_name_their_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content)
