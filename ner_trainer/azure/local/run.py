"""MERGED."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ner_trainer.azure.job_folder import copy_clean, files_in
from ner_trainer.azure.job_yaml import COPY_MODEL_COMMAND, DOCTOR_COMMAND, safe_name
from ner_trainer.azure.local.parse import PLACEHOLDER, Objective, Step, read_steps
from ner_trainer.config import REHEARSAL_VARIABLES, REHEARSING
from ner_trainer.console import counted, gib, log
from ner_trainer.errors import LOST_CONTACT, InputError
from ner_trainer.launch import LOOPBACK, REQUIRE_GPU
from ner_trainer.manifest import Manifest
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import keep_to_owner

# --- was azure/rehearsal/folder.py
# Where a rehearsal keeps its outputs and logs.


def unused_folder(parent: Path) -> Path:
    return next(path for number in count(1) if not (path := parent / f"rehearsal-{number}").exists())


def create_rehearsal_folder(folder: Path) -> Path:
    """Take an empty folder, and keep it to its owner: it gets copies of whatever the job's code and data hold."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and a rehearsal starts with nothing. Pass another --out.")
        keep_to_owner(folder)
        Manifest.of(folder, "rehearsal").track([])  # so that nothing in it is ever read as data
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Pass another --out.") from None
    return folder


# --- was azure/rehearsal/limits.py
# Keeping a rehearsal short. `train` obeys variables, wherever it is called; other programs need the flags.

# A comment, or one simple command: up to an operator or a line's end that is neither quoted nor escaped.
SIMPLE_COMMAND = re.compile(r"""#[^\n]*|(?:"[^"]*"|'[^']*'|\$\([^)]*\)|\\.|>&|(?<=\S)#|[^;|&()\n#])+""", re.DOTALL)
RUNS_A_SCRIPT = re.compile(r"\b(?:python[\d.]*|accelerate|torchrun|deepspeed)\s")
INSTALLS = re.compile(r"\b(?:pip[\d.]*|conda|mamba)\s+(?:-\S+\s+)*install\b")
# Elsewhere than at a command's start, and with no subcommand, `ner-trainer` may be a folder or a package.
OUR_PROGRAM = r"(?:-m\s+ner_trainer|(?:^|[;&|(])\s*(?:\w+=\S*\s+)*(?:[\w./-]*/)?ner-trainer)"
OUR_COMMAND = re.compile(rf"{OUR_PROGRAM}(?!\S)|\bner-trainer[ \t]+[a-z]", re.MULTILINE)
OUR_TRAINING = re.compile(
    rf"(?:-m\s+ner_trainer|\bner-trainer)\s+train\b|{OUR_PROGRAM}(?:[\s\\]+-(?!-version|-help|h\b)|\s*\Z)", re.MULTILINE
)
USES_TRAIN = re.compile(
    r"from\s+ner_trainer\s+import\s+(?:\([^)]*|[^\n]*)\btrain\b|\bner_trainer\.train\("
    r"|import\s+ner_trainer\s+as\s+(\w+).*\b\1\.train\(",
    re.DOTALL,
)
HAS_THE_FLAG = re.compile(r"--max[_-]train[_-]steps\b")
DECLARES_THE_FLAG = re.compile(r"--max[_-]train[_-]steps[\"']|\bparse_options\(")


def limited(step: Step, options: Mapping[str, int | None]) -> Step:
    given = {name: value for name, value in options.items() if value}
    if given and not trains(step) and not all(OUR_COMMAND.search(part[0]) for part in _parts(step)):
        log.info(f"Step {step.name} runs in full: it shows no call of `train` and no --max_train_steps of its own.")
    variables = {REHEARSAL_VARIABLES[name]: str(value) for name, value in given.items()}
    return replace(step, command=_with_flags(step, given), variables=step.variables | variables)


def trains(step: Step) -> bool:
    """As far as its command and its scripts show."""
    return bool(_ends_of_trainings(step)) or _trains_through_us(step)


def _with_flags(step: Step, options: Mapping[str, int]) -> str:
    command = step.command
    for end, joiner in reversed(_ends_of_trainings(step)):
        flags = "".join(f" --{name.replace('_', joiner)} {value}" for name, value in options.items())
        command = command[:end] + flags + command[end:]
    return command


