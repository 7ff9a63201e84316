"""Rehearse a job: run its own command on this machine, as Azure would on its nodes, and judge the result.

Most wrong launches exit with status 0, so the process groups that formed and the outputs are judged too.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

from ner_trainer.azure.job_arguments import safe_name
from ner_trainer.azure.job_folder import files_in
from ner_trainer.azure.job_yaml import DOCTOR_COMMAND, REJECTED, describe_rejection
from ner_trainer.azure.local.parse import PLACEHOLDER, Objective, Step, read_steps
from ner_trainer.config import REHEARSAL_VARIABLES, REHEARSING
from ner_trainer.console import counted, gib, log
from ner_trainer.data.discovery import is_environment
from ner_trainer.errors import LOST_CONTACT, InputError
from ner_trainer.launch import LOOPBACK, REQUIRE_GPU
from ner_trainer.manifest import Manifest
from ner_trainer.migrations import job_needs_limits_as_flags
from ner_trainer.storage import keep_to_owner, scratch_folder

Failure = tuple[int, int]  # the rank of the first process to fail, and its exit status

# Where this machine keeps its tools and caches, and how it reaches the hub. A node would inherit nothing else.
INHERITED = re.compile(
    r"HOME|USER|LANG|LC_\w+|TMPDIR|XDG_CACHE_HOME|LD_LIBRARY_PATH|CUDA_HOME|OMP_NUM_THREADS"
    r"|HF_\w+|NER_TRAINER_NO_CACHE|DO_NOT_TRACK|\w+_PROXY|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE"
)
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
GROUP_FORMED = re.compile(r"\bRank 0 of (\d+): ")  # what rank 0 logs on joining a group, in every release
REAPER = Path(__file__).with_name("reaper.py")
POLL_SECONDS = 0.05
GRACE_SECONDS = 3  # after one process fails, for the rank that knows the cause to say it


@dataclass(frozen=True)
class Verdict:
    """The result of rehearsing one step or trial. It passed if `fault` is None."""

    step: str
    groups: list[int]  # the size of each process group that formed
    metrics: dict[str, Any]  # metrics.json, if one was written
    outputs: dict[str, Path]
    logs: list[Path]
    fault: str | None
    trial_values: str = ""
    notes: list[str] = field(default_factory=list)
    registered: Mapping[str, str] = field(default_factory=dict)  # by output, the name that Azure would give it
    is_rejection: bool = False  # the step worked, and `fault` is a gate's verdict

    @property
    def training(self) -> dict[str, Any]:
        """Return the `train` section of the metrics, which is empty if the step did not train."""
        return dict(self.metrics.get("train", {}))

    def summary_lines(self) -> list[str]:
        """Return the lines that `azure rehearse` prints for this step."""
        lines = [f"{self.step}: {'REJECTED' if self.is_rejection else 'FAILED' if self.fault else 'passed'}"]
        if self.trial_values:
            lines.append(f"  values: {self.trial_values}")
        if self.groups:
            sizes = " and ".join(counted(size, "rank") for size in self.groups)
            lines.append(f"  world: {counted(len(self.groups), 'group')} of {sizes}")
        if training := self.training:
            resumed = f", resumed from step {step}" if (step := training["resumed_from_step"]) else ""
            peak = f"{gib(training['peak_memory_bytes'])} {training['peak_memory_kind']}"
            lines.append(f"  trained: {counted(training['steps'], 'step')}{resumed}; the largest rank took {peak}")
        for name, path in self.outputs.items():
            files = files_in(path)
            size = f"{sum(file.stat().st_size for file in files) / 2**20:,.1f} MiB"
            content = f"{counted(len(files), 'file')}, {size}, in {path}" if files else "NOTHING WAS WRITTEN"
            lines.append(f"  output {name}: {content}")
        lines += [f"  Azure would register {output} as {name}" for output, name in self.registered.items()]
        return [*lines, f"  logs: {self.logs[0].parent}", *self.notes]


def rehearse(
    job_file: Path,
    folder: Path | None = None,
    *,
    max_train_steps: int | None = None,
    preempt_at_step: int | None = None,
    max_trials: int | None = None,
    inputs: Mapping[str, Path] | None = None,
) -> list[Verdict]:
    """Run a job's steps or trials up to the first that fails, and return a verdict for each."""
    if os.name != "posix":
        raise InputError("A job's command needs a POSIX shell. On Windows, rehearse it in WSL.")
    if preempt_at_step and max_train_steps and preempt_at_step >= max_train_steps:
        raise InputError("--preempt_at_step leaves nothing to resume. Set it below --max_train_steps.")
    folder = (folder or next_rehearsal_folder(job_file.parent)).absolute()
    steps, objective = read_steps(job_file, folder / "outputs", inputs or {}, max_trials)
    create_rehearsal_folder(folder)
    verdicts = []
    for step in steps:
        short = _with_limits(step, {"max_train_steps": max_train_steps, "checkpointing_steps": preempt_at_step})
        verdicts.append(_rehearse_step(short, folder, preempt_at_step))
        if verdicts[-1].fault:
            return verdicts
    if preempt_at_step and not any(verdict.training for verdict in verdicts):
        log.warning("No step is seen to train, so --preempt_at_step pre-empts none.")
    return _rank_trials(verdicts, objective) if objective else verdicts


