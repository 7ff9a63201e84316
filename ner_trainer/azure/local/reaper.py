"""Run one shell command, and kill all that it started when it ends or when standard input closes.

The rehearsal holds the other end of that pipe, so nothing outlives it, however it dies. Killing the command's
process group would not do: torch's launcher gives each worker a session of its own.
"""

import ctypes
import select
import subprocess
import sys
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.05


def main(command: str) -> int:
    """Run the command, kill every process that it leaves, and return its exit status as a shell would."""
    if sys.platform == "linux":  # adopt the orphans, which would otherwise drop out of sight
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    shell = subprocess.Popen(["sh", "-c", command], stdin=subprocess.DEVNULL)
    while shell.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
        pass
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shell.wait()
        psutil.wait_procs(descendants, timeout=1)
    return shell.returncode if shell.returncode >= 0 else 128 - shell.returncode


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]))
