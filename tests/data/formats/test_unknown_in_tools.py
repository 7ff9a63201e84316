"""The words that Azure AI Language's regions and Prodigy's yes-or-no tasks leave unlabelled."""

import json

import pytest

from ner_trainer.errors import InputError

TEXT = "Ada left Oslo for Bergen"
ADA, OSLO, BERGEN = (0, 3, "PER"), (9, 13, "LOC"), (18, 24, "LOC")


def unknown(found):
    return [" ".join(it.tokens[start:end]) for it in found.sentences for start, end in it.unlabelled or ()]


@pytest.fixture
def azure(read, tmp_path):
    def read_regions(text, *bounds, unit="Utf16CodeUnit", **settings):
        (tmp_path / "one.txt").write_text(text, encoding="utf-8")
        regions = [{"regionOffset": start, "regionLength": length, "labels": []} for start, length in bounds]
        for region in regions[:1]:
            region["labels"] = [{"category": "PER", "offset": 0, "length": 3}]
        project = {"stringIndexType": unit, "assets": {"documents": [{"location": "one.txt", "entities": regions}]}}
        return read(json.dumps(project), "labels.json", **settings)

    return read_regions


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        ([(0, 24)], []),
        ([(0, 500)], []),
        ([(None, None)], []),
        ([(0, 8)], ["Oslo for Bergen"]),
        ([(0, 11)], ["Oslo for Bergen"]),
        ([(14, 3), (0, 8), (2, 3)], ["Oslo", "Bergen"]),
        ([(9, 15)], ["left"]),
        ([], [TEXT]),
    ],
)
def test_words_outside_azures_regions_are_unknown(azure, bounds, words):
    assert unknown(azure(TEXT, *bounds)) == words


@pytest.mark.parametrize(("unit", "words"), [("Utf16CodeUnit", ["it now"]), ("UnicodeCodePoint", ["now"])])
def test_regions_count_in_the_files_unit(azure, unit, words):
    assert unknown(azure("Ada 😀😀😀 left it now", (0, 15), unit=unit)) == words


def test_regions_change_no_sentence_and_nothing_for_a_run_of_an_earlier_release(azure):
    text = "Ada left Oslo early. " * 200
    found, released = (azure(text, (0, 32), as_released=it) for it in (False, True))
    assert [it._replace(unlabelled=None) for it in found.sentences] == released.sentences
    assert [it.unlabelled for it in found.sentences] == [None, [(2, 5)], *[[(0, 5)]] * 198]


def test_a_region_that_is_not_numbers_is_a_fault(azure):
    with pytest.raises(InputError, match="regionOffset and regionLength"):
        azure(TEXT, (0, "all"))


def task(answer, *spans, text=TEXT, view="ner", **more):
    listed = [{"start": a, "end": b, "text": text[a:b], "label": name, "score": 0.5} for a, b, name in spans]
    return json.dumps({"text": text, "spans": listed, "_view_id": view, "answer": answer} | more) + "\n"


@pytest.mark.parametrize("keys", [{}, {"_input_hash": -7}])
def test_the_yes_or_no_tasks_of_a_text_are_merged(read, keys):
    answers = [("reject", (4, 8, "PER")), ("accept", ADA), ("ignore", BERGEN), ("accept", OSLO), ("accept", ADA)]
    tasks = [task(*answer, **keys) for answer in answers]
    tasks[2:2] = [task("accept", ADA, text="Ada 😀 ran"), task("reject", ADA, text="Ate it"), task("accept", text="No")]
    found = read("".join(tasks))
    assert str(found) == "[Ada](PER) left [Oslo](LOC) for Bergen / [Ada](PER) 😀 ran"
    assert unknown(found) == ["left", "for Bergen", "😀 ran"]
    assert (found.repairs["texts with no accepted span left out"], found.warnings) == (2, {})


@pytest.mark.parametrize("view", ["ner_manual", "blocks"])
def test_a_manual_task_overrules_the_answers_for_its_text(read, view):
    found = read(task("accept", OSLO) + task("accept", ADA, view=view) + task("reject", OSLO))
    assert (str(found), unknown(found)) == ("[Ada](PER) left Oslo for Bergen", [])


def test_answers_are_read_after_many_manual_tasks(read):
    found = read(task("accept", ADA, text="Ada ran", view="ner_manual") * 600 + task("accept", OSLO))
    assert unknown(found) == ["Ada left", "for Bergen"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (task("reject", OSLO), 'line 1: "Oslo" as "LOC" is accepted here and rejected on line 2'),
        (task("accept", (9, 13, "ORG")), "overlap"),
    ],
)
def test_answers_that_contradict_each_other_are_a_fault(read, second, message):
    with pytest.raises(InputError, match=message):
        read(task("accept", OSLO) + second)


def test_a_run_of_an_earlier_release_reads_each_accepted_task_as_complete(read):
    found = read(task("accept", ADA) + task("accept", OSLO) + task("reject", OSLO), as_released=True)
    assert (len(found.sentences), unknown(found)) == (2, [])
