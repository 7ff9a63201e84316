"""The exported folder, and its answers. None of this needs mlflow."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

from ner_trainer import InputError, export
from ner_trainer.cli import main
from ner_trainer.commands.export import write_mlflow_model
from ner_trainer.config import TASKS
from ner_trainer.serving.pyfunc import _load_pyfunc
from ner_trainer.tasks import TaskPackage, package_of
from tests.serving.support import EMBEDDER, TAGGER, TEXTS, files_of, predicted, roughly, shared_files_of
from tests.support.commands import ROOT
from tests.support.texts import save_tiny_seq2seq

RECORD = "ner_trainer_mlflow.json"
ONNX = ROOT / "tests" / "tasks" / "ner" / "released_export"
# Serves a text with only the packages that requirements.txt brings, and those that they require.
WITH_ITS_REQUIREMENTS_ALONE = """
import sys
from importlib import metadata
from pathlib import Path
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

wanted, installed = list(map(Requirement, Path(sys.argv[1], "requirements.txt").read_text().split())), set()
while wanted:
    if (name := canonicalize_name(wanted.pop().name)) not in installed and name != "mlflow-skinny":
        installed.add(name)
        others = map(Requirement, metadata.requires(name) or ())
        wanted += [other for other in others if not other.marker or other.marker.evaluate({"extra": ""})]
for module, providers in metadata.packages_distributions().items():
    if module not in sys.modules and installed.isdisjoint(map(canonicalize_name, providers)):
        sys.modules[module] = None
sys.modules.pop("ner_trainer", None)
sys.path.insert(0, f"{sys.argv[1]}/code")
import pandas
from ner_trainer.serving.pyfunc import _load_pyfunc

