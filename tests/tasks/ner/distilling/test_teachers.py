"""What a student learns from which teacher, and what the run says of it."""

import json
import shutil

import pytest
import torch

from ner_trainer import InputError, TrainConfig, audit, evaluate, export, plan
from ner_trainer.cli import main
from ner_trainer.engine.distributed import Cluster
from ner_trainer.tasks.ner import distillation
from ner_trainer.tasks.ner.distillation import DistillationTask, Teacher
from tests.support.commands import flags
from tests.support.nested import nested_rows, write_spans
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, write_raw


def labels_of(result):
    return set(json.loads((result.model_dir / "config.json").read_text())["label2id"])


def test_without_labels_it_compresses_a_model_into_another_tokenizer(taught, tiny_model, tmp_path, capsys):
    write_raw(taught["unlabelled_file"], 360)
    taught |= {"train_file": None, "holdout_fraction": None, "num_train_epochs": 14}
    assert main(["train", *flags(taught | {"model_name_or_path": tiny_model("xlm-roberta", head=False)})]) == 0
    found = json.loads((taught["output_dir"] / "metrics.json").read_text())["distillation"]
    assert (found["split"], found["unlabelled_sentences"], found["teacher"]["f1"]) == ("unlabelled", 324, None)
    assert found["agreement"] > 0.8
    assert f"against the teacher: {found['agreement']:.4f}" in capsys.readouterr().out
    assert evaluate(taught["output_dir"] / "model", SAMPLE / "train.csv")["f1"] > 0.8
    assert audit(taught["output_dir"] / "model", SAMPLE / "test.csv"), "which looks for the run's training data"
    card = (taught["output_dir"] / "model" / "README.md").read_text()
    assert "on 324 unlabelled sentences" in card
    assert str(taught["teacher"].parent) not in card


@pytest.mark.parametrize("train_file", [None, SAMPLE / "train.csv"])
def test_the_run_sets_the_two_side_by_side_on_the_test_data(taught, train_file):
    result = train_on(1, taught | {"train_file": train_file, "test_file": SAMPLE / "test.csv", "max_train_steps": 2})
    found = result.metrics["distillation"]
    assert found["teacher"]["f1"] == evaluate(taught["teacher"], SAMPLE / "test.csv", mixed_precision="no")["f1"]
    assert found["student"]["f1"] == result.metrics["test"]["f1"] != found["teacher"]["f1"]
    weights = (result.model_dir / "model.safetensors").stat().st_size
    assert found["student"]["bytes"] == 4 * found["student"]["parameters"] == pytest.approx(weights, rel=0.05)
    assert found["teacher"]["sentences_per_second"] > 0
    assert f"<td>{found['teacher']['f1']:.4f}</td>" in (taught["output_dir"] / "report.html").read_text()


def test_a_span_teacher_passes_on_nested_entities_and_tags_get_the_outermost(taught, tmp_path, caplog):
    rows = nested_rows("train", ["nested"])
    nested = write_spans(tmp_path / "nested.jsonl", rows)
    quick = {"batch_size": 16, "num_train_epochs": 6}
    alone = {"train_file": nested, "head": "spans", "teacher": None, "unlabelled_file": None}
    teacher = train_on(1, taught | quick | alone | {"output_dir": tmp_path / "teacher"}).model_dir
    taught |= quick | {"teacher": teacher, "train_file": None, "unlabelled_file": write_raw(tmp_path / "all.txt", 360)}
    for head, learns_surnames in (("spans", True), ("tags", False)):
        student = train_on(1, taught | {"head": head, "output_dir": tmp_path / head}).model_dir
        by_type = evaluate(student, nested, on_overlap="keep")["per_type"]
        assert by_type["PER"]["f1"] > 0.8
        assert (by_type["SURNAME"]["recall"] > 0.5) == learns_surnames
        assert ("pass --head spans" in caplog.text) != learns_surnames


@pytest.mark.slow
def test_an_exported_model_teaches_too(taught, tmp_path):
    export(taught["teacher"], exported := tmp_path / "onnx")
    found = train_on(1, taught | {"teacher": exported, "test_file": SAMPLE / "test.csv"}).metrics["distillation"]
    assert found["teacher"]["f1"] == evaluate(exported, SAMPLE / "test.csv")["f1"]
    assert found["teacher"]["parameters"] is None


