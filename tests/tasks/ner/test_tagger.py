import json
import shutil

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from safetensors.torch import load_file, save_file

from ner_trainer import InputError, Tagger, TrainConfig, read_corpus, train
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage
from tests.support.models import FAMILIES
from tests.support.sample import sample_rows, write_csv
from tests.support.scoring import scores_of

TEXT = "Mara Quillon flew to Eldermouth for the talks."


@pytest.fixture(scope="module")
def tagger(trained_model):
    return Tagger.from_pretrained(trained_model)


@pytest.mark.floors
def test_entities_have_offsets_labels_and_scores(tagger):
    found = tagger(TEXT)
    assert all(0.5 < entity.pop(key) <= 1 for entity in found for key in ("score", "probability"))
    assert found == [
        {"start": 0, "end": 12, "text": "Mara Quillon", "label": "PER"},
        {"start": 21, "end": 31, "text": "Eldermouth", "label": "LOC"},
    ]


def test_long_and_empty_texts_keep_their_order_and_offsets(tagger):
    long = f"😀.\r\n\r\n{TEXT} " * 200
    empty, many, blank = tagger(["", long, " \n"])
    assert empty == blank == tagger([]) == []
    assert [entity["text"] for entity in many].count("Mara Quillon") == 200
    assert all(long[entity["start"] : entity["end"]] == entity["text"] for entity in many)


@pytest.mark.floors
def test_words_are_tagged_as_they_are_given_and_counted_in_place_of_characters(tagger):
    words = [*TEXT[:-1].split(), "."]
    expected = [entity | {"start": a, "end": b} for entity, (a, b) in zip(tagger(TEXT), [(0, 2), (4, 5)], strict=True)]
    assert tagger.tag_words(words) == tagger.tag_words(iter(words)) == expected
    for several in (
        [[], words],
        pd.Series([np.array([]), np.array(words)]),
        Dataset.from_dict({"a": [[], words]})["a"],
    ):
        assert tagger.tag_words(several) == [[], expected]
    assert tagger.tag_words([]) == []
    odd = ["Mara Quillon", "", "\ud83d", *words[2:]] * 200
    found = tagger.tag_words(odd)
    assert found[-1]["start"] > len(odd) - 20
    assert all(entity["text"] == " ".join(odd[entity["start"] : entity["end"]]) for entity in found)


@pytest.mark.parametrize("wrong", [TEXT, None, [["a"], "b"], ["a", ["b"]], [[1]], pd.DataFrame({"tokens": [["a"]]})])
def test_tag_words_refuses_anything_but_lists_of_strings(tagger, wrong):
    with pytest.raises(InputError, match="tag_words takes"):
        tagger.tag_words(wrong)


def test_the_threshold_acts_on_the_score(tagger, trained_model):
    found = tagger(text := f"{TEXT} Zork Blag met Xu in Qqq.")
    best = max(found, key=lambda entity: entity["score"])
    assert len(found) > 1
    assert Tagger.from_pretrained(trained_model, threshold=best["score"])(text) == [best]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        *(({"threshold": value}, "from 0 to 1") for value in (-1, 90, "0.9", float("nan"))),
        *(({"min_precision": value}, "above 0 and below 1") for value in (0, 1, 95, "0.9")),
        ({"threshold": 0.5, "min_precision": 0.9}, "either"),
    ],
)
def test_a_bad_threshold_or_precision_is_refused_before_the_model_is_looked_for(choice, message):
    with pytest.raises(InputError, match=message):
        Tagger.from_pretrained("./no-model", **choice)


