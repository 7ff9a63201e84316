import json
import logging
import random
import re
import unicodedata

import pandas as pd
import pytest

from ner_trainer import InputError, check, convert, read_corpus, score
from ner_trainer.data.corpus import content_hash, load_corpus, reviewed_rows, rows_in, texts_in
from ner_trainer.data.records import ReadOptions
from tests.support.sample import write_json_lines

FILLER = " ".join(f"Nothing of note happened on day {day}." for day in range(80))  # which makes a record a document


def labelled(marked, **more):
    """Make a record of a text such as "[Ada|PER] left"."""
    text, entities, starts = "", [], []
    for piece in marked.replace("[", "\0[\0").replace("]", "]\0").split("\0"):
        if piece == "[":
            starts.append(len(text))
        elif piece.endswith("]"):
            words, _, name = piece[:-1].rpartition("|")
            text += words
            entities.append([starts.pop(), len(text), name])
        else:
            text += piece
    return {"text": text, "entities": entities, **more}


@pytest.fixture
def correct(tmp_path):
    def correct(data, *corrections, **options):
        """Read marked texts, or a file, under marked corrections."""
        if isinstance(data, list):
            data = write_json_lines(
                tmp_path / "data.jsonl", [labelled(it) if isinstance(it, str) else it for it in data]
            )
        records = [labelled(it) if isinstance(it, str) else it for it in corrections]
        file = write_json_lines(tmp_path / "corrections.jsonl", records)
        return load_corpus(data, ReadOptions(corrections=str(file), **options))

    return correct


def entities(corpus):
    return [[(it.text[start:end], name) for start, end, name in it.entities] for it in texts_in(corpus)]


def test_a_correction_holds_for_every_copy_and_is_counted(correct, caplog):
    caplog.set_level(logging.INFO)
    data = ["[Ada|LOC] left.", "[Bo|PER] came.", "Ada left.", "It rained in [Oslo|LOC]."]
    corpus = correct(data, "[Ada|LOC] left.", "[Ada|PER] left.", "[Bo|PER] came.", "[Cy|PER] is elsewhere.")
    assert entities(corpus) == [[("Ada", "PER")], [("Bo", "PER")], [("Ada", "PER")], [("Oslo", "LOC")]]
    assert reviewed_rows(corpus).tolist() == [True, True, True, False]
    assert "Applied 2 of 3 corrections. Of those, 1 changed labels, in 2 sentences, and 1 confirmed" in caplog.text
    assert re.search(r'a correction changed: 2, the first at \S*data.jsonl, line 1: "Ada left."', caplog.text)
    assert "Replaced by a later line for the same text: 1" in caplog.text
    assert 'corrections.jsonl, line 4: "Cy is elsewhere."' in caplog.text


def test_spaces_line_ends_accents_and_the_division_into_words_play_no_part(correct, tmp_path):
    (conll := tmp_path / "data.conll").write_text("🎉 O\nZoé B-LOC\n's O\nex-Oslo O\ndog O\n. O\n", encoding="utf-8")
    correction = unicodedata.normalize("NFD", " 🎉 [Zoé|PER]'s\r\nex-[Oslo|LOC] do\xadg.")
    corpus = correct(conll, correction)
    assert corpus["tokens"][0] == ["🎉", "Zoé", "'s", "ex-", "Oslo", "dog", "."]
    assert corpus["ner_tags"][0] == ["O", "B-PER", "O", "O", "B-LOC", "O", "O"]


@pytest.mark.parametrize("around", ["", FILLER])
@pytest.mark.parametrize(
    ("data", "correction", "expected"),
    [
        ("It rained. Ada left. It snowed.", "[Ada|PER] left.", ["Ada"]),
        ("It rained.\nThe parties\nAda\nIt snowed.", "[Ada|PER]", ["Ada"]),
        ("It rained. Ada left. Bo came. It snowed.", "[Ada|PER] left. [Bo|PER] came.", ["Ada", "Bo"]),
        ("Heading Ada Quill has left the room. It snowed.", "[Ada Quill|PER] has left the room.", ["Ada Quill"]),
        ("It rained. See Acme. Holdings left.", "See [Acme. Holdings|PER] left.", ["Acme. Holdings"]),
        ("It rained.\nThe court heard both of the parties at great length\n(Ada)\nNo", "([Ada|PER])", ["Ada"]),
        # These are the same letters in another text.
        ("It rained. [Paris|PER] Hilton left.", "Paris", ["Paris"]),
        ("It rained. So [Ada|PER] left.", "Ada left.", ["Ada"]),
        ("It rained. [Paris\nHilton|PER] left.", "[Paris|LOC]", ["Paris\nHilton"]),
        ("It rained.\nThe court heard both of the parties at great length in\n[May|PER].\nIt snowed.", "May.", ["May"]),
    ],
)
def test_a_text_is_found_inside_a_longer_one_as_whole_sentences_or_lines(correct, around, data, correction, expected):
    corpus = correct([f"{around} {data} {around}"], correction, missing_labels="absent")
    assert entities(corpus) == [[(name, "PER") for name in expected]]


