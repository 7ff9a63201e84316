"""Noticing another run in the same folders, with no lock or rename, and with no wait after a kill.

Each run keeps a hidden file there. A run on this machine is asked whether it lives, and if so keeps its folders.
One elsewhere cannot be asked, so the newer run deletes its file, and it stops when it next comes to write.
"""

import os
import socket
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ner_trainer.errors import InputError, TrainingError
from ner_trainer.storage import json_bytes, read_json, write_bytes

PREFIX = ".ner_trainer-running-"
SECONDS_TO_YIELD = 2  # for the later of two runs that start together
CLOCK_DRIFT = 2  # seconds; a process's start is worked out from the time of boot, which moves with the clock


class Presence:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.name = f"{PREFIX}{time.time_ns()}-{uuid.uuid4().hex[:8]}"  # the earlier run sorts first

    def refuse_if_busy(self) -> None:
        for path, run in self._others().items():
            if _lives(path, run):
                raise InputError(
                    f"{path.parent} is in use by a run that is still going (process {run['pid']}). "
                    "Wait for it or stop it, or pass another --output_dir and --checkpoint_dir."
                )

    def may_run_elsewhere(self, folder: Path) -> bool:
        hosts = {run.get("host") for path, run in self._others().items() if path.parent == folder}
        return bool(hosts - {None, socket.gethostname()})

    def announce(self) -> None:
        """Each run writes before it looks, so of two that start together at least one sees the other."""
        for folder in self.folders:
            self._mark(folder)
        deadline = time.monotonic() + SECONDS_TO_YIELD
        while rivals := [path.name for path, run in self._others().items() if _lives(path, run)]:
            if min(rivals) < self.name or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        self.refuse_if_busy()

    def take_over(self) -> None:
        for path, run in self._others().items():
            # One that is starting will see us and leave. An unreadable file may be that of such a run.
            if run and not _lives(path, run):
                path.unlink(missing_ok=True)

    def check(self) -> None:
        """Call this before each write."""
        for folder in self.folders:
            if not any(folder.glob("*")):  # somebody has made room
                self._mark(folder)
            elif not (folder / self.name).exists():
                raise TrainingError(
                    f"Another run has taken over {folder}, so this one stops. "
                    "Give each run its own --output_dir and --checkpoint_dir."
                )

    @property
    def files(self) -> list[Path]:
        """List the files that show this run to be alive. It removes them when it ends."""
        return [folder / self.name for folder in self.folders]

    def _mark(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        run = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        write_bytes(folder / self.name, json_bytes({**run, "folder": str(folder.resolve())}))

    def _others(self) -> dict[Path, dict[str, Any]]:
        paths = (path for folder in self.folders for path in folder.glob(f"{PREFIX}*") if path.name != self.name)
        return {path: read_json(path) or {} for path in paths}


def _lives(path: Path, run: dict[str, Any]) -> bool:
    """On this machine, and in this very folder: the file may have been copied along with it."""
    with suppress(psutil.Error, OSError, KeyError):
        if run["host"] == socket.gethostname() and path.parent.samefile(run["folder"]):
            process = psutil.Process(run["pid"])
            return (
                process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - run["started"]) < CLOCK_DRIFT
            )
    return False
