"""Rare words are planted in the data, and must turn up only where docs/privacy.md says that they do."""

import os
import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from ner_trainer import TrainConfig, azure_endpoint, azure_job, azure_rehearse, export, train
from ner_trainer.cli import main
from ner_trainer.data.inputs import has_private_data
from ner_trainer.migrations import without_file_names
from tests.azure.conftest import guarded  # noqa: F401
from tests.serving.support import TAGGER, files_of
from tests.support.commands import ROOT, flags
from tests.support.fake_hub import fake_hub
from tests.support.sample import sample_rows, write_csv

IN_TEXT, IN_NAME, IN_UNREAD = "Zqxwvutext", "Zqxwvuname", "Zqxwvuunread"


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working folder that every user can enter, with the cache and the temporary files inside it."""
    folder = Path(tempfile.mkdtemp(prefix="privacy-"))
    folder.chmod(0o755)
    (folder / "tmp").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)
    shutil.rmtree(folder)


def plant(folder, name, split, mode=0o600):
    """Write a labelled file that has a rare word in every sentence and another in its name, beside an unread file."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    rows = [([IN_TEXT, *words], ["B-PER", *tags]) for words, tags in sample_rows(split)[:60]]
    (file := write_csv(folder / f"{IN_NAME} {name}.csv", rows)).chmod(mode)
    (folder / "contract.pdf").write_text(IN_UNREAD)
    return file


def places_of(word, root):
    """The files that hold a word in their content or their name. Links are not followed."""
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return {
        file.relative_to(root).as_posix()
        for file in files
        if not file.is_symlink() and (word in file.name or word.lower().encode() in file.read_bytes().lower())
    }


def others_can_read(file, root):
    above = [folder for folder in file.parents if folder.is_relative_to(root)]
    return bool(file.stat().st_mode & 0o044) and all(folder.stat().st_mode & 0o011 for folder in above)


def documented_places():
    """From the page's table: the patterns of the paths that may hold the text, and those that may hold its names."""
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs/privacy.md").read_text().splitlines() if line[:3] == "| `"]
    table = [([path.strip(" `") for path in row[0].split(",")], row[1:3]) for row in rows if len(row) == 4]
    return (
        [f"{path}*" for paths, holds in table if holds[column].strip() != "No" for path in paths] for column in (0, 1)
    )


@pytest.mark.slow
def test_planted_words_are_found_only_where_the_docs_say(work, tiny_model, guarded, tmp_path):  # noqa: F811
    plant("data", "records", "train")
    test_file = plant("gold", "scored", "test")
    options = {"train_file": "data", "model_name_or_path": tiny_model(), "max_train_steps": 4, "mixed_precision": "no"}

    with fake_hub(tmp_path / "hub") as hub:
        train(TrainConfig(**options, output_dir="out", push_to_hub=True))
    assert hub.repos["ada/out"].private
    for name, content in hub.repos["ada/out"].files.items():
        (work / "hub" / name).parent.mkdir(exist_ok=True)
        (work / "hub" / name).write_bytes(content)
    export("out/model", "onnx")
    export("out", "mlflow-model", format="mlflow")
    azure_rehearse(azure_endpoint("out", "endpoint"))
    hardware = {"vm_size": "Standard_NC4as_T4_v3", "register": "ner", "launcher": "pytorch"}
    [job] = azure_rehearse(guarded(azure_job(TrainConfig(**options), "job", register_format="mlflow", **hardware)))
    pipeline_file = azure_job(TrainConfig(**options, test_file=test_file), "pipeline/job", pipeline=True, **hardware)
    _, step, _ = azure_rehearse(guarded(pipeline_file))

    shipped = ["hub", "onnx", "mlflow-model", "endpoint", "out/model", job["outputs"]["mlflow_model"]]
    for folder in (*shipped, job["outputs"]["model"], step["outputs"]["model"]):
        assert [file for file in Path(folder).rglob("model.*") if file.suffix in (".safetensors", ".onnx")]
        for word in (IN_TEXT, IN_NAME, IN_UNREAD):
            assert not places_of(word, folder), (folder, word)
    assert not places_of(str(ROOT), "onnx"), "nor do the paths of this machine travel"
    assert places_of(IN_UNREAD, work) == {"data/contract.pdf", "gold/contract.pdf"}
    for word, patterns in zip((IN_TEXT, IN_NAME), documented_places(), strict=True):
        found = {path for path in places_of(word, work) if not path.startswith(("data/", "gold/"))}
        assert {"out/splits/test.jsonl", "out/report.html", "job/rehearsal-1/outputs/run/splits/test.jsonl"} <= found
        named = {path: path.removeprefix("pipeline/").replace("rehearsal-1", "rehearsal-N") for path in found}
        assert [path for path in found if not any(fnmatch(named[path], pattern) for pattern in patterns)] == []
        assert [path for path in found if others_can_read(work / path, work)] == []


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o640, 0o755), (0o644, 0o700)])
def test_data_is_private_unless_every_user_can_read_it_and_enter_its_folder(work, file_mode, folder_mode):
    config = TrainConfig(train_file=plant("data", "records", "train", 0o644))
    assert not has_private_data(config, [])
    Path(config.train_file).chmod(file_mode)
    Path("data").chmod(folder_mode)
    assert has_private_data(config, [])