def _with_limits(step: Step, limits: Mapping[str, int | None]) -> Step:
    """Return the step with the variables that keep it short. `train` obeys them, whatever script calls it."""
    given = {name: str(value) for name, value in limits.items() if value}
    if step.code and job_needs_limits_as_flags(step.code, step.command):
        return replace(step, command=step.command + "".join(f" --{name} {value}" for name, value in given.items()))
    if "max_train_steps" in given and "-m ner_trainer " not in step.command and not step.command.startswith("cp "):
        variable = REHEARSAL_VARIABLES["max_train_steps"]
        log.info(f"Step {step.name} runs in full, unless it calls `train` or reads {variable}.")
    return replace(step, variables=step.variables | {REHEARSAL_VARIABLES[name]: value for name, value in given.items()})


def _rehearse_step(step: Step, folder: Path, preempt_at_step: int | None) -> Verdict:
    """Run one step, on GPUs if there are enough. If it saves at `preempt_at_step`, kill it and run it again."""
    gpus = local_gpus()
    gpus = gpus[: step.expected_world_size] if len(gpus) >= step.world_size else []
    if not gpus:
        step = replace(step, command=_force_fp32(step.command))
    if "AZURE_ML_" in step.command or any(map(PLACEHOLDER.search, step.variables.values())):
        log.warning(
            "A rehearsal puts no input or output into a variable. Pass them in the command, as ${{inputs.NAME}}."
        )
    hardware = counted(len(gpus), "GPU") if gpus else "the CPU, in fp32"
    world = f"{counted(step.nodes, 'node')}, {counted(step.world_size, 'rank')}"
    log.info(f"Rehearsing {step.name} on {hardware}: {world}.")
    attempt = Attempt(step, folder, 1, gpus)
    outcome = attempt.run(partial(_has_checkpoint, attempt, preempt_at_step)) if preempt_at_step else attempt.run()
    if outcome.preempted:
        log.info("Pre-empted: every process was killed without notice. Starting again on fresh nodes.")
        attempt = replace(attempt, number=2)
        outcome = attempt.run()
    return _judge(attempt, outcome, preempting=bool(preempt_at_step))


def _force_fp32(command: str) -> str:
    """Turn mixed precision off in a command. Most CPUs only emulate it, which is many times slower."""
    command = re.sub(r"(--mixed[_-]precision[ =])(fp16|bf16|auto)", r"\1no", command)
    return command.replace("accelerate launch ", "accelerate launch --mixed_precision no ")


def _has_checkpoint(attempt: Attempt, step: int) -> bool:
    """Tell whether the checkpoint of a training step is whole, in an output or, to be lost, on the node's disk."""
    from ner_trainer.engine.checkpoint import Checkpoint  # loads torch

    roots = (*attempt.step.outputs.values(), attempt.working_folder(0) / "outputs")
    saved = (Checkpoint.at(Path(parent), step) for root in roots for parent, _, _ in os.walk(root))
    return any(checkpoint.state() for checkpoint in saved)


@dataclass(frozen=True)
class Outcome:
    """How the processes of an attempt ended."""

    logs: list[Path]
    failure: Failure | None
    preempted: bool