def test_windows_lose_no_gold_entity_and_unknown_types_count_as_missed(trained_model, tmp_path, caplog):
    rows = sample_rows("train")[:40]
    words, tags = ([item for row in rows for item in row[side]] for side in (0, 1))
    corpus = read_corpus(write_csv(tmp_path / "long.csv", [(words, tags), (["Gull"], ["B-SHIP"])]))
    scores = scores_of(Predictor(str(trained_model), max_length=16), corpus)
    assert scores["support"] == sum(tag.startswith("B-") for tag in tags) + 1
    assert scores["f1"] > 0.3
    assert scores["per_type"]["SHIP"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert "SHIP (1)" in caplog.text


def test_unusable_models_lengths_and_inputs_are_refused(tagger, tiny_model, trained_model, tmp_path):
    with pytest.raises(InputError, match="not been trained"):
        Tagger.from_pretrained(tiny_model(head=False))
    with pytest.raises(InputError, match="at most 512"):
        Tagger.from_pretrained(trained_model, max_length=513)
    with pytest.raises(InputError, match="not NoneType"):
        tagger([TEXT, None])
    with pytest.raises(InputError, match="call its tag_words"):
        tagger([TEXT.split()])
    config = shutil.copytree(trained_model, tmp_path / "newer") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ner_trainer": {"format_version": 99}}))
    with pytest.raises(InputError, match="Upgrade"):
        Tagger.from_pretrained(config.parent)


def test_words_are_cut_by_the_rule_that_training_saved(options, tmp_path):
    rows = [(["In", "(Quenby),", "they", "left."], ["O", "B-LOC", "O", "O"])] * 8
    options |= {"train_file": write_csv(tmp_path / "spaced.csv", rows), "num_train_epochs": 10}
    tagger = Tagger.from_pretrained(train(TrainConfig(**options)).model_dir)
    assert [entity["text"] for entity in tagger("In (Quenby), they left.")] == ["(Quenby),"]


@pytest.mark.parametrize(
    "labels",
    [
        "I-LOC <s> B-PER B-LOC [PAD] I-PER O",  # IOB1 opens entities with I-
        "LOC ORG PER LOC ORG PER 0",
    ],
)
def test_other_schemes_are_read(trained_model, tmp_path, labels):
    config = shutil.copytree(trained_model, tmp_path / "hub") / "config.json"
    names = labels.split()
    foreign = {"id2label": dict(enumerate(names)), "label2id": None, "ner_trainer": {}}
    config.write_text(json.dumps(json.loads(config.read_text()) | foreign))
    found = Tagger.from_pretrained(config.parent)(TEXT)
    assert [(entity["text"], entity["label"], entity["score"] > 0.5) for entity in found] == [
        ("Mara Quillon", "PER", True),
        ("Eldermouth", "LOC", True),
    ]


def from_elsewhere(model, folder, rename=str, **settings):
    config = shutil.copytree(model, folder) / "config.json"
    saved = json.loads(config.read_text())
    labels = {number: rename(label) for number, label in saved["id2label"].items()}
    config.write_text(json.dumps(saved | {"id2label": labels, "label2id": None, "ner_trainer": settings}))
    return str(folder)


def test_iob1_is_told_from_iob2_by_probes_or_by_the_models_settings(trained_model, tmp_path, monkeypatch):
    def swapped(label):  # so that it opens its entities with I-
        return {"B": "I", "I": "B", "O": "O"}[label[0]] + label[1:]

    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.PROBES", [TEXT, TEXT])  # the tiny model knows few names
    assert not Predictor(from_elsewhere(trained_model, tmp_path / "a")).codec.decoder.iob1
    assert Predictor(from_elsewhere(trained_model, tmp_path / "b", swapped)).codec.decoder.iob1
    assert Predictor(from_elsewhere(trained_model, tmp_path / "c", tag_scheme="IOB1")).codec.decoder.iob1
    assert not Predictor(from_elsewhere(trained_model, tmp_path / "d", swapped, tag_scheme="iob2")).codec.decoder.iob1
    with pytest.raises(InputError, match="Write iob1 or iob2"):
        Predictor(from_elsewhere(trained_model, tmp_path / "e", tag_scheme="bio"))
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.PROBES", ["for the talks ."])
    assert Predictor(str(tmp_path / "a")).codec.decoder.iob1  # with no evidence, nothing is ruled out


def test_a_frames_one_column_of_texts_is_tagged_and_other_tables_are_refused(tagger):
    frame = pd.DataFrame({"text": [TEXT]})
    for table in (frame.assign(content="a"), frame.to_dict("list"), Dataset.from_pandas(frame)):
        with pytest.raises(InputError, match="A Tagger takes"):
            tagger(table)
    assert tagger(frame["text"]) == tagger(frame.assign(id=1)) == [tagger(TEXT)]


@pytest.mark.floors
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_stays_near_full(tiny_model, family, precision):
    predictors = (Predictor(tiny_model(family), "cpu", None, kind) for kind in ("no", precision))
    passages = [Passage.of_words(TEXT.split()), Passage.of_words(["a"])]
    full, half = (np.concatenate([found.scores for _, found in it.decode(it.windower(passages))]) for it in predictors)
    assert 0 < np.abs(full - half).max() < 0.05 * np.ptp(full)


@pytest.mark.slow
def test_a_model_from_the_hub_tags():
    found = Tagger.from_pretrained("dslim/bert-base-NER")("Ada Lovelace lived in London.")
    assert [(entity["text"], entity["label"]) for entity in found] == [("Ada Lovelace", "PER"), ("London", "LOC")]
    assert not Predictor("dslim/bert-base-NER").codec.decoder.iob1


def test_an_overflow_is_an_error_and_not_an_empty_result(trained_model, tmp_path):
    weights = load_file(file := shutil.copytree(trained_model, tmp_path / "loud") / "model.safetensors")
    weights["bert.encoder.layer.0.intermediate.dense.weight"] *= 1e7
    save_file(weights, file, {"format": "pt"})
    assert isinstance(Tagger.from_pretrained(file.parent, mixed_precision="no")(TEXT), list)
    with pytest.raises(InputError, match="--mixed_precision no"):
        Tagger.from_pretrained(file.parent, mixed_precision="fp16")(TEXT)
