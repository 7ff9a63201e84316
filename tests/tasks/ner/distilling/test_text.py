import pytest
from datasets import Dataset

from ner_trainer import InputError, TrainConfig, plan
from ner_trainer.data.corpus import content_hash, has_raw_text
from ner_trainer.data.splits import load_splits
from ner_trainer.tasks.ner import build
from ner_trainer.tasks.ner.distillation import DistillationTask, find_leaks, read_unlabelled
from ner_trainer.tasks.ner.splitting import SplittingRule
from tests.support.sample import SAMPLE, sample_rows, write_csv


def corpus_of(*texts):
    return Dataset.from_dict({"tokens": list(map(str.split, texts))})


def test_texts_are_documents_that_the_teachers_rule_splits(tmp_path):
    (file := tmp_path / "raw.csv").write_bytes(
        'id;text\r\n1;"Zoë’s e-mail came. So did Émile."\r\n2;\r\n3;Fin\r\n'.encode("utf-16")
    )
    text = read_unlabelled(TrainConfig(teacher="t", unlabelled_file=file), SplittingRule(cut=["hyphens"]))
    assert list(map(" ".join, text["tokens"])) == ["Zoë ’s e - mail came .", "So did Émile .", "Fin"]
    assert list(text["document"]) == [0, 0, 2]


def test_the_options_of_labelled_files_do_not_describe_the_raw_one(tmp_path):
    def words(**options):
        return read_unlabelled(TrainConfig(teacher="t", unlabelled_file=file, **options), SplittingRule())[0]["tokens"]

    (file := tmp_path / "raw.csv").write_text("id,remark\n1,Grüße\n", encoding="utf-8")
    labelled = {"train_file": "a", "format": "conll", "text_column_name": "id", "encoding": "cp1252"}
    with pytest.raises(InputError, match="Name it with --unlabelled_column_name, or pass --unlabelled_format lines"):
        words(**labelled)
    assert words(**labelled, unlabelled_column_name="remark") == ["Grüße"]
    assert words(unlabelled_column_name="remark", unlabelled_encoding="mac_roman") != ["Grüße"]


@pytest.mark.parametrize(
    ("raw", "is_known"),
    [
        ("Ada Lovelace did n't leave London that year .", True),
        ("ADA LOVELACE DIDN'T LEAVE LONDON THAT YEAR", True),
        ("A Headline Ada Lovelace didn't leave London that year . More", True),
        ("The second sentence of a passage stands alone .", True),
        ("Thanks !", True),
        ("Thanks for the fish .", False),
        ("Ada Lovelace did n't leave London that day .", False),
        ("? ?", False),
    ],
)
def test_held_out_text_is_known_however_it_is_cut(raw, is_known):
    held_out = corpus_of(
        "Ada Lovelace did n't leave London that year .",
        "Thanks .",
        ". .",
        "One . The second sentence of a passage stands alone .",
    )
    assert find_leaks(corpus_of(raw), [held_out]).tolist() == [is_known]


def test_held_out_text_is_left_out_and_counted(distil_options):
    planted = [words for split in ("validation", "test") for words, _ in sample_rows(split)[:2]]
    with distil_options["unlabelled_file"].open("a") as file:
        file.write("".join(" ".join(words).replace(" .", ".") + "\n" for words in planted))
    config = TrainConfig(**distil_options, validation_file=SAMPLE / "validation.csv", test_file=SAMPLE / "test.csv")
    task = DistillationTask(config, load_splits(config, {}))
    assert task.left_out == 4
    assert list(task.unlabelled.examples.corpus["tokens"]) == list(task.text["tokens"])[:40]
    planted_file = write_csv(
        distil_options["unlabelled_file"].with_name("planted.csv"), [(its, ["O"] * len(its)) for its in planted]
    )
    with pytest.raises(InputError, match="also stands in"):
        plan(TrainConfig(**distil_options, validation_file=SAMPLE / "train.csv", test_file=planted_file), gpu_memory=16)


def test_no_copy_of_the_text_that_is_held_back_is_learnt(distil_options):
    distil_options["unlabelled_file"].write_text(distil_options["unlabelled_file"].read_text() * 3)
    task = DistillationTask(TrainConfig(**distil_options | {"holdout_fraction": 0.1}), {})
    held, learnt = (set(map(tuple, its["tokens"])) for its in (task.compared, task.unlabelled.examples.corpus))
    assert (len(held | learnt), held & learnt) == (40, set())


def test_an_earlier_run_without_a_teacher_is_not_taken_for_an_old_release_of_this_one(distil_options):
    corpora = load_splits(config := TrainConfig(**distil_options), {})
    plain = {split: content_hash(corpus) for split, corpus in corpora.items()}
    assert has_raw_text(build(config, corpora, [{"data": plain}]).text)
    assert not has_raw_text(build(config, corpora, [{"data": plain | {"unlabelled": "0", "teacher": "0"}}]).text)


def test_a_short_rehearsal_reads_only_the_start(tmp_path, monkeypatch):
    (file := tmp_path / "raw.txt").write_text("Ada left.\n" * 600)
    monkeypatch.setenv("NER_TRAINER_MAX_TRAIN_STEPS", "2")
    assert len(read_unlabelled(TrainConfig(teacher="t", unlabelled_file=file), SplittingRule())) == 500
