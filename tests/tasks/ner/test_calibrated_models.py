"""A fit is made in training, saved with the model, and used wherever that predicts."""

import json
import shutil
from itertools import chain

import pytest

from ner_trainer import InputError, Tagger, TrainConfig, evaluate, export, predict, read_corpus, redact, train
from ner_trainer.cli import main
from ner_trainer.data.corpus import entities_in
from ner_trainer.engine.loop import Loop
from ner_trainer.serving.answering import Answerer
from ner_trainer.tasks.ner.calibration import Calibration
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage
from tests.support.ranks import train_on
from tests.support.sample import sample_rows, write_csv

ROWS = [*sample_rows("train")[:60], *sample_rows("validation")]  # known and new, so that it is right and wrong
WORDS = [words for words, _ in ROWS]
TEXTS = list(map(" ".join, WORDS))


@pytest.fixture(scope="module")
def settings(trained_model, train_file, tmp_path_factory):
    return {
        "train_file": train_file,
        "validation_file": write_csv(tmp_path_factory.mktemp("data") / "validation.csv", ROWS),
        "model_name_or_path": trained_model,
        "holdout_fraction": 0,
        "batch_size": 16,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "dropout": 0,
        "mixed_precision": "no",
        "use_cpu": True,
    }


@pytest.fixture(scope="module")
def model(settings, tmp_path_factory):
    return train(TrainConfig(**settings, output_dir=tmp_path_factory.mktemp("calibrated"))).model_dir


@pytest.fixture(scope="module")
def span_model(settings, tmp_path_factory):
    longer = {"head": "spans", "num_train_epochs": 15, "learning_rate": 1e-2}
    return train(TrainConfig(**settings | longer, output_dir=tmp_path_factory.mktemp("spans"))).model_dir


def saved(model):
    return json.loads((model / "config.json").read_text())["ner_trainer"]


