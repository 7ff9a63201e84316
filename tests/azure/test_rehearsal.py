"""Rehearsals of jobs that are shell commands: variables, folders, failures and what is left behind."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from ner_trainer.azure.local import run
from ner_trainer.azure.local.run import rehearse
from ner_trainer.cli import main

# It leaves a process that has lost both its parent and its session, and notes its ID.
DAEMON = "(setsid sleep 600 & echo $! > ${{outputs.out}}/pid-$RANK)"


@pytest.fixture
def write_job(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(run, "local_gpus", list)

    def write(command, kind="pytorch", nodes=1, copies=1, **more):
        job = {"command": command, "outputs": {"out": None}, "resources": {"instance_count": nodes}}
        job |= {"distribution": {"type": kind, "process_count_per_instance": copies}} if kind else {}
        (tmp_path / "job.yml").write_text(yaml.safe_dump(job | more))
        return tmp_path / "job.yml"

    return write


def variables_of(job_file):
    [verdict] = rehearse(job_file)
    return [dict(line.partition("=")[::2] for line in log.read_text().splitlines()) for log in verdict.logs]


def survivors(folder):
    pids = [int(path.read_text()) for path in folder.rglob("pid-*")]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def test_a_pytorch_job_gets_azures_variables_and_none_of_this_shells(write_job, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "9")
    monkeypatch.setenv("MY_SETTING", "1")
    own = {"OWN": 5, "NER_TRAINER_REQUIRE_GPU": "1"}
    found = variables_of(write_job("env", nodes=2, copies=2, environment_variables=own))
    ranks = [[seen[name] for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")] for seen in found]
    assert ranks == [list("0004"), list("1104"), list("2014"), list("3114")]
    assert len({(seen["MASTER_ADDR"], seen["MASTER_PORT"]) for seen in found}) == 1
    assert found[0]["PWD"] == found[1]["PWD"] != found[2]["PWD"] == found[3]["PWD"]
    assert found[3]["OWN"] == "5"
    assert not found[3].keys() & {"LOCAL_WORLD_SIZE", "MY_SETTING", "PYTHONPATH", "NER_TRAINER_REQUIRE_GPU"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_mpi_job_gets_no_torch_ranks_and_on_one_node_no_master(write_job, nodes):
    last = variables_of(write_job("env", "mpi", nodes, copies=2))[-1]
    ranks = [int(last[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    assert ranks == [2 * nodes - 1, 2 * nodes, 1, 2]
    assert ("AZ_BATCH_MASTER_NODE" in last) == (nodes > 1)
    assert not last.keys() & {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"}


@pytest.mark.parametrize(("gpus", "seen", "precision"), [("01234", ["0,1", "2,3"], "fp16"), ("012", ["", ""], "no")])
def test_nodes_share_out_the_gpus_if_there_are_enough(write_job, monkeypatch, gpus, seen, precision):
    monkeypatch.setattr(run, "local_gpus", lambda: list(gpus))
    expected = {"NER_TRAINER_EXPECTED_WORLD_SIZE": 4}
    command = 'env; echo "SAID=--mixed_precision fp16"'
    found = variables_of(write_job(command, nodes=2, environment_variables=expected))
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in found] == seen
    assert found[0]["SAID"] == f"--mixed_precision {precision}"


def test_nodes_see_the_snapshot_and_the_inputs_but_not_each_others_writes(write_job, tmp_path, capsys):
    for name in ("note.txt", ".env", "copy.csv"):
        (tmp_path / name).write_text(name)
    command = (
        "echo $(ls -A) $(cat ${{inputs.data}}) ${{ inputs.rate }} > ${{outputs.out}}/$RANK; sleep 0.3; "
        "echo sees $(ls ${{outputs.out}})"
    )
    inputs = {"data": {"type": "uri_file", "path": "azureml:corpus:1"}, "rate": 3e-5}
    job_file = write_job(command, nodes=2, code=".", inputs=inputs)
    out = tmp_path / "the user's $place"
    assert main(["azure", "rehearse", str(job_file), "--out", str(out), "--input", f"data={tmp_path}/copy.csv"]) == 0
    for rank in "01":
        assert (out / "outputs" / "out" / rank).read_text() == "copy.csv job.yml note.txt copy.csv 3e-05\n"
        assert (out / "job" / "attempt-1" / f"std_log_process_{rank}.txt").read_text() == f"sees {rank}\n"
    shown = capsys.readouterr()
    assert "sees 0" in shown.err
    assert "output out: 2 files" in shown.out


def test_a_finished_job_leaves_no_process(write_job, tmp_path):
    [verdict] = rehearse(write_job(DAEMON, copies=2))
    assert not verdict.fault
    assert not survivors(tmp_path)


def test_one_failure_ends_the_job_and_is_quoted(write_job, tmp_path, capsys):
    command = DAEMON + "; [ $RANK = 0 ] && sleep 600; echo 'Error: the cause.'; echo a traceback; exit 2"
    assert main(["azure", "rehearse", str(write_job(command, copies=2))]) == 1
    shown = capsys.readouterr()
    assert "FAILED" in shown.out
    assert "Process 1 exited with status 2: the cause." in shown.err
    assert not survivors(tmp_path)


def test_a_killed_rehearsal_leaves_no_process(write_job, tmp_path):
    job_file = write_job(DAEMON + "; touch ${{outputs.out}}/ready; sleep 600")
    with subprocess.Popen([sys.executable, "-m", "ner_trainer", "azure", "rehearse", job_file]) as process:
        try:
            wait_until((tmp_path / "rehearsal-1" / "outputs" / "out" / "ready").exists)
        finally:
            process.kill()
    wait_until(lambda: not survivors(tmp_path))


def finished_run(folder, world_size=1):
    """Return a shell command that leaves what rank 0 of `train` does."""
    training = {"steps": 1, "resumed_from_step": 0, "peak_memory_bytes": 1, "peak_memory_kind": "resident"}
    metrics = json.dumps({"train": training | {"world_size": world_size}})
    return f"mkdir -p {folder} && touch {folder}/run.json && echo '{metrics}' > {folder}/metrics.json"


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("echo Rank 0 of 1: here", "2 separate groups formed"),
        ("[ $RANK = 1 ] || echo Rank 0 of 1: here", "A group of 1 formed, though the job has 2"),
        (f"[ $RANK = 1 ] || ({finished_run('${{outputs.out}}')})", "A group of 1 formed, though the job has 2"),
    ],
    ids=["two groups", "too small", "too small, with the log silenced"],
)
def test_a_wrong_world_fails_though_every_process_exits_with_0(write_job, command, fault):
    [verdict] = rehearse(write_job(command, copies=2))
    assert fault in verdict.fault


def test_a_rehearsal_fails_if_the_output_to_register_is_empty(write_job):
    [verdict] = rehearse(write_job("touch ${{outputs.out}}/x", outputs={"out": None, "model": {"name": "ner"}}))
    assert "Nothing was written to the output model, which is to be registered" in verdict.fault


def test_temporary_files_stay_in_the_rehearsals_folder(write_job, tmp_path):
    rehearse(write_job("touch $TMPDIR/left"), tmp_path / "trial")
    assert (tmp_path / "trial/job/attempt-1/node-0/tmp/left").exists()


def test_the_limits_reach_a_command_as_variables_and_leave_it_unchanged(write_job, caplog):
    caplog.set_level("INFO", "ner_trainer")
    command = "echo $NER_TRAINER_MAX_TRAIN_STEPS $NER_TRAINER_CHECKPOINTING_STEPS $NER_TRAINER_REHEARSAL python a.py"
    [verdict] = rehearse(write_job(command), max_train_steps=5, preempt_at_step=2)
    assert verdict.logs[0].read_text() == "5 2 1 python a.py\n"
    assert "Step job runs in full, unless it calls `train`" in caplog.text


@pytest.mark.parametrize(("code_file", "flags"), [("accelerate.yaml", ["--max_train_steps", "5"]), ("node.json", [])])
def test_only_a_job_of_the_first_release_gets_the_limits_as_flags(write_job, tmp_path, code_file, flags):
    """Its copy of the package obeys no variable. Every later release has written a node.json."""
    (tmp_path / "code" / "ner_trainer").mkdir(parents=True)
    (tmp_path / "code" / code_file).touch()
    command = "echo --checkpoint_dir '${{outputs.checkpoints}}'"
    [verdict] = rehearse(write_job(command, code="code", outputs={"checkpoints": None}), max_train_steps=5)
    assert verdict.logs[0].read_text().split()[2:] == flags


def test_of_a_pipelines_plain_steps_only_one_that_trains_has_to_resume(write_job, caplog):
    steps = {"prepare": {"command": "true"}}
    [prepare] = rehearse(write_job(None, type="pipeline", jobs=steps), preempt_at_step=2)
    assert not prepare.fault
    assert "pre-empts none" in caplog.text
    steps["train"] = {"command": finished_run("outputs")}
    _, train = rehearse(write_job(None, type="pipeline", jobs=steps), preempt_at_step=2)
    assert "ended before it could be pre-empted" in train.fault


def test_checkpoints_on_the_nodes_own_disk_do_not_survive_a_preemption(write_job):
    save = (
        "mkdir -p outputs/step-00000002 && cd outputs/step-00000002 && echo '{\"state\": 1}' > state.json && "
        'echo \'{"sha256": {"state.json": ""}}\' > complete.json && sleep 600'
    )
    command = "[ -e ${{outputs.out}}/seen ] || { touch ${{outputs.out}}/seen; " + save + "; }; echo [$(ls)]"
    [verdict] = rehearse(write_job(command), preempt_at_step=2, max_train_steps=5)
    assert "started over" in verdict.fault
    assert verdict.logs[0].read_text() == "[]\n"
    [verdict] = rehearse(write_job("true"), preempt_at_step=2)
    assert "ended before it could be pre-empted" in verdict.fault


def test_a_pipeline_runs_in_order_and_stops_at_a_failure(write_job):
    steps = {
        "third": {"command": "true", "inputs": {"x": "${{parent.jobs.second.outputs.y}}"}},
        "second": {
            "command": "cat ${{inputs.x}}/file; false",
            "inputs": {"x": "${{parent.jobs.first.outputs.y}}"},
            "outputs": {"y": None},
        },
        "first": {"command": "echo passed on > ${{outputs.y}}/file", "outputs": {"y": "${{parent.outputs.out}}"}},
    }
    first, second = rehearse(write_job(None, type="pipeline", jobs=steps))
    assert not first.fault
    assert "status 1: passed on" in second.fault


@pytest.mark.parametrize(
    ("job", "flags", "message"),
    [
        ({"command": "echo ${{outputs.model}}"}, [], "outputs.model, which the job does not declare"),
        ({"command": "python x.py\n  --flag"}, [], "line break"),
        ({"command": None}, [], "not a command job"),
        ({"kind": "ray"}, [], "cannot be rehearsed"),
        ({"copies": 0}, [], "asks for no process"),
        ({"code": "missing"}, [], "code folder"),
        ({"inputs": {"data": {"path": "azureml:corpus:1"}}}, [], "Pass --input data="),
        ({"inputs": {"data": {"path": "missing.csv"}}}, [], "does not exist"),
        ({}, ["--input", "typo=."], "no input typo"),
        ({}, ["--out", "."], "is not empty"),
        ({}, ["--max-train-steps", "0"], "from 1"),
        ({}, ["--max_train_steps", "2", "--preempt_at_step", "2"], "nothing to resume"),
    ],
)
def test_a_job_that_cannot_start_is_refused(write_job, tmp_path, monkeypatch, capsys, job, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["azure", "rehearse", str(write_job(**{"command": "true"} | job)), *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["job.yml"]
