"""Training, saving and using a model with a span head."""

import json
import shutil
from itertools import chain

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from ner_trainer import InputError, NerTrainerError, Tagger, TrainConfig, export, read_corpus, train
from ner_trainer.cli import main
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.model import optimizer_arguments
from ner_trainer.manifest import model_files
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.span_decoding import split_outputs
from ner_trainer.tasks.ner.task import NerTask
from tests.support.commands import flags
from tests.support.models import FAMILIES, WORDS
from tests.support.nested import nested_rows, read_spans, write_spans
from tests.support.weights import weights_of

TEXTS = [" ".join(words) for words, _ in nested_rows("train")[:33]]


@pytest.fixture(autouse=True)
def _all_messages(caplog):
    caplog.set_level("INFO", "ner_trainer")


def task_of(options):
    return NerTask(config := TrainConfig(**options), load_splits(config, {}))


def saved_config(model):
    return json.loads((model / "config.json").read_text())


def test_a_span_model_finds_every_kind_of_overlap_in_raw_text(span_model, nested_file):
    expected = {
        (number, " ".join(words[start:end]), name)
        for number, (words, spans) in enumerate(read_spans(nested_file))
        for start, end, name in spans
    }
    answers = Tagger.from_pretrained(span_model, mixed_precision="no")(TEXTS)
    found = {(number, entity["text"], entity["label"]) for number, its in enumerate(answers) for entity in its}
    assert {name for *_, name in found & expected} == {"PER", "SURNAME", "ORG", "TAIL", "LOC", "PLACE"}
    assert len(found ^ expected) < 0.05 * len(expected)
    assert all(its == sorted(its, key=lambda entity: (entity["start"], -entity["end"])) for its in answers)


def test_evaluate_keeps_overlaps_for_a_span_model_and_for_a_tagger_only_when_asked(
    span_model, trained_model, nested_file, capfd
):
    def evaluate(model, *more):
        status = main(["evaluate", str(model), str(nested_file), "--json", *more])
        out, err = capfd.readouterr()
        return json.loads(out) if status == 0 else err

    total = sum(len(spans) for _, spans in read_spans(nested_file))
    assert "--head spans" in evaluate(trained_model)
    spans, tags = evaluate(span_model), evaluate(trained_model, "--on_overlap", "keep")
    assert spans["support"] == tags["support"] == total
    assert spans["recall"] > 0.95 > tags["recall"] > 0.3


def test_a_tagger_learns_the_outermost_and_says_so(options, caplog):
    task_of(options | {"head": "tags", "on_overlap": "keep"})
    flat = sum(len(spans) for _, spans in nested_rows("train", overlaps=())[:33])
    total = sum(len(spans) for _, spans in read_spans(options["train_file"]))
    assert f"{total} entities, {total - flat} are not learnt, since they overlap" in caplog.text


def test_flat_data_makes_a_flat_model(options, train_file):
    assert task_of(options | {"train_file": train_file}).model_config.ner_trainer["overlaps"] == []


def test_a_span_that_fits_no_window_is_warned_of_and_counts_as_missed(options, tmp_path, caplog):
    file = write_spans(tmp_path / "long.jsonl", [(WORDS[:40], [(0, 30, "LONG"), (3, 5, "SHORT"), (20, 26, "SHORT")])])
    options |= {"train_file": file, "test_file": file, "max_length": 16, "num_train_epochs": 60}
    scores = train(TrainConfig(**options)).metrics["test"]
    assert "test data's 3 entities, 1 count as missed, since they fit in no window" in caplog.text
    assert {name: (row["recall"], row["support"]) for name, row in scores["per_type"].items()} == {
        "LONG": (0, 1),
        "SHORT": (1, 2),
    }


@pytest.mark.slow
def test_a_span_nearly_as_long_as_its_window_is_learnt(options, tmp_path):
    file = write_spans(tmp_path / "long.jsonl", [(WORDS[:120], [(2, 115, "LONG"), (3, 5, "SHORT")])])
    options |= {"train_file": file, "test_file": file, "num_train_epochs": 60}
    assert train(TrainConfig(**options)).metrics["test"]["f1"] == 1


