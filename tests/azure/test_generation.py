import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from azure.ai.ml import load_job
from transformers import BertConfig

from ner_trainer.azure.job import vm_sizes
from ner_trainer.azure.local.parse import read_steps
from ner_trainer.azure.local.run import rehearse
from ner_trainer.runtime.platform import build_for
from ner_trainer.serving import bundle
from tests.azure.conftest import diagonal_of
from tests.support.commands import ROOT
from tests.support.sample import SAMPLE

EXAMPLES = runpy.run_path(str(ROOT / "azureml" / "generate.py"))["examples"]
STORE, REGISTRY = "azureml://datastores/lake/paths", "azureml://registries/shared"
SHARED_MODEL = f"{REGISTRY}/models/bert/versions/2"


def read(path):
    return yaml.safe_load(path.read_text())


def option(job_file, name):
    words = shlex.split(read(job_file)["command"])
    return words[words.index(f"--{name}") + 1]


def pip_lines(job_file):
    return read(job_file.with_name("environment.yml"))["dependencies"][-1]["pip"]


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_the_committed_examples_are_the_generators_output():
    paths = (path.relative_to(ROOT) for name in ("azureml", "accelerate_configs") for path in (ROOT / name).rglob("*"))
    kept = (ROOT / path for path in paths if not re.search(r"generate\.|/rehearsal-", str(path)))
    found = {
        str(path.relative_to(ROOT)): path.resolve() if path.is_symlink() else path.read_text()
        for path in kept
        if path.is_symlink() or path.is_file()
    }
    assert found == EXAMPLES(), "run `python azureml/generate.py`"
    assert not (ROOT / "azureml" / "__init__.py").exists(), "it would hide Microsoft's azureml.mlflow"


def test_a_teacher_is_a_model_like_any_other(generate, tiny_model, trained_model):
    job = read(generate(teacher="azureml:big:3", unlabelled_file="azureml:texts:1", skip_checks=None))
    assert [job["inputs"][name]["type"] for name in ("teacher", "unlabelled_file")] == ["custom_model", "uri_file"]
    job_file = generate(teacher="dslim/bert-base-NER", unlabelled_file="azureml:texts:1", train_file=None)
    assert option(job_file, "teacher") == "dslim/bert-base-NER"
    remote = {
        "train_file": "azureml:data:1",
        "format": "conll",
        "unlabelled_file": "azureml:texts:1",
        "skip_checks": None,
    }
    generate(**remote, teacher=tiny_model(head=False), status=2)
    generate(**remote | {"unlabelled_file": SAMPLE / "test.csv"}, teacher=trained_model)


def test_the_sdk_and_accelerate_load_every_example():
    jobs, configs = list(ROOT.glob("azureml/*/job.yml")), list(ROOT.glob("accelerate_configs/*"))
    assert jobs
    assert configs
    for path in jobs:
        assert (job := load_job(path)).type == "sweep" or job._validate().passed  # a sweep has only its schema
    for path in configs:
        config = load_config_from_file(str(path))
        assert config.num_processes % config.num_machines == 0
        assert isinstance(config.mixed_precision or "", str)
        assert isinstance(config.gpu_ids or "", str)


@pytest.mark.parametrize(
    ("launcher", "program", "distribution"),
    [
        ("accelerate", "accelerate launch --config_file accelerate.yaml --machine_rank $NODE_RANK", ("pytorch", 1)),
        ("pytorch", "python -m ner_trainer", ("pytorch", 4)),
        ("mpi", "python -m ner_trainer", ("mpi", 4)),
    ],
)
def test_each_launcher_starts_one_process_a_gpu(generate, launcher, program, distribution):
    job_file = generate(launcher=launcher, instance_count=3)
    job = load_job(job_file)
    assert job.command.startswith(program)
    assert "\n" not in job.command
    assert (job.distribution.type, job.distribution.process_count_per_instance) == distribution
    assert job.environment_variables["NER_TRAINER_EXPECTED_WORLD_SIZE"] == "12"
    config = load_config_from_file(str(job_file.parent / "code" / "accelerate.yaml"))
    assert (job.resources.instance_count, config.num_machines, config.num_processes) == (3, 3, 12)