def with_fit(model, folder, fit):
    config = shutil.copytree(model, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ner_trainer": saved(model) | {"calibration": fit}}))
    return folder


def load(model, **choice):
    return Tagger.from_pretrained(model, mixed_precision="no", **choice)


def assert_same_fit(one, other):
    assert one.keys() == other.keys()
    assert all(one[key] == pytest.approx(other[key], abs=1e-3) for key in one)


@pytest.mark.parametrize("name", ["model", pytest.param("span_model", marks=pytest.mark.slow)])
def test_the_saved_fit_is_that_of_the_saved_weights_and_gives_the_probability(request, settings, name):
    model = request.getfixturevalue(name)
    predictor, gold = Predictor(str(model), mixed_precision="no"), entities_in(read_corpus(settings["validation_file"]))
    sentences = list(zip(predictor.read(map(Passage.of_words, WORDS)), gold, strict=True))
    found = [
        (prediction.probability(span), span in its) for prediction, its in sentences for span in prediction.entities
    ]
    expected = Calibration.fit(found, sum(len(its) for _, its in sentences))
    assert 0 < expected.operating_points[-1].right < len(found)
    assert_same_fit(saved(model)["calibration"], expected.to_settings())
    assert saved(model)["format_version"] == 3

    entities = list(chain(*load(model).tag_words(WORDS)))
    probabilities = [entity["probability"] for entity in entities]
    assert probabilities == pytest.approx([expected.probability(raw) for raw, _ in found], abs=1e-3)
    assert probabilities != pytest.approx([raw for raw, _ in found], abs=0.05)
    assert [it["score"] for it in entities] == [round(s, 4) for r, _ in sentences for s in r.entities.values()]


@pytest.mark.distributed
def test_a_run_that_is_resumed_on_two_processes_saves_the_same_fit(settings, model, tmp_path, monkeypatch):
    options, train_step = settings | {"output_dir": tmp_path}, Loop.train_step

    def failing(loop, *arguments):
        if loop.state.step == 4:
            raise RuntimeError("stopped")
        return train_step(loop, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "train_step", failing)
        with pytest.raises(RuntimeError, match="stopped"):
            train(TrainConfig(**options))
    train_on(2, options)
    assert json.loads((tmp_path / "metrics.json").read_text())["train"]["resumed_from_step"] == 3
    assert_same_fit(saved(tmp_path / "model")["calibration"], saved(model)["calibration"])


def test_a_model_that_trains_on_does_not_inherit_the_fit(options, model):
    continued = train(TrainConfig(**options | {"model_name_or_path": model})).model_dir
    assert saved(continued).keys().isdisjoint({"calibration", "recall_fit"})
    with pytest.raises(InputError, match=r"without a fit of its recall.*with validation data"):
        load(continued, min_recall=0.9)


def test_without_a_fit_the_probability_is_the_models_own_which_is_said_once(trained_model, model, caplog):
    load(model)(TEXTS[0])
    assert "calibration" not in caplog.text
    tagger = load(trained_model)
    found = [entity["probability"] for words in WORDS[:3] for entity in tagger.tag_words(words)]
    assert caplog.text.count("without a calibration") == 1
    predictions = Predictor(str(trained_model), mixed_precision="no").read(map(Passage.of_words, WORDS[:3]))
    assert found == pytest.approx([it.probability(span) for it in predictions for span in it.entities], abs=1e-3)


def test_min_precision_filters_by_the_logged_threshold_and_holds_on_the_validation_data(model, settings, caplog):
    caplog.set_level("INFO", "ner_trainer")
    gold = list(entities_in(read_corpus(settings["validation_file"])))
    everything, kept = (load(model, min_precision=wanted).tag_words(WORDS) for wanted in (None, 0.7))
    least = float(caplog.text.partition("probability of at least ")[2].split()[0])
    assert kept == [[entity for entity in its if entity["probability"] >= least] for its in everything]
    right = [(e["start"], e["end"], e["label"]) in spans for its, spans in zip(kept, gold, strict=True) for e in its]
    assert 0.7 * len(right) < sum(right) <= len(right) < sum(map(len, everything))
    assert f"({sum(right)} of {len(right)}) and recall {sum(right) / sum(map(len, gold)):.3f}" in caplog.text


def test_the_command_takes_min_precision_and_says_the_threshold(model, capfd):
    text = " ".join(TEXTS[55:70])
    assert main(["predict", str(model), "--text", text, "--min_precision", "0.7", "--mixed_precision", "no"]) == 0
    out, err = capfd.readouterr()
    assert [] != json.loads(out)["entities"] == load(model, min_precision=0.7)(text) != load(model)(text)
    assert err.count("with a probability of at least") == 1


def test_an_unreachable_precision_is_refused_before_the_weights_load(model, trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor._torch_runtime", None)
    with pytest.raises(InputError, match=r"without a calibration.*nothing to go by"):
        load(trained_model, min_precision=0.9)
    with pytest.raises(InputError, match=r"does not bear out a precision of 0\.999"):
        load(model, min_precision=0.999)
    with pytest.raises(InputError, match="lacks 'threshold'"):
        load(with_fit(model, tmp_path / "damaged", {"low_slope": 1}))


@pytest.mark.parametrize("name", ["model", pytest.param("span_model", marks=pytest.mark.slow)])
def test_min_recall_holds_on_the_validation_data_at_the_cost_that_it_states(request, settings, name, caplog):
    model, data = request.getfixturevalue(name), settings["validation_file"]
    caplog.set_level("INFO", "ner_trainer")
    before = evaluate(model, data, mixed_precision="no")
    assert before["leaks"] == json.loads((model.parent / "metrics.json").read_text())["validation"]["leaks"]
    wanted = round(1 - before["leaks"]["mentions"], 2)  # which the best reading does not bear out
    after = evaluate(model, data, min_recall=wanted, mixed_precision="no")
    assert wanted < 1 - after["leaks"]["mentions"]
    assert f"covered {1 - after['leaks']['mentions']:.3f} of the mentions" in caplog.text
    assert f"Precision went from {before['precision']:.3f} to {after['precision']:.3f}" in caplog.text
    assert before["masking"]["other_text"] <= after["masking"]["other_text"]

    def covered(**choice):
        tagged = enumerate(load(model, **choice).tag_words(WORDS))
        return {(row, word) for row, its in tagged for it in its for word in range(it["start"], it["end"])}

    gold = [(row, span) for row, spans in enumerate(entities_in(read_corpus(data))) for span in spans]
    words = covered(min_recall=wanted)
    leaked = sum(any((row, word) not in words for word in range(*span[:2])) for row, span in gold)
    assert covered() < words
    assert leaked / len(gold) == pytest.approx(after["leaks"]["mentions"])


def test_predict_and_redact_take_min_recall(model, tmp_path, capfd):
    (file := tmp_path / "texts.txt").write_text(text := "\n".join(TEXTS))
    assert main(["predict", str(model), "--text", text, "--min_recall", "0.95", "--mixed_precision", "no"]) == 0
    entities = json.loads(capfd.readouterr().out)["entities"]
    assert entities == load(model, min_recall=0.95)(text) != load(model)(text)
    assert entities == predict(model, text=text, min_recall=0.95, mixed_precision="no")[0]["entities"]
    for name, min_recall in (("default", None), ("more", 0.95)):
        redact(model, file, tmp_path / name, min_recall=min_recall, format="lines", mixed_precision="no")
    default, more = (set((tmp_path / name / "texts.txt").read_text().split()) for name in ("default", "more"))
    assert {word for word in more if "[" not in word} < default


def test_a_term_that_crosses_an_entity_uncovers_none_of_it_under_min_recall(model, tmp_path):
    (terms := tmp_path / "terms.csv").write_text("name,type\nLomaxon runs,TERM\n")
    text = "The report by Mateo Lomaxon runs to ninety pages ."
    assert [it["text"] for it in load(model, terms=terms)(text)] == ["Lomaxon runs"]
    tagger = load(model, terms=terms, min_recall=0.5)
    for entities in (tagger(text), tagger.tag_words(text.split())):
        assert [(it["text"], it["label"]) for it in entities] == [("Mateo", "PER"), ("Lomaxon runs", "TERM")]


def test_chosen_types_are_scored_and_fitted_as_if_the_model_had_no_others(model, settings):
    data = settings["validation_file"]
    everything, people = (evaluate(model, data, types=types, mixed_precision="no") for types in (None, "PER"))
    assert people["per_type"] == {"PER": everything["per_type"]["PER"]}
    assert people["leaks"]["mentions"] > everything["masking"]["leaks_by_type"]["PER"]["mentions"]
    assert evaluate(model, data, types=["PER"], min_recall=0.9, mixed_precision="no")["leaks"]["mentions"] < 0.1


def test_the_report_lists_the_leaked_mentions_and_offers_a_recall_that_is_taken(model, settings, tmp_path):
    scores = evaluate(model, settings["validation_file"], report=tmp_path / "report.html", mixed_precision="no")
    for path in (tmp_path / "report.html", model.parent / "report.html"):
        section = path.read_text().partition('<section id="leaks">')[2].partition("</section>")[0]
        assert section.count("<mark>") == round(scores["leaks"]["mentions"] * scores["support"]) > 0
        assert f"the best reading: {scores['leaks']['mentions']:.1%} leaked" in section
    offered = float(section.partition("takes up to ")[2].partition(",")[0])
    load(model, min_recall=offered)
    with pytest.raises(InputError, match="does not bear out a recall"):
        load(model, min_recall=offered + 0.00999)


def test_a_served_model_gives_calibrated_probabilities(model, tmp_path):
    flat = {"low_slope": 1e-9, "high_slope": 1e-9, "intercept": -1}
    doubtful = with_fit(model, tmp_path / "model", saved(model)["calibration"] | flat)
    export(doubtful, tmp_path / "mlflow", format="mlflow")
    [answer] = Answerer(str(tmp_path / "mlflow/model"))(TEXTS[:1])
    assert {entity["probability"] for entity in answer["entities"]} == {0.2689}


@pytest.mark.slow
def test_an_onnx_export_keeps_the_fit(model, tmp_path):
    export(model, tmp_path / "onnx")
    assert saved(tmp_path / "onnx")["calibration"] == saved(model)["calibration"]
    for choice in ({}, {"min_recall": 0.95}):
        expected, found = (list(chain(*load(folder, **choice)(TEXTS))) for folder in (model, tmp_path / "onnx"))
        assert found == [pytest.approx(entity, abs=2e-4) for entity in expected]


@pytest.mark.slow
def test_spacy_gives_the_probabilities_and_keeps_the_choice(model, tmp_path):
    import spacy

    nlp, text = spacy.blank("en"), " ".join(TEXTS[55:70])
    nlp.add_pipe("ner_trainer", config={"model": str(model), "min_precision": 0.7, "mixed_precision": "no"})
    nlp.to_disk(tmp_path / "pipeline")
    found = spacy.load(tmp_path / "pipeline")(text).spans["ner_trainer"].attrs["probabilities"]
    assert found == [entity["probability"] for entity in load(model, min_precision=0.7)(text)]
    assert 0 < len(found) < len(load(model)(text))
    nlp.replace_pipe("ner_trainer", "ner_trainer", config={"model": str(model), "min_recall": 0.95})
    assert len(nlp(" ".join(TEXTS)).ents) > len(load(model)(" ".join(TEXTS)))