@pytest.mark.parametrize(("file_mode", "is_open"), [(0o644, True), (0o600, False)])
def test_no_copy_of_a_text_has_more_readers_than_its_source(work, tiny_model, file_mode, is_open):
    file = plant("data", "records", "train", file_mode)
    short = flags({"train_file": file, "model_name_or_path": tiny_model(), "max_train_steps": 1})
    for command in (
        ["train", *short, "--output_dir", "out"],
        ["crossval", *short, "--output_dir", "cv", "--folds", "2"],
        ["evaluate", "out/model", str(file), "--report", "errors.html"],
        ["convert", str(file), "copy.jsonl"],
        [
            "azure",
            "job",
            "--train_file",
            str(file),
            "--out",
            "job",
            "--vm_size",
            "Standard_NC4as_T4_v3",
            "--skip_checks",
        ],
    ):
        assert main(command) == 0
    copies = places_of(IN_TEXT, work) | places_of(IN_NAME, work)
    cached = {path for path in copies if path.startswith("cache/")}
    written = {path for path in copies - cached if not path.startswith("data/")}
    assert cached
    assert written >= {"out/splits/test.jsonl", "cv/audit.jsonl", "cv/fold-2/report.html", "errors.html", "copy.jsonl"}
    assert {path for path in cached | written if others_can_read(work / path, work)} == (written if is_open else set())
    assert others_can_read(work / "out/model/model.safetensors", work), "a server may run as another user"


def test_a_private_text_beside_open_labels_counts(work):
    Path("note.txt").write_text("Ada left.")
    Path("note.txt").chmod(0o600)
    Path("note.ann").write_text("T1\tPER 0 3\tAda\n")
    assert main(["convert", "note.ann", "copy.jsonl"]) == 0
    assert not others_can_read(work / "copy.jsonl", work)


def test_convert_keeps_the_mode_and_the_link_of_the_file_that_it_replaces(work):
    file = plant("data", "records", "train", 0o644)
    Path("copy.jsonl").touch(0o600)
    Path("link.jsonl").symlink_to("copy.jsonl")
    assert main(["convert", str(file), "link.jsonl"]) == 0
    assert (Path("copy.jsonl").stat().st_mode & 0o777, Path("link.jsonl").is_symlink()) == (0o600, True)
    assert IN_TEXT in Path("copy.jsonl").read_text()


def test_a_local_data_set_leaves_no_copy_in_the_cache_of_datasets(work, options):
    plant("data", "train", "train").rename("data/train.csv")
    Path("data/contract.pdf").unlink()
    train(TrainConfig(**options | {"train_file": None, "dataset_name": "data", "max_train_steps": 1}))
    assert {path.split("/")[1] for path in places_of(IN_TEXT, work) if path.startswith("cache/")} == {"ner_trainer"}


def test_the_card_of_an_earlier_release_loses_its_file_names_on_the_way_out(tmp_path):
    assert b"train.csv" in (TAGGER / "README.md").read_bytes()
    export(TAGGER, tmp_path / "mlflow", format="mlflow")
    azure_endpoint(TAGGER, tmp_path / "endpoint")
    for folder in ("mlflow", "endpoint"):
        card = files_of(tmp_path / folder)["model/README.md"].decode()
        assert "train.csv" not in card
        assert "| Split | Examples | SHA-256 of the content |\n| --- | --- | --- |\n| train | 16 | 6675bef0" in card
        assert "| validation | 0.9167 | 0.9565 | 0.9362 | 23 |" in card


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_any_file_name_is_removed_from_an_earlier_card(end):
    header = b"| Split | From | Examples | SHA-256 of the content |"
    card = end.join([header, rb"| train | `` a \| b` | c.csv `` | 16 | ff |", b"", b"| a | b | c | d |"])
    expected = [b"| Split | Examples | SHA-256 of the content |", b"| train | 16 | ff |", b"", b"| a | b | c | d |"]
    assert without_file_names(card) == end.join(expected)
