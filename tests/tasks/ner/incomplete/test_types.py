"""Adding a type to a model, and scoring where words or types are unknown."""

import pytest

import ner_trainer
from ner_trainer import InputError, TrainConfig, train
from tests.support.incomplete import with_types
from tests.support.sample import SAMPLE, sample_rows, write_csv, write_json_lines

ROWS = sample_rows("train")


@pytest.fixture(scope="module", params=["tags", "spans"])
def continuing(request, tiny_model, tmp_path_factory):
    """Options that go on from a model of PER and ORG, on the same text with only LOC."""
    folder = tmp_path_factory.mktemp("types")
    options = {"num_train_epochs": 12, "learning_rate": 1e-2, "dropout": 0, "mixed_precision": "no", "use_cpu": True}
    old = {"train_file": write_csv(folder / "old.csv", with_types(ROWS, "PER", "ORG")), "head": request.param}
    options |= {"holdout_fraction": 0, "model_name_or_path": tiny_model(head=False)}
    options["model_name_or_path"] = train(TrainConfig(**options, **old, output_dir=folder / "old")).model_dir
    return options | {"train_file": write_csv(folder / "new.csv", with_types(ROWS, "LOC"))}


def test_a_new_type_is_learnt_and_the_old_ones_are_kept(continuing, tmp_path):
    validation = write_csv(tmp_path / "places.csv", with_types(sample_rows("validation"), "LOC"))
    result = train(TrainConfig(**continuing, keep_types=True, validation_file=validation, output_dir=tmp_path / "out"))
    by_type = ner_trainer.evaluate(result.model_dir, SAMPLE / "train.csv")["per_type"]
    assert min(by_type[name]["f1"] for name in ("PER", "ORG", "LOC")) > 0.85
    # The old types are not wrong where nobody looked for them.
    assert result.metrics["validation"]["per_type"].keys() == {"LOC"}
    assert ner_trainer.evaluate(result.model_dir, validation)["per_type"].keys() == {"LOC"}
    assert ner_trainer.compare(continuing["model_name_or_path"], result.model_dir, validation)["per_type"].keys() == {
        "LOC"
    }


def test_the_old_validation_data_does_not_bring_back_the_model_without_the_new_type(continuing, tmp_path):
    options = {"validation_file": write_csv(tmp_path / "old.csv", with_types(sample_rows("validation"), "PER", "ORG"))}
    options |= {"keep_types": True, "max_train_steps": 2, "learning_rate": 0.1, "output_dir": tmp_path / "out"}
    assert train(TrainConfig(**continuing | options)).metrics["train"]["kept_step"] == 2


def test_stray_labels_of_the_old_types_do_not_count_as_labelling_them(continuing, tmp_path):
    rows = [*ROWS[:4], *with_types(ROWS[4:], "LOC")]
    assert {"B-PER", "B-ORG"} <= {tag for _, tags in rows for tag in tags}
    options = continuing | {"train_file": write_csv(tmp_path / "strays.csv", rows), "output_dir": tmp_path / "out"}
    with pytest.raises(InputError, match="ORG, PER, of which the training data has none or hardly any"):
        train(TrainConfig(**options))
    model = train(TrainConfig(**options | {"num_train_epochs": 4}, keep_types=True)).model_dir
    assert ner_trainer.evaluate(model, SAMPLE / "train.csv")["per_type"]["PER"]["f1"] > 0.85
    # Nor is the new type wrong in the old data.
    old = write_csv(tmp_path / "old.csv", with_types(ROWS, "PER", "ORG"))
    assert ner_trainer.evaluate(model, old)["per_type"].keys() == {"PER", "ORG"}


def test_cross_validation_does_not_count_the_kept_types_as_wrong(options, trained_model, tmp_path):
    options |= {"train_file": write_csv(tmp_path / "a.csv", with_types(ROWS[:60], "LOC")), "keep_types": True}
    options |= {"model_name_or_path": trained_model, "max_train_steps": 1, "learning_rate": 1e-6}
    assert ner_trainer.crossval(TrainConfig(**options), folds=2)["pooled"]["per_type"].keys() == {"LOC"}


def test_small_batches_that_share_no_type_lack_each_others(tmp_path):
    write_csv(tmp_path / "a.csv", with_types(ROWS[:20], "PER", "ORG"))
    write_csv(tmp_path / "b.csv", with_types(ROWS[20:50], "LOC"))
    assert set(map(tuple, ner_trainer.read_corpus(tmp_path)["unlabelled_types"])) == {("LOC",), ("ORG", "PER")}


