"""One start of a step: fresh nodes, and every copy of the command, until all end, one fails or they are pre-empted."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ner_trainer.azure.arguments import safe_name
from ner_trainer.azure.rehearsal.steps import PLACEHOLDER, Step
from ner_trainer.azure.rehearsal.variables import process_variables
from ner_trainer.azure.snapshot import copy_clean
from ner_trainer.engine.distributed.launch import LOOPBACK
from ner_trainer.scratch import scratch_folder

WARDEN = Path(__file__).with_name("warden.py")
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
            for rank, log in enumerate(logs):
                node = rank // step.copies_per_node
                variables = process_variables(step, rank, port, self.gpus[node * gpus_per_node :][:gpus_per_node])
                # These processes may be killed, so their temporary files lie on their node's own disk.
                variables["TMPDIR"] = str(alias / f"node-{node}" / "tmp")
                Path(variables["TMPDIR"]).mkdir(exist_ok=True)
                process = subprocess.Popen(
                    [sys.executable, WARDEN, commands[node]],
                    cwd=self.working_folder(node),
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=stack.enter_context(log.open("wb")),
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
