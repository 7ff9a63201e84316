"""What a job's folder takes from the user's machine, and what writing it again may replace."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml
from azure.ai.ml import load_job

from ner_trainer import TrainConfig, azure_endpoint, check, export, predict, read_corpus
from ner_trainer.azure.local.run import rehearse
from ner_trainer.cli import main
from ner_trainer.data.corpus import content_hash
from ner_trainer.data.splits import load_splits
from ner_trainer.storage import PARTIAL
from tests.serving.support import TAGGER, files_of
from tests.support.commands import ROOT, flags
from tests.support.ranks import outcomes_on, train_on
from tests.support.sample import SAMPLE

FORMATS = ROOT / "tests" / "formats"
CSV = (SAMPLE / "test.csv").read_text()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def staged(job_file, option="train_file"):
    return sorted(files_of(job_file.parent / "inputs" / option))


def azure_labels(*documents):
    label = {"labels": [{"category": "PER", "offset": 0, "length": 3}]}
    listing = [{"location": name} | ({"entities": [label]} if is_labelled else {}) for name, is_labelled in documents]
    return json.dumps({"assets": {"documents": listing}})


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        ({"a.csv": CSV, "more/b.csv": CSV}, {"contract.pdf": "x", "notes.md": "x", ".env": "x", "fit.py": "x"}),
        (
            {"train.csv": CSV, "dev.csv": CSV},
            {"customers.csv": "name\nAda\n", "env/pyvenv.cfg": "", "env/test.csv": CSV},
        ),
        ({"a.txt": "Ada left.", "a.ann": "T1\tPER 0 3\tAda\n"}, {"unlabelled.txt": "Bo left."}),
        (
            {"labels.json": azure_labels(("docs/a.txt", True), ("b.txt", False)), "docs/a.txt": "Ada left."},
            {"b.txt": "Bo left.", "c.txt": "Cy left."},
        ),
    ],
    ids=["tables", "splits", "brat", "azure"],
)
def test_a_job_stages_just_what_training_reads(generate, tmp_path, capsys, read, unread):
    data = write(tmp_path / "data", read | unread)
    job_file = generate(train_file=data)
    assert staged(job_file) == sorted(read)
    said = capsys.readouterr().err
    assert f"--train_file will upload {len(read)} files, " in said
    assert next(iter(unread)) in said
    here, there = (
        {split: content_hash(corpus) for split, corpus in load_splits(TrainConfig(train_file=folder), {}).items()}
        for folder in (data, job_file.parent / "inputs" / "train_file")
    )
    assert here == there


def test_a_split_that_has_an_option_of_its_own_is_staged_once(generate, tmp_path):
    data = write(tmp_path / "data", dict.fromkeys(["train.csv", "dev.csv", "test.csv"], CSV))
    job_file = generate(train_file=data, test_file=data)
    assert (staged(job_file), staged(job_file, "test_file")) == (["dev.csv", "train.csv"], ["test.csv"])


def test_a_labels_file_takes_its_texts_along(generate, tmp_path):
    files = {"my labels.json": azure_labels(("a note.txt", True)), "a note.txt": "Ada left.", "b.txt": "Bo left."}
    job_file = generate(train_file=write(tmp_path / "data", files) / "my labels.json")
    assert staged(job_file) == ["a note.txt", "my_labels.json"]
    assert len(read_corpus(job_file.parent / "inputs/train_file/my_labels.json")) == 1


def test_models_raw_text_mltables_and_data_sets_are_staged_without_what_lies_beside_them(generate, tmp_path):
    model = write(shutil.copytree(TAGGER, tmp_path / "model"), {"train.csv": CSV, "optimizer.pt": "x"})
    raw = write(tmp_path / "raw", {"a.txt": "Ada left.", "b.md": "Bo left.", "photo.jpg": "x"})
    table = write(tmp_path / "table", {"MLTable": "paths:\n- pattern: ./*.csv\n", "a.csv": CSV, "b.xlsx": "x"})
    dataset = write(tmp_path / "dataset", {"train.csv": CSV, "README.md": "Ours.", "customers.txt": "x"})
    job_file = generate(
        model_name_or_path=model, teacher=model, unlabelled_file=raw, test_file=table / "MLTable",
        train_file=None, dataset_name=dataset,
    )  # fmt: skip
    weights = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert {option: staged(job_file, option) for option in load_job(job_file).inputs} == {
        "model_name_or_path": weights,
        "teacher": weights,
        "unlabelled_file": ["a.txt", "b.md"],
        "test_file": ["MLTable", "a.csv"],
        "dataset_name": ["README.md", "train.csv"],
    }


def test_a_script_gets_a_folder_that_has_nothing_for_train(generate, tmp_path):
    data = write(tmp_path / "data", {"a.pdf": "x", ".env": "x"})
    assert staged(generate(train_file=data, script=write(tmp_path, {"fit.py": ""}) / "fit.py")) == ["a.pdf"]
    assert not generate(train_file=data, status=2).parent.exists()


@pytest.mark.parametrize("option", ["test_file", "model_name_or_path"])
def test_a_script_does_not_get_a_folder_that_lacks_its_split_or_its_model(generate, tmp_path, option):
    folder = write(tmp_path / "held", {"train.csv": CSV, "dev.csv": CSV, "contract.pdf": "x", "fit.py": ""})
    assert not generate(**{option: folder}, script=folder / "fit.py", status=2).parent.exists()


def test_no_folder_that_we_wrote_is_read_as_data(generate, options, tmp_path):
    project = write(tmp_path / "project", {"mine.csv": CSV})
    train_on(1, options | {"output_dir": project / "out", "holdout_fraction": 0.1, "max_train_steps": 1})
    export(TAGGER, project / "mlflow", format="mlflow")
    azure_endpoint(TAGGER, project / "endpoint")
    shutil.copytree(FORMATS / "folders-1", project / "earlier")
    # It fails, which spares the command after it, and that one's import of torch.
    (tmp_path / "copy.py").write_text("import shutil, sys\nshutil.copy(sys.argv[2], sys.argv[-3])\nsys.exit(1)")
    job_file = generate(out=project / "job", script=tmp_path / "copy.py", launcher="pytorch", gpus=1)
    rehearse(job_file, project / "trial")
    assert list(project.glob("trial/outputs/*/train.csv"))
    (shutil.copytree(project / "trial", project / "earlier-trial") / "ner_trainer_rehearsal.json").unlink(
        missing_ok=True
    )
    assert not [path for path in project.rglob("sample") if "earlier" not in path.parts]

    for pattern in ("**/*.csv", "", "*"):
        if not pattern:  # only now, since ** would follow it
            (project / "loop").symlink_to(project)
        assert {Path(file).name for file in read_corpus(project / pattern)["file"]} == {"mine.csv"}
        assert check(project / pattern)["ok"]
        assert {Path(text["file"]).name for text in predict(TAGGER, project / pattern)} == {"mine.csv"}
    assert staged(generate(train_file=project, out=project / "job", overwrite=True)) == ["mine.csv"]
    assert len(read_corpus(project / "job" / "inputs" / "train_file")) == 70, "but it is read when it is named"


@pytest.mark.parametrize("kind", [{}, {"pipeline": True, "test_file": SAMPLE / "test.csv"}, {"sweep": "seed=1,2"}])
def test_the_run_has_an_output_of_its_own_that_is_never_registered(generate, kind):
    stated = "azureml://datastores/lake/paths/mine"
    outputs = yaml.safe_load(generate(register="ner", output_dir=stated, **kind).read_text())["outputs"]
    assert outputs["run"].pop("path").startswith(stated)
    assert outputs["run"] == {"type": "uri_folder", "mode": "rw_mount"}
    assert "path" not in outputs["model"]


@pytest.mark.slow
def test_a_script_that_saves_in_its_own_way_has_all_its_files_registered(generate, tmp_path):
    script = "import sys\nopen(sys.argv[sys.argv.index('--output_dir') + 1] + '/model.pt', 'w').write('weights')"
    job_file = generate(script=write(tmp_path, {"fit.py": script}) / "fit.py", register="ner", launcher="mpi", gpus=2)
    [verdict] = rehearse(job_file, max_train_steps=1)
    assert verdict.fault is None
    assert (verdict.outputs["model"] / "model.pt").read_text() == "weights"


def test_overwriting_keeps_what_the_user_added_and_edited(generate, tmp_path, capsys):
    data = write(tmp_path / "data", {"a.csv": CSV, "b.csv": CSV})
    folder = generate(train_file=data).parent
    mine = {"code/helpers.py": "x = 1", "inputs/train_file/added.csv": CSV, "inputs/names.txt": "Ada"}
    mine["environment.yml"] = (folder / "environment.yml").read_text() + "  - my-package\n"
    write(folder, mine)
    (data / "b.csv").rename(data / "c.csv")
    job_file = generate(train_file=data, out=folder, overwrite=True, seed=2)
    assert {name: (folder / name).read_text() for name in mine} == mine
    assert staged(job_file) == ["a.csv", "added.csv", "c.csv"]
    assert "--seed 2" in job_file.read_text()
    said = capsys.readouterr().err
    assert all(
        part in said for part in ("Kept your edits of environment.yml", "3 files", "there: inputs/train_file/add")
    )


@pytest.mark.parametrize(
    "name", ["environment.yml", "job.yml", "inputs/train_file/train.csv", "code/ner_trainer/config.py"]
)
def test_an_edit_that_would_be_lost_is_refused_before_anything_changes(generate, capsys, name):
    folder = generate().parent
    with (folder / name).open("a") as file:
        file.write("# mine\n")
    before = files_of(folder)
    generate(out=folder, overwrite=True, lora_rank=4, status=2)
    assert f"changed since: {name}." in capsys.readouterr().err
    assert files_of(folder) == before


def test_nothing_is_deleted_through_a_link_to_the_users_own_folder(generate, tmp_path):
    data = write(tmp_path / "data", {"a.csv": CSV})
    folder = generate(train_file=data).parent
    shutil.rmtree(folder / "inputs" / "train_file")
    (folder / "inputs" / "train_file").symlink_to(data)
    generate(out=folder, overwrite=True, train_file="azureml:corpus:1", status=2)
    assert (data / "a.csv").read_text() == CSV


def test_a_job_folder_without_a_manifest_is_overwritten_and_nothing_is_lost(generate, tmp_path, capsys):
    folder = shutil.copytree(FORMATS / "folders-1" / "job", tmp_path / "job")
    before = files_of(write(folder, {"code/helpers.py": "x = 1", "inputs/train_file/contract.pdf": "x"}))
    generate(out=folder, status=2)
    job_file = generate(out=folder, overwrite=True, train_file=folder / "inputs" / "train_file")
    assert staged(job_file) == ["train.csv"]
    assert files_of(folder / "previous-1") | {"code/helpers.py": (folder / "code/helpers.py").read_bytes()} == before
    assert str(folder / "previous-1") in capsys.readouterr().err
    assert not (folder / "code/ner_trainer/sample").exists()


def test_a_saved_job_folder_with_a_manifest_is_overwritten_in_place(generate, tmp_path):
    folder = shutil.copytree(FORMATS / "folders-2" / "job", tmp_path / "job")
    generate(out=folder, overwrite=True, train_file="azureml:corpus:1", model_name_or_path=None)
    assert sorted(path.name for path in folder.iterdir()) == [
        "code",
        "environment.yml",
        "job.yml",
        "ner_trainer_job.json",
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_an_edit_in_a_saved_endpoint_survives_overwriting(tmp_path, version):
    folder = shutil.copytree(FORMATS / f"folders-{version}" / "endpoint", tmp_path / "endpoint")
    edited = (folder / "endpoint.yml").read_text() + "description: mine\n"
    write(folder, {"endpoint.yml": edited})
    if version == 1:  # with a hash, this edit would be refused
        write(folder, {"code/ner_trainer/__main__.py": "mine"})
    assert "azureml:ner:2" in azure_endpoint("azureml:ner:2", folder, overwrite=True).read_text()
    assert (folder / ("previous-1" if version == 1 else "") / "endpoint.yml").read_text() == edited
    assert version == 2 or (folder / "previous-1/code/ner_trainer/__main__.py").read_text() == "mine"
    assert not (folder / "code/ner_trainer/sample").exists()


@pytest.mark.parametrize(("size", "is_set"), [("Standard_NC4as_T4_v3", True), ("Standard_NV36ads_A10_v5", False)])
def test_a_job_has_the_allocator_expand_its_segments_unless_its_gpu_is_virtual(generate, size, is_set):
    variables = load_job(generate(vm_size=size)).environment_variables
    assert (variables.get("PYTORCH_CUDA_ALLOC_CONF") == "expandable_segments:True") == is_set


def write_again_with_a_signal(command, number, event_name):
    def watch(event, arguments):
        if event == event_name and str(arguments[0]).endswith(f"b.csv{PARTIAL}"):
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(watch)
    main(command)


@pytest.mark.parametrize(
    ("number", "event", "is_whole"),
    [(signal.SIGTERM, "os.rename", True), (signal.SIGINT, "os.rename", True), (signal.SIGKILL, "open", False)],
)
def test_an_interrupted_overwrite_gives_the_new_job_or_one_that_is_refused(tmp_path, capsys, number, event, is_whole):
    data, job_file = (
        write(tmp_path / "data", dict.fromkeys(["a.csv", "b.csv", "withdrawn.csv"], CSV)),
        tmp_path / "job/job.yml",
    )
    options = {"train_file": data, "out": job_file.parent, "vm_size": "Standard_NC4as_T4_v3", "skip_checks": True}
    command = ["azure", "job", *flags(options), "--overwrite"]
    assert main(command) == 0
    (data / "withdrawn.csv").rename(data / "z.csv")
    outcomes_on(1, write_again_with_a_signal, command, number, event)
    if not is_whole:
        assert main(["azure", "rehearse", str(job_file)]) == 2
        assert "was cut short" in capsys.readouterr().err
        assert main(command) == 0
    assert staged(job_file) == ["a.csv", "b.csv", "z.csv"]
    assert "writing" not in json.loads(job_file.with_name("ner_trainer_job.json").read_text())