@dataclass(frozen=True)
class Attempt:
    """One start of a step, on fresh nodes. Each node is a folder."""

    step: Step
    rehearsal: Path
    number: int
    gpus: list[str]

    @property
    def folder(self) -> Path:
        """Return the folder that holds this attempt's nodes and logs."""
        return self.rehearsal / self.step.name / f"attempt-{self.number}"

    def working_folder(self, node: int) -> Path:
        """Return the folder with a node's copy of the code, in which its processes start."""
        return self.folder / f"node-{node}" / "wd"

    def run(self, is_preempted: Callable[[], bool] = lambda: False) -> Outcome:
        """Run every copy of the command, until all have ended, one has failed or they are pre-empted."""
        step, port = self.step, _free_port()
        logs = [self.folder / f"std_log_process_{rank}.txt" for rank in range(step.nodes * step.copies_per_node)]
        with ExitStack() as stack:
            # Paths are pasted into the command, so they go through a link whose name, like Azure's, needs no quoting.
            alias = stack.enter_context(scratch_folder()) / "job"
            alias.symlink_to(self.folder)
            commands = [self._prepare_node(node, alias) for node in range(step.nodes)]
            gpus_per_node, processes = len(self.gpus) // step.nodes, []
            for rank, log_file in enumerate(logs):
                node = rank // step.copies_per_node
                variables = _process_variables(step, rank, port, self.gpus[node * gpus_per_node :][:gpus_per_node])
                # These processes may be killed, so their temporary files lie on their node's own disk.
                variables["TMPDIR"] = str(alias / f"node-{node}" / "tmp")
                Path(variables["TMPDIR"]).mkdir(exist_ok=True)
                process = start_under_reaper(commands[node], self.working_folder(node), variables, log_file)
                processes.append(stack.enter_context(process))
            failure, preempted = _wait_for_processes(processes, logs[0], is_preempted)
        for view in self.folder.glob("node-*/unshared/*"):  # what the other nodes wrote reaches the outputs only now
            shutil.copytree(view, step.outputs[view.name], dirs_exist_ok=True)
        return Outcome(logs, failure, preempted)

    def _prepare_node(self, node: int, alias: Path) -> str:
        """Lay out the node's snapshot, inputs and mounts, and return the command with their paths filled in."""
        step, home = self.step, self.working_folder(node).parent
        self._copy_code(self.working_folder(node))
        values = {}

        def mount(place: Path, target: Path) -> str:
            """Link `place` to `target`, and return the path by which the command reaches it."""
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(target)
            return str(alias / place.relative_to(self.folder))

        for name, value in step.inputs.items():
            if isinstance(value, Path):
                value = mount(home / "inputs" / name / (safe_name(value) if value.is_file() else ""), value)
            values[f"inputs.{name}"] = value
        for name, path in step.outputs.items():
            # Each node caches its mount, so none may count on seeing what another has written.
            view = home / "unshared" / name if node else path
            view.mkdir(parents=True, exist_ok=True)
            values[f"outputs.{name}"] = mount(home / "outputs" / name, view) + f"/{name}" * (name in step.file_outputs)
        return PLACEHOLDER.sub(lambda found: values[found[1]], step.command)

    def _copy_code(self, folder: Path) -> None:
        """Copy the step's code and its additional includes into a node's working folder."""
        code = self.step.code
        if code and code.is_dir():
            copy_code(code, folder, without=self.rehearsal)
        folder.mkdir(parents=True, exist_ok=True)
        for path in (*([code] if code and code.is_file() else []), *self.step.includes):
            copy_code(path, folder / path.resolve().name, without=self.rehearsal)


def _wait_for_processes(
    processes: list[Popen[bytes]], log_file: Path, is_preempted: Callable[[], bool]
) -> tuple[Failure | None, bool]:
    """Wait for the processes, and show one log as it grows. Return any failure, and whether they were pre-empted."""
    failure, deadline = None, float("inf")
    with log_file.open(encoding="utf-8", errors="replace") as first_log:
        while True:
            statuses = [process.poll() for process in processes]
            print(first_log.read(), end="", file=sys.stderr, flush=True)
            if not failure and (failure := next(((rank, code) for rank, code in enumerate(statuses) if code), None)):
                deadline = time.monotonic() + GRACE_SECONDS
            if None not in statuses or time.monotonic() > deadline:
                return failure, False
            if not failure and is_preempted():
                return None, True
            time.sleep(POLL_SECONDS)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