def _ends_of_trainings(step: Step) -> list[tuple[int, str]]:
    """Where flags go, and what joins their words. Ours gets them too: a job's code may hold an earlier ner_trainer."""
    parts = _parts(step)
    scripts = [part for part in parts if RUNS_A_SCRIPT.search(part[0])]
    shown = {part: _with_scripts(step, part[0]) if part in scripts else part[0] for part in parts}
    found = [
        part
        for part in parts
        if OUR_TRAINING.search(part[0]) or HAS_THE_FLAG.search(part[0]) or DECLARES_THE_FLAG.search(shown[part])
    ]
    is_the_training = not step.in_pipeline or step.distribution is not None
    if not found and is_the_training and not _trains_through_us(step):
        others = [part for part in parts if not OUR_COMMAND.search(part[0])]
        # Beside a command of ours, only a script may be the training.
        found = ([part for part in others if part in scripts] or (others if others == parts else []))[-1:]
    return [(part.start() + len(part[0].rstrip()), "-" if "--max-train" in shown[part] else "_") for part in found]


def _parts(step: Step) -> list[re.Match[str]]:
    """The simple commands that may train."""
    parts = (part for part in SIMPLE_COMMAND.finditer(step.command) if COPY_MODEL_COMMAND not in part[0])
    return [part for part in parts if part[0].strip() and part[0][0] != "#" and not INSTALLS.search(part[0])]


def _trains_through_us(step: Step) -> bool:
    text = _with_scripts(step, step.command)
    return bool(OUR_TRAINING.search(text) or USES_TRAIN.search(text))


def _with_scripts(step: Step, command: str) -> str:
    """The command, and the text of each Python or shell script that it names."""
    names = re.findall(r"[\w./-]+\.(?:py|sh)\b", command)
    names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"-m\s+([\w.]+)", command)]
    folder = step.code.parent if step.code and step.code.is_file() else step.code
    scripts = [folder / name for name in names if folder and (folder / name).is_file()]
    return "\n".join([command, *(script.read_text(encoding="utf-8", errors="replace") for script in scripts)])


# --- was azure/rehearsal/variables.py
# The environment of one process: what Azure documents, what the job sets, and the little this machine must add.