def test_where_corrections_overlap_the_later_is_right(correct):
    passage, sentence = "[Ada|PER] left. [Bo|PER] came.", "[Bo|ORG] came."
    assert entities(correct(["Ada left. Bo came."], passage, sentence)) == [[("Ada", "PER"), ("Bo", "ORG")]]
    assert entities(correct(["Ada left. Bo came."], sentence, passage)) == [[("Ada", "PER"), ("Bo", "PER")]]


@pytest.mark.parametrize("on_overlap", ["error", "keep"])
def test_corrected_data_reads_as_if_its_files_had_been_edited(correct, tmp_path, on_overlap):
    chance = random.Random(0)
    words = ["Ada", "Zoe\u0308", "🎉", "محمد", "ex-Oslo", "it's", "3.5", "山田", "met", "and"]

    def mark(sentence):
        marked = [f"[{word}|{chance.choice('AB')}]" if chance.random() < 0.3 else word for word in sentence]
        marked = [
            word.replace("ex-Oslo", "ex-[Oslo|A]") if word == "ex-Oslo" and chance.random() < 0.5 else word
            for word in marked
        ]
        if on_overlap == "keep" and chance.random() < 0.3:
            marked[0], marked[2] = f"[{marked[0]}", f"{marked[2]}|C]"
        return " ".join(marked) + "."

    data, edited, corrections = [], [], []
    for document in range(40):
        count = chance.choice([1, 3, 90])
        sentences = [[f"D{document}x{at}", *chance.choices(words, k=chance.randint(2, 9))] for at in range(count)]
        old = list(map(mark, sentences))
        new, gaps, at = old.copy(), chance.choices([" ", "\r\n", "\n\n"], k=count), 0
        while (at := at + chance.randint(0, 4)) < count:
            end = min(count, at + chance.randint(1, 3))
            new[at:end] = map(mark, sentences[at:end])
            corrections.append(" ".join(new[at:end]))
            at = end
        for texts, marked in ((data, old), (edited, new)):
            texts.append("".join(sentence + gap for sentence, gap in zip(marked, gaps, strict=True)))
    chance.shuffle(corrections)
    options = {"on_overlap": on_overlap, "missing_labels": "absent"}
    corrected, expected = correct(data, *corrections, **options), correct(edited, **options)
    assert len(corrections) > 100
    assert corrected.remove_columns("reviewed").to_list() == expected.remove_columns("reviewed").to_list()
    assert content_hash(corrected) == content_hash(expected) != content_hash(correct(data, **options))


def test_a_correction_leaves_the_types_that_were_not_reviewed(correct):
    data = ["[Ada|LOC] left in [May|DATE], with [June|DATE]."]
    correction = labelled("[Ada|PER] left in May, with [June|PER].", reviewed_types=["PER", "LOC"])
    assert entities(correct(data, correction)) == [[("Ada", "PER"), ("May", "DATE"), ("June", "PER")]]


def test_a_correction_settles_only_what_it_speaks_for(correct):
    data = [
        labelled("Ada left Oslo", unlabelled=[[0, 13]], unlabelled_types=["DATE", "PER"], by_model=True),
        "[Bo|PER]",
    ]
    row = correct(data, labelled("[Ada|PER] left Oslo", reviewed_types=["PER"], unlabelled=[[9, 13]]))[0]
    assert (row["unlabelled"], row["unlabelled_types"], row["by_model"]) == ([[2, 3]], ["DATE"], None)
    row = correct(data, "[Ada|PER] left Oslo")[0]
    assert (row["unlabelled"], row["unlabelled_types"]) == (None, None)


def test_one_corrected_entity_does_not_make_a_type_known_in_a_whole_file(correct, tmp_path):
    (folder := tmp_path / "batches").mkdir()
    for name, date in (("old", "May"), ("new", "[May|DATE]")):
        write_json_lines(folder / f"{name}.jsonl", [labelled(f"[Ada|PER] {name} {at} in {date}") for at in range(200)])
    corpus = correct(folder, "[Ada|PER] old 7 in [May|DATE]")
    assert {str(row["unlabelled_types"]) for row in corpus if "old" in row["tokens"]} == {"['DATE']"}
    assert entities(corpus)[207] == [("Ada", "PER"), ("May", "DATE")]


def test_a_correction_does_not_hide_the_unlabelled_stretch_that_it_lies_in(correct):
    data = [f"[Ada|PER] left on day {day}" if day < 200 else f"Ada left on day {day}" for day in range(400)]
    corrections = ["[Ada|PER] left on day 300", "[Ada|PER] left on day 399"]
    with pytest.raises(InputError, match="have no label"):
        correct(data, *corrections)
    unknown = [row.first_row for row in rows_in(correct(data, *corrections, missing_labels="unknown")) if row.unknown]
    assert unknown == [day for day in range(200, 399) if day != 300]
    assert len(correct(data, *(f"[Ada|PER] left on day {day}" for day in range(200, 400)))) == 400


