"""What a student learns from which teacher, and what the run says of it."""

import json
import os
import shutil

import pytest
import torch

from ner_trainer import InputError, TrainConfig, audit, evaluate, export, plan
from ner_trainer.cli import main
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.distributed import Cluster
from ner_trainer.tasks.ner import teacher as teacher_module
from ner_trainer.tasks.ner.distillation import DistillationTask
from ner_trainer.tasks.ner.teacher import Teacher
from tests.support.commands import flags
from tests.support.nested import nested_rows, write_spans
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, write_raw


def labels_of(result):
    return set(json.loads((result.model_dir / "config.json").read_text())["label2id"])


@pytest.mark.slow
def test_a_student_with_another_tokenizer_learns_from_the_teacher_alone(distil_options, tiny_model, tmp_path, capsys):
    write_raw(distil_options["unlabelled_file"], 360)
    distil_options |= {"train_file": None, "holdout_fraction": None, "num_train_epochs": 14}
    assert main(["train", *flags(distil_options | {"model_name_or_path": tiny_model("xlm-roberta", head=False)})]) == 0
    found = json.loads((distil_options["output_dir"] / "metrics.json").read_text())["distillation"]
    assert (found["split"], found["unlabelled_sentences"], found["teacher"]["f1"]) == ("unlabelled", 324, None)
    assert found["agreement"] > 0.8
    assert f"against the teacher: {found['agreement']:.4f}" in capsys.readouterr().out
    assert evaluate(distil_options["output_dir"] / "model", SAMPLE / "train.csv")["f1"] > 0.8
    assert audit(distil_options["output_dir"] / "model", SAMPLE / "test.csv"), "which looks for the run's training data"
    card = (distil_options["output_dir"] / "model" / "README.md").read_text()
    assert "on 324 unlabelled sentences" in card
    assert str(distil_options["teacher"].parent) not in card


@pytest.mark.parametrize("train_file", [None, pytest.param(SAMPLE / "train.csv", marks=pytest.mark.slow)])
def test_teacher_and_student_are_compared_on_the_test_data(distil_options, train_file):
    result = train_on(
        1, distil_options | {"train_file": train_file, "test_file": SAMPLE / "test.csv", "max_train_steps": 2}
    )
    found = result.metrics["distillation"]
    assert (
        found["teacher"]["f1"] == evaluate(distil_options["teacher"], SAMPLE / "test.csv", mixed_precision="no")["f1"]
    )
    assert found["student"]["f1"] == result.metrics["test"]["f1"] != found["teacher"]["f1"]
    weights = (result.model_dir / "model.safetensors").stat().st_size
    assert found["student"]["bytes"] == 4 * found["student"]["parameters"] == pytest.approx(weights, rel=0.05)
    assert found["teacher"]["sentences_per_second"] > 0
    assert f"<td>{found['teacher']['f1']:.4f}</td>" in (distil_options["output_dir"] / "report.html").read_text()


@pytest.mark.slow
def test_a_span_teacher_passes_on_nested_entities_and_tags_get_the_outermost(distil_options, tmp_path, caplog):
    rows = nested_rows("train", ["nested"])
    nested = write_spans(tmp_path / "nested.jsonl", rows)
    quick = {"batch_size": 16, "num_train_epochs": 6}
    alone = {"train_file": nested, "head": "spans", "teacher": None, "unlabelled_file": None}
    teacher = train_on(1, distil_options | quick | alone | {"output_dir": tmp_path / "teacher"}).model_dir
    distil_options |= quick | {
        "teacher": teacher,
        "train_file": None,
        "unlabelled_file": write_raw(tmp_path / "all.txt", 360),
    }
    for head, learns_surnames in (("spans", True), ("tags", False)):
        student = train_on(1, distil_options | {"head": head, "output_dir": tmp_path / head}).model_dir
        by_type = evaluate(student, nested, on_overlap="keep")["per_type"]
        assert by_type["PER"]["f1"] > 0.8
        assert (by_type["SURNAME"]["recall"] > 0.5) == learns_surnames
        assert ("pass --head spans" in caplog.text) != learns_surnames


@pytest.mark.slow
def test_an_exported_model_teaches_too(distil_options, tmp_path):
    export(distil_options["teacher"], exported := tmp_path / "onnx")
    found = train_on(1, distil_options | {"teacher": exported, "test_file": SAMPLE / "test.csv"}).metrics[
        "distillation"
    ]
    assert found["teacher"]["f1"] == evaluate(exported, SAMPLE / "test.csv")["f1"]
    assert found["teacher"]["parameters"] is None


def test_a_teacher_sees_its_context_across_shards(distil_options, tmp_path, monkeypatch):
    teacher = shutil.copytree(distil_options["teacher"], tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text())
    config["ner_trainer"]["context"] = 20
    (teacher / "config.json").write_text(json.dumps(config))
    task = DistillationTask(TrainConfig(**distil_options | {"teacher": teacher, "unlabelled_format": "document"}), {})
    monkeypatch.setattr(teacher_module, "WORDS_PER_SHARD", 30)
    monkeypatch.setattr(teacher_module, "MIN_MARGIN_WORDS", 0)  # which would hold most of this text
    task.prepare_on_ranks(Cluster(torch.device("cpu")), tmp_path)
    passages = task.teacher.splitting.split(distil_options["unlabelled_file"].read_text())
    expected = {span: p for it in task.teacher.load("cpu").read(passages) for span, p in it.likely_spans().items()}
    targets = task.unlabelled.targets
    found = {Span(start, end, targets.types[kind]): p for start, end, kind, p, _ in targets.rows.tolist()}
    assert len(targets.rows) == len(expected) > len(task.text)
    assert found == pytest.approx(expected, abs=1e-5)


