"""Files in which two keys or columns hold labels."""

import json
import random
import re
from collections import Counter

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from ner_trainer import InputError, read_corpus
from ner_trainer.cli import main
from tests.data.test_properties import as_csv, json_lines, marked, saved, some_corpus, tagged, triples
from tests.support.sample import SAMPLE

TEXT, RIGHT, WRONG = "Ada left Oslo", [[0, 3, "PER"], [9, 13, "LOC"]], [[0, 3, "PER"]]
GUESS = [{"start": 0, "end": 3, "label": "PER", "score": 0.9}]
READ = "[Ada](PER) left [Oslo](LOC)"


@pytest.mark.parametrize(
    "others",
    [
        {"labels": "other", "tags": [3, 0, 3]},
        {"entities": [], "Comments": []},
        {"id2": "s_1", "channel": "e-mail", "relations": [[0, 1, "at"]], "bboxes": [[1, 2, 3, 4]]},
        {"prediction": WRONG, "pred_tags": "O O O"},
        {"tags": "NNP VBD NNP", "chunks": "B-NP B-VP B-NP"},
        {"relations": [{"from_id": 1, "to_id": 2, "type": "left"}], "tokens": [{"start": 0, "end": 3, "tag": "NNP"}]},
    ],
)
def test_columns_that_hold_no_labels_are_ignored(read, others):
    found = read(json.dumps({"text": TEXT, **others, "label": RIGHT}))
    assert (str(found), found.warnings) == (READ, {})


@pytest.mark.parametrize("before", [0, 600], ids=["at once", "beyond the first rows"])
@pytest.mark.parametrize("at_first", ["the same", "empty", "absent"])
@pytest.mark.parametrize(("name", "cell"), [("entities", GUESS), ("fixed", WRONG), ("ner_tags", "B-PER O O")])
def test_a_second_column_with_labels_on_any_row_is_refused_and_can_be_chosen(read, name, cell, at_first, before):
    same = "B-PER O B-LOC" if name == "ner_tags" else RIGHT
    first = {"text": TEXT, "label": RIGHT} | {"the same": {name: same}, "empty": {name: []}, "absent": {}}[at_first]
    content = json_lines([*[first] * before, {"text": TEXT, name: cell, "label": RIGHT}])
    with pytest.raises(InputError, match="Choose one with --label_column_name") as refusal:
        read(content, on_bad_rows="skip")
    assert {name, "label"} == set(re.findall(r'"(\w+)"', str(refusal.value)))
    assert str(read(content, label_column_name="label")).endswith(READ)


@pytest.mark.parametrize("header", ["word,tag,label", "word,label,corrected", "word,tag,tag"])
def test_a_second_column_of_labels_is_refused_with_a_word_a_row(read, header):
    with pytest.raises(InputError, match=r"columns .* hold labels"):
        read(f"{header}\nAda,B-PER,B-PER\nleft,O,O\n\nOslo,B-ORG,B-LOC\ngrew,O,O\n")
    with pytest.raises(InputError, match=r"line 3002: columns .* hold labels"):
        read(f"{header}\n" + "Ada,B-PER,\nleft,O,\n\n" * 1000 + "Oslo,B-ORG,B-LOC\ngrew,O,\n")


@pytest.mark.parametrize(
    "content",
    [
        f"text,tags,corrected\n{TEXT},B-PER O O,O O O\n",
        json_lines([{"text": TEXT, "entities": GUESS}, {"text": TEXT, "entities": GUESS, "label": []}]),
        json_lines([{"text": TEXT, "entities": GUESS}, {"text": TEXT, "entities": GUESS, "corrected": []}]),
        json_lines([{"text": TEXT, "entities": GUESS, "label": []}] * 2),
    ],
)
def test_a_correction_that_only_deletes_entities_is_not_ignored(read, content):
    with pytest.raises(InputError, match="Choose one with --label_column_name"):
        read(content)


def test_a_tools_field_that_is_empty_or_absent_is_ignored(read):
    found = read(json_lines([{"text": TEXT, "label": RIGHT, "Comments": []}, {"text": "Hello", "label": []}]))
    assert str(found).startswith(READ)