def local_gpus() -> list[str]:
    """List this machine's visible GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    if not shutil.which("nvidia-smi"):  # spares loading torch
        return []
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _process_variables(step: Step, rank: int, port: int, gpus: list[str]) -> dict[str, str]:
    """Return one process's environment: the job's, Azure's, and what this machine adds. `gpus` are its node's."""
    folders = (Path(sys.executable).parent, sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath))
    variables = {
        **inherited_variables(),
        "PATH": os.pathsep.join(map(str, folders)),
        **step.variables,
        **{name: str(value) for name, value in _azure_variables(step, rank, port).items()},
        REHEARSING: "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    if not gpus:
        variables.pop(REQUIRE_GPU, None)
        variables |= {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}
    return variables


def _azure_variables(step: Step, rank: int, port: int) -> dict[str, int | str]:
    """Return the variables with which Azure tells a process its rank, under the step's distribution."""
    size = step.nodes * step.copies_per_node
    node, local_rank = divmod(rank, step.copies_per_node)
    if step.distribution == "pytorch":
        ranks = {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank, "NODE_RANK": node}
        return {**ranks, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
    if step.distribution == "mpi":
        ranks = {"SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_SIZE": step.copies_per_node}
        mpi: dict[str, int | str] = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
        if step.nodes > 1:
            return mpi | {"AZ_BATCH_MASTER_NODE": f"{LOOPBACK}:{port}"}
        return mpi | {"MASTER_PORT": port}  # Azure names no master on one node, but here the usual port may be taken
    return {}


def _judge(attempt: Attempt, outcome: Outcome, *, preempting: bool) -> Verdict:
    """Give the verdict on a step's last attempt, from its exit statuses and the files that it left."""
    step, is_doctor = attempt.step, DOCTOR_COMMAND in attempt.step.command
    named_outputs = {} if is_doctor else step.outputs  # `doctor` leaves nothing
    outputs = dict(named_outputs)
    if (history := attempt.working_folder(0) / "outputs").is_dir():  # Azure keeps this folder too
        outputs["./outputs"] = history
    metrics = _find_metrics(outputs.values())
    groups = _group_sizes(outcome.logs, metrics)
    if outcome.failure == (0, REJECTED) and (rejection := describe_rejection(outputs.values())):
        return Verdict(step.name, groups, metrics, outputs, outcome.logs, rejection, is_rejection=True)
    fault = _exit_fault(outcome) or _world_fault(step, groups)
    is_main_step = not is_doctor and (step.distribution or not step.in_pipeline)
    if preempting and not fault and (is_main_step or groups or attempt.number > 1):
        fault = _resume_fault(attempt, metrics)
    fault = fault or _output_fault(named_outputs, set(step.registered))
    registered = {output: name for output, name in step.registered.items() if name and not fault}
    return Verdict(step.name, groups, metrics, outputs, outcome.logs, fault, step.trial_values, registered=registered)


def _rank_trials(trials: list[Verdict], objective: Objective) -> list[Verdict]:
    """Note each trial's score in its verdict, and the winner in the last. If none has the score, the last fails."""
    scores = [objective.score_in(trial.metrics) for trial in trials]
    defined = [(score, trial) for score, trial in zip(scores, trials, strict=True) if score is not None]
    if not defined and not (
        trials[0].metrics and objective.metric.startswith(("best_validation_", "validation_", "test_"))
    ):
        log.warning(f"No best trial is named: a rehearsal sees only the scores of `train`, not {objective.metric}.")
        return trials
    if not defined:
        found = trials[0].metrics.get("validation", {})
        names = [name for name, value in found.items() if name != "support" and not isinstance(value, dict | list)]
        fault = (
            f"No trial has a {objective.metric}, so Azure could name no winner. Give the job validation data, and an "
            f"objective among its scores: {', '.join(names) or 'it has none'}."
        )
        return [*trials[:-1], replace(trials[-1], fault=fault)]
    best, winner = (max if objective.greater_is_better else min)(defined, key=lambda pair: pair[0])
    notes = [[f"  {objective.metric}: {'undefined' if score is None else f'{score:.4f}'}"] for score in scores]
    notes[-1].append(f"best: {winner.step} ({winner.trial_values}), with {objective.metric} {best:.4f}")
    return [replace(trial, notes=lines) for trial, lines in zip(trials, notes, strict=True)]


def _find_metrics(folders: Iterable[Path]) -> dict[str, Any]:
    """Return the content of the first metrics.json that `train` wrote below these folders, if any."""
    for path in (path for folder in folders for path in folder.rglob("metrics.json")):
        if path.with_name("run.json").exists():  # a script's own has no run.json
            return dict(json.loads(path.read_bytes()))
    return {}


def _group_sizes(logs: list[Path], metrics: dict[str, Any]) -> list[int]:
    """Return the world size of each process group that formed.

    Only the logs show them all: groups on one node overwrite each other's files, and `doctor` writes none.
    """
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in logs)
    sizes = [int(found[1]) for text in texts if (found := GROUP_FORMED.search(text))]
    if not sizes and "train" in metrics:  # a script may have silenced the log
        return [metrics["train"]["world_size"]]
    return sizes


