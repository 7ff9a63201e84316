import json
import os
import re
import shutil
from itertools import chain

import numpy as np
import pytest
import transformers

from ner_trainer import InputError, NerTrainerError, Tagger, read_corpus
from ner_trainer.cli import main
from ner_trainer.tasks.ner.export import export
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.predictor import Predictor
from tests.serving.support import TAGGER, files_of
from tests.support.models import FAMILIES
from tests.support.sample import SAMPLE, sample_rows
from tests.support.scoring import scores_of

TEXTS = [" ".join(words) for words, _ in sample_rows("train")[:50]]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture
def _extra_installed(monkeypatch):
    """For the refusals that come before onnx is used."""
    monkeypatch.setattr("ner_trainer.errors.find_spec", lambda module: object())


def with_settings(model, folder, **settings):
    config = shutil.copytree(model, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ner_trainer": settings}))
    return folder


def test_a_missing_extra_gives_the_install_command(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.errors.find_spec", lambda module: None)
    with pytest.raises(InputError, match=r'pip install ".\[onnx\]"'):
        export(str(trained_model), tmp_path / "out")
    with pytest.raises(InputError, match=r'pip install ".\[onnx\]"'):
        Tagger.from_pretrained(with_settings(trained_model, tmp_path / "exported", onnx="fp32"))


@pytest.mark.usefixtures("_extra_installed")
def test_a_pairs_model_and_a_used_folder_are_refused(trained_model, tiny_model, tmp_path):
    pairs = with_settings(tiny_model(head=False), tmp_path / "pairs", task="pairs")
    with pytest.raises(InputError, match="sentence pairs"):
        Tagger.from_pretrained(pairs)
    with pytest.raises(InputError, match="sentence pairs"):
        export(str(pairs), tmp_path / "out")
    with pytest.raises(InputError, match="not an empty folder"):
        export(str(trained_model), pairs)
    assert list(tmp_path.iterdir()) == [pairs]


@pytest.mark.slow
def test_an_export_tags_and_scores_as_its_source(trained_model, tmp_path):
    source = with_settings(trained_model, tmp_path / "source", context=8, max_length=48, splitting={"cut": ["hyphens"]})
    (out := tmp_path / "out").mkdir()
    assert main(["export", str(source), str(out)]) == 0
    assert not list(out.glob("*.safetensors"))
    texts, corpus = [*TEXTS, " ".join(TEXTS)], read_corpus(SAMPLE / "test.csv")
    expected, found = ([*chain(*Tagger.from_pretrained(m, mixed_precision="no")(texts))] for m in (source, out))
    assert len(found) > 50
    assert found == [pytest.approx(entity, abs=2e-4) for entity in expected]
    assert scores_of(Predictor(str(out)), corpus) == scores_of(Predictor(str(source), mixed_precision="no"), corpus)

    with pytest.raises(InputError, match="exported model already"):
        export(str(out), tmp_path / "again")
    with pytest.raises(InputError, match="runs on the CPU"):
        Tagger.from_pretrained(out, device="cuda")
    os.truncate(out / "model.onnx", 1000)
    with pytest.raises(InputError, match="export it again"):
        Tagger.from_pretrained(out)


@pytest.mark.slow
def test_int8_is_smaller_and_nearly_as_good(trained_model, tmp_path):
    assert 1e-4 < export(str(trained_model), tmp_path / "out", int8=True) < 0.1
    import onnx

    weights = onnx.load(tmp_path / "out" / "model.onnx").graph.initializer
    assert sum(len(w.raw_data) for w in weights) < (trained_model / "model.safetensors").stat().st_size / 1.5
    graph = onnx.load(tmp_path / "out" / "model.onnx").graph
    assert [node.op_type for node in graph.node].count("Attention") == 2
    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMulInteger"}
    # With larger weights, the products saturate on x86 processors without VNNI.
    assert {abs(onnx.numpy_helper.to_array(w)).max() for w in weights if w.name in multiplied} == {64}
    assert scores_of(Predictor(str(tmp_path / "out")), read_corpus(SAMPLE / "train.csv"))["f1"] > 0.95
    tagger = Tagger.from_pretrained(tmp_path / "out")
    assert tagger(TEXTS * 2) == list(map(tagger, TEXTS)) * 2


@pytest.mark.slow
def test_an_export_that_is_wrong_at_one_shape_leaves_nothing(tiny_model, tmp_path, monkeypatch):
    def wrong_when_full(self, inputs, run=OnnxRuntime.__call__):
        return np.flip(run(self, inputs), -1 if inputs["input_ids"].shape == (3, 512) else ())

    monkeypatch.setattr(OnnxRuntime, "__call__", wrong_when_full)
    with pytest.raises(NerTrainerError, match="On 3 x 512 subwords"):
        export(tiny_model("roberta"), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_channel_far_larger_than_the_rest_does_not_spoil_int8(trained_model, tmp_path, monkeypatch):
    """The last layer's feed-forward block gets an outlier, as RoBERTa's layers have."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(trained_model)
    layer = model.bert.encoder.layer[-1]
    layer.attention.output.LayerNorm.bias.data[0], layer.intermediate.dense.weight.data[:, 0] = 300, 0
    layer.output.dense.bias.data[0] -= 300  # so that the residual's next norm does not see it
    model.save_pretrained(source := shutil.copytree(trained_model, tmp_path / "model"))
    monkeypatch.setattr("ner_trainer.tasks.ner.export.TOLERANCE", {"int8": 100})
    monkeypatch.setattr("ner_trainer.tasks.ner.export.MAX_CHANGED_SHARE", 1)
    smoothed = export(str(source), tmp_path / "smoothed", int8=True)
    monkeypatch.setattr("ner_trainer.tasks.ner.quantization.MIN_OUTLIER", float("inf"))
    assert 3 * smoothed < export(str(source), tmp_path / "plain", int8=True)


@pytest.mark.slow
def test_a_large_int8_export_keeps_its_weights_in_a_second_file(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    export(str(trained_model), tmp_path / "out", int8=True)
    assert (tmp_path / "out/model.onnx.data").stat().st_size < (trained_model / "model.safetensors").stat().st_size / 2
    assert any(Tagger.from_pretrained(tmp_path / "out")(TEXTS))


@pytest.mark.slow
def test_an_int8_export_that_finds_other_entities_leaves_nothing(trained_model, tmp_path, monkeypatch, capsys):
    def blind_to_short_texts(self, inputs, run=OnnxRuntime.__call__):
        """The probes of the scores are of other shapes."""
        outputs, (rows, length) = run(self, inputs), inputs["input_ids"].shape
        is_blind = rows > 1 and length < 100 and inputs["attention_mask"].all()
        return outputs + 30 * is_blind * (np.array(labels) == "O")

    labels = Predictor(str(trained_model)).codec.labels
    monkeypatch.setattr(OnnxRuntime, "__call__", blind_to_short_texts)
    assert main(["export", str(trained_model), str(tmp_path / "out"), "--int8"]) == 1
    assert "which is over 2%. Nothing was written. Export without --int8." in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_an_export_is_checked_on_the_start_of_the_given_text(trained_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ner_trainer.commands.export.MAX_CHECKED_CHARACTERS", len(TEXTS[0]) + len(TEXTS[1]) + 5)
    lines = [json.dumps({"a": "no", "b": text}) for text in TEXTS[:9]]
    (file := tmp_path / "texts.jsonl").write_text("\n".join([lines[0], '{"torn', *lines[1:]]))
    command = ["export", trained_model, tmp_path / "out", "--int8", "--check_file", file, "--text_column_name", "b"]
    assert main(list(map(str, command))) == 0
    assert re.search(r"they find in 3 texts.* too few to judge by", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--check_file", "absent.txt"], '"absent.txt". Check the path.'),
        (["--check_file", "table.csv"], "Name it with --text_column_name."),
        (["--check_file", "blank.txt", "--text_column_name", "a"], "Drop --text_column_name."),
        (["--check_file", "blank.txt"], "has no text"),
        (["--check_file", "blank.txt", "--encoding", "nonsense"], "nonsense"),
        (["--check_file", "blank.txt", "--format", "mlflow"], "--check_file is for ONNX"),
        (["--text_column_name", "text"], "how --check_file is read"),
    ],
)
def test_a_bad_check_file_is_refused_before_the_model_is_read(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("a,b\n1,2\n3,4\n")
    (tmp_path / "blank.txt").write_text(" \n\n")
    assert main(["export", "./no-model", "out", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "modernbert" else pytest.mark.exhaustive)
        for name in FAMILIES
        if name != "t5"
    ],
)
def test_each_family_exports_to_int8_in_standard_operators(tiny_model, tmp_path, family):
    assert export(tiny_model(family), tmp_path / "out", int8=True) < 0.05
    import onnx

    onnx.checker.check_model(model := onnx.load(tmp_path / "out/model.onnx"), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    matrices = [weight for weight in model.graph.initializer if len(weight.dims) == 2 and min(weight.dims) > 1]
    multiplied = {node.input[1] for node in model.graph.node if node.op_type in ("Gemm", "MatMul", "MatMulInteger")}
    assert {weight.data_type for weight in matrices if weight.name in multiplied} == {onnx.TensorProto.INT8}


@pytest.mark.slow
def test_an_export_has_a_manifest_and_no_name_of_a_data_file(tmp_path):
    export(str(TAGGER), tmp_path / "out")
    files = files_of(tmp_path / "out")
    assert json.loads(files.pop("ner_trainer_onnx.json"))["files"].keys() == files.keys()
    assert b"| train | 16 |" in files["SOURCE.md"]