@pytest.mark.floors
def test_numbered_tags_with_the_same_classes_must_be_chosen():
    tags = List(ClassLabel(names=["O", "B-PER"]))
    features = Features({"tokens": List(Value("string")), "ner_tags": tags, "mended": tags})
    with pytest.raises(InputError, match='"ner_tags" and "mended" hold labels'):
        read_corpus(Dataset.from_dict({"tokens": [["a", "b"]], "ner_tags": [[1, 0]], "mended": [[0, 1]]}, features))


def test_argillas_suggestions_are_read_only_when_asked_for(read):
    record = {"text": TEXT, "q.suggestion": GUESS, "q.responses": None}
    done = record | {"q.responses": [WRONG, RIGHT], "q.responses.status": ["discarded", "submitted"]}
    assert str(read(json_lines([record, done]))) == READ
    with pytest.raises(InputError, match=r"--label_column_name q\.suggestion"):
        read(json_lines([record]))
    assert str(read(json_lines([record]), label_column_name="q.suggestion")) == "[Ada](PER) left Oslo"
    with pytest.raises(InputError, match="disagree"):
        read(json_lines([record | {"q.responses": [WRONG, RIGHT]}]))


@pytest.fixture
def f1(capfd):
    def of(*arguments):
        capfd.readouterr()
        status = main([*map(str, arguments), "--json"])
        out, err = capfd.readouterr()
        return json.loads(out)["f1"] if status == 0 else err

    return of


LABEL_STUDIOS = [{"start": start, "end": end, "labels": [name]} for start, end, name in RIGHT]


@pytest.mark.parametrize(
    "gold",
    [
        {"label": RIGHT},
        {"tags": "B-PER O B-LOC"},
        {"spans": RIGHT, "answer": "accept"},
        {"label": LABEL_STUDIOS, "annotation_id": 1},
    ],
    ids=["doccano", "tags", "prodigy", "label studio"],
)
def test_predictions_are_scored_and_never_the_labels_that_came_with_them(tmp_path, f1, gold):
    (plain := tmp_path / "gold.jsonl").write_text(json.dumps({"text": TEXT, **gold}))
    (both := tmp_path / "tagged.jsonl").write_text(json.dumps({**gold, "text": TEXT, "entities": GUESS}))
    assert f1("score", plain, both) == pytest.approx(2 / 3)
    assert "--gold_column" in f1("score", both, both)
    columns = ["--gold_column", next(iter(gold)), "--predicted_column", "entities"]
    assert f1("score", both, both, *columns) == pytest.approx(2 / 3)
    both.write_text(json.dumps({**gold, "text": TEXT, "entities": []}))
    assert f1("score", plain, both) == 0 or "--predicted_column" in f1("score", plain, both)


def test_a_column_named_as_predictions_is_the_predicted_side(tmp_path, f1):
    (table := tmp_path / "a.csv").write_text(f"text,labels,pred\n{TEXT},B-PER O B-LOC,B-PER O O\n")
    assert f1("score", table, table) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Ada B-PER O\nleft O O\nOslo B-LOC O\n", "--predicted_column"),
        ("Ada B-PER PER\nleft O O\nOslo B-LOC ORG\n", "--predicted_column"),
        (json.dumps({"text": TEXT, "label": RIGHT, "predictions": []}), 0),
        (json.dumps({"text": TEXT, "entities": GUESS, "prediction": RIGHT}), "--predicted_column"),
    ],
)
def test_the_gold_labels_never_pass_for_predictions(tmp_path, f1, content, expected):
    (gold := tmp_path / "gold.jsonl").write_text(json.dumps({"text": TEXT, "label": RIGHT}))
    (found := tmp_path / "found").write_text(content)
    result = f1("score", gold, found)
    assert expected in result if expected else result == 0


def test_a_mistyped_column_is_refused_in_label_studio(read):
    with pytest.raises(InputError, match='no annotations under "lable"'):
        read(json.dumps([{"text": TEXT, "annotation_id": 1, "label": LABEL_STUDIOS}]), label_column_name="lable")


