import json
import shlex

import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.cli import main
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, sample_rows, write_csv

MAP = "CITY=LOC, Body of water = LOC,PERSON=PER,PER=PERSON,MISC=O"
TYPES = ["CITY", "Body of water", "PERSON", "PER", "MISC"]


@pytest.mark.parametrize(
    "content",
    [
        "".join(f"w\tB-{name}\n" for name in TYPES),
        "".join(f"w\t{name}\n" for name in TYPES),
        json.dumps({"text": "w w w w w", "label": [[2 * at, 2 * at + 1, name] for at, name in enumerate(TYPES)]}),
    ],
    ids=["tags", "bare types", "spans"],
)
def test_types_are_renamed_at_once_and_merged_neighbours_stay_two(read, content):
    found = read(content, label_map=MAP, label_column_name="2")
    assert (str(found), found.warnings) == ("[w](LOC) [w](LOC) [w](PER) [w](PERSON) w", {})


def test_a_dropped_or_merged_span_overlaps_nothing(read):
    content = json.dumps({"text": "Oslo Bank", "label": [[0, 9, "ORG"], [0, 4, "LOC"], [0, 9, "BANK"]]})
    assert str(read(content, label_map="LOC=O,BANK=ORG")) == "[Oslo Bank](ORG)"


@pytest.mark.parametrize("outside", ["OTHER", "NONE", "AUTRE"])
def test_any_word_can_stand_for_o(read, outside):
    content = f"word,tag\nAda,B-PER\nleft,{outside}\nus,{outside}\n"
    assert str(read(content, label_map=f"{outside}=O")) == "[Ada](PER) left us"


def test_a_type_that_is_not_there_gets_a_warning(caplog):
    corpus = read_corpus(SAMPLE / "test.csv", label_map={"PER": "WHO", "Loc": "WHERE"})
    assert {tag[2:] for tags in corpus["ner_tags"] for tag in tags} == {"", "WHO", "LOC", "ORG"}
    assert "the data lacks: 1, the first at" in caplog.text
    assert '"Loc"' in caplog.text


@pytest.mark.parametrize("option", ["PER", "PER=", "A=B=C", "A=B,A=C", "O=MISC", "B-PERSON=B-PER"])
def test_a_malformed_map_is_refused(option):
    with pytest.raises(InputError, match="--label_map"):
        TrainConfig(label_map=option)


def test_evaluate_and_score_suggest_a_map_that_works(trained_model, tmp_path, capfd):
    rows = [(words, [tag.replace("PER", "PERSON") for tag in tags]) for words, tags in sample_rows("test")]
    renamed = write_csv(tmp_path / "gold.csv", rows)

    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        out, err = capfd.readouterr()
        return json.loads(out), shlex.split(err.partition("differ, pass")[2].partition("\n")[0])

    expected, _ = run("evaluate", trained_model, SAMPLE / "test.csv")
    _, advice = run("evaluate", trained_model, renamed)
    assert advice == ["--label_map", "PERSON=PER"] == run("score", renamed, SAMPLE / "test.csv")[1]
    assert run("evaluate", trained_model, renamed, *advice) == (expected, [])
    assert run("score", renamed, SAMPLE / "test.csv", *advice)[0]["f1"] == 1


def test_training_maps_every_split_and_another_map_is_another_run(options):
    options |= {"label_map": "ORG=O,LOC=PLACE", "test_file": SAMPLE / "test.csv"}
    assert train_on(1, options).metrics["test"]["per_type"].keys() == {"PER", "PLACE"}
    with pytest.raises(InputError, match="its train data differs"):
        train_on(1, options | {"label_map": "ORG=O"})