def test_types_are_renamed_as_the_data_is_but_never_twice(correct, caplog):
    corpus = correct(
        ["[Ada|A] met [Bo|B]", "Cy ran"], "[Ada|B] met [Bo|A]", "[Cy|X] [ran|M]", label_map="A=B,B=A,X=A,M=O"
    )
    assert entities(corpus) == [[("Ada", "B"), ("Bo", "A")], [("Cy", "A")]]
    assert "only corrections have" not in caplog.text
    correct(["[Ada|PERSON] left"], "[Ada|PER] left")
    assert '"PER", which all other text is taken to have none of' in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Ada", "label": []}, 'line 2: a correction needs a "text" and its "entities"'),
        ({"text": " ", "entities": []}, "a correction needs"),
        ({"text": "Ada", "entities": [[0, 9, "PER"]]}, "line 2: the span 0 to 9 ends beyond"),
        ({"text": "Ada", "entities": [[0, 3]]}, "is not a span"),
        (labelled("[Ada [Quill|A]|B]"), "--on_overlap keep.*or delete one on the page"),
        (labelled("Ada", reviewed_types="PER"), '"reviewed_types" is'),
        (labelled("Ada", ner_trainer_record=2), "Upgrade"),
        (labelled("Ada", uncertainty=None), "nobody has reviewed them"),
        ({"text": "A", "entities": [{"start": 0, "end": 1, "text": "A", "label": "X", "score": 1}]}, "nobody has"),
    ],
)
def test_a_faulty_correction_is_refused_and_cannot_be_skipped(correct, record, message):
    with pytest.raises(InputError, match=message):
        correct(["Ada"], "Ada", record, on_bad_rows="skip")


def test_the_file_may_be_saved_by_any_editor_and_must_exist(tmp_path, caplog):
    data, file = pd.DataFrame([labelled("[Zoé|LOC] left")]), tmp_path / "fixes.json"
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(
            json.dumps([labelled("[Zoé|PER] left")], indent=2, ensure_ascii=False), encoding, newline="\r\n"
        )
        assert read_corpus(data, corrections=file)["ner_tags"][0] == ["B-PER", "O"]
    with pytest.raises(InputError, match="is no file"):
        read_corpus(data, corrections=[file, tmp_path])
    file.write_text("")
    read_corpus(data, corrections=file)
    assert "is empty, so it corrects nothing" in caplog.text
    file.write_text("text,entities\n")
    with pytest.raises(InputError, match="is not JSON Lines"):
        read_corpus(data, corrections=file)
    with pytest.raises(InputError, match="--corrections is for --task ner"):
        read_corpus(data, corrections=file, task="pairs")


def test_check_convert_and_score_take_corrections_and_predictions_get_none(tmp_path):
    train = write_json_lines(tmp_path / "train.jsonl", [labelled("[Ada|LOC] left"), labelled("[Cy|PER] sang")])
    test = write_json_lines(tmp_path / "test.jsonl", [labelled("[Bo|LOC] came")])
    fixes = [labelled(it) for it in ("[Ada|PER] left", "[Bo|PER] came", "Lost")]
    file = write_json_lines(tmp_path / "fixes.jsonl", fixes)
    [unplaced] = [it for it in check(train, test, corrections=file)["warnings"] if "corrections" in it["kind"]]
    assert [example["line"] for example in unplaced["examples"]] == [3]
    convert(train, tmp_path / "out.jsonl", corrections=file)
    written = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (written["ner_tags"], {"reviewed", "uncorrected_types"} & written.keys()) == (["B-PER", "O"], set())
    with pytest.raises(InputError, match="is also an input"):
        convert(train, file, corrections=file)
    assert score(train, train, corrections=file)["f1"] == 0.5


def test_the_corrections_are_no_data_for_lying_in_its_folder(correct, tmp_path):
    write_json_lines(tmp_path / "export.jsonl", [labelled("[Ada|LOC] left")])
    assert entities(correct(tmp_path, "[Ada|PER] left", "[Bo|PER] came")) == [[("Ada", "PER")]]


@pytest.mark.parametrize(
    ("count", "missing_types", "is_unknown"),
    [(20, "auto", True), (20, "absent", False), (1, "auto", False), (1, "unknown", True)],
)
def test_a_type_that_corrections_add_is_unknown_in_the_other_text(correct, count, missing_types, is_unknown):
    data = [f"[Ada|PER] took aspirin {day}" for day in range(100)]
    corrections = [f"[Ada|PER] took [aspirin|DRUG] {day}" for day in range(count)]
    corpus = correct(data, *corrections, missing_types=missing_types)
    assert list(corpus["unlabelled_types"]) == [None] * count + [["DRUG"] if is_unknown else None] * (100 - count)


def test_a_correction_whose_types_are_all_dropped_erases_nothing(correct):
    correction = labelled("Ada [left|VERB]", reviewed_types=["VERB"])
    assert entities(correct(["[Ada|PER] left"], correction, label_map="VERB=O")) == [[("Ada", "PER")]]