def test_a_teacher_sees_its_context_across_the_parts(taught, tmp_path, monkeypatch):
    teacher = shutil.copytree(taught["teacher"], tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text())
    config["ner_trainer"]["context"] = 20
    (teacher / "config.json").write_text(json.dumps(config))
    task = DistillationTask(TrainConfig(**taught | {"teacher": teacher, "unlabelled_format": "document"}), {})
    monkeypatch.setattr(distillation, "WORDS_A_PART", 30)
    task.prepare_on_ranks(Cluster(torch.device("cpu")), tmp_path)
    readings = task.teacher.load("cpu").read(task.text["tokens"], [False] + [True] * len(task.text))
    for number, reading in enumerate(readings):
        assert task.taught.targets.likely_in(number) == pytest.approx(reading.likely_spans(), abs=1e-5)


def test_label_map_renames_merges_and_drops_the_teachers_types(taught):
    result = train_on(
        1,
        taught
        | {
            "label_map": "PER=NAME,ORG=NAME,LOC=O",
            "test_file": SAMPLE / "train.csv",
            "unlabelled_file": SAMPLE / "test.csv",
        },
    )
    assert labels_of(result) == {"O", "B-NAME", "I-NAME"}
    assert result.metrics["distillation"]["teacher"]["f1"] > 0.95


def test_a_map_that_the_teacher_was_trained_with_is_not_applied_again(taught, options):
    swap = {"label_map": "PER=LOC,LOC=PER"}
    teacher = train_on(1, options | swap | {"max_train_steps": 1}).model_dir
    assert Teacher(TrainConfig(**taught | swap)).types == ["PER", "ORG", "LOC"]
    assert Teacher(TrainConfig(**taught | swap | {"teacher": teacher})).types == ["LOC", "ORG", "PER"]


def test_types_that_only_one_side_has(taught, tmp_path, caplog):
    (gold := tmp_path / "gold.conll").write_text("Ada B-PERSON\nleft O\n")
    with pytest.raises(InputError, match=r"has PERSON, which the teacher does not find.*--label_map PERSON=PER"):
        train_on(1, taught | {"train_file": gold})
    assert "B-LOC" in labels_of(train_on(1, taught | {"train_file": gold, "label_map": "PERSON=PER"}))
    assert "The teacher finds LOC, ORG, which the training data lacks" in caplog.text


def test_the_teacher_and_the_text_are_the_run_and_their_paths_are_not(taught, tmp_path, monkeypatch):
    first = train_on(1, taught)
    moved = {
        "teacher": shutil.copytree(taught["teacher"], tmp_path / "moved"),
        "unlabelled_file": shutil.copy(taught["unlabelled_file"], tmp_path / "moved.txt"),
    }
    monkeypatch.delattr(distillation._Reader, "score")  # so nothing below is scored again
    assert train_on(1, taught | moved).metrics == first.metrics
    assert train_on(1, taught | moved | {"seed": 1, "overwrite_output_dir": True}).metrics != first.metrics
    with pytest.raises(InputError, match="its unlabelled data differs"):
        train_on(1, taught | {"seed": 1, "unlabelled_file": write_raw(tmp_path / "fewer.txt", 39)})
    with (moved["teacher"] / "config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match="its teacher differs"):
        train_on(1, taught | moved | {"seed": 1})


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_plan_counts_the_raw_text_and_scores_none_of_it(taught, head, caplog, monkeypatch):
    monkeypatch.delattr(distillation._Reader, "score")
    short = plan(TrainConfig(**taught, head=head), gpu_memory=16)
    taught["unlabelled_file"].write_text(("Mateo , " * 200 + "\n") * 16)
    long = plan(TrainConfig(**taught | {"train_file": None}, head=head), gpu_memory=16)
    assert long["breakdown"]["activations"] > 3 * short["breakdown"]["activations"]
    assert "rough" not in caplog.text


def test_what_cannot_teach_is_refused(taught, tiny_model, tmp_path):
    (blank := tmp_path / "blank.txt").write_text("\n \n")
    for change, message in [
        ({"teacher": None}, "--unlabelled_file needs --teacher"),
        ({"unlabelled_file": None}, "--teacher needs --unlabelled_file"),
        ({"task": "pairs"}, "--teacher is for --task ner"),
        ({"teacher": tiny_model(head=False)}, "--teacher cannot be used.*has not been trained to tag words"),
        ({"unlabelled_file": tmp_path / "absent"}, "There is no file .* Check the path of --unlabelled_file"),
        ({"unlabelled_file": blank}, "holds no text"),
        ({"test_file": SAMPLE / "train.csv"}, "also stands in the validation or test data"),
        ({"label_map": "PER=O,LOC=O,ORG=O", "train_file": None}, "drops every type of the teacher"),
    ]:
        with pytest.raises(InputError, match=message):
            train_on(1, taught | change)
    assert not taught["output_dir"].exists()