# Where this machine keeps its tools and caches, and how it reaches the hub. A node would inherit nothing else.
INHERITED = re.compile(
    r"HOME|USER|LANG|LC_\w+|TMPDIR|XDG_CACHE_HOME|LD_LIBRARY_PATH|CUDA_HOME|OMP_NUM_THREADS"
    r"|HF_\w+|NER_TRAINER_NO_CACHE|DO_NOT_TRACK|\w+_PROXY|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE"
)
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def local_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):  # spares loading torch
        return []
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def process_variables(step: Step, rank: int, port: int, gpus: list[str]) -> dict[str, str]:
    """`gpus` are those of this process's node; with none it runs on the CPU."""
    folders = (Path(sys.executable).parent, sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath))
    variables = {
        **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONUNBUFFERED": "1",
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


# --- was azure/rehearsal/attempt.py
# One start of a step: fresh nodes, and every copy of the command, until all end, one fails or they are pre-empted.

REAPER = Path(__file__).with_name("reaper.py")
POLL_SECONDS = 0.05
SECONDS_TO_EXPLAIN = 3  # after one process fails, for the rank that knows the cause to say it


@dataclass(frozen=True)
class Ending:
    logs: list[Path]
    failure: tuple[int, int] | None = None  # the first process to fail, and its exit status
    preempted: bool = False


@dataclass(frozen=True)
class Attempt:
    step: Step
    rehearsal: Path
    number: int
    gpus: list[str]

    @property
    def folder(self) -> Path:
        return self.rehearsal / self.step.name / f"attempt-{self.number}"

    def working_folder(self, node: int) -> Path:
        return self.folder / f"node-{node}" / "wd"

    def run(self, is_preempted: Callable[[], bool] = lambda: False) -> Ending:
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
                variables = process_variables(step, rank, port, self.gpus[node * gpus_per_node :][:gpus_per_node])
                # These processes may be killed, so their temporary files lie on their node's own disk.
                variables["TMPDIR"] = str(alias / f"node-{node}" / "tmp")
                Path(variables["TMPDIR"]).mkdir(exist_ok=True)
                process = subprocess.Popen(
                    [sys.executable, REAPER, commands[node]],
                    cwd=self.working_folder(node),
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=stack.enter_context(log_file.open("wb")),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # so that Ctrl-C does not kill the warden before it has cleaned up
                )
                processes.append(stack.enter_context(process))  # leaving closes its pipe, and waits
            ending = _watch(processes, logs, is_preempted)
        self._merge_outputs()
        return ending

    def _prepare_node(self, node: int, alias: Path) -> str:
        """Lay out the node's snapshot, inputs and mounts, and return the command with their paths filled in."""
        step, home = self.step, self.working_folder(node).parent
        self._copy_code(self.working_folder(node))
        values = {}

        def mount(place: Path, target: Path) -> str:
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
        code = self.step.code
        if code and code.is_dir():
            copy_clean(code, folder, without=self.rehearsal)
        folder.mkdir(parents=True, exist_ok=True)
        for path in (*([code] if code and code.is_file() else []), *self.step.includes):
            copy_clean(path, folder / path.resolve().name, without=self.rehearsal)

    def _merge_outputs(self) -> None:
        for view in self.folder.glob("node-*/unshared/*"):
            shutil.copytree(view, self.step.outputs[view.name], dirs_exist_ok=True)


def _watch(processes: list[subprocess.Popen[bytes]], logs: list[Path], is_preempted: Callable[[], bool]) -> Ending:
    """Show the first process's log as it grows, as Azure does."""
    failure, deadline = None, float("inf")
    with logs[0].open(encoding="utf-8", errors="replace") as first_log:
        while True:
            statuses = [process.poll() for process in processes]
            print(first_log.read(), end="", file=sys.stderr, flush=True)
            if not failure and (failure := next(((rank, code) for rank, code in enumerate(statuses) if code), None)):
                deadline = time.monotonic() + SECONDS_TO_EXPLAIN
            if None not in statuses or time.monotonic() > deadline:
                return Ending(logs, failure)
            if not failure and is_preempted():
                return Ending(logs, preempted=True)
            time.sleep(POLL_SECONDS)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


# --- was azure/rehearsal/verdict.py
# What a rehearsal shows. Most wrong launches exit with status 0, so the world that formed is judged too.

INTRODUCTION = re.compile(r"\bRank 0 of (\d+): ")  # what each group's first rank logs once the group has formed


@dataclass(frozen=True)
class Verdict:
    step: str
    groups: list[int]  # the size of each process group that formed
    metrics: dict[str, Any]  # metrics.json, if one was written
    outputs: dict[str, Path]
    logs: list[Path]
    fault: str | None
    swept: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def training(self) -> dict[str, Any]:
        return dict(self.metrics.get("train", {}))

    def lines(self) -> list[str]:
        lines = [f"{self.step}: {'FAILED' if self.fault else 'passed'}"]
        if self.swept:
            lines.append(f"  values: {self.swept}")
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
        return [*lines, f"  logs: {self.logs[0].parent}", *self.notes]


def judge(attempt: Attempt, ending: Ending, *, must_resume: bool) -> Verdict:
    outputs = {} if DOCTOR_COMMAND in attempt.step.command else dict(attempt.step.outputs)  # it leaves nothing
    unwritten = list(outputs) if not any(map(files_in, outputs.values())) else []
    if (history := attempt.working_folder(0) / "outputs").is_dir():  # Azure keeps this folder too
        outputs["./outputs"] = history
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in ending.logs]
    metrics = _metrics(list(outputs.values()))
    training = metrics.get("train", {})
    groups = [int(found[1]) for text in texts if (found := INTRODUCTION.search(text))]
    if training and not groups:  # a script may have silenced the log
        groups = [training["world_size"]]
    fault = _exit_fault(ending, texts) or _world_fault(attempt, groups)
    if must_resume and not fault and not training.get("resumed_from_step"):
        fault = (
            "The job started over after the pre-emption. Point --checkpoint_dir at a named output."
            if attempt.number > 1
            else "The job ended before it could be pre-empted. Lower --preempt_at_step, or raise --max_train_steps."
        )
    if unwritten and not fault:
        fault = (
            f"Nothing was written to any output ({', '.join(unwritten)}), so Azure would keep no result. "
            f"Pass ${{{{outputs.{unwritten[0]}}}}} to the script and write there, or drop the outputs."
        )
    if not fault and (empty := [name for name in sorted(attempt.step.registered) if not files_in(outputs[name])]):
        fault = f"Nothing was written to the output {empty[0]}, which is to be registered. Have the script write there."
    return Verdict(attempt.step.name, groups, metrics, outputs, ending.logs, fault, attempt.step.swept)


def ranked(trials: list[Verdict], objective: Objective) -> list[Verdict]:
    """Each trial with its score, and the last with the winner too."""
    if trials[-1].fault:
        return trials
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
    notes[-1].append(f"best: {winner.step} ({winner.swept}), with {objective.metric} {best:.4f}")
    return [replace(trial, notes=its) for trial, its in zip(trials, notes, strict=True)]


def _metrics(folders: list[Path]) -> dict[str, Any]:
    for path in (path for folder in folders for path in folder.rglob("metrics.json")):
        if path.with_name("run.json").exists():  # so it is ours, and not a script's
            return dict(json.loads(path.read_bytes()))
    return {}