def test_corrected_predictions_read_as_labels_and_evaluate_never_takes_uncorrected_ones_silently(
    trained_model, tmp_path, capfd, f1, read
):
    (texts := tmp_path / "texts.csv").write_text(
        "id,text,label\n7,Mara Quillon flew to Eldermouth for the talks.,news\n"
    )
    main(["predict", str(trained_model), str(texts)])
    record = json.loads(capfd.readouterr().out)
    record["entities"][1]["label"] = "TOWN"
    found = read(json.dumps(record | {"by_model": False}, sort_keys=True))
    assert (str(found), found.warnings) == ("[Mara Quillon](PER) flew to [Eldermouth](TOWN) for the talks .", {})

    main(["predict", str(trained_model), str(SAMPLE / "test.csv")])
    (tagged_file := tmp_path / "tagged.jsonl").write_text(capfd.readouterr().out)
    assert 'columns "entities" and "labels" hold labels' in f1("evaluate", trained_model, tagged_file)
    expected = f1("evaluate", trained_model, SAMPLE / "test.csv")
    assert f1("evaluate", trained_model, tagged_file, "--label_column_name", "labels") == expected < 1
    main(["evaluate", str(trained_model), str(tagged_file), "--label_column_name", "entities"])
    assert "agreement with that model" in capfd.readouterr().err


WORDS = ["Ada", "left", "Oslo", "the", "mill", "grew", "north", "of", "Tarn", "1999"]
LABEL_NAMES = ["label", "labels", "entities", "spans", "ner_tags", "tags", "gold", "fixed", "input_entities", "pred"]
FILE_NAMES = ["a", "license_plates", "authors", "notice-1", "readme_examples", "labels", "citations", "source", "zebra"]
WRITE = {
    "triples": triples,
    "objects": marked,
    "scored": lambda words, spans: [span | {"score": 0.5} for span in marked(words, spans)],
    "tags": lambda words, spans: " ".join(tagged(words, spans, "IOB2")),
}


def some_table(chance):
    """Its rows, and each reading that one of its columns gives. A row is a sentence, or else a word."""
    corpus, by_word = some_corpus(chance, WORDS), chance.random() < 0.3
    other = [(words, spans[1:]) for words, spans in corpus]
    readings = {
        name: chance.choice([corpus, corpus, other]) for name in chance.sample(LABEL_NAMES, chance.randint(1, 3))
    }
    text, sentence = (
        chance.choice(["word", "Wort"] if by_word else ["text", "Satz"]),
        chance.choice(["sentence_id", "tweet"]),
    )
    ways, rows = {name: WRITE[chance.choice(list(WRITE))] for name in readings}, []
    for number, (words, _) in enumerate(corpus):
        if by_word:
            tags = {name: tagged(*reading[number], "IOB2") for name, reading in readings.items()}
            rows += [
                {sentence: f"s{number}", text: word} | {name: tags[name][at] for name in tags}
                for at, word in enumerate(words)
            ]
        else:
            labels = {name: ways[name](*reading[number]) for name, reading in readings.items()}
            rows.append({"id": number, text: " ".join(words), "genre": "news", **labels})
    return rows, list(readings.values())


def mentions(corpus):
    return [(words[start:end], name) for words, spans in corpus for start, end, name in spans]


def shuffled(chance, value):
    if isinstance(value, dict):
        return {key: shuffled(chance, value[key]) for key in chance.sample(list(value), len(value))}
    return [shuffled(chance, item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_the_order_of_keys_and_columns_and_a_files_name_change_nothing(read_path, tmp_path, suffix):
    seen = Counter()
    for seed in range(150):
        chance, results = random.Random(seed), []
        rows, readings = some_table(chance)
        for turn in range(4):
            mixed = shuffled(chance, rows)
            table = [list(mixed[0]), *([row[name] for name in mixed[0]] for row in mixed)]
            files = {chance.choice(FILE_NAMES) + suffix: json_lines(mixed) if suffix == ".jsonl" else as_csv(table)}
            try:
                results.append(read_path(saved(tmp_path / f"{seed}-{turn}", files | {"README.md": "Notes"})).entities)
            except InputError:
                results.append("refused")
        assert all(result == results[0] for result in results), (seed, rows)
        assert results[0] == "refused" or mentions(results[0]) in map(mentions, readings), (seed, rows)
        seen[results[0] == "refused", len(readings) == 1] += 1
    assert seen[False, True] > 5 * seen[True, True], "one column of labels is read"
    assert seen[True, False] > 20
