"""What release 8d6dfc4 stored opens whole, through public names alone. expected.json holds that release's answers.

Change none of the examples. They are as it wrote them, less the absolute paths: those in each config.yaml are
relative, and the ONNX graphs lack their stack traces. What is bulky, or has code for a linter, is an archive.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

import ner_trainer
from ner_trainer.cli import main
from tests.support.commands import ROOT
from tests.support.weights import TOLERANCE, assert_same_training, distance

RELEASE = Path(__file__).with_name("formats") / "release-8d6dfc4"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
TEXTS = EXPECTED["texts"]
FP32 = {"mixed_precision": "no"}
slow = pytest.mark.slow

PYFUNC = """
import json, sys, mlflow.pyfunc, pandas

answers = mlflow.pyfunc.load_model("mlflow").predict(pandas.DataFrame({"text": json.loads(sys.argv[1])}))
files = [module.__file__ for name, module in list(sys.modules.items()) if name.partition(".")[0] == "ner_trainer"]
print(json.dumps([files, list(map(json.loads, answers["answer"]))]))
"""


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "saved"))


def unpack(name):
    with tarfile.open(f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # which the first Python 3.10s lack
        archive.extractall()


def read_json(path):
    return json.loads(Path(path).read_text())


def files_of(folder):
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_holds(found, stored, tolerance=1e-3):
    """A later release may add keys, but not drop or change one."""
    if isinstance(stored, dict):
        assert found.keys() >= stored.keys()
        for key, value in stored.items():
            assert_holds(found[key], value, tolerance)
    elif isinstance(stored, list):
        assert len(found) == len(stored), (found, stored)
        for item, value in zip(found, stored, strict=True):
            assert_holds(item, value, tolerance)
    else:
        assert found == (pytest.approx(stored, abs=tolerance) if isinstance(stored, float) else stored)


@pytest.fixture(params=["calibrated", pytest.param("onnx-fp32", marks=slow), pytest.param("onnx-int8", marks=slow)])
def tagger(request):
    """Its folder, and how far its numbers may stray: int8 kernels differ among CPUs."""
    if request.param.startswith("onnx"):
        unpack("onnx")
    return request.param, 0.02 if request.param == "onnx-int8" else 1e-3


def test_a_tagger_gives_the_same_entities_and_probabilities(tagger):
    model, tolerance = tagger
    assert_holds(ner_trainer.Tagger.from_pretrained(model, **FP32)(TEXTS), EXPECTED[model]["all"], tolerance)


@pytest.mark.parametrize("option", ["threshold", "min_precision"])
def test_a_tagger_leaves_out_the_same_entities(tagger, option, capsys):
    model, tolerance = tagger
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    assert main(["predict", model, "texts.jsonl", f"--{option}", str(EXPECTED[option]), "--mixed_precision", "no"]) == 0
    found = [json.loads(line)["entities"] for line in capsys.readouterr().out.splitlines()]
    assert_holds(found, EXPECTED[model][option], tolerance)
    assert 0 < sum(map(len, found)) < sum(map(len, EXPECTED[model]["all"]))


def test_a_tagger_refuses_a_precision_that_its_validation_data_did_not_show(tagger):
    with pytest.raises(ner_trainer.InputError, match="Of its 34 surest, 31 were right"):
        ner_trainer.Tagger.from_pretrained(tagger[0], min_precision=0.9, **FP32)


@slow
@pytest.mark.parametrize("code", ["current", "bundled"])
def test_an_mlflow_model_gives_the_same_answers(code):
    """Each has a process of its own, since MLflow leaves the bundled code on sys.path."""
    unpack("job-and-mlflow")
    script = "import ner_trainer" * (code == "current") + PYFUNC
    done = subprocess.run([sys.executable, "-c", script, json.dumps(TEXTS)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    files, answers = json.loads(done.stdout.splitlines()[-1])
    package = Path(ner_trainer.__file__).parent if code == "current" else Path("mlflow/code/ner_trainer")
    assert {Path(file).resolve().is_relative_to(package.resolve()) for file in files} == {True}
    assert_holds(answers, EXPECTED["mlflow"], 0.02)  # it runs in bf16 where the hardware has it


def test_a_text_to_text_model_generates_the_same_and_earns_the_same_scores():
    unpack("text2text")
    stored = EXPECTED["text2text"]
    assert_holds(ner_trainer.predict("text2text", stored["sources"], **FP32), stored["answers"])
    assert_holds(ner_trainer.evaluate("text2text", "texts.csv", **FP32), stored["scores"], 1e-5)


def test_a_finished_run_is_not_trained_again_or_changed(capsys):
    before = files_of("finished")
    assert main(["train", "--config", "finished/config.yaml"]) == 0
    assert "holds this run, finished" in capsys.readouterr().err
    result = ner_trainer.train(ner_trainer.TrainConfig(**yaml.safe_load(Path("finished/config.yaml").read_text())))
    assert_holds(result.metrics, EXPECTED["finished"]["metrics"], 0)
    assert files_of("finished") == before


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_held_out_split_reads_back_whole(split):
    corpus, stored = ner_trainer.read_corpus(f"finished/splits/{split}.jsonl"), EXPECTED["finished"]["splits"][split]
    assert len(corpus) == stored["size"]
    assert_holds(corpus.to_list(), stored["rows"])


@pytest.mark.parametrize("split", ["validation", "test"])
def test_evaluate_gives_the_scores_that_a_finished_run_stored(split):
    scores = ner_trainer.evaluate("finished/model", f"finished/splits/{split}.jsonl", **FP32)
    assert_holds(scores, EXPECTED["finished"]["scores"][split])
    assert_holds(scores, read_json("finished/metrics.json")[split])


def test_overwriting_replaces_a_finished_run_and_keeps_the_users_files():
    before = files_of("finished")
    own = [Path("finished", folder, "notes.txt") for folder in (".", "model", "splits", "checkpoints")]
    for path in own:
        path.write_text("mine")
    changes = ["--max_train_steps", "2", "--split_seed", "1"]
    assert main(["train", "--config", "finished/config.yaml", "--overwrite_output_dir", *changes]) == 0
    assert_holds(read_json("finished/metrics.json"), {"train": {"steps": 2, "resumed_from_step": 0}})
    after = files_of("finished")
    assert [name for name in before if after.get(name) == before[name] and "tokenizer" not in name] == []
    assert [path.read_text() for path in own] == ["mine"] * len(own)


def test_crossval_skips_its_finished_folds_and_gives_the_same_summary(capsys):
    unpack("crossval")
    folds = [files_of(f"crossval/fold-{number}") for number in (1, 2)]
    audit = Path("crossval/audit.jsonl")
    findings = list(map(json.loads, audit.read_text().splitlines()))
    assert (
        main(["crossval", "--config", "crossval/fold-1/config.yaml", "--output_dir", "crossval", "--folds", "2"]) == 0
    )
    assert capsys.readouterr().err.count("holds this run, finished") == 2
    assert [files_of(f"crossval/fold-{number}") for number in (1, 2)] == folds
    assert_holds(read_json("crossval/metrics.json"), EXPECTED["crossval"])
    assert len(audit.read_text().splitlines()) == len(findings)


@slow
def test_a_job_rehearses_with_its_own_code_and_trains_the_same_model():
    unpack("job-and-mlflow")
    job = yaml.safe_load((job_file := Path("job/job.yml")).read_text())
    # A rehearsal inherits almost nothing, so the job itself must carry the network guard.
    job["environment_variables"] |= {
        "PYTHONPATH": str(ROOT / "tests" / "support" / "guard"),
        "TESTS_CONNECTION_LOG": os.environ["TESTS_CONNECTION_LOG"],
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    job_file.write_text(yaml.safe_dump(job, sort_keys=False))
    with Path("job/code/ner_trainer/__init__.py").open("a") as file:
        file.write(f"\nopen({str(Path('its code ran').absolute())!r}, 'w').close()\n")

    [step] = ner_trainer.azure_rehearse(job_file)
    assert Path("its code ran").exists()
    assert step["metrics"]["train"]["steps"] == EXPECTED["job"]["train"]["steps"]
    assert_holds(step["metrics"]["test"], EXPECTED["job"]["test"])
    assert_same_training(step["outputs"]["model"] / "model", "job-model", "base")


def test_a_stopped_run_with_dropout_and_adamw_ends_as_the_unbroken_one():
    assert distance("stopped/model", "unbroken") > 100 * TOLERANCE, "its best model so far is not the last one"
    assert main(["train", "--config", "stopped/config.yaml"]) == 0
    metrics = read_json("stopped/metrics.json")
    assert metrics["train"]["resumed_from_step"] == EXPECTED["stopped_at"]
    assert_same_training("stopped/model", "unbroken", "base")
    assert_holds(metrics, {split: EXPECTED["unbroken"][split] for split in ("validation", "test")})