def test_dropping_types_takes_the_users_word(continuing, tmp_path):
    options = continuing | {"max_train_steps": 1, "output_dir": tmp_path / "out"}
    with pytest.raises(InputError, match=r"finds ORG, PER, of which the training data has none.*--keep_types false"):
        train(TrainConfig(**options))
    model = train(TrainConfig(**options, keep_types=False)).model_dir
    assert "PER" not in (model / "config.json").read_text()
    assert train(TrainConfig(**options)).model_dir == model  # as a run of an earlier release resumes
    with pytest.raises(InputError, match="keep_types"):
        train(TrainConfig(**options, keep_types=True))
    train(TrainConfig(**options | {"output_dir": tmp_path / "mapped"}, label_map="PER=O,ORG=O"))


def test_a_type_under_another_name_is_not_kept_beside_it(options, trained_model, tmp_path):
    rows = [(words, [tag.replace("PER", "PERSON") for tag in tags]) for words, tags in ROWS[:33]]
    options |= {"model_name_or_path": trained_model, "train_file": write_csv(tmp_path / "a.csv", rows)}
    for keep_types in (None, True):
        with pytest.raises(InputError, match="--label_map PERSON=PER"):
            train(TrainConfig(**options, keep_types=keep_types))


def test_keep_types_needs_a_trained_model(options, tiny_model):
    with pytest.raises(InputError, match=r"--keep_types cannot be used.*has not been trained"):
        train(TrainConfig(**options | {"model_name_or_path": tiny_model(head=False)}, keep_types=True))


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_one_pass_for_each_type_teaches_all_of_them(options, tiny_model, tmp_path, head):
    files = [write_csv(tmp_path / f"{name}.csv", with_types(ROWS, name)) for name in ("PER", "ORG", "LOC")]
    options |= {"train_file": files, "model_name_or_path": tiny_model(head=False), "num_train_epochs": 4, "head": head}
    assert ner_trainer.evaluate(train(TrainConfig(**options)).model_dir, SAMPLE / "train.csv")["f1"] > 0.85


def test_a_run_that_took_its_labels_for_complete_resumes_unless_the_options_say_otherwise(options, tmp_path):
    batches = {"PER": ROWS[:200], "ORG": ROWS[200:]}
    files = [write_csv(tmp_path / f"{name}.csv", with_types(rows, name)) for name, rows in batches.items()]
    options |= {"train_file": files, "max_train_steps": 1}
    as_released = train(TrainConfig(**options, missing_types="absent"))
    assert train(TrainConfig(**options)).metrics == as_released.metrics
    with pytest.raises(InputError, match="its train data differs"):
        train(TrainConfig(**options, missing_types="unknown"))


def test_what_nobody_labelled_is_neither_scored_nor_doubted(trained_model, tmp_path):
    rows = [row for row in ROWS if "B-PER" in row[1] and "B-LOC" in row[1]][:20]
    forms = {
        "words": [
            {"tokens": words, "ner_tags": ["?" if "PER" in tag else tag for tag in tags]} for words, tags in rows
        ],
        "types": [
            {"tokens": words, "ner_tags": tags, "unlabelled_types": ["PER"]}
            for words, tags in with_types(rows, "LOC", "ORG")
        ],
    }
    complete = write_csv(tmp_path / "complete.csv", rows)
    expected = ner_trainer.evaluate(trained_model, complete)["per_type"]
    assert expected.pop("PER")["f1"] == 1
    for name, records in forms.items():
        gold = write_json_lines(tmp_path / f"{name}.jsonl", records)
        assert ner_trainer.evaluate(trained_model, gold, report=tmp_path / "report.html")["per_type"] == expected
        assert ner_trainer.score(gold, complete)["precision"] == 1
        assert max(entry["doubt"] for entry in ner_trainer.audit(trained_model, gold)) < 0.5

    silent = write_csv(tmp_path / "silent.csv", with_types(rows, "LOC", "ORG"))
    assert ner_trainer.evaluate(trained_model, silent)["per_type"]["PER"]["precision"] == 0
    assert ner_trainer.evaluate(trained_model, silent, missing_types="unknown")["per_type"] == expected
    assert ner_trainer.score(silent, complete, missing_types="unknown")["precision"] == 1


def test_an_entity_that_reaches_into_labelled_words_is_wrong(tmp_path):
    words = ["Mara", "Quillon", "met", "Ada"]
    gold = write_csv(tmp_path / "gold.csv", [(words, ["?", "O", "O", "B-PER"])] * 3)
    found = write_csv(tmp_path / "found.csv", [(words, ["B-PER", "I-PER", "O", "B-PER"])] * 3)
    assert ner_trainer.score(gold, found)["precision"] == 0.5


def test_sentences_that_nobody_labelled_take_no_steps(options, tmp_path):
    rows = [*ROWS[:32], *((words, ["?"] * len(words)) for words, _ in ROWS[32:96])]
    result = train(TrainConfig(**options | {"train_file": write_csv(tmp_path / "a.csv", rows)}))
    assert result.metrics["train"]["steps"] == 4