print(_load_pyfunc(f"{sys.argv[1]}/model").predict(pandas.DataFrame({"text": ["Ada left."]}))["answer"][0])
"""


def answers(model, folder, **columns):
    assert main(["export", str(model), str(folder / "exported"), "--format", "mlflow"]) == 0
    frame = _load_pyfunc(str(folder / "exported" / "model")).predict(pd.DataFrame(columns))
    return list(map(json.loads, frame["answer"]))


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_the_functions_that_commands_and_servers_call(task):
    needed = {name for name in vars(TaskPackage) if not name.startswith("_")}
    assert "load_answering_model" in needed <= vars(package_of(task)).keys()


def test_the_scoring_script_can_set_its_threads_before_numpy_loads():
    script = "import sys, ner_trainer.serving.answering; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_server_warns_of_the_texts_that_each_request_had_cut(tmp_path, caplog):
    for model in (EMBEDDER, save_tiny_seq2seq(tmp_path / "bart", "bart")):
        served = _load_pyfunc(str(model))
        caplog.clear()
        for text in ("Ada left . " * 400, "Ada left ."):
            served.predict(pd.DataFrame({"text": [text]}))
        assert len(re.findall(r"(?:Texts|Sources) cut at .*: 1\n", caplog.text)) == 1


@pytest.mark.floors
def test_a_tagger_answers_as_predict_does(trained_model, tmp_path, capfd):
    texts = [*TEXTS, None]
    expected = predicted(trained_model, [{"text": text} for text in texts], tmp_path, capfd)
    assert expected[0]["entities"]
    assert answers(trained_model, tmp_path, text=texts) == expected


def test_a_span_head_answers_as_predict_does(tmp_path, capfd):
    model = TAGGER.parents[1] / "3" / "tagger"
    text = json.loads(model.with_name("expected.json").read_text())["text"]
    [expected] = predicted(model, [{"text": text}], tmp_path, capfd)
    assert [entity["text"] for entity in expected["entities"]] == ["Mateo Elsworthy", "Elsworthy"]
    assert answers(model, tmp_path, text=[text]) == [expected]


def test_a_model_of_pairs_scores_the_rows_with_a_partner_and_embeds_the_others(tmp_path, capfd):
    [score] = predicted(EMBEDDER, [{"sentence1": "Ada left", "sentence2": "Ada went"}], tmp_path, capfd)
    [embedding] = predicted(EMBEDDER, [{"text": "Ada left"}], tmp_path, capfd)
    found = answers(EMBEDDER, tmp_path, text=["Ada left"] * 3, text_pair=[None, "Ada went", None])
    assert found == roughly([embedding, score, embedding])
    signature = yaml.safe_load((tmp_path / "exported" / "MLmodel").read_text())["signature"]
    columns = {column["name"]: column["required"] for column in json.loads(signature["inputs"])}
    assert columns == {"text": True, "text_pair": False}


def test_a_text_to_text_model_answers_as_predict_does(tmp_path, capfd):
    model = save_tiny_seq2seq(tmp_path / "bart", "bart")
    expected = predicted(model, [{"source": text} for text in TEXTS], tmp_path, capfd)
    assert answers(model, tmp_path, text=TEXTS) == expected


def test_threads_get_their_own_answers_under_their_own_index(trained_model):
    model = _load_pyfunc(str(trained_model))
    frames = [pd.DataFrame({"text": [TEXTS[0] * n, "\ud83d"]}, index=[n, 0], dtype=object) for n in range(1, 17)]
    with ThreadPoolExecutor(8) as pool:
        for frame, found in zip(frames, pool.map(model.predict, frames), strict=True):
            assert [json.loads(answer)["text"] for answer in found["answer"]] == list(frame["text"])
            assert list(found.index) == list(frame.index)
    with pytest.raises(InputError, match="must hold strings, not int"):
        model.predict(pd.DataFrame({"text": ["Ada", 3]}))


def test_it_takes_the_model_from_a_runs_folder_and_nothing_that_lies_beside_it(tmp_path):
    model = shutil.copytree(TAGGER, tmp_path / "run" / "model")
    for name in (".env", "training_args.bin", "pytorch_model.bin", "train.json"):
        (model / name).write_text("private")
    export(tmp_path / "run", tmp_path / "out", format="mlflow")
    assert files_of(tmp_path / "out" / "model") == shared_files_of(TAGGER)
    assert not list((tmp_path / "out").rglob("*.pyc"))
    pip = yaml.safe_load((tmp_path / "out" / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    names = {line.partition("=")[0].rstrip(">") for line in pip}
    assert names >= {"mlflow-skinny", "azureml-inference-server-http", "azureml-ai-monitoring"}
    assert not names & {"accelerate", "datasets", "evaluate", "scipy", "seqeval"}
    assert "--extra-index-url https://download.pytorch.org/whl/cpu" in pip
    assert f"torch=={torch.__version__.partition('+')[0]}" in pip


def test_what_cannot_be_served_is_refused_before_anything_is_written(tmp_path):
    pickled, broken = (shutil.copytree(TAGGER, tmp_path / "several" / name) for name in ("a", "b"))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (broken / "model.safetensors").write_text("cut short")
    (tmp_path / "empty").mkdir()
    for model, settings, message in [
        (pickled, {}, "pickled weights are not shipped"),
        (broken, {}, "Cannot load the weights"),
        (tmp_path / "several", {}, "holds several models"),
        (tmp_path / "empty", {}, "holds no model"),
        (tmp_path / "absent", {}, "does not exist"),
        (TAGGER, {"int8": True}, "Export with it first"),
        (TAGGER, {"format": "pickle"}, "It takes onnx or mlflow"),
    ]:
        with pytest.raises(InputError, match=message):
            export(model, tmp_path / "out", **{"format": "mlflow", **settings})
        assert not (tmp_path / "out").exists()


def test_a_mount_is_filled_in_place_with_mlmodel_last(tmp_path, monkeypatch):
    (tmp_path / "blob").mkdir()
    (tmp_path / "mount").symlink_to(tmp_path / "blob")
    renames = []

    def refuse(source, target):
        renames.append(target.name)
        raise OSError("no rename here")

    monkeypatch.setattr(Path, "replace", refuse)
    export(TAGGER, tmp_path / "mount", format="mlflow")
    assert (tmp_path / "mount").is_symlink()
    assert files_of(tmp_path / "blob" / "model") == shared_files_of(TAGGER)
    assert renames[-2:] == ["MLmodel", RECORD]


@pytest.mark.parametrize("existed", [False, True])
def test_a_full_disk_leaves_the_place_as_it_was(tmp_path, monkeypatch, existed):
    def copy(source, target, copyfile=shutil.copyfile):
        if source.name == "storage.py":
            raise OSError(28, "No space left on device")
        copyfile(source, target)

    if existed:
        (tmp_path / "out").mkdir()
    monkeypatch.setattr(shutil, "copyfile", copy)
    with pytest.raises(InputError, match="No space left"):
        export(TAGGER, tmp_path / "out", format="mlflow")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"] * existed


def test_only_an_export_of_ours_is_written_over(tmp_path):
    out = tmp_path / "out"
    export(EMBEDDER, out, format="mlflow")
    with pytest.raises(InputError, match="not an empty folder"):
        export(TAGGER, out, format="mlflow")
    (out / "notes.txt").write_text("mine")
    write_mlflow_model(TAGGER, out, overwrite=True)
    assert files_of(out / "model") == shared_files_of(TAGGER)
    assert not (out / "model" / "1_Pooling").exists()
    assert (out / "notes.txt").read_text() == "mine"

    whole = files_of(out)
    (out / "MLmodel").unlink()  # as a kill leaves it
    (out / "model" / "model.safetensors").rename(out / "model" / "model.safetensors.ner_trainer-partial")
    export(TAGGER, out, format="mlflow")
    assert files_of(out / "model") == shared_files_of(TAGGER)
    assert files_of(out).keys() == whole.keys()

    (out / RECORD).unlink()
    with pytest.raises(InputError, match="not an empty folder"):
        write_mlflow_model(EMBEDDER, out, overwrite=True)
    assert files_of(out / "model") == shared_files_of(TAGGER)


@pytest.mark.slow
@pytest.mark.parametrize("model", [TAGGER, ONNX, EMBEDDER, "t5"], ids=["tagger", "onnx", "pairs", "text2text"])
def test_the_requirements_are_enough_to_serve(tmp_path, model):
    export(save_tiny_seq2seq(tmp_path / "bart", "bart") if model == "t5" else model, tmp_path / "out", format="mlflow")
    done = subprocess.run([sys.executable, "-c", WITH_ITS_REQUIREMENTS_ALONE, tmp_path / "out"], capture_output=True)
    assert "Ada left." in done.stdout.decode(), done.stderr.decode()


def test_the_export_chooses_the_build_of_torch(tmp_path):
    assert main(["export", str(TAGGER), str(tmp_path / "out"), "--format", "mlflow", "--torch_build", "cu126"]) == 0
    assert "torch==2.13.0+cu126" in (tmp_path / "out" / "conda.yaml").read_text()
    assert main(["export", str(TAGGER), str(tmp_path / "onnx"), "--torch_build", "cu126"]) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a torch that sees no GPU")
def test_a_server_logs_its_device_and_refuses_the_cpu_where_a_gpu_is_required(monkeypatch, capsys):
    _load_pyfunc(str(TAGGER))
    assert " on cpu" in capsys.readouterr().err
    monkeypatch.setenv("NER_TRAINER_REQUIRE_GPU", "1")
    for model in (TAGGER, ONNX):
        with pytest.raises(InputError, match="This deployment needs a GPU"):
            _load_pyfunc(str(model))


LONG = "Ada left the city. " * 200


def test_an_answer_names_the_texts_of_a_pair_that_were_cut(tmp_path):
    texts, partners = ["Ada", LONG, "Ada", LONG, "Ada", LONG], [None, None, "Bo", "Bo", LONG, LONG]
    found = [answer.get("truncated_texts") for answer in answers(EMBEDDER, tmp_path, text=texts, text_pair=partners)]
    assert found == [None, ["text"], None, ["sentence1"], ["sentence2"], ["sentence1", "sentence2"]]


def test_an_answer_names_a_source_that_was_cut_as_predict_does(tmp_path, capfd):
    model, texts = save_tiny_seq2seq(tmp_path / "t5"), ["Ada", "", LONG]
    found = answers(model, tmp_path, text=texts)
    assert ["source" in answer.get("truncated_texts", ()) for answer in found] == [False, False, True]
    assert found == predicted(model, [{"text": text} for text in texts], tmp_path, capfd)


def test_an_inputs_own_field_is_not_taken_for_the_mark_of_a_cut(tmp_path, capfd):
    [found] = predicted(EMBEDDER, [{"text": "Ada", "truncated_texts": ["text"]}], tmp_path, capfd)
    assert found.keys() == {"text", "embedding", "input_truncated_texts"}