def _exit_fault(outcome: Outcome) -> str | None:
    """Say which process failed first, and quote the likeliest cause from the logs. Return None if none failed."""
    if not outcome.failure:
        return None
    rank, status = outcome.failure
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in outcome.logs]
    # A launcher buries our one-line message under its own traceback.
    our_errors = [line for text in (texts[rank], *texts) for line in re.findall(r"(?m)^Error: (.+)", text)]
    other_errors = re.findall(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .+|.*: error: .+)", texts[rank])
    causes = sorted([*our_errors, *other_errors], key=lambda line: LOST_CONTACT in line)
    last = texts[rank].strip().splitlines()[-1:]
    cause = next(iter([*causes, *last]), "it said nothing")
    return f"Process {rank} exited with status {status}: {cause.rstrip('.')}. Its log is {outcome.logs[rank]}"


def _world_fault(step: Step, groups: list[int]) -> str | None:
    """Say that several process groups formed, or one that is too small. Else return None."""
    if len(groups) > 1:
        return (
            f"{len(groups)} separate groups formed, and each trained alone. Give the job a `distribution`, and run "
            "either one launcher a node or plain `python` once a GPU."
        )
    if groups and groups[0] < step.world_size:
        return (
            f"A group of {groups[0]} formed, though the job has {step.world_size} processes. Check its launch config."
        )
    return None


def _resume_fault(attempt: Attempt, metrics: dict[str, Any]) -> str | None:
    """Say why a step that was to be pre-empted did not resume, or return None if it did."""
    if metrics.get("train", {}).get("resumed_from_step"):
        return None
    if attempt.number > 1:
        return "The job started over after the pre-emption. Point --checkpoint_dir at a named output."
    return "The job ended before it could be pre-empted. Lower --preempt_at_step, or raise --max_train_steps."


def _output_fault(outputs: Mapping[str, Path], registered: set[str]) -> str | None:
    """Say that all named outputs are empty, or that one which is to be registered is. Else return None."""
    empty = [name for name, path in outputs.items() if not files_in(path)]
    if empty and len(empty) == len(outputs):
        return (
            f"Nothing was written to any output ({', '.join(empty)}), so Azure would keep no result. "
            f"Pass ${{{{outputs.{empty[0]}}}}} to the script and write there, or drop the outputs."
        )
    if name := min(registered.intersection(empty), default=None):
        return f"Nothing was written to the output {name}, which is to be registered. Have the script write there."
    return None


def next_rehearsal_folder(parent: Path) -> Path:
    """Return the first rehearsal-N in a folder that does not exist yet."""
    return next(path for number in count(1) if not (path := parent / f"rehearsal-{number}").exists())


def create_rehearsal_folder(folder: Path) -> Path:
    """Create the folder, or take an empty one, for its owner alone: it gets copies of the job's code and data."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and a rehearsal starts with nothing. Pass another --out.")
        keep_to_owner(folder)
        Manifest.of(folder, "rehearsal").track([])  # so that nothing in it is ever read as data
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Pass another --out.") from None
    return folder


def start_under_reaper(command: str, cwd: Path, variables: Mapping[str, str], log_file: Path) -> Popen[bytes]:
    """Start a shell command. Leaving the returned context closes a pipe, on which the reaper kills all that is left."""
    with log_file.open("wb") as output:
        return Popen(
            [sys.executable, REAPER, command],
            cwd=cwd,
            env=variables,
            stdin=PIPE,
            stdout=output,
            stderr=STDOUT,
            start_new_session=True,  # so that Ctrl-C does not kill the reaper before it has cleaned up
        )


def inherited_variables() -> dict[str, str]:
    """Return the few variables that a rehearsed process gets from this shell, with its output unbuffered."""
    kept = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)}
    return {**kept, "PATH": os.environ.get("PATH", os.defpath), "PYTHONUNBUFFERED": "1"}


def copy_code(source: Path, target: Path, *, without: Path) -> None:
    """Copy a file or a folder, less hidden files (.git, .env), caches, virtual environments and `without`."""

    def is_skipped(path: Path) -> bool:
        is_private = path.name.startswith(".") or path.name == "__pycache__" or is_environment(path)
        return is_private or path.resolve() == without.resolve()

    def skipped_names(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_skipped(Path(folder, name))]

    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=skipped_names, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)