def _exit_fault(ending: Ending, texts: list[str]) -> str | None:
    if not ending.failure:
        return None
    rank, status = ending.failure
    # A launcher buries our one-line message under its own traceback.
    ours = [line for text in (texts[rank], *texts) for line in re.findall(r"(?m)^Error: (.+)", text)]
    theirs = re.findall(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .+|.*: error: .+)", texts[rank])
    causes = sorted([*ours, *theirs], key=lambda line: LOST_CONTACT in line)
    last = texts[rank].strip().splitlines()[-1:]
    cause = next(iter([*causes, *last]), "it said nothing")
    return f"Process {rank} exited with status {status}: {cause.rstrip('.')}. Its log is {ending.logs[rank]}"


def _world_fault(attempt: Attempt, groups: list[int]) -> str | None:
    step = attempt.step
    if len(groups) > 1:
        return (
            f"{len(groups)} separate groups formed, and each trained alone. Give the job a `distribution`, and run "
            "either one launcher a node or plain `python` once a GPU."
        )
    least = step.expected_world_size or step.nodes * step.copies_per_node
    if groups and groups[0] < least:
        return f"A group of {groups[0]} formed, though the job has {least} processes. Check its launch config."
    return None


# --- was azure/rehearsal/__init__.py
# Run a job's own command on this machine, as Azure would run it on its nodes.


def rehearse(
    job_file: Path,
    folder: Path | None = None,
    *,
    max_train_steps: int | None = None,
    preempt_at_step: int | None = None,
    max_trials: int | None = None,
    inputs: Mapping[str, Path] | None = None,
) -> list[Verdict]:
    """A verdict for each step or trial, up to the first that fails. Named outputs land in `folder`/outputs."""
    if os.name != "posix":
        raise InputError("A job's command needs a POSIX shell. On Windows, rehearse it in WSL.")
    if preempt_at_step and max_train_steps and preempt_at_step >= max_train_steps:
        raise InputError("--preempt_at_step leaves nothing to resume. Set it below --max_train_steps.")
    folder = (folder or unused_folder(job_file.parent)).absolute()
    steps, objective = read_steps(job_file, folder / "outputs", inputs or {}, max_trials)
    if preempt_at_step and not any(map(trains, steps)):
        log.warning("No step is seen to train, so --preempt_at_step pre-empts none.")
    create_rehearsal_folder(folder)
    verdicts = []
    for step in steps:
        short = limited(step, {"max_train_steps": max_train_steps, "checkpointing_steps": preempt_at_step})
        verdicts.append(_rehearse_step(short, folder, preempt_at_step if trains(step) else None))
        if verdicts[-1].fault:
            break
    return ranked(verdicts, objective) if objective else verdicts


def _rehearse_step(step: Step, folder: Path, preempt_at_step: int | None) -> Verdict:
    world_size, gpus = step.expected_world_size or step.nodes * step.copies_per_node, local_gpus()
    gpus = gpus[: step.expected_world_size] if len(gpus) >= world_size else []
    if not gpus:
        step = replace(step, command=_in_fp32(step.command))
    if "AZURE_ML_" in step.command or any(map(PLACEHOLDER.search, step.variables.values())):
        log.warning(
            "A rehearsal puts no input or output into a variable. Pass them in the command, as ${{inputs.NAME}}."
        )
    hardware = counted(len(gpus), "GPU") if gpus else "the CPU, in fp32"
    log.info(f"Rehearsing {step.name} on {hardware}: {counted(step.nodes, 'node')}, {counted(world_size, 'rank')}.")
    attempt = Attempt(step, folder, 1, gpus)
    ending = attempt.run(partial(_has_saved, attempt, preempt_at_step)) if preempt_at_step else attempt.run()
    if ending.preempted:
        log.info("Pre-empted: every process was killed without notice. Starting again on fresh nodes.")
        attempt = replace(attempt, number=2)
        ending = attempt.run()
    return judge(attempt, ending, must_resume=bool(preempt_at_step))


def _in_fp32(command: str) -> str:
    """Most CPUs only emulate the GPU's half precision, which is many times slower."""
    command = re.sub(r"(--mixed[_-]precision[ =])(fp16|bf16|auto)", r"\1no", command)
    return command.replace("accelerate launch ", "accelerate launch --mixed_precision no ")


def _has_saved(attempt: Attempt, step: int) -> bool:
    """Also on the node's own disk: a checkpoint there is lost, which the rehearsal should show."""
    from ner_trainer.engine.checkpoint import Checkpoint  # loads torch

    roots = (*attempt.step.outputs.values(), attempt.working_folder(0) / "outputs")
    saved = (Checkpoint.at(Path(parent), step) for root in roots for parent, _, _ in os.walk(root))
    return any(checkpoint.state() for checkpoint in saved)