def test_label_map_renames_merges_and_drops_the_teachers_types(distil_options):
    distil_options |= {"label_map": "PER=NAME,ORG=NAME,LOC=O", "max_train_steps": 1}
    result = train_on(1, distil_options | {"test_file": SAMPLE / "train.csv", "unlabelled_file": SAMPLE / "test.csv"})
    assert labels_of(result) == {"O", "B-NAME", "I-NAME"}
    assert result.metrics["distillation"]["teacher"]["f1"] > 0.95


def test_a_map_that_the_teacher_was_trained_with_is_not_applied_again(distil_options, options):
    swap = {"label_map": "PER=LOC,LOC=PER"}
    teacher = train_on(1, options | swap | {"max_train_steps": 1}).model_dir
    assert Teacher(TrainConfig(**distil_options | swap)).types == ["PER", "ORG", "LOC"]
    assert Teacher(TrainConfig(**distil_options | swap | {"teacher": teacher})).types == ["LOC", "ORG", "PER"]


def test_a_type_that_the_teacher_lacks_is_refused_and_one_that_the_data_lacks_is_warned_of(
    distil_options, tmp_path, caplog
):
    (gold := tmp_path / "gold.conll").write_text("Ada B-PERSON\nleft O\n")
    with pytest.raises(InputError, match=r"has PERSON, which the teacher does not find.*--label_map PERSON=PER"):
        train_on(1, distil_options | {"train_file": gold})
    config = TrainConfig(**distil_options | {"train_file": gold, "label_map": "PERSON=PER"})
    assert "B-LOC" in DistillationTask(config, load_splits(config, {})).model_config.label2id
    assert "The teacher finds LOC, ORG, which the training data lacks" in caplog.text


@pytest.mark.slow
def test_a_run_is_identified_by_the_content_of_its_teacher_and_text_and_not_their_paths(
    distil_options, tmp_path, monkeypatch
):
    first = train_on(1, distil_options)
    moved = {
        "teacher": shutil.copytree(distil_options["teacher"], tmp_path / "moved"),
        "unlabelled_file": shutil.copy(distil_options["unlabelled_file"], tmp_path / "moved.txt"),
    }
    monkeypatch.delattr(teacher_module._ShardedCorpus, "score")  # so nothing below is scored again
    assert train_on(1, distil_options | moved).metrics == first.metrics
    assert train_on(1, distil_options | moved | {"seed": 1, "overwrite_output_dir": True}).metrics != first.metrics
    with pytest.raises(InputError, match="its unlabelled data differs"):
        train_on(1, distil_options | {"seed": 1, "unlabelled_file": write_raw(tmp_path / "fewer.txt", 39)})
    with (moved["teacher"] / "config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match="its teacher differs"):
        train_on(1, distil_options | moved | {"seed": 1})


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_plan_counts_the_raw_text_and_scores_none_of_it(distil_options, head, caplog, monkeypatch):
    monkeypatch.delattr(teacher_module._ShardedCorpus, "score")
    short = plan(TrainConfig(**distil_options, head=head), gpu_memory=16)
    distil_options["unlabelled_file"].write_text(("Mateo , " * 200 + "\n") * 16)
    long = plan(TrainConfig(**distil_options | {"train_file": None}, head=head), gpu_memory=16)
    assert long["breakdown"]["activations"] > 3 * short["breakdown"]["activations"]
    assert "rough" not in caplog.text


def test_an_unusable_teacher_or_text_is_refused_before_anything_is_written(distil_options, tiny_model, tmp_path):
    (blank := tmp_path / "blank.txt").write_text("\n \n")
    os.mkfifo(pipe := tmp_path / "pipe")
    for change, message in [
        ({"teacher": None}, "--unlabelled_file needs --teacher"),
        ({"unlabelled_file": None}, "--teacher needs --unlabelled_file"),
        ({"task": "pairs"}, "--teacher is for --task ner"),
        ({"teacher": tiny_model(head=False)}, "--teacher cannot be used.*has not been trained to tag words"),
        ({"unlabelled_file": tmp_path / "absent"}, "There is no file .* Check the path of --unlabelled_file"),
        ({"unlabelled_file": pipe}, "is a pipe or a device"),
        ({"unlabelled_file": blank}, "holds no text"),
        ({"test_file": SAMPLE / "train.csv"}, "also stands in the validation or test data"),
        ({"label_map": "PER=O,LOC=O,ORG=O", "train_file": None}, "drops every type of the teacher"),
    ]:
        with pytest.raises(InputError, match=message):
            train_on(1, distil_options | change)
    assert not distil_options["output_dir"].exists()
