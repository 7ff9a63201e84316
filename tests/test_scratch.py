"""Temporary files go with their process, however it ends."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from ner_trainer.storage import PARTIAL, replace_files, scratch_folder
from ner_trainer.tasks.ner.task import NerTask
from tests.serving.support import TAGGER
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.sample import sample_rows, write_csv


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def terminate_once(condition, command, tmp_path, number=signal.SIGTERM):
    """Start a command with a pipe for its input, and signal it as soon as it has a temporary file."""
    (tmp_path / "tmp").mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-m", "ner_trainer", *map(str, command)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        process.stdin.write(b"text\nAda left.\n")
        process.stdin.flush()
        while not condition():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(number)
        assert process.wait(60) == -number


def test_sigterm_to_convert_leaves_no_draft_and_the_next_run_removes_what_a_kill_left(tmp_path):
    data, out = write_csv(tmp_path / "data.csv", sample_rows("train") * 150), tmp_path / "out"
    out.mkdir()
    command = ["convert", data, out / "copy.jsonl"]
    terminate_once(lambda: files_in(out), command, tmp_path)
    assert not list(out.iterdir())
    terminate_once(lambda: files_in(out), command, tmp_path, signal.SIGKILL)
    assert files_in(out)
    write_csv(data, sample_rows("train"))
    subprocess.run([sys.executable, "-m", "ner_trainer", *map(str, command)], check=True)
    assert [path.name for path in out.iterdir()] == ["copy.jsonl"]


def test_sigterm_to_predict_leaves_no_copy_of_standard_input(tmp_path):
    copies = partial(tmp_path.glob, "tmp/*/input")
    terminate_once(lambda: list(copies()), ["predict", TAGGER, "--format", "csv"], tmp_path)
    assert not list(copies())


def use_temporary_folder(folder):
    tempfile.tempdir = str(folder)


def die_while_saving(folder, number, place):
    """Send a signal once the final model is in its temporary folder, or once its weights have a draft in model/."""
    use_temporary_folder(folder)
    save_model = NerTask.save_model

    def save_and_die(task, model, scratch):
        save_model(task, model, scratch)
        if task.calibration or "validation" not in task.splits:
            os.kill(os.getpid(), number)

    def watch(event, arguments):
        if event == "os.rename" and str(arguments[0]).endswith(f"model.safetensors{PARTIAL}"):
            os.kill(os.getpid(), number)

    if place == "scratch":
        NerTask.save_model = save_and_die
    else:
        sys.addaudithook(watch)


@pytest.mark.parametrize("place", ["scratch", "draft"])
def test_a_resume_removes_what_a_kill_during_a_save_left(options, tmp_path, place):
    (temporary := tmp_path / "tmp").mkdir()
    outcomes_on(1, train_with, options, partial(die_while_saving, temporary, signal.SIGKILL, place))
    assert list(temporary.rglob("model.safetensors"))
    train_on(1, options, partial(use_temporary_folder, temporary))
    assert not list(temporary.rglob("model.safetensors"))
    assert not list(options["output_dir"].rglob("*ner_trainer*"))


def terminate_while_replacing(folder, event_name):
    def watch(event, arguments):
        if event == event_name and f"b{PARTIAL}" in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGTERM)

    sys.addaudithook(watch)
    replace_files(folder, dict.fromkeys("abc", b"new"))


@pytest.mark.parametrize(("event", "expected"), [("open", "old"), ("os.rename", "new")])
def test_sigterm_leaves_all_the_old_files_or_all_the_new_ones(tmp_path, event, expected):
    for name in "abc":
        (tmp_path / name).write_text("old")
    assert outcomes_on(1, terminate_while_replacing, tmp_path, event) == [None]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys("abc", expected)


def test_a_live_scratch_folder_is_private_and_survives_a_sweep_and_a_terminated_worker(tmp_path):
    with scratch_folder(tmp_path) as folder:
        (folder / "text").write_text("Ada")
        with scratch_folder(tmp_path):
            pass
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        assert (files_in(tmp_path), folder.stat().st_mode & 0o777) == ([f"{folder.name}/text"], 0o700)
    assert not list(tmp_path.iterdir())


def test_an_applications_own_handler_is_left_in_place(tmp_path):
    previous = signal.signal(signal.SIGTERM, print)
    try:
        with scratch_folder(tmp_path):
            assert signal.getsignal(signal.SIGTERM) is print
        assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_with_the_cache_off_no_text_outlives_the_command(options, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    variables = {"NER_TRAINER_NO_CACHE": "1", "TMPDIR": str(temporary), "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "ner_trainer", "evaluate", TAGGER, options["train_file"]]
    subprocess.run(command, env=os.environ | variables, check=True)
    assert not list(Path(tmp_path).rglob("*.arrow"))
