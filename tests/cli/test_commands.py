import io
import json
import os
import shutil
import sys

import psutil
import pytest
import yaml

from ner_trainer import TrainConfig
from ner_trainer.cli import main
from ner_trainer.engine.distributed import join_cluster
from tests.support.commands import ROOT, accelerate_launch, flags
from tests.support.ranks import outcomes_on
from tests.support.sample import SAMPLE, write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights


@pytest.fixture
def run(capfd):
    def run_command(*arguments):
        capfd.readouterr()
        return main([str(argument) for argument in arguments]), *capfd.readouterr()

    return run_command


def test_train_describes_the_run_and_prints_a_table(run, options):
    status, out, err = run(*flags(options), "--test-file", SAMPLE / "test.csv")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if any(c.isalpha() for c in line)] == [
        "test",
        "LOC",
        "ORG",
        "PER",
        "all",
        "95%",
        "By",
        "Leaks",
    ]
    for expected in (
        "Rank 0 of 1: ",
        "global batch 16",
        "precision fp32",
        "33 sentences",
        " PER ",
        "tokens/s",
        "Epoch 2 took",
    ):
        assert expected in err


def test_the_saved_config_repeats_the_run(run, options, tmp_path):
    options |= {"batch_size": None, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "dropout": None}
    assert run("train", *flags(options))[0] == 0
    saved = options["output_dir"] / "config.yaml"
    assert (
        yaml.safe_load(saved.read_text()).items() >= {"batch_size": 8, "max_tokens": "auto", "sharding": "auto"}.items()
    )
    status, out, _ = run("--config", saved, "--output_dir", tmp_path / "again", "--json")
    assert (status, json.loads(out)["train"]["steps"]) == (0, 10)
    assert distance(options["output_dir"] / "model", tmp_path / "again" / "model") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_file": "absent.csv"}, "absent.csv"),
        ({"train_file": None}, "--train_file"),
        ({"learning_rat": 1}, "Did you mean --learning_rate?"),
        ({"learning_rate": "fast"}, "--learning_rate cannot be 'fast'. It takes a number."),
        ({"model_name_or_path": "nobody/nothing"}, "Cannot load the config of nobody/nothing"),
        ({"max_length": 9999}, "at most 512"),
        ({"sharding": "fsdp"}, "there is one"),
        ({"config": "absent.yaml"}, "Cannot read the config file"),
    ],
)
def test_bad_input_exits_2_before_the_model_loads(run, options, monkeypatch, change, message):
    monkeypatch.delattr("ner_trainer.tasks.ner.tag_model.load_weights")
    status, out, err = run(*flags(options | change))
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err
    assert not options["output_dir"].exists()


def test_a_failed_run_exits_1(run, options):
    status, _, err = run(*flags(options | PLAIN_SGD | {"learning_rate": 1e30}))
    assert status == 1
    assert "not been finite" in err


def main_without_stderr(arguments, how):
    if how == "closed":
        os.close(2)
        sys.stderr = None  # as Python leaves it after 2>&-
    else:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
    return main(arguments)


@pytest.mark.parametrize("how", ["closed", "a broken pipe"])
def test_a_run_needs_no_standard_error(options, how):
    assert outcomes_on(1, main_without_stderr, flags(options), how) == [0]
    assert (options["output_dir"] / "metrics.json").exists()
    assert outcomes_on(1, main_without_stderr, ["--nope"], how) == [2]


@pytest.mark.slow
def test_file_names_need_not_be_utf8(run, options, tmp_path):
    name = os.fsdecode("Málaga".encode("latin-1"))
    data, out = shutil.copy(options["train_file"], tmp_path / f"{name}.csv"), tmp_path / name
    assert run(*flags(options | {"train_file": data, "output_dir": out}))[0] == 0
    assert run("--config", out / "config.yaml")[0] == 0
    model = shutil.copytree(out / "model", tmp_path / "model")
    assert run("evaluate", model, data, "--report", out / "again.html")[0] == 0
    assert json.loads(run("check", data, "--json")[1])["corpora"][0]["sentences"] == 33


def test_evaluate_prints_one_json_value(run, trained_model):
    status, out, _ = run("evaluate", trained_model, SAMPLE / "train.csv", "--json")
    assert status == 0
    assert list(json.loads(out))[:5] == ["precision", "recall", "f1", "support", "per_type"]
    assert json.loads(out)["f1"] > 0.9


def test_score_compares_two_files_of_the_same_words(run, tmp_path):
    gold = write_csv(tmp_path / "gold.csv", [(["Ada", "left", "Oslo"], ["B-[b]x", "O", "B-LOC"])])
    (tmp_path / "found.conll").write_text("Ada S-[b]x\nleft O\nOslo O\n")
    scores = json.loads(run("score", gold, tmp_path / "found.conll", "--json", "true")[1])
    assert (scores["precision"], scores["recall"], scores["support"]) == (1, 0.5, 2)
    assert "[b]x" in run("score", gold, tmp_path / "found.conll")[1]
    status, _, err = run("score", gold, SAMPLE / "test.csv")
    assert status == 2
    assert "line 2 has other words" in err


def test_predict_reads_an_argument_a_file_or_standard_input(run, trained_model, tmp_path, monkeypatch):
    text = "Note: Mara Quillon flew to Eldermouth for the talks."
    (tmp_path / "texts.txt").write_text(f"{text}\n\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{text}\n\n"))
    one = run("predict", trained_model, "--text", text)[1]
    assert json.loads(one)["text"] == text
    assert json.loads(one)["entities"][-1]["text"] == "Eldermouth"
    expected = one + '{"text": "", "entities": [], "ner_trainer_record": 1}\n'
    assert run("predict", trained_model, tmp_path / "texts.txt")[1] == run("predict", trained_model)[1] == expected


def test_the_shipped_launch_config_forms_one_group_of_two(options, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    options |= PLAIN_SGD
    config = ROOT / "accelerate_configs" / "cpu_2_processes.yaml"
    done = accelerate_launch("--config_file", config, "-m", "ner_trainer", *flags(options), "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["train"]["world_size"] == 2
    assert "find_unused_parameters" not in done.stderr
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


THREADS_ADVICE = "add `--num_cpu_threads_per_process"
needs_several_cores = pytest.mark.skipif(psutil.cpu_count(logical=False) == 1, reason="one thread is all that there is")


@needs_several_cores
@pytest.mark.parametrize(("threads", "launched", "warned"), [(1, True, True), (2, True, False), (1, False, False)])
def test_idle_cores_are_warned_of_only_under_accelerate_launch(monkeypatch, caplog, threads, launched, warned):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    if launched:
        monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "default")
    with join_cluster(TrainConfig()):
        assert (THREADS_ADVICE in caplog.text) == warned


@needs_several_cores
@pytest.mark.distributed
@pytest.mark.parametrize(
    "threads",
    [[], pytest.param(["--num_cpu_threads_per_process", 2], marks=pytest.mark.exhaustive)],
    ids=["default", "as advised"],
)
def test_the_real_launcher_leaves_cores_idle_unless_given_the_advised_flag(options, monkeypatch, threads):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    done = accelerate_launch("--num_processes", 1, *threads, "-m", "ner_trainer", *flags(options))
    assert done.returncode == 0, done.stderr
    assert (THREADS_ADVICE in done.stderr) == (not threads)


@pytest.mark.distributed
def test_a_launcher_that_starts_one_of_two_processes_is_refused(options):
    done = accelerate_launch("--cpu", "--num_processes", 2, "-m", "ner_trainer", *flags(options))
    assert done.returncode != 0
    assert "would train alone" in done.stderr