# ModernBERT's head has a layer of its own, which is saved with the span head.
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=pytest.mark.floors if family in ("bert", "modernbert") else pytest.mark.slow)
        for family in FAMILIES
    ],
)
def test_the_folder_holds_no_code_and_its_encoder_loads_in_transformers(options, tiny_model, family):
    options |= {"model_name_or_path": tiny_model(family), "max_train_steps": 1}
    model = train(TrainConfig(**options)).model_dir
    assert {path.suffix for path in model.iterdir()} == {".json", ".md", ".safetensors"}
    assert "span_head.safetensors" in model_files(model)
    config = saved_config(model)
    assert config["ner_trainer"]["format_version"] == 3
    assert not config["architectures"][0].endswith("ForTokenClassification")
    encoder, report = AutoModel.from_pretrained(model, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all(key.startswith(("pooler", "decoder")) for key in report["missing_keys"])
    loaded = Predictor(str(model), mixed_precision="no").runtime.model
    assert loaded.get_input_embeddings().weight.equal(encoder.get_input_embeddings().weight)
    state = loaded.state_dict()
    assert all(state[name].equal(weight) for name, weight in weights_of(model).items() if "classifier" in name)


def test_training_on_keeps_the_head_and_each_types_rows(options, span_model, tmp_path, caplog):
    rows = [
        (words, [(start, end, {"LOC": "AAA"}.get(name, name)) for start, end, name in spans])
        for words, spans in nested_rows("train", ["nested"])[:33]
    ]
    options |= {"train_file": write_spans(tmp_path / "new.jsonl", rows), "model_name_or_path": span_model}
    options |= {"head": None, "test_file": options["train_file"], "optim": "sgd", "learning_rate": 1e-9}
    scores = train(TrainConfig(**options, keep_types=False)).metrics["test"]["per_type"]
    assert "keeps ORG, PER, SURNAME; adds AAA; drops (the training data has none) LOC, PLACE, TAIL" in caplog.text
    assert scores.pop("AAA")["recall"] == 0
    assert min(row["f1"] for row in scores.values()) > 0.9


def test_a_stated_head_replaces_the_models_own(options, span_model, train_file, caplog):
    options |= {"model_name_or_path": span_model, "train_file": train_file, "head": "tags", "max_train_steps": 1}
    config = saved_config(train(TrainConfig(**options, keep_types=False)).model_dir)
    assert (config["architectures"], config["ner_trainer"]["format_version"]) == (["BertForTokenClassification"], 3)
    assert "has a head for spans, so its encoder gets a new one for tags" in caplog.text


def test_an_encoder_saved_without_its_span_head_gets_a_new_one(options, span_model, tmp_path, caplog):
    for loader in (AutoModel, AutoTokenizer):
        loader.from_pretrained(span_model).save_pretrained(tmp_path / "encoder")
    result = train(TrainConfig(**options | {"model_name_or_path": tmp_path / "encoder", "max_train_steps": 1}))
    assert "so it gets a new head" in caplog.text
    assert (result.model_dir / "span_head.safetensors").exists()


def test_stating_the_default_head_is_the_same_run_and_another_head_is_not(options, train_file, caplog):
    options |= {"train_file": train_file, "max_train_steps": 1}
    for head in (None, "tags"):
        train(TrainConfig(**options | {"head": head}))
    assert "holds this run, finished" in caplog.text
    with pytest.raises(InputError, match="--head"):
        train(TrainConfig(**options))


@pytest.mark.parametrize(("rate", "multiplier", "head_rate"), [(5e-5, 1, 1e-3), (5e-5, 2, 2e-3), (3e-3, 1, 3e-3)])
def test_the_head_learns_at_a_rate_of_its_own(options, rate, multiplier, head_rate):
    config = TrainConfig(**options | {"learning_rate": rate, "head_lr_multiplier": multiplier})
    model = NerTask(config, {"train": read_corpus(options["train_file"], on_overlap="keep")}).build_model()
    groups = optimizer_arguments(model, config)["params"]
    rates = {weight: rate * group["lr_multiplier"] for group in groups for weight in group["params"]}
    assert rates[model.classifier.keys.weight] == pytest.approx(head_rate)
    assert rates[model.get_input_embeddings().weight] == rate


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "lacks its span_head.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "Cannot load the span_head.safetensors"),
        (lambda path: save_file({"other": torch.zeros(1)}, path), "is another model's"),
    ],
    ids=["absent", "cut", "foreign"],
)
def test_a_damaged_head_is_refused(span_model, tmp_path, damage, cause):
    damage(shutil.copytree(span_model, tmp_path / "model") / "span_head.safetensors")
    with pytest.raises(InputError, match=cause):
        Tagger.from_pretrained(tmp_path / "model")


def test_plan_counts_the_head_of_the_model_that_it_is_given(span_model, trained_model, capfd):
    def activations(model, **options):
        job = flags({"model_name_or_path": model, "vm_size": "Standard_NC4as_T4_v3", **options})
        assert main(["plan", *job, "--json"]) == 0
        return json.loads(capfd.readouterr().out)["breakdown"]["activations"]

    assert activations(span_model) == activations(trained_model, head="spans") > 1.5 * activations(trained_model)


@pytest.mark.slow
def test_an_export_finds_what_its_source_finds(span_model, tmp_path):
    export(span_model, tmp_path / "out")
    texts = [*TEXTS, " ".join(TEXTS).replace(" .", " ,")]
    expected, found = (
        [*chain(*Tagger.from_pretrained(model, max_length=64, mixed_precision="no")(texts))]
        for model in (span_model, tmp_path / "out")
    )
    assert len(found) > 50
    assert found == [pytest.approx(entity, abs=2e-4) for entity in expected]


@pytest.mark.slow
def test_an_export_whose_spans_are_wrong_is_refused(span_model, tmp_path, monkeypatch):
    def without_ends_and_insides(self, inputs, run=OnnxRuntime.__call__):
        split_outputs(outputs := run(self, inputs))[1][..., -2:] = 0
        return outputs

    monkeypatch.setattr(OnnxRuntime, "__call__", without_ends_and_insides)
    with pytest.raises(NerTrainerError, match="differ from PyTorch's"):
        export(span_model, tmp_path / "out", int8=True)