@pytest.mark.parametrize(
    ("hardware", "precision", "build"),
    [
        ({"vm_size": "standard_nv48s_v3"}, "no", "2.7.0+cu126"),
        ({"vm_size": "Standard_NC4as_T4_v3"}, "fp16", "2.13.0+cu126"),
        ({"vm_size": "Standard_ND96asr_v4"}, "bf16", "2.13.0+cu126"),
        ({"vm_size": "Standard_New_v9", "gpus": 4, "gpu_memory": 180, "gpu_capability": 10}, "bf16", "2.13.0+cu130"),
    ],
)
def test_the_precision_and_the_torch_build_follow_the_gpu(generate, capsys, hardware, precision, build):
    job_file = generate(**hardware, mixed_precision=None)
    assert load_job(job_file).resources.instance_type.lower() == hardware["vm_size"].lower()
    assert option(job_file, "mixed_precision") == precision.replace("fp16", "auto")  # which spares T5 fp16
    assert read(job_file.parent / "code" / "accelerate.yaml")["mixed_precision"] == precision
    assert f"torch=={build}" in pip_lines(job_file)
    assert ("2026-09-30" in capsys.readouterr().err) == (precision == "no")


def test_torch_says_that_its_build_has_code_for_every_gpu_in_the_table():
    """The M60's build is that of the floors, where tests/runtime/test_devices.py reads its wheels."""
    for capability in {size.capability for size in vm_sizes().values() if size.capability >= 6} | {10.0, 12.0}:
        build = build_for(capability)
        assert torch.__version__.startswith(build.version), "the job's torch should be the one that is tested"
        tag = build.cuda
        built = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{tag[2:4]}.{tag[4:]}"]["x86_64"]
        assert any(code // 10 == int(capability) and code <= 10 * capability for code in built), capability


def test_the_environment_pins_what_is_installed_and_adds_the_extras_in_use(generate):
    def names(job_file):
        return {re.split("[=<>]", line)[0] for line in pip_lines(job_file)}

    plain, full = generate(), generate(sharding="zero3", lora_rank=4, report_to="mlflow,tensorboard")
    assert f"transformers=={metadata.version('transformers')}" in pip_lines(plain)
    assert "azureml-mlflow" in names(plain)
    assert names(full) - names(plain) == {"deepspeed", "peft", "tensorboard"}


@pytest.mark.slow
def test_pip_finds_the_environments_requirements_consistent(generate):
    """Against what is installed, with this machine's build of torch standing in for the CUDA one."""
    lines = [line.partition("+")[0] for line in pip_lines(generate(sharding="zero3", lora_rank=4))[1:]]
    done = subprocess.run([sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", *lines], check=False)
    assert done.returncode == 0


def test_an_installed_package_reads_its_requirements_from_its_metadata(generate, tmp_path, monkeypatch):
    info = tmp_path / "site" / "ner_trainer-0.1.0.dist-info"
    info.mkdir(parents=True)
    required = ["torch>=2", "absent<6,>=5", 'plugin>=1; extra == "mlflow"', 'other; extra == "dev"']
    (info / "METADATA").write_text("Name: ner_trainer\n" + "".join(f"Requires-Dist: {line}\n" for line in required))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(bundle, "PACKAGE", info.parent / "ner_trainer")
    assert pip_lines(generate())[2:] == ["absent<6,>=5", "plugin>=1"]


def test_the_folder_holds_the_data_and_the_code_and_nothing_else(generate, tmp_path):
    project = tmp_path / "project"
    for name in ("train.csv", "run me.py", ".env", ".git/config", "env/pyvenv.cfg", "env/lib/x.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("x")
    job_file = generate(train_file=project, script=project / "run me.py", out=project / "job", model_name_or_path=None)
    assert [name for name in listing(job_file.parent) if not name.startswith("code/ner_trainer/")] == [
        "code/.amlignore",
        "code/accelerate.yaml",
        "code/node.json",
        "code/run_me.py",
        "environment.yml",
        "inputs/train_file/train.csv",
        "job.yml",
        "ner_trainer_job.json",
    ]
    assert not [name for name in listing(job_file.parent) if name.endswith(".pyc")]
    assert load_job(job_file).inputs["train_file"].type == "uri_folder"


def test_a_brat_text_travels_with_its_annotations(generate, tmp_path):
    for name in ("a note.txt", "a note.ann", "other.txt"):
        (tmp_path / name).write_text("x")
    job_file = generate(train_file=tmp_path / "a note.txt")
    assert listing(job_file.parent / "inputs" / "train_file") == ["a_note.ann", "a_note.txt"]
    assert option(job_file, "train_file") == "${{inputs.train_file}}/a_note.txt"


@pytest.mark.parametrize(
    ("name", "value", "kind", "path", "below"),
    [
        ("train_file", "azureml:corpus@latest", "uri_file", "azureml:corpus@latest", ""),
        ("train_file", "azureml:corpus:3/", "uri_folder", "azureml:corpus:3", ""),
        ("train_file", "azureml:corpus:3/en/train.csv", "uri_folder", "azureml:corpus:3", "/en/train.csv"),
        ("train_file", f"{STORE}/my data.csv", "uri_file", f"{STORE}/my data.csv", ""),
        ("model_name_or_path", "azureml:tagger:2/model", "custom_model", "azureml:tagger:2", "/model"),
        ("model_name_or_path", f"{SHARED_MODEL}/en", "custom_model", SHARED_MODEL, "/en"),
        ("train_file", f"{REGISTRY}/data/c/labels/latest/", "uri_folder", f"{REGISTRY}/data/c/labels/latest", ""),
        ("model_name_or_path", f"{STORE}/models/bert", "uri_folder", f"{STORE}/models/bert", ""),
    ],
)
def test_assets_become_inputs(generate, name, value, kind, path, below):
    job_file = generate(**{name: value}, skip_checks=name == "train_file")
    assert load_job(job_file).inputs[name].type == kind
    assert read(job_file)["inputs"][name]["path"] == path
    assert option(job_file, name) == "${{inputs." + name + "}}" + below


@pytest.mark.parametrize(
    ("value", "kind", "path", "below"),
    [
        ("azureml:corpus:3/MLTable", "mltable", "azureml:corpus:3", ""),
        ("azureml:corpus:3/en/MLTable", "uri_folder", "azureml:corpus:3", "/en"),
        (f"{STORE}/corpus/MLTable", "mltable", f"{STORE}/corpus/", ""),
        ("asset/MLTable", "mltable", "inputs/train_file", ""),
    ],
)
def test_an_mltable_is_read_by_the_node(generate, tmp_path, monkeypatch, value, kind, path, below):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "asset").mkdir()
    (tmp_path / "asset" / "MLTable").touch()
    job_file = generate(train_file=value, skip_checks=False)
    assert load_job(job_file).inputs["train_file"].type == kind
    assert read(job_file)["inputs"]["train_file"]["path"] == path
    assert option(job_file, "train_file") == "table%${{inputs.train_file}}" + below
    assert {"mltable", "pyarrow>=18"} <= {re.sub("(?<=mltable).*", "", line) for line in pip_lines(job_file)}


@pytest.mark.parametrize(
    "given",
    ["azureml:ner:3", "azureml:ner@latest", f"{REGISTRY}/environments/e/labels/latest", "my.azurecr.io/a/b:1.2"],
)
def test_an_environment_of_the_users_takes_the_place_of_the_conda_file(generate, given):
    folder = generate().parent
    job = load_job(generate(environment=given, out=folder, overwrite=True))
    assert given.endswith(job.environment if isinstance(job.environment, str) else job.environment.image)
    assert not (folder / "environment.yml").exists()


@pytest.mark.parametrize(
    ("kind", "nodes"), diagonal_of([{}, {"pipeline": True}, {"sweep": "seed=1,2"}, {"doctor": True}], [1, 2])
)
def test_a_command_has_only_the_shell_syntax_of_microsofts_own_jobs(generate, kind, nodes):
    changes = {"text_column_name": "it's $x", "test_file": "azureml:t:1/MLTable", "identity": "user"}
    job_file = generate(**kind, **changes, instance_count=nodes)
    job = read(job_file)
    assert load_job(job_file).type == job["type"]
    for step in job.get("jobs", {"": job.get("trial", job)}).values():
        assert re.fullmatch(r"(?:[\w ./%=:'-]|\$\{\{[\w.]+\}\}|\$[A-Z_]+| && | > )+", step["command"])


@pytest.mark.parametrize(
    "value",
    [
        "two  words",
        "it's",
        '"$HOME"; touch hacked `id`',
        "${{inputs.x}}",
        "a: b # c\nd",
        "--help",
        "wört\\",
        "no",
        "value%x",
    ],
)
def test_a_users_text_reaches_the_program_unchanged(generate, tmp_path, value):
    script = tmp_path / "echo.py"
    # It fails, which spares the command after it, and that one's import of torch.
    script.write_text("import json, sys\nprint(json.dumps([sys.argv[1:], open(sys.argv[5]).read()]))\nsys.exit(1)")
    data = tmp_path / f"{value}.csv"
    data.write_text("the data")
    job_file = generate(
        f"--text_column_name={value}", "--", "--own-flag", value, "",
        script=script, train_file=data, launcher="pytorch", gpus=1,
    )  # fmt: skip
    assert "\n" not in load_job(job_file).command
    [verdict] = rehearse(job_file, tmp_path / f"{value} rehearsal")
    words, content = json.loads(verdict.logs[0].read_text())
    assert words[:3] == ["--own-flag", value, ""]
    assert words[5:7] == ["--text_column_name", value] or words[5] == f"--text_column_name={value}"
    assert content == "the data"
    assert not list(tmp_path.rglob("hacked"))


def test_only_the_same_job_shares_its_checkpoints(generate, train_file, tmp_path):
    def path(**changes):
        return read(generate(**changes))["outputs"]["checkpoints"]["path"]

    other = tmp_path / train_file.name
    other.write_text(train_file.read_text() + "Ada,B-PER\n")
    assert path() == path()
    assert len({path(), path(seed=1), path(train_file=other), path(instance_count=2)}) == 4
    assert path(checkpoint_dir=f"{STORE}/mine") == f"{STORE}/mine"


def test_nothing_is_overwritten_unasked(generate, tmp_path, capsys):
    job_file = generate(seed=1)
    folder = job_file.parent
    (folder / "notes.txt").write_text("mine")
    generate(out=folder, seed=2, status=2)
    assert option(job_file, "seed") == "1"
    generate(out=folder, seed=2, overwrite=True, train_file=folder / "inputs" / "train_file" / "train.csv")
    assert option(job_file, "seed") == "2"
    assert {"notes.txt", "inputs/train_file/train.csv"} <= set(listing(folder))

    (tmp_path / "theirs" / "code").mkdir(parents=True)
    (tmp_path / "theirs" / "code" / "secrets.py").touch()
    generate(out=tmp_path / "theirs", overwrite=True, status=2)
    assert "is not from `ner-trainer azure job`" in capsys.readouterr().err


@pytest.mark.parametrize("model", [{}, {"model_name_or_path": "azureml:bert:1"}])
def test_faulty_data_is_refused_with_its_line(generate, tmp_path, capsys, model):
    (tmp_path / "test.csv").write_text("text,labels\nAda left,B-PER\n")
    assert not generate(test_file=tmp_path / "test.csv", skip_checks=False, status=2, **model).parent.exists()
    assert "test.csv, line 2" in capsys.readouterr().err


def test_a_script_may_read_its_data_in_its_own_way(generate, tmp_path, capsys):
    (tmp_path / "mine.py").touch()
    (tmp_path / "train.csv").write_text("source,target\nGood day to you,Guten Tag\n")
    assert generate(script=tmp_path / "mine.py", train_file=tmp_path / "train.csv", skip_checks=False).exists()
    assert "in its own way" in capsys.readouterr().err


def test_a_script_keeps_its_own_model_under_any_task(generate, tmp_path):
    (tmp_path / "mine.py").touch()
    job_file = generate(script=tmp_path / "mine.py", task="text2text", model_name_or_path=None)
    assert "--model_name_or_path" not in read(job_file)["command"]


def test_only_a_script_gets_a_registered_models_root(generate, tmp_path):
    (tmp_path / "mine.py").touch()
    ours, theirs = (generate(model_name_or_path="azureml:base:1", script=s) for s in (None, tmp_path / "mine.py"))
    assert option(theirs, "model_name_or_path") == "${{inputs.model_name_or_path}}"
    assert option(ours, "model_name_or_path") == "model%${{inputs.model_name_or_path}}"


@pytest.mark.parametrize("kind", [{}, {"pipeline": True, "test_file": "azureml:t:1"}])
def test_a_rehearsal_knows_which_output_is_registered(generate, tmp_path, train_file, kind):
    job_file = generate(register="ner", register_format="mlflow", **kind)
    steps, _ = read_steps(job_file, tmp_path, {"test_file": train_file} if kind else {}, None)
    assert [step.registered for step in steps if step.distribution] == [{"mlflow_model": "ner"}]


def test_a_runs_folder_is_not_taken_for_its_model(generate, trained_model, tmp_path, capsys):
    shutil.copytree(trained_model, tmp_path / "run" / "model")
    generate(model_name_or_path=tmp_path / "run", skip_checks=False, status=2)
    assert f"Name {tmp_path / 'run' / 'model'}." in capsys.readouterr().err


def test_a_job_that_cannot_fit_is_refused_with_what_would(generate, tmp_path, capsys):
    BertConfig(num_hidden_layers=2).save_pretrained(tmp_path / "wide")
    job = {"vm_size": "Standard_NV48s_v3", "model_name_or_path": tmp_path / "wide", "skip_checks": False}
    job |= {"train_file": "azureml:corpus:1", "batch_size": 64, "gpus": 1, "gpu_memory": 3}
    assert not generate(**job, max_tokens=32_000, status=2).parent.exists()
    assert "With --max_tokens auto it does" in capsys.readouterr().err
    assert generate(**job).exists()


def test_a_job_whose_gpus_would_not_pay_is_written_with_a_warning(generate, capsys):
    assert generate(vm_size="Standard_NC64as_T4_v3", skip_checks=False).exists()
    assert "By an estimate, not a measurement, 4 GPUs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vm_size": None}, "Pass --vm_size"),
        ({"vm_size": "Standard_NC64as_T4"}, "Did you mean Standard_NC64as_T4_v3"),
        ({"gpu_capability": 3.7}, "no build for compute capability 3.7"),
        ({"mixed_precision": "bf16"}, "has no bf16"),
        ({"gpus": 1, "sharding": "fsdp"}, "there is one"),
        ({"compute": "gpus", "spot": True}, "a cluster has its own tier"),
        ({"compute": "a b"}, "--compute cannot be"),
        ({"register": "a/b"}, "--register cannot be"),
        ({"register": "ner.v2"}, "ner-v2 or ner:2"),
        ({"register": "ner:latest"}, "--register cannot be"),
        ({"train_file": "azureml:corpus:latest"}, "Write @latest"),
        ({"environment": "envs/conda.yml"}, "is a file"),
        ({"model_name_or_path": ROOT / "tests/tasks/ner/released_export", "skip_checks": False}, "an ONNX export"),
        ({"register": "n" * 256}, "--register cannot be"),
        ({"register_format": "mlflow"}, "Add --register"),
        ({"environment": "ner:3"}, "azureml:NAME:VERSION"),
        ({"environment": "azureml://registries/azureml/environments/acpt"}, "labels/latest"),
        ({"identity": "managed:me"}, "client ID"),
        ({"vm_size": "Standard_ND128isr_GB300_v6"}, "Arm CPUs"),
        ({"push_to_hub": True}, "--hub_model_id"),
        ({"model_name_or_path": f"{REGISTRY}/models/bert"}, "versions/VERSION"),
        ({"train_file": None}, "nothing to train on"),
        ({"train_file": Path("missing.csv")}, "does not exist"),
        ({"train_file": "azureml:corpus"}, "azureml:NAME:VERSION"),
        ({"train_file": f"{STORE}/it's.csv"}, "with no quote"),
        ({"output_dir": "azureml:model:1"}, "azureml://datastores"),
        ({"script": "missing.py"}, "There is no script"),
        ({"pipeline": True}, "--test_file"),
        ({"overwrite_output_dir": True}, "whenever Azure restarts it"),
        ({"doctor": True, "register": "ner"}, "--doctor trains no model"),
        ({"use_cpu": True}, "pay for GPUs"),
        ({"vm-sise": "x"}, "Did you mean --vm_size"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(generate, capsys, change, message):
    assert not generate(**change, status=2).parent.exists()
    assert message in capsys.readouterr().err
